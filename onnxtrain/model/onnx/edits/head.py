"""Write a new head and its outputs into a copy of a model."""

import math

import numpy as np
import onnx
import onnx_ir as ir
from onnx import helper
from onnx_ir.passes.common import RemoveUnusedNodesPass

from onnxtrain.data.targets import Outputs
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, DType, Op
from onnxtrain.graph.importer.domains.quantized.layers import LAYERS, QUANTIZE, kernel_of
from onnxtrain.graph.io.editor import Editor, claim, rename
from onnxtrain.graph.io.protos import copy_model, tensor_names, to_ir
from onnxtrain.graph.schemas import attributes_of, split_kind, to_element_type
from onnxtrain.graph.values import is_float, look_past
from onnxtrain.model.onnx.edits.pooling import pool, to_last_axis, to_rows_first
from onnxtrain.model.onnx.edits.site import Site


def attach(
    site: Site, outputs: Outputs, per_position: bool, log: bool, rng: np.random.Generator
) -> onnx.ModelProto:
    """Return a copy of the model that ends in fresh weights ``head.weight`` and ``head.bias``."""
    model = copy_model(site.model.skeleton.proto)
    model.ir_version = max(model.ir_version, 4)  # Earlier ones list weights as inputs.
    edit = Editor(model, "head")
    dtype = site.dtype
    if site.replaced:
        x = _replace_convolution(site, edit, outputs.width, rng)
    else:
        x = _as_floats(site, edit, site.features)
    x = to_rows_first(site, edit, edit.op("Cast", x, to=to_element_type(dtype)))
    x = to_last_axis(site, edit, x) if per_position else pool(site, edit, x, dtype)
    if not site.replaced:
        n_features = math.prod(site.shape) // math.prod(site.positions)
        kernel = edit.constant(_draw(rng, (n_features, outputs.width), n_features, dtype), "weight")
        bias = edit.constant(np.zeros(outputs.width, dtype), "bias")
        x = edit.op("Add", edit.op("MatMul", x, kernel), bias)
    rank = 2 + per_position * len(site.positions)
    results = _predictions(edit, x, outputs, rank, dtype, log)
    model = ending_in(list(results.values()), model, site.model.skeleton.proto)
    taken = tensor_names(model.graph)
    rename(model.graph, {info.name: claim(name, taken) for name, info in results.items()})
    nodes: set[str] = set()  # An earlier head's nodes may have kept the names of the new ones.
    for node in (node for node in model.graph.node if node.name):
        node.name = claim(node.name, nodes)
    return model


def ending_in(
    outputs: list[onnx.ValueInfoProto], model: onnx.ModelProto, original: onnx.ModelProto
) -> onnx.ModelProto:
    """Give `model` new outputs, and drop the nodes and weights that only the old ones needed.

    Checkpoints are found by the bytes of the result, so those must not change between releases.
    """
    # Shapes may change, but the notes on initializers tell weights from constants.
    stored = {tensor.name for tensor in original.graph.initializer}
    del model.graph.value_info[:]
    model.graph.value_info.extend(x for x in original.graph.value_info if x.name in stored)
    model.graph.output.extend(outputs)
    pruned = to_ir(model)
    for _ in original.graph.output:
        pruned.graph.outputs.pop(0)
    RemoveUnusedNodesPass()(pruned)
    for name in pruned.graph.initializers.keys() - stored:
        pruned.graph.initializers[name].type = pruned.graph.initializers[name].shape = None
    return ir.to_proto(pruned)


def _as_floats(site: Site, edit: Editor, name: str) -> str:
    """Dequantize what the replaced layer read, if it read codes."""
    op = site.layer
    is_static = op and op.kind.endswith(("QGemm", "QLinearConv", "QLinearMatMul"))
    if op is None or not is_static or is_float(site.model.tensor(name).dtype):
        return name
    return edit.op("DequantizeLinear", name, *_node(site, edit, op).input[1:3])


def _replace_convolution(site: Site, edit: Editor, width: int, rng: np.random.Generator) -> str:
    """Give the last convolution `width` fresh filters, and repeat any upsampling after it."""
    op, *followers = site.replaced
    old = kernel_of(op)
    if old.static_shape is None or op.get("group", 1) != 1 or op.get("channels_last"):
        raise UnsupportedModelError(f"{op!r} cannot be replaced. Use head='append' with output=.")
    shape, axis = list(old.static_shape), int(op.kind == "ConvTranspose")
    shape[axis] = width
    dtype = site.dtype if op.kind in LAYERS else site.model.arrays.get(old.name, old).dtype
    kernel = _draw(rng, tuple(shape), math.prod(shape) // width, dtype)
    node = _node(site, edit, op)
    fresh = edit.constant(kernel, "weight"), edit.constant(np.zeros(width, dtype), "bias")
    x: str = node.output[0]
    if op.kind in LAYERS:
        image = site.model.name_of(look_past(op.input, *QUANTIZE))
        window = {name: a for name, a in attributes_of(node).items() if name != "channels_last"}
        x = edit.op("Conv", _as_floats(site, edit, image), *fresh, **window)
    else:
        node.input[1:] = fresh
    for info in edit.graph.output:
        if info.name == x:
            info.type.tensor_type.ClearField("shape")
    for resize in (_node(site, edit, op) for op in followers if op.kind == "Resize"):
        inputs, attributes = [x, *resize.input[1:]], attributes_of(resize)
        if len(inputs) == 4 and inputs[3] and "axes" not in attributes:
            # The sizes to reach count the old channels too.
            channels = (np.arange(len(shape)) == 1).astype(np.int64)
            others = edit.op("Mul", inputs[3], edit.constant(1 - channels, "other_axes"))
            inputs[3] = edit.op("Add", others, edit.constant(width * channels, "channels"))
        x = edit.op(resize.op_type, *inputs, **attributes)
    return x


def _node(site: Site, edit: Editor, op: Op) -> onnx.NodeProto:
    name = site.model.name_of(op.output)
    node = next((node for node in edit.graph.node if name in node.output), None)
    if node is None or node.op_type not in (split_kind(op.kind)[1], "Upsample"):
        raise UnsupportedModelError(
            f"{op!r} lies inside a function, so it cannot be replaced. Use head='append'."
        )
    return node


def _draw(rng: np.random.Generator, shape: tuple[int, ...], fan_in: int, dtype: DType) -> Array:
    return (rng.uniform(-1, 1, shape) / math.sqrt(fan_in)).astype(dtype)


def _predictions(
    edit: Editor, scores: str, outputs: Outputs, rank: int, dtype: DType, log: bool
) -> dict[str, onnx.ValueInfoProto]:
    """Add the nodes after the scores. Return the new outputs under the names that they will get."""

    def typed(name: str, element: DType, has_columns: bool = True) -> onnx.ValueInfoProto:
        shape = [None] * (rank - 1) + [outputs.width] * has_columns
        return helper.make_tensor_value_info(name, to_element_type(element), shape)

    if outputs.classes is None:
        return {"prediction": typed(edit.op("Exp", scores) if log else scores, dtype)}
    if outputs.multilabel:
        probabilities = edit.op("Sigmoid", scores)
        likely = edit.op("Greater", probabilities, edit.constant(np.array(0.5, dtype), "threshold"))
        label = typed(edit.op("Cast", likely, to=onnx.TensorProto.INT64), np.dtype(np.int64))
    else:
        probabilities = edit.op("Softmax", scores, axis=rank - 1)
        classes = outputs.classes
        wider = {"U": object, "i": np.int64, "u": np.int64}
        classes = classes.astype(wider.get(classes.dtype.kind, classes.dtype))
        best = edit.op("ArgMax", probabilities, axis=rank - 1, keepdims=0)
        chosen = edit.op("Gather", edit.constant(classes, "classes"), best)
        label = typed(chosen, classes.dtype, has_columns=False)
    return {"label": label, "probabilities": typed(probabilities, dtype)}
