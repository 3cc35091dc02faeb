"""Export a whole pipeline that ends in one of our estimators."""

from __future__ import annotations

from typing import Any

import onnx
from sklearn.pipeline import Pipeline

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.estimator.features import check_names
from onnxtrain.estimator.optimizer import OrtGradientForwardBackwardOptimizer
from onnxtrain.model.onnx.edits.pipeline import prepend
from onnxtrain.model.sklearn.export import Columns, convert
from onnxtrain.model.sklearn.objectives import split_pipeline, working_steps
from onnxtrain.model.sklearn.source import SklearnSource


def to_onnx(pipeline: Any, X: Any) -> onnx.ModelProto:
    """Convert a fitted pipeline that ends in one of our estimators, transformers included.

    Parameters
    ----------
    pipeline : Pipeline or estimator
        It may also be a fitted search, whose best estimator is then converted.
    X : array or frame
        Some rows, which give the model's inputs their names and types.

    Returns
    -------
    onnx.ModelProto
        It has one input, or one for each column of a frame whose columns are picked by name or
        hold text.
    """
    steps, name, estimator = split_pipeline(getattr(pipeline, "best_estimator_", pipeline))
    if not isinstance(estimator, OrtGradientForwardBackwardOptimizer):
        raise TypeError(
            f"The pipeline ends in {type(estimator).__name__}, not in an estimator of onnxtrain. "
            "Convert it with skl2onnx."
        )
    source = estimator._state.source
    steps = working_steps(steps)
    if not steps:
        return estimator.get_trained_onnx()
    check_names(steps[0][1], Columns.of(X).names)
    if isinstance(source, SklearnSource):
        whole = Pipeline([*steps, (name, estimator.get_trained_sklearn())])
        return convert(whole, Columns.of(X), source.dtype)
    if len(source.inputs) > 1:
        raise UnsupportedModelError("A pipeline cannot feed a model with several inputs.")
    trained = estimator.get_trained_onnx()
    prepend(trained, steps, Columns.of(X), source.dtype)
    return trained
