"""Take gradients of ONNX models, and teach the engine new operators."""

from onnxtrain.autodiff.derivative import DerivativeOptions, onnx_derivative
from onnxtrain.autodiff.forward_backward import OrtGradientForwardBackward
from onnxtrain.autodiff.gradient_op import GradientOp
from onnxtrain.autodiff.graph_builder import GradientGraphBuilder
from onnxtrain.autodiff.python_op import register_python_op
from onnxtrain.autodiff.rules import (
    GradientNodeAttributeDefinition,
    GradientNodeDefinition,
    register_gradient,
    register_gradient_definition,
)
from onnxtrain.autodiff.torch_export import export_gradient_graph
from onnxtrain.autodiff.training_ops import (
    OnnxBroadcastGradientArgs,
    OnnxFusedMatMul,
    OnnxSoftmaxGrad,
    OnnxYieldOp,
    lower_gradient_ops,
)
from onnxtrain.graph import Op

__all__ = [
    "DerivativeOptions",
    "GradientGraphBuilder",
    "GradientNodeAttributeDefinition",
    "GradientNodeDefinition",
    "GradientOp",
    "OnnxBroadcastGradientArgs",
    "OnnxFusedMatMul",
    "OnnxSoftmaxGrad",
    "OnnxYieldOp",
    "Op",
    "OrtGradientForwardBackward",
    "export_gradient_graph",
    "lower_gradient_ops",
    "onnx_derivative",
    "register_gradient",
    "register_gradient_definition",
    "register_python_op",
]
