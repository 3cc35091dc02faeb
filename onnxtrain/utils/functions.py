"""Stand-alone graphs for the pieces of a training step, generated from the learning classes."""

import inspect
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike

from onnxtrain.graph import Builder, DType, Value
from onnxtrain.graph.schemas import BASE_OPSET
from onnxtrain.learning import (
    BaseLearningLoss,
    ElasticLearningPenalty,
    LearningRateSGD,
    LearningRateSGDNesterov,
    Step,
)
from onnxtrain.learning.base import gradient_of_sum
from onnxtrain.learning.losses import weighted_losses
from onnxtrain.learning.penalties import penalty_step
from onnxtrain.learning.step import Memory
from onnxtrain.utils.opsets import export_at, maskable

_Outputs: TypeAlias = dict[str, Value]


class _Graph:
    """A builder that lists its inputs as they are declared."""

    def __init__(self, opset: int, dtype: DType) -> None:
        self.g, self.opset, self.dtype = Builder(opset), opset, dtype
        self.inputs: dict[str, Value] = {}

    def input(
        self, name: str, shape: Sequence[int | str | None] | None = None, dtype: DType | None = None
    ) -> Value:
        if name in ("", "Y", "Y_grad", *self.inputs):
            raise ValueError(f"The name {name!r} is empty or already taken.")
        self.inputs[name] = self.g.input(name, dtype or self.dtype, shape)
        return self.inputs[name]


def _axpy(graph: _Graph) -> _Outputs:
    x1, x2, alpha = graph.input("X1"), graph.input("X2"), graph.input("alpha", [1])
    step = Step(-alpha, graph.g.constant(1, graph.dtype), Memory(x2))
    return {"Y": LearningRateSGD().update(graph.g, x2, x1, step)}


def _momentum(nesterov: bool, graph: _Graph) -> _Outputs:
    x1, x2, velocity = map(graph.input, ("X1", "X2", "G"))
    step = Step(-graph.input("alpha", [1]), graph.g.constant(1, graph.dtype), Memory(x2))
    step.memory["velocity"] = velocity
    beta: Any = graph.input("beta", [1])  # The rule's formula takes a value as well as a number.
    new = LearningRateSGDNesterov(momentum=beta, nesterov=nesterov).update(graph.g, x2, x1, step)
    return {"Y": new, "Z": step.memory["velocity"]}


def _copy(graph: _Graph) -> _Outputs:
    return {"Y": graph.input("X")}


def _zero(graph: _Graph) -> _Outputs:
    return {"Y": graph.g.full_like(graph.input("X"), 0)}


def _linear_regression(graph: _Graph) -> _Outputs:
    x, a = graph.input("X", ["N", "K"]), graph.input("A", ["K", "C"])
    y = x @ a + graph.input("B")
    return {"Y": graph.g.assume(y, x @ a)}


def _loss(
    name: str, graph: _Graph, weight_name: str | None = None, multiply: float = 1, **kwargs: Any
) -> _Outputs:
    g, loss = graph.g, BaseLearningLoss.select(name, **kwargs)
    loss.check()
    label_type = np.dtype(np.int64) if name == "log" else None
    expected, predicted = graph.input("X1", [None, None], label_type), graph.input("X2", ["N", "C"])
    weight = None if weight_name is None else graph.input(weight_name, [None])
    # Reshape fails where targets of another size would broadcast.
    expected = g.assume(g.reshape_like(g.cast(expected, graph.dtype), predicted), predicted)
    scores = maskable(graph.opset, g, predicted) if name in ("log", "poisson") else predicted
    losses = multiply * weighted_losses(g, loss, scores, expected, weight)
    return {"Y": g.reshape(g.sum(losses), [1]), "Y_grad": gradient_of_sum(g, losses, predicted)}


def _square(output: str, graph: _Graph, weight_name: str | None = None) -> _Outputs:
    return {output: _loss("squared_error", graph, weight_name, multiply=2)[output]}


def _elastic(l1: float, l2: float) -> ElasticLearningPenalty:
    penalty = ElasticLearningPenalty(l1, l2)
    penalty.check()
    return penalty


def _penalized_loss(
    graph: _Graph, l1_weight: float = 0.01, l2_weight: float = 0.01, n_tensors: int = 1
) -> _Outputs:
    if n_tensors < 1:
        raise ValueError(f"n_tensors must be 1 or more, not {n_tensors}.")
    penalty, loss = _elastic(l1_weight, l2_weight), graph.input("loss")
    return {
        "Y": sum((penalty.total(graph.g, graph.input(f"W{i}")) for i in range(n_tensors)), loss)
    }


def _penalty_gradient(graph: _Graph, l1_weight: float = 0.01, l2_weight: float = 0.01) -> _Outputs:
    g, x = graph.g, graph.input("X")
    flat = _flat(g, x)
    total = _elastic(l1_weight, l2_weight).total(g, flat)
    grad = gradient_of_sum(g, total, flat)
    return {"Y": g.reshape(total, [1]), "Y_grad": g.reshape_like(grad, x)}


def _penalty_update(graph: _Graph, l1: float = 1e-4, l2: float = 1e-4) -> _Outputs:
    g, x = graph.g, graph.input("X")
    new = penalty_step(g, _elastic(l1, l2), _flat(g, x), g.constant(1, graph.dtype))
    return {"Y": g.reshape_like(new, x)}


def _flat(g: Builder, x: Value) -> Value:
    """The gradient with respect to a tensor of unknown rank would need opset 13, and more nodes."""
    return g.distinct(g.reshape(x, [-1]))


_FUNCTIONS: dict[str, Callable[..., _Outputs]] = {
    "axpy": _axpy,
    "axpyw": partial(_momentum, False),
    "axpyw2": partial(_momentum, True),
    "copy": _copy,
    "zero": _zero,
    "linear_regression": _linear_regression,
    "square_error": partial(_square, "Y"),
    "grad_square_error": partial(_square, "Y_grad"),
    "grad_loss_square_error": partial(_loss, "squared_error", multiply=2),
    "grad_loss_absolute_error": partial(_loss, "absolute_error"),
    "grad_loss_elastic_error": partial(_loss, "elastic_error"),
    "grad_loss_huber_error": partial(_loss, "huber"),
    "grad_loss_epsilon_insensitive_error": partial(_loss, "epsilon_insensitive"),
    "grad_loss_poisson_error": partial(_loss, "poisson"),
    "grad_loss_hinge_error": partial(_loss, "hinge"),
    "grad_sigmoid_neg_log_loss_error": partial(_loss, "log", multi_class="ovr"),
    "grad_softmax_neg_log_loss_error": partial(_loss, "log", multi_class="softmax"),
    "n_penalty_elastic_error": _penalized_loss,
    "grad_penalty_elastic_error": _penalty_gradient,
    "update_penalty_elastic_error": _penalty_update,
}


def get_supported_functions() -> dict[str, Callable[..., onnx.ModelProto]]:
    """The graphs that `function_onnx_graph` can make.

    Returns
    -------
    dict of str to callable
        Each name, with a function that takes the other arguments of `function_onnx_graph`.
    """
    return {name: partial(function_onnx_graph, name) for name in _FUNCTIONS}


def function_onnx_graph(
    name: str,
    target_opset: int | None = None,
    dtype: DTypeLike = np.float32,
    weight_name: str | None = None,
    **kwargs: Any,
) -> onnx.ModelProto:
    """A model for one piece of a training step.

    Parameters
    ----------
    name : str
        Inputs are in the order given here. ``alpha`` and ``beta`` have shape ``[1]``.

        - ``"axpy"`` (X1, X2, alpha): ``Y = X2 + alpha·X1``.
        - ``"axpyw"`` (X1, X2, G, alpha, beta): ``Y = X2 + Z`` and ``Z = alpha·X1 + beta·G``.
        - ``"axpyw2"``: the same with Nesterov's ``Y = X2 + alpha·X1 + beta·Z``.
        - ``"copy"``, ``"zero"`` (X): ``Y = X``, or zeros like it.
        - ``"linear_regression"`` (X, A, B): ``Y = X·A + B``.
        - ``"grad_loss_<loss>_error"`` (X1, X2): the loss ``Y`` of the predicted matrix X2 against
          the expected X1, summed over the rows, and its gradient ``Y_grad`` with respect to X2.
          The loss is ``square`` (``Σd²``), ``absolute``, ``elastic``, ``huber``,
          ``epsilon_insensitive``, ``poisson`` or ``hinge``.
        - ``"grad_sigmoid_neg_log_loss_error"``, ``"grad_softmax_neg_log_loss_error"``: the same
          for log loss. X2 holds logits, and X1 int64 zeros and ones in the same shape.
        - ``"square_error"``, ``"grad_square_error"``: only ``Y``, or only ``Y_grad``.
        - ``"n_penalty_elastic_error"`` (loss, W0, W1, …): the loss plus
          ``l1_weight·Σ|W| + l2_weight·ΣW²`` for each of ``n_tensors`` weights.
        - ``"grad_penalty_elastic_error"`` (X): that penalty ``Y``, and its gradient ``Y_grad``.
        - ``"update_penalty_elastic_error"`` (X): ``X·(1 − 2·l2)``, moved by ``l1`` toward 0.
    target_opset : int, default=21
        All the graphs can be had from opset 11 on.
    dtype : dtype, default=float32
    weight_name : str, optional
        For a loss: a last input, of shape ``[N]``, with a factor for each row.
    **kwargs
        For a loss, the parameters of its class, and a factor ``multiply`` on that class's formula
        (2 for the square loss, else 1). For a penalty, ``l1_weight`` and ``l2_weight`` (0.01) and
        ``n_tensors`` (1), or ``l1`` and ``l2`` (1e-4).

    Returns
    -------
    ModelProto
    """
    if name not in _FUNCTIONS:
        raise ValueError(f"Unknown function {name!r}: expected one of {list(_FUNCTIONS)}.")
    if np.dtype(dtype).kind != "f":
        raise TypeError(f"dtype must be a float type, not {np.dtype(dtype)}.")
    opset = BASE_OPSET if target_opset is None else target_opset
    graph = _Graph(opset, np.dtype(dtype))
    if weight_name is not None:
        kwargs["weight_name"] = weight_name
    try:
        inspect.signature(_FUNCTIONS[name]).bind(graph, **kwargs)
    except TypeError as error:
        raise TypeError(f"Function {name!r} {error}.") from None
    outputs = _FUNCTIONS[name](graph, **kwargs)
    return export_at(opset, graph.g, graph.inputs, outputs, name)
