"""Combine sample weights and class weights into one factor for each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_array

from onnxtrain.data.conversion import refuse_masked
from onnxtrain.data.tables import Rows
from onnxtrain.data.targets import TARGET, Coding
from onnxtrain.errors import shortened
from onnxtrain.graph import Array


def read_sample_weight(sample_weight: Any, n_rows: int) -> Array | None:
    if sample_weight is None:
        return None
    refuse_masked("sample_weight", sample_weight)
    if np.ndim(np.asarray(sample_weight)) == 0:
        sample_weight = np.full(n_rows, sample_weight)
    array = check_array(
        sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight"
    )
    if array.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {array.shape}, but there are {n_rows} rows.")
    if array.min() < 0:
        raise ValueError(f"sample_weight must not be negative, but it holds {array.min()}.")
    return np.asarray(array)


def joined_weights(weights: Sequence[Any], lengths: Sequence[int]) -> Array | None:
    """Join the weights of batches. The rows of one that has none weigh 1."""
    if all(weight is None for weight in weights):
        return None
    pairs = zip(weights, lengths, strict=True)
    return np.concatenate([np.full(n, 1 if w is None else w, float) for w, n in pairs])


def class_weights(
    class_weight: Any, coding: Coding, target: Rows, sample_weight: Array | None
) -> Array | None:
    """Compute a factor for each of the model's classes."""
    if class_weight is None:
        return None
    if coding.labels is None or coding.rank > 1:
        raise ValueError("class_weight needs a classifier with one label for each row.")
    if isinstance(class_weight, str):
        codes = target.take(slice(None))[TARGET]
        if codes.dtype.kind == "f":  # A soft label counts in part for each class.
            totals = codes.sum(0, np.float64) if sample_weight is None else sample_weight @ codes
        else:
            totals = np.bincount(codes.ravel(), sample_weight, len(coding.labels))
        # Unlike scikit-learn's, this copes with classes of the model that y does not have.
        mean = totals.sum() / np.count_nonzero(totals)
        return np.asarray(mean / np.where(totals, totals, np.inf))
    try:
        factors = compute_class_weight(class_weight, classes=coding.labels, y=coding.labels)
    except ValueError as error:
        raise ValueError(shortened(error)) from None
    if not np.isfinite(factors).all() or factors.min() < 0:
        raise ValueError(
            f"class_weight must hold finite, non-negative numbers, not {shortened(class_weight)}."
        )
    return np.asarray(factors)


def row_weights(target: Rows, sample_weight: Array | None, factors: Array | None) -> Array | None:
    if factors is None:
        return sample_weight
    codes = target.take(slice(None))[TARGET]
    by_class: Array = codes @ factors if codes.dtype.kind == "f" else factors[codes.ravel()]
    return by_class if sample_weight is None else by_class * sample_weight


def check_mean(mean_weight: float) -> None:
    if not mean_weight > 0:
        raise ValueError(
            "Sample weights and class weights are all zero, so nothing can be learned."
        )
