"""Where quantized layers have their weights."""

from typing import NamedTuple

from onnxtrain.graph.values import Op, Value

QUANTIZE = ("QuantizeLinear", "com.microsoft::QuantizeLinear", "DynamicQuantizeLinear")
DEQUANTIZE = ("DequantizeLinear", "com.microsoft::DequantizeLinear")


class Layer(NamedTuple):
    """The float operator that a quantized one stands for, and the positions of its inputs."""

    twin: str
    kernel: int
    bias: int | None = None


LAYERS = {
    "ConvInteger": Layer("Conv", 1),
    "MatMulInteger": Layer("MatMul", 1),
    "QLinearConv": Layer("Conv", 3, 8),
    "QLinearMatMul": Layer("MatMul", 3),
    "com.microsoft::DynamicQuantizeMatMul": Layer("MatMul", 1, 4),
    "com.microsoft::GatherBlockQuantized": Layer("Gather", 0),
    "com.microsoft::MatMulBnb4": Layer("MatMul", 1),
    "com.microsoft::MatMulIntegerToFloat": Layer("MatMul", 1, 6),
    "com.microsoft::MatMulNBits": Layer("MatMul", 1, 5),
    "com.microsoft::QGemm": Layer("Gemm", 3, 6),
    "com.microsoft::QLinearConv": Layer("Conv", 3, 8),
}


def float_kind(op: Op) -> str:
    """The operator's kind, or for a quantized layer that of its float twin."""
    return LAYERS[op.kind].twin if op.kind in LAYERS else op.kind


def kernel_of(op: Op) -> Value:
    """The second factor of a product, quantized or not."""
    return op.inputs[LAYERS[op.kind].kernel if op.kind in LAYERS else 1]
