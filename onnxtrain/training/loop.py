"""The loop over epochs, for every trainer."""

import math
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import TypeVar

import numpy as np

from onnxtrain.data.split import Split
from onnxtrain.errors import ConvergenceError
from onnxtrain.training.callbacks import Callback, Stopping
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import Trainer

# A loss this many times the first epoch's is taken as divergence, though it is still finite.
_EXPLOSION = 1e12
_Batches = TypeVar("_Batches")


def train(
    trainer: Trainer[_Batches],
    state: TrainState,
    data: Split[_Batches],
    schedule: Schedule,
    callbacks: Sequence[Callback] = (),
) -> tuple[TrainState, TrainState | None]:
    """Train from `state`, which is left as it is. Raise ConvergenceError if training diverges.

    Returns the state to keep, with the best weights if they were tracked, and after Ctrl-C also
    the last whole epoch as training would go on from it.
    """
    held_out, interrupted = data.validation, False
    validate = None if held_out is None else lambda params: trainer.evaluate(params, held_out)[0]
    # Stopping completes an epoch's state, so Ctrl-C before its end falls back on the one before.
    callbacks = [Stopping(schedule, validate), *callbacks]
    with ExitStack() as begun:
        epoch = trainer.start(state, data.train)
        for callback in callbacks:
            state = callback.on_train_begin(state)
            begun.callback(callback.on_train_end)
        try:
            while not state.converged and state.epochs_in_fit < schedule.n_epochs:
                ended = epoch(state, size := schedule.step_size(state))
                _check_loss(state, ended.train_losses[-1], size)
                for callback in callbacks:
                    state = ended = callback.on_epoch_end(ended)
        except KeyboardInterrupt:
            if not state.epochs_in_fit:
                raise
            interrupted = True

    state, size = state.on_host(), schedule.step_size(state)
    for name, array in {**state.params, **state.memory}.items():
        if not np.isfinite(array).all():
            raise _diverged(f"{name!r} is no longer finite", size)
    # No epoch's loss shows what the very last step did, so look if the weights are suspect.
    if any(max(array.max(), -array.min()) > 1e6 for array in state.params.values()):
        _check_loss(state, trainer.evaluate(state.params, data.train)[0], size)
    kept = replace(state, params=state.best_params or state.params, best_params=None)
    return kept, state if interrupted else None


def _check_loss(state: TrainState, loss: float, size: float) -> None:
    first = state.train_losses[0] if state.train_losses else loss
    if not math.isfinite(loss) or loss > _EXPLOSION * max(abs(first), 1):
        raise _diverged(f"the loss reached {loss:.3g} after {state.epoch} whole epochs", size)


def _diverged(what: str, size: float) -> ConvergenceError:
    return ConvergenceError(
        f"Training diverged: {what}, at a step size of {size:.3g}. Scale the features and the "
        "targets (see StandardScaler), lower eta0, set clip_norm, or use learning_rate='auto'."
    )
