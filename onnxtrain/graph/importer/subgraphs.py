"""Trace the operators that have subgraphs, into the few forms that `control` builds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import control
from onnxtrain.graph.builder import Builder
from onnxtrain.graph.importer.sequences import items
from onnxtrain.graph.rewrite import call
from onnxtrain.graph.schemas import to_element_type
from onnxtrain.graph.values import ABSENT, Body, Value


@dataclass
class Subgraph:
    """A graph attribute. Calling it builds its nodes on the arguments."""

    build: control.Build
    #: Values of the types that the file declares.
    inputs: Sequence[Value]
    outputs: Sequence[Value]

    def __call__(self, *arguments: Value) -> Sequence[Value]:
        return self.build(*arguments)


def build_nested(
    g: Builder, kind: str, version: int, inputs: list[Value], attributes: Mapping[str, Any]
) -> Sequence[Value]:
    """Add an operator whose `attributes` hold a `Subgraph`."""
    build = _batched_scan if kind == "Scan" and version < 9 else _BUILDERS.get(kind)
    if build is None:
        raise UnsupportedModelError(
            f"{kind} node {g.node_name!r} has a subgraph, which is supported only in "
            f"{', '.join(_BUILDERS)}. Export the model without it."
        )
    return build(g, inputs, attributes)


def _if(g: Builder, inputs: list[Value], attributes: Mapping[str, Any]) -> Sequence[Value]:
    return control.branch(g, inputs[0], attributes["then_branch"], attributes["else_branch"])


def _loop(g: Builder, inputs: list[Value], attributes: Mapping[str, Any]) -> Sequence[Value]:
    """Build a Loop whose index and condition are scalars. Some files declare them as vectors."""
    body: Subgraph = attributes["body"]

    def scalar(x: Value) -> Value:
        return x if x is ABSENT else g.reshape(x, [])

    def step(*arguments: Value) -> list[Value]:
        pairs = zip(arguments[:2], body.inputs, strict=False)
        leading = (g.reshape(x, [1]) if declared.shape else x for x, declared in pairs)
        condition, *results = body(*leading, *arguments[2:])
        return [scalar(condition), *results]

    count, condition = [*inputs, ABSENT][:2]
    outputs = control.loop(g, scalar(count), scalar(condition), inputs[2:], step)
    return _without_fixed_states(g, outputs)


def _scan(g: Builder, inputs: list[Value], attributes: Mapping[str, Any]) -> Sequence[Value]:
    """Build a Scan that goes forward along first axes."""

    def layout(side: str, index: int) -> tuple[int, int]:
        axes, directions = (attributes.get(f"scan_{side}_{key}") for key in ("axes", "directions"))
        return axes[index] if axes else 0, directions[index] if directions else 0

    def flip(x: Value, backward: int) -> Value:
        return g.Slice(x, [-1], [np.iinfo(np.int64).min], [0], [-1]) if backward else x

    def ranked(x: Value, declared: Value) -> Value:
        if x.shape is not None or declared.shape is None:
            return x
        return g.assume(x, g.input("", x.dtype, [None] * declared.rank))

    def step(*arguments: Value) -> list[Value]:
        # onnxruntime needs the ranks of the outputs, so the file has them where inference fails.
        body: Subgraph = attributes["body"]
        return list(map(ranked, body(*arguments), body.outputs))

    n_states = len(inputs) - attributes["num_scan_inputs"]
    sequences = []
    for index, x in enumerate(inputs[n_states:]):
        axis, backward = layout("input", index)
        sequences.append(flip(control.move_axis(g, x, axis, 0), backward))
    results = _without_fixed_states(g, control.scan(g, inputs[:n_states], sequences, step))
    for index, x in enumerate(results[n_states:]):
        axis, backward = layout("output", index)
        results[n_states + index] = control.move_axis(g, flip(x, backward), 0, axis)
    return results


def _without_fixed_states(g: Builder, outputs: Sequence[Value]) -> list[Value]:
    """The outputs of a Scan or Loop, from one that captures the states which it only hands on.

    TensorFlow passes weights into a loop as such states. Captured, a weight shows its role, and
    the backward pass keeps no copy of it for each iteration.
    """
    op = outputs[0].op
    assert op is not None
    body: Body = op["body"]
    fixed = {o: i for o, i in control.feedback(op).items() if body.outputs[o] is body.inputs[i]}
    if not fixed:
        return list(outputs)
    kept = [i for i in range(len(op.inputs)) if i not in fixed.values()]

    def step(*arguments: Value) -> list[Value]:
        given = dict(zip(kept, arguments, strict=True))
        results = call(g, body, [given.get(i, outer) for i, outer in enumerate(op.inputs)])
        return [x for o, x in enumerate(results) if o not in fixed]

    # A Loop's body gives its condition first, which is no output.
    by_position = dict(enumerate(outputs, len(body.outputs) - len(outputs)))
    attributes = {**op.attributes, "body": g.body([body.inputs[i] for i in kept], step)}
    like = [y for o, y in by_position.items() if o not in fixed]
    others = iter(g.typed(op.kind, [op.inputs[i] for i in kept], attributes, like))
    return [op.inputs[fixed[o]] if o in fixed else next(others) for o in by_position]


def _batched_scan(
    g: Builder, inputs: list[Value], attributes: Mapping[str, Any]
) -> Sequence[Value]:
    """Before opset 9, Scan took lengths first, and every other input began with a batch axis."""
    if inputs[0] is not ABSENT:
        raise UnsupportedModelError(
            f"Scan node {g.node_name!r} takes sequence lengths, which opset 9 dropped. "
            "Export the model with a later opset."
        )
    modern = {**attributes, "scan_input_directions": attributes.get("directions")}
    return control.scan(g, [], inputs[1:], lambda *row: _scan(g, list(row), modern))


def _map(g: Builder, inputs: list[Value], attributes: Mapping[str, Any]) -> Sequence[Value]:
    """SequenceMap: unrolled if the items are known, else a Loop."""
    body: Subgraph = attributes["body"]
    count = len(items(g, inputs[0]) or ())
    columns = [items(g, x) if x.container else [x] * count for x in inputs]
    if count and None not in columns:
        rows = [body(*row) for row in zip(*filter(None, columns), strict=True)]
        return [g.SequenceConstruct(*column) for column in zip(*rows, strict=True)]

    def apply(index: Value) -> Sequence[Value]:
        return body(*(g.SequenceAt(x, index) if x.container else x for x in inputs))

    def step(index: Value, running: Value, *lists: Value) -> list[Value]:
        return [running, *map(g.SequenceInsert, lists, apply(index))]

    samples = g.body([g.input("", np.int64, ())], apply).outputs
    empty = [g.SequenceEmpty(dtype=to_element_type(x.dtype)) for x in samples]
    return control.loop(g, g.SequenceLength(inputs[0]), g.constant(True), empty, step)


_BUILDERS: dict[str, Callable[[Builder, list[Value], Mapping[str, Any]], Sequence[Value]]] = {
    "If": _if,
    "Loop": _loop,
    "Scan": _scan,
    "SequenceMap": _map,
}
