"""Export a whole pipeline or meta-estimator that holds our estimators."""

import re
from typing import Any

import onnx
from sklearn.base import is_classifier
from sklearn.ensemble import BaggingRegressor, VotingRegressor
from sklearn.multioutput import MultiOutputRegressor
from sklearn.pipeline import Pipeline
from sklearn.utils.validation import check_is_fitted

from onnxtrain.data.inputs import Columns, check_names
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.estimator.export.comparison import check_features, check_predictions
from onnxtrain.estimator.export.composition import (
    Composer,
    is_ours,
    ours_in,
    precision_of,
    readers_in,
    unwrapped,
)
from onnxtrain.estimator.export.wrappers import members
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.objectives import is_implied
from onnxtrain.graph import Builder, to_model
from onnxtrain.graph.io.editor import claim
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.learning import BaseLearningLoss
from onnxtrain.model.onnx.recorded import record_fit
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.sklearn.export import convertible, declare_inputs, record_columns, run_skl2onnx


def to_onnx(pipeline: Any, X: Any) -> onnx.ModelProto:
    """Convert a fitted pipeline or meta-estimator that holds our estimators, with all its parts.

    Parameters
    ----------
    pipeline : Pipeline, meta-estimator or estimator
        It may also be a fitted search, whose best estimator is then converted.
    X : array or frame
        Some rows, which give the model's inputs their names and types. The result is tried on the
        first 200. If it differs from scikit-learn's, that is an error for a meta-estimator, and a
        warning for the transformers of a pipeline.

    Returns
    -------
    onnx.ModelProto
        It has one input, or one for each column of a frame whose columns are picked by name or
        hold text.
    """
    steps, estimator = unwrapped(pipeline)
    if not is_ours(estimator):
        return _compose(Pipeline([*steps, ("last step", estimator)]) if steps else estimator, X)
    if not steps:
        return estimator.get_trained_onnx()  # type: ignore[no-any-return]
    model: FittedModel = estimator._fitted_model
    columns = Columns.of(X)
    check_names(steps[0][1], columns.names)
    if isinstance(source := model.source, OnnxSource) and (
        source.model.constants or source.model.layout.is_moved
    ):
        raise UnsupportedModelError(
            "A pipeline cannot be joined to a model that has constant_inputs, or its rows on "
            "another axis than the first. Save the model alone, with get_trained_onnx."
        )
    proto = source.to_onnx_after(steps, columns, model.state.params)
    model.recorded_in(Skeleton(proto))
    front = Pipeline(convertible(steps))
    inputs = declare_inputs([front[0]], columns, source.dtype)
    check_features(run_skl2onnx(front, inputs), steps, X, columns)
    return proto


def _compose(model: Any, X: Any) -> onnx.ModelProto:
    """Export a meta-estimator."""
    wrapper = unwrapped(model)[1]
    if not (ours := list(ours_in(wrapper))):
        if any(is_ours(part) for part in wrapper.get_params().values()):
            check_is_fitted(wrapper)
        raise TypeError(
            f"The pipeline ends in {type(wrapper).__name__}, not in an estimator of onnxtrain or a "
            "meta-estimator around one. Convert it with skl2onnx."
        )
    g, columns = Builder(), Columns.of(X)
    check_names(model, columns.names)
    dtype = precision_of(each._fitted_model.source.dtype for each in ours)
    declared = declare_inputs(list(readers_in(model)), columns, dtype)
    x = {name: row.value(g, name, "rows") for name, row in declared.items()}
    results = Composer(g, dtype).outputs(model, x)
    # The names are those that skl2onnx gives.
    taken: set[str] = set()
    inputs = {claim(re.sub(r"^(?=\d)|\W", "_", name), taken): value for name, value in x.items()}
    names = ("label", "probabilities") if is_classifier(model) else ("variable",)
    outputs = {claim(name, taken): value for name, value in zip(names, results, strict=True)}
    proto = to_model(g, inputs, outputs, name=type(wrapper).__name__)
    record_columns(proto, model, columns)
    if not is_classifier(model):
        record_fit(Skeleton(proto), classifies=False, loss=_loss_of(wrapper))
    check_predictions(proto, model, X, columns)
    return proto


def _loss_of(wrapper: Any) -> BaseLearningLoss | str | None:
    """Give the loss that a regressor's members share, if their values are joined or averaged.

    Any other loss but the square may not suit the wrapper's result, and is only named.
    """
    fits: list[FittedModel] = [each._fitted_model for each in ours_in(wrapper)]
    losses = [fit.loss for fit in fits if not is_implied(fit.loss, fit.link, fit.coding)]
    if not losses:
        return None
    ends, first = [unwrapped(member)[1] for member in members(wrapper)], losses[0]
    keeps_scale = isinstance(wrapper, BaggingRegressor | MultiOutputRegressor | VotingRegressor)
    direct = all(map(is_ours, ends)) and all(fit.link == "identity" for fit in fits)
    same = all(type(fit.loss) is type(first) and vars(fit.loss) == vars(first) for fit in fits)
    if keeps_scale and direct and same:
        return first
    return f"{first!r} inside a {type(wrapper).__name__}"
