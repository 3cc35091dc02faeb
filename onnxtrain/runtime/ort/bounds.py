"""Check indices, since a GPU's kernels read whatever lies beyond a table.

The device looks up indices that it has clamped, and the host checks the true ones after the run, so
no node waits for the host. A subgraph cannot hand out its indices, which are checked on the spot.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from onnxtrain.graph import Array, Builder, Op, Value, ops_behind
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


class Check(NamedTuple):
    """Judges a lookup by its report: a row with the table's sizes, then a row for each index."""

    node: str
    wraps: bool

    def fault(self, report: Array) -> str | None:
        """Describe the first index beyond the table, in the words of the CPU's kernels."""
        sizes, indices = report[0], report[1:]
        lowest = -sizes if self.wraps else 0 * sizes
        for row, axis in np.argwhere((indices < lowest) | (indices >= sizes))[:1]:
            return (
                f"{self.node}: indices element out of data bounds, idx={indices[row, axis]} must "
                f"be within the inclusive range [{lowest[axis]},{sizes[axis] - 1}]"
            )
        return None


def guard_lookups(g: Builder, outputs: Sequence[Value]) -> tuple[list[Value], dict[Value, Check]]:
    """Rewrite `outputs` to stay within their tables. Also give the reports to check after a run."""
    if not any(_is_doubtful(g, op, each) for op in ops_within(outputs) for each in _lookups(op)):
        return list(outputs), {}
    checks: dict[Value, Check] = {}

    def guard(op: Op, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        guarded = list(inputs)
        for lookup in _lookups(op):
            g.node_name, indices = "", inputs[lookup.indices]
            sizes = _sizes(g, op, inputs, lookup)
            if _is_safe(g, indices, sizes, lookup):
                continue
            if op.depth and not op.in_range:
                guarded[lookup.indices] = _checked_on_host(g, op, inputs, lookup)
                continue
            # A gradient is in range only if the lookup behind it is, which is not yet known.
            guarded[lookup.indices] = _clamped(g, indices, sizes, lookup)
            if not op.in_range:
                checks.setdefault(_report(g, indices, sizes), Check(repr(op), lookup.wraps))
        if tuple(guarded) == inputs:
            return None
        g.node_name = op.name
        return g.typed(op.kind, guarded, op.attributes, op.outputs)

    return rewrite(g, outputs, replace=guard), checks


def ops_within(outputs: Sequence[Value]) -> Iterator[Op]:
    """The operators needed for `outputs`, with those of their subgraphs."""
    pending = ops_behind(outputs)
    while pending:
        yield (op := pending.pop())
        pending += (inner for body in op.bodies for inner in body.ops)


def _lookups(op: Op) -> list[_Lookup]:
    return [each for each in _LOOKUPS.get(op.kind, ()) if op.optional(each.indices) is not None]


def _is_doubtful(g: Builder, op: Op, lookup: _Lookup) -> bool:
    indices = op.inputs[lookup.indices]
    return not op.in_range and not _is_safe(g, indices, _sizes(g, op, op.inputs, lookup), lookup)


def _sizes(g: Builder, op: Op, inputs: Sequence[Value], lookup: _Lookup) -> Value:
    """The table's size along the axis, or for GatherND and ScatterND a vector of such sizes."""
    shape, axis = g.Shape(inputs[lookup.table]), op.get(lookup.axis, 0)
    if not op.kind.endswith("ND"):
        return g.Gather(shape, axis)
    return g.Slice(shape, [axis], g.sizes([g.dim(inputs[lookup.indices], -1)]) + axis)


def _is_safe(g: Builder, indices: Value, sizes: Value, lookup: _Lookup) -> bool:
    """Tell whether the indices are class numbers, or constants within the table."""
    source = look_past(indices, "Cast", "Reshape")
    if source in g.targets and source.dtype.kind == "i":
        return True
    if indices.constant is None or sizes.constant is None:
        return False
    lowest = -sizes.constant if lookup.wraps else 0
    return bool(np.all((lowest <= indices.constant) & (indices.constant < sizes.constant)))


def _clamped(g: Builder, indices: Value, sizes: Value, lookup: _Lookup) -> Value:
    lowest = -sizes if lookup.wraps else 0 * sizes
    return g.Min(g.Max(indices, _cast_like(g, lowest, indices)), _cast_like(g, sizes - 1, indices))


def _report(g: Builder, indices: Value, sizes: Value) -> Value:
    first = g.reshape(sizes, [1, -1])
    return g.Concat(first, g.reshape(g.cast(indices, np.int64), [-1, g.dim(first, 1)]), axis=0)


def _cast_like(g: Builder, x: Value, like: Value) -> Value:
    return g.CastLike(x, like) if like.dtype == UNKNOWN else g.cast(x, like.dtype)


def _checked_on_host(g: Builder, op: Op, inputs: Sequence[Value], lookup: _Lookup) -> Value:
    """The indices, plus a zero that exists only once they have passed."""
    indices, table = inputs[lookup.indices], inputs[lookup.table]
    axis, passed = op.get(lookup.axis, 0), []
    for offset, column in _columns(g, indices) if op.kind.endswith("ND") else [(0, indices)]:
        size = g.Gather(g.Shape(table), g.reshape(g.Add(offset, g.constant(axis, np.int64)), [1]))
        if not lookup.wraps:
            column = g.Where(column < 0, column - g.CastLike(size, column), column)
        passed.append(_look_up_nothing(g, column, size, op.name))
    zero = g.reshape(g.Concat(*passed, g.constant(["0"]), axis=0), [])
    return indices + _cast_like(g, zero, indices)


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
