"""Compute cheap tensors again in the backward pass, in place of keeping them from the forward one.

What to keep is a minimum cut, by bytes, between the results of the costly operators and the tensors
that the backward pass reads. For a gated MLP that is its two products, and not the four tensors
that they lead to.
"""

from collections.abc import Collection, Container, Sequence

import numpy as np
from scipy.sparse import csr_array
from scipy.sparse.csgraph import breadth_first_order, maximum_flow

from onnxtrain.graph import Builder, Op, Value, ops_behind
from onnxtrain.graph.control import after
from onnxtrain.graph.schemas import ELEMENTWISE, RESHAPES
from onnxtrain.graph.values import typical, values_after
from onnxtrain.runtime.cost import bytes_of

_CHEAP = ELEMENTWISE | {*RESHAPES, "Gelu", "LayerNormalization", "Softmax", "Transpose"}
# A product of two activations is cheap up to this inner size, as that of queries and keys is.
_NARROW = 128
# Below this saving, the time is worth more than the memory.
_LEAST_SAVED_BYTES = 2**27
_UNCUTTABLE = np.iinfo(np.int32).max


def recompute(
    g: Builder, loss: Value, results: Sequence[Value], rows: Collection[Value], seed: Value
) -> None:
    """Rewire the graph of `results` in place. Their gradients all start from the input `seed`."""
    ops = ops_behind(reversed(results))  # As onnxruntime runs them: the last layer's first.
    late, forward = values_after([seed], ops), set(ops_behind([loss]))
    early = values_after(rows, ops) - late
    readers = [op for op in ops if op.output in late and op not in forward and not op.bodies]
    read = {x for op in readers for x in op.inputs if x in early}
    if bytes_of(read) < _LEAST_SAVED_BYTES:
        return
    redone = _beyond_the_cut([y for op in ops for y in op.outputs if y in early], read, forward)
    leaves = {x for y in redone if y.op for x in y.op.inputs if x in early} - redone
    if bytes_of(read) - bytes_of(read - redone | leaves) < _LEAST_SAVED_BYTES:
        return
    copies: dict[Value, Value] = {}
    at_hand = {x for op in ops for x in op.inputs} - redone
    for reader in readers:
        event = next((x for x in reader.inputs if x in late), seed)
        for op in ops_behind((x for x in reader.inputs if x in redone), stop=at_hand):
            copies |= {x: after(g, x, event) for x in op.inputs if x in leaves and x not in copies}
            again = g.typed(
                op.kind, [copies.get(x, x) for x in op.inputs], op.attributes, op.outputs
            )
            copies.update(zip(op.outputs, again, strict=True))
            at_hand.update(op.outputs)
        reader.inputs = tuple(copies[x] if x in redone else x for x in reader.inputs)


def _beyond_the_cut(values: Sequence[Value], read: set[Value], forward: set[Op]) -> set[Value]:
    """Find the values to compute again. Of equally good cuts, this takes the latest."""
    # A value is an edge from its even vertex to its odd one, which a cut pays for by its size.
    vertex = {value: 2 * n for n, value in enumerate(values)}
    source, sink = 2 * len(values), 2 * len(values) + 1
    edges = {(vertex[x] + 1, sink): _UNCUTTABLE for x in read if x in vertex}
    for y, start in vertex.items():
        cheap = y.op if y.op and _is_cheap(y.op, vertex) else None
        # What only the backward pass reads is computed there in any case.
        is_lazy = cheap and cheap not in forward
        edges[start, start + 1] = _UNCUTTABLE if is_lazy else 1 + bytes_of([y]) // 2**12
        before = [vertex[x] + 1 for x in cheap.inputs if x in vertex] if cheap else []
        edges |= {(origin, start): _UNCUTTABLE for origin in before or [source]}
    size, ends = (sink + 1, sink + 1), tuple(np.array([*edges], np.int32).T)
    capacity = csr_array((np.array([*edges.values()], np.int32), ends), size)
    room = capacity - maximum_flow(capacity, source, sink).flow
    beyond = set(breadth_first_order((room > 0).T, sink, return_predecessors=False).tolist())
    return {value for value, start in vertex.items() if start in beyond}


def _is_cheap(op: Op, activations: Container[Value]) -> bool:
    if op.kind != "MatMul" or not op.input.shape:
        return op.kind in _CHEAP
    return all(x in activations for x in op.inputs) and typical(op.input.shape[-1]) <= _NARROW
