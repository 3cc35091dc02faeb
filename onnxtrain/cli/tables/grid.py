"""Find the header and the rows of data among the cells of a text file or a worksheet."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

from onnxtrain.cli.messages import counted
from onnxtrain.cli.tables.cells import BLANKS, TextColumn, looks_numeric
from onnxtrain.cli.tables.table import Dialect, Table, check_names

_SAMPLE_ROWS = 100
# What pandas calls an index that it saved and then read as a column.
_OLD_INDEX = re.compile(r"Unnamed: 0(\.\d+)?")
_TOTAL = re.compile(r"(grand )?(totals?|totale|sum|summe|gesamt|average)\W*", re.IGNORECASE)


class Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> set[int]:
        return {position for position, cell in enumerate(self.cells) if cell.strip(BLANKS)}

    @property
    def is_blank(self) -> bool:
        return not any(cell.strip(BLANKS) for cell in self.cells)


def sample_of(rows: Iterable[Row], dialect: Dialect) -> list[Row]:
    """Take the first rows that hold something, from any header's line on."""
    wanted = (row for row in rows if row.line >= (dialect.header_line or 1) and not row.is_blank)
    return list(islice(wanted, _SAMPLE_ROWS))


@dataclass
class Grid:
    path: str
    #: What the file's own program calls a row: "line" or "row".
    unit: str
    dialect: Dialect
    #: The line on which each row of data starts, as far as `body` has come.
    lines: list[int] = field(default_factory=list)
    skipped: Counter[str] = field(default_factory=Counter)

    def place(self, row: int) -> str:
        return self._at(self.lines[row])

    def header(self, rows: Iterable[Row]) -> Row:
        """Give the names of the columns, and their line. A name is empty where there is none."""
        given = self.dialect.header_line
        if not (sample := sample_of(rows, self.dialect)):
            rest = f" from {self.unit} {given} on" if (given or 0) > 1 else ""
            raise ValueError(f"{self.path} is empty{rest}.")
        if given == 0:
            return Row(0, [str(n + 1) for n in range(max(max(row.filled) for row in sample) + 1)])
        header = sample[0] if given else self._find_header(sample)
        names = [cell.strip(BLANKS) for cell in header.cells[: max(header.filled) + 1]]
        if not names[0]:
            names[0] = f"Unnamed: 0.{len(names)}" if "Unnamed: 0" in names else "Unnamed: 0"
        check_names(self._at(header.line), filter(None, names))
        return Row(header.line, names)

    def body(self, rows: Iterable[Row], header: Row) -> Iterator[list[str]]:
        """Yield the cells of each row of data, and count the rows that are none."""
        width, above = len(header.cells), f"above the header on {self.unit} {header.line}"
        for row in rows:
            is_below = row.line > header.line
            may_be_empty = self.dialect.empty_rows and len(row.cells) >= width and is_below
            if row.is_blank and not may_be_empty:
                self.skipped["that held nothing"] += is_below
            elif not is_below:
                self.skipped[above] += row.line < header.line
            elif len(row.cells) < width or (
                len(row.cells) > width and max(row.filled, default=0) >= width
            ):
                raise ValueError(
                    f"{self._at(row.line)}: the table has {counted(width, 'column')}, but this "
                    f"row, which starts with {row.cells[0][:30]!r}, has {len(row.cells)}."
                )
            else:
                self.lines.append(row.line)
                yield row.cells[:width]

    def table(self, header: Row, columns: Sequence[TextColumn], notes: Iterable[str] = ()) -> Table:
        """Make a table of the columns that have a name. The others must be empty."""
        named = {}
        for name, column in zip(header.cells, columns, strict=True):
            if name:
                named[name] = column
            else:
                column.refuse(column.stored() != "", "{} is in a column that has no name")
        index = [name for name in named if _OLD_INDEX.fullmatch(name)]
        skipped = [f"skipped {counted(n, 'row')} {why}" for why, n in self.skipped.items() if n]
        notes = [*skipped, *notes, *self._doubts(columns)]
        return Table(self.path, named, len(self.lines), index, notes)

    def _doubts(self, columns: Sequence[TextColumn]) -> Iterator[str]:
        """A last row of sums has the form of any other, and only its label gives it away."""
        for cells in (column.stored() for column in columns[:2] if self.lines):
            if _TOTAL.fullmatch(cells[-1]) and cells[-1] not in cells[:-1]:
                yield (
                    f"{self.unit} {self.lines[-1]} is labelled {cells[-1]!r}, and was read as "
                    "data. If it sums up the others, remove it"
                )

    def _at(self, line: int) -> str:
        return f"{self.path}, {self.unit} {line}"

    def _find_header(self, sample: Sequence[Row]) -> Row:
        """Find the first row that names every column with data. A title or an index leaves gaps."""
        body = sample[len(sample) // 2 :]
        counts = Counter(position for row in body for position in row.filled)
        used = {position for position, n in counts.items() if position and 2 * n > len(body)}
        header = next((row for row in sample if used <= row.filled), sample[0])
        numbers = [cell.strip() for cell in header.cells if looks_numeric(cell)]
        has_title = header is not sample[0]
        # pandas numbers the columns that have no names.
        numbered = len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]
        if numbers and not numbered and (has_title or 2 * len(numbers) >= len(header.filled)):
            above, gap = sample[sample.index(header) - 1], ""
            if has_title:
                lacking = min(used - above.filled) + 1
                gap = f" {self.unit.capitalize()} {above.line} has no name for column {lacking}."
            raise ValueError(
                f"{self._at(header.line)}: expected the names of the columns, but found numbers."
                f"{gap} Give the {self.unit} of the names with --header-line, or 0 if there are "
                "none."
            )
        return header
