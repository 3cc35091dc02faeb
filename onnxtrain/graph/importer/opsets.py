"""Build an operator of an older opset in its present form.

`onnx.version_converter` works on whole serialized models, drops their local functions and changes
the results of some operators. Here each operator is converted alone, with its shapes at hand.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from onnxtrain.graph.builder import Builder, Operand
from onnxtrain.graph.scatter import scatter_nd
from onnxtrain.graph.values import ABSENT, Value

OLDEST_OPSET = 7

_REDUCTIONS = ("L1", "L2", "LogSum", "LogSumExp", "Max", "Mean", "Min", "Prod", "SumSquare")

# From this opset on, these attributes are inputs.
_BECAME_INPUTS: dict[str, tuple[int, tuple[str, ...]]] = {
    "Clip": (11, ("min", "max")),
    "Pad": (11, ("pads", "value")),
    "ReduceSum": (13, ("axes",)),
    "Slice": (10, ("starts", "ends", "axes")),
    "Split": (13, ("split",)),
    "Squeeze": (13, ("axes",)),
    "Unsqueeze": (13, ("axes",)),
    "Upsample": (9, ("scales",)),
    **{f"Reduce{name}": (18, ("axes",)) for name in _REDUCTIONS},
}


def build_upgraded(
    g: Builder,
    kind: str,
    version: int,
    n_outputs: int,
    values: list[Value],
    attributes: dict[str, Any],
) -> tuple[Value, ...]:
    """Add operator `kind` with the meaning that it has at opset `version`."""
    inputs: list[Operand] = list(_inferable(g, kind, values, attributes))
    since, moved = _BECAME_INPUTS.get(kind, (0, ()))
    if version < since:
        inputs += [attributes.pop(name, None) for name in moved]
    if kind == "Split" and all(x is None or x is ABSENT for x in inputs[1:]):
        attributes.setdefault("num_outputs", n_outputs)
    since, convert = _CHANGED.get(kind, (0, None))
    if convert and version < since:
        return convert(g, kind, n_outputs, inputs, attributes)
    return g.multi(kind, n_outputs, *inputs, **attributes)


def _inferable(
    g: Builder, kind: str, inputs: list[Value], attributes: dict[str, Any]
) -> list[Value]:
    """Restate inputs that onnxruntime's kernels take and ONNX's shape inference rejects."""
    if kind == "Range":
        return [g.reshape(x, []) if x.shape else x for x in inputs]
    if len(inputs) == 4 and (last := inputs[3]) is not ABSENT:
        if kind == "Pad":
            return [*inputs[:3], g.cast(last, np.int64)]
        count = len(attributes.get("axes") or inputs[0].shape or ())
        if kind == "Resize" and last.static_shape is None and count:
            return [*inputs[:3], g.reshape(last, [count])]
    return inputs


_Converter = Callable[[Builder, str, int, list[Any], dict[str, Any]], tuple[Value, ...]]


def _softmax(
    g: Builder, kind: str, n: int, inputs: list[Any], attributes: dict[str, Any]
) -> tuple[Value, ...]:
    """It used to work on all the axes from `axis` on, taken together."""
    x, axis = inputs[0], attributes.get("axis", 1)
    if axis == -1 or (x.shape is not None and all(size == 1 for size in x.shape[axis:][1:])):
        return (g.op(kind, x, axis=axis),)
    return (g.reshape_like(g.op(kind, g.Flatten(x, axis=axis), axis=-1), x),)


def _resize(
    g: Builder, kind: str, n: int, inputs: list[Any], attributes: dict[str, Any]
) -> tuple[Value, ...]:
    x, scales = inputs
    if not isinstance(scales, Value):
        scales = g.constant(scales, np.float32)
    mode = attributes.get("mode", "nearest").replace("bilinear", "linear")

    def resize(x: Value, scales: Value, rounding: str) -> Value:
        if scales.constant is not None and (scales.constant == 1).all():
            return x
        placement = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": rounding}
        return g.Resize(x, None, scales, mode=mode, **placement)

    if kind == "Upsample" or mode != "nearest":
        return (resize(x, scales, "floor"),)
    # Positions used to round up on the axes that shrink, and down on the others.
    return (resize(resize(x, g.Min(scales, 1), "ceil"), g.Max(scales, 1), "floor"),)


def _mean_variance_normalization(
    g: Builder, kind: str, n: int, inputs: list[Any], attributes: dict[str, Any]
) -> tuple[Value, ...]:
    """It used to have two flags in place of the axes."""
    x, axes = inputs[0], [0, 1, 2, 3] if attributes.get("across_channels") else [0, 2, 3]
    if attributes.get("normalize_variance", 1):
        return (g.op(kind, x, axes=axes),)
    return (x - g.ReduceMean(x, axes),)


def _group_normalization(
    g: Builder, kind: str, n: int, inputs: list[Any], attributes: dict[str, Any]
) -> tuple[Value, ...]:
    """Scale and bias used to hold one number for each group, not for each channel."""
    x, groups = inputs[0], attributes["num_groups"]
    channels = g.sizes([g.dim(x, 1)])
    spread = g.sizes([groups, channels / groups])
    scale, bias = (g.reshape(g.Expand(g.reshape(p, [-1, 1]), spread), [-1]) for p in inputs[1:])
    return g.multi(kind, n, x, scale, bias, **attributes)


def _batch_normalization(
    g: Builder, kind: str, n: int, inputs: list[Any], attributes: dict[str, Any]
) -> tuple[Value, ...]:
    if n > 1:
        raise ValueError("BatchNormalization with training outputs needs opset 14 or later")
    if attributes.pop("spatial", 1) or inputs[1].rank == 1:
        return g.multi(kind, n, *inputs, **attributes)
    x, scale, bias, mean, variance = inputs
    return ((x - mean) / g.Sqrt(variance + attributes.get("epsilon", 1e-5)) * scale + bias,)


def _conv_transpose(
    g: Builder, kind: str, n: int, inputs: list[Any], attributes: dict[str, Any]
) -> tuple[Value, ...]:
    """Spell out SAME padding, to which ONNX's inference adds `output_padding` a second time."""
    mode, extra = attributes.get("auto_pad", ""), attributes.get("output_padding", ())
    kernel = attributes.get("kernel_shape") or (inputs[1].shape or ())[2:]
    known = kernel and all(isinstance(size, int) for size in kernel)
    if mode.startswith("SAME") and any(extra) and known and "output_shape" not in attributes:
        span = (np.array(kernel) - 1) * attributes.get("dilations", 1) + 1
        total = np.maximum(span + extra - attributes.get("strides", 1), 0)
        before = (total + (attributes.pop("auto_pad") == "SAME_LOWER")) // 2
        attributes["pads"] = np.concatenate([before, total - before]).tolist()
    return g.multi(kind, n, *inputs, **attributes)


def _scatter_nd(
    g: Builder, kind: str, n: int, inputs: list[Any], attributes: dict[str, Any]
) -> tuple[Value, ...]:
    """Only a reduction may repeat an index, and repeats are what onnxruntime gets wrong."""
    if (reduction := attributes.get("reduction", "none")) == "none":
        return g.multi(kind, n, *inputs)
    x, indices, updates = inputs
    return (scatter_nd(g, x, indices, updates, reduction),)


def _non_zero(
    g: Builder, kind: str, n: int, inputs: list[Any], attributes: dict[str, Any]
) -> tuple[Value, ...]:
    """Before Range existed, exporters counted by listing where a vector of ones is not zero."""
    x, filled = inputs[0], inputs[0].made_by("ConstantOfShape")
    content = filled.get("value", 0) if filled else x.constant
    if len(x.shape or ()) != 1 or content is None or not np.all(content):
        return g.multi(kind, n, x)
    return (g.Unsqueeze(g.Range(0, g.Gather(g.Shape(x), 0), 1), [0]),)


def _edit(change: Callable[[list[Any], dict[str, Any]], object], kind: str = "") -> _Converter:
    def convert(
        g: Builder, old: str, n: int, inputs: list[Any], attributes: dict[str, Any]
    ) -> tuple[Value, ...]:
        change(inputs, attributes)
        return g.multi(kind or old, n, *inputs, **attributes)

    return convert


_CHANGED: dict[str, tuple[int, _Converter | None]] = {
    "BatchNormalization": (14, _batch_normalization),
    "ConvTranspose": (99, _conv_transpose),
    "DFT": (20, _edit(lambda i, a: i.extend([None] * (2 - len(i)) + [a.pop("axis", 1)]))),
    "Dropout": (12, _edit(lambda i, a: i.append(a.pop("ratio", 0.5)))),
    "GridSample": (
        20,
        _edit(lambda i, a: a.update(mode=a.get("mode", "linear").removeprefix("bi"))),
    ),
    "GroupNormalization": (21, _group_normalization),
    "Hardmax": (13, _softmax),
    "LogSoftmax": (13, _softmax),
    "MeanVarianceNormalization": (9, _mean_variance_normalization),
    "NonZero": (11, _non_zero),
    "Resize": (11, _resize),
    "RoiAlign": (
        16,
        _edit(lambda i, a: a.update(coordinate_transformation_mode="output_half_pixel")),
    ),
    "Scatter": (99, _edit(lambda i, a: None, "ScatterElements")),
    "ScatterND": (99, _scatter_nd),
    "Softmax": (13, _softmax),
    "TopK": (10, _edit(lambda i, a: i.append([a.pop("k")]))),
    "Upsample": (99, _resize),
}
