"""The loop over epochs on a Dask cluster.

Each round is one task for each shard and one that averages their results. The tasks are pure, so
when a worker is lost Dask computes again what it held, and the fit ends with the same weights.
"""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from distributed import Client, Future

from onnxtrain.data.tables import slices
from onnxtrain.learning import BaseLearningRate
from onnxtrain.training.blocks import Block, by_worker
from onnxtrain.training.loop import Interrupted, Observer, Plan, count_epoch, judge, step_size
from onnxtrain.training.progress import Progress
from onnxtrain.training.shards import Arrays, Round, Shard, State, average

# With twice as many, workers that hold different classes lose accuracy.
_STEPS_PER_ROUND = 4
# The state comes back to the client at least this often, which bounds both the scheduler's graph
# and the work that a lost worker costs.
_ROUNDS_PER_GRAPH = 256


class Cluster:
    """A shard for each worker that holds blocks.

    Parameters
    ----------
    open_blocks : Future
        Of a function from a shard's blocks and its validation blocks to its `Work`.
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

    def measure(self, weights: Arrays) -> tuple[float, float]:
        """The mean of the weighted losses of the training rows, and the penalty."""
        totals, penalties = zip(*self._on_each(Shard.objective, weights), strict=True)
        return sum(totals) / self.n_rows, penalties[0]

    def validate(self, weights: Arrays) -> float:
        totals, masses = zip(*self._on_each(Shard.validate, weights), strict=True)
        return float(sum(totals) / (sum(masses) or 1))

    def run_epochs(
        self,
        rule: BaseLearningRate,
        plan: Plan,
        start: Progress,
        validates: bool,
        observers: Sequence[Observer] = (),
    ) -> Progress:
        """As `loop.run_epochs`. The shards share each batch, so an epoch has as many steps."""
        progress, state = start, State(start.weights, start.memory)
        results = [State({}, {})] * len(self._shards)

        def weights() -> Arrays:
            return state.weights

        def whole() -> Progress:
            return progress

        try:
            while not progress.converged and progress.epochs_in_fit < plan.n_epochs:
                rounds = self._rounds(plan, progress, size := step_size(rule, plan, progress))
                state = replace(state, n_rows=0, total=0.0)
                for part in slices(len(rounds), _ROUNDS_PER_GRAPH):
                    state, results = self._run(rounds[part], state, results)
                n_steps = sum(turn.n_steps for turn in rounds)
                ended = count_epoch(progress, state.total / state.n_rows, n_steps, size)
                ended = replace(ended, weights=state.weights, memory=state.memory)
                held_out = self.validate(state.weights) if validates else None
                progress = judge(rule, plan, ended, held_out, weights)
                for observe in observers:
                    observe(progress, whole)
        except KeyboardInterrupt:
            if not progress.epochs_in_fit:
                raise
            raise Interrupted(progress) from None
        return progress

    def _rounds(self, plan: Plan, progress: Progress, size: float) -> list[Round]:
        in_epoch = math.ceil(self.n_rows / plan.batch_size)
        n_rounds = math.ceil(in_epoch / _STEPS_PER_ROUND)
        n_steps = math.ceil(in_epoch / n_rounds)
        return [
            Round(
                seed=progress.seed,
                epoch=progress.epoch,
                shuffle=plan.shuffle,
                step_size=size,
                number=k,
                n_rounds=n_rounds,
                n_steps=n_steps,
                steps_done=progress.steps + k * n_steps,
            )
            for k in range(n_rounds)
        ]

    def _run(
        self, rounds: Sequence[Round], start: State, before: Sequence[State]
    ) -> tuple[State, list[State]]:
        """The state after these rounds, and each shard's gradients in the last one."""
        state: Any = start
        results: list[Any] = list(before)
        try:
            for turn in rounds:
                results = [
                    self._submit(i, Shard.train, shard, turn, state, last)
                    for i, (shard, last) in enumerate(zip(self._shards, results, strict=True))
                ]
                state = self._submit(0, average, state, results)
            results = [self._submit(i, State.only_gradients, x) for i, x in enumerate(results)]
            end, *gradients = self._client.gather([state, *results])
        except BaseException:
            # A traceback would keep the futures alive, and the workers busy.
            self._client.cancel([x for x in (state, *results) if isinstance(x, Future)])
            raise
        return end, gradients
