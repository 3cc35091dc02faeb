"""Which values vary with those that are differentiated, in a graph and in its subgraphs."""

from collections.abc import Container, Iterable

from onnxtrain.backward.registry import DECOMPOSITIONS, NO_GRADIENT, RULES
from onnxtrain.graph import Op, Value
from onnxtrain.graph.control import feedback
from onnxtrain.graph.values import UNKNOWN, is_float, is_tiny_float


def may_be_float(value: Value) -> bool:
    return is_float(value.dtype) or value.dtype == UNKNOWN


def varying(ops: Iterable[Op], wrt: Iterable[Value]) -> set[Value]:
    """The values among the outputs of `ops` that vary smoothly with `wrt`, and `wrt` itself."""
    active = set(wrt)
    for op in ops:
        active.update([y for y in _varying_outputs(op, active) if y.op is op])
    return active


def varying_inside(op: Op, active: Container[Value]) -> set[Value]:
    """The values in the subgraphs of an If, Scan or Loop that vary, in any iteration."""
    inside = {x for x in op.operands if x in active}
    for body in op.bodies:
        # The inputs of Scan and Loop line up with those of their bodies; a branch has none.
        inside.update(p for p, x in zip(body.inputs, op.inputs, strict=False) if x in active)
        ops = body.ops
        while True:
            inside = varying(ops, inside)
            carried = {body.inputs[i] for o, i in feedback(op).items() if body.outputs[o] in inside}
            if carried <= inside:
                break
            inside |= carried
    return inside


def _varying_outputs(op: Op, active: set[Value]) -> Iterable[Value]:
    rule = RULES.get(op.kind)
    ignored = rule.ignores if rule else ()
    sources = [x for i, x in enumerate(op.operands) if x in active and i not in ignored]
    if not sources or (rule is None and op.kind in NO_GRADIENT):
        return ()
    if op.bodies:
        return _varying_results(op, varying_inside(op, active))
    if rule is None and op.kind not in DECOMPOSITIONS:
        return op.outputs
    if op.kind == "DynamicQuantizeLinear":
        return op.outputs[:2]  # Its zero point is flat.
    # An integer is flat, except one that stands for a float, as after QuantizeLinear.
    on_codes = (rule and rule.quantized) or not all(may_be_float(x) for x in sources)
    codes = like_the_first(op) if on_codes and op.output.dtype != bool else ()
    return [y for y in op.outputs if y in codes or may_be_float(y) or is_tiny_float(y.dtype)]


def like_the_first(op: Op) -> list[Value]:
    """The outputs of the first one's type. Any others are indices or counts."""
    return [y for y in op.outputs if y.dtype == op.output.dtype]


def _varying_results(op: Op, inside: set[Value]) -> Iterable[Value]:
    for body in op.bodies:
        skipped = len(body.outputs) - len(op.outputs)  # Loop's condition.
        states = feedback(op)
        for index, y in enumerate(op.outputs, skipped):
            # After zero iterations, a final state is the initial one.
            if body.outputs[index] in inside or (
                index in states and body.inputs[states[index]] in inside
            ):
                yield y
