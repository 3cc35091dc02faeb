"""Operators of the default domain that onnxruntime runs, and that ONNX has dropped or never had."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.importer.domains import lower
from onnxtrain.graph.importer.domains.layers import OLD_ACTIVATIONS
from onnxtrain.graph.values import ABSENT, Value

_END = np.iinfo(np.int64).max


def build_experimental(
    g: Builder, kind: str, inputs: Sequence[Value], attributes: dict[str, Any]
) -> Sequence[Value] | None:
    """Build an operator's formula. Return None if it has none, or that needs an unknown rank."""
    return lower(g, kind, inputs, attributes, _FORMULAS)


def _crop(g: Builder, x: Value, border: Sequence[int] = (), scale: Sequence[int] = ()) -> Value:
    """Cut `border` off the left, top, right and bottom, or keep a height and a width, `scale`."""
    if len(border) != 4:
        raise ValueError(f"its border needs 4 numbers, and is {list(border)}")
    left, top, right, bottom = border
    ends = [top + scale[0], left + scale[1]] if scale else [-bottom or _END, -right or _END]
    return g.Slice(x, [top, left], ends, [2, 3])


def _image_scaler(g: Builder, x: Value, scale: float = 1, bias: Sequence[float] = (0,)) -> Value:
    return x * scale + np.reshape(bias, (-1, 1, 1))


def _dynamic_slice(g: Builder, x: Value, starts: Value, ends: Value, axes: Value = ABSENT) -> Value:
    return g.Slice(x, starts, ends, axes)


_FORMULAS: dict[str, Lowering] = {
    "Affine": lambda g, x, alpha=1, beta=0: x * alpha + beta,
    "Crop": _crop,
    "DynamicSlice": _dynamic_slice,
    "ImageScaler": _image_scaler,
    "MemcpyFromHost": lambda g, x: x,
    "MemcpyToHost": lambda g, x: x,
    "Scale": lambda g, x, scale=1: x * scale,
    **OLD_ACTIVATIONS,
}
