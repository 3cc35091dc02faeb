"""Copies of a model, each of which trains on some rows and is judged on others."""

import math
from dataclasses import replace

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.split import Split
from onnxtrain.data.tables import Dataset
from onnxtrain.graph import Array
from onnxtrain.training.pacing import Rates
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer

_FOLDS = 5
# Fewer rows than this cannot judge.
_FEWEST_ROWS = 16
# Further folds are made until this many rows judge, or their copies hold this many weights.
_JUDGES, _WEIGHTS = 1000, 5_000_000
# A fold is judged on as many rows as it could train on in this many seconds, or in this many steps.
_SECONDS, _STEPS = 0.1, 6


class Fold:
    def __init__(
        self, trainer: LocalTrainer, start: TrainState, batches: Batches, rows: Array, held: Dataset
    ) -> None:
        self._trainer, self._batches, self._rows = trainer, batches, rows
        self._held = replace(batches, dataset=held)
        self._buffers = trainer.allocate(start.params, {}, batches)
        self._rng, self._steps, self._queue = start.rng(4, int(held.order()[0])), 0, rows[:0]

    def train(self, n_steps: int, step_size: float) -> float:
        needed = n_steps * self._trainer.rows_per_step(self._batches)
        n_passes = math.ceil((needed - len(self._queue)) / len(self._rows))
        passes = (self._rng.permutation(self._rows) for _ in range(n_passes))
        rows, self._queue = np.split(np.concatenate([self._queue, *passes]), [needed])
        done, self._steps = self._steps, self._steps + n_steps
        rates = Rates((step_size,))
        return self._trainer.run(self._buffers, self._batches, rows, rates, done, self._rng)

    def losses(self, penalized: bool) -> Array:
        losses, penalty = self._trainer.row_losses(self._trainer.read(self._buffers)[0], self._held)
        return losses + penalty if penalized else losses


def make_folds(
    trainer: LocalTrainer, start: TrainState, split: Split[Batches], most: int
) -> list[Fold]:
    """Make up to `most` folds, or one that the validation rows judge. Too few rows give none."""
    batches, data, recipe = split.train, split.train.dataset, trainer.recipe
    order = data.order(start.rng(3))
    if data.sample_weight is not None:
        order = order[data.sample_weight[order] > 0]
    unit = 1
    if recipe.objective.mixing(recipe.network, batches.shape):  # It may not take every number.
        unit = recipe.network.group if recipe.network.group > 1 else 4
    n_steps = max(_STEPS, _SECONDS / trainer.seconds_per_step(batches))
    affordable = n_steps * trainer.rows_per_step(batches)

    def n_judges(n_rows: float) -> int:
        return unit * max(1, int(min(n_rows, _JUDGES, affordable)) // unit)

    size = n_judges(len(order) / _FOLDS)
    if split.validation and len(held := split.validation.dataset) >= max(size, _FEWEST_ROWS):
        return [Fold(trainer, start, batches, order, held.only(held.spread(n_judges(len(held)))))]
    if len(order) < max(_FEWEST_ROWS, size + 1):
        return []
    n_weights = sum(array.size for array in start.params.values())
    count = max(1, min(len(order) // size, math.ceil(_JUDGES / size), _WEIGHTS // n_weights, most))
    parts = (slice(k * size, (k + 1) * size) for k in range(count))
    return [Fold(trainer, start, batches, np.delete(order, p), data.only(order[p])) for p in parts]
