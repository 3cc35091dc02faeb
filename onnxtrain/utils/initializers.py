"""Read, add, replace and rename the initializers of a model."""

from collections.abc import Mapping
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import numpy_helper

from onnxtrain.errors import listed
from onnxtrain.graph import Array, DType
from onnxtrain.graph.io.editor import Editor, rename, set_tensor
from onnxtrain.graph.io.protos import check_model_type, copy_model, tensor_names
from onnxtrain.graph.schemas import read_type, to_dtype
from onnxtrain.graph.values import is_float
from onnxtrain.runtime.memory import is_device_value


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
    result, array = copy_model(model), _to_array(value)
    inputs = {info.name: info for info in model.graph.input}
    stored = any(tensor.name == name for tensor in model.graph.initializer)
    defined = name in tensor_names(model.graph)
    if not name or stored or (defined and name not in inputs):
        raise ValueError(
            f"The name {name!r} is empty or already taken. To change the value of an initializer, "
            "use replace_initializers_into_onnx."
        )
    if name in inputs and (dtype := read_type(inputs[name].type)[0]) != array.dtype:
        raise TypeError(f"The model's input {name!r} is {dtype}, but the value is {array.dtype}.")
    Editor(result).add_initializers([numpy_helper.from_array(array, name)])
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
    result = copy_model(model)
    tensors = {tensor.name: tensor for tensor in result.graph.initializer}
    if unknown := [name for name in results if name not in tensors]:
        raise ValueError(
            f"The model has no initializers {listed(unknown)}. Its {len(tensors)} initializers "
            f"include {listed(tensors)}."
        )
    for name, value in results.items():
        tensor, array = tensors[name], _to_array(value)
        shape, dtype = tuple(tensor.dims), to_dtype(tensor.data_type)
        if array.shape != shape:
            raise ValueError(f"Initializer {name!r} has shape {shape}, not {array.shape}.")
        set_tensor(tensor, _cast(name, array, dtype))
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
    check_model_type(onx)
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
    check_model_type(onx)
    names = [tensor.name for tensor in onx.graph.initializer]
    edit, digits = Editor(onx), len(str(len(names)))
    new = {name: edit.unique(f"I{i:0{digits}}_{name}") for i, name in enumerate(names)}
    rename(onx.graph, new)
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
