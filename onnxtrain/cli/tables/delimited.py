"""Read separated text as people save it: find its encoding, its separator and its header."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from onnxtrain.cli.messages import counted
from onnxtrain.cli.tables.cells import BLANKS, Sheet, TextColumn, looks_numeric
from onnxtrain.cli.tables.table import Dialect, Table, check_names

# Legacy code pages are left out, because a wrong guess among them would pass unnoticed.
_UNICODE = ["utf_8", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
# A byte-order mark, or ASCII spaced with zero bytes. Only such text goes to the detector, which
# takes some short files in cp1252 or in padded UTF-8 for UTF-16.
_WIDE_TEXT = re.compile(rb"^[\xfe\xff]{2}|\0[^\0]\0{1,3}\w|\r\0\n\0")
# What UTF-8 has not, however its cells are padded: a zero within a word, or a control character.
_NOT_PADDING = re.compile(rb"\w\0+\w|[\x01-\x08\x0e-\x1f]")
# In a tie the comma loses, since it may be a decimal mark. CleverCSV and DuckDB let it win.
_SEPARATORS = "\t;,|"
_SAMPLE_ROWS = 100
_CHUNK_CELLS = 500_000
# The most that a C long holds on Windows. The csv module's own limit is 131,072 characters.
_LONGEST_CELL = 2**31 - 1
# What pandas calls an index that it saved and then read as a column.
_OLD_INDEX = re.compile(r"Unnamed: 0(\.\d+)?")


class _Row(NamedTuple):
    line: int
    cells: list[str]

    @property
    def filled(self) -> set[int]:
        return {position for position, cell in enumerate(self.cells) if cell.strip(BLANKS)}

    @property
    def is_blank(self) -> bool:
        return not any(cell.strip(BLANKS) for cell in self.cells)


class _Text:
    """Hold a file's content, so that a pipe is read once but can be split in several ways."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self.path = path
        content = Path(path).read_bytes()
        encoding = encoding or _find_encoding(content).replace("_", "-")
        try:
            self._content = content.decode(encoding).encode()
        except LookupError:
            raise ValueError(f"--encoding {encoding} is not a known encoding of text.") from None
        except UnicodeDecodeError as error:
            before = content[: error.start].decode(encoding, "replace")
            raise ValueError(
                f"{path}, line {len((before + '.').splitlines())}: the text is not {encoding}. "
                "Name its encoding, such as --encoding cp1252 for Western European Windows."
            ) from None

    def rows(self, separator: str, strict: bool = True) -> Iterator[_Row]:
        lines = io.TextIOWrapper(io.BytesIO(self._content), "utf-8-sig", newline="")
        csv.field_size_limit(_LONGEST_CELL)
        # Unless strict, a quote that is never closed swallows the rest of the file.
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                yield _Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise ValueError(
                    f"{self.path}, line {line}: a quote is not closed, or text follows it "
                    f"({error})."
                ) from None

    def sample(self, separator: str, first_line: int) -> list[_Row]:
        rows = self.rows(separator, strict=False)
        return list(
            islice((r for r in rows if r.line >= first_line and not r.is_blank), _SAMPLE_ROWS)
        )


def read_delimited(path: str, dialect: Dialect) -> Table:
    text = _Text(path, dialect.encoding)
    first_line = dialect.header_line or 1
    separator = dialect.separator or _find_separator(text, first_line)
    if not (sample := text.sample(separator, first_line)):
        raise ValueError(
            f"{path} is empty" + f" from line {first_line} on" * (first_line > 1) + "."
        )
    if dialect.header_line is None:
        header = _find_header(path, sample)
    elif dialect.header_line:
        header = sample[0]
    else:
        header = _Row(0, [str(n + 1) for n in range(max(max(row.filled) for row in sample) + 1)])
    names = _names(path, header)
    lines, chunks, notes = _read_body(text, separator, header.line, len(names), dialect.empty_rows)
    sheet = Sheet(path, lines, separator, dialect.decimal)
    for position, name in enumerate(names):
        cells = pa.chunked_array([chunk[position :: len(names)] for chunk in chunks])
        column = TextColumn(sheet, name or str(position + 1), pc.utf8_trim(cells, BLANKS))
        if name:
            sheet.columns[name] = column
        else:
            column.refuse(column.stored() != "", "{} is in a column that has no name")
    index = [name for name in names if _OLD_INDEX.fullmatch(name)]
    return Table(path, sheet.columns, len(lines), index, notes)


def _find_encoding(content: bytes) -> str:
    if not _WIDE_TEXT.search(start := content[:4096]) or _is_padded_utf_8(start):
        return "utf-8"
    if marked := identify_sig_or_bom(content)[0]:
        return marked  # The detector would overrule the mark of a damaged file.
    pairs = content[: len(content) // 2 * 2]  # Else UTF-16 that was cut short passes for UTF-8.
    # The default threshold is meant for prose, and rejects some tables as noise.
    match = from_bytes(pairs, threshold=math.inf, cp_isolation=_UNICODE).best()
    return match.encoding if match else "utf-8"


def _is_padded_utf_8(start: bytes) -> bool:
    """Zeros on both sides of a separator look like UTF-16, but whole words between them do not."""
    is_utf_8 = "\ufffd" not in start.decode(errors="replace")[:-1]  # The last one may be cut.
    return is_utf_8 and bool(re.search(rb"\w\w", start)) and not _NOT_PADDING.search(start)


def _find_separator(text: _Text, first_line: int) -> str:
    """Return the separator that splits the most rows into the same number of cells."""

    def evenly_split(separator: str) -> int:
        widths = Counter(len(row.cells) for row in text.sample(separator, first_line))
        width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
        return count if width > 1 else 0

    scores = {separator: evenly_split(separator) for separator in _SEPARATORS}
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    return "\t" if text.path.lower().endswith(".tsv") else ","


def _find_header(path: str, sample: Sequence[_Row]) -> _Row:
    """Find the first row that names every column with data. A title or an index leaves gaps."""
    body = sample[len(sample) // 2 :]
    counts = Counter(position for row in body for position in row.filled)
    used = {position for position, count in counts.items() if position and 2 * count > len(body)}
    header = next((row for row in sample if used <= row.filled), sample[0])
    numbers = [cell.strip() for cell in header.cells if looks_numeric(cell)]
    has_title = header is not sample[0]
    # pandas numbers the columns that have no names.
    numbered = len(numbers) > 1 and numbers == [str(n) for n in range(len(numbers))]
    if numbers and not numbered and (has_title or 2 * len(numbers) >= len(header.filled)):
        above = sample[sample.index(header) - 1]
        gap = (
            f" Line {above.line} has no name for column {min(used - above.filled) + 1}."
            if has_title
            else ""
        )
        raise ValueError(
            f"{path}, line {header.line}: expected the names of the columns, but found numbers."
            f"{gap} Give the line of the names with --header-line, or 0 if there are none."
        )
    return header


def _names(path: str, header: _Row) -> list[str]:
    names = [cell.strip(BLANKS) for cell in header.cells[: max(header.filled) + 1]]
    if not names[0]:
        names[0] = f"Unnamed: 0.{len(names)}" if "Unnamed: 0" in names else "Unnamed: 0"
    check_names(f"{path}, line {header.line}", filter(None, names))
    return names


def _read_body(
    text: _Text, separator: str, header_line: int, width: int, empty_rows: bool
) -> tuple[list[int], list[pa.Array], list[str]]:
    """Return each row's line, the cells row by row in chunks, and notes on what was skipped."""
    lines: list[int] = []
    chunks: list[pa.Array] = []
    pending: list[str] = []
    skipped: Counter[str] = Counter()
    for row in text.rows(separator):
        may_be_empty = empty_rows and len(row.cells) >= width and row.line > header_line
        if row.is_blank and not may_be_empty:
            skipped["that held nothing"] += row.line > header_line
        elif row.line <= header_line:
            skipped[f"above the header on line {header_line}"] += row.line < header_line
        elif len(row.cells) < width or (
            len(row.cells) > width and max(row.filled, default=0) >= width
        ):
            raise ValueError(
                f"{text.path}, line {row.line}: the table has {counted(width, 'column')}, but this "
                f"row, which starts with {row.cells[0][:30]!r}, has {len(row.cells)}."
            )
        else:
            lines.append(row.line)
            pending += row.cells[:width]
            # Python's strings take many times the memory of Arrow's.
            if len(pending) >= _CHUNK_CELLS:
                chunks.append(pa.array(pending, pa.string()))
                pending.clear()
    chunks.append(pa.array(pending, pa.string()))
    notes = [f"skipped {counted(count, 'row')} {why}" for why, count in skipped.items() if count]
    return lines, chunks, notes
