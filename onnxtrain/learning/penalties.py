"""Penalties on the weights. Biases and normalization parameters are never penalized."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

from onnxtrain.graph import Builder, Tensors, Value
from onnxtrain.learning.base import LearningComponent, check_number, gradient_of_sum, select
from onnxtrain.runtime import Device, DeviceValue
from onnxtrain.runtime.memory import Tensor, as_feed, dtype_of, overwrite


class BaseLearningPenalty(LearningComponent, ABC):
    """Base class of penalties, ``penalty(w) + l1·Σ|w|``. Override `penalty`.

    Attributes
    ----------
    l1 : float
        The weight of the L1 term, 0 unless a subclass sets it. That term is not differentiated
        but applied as a proximal step, so that weights reach exact zeros.
    """

    l1: float = 0.0

    @abstractmethod
    def penalty(self, g: Builder, weight: Value) -> Value:
        """Write the differentiable part of one tensor's penalty. Its elements are summed."""

    def total(self, g: Builder, weight: Value) -> Value:
        """Write one tensor's whole penalty, a scalar."""
        smooth = self.penalty(g, weight)
        smooth = smooth if smooth.shape == () else g.sum(smooth)
        return smooth + self.l1 * g.ReduceL1(weight, keepdims=0) if self.l1 else smooth

    def shrink(self, g: Builder, weight: Value, step: Value) -> Value:
        """Write the proximal step of the L1 term: move by ``l1·step`` toward 0, and stop there."""
        if not self.l1:
            return weight
        threshold = self.l1 * step
        return weight - g.Min(g.Max(weight, -threshold), threshold)

    def penalty_loss(self, device: object, loss: Tensor | float, *weights: Tensor) -> DeviceValue:
        """Add the penalty of some weights to a loss, in a hand-written loop.

        Parameters
        ----------
        device : str or OrtDevice
        loss : OrtValue, ndarray or float
        *weights : OrtValue or ndarray
            Every one is penalized, so leave the biases out.

        Returns
        -------
        OrtValue
            ``loss + Σ penalty(w) + l1·Σ|w|``, in the shape of `loss`.
        """
        tensors = {f"weight.{i}": as_feed(w, "A weight") for i, w in enumerate(weights)}
        dtype = next(map(dtype_of, tensors.values()), None)
        feeds = {**tensors, "loss": as_feed(loss, "The loss", dtype)}

        def formula(g: Builder, x: Tensors) -> list[Value]:
            return [sum((self.total(g, x[name]) for name in tensors), x["loss"])]

        return self._workspace().run("total", Device.parse(device), formula, feeds)[0]

    def update_weights(
        self, n_bind: int, device: object, statei: DeviceValue, eta: float = 1.0
    ) -> None:
        """Take one step on the penalty alone, in place, in a hand-written loop.

        First ``w ← w − eta·∇penalty(w)``. Then ``w`` moves by ``eta·l1`` toward 0, and stops there.

        Parameters
        ----------
        n_bind : int
            The tensor's number, from 0.
        device : str or OrtDevice
        statei : OrtValue
            The weight.
        eta : float, default=1.0
            The step size.
        """
        workspace, place = self._workspace(), Device.parse(device)
        workspace.check_target(n_bind, statei)
        if not eta >= 0:
            raise ValueError(f"eta must be 0 or more, not {eta!r}.")

        def formula(g: Builder, x: Tensors) -> list[Value]:
            return [penalty_step(g, self, x["weight"], x["eta"])]

        feeds = {"weight": statei, "eta": as_feed(eta, "eta", dtype_of(statei))}
        overwrite(statei, workspace.run("step", place, formula, feeds)[0], place)

    @staticmethod
    def select(class_name: str | BaseLearningPenalty | None, **kwargs: Any) -> BaseLearningPenalty:
        """Find the penalty with this name, built with `kwargs`. An instance is passed through."""
        name = "none" if class_name is None else class_name
        return select(BaseLearningPenalty, _NAMES, name, kwargs)  # type: ignore[type-abstract]


def penalty_step(g: Builder, penalty: BaseLearningPenalty, weight: Value, eta: Value) -> Value:
    """Take a gradient step on the smooth part, and a proximal step on the L1 term."""
    grad = gradient_of_sum(g, penalty.penalty(g, weight), weight)
    return penalty.shrink(g, weight - eta * grad, eta)


class NoLearningPenalty(BaseLearningPenalty):
    """No penalty."""

    def penalty(self, g: Builder, weight: Value) -> Value:
        return g.constant(0, weight.dtype)


class ElasticLearningPenalty(BaseLearningPenalty):
    """``l1·Σ|w| + l2·Σw²``.

    Parameters
    ----------
    l1, l2 : float, default=0.5
        The defaults are strong: they are set against the mean loss of a row. Values from 1e-6 to
        1e-2 are usual.
    """

    def __init__(self, l1: float = 0.5, l2: float = 0.5) -> None:
        self.l1 = l1
        self.l2 = l2

    def check(self) -> None:
        check_number(self, "l1")
        check_number(self, "l2")

    def penalty(self, g: Builder, weight: Value) -> Value:
        if not self.l2:
            return g.constant(0, weight.dtype)
        return self.l2 * g.ReduceSumSquare(weight, keepdims=0)


class GroupLearningPenalty(ElasticLearningPenalty):
    """``l1·Σ‖column‖ + l2·Σw²``, as in MultiTaskElasticNet: it drops a feature for all targets."""

    def total(self, g: Builder, weight: Value) -> Value:
        norms = g.Sqrt(g.sum(weight * weight, [0]))  # onnxruntime 1.19 has no float64 ReduceL2.
        return self.penalty(g, weight) + self.l1 * g.sum(norms)

    def shrink(self, g: Builder, weight: Value, step: Value) -> Value:
        """Scale each weight by ``r/(r + l1·step)``, where ``r`` is its column's new norm.

        Under Adam each weight has its own step, and ``r`` has no closed form. It solves
        ``‖w/(r + l1·step)‖ = 1``, which Newton's method approaches from below, and is 0 if that
        has no positive root. With equal steps, one iteration is exact.
        """
        threshold = g.Max(self.l1 * step, 1e-30)
        norm = g.ReduceMax(g.Relu(abs(weight) - threshold), [0])
        for _ in range(3):
            spread = norm + threshold
            squares = (weight / spread) ** 2
            total, slope = (g.sum(x, [0], keepdims=True) for x in (squares, squares / spread))
            norm = norm + g.Relu(g.Sqrt(total) - 1) * total / g.Max(slope, 1e-30)
        return weight * (norm / (norm + threshold))


def is_elementwise(penalty: BaseLearningPenalty) -> bool:
    """Tell whether a penalty is sure to be ``l1·Σ|w| + l2·Σw²``, as no subclass is."""
    return type(penalty) in (NoLearningPenalty, ElasticLearningPenalty)


_NAMES: dict[str, Callable[..., BaseLearningPenalty]] = {
    "none": NoLearningPenalty,
    **dict.fromkeys(["elastic", "l1l2", "penalty"], ElasticLearningPenalty),
}
