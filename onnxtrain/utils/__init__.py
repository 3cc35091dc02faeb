"""Helpers to edit ONNX models, add losses to them, and work with onnxruntime's devices."""

from onnxtrain.utils.devices import (
    device_to_providers,
    get_ort_device,
    get_ort_device_type,
    numpy_to_ort_value,
    ort_device_to_string,
    provider_to_device,
)
from onnxtrain.utils.dtypes import dtype_to_var_type, proto_type_to_dtype
from onnxtrain.utils.functions import function_onnx_graph, get_supported_functions
from onnxtrain.utils.initializers import (
    add_initializer,
    get_train_initializer,
    onnx_rename_weights,
    replace_initializers_into_onnx,
)
from onnxtrain.utils.losses import add_loss_output, penalty_loss_onnx
from onnxtrain.utils.operators import onnx_rewrite_operator
from onnxtrain.utils.opsets import get_onnx_opset

__all__ = [
    "add_initializer",
    "add_loss_output",
    "device_to_providers",
    "dtype_to_var_type",
    "function_onnx_graph",
    "get_onnx_opset",
    "get_ort_device",
    "get_ort_device_type",
    "get_supported_functions",
    "get_train_initializer",
    "numpy_to_ort_value",
    "onnx_rename_weights",
    "onnx_rewrite_operator",
    "ort_device_to_string",
    "penalty_loss_onnx",
    "proto_type_to_dtype",
    "provider_to_device",
    "replace_initializers_into_onnx",
]
