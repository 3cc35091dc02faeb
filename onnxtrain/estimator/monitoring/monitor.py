"""Connect one fit to its scorer and its callbacks, if it has any."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any, NamedTuple, Self

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.dask import has_dask
from onnxtrain.data.loaders import Batch
from onnxtrain.data.split import Split
from onnxtrain.data.stream import Stream
from onnxtrain.data.tables import Dataset
from onnxtrain.estimator.base.callbacks import with_callbacks
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.monitoring.rows import as_one_batch, rows_at
from onnxtrain.estimator.monitoring.scoring import Scorer, Scoring
from onnxtrain.estimator.monitoring.snapshots import Ending, Snapshots, detached
from onnxtrain.estimator.monitoring.tasks import TRAINING, VALIDATION, EpochTasks, Shown, Task
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData
from onnxtrain.estimator.stream.survey import Surveyed
from onnxtrain.training.callbacks import Callback, Score
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import Trainer


class Watched(NamedTuple):
    """What the loop over epochs takes of a monitor."""

    data: Split[Any]
    callbacks: tuple[Callback, ...] = ()
    score: Score | None = None


@dataclass
class Monitor:
    """Shows the user's own rows, and a fitted copy of the `estimator` after each epoch."""

    estimator: Any
    given: FitData
    scorer: Scorer | None = None
    #: The fit among scikit-learn's tasks, if there are callbacks.
    task: Task | None = None
    #: What the callbacks are shown of the whole fit. A reference to the monitor in here would be a
    #: cycle, and keep a dropped estimator alive.
    _shown: Shown = field(default_factory=dict)

    @classmethod
    def run(
        cls, estimator: Any, settings: Settings, given: FitData, fit: Callable[[Self], None]
    ) -> None:
        """Call `fit`, which must leave the estimator fitted, between its callbacks' hooks."""
        if settings.scoring:
            _require_validation(settings, given)
        monitor = cls(estimator, given, settings.scoring)
        if "_skl_callbacks" in vars(estimator):
            n_epochs = 1 if settings.partial else int(settings.max_iter)
            name = "partial_fit" if settings.partial else "fit"
            with_callbacks(monitor._run_as_task)(estimator, name, n_epochs, fit)
        else:
            fit(monitor)

    def _run_as_task(
        self, estimator: Any, name: str, n_epochs: int, fit: Callable[[Self], None]
    ) -> None:
        context = estimator._init_callback_context(task_name=name, max_subtasks=n_epochs)
        self.task = Task(estimator, context)
        self._shown = _named(TRAINING, partial(_rows, self.given))
        self.task.begin(self._shown)
        fit(self)
        self.task.end(self._shown, partial(detached, estimator))

    def watch(
        self, model: FittedModel, trainer: Trainer[Any], data: Split[Any], ending: Ending
    ) -> Watched:
        if not (self.scorer or self.task):
            return Watched(data)
        snapshots, score = Snapshots(self.estimator, model, trainer, ending), None
        if self.scorer:
            score = Scoring(self.scorer, model.outputs, snapshots, _validation(self.given, data))
        if not self.task:
            return Watched(data, score=score)
        held: Shown = {}
        if isinstance(data.validation, Batches | Stream):
            read = _validation(self.given, data)
            held = _named(VALIDATION, cache(lambda: as_one_batch([*read()], model.outputs)))
        if isinstance(data.train, Stream) and self.task.callbacks("ScoringMonitor"):
            recording = _Recording(model, data.train)
            stream = replace(data.train, encode=recording.encode)
            self._shown = {**_named(TRAINING, recording.rows), **held}
            tasks = EpochTasks(self.task, snapshots, self._shown)
            return Watched(replace(data, train=stream), (recording, tasks), score)
        self._shown = {**self._shown, **held}
        # Each by itself, so that asking for the weights does not copy X.
        given = zip(TRAINING, _rows(self.given), strict=True)
        shown = {name: cache(partial(_rows_in, data.train, whole)) for name, whole in given}
        return Watched(data, (EpochTasks(self.task, snapshots, {**shown, **held}),), score)


def _rows(given: FitData) -> Batch:
    """Give the arguments of `fit`."""
    if isinstance(given, Surveyed):
        return Batch(None)
    weight = None if np.isscalar(given.sample_weight) else given.sample_weight
    return Batch(given.X, given.y, weight)


def _validation(given: FitData, data: Split[Any]) -> Callable[[], Iterable[Batch]]:
    if isinstance(data.validation, Stream):
        return partial(data.validation.loader.read, 0)
    if given.X_val is not None:
        return lambda: [Batch(given.X_val, given.y_val)]
    return cache(lambda: [Batch(*(_rows_in(data.validation, x) for x in _rows(given)))])


def _rows_in(part: Any, rows: Any) -> Any:
    """Pick the rows that are in a `part` of a fit's split."""
    subset = part.dataset.subset if isinstance(part, Batches) else None
    return rows if subset is None else rows_at(rows, subset)


def _named(names: Sequence[str], rows: Callable[[], Batch]) -> Shown:
    return {name: partial(lambda n: rows()[n], n) for n, name in enumerate(names)}


def _require_validation(settings: Settings, given: FitData) -> None:
    if settings.partial:
        raise ValueError(
            "scoring needs validation rows, which partial_fit does not take. Leave it at None, and "
            "call the scorer between two calls."
        )
    if has_dask(*vars(given).values()):
        raise ValueError(
            "scoring does not work with Dask collections, since a scorer needs all the validation "
            "rows in one process. Leave it at None: early stopping then follows their loss."
        )
    if given.X_val is None and not settings.early_stopping:
        raise ValueError(
            "scoring needs validation rows. Set early_stopping=True to hold some out, or pass "
            "X_val and y_val to fit, or validation to fit_batches."
        )


class _Recording(Callback):
    """Keeps the batches of an epoch as they pass, since reading them again could give others."""

    def __init__(self, model: FittedModel, stream: Stream) -> None:
        self._outputs, self._encode = model.outputs, stream.encode
        self._batches: list[Batch] | None = None
        self._rows = Batch(None)

    def rows(self) -> Batch:
        """Give the rows of the epoch that has just ended."""
        return self._rows

    def on_epoch_begin(self, state: TrainState) -> None:
        self._batches, self._rows = [], Batch(None)

    def encode(self, batch: Batch) -> Dataset:
        if self._batches is not None:
            self._batches.append(batch)
        return self._encode(batch)

    def on_epoch_end(self, state: TrainState) -> TrainState:
        self._batches, self._rows = None, as_one_batch(self._batches or [], self._outputs)
        return state
