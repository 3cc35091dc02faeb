"""Find the largest step size that is of use, by short trial runs."""

import functools
import math
from dataclasses import replace

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.training.pacing import Rates
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer

# Step sizes are tried at half powers of ten: 10^(k/2).
_FIRST, _LOWEST, _HIGHEST = -6, -12, 6
# A short trial rewards a new head's quick progress, and does not see what a pretrained body loses.
_LARGE, _HIGHEST_IF_LARGE = 5_000_000, -8


def find_rate(
    trainer: LocalTrainer, start: TrainState, batches: Batches, total_steps: int, fresh: bool
) -> tuple[float, float]:
    """Climb from 1e-3 toward the step size that lowers the objective most, and give both."""
    data, size = batches.dataset, trainer.rows_per_step(batches)
    n_steps = min(max(total_steps // 30, 4), 50, total_steps)
    order = data.order(start.rng(1))
    # From the end of the order, so that they are unseen if there are rows to spare.
    n_judges = max(min(n_steps * size, 1000), size)
    jury = replace(batches, dataset=data.only(order[-n_judges:]))
    rows = np.resize(order, n_steps * size)
    pretrained = not fresh and sum(array.size for array in start.params.values()) > _LARGE
    highest = _HIGHEST_IF_LARGE if pretrained else _HIGHEST

    @functools.cache
    def outcome(k: int) -> float:
        if not _LOWEST <= k <= highest:
            return math.inf
        buffers = trainer.allocate(start.params, {}, batches)
        trainer.run(buffers, batches, rows, Rates((10 ** (k / 2),)), 0, start.rng(2))
        found = sum(trainer.evaluate(trainer.read(buffers)[0], jury))
        return found if math.isfinite(found) else math.inf

    k = min(_FIRST, highest)
    direction = 1 if outcome(k + 1) < outcome(k) else -1
    while k > _LOWEST or direction > 0:
        if outcome(k + direction) >= outcome(k) and math.isfinite(outcome(k)):
            break
        k += direction
    # What is best for a short run is too noisy for a long one.
    caution = min(1.0, max(0.2, math.sqrt(30 * n_steps / total_steps)))
    return float(10 ** (k / 2)) * caution, outcome(k)
