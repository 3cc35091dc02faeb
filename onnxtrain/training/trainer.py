"""Run epochs and evaluate objectives: the interface, and the trainer for this process."""

import math
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.sparse import Selection
from onnxtrain.data.split import Split
from onnxtrain.data.tables import BatchShape, Rows
from onnxtrain.graph import Array, Arrays
from onnxtrain.graph.garbage import collected_afterwards
from onnxtrain.model.lookups import FrozenProducts
from onnxtrain.model.network import FrozenPart, Network
from onnxtrain.runtime import Backend
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.program import Program, StepState
from onnxtrain.runtime.state import Resident
from onnxtrain.runtime.step import StepGraph
from onnxtrain.training.diagnosis import diagnose
from onnxtrain.training.evaluation import Evaluator
from onnxtrain.training.state import TrainState
from onnxtrain.training.step import Recipe, build_step, fragile_nodes, weight_key

_Batches = TypeVar("_Batches", contravariant=True)
#: Trains for an epoch at a step size. The result's arrays stay valid until the next one has ended.
Epoch: TypeAlias = Callable[[TrainState, float], TrainState]

_CACHED_SHAPES = 4


class Trainer(Protocol[_Batches]):
    """What the loop over epochs needs, in this process or on a cluster."""

    def start(self, state: TrainState, batches: _Batches) -> Epoch:
        """Get ready to train from `state`, which is left as it is."""

    def evaluate(self, params: Arrays, batches: _Batches) -> tuple[float, float]:
        """Compute the mean of the rows' weighted losses, and the penalty."""


@dataclass(frozen=True, eq=False)
class LocalTrainer:
    """The compiled graphs of a recipe, by batch shape. It holds no state, so fits can share it."""

    recipe: Recipe
    backend: Backend
    #: Computes the inputs of the recipe's network from those of the model, if they differ.
    frozen: FrozenPart | FrozenProducts | None = None
    #: The network with that part, for rows of other sizes than it was compiled for.
    whole: Network | None = None
    #: The nodes of the steps compiled so far that some weights can make infinite or NaN.
    fragile: list[str] = field(default_factory=list, init=False)
    #: What the sparse trainers that stand in for this one have found and compiled.
    shared: dict[Hashable, Any] = field(default_factory=dict)
    _programs: dict[BatchShape, Program] = field(default_factory=dict, init=False)
    _evaluators: dict[Hashable, Evaluator] = field(default_factory=dict, init=False)
    _may_pad: dict[BatchShape, bool] = field(default_factory=dict, init=False)

    def with_optimizer(self, **changes: Any) -> Self:
        optimizer = replace(self.recipe.optimizer, **changes)
        return replace(self, recipe=replace(self.recipe, optimizer=optimizer), shared={})

    def load(self, data: Split[Batches]) -> Split[Batches]:
        """Put the rows through the frozen part, if there is one."""
        if (frozen := self.frozen) is None:
            return data
        computed: dict[int, Rows] = {}  # Held-out rows share their features with the others.

        def through(batches: Batches) -> Batches:
            if batches.dataset.features.types != data.train.dataset.features.types:
                return batches
            if id(rows := batches.dataset.features) not in computed:
                computed[id(rows)] = frozen.of(rows)
            return replace(batches, dataset=replace(batches.dataset, features=computed[id(rows)]))

        return Split(through(data.train), data.validation and through(data.validation))

    def start(self, state: TrainState, batches: Batches) -> Epoch:
        buffers = self.allocate(state.params, state.memory, batches)

        def epoch(before: TrainState, step_size: float) -> TrainState:
            if isinstance(before.params, Resident):
                buffers.pinned = buffers.current  # Ctrl-C falls back on these, without a copy.
            order = before.order(batches, rng := before.rng())
            loss = self.run(buffers, batches, order, step_size, before.steps, rng)
            n_steps = math.ceil(len(order) / batches.size)
            return before.after_epoch(loss, n_steps, *self.read(buffers))

        return epoch

    def evaluate(self, params: Arrays, batches: Batches) -> tuple[float, float]:
        losses, penalty = self.row_losses(params, batches)
        with np.errstate(all="ignore"):
            return float(losses.mean()), penalty

    def row_losses(self, params: Arrays, batches: Batches) -> tuple[Array, float]:
        """Compute each row's weighted loss, and the penalty."""
        data, recipe = batches.dataset, self.recipe
        shape = data.shape(len(data))
        uncut = self.frozen is not None and shape.inputs != self.frozen.types
        network = (uncut and self.whole) or recipe.network
        build = partial(Evaluator, network, recipe.objective, shape, self.backend, batches.size)
        evaluator = cached(self._evaluators, (shape, batches.size), build, _CACHED_SHAPES)
        losses, penalty = evaluator.losses(params, data)
        if data.sample_weight is None:
            return losses, penalty
        with np.errstate(all="ignore"):
            return losses * data.sample_weight[data.order()], penalty

    def diagnose(
        self, params: Arrays, batches: Batches, order: Array, seconds: float
    ) -> str | None:
        """Say what is not finite in a step from `params`, if that is found within `seconds`."""
        return diagnose(self.recipe, params, batches, order, seconds)

    def selections(self, rows: Rows) -> dict[str, Selection]:
        """Describe what `rows` read from each weight that is trained as a table."""
        return {}

    def seconds_per_step(self, batches: Batches) -> float:
        """Estimate a step's time from its shapes, so that what follows from it is reproducible."""
        return self._program(batches.shape).seconds

    def allocate(self, params: Arrays, memory: Arrays, batches: Batches) -> StepState:
        """Copy weights and memory to the device. Memory that is missing starts at zero."""
        weights = {weight_key(name): array for name, array in params.items()}
        return self._program(batches.shape).allocate({**memory, **weights})

    def read(self, buffers: StepState) -> tuple[Resident, Resident]:
        """Give the weights and the memory that `buffers` now hold, without copying them."""
        params = {name: weight_key(name) for name in self.recipe.network.initial}
        weights = set(params.values())
        memory = {key: key for key in buffers.keys if key not in weights}
        return Resident(buffers.current, params), Resident(buffers.current, memory)

    def run(
        self,
        buffers: StepState,
        batches: Batches,
        order: Array,
        step_size: float,
        steps_done: int,
        rng: np.random.Generator,
    ) -> float:
        """Take a step for each batch of the rows in `order`, and return their mean objective.

        It stops early once that is no longer finite.
        """
        pad = not len(order) % batches.size or self._pads(batches.shape)
        dtype = self.recipe.network.dtype
        stacks = batches.stacks(
            order, lambda s: self._program(s).steps_per_call, pad, dtype, lazy=True
        )
        for shape, n_steps, made in stacks:
            program, steps = self._program(shape), range(steps_done, steps_done + n_steps)
            steps_done += n_steps
            axis = (n_steps,) if program.steps_per_call else ()
            if "rate" in program.batch or "count" in program.batch:
                count, rate = self._rates(steps, step_size)
                made |= {"count": count.reshape(axis), "rate": rate.reshape(axis)}
            feeds = {
                name: made[name] if name in made else rng.random(axis + sizes, np.float32)
                for name, sizes in program.batch.items()
            }
            if not buffers.advance(program, feeds, steps):
                break
        return buffers.take_total() / len(order)

    def _rates(self, steps: range, step_size: float) -> tuple[Array, Array]:
        """Give each step's count, from 1, and its step size after any warm-up."""
        count = np.arange(steps.start + 1, steps.stop + 1).astype(self.recipe.network.dtype)
        warmup = self.recipe.optimizer.rule.warmup_steps
        return count, np.minimum(count / (warmup or 1), 1) * step_size

    def _pads(self, shape: BatchShape) -> bool:
        """Tell whether a short batch may be filled with rows that do not count: if no rows mix."""
        network, objective = self.recipe.network, self.recipe.objective

        def decide() -> bool:
            return not network.statistics and not objective.mixing(network, shape)

        return cached(self._may_pad, shape, decide, _CACHED_SHAPES)

    def _step(self, shape: BatchShape) -> StepGraph:
        step = build_step(self.recipe, shape)
        self.fragile[:] = fragile_nodes(step)
        return step

    def _program(self, shape: BatchShape) -> Program:
        def build() -> Program:
            with collected_afterwards():
                return self.backend.compile_step(self._step(shape))

        return cached(self._programs, shape, build, _CACHED_SHAPES)
