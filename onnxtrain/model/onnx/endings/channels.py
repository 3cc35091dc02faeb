"""Find which axis of a tensor holds the features or classes, and which hold positions."""

from onnxtrain.graph import Op, Value, ops_behind
from onnxtrain.graph.importer.domains.quantized.layers import float_kind, kernel_of
from onnxtrain.graph.rows.axes import AXIS_RULES

_CONVOLUTIONS = ("Conv", "ConvTranspose", "com.microsoft::FusedConv")
_CHANNELS_FIRST = (
    "AveragePool", "MaxPool", "GlobalAveragePool", "GlobalMaxPool", "BatchNormalization",
    "InstanceNormalization", "GroupNormalization",
)  # fmt: skip
_FROM_AXIS_ON = ("LayerNormalization", "RMSNormalization")
# These may work along the channels, but leave them on their axis.
_IN_PLACE = (
    *_CHANNELS_FIRST, *_FROM_AXIS_ON, "Concat", "LogSoftmax", "LpNormalization", "Pad", "Slice",
    "Softmax", "Split",
)  # fmt: skip


def likely_channel_axis(value: Value, rows: int = 0) -> int | None:
    """Tell whether the channels lie ahead of the positions (1) or last (-1), if the graph shows it.

    `rows` is the axis that holds the rows.
    """
    axes = [axis for axis in range(len(value.shape or ())) if axis != rows]
    if len(axes) < 2:
        return None
    ends = {axes[0]: 1, axes[-1]: -1}
    # Only the number of positions can be left free.
    fixed, found = {axis for axis in ends if isinstance(value.dims[axis], int)}, _shown_axes(value)
    if len(fixed) == 1:
        found = found & fixed if found else fixed
    return ends.get(found.pop()) if len(found) == 1 else None


def _shown_axes(value: Value) -> set[int]:
    """Follow the channels of the last layer on each branch, and of what normalizes or pools it."""
    shown: dict[Value, set[int]] = {}
    for op in ops_behind([value]):
        if op.outputs[0].shape is None:
            continue
        if (axis := _layers_axis(op)) is not None:
            axes = {axis}
        else:
            axes = _implied_axes(op) | _followed(op, shown)
        shown |= dict.fromkeys(op.outputs, axes)
    return shown.get(value, set())


def _layers_axis(op: Op) -> int | None:
    if float_kind(op) in _CONVOLUTIONS:
        return op.output.rank - 1 if op.get("channels_last") else 1
    # A matrix on the left of a batch may mix its positions as well as its channels.
    dense = float_kind(op) == "MatMul" and (
        "K" in op.attributes or len(kernel_of(op).shape or ()) == 2
    )
    table = op.kind == "Gather" and op.input.op is None and len(op.input.shape or ()) == 2
    return op.output.rank - 1 if dense or (table and not op["axis"]) else None


def _implied_axes(op: Op) -> set[int]:
    # PyTorch writes a GroupNorm as an InstanceNormalization between two Reshapes.
    grouped = op.kind == "Reshape" and op.input.made_by("InstanceNormalization")
    if op.kind in _CHANNELS_FIRST or grouped:
        return {1}
    last = op.outputs[0].rank - 1
    return {last} if op.kind in _FROM_AXIS_ON and op["axis"] in (-1, last) else set()


def _followed(op: Op, shown: dict[Value, set[int]]) -> set[int]:
    inputs = [(index, x) for index, x in enumerate(op.inputs) if shown.get(x)]
    if op.kind in _IN_PLACE:
        return {
            axis for index, x in inputs if not index or op.kind == "Concat" for axis in shown[x]
        }
    if (rule := AXIS_RULES.get(op.kind)) is None:
        return set()
    # A gate or a mask that is broadcast says less than what it multiplies.
    whole = [(index, x) for index, x in inputs if x.shape == op.outputs[0].shape]
    moved = (rule(op, index, axis) for index, x in whole or inputs for axis in shown[x])
    return {axis for axis in moved if isinstance(axis, int)}
