"""Show a running fit to the user's scorer, and to scikit-learn's callbacks."""
