"""Write the ``ai.onnx.ml`` operators that have weights or gradients in standard ones."""

from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.importer.storage import Slot
from onnxtrain.graph.io.editor import Editor, set_tensor
from onnxtrain.graph.io.protos import copy_model, declarations
from onnxtrain.graph.schemas import attributes_of
from onnxtrain.graph.values import Array, Value

ML = "ai.onnx.ml"
_LINEAR = ("LinearClassifier", "LinearRegressor")
_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def lower_linear_models(original: onnx.ModelProto) -> tuple[onnx.ModelProto, dict[str, Slot]]:
    """Store each linear model's weights once, as plain tensors.

    Returns a copy of the model, or `original` if it has no such weights, and their `Slot`s.
    """
    model, slots = original, dict[str, Slot]()
    for index, node in enumerate(original.graph.node):
        linear = node.domain == ML and node.op_type in _LINEAR
        mirrored = {} if linear else _mirrored_tensors(original, node)
        if not linear and not mirrored:
            continue
        model = copy_model(model) if model is original else model
        edit = Editor(model, node.name or node.op_type)
        edit.position = index + len(model.graph.node) - len(original.graph.node)
        slots |= _lower_linear(edit, node, slots) if linear else _tie(edit, node, mirrored)
    return model, slots


def _lower_linear(edit: Editor, node: onnx.NodeProto, taken: dict[str, Slot]) -> dict[str, Slot]:
    attributes = attributes_of(node)
    labels = attributes.get("classlabels_strings") or attributes.get("classlabels_ints") or ()
    arrays = _linear_weights(node.op_type, attributes, len(labels))
    width = len(arrays["coefficients"])
    one_sided = len(labels) == 2 and width == 1
    transform = attributes.get("post_transform", "NONE")
    if width == 1 and transform != "PROBIT" and not (one_sided and transform == "LOGISTIC"):
        transform = "NONE"  # onnxruntime applies no other to a single score.
    if transform not in _TRANSFORMS:
        raise UnsupportedModelError(
            f"{node.op_type}'s post_transform {transform} is not supported. Set it to one of "
            f"{', '.join(_TRANSFORMS)}."
        )
    mirrored = bool(labels) and width == 2 and all(_is_mirrored(a, 0) for a in arrays.values())

    owner = node.output[0]
    if f"{edit.prefix}.coefficients" in taken:
        edit.prefix = owner
    kernel, *bias = (edit.constant(a[1:] if mirrored else a, key) for key, a in arrays.items())
    x = edit.op("Cast", node.input[0], to=onnx.TensorProto.FLOAT)
    declared = (info.type for info in declarations(edit.model) if info.name == node.input[0])
    if any(len(each.tensor_type.shape.dim) == 1 for each in declared):
        x = edit.op("Flatten", x, axis=0)
    scores = edit.op("MatMul", x, edit.op("Transpose", kernel, perm=[1, 0]))
    if bias:
        scores = edit.op("Add", scores, bias[0])
    by_class = _mirror(edit, scores) if mirrored or one_sided else scores
    if one_sided:  # onnxruntime gives ``1 - s, s``, even where `s` is no probability.
        if transform == "LOGISTIC":
            scores = edit.op("Sigmoid", scores)
        rest = edit.op("Sub", edit.constant(np.array(1, np.float32), "one"), scores)
        results = [edit.op("Concat", rest, scores, axis=1)]
    else:
        results = [by_class := edit.op(_TRANSFORMS[transform], by_class)]
    if node.op_type == "LinearClassifier" and not labels:
        best = edit.op("ArgMax", _mirror(edit, scores), axis=1, keepdims=0)
        results.insert(0, best)
    elif labels:
        best = edit.op("ArgMax", by_class, axis=1, keepdims=0)
        results.insert(0, edit.op("Gather", edit.constant(np.array(labels), "classes"), best))
    edit.replace(results)
    return {f"{edit.prefix}.{key}": Slot(owner, key, 0 if mirrored else None) for key in arrays}


def _linear_weights(op_type: str, attributes: dict[str, Any], n_labels: int) -> dict[str, Array]:
    """Read a row of coefficients for each score, and any intercepts, as onnxruntime does."""
    arrays = {
        key: np.array(attributes.get(key, ()), np.float32) for key in ("coefficients", "intercepts")
    }
    width = attributes.get("targets", 1)
    if op_type == "LinearClassifier":
        width = len(arrays["intercepts"]) or n_labels or 1
        if n_labels != width and (width, n_labels) not in ((1, 0), (1, 2)):
            raise UnsupportedModelError(
                f"The model is not valid: its {op_type} has {width} scores for {n_labels} labels."
            )
    size = arrays["coefficients"].size
    if width < 1 or not size or size % width:
        raise UnsupportedModelError(
            f"The model is not valid: its {op_type} has {size} coefficients for {width} scores."
        )
    if len(arrays["intercepts"]) != width:
        del arrays["intercepts"]
    return arrays | {"coefficients": arrays["coefficients"].reshape(width, -1)}


def _mirrored_tensors(model: onnx.ModelProto, add: onnx.NodeProto) -> dict[str, Array]:
    """In float64, skl2onnx writes a binary classifier's two mirrored columns as initializers."""
    nodes = model.graph.node
    if add.op_type != "Add" or model.producer_name != "skl2onnx":
        return {}
    if not any(node.op_type == "ArgMax" and add.output[0] in node.input for node in nodes):
        return {}
    kernels = [n.input[1] for n in nodes if n.op_type == "MatMul" and add.input[0] in n.output]
    stored = {tensor.name: tensor for tensor in model.graph.initializer}
    arrays = {n: numpy_helper.to_array(stored[n]) for n in (*kernels, add.input[1]) if n in stored}
    mirrored = len(arrays) == 2 and all(_is_mirrored(array, -1) for array in arrays.values())
    return arrays if mirrored and arrays[kernels[0]].any() else {}


def _tie(edit: Editor, add: onnx.NodeProto, mirrored: dict[str, Array]) -> dict[str, Slot]:
    for tensor in edit.graph.initializer:
        if tensor.name in mirrored:
            set_tensor(tensor, mirrored[tensor.name][..., 1:])
    edit.replace([_mirror(edit, edit.op("Add", *add.input))])
    return {name: Slot(name, mirror_axis=-1) for name in mirrored}


def _is_mirrored(array: Array, axis: int) -> bool:
    return array.shape[axis] == 2 and np.array_equal(array.take(0, axis), -array.take(1, axis))


def _mirror(edit: Editor, scores: str) -> str:
    return edit.op("Concat", edit.op("Neg", scores), scores, axis=1)


def _scaler(g: Builder, x: Value, offset: Any = 0, scale: Any = 1) -> Value:
    return g.cast((_as_float(g, x) - np.float32(offset)) * np.float32(scale), np.float32)


def _normalizer(g: Builder, x: Value, norm: str = "MAX") -> Value:
    x = _as_float(g, x)
    size = g.op(f"Reduce{norm.replace('MAX', 'Max')}", x, [-1])
    return g.cast(x / (size + g.cast(g.Equal(size, 0), x.dtype)), np.float32)


def _as_float(g: Builder, x: Value) -> Value:
    return x if x.dtype.kind == "f" else g.cast(x, np.float32)


LOWERINGS: dict[str, Lowering] = {f"{ML}::Scaler": _scaler, f"{ML}::Normalizer": _normalizer}
