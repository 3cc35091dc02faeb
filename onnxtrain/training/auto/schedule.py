"""``learning_rate="auto"``: conditioned Adam, at a step size that short trial runs find."""

import functools
import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from onnxtrain.data.batches import Batches
from onnxtrain.errors import warn
from onnxtrain.graph import Arrays
from onnxtrain.learning import BaseLearningRate, LearningRateAdam
from onnxtrain.training.auto.conditioning import condition
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer

# Step sizes are tried at half powers of ten: 10^(k/2).
_FIRST, _LOWEST, _HIGHEST = -6, -12, 6
# A short trial rewards a new head's quick progress, and does not see what a pretrained body loses.
_LARGE, _HIGHEST_IF_LARGE = 5_000_000, -8


def schedule_for(rule: BaseLearningRate | None, **options: Any) -> Schedule:
    """Make the schedule of a named rule, or the automatic one if `rule` is None."""
    if rule is None:
        return AutoRate(LearningRateAdam(1.0, learning_rate="cosine"), **options)
    return Schedule(rule, **options)


class AutoRate(Schedule):
    """Decays the step size that it found along a cosine, which ends with the fit."""

    def batch_size(self, default: int, n_rows: int) -> int:
        # A last batch of a row or two would weigh as much as a full one.
        return math.ceil(n_rows / math.ceil(n_rows / default))

    def check_first_rows(self, n_rows: int) -> None:
        if n_rows < 10:
            warn(
                f"learning_rate='auto' takes its step size from the first partial_fit, and "
                f"{n_rows} rows are too few for that. Give it more, or set learning_rate."
            )

    def goes_on_from(self, previous: Schedule, partial: bool) -> bool:
        # The schedule has run down by the end of a fit, so the next fit needs its own.
        return partial and super().goes_on_from(previous, partial)

    def resume(self, state: TrainState) -> TrainState:
        return replace(state, slowdowns=0)

    def restart(self, state: TrainState, n_epochs: int) -> TrainState:
        return replace(super().restart(state, n_epochs), horizon=n_epochs, found_at=state.epoch)

    def needs_tuning(self, state: TrainState) -> bool:
        return state.found_rate is None

    def tune(
        self, trainer: LocalTrainer, state: TrainState, batches: Batches, known: float | None = None
    ) -> tuple[LocalTrainer, TrainState]:
        if not self.needs_tuning(state):
            return trainer, state
        found, params = condition(trainer.recipe, state.params, batches, self.fresh)
        trainer, state = trainer.with_optimizer(conditioning=found), replace(state, params=params)
        rate = known or self._find_rate(trainer, state, batches)
        return trainer, replace(state, found_rate=rate)

    def step_size(self, state: TrainState) -> float:
        share = self.rule.step_size(state.epoch - state.found_at, state.horizon)
        return share * (state.found_rate or 1) * 5.0**-state.slowdowns

    def can_slow_down(self, state: TrainState) -> bool:
        return state.slowdowns < 2 and not self.early_stopping

    def review(
        self, start: TrainState, end: TrainState, objective: Callable[[Arrays], float]
    ) -> TrainState:
        """Keep the starting weights, and warn, unless training has lowered the objective."""
        before, after = objective(start.params), objective(end.params)
        rounding = 10 * np.finfo(next(iter(end.params.values())).dtype).eps * abs(before)
        if after < before - rounding or not np.isfinite(before):
            return end
        warn(
            f"Training did not improve the objective ({before:.6g} before, {after:.6g} after), so "
            "the starting weights were kept.",
            ConvergenceWarning,
        )
        return replace(end, params=start.params, memory={}, steps=0)

    def _find_rate(self, trainer: LocalTrainer, start: TrainState, batches: Batches) -> float:
        """Climb from 1e-3 toward the step size after which the objective is lowest."""
        data = batches.dataset
        total_steps = start.horizon * math.ceil(len(data) / batches.size)
        n_steps = min(max(total_steps // 30, 4), 50, total_steps)
        order = data.order(start.rng(1))
        # From the end of the order, so that they are unseen if there are rows to spare.
        n_judges = max(min(n_steps * batches.size, 1000), batches.size)
        juries = [data.only(order[-n_judges:])]
        if self.early_stopping and (n_unseen := min(n_judges, len(order) // 5)):
            # Seen rows alone favour a step so large that the first epoch is past the best one,
            # and a few unseen ones may all be easy. So the worse of the two objectives counts.
            order, unseen = order[:-n_unseen], order[-n_unseen:]
            juries = [data.only(order[:n_judges]), data.only(unseen)]
        rows = np.resize(order, n_steps * batches.size)

        pretrained = not self.fresh and sum(array.size for array in start.params.values()) > _LARGE
        highest = _HIGHEST_IF_LARGE if pretrained else _HIGHEST

        @functools.cache
        def outcome(k: int) -> float:
            if not _LOWEST <= k <= highest:
                return math.inf
            buffers = trainer.allocate(start.params, {}, batches)
            trainer.run(buffers, batches, rows, 10 ** (k / 2), 0, start.rng(2))
            params, _ = trainer.read(buffers)
            found = [sum(trainer.evaluate(params, replace(batches, dataset=x))) for x in juries]
            return max(found) if all(map(math.isfinite, found)) else math.inf

        k = min(_FIRST, highest)
        direction = 1 if outcome(k + 1) < outcome(k) else -1
        while k > _LOWEST or direction > 0:
            if outcome(k + direction) >= outcome(k) and math.isfinite(outcome(k)):
                break
            k += direction
        # What is best for a short run is too noisy for a long one.
        return float(10 ** (k / 2)) * min(1.0, max(0.2, math.sqrt(30 * n_steps / total_steps)))
