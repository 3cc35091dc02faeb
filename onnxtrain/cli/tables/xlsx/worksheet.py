"""Choose a workbook's sheet, and find the value of each of its cells."""

import io
import re
import warnings
import zipfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import openpyxl
from openpyxl.utils.escape import unescape

from onnxtrain.cli.messages import listed

_NEEDS_CALCULATION = re.compile(rb"fullCalcOnLoad=.(1|true)")


class Cell(NamedTuple):
    value: Any
    formula: str | None = None
    is_error: bool = False
    #: Why the cell cannot be used. That matters only if its column is.
    fault: str | None = None


EMPTY = Cell(None)


@dataclass
class Worksheet:
    #: The file's, with that of the sheet if there are several.
    name: str
    #: Whether it was picked for the user, from several that hold something.
    chosen: bool = False
    #: The cells that hold something, by row and column, both counted from 1.
    rows: dict[int, dict[int, Cell]] = field(default_factory=dict)
    #: The rows that are hidden, and those that got a value from a merged cell.
    hidden: set[int] = field(default_factory=set)
    merged: set[int] = field(default_factory=set)


def load_worksheet(path: str, title: str | None) -> Worksheet:
    content = io.BytesIO(Path(path).read_bytes())
    book = _load(path, content, results=False)
    sheet = _choose_sheet(path, book, title)
    found = Worksheet(f"{path}, sheet {sheet.title!r}" if len(book.worksheets) > 1 else path)
    found.chosen = title is None and sum(bool(_cells_of(s)) for s in book.worksheets) > 1
    cells = _cells_of(sheet)
    formulas = {place: cell for place, cell in cells.items() if cell.data_type == "f"}
    results = _results(path, content, sheet.title, formulas) if formulas else {}
    for place, cell in cells.items():
        row, column = place
        found.rows.setdefault(row, {})[column] = results.get(place) or _read_cell(cell)
    found.hidden = {row for row, dimension in sheet.row_dimensions.items() if dimension.hidden}
    for area in sheet.merged_cells.ranges:
        _spread(found, area)
    return found


def _load(path: str, content: io.BytesIO, results: bool) -> Any:
    """Load a workbook with its formulas, or else with their results. openpyxl cannot do both."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")  # They tell of what saving the workbook would lose.
            return openpyxl.load_workbook(content, data_only=results, keep_links=False)
    except MemoryError:
        raise
    except Exception as error:  # openpyxl lets those of zipfile, zlib and its parsers through.
        raise ValueError(
            f"{path} is not an .xlsx workbook, or is damaged, or has a password: {error}"
        ) from None


def _cells_of(sheet: Any) -> dict[tuple[int, int], Any]:
    """`iter_rows` would make every cell up to the last formatted one, of which there are 2³⁴."""
    return {place: cell for place, cell in sheet._cells.items() if cell.value is not None}


def _choose_sheet(path: str, book: Any, title: str | None) -> Any:
    sheets = {sheet.title: sheet for sheet in book.worksheets}
    if title is not None:
        # As in Excel, letter case does not tell sheets apart.
        named = [s for name, s in sheets.items() if name.strip().lower() == title.strip().lower()]
        if title not in sheets and len(named) != 1:
            raise ValueError(f"{path} has no sheet {title!r}. It has {listed(sheets)}.")
        return sheets[title] if title in sheets else named[0]
    filled = [name for name, sheet in sheets.items() if _cells_of(sheet)]
    filled = [name for name in filled if sheets[name].sheet_state == "visible"] or filled
    # A sheet of notes has a single row or a single column.
    filled = [name for name in filled if _is_table(sheets[name])] or filled
    if len(filled) > 1:
        raise ValueError(f"{path} has several sheets, {listed(filled)}. Choose one with --sheet.")
    if not filled:
        strict = "" if sheets else " If it is Strict Open XML, save it as a plain Excel workbook."
        raise ValueError(f"{path} is empty.{strict}")
    return sheets[filled[0]]


def _is_table(sheet: Any) -> bool:
    return all(len(set(numbers)) > 1 for numbers in zip(*_cells_of(sheet), strict=True))


def _results(
    path: str, content: io.BytesIO, title: str, formulas: dict[tuple[int, int], Any]
) -> dict[tuple[int, int], Cell]:
    """Read what the program that saved the workbook had calculated, if it calculates at all."""
    sheet = _load(path, content, results=True)[title]
    saved = {place: sheet.cell(*place) for place in formulas}
    # XlsxWriter stores 0 for every result, and asks for a calculation when the file is opened.
    # openpyxl reports that request for every file, so it is looked up here.
    with zipfile.ZipFile(content) as archive:
        parts = (archive.read(n) for n in archive.namelist() if n.endswith("workbook.xml"))
        asks = any(map(_NEEDS_CALCULATION.search, parts))
    stand_ins = asks and not any(cell.value for cell in saved.values())
    found = {}
    for place, cell in saved.items():
        formula = str(getattr(formulas[place].value, "text", formulas[place].value))
        # A result of "" is loaded as None too, but has the type of text.
        if cell.data_type != "str" and (stand_ins or cell.value is None):
            fault = (
                f"the formula {formula[:60]!r} has no saved result. Open the workbook in a "
                "spreadsheet program, let it calculate, and save it"
            )
            found[place] = Cell(formula, formula, fault=fault)
        else:
            found[place] = _read_cell(cell)._replace(formula=formula)
    return found


def _read_cell(cell: Any) -> Cell:
    value = cell.value
    if isinstance(value, str):
        value = unescape(value)
    elif isinstance(value, float) and value.is_integer() and abs(value) < 1e15:
        value = int(value)
    if type(value) is int and abs(value) >= 2**63:
        value = float(value)
    # Postal codes are often numbers that only their format gives leading zeros.
    if type(value) is int and value >= 0 and re.fullmatch("00+", cell.number_format):
        value = str(value).zfill(len(cell.number_format))
    return Cell(value, is_error=cell.data_type == "e")


def _spread(sheet: Worksheet, area: Any) -> None:
    """A cell that is merged downward is each row's value. Across columns it is nobody's."""
    first = sheet.rows.get(area.min_row, {}).get(area.min_col)
    if first is None:
        return
    if area.max_col > area.min_col:
        fault = f"the cells {area.coord} are merged across columns. Give each its own value"
        first = first._replace(fault=fault)
    for line in sheet.rows.keys() & range(area.min_row, area.max_row + 1):
        row = sheet.rows[line]
        row.update(dict.fromkeys(range(area.min_col, area.max_col + 1), first._replace(value=None)))
        row[area.min_col] = first
        if line > area.min_row:
            sheet.merged.add(line)
