"""Find the weights that a network reads only by index, and the network that is left without them.

Such a *table* is an embedding, or the kernel of a dense layer whose input is sparse.
"""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property, partial
from typing import Any, Self, TypeAlias

import numpy as np

from onnxtrain.data.sparse import LookedUp, Selection, as_matrix, wide_matrices, without
from onnxtrain.data.tables import BatchShape, Computed, Rows, RowType, computed_once
from onnxtrain.graph import Arrays, Builder, Op, Tensors, Value, ops_behind
from onnxtrain.graph.control import move_axis
from onnxtrain.graph.rows import COUNTS, Traced, track_rows
from onnxtrain.graph.values import values_after
from onnxtrain.model.network import Network, TrainMode
from onnxtrain.model.source import Source
from onnxtrain.runtime import Backend, Session
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.cost import size_of

Shapes: TypeAlias = Mapping[str, tuple[int, ...]]

# Indices are computed for this many rows at a time.
_INDEXED_ROWS = 256


@dataclass(frozen=True)
class Lookup:
    """How one table is read."""

    shape: tuple[int, ...]
    #: The axis that is indexed.
    axis: int
    #: The sparse input that multiplies it, if any.
    matrix: str | None = None
    #: Or else, for each Gather from it, the axis on which the indices have the batch's rows.
    row_axes: tuple[int, ...] = ()

    @property
    def height(self) -> int:
        return self.shape[self.axis]

    @property
    def width(self) -> int:
        return self.shape[1 - self.axis]

    def by_rows(self, array: Any) -> Any:
        """Turn an array like the table so that the indexed axis comes first, or turn it back."""
        return array.T if self.axis else array


@dataclass(frozen=True, eq=False)
class Lookups:
    """A network, split at the places where it reads its tables."""

    network: Network
    tables: Mapping[str, Lookup]
    #: The inputs that only multiply tables.
    matrices: Mapping[str, RowType]
    _sessions: dict[BatchShape, tuple[Session, int]] = field(default_factory=dict, init=False)

    @classmethod
    def of_products(
        cls,
        network: Network,
        types: Mapping[str, RowType],
        kernels: Shapes,
        sparse: Collection[str],
    ) -> Self:
        """Find those of the `kernels` that are all that reads one of the `sparse` inputs."""
        if not sparse:
            return cls(network, {}, {})
        trace = _Trace.of(network, BatchShape("rows", types), kernels)
        tables: dict[str, Lookup] = {}
        for name in sparse:
            found = {key: trace.products(name, key) for key in kernels}
            found = {key: ops for key, ops in found.items() if len(ops) == 1}
            ops = [*(ops[0] for ops in found.values()), *trace.measures(name)]
            if trace.only_read_by(ops, [trace.inputs[name], *(trace.params[k] for k in found)]):
                tables |= {k: Lookup(kernels[k], _axis(op), name) for k, (op,) in found.items()}
        return cls(
            network, tables, {x.matrix: types[x.matrix] for x in tables.values() if x.matrix}
        )

    def with_embeddings(
        self, types: Mapping[str, RowType], weights: Shapes, most_read: float | None = None
    ) -> Self:
        """Add those of the `weights` that are only gathered from, by each row for itself.

        `most_read` limits the share of such a weight that one row may read.
        """
        if not weights:
            return self
        traces = {n: _Trace.of(self.network, BatchShape(n, types), weights) for n in COUNTS}
        rows, tables = track_rows(lambda n: traces[n].traced), dict(self.tables)
        for name, shape in weights.items():
            ops, twins = (trace.gathers(name) for trace in traces.values())
            trace, axes = traces[COUNTS[0]], []
            for op, twin in zip(ops, twins, strict=False):
                place = None if rows.mixing(op.inputs[1]) else rows.axis(op.inputs[1])
                if place and _has_rows_on(place.axis, op.inputs[1], twin.inputs[1]):
                    axes.append(place.axis)
            share = sum(size_of(op.inputs[1]) for op in ops) / COUNTS[0] / shape[0]
            if most_read is not None and share > most_read:
                continue
            if ops and len(axes) == len(ops) and trace.only_read_by(ops, [trace.params[name]]):
                tables[name] = Lookup(shape, 0, row_axes=tuple(axes))
        return replace(self, tables=tables)

    @cached_property
    def rest(self) -> Network:
        """The network without the tables. Under their names, it takes what is read from them."""
        params = {n: p for n, p in self.network.params.items() if n not in self.tables}
        return replace(self.network, forward=self._forward, params=params)

    def _forward(
        self, g: Builder, given: Tensors, params: Tensors, mode: TrainMode | None
    ) -> Tensors:
        first = given[next(iter(self.tables))]
        inputs = {name: x for name, x in given.items() if name not in self.tables}
        inputs |= BatchShape(first.dims[0], self.matrices).declare(g)[0]
        shapes = {name: table.shape for name, table in self.tables.items()}
        trace = _Trace(self.network, g, inputs, params, shapes, mode)
        for name, table in self.tables.items():
            if table.matrix is None:
                _replace_gathers(g, trace.gathers(name), table.row_axes, given[name])
                continue
            for op in trace.products(table.matrix, name):
                g.redirect(op.output, _finish_product(op, given[name]))
            for op in trace.measures(table.matrix):
                g.redirect(op.output, g.sizes([g.dim(first, 0), table.height]))
        return trace.outputs

    def types_after_products(self, types: Mapping[str, RowType]) -> dict[str, RowType]:
        """Give the inputs of `rest`, for a network of these inputs and with no embeddings."""
        products = {n: RowType(self.network.dtype, (x.width,)) for n, x in self.tables.items()}
        return {n: x for n, x in types.items() if n not in self.matrices} | products

    def others(self, rows: Rows) -> Rows:
        """Leave out the inputs that `rest` does not take."""
        return without(rows, self.matrices)

    def selections(self, rows: Rows) -> dict[str, Selection]:
        """Describe what `rows` read from each table."""
        return {name: self._selection(name, rows) for name in self.tables}

    def looked_up(self, rows: Rows, tables: Arrays) -> LookedUp:
        """Give the inputs of `rest`, for whole tables."""
        turned = {name: table.by_rows(tables[name]) for name, table in self.tables.items()}
        return LookedUp(self.others(rows), self.selections(rows), turned)

    def _selection(self, name: str, rows: Rows) -> Selection:
        table, dtype = self.tables[name], self.network.dtype
        if table.matrix is not None:
            return Selection(as_matrix(rows, table.matrix), table.height, dtype)
        shape = BatchShape(_INDEXED_ROWS, rows.types)
        key, build = replace(shape, rows=name), partial(self._compile_indices, name, shape)
        session, count = cached(self._sessions, key, build, 4 * len(self.tables))

        def indices(batch: Arrays) -> Arrays:
            filled = np.arange(_INDEXED_ROWS) % (n_rows := len(next(iter(batch.values()))))
            return {name: session.run({k: x[filled] for k, x in batch.items()})[0][:n_rows]}

        types = {name: RowType(np.dtype(np.int64), (count,))}
        source = Computed(self.others(rows), indices, types, _INDEXED_ROWS)
        return Selection(source, table.height, dtype, (count,))

    def _compile_indices(self, name: str, shape: BatchShape) -> tuple[Session, int]:
        """Compile the indices of all Gathers from a table, side by side. Count those of a row."""
        table = self.tables[name]
        trace = _Trace.of(self.network, shape, {name: table.shape})
        g, pairs = trace.g, zip(trace.gathers(name), table.row_axes, strict=True)
        moved = (move_axis(g, g.cast(op.inputs[1], np.int64), axis, 0) for op, axis in pairs)
        joined = g.Concat(*(g.reshape(x, [_INDEXED_ROWS, -1]) for x in moved), axis=1)
        inputs = {key: x for key, x in trace.inputs.items() if key not in self.matrices}
        return Backend().compile(g, inputs, {"onnxtrain.indices": joined}, 0), int(joined.dims[1])


@dataclass(frozen=True)
class FrozenProducts:
    """Like a `FrozenPart`, for the products of sparse inputs with kernels that do not train."""

    lookups: Lookups
    kernels: Arrays
    types: Mapping[str, RowType]

    @classmethod
    def find(cls, source: Source, network: Network, rows: Rows) -> Self | None:
        if not (wide := wide_matrices(rows)):
            return None
        frozen = {name: s for name, s in source.kernels.items() if name not in network.initial}
        if not (lookups := Lookups.of_products(network, rows.types, frozen, wide)).tables:
            return None
        return cls(lookups, source.arrays, lookups.types_after_products(rows.types))

    def of(self, rows: Rows) -> Rows:
        return computed_once(self.lookups.looked_up(rows, self.kernels))


class _Trace:
    """A forward pass with stand-ins for the tensors in `shapes`, whose readers can be found."""

    def __init__(
        self,
        network: Network,
        g: Builder,
        inputs: Tensors,
        params: Tensors,
        shapes: Shapes,
        mode: TrainMode | None,
    ) -> None:
        self.g, self.inputs, self._mode = g, inputs, mode
        self.params = {**params, **{n: g.input(n, network.dtype, s) for n, s in shapes.items()}}
        self.outputs = network.forward(g, inputs, self.params, mode)
        self.traced: Traced = dict.fromkeys(inputs.values(), 0), list(self.outputs.values())
        self._ops = ops_behind(self.outputs.values())

    @classmethod
    def of(cls, network: Network, shape: BatchShape, shapes: Shapes) -> Self:
        inputs, _ = shape.declare(g := Builder())
        return cls(network, g, inputs, network.declare(g), shapes, network.mode())

    def products(self, matrix: str, kernel: str) -> list[Op]:
        x, weight = self.inputs[matrix], self.params[kernel]
        return [
            op
            for op in self._ops
            if op.kind in ("Gemm", "MatMul") and not op.get("transA") and x.rank == 2
            if _origin(op.input) is x and _origin(_untransposed(op.inputs[1])) is weight
            if op.output.dtype == weight.dtype
        ]

    def measures(self, matrix: str) -> list[Op]:
        """Find the operators that read an input's shape alone."""
        plain = (op for op in self._ops if op.kind == "Shape" and not op.attributes)
        return [op for op in plain if _origin(op.input) is self.inputs[matrix]]

    def gathers(self, table: str) -> list[Op]:
        """Find the operators that take rows of a table, by indices that follow from the data."""
        mode = self._mode or TrainMode()
        changing = values_after([*self.params.values(), *mode.noise, *mode.means], self._ops)
        found = (
            op
            for op in self._ops
            if op.kind == "Gather" and op["axis"] in (0, -2) and op.inputs[1] not in changing
            if _origin(op.input) is self.params[table]
            and op.output.dtype == self.params[table].dtype
        )
        return sorted(found, key=lambda op: op.name)

    def only_read_by(self, ops: Iterable[Op], values: Iterable[Value]) -> bool:
        """Tell whether the outputs need none of `values`, given what `ops` make of them."""
        made = {op.output: op for op in ops}
        roots = [*self.outputs.values(), *(x for op in made.values() for x in op.inputs[2:])]
        needed = {*roots, *(x for op in ops_behind(roots, stop=made) for x in op.operands)}
        return needed.isdisjoint(values)


def _origin(value: Value) -> Value:
    """Look past copies, and past a cast of the data to the type of the weights."""
    result = value.dtype
    while (op := value.made_by("Identity", "Cast")) and value.dtype == result:
        value = op.input
    return value


def _untransposed(value: Value) -> Value:
    op = _origin(value).made_by("Transpose")
    return op.input if op and list(op.get("perm", [1, 0])) == [1, 0] else value


def _axis(product: Op) -> int:
    """Find the kernel's axis of features."""
    kernel = product.inputs[1]
    return int(product.get("transB", 0)) ^ (_untransposed(kernel) is not kernel)


def _has_rows_on(axis: int, value: Value, twin: Value) -> bool:
    """Tell whether two traces of a tensor differ on this axis alone, as their batches do."""
    if value.static_shape is None or twin.static_shape is None:
        return False
    pairs = enumerate(zip(value.static_shape, twin.static_shape, strict=True))
    return {place: sizes for place, sizes in pairs if sizes[0] != sizes[1]} == {axis: COUNTS}


def _finish_product(op: Op, product: Value) -> Value:
    scaled: Value = product * op.get("alpha", 1)
    return scaled if (bias := op.optional(2)) is None else scaled + bias * op.get("beta", 1)


def _replace_gathers(g: Builder, ops: Sequence[Op], row_axes: Sequence[int], found: Value) -> None:
    """Give each Gather its part of `found`, which has the shape ``[rows, indices, width]``."""
    start = 0
    for op, axis in zip(ops, row_axes, strict=True):
        sizes = [int(size) for size in op.output.dims]
        rows = sizes.pop(axis)
        stop = start + math.prod(sizes[:-1])
        part = found if len(ops) == 1 else g.Slice(found, [start], [stop], [1])
        g.redirect(op.output, move_axis(g, g.reshape(part, [rows, *sizes]), 0, axis))
        start = stop
