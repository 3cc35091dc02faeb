"""Values and gradients that follow from the one formula of a loss or a penalty."""

from __future__ import annotations

from typing import TYPE_CHECKING

from onnxtrain.backward import gradients
from onnxtrain.graph import Builder, Value

if TYPE_CHECKING:
    from onnxtrain.learning.losses import BaseLearningLoss
    from onnxtrain.learning.penalties import BaseLearningPenalty


def weighted_losses(
    g: Builder, loss: BaseLearningLoss, predicted: Value, expected: Value, weight: Value | None
) -> Value:
    """The loss of each row or of each of its outputs, times the row's weight."""
    losses = loss.loss(g, predicted, expected)
    if not isinstance(losses, Value) or losses.shape == ():
        raise ValueError(
            f"{type(loss).__name__}.loss must return a value with a row for each of the rows of "
            f"{predicted!r}, not {losses!r}."
        )
    if weight is None:
        return losses
    return losses * g.reshape(weight, [g.dim(losses, 0), *[1] * (losses.rank - 1)])


def gradient_of_sum(g: Builder, terms: Value, x: Value) -> Value:
    """The gradient of ``Σ terms`` with respect to `x`."""
    seed = g.constant(1, terms.dtype) if terms.shape == () else g.full_like(terms, 1)
    (slope,) = gradients(g, [terms], [seed], [x])
    return g.full_like(x, 0) if slope is None else slope


def penalty_step(g: Builder, penalty: BaseLearningPenalty, weight: Value, eta: Value) -> Value:
    """`weight` after a gradient step on the smooth part, and a proximal step on the L1 term."""
    slope = gradient_of_sum(g, penalty.penalty(g, weight), weight)
    return penalty.shrink(g, weight - eta * slope, eta)
