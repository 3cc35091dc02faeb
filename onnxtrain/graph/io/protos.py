"""Walk and convert protobuf models. Nothing recurses, so no nesting is too deep."""

from collections.abc import Iterable, Iterator
from typing import TypeAlias

import onnx
import onnx_ir as ir

from onnxtrain.errors import UnsupportedModelError, shortened

NodeHolder: TypeAlias = onnx.GraphProto | onnx.FunctionProto


def roots(model: onnx.ModelProto) -> list[NodeHolder]:
    """The main graph and the local functions."""
    return [model.graph, *model.functions]


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def graphs_in(root: NodeHolder) -> Iterator[tuple[NodeHolder, int]]:
    """`root` and all its subgraphs in order, each with the number of graphs around it."""
    pending = [(root, 0)]
    while pending:
        body, depth = pending.pop()
        yield body, depth
        inner = [graph for node in body.node for graph in subgraphs(node)]
        pending += [(graph, depth + 1) for graph in reversed(inner)]


def all_graphs(graph: onnx.GraphProto) -> list[onnx.GraphProto]:
    """`graph` and all its subgraphs."""
    return [body for body, _ in graphs_in(graph) if isinstance(body, onnx.GraphProto)]


def stored_tensors(model: onnx.ModelProto) -> Iterator[onnx.TensorProto]:
    """Every tensor in the model: initializers and attributes, in subgraphs and functions too."""
    for root in roots(model):
        for body, _ in graphs_in(root):
            attributes = [attribute for node in body.node for attribute in node.attribute]
            if isinstance(body, onnx.GraphProto):
                yield from body.initializer
            else:
                attributes += body.attribute_proto
            for attribute in attributes:
                yield from [attribute.t] if attribute.HasField("t") else attribute.tensors


def to_ir(proto: onnx.ModelProto) -> ir.Model:
    """Convert to onnx-ir, which has no map types. The result may share tensors with `proto`."""
    if any(_holds_map(info.type) for info in declarations(proto)):
        proto = copy_model(proto)
        for info in declarations(proto):
            if _holds_map(info.type):
                info.ClearField("type")
    try:
        return ir.from_proto(proto)
    except ir.serde.SerdeError as error:
        # The outer messages print whole nodes, weights and all.
        reason: BaseException = error
        while reason.__cause__ is not None:
            reason = reason.__cause__
        raise UnsupportedModelError(f"The model is not valid: {shortened(reason)}") from None


def declarations(proto: onnx.ModelProto) -> Iterator[onnx.ValueInfoProto]:
    yield from (*proto.graph.input, *proto.graph.output, *proto.graph.value_info)


def _holds_map(declared: onnx.TypeProto) -> bool:
    return declared.HasField("map_type") or declared.sequence_type.elem_type.HasField("map_type")


def check_model_type(model: object) -> None:
    if not isinstance(model, onnx.ModelProto):
        raise TypeError(f"Expected an onnx.ModelProto, not {type(model).__name__}. See onnx.load.")


def copy_model(model: onnx.ModelProto) -> onnx.ModelProto:
    check_model_type(model)
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    return copy


def own_names(graph: onnx.GraphProto) -> set[str]:
    """The tensors that a graph defines, without those of its subgraphs."""
    computed = {name for node in graph.node for name in node.output if name}
    return computed | {info.name for info in graph.input} | {t.name for t in initializers_of(graph)}


def initializers_of(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    return [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]


def tensor_names(graph: onnx.GraphProto) -> set[str]:
    """The tensors that a graph and its subgraphs define."""
    return set().union(*map(own_names, all_graphs(graph)))


def opsets_of(model: onnx.ModelProto) -> dict[str, int]:
    """The version of each imported domain, with ``""`` for both names of the default one."""
    return {"" if o.domain == "ai.onnx" else o.domain: o.version for o in model.opset_import}


def set_opsets(model: onnx.ModelProto, versions: Iterable[tuple[str, int]]) -> None:
    """Have a model import each domain once, at the highest of its `versions`."""
    highest = dict(sorted(versions))
    del model.opset_import[:]
    model.opset_import.extend(onnx.helper.make_opsetid(*item) for item in highest.items())
