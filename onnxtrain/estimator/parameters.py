"""Check the estimator's parameters, and set nested ones without touching the caller's objects."""

from __future__ import annotations

import copy
import os
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.frozen import FrozenEstimator
from sklearn.utils import check_random_state

from onnxtrain.estimator.tasks import explicit_loss, is_auto, is_onnx
from onnxtrain.graph import DType
from onnxtrain.learning import BaseLearningPenalty, BaseLearningRate
from onnxtrain.learning.base import check_choice, check_number
from onnxtrain.model.sklearn.objectives import split_pipeline, working_steps
from onnxtrain.model.sklearn.source import ARCHITECTURE, is_fitted
from onnxtrain.runtime import Device

if TYPE_CHECKING:
    from onnxtrain.estimator.optimizer import OrtGradientForwardBackwardOptimizer as Estimator

_EXAMPLES = {
    "model": "a scikit-learn estimator",
    "learning_loss": "an instance such as HuberLearningLoss()",
    "learning_penalty": "an instance such as ElasticLearningPenalty()",
    "learning_rate": "an instance such as LearningRateAdam()",
}


def check_parameters(estimator: Estimator) -> None:
    model = estimator.model
    if not (model is None or is_onnx(model) or isinstance(model, BaseEstimator)):
        raise TypeError(
            "model must be a scikit-learn estimator, an onnx.ModelProto, the path of an .onnx file "
            f"or None, not {type(model).__name__}."
        )
    for name in ("max_iter", "n_iter_no_change"):
        check_number(estimator, name, 1, integer=True)
    if not is_auto(estimator.batch_size):
        check_number(estimator, "batch_size", 1, integer=True)
    if estimator.tol is not None:
        check_number(estimator, "tol")
    if estimator.n_threads not in (None, -1):
        check_number(estimator, "n_threads", 1, integer=True)
    check_number(estimator, "validation_fraction", 0, 1, above=True)
    for name in ("shuffle", "early_stopping", "warm_start", "reinitialize", "train_mode"):
        if not isinstance(getattr(estimator, name), bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {getattr(estimator, name)!r}.")
    if not isinstance(estimator.class_weight, dict):
        check_choice(estimator, "class_weight", [None, "balanced"])
    check_choice(estimator, "autodiff", ["builtin", "onnxruntime-training"])
    if not isinstance(estimator.checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be the path of a folder, not {estimator.checkpoint!r}.")
    check_choice(estimator, "head", [None, "replace", "append"])
    for name in ("head", "output"):
        if getattr(estimator, name) is not None and not is_onnx(model):
            raise ValueError(f"{name} applies to ONNX models only. Leave it at None.")
    requested_dtype(estimator)
    Device.parse(estimator.device)
    for component in (
        explicit_loss(estimator.learning_loss),
        explicit_penalty(estimator),
        explicit_rule(estimator),
    ):
        if component is not None:
            component.check()


def explicit_penalty(estimator: Estimator) -> BaseLearningPenalty | None:
    given = estimator.learning_penalty
    return None if is_auto(given) else BaseLearningPenalty.select(given)


def explicit_rule(estimator: Estimator) -> BaseLearningRate | None:
    given = estimator.learning_rate
    return None if is_auto(given) else BaseLearningRate.select(given)


def requested_batch_size(estimator: Estimator) -> int:
    return 200 if is_auto(estimator.batch_size) else int(estimator.batch_size)


def draw_seed(estimator: Estimator) -> int:
    return int(check_random_state(estimator.random_state).randint(2**31))


def requested_dtype(estimator: Estimator) -> DType | None:
    if estimator.dtype is None:
        return None
    for dtype in map(np.dtype, ("float32", "float64")):
        if estimator.dtype in (dtype.name, dtype.type) or estimator.dtype is dtype:
            return dtype
    raise ValueError(f"dtype must be 'float32', 'float64' or None, not {estimator.dtype!r}.")


def with_nested(name: str, owner: Any, params: Mapping[str, Any]) -> Any:
    """A copy of `owner`, the value of the parameter `name`, with `params` set."""
    if not isinstance(owner, BaseEstimator):
        shown = (
            repr(owner) if isinstance(owner, str | float | None) else f"a {type(owner).__name__}"
        )
        advice = f" Pass {_EXAMPLES[name]} as {name} first." if name in _EXAMPLES else ""
        raise ValueError(f"Cannot set {name}__{next(iter(params))}: {name} is {shown}.{advice}")
    changed = copy.deepcopy(owner)
    (
        changed.estimator
        if isinstance(changed, FrozenEstimator) and "estimator" not in params
        else changed
    ).set_params(**params)
    if name == "model" and is_fitted(split_pipeline(changed)[2]):
        before, after = architecture(owner), architecture(changed)
        if different := [key for key in after if after[key] != before.get(key)]:
            raise ValueError(
                f"Cannot change {different[0]} of a fitted model: its weights belong to this "
                "architecture. Pass an unfitted model, such as sklearn.clone(model)."
            )
    return changed


def architecture(model: Any) -> dict[str, Any]:
    """What a scikit-learn model's weights depend on."""
    steps, _, predictor = split_pipeline(model)
    shape = {
        key: np.ravel(getattr(predictor, key)).tolist()
        for key in ARCHITECTURE
        if hasattr(predictor, key)
    }
    for name, step in working_steps(steps):
        params = step.get_params() if hasattr(step, "get_params") else {}
        shape[name] = type(step).__name__
        shape |= {f"{name}__{key}": str(value) for key, value in params.items() if _is_plain(value)}
    return {"the type": type(predictor).__name__, **shape}


def _is_plain(value: Any) -> bool:
    """Whether a parameter prints the same in every process. Those of nested steps come apart."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | np.generic | np.ndarray | None)
