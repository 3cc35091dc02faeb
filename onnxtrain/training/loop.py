"""The loop over epochs, for every trainer."""

import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

import numpy as np

from onnxtrain.data.split import Split
from onnxtrain.data.stream import sample_of
from onnxtrain.errors import ConvergenceError
from onnxtrain.graph import Array
from onnxtrain.training.callbacks import Callback, Score, Stopping
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer, Trainer

# A loss this many times the first epoch's is taken as divergence, though it is still finite.
_EXPLOSION = 1e12
# Weights this large, or layers that together have grown by this factor, may overflow any model.
_SUSPECT = 1e6
_Batches = TypeVar("_Batches")


def train(
    trainer: Trainer[_Batches],
    state: TrainState,
    data: Split[_Batches],
    schedule: Schedule,
    callbacks: Sequence[Callback] = (),
    score: Score | None = None,
) -> tuple[TrainState, TrainState | None]:
    """Train from `state`, which is left as it is. Raise ConvergenceError if training diverges.

    Returns the state to keep, with the best weights if they were tracked, and after Ctrl-C also
    the last whole epoch as training would go on from it. No epoch's loss shows what the very last
    step did, so give the weights that are kept to `check_result`.
    """
    held_out, interrupted = data.validation, False
    validate = None if held_out is None else lambda params: trainer.evaluate(params, held_out)[0]
    progress = partial(_report, callbacks) if callbacks else None
    # Stopping completes an epoch's state, so Ctrl-C before its end falls back on the one before.
    callbacks = [Stopping(schedule, validate, score), *callbacks]
    with _blaming_the_start(trainer, state, sample_of(data.train)), ExitStack() as begun:
        epoch = trainer.start(state, data.train, progress)
        for callback in callbacks:
            state = callback.on_train_begin(state)
            begun.callback(callback.on_train_end)
        try:
            while not _is_over(state, schedule):
                for callback in callbacks:
                    callback.on_epoch_begin(state)
                ended = epoch(state, schedule.rates(state))
                if _has_exploded(state, loss := ended.train_losses[-1]):
                    size = schedule.step_size(state)
                    raise _diverged(_reached(state, loss), size, _fragile_node(trainer))
                for callback in callbacks:
                    state = ended = callback.on_epoch_end(ended)
        except KeyboardInterrupt:
            if not state.epochs_in_fit:
                raise
            interrupted = True

        state, size = state.on_host(), schedule.step_size(state)
        for name, array in {**state.params, **state.memory}.items():
            if not np.isfinite(array).all():
                raise _diverged(f"{name!r} is no longer finite", size, _fragile_node(trainer))
    kept = replace(state, params=state.best_params or state.params, best_params=None)
    return kept, state if interrupted else None


def _is_over(state: TrainState, schedule: Schedule) -> bool:
    return state.converged or state.stopped or state.epochs_in_fit >= schedule.length(state)


def _report(callbacks: Sequence[Callback], done: int, total: int | None) -> None:
    for callback in callbacks:
        callback.on_progress(done, total)


def check_result(
    trainer: Trainer[_Batches], start: TrainState, end: TrainState, batches: _Batches, size: float
) -> None:
    """Raise ConvergenceError unless the weights of `end` give a finite loss on every training row.

    That takes a forward pass, which is spared where only huge weights could spoil the result.
    """
    began = time.monotonic()
    if (
        isinstance(trainer, LocalTrainer)
        and not trainer.programs.fragile
        and not _are_suspect(start, end)
    ):
        return
    if _has_exploded(end, loss := trainer.evaluate(end.params, batches)[0]):
        finding = None if math.isfinite(loss) else _diagnose(trainer, end, batches, began)
        raise _diverged(_reached(end, loss), size, finding and f"With the last weights, {finding}.")


def _are_suspect(start: TrainState, end: TrainState) -> bool:
    def extent(array: Array) -> float:
        return float(max(array.max(), -array.min(), 1))

    large = {name: size for name, array in end.params.items() if (size := extent(array)) > 1}
    if math.prod(large.values()) <= _SUSPECT:
        return False
    growth = math.prod(size / extent(start.params[name]) for name, size in large.items())
    return max(growth, *large.values()) > _SUSPECT


@contextmanager
def _blaming_the_start(trainer: Trainer[Any], start: TrainState, batches: Any) -> Iterator[None]:
    """Replace the advice of a ConvergenceError, if the starting weights fail without any step."""
    began = time.monotonic()
    try:
        yield
    except ConvergenceError:
        if (finding := _diagnose(trainer, start, batches, began)) is None:
            raise
        raise ConvergenceError(
            f"Training cannot start: on some rows, {finding}. The step size is not the cause. "
            "Check that X and y lie in the range that the model can take (see StandardScaler)."
        ) from None


def _diagnose(trainer: Trainer[Any], state: TrainState, batches: Any, began: float) -> str | None:
    if not isinstance(trainer, LocalTrainer):  # The rows are on a cluster.
        finite = math.isfinite(trainer.evaluate(state.params, batches)[0])
        return None if finite else "the loss is not finite (a fit on arrays would name the node)"
    # In the order of training, the batch at fault comes as soon as it did there.
    order, seconds = batches.order(state.rng()), 1 + 5 * (time.monotonic() - began)
    return trainer.diagnose(state.params, batches, order, seconds)


def _has_exploded(state: TrainState, loss: float) -> bool:
    first = state.train_losses[0] if state.train_losses else loss
    return not math.isfinite(loss) or loss > _EXPLOSION * max(abs(first), 1)


def _reached(state: TrainState, loss: float) -> str:
    return f"the loss reached {loss:.3g} after {state.epoch} whole epochs"


def _fragile_node(trainer: Trainer[Any]) -> str | None:
    nodes = trainer.programs.fragile if isinstance(trainer, LocalTrainer) else ()
    return next((f"Not every input gives a finite result in {node}." for node in nodes), None)


def _diverged(what: str, size: float, finding: str | None) -> ConvergenceError:
    advice = (
        "Scale the features and the targets (see StandardScaler), lower eta0, set clip_norm, or "
        "use learning_rate='auto'."
    )
    sentences = (f"Training diverged: {what}, at a step size of {size:.3g}.", finding, advice)
    return ConvergenceError(" ".join(filter(None, sentences)))
