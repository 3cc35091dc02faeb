"""The reverse sweep. It prunes, accumulates and undoes broadcasting; rules do only calculus."""

from collections.abc import Callable, Container, Mapping, Sequence

from onnxtrain.backward.activity import may_be_float, varying
from onnxtrain.backward.broadcasting import unbroadcast
from onnxtrain.backward.quantization import float_twin, stand_in
from onnxtrain.backward.registry import (
    DECOMPOSITIONS,
    NO_GRADIENT,
    REFUSED,
    RULES,
    Gradient,
    NoGradientError,
    Zero,
)
from onnxtrain.errors import UnsupportedModelError, listed, shortened
from onnxtrain.graph import Builder, Op, Value, ops_behind
from onnxtrain.graph.importer.trace import expand_function
from onnxtrain.graph.values import UNKNOWN, UnknownShapeError

_MOST_OPERATORS = 4


def by_operator(blocking: Mapping[str, str]) -> list[str]:
    """Sum up nodes, named as an `Op` prints, and their reasons: a line for each operator."""
    groups: dict[str, list[str]] = {}
    for node in blocking:
        kind, is_node, _ = node.partition(" node")
        groups.setdefault(kind if is_node else blocking[node], []).append(node)
    lines = []
    for first, *others in list(groups.values())[:_MOST_OPERATORS]:
        more = f" and {len(others):,} more" if others else ""
        lines.append(f"{shortened(first, 100)}{more}: {shortened(blocking[first], 200)}")
    if rest := list(groups)[_MOST_OPERATORS:]:
        lines.append(f"nodes of {listed(rest)}")
    return lines


class BlockedError(UnsupportedModelError):
    """The gradient cannot pass some operators, which `blocking` maps to the reasons."""

    def __init__(self, blocking: dict[str, str]) -> None:
        super().__init__(blocking)
        self.blocking = blocking

    def __str__(self) -> str:
        lines = "".join(f"\n  - {line}" for line in by_operator(self.blocking))
        return (
            f"The gradient cannot pass through:{lines}\n"
            "Either freeze the weights that lie before these nodes, by leaving them out of "
            "weights_to_train, or register a rule with onnxtrain.autodiff.register_gradient."
        )


def gradients(
    g: Builder,
    outputs: Sequence[Value],
    seeds: Sequence[Value],
    wrt: Sequence[Value],
    stop: Container[Value] = (),
) -> list[Value | None]:
    """The gradient of ``Σ sum(seed · output)`` with respect to each value of `wrt`.

    Each seed has the shape of its output. An entry is None if the outputs do not vary with that
    value. Inside a subgraph, the sweep stays within it, and it never looks behind those in `stop`.
    An integer that stands for a float, as after QuantizeLinear, has a float32 gradient.

    Raises
    ------
    UnsupportedModelError
        Its `blocking` has every operator on the way that has no gradient.
    """
    if not g.depth and (merged := [x for x in wrt if x.op and x.op.kind != "Identity"]):
        raise ValueError(
            f"Simplification may have bypassed {listed(merged)}: wrap them in g.distinct."
        )
    ops, active = _expanded_path(g, outputs, wrt, stop)
    blocking: dict[str, str] = {}
    totals: dict[Value, Value] = {}

    def accumulate(value: Value, gradient: Value) -> None:
        totals[value] = totals[value] + gradient if value in totals else gradient

    for output, seed in zip(outputs, seeds, strict=True):
        if output in active:
            accumulate(output, seed)
    for op in reversed(ops):
        incoming = [totals.get(value) if value.op is op else None for value in op.outputs]
        if all(dy is None for dy in incoming):
            continue
        try:
            found = _apply_rule(g, op, incoming, active)
        except (NoGradientError, UnknownShapeError, BlockedError) as error:
            # Go on with stand-ins, so that one error can list every blocking node.
            inner = error.blocking if isinstance(error, BlockedError) else {repr(op): str(error)}
            blocking = inner | blocking
            found = [(x, g.like(stand_in(g, x))) for x in op.operands if x in active]
        for x, gradient in found:
            accumulate(x, gradient)
    if blocking:
        raise BlockedError(blocking)
    return [totals.get(value) for value in wrt]


def with_gradient(g: Builder, y: Value, x: Value, gradient: Callable[[Value], Value]) -> Value:
    """`y`, whose gradient ``dy`` goes back to `x` as ``gradient(dy)``, past the operators between.

    `x` must be `g.distinct`, and the only way by which `y` varies. A copy of the graph forgets the
    shortcut, and is differentiated operator by operator.
    """
    y = g.distinct(y)
    assert y.op is not None
    y.op.shortcut = lambda dy: (x, gradient(dy))
    return y


def _expanded_path(
    g: Builder, outputs: Sequence[Value], wrt: Sequence[Value], stop: Container[Value]
) -> tuple[list[Op], set[Value]]:
    """The operators between `wrt` and `outputs`, once those without a rule are decomposed."""
    tried: set[Op] = set()
    while True:
        ops = ops_behind(outputs, stop, depth=g.depth)
        active = varying(ops, wrt)
        path = [op for op in ops if any(x in active for x in op.operands)]
        path = [op for op in path if any(y in active for y in op.outputs)]
        if not (pending := [op for op in path if op.kind not in RULES and op not in tried]):
            return path, active
        tried.update(pending)
        for op in pending:
            _decompose(g, op)


def _decompose(g: Builder, op: Op) -> None:
    if op.kind in REFUSED or op.kind in NO_GRADIENT:
        return
    outer_name, g.node_name = g.node_name, op.name
    try:
        parts = DECOMPOSITIONS.get(op.kind, expand_function)(g, op)
    except (NoGradientError, UnknownShapeError):
        return  # The sweep meets this operator again, and reports it.
    finally:
        g.node_name = outer_name
    outputs = [parts] if isinstance(parts, Value) else parts or ()
    for old, new in zip(op.outputs, outputs, strict=False):
        g.redirect(old, new)


def _apply_rule(
    g: Builder, op: Op, incoming: list[Value | None], active: set[Value]
) -> list[tuple[Value, Value]]:
    if op.shortcut and (dy := incoming[0]) is not None:
        return [op.shortcut(dy)]
    if (rule := RULES.get(op.kind)) is None:
        if op.kind in NO_GRADIENT:
            return []
        if op.kind in DECOMPOSITIONS:
            DECOMPOSITIONS[op.kind](g, op)  # Raises its own reason.
        raise NoGradientError(REFUSED.get(op.kind, "no gradient rule is registered for it"))
    if not rule.all_outputs and any(dy is not None for dy in incoming[1:]):
        raise NoGradientError("only its first output has a gradient")
    sources = {i: x for i, x in enumerate(op.operands) if x in active and i not in rule.ignores}
    if not (rule.quantized or op.bodies or all(may_be_float(x) for x in sources.values())):
        op = float_twin(g, op, sources)
    # A rule's indices follow from those of the forward pass, which a GPU has had checked.
    outer, g.in_range = g.in_range, True
    try:
        needed = [{op.operands[index] for index in sources}] if rule.selective else []
        result = rule.function(g, op, incoming if rule.all_outputs else incoming[0], *needed)
        given: Sequence[Gradient] = result if isinstance(result, Sequence) else [result]
        found = []
        for index, x in sources.items():
            gradient = given[index] if index < len(given) else None
            if gradient is None:
                raise NoGradientError(f"it has no gradient with respect to its input {index}")
            if not isinstance(gradient, Zero):
                gradient = gradient() if callable(gradient) else gradient
                found.append((x, unbroadcast(g, gradient, stand_in(g, x))))
    except UnknownShapeError:
        raise
    except (ValueError, TypeError) as error:
        if untyped := [x for x in sources.values() if x.dtype == UNKNOWN]:
            raise NoGradientError(f"the model does not tell the type of {untyped[0]!r}") from error
        raise ValueError(f"The gradient rule failed on {op!r}: {shortened(error)}") from error
    finally:
        g.in_range = outer
    return found
