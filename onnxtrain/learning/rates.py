"""Update rules, with their schedules, warm-up and clipping."""

from __future__ import annotations

import math
import numbers
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from onnxtrain.errors import listed
from onnxtrain.graph import Array, Builder, Value
from onnxtrain.learning.base import LearningComponent, check_choice, check_number, select
from onnxtrain.learning.manual_loop import take_step
from onnxtrain.learning.step import Step
from onnxtrain.runtime import Device, DeviceValue
from onnxtrain.runtime.memory import Tensor

StepSizes: TypeAlias = str | Callable[[int], float]

# The share of eta0 at which the cosine schedule ends, and stays.
_COSINE_FLOOR = 0.01


class BaseLearningRate(LearningComponent, ABC):
    """Base class of update rules. Override `update`.

    Parameters
    ----------
    eta0 : float, default=0.01
        The initial step size.
    alpha : float, default=1e-4
        Sets the pace of the ``"optimal"`` schedule. It is not a penalty.
    power_t : float, default=0.25
        The exponent of the ``"invscaling"`` schedule.
    learning_rate : str or callable, default="invscaling"
        The step size in epoch ``t``, from 0:

        - ``"constant"``: ``eta0``.
        - ``"invscaling"``: ``eta0 / (t + 1)^power_t``.
        - ``"optimal"``: ``eta0·t0 / (t0 + t)``, with ``t0 = 2·(1 + alpha^¼) / alpha``.
        - ``"adaptive"``: ``eta0``, divided by 5 each time that training would otherwise stop.
        - ``"cosine"``: half a cosine from ``eta0`` to ``eta0 / 100`` over the `max_iter` epochs
          of the first fit, and then constant. Over 5 epochs or fewer it moves with each step.
        - a function of ``t`` that returns the step size.
    warmup_steps : int, default=0
        The step size rises linearly over this many steps (updates).
    clip_norm : float, default=None
        Gradients are scaled down together so that their overall L2 norm is at most this. Where
        groups of weights have their own rules, those with the same `clip_norm` share one norm.
    """

    # For subclasses whose own constructor does not take them.
    eta0: float = 0.01
    alpha: float = 1e-4
    power_t: float = 0.25
    learning_rate: StepSizes = "constant"
    warmup_steps: int = 0
    clip_norm: float | None = None

    def __init__(
        self,
        eta0: float = 0.01,
        alpha: float = 1e-4,
        power_t: float = 0.25,
        learning_rate: StepSizes = "invscaling",
        *,
        warmup_steps: int = 0,
        clip_norm: float | None = None,
    ) -> None:
        self.eta0 = eta0
        self.alpha = alpha
        self.power_t = power_t
        self.learning_rate = learning_rate
        self.warmup_steps = warmup_steps
        self.clip_norm = clip_norm

    @abstractmethod
    def update(self, g: Builder, weight: Value, gradient: Value, step: Step) -> Value:
        """Write the new value of one weight tensor.

        Parameters
        ----------
        g : Builder
        weight : Value
        gradient : Value
            The gradient of the batch's mean loss and of the penalty, after clipping.
        step : Step
            The step size, the step's number, and the rule's memory.
        """

    def check(self) -> None:
        check_number(self, "eta0", above=True)
        check_number(self, "alpha", above=self.learning_rate == "optimal")
        check_number(self, "power_t")
        check_number(self, "warmup_steps", integer=True)
        if self.clip_norm is not None:
            check_number(self, "clip_norm", above=True)
        if not callable(self.learning_rate):
            schedules = ["constant", "invscaling", "optimal", "adaptive", "cosine"]
            check_choice(self, "learning_rate", schedules)

    def step_size(self, epoch: int, n_epochs: int = 100) -> float:
        """Compute the scheduled step size in `epoch`, counted from 0, of a fit of `n_epochs`."""
        match self.learning_rate:
            case "invscaling":
                return float(self.eta0 / (epoch + 1) ** self.power_t)
            case "optimal":
                t0 = 2 * (1 + self.alpha**0.25) / self.alpha
                return float(self.eta0 * t0 / (t0 + epoch))
            case "cosine":
                return float(self.eta0 * cosine_share(min(epoch / n_epochs, 1)))
            case str():
                return self.eta0
        size = float(self.learning_rate(epoch))
        if not 0 <= size < math.inf:
            raise ValueError(f"The schedule gave the step size {size} for epoch {epoch}.")
        return size

    def clip(self, g: Builder, gradients: Sequence[Value]) -> Sequence[Value]:
        """Write the gradients after clipping."""
        if self.clip_norm is None:
            return gradients
        first, *rest = (g.ReduceSumSquare(gradient, keepdims=0) for gradient in gradients)
        scale = self.clip_norm / g.Max(g.Sqrt(sum(rest, first)), self.clip_norm)
        return [gradient * scale for gradient in gradients]

    def update_weights(
        self,
        n_bind: int,
        device: object,
        statei: DeviceValue,
        gradienti: Tensor,
        batch_size: float = 1,
        *,
        epoch: int = 0,
        n_epochs: int = 100,
    ) -> None:
        """Take one step on one weight tensor, in place, in a hand-written loop.

        Parameters
        ----------
        n_bind : int
            The tensor's number, from 0. The rule keeps its memory and its step count under it.
        device : str or OrtDevice
        statei : OrtValue
            The weight.
        gradienti : OrtValue or ndarray
        batch_size : float, default=1
            The gradient is divided by this. Give the number of rows if the loss is their sum.
        epoch, n_epochs : int
            The place in the schedule, as in `step_size`.
        """
        if self.clip_norm is not None:
            raise ValueError("clip_norm needs all the gradients at once: use update_all_weights.")
        workspace, size = self._workspace(), self.step_size(epoch, n_epochs)
        pairs = {n_bind: (statei, gradienti)}
        take_step(self, workspace, Device.parse(device), pairs, batch_size, size)

    def update_all_weights(
        self,
        device: object,
        weights: Mapping[str, DeviceValue],
        gradients: Mapping[str, Tensor],
        batch_size: float = 1,
        *,
        epoch: int = 0,
        n_epochs: int = 100,
    ) -> None:
        """Take one step on all the weights, in place, with their gradients clipped together.

        The other parameters are those of `update_weights`.

        Parameters
        ----------
        weights : dict of str to OrtValue
            The rule keeps its memory under these names, and numbers them as it first sees them.
        gradients : dict of str to OrtValue or ndarray
            Under the same names.
        """
        if not weights or weights.keys() != gradients.keys():
            raise ValueError(
                f"Expected a gradient for each of {listed(weights)}, but got {listed(gradients)}."
            )
        workspace, size = self._workspace(), self.step_size(epoch, n_epochs)
        pairs = {workspace.number(name): (w, gradients[name]) for name, w in weights.items()}
        take_step(self, workspace, Device.parse(device), pairs, batch_size, size)

    @staticmethod
    def select(class_name: str | float | BaseLearningRate, **kwargs: Any) -> BaseLearningRate:
        """Find the rule with this name, built with `kwargs`. An instance is passed through.

        A number stands for ``LearningRateSGD(eta0=number)``.
        """
        if isinstance(class_name, numbers.Real) and not isinstance(class_name, bool):
            return LearningRateSGD(float(class_name), **kwargs)
        return select(BaseLearningRate, _NAMES, class_name, kwargs)  # type: ignore[type-abstract]


class LearningRateSGD(BaseLearningRate):
    """Plain stochastic gradient descent: ``w ← w − η·g``.

    The parameters are those of `BaseLearningRate`.
    """

    def update(self, g: Builder, weight: Value, gradient: Value, step: Step) -> Value:
        return weight - step.rate * gradient


class LearningRateSGDNesterov(BaseLearningRate):
    """Momentum: ``v ← μ·v − η·g``, then ``w ← w + v``, or with Nesterov ``w ← w + μ·v − η·g``.

    The other parameters are those of `BaseLearningRate`.

    Parameters
    ----------
    momentum : float, default=0.9
        μ.
    nesterov : bool, default=True
    """

    def __init__(
        self,
        eta0: float = 0.01,
        alpha: float = 1e-4,
        power_t: float = 0.25,
        learning_rate: StepSizes = "invscaling",
        momentum: float = 0.9,
        nesterov: bool = True,
        *,
        warmup_steps: int = 0,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(
            eta0, alpha, power_t, learning_rate, warmup_steps=warmup_steps, clip_norm=clip_norm
        )
        self.momentum = momentum
        self.nesterov = nesterov

    def check(self) -> None:
        super().check()
        check_number(self, "momentum", high=1)

    def update(self, g: Builder, weight: Value, gradient: Value, step: Step) -> Value:
        push = step.rate * gradient
        velocity = step.memory["velocity"] = self.momentum * step.memory["velocity"] - push
        step.effective_rate = step.rate / (1 - self.momentum)
        return weight + (self.momentum * velocity - push if self.nesterov else velocity)


class LearningRateAdam(BaseLearningRate):
    """Adam with decoupled weight decay, as PyTorch's AdamW: ``w ← w − η·(m̂/(√v̂ + ε) + λ·w)``.

    The other parameters are those of `BaseLearningRate`.

    Parameters
    ----------
    eta0 : float, default=1e-3
    beta_1, beta_2 : float, default=0.9 and 0.999
        The decay of the running means of the gradient and of its square.
    epsilon : float, default=1e-8
        ε.
    weight_decay : float, default=0
        λ. As in PyTorch it applies to every trained tensor, biases too.
    learning_rate : str or callable, default="constant"
    lazy : bool, default=False
        Whether a step skips the rows of an embedding, or the weights of a sparse input's columns,
        that its batch does not read, as PyTorch's SparseAdam does. Their moments and weights then
        stay as they are. It applies on the CPU, and not on a cluster.
    """

    # For pickles that are older than it.
    lazy: bool = False

    def __init__(
        self,
        eta0: float = 1e-3,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        weight_decay: float = 0.0,
        learning_rate: StepSizes = "constant",
        *,
        alpha: float = 1e-4,
        power_t: float = 0.25,
        warmup_steps: int = 0,
        clip_norm: float | None = None,
        lazy: bool = False,
    ) -> None:
        super().__init__(
            eta0, alpha, power_t, learning_rate, warmup_steps=warmup_steps, clip_norm=clip_norm
        )
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.weight_decay = weight_decay
        self.lazy = lazy

    def check(self) -> None:
        super().check()
        check_number(self, "beta_1", high=1)
        check_number(self, "beta_2", high=1)
        check_number(self, "epsilon", above=True)
        check_number(self, "weight_decay")
        check_choice(self, "lazy", [False, True])

    def update(self, g: Builder, weight: Value, gradient: Value, step: Step) -> Value:
        # Decayed sums in place of means: dividing by the sum of the decay factors, a scalar, then
        # corrects the bias too, and saves four passes over the tensor.
        first = step.memory["sum"] = self.beta_1 * step.memory["sum"] + gradient
        second = step.memory["squares"] = self.beta_2 * step.memory["squares"] + gradient**2
        first_norm = _decayed_count(g, self.beta_1, step.count)
        second_norm = g.Sqrt(_decayed_count(g, self.beta_2, step.count))
        spread = g.Sqrt(second) + self.epsilon * second_norm
        step.effective_rate = step.rate * second_norm / spread
        if self.weight_decay:
            weight = weight * (1 - step.rate * self.weight_decay)
        return weight - first / spread * (step.rate * second_norm / first_norm)


def cosine_share(progress: float | Array) -> float | Array:
    """Give the share of ``eta0`` that the cosine schedule has left, as `progress` goes to 1."""
    cos = np.cos if isinstance(progress, np.ndarray) else math.cos
    return _COSINE_FLOOR + (1 - _COSINE_FLOOR) * ((1 + cos(math.pi * progress)) / 2)


def schedule_of(rule: BaseLearningRate) -> StepSizes | None:
    """Give a rule's schedule, or None if its class computes step sizes in its own way."""
    return rule.learning_rate if type(rule).step_size is BaseLearningRate.step_size else None


def _decayed_count(g: Builder, beta: float, count: Value) -> Value:
    """Build ``1 + β + β² + …``, with `count` terms."""
    factor = g.constant(beta, count.dtype)
    return (1 - factor**count) / (1 - factor)


_NAMES: dict[str, Callable[..., BaseLearningRate]] = {
    "SGD": LearningRateSGD,
    "Nesterov": LearningRateSGDNesterov,
    "Adam": LearningRateAdam,
}
