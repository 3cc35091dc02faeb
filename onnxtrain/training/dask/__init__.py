"""Train on a Dask cluster, where the rows are."""
