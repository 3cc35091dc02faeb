"""Read a folder of Parquet files, as Spark, Dask, DuckDB, Polars and pandas write one."""

import os
import re
from bisect import bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import pyarrow as pa

from onnxtrain.cli.messages import listed
from onnxtrain.cli.tables.cells import Sheet, TextColumn
from onnxtrain.cli.tables.formats import PARQUET
from onnxtrain.cli.tables.table import Column, Table
from onnxtrain.cli.tables.typed import ArrowColumn, from_arrow, load_arrow

# These keep the files of deleted and replaced rows beside the current ones.
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}
_NULL = "__HIVE_DEFAULT_PARTITION__"


def read_folder(path: str) -> Table:
    """Join the files in the order of their names. A folder ``KEY=VALUE`` gives a column.

    `pyarrow.dataset` would drop the columns that the first file lacks, read the key 007 as 7, and
    put part.10 ahead of part.2.
    """
    if not (files := list(_files_in(Path(path)))):
        raise ValueError(f"{path} is a folder that has no Parquet files.")
    parts = [load_arrow(str(file), PARQUET) for file in files]
    # Writers leave empty files, often with other types or without their partition's folder.
    filled = [(file, part) for file, part in zip(files, parts, strict=True) if part.num_rows]
    if not filled:
        return Table(path, {}, 0)
    files, parts = [file for file, _ in filled], [part for _, part in filled]
    keys = [_keys(file.relative_to(path)) for file in files]
    _check_columns(files, [{*p.column_names, *k} for p, k in zip(parts, keys, strict=True)])
    try:
        joined = pa.concat_tables(parts, promote_options="permissive")
    except pa.ArrowException as error:
        raise ValueError(f"{path}: its files give a column different types. {error}") from None
    starts = [0, *accumulate(part.num_rows for part in parts)]

    def place(row: int) -> str:
        number = bisect_right(starts, row) - 1
        return f"{files[number]}, row {row - starts[number] + 1}"

    table = from_arrow(path, joined, place)
    columns, sheet = dict(table.columns), Sheet(place, None, ".")
    for name in dict.fromkeys(name for each in keys for name in each):
        if all(name in part.column_names for part in parts):
            continue
        if name in columns:
            raise ValueError(f"{path}: {name!r} names folders, and a column of only some files.")
        values = [pa.repeat(k[name], p.num_rows) for k, p in zip(keys, parts, strict=True)]
        columns[name] = _key_column(sheet, name, pa.chunked_array(values))
    return replace(table, columns=columns)


def _files_in(folder: Path) -> Iterator[Path]:
    """Pass over the likes of ``_SUCCESS``, ``_metadata`` and ``.part-0.crc``."""
    for name in sorted(os.listdir(folder), key=_by_number):
        if name in _LOGS:
            raise ValueError(
                f"{folder} is a {_LOGS[name]} table, whose files may hold rows that were deleted. "
                "Export it as plain Parquet."
            )
        if (entry := folder / name).is_dir():
            if not name.startswith((".", "_")) or "=" in name:
                yield from _files_in(entry)
        elif not name.startswith((".", "_")) and not name.endswith(".crc"):
            yield entry


def _by_number(name: str) -> tuple[list[Any], str]:
    pieces = re.split("([0-9]+)", name)
    return [int(piece) if n % 2 else piece for n, piece in enumerate(pieces)], name


def _keys(file: Path) -> dict[str, str]:
    pairs = (folder.split("=", 1) for folder in file.parent.parts if "=" in folder)
    return {unquote(key): "" if value == _NULL else unquote(value) for key, value in pairs}


def _check_columns(files: Sequence[Path], names: Sequence[set[str]]) -> None:
    for file, own in zip(files, names, strict=True):
        if different := own ^ names[0]:
            raise ValueError(
                f"{files[0]} and {file} are not parts of one table: only one of them has "
                f"{listed(sorted(different))}."
            )


def _key_column(sheet: Sheet, name: str, cells: Any) -> Column:
    """A folder's name has no type, so anything but plain integers is read as a CSV's cell is."""
    if all(re.fullmatch("0|-?[1-9][0-9]{0,17}", cell) for cell in cells.unique().to_pylist()):
        return ArrowColumn(sheet.place, name, cells.cast(pa.int64()), None)
    return TextColumn(sheet, name, cells)
