"""Write a table in the format that a file's name asks for."""

import json
import re
import zipfile
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np

from onnxtrain.cli.tables.formats import NPZ, PARQUET, TEXT, WORKBOOK, Format
from onnxtrain.cli.tables.table import Array
from onnxtrain.cli.tables.typed import ArrowColumn

_FORMULA = re.compile(r"[\t\r]|\s*[-+=@－＋＝＠]")
_SIGNED_NUMBER = re.compile(r"[-+][0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?")


def check_format(path: str) -> None:
    form = Format.of(path)
    # A workbook with macros has another content type, without which Excel does not open it.
    if form.kind is None or form.ending == ".xlsm" or (form.compression and form.kind != TEXT):
        raise ValueError(
            f"Cannot write {path}: use the ending .csv, .tsv, .xlsx, .parquet, .feather or .npz. "
            "The first two may be followed by .gz, .bz2, .zst or .lz4."
        )


def holds_arrays(path: str) -> bool:
    """Tell whether a column may have an array for each row."""
    return Format.of(path).kind == NPZ


def write_table(columns: Mapping[str, Array | ArrowColumn], file: BinaryIO, path: str) -> None:
    values = {n: c.values if isinstance(c, ArrowColumn) else c for n, c in columns.items()}
    if (form := Format.of(path)).kind == NPZ:
        _write_npz(values, file)
        return
    import pyarrow as pa
    from pyarrow import feather, parquet

    if form.kind == TEXT:
        _write_text(values, file, form)
    elif form.kind == WORKBOOK:
        from onnxtrain.cli.tables.xlsx.writing import write_workbook

        write_workbook(pa.table(values), file, path)
    else:
        write = parquet.write_table if form.kind == PARQUET else feather.write_feather
        write(pa.table(values, metadata=_pandas_metadata(columns)).unify_dictionaries(), file)


def _write_text(columns: Mapping[str, Any], file: BinaryIO, form: Format) -> None:
    import pyarrow as pa
    from pyarrow import csv

    safe = [
        [_as_text(item) for item in array.tolist()]
        if isinstance(array, np.ndarray) and array.dtype.kind in "OU"
        else array
        for array in columns.values()
    ]
    table = pa.table(safe, names=[_as_text(name) for name in columns])
    options = csv.WriteOptions(delimiter="\t" if form.ending == ".tsv" else ",")
    if form.compression is None:
        csv.write_csv(table, file, options)
        return
    packed = pa.BufferOutputStream()  # The compressor closes what it writes to.
    with pa.output_stream(packed, form.compression) as stream:
        csv.write_csv(table, stream, options)
    file.write(packed.getvalue())


def _pandas_metadata(columns: Mapping[str, Array | ArrowColumn]) -> dict[str, str] | None:
    """Without this, pandas reads integers that have a null among them as floats."""
    notes = [c.pandas for c in columns.values() if isinstance(c, ArrowColumn) and c.pandas]
    named = [note | {"name": note["field_name"]} for note in notes]
    entry = {"index_columns": [], "column_indexes": [], "columns": named}
    return {"pandas": json.dumps(entry)} if notes else None


def _as_text(value: Any) -> Any:
    """A spreadsheet runs a cell that starts like a formula, even in quotes, but not after a '."""
    risky = isinstance(value, str) and _FORMULA.match(value) and not _SIGNED_NUMBER.fullmatch(value)
    return f"'{value}" if risky else value


def _write_npz(columns: Mapping[str, Array], file: BinaryIO) -> None:
    # `np.savez` cannot take a column that is named like one of its parameters, such as "file".
    with zipfile.ZipFile(file, "w") as archive:
        for name, values in columns.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, values.astype(str) if values.dtype == object else values)
