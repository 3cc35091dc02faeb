"""A rough cost model. It reads only shapes, so that choices made from it are reproducible."""

import math
from collections.abc import Iterable

from onnxtrain.graph.importer.domains.quantized.layers import float_kind, kernel_of
from onnxtrain.graph.values import Op, Value, ops_behind, typical

_PER_NODE = 1e-6
_PER_ELEMENT = 0.3e-9
_PER_PRODUCT = 0.03e-9
_FREE = frozenset({"Identity", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})


def estimate_seconds(outputs: Iterable[Value]) -> float:
    """About how long one core takes to compute `outputs`, at their `typical` sizes."""
    return sum(_seconds(op) for op in ops_behind(outputs))


def count_products(outputs: Iterable[Value]) -> float:
    """How many multiplications the matrix products and convolutions behind `outputs` take."""
    return sum(map(_products, ops_behind(outputs)))


def size_of(value: Value) -> int:
    return math.prod(map(typical, value.shape or ()))


def bytes_of(values: Iterable[Value]) -> int:
    return sum(size_of(x) * x.dtype.itemsize for x in values)


def _seconds(op: Op) -> float:
    if op.kind in _FREE:
        return _PER_NODE
    if op.bodies:
        repeats = op.inputs[-1].shape[0] if op.kind == "Scan" and op.inputs[-1].shape else 1
        once = sum(_seconds(inner) for body in op.bodies for inner in body.ops)
        return once * typical(repeats)
    elements = max(size_of(value) for value in op.outputs)
    if op.kind.startswith("Reduce"):
        elements = size_of(op.input)
    return _PER_NODE + _PER_ELEMENT * elements + _PER_PRODUCT * _products(op)


def _products(op: Op) -> float:
    kind = float_kind(op)
    if kind not in ("Gemm", "MatMul", "Conv", "ConvTranspose") or not kernel_of(op).shape:
        return 0
    a, b = op.input, kernel_of(op)
    if "K" in op.attributes:  # The weights are packed.
        return size_of(op.output) * float(op["K" if op.get("transB", 1) else "N"])
    if kind == "Gemm":
        return math.sqrt(size_of(a) * size_of(b) * size_of(op.output))
    if kind == "MatMul":
        return size_of(op.output) * typical(b.dims[-min(2, b.rank)])
    return size_of(op.output if kind == "Conv" else a) * size_of(b) / max(typical(b.dims[0]), 1)
