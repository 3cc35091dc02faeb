"""Resolve the estimator's parameters and the data into a fit that is ready to run."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from onnxtrain import learning
from onnxtrain.data.sample_weights import check_mean, class_weights, read_sample_weight, row_weights
from onnxtrain.data.split import hold_out
from onnxtrain.data.tables import Dataset, Table
from onnxtrain.data.targets import Coding, check_rows
from onnxtrain.estimator.fitted import Fitted
from onnxtrain.estimator.objectives import (
    resolve_loss,
    resolve_penalty,
    warn_of_a_small_first_batch,
)
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData, Opened, open_model
from onnxtrain.estimator.warm_start import continued_source, continuing, identity_of
from onnxtrain.graph import Array
from onnxtrain.model.selection import draw_weights, select_weights
from onnxtrain.model.sklearn.objectives import DataScale, residual_scale
from onnxtrain.model.source import Source
from onnxtrain.training.conditioning import Conditioning
from onnxtrain.training.loop import Plan
from onnxtrain.training.progress import Progress


@dataclass(frozen=True)
class Setup:
    #: The state to train from.
    start: Fitted
    plan: Plan
    data: Dataset
    validation: Dataset | None


def set_up(
    settings: Settings, request: FitData, previous: Fitted | None, seed: int | None = None
) -> Setup:
    """`seed`, if given, takes the place of `random_state` in a first fit."""
    if previous is None:
        if seed is None:
            seed = settings.draw_seed()
        rng = np.random.default_rng(seed)
        opened = open_model(settings, request, rng)
    else:
        seed, opened = previous.progress.seed, _reopen(settings, request, previous)
    source, coding = opened.source, opened.coding
    _check_classes(request.classes, coding)
    trained = tuple(select_weights(source.roles, settings.weights_to_train))
    if previous is None and settings.reinitialize:
        drawn = draw_weights({name: source.arrays[name] for name in trained}, source.roles, rng)
        source, opened = source.with_weights(drawn), replace(opened, fresh=True)
    if previous is not None and (trained, settings.train_mode) != (
        previous.trained,
        previous.train_mode,
    ):
        source = source.with_weights(previous.progress.weights)

    data, validation = _datasets(settings, request, opened, seed)
    batch_size = settings.batch_size_for(len(data))
    scale = previous.scale if previous else _measure(settings, opened, data, batch_size)
    if data.sample_weight is not None:
        data = replace(data, sample_weight=data.sample_weight / scale.mean_weight)
    rule = settings.rule
    if settings.partial and previous is None:
        warn_of_a_small_first_batch(settings, scale, automatic=rule is None)
    if rule is None and settings.batch_size is None and not settings.partial:
        # A last batch of a row or two would weigh as much as a full one.
        batch_size = math.ceil(len(data) / math.ceil(len(data) / batch_size))
    start = Fitted(
        source=source,
        schema=opened.schema,
        coding=coding,
        identity=identity_of(settings) if previous is None else previous.identity,
        trained=trained,
        train_mode=bool(settings.train_mode),
        row_shapes={name: x.shape[1:] for name, x in opened.features.take(slice(0, 1)).items()},
        target_shape=data.target.take(slice(0, 1))["target"].shape[1:],
        loss=resolve_loss(settings, source.link, coding, scale),
        penalty=resolve_penalty(settings, scale),
        rule=rule or learning.LearningRateAdam(1.0, learning_rate="cosine"),
        automatic=rule is None,
        scale=scale,
        conditioning=Conditioning(),
        progress=Progress({}, seed, int(settings.max_iter)),
        compiled={} if previous is None else dict(previous.compiled),
    )
    new_head = previous is None and settings.head is not None
    plan = Plan(
        n_epochs=1 if settings.partial else settings.max_iter,
        batch_size=batch_size,
        shuffle=settings.shuffle,
        tol=None if settings.partial else settings.tol,
        patience=settings.n_iter_no_change,
        early_stopping=settings.early_stopping,
        automatic=start.automatic,
        fresh=opened.fresh,
        start_competes=settings.early_stopping and not (opened.fresh or new_head),
    )
    return Setup(continuing(start, previous, settings.partial), plan, data, validation)


def _check_classes(classes: Any, coding: Coding) -> None:
    if classes is None or coding.labels is None or coding.indicators:
        return
    if not set(np.ravel(classes).tolist()) <= set(known := coding.labels.tolist()):
        raise ValueError(f"classes={classes} is not the same as the model's classes, {known}.")


def _reopen(settings: Settings, request: FitData, previous: Fitted) -> Opened:
    source = continued_source(settings, previous)
    rows = source.read_features(previous.schema, request.X)
    y = previous.coding.read(request.y)
    check_rows(rows, y)
    return Opened(source, previous.schema, previous.coding, rows, y)


def encode(source: Source, coding: Coding, y: Array) -> Table:
    if source.link == "exp" and y.min() < 0:
        raise ValueError(f"The Poisson loss needs y ≥ 0, but y holds {y.min()}.")
    return coding.encode(y, source.dtype)


def _datasets(
    settings: Settings, request: FitData, opened: Opened, seed: int
) -> tuple[Dataset, Dataset | None]:
    source, coding = opened.source, opened.coding
    target = encode(source, coding, opened.y)
    weights = read_sample_weight(request.sample_weight, len(target))
    factors = class_weights(settings.class_weight, coding, target, weights)
    data = Dataset(opened.features, target, row_weights(target, weights, factors))
    if request.X_val is not None:
        rows = source.read_features(opened.schema, request.X_val)
        y_val = coding.read(request.y_val, "y_val")
        check_rows(rows, y_val)
        held = encode(source, coding, y_val)
        validation = Dataset(rows, held, row_weights(held, None, factors))
    elif settings.early_stopping:
        data, validation = hold_out(data, coding, settings.validation_fraction, seed)
    else:
        return data, None
    if validation.sample_weight is None:
        return data, validation
    mean = validation.sample_weight[validation.order()].mean() or 1
    return data, replace(validation, sample_weight=validation.sample_weight / mean)


def _measure(settings: Settings, opened: Opened, data: Dataset, batch_size: int) -> DataScale:
    mean = 1.0 if data.sample_weight is None else float(data.sample_weight[data.order()].mean())
    check_mean(mean)

    def sample() -> tuple[Array, Array]:
        rows = data.spread(1000)
        return data.features.take(rows)["X"], opened.y[rows]

    residual = residual_scale(settings.predictor, sample)
    return DataScale(len(data), batch_size, mean, residual)


def rescaled(
    settings: Settings, start: Fitted, n_rows: int, batch_size: int, mean_weight: float
) -> Fitted:
    """A first fit that was set up on a sample, with the scale and the penalty of all the rows."""
    check_mean(mean_weight)
    scale = DataScale(n_rows, batch_size, mean_weight, start.scale.residual)
    return replace(start, scale=scale, penalty=resolve_penalty(settings, scale))
