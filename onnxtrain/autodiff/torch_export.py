"""The gradient graph of a torch module and its loss."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import onnx

from onnxtrain.autodiff.graph_builder import GradientGraphBuilder
from onnxtrain.graph.schemas import BASE_OPSET

if TYPE_CHECKING:
    from torch import Tensor
    from torch.nn import Module


def export_gradient_graph(
    model: Module,
    loss_fn: Callable[[Any, Any], Tensor],
    example_input: Tensor,
    example_labels: Tensor,
    gradient_graph_path: str | os.PathLike[str],
    opset_version: int = BASE_OPSET,
) -> None:
    """Save an ONNX model that computes a torch module's output, its loss and the gradients.

    The file takes ``input`` and ``labels``, with any number of rows. Each parameter may be fed
    under its name in ``model.named_parameters()``, and otherwise keeps its present value. The
    file returns ``output``, ``loss``, and ``<name>_grad`` for each parameter that requires a
    gradient. This needs the ``torch`` extra.

    Parameters
    ----------
    model : torch.nn.Module
        It takes one tensor and returns one. It is exported in the mode that it is in.
    loss_fn : callable
        ``loss_fn(output, labels)``.
    example_input, example_labels : torch.Tensor
        A batch to trace them with.
    gradient_graph_path : path
    opset_version : int, default=21
        Gradients are written at opset 21 or later, so a lower one is raised to 21.
    """
    trained = [name for name, parameter in model.named_parameters() if parameter.requires_grad]
    if not trained:
        raise ValueError("The module has no parameter that requires a gradient.")
    forward = _export(model, loss_fn, example_input, example_labels, max(opset_version, BASE_OPSET))
    builder = GradientGraphBuilder(forward, ["loss"], trained, "loss")
    builder.build()
    builder.save(gradient_graph_path)


def _export(
    model: Module, loss_fn: Callable[[Any, Any], Tensor], x: Tensor, labels: Tensor, opset: int
) -> onnx.ModelProto:
    try:
        import onnxscript  # noqa: F401
        import torch
    except ImportError as error:
        raise ImportError(
            'export_gradient_graph needs PyTorch. In the clone of onnxtrain: pip install ".[torch]"'
        ) from error

    parameters = {name: parameter.detach() for name, parameter in model.named_parameters()}

    class BatchStatistics(torch.overrides.TorchFunctionMode):  # type: ignore[misc]
        # torch's exporter would silently use the running statistics in training mode too.
        def __torch_function__(
            self, function: Any, types: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            if function is torch.nn.functional.batch_norm and kwargs["training"]:
                return _standardize(args[0], kwargs["weight"], kwargs["bias"], kwargs["eps"])
            return function(*args, **(kwargs or {}))

    class WithLoss(torch.nn.Module):  # type: ignore[misc]
        # As inputs, the parameters keep their names and cannot be merged or folded away.
        def forward(self, x: Tensor, labels: Tensor, values: list[Tensor]) -> tuple[Tensor, Tensor]:
            # In training mode, normalizations write to their buffers.
            given = {name: buffer.clone() for name, buffer in model.named_buffers()}
            given.update(zip(parameters, values, strict=True))
            with BatchStatistics():
                output = torch.func.functional_call(model, given, (x,))
            return output, loss_fn(output, labels)

    program = torch.onnx.export(
        WithLoss().eval(),
        (x, labels, list(parameters.values())),
        input_names=["input", "labels", *parameters],
        output_names=["output", "loss"],
        dynamic_shapes=({0: "batch_size"}, {0: torch.export.Dim.DYNAMIC}, [{} for _ in parameters]),
        opset_version=opset,
        verbose=False,
    )
    assert program is not None
    proto: onnx.ModelProto = program.model_proto
    proto.graph.initializer.extend(
        onnx.numpy_helper.from_array(value.cpu().numpy(), name)
        for name, value in parameters.items()
    )
    return proto


def _standardize(x: Tensor, weight: Tensor | None, bias: Tensor | None, epsilon: float) -> Tensor:
    """Batch normalization with the statistics of the batch."""
    axes, per_channel = [0, *range(2, x.ndim)], [-1, *[1] * (x.ndim - 2)]
    centred = x - x.mean(axes, keepdim=True)
    y = centred / ((centred * centred).mean(axes, keepdim=True) + epsilon).sqrt()
    y = y if weight is None else y * weight.reshape(per_channel)
    return y if bias is None else y + bias.reshape(per_channel)
