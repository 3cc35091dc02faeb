"""Resolve the estimator's parameters and the data into a fit that is ready to run."""

from __future__ import annotations

import copy
import math
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from onnxtrain import learning
from onnxtrain.estimator import opening, parameters, weighting
from onnxtrain.estimator.continuing import continued_source, continuing, identity_of
from onnxtrain.estimator.fitted import Fitted
from onnxtrain.estimator.objectives import (
    predictor_of,
    resolve_loss,
    resolve_penalty,
    warn_of_a_small_first_batch,
)
from onnxtrain.estimator.opening import Opened
from onnxtrain.estimator.targets import Coding
from onnxtrain.estimator.tasks import is_auto
from onnxtrain.graph import Array
from onnxtrain.model.selection import draw_weights, select_weights
from onnxtrain.model.sklearn import objectives as sklearn_objectives
from onnxtrain.model.sklearn.objectives import DataScale
from onnxtrain.model.source import Source
from onnxtrain.training.conditioning import Conditioning
from onnxtrain.training.data import Dataset, Table
from onnxtrain.training.loop import Plan
from onnxtrain.training.progress import Progress

if TYPE_CHECKING:
    from onnxtrain.estimator.optimizer import OrtGradientForwardBackwardOptimizer as Estimator


@dataclass(frozen=True)
class Request:
    """The arguments of `fit` or `partial_fit`."""

    X: Any
    y: Any
    sample_weight: Any = None
    X_val: Any = None
    y_val: Any = None
    classes: Any = None
    partial: bool = False


@dataclass(frozen=True)
class Setup:
    #: The state to train from.
    start: Fitted
    plan: Plan
    data: Dataset
    validation: Dataset | None


def set_up(
    estimator: Estimator, request: Request, previous: Fitted | None, seed: int | None = None
) -> Setup:
    """`seed`, if given, takes the place of `random_state` in a first fit."""
    parameters.check_parameters(estimator)
    check_request(estimator, request)
    if previous is None:
        if seed is None:
            seed = parameters.draw_seed(estimator)
        rng = np.random.default_rng(seed)
        opened = opening.open_model(
            estimator, request.X, request.y, request.classes, request.partial, rng
        )
    else:
        seed, opened = previous.progress.seed, _reopen(estimator, request, previous)
    source, coding = opened.source, opened.coding
    _check_classes(request.classes, coding)
    trained = tuple(select_weights(source.roles, estimator.weights_to_train))
    if previous is None and estimator.reinitialize:
        drawn = draw_weights({name: source.arrays[name] for name in trained}, source.roles, rng)
        source, opened.fresh = source.with_weights(drawn), True
    if previous is not None and (trained, estimator.train_mode) != (
        previous.trained,
        previous.train_mode,
    ):
        source = source.with_weights(previous.progress.weights)

    data, validation = _datasets(estimator, request, opened, seed)
    batch_size = min(parameters.requested_batch_size(estimator), len(data))
    scale = previous.scale if previous else _measure(estimator, opened, data, batch_size)
    if data.weights is not None:
        data = replace(data, weights=data.weights / scale.mean_weight)
    rule = parameters.explicit_rule(estimator)
    if request.partial and previous is None:
        warn_of_a_small_first_batch(estimator, scale, automatic=rule is None)
    if rule is None and is_auto(estimator.batch_size) and not request.partial:
        # A last batch of a row or two would weigh as much as a full one.
        batch_size = math.ceil(len(data) / math.ceil(len(data) / batch_size))
    start = Fitted(
        source=source,
        coding=coding,
        identity=identity_of(estimator) if previous is None else previous.identity,
        trained=trained,
        train_mode=bool(estimator.train_mode),
        row_shapes={name: x.shape[1:] for name, x in opened.features.take(slice(0, 1)).items()},
        target_shape=data.target.take(slice(0, 1))["target"].shape[1:],
        loss=resolve_loss(estimator, source.link, coding, scale),
        penalty=resolve_penalty(estimator, scale),
        rule=copy.deepcopy(rule) or learning.LearningRateAdam(1.0, learning_rate="cosine"),
        automatic=rule is None,
        scale=scale,
        conditioning=Conditioning(),
        progress=Progress({}, seed, int(estimator.max_iter)),
        compiled={} if previous is None else dict(previous.compiled),
    )
    new_head = previous is None and estimator.head is not None
    plan = Plan(
        n_epochs=1 if request.partial else estimator.max_iter,
        batch_size=batch_size,
        shuffle=estimator.shuffle,
        tol=None if request.partial else estimator.tol,
        patience=estimator.n_iter_no_change,
        early_stopping=estimator.early_stopping,
        automatic=start.automatic,
        fresh=opened.fresh,
        start_competes=estimator.early_stopping and not (opened.fresh or new_head),
    )
    return Setup(continuing(start, previous, request.partial), plan, data, validation)


def check_request(estimator: Estimator, request: Request) -> None:
    if (request.X_val is None) != (request.y_val is None):
        raise ValueError("X_val and y_val must be given together.")
    if request.partial and estimator.early_stopping:
        raise ValueError("early_stopping must be False with partial_fit.")
    if request.partial and class_weight_of(estimator) == "balanced":
        raise ValueError(
            "class_weight='balanced' needs all of y, which partial_fit does not see. Pass the dict "
            "that sklearn.utils.compute_class_weight gives for a large sample."
        )


def _check_classes(classes: Any, coding: Coding) -> None:
    if classes is None or coding.labels is None or coding.indicators:
        return
    if not set(np.ravel(classes).tolist()) <= set(known := coding.labels.tolist()):
        raise ValueError(f"classes={classes} is not the same as the model's classes, {known}.")


def _reopen(estimator: Estimator, request: Request, previous: Fitted) -> Opened:
    source = continued_source(estimator, previous)
    rows = opening.read_features(estimator, source, request.X)
    y = previous.coding.read(request.y)
    opening.check_rows(rows, y)
    return Opened(source, previous.coding, rows, y)


def class_weight_of(estimator: Estimator) -> Any:
    own = estimator.class_weight
    return getattr(predictor_of(estimator), "class_weight", None) if own is None else own


def encode(source: Source, coding: Coding, y: Array) -> Table:
    if source.link == "exp" and y.min() < 0:
        raise ValueError(f"The Poisson loss needs y ≥ 0, but y holds {y.min()}.")
    return coding.encode(y, source.dtype)


def _datasets(
    estimator: Estimator, request: Request, opened: Opened, seed: int
) -> tuple[Dataset, Dataset | None]:
    source, coding = opened.source, opened.coding
    target = encode(source, coding, opened.y)
    weights = weighting.read_sample_weight(request.sample_weight, len(target))
    factors = weighting.class_weights(class_weight_of(estimator), coding, target, weights)
    data = Dataset(opened.features, target, weighting.row_weights(target, weights, factors))
    if request.X_val is not None:
        rows = opening.read_features(estimator, source, request.X_val)
        y_val = coding.read(request.y_val, "y_val")
        opening.check_rows(rows, y_val)
        held = encode(source, coding, y_val)
        validation = Dataset(rows, held, weighting.row_weights(held, None, factors))
    elif estimator.early_stopping:
        data, validation = weighting.hold_out(data, coding, estimator.validation_fraction, seed)
    else:
        return data, None
    if validation.weights is None:
        return data, validation
    mean = validation.weights[validation.order()].mean() or 1
    return data, replace(validation, weights=validation.weights / mean)


def _measure(estimator: Estimator, opened: Opened, data: Dataset, batch_size: int) -> DataScale:
    mean = 1.0 if data.weights is None else float(data.weights[data.order()].mean())
    weighting.check_mean(mean)

    def sample() -> tuple[Array, Array]:
        rows = data.spread(1000)
        return data.features.take(rows)["X"], opened.y[rows]

    residual = sklearn_objectives.residual_scale(predictor_of(estimator), sample)
    return DataScale(len(data), batch_size, mean, residual)


def rescaled(
    estimator: Estimator, start: Fitted, n_rows: int, batch_size: int, mean_weight: float
) -> Fitted:
    """A first fit that was set up on a sample, with the scale and the penalty of all the rows."""
    weighting.check_mean(mean_weight)
    scale = DataScale(n_rows, batch_size, mean_weight, start.scale.residual)
    return replace(start, scale=scale, penalty=resolve_penalty(estimator, scale))
