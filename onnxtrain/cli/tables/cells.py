"""Read the cells of a text file as numbers or as text."""

from __future__ import annotations

import re
import unicodedata
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from onnxtrain.cli.tables.table import Array, Column, Place, whole_spellings
from onnxtrain.cli.tables.typed import as_integers, may_be_rounded
from onnxtrain.data.text import Vocabulary

#: Trimmed from both ends of a cell: spaces of all kinds, and the padding of fixed-width exports.
BLANKS = " \t\r\n\0\u00a0\u200b\u202f\u3000\ufeff"
_MISSING = pa.array(["", "na", "n/a", "#n/a", "nan", "null", "none", "<na>", "?"])
# In text, only what pandas reads as missing is: "none" and "?" are as likely to be categories.
_MISSING_TEXT = {"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "None", "<NA>"}
_TRUTHS = pa.array(["false", "true"])
_CODE = "^0[0-9]"
_GROUPING = {".": ", '’\u00a0\u202f", ",": ". '’\u00a0\u202f"}


def _number(mark: str) -> str:
    grouped = f"[1-9][0-9]{{0,2}}([{_GROUPING[mark]}][0-9]{{3}})+"
    digits = f"([0-9]+|{grouped})([{mark}][0-9]*)?|[{mark}][0-9]+"
    return f"(?i)^[-+−]?(({digits})(e[-+]?[0-9]+)?|inf|infinity)$"


#: The pattern of a number, for each decimal mark.
_NUMBER = {mark: _number(mark) for mark in _GROUPING}


def looks_numeric(cell: str) -> bool:
    return any(re.match(pattern, cell.strip(BLANKS)) for pattern in _NUMBER.values())


def _composed(text: str) -> str:
    """macOS stores accents apart from their letters."""
    return unicodedata.normalize("NFC", text)


@dataclass
class Sheet:
    """Hold what the columns of one file share."""

    place: Place
    separator: str | None
    #: The decimal mark, if the user gave it.
    decimal: str | None
    columns: dict[str, TextColumn] = field(default_factory=dict)

    @cached_property
    def marks(self) -> set[str]:
        """Collect the decimal marks of the columns that can be read in only one way."""
        return {c.marks[0] for c in self.columns.values() if len(c.marks) == 1 and c.is_clean}


class TextColumn(Column):
    def __init__(self, sheet: Sheet, name: str, cells: Any) -> None:
        self.sheet, self.place, self.name = sheet, sheet.place, name
        # Each distinct cell is parsed once.
        encoded = cells.combine_chunks().dictionary_encode()
        self._cells, self._rows = encoded.dictionary, encoded.indices.to_numpy()

    def stored(self) -> Array:
        return self._by_row(self._cells)

    def text(self, vocabulary: Vocabulary | None = None) -> Array:
        cells = [_composed(cell) for cell in self._cells.to_pylist()]
        if vocabulary is not None:
            missing, known = vocabulary.missing, vocabulary.categories
            meanings = {} if missing is None else dict.fromkeys(_MISSING_TEXT, missing)
            meanings |= whole_spellings(known)
            # Cells are trimmed and composed, which the model's categories may not be.
            meanings |= {_composed(category.strip(BLANKS)): category for category in known}
            meanings |= {category: category for category in known}
            cells = [meanings.get(cell, cell) for cell in cells]
        return self._by_row(np.array(cells, object))

    @property
    def is_numeric(self) -> bool:
        numbers = self._by_row(self._fits[self.marks[0]])
        return bool(2 * numbers.sum() > (~self._by_row(self._missing)).sum())

    @property
    def holds_numbers(self) -> bool:
        return self._has_truths or (self.is_numeric and not self._matches(_CODE).any())

    @property
    def _has_truths(self) -> bool:
        return bool(
            (np.asarray(pc.is_in(pc.utf8_lower(self._cells), _TRUTHS)) | self._missing).all()
        )

    @property
    def _has_numeric_labels(self) -> bool:
        """Codes such as 007, and a mix such as 1, 2 and 3+, are text."""
        return self.is_numeric and self.is_clean and not self._matches(_CODE).any()

    def _labels_like(self, known: Array | None) -> Array:
        failed = self._matches("^#([A-Z/0]+[!?]|N/A)$")
        self.refuse(self._by_row(failed), "{} is a spreadsheet's error, not a label")
        return super()._labels_like(known)

    @cached_property
    def marks(self) -> list[str]:
        """List the decimal marks with which the most cells are numbers."""
        counts = {mark: fits.sum() for mark, fits in self._fits.items()}
        return [mark for mark, count in counts.items() if count == max(counts.values())]

    @property
    def is_clean(self) -> bool:
        """Tell whether each cell is a number or missing."""
        return bool((self._fits[self.marks[0]] | self._missing).all())

    def _numbers(self) -> Array:
        if self._has_truths:
            return self._by_row(pc.index_in(pc.utf8_lower(self._cells), _TRUTHS))
        mark = self.sheet.decimal or self.marks[0]
        wrong = self._by_row(~self._fits[mark] & ~self._missing)
        if wrong.any():
            self.refuse(wrong, "{} is not a number" + self._advice(wrong, mark))
        if self.sheet.decimal is None and len(self.marks) > 1:
            mark = self._settle_mark()
        plain = pc.replace_substring_regex(self._cells, f"^[+]|[{_GROUPING[mark]}]", "")
        plain = pc.replace_substring(pc.replace_substring(plain, mark, "."), "−", "-")
        numbers = pc.if_else(self._missing, None, plain).cast(pa.float64())
        if self._matches("^[-+]?[0-9]+$").all() or may_be_rounded(numbers):
            numbers = as_integers(pc.replace_substring_regex(plain, "[.]0*$", ""), numbers)
        return self._by_row(numbers)

    def _advice(self, wrong: Array, mark: str) -> str:
        first = int(wrong.argmax())
        if looks_numeric(self.stored()[first]):
            return f" with the decimal mark {mark!r}"
        if not self.is_numeric:
            return ". If the model does not need this column, leave it out with --ignore"
        if not any(looks_numeric(c.stored()[first]) for c in self.sheet.columns.values()):
            return ". If this row holds units or headings, remove it or see --header-line"
        return ""

    def _settle_mark(self) -> str:
        """Choose the decimal mark when the cells are numbers with either mark, such as 1,234."""
        marked = self._matches("[.,]")
        if not marked.any():
            return "."
        # Between commas a point is nearly always decimal. A "1,2" elsewhere may be just a list.
        likely_point = self.sheet.separator == "," and not self._matches(",").any()
        marks = self.sheet.marks | ({"."} if likely_point else set())
        if len(marks) != 1:
            self.refuse(
                self._by_row(marked),
                "{} may have a decimal mark or a thousands separator. Pass --decimal point or "
                "--decimal comma",
            )
        return marks.pop()

    @cached_property
    def _fits(self) -> dict[str, Array]:
        return {mark: self._matches(pattern) for mark, pattern in _NUMBER.items()}

    @cached_property
    def _missing(self) -> Array:
        return np.asarray(pc.is_in(pc.utf8_lower(self._cells), _MISSING))

    def _matches(self, pattern: str) -> Array:
        return np.asarray(pc.match_substring_regex(self._cells, pattern))

    def _by_row(self, distinct: Any) -> Array:
        rows: Array = np.asarray(distinct)[self._rows]
        return rows
