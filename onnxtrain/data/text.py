"""Match text to the categories that a model knows, and spell missing values as it does."""

import unicodedata
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from onnxtrain.errors import warn
from onnxtrain.graph import Array


@dataclass(frozen=True)
class Vocabulary:
    """What a model's encoders know of one column of text."""

    categories: tuple[str, ...]
    #: The text that stands for a missing value, since a tensor of strings has no null. None if
    #: the model takes no missing values.
    missing: str | None


#: For each text input, the vocabulary of each column, or None where no encoder reads it.
Vocabularies: TypeAlias = Mapping[str, Sequence[Vocabulary | None]]


def is_missing(item: Any) -> bool:
    """Tell whether `item` is None, NaN or pandas' NA."""
    if isinstance(item, float | np.floating):
        return bool(np.isnan(item))
    return item is None or type(item).__name__ == "NAType"


def spelled(label: str, text: Array, vocabularies: Sequence[Vocabulary | None]) -> Array:
    """Spell the missing values in a copy of `text`, which has a vocabulary for each column."""
    if not any(vocabularies) or text.size != len(text) * len(vocabularies):
        return text
    columns = text.astype(object).reshape(len(text), -1)
    for column, vocabulary in zip(columns.T, vocabularies, strict=True):
        if vocabulary is not None:
            _spell_missing(column, vocabulary)
            _warn_of_near_misses(label, column, vocabulary)
    return columns.reshape(text.shape)


def _spell_missing(column: Array, vocabulary: Vocabulary) -> None:
    if vocabulary.missing is None:
        return
    # A pipeline that has seen both None and NaN tells them apart.
    has_both = {"None", "nan"} <= set(vocabulary.categories)
    for row, item in enumerate(column):
        if is_missing(item):
            own = "None" if item is None else "nan"
            column[row] = own if has_both else vocabulary.missing


def _warn_of_near_misses(label: str, column: Array, vocabulary: Vocabulary) -> None:
    given = {item for item in column if isinstance(item, str)}
    if not (unknown := given - {*vocabulary.categories, vocabulary.missing}):
        return
    similar = {_folded(category): category for category in vocabulary.categories}
    if near := sorted(item for item in unknown if _folded(item) in similar):
        warn(
            f"{label} has {near[0]!r}, which the model takes for an unknown category, though it "
            f"knows {similar[_folded(near[0])]!r}. Match its letter case and spacing."
        )


def _folded(text: str) -> str:
    return unicodedata.normalize("NFC", text).strip().casefold()
