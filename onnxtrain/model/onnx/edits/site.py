"""Find where in a model a new head goes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxtrain.errors import UnsupportedModelError, warn
from onnxtrain.graph import Arrays, DType, Op, Value, ops_behind
from onnxtrain.graph.importer.domains.quantized.layers import (
    DEQUANTIZE,
    QUANTIZE,
    float_kind,
    kernel_of,
)
from onnxtrain.graph.values import look_past, values_after
from onnxtrain.model.onnx.batch_search import measure
from onnxtrain.model.onnx.batching import Batching
from onnxtrain.model.onnx.endings.channels import likely_channel_axis
from onnxtrain.model.onnx.prepared import PreparedModel

_CONVOLUTIONS = ("Conv", "ConvTranspose")
_LINEAR = ("Gemm", "MatMul", *_CONVOLUTIONS)
_REQUANTIZE = (*QUANTIZE, "Cast")


@dataclass
class Site:
    """The model ahead of a new head, with the shape of its features for one row."""

    model: PreparedModel
    features: str
    shape: tuple[int, ...]
    #: Whether the features lie ahead of the positions, as a convolution's do, or after them.
    channels_first: bool
    #: Some rows of each input.
    sample: Arrays
    #: A convolution to replace where it stands, then what leads from it to the features.
    replaced: Sequence[Op] = ()
    #: The axis of the features that holds the rows. A head gives its results with them first.
    axis: int = 0
    #: The layer that is replaced, if any.
    layer: Op | None = None

    @classmethod
    def find(cls, model: PreparedModel, kind: str, output: str | None, sample: Arrays) -> Self:
        replaced: list[Op] = []
        layer = None
        if kind == "append":
            features = model.ending(output, classifies=False).scores
        else:
            ops = ops_behind([model.ending(output, classifies=True).scores])
            layer = _last_linear_layer(model, ops)
            if float_kind(layer) in _CONVOLUTIONS:
                replaced = _with_followers(layer, ops)
            features = look_past(replaced[-1].output if replaced else layer.input, *_REQUANTIZE)
        name = model.name_of(features)
        found = measure(model, name, sample)
        if kind == "replace" and found.flattened and (op := features.made_by("Reshape")):
            # TensorFlow joins the rows and the positions into one axis ahead of a dense layer.
            apart = measure(model, model.name_of(op.input), sample)
            found = apart if apart.row_shape[-1] == found.row_shape[-1] else found
        if found.flattened or len(model.tensor(found.scores).shape or ()) == 1:
            raise UnsupportedModelError(
                f"A head cannot read {name!r}, which has no axis for the rows alone. Name a tensor "
                "that has one with output=, and head='append'."
            )
        if found.axis:
            first = False
        else:
            first = _channels_first(model, found) if kind == "append" else bool(replaced)
        return cls(model, found.scores, found.row_shape, first, sample, replaced, found.axis, layer)

    @property
    def dtype(self) -> DType:
        """The precision of what is added."""
        wide = self.model.tensor(self.features).dtype == "float64"
        return np.dtype(np.float64 if wide and not self.model.requested_dtype else np.float32)

    @property
    def positions(self) -> tuple[int, ...]:
        return self.shape[1:] if self.channels_first else self.shape[:-1]


def _channels_first(model: PreparedModel, found: Batching) -> bool:
    if len(shape := found.row_shape) < 2:
        return False
    if (axis := likely_channel_axis(model.tensor(found.scores))) is None:
        axis = 1 if len(shape) > 2 else -1
        warn(
            f"A row of {found.scores!r} has shape {list(shape)}, and the file does not show which "
            f"axis holds the features. The {'first' if axis == 1 else 'last'} is taken. To choose, "
            "name a pooled tensor, or a layer's own result, with output=."
        )
    return axis == 1


def _with_followers(convolution: Op, ops: Sequence[Op]) -> list[Op]:
    """List a convolution, and after it any bias, normalization and upsampling of its channels."""
    chain = [convolution]
    for op in ops[ops.index(convolution) :]:
        last = chain[-1].output
        bias = op.kind == "Add" and last in op.inputs and any(map(_is_stored, op.inputs))
        scaling = convolution.kind == "ConvInteger" and op.kind in ("Cast", "Mul")
        follows = scaling or op.kind in ("BatchNormalization", "Resize", *QUANTIZE, *DEQUANTIZE)
        if bias or (follows and op.input is last):
            chain.append(op)
    return chain


def _is_stored(value: Value) -> bool:
    return look_past(value, "Reshape", "Unsqueeze", "Cast").constant is not None


def _last_linear_layer(model: PreparedModel, ops: Sequence[Op]) -> Op:
    from_data = values_after(map(model.tensor, model.inputs), ops)
    products = (op for op in ops if float_kind(op) in _LINEAR and op.input in from_data)
    if not (layers := [op for op in products if kernel_of(op) not in from_data]):
        raise UnsupportedModelError("The model has no linear layer to replace. Use head='append'.")
    last = layers[-1]
    stop = {last.output, *(op.output for op in ops if op.kind == "Shape")}
    if dynamic := last.input.made_by("DynamicQuantizeLinear"):
        stop.add(dynamic.outputs[1])  # This scale goes around the product.
    if beside := [op for op in ops_behind(ops[-1].outputs, stop) if op in layers]:
        raise UnsupportedModelError(
            f"The model ends in parallel layers, {beside[-1]!r} and {last!r}, so none is the last. "
            "Name the features with output=, and use head='append'."
        )
    return last
