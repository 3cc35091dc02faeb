"""Read, add, replace and rename the initializers of a model."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import numpy_helper

from onnxtrain.graph import Array, DType
from onnxtrain.graph.io.protos import all_graphs
from onnxtrain.graph.schemas import read_type, to_dtype
from onnxtrain.graph.values import is_float
from onnxtrain.model.editing import claim
from onnxtrain.runtime.memory import is_device_value
from onnxtrain.utils import protos


def add_initializer(
    model: onnx.ModelProto, name: str, value: ArrayLike | onnx.TensorProto
) -> onnx.ModelProto:
    """A copy of a model with one more initializer.

    Parameters
    ----------
    model : ModelProto
    name : str
        A new name, or that of an input, which then has `value` as its default.
    value : ndarray, TensorProto or OrtValue

    Returns
    -------
    ModelProto
    """
    result, array = protos.copy_model(model), _to_array(value)
    inputs = {info.name: info for info in model.graph.input}
    stored = any(tensor.name == name for tensor in model.graph.initializer)
    defined = any(name in protos.own_names(graph) for graph in all_graphs(model.graph))
    if not name or stored or (defined and name not in inputs):
        raise ValueError(
            f"The name {name!r} is empty or already taken. To change the value of an initializer, "
            "use replace_initializers_into_onnx."
        )
    if name in inputs and (dtype := read_type(inputs[name].type)[0]) != array.dtype:
        raise TypeError(f"The model's input {name!r} is {dtype}, but the value is {array.dtype}.")
    protos.add_tensors(result, [numpy_helper.from_array(array, name)])
    return result


def replace_initializers_into_onnx(
    model: onnx.ModelProto, results: Mapping[str, ArrayLike | onnx.TensorProto]
) -> onnx.ModelProto:
    """A copy of a model with new values in some of its initializers.

    Parameters
    ----------
    model : ModelProto
    results : dict of str to ndarray, TensorProto or OrtValue
        Each must have the shape of the initializer with its name, and is cast to its dtype.

    Returns
    -------
    ModelProto
    """
    result = protos.copy_model(model)
    tensors = {tensor.name: tensor for tensor in result.graph.initializer}
    if unknown := [name for name in results if name not in tensors]:
        raise ValueError(
            f"The model has no initializers {unknown}. Its {len(tensors)} initializers include "
            f"{list(tensors)[:10]}."
        )
    for name, value in results.items():
        tensor, array = tensors[name], _to_array(value)
        shape, dtype = tuple(tensor.dims), to_dtype(tensor.data_type)
        if array.shape != shape:
            raise ValueError(f"Initializer {name!r} has shape {shape}, not {array.shape}.")
        array = _cast(name, array, dtype)
        for field, _ in tensor.ListFields():
            if field.name not in ("name", "doc_string", "metadata_props"):
                tensor.ClearField(field.name)
        tensor.MergeFrom(numpy_helper.from_array(array))
    return result


def get_train_initializer(onx: onnx.ModelProto) -> dict[str, tuple[Array, onnx.TensorProto]]:
    """The initializers that a gradient can be taken for: all those of a float type.

    Parameters
    ----------
    onx : ModelProto

    Returns
    -------
    dict of str to (ndarray, TensorProto)
        In the model's order: a copy of the values, and the model's own tensor.
    """
    protos.check_model_type(onx)
    floats = (tensor for tensor in onx.graph.initializer if is_float(to_dtype(tensor.data_type)))
    return {tensor.name: (_to_array(tensor).copy(), tensor) for tensor in floats}


def onnx_rename_weights(onx: onnx.ModelProto) -> onnx.ModelProto:
    """Rename the initializers in place, so that their alphabetical order is the graph's order.

    ``coef`` and ``bias`` become ``I0_coef`` and ``I1_bias``.

    Parameters
    ----------
    onx : ModelProto

    Returns
    -------
    ModelProto
        `onx` itself.
    """
    protos.check_model_type(onx)
    names = [tensor.name for tensor in onx.graph.initializer]
    taken, digits = protos.all_names(onx.graph), len(str(len(names)))
    new = {name: claim(f"I{i:0{digits}}_{name}", taken) for i, name in enumerate(names)}
    protos.rename(onx.graph, new)
    return onx


def _cast(name: str, array: Array, dtype: DType) -> Array:
    """Floats may be rounded, but no number may overflow."""
    if not np.can_cast(array.dtype, dtype, "same_kind"):
        raise TypeError(f"Initializer {name!r} is {dtype}, and cannot hold {array.dtype}.")
    with np.errstate(over="ignore"):
        cast = array.astype(dtype)
    lost = np.isinf(cast) & ~np.isinf(array) if is_float(dtype) else cast != array
    if np.any(lost):
        raise ValueError(f"Initializer {name!r} is {dtype}, and cannot hold {array[lost][0]}.")
    return cast


def _to_array(value: Any) -> Array:
    if not isinstance(value, onnx.TensorProto):
        return np.asarray(value.numpy() if is_device_value(value) else value)
    if value.data_location == onnx.TensorProto.EXTERNAL:
        raise ValueError(f"Tensor {value.name!r} is in an external file. Load it with onnx.load.")
    return numpy_helper.to_array(value)
