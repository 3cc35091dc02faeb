"""Find which axis of a tensor holds the features or classes, and which hold positions."""

from onnxtrain.graph import Op, Value
from onnxtrain.graph.rows.axes import AXIS_RULES

_CHANNELS_FIRST = (
    "Conv", "ConvTranspose", "AveragePool", "MaxPool", "BatchNormalization",
    "InstanceNormalization", "GroupNormalization",
)  # fmt: skip


def channel_axis(value: Value) -> int | None:
    """Follow the channels of the last layer to `value`, as far as the graph shows them."""
    path: list[tuple[Op, int]] = []
    while (op := value.op) is not None and value.shape is not None:
        if (axis := _layers_axis(op)) is not None:
            return _followed(axis, path[::-1])
        ranks = {i: x.rank for i, x in enumerate(op.inputs) if x.op and x.shape is not None}
        if not ranks:
            break
        path.append((op, index := max(ranks, key=ranks.__getitem__)))
        value = op.inputs[index]
    return None


def likely_class_axis(scores: Value) -> int | None:
    """Tell whether plain scores have their classes ahead of the positions (1) or last (-1)."""
    if scores.shape is None or scores.rank < 3:
        return None
    # Only the number of positions can be left free.
    fixed = [axis for axis in (1, -1) if isinstance(scores.dims[axis], int)]
    if len(fixed) == 1:
        return fixed[0]
    return {1: 1, scores.rank - 1: -1}.get(channel_axis(scores) or 0)


def _layers_axis(op: Op) -> int | None:
    if op.kind in _CHANNELS_FIRST:
        return 1
    # A matrix on the left of a batch may mix its positions as well as its channels.
    dense = op.kind == "MatMul" and len(op.input.shape or ()) == op.output.rank
    return op.output.rank - 1 if dense or op.kind == "LayerNormalization" else None


def _followed(axis: int, path: list[tuple[Op, int]]) -> int | None:
    for op, index in path:
        rule = AXIS_RULES.get(op.kind)
        if not isinstance(moved := rule and rule(op, index, axis), int):
            return None
        axis = moved
    return axis
