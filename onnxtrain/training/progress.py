"""How far training has come: all that is needed to go on exactly."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from onnxtrain.graph import Array


@dataclass(frozen=True)
class Progress:
    """Plain data, valid between two epochs."""

    #: The trained weights and any running statistics.
    weights: Mapping[str, Array]
    #: Each epoch's random numbers follow from the seed and the epoch, so no other state is kept.
    seed: int
    #: The number of epochs over which a schedule with an end runs.
    horizon: int
    #: What the update rule keeps.
    memory: Mapping[str, Array] = field(default_factory=dict)
    steps: int = 0
    train_losses: tuple[float, ...] = ()
    validation_losses: tuple[float, ...] = ()
    #: The step size that trial runs found, once they have.
    found_rate: float | None = None
    #: The epoch in which they did, where the automatic schedule begins.
    found_at: int = 0
    #: How often the step size was divided by 5 on a plateau.
    slowdowns: int = 0

    # These concern the present call of `fit` alone.
    epochs_in_fit: int = 0
    best_loss: float = math.inf
    #: The weights with the best validation loss, under early stopping.
    best_weights: Mapping[str, Array] | None = None
    epochs_without_gain: int = 0
    converged: bool = False

    @property
    def epoch(self) -> int:
        return len(self.train_losses)

    def for_new_fit(self) -> Progress:
        return replace(
            self,
            epochs_in_fit=0,
            best_loss=math.inf,
            best_weights=None,
            epochs_without_gain=0,
            converged=False,
        )

    def rng(self, *purpose: int) -> np.random.Generator:
        return np.random.default_rng([self.seed, self.epoch, *purpose])
