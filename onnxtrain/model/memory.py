"""Estimate the memory that training takes, from the shapes in its graph."""

from collections.abc import Mapping
from typing import TypeAlias

from onnxtrain.backward import gradients
from onnxtrain.data.tables import BatchShape, RowType
from onnxtrain.graph import Builder, ops_behind
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.graph.values import look_past, values_after
from onnxtrain.model.network import SCORES, Network
from onnxtrain.runtime.cost import bytes_of, size_of

# Beside the model's own tensor: the weight that trains, its gradient, and Adam's two moments.
_COPIES_OF_A_WEIGHT = 4
# The loss has this many tensors like the scores alive at once.
_COPIES_OF_THE_SCORES = 2


#: The values that would train, and the bytes of a fit by Adam: in any case, and for each row.
Estimate: TypeAlias = tuple[int, int, int]


def estimate(network: Network, types: Mapping[str, RowType], n_rows: int, stored: int) -> Estimate:
    """Count what the backward pass keeps of the forward one, beside the model's `stored` bytes."""
    g = Builder()
    (inputs, _), params = BatchShape(n_rows, types).declare(g), network.declare(g)
    scores = network.forward(g, inputs, params, None)[SCORES]
    found = gradients(g, [scores], [seed := g.like(scores)], [*params.values()])
    ops = ops_behind(gradient for gradient in found if gradient is not None)
    forward, backward = set(ops_behind([scores])), values_after([seed], ops)
    read = (x for op in ops if op not in forward and op.kind != "Shape" for x in op.operands)
    views = [kind for kind in RESHAPES if kind != "Cast"]
    kept = {look_past(x, *views) for x in read if x.op in forward and x not in backward}
    by_row = kept & values_after(inputs.values(), ops_behind([scores]))
    weights = [params[name] for name in network.params]
    fixed = stored + _COPIES_OF_A_WEIGHT * bytes_of(weights)
    fixed += bytes_of(kept & values_after(weights, ops) - by_row - {*weights})
    per_row = (bytes_of(by_row) + _COPIES_OF_THE_SCORES * bytes_of([scores])) // n_rows
    return sum(map(size_of, weights)), fixed, per_row
