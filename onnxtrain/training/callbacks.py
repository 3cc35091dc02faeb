"""What happens between epochs: validation, stopping and the progress bar."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tqdm.auto import tqdm

from onnxtrain.graph import Arrays
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState


class Callback:
    """Watches the loop over epochs. A method returns the state to go on from."""

    def on_train_begin(self, state: TrainState) -> TrainState:
        return state

    def on_epoch_end(self, state: TrainState) -> TrainState:
        """React to an epoch. The state's arrays must be copied if they are to be kept."""
        return state

    def on_train_end(self) -> None:
        """Clean up, however the loop has ended."""


@dataclass(frozen=True)
class Stopping(Callback):
    """Records the validation loss and the best weights, and slows down or stops on a plateau."""

    schedule: Schedule
    #: Computes the validation loss of some weights, if there are validation rows.
    validate: Callable[[Arrays], float] | None

    def on_train_begin(self, state: TrainState) -> TrainState:
        if self.validate and self.schedule.start_competes and not state.epochs_in_fit:
            return replace(state, best_loss=self.validate(state.params), best_params=state.params)
        return state

    def on_epoch_end(self, state: TrainState) -> TrainState:
        schedule, loss = self.schedule, state.train_losses[-1]
        if self.validate:
            held_out = self.validate(state.params)
            state = replace(state, validation_losses=(*state.validation_losses, held_out))
            if schedule.early_stopping and (loss := held_out) < state.best_loss:
                state = replace(state, best_params={n: x.copy() for n, x in state.params.items()})
        gained = loss < state.best_loss - (schedule.tol or 0) * state.plan.unit
        stale = 0 if gained else state.epochs_without_gain + 1
        state = replace(state, best_loss=min(state.best_loss, loss), epochs_without_gain=stale)
        if schedule.tol is None or stale < schedule.patience:
            return state
        if schedule.can_slow_down(state):
            return replace(state, slowdowns=state.slowdowns + 1, epochs_without_gain=0)
        return replace(state, converged=True)


class ProgressBar(Callback):
    def __init__(self, n_epochs: int) -> None:
        self._n_epochs = n_epochs

    def on_train_begin(self, state: TrainState) -> TrainState:
        self._bar = tqdm(total=self._n_epochs, initial=state.epochs_in_fit, unit="epoch")
        return state

    def on_epoch_end(self, state: TrainState) -> TrainState:
        losses = {"loss": state.train_losses, "validation": state.validation_losses}
        self._bar.set_postfix({k: f"{v[-1]:.4g}" for k, v in losses.items() if v}, refresh=False)
        self._bar.update()
        return state

    def on_train_end(self) -> None:
        self._bar.close()
