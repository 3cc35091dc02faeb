"""The automatic schedule: conditioned Adam along a cosine, as far as serves unseen rows."""

import math
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from onnxtrain.data.batches import Batches
from onnxtrain.data.split import Split
from onnxtrain.errors import warn
from onnxtrain.learning import BaseLearningRate, LearningRateAdam
from onnxtrain.learning.groups import Rules
from onnxtrain.training.auto.conditioning import condition
from onnxtrain.training.auto.finish import can_finish, finish
from onnxtrain.training.auto.layers import OuterLayers
from onnxtrain.training.auto.minimum import check_minimum
from onnxtrain.training.auto.rehearsal import GENTLE, best_distance, knows_nothing
from onnxtrain.training.auto.row_rate import RowRate
from onnxtrain.training.auto.trials import find_rate
from onnxtrain.training.auto.whitening import MOST_FEATURES
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.sparse.trainer import SparseTrainer
from onnxtrain.training.state import Plan, TrainState
from onnxtrain.training.trainer import LocalTrainer, Trainer

# An epoch goes over a small table until it has this many steps, or would take this many seconds.
_STEPS, _STEPS_IF_CONVEX, _STEPS_IF_PROXIMAL, _EPOCH_SECONDS = 5, 10, 40, 0.003
# A fit that need not go far is spread over at least this many steps.
_FEWEST_STEPS = 200
# Few rows of a sparse matrix share a column, so a batch may grow to this many rows, as long as an
# epoch keeps this many steps.
_SPARSE_BATCH, _SPARSE_STEPS = 1000, 16
# A linear model on such a matrix takes at least this many epochs, before L-BFGS takes over.
_BRIEF_EPOCHS = 10
# Trials are too short to judge a step size under long momentum.
_RATE_IF_PROXIMAL = 0.03
# Data often drifts by an offset, which the last bias follows at little risk of overfitting. Such
# steps on a hidden layer's bias would switch its units off for good.
_BIAS_GAIN = 10.0
# A stream that begins with rows that the model knows must still be able to move it.
_SLOWEST_STREAM = 1e-3


def schedule_for(rule: Rules | None, **options: Any) -> Schedule:
    """Make the schedule of named rules, or the automatic one if `rule` is None."""
    if rule is None:
        return AutoRate(LearningRateAdam(1.0, learning_rate="cosine"), **options)
    return Schedule(rule, **options)


class AutoRate(Schedule):
    """Plans a fit from its data, and decays the step size along a cosine that ends with it."""

    rule: BaseLearningRate

    def batch_size(self, default: int, n_rows: int) -> int:
        # A last batch of a row or two would weigh as much as a full one.
        return math.ceil(n_rows / math.ceil(n_rows / default))

    def sparse_batch_size(self, size: int, n_rows: int) -> int:
        if not self.minimizes or self.partial:
            return size
        larger = min(_SPARSE_BATCH, n_rows // _SPARSE_STEPS)
        return self.batch_size(larger, n_rows) if larger > size else size

    def check_first_rows(self, n_rows: int) -> None:
        if n_rows < 10:
            warn(
                f"learning_rate='auto' takes its step size from the first partial_fit, and "
                f"{n_rows} rows are too few for that. Give it more, or set learning_rate."
            )

    def check_classes(self, n_seen: int, n_classes: int) -> None:
        if not self.drawn and not self.partial and 2 * n_seen <= n_classes:
            warn(
                f"y has only {n_seen} of the model's {n_classes} classes, so the fit cannot tell "
                "whether it forgets the others. Include some of their rows."
            )

    def lazy_rule(self, table: str) -> BaseLearningRate:
        return RowRate()

    def goes_on_from(self, previous: Schedule) -> bool:
        # The schedule has run down by the end of a fit, so the next fit needs its own.
        return self.partial and super().goes_on_from(previous)

    def resume(self, state: TrainState) -> TrainState:
        return replace(state, slowdowns=0)

    def settle(self, state: TrainState) -> TrainState:
        if state.plan.convex:
            # The memory and the step size are those of other coordinates, or another momentum.
            over = max(1, state.epoch - state.found_at)
            rate = _SLOWEST_STREAM / self.rule.step_size(over, over)
            state = replace(state, memory={}, steps=0, horizon=over, found_rate=rate)
        elif state.found_rate and state.epoch < state.found_at + state.horizon:
            state = replace(state, found_rate=state.found_rate * state.plan.reach)
        return replace(state, plan=Plan())

    def restart(self, state: TrainState, n_epochs: int) -> TrainState:
        return replace(super().restart(state, n_epochs), horizon=n_epochs, found_at=state.epoch)

    def needs_tuning(self, state: TrainState) -> bool:
        return state.found_rate is None

    def tune(
        self,
        trainer: LocalTrainer,
        state: TrainState,
        data: Split[Batches],
        saved: TrainState | None = None,
        n_rows: int | None = None,
    ) -> tuple[LocalTrainer, TrainState]:
        if not self.needs_tuning(state):
            return trainer, state
        batches = data.train
        layers = OuterLayers(trainer, next(batches.parts()))
        whole = len(batches.dataset) >= (n_rows or 0)
        convex = bool(layers.only and self.minimizes and whole and not self.partial)
        plan = Plan(convex=convex, bias_gain=1.0 if self.drawn or convex else _BIAS_GAIN)
        trainer, state = self._conditioned(trainer, state, layers, saved.plan if saved else plan)
        if saved:
            found = {name: getattr(saved, name) for name in ("found_rate", "horizon", "plan")}
            return trainer, replace(state, **found)

        proximal = convex and trainer.recipe.optimizer.is_proximal
        n_batches = math.ceil((n_rows or len(batches.dataset)) / batches.size)
        steps, passes = math.ceil(n_batches / self.accumulate_steps), 1
        if not self.partial and n_rows is None:
            wanted = _STEPS_IF_PROXIMAL if proximal else _STEPS_IF_CONVEX if convex else _STEPS
            affordable = _EPOCH_SECONDS / trainer.seconds_per_step(batches)
            passes = math.ceil(min(wanted, affordable) / steps)
        brief = not (proximal or self.tol is None or self.early_stopping)
        if convex and layers.sparse and brief and can_finish(trainer.recipe):
            n_epochs = max(_BRIEF_EPOCHS, math.ceil(_FEWEST_STEPS / (steps * passes)))
            state = replace(state, horizon=min(state.horizon, n_epochs))
        total_steps = state.horizon * steps * passes
        rate, objective = find_rate(trainer, state, batches, total_steps, self.fresh)
        rate = max(rate, _RATE_IF_PROXIMAL) if proximal else rate
        plan = replace(plan, passes=passes, unit=min(1.0, 3 * abs(objective)))
        state = replace(state, found_rate=rate, plan=plan)
        if convex or not whole:  # A sample overfits sooner than all the rows do.
            return trainer, state
        judged = replace(self, drawn=self.drawn or knows_nothing(trainer, state, batches))
        if self.partial and judged.drawn:  # A stream does not bring the same rows again.
            return trainer, state
        distance = best_distance(trainer, state, data, judged, rate, total_steps)
        return trainer, self._shortened(state, rate, distance, steps * passes)

    def _conditioned(
        self, trainer: LocalTrainer, state: TrainState, layers: OuterLayers, plan: Plan
    ) -> tuple[LocalTrainer, TrainState]:
        rule, whiten = self.rule, False
        if plan.convex and trainer.recipe.optimizer.is_proximal:
            # A proximal step needs the weights' own coordinates, so momentum must do instead.
            rule = LearningRateAdam(1.0, beta_1=0.99, learning_rate="cosine")
        elif plan.convex and layers.sparse:
            # The bias has far to go, and must soon forget how large its first gradients were.
            rule = LearningRateAdam(1.0, beta_2=0.9, learning_rate="cosine")
        elif plan.convex and layers.only:
            whiten = state.params[layers.only.kernel].shape[layers.only.axis] <= MOST_FEATURES
        found, params = condition(
            trainer.recipe, layers, state.params, self, whiten, plan.bias_gain
        )
        return trainer.with_optimizer(conditioning=found, rule=rule), replace(state, params=params)

    def _shortened(self, state: TrainState, rate: float, distance: float, steps: int) -> TrainState:
        """Plan for step sizes that add up to at most `distance`, in epochs of so many `steps`."""
        n_epochs = state.horizon
        if distance == math.inf:
            return state
        if not self.partial and (self.tol is not None or not distance):
            needed = max(_FEWEST_STEPS, 2 * distance / min(rate, GENTLE)) if distance else 1
            n_epochs = min(n_epochs, math.ceil(needed / steps))
        # A cosine adds up to half its length, and half of the steps that it holds at one size.
        held = 1 if self.falling(replace(state, horizon=n_epochs)) else steps
        peak = min(rate, 2 * distance / (n_epochs * steps + held))
        if self.partial:
            return replace(state, found_rate=max(peak, min(rate, _SLOWEST_STREAM)))
        return replace(state, horizon=n_epochs, plan=replace(state.plan, reach=peak / rate))

    def length(self, state: TrainState) -> int:
        return min(self.n_epochs, state.horizon)

    def step_sizes(self, state: TrainState) -> tuple[float, ...]:
        share = self.rule.step_size(self.cosine_epoch(state), state.horizon)
        return (share * (state.found_rate or 1) * state.plan.reach * 5.0**-state.slowdowns,)

    def cosine_epoch(self, state: TrainState) -> int:
        return state.epoch - state.found_at

    def can_slow_down(self, state: TrainState) -> bool:
        return state.slowdowns < 2 and not self.early_stopping

    def review(
        self, trainer: Trainer[Any], batches: Any, start: TrainState, end: TrainState
    ) -> TrainState:
        """Keep the starting weights, and warn, unless training has done some good."""
        unchanged = replace(end, params=start.params, memory={}, steps=0)
        if not end.plan.reach:
            warn(
                "Training on these rows did not help those that were held out, so the starting "
                "weights were kept. Give it more rows, set reinitialize=True if the model is "
                "untrained, or set learning_rate to train regardless.",
                ConvergenceWarning,
            )
            return unchanged
        before, after = (sum(trainer.evaluate(state.params, batches)) for state in (start, end))
        rounding = 10 * np.finfo(next(iter(end.params.values())).dtype).eps * abs(before)
        improved = after < before - rounding or not math.isfinite(before)
        if end.plan.convex:  # It may have begun at the minimum.
            end = end if improved else unchanged
            if self.early_stopping:
                return end
            if isinstance(trainer, SparseTrainer):
                params = finish(trainer, end.params, batches, before, self.n_epochs)
                return replace(end, params=params)
            if isinstance(trainer, LocalTrainer):
                check_minimum(trainer, end, batches, before)
            return end
        if not improved:
            warn(
                f"Training did not improve the objective ({before:.6g} before, {after:.6g} after), "
                "so the starting weights were kept.",
                ConvergenceWarning,
            )
        return end if improved else unchanged
