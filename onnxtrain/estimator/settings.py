"""The estimator's parameters, validated and resolved once for each fit."""

import copy
import math
import numbers
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from typing import Any, Self

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.metrics import get_scorer
from sklearn.utils import check_random_state

from onnxtrain.errors import located, shortened
from onnxtrain.estimator.outputs.output import FileLoss
from onnxtrain.estimator.tasks import is_auto, is_onnx
from onnxtrain.graph import DType
from onnxtrain.learning import BaseLearningLoss, BaseLearningPenalty, BaseLearningRate
from onnxtrain.learning.base import check_choice, check_number
from onnxtrain.model.lora import LoRA, check_adapter
from onnxtrain.model.selection import Selection
from onnxtrain.model.sklearn.objectives import split_pipeline
from onnxtrain.runtime import Backend, Device

DEFAULT_BATCH_SIZE = 200


@dataclass(frozen=True)
class Settings:
    """All that a fit reads of the estimator. Most fields are its parameters of the same name."""

    #: The name of the estimator's class, and the task that the class fixes, if it does.
    owner: str
    classifies: bool | None
    #: Whether the call is `partial_fit`.
    partial: bool
    #: Whether the rows at hand are only a sample of a loader's.
    streamed: bool
    model: Any
    #: The last step of a scikit-learn `model`, whose objective is followed.
    predictor: Any
    #: In these four, None stands for "auto".
    loss: BaseLearningLoss | None
    penalty: BaseLearningPenalty | None
    rule: BaseLearningRate | Mapping[str, BaseLearningRate] | None
    batch_size: int | None
    #: If ``learning_loss`` is a dict, the losses that it names.
    losses: Mapping[str, BaseLearningLoss | None] | None
    #: The estimator's own, or else the predictor's.
    class_weight: Any
    dtype: DType | None
    backend: Backend
    weights_to_train: Selection
    max_iter: int
    shuffle: bool
    tol: float | None
    n_iter_no_change: int
    early_stopping: bool
    validation_fraction: float
    #: The estimator's own, or else the predictor's, and whether it is the latter.
    random_state: Any
    inherits_seed: bool
    verbose: int
    reinitialize: bool
    output: str | None
    #: "replace" or "append". ``head="extend"`` makes no new head, and sets `extends`.
    head: str | None
    extends: bool
    train_mode: bool
    autodiff: str
    checkpoint: str | os.PathLike[str] | None
    constant_inputs: Mapping[str, Any] | None
    loss_weights: Mapping[str, float] | None
    accumulate_steps: int
    #: A scikit-learn scorer.
    scoring: Callable[..., float] | None
    adapter: LoRA | None
    train_quantized: bool

    @classmethod
    def of(cls, estimator: Any, partial: bool = False) -> Self:
        """Read an estimator's parameters. Raise ValueError or TypeError if one is invalid."""
        _check_parameters(estimator)
        predictor = None if is_onnx(estimator.model) else split_pipeline(estimator.model)[2]
        inherited = getattr(predictor, "class_weight", None)
        # Drawing from a RandomState would change the caller's model.
        seed = copy.deepcopy(getattr(predictor, "random_state", None))
        jit = None if is_auto(estimator.jit) else bool(estimator.jit)
        named = estimator.learning_loss if isinstance(estimator.learning_loss, Mapping) else None
        resolved = {
            "owner": type(estimator).__name__,
            "classifies": estimator._classifies,
            "partial": partial,
            "streamed": False,
            "predictor": predictor,
            "dtype": _parse_dtype(estimator.dtype),
            "backend": Backend(Device.parse(estimator.device), estimator.n_threads, jit),
            "loss": None if named else _loss(estimator.learning_loss),
            "losses": named and {name: _loss(each) for name, each in named.items()},
            "penalty": _component(BaseLearningPenalty, estimator.learning_penalty),
            "rule": _rules(estimator.learning_rate),
            "batch_size": None if is_auto(estimator.batch_size) else int(estimator.batch_size),
            "class_weight": inherited if estimator.class_weight is None else estimator.class_weight,
            "random_state": seed if estimator.random_state is None else estimator.random_state,
            "inherits_seed": estimator.random_state is None and seed is not None,
            "head": None if estimator.head == "extend" else estimator.head,
            "extends": estimator.head == "extend",
            "train_mode": bool(estimator.train_mode),
            "accumulate_steps": int(estimator.accumulate_steps),
            "scoring": None if estimator.scoring is None else get_scorer(estimator.scoring),
            "checkpoint": None if partial else estimator.checkpoint,
        }
        plain = {f.name: getattr(estimator, f.name) for f in fields(cls) if f.name not in resolved}
        settings = cls(**resolved, **plain)
        if partial and settings.early_stopping:
            raise ValueError("early_stopping must be False with partial_fit.")
        if partial and settings.class_weight == "balanced":
            raise ValueError(
                "class_weight='balanced' needs all of y, which partial_fit does not see. Pass the "
                "dict that sklearn.utils.compute_class_weight gives for a large sample."
            )
        return settings

    def for_output(self, name: str | None) -> Self:
        """Give the settings with which one of several outputs would train alone."""
        if name is None:
            return self
        loss = self.losses.get(name) if self.losses else self.loss
        classifies = None if loss and loss.task else self.classifies
        return replace(self, output=name, loss=loss, losses=None, classifies=classifies)

    @property
    def lazy(self) -> bool:
        """Whether any rule has ``lazy=True``."""
        rules = self.rule.values() if isinstance(self.rule, Mapping) else [self.rule]
        return any(getattr(rule, "lazy", False) for rule in rules)

    def draw_seed(self) -> int:
        return int(check_random_state(self.random_state).randint(2**31))

    def batch_size_for(self, n_rows: int) -> int:
        return min(self.batch_size or DEFAULT_BATCH_SIZE, n_rows)

    def step_rows(self, batch_size: int, n_rows: int) -> int:
        """Count the rows that make one update."""
        return min(batch_size * self.accumulate_steps, n_rows)


def _check_parameters(estimator: Any) -> None:
    model = estimator.model
    if not (model is None or is_onnx(model) or isinstance(model, BaseEstimator)):
        raise TypeError(
            "model must be a scikit-learn estimator, an onnx.ModelProto, the path of an .onnx file "
            f"or None, not {type(model).__name__}."
        )
    for name in ("max_iter", "n_iter_no_change", "accumulate_steps"):
        check_number(estimator, name, 1, integer=True)
    if not is_auto(estimator.batch_size):
        check_number(estimator, "batch_size", 1, integer=True)
    if estimator.tol is not None:
        check_number(estimator, "tol")
    if estimator.n_threads not in (None, -1):
        check_number(estimator, "n_threads", 1, integer=True)
    check_number(estimator, "validation_fraction", 0, 1, above=True)
    flags = "shuffle early_stopping warm_start reinitialize train_mode train_quantized"
    for name in flags.split():
        if not isinstance(flag := getattr(estimator, name), bool | np.bool_):
            raise TypeError(f"{name} must be True or False, not {shortened(repr(flag))}.")
    if not (is_auto(jit := estimator.jit) or isinstance(jit, bool | np.bool_)):
        raise ValueError(f"jit must be 'auto', True or False, not {shortened(repr(jit))}.")
    if not isinstance(estimator.class_weight, dict):
        check_choice(estimator, "class_weight", [None, "balanced"])
    check_choice(estimator, "autodiff", ["builtin", "onnxruntime-training"])
    if not isinstance(folder := estimator.checkpoint, str | os.PathLike | None):
        raise TypeError(f"checkpoint must be the path of a folder, not {shortened(repr(folder))}.")
    if not (
        (scoring := estimator.scoring) is None or isinstance(scoring, str) or callable(scoring)
    ):
        raise TypeError(f"scoring must be one scorer or its name, not {shortened(repr(scoring))}.")
    check_choice(estimator, "head", [None, "replace", "append", "extend"])
    if not isinstance(constants := estimator.constant_inputs, Mapping | None):
        raise TypeError(f"constant_inputs must be a dict, not {type(constants).__name__}.")
    if not isinstance(weights := estimator.loss_weights, Mapping | None):
        raise TypeError(f"loss_weights must be a dict, not {type(weights).__name__}.")
    for name, weight in (weights or {}).items():
        if not (isinstance(weight, numbers.Real) and 0 <= float(weight) < math.inf):
            raise ValueError(f"loss_weights[{name!r}] must be a number from 0 up, not {weight!r}.")
    if estimator.head in ("replace", "append") and not is_onnx(model):
        raise ValueError("head applies to ONNX models only, but for 'extend'. Leave it at None.")
    for name in ("output", "constant_inputs", "adapter"):
        if getattr(estimator, name) is not None and not is_onnx(model):
            raise ValueError(f"{name} applies to ONNX models only. Leave it at None.")
    if estimator.train_quantized and not is_onnx(model):
        raise ValueError("train_quantized applies to ONNX models only. Leave it at False.")
    check_adapter(estimator.adapter)
    if estimator.adapter is not None and estimator.reinitialize:
        raise ValueError("An adapter starts from the model's weights, so leave reinitialize off.")
    if estimator.adapter and estimator.train_quantized and estimator.weights_to_train is None:
        raise ValueError(
            "With an adapter, train_quantized applies only to what weights_to_train names. Name "
            "some weights, or leave one of the two out."
        )


def _loss(parameter: Any) -> BaseLearningLoss | None:
    return FileLoss() if parameter is None else _component(BaseLearningLoss, parameter)


def _component(base: Any, parameter: Any) -> Any:
    """Make a checked, private copy of the loss, penalty or rule that a parameter stands for."""
    if is_auto(parameter):
        return None
    component = base.select(parameter)
    component.check()
    return copy.deepcopy(component)


def _rules(parameter: Any) -> Any:
    """Make the rule that ``learning_rate`` stands for, or one for each pattern of a dict."""
    if not isinstance(parameter, Mapping):
        return _component(BaseLearningRate, parameter)
    if not parameter:
        raise ValueError("learning_rate is an empty dict. Give it patterns, as in {'*': 'adam'}.")
    rules = {}
    for pattern, given in parameter.items():
        if not isinstance(pattern, str):
            raise TypeError(f"learning_rate's keys must be names or patterns, not {pattern!r}.")
        if is_auto(given):
            raise ValueError(
                f"learning_rate[{pattern!r}] cannot be 'auto', which plans for all weights "
                "together. Name a rule, such as LearningRateAdam(1e-4)."
            )
        with located(f"In learning_rate[{pattern!r}]", TypeError, ValueError):
            rules[pattern] = _component(BaseLearningRate, given)
    return rules


def _parse_dtype(given: Any) -> DType | None:
    if given is None:
        return None
    for dtype in map(np.dtype, ("float32", "float64")):
        if given in (dtype.name, dtype.type) or given is dtype:
            return dtype
    raise ValueError(f"dtype must be 'float32', 'float64' or None, not {given!r}.")
