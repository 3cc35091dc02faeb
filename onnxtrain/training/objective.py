"""The objective: ``mean(s·loss) + penalty``."""

import math
from dataclasses import dataclass, replace

import numpy as np

from onnxtrain.data.tables import BatchShape, RowType
from onnxtrain.data.targets import UNLABELLED
from onnxtrain.graph import Builder, DType, Tensors, Value
from onnxtrain.graph.rows import Mixing, Traced, track_rows
from onnxtrain.graph.shapes import sizes_differ
from onnxtrain.learning import BaseLearningLoss, BaseLearningPenalty
from onnxtrain.learning.losses import weighted_losses
from onnxtrain.model.network import Network


@dataclass(frozen=True)
class Term:
    """A loss between one of the network's outputs and a target, which may be an output too."""

    output: str
    target: str
    loss: BaseLearningLoss
    classifies: bool
    weight: float = 1.0

    def losses(self, g: Builder, outputs: Tensors, targets: Tensors) -> Value:
        """Build the loss of each row, or of each of its outputs."""
        scores, target = outputs[self.output], {**outputs, **targets}[self.target]
        if scores.op is None and scores.name:
            scores = g.distinct(scores)  # No mere stand-in: what is fed may hold a mask.
        expected = _expected(g, scores, target) if self.target in targets else target
        if self.classifies and self.loss.task == "regression":
            expected = 2 * expected - 1
        losses = weighted_losses(g, self.loss, scores, expected, None)
        if target.dtype.kind == "i" and target.rank > 2:
            labelled = g.cast(target > UNLABELLED, scores.dtype)
            losses *= g.reshape(labelled, [0] * min(losses.rank, target.rank))
        return losses if self.weight == 1 else losses * self.weight


@dataclass(frozen=True)
class Objective:
    """What training minimizes: the weighted mean of each term's losses, plus the penalty."""

    terms: tuple[Term, ...]
    penalty: BaseLearningPenalty

    def losses(self, g: Builder, outputs: Tensors, targets: Tensors) -> list[Value]:
        return [term.losses(g, outputs, targets) for term in self.terms]

    def mixing(self, network: Network, shape: BatchShape) -> Mixing | None:
        """Find where a row's loss can depend on other rows, in the network or in a user's loss."""
        ours = (
            type(term.loss).loss.__module__ == BaseLearningLoss.__module__ for term in self.terms
        )
        if network.mixing or all(ours):
            return network.mixing
        inputs, _ = replace(shape, rows=2).declare(g := Builder())
        outputs = network.forward(g, inputs, network.declare(g), None)
        types = {name: RowType(y.dtype, y.dims[1:]) for name, y in outputs.items()}

        def trace(n_rows: int) -> Traced:
            outputs, targets = BatchShape(n_rows, types, shape.targets).declare(g := Builder())
            losses = self.losses(g, outputs, targets)
            return dict.fromkeys([*outputs.values(), *targets.values()], 0), losses

        try:
            rows = track_rows(trace)
        except ValueError:  # As when it takes the rows in pairs.
            return Mixing("the loss, which does not take every number of them", True)
        found = next(filter(None, map(rows.mixing, rows.outputs)), None)
        return found and Mixing(f"the loss's {found.node}", known=True)

    def penalty_value(self, g: Builder, network: Network, params: Tensors) -> Value:
        parts = (self.penalty.total(g, params[n]) for n, p in network.params.items() if p.penalized)
        return sum(parts, g.constant(0, network.dtype))


def _expected(g: Builder, scores: Value, target: Value) -> Value:
    if target.dtype.kind == "i":
        if scores.rank != target.rank or sizes_differ(scores, target, -1):
            raise _mismatch(scores.dims[1:-1], target.dims[1:-1])
        return _one_hot(g, target, int(scores.dims[-1]), scores.dtype)
    have, want = ([int(n) for n in x.dims[1:] if n != 1] for x in (target, scores))
    # Sizes must match exactly: broadcasting [N] against [N, 1] would give N × N losses.
    if have != want and (math.prod(have) != math.prod(want) or min(len(have), len(want)) > 1):
        raise _mismatch(scores.dims[1:], target.dims[1:])
    return g.reshape_like(target, scores)


def _one_hot(g: Builder, indices: Value, width: int, dtype: DType) -> Value:
    if width == 1:
        return g.cast(indices > 0, dtype)
    if width <= 64:  # Comparing short rows is slow.
        return g.GatherND(np.eye(width, dtype=dtype), g.cast(indices, np.int64))
    return g.cast(g.Equal(indices, np.arange(width)), dtype)


def _mismatch(predicted: tuple[int | str, ...], given: tuple[int | str, ...]) -> ValueError:
    return ValueError(
        f"For each row the model predicts shape {list(predicted)}, but y has shape {list(given)}. "
        "Check y; for an ONNX model, output= picks another tensor and head= adds a layer that fits."
    )
