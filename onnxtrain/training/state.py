"""The state of a fit between two epochs, from which it can go on exactly."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.graph import Array, Arrays

# The names of these fields in pickles and checkpoints.
_STORED_AS = {"params": "weights", "best_params": "best_weights"}
_CURVES = ("train_losses", "validation_losses", "validation_scores")


@dataclass(frozen=True)
class Plan:
    """What "auto" has decided for one call of `fit`. The defaults change nothing."""

    #: The factor on the step size that serves unseen rows best. At 0, the start is kept.
    reach: float = 1.0
    #: How often an epoch goes over the rows.
    passes: int = 1
    #: The factor on ``tol``, for a loss that is small throughout.
    unit: float = 1.0
    #: The factor on the step size of the last layer's bias.
    bias_gain: float = 1.0
    #: Whether the fit goes to the minimum of a linear model.
    convex: bool = False


@dataclass(frozen=True)
class TrainState:
    """Weights, optimizer state, counters and curves.

    Within the loop, `params` and `memory` read live buffers. `on_host` makes them plain arrays.
    """

    #: The trained weights and any running statistics.
    params: Arrays
    #: Each epoch's random numbers follow from the seed and the epoch, so no other state is kept.
    seed: int
    #: The number of epochs over which a schedule with an end runs.
    horizon: int
    #: What the update rule keeps.
    memory: Arrays = field(default_factory=dict)
    steps: int = 0
    train_losses: tuple[float, ...] = ()
    validation_losses: tuple[float, ...] = ()
    validation_scores: tuple[float, ...] = ()
    #: The step size that trial runs found, once they have.
    found_rate: float | None = None
    #: The epoch in which they did, where the automatic schedule begins.
    found_at: int = 0
    #: How often the step size was divided by 5 on a plateau.
    slowdowns: int = 0
    #: Whether a cosine over few epochs moves with each step. In older fits it does not.
    follows_steps: bool = True

    # These concern the present call of `fit` alone.
    plan: Plan = Plan()
    epochs_in_fit: int = 0
    steps_in_fit: int = 0
    #: Where early stopping follows a score, its negative.
    best_loss: float = math.inf
    #: The weights that reached it, under early stopping.
    best_params: Arrays | None = None
    epochs_without_gain: int = 0
    converged: bool = False
    #: Whether a callback has ended the fit.
    stopped: bool = False

    @property
    def epoch(self) -> int:
        return len(self.train_losses)

    def for_new_fit(self) -> Self:
        return replace(
            self,
            epochs_in_fit=0,
            steps_in_fit=0,
            best_loss=math.inf,
            best_params=None,
            epochs_without_gain=0,
            converged=False,
            stopped=False,
        )

    def rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.epoch, *purpose])

    def order(self, batches: Batches, rng: np.random.Generator) -> Array:
        """List the rows of the next epoch, which may go over them several times."""
        first, *more = (batches.order(rng) for _ in range(self.plan.passes))
        return np.concatenate([first, *more]) if more else first

    def after_epoch(self, loss: float, n_steps: int, params: Arrays, memory: Arrays) -> Self:
        return replace(
            self,
            params=params,
            memory=memory,
            steps=self.steps + n_steps,
            epochs_in_fit=self.epochs_in_fit + 1,
            steps_in_fit=self.steps_in_fit + n_steps,
            train_losses=(*self.train_losses, loss),
        )

    def on_host(self) -> Self:
        """Read any arrays that are still on a device."""
        return replace(self, params=dict(self.params), memory=dict(self.memory))

    def save(self) -> dict[str, Any]:
        """Describe the state in numbers, tuples and arrays, for pickles and checkpoints."""
        plain = vars(self.on_host()) | {"plan": vars(self.plan)}
        return {_STORED_AS.get(name, name): value for name, value in plain.items()}

    @classmethod
    def load(cls, saved: Mapping[str, Any]) -> Self:
        saved = {"follows_steps": False, **saved}
        names = {stored: name for name, stored in _STORED_AS.items()}
        state = cls(**{names.get(key, key): value for key, value in saved.items()})
        # JSON turns the curves into lists.
        curves: dict[str, Any] = {name: tuple(getattr(state, name)) for name in _CURVES}
        return replace(state, **curves, plan=Plan(**saved.get("plan", {})))
