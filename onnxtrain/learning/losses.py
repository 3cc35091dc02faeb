"""Losses. Each is written once, as its formula; autodiff gives the gradient."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar, Literal, TypeAlias

import numpy as np

from onnxtrain.graph import Array, Builder, Tensors, Value
from onnxtrain.graph.finite import may_be_nonfinite, near_sources
from onnxtrain.graph.shapes import sizes_differ
from onnxtrain.learning.base import (
    LearningComponent,
    check_choice,
    check_number,
    gradient_of_sum,
    select,
)
from onnxtrain.runtime import Device, DeviceValue
from onnxtrain.runtime.memory import Tensor, as_feed, dtype_of, shape_of

Task: TypeAlias = Literal["classification", "regression"]


class BaseLearningLoss(LearningComponent, ABC):
    """Base class of losses. Override `loss`.

    Attributes
    ----------
    task : {"regression", "classification"} or None
        What the loss is for, if it is for one task only. A classifier that is given a regression
        loss fits targets of -1 and 1, as RidgeClassifier does.
    n_outputs : int or None
        How many outputs a new regressor or head gets, if not one for each column of `y`.
    """

    task: ClassVar[Task | None] = None
    n_outputs: int | None = None
    # It is private, since a user's loss may well have a parameter named "scheme".
    _onnxtrain_scheme: ClassVar[str | None] = None

    @abstractmethod
    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        """Write the loss of each row, or of each of a row's outputs; those are then summed.

        Parameters
        ----------
        g : Builder
        predicted : Value
            The model's output, with the rows first. For a classifier, the scores ahead of any
            Softmax or Sigmoid, with the classes last; a binary one may have a single column.
        expected : Value
            The targets as floats, in the same shape. For a classifier, 1 at the true classes and
            else 0, or the soft labels. A regressor's `y` may also have any other shape. Axes of
            size 1 are then added at the end of either, until both have the same rank.
        """

    def loss_gradient(
        self, device: object, expected: Tensor, predicted: Tensor, weight: Tensor | None = None
    ) -> tuple[DeviceValue, DeviceValue]:
        """Compute a batch's loss and its gradient, in a hand-written loop.

        Parameters
        ----------
        device : str or OrtDevice
        expected, predicted : OrtValue or ndarray
            As in `loss`: of one shape, but for axes of size 1. Classes are one-hot.
        weight : OrtValue or ndarray of shape (n_rows,), optional

        Returns
        -------
        loss : OrtValue
            The scalar ``Σ weight·loss``: a sum over the rows, not a mean.
        gradient : OrtValue
            Its gradient with respect to `predicted`.
        """

        def formula(g: Builder, x: Tensors) -> list[Value]:
            losses = self._losses(g, x)
            return [g.sum(losses), gradient_of_sum(g, losses, x["predicted"])]

        feeds = self._batch(expected, predicted, weight)
        total, gradient = self._workspace().run("gradient", Device.parse(device), formula, feeds)
        return total, gradient

    def loss_scores(
        self, device: object, expected: Tensor, predicted: Tensor, weight: Tensor | None = None
    ) -> DeviceValue:
        """Compute each row's loss. The parameters are those of `loss_gradient`.

        Returns
        -------
        OrtValue of shape (n_rows,)
            ``weight·loss``.
        """

        def formula(g: Builder, x: Tensors) -> list[Value]:
            losses = self._losses(g, x)
            return [g.sum(losses, range(1, losses.rank))]

        feeds = self._batch(expected, predicted, weight)
        return self._workspace().run("scores", Device.parse(device), formula, feeds)[0]

    def _batch(
        self, expected: Tensor, predicted: Tensor, weight: Tensor | None
    ) -> dict[str, Tensor]:
        """Check a batch's inputs. Sizes must match, or they would broadcast."""
        feeds = {"predicted": as_feed(predicted, "predicted")}
        shape, dtype = shape_of(predicted), dtype_of(feeds["predicted"])
        if dtype.kind != "f" or not shape:
            raise TypeError(f"predicted must be rows of floats, not {dtype} of shape {shape}.")
        for name, tensor, wanted in (("expected", expected, shape), ("weight", weight, shape[:1])):
            if tensor is None:
                continue
            if [n for n in shape_of(tensor) if n != 1] != [n for n in wanted if n != 1]:
                raise ValueError(f"{name} must have shape {wanted}, not {shape_of(tensor)}.")
            feeds[name] = as_feed(tensor, name, dtype)
        # An OrtValue is not checked, since that would read it back from its device at every step.
        if self.task == "classification" and isinstance(hot := feeds["expected"], np.ndarray):
            _check_one_hot(hot)
        return feeds

    def _losses(self, g: Builder, x: Tensors) -> Value:
        # A vector is one column. As it stands, a softmax would run over its rows.
        predicted = x["predicted"]
        predicted = g.reshape(predicted, [-1, 1]) if predicted.rank == 1 else predicted
        expected = g.reshape_like(x["expected"], predicted)
        predicted = g.distinct(predicted)  # No mere stand-in: what is fed may hold a mask.
        return weighted_losses(g, self, predicted, expected, x.get("weight"))

    @staticmethod
    def select(class_name: str | BaseLearningLoss, **kwargs: Any) -> BaseLearningLoss:
        """Find the loss with this name, built with `kwargs`. An instance is passed through."""
        return select(BaseLearningLoss, NAMES, class_name, kwargs)  # type: ignore[type-abstract]


def weighted_losses(
    g: Builder, loss: BaseLearningLoss, predicted: Value, expected: Value, weight: Value | None
) -> Value:
    """Build the loss of each row or of each of its outputs, times the row's weight."""
    losses = loss.loss(g, predicted, expected)
    if not isinstance(losses, Value) or losses.shape == () or sizes_differ(losses, predicted, 1):
        raise ValueError(
            f"{type(loss).__name__}.loss must return a value with a row for each of the rows of "
            f"{predicted!r}, not {losses!r}."
        )
    if weight is None:
        return losses
    return losses * g.reshape(weight, [g.dim(losses, 0), *[1] * (losses.rank - 1)])


def stored_name(loss: BaseLearningLoss) -> str | None:
    """Give the name by which files and pickles know a loss. A user's own has none."""
    keys = [key for key, make in NAMES.items() if make is type(loss)]
    name = type(loss).__name__
    # A class that is not public must stay free to be renamed.
    return None if not keys else name if name.endswith("LearningLoss") else keys[0]


def stored_parameters(loss: BaseLearningLoss) -> dict[str, Any]:
    """Give the parameters for a file to record, without any that release 0.1.0 need not meet."""
    parameters = {key: np.asarray(x).tolist() for key, x in loss.get_params().items()}
    return {key: x for key, x in parameters.items() if (key, x) != ("label_smoothing", 0)}


def _check_one_hot(expected: Array) -> None:
    if (outside := expected[(expected < 0) | (expected > 1)]).size:
        raise ValueError(
            f"expected must be 1 at the true classes and 0 elsewhere, but holds {outside[0]}."
        )


class SquareLearningLoss(BaseLearningLoss):
    """Half the squared residual: ``d²/2``."""

    task = "regression"

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        return 0.5 * (predicted - expected) ** 2


class AbsoluteLearningLoss(BaseLearningLoss):
    """The absolute residual: ``|d|``."""

    task = "regression"

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        return abs(predicted - expected)


class ElasticLearningLoss(BaseLearningLoss):
    """A mix of the absolute and the squared residual: ``l1_weight·|d| + l2_weight·d²``.

    Parameters
    ----------
    l1_weight, l2_weight : float, default=0.5
    """

    task = "regression"

    def __init__(self, l1_weight: float = 0.5, l2_weight: float = 0.5) -> None:
        self.l1_weight = l1_weight
        self.l2_weight = l2_weight

    def check(self) -> None:
        check_number(self, "l1_weight")
        check_number(self, "l2_weight")

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        residual = predicted - expected
        return self.l1_weight * abs(residual) + self.l2_weight * residual**2


class HuberLearningLoss(BaseLearningLoss):
    """``d²/2`` where ``|d| ≤ delta``, and ``delta·(|d| − delta/2)`` beyond.

    Parameters
    ----------
    delta : float, default=1.0
        The residual, in the target's units, from which a row counts as an outlier.
    """

    task = "regression"

    def __init__(self, delta: float = 1.0) -> None:
        self.delta = delta

    def check(self) -> None:
        check_number(self, "delta", above=True)

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        return _huber(g, predicted - expected, self.delta)


def _huber(g: Builder, residual: Value, delta: float) -> Value:
    inside = g.Clip(residual, -delta, delta)
    return inside * (residual - 0.5 * inside)


class QuantileLearningLoss(BaseLearningLoss):
    """The pinball loss: ``q·|d|`` where the prediction is too low, and ``(1 − q)·|d|`` elsewhere.

    Parameters
    ----------
    quantile : float, default=0.5
        ``q``, the share of the targets that should lie below the prediction.
    """

    task = "regression"

    def __init__(self, quantile: float = 0.5) -> None:
        self.quantile = quantile

    def check(self) -> None:
        check_number(self, "quantile", high=1, above=True)

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        residual = predicted - expected
        return 0.5 * abs(residual) + (0.5 - self.quantile) * residual


class EpsilonInsensitiveLearningLoss(BaseLearningLoss):
    """The loss of support vector regression: ``max(0, |d| − epsilon)``.

    Parameters
    ----------
    epsilon : float, default=0.1
        Residuals up to this size cost nothing.
    squared : bool, default=False
        Whether to square the loss.
    """

    task = "regression"

    def __init__(self, epsilon: float = 0.1, squared: bool = False) -> None:
        self.epsilon = epsilon
        self.squared = squared

    def check(self) -> None:
        check_number(self, "epsilon")

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        excess = g.Relu(abs(predicted - expected) - self.epsilon)
        return excess**2 if self.squared else excess


def _times(g: Builder, expected: Value, factor: Value, predicted: Value) -> Value:
    """``expected·factor``, with 0·∞ as 0 if the model may mask some of its scores to −∞."""
    # A mask may also come in with the rows, as it does from frozen layers. A mere stand-in for the
    # scores keeps the plain formula, which old opsets can hold and checkpoints are found by.
    fed = (x for x in near_sources(predicted) if x.op is None and x.constant is None)
    rows = [x.dims[:1] for x in fed if x is not predicted and len(x.shape or ()) > 1]
    if may_be_nonfinite(predicted) or (predicted.shape or ())[:1] in rows:
        factor = g.Where(g.Equal(expected, 0), 0, factor)
    return expected * factor


class PoissonLearningLoss(BaseLearningLoss):
    """Half the Poisson deviance, ``exp(z) − y·z + y·log(y) − y``, of the log ``z`` of the mean.

    The model must end in Exp, as PoissonRegressor does; the loss reads its input.
    """

    task = "regression"

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        return _half_deviance(g, predicted, expected, 1)


class TweedieLearningLoss(BaseLearningLoss):
    """Half the deviance of targets whose variance is ``μ^p``, as in TweedieRegressor.

    That is ``y^(2−p)/((1−p)(2−p)) − y·μ^(1−p)/(1−p) + μ^(2−p)/(2−p)``, or its limit.

    Parameters
    ----------
    power : float, default=1.5
        ``p``: 0 is normal, 1 Poisson, 2 gamma and 3 inverse Gaussian. Above 0 it needs ``y ≥ 0``,
        and from 2 on ``y > 0``.
    link : {"auto", "log", "identity"}, default="auto"
        With ``"log"`` the model must end in Exp, and the loss reads its input. With ``"identity"``
        it reads ``μ``, and unless ``p`` is 0 goes on as a straight line below ``μ = y/100``, so
        that it stays finite. ``"auto"`` is ``"log"`` if ``p > 0``.
    """

    task = "regression"

    def __init__(self, power: float = 1.5, link: str = "auto") -> None:
        self.power = power
        self.link = link

    def check(self) -> None:
        check_number(self, "power", -math.inf, above=True)
        check_choice(self, "link", ["auto", "log", "identity"])

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        log = reads_logarithm(self)
        if self.power == 0:
            return 0.5 * ((g.Exp(predicted) if log else predicted) - expected) ** 2
        if log:
            return _half_deviance(g, predicted, expected, self.power)
        floor = g.Relu(expected) / 100 + 1e-6 * g.cast(g.LessOrEqual(expected, 0), expected.dtype)
        slope = abs(expected - floor) / floor**self.power
        mean = g.Max(predicted, floor)
        return _half_deviance(g, g.Log(mean), expected, self.power) + slope * (mean - predicted)


def _half_deviance(g: Builder, log_mean: Value, y: Value, power: float) -> Value:
    if power == 1:
        log_y = g.Log(g.Max(y, 1e-30))
        return g.Exp(log_mean) - _times(g, y, log_mean + (1 - log_y), log_mean)
    if power == 2:
        excess = log_mean - g.Log(y)
        return excess + g.Exp(-excess) - 1
    a, b = 1 - power, 2 - power
    return g.Relu(y) ** b / (a * b) - y * g.Exp(a * log_mean) / a + g.Exp(b * log_mean) / b


def is_ours(loss: BaseLearningLoss) -> bool:
    """Tell whether a loss's formula is this package's, and not a user's."""
    return type(loss).loss.__module__.startswith(f"{__package__}.")


def scheme_of(loss: BaseLearningLoss | None) -> str | None:
    """Name a loss that takes class indices, and matches them to the scores in a way of its own."""
    return None if loss is None else loss._onnxtrain_scheme


def may_rest_at_zero(loss: BaseLearningLoss) -> bool:
    """Tell whether a loss may be flat where all scores are 0, as the perceptron's or a user's."""
    return not is_ours(loss) or getattr(loss, "kind", None) == "perceptron"


def reads_logarithm(loss: BaseLearningLoss | None) -> bool:
    """Tell whether a loss reads the logarithm of the prediction, ahead of a model's final Exp."""
    if isinstance(loss, TweedieLearningLoss):
        return loss.link == "log" or (loss.link == "auto" and loss.power > 0)
    return isinstance(loss, PoissonLearningLoss)


class NegLogLearningLoss(BaseLearningLoss):
    """Log loss, computed from the logits ``z`` so that it stays finite.

    Parameters
    ----------
    multi_class : {"auto", "softmax", "ovr"}, default="auto"
        ``"softmax"`` is ``log Σ exp(z) − Σ y·z``. ``"ovr"`` is ``log(1 + exp(z)) − y·z`` for each
        class against the rest, and is always used for a single column. ``"auto"`` is ``"ovr"``
        for multilabel targets and for models that end in Sigmoid, and else ``"softmax"``.
    label_smoothing : float, default=0.0
        The share of each target that is spread evenly over the classes, as in PyTorch. For
        ``"ovr"`` it is spread over 0 and 1.
    """

    task = "classification"
    label_smoothing = 0.0  # Older pickles have none.

    def __init__(self, multi_class: str = "auto", label_smoothing: float = 0.0) -> None:
        self.multi_class = multi_class
        self.label_smoothing = label_smoothing

    def check(self) -> None:
        check_choice(self, "multi_class", ["auto", "softmax", "ovr"])
        check_number(self, "label_smoothing", high=1)

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        separate = self.multi_class == "ovr" or predicted.dims[-1] == 1
        if share := self.label_smoothing:
            count = g.cast(g.sizes([2 if separate else g.dim(predicted, -1)]), expected.dtype)
            expected = (1 - share) * expected + share / count
        picked = _times(g, expected, predicted, predicted)
        if separate:
            return g.Softplus(predicted) - picked
        return g.ReduceLogSumExp(predicted, [-1]) - g.sum(picked, [-1], keepdims=True)


class HingeLearningLoss(BaseLearningLoss):
    """A loss of the margin ``m = ±z`` of each class against the rest.

    Parameters
    ----------
    kind : {"hinge", "squared_hinge", "perceptron", "modified_huber"}, default="hinge"
        ``max(0, 1 − m)``; its square; ``max(0, −m)``; or the square down to ``m = −1`` and
        ``−4m`` below.
    """

    task = "classification"

    def __init__(self, kind: str = "hinge") -> None:
        self.kind = kind

    def check(self) -> None:
        check_choice(self, "kind", _HINGES)

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        shortfall = predicted * (1 - 2 * expected)
        if self.kind == "perceptron":
            return g.Relu(shortfall)
        hinge = g.Relu(shortfall + 1)
        if self.kind == "modified_huber":
            return 2 * _huber(g, hinge, 2)
        return hinge**2 if self.kind == "squared_hinge" else hinge


_HINGES = ("hinge", "squared_hinge", "perceptron", "modified_huber")

#: A loss that has a file of its own adds its name there.
NAMES: dict[str, Callable[..., BaseLearningLoss]] = {
    "squared_error": SquareLearningLoss,
    "square_error": SquareLearningLoss,
    "absolute_error": AbsoluteLearningLoss,
    "elastic_error": ElasticLearningLoss,
    "huber": HuberLearningLoss,
    "epsilon_insensitive": EpsilonInsensitiveLearningLoss,
    "squared_epsilon_insensitive": partial(EpsilonInsensitiveLearningLoss, squared=True),
    "quantile": QuantileLearningLoss,
    "poisson": PoissonLearningLoss,
    "tweedie": TweedieLearningLoss,
    "gamma": partial(TweedieLearningLoss, power=2),
    "log_loss": NegLogLearningLoss,
    "log": NegLogLearningLoss,
    **{kind: partial(HingeLearningLoss, kind) for kind in _HINGES},
    "hinge": HingeLearningLoss,
}
