"""Restate a graph so that onnxruntime's CUDA provider leaves none of its nodes to the host."""

from collections.abc import Sequence

import numpy as np
import onnxruntime as ort

from onnxtrain.graph import ABSENT, Builder, Op, Value
from onnxtrain.graph.importer.trace import expand_function
from onnxtrain.graph.rewrite import rewrite
from onnxtrain.graph.schemas import BASE_OPSET, find_schema, type_name
from onnxtrain.runtime.ort.bounds import ops_within

# These have no kernel from opset 22 on.
_LEFT_BEHIND = ("Dropout", "Elu", "InstanceNormalization", "MaxPool", "Selu", "ThresholdedRelu")
# Before this release, and so in every build for CUDA 12, Equal and ReduceMax have none at 21.
_IS_OLD_RELEASE = tuple(map(int, ort.__version__.split(".")[:2])) < (1, 27)

# Up to this opset, operators have only gained types and attributes, but for these changes.
_NEWEST_COMPARED = 28
_CHANGED_AT = {
    "Attention": (24, 25),
    "BitShift": (28,),
    "DequantizeLinear": (23,),
    "Mod": (28,),
    "QuantizeLinear": (23,),
}


def for_cuda(g: Builder, outputs: Sequence[Value]) -> tuple[list[Value], int]:
    """Give equal outputs, and the opset to write them at.

    That is the oldest one that can hold them, because CUDA's kernels trail the CPU's.
    """
    needs_base = any(op.kind in _LEFT_BEHIND for op in ops_within(outputs))

    def restate(op: Op, inputs: tuple[Value, ...]) -> Sequence[Value] | None:
        g.node_name = op.name
        if op.kind == "ConvTranspose":
            return _evenly_padded(g, op, inputs)
        if op.kind == "ReduceMax" and _IS_OLD_RELEASE:
            return _at_arg_max(g, op, *inputs)
        if op.kind == "Equal" and _IS_OLD_RELEASE and op.input.dtype.kind in "fi":
            return [g.And(g.LessOrEqual(*inputs), g.GreaterOrEqual(*inputs))]
        # onnxruntime expands GroupNormalization too, but leaves its shapes for the host to compute.
        if op.kind == "GroupNormalization" or (needs_base and _oldest_opset(g, op) > BASE_OPSET):
            return expand_function(g, Op(op.kind, inputs, op.attributes, op.outputs))
        return None

    results = rewrite(g, outputs, replace=restate)
    g.node_name = ""
    return results, max((_oldest_opset(g, op) for op in ops_within(results)), default=BASE_OPSET)


def _evenly_padded(g: Builder, op: Op, inputs: tuple[Value, ...]) -> list[Value] | None:
    """Restate a ConvTranspose with equal pads at both ends, which are all that cuDNN takes."""
    before, after = np.reshape(op.get("pads", [0, 0]), (2, -1))
    if (before == after).all() or "output_shape" in op.attributes:
        return None
    # Where it stays below the stride, output_padding gives back what a larger pad would cut off.
    extra = np.asarray(op.get("output_padding", 0 * before))
    restored = extra + before - after
    fits = (restored >= 0) & (restored < op.get("strides", 1))
    pads = np.where(fits, before, np.minimum(before, after))
    extra = np.where(fits, restored, extra)
    layout = {**op.attributes, "pads": 2 * pads.tolist(), "output_padding": extra.tolist()}
    y = g.ConvTranspose(*inputs, **layout)
    if (axes := np.flatnonzero(~fits)).size:
        ends = np.where(after > pads, pads - after, np.iinfo(np.int64).max)
        y = g.Slice(y, (before - pads)[axes], ends[axes], axes + 2)
    return [y]


def _at_arg_max(g: Builder, op: Op, x: Value, axes: Value | None = None) -> list[Value] | None:
    """Restate a ReduceMax over one axis, such as that of a softmax."""
    if axes is None or axes.constant is None or axes.constant.size != 1 or x.dtype.kind != "f":
        return None
    axis = axes.constant.item()
    largest = g.GatherElements(x, g.ArgMax(x, axis=axis), axis=axis)
    return [largest if op["keepdims"] else g.Squeeze(largest, axes)]


def _oldest_opset(g: Builder, op: Op) -> int:
    """The oldest opset at which `op` is valid, and computes what it does at the builder's."""
    opset = g.opsets[""]
    if "::" in op.kind:
        return BASE_OPSET
    while BASE_OPSET < opset <= _NEWEST_COMPARED and _is_same_before(op, opset):
        opset -= 1
    return opset


def _is_same_before(op: Op, opset: int) -> bool:
    older, newer = find_schema(op.kind, opset - 1), find_schema(op.kind, opset)
    if older is None or newer is None:
        return False
    if newer.definition.since_version < opset:
        return True
    formals = (*older.definition.inputs, *older.definition.outputs)
    types = {name for formal in formals for name in formal.types}
    return (
        opset not in _CHANGED_AT.get(op.kind, ())
        and op.attributes.keys() <= older.attribute_types.keys()
        and all(x is ABSENT or type_name(x.dtype) in types for x in (*op.inputs, *op.outputs))
        and not (opset == 22 and _may_drop_a_window(op))
    )


def _may_drop_a_window(op: Op) -> bool:
    """Since opset 22, a pool's shape leaves out a window that would start in the last padding."""
    if not op.get("ceil_mode"):
        return False
    after = np.reshape(op.get("pads", [0, 0]), (2, -1))[1]
    return bool(np.any(after + op.get("strides", 1) > op["kernel_shape"]))
