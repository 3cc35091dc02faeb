"""What the estimators need in order to be known to skl2onnx, without importing it."""

from typing import Any

from onnxtrain.skl2onnx_import import after_import


def register_later(kind: type) -> None:
    """Register a class of estimators once skl2onnx is imported. It looks up exact classes."""

    def register() -> None:
        from onnxtrain.estimator.export import registration

        registration.register(kind)

    after_import(register)


def declare_outputs(scope: Any, inputs: Any) -> list[Any]:
    """Declare a classifier's outputs as skl2onnx does. Its converter gives them their types."""
    from skl2onnx.common.data_types import Int64TensorType

    return [scope.declare_local_variable("label", Int64TensorType()), "probabilities"]
