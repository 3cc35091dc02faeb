"""The trainer for a Dask cluster.

Each round is one task for each shard and one that averages their results. The tasks are pure, so
when a worker is lost Dask computes again what it held, and the fit ends with the same weights.
"""

import functools
import math
import operator
import warnings
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

from distributed import Client, Future

from onnxtrain.data.tables import slices
from onnxtrain.graph import Arrays
from onnxtrain.training.dask.blocks import Block, by_worker
from onnxtrain.training.dask.shards import Round, RoundResult, Shard, average
from onnxtrain.training.pacing import Rates
from onnxtrain.training.state import TrainState
from onnxtrain.training.trainer import Epoch, Progress

# With twice as many, workers that hold different classes lose accuracy.
_STEPS_PER_ROUND = 4
# The state comes back to the client at least this often, which bounds both the scheduler's graph
# and the work that a lost worker costs.
_ROUNDS_PER_GRAPH = 256
# Progress is heard of this often in an epoch.
_REPORTS = 20


@dataclass(frozen=True)
class ShardedBatches:
    """Stands for the training or the validation rows, which stay on the workers."""

    size: int
    shuffle: bool
    accumulate_steps: int = 1
    held_out: bool = False


class DaskTrainer:
    """A `Trainer` with a shard for each worker that holds blocks.

    Parameters
    ----------
    open_blocks : Future
        Of a function from a shard's blocks and its validation blocks to its trainer and data.
    """

    def __init__(
        self, client: Client, open_blocks: Future, blocks: Sequence[Block], held: Sequence[Block]
    ) -> None:
        self._client = client
        groups = by_worker(blocks)
        self._workers = list(groups)
        self._shards = []
        for i, group in enumerate(groups.values()):
            parts = ([block.parts for block in some] for some in (group, held[i :: len(groups)]))
            self._shards.append(self._submit(i, Shard, i, open_blocks, *parts))
        self.n_rows: int = sum(self._on_each(Shard.n_rows))

    def _submit(self, shard: int, function: Callable[..., Any], *arguments: Any) -> Future:
        """Run on the worker of a shard, or on any other if that one is gone."""
        worker = self._workers[shard]
        place = {"workers": [worker], "allow_other_workers": True} if worker else {}
        with warnings.catch_warnings():
            # Weights are sent within the graph on purpose: what is scattered dies with its worker.
            warnings.filterwarnings("ignore", "Sending large graph")
            future: Future = self._client.submit(function, *arguments, pure=False, **place)
        return future

    def _on_each(self, method: Callable[..., Any], *arguments: Any) -> list[Any]:
        futures = [self._submit(i, method, x, *arguments) for i, x in enumerate(self._shards)]
        return list(self._client.gather(futures))

    def evaluate(self, params: Arrays, batches: ShardedBatches) -> tuple[float, float]:
        found = self._on_each(Shard.evaluate, dict(params), batches.held_out)
        totals, masses, penalties = zip(*found, strict=True)
        return sum(totals) / (sum(masses) or 1), penalties[0]

    def start(
        self, state: TrainState, batches: ShardedBatches, progress: Progress | None = None
    ) -> Epoch:
        """Get ready for epochs in which the shards share each batch of one process's epoch."""
        mean = RoundResult(state.params, state.memory)
        own = [RoundResult({}, {})] * len(self._shards)
        n_batches = math.ceil(self.n_rows / batches.size)

        def report(n_rows: int) -> None:
            assert progress is not None
            progress(n_batches * n_rows // self.n_rows, n_batches)

        def epoch(before: TrainState, rates: Rates) -> TrainState:
            nonlocal mean, own
            rounds = self._rounds(batches, before, rates)
            mean = replace(mean, n_rows=0, total=0.0)
            for part in slices(len(rounds), _ROUNDS_PER_GRAPH):
                mean, own = self._run(rounds[part], mean, own, progress and report)
            n_steps = sum(turn.n_steps for turn in rounds)
            return before.after_epoch(mean.total / mean.n_rows, n_steps, mean.params, mean.memory)

        return epoch

    def _rounds(self, batches: ShardedBatches, state: TrainState, rates: Rates) -> list[Round]:
        n_batches = math.ceil(self.n_rows / batches.size)
        per_step = min(batches.accumulate_steps, n_batches)
        in_epoch = math.ceil(n_batches / per_step)
        n_rounds = math.ceil(in_epoch / _STEPS_PER_ROUND)
        n_steps = math.ceil(in_epoch / n_rounds)
        rates = rates.over(n_rounds * n_steps)
        epoch = functools.partial(Round, state.seed, state.epoch, batches.shuffle, rates)
        done = range(state.steps, state.steps + n_rounds * n_steps, n_steps)
        return [epoch(k, n_rounds, n_steps, steps, per_step) for k, steps in enumerate(done)]

    def _run(
        self,
        rounds: Sequence[Round],
        start: RoundResult,
        before: Sequence[RoundResult],
        report: Callable[[int], None] | None,
    ) -> tuple[RoundResult, list[RoundResult]]:
        """Run rounds. Return their result, and each shard's gradients in the last one.

        `report` hears now and then how many of the epoch's rows are done.
        """
        state: Any = start
        results: list[Any] = list(before)
        # To wait for the states themselves would keep them all in memory.
        counts: list[Future] = []
        reported = range(rounds[0].n_rounds)[:: -math.ceil(rounds[0].n_rounds / _REPORTS)]
        try:
            for turn in rounds:
                results = [
                    self._submit(i, Shard.train, shard, turn, state, last)
                    for i, (shard, last) in enumerate(zip(self._shards, results, strict=True))
                ]
                state = self._submit(0, average, state, results)
                if report and turn.number in reported:
                    counts.append(self._submit(0, operator.attrgetter("n_rows"), state))
            results = [
                self._submit(i, RoundResult.only_gradients, x) for i, x in enumerate(results)
            ]
            while report and counts:
                report(counts[0].result())
                del counts[0]
            end, *gradients = self._client.gather([state, *results])
        except BaseException:
            # A traceback would keep the futures alive, and the workers busy.
            self._client.cancel([x for x in (state, *results, *counts) if isinstance(x, Future)])
            raise
        return end, gradients
