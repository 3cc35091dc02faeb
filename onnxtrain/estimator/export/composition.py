"""Write a fitted model as one graph: our estimators, meta-estimators, and by skl2onnx the rest."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from sklearn.base import is_classifier
from sklearn.feature_selection import RFE
from sklearn.pipeline import Pipeline

from onnxtrain.data.inputs import Steps
from onnxtrain.data.tables import RowType
from onnxtrain.estimator.export.responses import Responses, column, joined, own_responses
from onnxtrain.estimator.export.wrappers import FORMULAS, Context, members
from onnxtrain.graph import Builder, DType, Tensors, Value
from onnxtrain.graph.importer.model import ImportedModel
from onnxtrain.model.sklearn.export import convertible, run_skl2onnx
from onnxtrain.model.sklearn.objectives import split_pipeline, working_steps


def is_ours(model: Any) -> bool:
    """The estimators' module imports this package, so its class cannot be named here."""
    return hasattr(type(model), "_fitted_model")


def unwrapped(model: Any) -> tuple[Steps, Any]:
    """Find the transformers and the last predictor, through pipelines, searches and the like."""
    steps, _, predictor = split_pipeline(model)
    if hasattr(predictor, "best_estimator_"):
        inner, predictor = unwrapped(predictor.best_estimator_)
    elif isinstance(selector := predictor, RFE) and hasattr(selector, "estimator_"):
        inner, predictor = unwrapped(selector.estimator_)
        inner.insert(0, ("selector", selector))
    else:
        inner = []
    return [*working_steps(steps), *((f"inner-{name}", step) for name, step in inner)], predictor


def ours_in(model: Any) -> Iterator[Any]:
    """Yield our estimators within a model."""
    if is_ours(predictor := unwrapped(model)[1]):
        yield predictor
    final = [predictor.final_estimator_] if hasattr(predictor, "final_estimator_") else []
    for member in (*members(predictor), *final):
        yield from ours_in(member)


def readers_in(model: Any) -> Iterator[Any]:
    """Yield what `declare_inputs` asks for: whatever within a model is given its X."""
    steps, predictor = _with_own_steps(model)
    if steps:
        yield steps[0][1]
    elif is_ours(predictor) and len(inputs := predictor._fitted_model.source.inputs) > 1:
        yield inputs
    else:
        for member in members(predictor):
            yield from readers_in(member)


def _with_own_steps(model: Any) -> tuple[Steps, Any]:
    steps, predictor = unwrapped(model)
    own = working_steps(predictor._fitted_model.source.steps) if is_ours(predictor) else []
    return [*steps, *((f"model-{name}", step) for name, step in own)], predictor


@dataclass(frozen=True)
class Composer:
    g: Builder
    #: The precision of everything between the predictors.
    dtype: DType

    def outputs(self, model: Any, x: Tensors, raw_scores: bool = False) -> list[Value]:
        """Write a regressor's values, or a classifier's labels and a column for each class."""
        responses = self.respond(model, x)
        if not is_classifier(model):
            return [responses.predict()]
        if responses.predict_proba is not None and not raw_scores:
            return [responses.predict(), responses.predict_proba()]
        labels, scores = responses.predict(), responses.of("decision_function")
        binary = labels.rank == 1 and len(model.classes_) == 2
        return [labels, self.g.Concat(-scores, scores, axis=1) if binary else scores]

    def respond(self, model: Any, x: Tensors) -> Responses:
        steps, predictor = _with_own_steps(model)
        if steps:
            (features,) = self._convert(Pipeline(convertible(steps)), x)
            x = {"X": features}
        if is_ours(predictor):
            return own_responses(self.g, predictor, x, self.dtype)
        if type(predictor) in FORMULAS:
            context = Context(self.g, x, self.dtype, self.respond)
            return FORMULAS[type(predictor)](context, predictor)
        return self._foreign(predictor, {"X": joined(self.g, list(x.values()), self.dtype)})

    def _foreign(self, model: Any, x: Tensors) -> Responses:
        g = self.g

        @cache
        def convert(raw_scores: bool) -> list[Value]:
            wanted = {"zipmap": False, "raw_scores": raw_scores}
            options = {name: wanted[name] for name in wanted.keys() & _options_of(model)}
            return self._convert(model, x, {id(model): options})

        def matrix(raw_scores: bool, width: int | None = None) -> Value:
            """skl2onnx flattens some results, and often declares other shapes than they have."""
            result = g.cast(convert(raw_scores)[-1], self.dtype)
            return g.reshape(result, [-1, width] if width else [g.dim(x["X"], 0), -1])

        if not is_classifier(model) and not hasattr(model, "predict_proba"):
            return Responses(partial(matrix, False))
        count, has_probabilities = (
            len(getattr(model, "classes_", (0, 1))),
            hasattr(model, "predict_proba"),
        )

        def scores() -> Value:
            return column(g, matrix(True), -1) if count == 2 else matrix(True, count)

        return Responses(
            lambda: g.reshape(convert(not has_probabilities)[0], [-1]),
            partial(matrix, False, count) if has_probabilities else None,
            scores if hasattr(model, "decision_function") else None,
        )

    def _convert(self, model: Any, x: Tensors, options: Any = None) -> list[Value]:
        """Convert a model with skl2onnx, and trace the result."""
        inputs = {name: RowType(value.dtype, value.dims[1:]) for name, value in x.items()}
        proto = run_skl2onnx(model, inputs, options)
        given = {info.name: v for info, v in zip(proto.graph.input, x.values(), strict=True)}
        tensors = ImportedModel(proto).trace(self.g, given)
        return [self._declared(tensors[info.name], info) for info in proto.graph.output]

    def _declared(self, value: Value, info: onnx.ValueInfoProto) -> Value:
        """Inference loses track after some ``ai.onnx.ml`` operators, where skl2onnx does not."""
        dims = info.type.tensor_type.shape.dim
        known = value.shape is not None and all(isinstance(size, int) for size in value.shape[1:])
        if known or len(dims) != 2:
            return value
        return self.g.assume(
            value, self.g.input("", value.dtype, [None, dims[1].dim_value or None])
        )


def _options_of(model: Any) -> set[str]:
    """List the options of skl2onnx's converter for a model. A missing one fails later, by name."""
    from skl2onnx._supported_operators import sklearn_operator_name_map as aliases
    from skl2onnx.common._registration import get_converter

    if type(model) not in aliases:
        return set()
    return set(get_converter(aliases[type(model)]).get_allowed_options() or ())


def precision_of(dtypes: Any) -> DType:
    return np.dtype(np.float64 if np.float64 in list(dtypes) else np.float32)
