"""Find the float tensors that a model stores, and write new values back to them."""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np
import onnx
import onnx_ir as ir

from onnxtrain.graph.importer.scopes import Renamed
from onnxtrain.graph.io.editor import set_tensor
from onnxtrain.graph.io.protos import all_graphs, copy_model
from onnxtrain.graph.values import Array, Arrays


@dataclass(frozen=True)
class Slot:
    """Where a weight is kept, if not simply in the tensor of its name."""

    #: The first output of the node that holds it, and the attribute. Or the tensor, and None.
    owner: str
    attribute: str | None = None
    #: A binary classifier's weight is stored twice, as ``-w`` and ``w`` along this axis.
    mirror_axis: int | None = None


def read_tensors(model: ir.Model, hollow: Arrays) -> tuple[dict[str, Array], set[str]]:
    """List every float initializer and Constant, in subgraphs too, and the names of the latter.

    `hollow` has the content of the main graph's initializers that hold none.
    """
    for name, array in hollow.items():
        model.graph.initializers[name].const_value = ir.Tensor(array)
    arrays: dict[str, Array] = {}
    in_nodes: set[str] = set()
    for name, tensor, in_node in _tensors(model):
        if tensor.dtype.is_floating_point() and tensor.dtype.itemsize >= 2 and tensor.size:
            arrays[name] = np.asarray(tensor.numpy())
            if in_node:
                in_nodes.add(name)
    for name, value in model.graph.initializers.items():
        if name in arrays:  # Or each trace would make its own copy.
            value.const_value = ir.Tensor(arrays[name])
    return arrays, in_nodes


def _tensors(model: ir.Model) -> Iterator[tuple[str, ir.TensorProtocol, bool]]:
    for graph in model.graphs():
        for name, value in graph.initializers.items():
            if value.const_value is not None:
                yield name, value.const_value, False
        for node in graph:
            if (
                node.op_type == "Constant"
                and not node.domain
                and "sparse_value" not in node.attributes
            ):
                tensor = ir.convenience.get_const_tensor(node.outputs[0])
                if tensor is not None:
                    yield node.outputs[0].name or "", tensor, True


def write_tensors(
    proto: onnx.ModelProto, weights: Arrays, slots: Mapping[str, Slot], renamed: Renamed
) -> onnx.ModelProto:
    """Make a copy of `proto` that differs from it only in these weights."""
    result = copy_model(proto)
    holders: dict[str, list[onnx.TensorProto | onnx.NodeProto]] = defaultdict(list)
    for place, graph in enumerate(all_graphs(result.graph)):
        for tensor in graph.initializer:
            holders[renamed.get((place, tensor.name), tensor.name)].append(tensor)
        for node in (node for node in graph.node if node.output):
            holders[renamed.get((place, node.output[0]), node.output[0])].append(node)
    for name, array in weights.items():
        slot = slots.get(name, Slot(name))
        if slot.mirror_axis is not None:
            array = np.concatenate([-array, array], slot.mirror_axis)
        for holder in holders[slot.owner]:
            _write(holder, slot, array)
    return result


def _write(holder: onnx.TensorProto | onnx.NodeProto, slot: Slot, array: Array) -> None:
    if isinstance(holder, onnx.TensorProto):
        set_tensor(holder, array)
        return
    attribute = next(a for a in holder.attribute if slot.attribute in (None, a.name))
    if attribute.type == onnx.AttributeProto.TENSOR:
        set_tensor(attribute.t, array)
    elif attribute.type == onnx.AttributeProto.FLOAT:
        attribute.f = array.item()
    else:
        attribute.floats[:] = array.ravel().tolist()
