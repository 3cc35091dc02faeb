"""Check indices on the host, since a GPU's kernels read whatever lies beyond a table."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxtrain.graph import Builder, Op, Value, ops_behind
from onnxtrain.graph.rewrite import rewrite
from onnxtrain.graph.values import UNKNOWN, look_past

_MOST_AXES = 8


class _Lookup(NamedTuple):
    """The inputs of an operator that hold indices and their table."""

    indices: int
    table: int
    #: The attribute that gives the table's axis, if that is not the first.
    axis: str = ""
    #: Whether negative indices count from the end.
    wraps: bool = True


_LOOKUPS = {
    "Gather": [_Lookup(1, 0, "axis")],
    "GatherElements": [_Lookup(1, 0, "axis")],
    "GatherND": [_Lookup(1, 0, "batch_dims")],
    "RoiAlign": [_Lookup(2, 0, wraps=False)],
    "RotaryEmbedding": [_Lookup(3, 1, wraps=False)],
    "ScatterElements": [_Lookup(1, 0, "axis")],
    "ScatterND": [_Lookup(1, 0)],
    "com.microsoft::EmbedLayerNormalization": [
        _Lookup(ids, table, wraps=False) for ids, table in ((0, 2), (1, 4), (8, 3))
    ],
    "com.microsoft::GatherBlockQuantized": [_Lookup(1, 0, "gather_axis")],
    "com.microsoft::RotaryEmbedding": [_Lookup(1, 2, wraps=False)],
}


def check_indices(g: Builder, outputs: Sequence[Value]) -> list[Value]:
    """Rewrite `outputs` so that an index beyond its table fails the run, as it does on the CPU."""
    doubtful = {
        op.optional(lookup.indices)
        for op in _with_subgraphs(ops_behind(outputs))
        if not op.in_range
        for lookup in _LOOKUPS.get(op.kind, ())
    }

    def guard(op: Op, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        checked = list(inputs)
        for lookup in _LOOKUPS.get(op.kind, ()):
            # A gradient that reads the same indices may run first, so it waits for the check too.
            if (given := op.optional(lookup.indices)) is not None and given in doubtful:
                checked[lookup.indices] = _checked(g, op, inputs, lookup)
        if tuple(checked) == inputs:
            return None
        g.node_name = op.name
        return g.typed(op.kind, checked, op.attributes, op.outputs)

    return rewrite(g, outputs, replace=guard)


def _with_subgraphs(ops: Sequence[Op]) -> Iterator[Op]:
    for op in ops:
        yield op
        for body in op.bodies:
            yield from _with_subgraphs(body.ops)


def _checked(g: Builder, op: Op, inputs: Sequence[Value], lookup: _Lookup) -> Value:
    """The indices, plus a zero that exists only once they have passed."""
    indices, table = inputs[lookup.indices], inputs[lookup.table]
    source = look_past(indices, "Cast", "Reshape")
    if source in g.targets and source.dtype.kind == "i":
        return indices
    g.node_name = ""
    axis, passed = op.get(lookup.axis, 0), []
    for offset, column in _columns(g, indices) if op.kind.endswith("ND") else [(0, indices)]:
        size = g.Gather(g.Shape(table), g.reshape(g.Add(offset, g.constant(axis, np.int64)), [1]))
        if column.constant is not None and size.constant is not None:
            lowest = -size.constant if lookup.wraps else 0
            if np.all((lowest <= column.constant) & (column.constant < size.constant)):
                continue
        if not lookup.wraps:
            column = g.Where(column < 0, column - g.CastLike(size, column), column)
        passed.append(_look_up_nothing(g, column, size, op.name))
    if not passed:
        return indices
    zero = g.reshape(g.Concat(*passed, g.constant(["0"]), axis=0), [])
    return indices + (
        g.CastLike(zero, indices) if indices.dtype == UNKNOWN else g.cast(zero, indices.dtype)
    )


def _columns(g: Builder, indices: Value) -> Iterator[tuple[int | Value, Value]]:
    """Split the indices of GatherND or ScatterND into those of each axis, with its number."""
    width = g.dim(indices, -1)
    for k in range(width if isinstance(width, int) else _MOST_AXES):
        offset = k if isinstance(width, int) else g.Min(width - 1, k)
        yield offset, g.Gather(indices, offset, axis=-1)


def _look_up_nothing(g: Builder, indices: Value, size: Value, name: str) -> Value:
    """Gather from `size` columns of no strings, and give an empty vector.

    Only the CPU has kernels for strings, so this is its own check, and it takes no memory.
    """
    table = g.Reshape(g.constant(np.empty(0, object)), g.sizes([0, size]), allowzero=1)
    g.node_name = name
    found = g.Gather(table, indices, axis=1)
    g.node_name = ""
    return g.Reshape(found, [0], allowzero=1)
