"""Sample weights, class weights, and the rows held out for early stopping."""

from __future__ import annotations

from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.utils.class_weight import compute_class_weight
from sklearn.utils.validation import check_array

from onnxtrain.estimator.targets import Coding
from onnxtrain.graph import Array
from onnxtrain.training.data import Dataset, Table


def read_sample_weight(sample_weight: Any, n_rows: int) -> Array | None:
    if sample_weight is None:
        return None
    if np.ndim(np.asarray(sample_weight)) == 0:
        sample_weight = np.full(n_rows, sample_weight)
    weights = check_array(
        sample_weight, dtype=np.float64, ensure_2d=False, input_name="sample_weight"
    )
    if weights.shape != (n_rows,):
        raise ValueError(f"sample_weight has shape {weights.shape}, but there are {n_rows} rows.")
    if weights.min() < 0:
        raise ValueError(f"sample_weight must not be negative, but it holds {weights.min()}.")
    return np.asarray(weights)


def class_weights(
    class_weight: Any, coding: Coding, target: Table, weights: Array | None
) -> Array | None:
    """A factor for each of the model's classes."""
    if class_weight is None:
        return None
    if coding.labels is None or coding.rank > 1:
        raise ValueError("class_weight needs a classifier with one label for each row.")
    if isinstance(class_weight, str):
        codes = target.columns["target"].ravel()
        totals = np.bincount(codes, weights, len(coding.labels))
        # Unlike scikit-learn's, this copes with classes of the model that y does not have.
        return np.asarray(
            totals.sum() / np.count_nonzero(totals) / np.where(totals, totals, np.inf)
        )
    factors = compute_class_weight(class_weight, classes=coding.labels, y=coding.labels)
    if not np.isfinite(factors).all() or factors.min() < 0:
        raise ValueError(
            f"class_weight must hold finite, non-negative numbers, not {class_weight}."
        )
    return np.asarray(factors)


def row_weights(target: Table, weights: Array | None, factors: Array | None) -> Array | None:
    if factors is None:
        return weights
    by_class: Array = factors[target.columns["target"].ravel()]
    return by_class if weights is None else by_class * weights


def check_mean(mean_weight: float) -> None:
    if not mean_weight > 0:
        raise ValueError(
            "Sample weights and class weights are all zero, so nothing can be learned."
        )


def count_held(fraction: float, n_rows: int) -> int:
    if (n_held := int(np.ceil(fraction * n_rows))) >= n_rows:
        raise ValueError(
            f"validation_fraction={fraction} leaves none of the {n_rows} samples to train on."
        )
    return n_held


def hold_out(data: Dataset, coding: Coding, fraction: float, seed: int) -> tuple[Dataset, Dataset]:
    """Training and validation rows, in the classes' proportions where each has enough rows."""
    n_held = count_held(fraction, len(data))
    codes = None
    if coding.labels is not None and coding.rank == 1:
        codes = data.target.take(slice(None))["target"].ravel()
        counts = np.unique(codes, return_counts=True)[1]
        if counts.min() < 2 or len(counts) > min(n_held, len(data) - n_held):
            codes = None
    parts = train_test_split(data.order(), test_size=n_held, random_state=seed, stratify=codes)
    return data.only(np.sort(parts[0])), data.only(np.sort(parts[1]))
