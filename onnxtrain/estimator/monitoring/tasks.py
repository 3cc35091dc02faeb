"""Present a fit to scikit-learn's callbacks, as a task whose subtasks are its epochs."""

import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

from sklearn import get_config  # type: ignore[attr-defined]
from sklearn.utils.metadata_routing import process_routing  # type: ignore[attr-defined]

from onnxtrain.estimator.monitoring.snapshots import Snapshots
from onnxtrain.training import callbacks as training
from onnxtrain.training.state import TrainState

#: What computes each argument that a hook may ask for, by scikit-learn's name for it.
Shown: TypeAlias = Mapping[str, Callable[[], Any]]
TRAINING = ("X", "y", "sample_weight")
VALIDATION = ("X_val", "y_val", "sample_weight_val")

# A long epoch's bar moves in this many steps.
_TICKS = 100


@dataclass(frozen=True)
class Task:
    """A node of scikit-learn's tree of tasks. What a hook does not ask for is never computed."""

    estimator: Any
    context: Any

    def subtask(self, name: str) -> "Task":
        return replace(self, context=self.context.subcontext(task_name=name))

    def begin(self, shown: Shown, fitted: Callable[[], Any] | None = None) -> None:
        self.context.call_on_fit_task_begin(**self._arguments("on_fit_task_begin", shown, fitted))

    def end(self, shown: Shown, fitted: Callable[[], Any]) -> bool:
        """Tell whether a callback asks for the fit to stop."""
        arguments = self._arguments("on_fit_task_end", shown, fitted)
        return bool(self.context.call_on_fit_task_end(**arguments))

    def callbacks(self, kind: str) -> list[Any]:
        """List the callbacks that are of one of scikit-learn's own classes."""
        from sklearn import callback  # It is new in 1.9.

        return [x for x in self.estimator._skl_callbacks if isinstance(x, getattr(callback, kind))]

    def _arguments(
        self, hook: str, shown: Shown, fitted: Callable[[], Any] | None
    ) -> dict[str, Any]:
        return {
            "estimator": self.estimator,
            "X": shown["X"],
            "y": shown["y"],
            "metadata": self._metadata(hook, shown),
            # They are set on a copy of the estimator, of which no earlier fit must remain.
            "reconstruction_attributes": fitted and (lambda: {"__dict__": vars(fitted())}),
        }

    def _metadata(self, hook: str, shown: Shown) -> dict[str, Any] | None:
        """Give the sample weights, and the validation rows if a callback has requested them."""

        def present(names: Iterable[str]) -> dict[str, Any]:
            return {name: value for name in names if (value := shown[name]()) is not None}

        weights = present(["sample_weight"])
        # Callbacks take part in routing from scikit-learn 1.10.
        router = getattr(self.estimator._skl_callbacks, "get_metadata_routing", None)
        if not (router and get_config()["enable_metadata_routing"]):
            return weights or None
        routed: dict[str, Any] = process_routing(self.estimator, "fit", **weights).callback[hook]
        return routed | present(router().consumes(hook, shown.keys() & set(VALIDATION)))


class EpochTasks(training.Callback):
    """Calls the hooks around each epoch, and stops the fit if one of them returns True."""

    def __init__(self, fit: Task, snapshots: Snapshots, shown: Shown) -> None:
        self._fit, self._snapshots, self._shown = fit, snapshots, shown
        self._bars = fit.callbacks("ProgressBar")

    def on_train_begin(self, state: TrainState) -> TrainState:
        for _ in range(state.epochs_in_fit):  # A resumed fit numbers its epochs as an unbroken one.
            self._fit.subtask("epoch")
        return state

    def on_epoch_begin(self, state: TrainState) -> None:
        self._epoch = self._fit.subtask("epoch")
        self._epoch.begin(self._shown, lambda: self._snapshots(state))
        self._ticks, self._long_from = 0, time.monotonic() + training.LONG_EPOCH

    def on_progress(self, done: int, total: int | None) -> None:
        """Give a long epoch subtasks. They go by the clock, so only progress bars hear of them."""
        if not (self._bars and total) or time.monotonic() < self._long_from:
            return
        estimator, context = self._epoch.estimator, self._epoch.context
        if not context.max_subtasks:
            context.max_subtasks = _TICKS
            for bar in self._bars:
                bar.on_fit_task_begin(estimator, context)
        while self._ticks < _TICKS * min(done, total) // total:
            self._ticks, tick = self._ticks + 1, context.subcontext(task_name="batches")
            for bar in self._bars:
                bar.on_fit_task_begin(estimator, tick)
                bar.on_fit_task_end(estimator, tick)

    def on_epoch_end(self, state: TrainState) -> TrainState:
        stops = self._epoch.end(self._shown, lambda: self._snapshots(state))
        return replace(state, stopped=True) if stops else state
