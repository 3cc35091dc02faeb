"""Read separated text as people save it: unpack it, and find its encoding and its separator."""

import csv
import io
import math
import re
from collections import Counter
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
from charset_normalizer import from_bytes
from charset_normalizer.utils import identify_sig_or_bom

from onnxtrain.cli.tables.cells import BLANKS, Sheet, TextColumn
from onnxtrain.cli.tables.formats import Format
from onnxtrain.cli.tables.grid import Grid, Row, sample_of
from onnxtrain.cli.tables.table import Dialect, Table

# Legacy code pages are left out, because a wrong guess among them would pass unnoticed.
_UNICODE = ["utf_8", "utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
# A byte-order mark, or ASCII spaced with zero bytes. Only such text goes to the detector, which
# takes some short files in cp1252 or in padded UTF-8 for UTF-16.
_WIDE_TEXT = re.compile(rb"^[\xfe\xff]{2}|\0[^\0]\0{1,3}\w|\r\0\n\0")
# What UTF-8 has not, however its cells are padded: a zero within a word, or a control character.
_NOT_PADDING = re.compile(rb"\w\0+\w|[\x01-\x08\x0e-\x1f]")
# In a tie the comma loses, since it may be a decimal mark. CleverCSV and DuckDB let it win.
_SEPARATORS = "\t;,|"
_CHUNK_CELLS = 500_000
# The most that a C long holds on Windows. The csv module's own limit is 131,072 characters.
_LONGEST_CELL = 2**31 - 1


class _Text:
    """Hold a file's content, so that a pipe is read once but can be split in several ways."""

    def __init__(self, path: str, encoding: str | None) -> None:
        self.path = path
        content = _unpacked(path)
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

    def rows(self, separator: str, strict: bool = True) -> Iterator[Row]:
        lines = io.TextIOWrapper(io.BytesIO(self._content), "utf-8-sig", newline="")
        csv.field_size_limit(_LONGEST_CELL)
        # Unless strict, a quote that is never closed swallows the rest of the file.
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for cells in reader:
                yield Row(line, cells)
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                raise ValueError(
                    f"{self.path}, line {line}: a quote is not closed, or text follows it "
                    f"({error})."
                ) from None


def read_delimited(path: str, dialect: Dialect) -> Table:
    text, grid = _Text(path, dialect.encoding), Grid(path, "line", dialect)
    separator = dialect.separator or _find_separator(text, dialect)
    header = grid.header(text.rows(separator, strict=False))
    chunks = list(_in_chunks(grid.body(text.rows(separator), header)))
    sheet = Sheet(grid.place, separator, dialect.decimal)
    columns = []
    for position, name in enumerate(header.cells):
        cells = pa.chunked_array([chunk[position :: len(header.cells)] for chunk in chunks])
        columns.append(TextColumn(sheet, name or str(position + 1), pc.utf8_trim(cells, BLANKS)))
    sheet.columns = {column.name: column for column in columns}
    return grid.table(header, columns)


def _in_chunks(rows: Iterable[list[str]]) -> Iterator[pa.Array]:
    """Yield the cells row by row. Python's strings take many times the memory of Arrow's."""
    pending: list[str] = []
    for cells in rows:
        pending += cells
        if len(pending) >= _CHUNK_CELLS:
            yield pa.array(pending, pa.string())
            pending.clear()
    yield pa.array(pending, pa.string())


def _unpacked(path: str) -> bytes:
    content, compression = Path(path).read_bytes(), Format.of(path).compression
    if compression is None:
        if content.startswith((b"\x1f\x8b", b"PK\3\4")):
            raise ValueError(
                f"{path} is compressed. Give it its true ending, such as .gz or .xlsx."
            )
        return content
    try:
        return bytes(pa.input_stream(pa.py_buffer(content), compression).read())
    except OSError as error:
        raise ValueError(f"{path} is not a {compression} file, or is damaged: {error}") from None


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


def _find_separator(text: _Text, dialect: Dialect) -> str:
    """Return the separator that splits the most rows into the same number of cells."""

    def evenly_split(separator: str) -> int:
        sample = sample_of(text.rows(separator, strict=False), dialect)
        widths = Counter(len(row.cells) for row in sample)
        width, count = max(widths.items(), key=lambda item: item[::-1], default=(1, 0))
        return count if width > 1 else 0

    scores = {separator: evenly_split(separator) for separator in _SEPARATORS}
    if any(scores.values()):
        return max(scores, key=scores.__getitem__)
    return "\t" if Format.of(text.path).ending == ".tsv" else ","
