"""The objective: ``mean(s·loss) + penalty``."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np

from onnxtrain.data.tables import RowType
from onnxtrain.data.targets import UNLABELLED
from onnxtrain.graph import Builder, DType, Value
from onnxtrain.learning import BaseLearningLoss, BaseLearningPenalty
from onnxtrain.model.network import Network, Tensors


@dataclass(frozen=True)
class Objective:
    """A network with the loss and the penalty to minimize."""

    network: Network
    loss: BaseLearningLoss
    penalty: BaseLearningPenalty
    #: A row of targets: floats, or int32 class indices with a last axis of size 1.
    target: RowType
    classifies: bool

    def losses(self, g: Builder, scores: Value, target: Value) -> Value:
        """The loss of each row, or of each of its outputs."""
        expected = self._expected(g, scores, target)
        if self.classifies and self.loss.task == "regression":
            expected = 2 * expected - 1
        losses = self.loss.loss(g, scores, expected)
        if not isinstance(losses, Value) or losses.shape == () or _differ(losses, scores, 1):
            raise ValueError(
                f"{type(self.loss).__name__}.loss must return a value with a row for each of the "
                f"rows of {scores!r}, not {losses!r}."
            )
        if target.dtype.kind == "i" and target.rank > 2:
            labelled = g.cast(target > UNLABELLED, scores.dtype)
            return losses * g.reshape(labelled, [0] * min(losses.rank, target.rank))
        return losses

    def _expected(self, g: Builder, scores: Value, target: Value) -> Value:
        if target.dtype.kind == "i":
            if scores.rank != target.rank or _differ(scores, target, -1):
                raise _mismatch(scores.dims[1:-1], target.dims[1:-1])
            return _one_hot(g, target, int(scores.dims[-1]), scores.dtype)
        have, want = ([int(n) for n in x.dims[1:] if n != 1] for x in (target, scores))
        # Sizes must match exactly: broadcasting [N] against [N, 1] would give N × N losses.
        if have != want and (math.prod(have) != math.prod(want) or min(len(have), len(want)) > 1):
            raise _mismatch(scores.dims[1:], target.dims[1:])
        return g.reshape_like(target, scores)

    def row_shares(self, g: Builder, share: Value, losses: Value) -> Value:
        """A column with a factor for each row, shaped to multiply `losses`."""
        return g.reshape(share, [g.dim(share, 0), *[1] * (losses.rank - 1)])

    def penalty_value(self, g: Builder, weights: Tensors) -> Value:
        terms = (
            self.penalty.total(g, w) for n, w in weights.items() if n in self.network.penalized
        )
        return sum(terms, g.constant(0, self.network.dtype))


def _one_hot(g: Builder, indices: Value, width: int, dtype: DType) -> Value:
    if width == 1:
        return g.cast(indices > 0, dtype)
    if width <= 64:  # Comparing short rows is slow.
        return g.GatherND(np.eye(width, dtype=dtype), g.cast(indices, np.int64))
    return g.cast(g.Equal(indices, np.arange(width)), dtype)


def _differ(a: Value, b: Value, n_axes: int) -> bool:
    pairs = zip((a.shape or ())[:n_axes], (b.shape or ())[:n_axes], strict=False)
    return any(isinstance(m, int) and isinstance(n, int) and m != n for m, n in pairs)


def _mismatch(predicted: tuple[int | str, ...], given: tuple[int | str, ...]) -> ValueError:
    return ValueError(
        f"For each row the model predicts shape {list(predicted)}, but y has shape {list(given)}. "
        "Check y; for an ONNX model, output= picks another tensor and head= adds a layer that fits."
    )
