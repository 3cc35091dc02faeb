"""Choose a file's reader."""

from pathlib import Path

from onnxtrain.cli.tables.table import Dialect, Table
from onnxtrain.cli.tables.typed import read_npz, read_parquet

_UNREAD = (".xlsx", ".xls", ".ods", ".json", ".jsonl", ".npy", ".onnx", ".gz", ".zip")


def read_table(path: str, dialect: Dialect | None = None) -> Table:
    """Read the table in a file. Any ending but Parquet's and .npz means separated text."""
    suffix = Path(path).suffix.lower()
    if suffix in _UNREAD:
        raise ValueError(f"{path}: the data must be CSV, TSV, Parquet or .npz, not {suffix}.")
    if suffix == ".npz":
        table = read_npz(path)
    elif suffix in (".parquet", ".pq"):
        table = read_parquet(path)
    else:
        from onnxtrain.cli.tables.delimited import read_delimited  # It needs the extra.

        table = read_delimited(path, dialect or Dialect())
    if not table.n_rows:
        raise ValueError(f"{path} has no rows of data.")
    return table
