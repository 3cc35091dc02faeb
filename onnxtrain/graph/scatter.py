"""ScatterND from ScatterElements.

On several threads, onnxruntime's own ScatterND loses updates that share an index.
"""

from onnxtrain.graph.builder import Builder
from onnxtrain.graph.values import Value


def scatter_nd(g: Builder, x: Value, indices: Value, updates: Value, reduction: str) -> Value:
    positions = g.Reshape(g.Range(0, g.Size(x), 1), g.Shape(x), allowzero=1)
    flat = (g.reshape(value, [-1]) for value in (x, g.GatherND(positions, indices), updates))
    return g.reshape_like(g.ScatterElements(*flat, reduction=reduction), x)
