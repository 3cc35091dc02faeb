"""If, Scan and Loop.

Each runs the reverse of its subgraph, which computes the subgraph again and sweeps back over it.
So the forward pass has to record only the states with which each iteration began.
"""

from collections.abc import Mapping, Sequence
from functools import partial

import numpy as np

from onnxtrain.backward.activity import varying_inside
from onnxtrain.backward.quantization import stand_in
from onnxtrain.backward.registry import ZERO, Gradients, NoGradientError, rule
from onnxtrain.backward.sweep import BlockedError, gradients
from onnxtrain.graph import ABSENT, Body, Builder, Op, Value, control
from onnxtrain.graph.rewrite import call
from onnxtrain.graph.schemas import is_random, to_element_type
from onnxtrain.graph.values import new_symbol, values_after


def _reverse(g: Builder, body: Body, seeded: Sequence[int], wrt: Sequence[Value]) -> Body:
    """A subgraph from the inputs of `body`, then the gradients of its outputs at `seeded`, to the
    gradients of `wrt`, which are among its inputs and captures."""
    if any(x.container is not None for x in (*wrt, *(body.outputs[i] for i in seeded))):
        raise NoGradientError("the gradient would have to cross it in a sequence or an optional")

    def sweep(*arguments: Value) -> list[Value]:
        inside = dict(zip(body.inputs, arguments, strict=False))
        # Simplification must not see through a capture, and read around it.
        inside |= {x: g.distinct(inside.get(x, x)) for x in wrt}
        outputs = call(g, body, [inside[x] for x in body.inputs], inside)
        sources = [inside[x] for x in wrt]
        found = gradients(g, [outputs[i] for i in seeded], arguments[len(body.inputs) :], sources)
        return [_zeros(g, x) if d is None else d for x, d in zip(sources, found, strict=True)]

    reverse = g.body([*body.inputs, *(stand_in(g, body.outputs[i]) for i in seeded)], sweep)
    if random := _random_ops(reverse):
        reason = "it is in a subgraph, where the backward pass would draw other random numbers"
        raise BlockedError(dict.fromkeys(map(repr, random), reason))
    return reverse


def _zeros(g: Builder, x: Value) -> Value:
    return g.full_like(stand_in(g, x), 0)


def _random_ops(body: Body) -> list[Op]:
    ops = body.ops
    nested = (found for op in ops for inner in op.bodies for found in _random_ops(inner))
    return [*filter(is_random, ops), *nested]


def _by_operand(
    g: Builder, op: Op, of_inputs: Mapping[int, Value], of_captures: Mapping[Value, Value]
) -> Gradients:
    """Gradients in the order of the operands, where a value may be both input and capture."""
    found = [
        of_inputs.get(i) if i < len(op.inputs) else of_captures.get(x)
        for i, x in enumerate(op.operands)
    ]
    pairs = zip(found, op.operands, strict=True)
    return [ZERO if d is None else g.assume(d, stand_in(g, x)) for d, x in pairs]


@rule("If", all_outputs=True, selective=True)
def _if(g: Builder, op: Op, dys: list[Value | None], needed: set[Value]) -> Gradients:
    seeds = {i: dy for i, dy in enumerate(dys) if dy is not None}
    captures = [x for x in op.operands[1:] if x in needed]
    branches: list[control.Build] = []
    blocking: dict[str, str] = {}
    for name in ("then_branch", "else_branch"):
        try:
            reverse = _reverse(g, op[name], list(seeds), captures)
            branches.append(partial(call, g, reverse, list(seeds.values())))
        except BlockedError as error:
            blocking |= error.blocking
    if blocking:
        raise BlockedError(blocking)
    found = control.branch(g, op.input, *branches)
    return _by_operand(g, op, {}, dict(zip(captures, found, strict=True)))


class _Iteration:
    """One iteration of a Scan or Loop, backwards.

    `reverse` takes the body's inputs, then the gradients of the new `states` and of the stacked
    results. It gives those of the old `states`, of the `items` scanned and of the `captures`.
    States and items are named by their position among the inputs.
    """

    def __init__(self, g: Builder, op: Op, dys: list[Value | None], needed: set[Value]) -> None:
        body: Body = op["body"]
        feedback, active = control.feedback(op), varying_inside(op, needed)
        skipped = len(body.outputs) - len(dys)  # Loop's condition.
        seeds = {i: dy for i, dy in enumerate(dys, skipped) if dy is not None}
        live = set(seeds)
        while True:
            used = active & body.needed_for([body.outputs[i] for i in live])
            if not (more := {o for o, i in feedback.items() if body.inputs[i] in used} - live):
                break
            live |= more
        carried, results = sorted(live & set(feedback)), sorted(live - set(feedback))
        self.states = [feedback[o] for o in carried]
        scanned = range(len(feedback), len(op.inputs)) if op.kind == "Scan" else ()
        self.items = [i for i in scanned if body.inputs[i] in used]
        self.captures = [x for x in body.captures if x in used]
        wrt = [*(body.inputs[i] for i in (*self.states, *self.items)), *self.captures]
        whole = _reverse(g, body, [*carried, *results], wrt)
        # A capture that acts only through piecewise constant operators has no gradient, not zeros.
        n_own, given = len(wrt) - len(self.captures), whole.inputs[len(body.inputs) :]
        seeded = values_after(given, whole.ops)
        pairs = zip(self.captures, whole.outputs[n_own:], strict=True)
        of_captures = {x: d for x, d in pairs if d in seeded}
        self.captures = list(of_captures)
        outputs = (*whole.outputs[:n_own], *of_captures.values())
        self.reverse = Body(whole.inputs, outputs, whole.depth)
        self.d_final = [
            seeds[o] if o in seeds else _zeros(g, op.outputs[o - skipped]) for o in carried
        ]
        self.d_results = [seeds[o] for o in results]
        read = self.reverse.needed_for(self.reverse.outputs)
        #: The inputs of the body that the backward pass reads.
        self.read = [i for i in range(len(body.inputs)) if self.reverse.inputs[i] in read]
        if any(body.inputs[i].container is not None for i in self.read):
            raise NoGradientError("the gradient depends on a sequence that it carries")


def _run(
    g: Builder, reverse: Body, inputs: Mapping[int, Value], seeds: Sequence[Value]
) -> list[Value]:
    """Build a reversed body here, given only those inputs of the forward body that it reads."""
    count = len(reverse.inputs) - len(seeds)
    return call(g, reverse, [*(inputs.get(i, ABSENT) for i in range(count)), *seeds])


@rule("Scan", all_outputs=True, selective=True)
def _scan(g: Builder, op: Op, dys: list[Value | None], needed: set[Value]) -> Gradients:
    back = _Iteration(g, op, dys, needed)
    n_states, n_own = len(back.states), len(back.states) + len(back.items)
    of_captures = dict(zip(back.captures, back.reverse.outputs[n_own:], strict=True))
    products = {x: p for x, d in of_captures.items() if (p := _outer_product(back.reverse, d))}
    summed = [x for x in back.captures if x not in products]
    of_items = dict(zip(back.items, back.reverse.outputs[n_states:], strict=False))
    factors = (factor for product in products.values() for factor in product.inputs)
    results = list(dict.fromkeys([*of_items.values(), *factors]))
    outputs = (*back.reverse.outputs[:n_states], *(of_captures[x] for x in summed), *results)
    reverse = Body(back.reverse.inputs, outputs, back.reverse.depth)
    n_carried = n_states + len(summed)
    history = _record_scan(g, op, back.read or [len(op.inputs) - 1])

    def step(*arguments: Value) -> list[Value]:
        inputs = dict(zip(history, arguments[n_carried:], strict=False))
        seeds = [*arguments[:n_states], *arguments[n_carried + len(history) :]]
        found = _run(g, reverse, inputs, seeds)
        for i in range(n_states, n_carried):
            found[i] = arguments[i] + found[i]
        return found

    states = [*back.d_final, *(_zeros(g, x) for x in summed)]
    sequences = [*history.values(), *back.d_results]
    found = iter(control.scan(g, states, sequences, step, reverse=not _is_reversed(op)))
    of_inputs = {i: next(found) for i in back.states}
    of_captures = {x: next(found) for x in summed}
    stacks = dict(zip(results, found, strict=True))
    of_inputs |= {i: stacks[d] for i, d in of_items.items()}
    for x, product in products.items():
        a, b = (g.Flatten(stacks[factor], axis=2) for factor in product.inputs)
        of_captures[x] = g.Gemm(a, b, **product.attributes)
    return _by_operand(g, op, of_inputs, of_captures)


def _outer_product(reverse: Body, gradient: Value) -> Op | None:
    """The product AᵀB that gives a weight's gradient, if its factors can be stacked.

    One product over all iterations is several times quicker than a sum of small ones.
    """
    op = gradient.made_by("Gemm")
    if op is None or len(op.inputs) > 2 or not op["transA"] or op["transB"]:
        return None
    steady = {dim for x in reverse.inputs for dim in x.shape or ()}
    rows = [x.shape[0] for x in op.inputs if x.shape]
    stackable = len(rows) == 2 and any(isinstance(n, int) or n in steady for n in rows)
    return op if stackable else None


def _is_reversed(scan: Op) -> bool:
    return any(scan.get("scan_input_directions", ()))


def _record_scan(g: Builder, op: Op, wanted: Sequence[int]) -> dict[int, Value]:
    """What some inputs of the body were in each iteration. The Scan now stacks those states."""
    body: Body = op["body"]
    n_states = len(control.feedback(op))
    states = [body.inputs[i] for i in wanted if i < n_states]
    stacks = dict(zip(body.outputs[n_states:], op.outputs[n_states:], strict=True))
    if missing := [state for state in states if state not in stacks]:
        longer = Body(body.inputs, (*body.outputs, *missing), body.depth)
        attributes = {**op.attributes, "body": longer}
        if _is_reversed(op):
            attributes["scan_output_directions"] = [1] * (len(longer.outputs) - n_states)
        length = (op.inputs[-1].shape or [new_symbol()])[0]
        like = [*op.outputs, *(control.stacked(g, state, length) for state in missing)]
        outputs = g.typed("Scan", op.inputs, attributes, like)
        for old, new in zip(op.outputs, outputs, strict=False):
            g.redirect(old, new)
        stacks.update(zip(missing, outputs[len(op.outputs) :], strict=True))
    return {i: stacks[body.inputs[i]] if i < n_states else op.inputs[i] for i in wanted}


@rule("Loop", all_outputs=True, selective=True)
def _loop(g: Builder, op: Op, dys: list[Value | None], needed: set[Value]) -> Gradients:
    back = _Iteration(g, op, dys, needed)
    count, history = _record_loop(g, op, [i for i in back.read if i >= 2])
    n_states = len(back.states)

    def step(done: Value, running: Value, *carried: Value) -> list[Value]:
        index = count - 1 - done
        inputs = {0: index, 1: running}
        for i, record in history.items():
            inputs[i] = g.op("SequenceAt" if record.container else "Gather", record, index)
        seeds = [*carried[:n_states], *(g.Gather(dy, index) for dy in back.d_results)]
        found = _run(g, back.reverse, inputs, seeds)
        for i in range(n_states, len(carried)):
            found[i] = carried[i] + found[i]
        return [running, *found]

    states = [*back.d_final, *(_zeros(g, x) for x in back.captures)]
    found = control.loop(g, count, g.constant(True), states, step)
    of_inputs = dict(zip(back.states, found, strict=False))
    return _by_operand(g, op, of_inputs, dict(zip(back.captures, found[n_states:], strict=True)))


def _record_loop(g: Builder, op: Op, wanted: Sequence[int]) -> tuple[Value, dict[int, Value]]:
    """The number of iterations, and what some states were in each. The Loop now records them.

    States that keep their shape are stacked, and the others are appended to sequences.
    """
    body: Body = op["body"]
    n = len(body.inputs)
    shapes = {i: body.inputs[i].shape for i in wanted}
    steady = [i for i, shape in shapes.items() if shape is not None and shape == op.inputs[i].shape]
    changing = [i for i in wanted if i not in steady]
    empty = [g.SequenceEmpty(dtype=to_element_type(op.inputs[i].dtype)) for i in changing]
    extra = [g.constant(0, np.int64), *empty]

    def step(*arguments: Value) -> list[Value]:
        outputs = call(g, body, arguments[:n])
        count, *records = arguments[n:]
        records = [
            g.SequenceInsert(r, arguments[i]) for r, i in zip(records, changing, strict=True)
        ]
        states = [*outputs[: n - 1], count + 1, *records]
        return [*states, *outputs[n - 1 :], *(arguments[i] for i in steady)]

    stacks = [control.stacked(g, body.inputs[i], new_symbol()) for i in steady]
    like = [*op.outputs[: n - 2], *extra, *op.outputs[n - 2 :], *stacks]
    longer = g.body([*body.inputs, *extra], step)
    outputs = iter(g.typed("Loop", [*op.inputs, *extra], {"body": longer}, like))
    for state in op.outputs[: n - 2]:
        g.redirect(state, next(outputs))
    count, history = next(outputs), {i: next(outputs) for i in changing}
    for result in op.outputs[n - 2 :]:
        g.redirect(result, next(outputs))
    return count, history | dict(zip(steady, outputs, strict=True))
