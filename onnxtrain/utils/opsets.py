"""Read a model's opsets, and restate a few nodes at the opset of the model that they join."""

from collections.abc import Mapping

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxtrain.errors import shortened
from onnxtrain.graph import Builder, Op, Tensors, Value, to_model
from onnxtrain.graph.importer.opsets import OLDEST_OPSET
from onnxtrain.graph.io.protos import all_graphs, check_model_type, opsets_of, set_opsets
from onnxtrain.graph.rewrite import rewrite
from onnxtrain.graph.schemas import find_schema, node_proto
from onnxtrain.runtime.ort.substitutes import SUBSTITUTES

_DEFAULT = ("", "ai.onnx")

# From these opsets on, a node that is valid on either side computes something else.
_NEW_MEANING = {"DFT": 20, "GridSample": 20, "GroupNormalization": 21, "Resize": 11, "RoiAlign": 16}
_ALONG_AXIS = ("Hardmax", "LogSoftmax", "Softmax")


def get_onnx_opset(onx: onnx.ModelProto, domain: str = "") -> int:
    """The version of a domain that a model imports.

    Parameters
    ----------
    onx : ModelProto
    domain : str, default=""
        ``""`` and ``"ai.onnx"`` both name the default domain.

    Returns
    -------
    int
    """
    check_model_type(onx)
    versions = opsets_of(onx)
    if (key := "" if domain in _DEFAULT else domain) not in versions:
        raise ValueError(f"The model does not import the domain {domain!r}, only {list(versions)}.")
    return versions[key]


def maskable(opset: int, g: Builder, scores: Value) -> Value:
    """Tell a loss that `scores` may hold −∞, if `opset` has the Where that it then needs."""
    return g.distinct(scores) if find_schema("Where", opset) else scores


def export_at(
    opset: int, g: Builder, inputs: Tensors, outputs: Tensors, name: str
) -> onnx.ModelProto:
    """Built values as a model of `opset`, which may be older than the builder's."""
    newest = onnx.defs.onnx_opset_version()
    if not OLDEST_OPSET <= opset <= newest:
        raise ValueError(f"The opset must be from {OLDEST_OPSET} to {newest}, not {opset}.")

    def portable(op: Op, operands: tuple[Value, ...]) -> list[Value] | None:
        if op.kind == "Equal" and opset < 11 and operands[1].scalar == 0:  # It took no floats.
            return [g.Not(g.cast(operands[0], np.bool_))]
        # onnxruntime has these kernels in float64 only from some version or opset on, if at all.
        lacking = op.kind in ("Clip", "ReduceL1", "Softplus") and op.input.dtype.itemsize == 8
        if lacking and op.kind == "Clip":
            return [g.Min(g.Max(*operands[:2]), operands[2])]
        return [SUBSTITUTES[op.kind](g, op, *operands)] if lacking else None

    results = rewrite(g, list(outputs.values()), replace=portable)
    model = to_model(g, inputs, dict(zip(outputs, results, strict=True)), name=name)
    restate(model, opset)
    try:
        onnx.shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except onnx.shape_inference.InferenceError as error:
        raise ValueError(
            f"The graph {name!r} cannot be written at opset {opset}: {shortened(error)}"
        ) from None
    return model


def restate(model: onnx.ModelProto, target: int) -> None:
    """Give `model` the default opset `target` in place, or raise if its meaning would change."""
    source = opsets_of(model).get("", target)
    if source == target:
        return
    set_opsets(model, {**opsets_of(model), "": target}.items())
    model.ir_version = max(4, helper.find_min_ir_version_for(model.opset_import, True))
    graphs = all_graphs(model.graph)
    for graph in graphs:
        constants = _constants(model.graph) | _constants(graph)
        for node in graph.node:
            if node.domain in _DEFAULT:
                _restate_node(node, source, target, constants)
    read = {name for graph in graphs for node in graph.node for name in node.input}
    read.update(info.name for graph in graphs for info in (*graph.input, *graph.output))
    kept = [tensor for tensor in model.graph.initializer if tensor.name in read]
    del model.graph.initializer[:]
    model.graph.initializer.extend(kept)


def _constants(graph: onnx.GraphProto) -> dict[str, onnx.TensorProto]:
    return {tensor.name: tensor for tensor in graph.initializer}


def _restate_node(
    node: onnx.NodeProto, source: int, target: int, constants: Mapping[str, onnx.TensorProto]
) -> None:
    kind = node.op_type
    old, new = find_schema(kind, source), find_schema(kind, target)
    attributes = {a.name: helper.get_attribute_value(a) for a in node.attribute}
    since = (
        13 if kind in _ALONG_AXIS and attributes.get("axis") != -1 else _NEW_MEANING.get(kind, 0)
    )
    refusal = ValueError(f"This {kind} node of opset {source} has no equal at opset {target}.")
    if old is None or new is None or (source < since) != (target < since):
        raise refusal
    if old.definition.since_version == new.definition.since_version:
        return
    # Before it existed, a size of 0 kept the input's size, which differs only for empty tensors.
    if kind == "Reshape" and "allowzero" not in new.attribute_types:
        attributes.pop("allowzero", None)
    inputs = list(node.input)
    while inputs and len(inputs) > new.definition.max_input:
        name, role = inputs.pop(), old.definition.inputs[len(inputs)].name
        if name and name not in constants:
            raise refusal
        if name:
            attributes[role] = numpy_helper.to_array(constants[name]).tolist()
    attributes = {
        key: value
        for key, value in attributes.items()
        if key in new.attribute_types or value != old.defaults.get(key)
    }
    if attributes.keys() - new.attribute_types.keys() or len(inputs) < new.definition.min_input:
        raise refusal
    if not any(isinstance(value, onnx.GraphProto) for value in attributes.values()):
        restated = node_proto(kind, inputs, list(node.output), attributes, new)
        node.input[:] = inputs
        del node.attribute[:]
        node.attribute.extend(restated.attribute)
