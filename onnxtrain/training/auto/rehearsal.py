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
from onnxtrain.data.tables import Table
from onnxtrain.errors import warn
from onnxtrain.graph import Array
from onnxtrain.training.auto.folds import make_folds
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import LocalTrainer

#: Steps up to this size generalize better than fewer large ones that go as far.
GENTLE = 0.01

# A rehearsal may take a quarter of the fit's steps, within these bounds on its estimated seconds.
_SECONDS = 0.75, 600.0
# Each leg adds this share to the distance, in at least this many steps.
_GROWTH, _LEG = 0.5, 3
# Factors on the best distance. A new regressor is better off short of it. A classifier's accuracy
# peaks later than its loss does, and an update has so few rows that a fold's lack of some counts.
_SHORTER, _LONGER = 0.8, 1.5
# With too few rows to judge by, an update goes this far for each. A new model learns them by heart.
_BLIND = 0.002
# No verdict is reached before this distance.
_NEAR = 0.01
# Differences between held-out losses, in standard errors.
_WORTH_A_CHANGE, _CLEAR = 0.75, 2.0
# More rows than this show by themselves how far to go, whatever the model knows.
_FEW_ROWS = 250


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
    farthest, seconds = rate * total_steps / 2, trainer.seconds_per_step(data.train)
    wanted = max(total_steps / 4, min(total_steps, 10 * _LEG))
    budget = int(np.clip(wanted, *np.divide(_SECONDS, seconds)))
    legs = list(_legs(rate, farthest, budget, 1e-3 if schedule.drawn else 1e-4))
    if len(legs) < 3:  # The fit is a few slow steps, which the trials have all but taken.
        return math.inf
    if not (folds := make_folds(trainer, start, data, budget // sum(n for n, _ in legs))):
        return math.inf if schedule.drawn else _BLIND * len(data.train.dataset)

    def judge(distance: float, trained: float) -> _Point:
        losses = [fold.losses(schedule.wants_penalty) for fold in folds]
        return _Point(distance, np.concatenate(losses), trained)

    path = [judge(0.0, math.inf)]
    if path[0].loss == math.inf:  # The fit itself will name the cause.
        return math.inf
    for n_steps, size in legs:
        trained = sum(fold.train(n_steps, size) for fold in folds) / len(folds)
        path.append(judge(path[-1].distance + n_steps * size, trained))
        if _overfits(path):
            break
    best, last = _best(path[1:]), path[-1]
    gain = best.lead_over(path[0])
    unfinished = last.distance < 0.99 * farthest and not _overfits(path)
    if unfinished and _best(path).lead_over(last) < _CLEAR:
        # The budget is spent and no harm was seen. Only a clear gain is worth risking some.
        return math.inf if schedule.drawn or gain > _CLEAR else _LONGER * last.distance
    if gain < _WORTH_A_CHANGE:
        if not schedule.drawn:
            return 0.0
        warn(
            "Training on these rows did not help those that were held out, so the model learns "
            "next to nothing. Give it more rows, or set learning_rate to train regardless.",
            ConvergenceWarning,
        )
    longer = trainer.recipe.objective.terms[0].classifies or not schedule.drawn
    return math.inf if best is last else best.distance * (_LONGER if longer else _SHORTER)


def knows_nothing(trainer: LocalTrainer, start: TrainState, batches: Batches) -> bool:
    """Tell whether a model has about the same loss for a target on any row, as if untrained."""
    data = replace(batches.dataset, sample_weight=None, counts=None)
    if len(data) < 2 or not 0 < len(data.targets) <= _FEW_ROWS:
        return False
    rows, others = data.order(), np.arange(len(data.targets))
    others[rows] = np.roll(rows, shift := len(rows) // 2)
    swapped = replace(data, targets=Table.of(data.targets.take(others)))
    own, other = (
        trainer.row_losses(start.params, replace(batches, dataset=x))[0] for x in (data, swapped)
    )
    with np.errstate(all="ignore"):
        return bool(np.abs(other - np.roll(own, shift)).mean() < 0.2 * np.abs(own).mean())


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
