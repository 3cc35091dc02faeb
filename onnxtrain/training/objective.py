"""The objective: ``mean(s·loss) + penalty``."""

from dataclasses import dataclass, replace

import numpy as np

from onnxtrain.data.tables import BatchShape, RowType
from onnxtrain.data.targets import UNLABELLED, sizes_match
from onnxtrain.graph import Builder, DType, Tensors, Value, ops_behind
from onnxtrain.graph.rows import Mixing, Traced, track_rows
from onnxtrain.graph.schemas import ELEMENTWISE
from onnxtrain.graph.shapes import sizes_differ
from onnxtrain.graph.values import values_after
from onnxtrain.learning import (
    BaseLearningLoss,
    BaseLearningPenalty,
    ContrastiveLearningLoss,
)
from onnxtrain.learning.losses import is_ours, scheme_of, weighted_losses
from onnxtrain.model.network import Network


@dataclass(frozen=True)
class Term:
    """A loss between one of the network's outputs and a target, which may be an output too."""

    output: str
    target: str
    loss: BaseLearningLoss
    classifies: bool
    weight: float = 1.0
    #: Whether a target of floats holds a probability for each class, or zeros if it has no label.
    rivals: bool = False
    #: Whether the target has a shape of its own, which the loss makes sense of.
    own_shape: bool = False

    def losses(self, g: Builder, outputs: Tensors, targets: Tensors) -> Value:
        """Build the loss of each row, or of each of its outputs."""
        scores, target = outputs[self.output], {**outputs, **targets}[self.target]
        if scores.op is None and scores.name:
            scores = g.distinct(scores)  # No mere stand-in: what is fed may hold a mask.
        if self.target not in targets:
            losses = weighted_losses(g, self.loss, scores, target, None)
        elif scheme_of(self.loss):
            losses = weighted_losses(g, self.loss, scores, g.Squeeze(target, [2]), None)
        elif self.own_shape:
            losses = self._unmatched(g, scores, target)
        else:
            losses = self._matched(g, scores, target)
        return losses if self.weight == 1 else losses * self.weight

    def _matched(self, g: Builder, scores: Value, target: Value) -> Value:
        """Give the loss a target for each score. Positions without a label count for nothing."""
        soft = self.rivals and target.dtype.kind == "f"
        single = soft and scores.dims[-1] == 1  # It is the score of the second class.
        expected = _expected(g, scores, target @ np.array([[0], [1]]) if single else target)
        if self.classifies and self.loss.task == "regression":
            expected = 2 * expected - 1
        losses = weighted_losses(g, self.loss, scores, expected, None)
        if target.rank < 3 or not (soft or target.dtype.kind == "i"):
            return losses
        labelled = g.sum(target, [-1], keepdims=True) > 0 if soft else target > UNLABELLED
        factor = g.cast(labelled, scores.dtype)
        return losses * g.reshape(factor, [0] * min(losses.rank, target.rank))

    def _unmatched(self, g: Builder, scores: Value, target: Value) -> Value:
        """Give the loss both at one rank, so that broadcasting keeps each row to itself."""
        rank = max(scores.rank, target.rank)
        predicted, expected = (
            g.Unsqueeze(x, [*range(x.rank, rank)]) if x.rank < rank else x for x in (scores, target)
        )
        losses = weighted_losses(g, self.loss, predicted, expected, None)
        ops, rows = ops_behind([losses], stop={scores, target}), scores.dims[0]
        by_row = values_after([scores, target], ops)
        for op in (op for op in ops if op.kind in ELEMENTWISE and rows != 1):
            shapes = [x.shape for x in op.inputs if x in by_row]
            if (rows,) in shapes and (rows, 1) in shapes:
                raise ValueError(
                    f"In {type(self.loss).__name__}.loss, {op.kind} broadcasts [N] against [N, 1], "
                    "which pairs every row with every other. Keep the last axis, as "
                    "g.Gather(x, [0], axis=1) does."
                )
        return losses


@dataclass(frozen=True)
class Objective:
    """What training minimizes: the weighted mean of each term's losses, plus the penalty."""

    terms: tuple[Term, ...]
    penalty: BaseLearningPenalty

    def losses(self, g: Builder, outputs: Tensors, targets: Tensors) -> list[Value]:
        return [term.losses(g, outputs, targets) for term in self.terms]

    def mixing(self, network: Network, shape: BatchShape) -> Mixing | None:
        """Find where a row's loss can depend on other rows, in the network or in a user's loss."""
        losses = (term.loss for term in self.terms)
        apart = (is_ours(x) and not isinstance(x, ContrastiveLearningLoss) for x in losses)
        if network.mixing or all(apart):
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
    # Sizes must match exactly: broadcasting [N] against [N, 1] would give N × N losses.
    if not sizes_match(scores.dims[1:], target.dims[1:]):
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
