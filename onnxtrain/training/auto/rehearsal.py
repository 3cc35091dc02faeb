"""Find how far training helps rows that it has not seen.

Adam moves a weight by about its step size at most, so the sum of the step sizes bounds how far a
fit gets from its start. That sum is the *distance*. A short one keeps what a model knew, and keeps
a new model from learning noise.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from onnxtrain.data.batches import Batches
from onnxtrain.data.split import Split
from onnxtrain.data.tables import Dataset, Table
from onnxtrain.errors import warn
from onnxtrain.graph import Array
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer

#: Steps up to this size generalize better than fewer large ones that go as far.
GENTLE = 0.01

_FOLDS = 5
# Further folds are run until this many rows judge, or their copies hold this many weights.
_JUDGES, _WEIGHTS = 1000, 5_000_000
# A rehearsal may take a quarter of the fit's steps, within these bounds on its estimated seconds.
_SECONDS = 0.75, 600.0
# Each leg adds this share to the distance, in at least this many steps.
_GROWTH, _LEG = 0.5, 3
# Factors on the best distance. A new regressor is better off short of it. A classifier's accuracy
# peaks later than its loss does, and an update has so few rows that a fold's lack of some counts.
_SHORTER, _LONGER = 0.8, 1.5
# Fewer rows than this cannot judge. A new model is then taken to be meant to learn them by heart,
# and an update goes at most a short way for each.
_FEWEST_ROWS, _BLIND = 16, 0.002
# No verdict is reached before this distance.
_NEAR = 0.01
# Differences between held-out losses, in standard errors.
_WORTH_A_CHANGE, _CLEAR = 0.75, 2.0


@dataclass(frozen=True)
class _Point:
    distance: float
    #: The weighted loss of each held-out row.
    losses: Array
    #: The mean objective on the other rows, during the leg that led here.
    trained: float = math.inf

    @property
    def loss(self) -> float:
        return float(self.losses.mean()) if np.isfinite(self.losses).all() else math.inf

    def lead_over(self, other: "_Point") -> float:
        """Tell by how many standard errors the loss is lower here than at `other`."""
        if math.inf in (self.loss, other.loss):
            return math.inf if self.loss < other.loss else 0.0
        gains = other.losses - self.losses
        return float(gains.mean() * math.sqrt(len(gains) - 1) / (gains.std() or 1e-150))


class _Fold:
    """A copy of the model, which trains on some rows and is judged on others."""

    def __init__(
        self, trainer: LocalTrainer, start: TrainState, batches: Batches, rows: Array, held: Dataset
    ) -> None:
        self._trainer, self._batches, self._rows = trainer, batches, rows
        self._held = replace(batches, dataset=held)
        self._buffers = trainer.allocate(start.params, {}, batches)
        self._rng, self._steps, self._queue = start.rng(4, int(held.order()[0])), 0, rows[:0]

    def train(self, n_steps: int, step_size: float) -> float:
        needed = n_steps * self._batches.size
        n_passes = math.ceil((needed - len(self._queue)) / len(self._rows))
        passes = (self._rng.permutation(self._rows) for _ in range(n_passes))
        rows, self._queue = np.split(np.concatenate([self._queue, *passes]), [needed])
        done, self._steps = self._steps, self._steps + n_steps
        return self._trainer.run(self._buffers, self._batches, rows, step_size, done, self._rng)

    def losses(self, penalized: bool) -> Array:
        losses, penalty = self._trainer.row_losses(self._trainer.read(self._buffers)[0], self._held)
        return losses + penalty if penalized else losses


def best_distance(
    trainer: LocalTrainer,
    start: TrainState,
    data: Split[Batches],
    schedule: Schedule,
    rate: float,
    total_steps: int,
) -> float:
    """Rehearse a fit of `total_steps` that decay from `rate`, and give the distance to go.

    That is 0 if the start is best, and infinite if no harm was seen in going all the way.
    """
    batches, given = data.train, data.validation
    if given and len(given.dataset) < max(
        _FEWEST_ROWS, min(len(batches.dataset), _JUDGES) / _FOLDS
    ):
        given = None
    if len((given or batches).dataset) < _FEWEST_ROWS:
        return math.inf if schedule.drawn else _BLIND * len(batches.dataset)
    farthest, seconds = rate * total_steps / 2, trainer.seconds_per_step(batches)
    budget = int(
        np.clip(max(total_steps / 4, min(total_steps, 10 * _LEG)), *np.divide(_SECONDS, seconds))
    )
    legs = list(_legs(rate, farthest, budget, 1e-3 if schedule.drawn else 1e-4))
    if len(legs) < 3:
        return math.inf
    if not (
        folds := _folds(trainer, start, Split(batches, given), budget // sum(n for n, _ in legs))
    ):
        return math.inf if schedule.drawn else _NEAR

    def judge(distance: float, trained: float) -> _Point:
        losses = [fold.losses(schedule.wants_penalty) for fold in folds]
        return _Point(distance, np.concatenate(losses), trained)

    path = [judge(0.0, math.inf)]
    for n_steps, size in legs:
        trained = sum(fold.train(n_steps, size) for fold in folds) / len(folds)
        path.append(judge(path[-1].distance + n_steps * size, trained))
        if _overfits(path):
            break
    else:
        if path[0].loss == math.inf:
            return math.inf
        if path[-1].distance < 0.99 * farthest and _best(path).lead_over(path[-1]) < _CLEAR:
            # The budget is spent and no harm was seen. Only a clear gain is worth risking some.
            gained = schedule.drawn or _best(path).lead_over(path[0]) > _CLEAR
            return math.inf if gained else _LONGER * path[-1].distance
    best = _best(path[1:])
    if best.lead_over(path[0]) < _WORTH_A_CHANGE:
        if not schedule.drawn:
            return 0.0
        warn(
            "Training on these rows did not help those that were held out, so the model learns "
            "next to nothing. Give it more rows, or set learning_rate to train regardless.",
            ConvergenceWarning,
        )
    longer = trainer.recipe.objective.terms[0].classifies or not schedule.drawn
    return math.inf if best is path[-1] else best.distance * (_LONGER if longer else _SHORTER)


def knows_nothing(trainer: LocalTrainer, start: TrainState, batches: Batches) -> bool:
    """Tell whether a model does the same with other rows' targets, as an untrained one does."""
    data = batches.dataset
    if len(data.targets) > _JUDGES / 4:  # So many rows show by themselves how far to go.
        return False
    targets, rows = data.targets.take(slice(None)), data.order(start.rng(5))
    others = np.arange(len(data.targets))
    others[rows] = np.roll(rows, 1)
    swapped = data.targets.take(others)
    if all(np.array_equal(swapped[name], y) for name, y in targets.items()):
        return False
    datasets = data, replace(data, targets=Table.of(swapped))
    own, other = (trainer.evaluate(start.params, replace(batches, dataset=x))[0] for x in datasets)
    return abs(other - own) < 0.05 * abs(own)


def _best(path: Sequence[_Point]) -> _Point:
    return min(path, key=lambda point: point.loss)


def _overfits(path: Sequence[_Point]) -> bool:
    """Tell whether the held-out loss has risen for good. If both losses rise, steps overshoot."""
    best, last = _best(path), path[-1]
    spoilt = last.loss > 2 * abs(path[0].loss) and last.trained < path[1].trained / 2
    if best.lead_over(path[0]) < _CLEAR and not spoilt:
        return False  # It may rise before it first falls.
    beyond = last.distance / max(best.distance, _NEAR)
    past = (beyond > 3 and best.lead_over(last) > _CLEAR) or (beyond > 7 and best is not path[0])
    return past and last.trained < min(best.trained, path[1].trained)


def _legs(rate: float, farthest: float, budget: int, lowest: float) -> Iterator[tuple[int, float]]:
    """Yield numbers of steps with their size, which rises from `lowest` to `rate`."""
    fewest = max(_LEG, round(min(farthest / rate, budget) / 100))
    distance, shortest = 0.0, min(fewest * min(lowest, rate / 8), farthest / 20)
    growth = _GROWTH if budget > 30 * _LEG else 4 * _GROWTH
    while distance < 0.99 * farthest:
        length = min(max(shortest, growth * distance), farthest - distance)
        n_steps = max(fewest, math.ceil(length / min(rate, GENTLE * max(1, distance))))
        if (budget := budget - n_steps) < 0:
            return
        yield n_steps, length / n_steps
        distance += length


def _folds(
    trainer: LocalTrainer, start: TrainState, split: Split[Batches], most: int
) -> list[_Fold]:
    batches, data, recipe = split.train, split.train.dataset, trainer.recipe
    order = data.order(start.rng(3))
    if data.sample_weight is not None:
        order = order[data.sample_weight[order] > 0]
    # A model that mixes rows may not take every number of them.
    unit = 1
    if recipe.objective.mixing(recipe.network, batches.shape):
        unit = recipe.network.group if recipe.network.group > 1 else 4
    # Judging should cost no more than a leg's training.
    affordable = batches.size * max(2 * _LEG, 0.1 / trainer.seconds_per_step(batches))
    size = unit * max(1, int(min(len(order) / _FOLDS, _JUDGES, affordable)) // unit)
    if split.validation:
        held = split.validation.dataset
        rows = held.spread(unit * max(1, int(min(len(held), _JUDGES, affordable)) // unit))
        return [_Fold(trainer, start, batches, order, held.only(rows))]
    if size >= len(order):
        return []
    n_weights = sum(array.size for array in start.params.values())
    count = max(1, min(len(order) // size, math.ceil(_JUDGES / size), _WEIGHTS // n_weights, most))
    parts = (slice(k * size, (k + 1) * size) for k in range(count))
    return [_Fold(trainer, start, batches, np.delete(order, p), data.only(order[p])) for p in parts]
