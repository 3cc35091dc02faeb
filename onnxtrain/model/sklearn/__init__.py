"""Open a scikit-learn model for training, and export it."""
