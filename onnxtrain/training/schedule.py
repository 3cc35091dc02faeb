"""Set how long a fit runs, and its step size in each epoch."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any

from sklearn.exceptions import ConvergenceWarning

from onnxtrain.data.batches import Batches
from onnxtrain.data.split import Split
from onnxtrain.errors import warn
from onnxtrain.learning import BaseLearningRate
from onnxtrain.learning.groups import Groups, Rules
from onnxtrain.learning.rates import schedule_of
from onnxtrain.training.pacing import Rates
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer, Trainer

# A cosine over at most this many epochs moves with each step, and a longer one with each epoch.
FEW_EPOCHS = 5


@dataclass(frozen=True)
class Schedule:
    """The epochs and the step sizes of a fit under named rules. `AutoRate` is that of "auto"."""

    rule: Rules
    n_epochs: int = 1
    tol: float | None = None
    patience: int = 10
    #: Whether the validation loss decides, and the best weights are restored.
    early_stopping: bool = False
    #: Whether all trained weights were just drawn at random, so that there is nothing to lose.
    fresh: bool = False
    #: Whether some were, as in a new head, so that the start is no model to fall back on.
    drawn: bool = False
    #: For each column of scores, whether it was just added to a model that knows the others.
    added: tuple[bool, ...] = ()
    #: Whether the model, if it is linear, is to be the minimum of its objective on these rows.
    minimizes: bool = False
    #: Whether the user set the penalty, and so wants it lowered even where unseen rows do not gain.
    wants_penalty: bool = False
    #: Whether the call is `partial_fit`.
    partial: bool = False
    accumulate_steps: int = 1

    @property
    def groups(self) -> Groups:
        return Groups.of(self.rule)

    @property
    def start_competes(self) -> bool:
        """Whether early stopping keeps the starting weights if no epoch beats them."""
        return self.early_stopping and not self.drawn

    def length(self, state: TrainState) -> int:
        """Give the most epochs in this call."""
        return self.n_epochs

    def batch_size(self, default: int, n_rows: int) -> int:
        """Adjust the batch size of a `fit` that left it at "auto"."""
        return default

    def sparse_batch_size(self, size: int, n_rows: int) -> int:
        """Adjust it further, for a linear model on a sparse matrix."""
        return size

    def check_first_rows(self, n_rows: int) -> None:
        """Warn if a first `partial_fit` has too few rows to go by."""

    def check_classes(self, n_seen: int, n_classes: int) -> None:
        """Warn if the rows of an update cannot show what it costs the other classes."""

    def lazy_rule(self, table: str) -> BaseLearningRate | None:
        """Give the rule for a table, if steps may leave alone the rows that they do not read."""
        rule = self.groups.rule_for(table)
        return rule if getattr(rule, "lazy", False) else None

    def goes_on_from(self, previous: Schedule) -> bool:
        """Tell whether the optimizer's state of the previous fit still holds."""
        return type(self) is type(previous) and self.groups.share_memory_with(previous.groups)

    def resume(self, state: TrainState) -> TrainState:
        """Adjust a state from which a further call goes on."""
        return state

    def settle(self, state: TrainState) -> TrainState:
        """Adjust the state at the end of a call, for a `partial_fit` that may follow."""
        return state

    def restart(self, state: TrainState, n_epochs: int) -> TrainState:
        """Keep a state's weights and curves, and begin the optimizer anew."""
        return replace(state, memory={}, steps=0, found_rate=None, slowdowns=0, follows_steps=True)

    def needs_tuning(self, state: TrainState) -> bool:
        """Tell whether `tune` must see the data before training can start."""
        return False

    def tune(
        self,
        trainer: LocalTrainer,
        state: TrainState,
        data: Split[Batches],
        saved: TrainState | None = None,
        n_rows: int | None = None,
    ) -> tuple[LocalTrainer, TrainState]:
        """Suit the optimizer and the state to the data, or as they were for a `saved` state.

        Any validation rows judge in place of folds. For a fit on a cluster, `data` is a sample of
        its `n_rows` rows.
        """
        return trainer, state

    def step_sizes(self, state: TrainState) -> tuple[float, ...]:
        """Give each group's step size at the start of the next epoch."""
        return tuple(_step_size(rule, state) for rule in self.groups.rules)

    def step_size(self, state: TrainState) -> float:
        """Give the largest of those."""
        return max(self.step_sizes(state))

    def cosine_epoch(self, state: TrainState) -> int:
        """Give the next epoch's place on a cosine."""
        return state.epoch

    def falling(self, state: TrainState) -> tuple[int, ...]:
        """List the groups whose step size falls within the next epoch."""
        if not state.follows_steps or not self.cosine_epoch(state) < state.horizon <= FEW_EPOCHS:
            return ()
        return tuple(n for n, rule in enumerate(self.groups.rules) if schedule_of(rule) == "cosine")

    def rates(self, state: TrainState) -> Rates:
        """Give the step sizes throughout the next epoch."""
        # A resumed fit has not counted its loader's batches, but its state has.
        n_steps = state.steps_in_fit / state.epochs_in_fit if state.epochs_in_fit else None
        place = self.cosine_epoch(state), state.horizon, state.steps, n_steps
        return Rates(self.step_sizes(state), self.falling(state), *place)

    def can_slow_down(self, state: TrainState) -> bool:
        """Tell whether a plateau divides the step size by 5, instead of ending the fit."""
        adaptive = (rule for rule in self.groups.rules if rule.learning_rate == "adaptive")
        return any(_step_size(rule, state) > 1e-6 for rule in adaptive)

    def review(
        self, trainer: Trainer[Any], batches: Any, start: TrainState, end: TrainState
    ) -> TrainState:
        """Warn of a `fit` that ended badly, and return the state to keep."""
        if self.tol is not None and not end.epochs_without_gain:
            message = f"The loss was still falling after max_iter={self.n_epochs} epochs."
            warn(message, ConvergenceWarning)
        return end


def _step_size(rule: BaseLearningRate, state: TrainState) -> float:
    size = rule.step_size(state.epoch, state.horizon)
    return size * 5.0**-state.slowdowns if rule.learning_rate == "adaptive" else size
