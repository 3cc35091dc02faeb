"""Follow rows that share their axis with others, through reshapes, joins and cuts."""

import math
from collections.abc import Sequence

import numpy as np

from onnxtrain.graph.rows.states import RowAxis, State
from onnxtrain.graph.values import Op, Value


def reshaped(op: Op, rows: RowAxis, n_rows: int) -> RowAxis | None:
    """Find the rows in a reshape's result, unless it spreads them over several axes."""
    ahead, after = list((op.input.shape or ["?"] * rows.axis)[: rows.axis]), op.output.shape
    if after is None:
        return rows if rows == RowAxis(0) else None
    outer = rows.outer * math.prod(size for size in ahead if isinstance(size, int))
    unknown = [size for size in ahead if isinstance(size, str)]
    for axis, size in enumerate(after):
        if size in unknown:
            unknown.remove(str(size))
        elif isinstance(size, str):
            return RowAxis(axis) if outer == 1 and not unknown else None
        elif size and outer % size == 0:
            outer //= size
        else:
            fits = not unknown and size % (outer * n_rows) == 0
            return RowAxis(axis, outer) if fits else None
    return None


def in_blocks(op: Op, given: Sequence[State], n_rows: int) -> list[RowAxis] | None:
    """Follow whole batches that are joined or cut apart along the rows, as in a siamese network."""
    if op.kind not in ("Concat", "Slice", "Split", "Tile") or not (rows := given[0].rows):
        return None
    axis, sizes = rows.axis, [_size(y, rows.axis) for y in op.outputs]
    block = _size(op.input, axis) // rows.outer
    if not block or sizes == [_size(op.input, axis)] or any(not n or n % block for n in sizes):
        return None
    if op.kind == "Concat":
        pairs = zip(op.inputs, given, strict=True)
        if any(s.rows != RowAxis(axis, _size(x, axis) // block) or s.step for x, s in pairs):
            return None
    if op.kind == "Slice" and not _starts_at_a_block(op, axis, block):
        return None
    return [RowAxis(axis, size // block) for size in sizes]


def _size(x: Value, axis: int) -> int:
    return size if x.shape and isinstance(size := x.shape[axis], int) else 0


def _starts_at_a_block(op: Op, axis: int, block: int) -> bool:
    starts, _, axes, steps = (*(x.constant for x in op.inputs[1:]), None, None)[:4]
    if starts is None or (op.optional(4) is not None and (steps is None or (steps != 1).any())):
        return False
    listed = np.arange(starts.size) if axes is None else axes % op.input.rank
    return not (starts[listed == axis] % block).any()
