"""Run epochs and evaluate objectives: the interface, and the trainer for this process."""

import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Protocol, Self, TypeAlias, TypeVar

import numpy as np

from onnxtrain.data.batches import Batches, Stack
from onnxtrain.data.sparse import Selection
from onnxtrain.data.split import Split
from onnxtrain.data.stream import Stream
from onnxtrain.data.tables import BatchShape, Dataset, Rows, RowType
from onnxtrain.graph import Array, Arrays
from onnxtrain.model.lookups import FrozenProducts
from onnxtrain.model.network import FrozenPart, Network
from onnxtrain.runtime import Backend
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.program import StepState
from onnxtrain.runtime.state import Resident
from onnxtrain.training.diagnosis import diagnose
from onnxtrain.training.optimizer import APPLIES, COUNT, GATHERED
from onnxtrain.training.pacing import Pacer, Rates
from onnxtrain.training.programs import Programs
from onnxtrain.training.state import TrainState
from onnxtrain.training.step import Recipe, memory_key, weight_key

_Batches = TypeVar("_Batches", contravariant=True)
_Loaded = TypeVar("_Loaded", Batches, Stream)
#: Trains for an epoch at these rates. The result's arrays stay valid until the next has ended.
Epoch: TypeAlias = Callable[[TrainState, Rates], TrainState]
#: Hears how many of an epoch's batches are done, and how many there are if that is known.
Progress: TypeAlias = Callable[[int, int | None], None]

_CACHED_SHAPES = 4


class Trainer(Protocol[_Batches]):
    """What the loop over epochs needs, in this process or on a cluster."""

    def start(
        self, state: TrainState, batches: _Batches, progress: Progress | None = None
    ) -> Epoch:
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
    #: The types of the rows that the frozen part was compiled for.
    reads: Mapping[str, RowType] | None = None
    #: What the sparse trainers that stand in for this one have found and compiled.
    shared: dict[Hashable, Any] = field(default_factory=dict)
    _may_pad: dict[BatchShape, bool] = field(default_factory=dict, init=False)

    @cached_property
    def programs(self) -> Programs:
        return Programs(partial(_recipe_for, self.recipe, self.frozen, self.whole), self.backend)

    def with_optimizer(self, **changes: Any) -> Self:
        optimizer = replace(self.recipe.optimizer, **changes)
        twin = replace(self, recipe=replace(self.recipe, optimizer=optimizer), shared={})
        twin.programs.expect(self.programs.expected)
        return twin

    def load(self, data: Split[_Loaded]) -> Split[_Loaded]:
        """Put the rows through the frozen part, if there is one."""
        if (frozen := self.frozen) is None:
            return data
        computed: dict[int, Rows] = {}  # Held-out rows share their features with the others.

        def through(rows: Dataset, keep: bool = False) -> Dataset:
            if rows.features.types != self.reads:
                return rows
            features = computed.get(id(rows.features)) or frozen.of(rows.features)
            if keep:
                computed[id(rows.features)] = features
            return replace(rows, features=features)

        def loaded(batches: _Loaded) -> _Loaded:
            if isinstance(batches, Stream):
                return batches.mapped(through)
            return replace(batches, dataset=through(batches.dataset, keep=True))

        return Split(loaded(data.train), data.validation and loaded(data.validation))

    def start(
        self, state: TrainState, batches: Batches | Stream, progress: Progress | None = None
    ) -> Epoch:
        buffers = self.allocate(state.params, state.memory, batches)

        def epoch(before: TrainState, rates: Rates) -> TrainState:
            if isinstance(before.params, Resident):
                buffers.pinned = buffers.current  # Ctrl-C falls back on these, without a copy.
            stacks, length = self._epoch(before, batches, rng := before.rng())
            per_step = self.batches_per_step(batches)
            rates = rates.over(length and math.ceil(length / per_step))
            pacer = Pacer(self.recipe.optimizer, rates, before.steps, per_step)
            loss = self._advance(buffers, stacks, pacer, rng, length, progress)
            return before.after_epoch(loss, pacer.n_steps, *self.read(buffers))

        return epoch

    def _epoch(
        self, state: TrainState, batches: Batches | Stream, rng: np.random.Generator
    ) -> tuple[Iterable[Stack], int | None]:
        """Load the batches of the next epoch, and count them if that can be done beforehand."""
        if isinstance(batches, Stream):
            parts = batches.parts(state.epoch)
            stacks = (self._stacks(part, part.dataset.order()) for part in parts)
            return itertools.chain.from_iterable(stacks), batches.loader.length
        order = state.order(batches, rng)
        return self._stacks(batches, order), math.ceil(len(order) / batches.size)

    def evaluate(self, params: Arrays, batches: Batches | Stream) -> tuple[float, float]:
        losses, penalty = self.row_losses(params, batches)
        with np.errstate(all="ignore"):
            return float(losses.mean()), penalty

    def row_losses(self, params: Arrays, batches: Batches | Stream) -> tuple[Array, float]:
        """Compute each row's weighted loss, and the penalty."""
        found, n_counted = [], 0
        for part in batches.parts():
            losses, penalty = self.programs.losses(params, data := part.dataset, part.size)
            with np.errstate(all="ignore"):
                weights = data.sample_weight
                found.append(losses if weights is None else losses * weights[data.order()])
            n_counted += data.n_counted
        with np.errstate(all="ignore"):
            return (losses := np.concatenate(found)) * (len(losses) / max(n_counted, 1)), penalty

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
        return self.programs.step(batches.shape).seconds * self.batches_per_step(batches)

    def batches_per_step(self, batches: Batches | Stream) -> int:
        most = self.recipe.optimizer.accumulate_steps
        if isinstance(batches, Stream):
            return most
        return min(most, math.ceil(len(batches.dataset) / batches.size))

    def rows_per_step(self, batches: Batches) -> int:
        return batches.size * self.batches_per_step(batches)

    def allocate(self, params: Arrays, memory: Arrays, batches: Batches | Stream) -> StepState:
        """Copy weights and memory to the device. Memory that is missing starts at zero."""
        weights = {weight_key(name): array for name, array in params.items()}
        return self.programs.step(batches.shape).allocate({**memory, **weights})

    def read(self, buffers: StepState) -> tuple[Resident, Resident]:
        """Give the weights and the memory that `buffers` now hold, without copying them."""
        params = {name: weight_key(name) for name in self.recipe.network.initial}
        weights, passing = set(params.values()), memory_key(GATHERED, "")
        memory = {k: k for k in buffers.keys if k not in weights and not k.startswith(passing)}
        return Resident(buffers.current, params), Resident(buffers.current, memory)

    def run(
        self,
        buffers: StepState,
        batches: Batches,
        order: Array,
        rates: Rates,
        steps_done: int,
        rng: np.random.Generator,
    ) -> float:
        """Train on the rows in `order`, and return their mean objective.

        It stops early once that is no longer finite.
        """
        pacer = Pacer(self.recipe.optimizer, rates, steps_done, self.batches_per_step(batches))
        return self._advance(buffers, self._stacks(batches, order), pacer, rng)

    def _stacks(self, batches: Batches, order: Array) -> Iterator[Stack]:
        pad = not len(order) % batches.size or self._pads(batches.shape)
        dtype, step = self.recipe.network.dtype, self.programs.step
        return batches.stacks(order, lambda s: step(s).steps_per_call, pad, dtype, lazy=True)

    def _advance(
        self,
        buffers: StepState,
        stacks: Iterable[Stack],
        pacer: Pacer,
        rng: np.random.Generator,
        length: int | None = None,
        progress: Progress | None = None,
    ) -> float:
        """Run each batch, and give the rows' mean objective."""
        n_rows, controls = 0, {COUNT, APPLIES, *self.recipe.optimizer.rules}
        for (shape, n_batches, n_real, made), last in pacer.mark_last(stacks):
            program, n_rows = self.programs.step(shape), n_rows + n_real
            if not controls.isdisjoint(program.batch):
                made |= pacer.controls(np.asarray(made["rows"]), last)
            axis = (n_batches,) if program.steps_per_call else ()
            feeds = {
                name: made[name] if name in made else rng.random(axis + sizes, np.float32)
                for name, sizes in program.batch.items()
            }
            if not buffers.advance(program, feeds, pacer.take(n_batches)):
                break
            if progress:
                progress(pacer.n_batches, length)
        return buffers.take_total() / max(n_rows, 1)

    def _pads(self, shape: BatchShape) -> bool:
        """Tell whether a short batch may be filled with rows that do not count: if no rows mix."""
        network, objective = self.recipe.network, self.recipe.objective

        def decide() -> bool:
            return not network.statistics and not objective.mixing(network, shape)

        return cached(self._may_pad, shape, decide, _CACHED_SHAPES)


def _recipe_for(
    recipe: Recipe,
    frozen: FrozenPart | FrozenProducts | None,
    whole: Network | None,
    shape: BatchShape,
) -> Recipe:
    """Rows that have not been through the frozen part need the whole network."""
    uncut = frozen is not None and shape.inputs != frozen.types
    return replace(recipe, network=whole) if uncut and whole else recipe
