"""Turn an adapted model into the files that are deployed."""

from dataclasses import dataclass
from typing import Any, cast

import numpy as np
from onnx import helper

from onnxtrain.graph import Array, Arrays
from onnxtrain.graph.io.editor import rename, set_tensor
from onnxtrain.graph.io.protos import all_graphs
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.model.onnx.edits.lora.record import Adaptation, AdaptedLayer
from onnxtrain.model.onnx.prepared import PreparedModel


def merged(model: PreparedModel, adaptation: Adaptation, changed: Arrays) -> Skeleton:
    """Add each update to its kernel, if that holds floats, and take its nodes out again."""
    layers, arrays = [x for x in adaptation.layers if x.merges], {**model.arrays, **changed}
    sums = {layer.kernel: cast(Array, _Sum(layer, arrays)) for layer in layers}
    proto = (skeleton := model.with_tensors({**changed, **sums})).proto
    added = {name for layer in layers for name in layer.added}
    for graph in all_graphs(proto.graph):
        lists: list[Any] = [graph.node, graph.initializer, graph.input]
        for items in lists:
            for index in reversed([i for i, item in enumerate(items) if item.name in added]):
                del items[index]
        rename(graph, {new: old for layer in layers for new, old in layer.renamed.items()})
    Adaptation.erase(proto)
    return skeleton.edited(proto)


def separated(
    model: PreparedModel, adaptation: Adaptation, changed: Arrays
) -> tuple[Skeleton, dict[str, Array]]:
    """Make the factors inputs whose default has rank 0, and give their values apart."""
    if twice := [x.kernel for x in adaptation.layers if x.kernel in model.ties.values()]:
        raise ValueError(
            f"The file stores {twice[0]!r} twice, and an adapter would reach only one copy. Save "
            "the merged model, without adapter=."
        )
    factors = {name: changed.get(name, model.arrays[name]) for name in adaptation.factors}
    skeleton = model.with_tensors({n: x for n, x in changed.items() if n not in factors})
    proto, downs = skeleton.proto, {layer.down for layer in adaptation.layers}
    proto.ir_version = max(proto.ir_version, 4)
    for info in [info for info in proto.graph.input if info.name in factors]:
        proto.graph.input.remove(info)
    for tensor in (tensor for tensor in proto.graph.initializer if tensor.name in factors):
        array, is_down = factors[tensor.name], tensor.name in downs
        set_tensor(tensor, array[:, :0] if is_down else array[:0])
        shape = [size or "lora_rank" for size in tensor.dims]
        proto.graph.input.append(
            helper.make_tensor_value_info(tensor.name, tensor.data_type, shape)
        )
    Adaptation.erase(proto)
    return skeleton.edited(proto), factors


def adapted_kernel(layer: AdaptedLayer, arrays: Arrays) -> Array:
    """Compute ``W + scale·A·B``, in the precision of the factors."""
    down, up = arrays[layer.down] * layer.scale, arrays[layer.up]
    return np.asarray(arrays[layer.kernel] + (up.T @ down.T if layer.transposed else down @ up))


@dataclass(frozen=True)
class _Sum:
    """An adapted kernel that is computed when it is read, so that a save holds one at a time."""

    layer: AdaptedLayer
    arrays: Arrays

    @property
    def nbytes(self) -> int:
        return self.arrays[self.layer.kernel].nbytes

    def __array__(self, *_: Any, **__: Any) -> Array:
        name = self.layer.kernel
        with np.errstate(over="ignore"):
            array = adapted_kernel(self.layer, self.arrays).astype(self.arrays[name].dtype)
        if not np.isfinite(array).all():
            raise ValueError(f"The trained {name!r} is too large for the file's {array.dtype}.")
        return array
