"""What the estimators inherit: their stored fit, and scikit-learn's protocols."""
