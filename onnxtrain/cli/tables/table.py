"""A table's columns get a type only when they are used, so that none is guessed."""

import fnmatch
import re
import unicodedata
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from onnxtrain.cli.messages import listed
from onnxtrain.data.text import Vocabulary

Array: TypeAlias = NDArray[Any]
#: Names the file, and the line or the row in it, that a row of the table came from.
Place: TypeAlias = Callable[[int], str]


@dataclass(frozen=True)
class Dialect:
    """Describe a text file or a workbook. Whatever is None is found from the file."""

    encoding: str | None = None
    separator: str | None = None
    decimal: str | None = None
    #: Counted from 1. With 0 there is no header.
    header_line: int | None = None
    #: Whether a row with all its cells, and nothing in them, is data. An empty line never is.
    empty_rows: bool = False
    sheet: str | None = None


class Column(ABC):
    """A column holds a value, or an array of values, for each row."""

    name: str
    place: Place
    #: The shape of one row's values.
    shape: tuple[int, ...] = ()

    def error(self, row: int, problem: str) -> ValueError:
        """Build an error that names the file, the row and the column."""
        return ValueError(f"{self.place(row)}, column {self.name!r}: {problem}.")

    def to_keep(self) -> "Column":
        """Give the column as it is to be copied to a result."""
        return self

    @property
    @abstractmethod
    def is_numeric(self) -> bool:
        """Tell whether the column is meant to hold numbers, though some cells may not."""

    @property
    def holds_numbers(self) -> bool:
        """Tell whether the values are amounts or truth values, rather than codes such as 007."""
        return self.is_numeric

    @property
    def holds_text(self) -> bool:
        return True

    @property
    def _has_numeric_labels(self) -> bool:
        return self.is_numeric

    @abstractmethod
    def stored(self) -> Array:
        """Return the values in the file's own type."""

    @abstractmethod
    def text(self, vocabulary: Vocabulary | None = None) -> Array:
        """Return the values as strings, with missing ones spelled as any `vocabulary` has them."""

    @abstractmethod
    def _numbers(self) -> Array:
        """Return the values as numbers, with NaN for a missing one."""

    def numbers(self, dtype: np.dtype[Any] | None = None, allow_missing: bool = False) -> Array:
        """Return the values as finite numbers, of a type `dtype` that must be able to hold them."""
        values = self._numbers()
        if not allow_missing or (dtype is not None and dtype.kind != "f"):
            self.refuse(np.isnan(values), "the value is missing. Fill it in, or remove the row")
        self.refuse(np.isinf(values), "the value is infinite")
        if dtype is None:
            return values
        with np.errstate(all="ignore"):
            cast = values.astype(dtype, copy=False)
        changed = np.isinf(cast) if dtype.kind == "f" else cast != values
        self.refuse(changed, f"{{}} does not fit the model's input, which is {dtype}")
        return cast

    def lists(self) -> tuple[Array, Array] | None:
        """If each row is a list of numbers, return all those in one array, and each row's count."""
        if len(self.shape) != 1:
            return None
        return (values := self.numbers()).ravel(), np.full(len(values), self.shape[0])

    def labels(self, known: Array | None = None, advice: str = "") -> Array:
        """Return the values as class labels, which must be among the `known` ones, if any."""
        values = self._labels_like(known)
        if known is not None and not self.shape:
            self.check_among(values, known, "classes", advice)
        return values

    def new_labels(self, known: Array) -> list[Any]:
        """List the labels that are not among the `known` ones, in sorted order."""
        return sorted(set(self._labels_like(known).ravel().tolist()) - set(known.tolist()))

    def _labels_like(self, known: Array | None) -> Array:
        numeric = self._has_numeric_labels if known is None else known.dtype.kind in "biuf"
        if numeric:
            values = self.numbers()
            if values.dtype.kind == "f" and np.abs(values).max() < 2**53 and not (values % 1).any():
                values = values.astype(np.int64)
        else:
            values = self.text()
            self.refuse(values == "", "the label is missing. Fill it in, or remove the row")
        return values

    def check_among(self, values: Array, known: Array, noun: str, advice: str = "") -> None:
        shown = listed(known.tolist()).replace("{", "{{").replace("}", "}}")
        self.refuse(
            ~np.isin(values, known), f"{{}} is not one of the model's {noun}, {shown}{advice}"
        )

    def refuse(self, wrong: Array, problem: str) -> None:
        """Raise at the first value that is `wrong`. It replaces the ``{}`` in `problem`."""
        if wrong.any():
            first = np.unravel_index(wrong.argmax(), wrong.shape)
            value = np.asarray(self.stored()[first]).item()
            others = int(wrong.sum()) - 1
            raise self.error(
                int(first[0]),
                problem.format(_shown(value))
                + (f" ({others} more in this column)" if others else ""),
            )


@dataclass(frozen=True)
class Table:
    path: str
    columns: Mapping[str, Column]
    n_rows: int
    #: The columns that hold a saved index. They are read only when asked for by name.
    index: Sequence[str] = ()
    #: What was passed over, to tell the user.
    notes: Sequence[str] = ()

    def find(self, name: str) -> Column | None:
        """Find the column of this name, or the only one that differs in case or punctuation."""
        if name in self.columns:
            return self.columns[name]
        similar = [other for other in self.columns if _plain(other) == _plain(name)]
        return self.columns[similar[0]] if len(similar) == 1 else None

    def column(self, name: str, purpose: str) -> Column:
        if (column := self.find(name)) is None:
            raise ValueError(
                f"{self.path} has no column {name!r} for {purpose}. It has {listed(self.columns)}."
            )
        return column

    def select(self, patterns: Iterable[str], purpose: str) -> list[Column]:
        """Return the columns that names or glob patterns stand for, each once."""
        names: list[str] = []
        for pattern in patterns:
            names += self._matching(pattern) or [self.column(pattern, purpose).name]
        return [self.columns[name] for name in dict.fromkeys(names)]

    def _matching(self, pattern: str) -> list[str]:
        """As with a name, letter case is ignored only if nothing matches as it is written."""
        if pattern in self.columns:
            return [pattern]
        if matching := fnmatch.filter(self.columns, pattern):
            return matching
        if set(pattern).isdisjoint("*?["):
            return []
        return [name for name in self.columns if fnmatch.fnmatch(name.lower(), pattern.lower())]


def check_names(place: str, names: Iterable[str]) -> None:
    seen = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{place}: two columns are named {name!r}. Rename one.")
        seen.add(name)


def _shown(value: object) -> str:
    text = repr(value)
    return text if len(text) <= 80 else f"{text[:60]}… ({len(text):,} characters)"


def _plain(name: str) -> str:
    """Converters turn a column's name into an identifier, and people change its case."""
    return re.sub(r"\W", "_", unicodedata.normalize("NFC", name)).lstrip("_").casefold()


def whole_spellings(categories: Iterable[str]) -> dict[str, str]:
    """Map both 12 and 12.0 to the category of either spelling. pandas adds .0 if there is a gap."""
    matches = [m for text in categories if (m := re.fullmatch(r"(-?\d+)(\.0)?", text))]
    either = {match[1] + end: match[0] for match in matches for end in ("", ".0")}
    return either | {match[0]: match[0] for match in matches}
