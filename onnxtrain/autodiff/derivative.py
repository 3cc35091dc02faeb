"""The gradient of a model, as a model."""

import enum
import os

import onnx

from onnxtrain.autodiff.retraced import Names, Retraced, as_names, gradient_name
from onnxtrain.errors import listed
from onnxtrain.graph import Value
from onnxtrain.graph.importer.domains.microsoft import YIELD
from onnxtrain.graph.io.load import ModelLike
from onnxtrain.graph.io.save import save_model


class DerivativeOptions(enum.IntFlag):
    """What `onnx_derivative` builds. Options combine with ``|``.

    Attributes
    ----------
    Zero
        The result takes ``<output>_grad`` for each float output, and returns only gradients.
    KeepYieldOp
        A ``com.microsoft::YieldOp`` node gives each ``<output>_grad``, as in the graphs of
        onnxruntime-training. `lower_gradient_ops` turns them into inputs.
    KeepOutputs
        The model's own outputs come first, and the gradients follow.
    FillGrad
        Each ``<output>_grad`` is all ones, which gives the gradient of the sum of the outputs.
    Loss
        Only the tensor named `loss` is differentiated. It is returned ahead of the gradients.
    """

    Zero = 0
    KeepYieldOp = 1
    KeepOutputs = 2
    FillGrad = 4
    Loss = 8


_SEEDED_WITH_ONES = DerivativeOptions.FillGrad | DerivativeOptions.Loss


def onnx_derivative(
    onx: ModelLike,
    weights: Names | None = None,
    inputs: Names | None = None,
    options: DerivativeOptions = DerivativeOptions.Zero,
    loss: str | None = None,
    label: Names | None = None,
    path_name: str | os.PathLike[str] | None = None,
) -> onnx.ModelProto:
    """Build a model that computes the gradients of `onx`, in standard operators.

    For each input and weight ``x`` it returns ``x_grad = Σ y_grad · ∂y/∂x``, summed over the
    float outputs ``y``. The output of a ZipMap counts as the matrix of its probabilities.

    Parameters
    ----------
    onx : ModelProto, bytes or path
    weights : str or list of str, optional
        Stored tensors: initializers, Constant nodes, or ``<node>.coefficients`` and
        ``<node>.intercepts`` of a linear model. By default, all the float ones that the outputs
        vary with, except running statistics and settings such as Clip's bounds.
    inputs : str or list of str, optional
        By default, all the float inputs that the outputs vary with, except `label`.
    options : DerivativeOptions, default=DerivativeOptions.Zero
    loss : str, optional
        With ``DerivativeOptions.Loss``, the tensor whose sum to differentiate. By default "loss".
    label : str or list of str, optional
        The inputs that hold the targets, and so need no gradient.
    path_name : path, optional
        A file to save the result in.

    Returns
    -------
    ModelProto
        It takes the inputs of `onx`, then each ``y_grad``, which must have the shape of ``y``.
        The weights may be fed too, and otherwise keep their values. It returns the gradients of
        the inputs, then those of the weights. Its opset is that of `onx`, and at least 21.

    Raises
    ------
    UnsupportedModelError
        Lists the nodes that the gradient cannot pass.
    ValueError
        If a name is unknown, or the outputs do not vary with a tensor that was named.
    """
    options = _checked(options, loss)
    named_inputs = [] if inputs is None else as_names(inputs, "inputs")
    named_weights = [] if weights is None else as_names(weights, "weights")
    model = Retraced(onx, [*named_inputs, *named_weights])
    data = _float_inputs(model, label)
    optional = [*(data if inputs is None else ()), *(model.weights if weights is None else ())]
    wrt = [*(data if inputs is None else named_inputs)]
    wrt += model.weights if weights is None else named_weights
    if not wrt:
        raise ValueError("There is no float input or weight to differentiate with respect to.")

    kept = dict(model.outputs) if DerivativeOptions.KeepOutputs in options else {}
    if DerivativeOptions.Loss in options:
        finals = [loss or "loss"]
        kept[finals[0]] = model.tensor(finals[0])
    elif not (finals := [name for name in model.outputs if model.is_float(name)]):
        raise ValueError(
            f"None of the model's outputs, {listed(model.outputs)}, is a float tensor."
        )
    seeds = _seeds(model, finals, options)
    grads = model.differentiate(seeds, wrt, set(optional) - {*named_inputs, *named_weights})

    fed = not options & (_SEEDED_WITH_ONES | DerivativeOptions.KeepYieldOp)
    result = model.to_model(
        {gradient_name(name): seed for name, seed in seeds.items()} if fed else {},
        [*kept.items(), *((gradient_name(name), grad) for name, grad in grads.items())],
        feedable=grads,
    )
    if path_name is not None:
        save_model(result, path_name)
    return result


def _checked(options: DerivativeOptions, loss: str | None) -> DerivativeOptions:
    if not isinstance(options, DerivativeOptions):
        raise TypeError(f"options must be DerivativeOptions, not {options!r}.")
    if DerivativeOptions.KeepYieldOp in options and options & _SEEDED_WITH_ONES:
        raise ValueError("KeepYieldOp asks for the seeds, which FillGrad and Loss set to ones.")
    if loss is not None and DerivativeOptions.Loss not in options:
        raise ValueError(f"loss={loss!r} needs options=DerivativeOptions.Loss.")
    return options


def _float_inputs(model: Retraced, label: Names | None) -> list[str]:
    labels = [] if label is None else as_names(label, "label")
    if unknown := [name for name in labels if name not in model.inputs]:
        raise ValueError(
            f"label has {listed(unknown)}, but the model's inputs are {listed(model.inputs)}."
        )
    return [name for name in model.inputs if name not in labels and model.is_float(name)]


def _seeds(model: Retraced, finals: list[str], options: DerivativeOptions) -> dict[str, Value]:
    if options & _SEEDED_WITH_ONES:
        return {name: model.ones(name) for name in finals}
    values = [model.float_tensor(name) for name in finals]
    if DerivativeOptions.KeepYieldOp not in options:
        return {name: model.g.like(y) for name, y in zip(finals, values, strict=True)}
    attributes = {"full_shape_outputs": list(range(len(values)))}
    seeds = dict(zip(finals, model.g.typed(YIELD, values, attributes, values), strict=True))
    for name, seed in seeds.items():
        seed.name = gradient_name(name)
    return seeds
