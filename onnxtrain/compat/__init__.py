"""onnxcustom's two estimators with its signatures and defaults, and the names used beside them.

The losses, penalties and learning rates that onnxcustom has, and all of `onnxtrain.utils`, can be
imported from here too.
"""

from sklearn.exceptions import ConvergenceWarning

from onnxtrain.compat.base import ConvergenceError
from onnxtrain.compat.forward_backward import OrtGradientForwardBackwardOptimizer
from onnxtrain.compat.loss_graph import OrtGradientOptimizer
from onnxtrain.compat.plotting import plot_onnxs
from onnxtrain.learning import (
    AbsoluteLearningLoss,
    BaseLearningLoss,
    BaseLearningPenalty,
    BaseLearningRate,
    ElasticLearningLoss,
    ElasticLearningPenalty,
    LearningRateSGD,
    LearningRateSGDNesterov,
    NegLogLearningLoss,
    NoLearningPenalty,
    SquareLearningLoss,
)
from onnxtrain.utils import (
    add_initializer,
    add_loss_output,
    device_to_providers,
    dtype_to_var_type,
    function_onnx_graph,
    get_onnx_opset,
    get_ort_device,
    get_ort_device_type,
    get_supported_functions,
    get_train_initializer,
    numpy_to_ort_value,
    onnx_rename_weights,
    onnx_rewrite_operator,
    ort_device_to_string,
    penalty_loss_onnx,
    proto_type_to_dtype,
    provider_to_device,
    replace_initializers_into_onnx,
)

__all__ = [
    "AbsoluteLearningLoss",
    "BaseLearningLoss",
    "BaseLearningPenalty",
    "BaseLearningRate",
    "ConvergenceError",
    "ConvergenceWarning",
    "ElasticLearningLoss",
    "ElasticLearningPenalty",
    "LearningRateSGD",
    "LearningRateSGDNesterov",
    "NegLogLearningLoss",
    "NoLearningPenalty",
    "OrtGradientForwardBackwardOptimizer",
    "OrtGradientOptimizer",
    "SquareLearningLoss",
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
    "plot_onnxs",
    "proto_type_to_dtype",
    "provider_to_device",
    "replace_initializers_into_onnx",
]
