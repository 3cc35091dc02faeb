"""The operators that compute on quantized tensors.

Each has a formula: dequantize, a float operator, and quantize. A node stays the kernel that the
file names, and takes from its formula only its shapes and its gradient.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.importer.domains.quantized import blockwise, fused, linear
from onnxtrain.graph.importer.domains.quantized.codes import before_packing
from onnxtrain.graph.importer.domains.quantized.layers import DEQUANTIZE, QUANTIZE
from onnxtrain.graph.importer.domains.unhandled import accepted_inputs
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.graph.values import UNKNOWN, Value, look_past

FORMULAS: dict[str, Lowering] = linear.FORMULAS | blockwise.FORMULAS | fused.FORMULAS


def build_formula(
    g: Builder, kind: str, inputs: Sequence[Value], attributes: Mapping[str, Any]
) -> Sequence[Value]:
    """Write a quantized operator in standard ones. Floats may stand in for its unpacked codes."""
    formula = FORMULAS[kind]
    results = formula(g, *accepted_inputs(formula, inputs, attributes), **attributes)
    return [results] if isinstance(results, Value) else results or ()


def unrounded_probabilities(value: Value) -> Value:
    """The result of a Softmax or a Sigmoid, if `value` is that after rounding. Else `value`."""
    g, codes = value.builder, value.op.input if value.op and value.made_by(*DEQUANTIZE) else value
    if kernel := codes.made_by("com.microsoft::QLinearSigmoid", "com.microsoft::QLinearSoftmax"):
        (codes,) = build_formula(g, kernel.kind, kernel.inputs, kernel.attributes)
    if not value.made_by(*DEQUANTIZE) or (rounding := codes.made_by(*QUANTIZE)) is None:
        return value
    exact = unrounded_probabilities(rounding.input)
    return exact if look_past(exact, *RESHAPES).made_by("Sigmoid", "Softmax") else value


def _kernel(kind: str, g: Builder, *inputs: Value, **attributes: Any) -> Sequence[Value]:
    """The node itself with its types as the formula tells them, if it can."""
    operands = [g.cast(x, np.float32) if x.dtype == np.float64 else x for x in inputs]
    if any(before_packing(x) is not None for x in operands):
        # A byte cannot carry a gradient for each of the codes in it.
        return build_formula(g, kind, operands, attributes)
    like = build_formula(g, kind, operands, attributes)
    return () if like[0].dtype == UNKNOWN else g.typed(kind, operands, attributes, like)


#: ONNX infers the types of its own operators.
LOWERINGS: dict[str, Lowering] = {
    kind: functools.partial(_kernel, kind) for kind in FORMULAS if "::" in kind
}
