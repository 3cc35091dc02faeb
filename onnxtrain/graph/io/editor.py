"""Edit a user's model in place. Whatever is not edited keeps every byte."""

import itertools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import onnx
from onnx import helper, numpy_helper

from onnxtrain.graph.io import protos
from onnxtrain.graph.schemas import BASE_OPSET, node_proto
from onnxtrain.graph.values import Array


class Editor:
    """Adds nodes and tensors to a model at its own opset, under new names that start with `prefix`.

    Attributes
    ----------
    graph : GraphProto
        The graph that gets new nodes: the main one, unless it is set to a subgraph.
    position : int
        The index at which the next node goes: the end, unless it is set.
    """

    def __init__(
        self, model: onnx.ModelProto, prefix: str = "", reserved: Iterable[str] = ()
    ) -> None:
        self.model, self.prefix = model, prefix
        self.graph, self.position = model.graph, len(model.graph.node)
        self._tensors = protos.tensor_names(model.graph) | set(reserved)
        self._nodes = {
            node.name for g in protos.all_graphs(model.graph) for node in g.node
        } | self._tensors

    def unique(self, name: str) -> str:
        """Reserve `name` for a tensor, with a number added if it is taken."""
        return claim(name, self._tensors)

    def constant(self, array: Array, name: str) -> str:
        """Add the initializer ``<prefix>.<name>``, and return its name."""
        name = self.unique(f"{self.prefix}.{name}")
        self.add_initializers([numpy_helper.from_array(array, name)])
        return name

    def add_initializers(self, tensors: Iterable[onnx.TensorProto]) -> None:
        graph = self.model.graph
        inputs = {value.name for value in graph.input}
        for tensor in tensors:
            graph.initializer.append(tensor)
            # Before IR version 4, every initializer had to be an input too.
            if self.model.ir_version < 4 and tensor.name not in inputs:
                info = helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims)
                graph.input.append(info)

    def op(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        """Add a standard operator, and return the name of its output."""
        if all(entry.domain for entry in self.model.opset_import):
            self.model.opset_import.add(
                domain="", version=protos.opsets_of(self.model).get("", BASE_OPSET)
            )
        name = self.unique(f"{self.prefix}/{op_type}")
        node = node_proto(op_type, inputs, [name], attributes, None)
        node.name = name
        self._insert(node)
        return name

    def splice(self, fragment: onnx.GraphProto, public: Mapping[str, str]) -> None:
        """Add a graph's nodes and initializers. `public` names the tensors that the model shares.

        Everything else in `fragment` is renamed under the prefix, in place.
        """
        self._tensors.update(public.values())
        for graph in reversed(protos.all_graphs(fragment)):
            given = public if graph is fragment else {}
            private = sorted(protos.own_names(graph) - given.keys())
            rename(graph, {**{n: self.unique(f"{self.prefix}/{n}") for n in private}, **given})
            for node in graph.node:
                node.name = claim(
                    f"{self.prefix}/{node.name or node.op_type + '_node'}", self._nodes
                )
        for node in fragment.node:
            self._insert(node)
        self.add_initializers(fragment.initializer)

    def replace(self, results: Sequence[str] = ()) -> None:
        """Remove the node at `position`. The tensors `results` take the names of its outputs."""
        names = dict(zip(results, self.graph.node[self.position].output, strict=False))
        del self.graph.node[self.position]
        if names:
            rename(self.graph, names)

    def _insert(self, node: onnx.NodeProto) -> None:
        self.graph.node.insert(self.position, node)
        self.position += 1


def claim(name: str, taken: set[str]) -> str:
    """Add `name` to `taken` and return it, with a number appended if it was already there."""
    candidates = (f"{name}_{n}" if n else name for n in itertools.count())
    taken.add(found := next(candidate for candidate in candidates if candidate not in taken))
    return found


def rename(graph: onnx.GraphProto, names: Mapping[str, str]) -> None:
    """Rename tensors in place, wherever they are defined, described or read."""
    for info in (*graph.input, *graph.output, *graph.value_info):
        info.name = names.get(info.name, info.name)
    for tensor in protos.initializers_of(graph):
        tensor.name = names.get(tensor.name, tensor.name)
    for note in graph.quantization_annotation:
        note.tensor_name = names.get(note.tensor_name, note.tensor_name)
        for entry in note.quant_parameter_tensor_names:
            entry.value = names.get(entry.value, entry.value)
    for node in graph.node:
        node.input[:] = [names.get(name, name) for name in node.input]
        node.output[:] = [names.get(name, name) for name in node.output]
        for inner in protos.subgraphs(node):
            shadowed = protos.own_names(inner)
            rename(inner, {old: new for old, new in names.items() if old not in shadowed})


def set_tensor(tensor: onnx.TensorProto, array: Array) -> None:
    """Give a stored tensor new content in place. It keeps its name and its notes."""
    if tensor.data_location == onnx.TensorProto.EXTERNAL:
        tensor.ClearField("data_location")
    for part, _ in tensor.ListFields():
        if part.name == "dims" or part.name.endswith("_data"):
            tensor.ClearField(part.name)
    tensor.MergeFrom(numpy_helper.from_array(array))
