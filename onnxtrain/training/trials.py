"""Find a step size by short trial runs."""

from __future__ import annotations

import functools
import math

import numpy as np

from onnxtrain.training.loading import Loader
from onnxtrain.training.loop import Plan
from onnxtrain.training.progress import Progress
from onnxtrain.training.trainer import Trainer

# Step sizes are tried at half powers of ten: 10^(k/2).
_FIRST, _LOWEST, _HIGHEST = -6, -12, 6
# A short trial rewards a new head's quick progress, and does not see what a pretrained body loses.
_LARGE, _HIGHEST_IF_LARGE = 5_000_000, -8


def find_rate(trainer: Trainer, plan: Plan, start: Progress, loader: Loader) -> float:
    """Climb from 1e-3 toward the step size after which the objective is lowest."""
    data = loader.data
    total_steps = start.horizon * math.ceil(len(data) / plan.batch_size)
    n_steps = min(max(total_steps // 30, 4), 50, total_steps)
    order = data.order(start.rng(1))
    # From the end of the order, so that they are unseen if there are rows to spare.
    n_judges = max(min(n_steps * plan.batch_size, 1000), plan.batch_size)
    juries = [data.only(order[-n_judges:])]
    if plan.early_stopping and (n_unseen := min(n_judges, len(order) // 5)):
        # Seen rows alone favour a step so large that the first epoch is past the best one, and
        # a few unseen ones may all be easy. So the worse of the two objectives counts.
        order, unseen = order[:-n_unseen], order[-n_unseen:]
        juries = [data.only(order[:n_judges]), data.only(unseen)]
    batches = np.resize(order, n_steps * plan.batch_size)

    pretrained = not plan.fresh and sum(array.size for array in start.weights.values()) > _LARGE
    highest = _HIGHEST_IF_LARGE if pretrained else _HIGHEST

    @functools.cache
    def outcome(k: int) -> float:
        if not _LOWEST <= k <= highest:
            return math.inf
        state = trainer.start(start.weights, {}, plan.batch_size)
        trainer.run(state, loader, batches, plan.batch_size, 10 ** (k / 2), 0, start.rng(2))
        found = [sum(trainer.evaluator(len(x)).mean(state.current.values, x)) for x in juries]
        return max(found) if all(map(math.isfinite, found)) else math.inf

    k = min(_FIRST, highest)
    direction = 1 if outcome(k + 1) < outcome(k) else -1
    while k > _LOWEST or direction > 0:
        if outcome(k + direction) >= outcome(k) and math.isfinite(outcome(k)):
            break
        k += direction
    # What is best for a short run is too noisy for a long one.
    return float(10 ** (k / 2)) * min(1.0, max(0.2, math.sqrt(30 * n_steps / total_steps)))
