"""Run an exported model on some rows, and compare it with the model that it came from."""

import copy
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
from scipy.sparse import issparse
from sklearn.base import is_classifier

from onnxtrain.data.inputs import Columns, Steps, transformed
from onnxtrain.data.text import is_missing
from onnxtrain.errors import UnsupportedModelError, shortened, warn
from onnxtrain.graph import Array
from onnxtrain.graph.schemas import read_type
from onnxtrain.runtime import Session

_MOST_ROWS = 200
#: Rounding may put this share of the rows on the other side of a tie, or of a tree's threshold.
_BY_CHANCE = 0.02


def check_predictions(proto: onnx.ModelProto, model: Any, X: Any, columns: Columns) -> None:
    """Refuse a file that does not predict as `model` does."""
    rows = _head(X)
    predicted, *scores = _run(proto, rows, columns)
    expected = _call(model.predict, rows)
    if not is_classifier(model):
        wrong = _differs(predicted, expected)
    else:
        wrong = (predicted != expected).reshape(len(predicted), -1).any(1)
        if isinstance(scores[0], np.ndarray) and predicted.ndim == 1:
            second, first = np.sort(scores[0])[:, -2:].T
            wrong &= ~np.isclose(first, second, rtol=1e-5, atol=1e-5)  # Either label is right.
        if hasattr(model, "predict_proba"):
            wrong |= _differs(_stacked(scores[0]), _stacked(_call(model.predict_proba, rows)))
        elif hasattr(model, "decision_function"):
            expected = _call(model.decision_function, rows)
            wrong |= _differs(scores[0][:, 1] if expected.ndim == 1 else scores[0], expected)
    message = (
        f"The exported model differs from the {type(model).__name__} on {wrong.sum()} of the first "
        f"{len(wrong)} rows of X, such as row {wrong.argmax()}."
    )
    if wrong.mean() > _BY_CHANCE:
        raise UnsupportedModelError(
            f"{message} skl2onnx may convert a part of it wrongly, or float32 may be too coarse."
        )
    if wrong.any():
        warn(f"{message} Rounding can do that where a row lies at a threshold.")


def check_features(proto: onnx.ModelProto, steps: Steps, X: Any, columns: Columns) -> None:
    """Warn if `proto`, the conversion of a pipeline's transformers, gives other features."""
    rows = _head(X)
    try:
        expected = _call(lambda given: transformed(steps, given), rows)
    except (ValueError, TypeError):
        return  # These rows tell only the names and the types of the columns.
    if (wrong := _differs(_run(proto, rows, columns)[0], _dense(expected))).any():
        warn(
            f"The exported transformers differ from scikit-learn's on {wrong.sum()} of the first "
            f"{len(wrong)} rows of X, such as row {wrong.argmax()}. skl2onnx may convert one of "
            "them wrongly, or float32 may be too coarse."
        )


def _head(X: Any) -> Any:
    return (X.tocsr() if issparse(X) else X)[:_MOST_ROWS]


def _call(method: Callable[[Any], Any], rows: Any) -> Any:
    return method(copy.deepcopy(rows))  # A step may work in place.


def _dense(X: Any) -> Array:
    return np.asarray(X.toarray() if issparse(X) else X, object if isinstance(X, list) else None)


def _stacked(scores: Any) -> Array:
    return np.hstack(scores) if isinstance(scores, list) else np.asarray(scores)


def _run(proto: onnx.ModelProto, rows: Any, columns: Columns) -> list[Any]:
    infos, feeds = proto.graph.input, {}
    parts = [rows] if len(infos) == 1 else [rows[name] for name in columns.names or ()]
    read = {name for node in proto.graph.node for name in node.input}
    for info, part in zip(infos, parts, strict=True):
        # A column that is dropped may hold anything.
        array = _dense(part) if info.name in read else np.empty(0)
        array = array if len(infos) == 1 else array[:, None]
        feeds[info.name] = _as_input(array, read_type(info.type)[0])
    try:
        return Session(proto.SerializeToString()).run(feeds)
    except (UnsupportedModelError, ValueError) as error:
        raise UnsupportedModelError(
            f"The exported model does not work: {shortened(error)}"
        ) from None


def _as_input(array: Array, dtype: Any) -> Array:
    if dtype.kind == "O":
        return np.vectorize(str, [object])(array)  # type: ignore[no-any-return]
    if array.dtype == object:
        array = np.where(np.vectorize(is_missing, [bool])(array), np.nan, array)
    return array.astype(dtype)


def _differs(found: Array, expected: Array) -> Array:
    """Find the rows that are off by more than a thousandth of their column's largest value."""
    found, expected = (np.asarray(x, float).reshape(len(expected), -1) for x in (found, expected))
    if found.shape != expected.shape:
        return np.ones(len(expected), bool)
    scale = np.abs(np.nan_to_num(expected, posinf=0, neginf=0)).max(0)
    close = np.isclose(found, expected, rtol=0, atol=1e-3 * scale + 1e-4, equal_nan=True)
    return np.asarray(~close.all(1))
