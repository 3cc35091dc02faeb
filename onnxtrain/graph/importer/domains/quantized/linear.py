"""The formulas of operators whose codes have a scale for the tensor, or for each channel."""

from collections.abc import Callable, Sequence
from typing import Any

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.control import move_axis
from onnxtrain.graph.importer.domains.quantized.codes import centered, dequantize, scaled
from onnxtrain.graph.importer.domains.unhandled import unhandled
from onnxtrain.graph.importer.opsets import build_upgraded
from onnxtrain.graph.schemas import to_dtype
from onnxtrain.graph.values import ABSENT, Value

FORMULAS: dict[str, Lowering] = {}


def _formula(standard: str = "", microsoft: str = "") -> Callable[[Lowering], Lowering]:
    def register(formula: Lowering) -> Lowering:
        kinds = [*standard.split(), *(f"com.microsoft::{name}" for name in microsoft.split())]
        FORMULAS.update(dict.fromkeys(kinds, formula))
        return formula

    return register


def _result(g: Builder, y: Value, inputs: Sequence[Value], start: int) -> Value:
    """Quantize by the inputs from `start` on. Without a zero point, the type is the first one's."""
    scale, zero = (*inputs, ABSENT)[start : start + 2]
    if zero is ABSENT and inputs[0].dtype.kind in "iu":
        zero = g.constant(0, inputs[0].dtype)
    return g.QuantizeLinear(y, scale, zero)


def _operand(g: Builder, inputs: Sequence[Value], start: int, axis: int = 1) -> Value:
    """Dequantize the tensor whose codes, scale and zero point are the inputs from `start` on."""
    codes, scale, zero = inputs[start : start + 3]
    return dequantize(g, codes, scale, zero, axis)


def _float(g: Builder, kind: str, *inputs: Value, **attributes: Any) -> Value:
    """Add a standard operator that must know every one of these attributes."""
    schema = g.schema(kind)
    for name in attributes:
        if schema is None or name not in schema.attribute_types:
            raise unhandled(f"attribute {name}")
    return g.op(kind, *inputs, **attributes)


def _in_layout(g: Builder, layer: Callable[[Value], Value], x: Value, channels_last: int) -> Value:
    return move_axis(g, layer(move_axis(g, x, -1, 1)), 1, -1) if channels_last else layer(x)


def _plus(y: Value, bias: Value) -> Value:
    return y if bias is ABSENT else y + bias


@_formula("QuantizeLinear", "QuantizeLinear")
def _quantize_linear(g: Builder, *inputs: Value, **attributes: Any) -> Value:
    return _float(g, "QuantizeLinear", *inputs, **attributes)


@_formula("DequantizeLinear", "DequantizeLinear")
def _dequantize_linear(
    g: Builder,
    x: Value,
    scale: Value,
    zero: Value = ABSENT,
    *,
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
) -> Value:
    y = scaled(g, x, scale, zero, axis, block_size)
    return g.cast(y, to_dtype(output_dtype)) if output_dtype else y


# Products of integers, whose scales are applied by later nodes


@_formula("MatMulInteger")
def _matmul_integer(
    g: Builder, a: Value, b: Value, a_zero: Value = ABSENT, b_zero: Value = ABSENT
) -> Value:
    return centered(g, a, a_zero, -2) @ centered(g, b, b_zero, -1)


@_formula("ConvInteger")
def _conv_integer(
    g: Builder, x: Value, w: Value, x_zero: Value = ABSENT, w_zero: Value = ABSENT, **window: Any
) -> Value:
    return g.Conv(centered(g, x, x_zero), centered(g, w, w_zero, 0), **window)


# Products that give floats


@_formula(microsoft="MatMulIntegerToFloat")
def _matmul_integer_to_float(
    g: Builder,
    a: Value,
    b: Value,
    a_scale: Value,
    b_scale: Value,
    a_zero: Value = ABSENT,
    b_zero: Value = ABSENT,
    bias: Value = ABSENT,
) -> Value:
    product = dequantize(g, a, a_scale, a_zero, -2) @ dequantize(g, b, b_scale, b_zero, -1)
    return _plus(product, bias)


@_formula(microsoft="DynamicQuantizeMatMul")
def _dynamic_matmul(
    g: Builder, a: Value, b: Value, scale: Value, zero: Value = ABSENT, bias: Value = ABSENT
) -> Value:
    rounded = g.DequantizeLinear(*g.multi("DynamicQuantizeLinear", 3, a))
    return _plus(rounded @ dequantize(g, b, scale, zero, -1), bias)


# Operators from codes to codes


@_formula("QLinearMatMul")
def _matmul(g: Builder, *inputs: Value) -> Value:
    return _result(g, _operand(g, inputs, 0, -2) @ _operand(g, inputs, 3, -1), inputs, 6)


@_formula("QLinearConv", "QLinearConv")
def _conv(g: Builder, *inputs: Value, channels_last: int = 0, **window: Any) -> Value:
    w, bias = _operand(g, inputs, 3, 0), _bias(g, inputs, 8)
    x = _operand(g, inputs, 0)
    y = _in_layout(g, lambda x: _float(g, "Conv", x, w, bias, **window), x, channels_last)
    return _result(g, y, inputs, 6)


@_formula(microsoft="QGemm")
def _gemm(
    g: Builder, *inputs: Value, alpha: float = 1.0, transA: int = 0, transB: int = 0
) -> Value:
    a, b = _operand(g, inputs, 0), _operand(g, inputs, 3, 1 - transB)
    y = g.Gemm(a, b, _bias(g, inputs, 6), alpha=alpha, beta=alpha, transA=transA, transB=transB)
    return y if len(inputs) < 8 or inputs[7] is ABSENT else _result(g, y, inputs, 7)


def _bias(g: Builder, inputs: Sequence[Value], index: int) -> Value:
    """A product's bias is counted in the product of its factors' scales."""
    if len(inputs) <= index or inputs[index] is ABSENT:
        return ABSENT
    return scaled(g, inputs[index], inputs[1] * inputs[4], axis=-1)


@_formula(microsoft="QLinearAdd")
def _add(g: Builder, *inputs: Value) -> Value:
    return _result(g, _operand(g, inputs, 0) + _operand(g, inputs, 3), inputs, 6)


@_formula(microsoft="QLinearMul")
def _mul(g: Builder, *inputs: Value) -> Value:
    return _result(g, _operand(g, inputs, 0) * _operand(g, inputs, 3), inputs, 6)


@_formula(microsoft="QLinearWhere")
def _where(g: Builder, condition: Value, *inputs: Value) -> Value:
    return _result(g, g.Where(condition, _operand(g, inputs, 0), _operand(g, inputs, 3)), inputs, 6)


@_formula(microsoft="QLinearConcat")
def _concat(g: Builder, scale: Value, zero: Value, *inputs: Value, axis: int) -> Value:
    parts = (_operand(g, inputs, start) for start in range(0, len(inputs), 3))
    return g.QuantizeLinear(g.Concat(*parts, axis=axis), scale, zero)


@_formula(microsoft="QLinearSigmoid")
def _sigmoid(g: Builder, *inputs: Value) -> Value:
    return _result(g, g.Sigmoid(_operand(g, inputs, 0)), inputs, 3)


@_formula(microsoft="QLinearLeakyRelu")
def _leaky_relu(g: Builder, *inputs: Value, alpha: float = 0.01) -> Value:
    return _result(g, g.LeakyRelu(_operand(g, inputs, 0), alpha=alpha), inputs, 3)


@_formula(microsoft="QLinearSoftmax")
def _softmax(g: Builder, *inputs: Value, opset: int, axis: int = -1) -> Value:
    (y,) = build_upgraded(g, "Softmax", opset, 1, [_operand(g, inputs, 0)], {"axis": axis})
    return _result(g, y, inputs, 3)


@_formula(microsoft="QLinearAveragePool")
def _average_pool(g: Builder, *inputs: Value, channels_last: int = 0, **window: Any) -> Value:
    x = _operand(g, inputs, 0)
    y = _in_layout(g, lambda x: _float(g, "AveragePool", x, **window), x, channels_last)
    return _result(g, y, inputs, 3)


@_formula(microsoft="QLinearGlobalAveragePool")
def _global_average_pool(g: Builder, *inputs: Value, channels_last: int = 0) -> Value:
    y = _in_layout(g, g.GlobalAveragePool, _operand(g, inputs, 0), channels_last)
    return _result(g, y, inputs, 3)


@_formula(microsoft="NhwcMaxPool")
def _max_pool(g: Builder, x: Value, **window: Any) -> Value:
    return _in_layout(g, lambda x: _float(g, "MaxPool", x, **window), x, channels_last=1)
