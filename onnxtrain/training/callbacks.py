"""What happens between epochs: validation, stopping and the progress bar."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeAlias

from tqdm.auto import tqdm

from onnxtrain.graph import Arrays
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState

#: Rates a state's weights on the validation rows. Higher is better.
Score: TypeAlias = Callable[[TrainState], float]

#: A bar moves within an epoch once that has run for this many seconds.
LONG_EPOCH = 1.0


class Callback:
    """Watches the loop over epochs. A method that returns a state gives the one to go on from."""

    def on_train_begin(self, state: TrainState) -> TrainState:
        return state

    def on_epoch_begin(self, state: TrainState) -> None:
        """React before an epoch's first batch is read."""

    def on_progress(self, done: int, total: int | None) -> None:
        """Hear how many of the epoch's batches are done. A loader may not know its `total`."""

    def on_epoch_end(self, state: TrainState) -> TrainState:
        """React to an epoch. The state's arrays must be copied if they are to be kept."""
        return state

    def on_train_end(self) -> None:
        """Clean up, however the loop has ended."""


@dataclass(frozen=True)
class Stopping(Callback):
    """Records the validation curves and the best weights, and slows down or stops on a plateau."""

    schedule: Schedule
    #: Computes the validation loss of some weights, if there are validation rows.
    validate: Callable[[Arrays], float] | None
    #: If there is one, early stopping follows it in place of that loss.
    score: Score | None = None

    def on_train_begin(self, state: TrainState) -> TrainState:
        if not (self.validate and self.schedule.start_competes) or state.epochs_in_fit:
            return state
        if self.score is None:
            return replace(state, best_loss=self.validate(state.params), best_params=state.params)
        if math.isnan(score := self.score(state)):
            return state
        return replace(state, best_loss=-score, best_params=state.params)

    def on_epoch_end(self, state: TrainState) -> TrainState:
        schedule, loss, unit = self.schedule, state.train_losses[-1], state.plan.unit
        if self.validate:
            held_out = self.validate(state.params)
            state = replace(state, validation_losses=(*state.validation_losses, held_out))
            if self.score:
                scores = (*state.validation_scores, self.score(state))
                state = replace(state, validation_scores=scores)
            if schedule.early_stopping:
                # NaN is below nothing, so it is no gain. Nor is a tie: the earlier epoch is kept.
                loss, unit = (-scores[-1], 1.0) if self.score else (held_out, unit)
                if loss < state.best_loss:
                    best = {name: array.copy() for name, array in state.params.items()}
                    state = replace(state, best_params=best)
        gained = loss < state.best_loss - (schedule.tol or 0) * unit
        stale = 0 if gained else state.epochs_without_gain + 1
        state = replace(state, best_loss=min(state.best_loss, loss), epochs_without_gain=stale)
        if schedule.tol is None or stale < schedule.patience:
            return state
        if schedule.can_slow_down(state):
            return replace(state, slowdowns=state.slowdowns + 1, epochs_without_gain=0)
        return replace(state, converged=True)


class ProgressBar(Callback):
    """Counts epochs, and in a long one also its batches."""

    def __init__(self, n_epochs: int) -> None:
        self._n_epochs = n_epochs
        self._shown: dict[str, str] = {}

    def on_train_begin(self, state: TrainState) -> TrainState:
        done = state.epochs_in_fit
        self._bar = tqdm(total=self._n_epochs, initial=done, unit="epoch", miniters=0, smoothing=0)
        return state

    def on_epoch_begin(self, state: TrainState) -> None:
        self._epoch, self._long_from = state.epochs_in_fit, time.monotonic() + LONG_EPOCH

    def on_progress(self, done: int, total: int | None) -> None:
        if time.monotonic() < self._long_from:
            return
        batch = f"{done}/{total}" if total else str(done)
        self._bar.set_postfix(self._shown | {"batch": batch}, refresh=False)
        if total:  # A loader may give more batches than it said.
            self._bar.n = round(self._epoch + min(done / total, 0.99), 2)
        self._bar.update(0)

    def on_epoch_end(self, state: TrainState) -> TrainState:
        curves = {
            "loss": state.train_losses,
            "validation": state.validation_losses,
            "score": state.validation_scores,
        }
        self._shown = {name: f"{curve[-1]:.4g}" for name, curve in curves.items() if curve}
        self._bar.set_postfix(self._shown, refresh=False)
        self._bar.n = self._epoch
        self._bar.update()
        return state

    def on_train_end(self) -> None:
        self._bar.close()
