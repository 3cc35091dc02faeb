"""Targets for CTC: a sequence of labels for each row, which is not aligned to its frames."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxtrain.data.conversion import is_pandas, refuse_masked
from onnxtrain.data.sample_weights import read_sample_weight
from onnxtrain.data.tables import Table
from onnxtrain.data.targets import (
    IGNORED,
    TARGET,
    UNLABELLED,
    Coding,
    Link,
    check_rows,
    read_target,
)
from onnxtrain.errors import warn
from onnxtrain.graph import Array, DType


def read_sequences(y: Any, name: str = "y") -> Array:
    """Convert `y` to a matrix of class indices, with its rows padded at their ends."""
    refuse_masked(name, y)
    ragged = (is_pandas(y) or isinstance(y, np.ndarray)) and y.ndim == 1 and y.dtype == object
    if ragged or isinstance(y, list | tuple):
        y = _padded([np.asarray(row) for row in y], name)
    elif np.shape(y)[1:] == (0,):
        y = np.full((len(y), 1), IGNORED)
    labels = read_target(y, None, name)
    if labels.ndim != 2 or labels.dtype.kind not in "iuf" or (labels % 1).any():
        raise _not_sequences(name, f"{labels.dtype} of shape {list(labels.shape)}")
    padding = labels == IGNORED
    for row, _ in np.argwhere(padding[:, :-1] > padding[:, 1:])[:1]:
        raise ValueError(f"Row {row} of {name} has a label after {IGNORED}, which pads its end.")
    return labels.astype(np.int64, copy=False)


def _padded(rows: list[Array], name: str) -> Array:
    for number, row in enumerate(rows):
        if row.ndim != 1 or (row.size and row.dtype.kind not in "iuf"):
            raise _not_sequences(name, f"{row.dtype} of shape {list(row.shape)} in row {number}")
    y = np.full((len(rows), max([1, *map(len, rows)])), float(IGNORED))
    for padded, row in zip(y, rows, strict=True):
        padded[: len(row)] = row
    return y


def _not_sequences(name: str, found: str) -> ValueError:
    return ValueError(
        f"For CTC, {name} must hold each row's class indices, as lists or as a matrix padded with "
        f"{IGNORED}, but it holds {found}."
    )


def count_too_long(codes: Array, n_frames: int) -> int:
    """Count the rows that lack a frame for each label, and for the blank between equal ones."""
    present = codes >= 0
    repeated = present[:, 1:] & (codes[:, 1:] == codes[:, :-1])
    return int((present.sum(1) + repeated.sum(1) > n_frames).sum())


def report_too_long(count: int, n_rows: int, refuse: bool = True) -> None:
    """Warn that `count` of the rows are left out. With `refuse`, raise ValueError if all are."""
    need = "CTC needs a frame for each label, and one between equal neighbours."
    if refuse and count == n_rows:
        raise ValueError(
            f"The model gives too few frames for the labels of all {n_rows} rows. {need} Make the "
            "inputs longer, or check that the scores are [rows, frames, classes]."
        )
    if count:
        warn(f"{count} of {n_rows} rows have too few frames, and so no loss or gradient. {need}")


@dataclass(frozen=True)
class SequenceCoding(Coding):
    """The model has scores for each frame, and the labels are the numbers of its columns."""

    blank: int = 0
    scheme = "CTC"

    @classmethod
    def for_frames(cls, shape: tuple[int, ...], axis: int, blank: int) -> Self:
        """Describe scores of this `shape` for each row, whose classes are on `axis`."""
        if len(shape) != 2:
            raise ValueError(
                "CTC needs a score for each frame and class, but the model's scores for a row have "
                f"shape {list(shape)}. Name another tensor with output=."
            )
        if blank >= (width := (0, *shape)[axis]):
            raise ValueError(f"blank is {blank}, but the model has only {width} classes.")
        return cls(np.arange(width), 2, class_axis=axis, blank=blank)

    def read(self, y: Any, name: str = "y") -> Array:
        return read_sequences(y, name)

    def encode(self, y: Array, dtype: DType) -> Table:
        """Make the column `TARGET`: int32 class indices or `UNLABELLED`, with an axis of size 1."""
        padding, width = y == IGNORED, len(self.order)
        for row, column in np.argwhere(~padding & ((y < 0) | (y >= width) | (y == self.blank)))[:1]:
            label = y[row, column]
            cause = "is the blank" if label == self.blank else "is none of the model's classes"
            raise ValueError(
                f"Row {row} of y has the label {label}, which {cause}. Labels are 0 to {width - 1} "
                f"without blank={self.blank}, and padding is {IGNORED}."
            )
        return Table.of({TARGET: np.where(padding, UNLABELLED, y).astype(np.int32)[..., None]})

    def predict(self, scores: Array, link: Link) -> Array:
        """Take each frame's best class, merge repeats and drop blanks. Pad to the frames' count."""
        best = super().predict(scores, link)
        kept = (best != self.blank) & (np.diff(best, prepend=self.blank) != 0)
        labels = np.full(best.shape, IGNORED)
        labels[np.arange(best.shape[1]) < kept.sum(1, keepdims=True)] = best[kept]
        return labels

    def score(self, predicted: Array, y: Any, sample_weight: Any) -> float:
        """Compute 1 minus the label error rate: the edits needed, for each true label."""
        check_rows(predicted, y := self.read(y))
        self.encode(y, y.dtype)  # Padding with the blank would else count as errors.
        weights = read_sample_weight(sample_weight, len(y))
        counts = _edit_distances(predicted, y), (y != IGNORED).sum(1)
        edits, labels = (np.average(count, weights=weights) for count in counts)
        return float(1 - edits / labels if labels else edits == 0)


def _edit_distances(a: Array, b: Array) -> Array:
    """Compute Levenshtein's distance between each row of `a` and that of `b`."""
    ramp = np.arange(b.shape[1] + 1)
    to_prefixes = np.tile(ramp, (len(b), 1))
    for labels in a.T[(a != IGNORED).any(0), :, None]:
        costs = to_prefixes + 1
        costs[:, 1:] = np.minimum(costs[:, 1:], to_prefixes[:, :-1] + (labels != b))
        costs = np.minimum.accumulate(costs - ramp, axis=1) + ramp  # Insertions.
        to_prefixes = np.where(labels == IGNORED, to_prefixes, costs)
    return np.asarray(to_prefixes[np.arange(len(b)), (b != IGNORED).sum(1)])
