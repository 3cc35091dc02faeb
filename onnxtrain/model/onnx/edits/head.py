"""Write a new head and its outputs into a copy of a model."""

from __future__ import annotations

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, DType, Op
from onnxtrain.graph.io.protos import to_ir
from onnxtrain.graph.schemas import to_element_type
from onnxtrain.model.editing import Editor
from onnxtrain.model.onnx.edits.pooling import pool, to_last_axis
from onnxtrain.model.onnx.edits.site import Site
from onnxtrain.model.source import Outputs


def attach(
    site: Site, outputs: Outputs, per_position: bool, log: bool, rng: np.random.Generator
) -> onnx.ModelProto:
    """A new model, with fresh weights ``head.weight`` and ``head.bias``."""
    proto = onnx.ModelProto()
    proto.CopyFrom(site.model.original)
    # Shapes may change, but the notes on initializers tell weights from constants.
    stored = {tensor.name for tensor in proto.graph.initializer}
    proto.graph.ClearField("value_info")
    proto.graph.value_info.extend(
        info for info in site.model.original.graph.value_info if info.name in stored
    )
    model = to_ir(proto)
    model.ir_version = max(model.ir_version, 4)  # Earlier ones list weights as inputs.
    edit = Editor(model, "head")
    wide = site.model.tensor(site.features).dtype == "float64"
    dtype = np.dtype(np.float64 if wide and not site.model.requested_dtype else np.float32)
    x = edit.values[site.features]
    if site.replaced:
        x = _replace_convolution(site, edit, outputs.width, rng)
    x = edit.op("Cast", x, to=to_element_type(dtype))
    x = to_last_axis(site, edit, x) if per_position else pool(site, edit, x, dtype)
    if not site.replaced:
        n_features = math.prod(site.shape) // math.prod(site.positions)
        kernel = edit.constant(_draw(rng, (n_features, outputs.width), n_features, dtype), "weight")
        bias = edit.constant(np.zeros(outputs.width, dtype), "bias")
        x = edit.op("Add", edit.op("MatMul", x, kernel), bias)
    rank = 2 + per_position * len(site.positions)
    results = _predictions(edit, x, outputs, rank, dtype, log)
    model.graph.outputs.clear()
    model.graph.outputs.extend(results.values())
    RemoveUnusedNodesPass()(model)
    for name, value in results.items():
        value.name = Editor(model, "head").unique(name)
    return ir.to_proto(model)


def _replace_convolution(
    site: Site, edit: Editor, width: int, rng: np.random.Generator
) -> ir.Value:
    """The scores of each position, from a new convolution and any upsampling after the old."""
    op, *followers = site.replaced
    old = op.inputs[1]
    if old.static_shape is None or op["group"] != 1:
        raise UnsupportedModelError(f"{op!r} cannot be replaced. Use head='append' with output=.")
    shape, axis = list(old.static_shape), int(op.kind == "ConvTranspose")
    shape[axis] = width
    dtype = site.model.arrays.get(old.name, old).dtype
    kernel = _draw(rng, tuple(shape), math.prod(shape) // width, dtype)
    node = _node(site, edit, op)
    node.resize_inputs(3)
    node.replace_input_with(1, edit.constant(kernel, "weight"))
    node.replace_input_with(2, edit.constant(np.zeros(width, dtype), "bias"))
    x = node.outputs[0]
    for resize in (_node(site, edit, op) for op in followers if op.kind == "Resize"):
        inputs = [x, *resize.inputs[1:]]
        if len(inputs) == 4 and inputs[3] and "axes" not in resize.attributes:
            # The sizes to reach count the old channels too.
            channels = (np.arange(len(shape)) == 1).astype(np.int64)
            others = edit.op("Mul", inputs[3], edit.constant(1 - channels, "other_axes"))
            inputs[3] = edit.op("Add", others, edit.constant(width * channels, "channels"))
        x = edit.op(resize.op_type, *inputs, **resize.attributes)
    node.outputs[0].shape = None
    return x


def _node(site: Site, edit: Editor, op: Op) -> ir.Node:
    node = edit.values[site.model.name_of(op.output)].producer()
    if node is None or node.op_type not in (op.kind, "Upsample"):
        raise UnsupportedModelError(
            f"{op!r} lies inside a function, so it cannot be replaced. Use head='append'."
        )
    return node


def _draw(rng: np.random.Generator, shape: tuple[int, ...], fan_in: int, dtype: DType) -> Array:
    return (rng.uniform(-1, 1, shape) / math.sqrt(fan_in)).astype(dtype)


def _predictions(
    edit: Editor, scores: ir.Value, outputs: Outputs, rank: int, dtype: DType, log: bool
) -> dict[str, ir.Value]:
    """The outputs of the new model, by name."""

    def typed(value: ir.Value, element: DType, has_columns: bool = True) -> ir.Value:
        value.dtype = ir.DataType(to_element_type(element))
        value.shape = ir.Shape([None] * (rank - 1) + [outputs.width] * has_columns)
        return value

    if outputs.classes is None:
        return {"prediction": typed(edit.op("Exp", scores) if log else scores, dtype)}
    if outputs.multilabel:
        probabilities = edit.op("Sigmoid", scores)
        likely = edit.op("Greater", probabilities, edit.constant(np.array(0.5, dtype), "threshold"))
        label = typed(edit.op("Cast", likely, to=ir.DataType.INT64), np.dtype(np.int64))
    else:
        probabilities = edit.op("Softmax", scores, axis=rank - 1)
        classes = outputs.classes
        classes = classes.astype(
            {"O": object, "U": object, "i": np.int64, "u": np.int64}.get(
                classes.dtype.kind, classes.dtype
            )
        )
        best = edit.op("ArgMax", probabilities, axis=rank - 1, keepdims=0)
        label = typed(
            edit.op("Gather", edit.constant(classes, "classes"), best), classes.dtype, False
        )
    return {"label": label, "probabilities": typed(probabilities, dtype)}
