"""Set up and run a fit on Dask collections. Whatever needs rows is done in a task."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from dask.sizeof import sizeof
from distributed import Client, Future

from onnxtrain.data.batches import Batches
from onnxtrain.data.dask import check_rows_apart, is_dask, stack_rows
from onnxtrain.data.sample_weights import check_mean, class_weights, read_sample_weight, row_weights
from onnxtrain.data.soft_labels import is_soft, with_complement
from onnxtrain.data.split import Split, count_held, hold_out
from onnxtrain.data.tables import Dataset, Joined, spread
from onnxtrain.data.targets import distinct, labels_in, read_target, require_target
from onnxtrain.estimator.fit import Outcome, train_model, trainer_for
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.monitoring.monitor import Monitor
from onnxtrain.estimator.objectives import check_domain, resolve_penalty
from onnxtrain.estimator.outputs.output import lacks_target
from onnxtrain.estimator.outputs.reading import by_output
from onnxtrain.estimator.prepare import batches_of, prepare
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData, refuse_unfitted_steps
from onnxtrain.estimator.tasks import guess_classifies
from onnxtrain.graph import Array
from onnxtrain.graph.io.load import load_model
from onnxtrain.learning.losses import scheme_of
from onnxtrain.model.sklearn.objectives import DataScale, balances_by_count
from onnxtrain.training.dask.blocks import Block, current_client, find_blocks, take_rows
from onnxtrain.training.dask.trainer import DaskTrainer, ShardedBatches
from onnxtrain.training.trainer import LocalTrainer

#: X, y and the sample weights of one block, on a worker.
Parts: TypeAlias = Sequence[Any]

# The sample on which the model is opened and trial runs are made: enough for the longest of them.
_SAMPLE_BATCHES, _SAMPLE_ROWS, _SAMPLE_BYTES = 52, 2000, 2**28


def fit_on_cluster(
    settings: Settings, given: FitData, previous: FittedModel | None, monitor: Monitor
) -> Outcome:
    """Do what `fit_model` does, where the rows are."""
    _check(settings, given, previous)
    with current_client() as client:
        job, trainer = _start(client, settings, given, previous)
        rows = ShardedBatches(job.batch_size, settings.shuffle, settings.accumulate_steps)
        validates = given.X_val is not None or settings.early_stopping
        data = Split(rows, replace(rows, held_out=True) if validates else None)
        return train_model(settings, job.model, trainer, data, checkpoint=None, monitor=monitor)


def _check(settings: Settings, given: FitData, previous: FittedModel | None) -> None:
    if not is_dask(given.X):
        raise TypeError(
            "To train on a cluster, X itself must be a Dask array or frame; for a model with "
            "several inputs, a frame or a structured array with their names. To train in this "
            "process, call compute() on the arguments that are Dask collections."
        )
    losses = [settings.loss, *(output.loss for output in (previous.outputs if previous else ()))]
    if any(map(lacks_target, losses)) or settings.losses or by_output(given.y, frames=False):
        raise ValueError(
            "A cluster trains one output against an array y: not several outputs, pairs or a "
            "model's own loss. Call compute() on the data, or give its blocks to fit_batches."
        )
    for loss in losses:
        _refuse_scheme(scheme_of(loss))
    require_target(given.y)
    if settings.checkpoint is not None:
        raise ValueError(
            "checkpoint does not work with Dask collections. Leave it at None: Dask repeats the "
            "work of a lost worker, and warm_start=True continues a pickled estimator."
        )
    if previous is None:
        refuse_unfitted_steps(settings, "on a cluster")


def _refuse_scheme(scheme: str | None) -> None:
    if scheme:
        raise ValueError(f"A cluster does not train with {scheme}. Give the blocks to fit_batches.")


def _start(
    client: Client, settings: Settings, given: FitData, previous: FittedModel | None
) -> tuple[_Job, DaskTrainer]:
    weights = given.sample_weight
    if np.isscalar(weights):
        raise ValueError("On a cluster, sample_weight must have a number for each row.")
    blocks = find_blocks(client, {"X": given.X, "y": given.y, "sample_weight": weights})
    held: list[Block] = []
    if given.X_val is not None:
        held = find_blocks(client, {"X_val": given.X_val, "y_val": given.y_val, "w": None})
    if isinstance(settings.model, str | os.PathLike):  # The workers may not see our files.
        settings = replace(settings, model=load_model(settings.model).SerializeToString())
    surveys = _surveys(client, settings, previous, blocks)
    # Drawn here, so that a task that is run again opens the same model.
    seed = None if previous else settings.draw_seed()
    arguments = settings, given.classes, previous, seed, bool(held), surveys
    job = client.submit(_open, *arguments, pure=False)
    opened, trainer = job.result(), DaskTrainer(client, job, blocks, held)
    if opened.holds_out and trainer.n_rows == sum(block.n_rows for block in blocks):
        raise ValueError(
            f"No worker has enough rows to hold out validation_fraction="
            f"{settings.validation_fraction} of them. Lower it, or pass X_val and y_val."
        )
    return opened, trainer


@dataclass(frozen=True)
class _Survey:
    """What opening the model needs to know of a block."""

    n_rows: int
    #: Some rows of its parts.
    sample: Parts
    #: A classifier's distinct labels.
    labels: Array | None
    #: The sum of the sample weights for each label if rows have one each, or else for all rows.
    totals: Array
    #: The number of rows behind each of `totals`.
    counts: Array


def _surveys(
    client: Client, settings: Settings, previous: FittedModel | None, blocks: Sequence[Block]
) -> list[Future]:
    n_rows = sum(block.n_rows for block in blocks)
    batch_size = settings.step_rows(settings.batch_size_for(n_rows), n_rows)
    classifies = settings.classifies
    if previous is not None:
        classifies = previous.coding.labels is not None
    elif classifies is None:
        classifies = guess_classifies(settings.model, settings.loss or "auto", settings.output)
    survey = functools.partial(_survey, classifies, batch_size, n_rows)
    return [client.submit(survey, *block.parts, pure=False) for block in blocks]


def _survey(classifies: bool, batch_size: int, in_all: int, X: Any, y: Any, w: Any) -> _Survey:
    n_rows = X.shape[0]
    wanted = min(_SAMPLE_BATCHES * batch_size + _SAMPLE_ROWS, _SAMPLE_BYTES * n_rows / sizeof(X))
    rows = spread(n_rows, math.ceil(wanted * n_rows / in_all))
    sample = [None if part is None else take_rows(part, rows) for part in (X, y, w)]
    weights = read_sample_weight(w, n_rows)
    labels, codes = None, np.zeros(n_rows, int)
    if classifies and not is_soft(y := with_complement(read_target(y, True))):
        labels = labels_in(y)
        codes = np.searchsorted(labels, y) if y.ndim == 1 else codes
    return _Survey(n_rows, sample, labels, np.bincount(codes, weights), np.bincount(codes))


@dataclass(frozen=True)
class _Job:
    """All that a worker needs, besides its blocks, to take part in a fit. It holds no rows."""

    settings: Settings
    model: FittedModel
    batch_size: int
    #: A weight for each class, from the labels of all blocks.
    factors: Array | None
    #: Whether each shard holds out some of its own rows for validation.
    holds_out: bool

    def __call__(
        self, blocks: Sequence[Parts], held: Sequence[Parts]
    ) -> tuple[LocalTrainer, Split[Batches]]:
        """Read a shard's blocks, and make it a trainer of its own."""
        data = Split(self._read(blocks), self._read(held) if held else None)
        fraction, model = self.settings.validation_fraction, self.model
        # A shard too small to spare a row trains on all of its own.
        if self.holds_out and math.ceil(fraction * len(data.train)) < len(data.train):
            data = hold_out(data.train, model.coding, fraction, model.state.seed)
        batches = batches_of(data, self.batch_size, self.settings)
        trainer = trainer_for(model, self.settings, batches.train)
        return trainer, trainer.load(batches)

    def _read(self, blocks: Sequence[Parts]) -> Dataset:
        """Join blocks into one dataset, without a copy of X."""
        source, coding = self.model.source, self.model.coding
        xs, ys, ws = zip(*blocks, strict=True)
        rows = Joined([self.model.read(X) for X in xs])
        targets = coding.encode(coding.read(stack_rows(ys)), source.dtype)
        given = read_sample_weight(None if ws[0] is None else stack_rows(ws), len(rows))
        data = Dataset(rows, targets, row_weights(targets, given, self.factors))
        check_domain(self.model.output.term, data)
        return data.scaled(self.model.scale.mean_weight)

    def tuned(self, sample: Parts, n_rows: int) -> _Job:
        """Condition a fit of `n_rows` rows, and find its step size, on a sample of them."""
        schedule, start = self.model.schedule, self.model.state
        if not schedule.needs_tuning(start):
            return self
        trainer, data = replace(self, holds_out=False)([sample], [])
        trainer, state = schedule.tune(trainer, start, Split(data.train), n_rows=n_rows)
        conditioning = trainer.recipe.optimizer.conditioning
        return replace(self, model=replace(self.model, state=state, conditioning=conditioning))


def _open(
    settings: Settings,
    classes: Any,
    previous: FittedModel | None,
    seed: int | None,
    has_validation: bool,
    surveys: Sequence[_Survey],
) -> _Job:
    """Open the model on a sample, and give it the classes and the scale of all the rows."""
    columns = zip(*(survey.sample for survey in surveys), strict=True)
    X, y, w = (None if parts[0] is None else stack_rows(parts) for parts in columns)
    found = [survey.labels for survey in surveys if survey.labels is not None]
    if found and len(found) < len(surveys):  # Soft labels, of which some blocks are one-hot.
        found = []
    if found and (settings.extends or (previous is None and not settings.partial)):
        classes = distinct(np.concatenate(found if classes is None else [*found, classes]))
    model, _ = prepare(settings, FitData(X, y, classes=classes), previous, seed)

    check_rows_apart(model.mixing)
    _refuse_scheme(model.coding.scheme)  # The file may record it.
    if settings.class_weight is not None and model.coding.is_soft(model.coding.read(y)):
        raise ValueError("On a cluster, class_weight needs hard labels. Use sample_weight.")
    n_rows = sum(survey.n_rows for survey in surveys)
    totals: Any = np.concatenate([survey.totals for survey in surveys])
    factors = None
    if settings.class_weight is not None:
        targets = model.coding.encode(np.concatenate(found), model.source.dtype)
        counts = np.concatenate([survey.counts for survey in surveys])
        counted = counts if balances_by_count(settings.predictor) else totals
        factors = class_weights(settings.class_weight, model.coding, targets, counted)
        totals = row_weights(targets, totals, factors)
    mean_weight = float(np.sum(totals) / n_rows)
    if holds_out := settings.early_stopping and not has_validation:
        n_rows -= count_held(settings.validation_fraction, n_rows)
    size = settings.batch_size_for(n_rows)
    if previous is None:
        check_mean(mean_weight)
        scale = DataScale(
            n_rows, settings.step_rows(size, n_rows), mean_weight, model.scale.residual
        )
        model = replace(model, scale=scale, penalty=resolve_penalty(settings, model.source, scale))
    return _Job(settings, model, size, factors, holds_out).tuned((X, y, w), n_rows)
