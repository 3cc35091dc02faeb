"""Open the estimator's `model` for a first fit: a private copy that suits the data."""

from __future__ import annotations

import copy
import math
from collections.abc import Sized
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import clone
from sklearn.pipeline import Pipeline

from onnxtrain.errors import warn
from onnxtrain.estimator import features, targets
from onnxtrain.estimator.parameters import requested_dtype
from onnxtrain.estimator.targets import Coding
from onnxtrain.estimator.tasks import explicit_loss, graph_classifies, is_onnx, stated_task
from onnxtrain.graph import Array
from onnxtrain.learning import PoissonLearningLoss
from onnxtrain.model.onnx.edits.head import attach
from onnxtrain.model.onnx.edits.site import Site
from onnxtrain.model.onnx.outputs import class_scores, regression_output
from onnxtrain.model.onnx.prepared import PreparedModel, refuse_weightless
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.onnx.train_mode import MODAL
from onnxtrain.model.sklearn import objectives as sklearn_objectives
from onnxtrain.model.sklearn.export import Columns
from onnxtrain.model.sklearn.source import SklearnSource, is_fitted, outputs_of
from onnxtrain.model.source import Source
from onnxtrain.training.data import Rows, spread

if TYPE_CHECKING:
    from onnxtrain.estimator.optimizer import OrtGradientForwardBackwardOptimizer as Estimator


@dataclass
class Opened:
    source: Source
    coding: Coding
    features: Rows
    y: Array
    #: Whether the weights were drawn at random.
    fresh: bool = False


def read_features(estimator: Estimator, source: Source, X: Any) -> Rows:
    """The rows of `X` for a model that was opened before."""
    if isinstance(source, SklearnSource) and source.steps:
        return features.read_through(estimator, X, source.steps, source.inputs, reset=False)
    return features.read_inputs(estimator, X, source.inputs, source.allows_nan, reset=False)


def check_rows(rows: Sized, y: Array) -> None:
    if len(rows) != len(y):
        raise ValueError(
            f"X has {len(rows)} rows and y has {len(y)}: inconsistent numbers of samples."
        )


def sample_for(model: PreparedModel, rows: Rows) -> dict[str, Array]:
    """Five rows to try a model on, unless that is its own batch size, which would prove nothing."""
    return rows.take(np.resize(spread(len(rows), 5), 5 if model.declared_batch != 5 else 7))


def open_model(
    estimator: Estimator, X: Any, y: Any, classes: Any, partial: bool, rng: np.random.Generator
) -> Opened:
    classifies = estimator._classifies
    stated = stated_task(estimator.model, estimator.learning_loss)
    if is_onnx(estimator.model):
        return _open_onnx(
            estimator, X, y, stated if classifies is None else classifies, classes, rng
        )
    if estimator.model is not None:
        sklearn_objectives.check_supported(sklearn_objectives.split_pipeline(estimator.model)[2])
        if classifies not in (None, stated):
            other = "OrtClassifier" if stated else "OrtRegressor"
            raise ValueError(f"{type(estimator).__name__} cannot train this model. Use {other}.")
    return _open_sklearn(
        estimator, X, y, bool(stated if classifies is None else classifies), classes, partial, rng
    )


def _open_sklearn(
    estimator: Estimator,
    X: Any,
    y: Any,
    classifies: bool,
    classes: Any,
    partial: bool,
    rng: np.random.Generator,
) -> Opened:
    steps, name, predictor = sklearn_objectives.split_pipeline(estimator.model)
    fitted = predictor is not None and is_fitted(predictor)
    dtype = requested_dtype(estimator) or np.dtype(np.float32)
    matrix = None if steps else features.read_matrix(estimator, X, reset=True, allow_nd=False)
    y = targets.read_target(y, classifies)
    columns = Columns.of(X if steps or hasattr(X, "columns") else matrix)
    if fitted:
        steps, predictor, outputs = (
            copy.deepcopy(steps),
            copy.deepcopy(predictor),
            outputs_of(predictor),
        )
        if not sklearn_objectives.working_steps(steps):
            features.check_names(predictor, columns.names)
    else:
        if classifies and partial and classes is None and y.ndim == 1:
            raise ValueError("classes must be passed on the first call to partial_fit.")
        outputs = targets.outputs_for(y, classifies, classes)
        if classifies and outputs.width == 2 and not outputs.multilabel:
            outputs = replace(outputs, width=1)
        loss = explicit_loss(estimator.learning_loss)
        predictor = (
            sklearn_objectives.linear_model_for(loss, outputs)
            if predictor is None
            else clone(predictor)
        )
        if not features.steps_to_fit(steps):
            steps = copy.deepcopy(steps)
        else:
            pipeline = clone(Pipeline([*steps, (name, "passthrough")]))
            # `fit_transform` can differ from `transform`, as TargetEncoder's does.
            matrix = (
                None
                if features.is_on_disk(X)
                else features.transformed([], pipeline.fit_transform(X, y))
            )
            steps = (pipeline if matrix is not None else pipeline.fit(X, y)).steps[:-1]
    if steps:
        features.note_columns(estimator, X, reset=True)
    width = (features.first_row_after(steps, X) if matrix is None else matrix).shape[1]
    source = SklearnSource.open(
        predictor, steps, name, columns, n_features=width, outputs=outputs, dtype=dtype, rng=rng
    )
    if matrix is None:
        rows = read_features(estimator, source, X)
    else:
        rows = features.as_table({"X": matrix}, source.inputs, allows_nan=False)
    check_rows(rows, y)
    rank = outputs.rank if classifies else y.ndim
    return Opened(source, Coding(outputs.classes, rank, outputs.multilabel), rows, y, not fitted)


def _open_onnx(
    estimator: Estimator,
    X: Any,
    y: Any,
    classifies: bool | None,
    classes: Any,
    rng: np.random.Generator,
) -> Opened:
    model = PreparedModel.open(estimator.model, requested_dtype(estimator))
    output = estimator.output
    if estimator.train_mode and not model.op_types & MODAL:
        warn("train_mode=True changes nothing: the file has no Dropout and no BatchNormalization.")
    if (
        not model.arrays
        or "TreeEnsemble" in " ".join(model.op_types)
        or model.op_types & {"SVMClassifier", "SVMRegressor", "CDist"}
    ) and estimator.head is None:
        refuse_weightless(model)
    rows = features.read_inputs(estimator, X, model.inputs, model.allows_nan, reset=True)
    sample = sample_for(model, rows)
    undecided = classifies is None and not graph_classifies(model, output)
    classifies = not undecided and classifies is not False
    y = targets.read_target(y, None if undecided else classifies)
    check_rows(rows, y)
    log = isinstance(explicit_loss(estimator.learning_loss), PoissonLearningLoss)
    if estimator.head is not None:
        if undecided and (y.dtype.kind != "f" or (not (y % 1).any() and len(np.unique(y)) <= 2)):
            raise _undecided()
        site = Site.find(model, estimator.head, output, sample)
        per_position = bool(site.positions) and y.shape[1:] == site.positions
        outputs = targets.outputs_for(y, classifies, classes, per_position)
        model = PreparedModel(attach(site, outputs, per_position, log, rng), model.requested_dtype)
        output = None
    chosen = None if output is None else model.tensor(output)
    ending = (
        class_scores(model.outputs, chosen)
        if classifies
        else regression_output(model.outputs, chosen, log)
    )
    source = OnnxSource.open(model, ending, sample)
    shape = source.batching.row_shape
    if classifies:
        _check_not_continuous(y)
        coding = Coding.for_classifier(y, shape, source.classes, classes, source.class_axis)
        return Opened(source, replace(coding, clips=ending.clips), rows, y)
    if undecided and targets.looks_like_labels(y, math.prod(shape)):
        raise _undecided()
    return Opened(source, Coding(None, y.ndim), rows, targets.read_target(y, False))


def _check_not_continuous(y: Array) -> None:
    if y.dtype.kind == "f" and (y % 1).any():
        raise ValueError(
            "Unknown label type: y is continuous, but the model is being trained as a classifier. "
            "To fit its output to y, use OrtRegressor."
        )


def _undecided() -> ValueError:
    return ValueError(
        "y looks like class labels, but the model ends in plain numbers, so the task is not clear. "
        "Use OrtClassifier or OrtRegressor."
    )
