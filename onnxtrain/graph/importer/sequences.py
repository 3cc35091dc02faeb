"""See through sequences and optionals while tracing.

Exporters write Python's lists and `None` with them. Most stand for plain tensor operators, which
keep their shapes and have gradients.
"""

from collections.abc import Callable

import numpy as np

from onnxtrain.graph import control
from onnxtrain.graph.builder import Builder
from onnxtrain.graph.values import ABSENT, UNKNOWN, Body, Op, Value


def items(g: Builder, sequence: Value) -> list[Value] | None:
    """The tensors in a sequence, if their number is known now."""
    if op := sequence.made_by("SequenceEmpty", "SequenceConstruct"):
        return list(op.inputs)
    op = sequence.made_by("SplitToSequence")
    if op is None or (widths := _widths(g, op)) is None or widths.static_shape is None:
        return None
    if not (count := widths.static_shape[0]):
        return []
    parts = g.multi("Split", count, op.input, widths, axis=op["axis"])
    return [g.Squeeze(part, [op["axis"]]) if _unbinds(op) else part for part in parts]


def _unbinds(split: Op) -> bool:
    return split.optional(1) is None and not split["keepdims"]


def _widths(g: Builder, split: Op) -> Value | None:
    """The sizes of the parts that a SplitToSequence makes."""
    width = split.inputs[1] if len(split.inputs) > 1 else g.constant(1, np.int64)
    if width.shape is None:
        return None
    width = g.cast(width, np.int64)
    if width.rank:
        return width
    size = g.dim(split.input, split["axis"])
    if isinstance(size, int) and width.scalar:
        starts = np.arange(0, size, int(width.scalar))
        return g.constant(np.diff(starts, append=size), np.int64)
    total = g.reshape(g.sizes([size]), [])
    return g.Min(total - g.Range(0, total, width), width)


def _at(g: Builder, sequence: Value, position: Value) -> Value | None:
    if position.constant is not None and (known := items(g, sequence)) is not None:
        index = int(position.constant.item())
        return known[index] if -len(known) <= index < len(known) else None
    position = g.reshape(g.cast(position, np.int64), [])
    if split := sequence.made_by("SplitToSequence"):
        if _unbinds(split):
            return g.Gather(split.input, position, axis=split["axis"])
        if (widths := _widths(g, split)) is None:
            return None
        end, width = (g.reshape(g.Gather(v, position), [1]) for v in (g.CumSum(widths, 0), widths))
        part = g.Slice(split.input, end - width, end, [split["axis"]])
        if split.input.shape is not None:
            # Inference forgets every size when the bounds of a slice are not constant.
            dims: list[int | str | None] = list(split.input.shape)
            sizes = set() if widths.constant is None else set(widths.constant.tolist())
            dims[split["axis"]] = sizes.pop() if len(sizes) == 1 else None
            part = g.assume(part, g.input("", part.dtype, dims))
        return part
    known = items(g, sequence)
    if known and known[0].shape is not None and len({x.shape for x in known}) == 1:
        return g.Gather(_join(g, known, 0, True), position)
    return None


def _insert(g: Builder, sequence: Value, item: Value, position: Value = ABSENT) -> Value | None:
    known = items(g, sequence)
    if known is None or (index := _index(position, len(known))) is None or abs(index) > len(known):
        return None
    known.insert(index, item)
    return g.SequenceConstruct(*known)


def _erase(g: Builder, sequence: Value, position: Value = ABSENT) -> Value | None:
    known, index = items(g, sequence), _index(position, -1)
    if known is None or len(known) < 2 or index is None or not -len(known) <= index < len(known):
        return None
    del known[index]
    return g.SequenceConstruct(*known)


def _index(position: Value, default: int) -> int | None:
    if position is ABSENT:
        return default
    return None if position.constant is None else int(position.constant.item())


def _length(g: Builder, sequence: Value) -> Value | None:
    known = items(g, sequence)
    return None if known is None else g.constant(len(known), np.int64)


def _join(g: Builder, parts: list[Value], axis: int, new_axis: int) -> Value:
    return g.Concat(*(g.Unsqueeze(x, [axis]) if new_axis else x for x in parts), axis=axis)


def _concat(g: Builder, sequence: Value, *, axis: int, new_axis: int = 0) -> Value | None:
    if known := items(g, sequence):
        return _join(g, known, axis, new_axis)
    loop = sequence.made_by("Loop")
    if loop is None or loop.depth != g.depth:
        return None
    # A list that a loop appends to is one of its stacked results, if the items agree in shape.
    index, body = loop.outputs.index(sequence), loop["body"]
    insert = body.outputs[1 + index].made_by("SequenceInsert")
    if insert is None or insert.input is not body.inputs[2 + index] or len(insert.inputs) > 2:
        return None
    item, first = insert.inputs[1], items(g, loop.inputs[2 + index])
    if first is None or item.shape is None or not (new_axis or isinstance(item.shape[axis], int)):
        return None
    axis %= item.rank + new_axis
    appended = control.move_axis(g, _stack_in_loop(g, loop, item), 0, axis)
    if new_axis:
        return g.Concat(*(g.Unsqueeze(x, [axis]) for x in first), appended, axis=axis)
    dims = [g.dim(appended, i) for i in range(appended.rank)]
    dims[axis : axis + 2] = [dims[axis] * dims[axis + 1]]
    return g.Concat(*first, g.Reshape(appended, g.sizes(dims), allowzero=1), axis=axis)


def _stack_in_loop(g: Builder, loop: Op, value: Value) -> Value:
    """Have a Loop also stack a value of its body."""
    body: Body = loop["body"]
    longer = Body(body.inputs, (*body.outputs, value), body.depth)
    like = control.stacked(g, value, control.trip_count(loop.inputs[0], loop.inputs[1], body))
    *outputs, stack = g.typed("Loop", loop.inputs, {"body": longer}, [*loop.outputs, like])
    for old, new in zip(loop.outputs, outputs, strict=True):
        g.redirect(old, new)
    return stack


def _element(g: Builder, optional: Value) -> Value | None:
    if (op := optional.made_by("Optional")) and op.inputs:
        return op.input
    return optional if optional.dtype != UNKNOWN else None


def _has_element(g: Builder, optional: Value = ABSENT) -> Value | None:
    if op := optional.made_by("Optional"):
        return g.constant(bool(op.inputs))
    return g.constant(True) if optional.dtype != UNKNOWN else None


#: Each takes an operator's inputs and attributes, and gives its result in other terms, or None.
RESOLVERS: dict[str, Callable[..., Value | None]] = {
    "ConcatFromSequence": _concat,
    "OptionalGetElement": _element,
    "OptionalHasElement": _has_element,
    "SequenceAt": _at,
    "SequenceErase": _erase,
    "SequenceInsert": _insert,
    "SequenceLength": _length,
}
