"""Choose a file's reader. Most need the extra, and are imported only when they are used."""

from pathlib import Path

from onnxtrain.cli.tables.formats import FEATHER, NPZ, PARQUET, TEXT, WORKBOOK, Format
from onnxtrain.cli.tables.table import Dialect, Table
from onnxtrain.cli.tables.typed import from_arrow, load_arrow, read_npz

_UNREAD = {
    **dict.fromkeys([".xls", ".xlsb", ".ods", ".numbers"], "Save it as .xlsx or CSV"),
    **dict.fromkeys([".zip", ".xz", ".7z", ".rar", ".tar", ".tgz"], "Unpack it first"),
    **dict.fromkeys(
        [".json", ".jsonl", ".npy", ".onnx"],
        "The data must be CSV, TSV, .xlsx, Parquet, Feather or .npz",
    ),
}


def read_table(path: str, dialect: Dialect | None = None) -> Table:
    """Read the table in a file or a folder. An ending that is not known means separated text."""
    table = _read(path, dialect or Dialect())
    if not table.n_rows:
        raise ValueError(f"{path} has no rows of data.")
    return table


def _read(path: str, dialect: Dialect) -> Table:
    if Path(path).is_dir():
        from onnxtrain.cli.tables.folder import read_folder

        return read_folder(path)
    form = Format.of(path)
    if form.ending in _UNREAD:
        raise ValueError(f"{path}: {form.ending} files cannot be read. {_UNREAD[form.ending]}.")
    if Path(path).name.startswith(("~$", ".~lock.")):
        raise ValueError(f"{path} is the lock file of an open document. Name the document itself.")
    if form.compression and form.kind not in (TEXT, None):
        raise ValueError(
            f"{path}: only text is read compressed. Unpack it, or let its name end in "
            f"{form.ending} if the compression is inside the file."
        )
    if form.kind == NPZ:
        return read_npz(path)
    if form.kind in (PARQUET, FEATHER):
        return from_arrow(path, load_arrow(path, form.kind))
    if form.kind == WORKBOOK:
        from onnxtrain.cli.tables.xlsx.reading import read_workbook

        return read_workbook(path, dialect)
    from onnxtrain.cli.tables.delimited import read_delimited

    return read_delimited(path, dialect)
