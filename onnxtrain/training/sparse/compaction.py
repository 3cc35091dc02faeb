"""Cut a fit's tables down to the rows that its data reads, and put the results back."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Self

import numpy as np
from scipy.sparse import csr_array
from scipy.special import gammaln

from onnxtrain.data.batches import Batches
from onnxtrain.data.sparse import Selection
from onnxtrain.data.split import Split
from onnxtrain.graph import Array, Arrays
from onnxtrain.model.lookups import Lookup, Lookups
from onnxtrain.training.optimizer import Conditioning
from onnxtrain.training.sparse.decay import UNMOVED, IdleWeights, shrunk
from onnxtrain.training.state import TrainState

#: The entry among a compact state's weights that holds the scale and the shift of the idle ones.
IDLE = "onnxtrain.idle"


@dataclass(frozen=True, eq=False)
class UsedRows:
    """The rows of one table that a fit reads. The others are *idle*."""

    lookup: Lookup
    rows: Array
    #: For each row of the whole table, its place among those, if it has one.
    places: Array
    #: For each of them, whether training reads it, and not only validation.
    trained: Array

    @classmethod
    def of_fit(cls, lookups: Lookups, data: Split[Batches], every: bool) -> dict[str, Self]:
        """Find the rows of each table that the data reads, or else take `every` row."""
        sets = [each.dataset for each in (data.train, data.validation) if each]
        found = [(lookups.selections(each.features), each.order()) for each in sets]
        return {
            name: cls._read_by(lookup, [] if every else [(x[name], order) for x, order in found])
            for name, lookup in lookups.tables.items()
        }

    @classmethod
    def _read_by(cls, lookup: Lookup, parts: list[tuple[Selection, Array]]) -> Self:
        """Each part is a selection and the rows of it that count. The first is trained on."""
        marks = np.full(lookup.height, not parts, np.uint8)
        for number, (selection, order) in reversed([*enumerate(parts, 1)]):
            for _, matrix in selection.pieces(order):
                marks[matrix.indices] = number
        marks[0] = marks[0] or len(parts) + 1  # No table is left without a row.
        rows, places = np.flatnonzero(marks != 0), np.zeros(lookup.height, np.intp)
        places[rows] = np.arange(len(rows))
        return cls(lookup, rows, places, marks[rows] == 1)

    def compacted(self, selection: Selection) -> Selection:
        return selection.compacted(self.places, len(self.rows))

    def narrow(self, array: Array) -> Array:
        """Keep the used rows of an array that broadcasts to the table."""
        if array.ndim < 2 or array.shape[self.lookup.axis] != self.lookup.height:
            return array
        return array.take(self.rows, self.lookup.axis)

    def put(self, whole: Array, part: Array) -> Array:
        """Write the used rows into `whole`."""
        self.lookup.by_rows(whole)[self.rows] = self.lookup.by_rows(part)
        return whole

    def widen(self, part: Array, fill: float | Array) -> Array:
        """Undo `narrow`, with `fill` for the idle rows."""
        if part.ndim < 2 or part.shape[self.lookup.axis] != len(self.rows):
            return part
        shape = list(part.shape)
        shape[self.lookup.axis] = self.lookup.height
        return self.put(np.full(shape, fill, part.dtype), part)

    def chances(self, selection: Selection, batches: Batches) -> Array:
        """Give each used row's chance of being read by a batch, given the `compacted` selection."""
        # Without shuffling, the rows of a batch always come together.
        group, draws = (1, batches.size) if batches.shuffle else (batches.size, 1)
        order, counts = batches.dataset.order(), np.zeros(len(self.rows))
        for rows, matrix in selection.pieces(order, group):
            step = group * matrix.shape[0] // len(rows)
            edges = np.append(matrix.indptr[:-1:step], matrix.indptr[-1])
            parts = matrix.data, matrix.indices, edges
            groups = csr_array(parts, (len(edges) - 1, len(self.rows)))
            groups.sum_duplicates()
            counts += np.bincount(groups.indices, minlength=len(counts))
        total = -(-len(order) // group)
        others, draws = total - np.maximum(counts, 1), min(draws, total)
        # The hypergeometric chance that all draws are among the others. gammaln(0) is infinite.
        missed = gammaln(others + 1) - gammaln(np.maximum(others - draws + 1, 0))
        return np.asarray(-np.expm1(missed + gammaln(total - draws + 1) - gammaln(total + 1)))


@dataclass(frozen=True, eq=False)
class Compaction:
    """Converts between a fit's whole state and the compact one that it trains and checkpoints."""

    tables: Mapping[str, UsedRows]
    #: The whole state at the start.
    start: TrainState
    #: The tables whose idle rows count for a penalty.
    pulled: tuple[str, ...] = ()
    #: The tables in which the rows that training does not read become zero at once.
    cleared: tuple[str, ...] = ()

    def idle_weights(self, l1: float, l2: float) -> IdleWeights:
        tables = ((self.tables[name], self.start.params[name]) for name in self.pulled)
        return IdleWeights(l1, l2, [(used.lookup.by_rows(x), used.rows) for used, x in tables])

    def narrow_state(self) -> TrainState:
        params, memory = dict(self.start.params), dict(self.start.memory)
        for name, used in self.tables.items():
            params[name] = used.narrow(params[name])
            memory |= {key: used.narrow(memory[key]) for key in _keys_for(name, memory)}
            if name in self.cleared:
                used.lookup.by_rows(params[name])[~used.trained] = 0
        return replace(self.start, params=params | {IDLE: UNMOVED}, memory=memory)

    def widen_state(self, state: TrainState) -> TrainState:
        params, memory = dict(state.params), dict(state.memory)
        moved = params.pop(IDLE)
        for name, used in self.tables.items():
            before = self.start.params[name]
            if name in self.cleared:
                whole = np.zeros(before.shape, before.dtype)
            else:
                whole = shrunk(before, *(moved if name in self.pulled else UNMOVED))
            params[name] = used.put(whole, params[name])
            for key in _keys_for(name, memory):
                kept = self.start.memory.get(key)
                whole = np.zeros(before.shape, before.dtype) if kept is None else kept.copy()
                memory[key] = used.put(whole, memory[key])
        return replace(state, params=params, memory=memory)

    def narrow_conditioning(self, whole: Conditioning) -> Conditioning:
        tables, means = self.tables, whole.means
        gains = {n: tables[n].narrow(x) if n in tables else x for n, x in whole.gains.items()}
        if means is not None and whole.kernel in tables:
            means = tables[whole.kernel].narrow(means)
        return replace(whole, gains=gains, means=means)

    def widen_conditioning(self, compact: Conditioning) -> Conditioning:
        """Take a column that no row has had so far to be like most of the others."""
        gains, means = dict(compact.gains), compact.means
        for name in gains.keys() & self.tables.keys():
            used, gain = self.tables[name], gains[name]
            if gain.ndim == 2:
                gains[name] = used.widen(gain, np.median(gain, used.lookup.axis, keepdims=True))
        if means is not None and compact.kernel in self.tables:
            means = self.tables[compact.kernel].widen(means, 0)
        return replace(compact, gains=gains, means=means)


def _keys_for(name: str, memory: Arrays) -> list[str]:
    """List a weight's entries, ``memory.<slot>.<name>``."""
    return [key for key in memory if key.split(".", 2)[2] == name]
