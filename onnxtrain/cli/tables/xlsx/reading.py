"""Turn the cells of a worksheet into a table."""

import datetime
import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Any

import numpy as np
import pyarrow as pa
from openpyxl.utils import get_column_letter

from onnxtrain.cli.messages import counted
from onnxtrain.cli.tables.cells import BLANKS, Sheet, TextColumn
from onnxtrain.cli.tables.grid import Grid, Row
from onnxtrain.cli.tables.table import Array, Column, Dialect, Table
from onnxtrain.cli.tables.typed import ArrowColumn
from onnxtrain.cli.tables.xlsx.worksheet import EMPTY, Cell, load_worksheet
from onnxtrain.data.text import Vocabulary

_SUMMARY = re.compile(r"=(?:SUM|SUBTOTAL|AVERAGE)\((?:\d+, ?)?(.*)\)", re.IGNORECASE)


class WorkbookColumn(TextColumn):
    """Cells are read as those of a text file, but a stored number needs no decimal mark."""

    def __init__(self, sheet: Sheet, name: str, cells: Sequence[Cell]) -> None:
        shown = [_shown(cell) for cell in cells]
        super().__init__(sheet, name, _as_arrow(shown))
        self._source = cells
        numerals = [_numeral(cell.value, text) for cell, text in zip(cells, shown, strict=True)]
        self._numerals = sheet.columns[name] = TextColumn(sheet, name, _as_arrow(numerals))

    def text(self, vocabulary: Vocabulary | None = None) -> Array:
        self._check(exact=True)
        failed = np.array([cell.is_error and cell.value != "#N/A" for cell in self._source])
        self.refuse(failed, "{} is a spreadsheet's error")
        return super().text(vocabulary)

    def _numbers(self) -> Array:
        self._check(exact=False)
        return self._numerals._numbers()

    def to_keep(self) -> Column:
        """Keep the type that all cells have, if they have one."""
        self._check(exact=True)
        values = [cell.value for cell in self._source]
        kinds = {type(value) for value in values if value is not None}
        if not (len(kinds) == 1 or kinds == {int, float}) or kinds & {str, datetime.timedelta}:
            return self
        if kinds == {datetime.datetime} and not any(" " in text for text in self.stored()):
            values = [value and value.date() for value in values]
        return ArrowColumn(self.place, self.name, pa.chunked_array([values]), None)

    def _check(self, exact: bool) -> None:
        for row, cell in enumerate(self._source):
            if cell.fault is not None:
                raise self.error(row, cell.fault)
        if exact:
            self.refuse(
                np.array([_is_long(cell.value) for cell in self._source]),
                "{} may have lost digits, since a workbook keeps only 15 of a number. Store ids "
                "as text",
            )


def read_workbook(path: str, dialect: Dialect) -> Table:
    source = load_worksheet(path, dialect.sheet)
    grid, cells = Grid(source.name, "row", dialect), source.rows
    # A table need not start in column A.
    filled = {n for row in cells.values() for n, cell in row.items() if _shown(cell)}
    span = range(min(filled, default=1), max(filled, default=0) + 1)
    rows = [
        Row(line, [_shown(cells.get(line, {}).get(n, EMPTY)) for n in span])
        for line in range(1, max(cells, default=0) + 1)
    ]
    line, names = grid.header(rows)
    header = Row(line, names + [""] * (len(span) - len(names)))
    named = dict(zip(span, header.cells, strict=True))
    totals = {line for line, row in cells.items() if _has_totals(line, row, named)}
    list(grid.body((row for row in rows if row.line not in totals), header))
    sheet, columns = Sheet(grid.place, None, dialect.decimal), []
    for n, name in named.items():
        own = [cells.get(line, {}).get(n, EMPTY) for line in grid.lines]
        columns.append(WorkbookColumn(sheet, name or str(n), own))

    notes = [f"skipped the totals in row {line}" for line in sorted(totals)]
    if source.chosen:
        notes.append("took this sheet for the table. --sheet chooses another")
    if hidden := len(source.hidden.intersection(grid.lines)):
        notes.append(f"read {counted(hidden, 'hidden row')} too")
    if merged := len(source.merged.intersection(grid.lines)):
        notes.append(f"gave {counted(merged, 'row')} the value of a merged cell above")
    return grid.table(header, columns, notes)


def _has_totals(line: int, row: Mapping[int, Cell], names: Mapping[int, str]) -> bool:
    """Tell whether a cell sums up its own column above it, which a running total does not do."""
    for column, cell in row.items():
        if summary := _SUMMARY.fullmatch((cell.formula or "").replace("$", "")):
            own = get_column_letter(column)
            above = re.fullmatch(rf"{own}\d+:{own}(\d+)", summary[1])
            if (above and int(above[1]) < line) or summary[1].endswith(f"[{names.get(column)}]"):
                return True
    return False


def _is_long(value: Any) -> bool:
    return isinstance(value, int | float) and abs(value) >= 1e15


def _shown(cell: Cell) -> str:
    """Spell a value as a text file would have it, with dates as in ISO 8601."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        value = value.date()
    return "" if value is None else str(value).strip(BLANKS)


def _numeral(value: Any, shown: str) -> str:
    """Spell 1.234 as 1234e-3, which reads the same whatever the mark of numbers stored as text."""
    if not isinstance(value, float):
        return shown
    sign, digits, exponent = Decimal(shown).as_tuple()
    return f"{'-' * sign}{''.join(map(str, digits))}e{exponent}"


def _as_arrow(cells: list[str]) -> Any:
    return pa.chunked_array([cells], pa.string())
