"""Copy a graph with some of its values or operators replaced."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

from onnxtrain.graph.builder import Builder
from onnxtrain.graph.values import Body, Op, Value, ops_behind

#: Given an operator and its new inputs, returns values to replace its outputs, or None.
Replacer: TypeAlias = Callable[[Op, tuple[Value, ...]], Sequence[Value] | None]


def rewrite(
    g: Builder,
    outputs: Sequence[Value],
    values: Mapping[Value, Value] | None = None,
    replace: Replacer | None = None,
) -> list[Value]:
    """`outputs` computed from the substitutes in `values`, with `replace` tried on each operator.

    Substitutes keep the type of what they stand for. Operators that nothing changes are shared.
    """
    mapping = dict(values or {})
    _copy(g, ops_behind(outputs, stop=mapping), mapping, replace, share=True)
    return [mapping.get(value, value) for value in outputs]


def call(
    g: Builder,
    body: Body,
    arguments: Sequence[Value],
    captures: Mapping[Value, Value] | None = None,
    replace: Replacer | None = None,
) -> list[Value]:
    """Build a subgraph's operators here, on `arguments` and on substitutes for its `captures`."""
    mapping = {**(captures or {}), **dict(zip(body.inputs, arguments, strict=True))}
    _copy(g, body.ops, mapping, replace, share=False)
    return [mapping.get(value, value) for value in body.outputs]


def count_uses(outputs: Sequence[Value]) -> Counter[Value]:
    """How often each value is read, by an operator or as one of `outputs`."""
    return Counter([*outputs, *(value for op in ops_behind(outputs) for value in op.operands)])


def _copy(
    g: Builder, ops: list[Op], mapping: dict[Value, Value], replace: Replacer | None, share: bool
) -> None:
    for op in ops:
        inputs = tuple(mapping.get(value, value) for value in op.inputs)
        outputs = replace(op, inputs) if replace else None
        if outputs is None:
            bodies = op.bodies
            if share and not (bodies and replace) and not any(v in mapping for v in op.operands):
                continue
            attributes = dict(op.attributes) if bodies else op.attributes
            if isinstance(attributes, dict) and bodies:
                for name, body in op.attributes.items():
                    if isinstance(body, Body):
                        attributes[name] = _copy_body(g, body, mapping, replace)
            outputs = g.typed(op.kind, inputs, attributes, op.outputs)
            for old, new in zip(op.outputs, outputs, strict=True):
                new.name, new.symbolic = old.name, old.symbolic
            if copy := outputs[0].op:
                copy.name = op.name
        for old, new in zip(op.outputs, outputs, strict=True):
            mapping.setdefault(old, new)


def _copy_body(
    g: Builder, body: Body, mapping: Mapping[Value, Value], replace: Replacer | None
) -> Body:
    captures = {value: mapping[value] for value in body.captures if value in mapping}
    return g.body(body.inputs, lambda *arguments: call(g, body, arguments, captures, replace))
