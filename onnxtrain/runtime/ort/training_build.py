"""What only the onnxruntime-training build of onnxruntime offers."""

from collections.abc import Iterable

import onnx
import onnxruntime as ort

# The package's own `onnxruntime.training` would import torch.
from onnxruntime.capi import _pybind_state as native

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.runtime.messages import cause_of
from onnxtrain.runtime.ort.session import NATIVE_ERRORS


def require_training_build() -> None:
    if not hasattr(native, "GradientGraphBuilder"):
        raise ImportError(
            "autodiff='onnxruntime-training' needs that package, which takes the place of "
            "onnxruntime and has wheels up to Python 3.12: pip uninstall -y onnxruntime && "
            "pip install onnxruntime-training-cpu==1.19.2. Or keep autodiff='builtin'."
        )


def add_backward_graph(model: onnx.ModelProto, output: str, wrt: Iterable[str]) -> onnx.ModelProto:
    """Give `model` an output ``<name>_grad`` for each of `wrt`, in no fixed order.

    Its nodes read ``<output>_grad``, which it does not declare.
    """
    options = ort.SessionOptions()
    options.log_severity_level = 4
    try:
        # Given a loss to seed, the builder would seed it in float32 whatever its type.
        builder = native.GradientGraphBuilder(
            model.SerializeToString(), {output}, set(wrt), "", options
        )
        builder.build()
        return onnx.ModelProto.FromString(builder.get_model())
    except NATIVE_ERRORS as error:
        raise UnsupportedModelError(
            f"onnxruntime-training cannot differentiate the model: {cause_of(error)}. "
            "Use autodiff='builtin'."
        ) from None
