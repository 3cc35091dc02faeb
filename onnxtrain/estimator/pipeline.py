"""Export a whole pipeline that ends in one of our estimators."""

from typing import Any

import onnx

from onnxtrain.data.inputs import Columns, check_names
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.estimator.estimators import OrtGradientForwardBackwardOptimizer
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.sklearn.objectives import split_pipeline, working_steps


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
    steps, _, estimator = split_pipeline(getattr(pipeline, "best_estimator_", pipeline))
    if not isinstance(estimator, OrtGradientForwardBackwardOptimizer):
        raise TypeError(
            f"The pipeline ends in {type(estimator).__name__}, not in an estimator of onnxtrain. "
            "Convert it with skl2onnx."
        )
    if not (steps := working_steps(steps)):
        return estimator.get_trained_onnx()
    model, columns = estimator._fitted_model, Columns.of(X)
    check_names(steps[0][1], columns.names)
    if isinstance(source := model.source, OnnxSource) and (
        source.model.constants or source.model.layout.is_moved
    ):
        raise UnsupportedModelError(
            "A pipeline cannot be joined to a model that has constant_inputs, or its rows on "
            "another axis than the first. Save the model alone, with get_trained_onnx."
        )
    return model.recorded_in(source.to_onnx_after(steps, columns, model.state.params))
