"""Operators that rearrange, join, split, repeat or lay out elements."""

from onnxtrain.backward.registry import Gradients, rule
from onnxtrain.backward.rules.gathering import counting
from onnxtrain.graph import Builder, Op, Value


@rule("Reshape", "Flatten", "Squeeze", "Unsqueeze")
def _reshape(g: Builder, op: Op, dy: Value) -> Gradients:
    return g.reshape_like(dy, op.input)


@rule("Expand")
def _expand(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy


@rule("Transpose")
def _transpose(g: Builder, op: Op, dy: Value) -> Gradients:
    perm = op.get("perm")
    return g.Transpose(dy, perm=perm and sorted(range(len(perm)), key=perm.__getitem__))


@rule("Concat")
def _concat(g: Builder, op: Op, dy: Value) -> Gradients:
    widths = g.sizes(g.dim(x, op["axis"]) for x in op.inputs)
    return g.multi("Split", len(op.inputs), dy, widths, axis=op["axis"])


@rule("Split", all_outputs=True)
def _split(g: Builder, op: Op, dys: list[Value | None]) -> Gradients:
    parts = (g.full_like(y, 0) if dy is None else dy for y, dy in zip(op.outputs, dys, strict=True))
    return g.Concat(*parts, axis=op["axis"])


@rule("Tile")
def _tile(g: Builder, op: Op, dy: Value) -> Gradients:
    x, repeats = op.inputs
    pairs = ((g.Gather(repeats, [axis]), g.dim(x, axis)) for axis in range(x.rank))
    copies = g.Reshape(dy, g.sizes(size for pair in pairs for size in pair), allowzero=1)
    return g.reshape_like(g.sum(copies, range(0, 2 * x.rank, 2)), x)


@rule("Trilu")
def _trilu(g: Builder, op: Op, dy: Value) -> Gradients:
    return g.Trilu(dy, op.optional(1), upper=op["upper"])


@rule("ReverseSequence")
def _reverse_sequence(g: Builder, op: Op, dy: Value) -> Gradients:
    return g.ReverseSequence(dy, op.inputs[1], **op.attributes)


@rule("OneHot", ignores=[0, 1])
def _one_hot(g: Builder, op: Op, dy: Value) -> Gradients:
    hot = g.OneHot(*op.inputs[:2], g.constant([0, 1], dy.dtype), axis=op["axis"])
    off, on = (g.reshape(g.sum(dy * chosen), [1]) for chosen in (1 - hot, hot))
    return None, None, g.Concat(off, on, axis=0)


@rule("Range", ignores=[1])
def _range(g: Builder, op: Op, dy: Value) -> Gradients:
    return dy, None, lambda: dy * g.cast(counting(g, dy, 0), dy.dtype)
