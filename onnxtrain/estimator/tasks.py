"""Tell from an estimator's parameters whether it classifies or regresses."""

import os
from collections.abc import Hashable, Mapping
from typing import Any

import onnx
from sklearn.base import is_classifier

from onnxtrain.errors import OnnxTrainError
from onnxtrain.estimator.outputs.output import is_paired
from onnxtrain.graph.io.load import load_skeleton
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.learning import BaseLearningLoss, HingeLearningLoss, NegLogLearningLoss
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.recorded import Recorded
from onnxtrain.model.sklearn.objectives import split_pipeline

# scikit-learn asks for tags at every turn, and tracing a large model takes a while.
_endings: dict[Hashable, bool] = {}


def is_onnx(model: object) -> bool:
    return isinstance(model, onnx.ModelProto | Skeleton | bytes | str | os.PathLike)


def _named_loss(learning_loss: Any) -> BaseLearningLoss | None:
    return None if is_auto(learning_loss) else BaseLearningLoss.select(learning_loss)


def is_auto(parameter: object) -> bool:
    return isinstance(parameter, str) and parameter == "auto"


def takes_pairs(learning_loss: Any) -> bool:
    """Tell whether any of an estimator's losses reads y as a second X."""
    losses = learning_loss.values() if isinstance(learning_loss, Mapping) else [learning_loss]
    try:
        return any(is_paired(_named_loss(loss)) for loss in losses if loss is not None)
    except (ValueError, TypeError):
        return False


def stated_task(model: Any, loss: BaseLearningLoss | None) -> bool | None:
    """Tell whether to classify, if a scikit-learn model or the loss says. No model regresses."""
    if model is not None and not is_onnx(model):
        return bool(is_classifier(split_pipeline(model)[2]))
    if loss is not None and loss.task is not None:
        return loss.task == "classification"
    return False if model is None else None


def guess_classifies(model: Any, learning_loss: Any, output: Any) -> bool:
    """Tell the task of an unfitted estimator. Tags must not raise, so errors wait for `fit`."""
    try:
        if (stated := stated_task(model, _named_loss(learning_loss))) is not None:
            return stated
        if (key := (_structure(model), output)) not in _endings:
            if len(_endings) > 64:
                _endings.clear()
            prepared = PreparedModel(load_skeleton(model))
            found = Recorded.find(prepared, output) or prepared.ending(output, classifies=True)
            _endings[key] = found.classifies
        return _endings[key]
    except (OnnxTrainError, ValueError, TypeError, AttributeError, LookupError, OSError):
        return False


def _structure(model: Any) -> Hashable:
    model = model.proto if isinstance(model, Skeleton) else model
    if isinstance(model, onnx.ModelProto):
        nodes = tuple((n.op_type, *n.input, *n.output) for n in model.graph.node)
        notes = (entry.value for entry in model.metadata_props)
        return hash((nodes, *notes, *(output.name for output in model.graph.output)))
    if isinstance(model, bytes):
        return hash(model)
    status = os.stat(model)
    return os.path.abspath(model), status.st_mtime_ns, status.st_size


def gives_probabilities(model: Any, learning_loss: Any) -> bool:
    """Tell whether a classifier with these parameters has `predict_proba`."""
    try:
        loss = _named_loss(learning_loss)
    except (ValueError, TypeError):
        return True
    if isinstance(loss, NegLogLearningLoss):
        return True
    if model is not None and not is_onnx(model):
        return hasattr(split_pipeline(model)[2], "predict_proba")
    if isinstance(loss, HingeLearningLoss):
        return loss.kind == "modified_huber"
    return loss is None or loss.task != "regression"
