"""Edits of ONNX's protobuf messages that leave everything else in them as it is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import onnx
from onnx import helper

from onnxtrain.graph.io.protos import all_graphs, subgraphs
from onnxtrain.model.editing import claim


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
    return computed | {info.name for info in graph.input} | {t.name for t in _stored(graph)}


def _stored(graph: onnx.GraphProto) -> list[onnx.TensorProto]:
    return [*graph.initializer, *(sparse.values for sparse in graph.sparse_initializer)]


def all_names(graph: onnx.GraphProto) -> set[str]:
    """The names of all tensors and nodes, in subgraphs too."""
    graphs = all_graphs(graph)
    return {node.name for each in graphs for node in each.node}.union(*map(own_names, graphs))


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Rename tensors in place, wherever they are defined, described or read."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        info.name = names.get(info.name, info.name)
    for tensor in _stored(graph):
        tensor.name = names.get(tensor.name, tensor.name)
    for note in graph.quantization_annotation:
        note.tensor_name = names.get(note.tensor_name, note.tensor_name)
        for entry in note.quant_parameter_tensor_names:
            entry.value = names.get(entry.value, entry.value)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in subgraphs(node):
            shadowed = own_names(inner)
            rename(inner, {old: new for old, new in names.items() if old not in shadowed})


def make_private(
    graph: onnx.GraphProto, prefix: str, taken: set[str], public: Mapping[str, str]
) -> None:
    """Rename the tensors in `public` as it says, and all else to new names under `prefix`."""
    for each in reversed(all_graphs(graph)):
        given = public if each is graph else {}
        inner = sorted(own_names(each) - given.keys())
        rename(each, {**{name: claim(f"{prefix}/{name}", taken) for name in inner}, **given})
        for node in each.node:
            node.name = claim(f"{prefix}/{node.name or node.op_type + '_node'}", taken)


def add_tensors(model: onnx.ModelProto, tensors: Iterable[onnx.TensorProto]) -> None:
    """Add initializers in place."""
    inputs = {value.name for value in model.graph.input}
    for tensor in tensors:
        model.graph.initializer.append(tensor)
        # Before IR version 4, every initializer had to be an input too.
        if model.ir_version < 4 and tensor.name not in inputs:
            info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
            model.graph.input.append(info)
