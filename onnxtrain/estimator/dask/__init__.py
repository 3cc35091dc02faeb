"""Fit and predict on Dask collections."""
