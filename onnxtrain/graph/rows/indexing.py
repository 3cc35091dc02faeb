"""Recognize indices by which each row picks from itself, as in ``x[arange(n), i]``."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from onnxtrain.graph.rows.states import RowAxis, State
from onnxtrain.graph.values import Array, Op, Value, is_float

_KEEP_NUMBERS = frozenset({
    "Add", "Cast", "Concat", "Expand", "Flatten", "Identity", "Reshape", "Squeeze", "Tile",
    "Transpose", "Unsqueeze",
})  # fmt: skip


def numbering(op: Op, x: Value, n_rows: int) -> State | None:
    """Describe stored indices that number the rows of a fixed batch: 0, step, 2·step and so on."""
    stored = x.constant
    if op.kind not in ("Add", "Concat") or stored is None or stored.dtype.kind != "i":
        return None
    for axis in (axis for axis, size in enumerate(stored.shape) if size == n_rows > 1):
        steps = np.diff(stored, axis=axis)
        if (step := int(steps.flat[0])) > 0 and (steps == step).all():
            return State(RowAxis(axis), step=step)
    return None


def step_after(op: Op, given: Sequence[State]) -> int | None:
    """Find the result's step, if an input numbers the rows. None if that is used as data."""
    if not (steps := [state.step for state in given if state.step]):
        return 0
    if len(steps) > 1 or is_float(op.output.dtype) or (op.kind == "Concat" and not given[0].step):
        return None
    if op.kind == "Mul":
        factors = [x.constant for x in op.inputs if x.constant is not None and x.constant.size == 1]
        return steps[0] * int(factors[0].item()) if factors else None
    return steps[0] if op.kind in _KEEP_NUMBERS else None


def own_rows(op: Op, given: Sequence[State], n_rows: int) -> RowAxis | None:
    """Find the result's rows, if `op` indexes the axis of rows and each row takes only its own."""
    if op.kind not in ("Gather", "GatherND", "ScatterND") or not op.input.shape:
        return None
    data, indices = given[:2]
    along = op["axis"] % op.input.rank if op.kind == "Gather" else 0
    size, scatters = op.input.dims[along], op.kind == "ScatterND"
    indexed = data.rows == RowAxis(along) or (scatters and data.rows is None)
    if not indexed or op.get("batch_dims") or isinstance(size, str) or size < n_rows:
        return None
    rows = indices.rows if indices.step * n_rows == size else None
    if (known := op.inputs[1].constant) is not None:
        owners = (known if op.kind == "Gather" else known[..., 0]) % size // (size // n_rows)
        rows = next((RowAxis(a) for a in range(owners.ndim) if _numbers(owners, a, n_rows)), None)
    if scatters:
        return RowAxis(0) if rows and given[2].rows in (rows, None) else None
    return rows and replace(rows, axis=along + rows.axis)


def _numbers(owners: Array, axis: int, n_rows: int) -> bool:
    rows = np.moveaxis(owners, axis, -1)
    return rows.shape[-1] == n_rows and bool((rows == np.arange(n_rows)).all())
