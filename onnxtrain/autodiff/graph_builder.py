"""The interface of onnxruntime-training's gradient builder."""

import os

import onnx

from onnxtrain.autodiff.retraced import Names, Retraced, as_names, gradient_name
from onnxtrain.errors import listed
from onnxtrain.graph import ops_behind
from onnxtrain.graph.io.load import ModelLike, load_model
from onnxtrain.graph.io.save import save_model


class GradientGraphBuilder:
    """Add gradients to a model, as onnxruntime-training's class of this name does.

    The result keeps the model's inputs and outputs, gains an output ``<x>_grad`` for each of
    `x_names`, and runs on stock onnxruntime.

    Parameters
    ----------
    model_bytes : bytes, ModelProto or path
    y_names : set or list of str
        The tensors to differentiate. Each takes its seed from a new input ``<y>_grad``, except
        the loss and the tensors that the loss is computed from.
    x_names : set or list of str
        The inputs, weights or intermediate tensors to differentiate with respect to. Their
        gradients come in this order, or in alphabetical order for a set.
    loss_name : str
        The one of `y_names` that is seeded with ones, or ``""`` for none.
    """

    def __init__(
        self, model_bytes: ModelLike, y_names: Names, x_names: Names, loss_name: str
    ) -> None:
        self._forward = load_model(model_bytes)
        self._y_names, self._x_names = as_names(y_names, "y_names"), as_names(x_names, "x_names")
        if not self._y_names or not self._x_names:
            raise ValueError("y_names and x_names must each name at least one tensor.")
        if loss_name and loss_name not in self._y_names:
            raise ValueError(
                f"loss_name={loss_name!r} is not among y_names={listed(self._y_names)}."
            )
        self._loss_name = loss_name
        self._built: onnx.ModelProto | None = None

    def build(self) -> None:
        """Build the gradients. Raises UnsupportedModelError if a node on the way has none."""
        model = Retraced(self._forward, self._x_names)
        ones = {self._loss_name: model.ones(self._loss_name)} if self._loss_name else {}
        in_loss = {x for op in ops_behind(map(model.tensor, ones)) for x in op.operands}
        fed = {
            name: model.g.like(model.float_tensor(name))
            for name in self._y_names
            if name not in ones and model.tensor(name) not in in_loss
        }
        grads = model.differentiate(ones | fed, self._x_names)
        self._built = model.to_model(
            {gradient_name(name): seed for name, seed in fed.items()},
            [*model.outputs.items(), *((gradient_name(x), grad) for x, grad in grads.items())],
        )

    def get_model(self) -> bytes:
        """The serialized result of `build`."""
        return self._result().SerializeToString()

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the result of `build` to a file."""
        save_model(self._result(), path)

    def _result(self) -> onnx.ModelProto:
        if self._built is None:
            raise RuntimeError("There are no gradients yet: call build() first.")
        return self._built
