"""Read the dense layer that gives a model's scores."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from onnxtrain.graph import Array, Arrays, Builder, Value
from onnxtrain.graph.values import is_float, look_past
from onnxtrain.model.onnx.prepared import PreparedModel

_SAME_VALUES = ("Cast", "Identity")


@dataclass(frozen=True)
class Dense:
    """``features·kernel + bias``, by the names of its tensors."""

    node: str
    features: str
    kernel: str
    bias: str | None
    #: Whether the kernel is stored with a row for each score.
    transposed: bool
    #: Whether the features are the model's one input, a matrix, so that the model is linear.
    alone: bool

    @classmethod
    def behind(cls, model: PreparedModel, scores: str) -> Self | None:
        """Find the layer whose result is the tensor `scores`, if there is one."""
        g = Builder()
        stored = {
            name: g.input(name, model.precision.get(array.dtype, array.dtype), array.shape)
            for name, array in model.arrays.items()
            if is_float(array.dtype)
        }
        tensors = model.trace_declared(g, stored, outputs=[scores])
        weights = {value: name for name, value in stored.items()}
        result, bias = _before_reshapes(tensors[scores]), None
        if add := result.made_by("Add"):
            result, bias = (look_past(x, *_SAME_VALUES) for x in add.inputs)
            result, bias = (bias, result) if result in weights else (result, bias)
        op = result.made_by("Gemm", "MatMul")
        if op is None or op.get("transA") or (op.get("alpha", 1), op.get("beta", 1)) != (1, 1):
            return None
        if (own := op.optional(2)) is not None:
            if bias is not None:
                return None
            bias = look_past(own, *_SAME_VALUES)
        kernel, transposed = look_past(op.inputs[1], *_SAME_VALUES), bool(op.get("transB"))
        if (swap := kernel.made_by("Transpose")) and list(swap.get("perm") or (1, 0)) == [1, 0]:
            kernel, transposed = look_past(swap.input, *_SAME_VALUES), not transposed
        if kernel not in weights or (bias is not None and bias not in weights):
            return None
        shape = model.arrays[weights[kernel]].shape
        width = shape[not transposed] if len(shape) == 2 else 1
        if len(shape) > 2 or (bias is not None and bias.dims[-1:] not in ((), (1,), (width,))):
            return None
        if bias is not None and any(size != 1 for size in bias.dims[:-1]):
            return None
        features = op.input
        while is_float(features.dtype) and (cast := features.made_by(*_SAME_VALUES)):
            features = cast.input
        names = {value: name for name, value in reversed(tensors.items())}
        if features not in names:
            return None
        inputs = [tensors.get(name) for name in model.inputs]
        alone = inputs == [_before_reshapes(features)] and len(features.shape or ()) == 2
        shift = None if bias is None else weights[bias]
        return cls(op.name, names[features], weights[kernel], shift, transposed, alone)

    def weights(self, arrays: Arrays) -> tuple[Array, Array]:
        """Give the kernel with a column for each score, and a bias for each."""
        kernel = arrays[self.kernel]
        kernel = kernel.T if self.transposed else kernel.reshape(len(kernel), -1)
        bias = np.zeros(1, kernel.dtype) if self.bias is None else arrays[self.bias].ravel()
        return kernel, np.broadcast_to(bias, kernel.shape[1])


def _before_reshapes(value: Value) -> Value:
    """Look past the steps that change neither the rows nor their values, but for axes of size 1."""
    while op := value.made_by(*_SAME_VALUES, "Reshape", "Flatten", "Squeeze", "Unsqueeze"):
        before, after = ([n for n in (x.shape or ())[1:] if n != 1] for x in (op.input, value))
        if before != after or not is_float(value.dtype):
            break
        value = op.input
    return value
