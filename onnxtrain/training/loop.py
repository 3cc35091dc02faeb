"""The loop over epochs: schedules, stopping, and what is kept if it is cut short."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np

from onnxtrain.data.tables import Dataset
from onnxtrain.errors import ConvergenceError
from onnxtrain.graph import Array
from onnxtrain.learning import BaseLearningRate
from onnxtrain.runtime import Buffers
from onnxtrain.training.loading import Loader
from onnxtrain.training.progress import Progress
from onnxtrain.training.step import weight_key
from onnxtrain.training.trainer import Trainer

#: Called after each epoch with its progress, whose weights and memory are out of date, and with a
#: function that returns it whole. That one's arrays are valid only during the call.
Observer: TypeAlias = Callable[[Progress, Callable[[], Progress]], None]
#: From weights to the mean of the weighted losses of the training rows, and the penalty.
Measure: TypeAlias = Callable[[Mapping[str, Array]], tuple[float, float]]

# A loss this many times the first epoch's is taken as divergence, though it is still finite.
_EXPLOSION = 1e12


@dataclass(frozen=True)
class Plan:
    """When to stop, and how to go through the rows."""

    n_epochs: int
    batch_size: int
    shuffle: bool = True
    tol: float | None = None
    patience: int = 10
    #: Whether the validation loss decides, and the best weights are restored.
    early_stopping: bool = False
    #: Whether the step size is the one that trial runs found.
    automatic: bool = False
    #: Whether the weights were just drawn at random, so that there is nothing in them to lose.
    fresh: bool = False
    #: Whether early stopping keeps the starting weights if no epoch beats them.
    start_competes: bool = False


class Interrupted(KeyboardInterrupt):
    """Ctrl-C during training, with the last whole epoch."""

    def __init__(self, progress: Progress) -> None:
        super().__init__()
        self.progress = progress


def measure_on(trainer: Trainer, data: Dataset) -> Measure:
    def measure(weights: Mapping[str, Array]) -> tuple[float, float]:
        state = {weight_key(name): array for name, array in weights.items()}
        return trainer.evaluator(len(data)).mean(state, data)

    return measure


def step_size(rule: BaseLearningRate, plan: Plan, progress: Progress) -> float:
    """The step size of the next epoch."""
    slowed = 5.0**-progress.slowdowns
    if plan.automatic:
        share = rule.step_size(progress.epoch - progress.found_at, progress.horizon)
        return share * (progress.found_rate or 1) * slowed
    size = rule.step_size(progress.epoch, progress.horizon)
    return size * slowed if rule.learning_rate == "adaptive" else size


def run_epochs(
    trainer: Trainer,
    plan: Plan,
    start: Progress,
    loader: Loader,
    validation: Dataset | None = None,
    observers: Sequence[Observer] = (),
) -> Progress:
    """Train from `start`, which is left as it is. The result is yet to go through `finish`."""
    rule, state = trainer.recipe.rule, trainer.start(start.weights, start.memory, plan.batch_size)
    # Replaced in one assignment, so that an interrupt finds the two in step.
    last: tuple[Progress, Buffers | None] = (start, None)

    def validate() -> float | None:
        if validation is None:
            return None
        return trainer.evaluator(len(validation)).mean(state.current.values, validation)[0]

    def read_weights() -> Mapping[str, Array]:
        return trainer.read(state.current)[0]

    def whole() -> Progress:
        progress, buffers = last
        if buffers is None:
            return progress
        weights, memory = trainer.read(buffers)
        return replace(progress, weights=weights, memory=memory)

    try:
        while not (progress := last[0]).converged and progress.epochs_in_fit < plan.n_epochs:
            rng, size = progress.rng(), step_size(rule, plan, progress)
            order = loader.data.order(rng if plan.shuffle else None)
            loss = trainer.run(state, loader, order, plan.batch_size, size, progress.steps, rng)
            progress = count_epoch(progress, loss, math.ceil(len(order) / plan.batch_size), size)
            last = (judge(rule, plan, progress, validate(), read_weights), state.current)
            state.pinned = state.current
            for observe in observers:
                observe(last[0], whole)
    except KeyboardInterrupt:
        if last[1] is None and not start.epochs_in_fit:
            raise
        raise Interrupted(whole()) from None
    return whole()


def count_epoch(progress: Progress, loss: float, n_steps: int, size: float) -> Progress:
    _check_loss(progress, loss, size)
    return replace(
        progress,
        steps=progress.steps + n_steps,
        epochs_in_fit=progress.epochs_in_fit + 1,
        train_losses=(*progress.train_losses, loss),
    )


def judge(
    rule: BaseLearningRate,
    plan: Plan,
    progress: Progress,
    held_out: float | None,
    read_weights: Callable[[], Mapping[str, Array]],
) -> Progress:
    """Record an epoch's validation loss, if any, and decide whether to slow down or stop."""
    loss = progress.train_losses[-1]
    if held_out is not None:
        progress = replace(progress, validation_losses=(*progress.validation_losses, held_out))
        if plan.early_stopping and (loss := held_out) < progress.best_loss:
            best = {name: array.copy() for name, array in read_weights().items()}
            progress = replace(progress, best_weights=best)
    stale = 0 if loss < progress.best_loss - (plan.tol or 0) else progress.epochs_without_gain + 1
    progress = replace(progress, best_loss=min(progress.best_loss, loss), epochs_without_gain=stale)
    if plan.tol is None or stale < plan.patience:
        return progress
    if plan.automatic:
        slower = progress.slowdowns < 2 and not plan.early_stopping
    else:
        slower = rule.learning_rate == "adaptive" and step_size(rule, plan, progress) > 1e-6
    if slower:
        return replace(progress, slowdowns=progress.slowdowns + 1, epochs_without_gain=0)
    return replace(progress, converged=True)


def finish(rule: BaseLearningRate, plan: Plan, progress: Progress, measure: Measure) -> Progress:
    """The progress to keep, with the best weights if they were tracked."""
    size = step_size(rule, plan, progress)
    for name, array in {**progress.weights, **progress.memory}.items():
        if not np.isfinite(array).all():
            raise _diverged(f"{name!r} is no longer finite", size)
    # No epoch's loss shows what the very last step did, so look if the weights are suspect.
    if any(max(array.max(), -array.min()) > 1e6 for array in progress.weights.values()):
        _check_loss(progress, measure(progress.weights)[0], size)
    return replace(progress, weights=progress.best_weights or progress.weights, best_weights=None)


def _check_loss(progress: Progress, loss: float, size: float) -> None:
    first = progress.train_losses[0] if progress.train_losses else loss
    if not math.isfinite(loss) or loss > _EXPLOSION * max(abs(first), 1):
        raise _diverged(f"the loss reached {loss:.3g} after {progress.epoch} whole epochs", size)


def _diverged(what: str, size: float) -> ConvergenceError:
    return ConvergenceError(
        f"Training diverged: {what}, at a step size of {size:.3g}. Scale the features and the "
        "targets (see StandardScaler), lower eta0, set clip_norm, or use learning_rate='auto'."
    )
