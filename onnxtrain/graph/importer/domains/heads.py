"""The parts that attention operators share. A tensor of heads is [batch, head, position, width]."""

import numpy as np

from onnxtrain.graph.builder import Builder
from onnxtrain.graph.control import swap_last_axes
from onnxtrain.graph.values import UnknownShapeError, Value


def width_of(x: Value) -> int:
    if isinstance(width := x.dims[-1], str):
        raise UnknownShapeError(f"the last size of {x!r} is known only at run time")
    return width


def positions(g: Builder, length: int | Value) -> Value:
    """The vector 0, 1, 2... of that length."""
    return g.reshape(g.Range(0, g.reshape(g.sizes([length]), []), 1), [length])


def split(g: Builder, x: Value, sizes: list[int], axis: int) -> tuple[Value, ...]:
    return g.multi("Split", len(sizes), x, sizes, axis=axis)


def to_heads(g: Builder, x: Value, count: int) -> Value:
    heads = g.reshape(x, [g.dim(x, 0), g.dim(x, 1), count, width_of(x) // count])
    return g.Transpose(heads, perm=[0, 2, 1, 3])


def from_heads(g: Builder, x: Value) -> Value:
    sizes = [g.dim(x, 0), g.dim(x, 2), g.dim(x, 1) * width_of(x)]
    return g.reshape(g.Transpose(x, perm=[0, 2, 1, 3]), sizes)


def grouped_product(g: Builder, a: Value, b: Value) -> Value:
    """``a @ b``, where the heads of `a` that share one of `b` go through it as one tall matrix."""
    if a.dims[1] == b.dims[1]:
        return a @ b
    batch, heads, length, width = (g.dim(a, axis) for axis in range(4))
    tall = g.reshape(a, [batch, g.dim(b, 1), g.sizes([heads]) / g.dim(b, 1) * length, width])
    return g.reshape(tall @ b, [batch, heads, length, g.dim(b, 3)])


def scaled_scores(g: Builder, q: Value, k: Value, scale: float) -> Value:
    """A `scale` of 0 stands for the usual one."""
    return grouped_product(g, q * (scale or width_of(q) ** -0.5), swap_last_axes(g, k))


def hiding(g: Builder, seen: Value, like: Value, fill: float | None = None) -> Value:
    """What a mask adds to the scores. It is finite, which spares the gradient its guards."""
    lowest = -65504 if like.dtype == np.float16 else -1e38
    return g.Where(seen, g.constant(0, like.dtype), lowest if fill is None else max(fill, lowest))


def rotate(g: Builder, x: Value, cos: Value, sin: Value, places: Value, interleaved: bool) -> Value:
    """Turn pairs of each head's elements by the angles that the tables have at `places`.

    `places` is [position] or [batch, position]. Elements beyond the last pair stay as they are.
    """
    width, pairs = width_of(x), width_of(cos)
    angle = np.arange(pairs)
    first, second = (2 * angle, 2 * angle + 1) if interleaved else (angle, angle + pairs)
    # A product is the quickest way to exchange elements, in both directions and either layout.
    quarter_turn = np.zeros((width, width))
    quarter_turn[first, second], quarter_turn[second, first] = 1, -1
    columns = np.zeros(2 * pairs, np.int64)
    columns[first] = columns[second] = angle

    def spread(table: Value, rest: float) -> Value:
        rows = g.Gather(g.Gather(table, places), columns, axis=-1)
        if width > 2 * pairs:
            rows = g.Pad(rows, [0, width - 2 * pairs], rest, [-1])
        return g.Unsqueeze(rows, [1]) if places.rank == 2 else rows

    turned = x @ g.constant(quarter_turn, x.dtype)
    return g.assume(x * spread(cos, 1) + turned * spread(sin, 0), x)
