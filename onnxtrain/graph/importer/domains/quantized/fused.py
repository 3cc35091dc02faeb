"""The formulas of quantized attention, embeddings and LSTMs, from those of their float twins."""

from collections.abc import Sequence
from typing import Any

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.control import swap_last_axes
from onnxtrain.graph.importer.domains import attention, layers
from onnxtrain.graph.importer.domains.quantized.codes import dequantize, scaled
from onnxtrain.graph.importer.domains.unhandled import accepted_inputs
from onnxtrain.graph.values import ABSENT, Value


def _twin(g: Builder, formula: Lowering, *inputs: Value, **attributes: Any) -> Sequence[Value]:
    results = formula(g, *accepted_inputs(formula, inputs, attributes), **attributes)
    return [results] if isinstance(results, Value) else (results or ())[:2]


def _attention(
    g: Builder,
    x: Value,
    w: Value,
    bias: Value,
    x_scale: Value,
    w_scale: Value,
    mask: Value = ABSENT,
    x_zero: Value = ABSENT,
    w_zero: Value = ABSENT,
    past: Value = ABSENT,
    /,
    **attributes: Any,
) -> Sequence[Value]:
    x, w = dequantize(g, x, x_scale, x_zero), dequantize(g, w, w_scale, w_zero)
    formula = attention.LOWERINGS["com.microsoft::Attention"]
    return _twin(g, formula, x, w, bias, mask, past, **attributes)


def _embedding(g: Builder, *inputs: Value, epsilon: float = 1e-12) -> Sequence[Value]:
    ids, mask = inputs[:2], inputs[7]
    stored = zip(inputs[2:7], inputs[8:13], inputs[13:18], strict=True)
    weights = (x if x is ABSENT else dequantize(g, x, scale, zero) for x, scale, zero in stored)
    formula = layers.LOWERINGS["com.microsoft::EmbedLayerNormalization"]
    return _twin(g, formula, *ids, *weights, mask, epsilon=epsilon)


def _lstm(
    g: Builder, x: Value, w: Value, r: Value, *inputs: Value, **options: Any
) -> Sequence[Value]:
    """The kernel also rounds `x` and each state, which a gradient passes straight through."""

    def weights(codes: Value, *settings: Value) -> Value:
        by_column = (g.reshape(each, [g.dim(codes, 0), 1, -1]) for each in settings)
        return swap_last_axes(g, scaled(g, codes, next(by_column), next(by_column)))

    w, r = weights(w, *inputs[5:7]), weights(r, *inputs[7:9])
    return g.multi("LSTM", 3, x, w, r, *inputs[:5], **options)


FORMULAS: dict[str, Lowering] = {
    "com.microsoft::DynamicQuantizeLSTM": _lstm,
    "com.microsoft::QAttention": _attention,
    "com.microsoft::QEmbedLayerNormalization": _embedding,
}
