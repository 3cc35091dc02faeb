"""Read and write tables: CSV, TSV, .xlsx, Parquet, Feather and .npz."""

from onnxtrain.cli.tables.reading import read_table
from onnxtrain.cli.tables.table import Column, Dialect, Table

__all__ = ["Column", "Dialect", "Table", "read_table"]
