"""Decide how a new model takes each column: as numbers, as categories, or not at all."""

import re
from argparse import Namespace
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxtrain.cli.messages import counted, listed, say
from onnxtrain.cli.tables import Column, Table
from onnxtrain.data.text import Vocabulary
from onnxtrain.graph import Array

#: The category of a missing value, as in an exported pipeline.
MISSING = "nan"
_AS_TEXT = Vocabulary((), MISSING)
# Names of whole numbers that identify something, and measure nothing.
_CODE_NAME = re.compile(
    r"(?i:(^|[\W_])(id|code|zip|zipcode|postcode)$|^(index|rownames)$)|[a-z](ID|Id|Code)$"
)
_DATE = re.compile(
    r"(\d{4}([-/.])\d\d?\2\d\d?|\d\d?([-/.])\d\d?\3\d{4}|\d\d?/\d\d?/\d\d"
    r"|\d\d?[- ][A-Za-z]{3,9}[- ]\d\d(\d\d)?|[A-Za-z]{3,9} \d\d?, \d{4})([ T]\d.*)?"
)
_AMOUNT = re.compile(r"[-+(]?([$€£¥]\s?-?[\d.,\s]+|[\d.,\s]+[$€£¥%])\)?")
# Fewer values than this may all differ by chance.
_FEW = 20


@dataclass(frozen=True)
class Features:
    #: In the order that the model takes them.
    names: list[str]
    categorical: list[str]

    @classmethod
    def choose(cls, table: Table, arguments: Namespace, reserved: Sequence[Column]) -> Self:
        """Take the columns that a model can learn from, and any that a flag names."""
        unwanted = [*reserved, *table.select(arguments.ignore, "--ignore")]
        named = table.select(arguments.features, "--features")
        forced = table.select(arguments.categorical, "--categorical")
        names, categorical = [], []
        for column in named or table.columns.values():
            if column in unwanted:
                continue
            is_category = column in forced or _holds_categories(column)
            if not named and column not in forced and (why := _why_not(table, column, is_category)):
                say(f"{table.path}: left out {column.name!r}, which {why}.")
                continue
            if is_category and column not in forced:
                _refuse_amounts(column)
            if not is_category and getattr(arguments, "dtype", None) != "float64":
                _warn_of_rounding(column)
            names.append(column.name)
            categorical += [column.name] * is_category
        if not names:
            raise ValueError(
                f"{table.path} has no column to learn from. Name some with --features."
            )
        arrays = [name for name in names if table.columns[name].shape]
        if arrays and categorical:
            raise ValueError(
                f"{table.path}: a new model cannot take both arrays, as in {listed(arrays)}, and "
                f"categories, as in {listed(categorical)}. Leave one kind out with --ignore."
            )
        return cls(names, categorical)

    @property
    def numeric(self) -> list[str]:
        return [name for name in self.names if name not in self.categorical]

    def read(self, table: Table, dtype: np.dtype[np.floating]) -> dict[str, Array]:
        columns = {name: table.column(name, "a feature of the model") for name in self.names}
        return {
            name: column.text(_AS_TEXT) if name in self.categorical else column.numbers(dtype, True)
            for name, column in columns.items()
        }


def mostly_distinct(values: Array) -> bool:
    """Tell whether too few values repeat for them to be categories or classes."""
    distinct = len(set(values.tolist()))
    return distinct > _FEW and 2 * distinct > len(values)


def _holds_categories(column: Column) -> bool:
    if not column.holds_numbers:
        return column.holds_text
    if not _CODE_NAME.search(column.name):
        return False
    try:
        return _is_whole(column)
    except ValueError:  # Some of the ids have letters.
        return True


def _numbers(column: Column) -> Array:
    try:
        return column.numbers(allow_missing=True)
    except ValueError as error:
        advice = "If these are no amounts, name the column in --categorical or --ignore."
        raise ValueError(f"{error} {advice}") from None


def _is_whole(column: Column) -> bool:
    return not column.shape and not (column.numbers(allow_missing=True) % 1 > 0).any()


def _why_not(table: Table, column: Column, is_category: bool) -> str | None:
    """Say what is wrong with a column, if a model could only learn its rows by heart from it."""
    if column.name in table.index:
        return "is a saved index"
    if not is_category and not column.holds_numbers:
        return "holds neither numbers nor text"
    values = column.text(_AS_TEXT) if is_category else _numbers(column)
    present = values[values != MISSING if is_category else ~np.isnan(values)]
    if not present.size:
        return "is empty"
    if (values == values[0]).all() or (not is_category and np.ptp(present.astype(float)) == 0):
        return "has only one value"
    distinct = set() if column.shape else set(present.tolist())
    is_unique, advice = len(distinct) == table.n_rows, "Name it in --features to use it"
    if not is_category:
        is_run = is_unique and _is_whole(column) and max(distinct) - min(distinct) < table.n_rows
        return f"numbers the rows. {advice}" if is_run else None
    if all(map(_DATE.fullmatch, distinct)):
        return "holds dates. Give what matters of them, such as the month, a column of its own"
    _refuse_amounts(column)
    if is_unique or mostly_distinct(present):
        values_in = f"{counted(len(distinct), 'value')} in {counted(len(present), 'row')}"
        return f"has {values_in}, as ids, names and free text do. {advice}"
    return None


def _refuse_amounts(column: Column) -> None:
    """As categories, $1,200 and $1,210 would have nothing in common."""
    values = column.text(_AS_TEXT)
    amounts = {value for value in set(values.tolist()) if _AMOUNT.fullmatch(value)}
    is_amount = np.array([value in amounts for value in values])
    if 2 * is_amount.sum() > (values != MISSING).sum():
        column.refuse(
            is_amount,
            "{} is a number with a unit. Remove the unit, or name the column in --categorical or "
            "--ignore",
        )


def _warn_of_rounding(column: Column) -> None:
    """A column is rounded to float32 before it is standardized, which can flatten timestamps."""
    values = column.numbers(allow_missing=True).astype(float)
    present = values[~np.isnan(values)]
    if present.size and 0 < np.ptp(present) < 100 * np.finfo(np.float32).eps * abs(present).max():
        say(
            f"warning: the values of {column.name!r} are too close for float32 to tell apart well. "
            "Subtract a constant from them, or pass --dtype float64."
        )
