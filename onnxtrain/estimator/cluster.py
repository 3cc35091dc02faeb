"""Set up and run a fit on Dask collections. Whatever needs rows is done in a task."""

from __future__ import annotations

import copy
import functools
import math
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from dask.sizeof import sizeof
from distributed import Client, Future

from onnxtrain.estimator import features, opening, parameters, targets, weighting
from onnxtrain.estimator.fitted import Fitted
from onnxtrain.estimator.fitting import prepare, train
from onnxtrain.estimator.setup import (
    Request,
    Setup,
    check_request,
    class_weight_of,
    encode,
    rescaled,
    set_up,
)
from onnxtrain.estimator.tasks import is_onnx
from onnxtrain.graph import Array
from onnxtrain.graph.io.load import load_model
from onnxtrain.model.sklearn.objectives import split_pipeline
from onnxtrain.model.sklearn.source import is_fitted
from onnxtrain.training.blocks import Block, current_client, find_blocks, stack_rows, take_rows
from onnxtrain.training.cluster import Cluster
from onnxtrain.training.dask_inputs import is_dask
from onnxtrain.training.data import Dataset, Joined, spread
from onnxtrain.training.loading import Loader
from onnxtrain.training.loop import Plan
from onnxtrain.training.shards import Work
from onnxtrain.training.trials import find_rate

if TYPE_CHECKING:
    from onnxtrain.estimator.optimizer import OrtGradientForwardBackwardOptimizer as Estimator

#: X, y and the sample weights of one block, on a worker.
Parts: TypeAlias = Sequence[Any]

# The sample on which the model is opened and trial runs are made: enough for the longest of them.
_SAMPLE_BATCHES, _SAMPLE_ROWS, _SAMPLE_BYTES = 52, 2000, 2**28


def fit_on_cluster(
    estimator: Estimator, request: Request, previous: Fitted | None, keep: Callable[[Fitted], None]
) -> None:
    """As `run_fit`."""
    _check(estimator, request, previous)
    with current_client() as client:
        job, cluster = _start(client, estimator, request, previous)
        for name in ("n_features_in_", "feature_names_in_"):
            if hasattr(job.estimator, name):
                setattr(estimator, name, getattr(job.estimator, name))
        start, plan, progress = job.start, job.plan, job.start.progress
        if plan.start_competes:
            best = cluster.validate(progress.weights)
            progress = replace(progress, best_loss=best, best_weights=progress.weights)
        validates = request.X_val is not None or plan.early_stopping
        run = functools.partial(cluster.run_epochs, start.rule, plan, progress, validates)
        train(estimator, request, start, plan, progress, run, cluster.measure, keep)


def _check(estimator: Estimator, request: Request, previous: Fitted | None) -> None:
    parameters.check_parameters(estimator)
    if not is_dask(request.X):
        raise TypeError(
            "To train on a cluster, X itself must be a Dask array or frame; for a model with "
            "several inputs, a frame or a structured array with their names. To train in this "
            "process, call compute() on the arguments that are Dask collections."
        )
    check_request(estimator, request)
    targets.require_target(request.y)
    if estimator.checkpoint is not None and not request.partial:
        raise ValueError(
            "checkpoint does not work with Dask collections. Leave it at None: Dask repeats the "
            "work of a lost worker, and warm_start=True continues a pickled estimator."
        )
    if previous is None and not is_onnx(estimator.model):
        steps, _, predictor = split_pipeline(estimator.model)
        if (names := features.steps_to_fit(steps)) and not is_fitted(predictor):
            raise ValueError(
                f"The pipeline's steps {names} cannot be fitted on a cluster. Fit them first and "
                "wrap each in sklearn.frozen.FrozenEstimator, or transform X with Dask."
            )


def _start(
    client: Client, estimator: Estimator, request: Request, previous: Fitted | None
) -> tuple[_Job, Cluster]:
    weights = request.sample_weight
    if np.isscalar(weights):
        raise ValueError("On a cluster, sample_weight must have a number for each row.")
    blocks = find_blocks(client, {"X": request.X, "y": request.y, "sample_weight": weights})
    held: list[Block] = []
    if request.X_val is not None:
        held = find_blocks(client, {"X_val": request.X_val, "y_val": request.y_val, "w": None})
    twin = _portable(estimator)
    surveys = _surveys(client, twin, blocks)
    # Drawn here, so that a task that is run again opens the same model.
    seed = None if previous else parameters.draw_seed(estimator)
    options = Request(None, None, classes=request.classes, partial=request.partial)
    job = client.submit(_open, twin, options, previous, seed, bool(held), surveys, pure=False)
    opened, cluster = job.result(), Cluster(client, job, blocks, held)
    if opened.holds_out and cluster.n_rows == sum(block.n_rows for block in blocks):
        raise ValueError(
            f"No worker has enough rows to hold out validation_fraction="
            f"{estimator.validation_fraction} of them. Lower it, or pass X_val and y_val."
        )
    return opened, cluster


def _portable(estimator: Estimator) -> Estimator:
    """A copy for the workers, which may not see this machine's files."""
    twin = copy.copy(estimator)
    vars(twin).pop("_fitted", None)
    if isinstance(twin.model, str | os.PathLike):
        twin.model = load_model(twin.model).SerializeToString()
    return twin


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


def _surveys(client: Client, estimator: Estimator, blocks: Sequence[Block]) -> list[Future]:
    n_rows = sum(block.n_rows for block in blocks)
    batch_size = parameters.requested_batch_size(estimator)
    survey = functools.partial(_survey, estimator._is_classifier(), batch_size, n_rows)
    return [client.submit(survey, *block.parts, pure=False) for block in blocks]


def _survey(classifies: bool, batch_size: int, in_all: int, X: Any, y: Any, w: Any) -> _Survey:
    n_rows = X.shape[0]
    wanted = min(_SAMPLE_BATCHES * batch_size + _SAMPLE_ROWS, _SAMPLE_BYTES * n_rows / sizeof(X))
    rows = spread(n_rows, math.ceil(wanted * n_rows / in_all))
    sample = [None if part is None else take_rows(part, rows) for part in (X, y, w)]
    weights = weighting.read_sample_weight(w, n_rows)
    labels, codes = None, np.zeros(n_rows, int)
    if classifies:
        labels = targets.labels_in(y := targets.read_target(y, True))
        codes = np.searchsorted(labels, y) if y.ndim == 1 else codes
    return _Survey(n_rows, sample, labels, np.bincount(codes, weights))


@dataclass(frozen=True)
class _Job:
    """All that a worker needs, besides its blocks, to take part in a fit. It holds no rows."""

    estimator: Estimator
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
        fraction = self.estimator.validation_fraction
        # A shard too small to spare a row trains on all of its own.
        if self.holds_out and math.ceil(fraction * len(data)) < len(data):
            data, validation = weighting.hold_out(data, start.coding, fraction, start.progress.seed)
        setup, trainer = prepare(self.estimator, Setup(start, self.plan, data, validation))
        return trainer, setup.data, setup.validation

    def read(self, blocks: Sequence[Parts]) -> Dataset:
        """The blocks as one dataset, without a copy of X."""
        source, coding = self.start.source, self.start.coding
        xs, ys, ws = zip(*blocks, strict=True)
        rows = Joined([opening.read_features(self.estimator, source, X) for X in xs])
        target = encode(source, coding, coding.read(stack_rows(ys)))
        given = weighting.read_sample_weight(None if ws[0] is None else stack_rows(ws), len(rows))
        weights = weighting.row_weights(target, given, self.factors)
        mean = self.start.scale.mean_weight
        return Dataset(rows, target, None if weights is None else weights / mean)


def _open(
    estimator: Estimator,
    options: Request,
    previous: Fitted | None,
    seed: int | None,
    has_validation: bool,
    surveys: Sequence[_Survey],
) -> _Job:
    """Open the model on a sample, and give it the classes and the scale of all the rows."""
    estimator = copy.copy(estimator)
    columns = zip(*(survey.sample for survey in surveys), strict=True)
    X, y, w = (None if parts[0] is None else stack_rows(parts) for parts in columns)
    request = replace(options, X=X, y=y)
    found = [survey.labels for survey in surveys if survey.labels is not None]
    if found and previous is None and not request.partial:
        request = replace(request, classes=targets.distinct(np.concatenate(found)))
    setup = set_up(estimator, request, previous, seed)
    start, plan = setup.start, setup.plan

    n_rows = sum(survey.n_rows for survey in surveys)
    totals: Any = np.concatenate([survey.totals for survey in surveys])
    factors = None
    if (class_weight := class_weight_of(estimator)) is not None:
        target = start.coding.encode(np.concatenate(found), start.source.dtype)
        factors = weighting.class_weights(class_weight, start.coding, target, totals)
        totals = weighting.row_weights(target, totals, factors)
    mean_weight = float(np.sum(totals) / n_rows)
    if holds_out := plan.early_stopping and not has_validation:
        n_rows -= weighting.count_held(estimator.validation_fraction, n_rows)
    plan = replace(plan, batch_size=min(parameters.requested_batch_size(estimator), n_rows))
    if previous is None:
        start = rescaled(estimator, start, n_rows, plan.batch_size, mean_weight)
    job = _Job(estimator, start, plan, factors, holds_out)
    if not plan.automatic or start.progress.found_rate is not None:
        return job
    sample = job.read([(X, y, w)])
    return replace(job, start=_tuned(estimator, Setup(start, plan, sample, None), n_rows))


def _tuned(estimator: Estimator, setup: Setup, n_rows: int) -> Fitted:
    """The start of a fit on `n_rows` rows, conditioned and with a step size, from a sample."""
    setup, trainer = prepare(estimator, setup)
    progress = setup.start.progress
    # The step size depends on how many steps the whole fit takes.
    as_long = replace(progress, horizon=math.ceil(progress.horizon * n_rows / len(setup.data)))
    rate = find_rate(trainer, setup.plan, as_long, Loader(setup.data, trainer.device))
    return replace(setup.start, progress=replace(progress, found_rate=rate), compiled={})
