"""Set up and run a fit on Dask collections. Whatever needs rows is done in a task."""

from __future__ import annotations

import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import numpy as np
from dask.sizeof import sizeof
from distributed import Client, Future

from onnxtrain.data.dask import is_dask
from onnxtrain.data.inputs import steps_to_fit
from onnxtrain.data.sample_weights import class_weights, read_sample_weight, row_weights
from onnxtrain.data.split import count_held, hold_out
from onnxtrain.data.tables import Dataset, Joined, spread
from onnxtrain.data.targets import distinct, labels_in, read_target, require_target
from onnxtrain.estimator.fitted import Fitted
from onnxtrain.estimator.fitting import prepare, train
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.setup import Setup, encode, rescaled, set_up
from onnxtrain.estimator.sources import FitData
from onnxtrain.estimator.tasks import guess_classifies, is_onnx
from onnxtrain.graph import Array
from onnxtrain.graph.io.load import load_model
from onnxtrain.model.sklearn.objectives import split_pipeline
from onnxtrain.model.sklearn.source import is_fitted
from onnxtrain.training.blocks import Block, current_client, find_blocks, stack_rows, take_rows
from onnxtrain.training.cluster import Cluster
from onnxtrain.training.loading import Loader
from onnxtrain.training.loop import Plan
from onnxtrain.training.shards import Work
from onnxtrain.training.trials import find_rate

#: X, y and the sample weights of one block, on a worker.
Parts: TypeAlias = Sequence[Any]

# The sample on which the model is opened and trial runs are made: enough for the longest of them.
_SAMPLE_BATCHES, _SAMPLE_ROWS, _SAMPLE_BYTES = 52, 2000, 2**28


def fit_on_cluster(
    settings: Settings, request: FitData, previous: Fitted | None, keep: Callable[[Fitted], None]
) -> None:
    """As `run_fit`."""
    _check(settings, request, previous)
    with current_client() as client:
        job, cluster = _start(client, settings, request, previous)
        start, plan, progress = job.start, job.plan, job.start.progress
        if plan.start_competes:
            best = cluster.validate(progress.weights)
            progress = replace(progress, best_loss=best, best_weights=progress.weights)
        validates = request.X_val is not None or plan.early_stopping
        run = functools.partial(cluster.run_epochs, start.rule, plan, progress, validates)
        train(settings, request, start, plan, progress, run, cluster.measure, keep)


def _check(settings: Settings, request: FitData, previous: Fitted | None) -> None:
    if not is_dask(request.X):
        raise TypeError(
            "To train on a cluster, X itself must be a Dask array or frame; for a model with "
            "several inputs, a frame or a structured array with their names. To train in this "
            "process, call compute() on the arguments that are Dask collections."
        )
    require_target(request.y)
    if settings.checkpoint is not None and not settings.partial:
        raise ValueError(
            "checkpoint does not work with Dask collections. Leave it at None: Dask repeats the "
            "work of a lost worker, and warm_start=True continues a pickled estimator."
        )
    if previous is None and not is_onnx(settings.model):
        steps, _, predictor = split_pipeline(settings.model)
        if (names := steps_to_fit(steps)) and not is_fitted(predictor):
            raise ValueError(
                f"The pipeline's steps {names} cannot be fitted on a cluster. Fit them first and "
                "wrap each in sklearn.frozen.FrozenEstimator, or transform X with Dask."
            )


def _start(
    client: Client, settings: Settings, request: FitData, previous: Fitted | None
) -> tuple[_Job, Cluster]:
    weights = request.sample_weight
    if np.isscalar(weights):
        raise ValueError("On a cluster, sample_weight must have a number for each row.")
    blocks = find_blocks(client, {"X": request.X, "y": request.y, "sample_weight": weights})
    held: list[Block] = []
    if request.X_val is not None:
        held = find_blocks(client, {"X_val": request.X_val, "y_val": request.y_val, "w": None})
    twin = _portable(settings)
    surveys = _surveys(client, twin, previous, blocks)
    # Drawn here, so that a task that is run again opens the same model.
    seed = None if previous else settings.draw_seed()
    options = FitData(None, None, classes=request.classes)
    job = client.submit(_open, twin, options, previous, seed, bool(held), surveys, pure=False)
    opened, cluster = job.result(), Cluster(client, job, blocks, held)
    if opened.holds_out and cluster.n_rows == sum(block.n_rows for block in blocks):
        raise ValueError(
            f"No worker has enough rows to hold out validation_fraction="
            f"{settings.validation_fraction} of them. Lower it, or pass X_val and y_val."
        )
    return opened, cluster


def _portable(settings: Settings) -> Settings:
    """Read a model's file here, since the workers may not see this machine's files."""
    if isinstance(settings.model, str | os.PathLike):
        return replace(settings, model=load_model(settings.model).SerializeToString())
    return settings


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


def _surveys(
    client: Client, settings: Settings, previous: Fitted | None, blocks: Sequence[Block]
) -> list[Future]:
    n_rows = sum(block.n_rows for block in blocks)
    batch_size, classifies = settings.batch_size or 200, settings.classifies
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
    if classifies:
        labels = labels_in(y := read_target(y, True))
        codes = np.searchsorted(labels, y) if y.ndim == 1 else codes
    return _Survey(n_rows, sample, labels, np.bincount(codes, weights))


@dataclass(frozen=True)
class _Job:
    """All that a worker needs, besides its blocks, to take part in a fit. It holds no rows."""

    settings: Settings
    start: Fitted
    plan: Plan
    #: A weight for each class, from the labels of all blocks.
    factors: Array | None
    #: Whether each shard holds out some of its own rows for validation.
    holds_out: bool

    def __call__(self, blocks: Sequence[Parts], held: Sequence[Parts]) -> Work:
        # Workers that are threads of one process must not share compiled graphs.
        start = replace(self.start, compiled={})
        data, validation = self.read(blocks), self.read(held) if held else None
        fraction = self.settings.validation_fraction
        # A shard too small to spare a row trains on all of its own.
        if self.holds_out and math.ceil(fraction * len(data)) < len(data):
            data, validation = hold_out(data, start.coding, fraction, start.progress.seed)
        setup, trainer = prepare(self.settings, Setup(start, self.plan, data, validation))
        return trainer, setup.data, setup.validation

    def read(self, blocks: Sequence[Parts]) -> Dataset:
        """The blocks as one dataset, without a copy of X."""
        source, coding = self.start.source, self.start.coding
        xs, ys, ws = zip(*blocks, strict=True)
        rows = Joined([source.read_features(self.start.schema, X) for X in xs])
        target = encode(source, coding, coding.read(stack_rows(ys)))
        given = read_sample_weight(None if ws[0] is None else stack_rows(ws), len(rows))
        weights = row_weights(target, given, self.factors)
        mean = self.start.scale.mean_weight
        return Dataset(rows, target, None if weights is None else weights / mean)


def _open(
    settings: Settings,
    options: FitData,
    previous: Fitted | None,
    seed: int | None,
    has_validation: bool,
    surveys: Sequence[_Survey],
) -> _Job:
    """Open the model on a sample, and give it the classes and the scale of all the rows."""
    columns = zip(*(survey.sample for survey in surveys), strict=True)
    X, y, w = (None if parts[0] is None else stack_rows(parts) for parts in columns)
    request = replace(options, X=X, y=y)
    found = [survey.labels for survey in surveys if survey.labels is not None]
    if found and previous is None and not settings.partial:
        request = replace(request, classes=distinct(np.concatenate(found)))
    setup = set_up(settings, request, previous, seed)
    start, plan = setup.start, setup.plan

    n_rows = sum(survey.n_rows for survey in surveys)
    totals: Any = np.concatenate([survey.totals for survey in surveys])
    factors = None
    if (class_weight := settings.class_weight) is not None:
        target = start.coding.encode(np.concatenate(found), start.source.dtype)
        factors = class_weights(class_weight, start.coding, target, totals)
        totals = row_weights(target, totals, factors)
    mean_weight = float(np.sum(totals) / n_rows)
    if holds_out := plan.early_stopping and not has_validation:
        n_rows -= count_held(settings.validation_fraction, n_rows)
    plan = replace(plan, batch_size=settings.batch_size_for(n_rows))
    if previous is None:
        start = rescaled(settings, start, n_rows, plan.batch_size, mean_weight)
    job = _Job(settings, start, plan, factors, holds_out)
    if not plan.automatic or start.progress.found_rate is not None:
        return job
    sample = job.read([(X, y, w)])
    return replace(job, start=_tuned(settings, Setup(start, plan, sample, None), n_rows))


def _tuned(settings: Settings, setup: Setup, n_rows: int) -> Fitted:
    """The start of a fit on `n_rows` rows, conditioned and with a step size, from a sample."""
    setup, trainer = prepare(settings, setup)
    progress = setup.start.progress
    # The step size depends on how many steps the whole fit takes.
    as_long = replace(progress, horizon=math.ceil(progress.horizon * n_rows / len(setup.data)))
    rate = find_rate(trainer, setup.plan, as_long, Loader(setup.data, trainer.device))
    return replace(setup.start, progress=replace(progress, found_rate=rate), compiled={})
