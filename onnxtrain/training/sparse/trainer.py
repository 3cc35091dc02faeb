"""Run epochs in which a table costs only as much as the rows that each batch reads.

A step gathers those rows, multiplies the batch's sparse selection by them, and gives the product to
the rest of the network. The optimizer's usual chain then moves the same rows.
"""

import itertools
import math
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.sparse import LookedUp, Selection
from onnxtrain.data.tables import BatchShape, Rows, slices
from onnxtrain.graph import Array, Arrays
from onnxtrain.model.lookups import Lookups
from onnxtrain.runtime import CPU, Backend
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.program import flush_denormals
from onnxtrain.training.optimizer import COUNT
from onnxtrain.training.pacing import Rates, step_controls
from onnxtrain.training.sparse.compaction import IDLE, Compaction
from onnxtrain.training.sparse.decay import UNMOVED, Decay, IdleWeights, longest_decay
from onnxtrain.training.sparse.graphs import (
    Gradients,
    InPieces,
    Penalty,
    Skipping,
    Update,
    extra_key,
    gradient_key,
    without_tables,
)
from onnxtrain.training.sparse.tables import Part, TableState
from onnxtrain.training.state import TrainState
from onnxtrain.training.step import Recipe, weight_key
from onnxtrain.training.trainer import Epoch, LocalTrainer, Progress

_T = TypeVar("_T")
# Batches are loaded this many at a time, unless they would hold more entries than this.
_LOADED_STEPS, _LOADED_ENTRIES = 64, 2**19
# About what a step costs outside its graphs: once, and for each weight of a row that it reads.
_STEP_SECONDS, _WEIGHT_SECONDS = 1e-4, 5e-9
# The gradient on all rows takes at most this many at a time.
_LARGE_BATCH = 2**14


@dataclass
class SparseState:
    """What the steps advance."""

    #: The weights and memory outside the tables, and whatever else the last step has computed.
    tensors: dict[str, Array]
    tables: dict[str, TableState]
    #: The scale and the shift that the penalty has given the idle weights.
    idle: Array


@dataclass(frozen=True, eq=False, kw_only=True)
class SparseTrainer(LocalTrainer):
    """The trainer of one fit. Its states and its conditioning are those of its `compaction`."""

    lookups: Lookups
    compaction: Compaction
    skipping: Skipping
    _selections: dict[int, tuple[Rows, dict[str, Selection]]] = field(default_factory=dict)
    _chances: dict[str, Array] = field(default_factory=dict)

    def _graph(self, kind: Callable[..., _T], key: Hashable, *arguments: Any) -> _T:
        make = partial(kind, self.recipe, self.lookups, self.backend, *arguments)
        graph: _T = cached(self.shared, (kind, self.lookups, key), make, 16)
        return graph

    @property
    def _update(self) -> Update:
        return self._graph(Update, None, self.skipping)

    def _gradients(self, shape: BatchShape, selections: dict[str, Selection]) -> Gradients:
        graph = self._graph(Gradients, shape, shape, selections)
        self.programs.fragile[:] = graph.fragile
        return graph

    def selections(self, rows: Rows) -> dict[str, Selection]:
        def make() -> tuple[Rows, dict[str, Selection]]:
            used, found = self.compaction.tables, self.lookups.selections(rows)
            return rows, {name: used[name].compacted(each) for name, each in found.items()}

        return cached(self._selections, id(rows), make, 2)[1]  # It holds `rows`, and so their id.

    # Training

    def start(self, state: TrainState, batches: Batches, progress: Progress | None = None) -> Epoch:  # type: ignore[override]
        buffers = self.allocate(state.params, state.memory, batches)
        per_step = self.batches_per_step(batches)

        def epoch(before: TrainState, rates: Rates) -> TrainState:
            order = before.order(batches, rng := before.rng())
            rates = rates.over(n_steps := math.ceil(len(order) / self.rows_per_step(batches)))
            report = progress and _reporter(progress, len(order), batches.size, per_step)
            loss = self.run(buffers, batches, order, rates, before.steps, rng, report)
            # Steps write to the tables in place, and Ctrl-C falls back on this state.
            params, memory = ({k: x.copy("K") for k, x in a.items()} for a in self.read(buffers))
            return before.after_epoch(loss, n_steps, params, memory)

        return epoch

    def allocate(self, params: Arrays, memory: Arrays, batches: Batches) -> SparseState:  # type: ignore[override]
        update, dtype = self._update, self.recipe.network.dtype
        tensors = {weight_key(name): params[name] for name in self.recipe.network.initial}
        for key, name in update.memory.items():
            tensors[key] = memory[key] if key in memory else np.zeros(params[name].shape, dtype)
        tables = {}
        for name, lookup in self.lookups.tables.items():
            keys = [weight_key(name), *(key for key, of in update.memory.items() if of == name)]
            state = {key: lookup.by_rows(tensors.pop(key)).copy("C") for key in keys}
            tables[name] = TableState(name, state, self._extras(name, batches))
        return SparseState(tensors, tables, params[IDLE])

    def _extras(self, name: str, batches: Batches) -> dict[str, Array]:
        """Make what the update reads for each row of a table, besides its state."""
        conditioning, used = self.recipe.optimizer.conditioning, self.compaction.tables[name]
        selection, extras = self.selections(batches.dataset.features)[name], {}

        def chances() -> Array:
            steps = replace(batches, size=self.rows_per_step(batches))
            return cached(self._chances, name, partial(used.chances, selection, steps), 64)

        if (key := extra_key("emphasis", name)) in self._update.inputs:
            # A row that one step in n reads takes n steps' penalty, which keeps the minimum.
            extras[key] = 1 / chances()[:, None]
        if name in conditioning.gains:
            gain = np.atleast_2d(conditioning.gains[name])
            extras[extra_key("gain", name)] = used.lookup.by_rows(gain)
        if conditioning.means is not None and name == conditioning.kernel:
            # Centring moves a column's weights in every step, so only a common one can have it.
            common = chances()[:, None] > 0.5
            extras[extra_key("means", name)] = used.lookup.by_rows(conditioning.means) * common
        zeros = np.zeros((len(used.rows), 1), self.recipe.network.dtype)
        return {key: zeros + array.astype(zeros.dtype) for key, array in extras.items()}

    def read(self, buffers: SparseState) -> tuple[Arrays, Arrays]:  # type: ignore[override]
        arrays = dict(buffers.tensors)
        for name, lookup in self.lookups.tables.items():
            arrays |= {key: lookup.by_rows(x) for key, x in buffers.tables[name].state.items()}
        params = {name: arrays[weight_key(name)] for name in self.recipe.network.initial}
        return params | {IDLE: buffers.idle}, {key: arrays[key] for key in self._update.memory}

    def run(  # type: ignore[override]
        self,
        buffers: SparseState,
        batches: Batches,
        order: Array,
        rates: Rates,
        steps_done: int,
        rng: np.random.Generator,
        report: Callable[[], None] | None = None,
    ) -> float:
        """Train on the rows in `order`, and call `report` after each step."""
        optimizer, size = self.recipe.optimizer, self.rows_per_step(batches)
        steps, (l1, l2) = np.arange(math.ceil(len(order) / size)), self.skipping.strengths
        controls = step_controls(optimizer, rates, steps_done + steps, self.recipe.network.dtype)
        n_rows = np.minimum(len(order) - size * steps, size)
        # If the tables have a penalty to catch up on, they are in one group.
        sizes = controls[optimizer.rate_key(next(iter(buffers.tables)))]
        decays, total = bool(l1 or l2) and not self.skipping.rules, 0.0
        with np.errstate(all="ignore"):
            for part in slices(len(steps), longest_decay(l2, sizes) if decays else len(steps)):
                rows = order[part.start * size : part.stop * size]
                decay = Decay(l1, l2, sizes[part], n_rows[part]) if decays else None
                own = {key: x[part] for key, x in controls.items()}
                total += self._take_steps(buffers, batches, rows, own, decay, rng, report)
        return total / len(order)

    def _take_steps(
        self,
        buffers: SparseState,
        batches: Batches,
        order: Array,
        controls: Arrays,
        decay: Decay | None,
        rng: np.random.Generator,
        report: Callable[[], None] | None,
    ) -> float:
        """Take a step for each entry of the `controls`, and sum the rows' objectives."""
        tensors, tables = buffers.tensors, buffers.tables
        update, lazy, total = self._update, bool(self.skipping.rules), 0.0
        pulled = self.compaction.pulled if decay else ()
        # For each row, the step up to which it has had its penalty.
        since = {name: np.zeros(len(tables[name].weights), np.intp) for name in pulled}
        # A lazy rule leaves the other rows as they are, so their penalty follows by subtraction.
        standing = self._table_penalty(self.read(buffers)[0]) if lazy else 0.0
        steps = replace(batches, size=self.rows_per_step(batches))
        loaded = self._batches(tables, steps, order, self.skipping.whole, batches.size)
        for now, (gradients, feeds, parts) in enumerate(loaded):
            tensors.update(feeds)
            tensors.update({key: x[now, ...] for key, x in controls.items()})
            for name, part in parts.items():
                tables[name].gather(part, tensors)
                if decay and name in since and part.rows is not None:
                    weights = tensors[weight_key(name)]
                    total += decay.catch_up(weights, since[name].take(part.rows), now)
                    since[name][part.rows] = now + 1
                tables[name].read(part, tensors, gradients.read_shapes[name])
            gradients.compute(tensors, rng)
            for name, part in parts.items():
                tables[name].spread_gradient(part, tensors)
            update(tensors)
            for name, part in parts.items():
                tables[name].scatter(part, tensors)

            penalty = standing if lazy else float(tensors.get("before", 0))
            total += int(feeds["rows"]) * (float(tensors["loss"]) + penalty)
            standing += float(tensors.get("after", 0)) - float(tensors.get("before", 0))
            if not math.isfinite(total):
                return total
            count = int(tensors[COUNT])
            flush_denormals(self._decaying(buffers), range(count - 1, count))
            if report:
                report()
        if decay:
            total += sum(decay.catch_up(tables[n].weights, since[n], now + 1) for n in since)
            idle_total, buffers.idle = decay.pass_over(self._idle, buffers.idle)
            total += idle_total
        return total

    def _batches(
        self, tables: dict[str, TableState], batches: Batches, order: Array, whole: bool, piece: int
    ) -> Iterator[tuple[Gradients | InPieces, dict[str, Any], dict[str, Part]]]:
        """Yield each batch's graph, its inputs but the sparse ones, and its part of each table.

        The graph runs on at most `piece` rows at a time.
        """
        data, dtype = batches.dataset, self.recipe.network.dtype
        selections = self.selections(data.features)
        entries = batches.size * sum(each.entries_per_row for each in selections.values())
        most = int(np.clip(_LOADED_ENTRIES / max(entries, 1), 1, _LOADED_STEPS))
        pad = not len(order) % batches.size or self._pads(data.shape(piece))
        others = Batches(replace(data, features=self.lookups.others(data.features)), batches.size)
        for shape, n_steps, _, stacked in others.stacks(order, lambda _: most, pad, dtype):
            rows, order = np.split(order, [size := n_steps * int(shape.rows)])
            rows = rows.take(np.arange(size), mode="clip")  # As a short batch has been filled.
            graph_for = partial(self._gradients, selections=selections)
            graph = (
                graph_for(shape) if int(shape.rows) <= piece else InPieces(graph_for, shape, piece)
            )
            parts = {
                n: tables[n].parts(x.take(rows), n_steps, whole) for n, x in selections.items()
            }
            for step in range(n_steps):
                feeds = {key: np.asarray(x)[step] for key, x in stacked.items()}
                yield graph, feeds, {name: each[step] for name, each in parts.items()}

    def _decaying(self, buffers: SparseState) -> Iterator[Array]:
        """Yield the arrays that may decay in every step, which skipped rows do not."""
        for table in buffers.tables.values() if self.skipping.whole else ():
            yield from table.state.values()
        for key, name in self._update.memory.items():
            if name not in buffers.tables:
                yield buffers.tensors[key]

    def seconds_per_step(self, batches: Batches) -> float:
        features = batches.dataset.features
        selections, weights = self.selections(features), 0.0
        for name, each in selections.items():
            rows = (
                self.rows_per_step(batches) * each.entries_per_row
                + each.height * self.skipping.whole
            )
            weights += rows * self.lookups.tables[name].width
        shape = replace(batches.shape, inputs=self.lookups.others(features).types)
        graphs = self._gradients(shape, selections).seconds * self.batches_per_step(batches)
        return graphs + self._update.seconds + _STEP_SECONDS + _WEIGHT_SECONDS * weights

    # Evaluating

    def row_losses(self, params: Arrays, batches: Batches) -> tuple[Array, float]:  # type: ignore[override]
        losses, penalty = self._rest.row_losses(*self._for_the_rest(params, batches))
        return losses, penalty + self._table_penalty(params)

    def diagnose(
        self, params: Arrays, batches: Batches, order: Array, seconds: float
    ) -> str | None:
        return self._rest.diagnose(*self._for_the_rest(params, batches), order, seconds)

    def differentiate(self, params: Arrays, batches: Batches) -> tuple[float, dict[str, Array]]:
        """Compute the objective on all rows, and its gradient. Idle weights do not move."""
        data, names, tables = batches.dataset, self.recipe.network.params, {}
        tensors = {weight_key(name): params[name] for name in self.lookups.rest.initial}
        for name, lookup in self.lookups.tables.items():
            weights = np.ascontiguousarray(lookup.by_rows(params[name]))
            tables[name] = TableState(name, {weight_key(name): weights}, {})
        sums = {name: np.zeros_like(params[name]) for name in names}
        sums |= self._graph(Penalty, None).gradients(params)
        total, rng = self._table_penalty({**params, IDLE: UNMOVED}), np.random.default_rng(0)
        size = math.ceil(len(data) / math.ceil(len(data) / _LARGE_BATCH))
        selections = self.selections(data.features).values()
        whole = all(each.height < size * each.entries_per_row for each in selections)
        large = replace(batches, size=size)
        for gradients, feeds, parts in self._batches(tables, large, data.order(), whole, size):
            tensors.update(feeds)
            for name, part in parts.items():
                tables[name].gather(part, tensors)
                tables[name].read(part, tensors, gradients.read_shapes[name])
            gradients.compute(tensors, rng)
            share = float(feeds["rows"]) / len(data)
            total += share * float(tensors["loss"])
            for name, part in parts.items():
                tables[name].spread_gradient(part, tensors)
                rows = slice(None) if part.rows is None else part.rows
                turned = self.lookups.tables[name].by_rows(sums[name])
                turned[rows] += share * tensors[gradient_key(name)].reshape(-1, turned.shape[1])
            for name in names.keys() - parts.keys():
                sums[name] += share * tensors[gradient_key(name)]
        return total, sums

    @property
    def _rest(self) -> LocalTrainer:
        return self._graph(_trainer_of_the_rest, None)

    def _for_the_rest(self, params: Arrays, batches: Batches) -> tuple[Arrays, Batches]:
        """Give the weights and the rows as the network without its tables takes them."""
        data, lookups = batches.dataset, self.lookups
        tables = {n: np.ascontiguousarray(x.by_rows(params[n])) for n, x in lookups.tables.items()}
        rows = LookedUp(lookups.others(data.features), self.selections(data.features), tables)
        others = {name: params[name] for name in lookups.rest.initial}
        return others, replace(batches, dataset=replace(data, features=rows), device=CPU)

    def _table_penalty(self, params: Arrays) -> float:
        scale, shift = params[IDLE][:, None]
        return self._graph(Penalty, None).total(params) + float(self._idle.penalty(scale, shift)[0])

    @cached_property
    def _idle(self) -> IdleWeights:
        return self.compaction.idle_weights(*self.skipping.strengths)


def _reporter(progress: Progress, n_rows: int, size: int, per_step: int) -> Callable[[], None]:
    """Make a function that tells `progress` of one more step each time that it is called."""
    n_batches, done = math.ceil(n_rows / size), itertools.count(per_step, per_step)
    return lambda: progress(min(next(done), n_batches), n_batches)


def _trainer_of_the_rest(recipe: Recipe, lookups: Lookups, backend: Backend) -> LocalTrainer:
    return LocalTrainer(without_tables(recipe, lookups.rest), backend)
