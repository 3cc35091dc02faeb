"""Rewrite the ``ai.onnx.ml`` models that have weights into standard operators."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_ir as ir

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Builder, Value
from onnxtrain.model.editing import Editor
from onnxtrain.model.storage import Slot

ML = "ai.onnx.ml"
_TRANSFORMS = {"NONE": "Identity", "LOGISTIC": "Sigmoid", "SOFTMAX": "Softmax"}


def lower_linear_models(model: ir.Model) -> dict[str, Slot]:
    """Make each linear model's weights plain tensors, once each. Returns where they came from."""
    slots: dict[str, Slot] = {}
    for node in list(model.graph):
        if node.domain == ML and node.op_type in ("LinearClassifier", "LinearRegressor"):
            slots |= _lower_linear(model, node, taken=slots)
        elif node.op_type == "Add" and model.producer_name == "skl2onnx":
            slots |= _tie_mirrored(model, node)
    return slots


def _lower_linear(model: ir.Model, node: ir.Node, taken: dict[str, Slot]) -> dict[str, Slot]:
    attributes = {name: attribute.value for name, attribute in node.attributes.items()}
    labels = attributes.get("classlabels_strings") or attributes.get("classlabels_ints") or ()
    transform = attributes.get("post_transform", "NONE")
    if transform not in _TRANSFORMS:
        raise UnsupportedModelError(
            f"{node.op_type}'s post_transform {transform} is not supported."
        )
    width = len(attributes.get("intercepts", ())) or attributes.get("targets", len(labels) or 1)
    arrays = {"coefficients": np.array(attributes["coefficients"], np.float32).reshape(width, -1)}
    if attributes.get("intercepts"):
        arrays["intercepts"] = np.array(attributes["intercepts"], np.float32)
    mirrored = bool(labels) and width == 2 and all(_is_mirrored(a, 0) for a in arrays.values())

    owner = node.outputs[0].name or ""
    prefix = node.name or node.op_type
    prefix = owner if f"{prefix}.coefficients" in taken else prefix
    edit = Editor(model, prefix, before=node)
    kernel, *bias = (edit.constant(a[1:] if mirrored else a, key) for key, a in arrays.items())
    x = edit.op("Cast", node.inputs[0], to=ir.DataType.FLOAT)
    if node.inputs[0] and node.inputs[0].shape is not None and len(node.inputs[0].shape) == 1:
        x = edit.op("Flatten", x, axis=0)
    scores = edit.op("MatMul", x, edit.op("Transpose", kernel, perm=[1, 0]))
    if bias:
        scores = edit.op("Add", scores, bias[0])
    one_sided = len(labels) == 2 and width == 1
    by_class = _mirror(edit, scores) if mirrored or one_sided else scores
    if one_sided:  # This is what onnxruntime gives then, whatever the post_transform.
        rest = edit.op("Sub", edit.constant(np.array(1, np.float32), "one"), scores)
        results = [edit.op("Concat", rest, scores, axis=1)]
    else:
        results = [by_class := edit.op(_TRANSFORMS[transform], by_class)]
    if labels:
        best = edit.op("ArgMax", by_class, axis=1, keepdims=0)
        results.insert(0, edit.op("Gather", edit.constant(np.array(labels), "classes"), best))
    edit.replace(node, results)
    return {f"{prefix}.{key}": Slot(owner, key, 0 if mirrored else None) for key in arrays}


def _tie_mirrored(model: ir.Model, add: ir.Node) -> dict[str, Slot]:
    """In float64, skl2onnx writes a binary classifier's two mirrored columns as initializers."""
    product = add.inputs[0].producer() if add.inputs[0] else None
    if product is None or product.op_type != "MatMul":
        return {}
    stored = [product.inputs[1], add.inputs[1]]
    arrays = [v.const_value.numpy() for v in stored if v and v.const_value is not None]
    if len(arrays) < 2 or not arrays[0].any() or not all(_is_mirrored(a, -1) for a in arrays):
        return {}
    if not any(reader.op_type == "ArgMax" for reader in add.outputs[0].consumers()):
        return {}
    slots = {}
    for value, array in zip(filter(None, stored), arrays, strict=True):
        value.const_value, value.shape = ir.tensor(array[..., 1:]), None
        slots[value.name or ""] = Slot(value.name or "", mirror_axis=-1)
    edit = Editor(model, add.name or "Add", before=add)
    edit.replace(add, [_mirror(edit, edit.op("Add", *add.inputs))])
    return slots


def _is_mirrored(array: Array, axis: int) -> bool:
    return array.shape[axis] == 2 and np.array_equal(array.take(0, axis), -array.take(1, axis))


def _mirror(edit: Editor, scores: ir.Value) -> ir.Value:
    return edit.op("Concat", edit.op("Neg", scores), scores, axis=1)


def build_preprocessing(
    g: Builder, node: ir.Node, inputs: list[Value], attributes: dict[str, Any]
) -> Sequence[Value] | None:
    """Scaler and Normalizer as arithmetic, which has gradients, shapes and kernels everywhere."""
    if node.domain != ML or node.op_type not in ("Scaler", "Normalizer"):
        return None
    x = inputs[0] if inputs[0].dtype.kind == "f" else g.cast(inputs[0], np.float32)
    if node.op_type == "Scaler":
        offset, scale = (
            np.float32(attributes.get(key, n)) for key, n in (("offset", 0), ("scale", 1))
        )
        result = (x - offset) * scale
    else:
        norm = g.op(f"Reduce{attributes.get('norm', 'MAX').replace('MAX', 'Max')}", x, [-1])
        result = x / (norm + g.cast(g.Equal(norm, 0), x.dtype))
    return [g.cast(result, np.float32)]


def refuse_weightless(node: ir.Node) -> None:
    """Explain why a model whose prediction comes from `node` cannot be trained."""
    if node.domain == ML and node.op_type.startswith("TreeEnsemble"):
        why = "a tree's output is piecewise constant, so it has no gradient"
    elif node.op_type in ("SVMClassifier", "SVMRegressor", "CDist"):
        why = "a kernel model predicts from stored rows, not from weights"
    elif node.op_type == "TopK" and node.graph and any(n.op_type == "Scan" for n in node.graph):
        why = "a nearest-neighbours model predicts from stored rows, and has no weights"
    else:
        return
    raise UnsupportedModelError(f"The model's {node.op_type} node cannot be trained: {why}.")
