"""Run steps over the rows of a dataset."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar

import numpy as np

from onnxtrain.data.tables import slices
from onnxtrain.graph import Array, DType
from onnxtrain.runtime import Buffers, Device, DeviceValue, Stateful
from onnxtrain.runtime.cache import cached
from onnxtrain.training.evaluation import Evaluator
from onnxtrain.training.loading import Loader
from onnxtrain.training.program import TOTAL, Program, compile_program
from onnxtrain.training.step import Recipe, weight_key

_T = TypeVar("_T")
_CACHED_SIZES = 4
# Tiny numbers are zeroed this often. In between, a decay of 0.9 cannot make them denormal.
_FLUSH_STEPS = 128


class Trainer:
    """The compiled graphs of a recipe. It holds no weights, so one fit after another can use it."""

    def __init__(self, recipe: Recipe, device: Device, n_threads: int | None) -> None:
        self.recipe, self.device, self.n_threads = recipe, device, n_threads
        self._programs: dict[int, Program] = {}
        self._evaluators: dict[int, Evaluator] = {}

    def program(self, batch_size: int) -> Program:
        return self._cached(self._programs, batch_size, compile_program, self.recipe)

    def evaluator(self, n_rows: int) -> Evaluator:
        return self._cached(self._evaluators, n_rows, Evaluator, self.recipe.objective)

    def _cached(self, cache: dict[int, _T], size: int, make: Callable[..., _T], what: object) -> _T:
        build = functools.partial(make, what, size, self.device, self.n_threads)
        return cached(cache, size, build, _CACHED_SIZES)

    def start(
        self, weights: Mapping[str, Array], memory: Mapping[str, Array], batch_size: int
    ) -> Stateful:
        """State on the device. What the update rule needs and `memory` lacks starts at zero."""
        known = {**memory, **{weight_key(name): array for name, array in weights.items()}}
        state = {
            key: np.asarray(known[key], dtype)
            if key in known
            else np.broadcast_to(np.zeros((), dtype), shape)
            for key, (shape, dtype) in self.program(batch_size).state.items()
        }
        return Stateful(state, self.device)

    def read(self, buffers: Buffers) -> tuple[dict[str, Array], dict[str, Array]]:
        """The weights and the memory. On the CPU these are the buffers themselves."""
        network = self.recipe.objective.network
        memory = buffers.read(key for key in buffers.values if key != TOTAL)
        return {
            name: memory.pop(weight_key(name)) for name in (*network.weights, *network.statistics)
        }, memory

    def run(
        self,
        state: Stateful,
        loader: Loader,
        order: Array,
        batch_size: int,
        step_size: float,
        steps_done: int,
        rng: np.random.Generator,
    ) -> float:
        """Take a step for each batch of the rows in `order`. Returns their mean objective.

        It stops early once that is no longer finite.
        """
        dtype = self.recipe.objective.network.dtype
        state.current.write(TOTAL, np.zeros((), dtype))
        for program, rows in self._calls(order, batch_size):
            feeds = self._feeds(program, loader, rows, step_size, steps_done, rng)
            state.run(program.session, feeds)
            before, steps_done = steps_done, steps_done + math.ceil(len(rows) / batch_size)
            if views := state.current.views:
                if not math.isfinite(views[TOTAL]):
                    break
                if before // _FLUSH_STEPS != steps_done // _FLUSH_STEPS:
                    _flush(views)
        return float(state.current.read([TOTAL])[TOTAL]) / len(order)

    def _calls(self, order: Array, batch_size: int) -> Iterator[tuple[Program, Array]]:
        """A short last batch is filled up with rows that count for nothing, if rows do not mix."""
        short = len(order) % batch_size if self.recipe.objective.network.statistics else 0
        program = self.program(batch_size)
        for part in slices(len(order) - short, batch_size * max(program.steps_per_call, 1)):
            yield program, order[part]
        if short:
            yield self.program(short), order[-short:]

    def _feeds(
        self,
        program: Program,
        loader: Loader,
        rows: Array,
        step_size: float,
        steps_done: int,
        rng: np.random.Generator,
    ) -> dict[str, Array | DeviceValue]:
        dtype, size = self.recipe.objective.network.dtype, program.batch_size
        n_steps = math.ceil(len(rows) / size)
        stack = (n_steps,) if program.steps_per_call else ()
        filling = n_steps * size - len(rows)
        index = np.concatenate([rows, np.full(filling, rows[-1])]) if filling else rows
        made = dict(loader.load(index.reshape(*stack, size)))
        counts, share = _even_shares(len(rows), size, dtype)
        if loader.data.sample_weight is not None:
            share = (share * loader.data.sample_weight[index]).astype(dtype)
        made |= {"rows": counts.reshape(stack), "share": share.reshape(*stack, size, 1)}
        if "rate" in program.batch or "count" in program.batch:
            number = np.arange(steps_done + 1, steps_done + 1 + n_steps).astype(dtype)
            rate = np.minimum(number / (self.recipe.rule.warmup_steps or 1), 1) * step_size
            made |= {"count": number.reshape(stack), "rate": rate.reshape(stack)}
        return {
            name: made[name] if name in made else rng.random(stack + shape, np.float32)
            for name, shape in program.batch.items()
        }


@functools.lru_cache(maxsize=8)
def _even_shares(n_rows: int, batch_size: int, dtype: DType) -> tuple[Array, Array]:
    """The number of real rows in each batch, and each row's factor in the mean of its batch."""
    counts = np.minimum(n_rows - np.arange(0, n_rows, batch_size), batch_size).astype(dtype)
    share = np.repeat(1 / counts, batch_size)
    share[n_rows:] = 0
    return counts, share


def _flush(state: Mapping[str, Array]) -> None:
    """Zero what is decaying toward denormal numbers, which are very slow to compute with."""
    for array in state.values():
        limit = np.finfo(array.dtype).tiny * 1e12
        np.multiply(array, np.abs(array) > limit, out=array)
