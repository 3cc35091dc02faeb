"""Tell each batch of an epoch its step's number, its step sizes, and its part in that step."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Self, TypeVar

import numpy as np

from onnxtrain.graph import Array, DType
from onnxtrain.learning.rates import cosine_share
from onnxtrain.training.optimizer import APPLIES, COUNT, PORTION, Optimizer

_T = TypeVar("_T")


@dataclass(frozen=True)
class Rates:
    """The step sizes of one epoch, before any warm-up."""

    #: That of each group of weights at the start of the epoch.
    sizes: tuple[float, ...]
    #: The numbers of the groups in which it goes down a cosine from step to step.
    falling: tuple[int, ...] = ()
    #: The epoch's place on that cosine, from 0, and the cosine's length in epochs.
    epoch: int = 0
    n_epochs: int = 1
    #: The steps ahead of the epoch, and those in it. Without the latter, nothing falls.
    steps_done: int = 0
    n_steps: float | None = None

    def over(self, n_steps: int | None) -> Self:
        """Spread the epoch over so many steps, unless earlier epochs have shown their number."""
        return replace(self, n_steps=n_steps) if self.falling and not self.n_steps else self

    def at(self, steps: Array) -> list[float | Array]:
        """Give each group's step size in the steps with these numbers, from 0."""
        if not (self.falling and self.n_steps):
            return list(self.sizes)
        epochs = self.epoch + np.minimum((steps - self.steps_done) / self.n_steps, 1)
        share = cosine_share(epochs / self.n_epochs) / cosine_share(self.epoch / self.n_epochs)
        return [size * share if n in self.falling else size for n, size in enumerate(self.sizes)]


def step_controls(
    optimizer: Optimizer, rates: Rates, steps: Array, dtype: DType
) -> dict[str, Array]:
    """Give the count, from 1, and each step size after any warm-up, for these steps from 0."""
    controls = {COUNT: (count := (steps + 1).astype(dtype))}
    for (key, rule), size in zip(optimizer.rules.items(), rates.at(steps), strict=True):
        controls[key] = np.minimum(count / (rule.warmup_steps or 1), 1) * np.asarray(size, dtype)
    return controls


@dataclass
class Pacer:
    """Follows a run of batches, of which `per_step` make a step."""

    optimizer: Optimizer
    rates: Rates
    steps_done: int
    per_step: int
    n_batches: int = 0
    #: The rows that the present step has had so far.
    _gathered: float = 0

    @property
    def n_steps(self) -> int:
        return -(-self.n_batches // self.per_step)

    def mark_last(self, items: Iterable[_T]) -> Iterator[tuple[_T, bool]]:
        """Tell which item ends the run, if that can cut a step short. This reads one ahead."""
        if self.per_step == 1:
            yield from ((item, False) for item in items)
            return
        held: list[_T] = []
        for item in items:
            if held:
                yield held.pop(), False
            held.append(item)
        yield from ((item, True) for item in held)

    def take(self, n_batches: int) -> range:
        """Move on by some batches, and number them as if all earlier steps had been full."""
        start = self.steps_done * self.per_step + self.n_batches
        self.n_batches += n_batches
        return range(start, start + n_batches)

    def controls(self, rows: Array, last: bool) -> dict[str, Array]:
        """Make the controls of the next batches, which have so many real `rows`."""
        steps, places = np.divmod(self.n_batches + np.arange(rows.size), self.per_step)
        controls = step_controls(self.optimizer, self.rates, self.steps_done + steps, rows.dtype)
        if self.optimizer.accumulates:
            portion, applies = np.empty(rows.size), places == self.per_step - 1
            for n, size in enumerate(rows.ravel().tolist()):
                self._gathered = size + (self._gathered if places[n] else 0)
                portion[n] = size / max(self._gathered, 1)
            applies[-1] |= last
            controls |= {PORTION: portion.astype(rows.dtype), APPLIES: applies.astype(rows.dtype)}
        return {key: x.reshape(rows.shape) for key, x in controls.items()}
