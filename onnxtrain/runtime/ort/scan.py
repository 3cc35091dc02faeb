"""Wrap one step in a Scan, keeping out of the loop what can be done for all steps at once."""

from collections.abc import Mapping, Sequence

import numpy as np

from onnxtrain.graph import Operand, control
from onnxtrain.graph.builder import Builder
from onnxtrain.graph.rewrite import call
from onnxtrain.graph.schemas import ELEMENTWISE
from onnxtrain.graph.values import ABSENT, Body, Op, Value, ops_behind, values_after


def repeat(
    g: Builder,
    states: Mapping[Value, Value],
    sequences: Mapping[Value, Value],
    results: Sequence[Value],
    initial: Sequence[Value],
) -> tuple[list[Value], list[Value]]:
    """Run a step once for each item of the sequences. Returns final states and stacked results.

    Parameters
    ----------
    states
        Maps each input of the step to its next value.
    sequences
        Maps each other input of the step to its values at all steps, stacked.
    results
        What to keep of each step.
    initial
        The first value of each state.
    """
    stacked = dict(sequences)
    for op in ops_behind([*states.values(), *results]):
        if _works_on_stacks(op) and all(x in stacked for x in _variables(op)):
            stacked[op.output] = _on_stacks(g, op, stacked)

    inside = {value for op in ops_behind(states.values()) for value in op.outputs}
    after, kept = [], dict.fromkeys(value for value in results if value.constant is None)
    # A loss is computed afterwards, for all steps at once. A penalty's sums stay in the loop,
    # since they would need a copy of the weights from each step.
    by_batch = values_after(sequences, ops_behind(results))
    for op in reversed(ops_behind(results, stop=inside)):
        movable = _works_on_stacks(op) or (op.output in by_batch and _shifts_axes(op))
        if op.output in kept and op.output not in stacked and movable:
            del kept[op.output]
            kept.update(dict.fromkeys(_variables(op)))
            after.append(op)
    outputs = (*states.values(), *(value for value in kept if value not in stacked))

    ops = ops_behind(outputs, stop=stacked)
    read = dict.fromkeys([*(x for op in ops for x in op.operands), *outputs])
    items = [value for value in read if value in stacked] or list(sequences)[:1]
    step = _Step((*states, *items), outputs, ops)
    finals = control.scan(
        g, initial, [stacked[x] for x in items], lambda *args: call(g, step, args)
    )
    stacked.update(zip(outputs[len(states) :], finals[len(states) :], strict=True))
    for op in reversed(after):
        stacked[op.output] = _on_stacks(g, op, stacked)
    return list(finals[: len(states)]), [stacked.get(value, value) for value in results]


class _Step(Body):
    """Part of the main graph, to be called as a subgraph."""

    def __init__(
        self, inputs: tuple[Value, ...], outputs: tuple[Value, ...], ops: list[Op]
    ) -> None:
        self.inputs, self.outputs, self._ops = inputs, outputs, ops

    @property
    def ops(self) -> list[Op]:
        return self._ops


def _variables(op: Op) -> list[Value]:
    return [x for x in op.inputs if x.constant is None and x is not ABSENT]


def _works_on_stacks(op: Op) -> bool:
    """Tell whether the operator does the same with an axis of steps ahead of its inputs' axes."""
    if op.kind == "GatherND":
        return (
            op.input.constant is not None and op.inputs[1].constant is None and not op["batch_dims"]
        )
    if op.kind not in ELEMENTWISE or op.output.shape is None or not (variables := _variables(op)):
        return False
    if op.kind == "Clip" and variables != [op.input]:
        return False
    return all(x.shape is not None and x.rank == op.output.rank for x in variables)


def _shifts_axes(op: Op) -> bool:
    """Tell whether the operator is a reshape or a reduction that can skip an axis of steps."""
    if _variables(op) != [op.input] or not op.input.static_shape or op.output.static_shape is None:
        return False
    return op.kind == "Reshape" or (op.kind.startswith("Reduce") and not op["noop_with_empty_axes"])


def _on_stacks(g: Builder, op: Op, stacked: Mapping[Value, Value]) -> Value:
    if op.kind == "Reshape":
        return g.reshape(stacked[op.input], [0, *(op.output.static_shape or ())])
    inputs: list[Operand] = [stacked.get(x, x) for x in op.inputs]
    if op.kind.startswith("Reduce"):
        given = op.inputs[1].constant if len(op.inputs) > 1 else None
        axes = np.arange(op.input.rank) if given is None or not given.size else given
        inputs[1:] = [axes % op.input.rank + 1]
    return g.op(op.kind, *inputs, **op.attributes)
