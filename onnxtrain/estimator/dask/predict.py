"""Predict on Dask collections, block by block and only when the result is asked for.

Dask is imported on use. What is typed as an array here is a Dask array.
"""

import math
from collections.abc import Callable
from typing import Any, TypeAlias, cast

import numpy as np

from onnxtrain.data.dask import by_rows, check_rows_apart, is_dask, stack_rows
from onnxtrain.data.inputs import InputSchema, column_names, row_shape
from onnxtrain.data.tables import RowType, Table
from onnxtrain.data.targets import Coding
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.graph import Array
from onnxtrain.runtime import Backend
from onnxtrain.training.evaluation import Predictor

#: Turns scores into labels, probabilities or the like.
Convert: TypeAlias = Callable[[Array], Array]


def from_scores(
    predictor: Predictor, schema: InputSchema, backend: Backend, X: Any, convert: Convert
) -> Array:
    """Apply `convert` to the scores of `X`, with a chunk for each of its blocks."""
    import dask.array as da
    from dask import delayed

    if not is_dask(X):
        raise TypeError(
            "X cannot be a dict of Dask collections. Pass one Dask frame or structured array."
        )
    check_rows_apart(predictor.network.mixing)
    if isinstance(X := by_rows(X), da.Array):
        blocks, lengths = X.to_delayed(optimize_graph=False).ravel(), X.chunks[0]
    else:
        blocks, lengths = X.to_delayed(), [math.nan] * X.npartitions
    empty = convert(_blank_scores(predictor, X))[:0]

    def predict(predictor: Predictor, X: Any) -> Array:
        if not X.shape[0]:
            return empty
        return convert(predictor(predictor.source.read_features(schema, X), backend))

    shared = delayed(predictor, traverse=False)
    tasks = (delayed(predict)(shared, block) for block in blocks)
    chunks = [
        da.from_delayed(task, (n_rows, *empty.shape[1:]), meta=empty)
        for task, n_rows in zip(tasks, lengths, strict=True)
    ]
    return cast(Array, da.concatenate(chunks))


def _blank_scores(predictor: Predictor, X: Any) -> Array:
    """Make zeros like one row's scores. Dask must know a result's type and shape beforehand."""
    types, (name, spec), *others = predictor.typical, *predictor.source.inputs.items()
    free = spec.shape is None or any(isinstance(size, str) for size in spec.shape)
    if free and not others and X.ndim > 1 and name not in (column_names(X) or ()):
        # Sequences and images may have another size than in the fit.
        types = {name: RowType(spec.dtype, row_shape("X", X.shape[1:], spec))}
    row = {}
    for name, spec in types.items():
        fill = "" if spec.dtype.kind == "O" else 0
        row[name] = np.full([1, *map(int, spec.shape or ())], fill, spec.dtype)
    return np.zeros_like(predictor(Table.of(row), Backend(n_threads=1)))


def score(coding: Coding, predicted: Any, y: Any, sample_weight: Any) -> float:
    """Compute the score in one task, which gets all the predictions and targets, but none of X."""
    from dask import delayed

    return float(delayed(coding.score)(*map(_whole, (predicted, y, sample_weight))).compute())


def losses(model: FittedModel, name: str | None, scores: Any, y: Any) -> Array:
    import dask.array as da
    from dask import delayed

    task = delayed(model.losses)(_whole(scores), _whole(y), name)
    return cast(Array, da.from_delayed(task, scores.shape[:1], np.float64))


def _whole(value: Any) -> Any:
    """Join a collection's blocks in a task. Given one whole, Dask would compute it anew."""
    from dask import delayed

    if not is_dask(value):
        return value
    blocks = by_rows(value).to_delayed(optimize_graph=False)
    return delayed(stack_rows)(blocks if isinstance(blocks, list) else list(blocks.ravel()))
