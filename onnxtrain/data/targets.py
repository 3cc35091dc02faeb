"""Turn y into what a loss compares with, and scores back into predictions."""

import math
from collections.abc import Sized
from dataclasses import dataclass
from typing import Any, ClassVar, Literal, Self, TypeAlias

import numpy as np
from scipy.sparse import issparse
from scipy.special import expit, log_expit, logsumexp
from sklearn.exceptions import DataConversionWarning
from sklearn.metrics import accuracy_score, r2_score
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import check_array

from onnxtrain.data.conversion import column_names, plain_integers, refuse_masked
from onnxtrain.data.inputs import check_values, pieces
from onnxtrain.data.soft_labels import (
    Distributions,
    check_probabilities,
    class_axis_of,
    classes_of,
    has_fractions,
    with_complement,
)
from onnxtrain.data.tables import Index, Rows, RowType, Table
from onnxtrain.errors import listed, shortened, warn
from onnxtrain.graph import Array, Builder, DType, Shape, Value

#: The name of the column that holds the encoded y.
TARGET = "target"
#: In per-position targets, the label of a position to leave out, as in PyTorch.
IGNORED = -100
#: The class index of a position that has no label, such as padding.
UNLABELLED = -1

#: How a model turns its scores into predictions. "clipped" gives modified Huber's probabilities.
Link: TypeAlias = Literal["identity", "exp", "softmax", "logistic", "clipped"]


@dataclass(frozen=True)
class Outputs:
    """What a model must predict, for building one that fits the targets."""

    #: The number of scores for each row, or for each position.
    width: int
    #: None for a regressor.
    classes: Array | None = None
    multilabel: bool = False
    #: The rank of the targets, rows included.
    rank: int = 1


def require_target(y: Any) -> None:
    if y is None:
        raise ValueError(
            "Training requires y to be passed, but the target y is None. For a model that "
            "computes its own loss, pass learning_loss=None, and for a language model 'next_token'."
        )


def read_target(y: Any, classifies: bool | None, name: str = "y") -> Array:
    """Convert `y` to an array. A classifier's single column becomes a vector."""
    require_target(y)
    refuse_masked(name, y)
    y = plain_integers(y)
    options: dict[str, Any] = {"ensure_2d": False, "allow_nd": True, "input_name": name}
    try:
        if not _is_finite_array(y):
            y = check_array(y.toarray() if issparse(y) else y, dtype=None, **options)
    except TypeError as error:  # pandas' NA cannot even be compared.
        raise ValueError(f"{name} has missing or unusable values: {shortened(error)}") from None
    except ValueError as error:  # scikit-learn prints the whole array.
        raise ValueError(shortened(error)) from None
    if classifies is False and y.dtype.kind in "OUS":
        if isinstance(y.flat[0], str | bytes):
            raise ValueError(f"{name} holds text, but this is a regressor. Use OrtClassifier.")
        y = check_array(y, dtype=np.float64, **options)
    if classifies and y.shape[1:] == (1,):
        message = "A column-vector y was passed when a 1d array was expected. Pass y.ravel()."
        warn(message, DataConversionWarning)
        y = y.ravel()
    return np.asarray(y)


def _is_finite_array(y: Any) -> bool:
    """Tell whether `y` can skip scikit-learn's check, whose first call is slow."""
    plain = type(y) is np.ndarray and y.ndim > 0 and y.size > 0 and y.dtype.kind in "iuf"
    return plain and bool(np.isfinite([y.min(), y.max()]).all())


def looks_like_labels(y: Array, n_scores: int) -> bool:
    """Tell whether `y` is more likely classes than quantities, for a model that says neither."""
    if y.dtype.kind not in "iuf":
        return y.dtype.kind != "O" or isinstance(y.flat[0], str)
    if y[0].size != n_scores:
        return bool(n_scores > y[0].size and not (y % 1).any())
    return y.dtype.kind != "f" and np.unique(y).tolist() in ([0, 1], [-1, 1])


def sizes_match(a: Shape, b: Shape) -> bool:
    """Tell whether rows of two shapes are alike, but for axes of size 1 or for being flattened."""
    a, b = (tuple(size for size in shape if size != 1) for shape in (a, b))
    if a == b or min(len(a), len(b)) > 1:
        return a == b
    # Of sizes that vary from batch to batch, the product is not known.
    fixed = [tuple(size for size in shape if isinstance(size, int)) for shape in (a, b)]
    return fixed == [a, b] and math.prod(fixed[0]) == math.prod(fixed[1])


def _is_indicator(y: Array) -> bool:
    if y.ndim == 1 or y.dtype.kind not in "biuf":
        return False
    return all(((piece == 0) | (piece == 1)).all() for _, piece in pieces(y))


def distinct(y: Array) -> Array:
    """List the sorted values in `y`, without a sorted copy of it."""
    try:
        return np.unique(np.concatenate([np.unique(piece) for _, piece in pieces(y)]))
    except TypeError:
        raise ValueError("Unknown label type: y mixes strings with other values.") from None


def labels_in(y: Array, classes: Any = None) -> Array:
    """List the sorted `classes`, or else those that `y` holds."""
    given = y if classes is None else np.atleast_1d(classes)
    if given.dtype.kind not in "iub":
        for _, piece in pieces(given):
            check_classification_targets(piece.ravel())
    labels = distinct(given)
    return labels[labels != IGNORED] if given.ndim > 1 and given.dtype.kind in "if" else labels


def outputs_for(y: Array, classifies: bool, classes: Any, per_position: bool = False) -> Outputs:
    """Describe what a new last layer must give for `y`, with a score for each class."""
    if not classifies:
        width = 1 if per_position else math.prod(y.shape[1:])
        return Outputs(width, rank=y.ndim)
    if not per_position and y.ndim > 1:
        if not _is_indicator(y) or y.ndim > 2:
            raise ValueError(
                f"y has shape {list(y.shape)}. Unknown label type: a classifier takes a label for "
                "each row, or a matrix of 0 and 1 with a column for each label."
            )
        return Outputs(y.shape[1], np.arange(y.shape[1]), multilabel=True, rank=2)
    labels = labels_in(y, classes)
    if len(labels) < 2:
        raise ValueError(
            f"A classifier needs two classes or more, but y has only one class: {labels.tolist()}."
        )
    return Outputs(len(labels), labels, rank=y.ndim)


def outputs_for_soft(y: Array, classes: Any, separate: bool) -> Outputs:
    """Describe a new last layer for probabilities, of `separate` labels or of rival classes."""
    if separate and y.ndim == 2:
        return Outputs(y.shape[1], np.arange(y.shape[1]), multilabel=True, rank=2)
    labels = classes_of(y, classes)
    return Outputs(len(labels), labels, rank=y.ndim - 1)


@dataclass(frozen=True)
class _Coded(Table):
    """Labels that turn into their codes as they are read."""

    #: The sorted labels, and the code of each.
    labels: Array
    codes: Array

    def take(self, index: Index) -> dict[str, Array]:
        places = np.searchsorted(self.labels, self.columns[TARGET][index])
        return {TARGET: self.codes[places][..., None]}


@dataclass(frozen=True)
class Coding:
    """How targets correspond to a model's scores."""

    #: The classes in the order of the model's columns. None for a regressor.
    labels: Array | None
    #: The rank of y, rows included.
    rank: int
    #: Whether y has a 0 or a 1 for each score, in place of labels.
    indicators: bool = False
    #: For per-position labels, the axis of the scores that holds the classes.
    class_axis: int = -1
    #: Whether the model picks its label after clipping the scores to [-1, 1], which makes ties.
    clips: bool = False
    #: Whether the model's own probabilities are made to sum to 1. None if it has none.
    normalizes: bool | None = None
    #: Whether a regressor's y has a shape of its own, which only a user's loss makes sense of.
    own_shape: bool = False
    #: The `scheme_of` the only loss that reads such targets, if they are not one for each score.
    scheme: ClassVar[str | None] = None

    @classmethod
    def for_classifier(
        cls, y: Array, shape: tuple[int, ...], known: Array | None, classes: Any, axis: int | None
    ) -> Self:
        """Match `y` to scores of this `shape` for each row, and to any `known` labels."""
        n_scores = math.prod(shape)
        if y.ndim > 1 and y[0].size == n_scores:
            return cls(np.arange(n_scores if y.ndim == 2 else 2), y.ndim, indicators=True)
        width = n_scores
        if y.ndim > 1:
            usual = [-1, 1] if len(shape) == 2 else [1, -1]
            axes = usual if axis is None else [axis]
            fitting = [a for a in axes if tuple(np.delete((0, *shape), a)[1:]) == y.shape[1:]]
            if not fitting:
                raise ValueError(
                    f"The model's scores for a row have shape {list(shape)}, which does not fit "
                    f"labels of shape {list(y.shape[1:])}."
                )
            axis = fitting[0]
            width = (0, *shape)[axis]
        labels = known if known is not None else _labels_for(labels_in(y, classes), max(width, 2))
        if len(labels) != max(width, 2):
            raise ValueError(f"The model has {len(labels)} labels but {width} scores for each row.")
        return cls(labels, y.ndim, class_axis=axis or -1)

    @classmethod
    def for_soft(
        cls, y: Array, shape: tuple[int, ...], known: Array | None, classes: Any, axis: int | None
    ) -> Self:
        """Do as `for_classifier` does, for a `y` that has a probability for each class."""
        summed = class_axis_of(y)
        labels = classes_of(y, classes) if known is None else known
        axis = axis or (summed if y.shape[1:] == shape else None)
        if y.ndim == 2 and len(labels) != max(math.prod(shape), 2):
            raise ValueError(
                f"y has probabilities for {y.shape[1]} classes, but the model's scores for a row "
                f"have shape {list(shape)}."
            )
        return cls.for_classifier(y[:1].argmax(summed), shape, labels, None, axis)

    def read(self, y: Any, name: str = "y") -> Array:
        """Convert `y` to an array, for a model whose coding is known."""
        classifies = self.labels is not None
        array = read_target(y, None if classifies and self.rank > 1 else classifies, name)
        if self.by_index and self.rank == 1 and len(self.order) == 2:
            array = with_complement(array)
        if self.labels is None or not self.is_soft(array):
            return array
        # A frame that names the classes may have them in any order.
        names, classes = column_names(y) or [], np.sort(self.labels).tolist()
        if set(names) == set(classes):
            return array[:, [*map(names.index, classes)]]
        if names:
            warn(
                f"The columns of {name}, {listed(names)}, count by position as the classes "
                f"{listed(classes)}. Name them by the classes, or pass an array."
            )
        return array

    def read_for(self, rows: Rows, y: Any, name: str = "y") -> Array:
        """Read the `y` that goes with these rows of X."""
        require_target(y)
        check_rows(rows, array := self.read(y, name))
        return array

    def counts(self, y: Array) -> Array | None:
        """Count each row's labels, if the objective is a mean over those and not over rows."""
        return None

    def most_rows(self, y: Array) -> int:
        """Limit a batch size of "auto" to what memory can be expected to hold."""
        return len(y)

    def is_soft(self, y: Array) -> bool:
        """Tell whether `y` has a probability for each class, in the place of each label."""
        return self.by_index and y.ndim == self.rank + 1

    def hardened(self, y: Array) -> Array:
        """Replace any probabilities by the most likely labels."""
        if self.labels is None or not self.is_soft(y):
            return y > 0.5 if self.indicators and has_fractions(y) else y
        return np.asarray(np.sort(self.labels)[y.argmax(class_axis_of(y, len(self.labels)))])

    def labelled(self, y: Array) -> Array:
        """Tell which positions have a label, hard or soft."""
        soft = self.is_soft(y)
        return np.asarray(y.any(class_axis_of(y, len(self.order))) if soft else y != IGNORED)

    @property
    def by_index(self) -> bool:
        """Whether the targets are class indices."""
        return self.labels is not None and not self.indicators

    @property
    def order(self) -> Array:
        """The model's columns in the order of the sorted classes."""
        return np.argsort(self.labels if self.labels is not None else [], kind="stable")

    def width(self, shape: tuple[int, ...]) -> int:
        """Count the scores behind each label, where a row's scores have this `shape`."""
        if self.indicators:
            return 1
        return math.prod(shape) if self.rank == 1 else (0, *shape)[self.class_axis]

    def arrange(self, g: Builder, scores: Value) -> Value:
        """Move the scores' axis of classes to the end."""
        if self.labels is None or (self.indicators and self.rank > 2):
            return scores
        if self.rank == 1 or self.indicators:
            return scores if scores.rank == 2 else g.Flatten(scores, axis=1)
        axis = self.class_axis % scores.rank
        return g.Transpose(scores, perm=[*(a for a in range(scores.rank) if a != axis), axis])

    def encode(self, y: Array, dtype: DType) -> Table:
        """Make the column `TARGET`: floats, or int32 class indices with a last axis of size 1."""
        if self.labels is None or self.indicators:
            if self.indicators and y.ndim == 1:
                raise ValueError(
                    "The model takes multilabel targets, so y must be a matrix of 0 and 1."
                )
            if self.indicators:
                check_probabilities(y)
            if self.own_shape and y.ndim != self.rank:
                raise ValueError(f"y has shape {list(y.shape)}, but had rank {self.rank} at first.")
            check_values("y", y, dtype)
            return Table({TARGET: y}, {TARGET: RowType(dtype, y.shape[1:] or (1,))})
        if self.is_soft(y):
            axis = class_axis_of(y, len(self.labels))
            row = RowType(dtype, np.moveaxis(y, axis, -1).shape[1:])
            return Distributions({TARGET: y}, {TARGET: row}, axis, np.argsort(self.order))
        if y.ndim != self.rank:
            raise ValueError(
                f"y has shape {list(y.shape)}, but the model takes labels of rank {self.rank}."
            )
        codes = {label: code for code, label in enumerate(self.labels.tolist())}
        if y.ndim > 1:
            codes.setdefault(IGNORED, UNLABELLED)
        present = distinct(y)
        if unknown := [label for label in present.tolist() if label not in codes]:
            raise ValueError(
                f"y has labels that the model does not know: {listed(unknown)}. Its classes are "
                f"{listed(self.labels)}. To add outputs for new labels, train with head='extend'."
            )
        table = np.array([codes[label] for label in present.tolist()], np.int32)
        types = {TARGET: RowType(table.dtype, (*y.shape[1:], 1))}
        coded = _Coded({TARGET: y}, types, present, table)
        # A label for each position can take as much room as X.
        return coded if y.ndim > 1 else Table.of(coded.take(slice(None)))

    def predict(self, scores: Array, link: Link) -> Array:
        """Turn scores into labels or values. Integers are the indices that a model has picked."""
        if self.labels is None:
            values = scores.astype(np.float64)
            values = np.exp(values) if link == "exp" else values
            if self.own_shape:
                return values.ravel() if values.size == len(values) else values
            if self.rank < 3:
                values = values.reshape(len(values), -1)
            return values[:, 0] if self.rank == 1 and values.shape[1] == 1 else values
        if scores.dtype.kind == "i":
            if self.rank < 3 and (self.rank == 1 or self.indicators):
                scores = scores.reshape(len(scores), -1)
            extra = [axis for axis in range(1, scores.ndim) if scores.shape[axis] == 1]
            scores = scores.squeeze(tuple(extra[::-1][: scores.ndim - self.rank]))
            return scores.astype(int) if self.indicators else np.asarray(self.labels[scores])
        if self.indicators:
            chosen = scores == scores.max(-1, keepdims=True) if link == "softmax" else scores > 0
            return np.asarray(chosen, int)
        scores = scores.clip(-1, 1) if self.clips else scores
        best = scores.argmax(-1) if scores.shape[-1] > 1 else (scores[..., 0] > 0).astype(int)
        return np.asarray(self.labels[best])

    def decision(self, scores: Array) -> Array:
        """Compute a score for each sorted class, or for two classes that of the second."""
        if self.indicators:
            return scores
        scores = self._per_class(scores, np.zeros_like(scores))
        return np.asarray(scores[..., 1] - scores[..., 0]) if scores.shape[-1] == 2 else scores

    def coefficients(self, kernel: Array, bias: Array) -> tuple[Array, Any]:
        """Lay out a kernel with a column for each score as scikit-learn's linear models do."""
        rows = np.vstack([kernel, bias])
        if self.labels is not None:
            rows = self.decision(rows).reshape(len(rows), -1)
        elif self.rank == 1 and rows.shape[1] == 1:
            rows = rows[:, 0]
        return rows[:-1].T, rows[-1]

    def probabilities(self, scores: Array, link: Link) -> Array:
        scores = scores.astype(np.float64)
        normalizes = self.sums_to_one(link)
        if link == "softmax" and scores.shape[-1] > 1:
            chances = np.exp(scores - (scores.max(-1, keepdims=True) if normalizes else 0))
        else:
            chances = (np.clip(scores, -1, 1) + 1) / 2 if link == "clipped" else expit(scores)
        if not self.indicators:
            chances = self._per_class(chances, 1 - chances)
        if not normalizes:
            return np.asarray(chances)
        chances = chances + np.finfo(np.float64).tiny
        return np.asarray(chances / chances.sum(-1, keepdims=True))

    def log_probabilities(self, scores: Array, link: Link) -> Array:
        if link == "clipped":
            with np.errstate(divide="ignore"):
                return np.log(self.probabilities(scores, link))
        scores = scores.astype(np.float64)
        logs = scores if link == "softmax" and scores.shape[-1] > 1 else log_expit(scores)
        if not self.indicators:
            logs = self._per_class(logs, log_expit(-scores))
        if self.sums_to_one(link):
            logs = logs - logs.max(-1, keepdims=True)
            logs -= logsumexp(logs, -1, keepdims=True)
        return np.asarray(logs)

    def sums_to_one(self, link: Link) -> bool:
        rivals = link == "softmax" or not self.indicators
        return rivals if self.normalizes is None else self.normalizes

    def score(self, predicted: Array, y: Any, sample_weight: Any) -> float:
        """Compute the accuracy of labels, over positions if there are any, or the R² of values.

        Soft labels count as their most likely ones.
        """
        y = self.read(y)
        refuse_masked("sample_weight", sample_weight)
        if self.labels is None:
            flat = (array.reshape(len(array), -1) for array in (y, predicted))
            return float(r2_score(*flat, sample_weight=sample_weight))
        y, labelled = self.hardened(y), self.labelled(y)
        if y.ndim == 1 or (y.ndim == 2 and self.indicators):
            return float(accuracy_score(y, predicted, sample_weight=sample_weight))
        weights = np.ones(len(y)) if sample_weight is None else np.asarray(sample_weight)
        counted = labelled.reshape(len(y), -1) * weights[:, None]
        right = (predicted.reshape(y.shape) == y).reshape(len(y), -1)
        return float(np.average(right, weights=counted))

    def _per_class(self, columns: Array, complement: Array) -> Array:
        if columns.shape[-1] == 1:
            columns = np.concatenate([complement, columns], -1)
        return columns[..., self.order]


def _labels_for(found: Array, count: int) -> Array:
    """Choose the labels of a model's `count` columns, when only y tells."""
    if len(found) == count:
        return found
    if found.dtype.kind in "biuf" and np.isin(found, np.arange(count)).all():
        return np.arange(count).astype(found.dtype if found.dtype.kind in "bf" else int)
    raise ValueError(
        f"The model has scores for {count} classes, but y has the {len(found)} labels "
        f"{listed(found)}. Give column numbers from 0 to {count - 1} as labels, or pass "
        "head='extend' to add columns, or head='replace' for a new last layer."
    )


def check_rows(rows: Sized, y: Sized) -> None:
    if len(rows) != len(y):
        raise ValueError(
            f"X has {len(rows)} rows and y has {len(y)}: inconsistent numbers of samples."
        )
