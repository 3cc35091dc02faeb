"""Train on shares of the rows apart, a few steps at a time, and average the results.

A share that holds only some of the classes pulls the weights its own way between two averages.
So, as in SCAFFOLD, each gradient gets a correction: the last round's mean gradient over all
shares, less that of its own. The corrections average to zero, and leave the minimum where it is.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.split import Split
from onnxtrain.graph import Array, Arrays, Builder
from onnxtrain.training.optimizer import Moves
from onnxtrain.training.pacing import Rates
from onnxtrain.training.step import memory_key
from onnxtrain.training.trainer import LocalTrainer

# The slots of the memory in which a step sums its gradients, and finds what to add to them.
_GRADIENTS, _CORRECTION = "shard_gradients", "shard_correction"


def _correct_drift(g: Builder, moves: Moves) -> None:
    for move in moves.values():
        move.step.memory[_GRADIENTS] += move.gradient
        move.gradient += move.step.memory[_CORRECTION]


@dataclass(frozen=True)
class Round:
    """The steps between two averages."""

    seed: int
    epoch: int
    shuffle: bool
    rates: Rates
    #: Its place in the epoch, from 0, and the number of rounds there.
    number: int
    n_rounds: int
    n_steps: int
    steps_done: int
    batches_per_step: int = 1


@dataclass(frozen=True)
class RoundResult:
    """Where a round ended: for one shard, or on average."""

    params: Arrays
    memory: Arrays
    #: The round's mean gradients, without corrections.
    gradients: Arrays = field(default_factory=dict)
    #: The rows that went into it, and the sum of their objectives.
    n_rows: int = 0
    total: float = 0.0

    def only_gradients(self) -> RoundResult:
        return RoundResult({}, {}, self.gradients)


class Shard:
    """One worker's blocks. `open_blocks` reads them and makes the trainer, where they are used."""

    def __init__(
        self,
        number: int,
        open_blocks: Callable[..., tuple[LocalTrainer, Split[Batches]]],
        *blocks: Any,
    ) -> None:
        self.number, self._open, self._blocks = number, open_blocks, blocks
        self._order: tuple[int, Array] | None = None
        self._cut: tuple[LocalTrainer, Batches] | None = None

    def __reduce__(self) -> tuple[Any, ...]:
        return Shard, (self.number, self._open, *self._blocks)

    def __sizeof__(self) -> int:
        """Dask weighs this before it moves a task to another worker."""
        from dask.sizeof import sizeof

        return sum(sizeof(part) for group in self._blocks for block in group for part in block)

    @cached_property
    def _work(self) -> tuple[LocalTrainer, Split[Batches]]:
        trainer, data = self._open(*self._blocks)
        return trainer.with_optimizer(corrections=(_correct_drift,)), data

    def n_rows(self) -> int:
        return len(self._work[1].train.dataset)

    def train(self, turn: Round, start: RoundResult, last: RoundResult) -> RoundResult:
        """Take a round's steps from the average, `start`. `last` is this shard's previous result.

        The result depends on the arguments alone, so a task can be run again.
        """
        if not len(rows := self._rows(turn)):
            return RoundResult({}, {})
        trainer, batches = self._cut = self._cut or self._cut_for(turn)
        corrections = {
            memory_key(_CORRECTION, name): start.gradients[name] - own
            for name, own in last.gradients.items()
        }
        buffers = trainer.allocate(start.params, {**start.memory, **corrections}, batches)
        rng = np.random.default_rng([turn.seed, turn.epoch, self.number, 1 + turn.number])
        loss = trainer.run(buffers, batches, rows, turn.rates, turn.steps_done, rng)
        params, memory = map(dict, trainer.read(buffers))
        gradients, n_steps = {}, math.ceil(len(rows) / trainer.rows_per_step(batches))
        for name in trainer.recipe.network.params:
            gradients[name] = memory.pop(memory_key(_GRADIENTS, name)) / n_steps
            del memory[memory_key(_CORRECTION, name)]
        return RoundResult(params, memory, gradients, len(rows), loss * len(rows))

    def _cut_for(self, turn: Round) -> tuple[LocalTrainer, Batches]:
        """Spread the rows over all steps of all rounds, so a large shard takes larger batches."""
        trainer, data = self._work
        step_rows = math.ceil(self.n_rows() / turn.n_rounds / turn.n_steps)
        size = math.ceil(step_rows / turn.batches_per_step)
        # Rounding the size up may leave fewer batches to a step.
        trainer = trainer.with_optimizer(accumulate_steps=math.ceil(step_rows / size))
        return trainer, replace(data.train, size=size)

    def _rows(self, turn: Round) -> Array:
        if self._order is None or self._order[0] != turn.epoch:
            rng = np.random.default_rng([turn.seed, turn.epoch, self.number])
            dataset = self._work[1].train.dataset
            self._order = turn.epoch, dataset.order(rng if turn.shuffle else None)
        order = self._order[1]
        start, stop = (len(order) * k // turn.n_rounds for k in (turn.number, turn.number + 1))
        return order[start:stop]

    def evaluate(self, params: Arrays, held_out: bool) -> tuple[float, float, float]:
        """Compute the sum of the weighted losses, the rows' count or weight, and the penalty."""
        trainer, data = self._work
        if (batches := data.validation if held_out else data.train) is None:
            return 0.0, 0.0, 0.0
        rows, (mean, penalty) = batches.dataset, trainer.evaluate(params, batches)
        # Only the training rows' weights have a mean of 1 over all shards.
        weights = rows.sample_weight if held_out else None
        mass = len(rows) if weights is None else float(weights[rows.order()].sum())
        return mean * len(rows), mass, penalty


def average(start: RoundResult, results: Sequence[RoundResult]) -> RoundResult:
    """Average the shards' results of a round. Their rows and totals add to those of `start`."""
    results = [result for result in results if result.n_rows]
    if not results:
        return start
    n_rows = sum(result.n_rows for result in results)

    def mean(part: str) -> Arrays:
        terms = [(result.n_rows / n_rows, getattr(result, part)) for result in results]
        return {name: np.asarray(sum(p * x[name] for p, x in terms)) for name in terms[0][1]}

    total = start.total + sum(result.total for result in results)
    with np.errstate(all="ignore"):  # Divergence is reported at the end of the epoch.
        means = mean("params"), mean("memory"), mean("gradients")
        return RoundResult(*means, start.n_rows + n_rows, total)
