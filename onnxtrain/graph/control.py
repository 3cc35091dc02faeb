"""Build If, Scan and Loop from Python functions."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
import onnx

from onnxtrain.graph.builder import Builder
from onnxtrain.graph.shapes import common_shape
from onnxtrain.graph.values import ABSENT, Body, Dim, Op, Value, is_varying, new_symbol

Build: TypeAlias = Callable[..., Sequence[Value]]


def branch(g: Builder, condition: Value, then: Build, otherwise: Build) -> tuple[Value, ...]:
    """``then()`` if `condition` holds, else ``otherwise()``."""
    if condition.constant is not None:
        return tuple(then() if condition.constant.item() else otherwise())
    yes, no = g.body([], then), g.body([], otherwise)
    like = [_slot(g, value) for value in yes.outputs]
    for value, other in zip(like, no.outputs, strict=True):
        value.shape = common_shape(value.shape, other.shape)
    return g.typed("If", [condition], {"then_branch": yes, "else_branch": no}, like)


def scan(
    g: Builder,
    states: Sequence[Value],
    sequences: Sequence[Value],
    step: Build,
    *,
    reverse: bool = False,
) -> tuple[Value, ...]:
    """Run ``step(*states, *items) -> (*states, *results)`` along the first axis of `sequences`.

    Returns the final states, then the stacked results. With `reverse`, the sequences are read
    from their end and the results are stored in the order of the sequences.
    """
    items = [g.input("", x.dtype, None if x.shape is None else x.shape[1:]) for x in sequences]

    def typed_step(*arguments: Value) -> list[Value]:
        # A state keeps its shape, and onnxruntime must be told the rank of each.
        outputs = step(*arguments)
        return [*map(g.assume, outputs, states), *outputs[len(states) :]]

    body = g.body([*states, *items], typed_step)
    results = body.outputs[len(states) :]
    lengths = [x.shape[0] for x in sequences if x.shape]
    length = min(lengths, key=lambda dim: isinstance(dim, str), default=new_symbol())
    attributes: dict[str, object] = {"body": body, "num_scan_inputs": len(sequences)}
    if reverse:
        attributes["scan_input_directions"] = [1] * len(sequences)
        if results:
            attributes["scan_output_directions"] = [1] * len(results)
    like = [*states, *(stacked(g, value, length) for value in results)]
    return g.typed("Scan", [*states, *sequences], attributes, like)


def loop(
    g: Builder, count: Value, condition: Value, states: Sequence[Value], step: Build
) -> tuple[Value, ...]:
    """Run ``step(index, condition, *states) -> (condition, *states, *results)`` as ONNX's Loop.

    `count` and `condition` may be `ABSENT`. Returns the final states, then the stacked results.
    """
    index = g.input("", np.int64, ())
    running = g.input("", bool, ()) if condition is ABSENT else condition
    carried = [_slot(g, state) for state in states]
    changing: set[Dim] = set()
    while True:
        body = g.body([index, running, *carried], step)
        if not _widen(carried, body, changing):
            break
    results = body.outputs[1 + len(states) :]
    length = trip_count(count, condition, body)
    for state, result in zip(carried, body.outputs[1:], strict=False):
        # What enters as an optional may leave as its content.
        if state.container is not None:
            state.dtype, state.container = result.dtype, _slot(g, result).container
        # A size that changes is another after the loop than within it.
        state.shape = state.shape and tuple(
            new_symbol() if d in changing else d for d in state.shape
        )
    like = [*carried, *(stacked(g, value, length) for value in results)]
    return g.typed("Loop", [count, condition, *states], {"body": body}, like)


def feedback(op: Op) -> dict[int, int]:
    """For each state of a Scan or Loop, from its index among the body's outputs to its input's."""
    if op.kind == "Scan":
        return {i: i for i in range(len(op.inputs) - op["num_scan_inputs"])}
    return {i - 1: i for i in range(2, len(op.inputs))} if op.kind == "Loop" else {}


def trip_count(count: Value, condition: Value, body: Body) -> Dim:
    """How many times a Loop runs."""

    def holds(test: Value) -> bool:
        return test.constant is not None and bool(test.constant.all())

    # onnxruntime heeds the body's condition even if the Loop is given none.
    goes_on = body.outputs[0] is body.inputs[1] or holds(body.outputs[0])
    if goes_on and (condition is ABSENT or holds(condition)):
        if count.constant is not None:
            return max(int(count.constant.item()), 0)
        if count.symbolic is not None and is_varying(size := count.symbolic.item()):
            return str(size)
    return new_symbol()


def move_axis(g: Builder, x: Value, source: int, destination: int) -> Value:
    if source == destination:
        return x
    perm = list(range(x.rank))
    perm.insert(destination % x.rank, perm.pop(source))
    return g.Transpose(x, perm=perm)


def swap_last_axes(g: Builder, x: Value) -> Value:
    return g.Transpose(x, perm=[*range(x.rank - 2), x.rank - 1, x.rank - 2])


def _slot(g: Builder, value: Value) -> Value:
    """A new value of the type of `value`. If it is a container, it may hold any shapes."""
    slot = g.like(value)
    if value.container is not None:
        slot.container = inner = onnx.TypeProto.FromString(value.container.SerializeToString())
        while (field := inner.WhichOneof("value")) in ("sequence_type", "optional_type"):
            inner = getattr(inner, field).elem_type
        if field == "tensor_type":
            inner.tensor_type.ClearField("shape")
    return slot


def _widen(carried: Sequence[Value], body: Body, changing: set[Dim]) -> bool:
    """Forget the sizes that an iteration changes, lest they be folded. Say if there were any."""
    changed = False
    for state, result in zip(carried, body.outputs[1:], strict=False):
        if state.shape is None or state.shape == result.shape:
            continue
        if result.shape is None or len(result.shape) != len(state.shape):
            state.shape, changed = None, True
            continue
        dims = list(state.shape)
        for axis, (before, after) in enumerate(zip(state.shape, result.shape, strict=True)):
            if before != after and before not in changing:
                dims[axis], changed = new_symbol(), True
                changing.add(dims[axis])
        state.shape = tuple(dims)
    return changed


def stacked(g: Builder, value: Value, length: Dim) -> Value:
    """A value of the type of `length` values like `value`, stacked along a new first axis."""
    return g.input("", value.dtype, None if value.shape is None else (length, *value.shape))


def after(g: Builder, x: Value, event: Value) -> Value:
    """A copy of `x` that exists only once `event` does.

    onnxruntime can neither fold what is computed from it, nor share that with the forward pass.
    """
    # It would fold the shape of `event`, but not an empty slice of its content. It would also drop
    # a Reshape, which needs no copy, as doing nothing.
    no_axes = g.cast(g.Slice(g.reshape(event, [-1]), [0], [0]), np.int64)
    return g.distinct(g.typed("Expand", [x, no_axes], {}, [x])[0])
