"""Write a table as a workbook, with its text as text and no digit lost."""

import datetime
import math
import re
from decimal import Decimal
from typing import Any, BinaryIO

import openpyxl
import pyarrow as pa
from openpyxl.cell import WriteOnlyCell

_MOST_ROWS, _MOST_COLUMNS, _LONGEST_TEXT = 2**20 - 1, 2**14, 2**15 - 1
# What XML cannot hold, and text that would be taken for the escape of such a character.
_TO_ESCAPE = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")


def write_workbook(table: Any, file: BinaryIO, path: str) -> None:
    if table.num_rows > _MOST_ROWS or table.num_columns > _MOST_COLUMNS:
        raise ValueError(
            f"Cannot write {path}: a sheet holds {_MOST_ROWS:,} rows of {_MOST_COLUMNS:,} columns, "
            f"and the result has {table.num_rows:,} of {table.num_columns:,}. Write .csv."
        )
    columns = [[_escaped(name), *_values(table[name])] for name in table.column_names]
    for column in columns:
        if any(isinstance(value, str) and len(value) > _LONGEST_TEXT for value in column):
            raise ValueError(
                f"Cannot write {path}: a cell holds {_LONGEST_TEXT:,} characters, and the column "
                f"{column[0][:60]!r} has longer text. Write .csv."
            )
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("predictions")
    for row in zip(*columns, strict=True):
        sheet.append([_text_cell(sheet, x) if isinstance(x, str) else x for x in row])
    book.save(file)


def _text_cell(sheet: Any, text: str) -> Any:
    cell = WriteOnlyCell(sheet, text)
    cell.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error.
    return cell


def _values(column: Any) -> list[Any]:
    """Give the column's values, or else their text if a workbook would change one of them."""
    if column.type == pa.float32():
        column = column.cast(pa.string()).cast(pa.float64())  # Else 0.1 shows as 0.100000001.
    if pa.types.is_floating(column.type):
        values = column.cast(pa.float64()).to_pylist()
        return [x if x is None or math.isfinite(x) else str(x) for x in values]
    try:
        values = column.to_pylist()
        exact = all(map(_fits, values))
    except (ValueError, OverflowError):  # Python's times have no nanoseconds, and no year 10000.
        exact = False
    if not exact:
        values = column.cast(pa.string()).to_pylist()
    return [_escaped(x) if isinstance(x, str) else x for x in values]


def _fits(value: Any) -> bool:
    """A workbook has 15 digits, whole milliseconds, no time zones, and no dates before 1900."""
    if isinstance(value, int | Decimal):
        return len(Decimal(value).as_tuple().digits) <= 15
    if isinstance(value, datetime.datetime | datetime.time) and (
        value.tzinfo or value.microsecond % 1000 or getattr(value, "nanosecond", 0)
    ):
        return False
    return not isinstance(value, datetime.date) or value.year > 1900


def _escaped(text: str) -> str:
    return _TO_ESCAPE.sub(lambda found: f"_x{ord(found[0]):04X}_", text)
