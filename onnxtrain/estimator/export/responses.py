"""Write what the methods of a fitted predictor return, as a graph."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cache, partial
from typing import Any, TypeAlias

import numpy as np

from onnxtrain.data.inputs import match_column
from onnxtrain.data.targets import Coding, Link
from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.graph import Array, Builder, DType, Tensors, Value
from onnxtrain.model.network import SCORES

#: Builds a method's result. It is called only if that is needed, since a model may lack it.
Response: TypeAlias = Callable[[], Value]


@dataclass(frozen=True)
class Responses:
    """A predictor's methods, under scikit-learn's names."""

    #: Labels as scikit-learn shapes them, or values with a column for each target.
    predict: Response
    predict_proba: Response | None = None
    #: A column for each class, but for two classes only that of the second.
    decision_function: Response | None = None
    #: `predict_proba` in float64, if that tells more of the probabilities near 1.
    precise_proba: Response | None = None

    def of(self, method: str) -> Value:
        if (response := getattr(self, method)) is None:
            raise UnsupportedModelError(
                f"The export needs a {method} that the model does not have."
            )
        return response()  # type: ignore[no-any-return]


def column(g: Builder, x: Value, index: int) -> Value:
    return g.Gather(x, [index], axis=1)


def joined(g: Builder, parts: list[Value], dtype: DType) -> Value:
    """Put matrices side by side."""
    parts = [g.cast(part, dtype) for part in parts]
    return parts[0] if len(parts) == 1 else g.Concat(*parts, axis=1)


def logistic(g: Builder, x: Value) -> Value:
    """onnxruntime's Sigmoid is rough near 0, which would show once the results are normalized."""
    return 1 / (1 + g.Exp(-x))


def normalized(g: Builder, p: Value) -> Value:
    """Have each row sum to 1. A row of zeros becomes uniform."""
    p = p + g.cast(g.Equal(g.sum(p, [1], keepdims=True), 0), p.dtype)
    return p / g.sum(p, [1], keepdims=True)


def with_complement(g: Builder, p: Value) -> Value:
    return g.Concat(1 - p, p, axis=1)


def best(g: Builder, scores: Value) -> Value:
    return g.ArgMax(scores, axis=1, keepdims=0)


def is_above(g: Builder, scores: Value, threshold: float = 0) -> Value:
    return g.cast(scores > threshold, np.int64)


def labelled(g: Builder, classes: Array, indices: Value) -> Value:
    """Look up labels, which ONNX has as strings or as int64."""
    dtype = object if isinstance(classes[0], str) else np.int64
    return g.Gather(g.constant(classes, dtype), g.reshape(indices, [-1]))


def own_responses(g: Builder, estimator: Any, x: Tensors, dtype: DType) -> Responses:
    """Write our estimator's methods, from what the transformers of its `model` give.

    They follow `Coding`, which does the same on arrays.
    """
    model: FittedModel = estimator._fitted_model
    source, coding = model.source, model.coding
    inputs = _feed(g, model, x)
    params = {name: g.constant(w) for name, w in source.as_stored(model.state.params).items()}
    scores = g.cast(source.network(coding).forward(g, inputs, params, None)[SCORES], dtype)
    if (classes := coding.labels) is None:
        values = g.Exp(scores) if model.link == "exp" else scores
        return Responses(lambda: g.Flatten(values, axis=1) if coding.rank < 3 else values)
    if coding.rank > 1 + coding.indicators:
        raise UnsupportedModelError(
            "A model with a label for each position is exported alone, by get_trained_onnx."
        )
    single = scores.dims[-1] == 1 and not coding.indicators

    @cache
    def predict() -> Value:
        if (decisions := source.decisions()) is not None:
            picked = decisions.forward(g, inputs, params, None)[SCORES]
        elif coding.indicators and model.link == "softmax":
            picked = g.cast(g.Equal(scores, g.ReduceMax(scores, [1])), np.int64)
        elif coding.indicators or single:
            picked = is_above(g, scores)
        else:
            picked = best(g, g.Clip(scores, -1, 1) if coding.clips else scores)
        return g.Flatten(picked, axis=1) if coding.indicators else labelled(g, classes, picked)

    def decision() -> Value:
        if coding.indicators:
            return scores
        if single:
            return scores if coding.order[0] == 0 else -scores
        ordered = _by_class(g, scores, coding)
        return column(g, ordered, 1) - column(g, ordered, 0) if len(classes) == 2 else ordered

    def probabilities(precision: DType) -> Value:
        return _probabilities(g, g.cast(scores, precision), coding, model.link, single)

    if not hasattr(estimator, "predict_proba"):
        return Responses(predict, None, decision)
    usual, precise = (partial(probabilities, each) for each in (dtype, np.dtype(np.float64)))
    return Responses(predict, usual, decision, precise)


def _probabilities(g: Builder, scores: Value, coding: Coding, link: Link, single: bool) -> Value:
    normalizes = coding.sums_to_one(link)
    if link == "softmax" and scores.dims[-1] != 1:
        p = g.Softmax(scores, axis=1) if normalizes else g.Exp(scores)
    else:
        p = (g.Clip(scores, -1, 1) + 1) / 2 if link == "clipped" else logistic(g, scores)
        p = with_complement(g, p) if single else normalized(g, p) if normalizes else p
    return p if coding.indicators else _by_class(g, p, coding)


def _by_class(g: Builder, columns: Value, coding: Coding) -> Value:
    in_order = (np.diff(coding.order) == 1).all()
    return columns if in_order else g.Gather(columns, coding.order, axis=1)


def _feed(g: Builder, model: FittedModel, x: Tensors) -> Tensors:
    """Match a matrix or named columns to the model's inputs, as `read_inputs` does for arrays."""
    types = model.batch_shape("rows").inputs
    if len(types) > 1 and len(x) == 1:
        raise UnsupportedModelError(
            f"The model has several inputs, {listed(types)}, and one matrix cannot feed them."
        )
    fed = {}
    for name, row in types.items():
        if len(types) > 1 or (len(x) > 1 and row.shape == (1,)):
            value = g.cast(x[match_column(name, list(x))], row.dtype)
        else:
            value = joined(g, list(x.values()), row.dtype)
        declared, sizes = model.source.inputs[name].shape, row.shape or ()
        # An axis of any length keeps the one that it is given.
        fits = value.rank == 1 + len(sizes) and (declared != row.shape or value.dims[1:] == sizes)
        fed[name] = value if fits else g.reshape(value, [-1, *map(int, sizes)])
    return fed
