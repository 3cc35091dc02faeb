"""Keep small weight tensors side by side in one, so that one set of nodes updates them all."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxtrain.graph import Array, Builder, Value, ops_behind
from onnxtrain.graph.schemas import ELEMENTWISE
from onnxtrain.learning import BaseLearningRate, Step
from onnxtrain.learning.step import Memory
from onnxtrain.model.network import Tensors

# Above this size, copying a tensor in and out costs more than the nodes that it saves.
_SMALL = 8192
# Rules with fewer nodes than this fold into the matrix products, which packing would prevent.
_MANY_NODES = 6


@dataclass(frozen=True)
class Pack:
    """Tensors that are stored as one: by itself as it is, or flattened into a matrix of one row.

    One row, because that is the shape in which Gemm gives a bias's gradient.
    """

    shapes: Mapping[str, tuple[int, ...]]
    as_row: bool

    @property
    def name(self) -> str:
        return next(iter(self.shapes))

    @property
    def shape(self) -> tuple[int, ...]:
        sizes = map(math.prod, self.shapes.values())
        return (1, sum(sizes)) if self.as_row else self.shapes[self.name]

    def join(self, g: Builder, tensors: Tensors) -> Value:
        if not self.as_row:
            return tensors[self.name]
        rows = (g.reshape(tensors[name], [1, math.prod(s)]) for name, s in self.shapes.items())
        return g.Concat(*rows, axis=1)

    def split(self, g: Builder, whole: Value) -> dict[str, Value]:
        sizes = [math.prod(shape) for shape in self.shapes.values()]
        parts = g.multi("Split", len(sizes), whole, sizes, axis=1) if sizes[1:] else [whole]
        pairs = zip(self.shapes.items(), parts, strict=True)
        return {name: g.reshape(part, shape) for (name, shape), part in pairs}

    def spread(self, factors: Mapping[str, Array]) -> Array | float:
        """Factors that broadcast to some of the tensors, as one that broadcasts to the pack."""
        if not factors.keys() & self.shapes.keys():
            return 1
        if not self.as_row:
            return factors[self.name]
        parts = [np.broadcast_to(factors.get(n, 1), s).ravel() for n, s in self.shapes.items()]
        return np.concatenate(parts)[None]


def separately(weights: Mapping[str, Array]) -> list[Pack]:
    return [Pack({name: array.shape}, as_row=False) for name, array in weights.items()]


def together(
    weights: Mapping[str, Array], rule: BaseLearningRate, groups: Mapping[str, object]
) -> list[Pack]:
    """The packs that give `rule` the fewest nodes. Only tensors of one group share a pack.

    A tensor that is in no group is left as it is.
    """
    n_nodes = _elementwise_nodes(rule, next(iter(weights.values())).dtype)
    members: dict[object, dict[str, tuple[int, ...]]] = {}
    alone = {}
    for name, array in weights.items():
        if name in groups and n_nodes >= _MANY_NODES and array.size <= _SMALL:
            members.setdefault(("group", groups[name]), {})[name] = array.shape
        elif name in groups and n_nodes and array.ndim == 1:
            members[name] = {name: array.shape}
        else:
            alone[name] = array
    return [*separately(alone), *(Pack(shapes, as_row=True) for shapes in members.values())]


def _elementwise_nodes(rule: BaseLearningRate, dtype: np.dtype[np.generic]) -> int:
    """How many nodes update a tensor, or 0 if the rule may look at it as a whole."""
    if type(rule).update.__module__ != BaseLearningRate.__module__:
        return 0  # A user's rule may also read the tensor's name or shape.
    g = Builder()
    weight, gradient = (g.input(name, dtype, [2]) for name in ("weight", "gradient"))
    step = Step(g.input("rate", dtype, []), g.input("count", dtype, []), Memory(weight))
    ops = ops_behind([rule.update(g, weight, gradient, step)])
    return sum(op.output.shape == (2,) for op in ops) * all(op.kind in ELEMENTWISE for op in ops)
