"""onnxruntime's fused products, activations and normalizations."""

from collections.abc import Callable, Sequence

import numpy as np

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.control import swap_last_axes
from onnxtrain.graph.importer.domains.heads import positions
from onnxtrain.graph.importer.domains.unhandled import unhandled
from onnxtrain.graph.values import ABSENT, Value

# The attributes of each activation that a layer may end in, in the order in which it lists them.
_ACTIVATIONS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(["HardSwish", "Relu", "Sigmoid", "Softplus", "Softsign", "Tanh"], ()),
    **dict.fromkeys(["Celu", "Elu", "LeakyRelu", "ThresholdedRelu"], ("alpha",)),
    **dict.fromkeys(["HardSigmoid", "ParametricSoftplus", "ScaledTanh"], ("alpha", "beta")),
    "Clip": ("min", "max"),
    "Selu": ("alpha", "gamma"),
}
#: The activations that ONNX has dropped, or whose attributes have become inputs.
OLD_ACTIVATIONS: dict[str, Callable[..., Value]] = {
    "ParametricSoftplus": lambda g, x, alpha, beta: alpha * g.Softplus(beta * x),
    "ScaledTanh": lambda g, x, alpha, beta: alpha * g.Tanh(beta * x),
}


def _activate(g: Builder, x: Value, activation: str, settings: Sequence[float | None]) -> Value:
    if not activation:
        return x
    if activation not in _ACTIVATIONS:
        raise unhandled(f"attribute activation={activation!r}")
    if activation == "Clip":
        return g.Clip(x, *settings)
    named = dict(zip(_ACTIVATIONS[activation], settings, strict=False))
    if activation in OLD_ACTIVATIONS:
        return OLD_ACTIVATIONS[activation](g, x, **named)
    return g.op(activation, x, **named)


def _matmul(
    g: Builder,
    a: Value,
    b: Value,
    /,
    *,
    alpha: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    transBatchA: int = 0,
    transBatchB: int = 0,
) -> Value:
    def arranged(x: Value, batch_moved: int, transposed: int) -> Value:
        if batch_moved:
            x = g.Transpose(x, perm=[*range(1, x.rank - 1), 0, x.rank - 1])
        return swap_last_axes(g, x) if transposed and x.rank > 1 else x

    return (arranged(a, transBatchA, transA) @ arranged(b, transBatchB, transB)) * alpha


def _gemm(
    g: Builder,
    a: Value,
    b: Value,
    c: Value = ABSENT,
    /,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
    activation: str = "",
    activation_alpha: float | None = None,
    activation_beta: float | None = None,
    activation_gamma: float | None = None,
) -> Value:
    y = g.Gemm(a, b, c, alpha=alpha, beta=beta, transA=transA, transB=transB)
    second = activation_gamma if activation == "Selu" else activation_beta
    return _activate(g, y, activation, [activation_alpha, second])


def _conv(
    g: Builder,
    x: Value,
    kernel: Value,
    bias: Value = ABSENT,
    residual: Value = ABSENT,
    /,
    *,
    activation: str = "",
    activation_params: Sequence[float] = (),
    auto_pad: str | None = None,
    dilations: Sequence[int] | None = None,
    group: int | None = None,
    kernel_shape: Sequence[int] | None = None,
    pads: Sequence[int] | None = None,
    strides: Sequence[int] | None = None,
) -> Value:
    window = {"dilations": dilations, "kernel_shape": kernel_shape, "strides": strides}
    y = g.Conv(x, kernel, bias, auto_pad=auto_pad, group=group, pads=pads, **window)
    return _activate(g, _plus(y, residual), activation, activation_params)


def _plus(x: Value, term: Value) -> Value:
    return x if term is ABSENT else x + term


def _fast_gelu(g: Builder, x: Value, bias: Value = ABSENT, /) -> Value:
    return g.Gelu(_plus(x, bias), approximate="tanh")


def _rms_normalization(
    g: Builder,
    x: Value,
    scale: Value,
    /,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
) -> tuple[Value, Value]:
    """`stash_type` is the least precision of the statistics, and the kernels use float32 anyway."""
    wide = g.cast(x, np.float32) if x.dtype.itemsize == 2 else x
    axes = list(range(axis, 0 if axis < 0 else x.rank))
    factor = 1 / g.Sqrt(g.ReduceMean(wide * wide, axes) + epsilon)
    return g.cast(wide * factor, scale.dtype) * scale, g.cast(factor, np.float32)


def _skip_normalization(
    g: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    beta: Value = ABSENT,
    bias: Value = ABSENT,
    /,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    total = _plus(x, bias) + skip
    _, mean, factor = g.multi("LayerNormalization", 3, total, gamma, beta, epsilon=epsilon)
    return g.LayerNormalization(total, gamma, beta, epsilon=epsilon), mean, factor, total


def _skip_rms_normalization(
    g: Builder,
    x: Value,
    skip: Value,
    gamma: Value,
    bias: Value = ABSENT,
    /,
    *,
    epsilon: float = 1e-12,
) -> Sequence[Value]:
    total = _plus(x, bias) + skip
    y, factor = _rms_normalization(g, total, gamma, epsilon=epsilon)
    return y, g.full_like(factor, 0), factor, total


def _embedding(
    g: Builder,
    ids: Value,
    segment_ids: Value,
    words: Value,
    places: Value,
    segments: Value,
    gamma: Value,
    beta: Value,
    mask: Value = ABSENT,
    position_ids: Value = ABSENT,
    /,
    *,
    epsilon: float = 1e-12,
    mask_index_type: int = 1,
) -> Sequence[Value]:
    """`mask_index_type` only tells onnxruntime's shape inference whether to expect the lengths."""
    if position_ids is ABSENT:
        position_ids = positions(g, g.dim(ids, 1))
    total = g.Gather(words, ids) + g.Gather(places, position_ids)
    if segment_ids is not ABSENT:
        total += g.Gather(segments, segment_ids)
    counted = g.full_like(ids, 0) if mask is ABSENT else g.cast(g.Equal(mask, 1), np.int32)
    return g.LayerNormalization(total, gamma, beta, epsilon=epsilon), g.sum(counted, [1]), total


LOWERINGS: dict[str, Lowering] = {
    "SimplifiedLayerNormalization": _rms_normalization,
    "com.microsoft::BiasGelu": lambda g, x, bias, /: g.Gelu(x + bias),
    "com.microsoft::EmbedLayerNormalization": _embedding,
    "com.microsoft::FastGelu": _fast_gelu,
    "com.microsoft::FusedConv": _conv,
    "com.microsoft::FusedGemm": _gemm,
    "com.microsoft::FusedMatMul": _matmul,
    "com.microsoft::Gelu": lambda g, x, /: g.Gelu(x),
    "com.microsoft::QuickGelu": lambda g, x, /, *, alpha=1.702: x * g.Sigmoid(x * alpha),
    "com.microsoft::SkipLayerNormalization": _skip_normalization,
    "com.microsoft::SkipSimplifiedLayerNormalization": _skip_rms_normalization,
    "com.microsoft::TransposeMatMul": _matmul,
}
