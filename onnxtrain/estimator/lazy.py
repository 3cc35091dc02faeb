"""Predict on Dask collections, block by block and only when the result is asked for.

Dask is imported on use. What is typed as an array here is a Dask array.
"""

from __future__ import annotations

import copy
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from onnxtrain.data.dask import by_rows, is_dask
from onnxtrain.data.inputs import column_names, row_shape
from onnxtrain.data.tables import Table
from onnxtrain.data.targets import Coding
from onnxtrain.estimator.fitted import Fitted
from onnxtrain.graph import Array
from onnxtrain.model.onnx.source import OnnxSource

if TYPE_CHECKING:
    from onnxtrain.estimator.optimizer import OrtGradientForwardBackwardOptimizer as Estimator


def from_scores(estimator: Estimator, X: Any, convert: Callable[[Array], Array]) -> Array:
    """What `convert` makes of the scores of `X`, with a chunk for each of its blocks."""
    import dask.array as da
    from dask import delayed

    if not is_dask(X):
        raise TypeError(
            "X cannot be a dict of Dask collections. Pass one Dask frame or structured array."
        )
    if isinstance(X := by_rows(X), da.Array):
        blocks, lengths = X.to_delayed().ravel(), X.chunks[0]
    else:
        blocks, lengths = X.to_delayed(), [math.nan] * X.npartitions
    empty = convert(_blank_scores(estimator._state, X))[:0]
    # A copy, so that a later fit does not change what has yet to be computed.
    frozen = delayed(copy.copy(estimator), traverse=False)
    tasks = (delayed(_predict)(frozen, block, convert, empty) for block in blocks)
    chunks = [
        da.from_delayed(task, (n_rows, *empty.shape[1:]), meta=empty)
        for task, n_rows in zip(tasks, lengths, strict=True)
    ]
    return cast(Array, da.concatenate(chunks))


def _predict(
    estimator: Estimator, X: Any, convert: Callable[[Array], Array], empty: Array
) -> Array:
    return convert(estimator._scores(X)) if X.shape[0] else empty


def _blank_scores(fitted: Fitted, X: Any) -> Array:
    """Zeros like the scores of one row. Dask must know a result's type and shape beforehand."""
    shapes, inputs = fitted.row_shapes, fitted.source.inputs
    if isinstance(fitted.source, OnnxSource) and len(inputs) == 1 and X.ndim > 1:
        # Sequences and images may have another size than in the fit.
        ((name, spec),) = inputs.items()
        if name not in (column_names(X) or ()):
            shapes = {name: row_shape("X", X.shape[1:], spec)}
    row = {
        name: np.full((1, *shapes[name]), "" if spec.dtype.kind == "O" else 0, spec.dtype)
        for name, spec in inputs.items()
    }
    return np.zeros_like(fitted.scores(Table.of(row), "cpu", 1))


def score(coding: Coding, predicted: Any, y: Any, sample_weight: Any) -> float:
    """Computed in one task, which gets all the predictions and targets, but none of X."""
    from dask import delayed

    return float(delayed(coding.score)(predicted, y, sample_weight).compute())


def losses(fitted: Fitted, scores: Any, y: Any) -> Array:
    import dask.array as da
    from dask import delayed

    task = delayed(fitted.losses)(scores, y)
    return cast(Array, da.from_delayed(task, scores.shape[:1], np.float64))
