"""Train on shares of the rows apart, a few steps at a time, and average the results.

A share that holds only some of the classes pulls the weights its own way between two averages.
So, as in SCAFFOLD, each gradient gets a correction: the last round's mean gradient over all
shares, less that of its own. The corrections average to zero, and leave the minimum where it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, TypeAlias

import numpy as np

from onnxtrain.data.tables import Dataset
from onnxtrain.graph import Array
from onnxtrain.training.loading import Loader
from onnxtrain.training.loop import measure_on
from onnxtrain.training.step import CORRECTION, GRADIENTS, memory_key
from onnxtrain.training.trainer import Trainer

Arrays: TypeAlias = Mapping[str, Array]
#: A trainer, the rows to train on, and any to validate on.
Work: TypeAlias = tuple[Trainer, Dataset, Dataset | None]


@dataclass(frozen=True)
class Round:
    """The steps between two averages."""

    seed: int
    epoch: int
    shuffle: bool
    step_size: float
    #: Its place in the epoch, from 0, and the number of rounds there.
    number: int
    n_rounds: int
    n_steps: int
    steps_done: int


@dataclass(frozen=True)
class State:
    """Where a round ended: for one shard, or on average."""

    weights: Arrays
    memory: Arrays
    #: The round's mean gradients, without corrections.
    gradients: Arrays = field(default_factory=dict)
    #: The rows that went into it, and the sum of their objectives.
    n_rows: int = 0
    total: float = 0.0

    def only_gradients(self) -> State:
        return State({}, {}, self.gradients)


class Shard:
    """One worker's blocks. They are opened, and the step compiled, once where they are used."""

    def __init__(self, number: int, open_blocks: Callable[..., Work], *blocks: Any) -> None:
        self.number, self._open, self._blocks = number, open_blocks, blocks
        self._order: tuple[int, Array] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.number, self._open, *self._blocks)

    def __sizeof__(self) -> int:
        """Dask weighs this before it moves a task to another worker."""
        from dask.sizeof import sizeof

        return sum(sizeof(part) for group in self._blocks for block in group for part in block)

    @cached_property
    def _work(self) -> tuple[Trainer, Loader, Dataset | None]:
        plain, data, validation = self._open(*self._blocks)
        trainer = Trainer(replace(plain.recipe, corrected=True), plain.device, plain.n_threads)
        return trainer, Loader(data, trainer.device), validation

    def n_rows(self) -> int:
        return len(self._work[1].data)

    def train(self, turn: Round, start: State, last: State) -> State:
        """Take a round's steps from the average, `start`. `last` is this shard's previous result.

        The result depends on the arguments alone, so a task can be run again.
        """
        trainer, loader, _ = self._work
        if not len(rows := self._rows(turn)):
            return State({}, {})
        # Every shard spreads its rows over all rounds, so a large one takes larger batches.
        batch_size = math.ceil(self.n_rows() / turn.n_rounds / turn.n_steps)
        corrections = {
            memory_key(CORRECTION, name): start.gradients[name] - own
            for name, own in last.gradients.items()
        }
        state = trainer.start(start.weights, {**start.memory, **corrections}, batch_size)
        rng = np.random.default_rng([turn.seed, turn.epoch, self.number, 1 + turn.number])
        loss = trainer.run(state, loader, rows, batch_size, turn.step_size, turn.steps_done, rng)
        weights, memory = trainer.read(state.current)
        gradients, n_steps = {}, math.ceil(len(rows) / batch_size)
        for name in trainer.recipe.objective.network.weights:
            gradients[name] = memory.pop(memory_key(GRADIENTS, name)) / n_steps
            del memory[memory_key(CORRECTION, name)]
        return State(weights, memory, gradients, len(rows), loss * len(rows))

    def _rows(self, turn: Round) -> Array:
        if self._order is None or self._order[0] != turn.epoch:
            rng = np.random.default_rng([turn.seed, turn.epoch, self.number])
            self._order = turn.epoch, self._work[1].data.order(rng if turn.shuffle else None)
        order = self._order[1]
        start, stop = (len(order) * k // turn.n_rounds for k in (turn.number, turn.number + 1))
        return order[start:stop]

    def objective(self, weights: Arrays) -> tuple[float, float]:
        """The sum of the weighted losses of the training rows, and the penalty."""
        trainer, loader, _ = self._work
        mean, penalty = measure_on(trainer, loader.data)(weights)
        return mean * len(loader.data), penalty

    def validate(self, weights: Arrays) -> tuple[float, float]:
        """The sum of the weighted losses of the validation rows, and the sum of their weights."""
        trainer, _, held = self._work
        if held is None:
            return 0.0, 0.0
        mass = (
            len(held)
            if held.sample_weight is None
            else float(held.sample_weight[held.order()].sum())
        )
        return measure_on(trainer, held)(weights)[0] * len(held), mass


def average(start: State, results: Sequence[State]) -> State:
    """The state after a round that began with `start`, whose rows and total it adds to."""
    results = [result for result in results if result.n_rows]
    if not results:
        return start
    n_rows = sum(result.n_rows for result in results)

    def mean(part: str) -> Arrays:
        terms = [(result.n_rows / n_rows, getattr(result, part)) for result in results]
        return {name: np.asarray(sum(p * x[name] for p, x in terms)) for name in terms[0][1]}

    total = start.total + sum(result.total for result in results)
    with np.errstate(all="ignore"):  # Divergence is reported at the end of the epoch.
        return State(
            mean("weights"), mean("memory"), mean("gradients"), start.n_rows + n_rows, total
        )
