"""Targets that give a probability for each class, as distillation and mixup make them."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxtrain.data.inputs import pieces
from onnxtrain.data.tables import Index, Table
from onnxtrain.errors import listed
from onnxtrain.graph import Array

# Probabilities that were stored in half precision miss a sum of 1 by up to this.
_ROUNDING = 5e-3


def has_fractions(y: Array) -> bool:
    return y.dtype.kind == "f" and any((piece % 1).any() for _, piece in pieces(y))


def is_soft(y: Array) -> bool:
    """Tell whether a classifier's `y` can only be probabilities."""
    return y.ndim > 1 and has_fractions(y)


def with_complement(y: Array) -> Array:
    """Turn a vector of the second class's probabilities into two columns. Leave any other `y`."""
    chances = y.ndim == 1 and has_fractions(y) and y.min() >= 0 and y.max() <= 1
    return np.stack([1 - y, y], axis=1) if chances else y


def is_one_hot(y: Array) -> bool:
    """Tell whether `y` gives each row, or each position, wholly to one class."""
    if y.ndim < 2 or y.dtype.kind not in "biuf" or not np.isin(y, (0, 1)).all():
        return False
    return any(y.shape[axis] > 1 and (y.sum(axis) == 1).all() for axis in _axes(y))


def classes_of(y: Array, classes: Any) -> Array:
    """Label the probabilities in `y`: by the user's `classes`, or else by their numbers."""
    count = y.shape[class_axis_of(y)]
    labels = np.arange(count) if classes is None else np.ravel(classes)
    if len(labels) != count or (labels[1:] <= labels[:-1]).any():
        raise ValueError(
            f"y has probabilities for {count} classes, which classes must list in sorted order, "
            f"as classes_ does. But it is {listed(labels)}."
        )
    return labels


def check_probabilities(y: Array) -> None:
    if y.dtype.kind not in "biuf":
        raise ValueError(f"y has shape {list(y.shape)}, so it must hold probabilities, not text.")
    if y.min() < 0 or y.max() > 1 + _ROUNDING:
        raise ValueError(
            f"y has values from {y.min():.4g} to {y.max():.4g}, but soft or multilabel targets "
            "lie between 0 and 1. To fit other numbers, use OrtRegressor."
        )


def class_axis_of(y: Array, n_classes: int | None = None) -> int:
    """Find the axis along which `y` sums to 1. Raise ValueError if there is none."""
    axes = [a for a in _axes(y) if y.shape[a] == (n_classes or max(y.shape[a], 2))]
    if not axes:
        raise ValueError(
            f"y has shape {list(y.shape)}, which is neither labels nor a probability for each of "
            f"{n_classes or 'two or more'} classes."
        )
    check_probabilities(y)
    faults = []
    for axis in axes:
        if (fault := _wrong_sum(y, axis)) is None:
            return axis
        faults.append(fault)
    raise ValueError(
        f"The probabilities of the classes must sum to 1, but {faults[0]}. Labels that do not "
        "exclude each other need a model that ends in Sigmoid, or "
        "NegLogLearningLoss(multi_class='ovr') on plain scores."
    )


def _axes(y: Array) -> list[int]:
    """The classes come last, or as in an image after the rows."""
    return [-1, 1] if y.ndim > 2 else [-1]


def _wrong_sum(y: Array, axis: int) -> str | None:
    """Describe the first sum that is not 1. A position that is all zeros has no label."""
    for part, piece in pieces(y):
        sums = piece.sum(axis, np.float64)
        wrong = (abs(sums - 1) > _ROUNDING) & ((sums != 0) | (y.ndim == 2))
        for place in np.argwhere(wrong)[:1]:
            return f"in row {part.start + place[0]} of y they sum to {sums[tuple(place)]:.4g}"
    return None


@dataclass(frozen=True)
class Distributions(Table):
    """Probabilities that take the model's order of classes, on the last axis, as they are read."""

    axis: int
    #: For each of the model's columns, the place of its class along `axis`.
    places: Array

    def take(self, index: Index) -> dict[str, Array]:
        ((name, spec),) = self.types.items()
        chances = np.moveaxis(self.columns[name][index], self.axis, -1).take(self.places, -1)
        chances = chances.astype(spec.dtype, copy=False)
        # With any other sum, the loss could fall for ever by a shift of all the scores.
        return {name: chances / np.maximum(chances.sum(-1, keepdims=True), 0.5)}
