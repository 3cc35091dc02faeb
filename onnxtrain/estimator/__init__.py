"""The scikit-learn API: validation, label encoding and fitted attributes."""
