"""The registry of non-standard operators that every reader of a model gets in standard ones.

A formula has a parameter for each input and attribute that it handles. A node with any other stays
as it is, and runs on its own kernel. Only a gradient through it is refused, by `refusal`'s words.
"""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.importer.domains import (
    attention,
    group_query,
    layers,
    microsoft,
    ml,
    nchwc,
    quantized,
)
from onnxtrain.graph.importer.domains.unhandled import UnhandledError, accepted_inputs, unhandled
from onnxtrain.graph.schemas import split_kind
from onnxtrain.graph.values import Op, UnknownShapeError, Value

#: What onnxruntime's optimizers and model builders write in place of standard operators.
FUSED = layers.LOWERINGS | attention.LOWERINGS | group_query.LOWERINGS | nchwc.LOWERINGS
LOWERINGS = ml.LOWERINGS | microsoft.LOWERINGS | FUSED | quantized.LOWERINGS
#: The inputs that are no weights, although their formulas read them as they would weights.
SETTINGS: dict[str, tuple[int, ...]] = {
    "com.microsoft::GroupQueryAttention": (7, 8),
    "com.microsoft::RotaryEmbedding": (2, 3),
}


def lower(
    g: Builder,
    kind: str,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any],
    formulas: Mapping[str, Lowering] = LOWERINGS,
    n_outputs: int = 1,
) -> Sequence[Value] | None:
    """Build an operator's formula. Return None if it has none that covers this node."""
    if kind not in formulas:
        return None
    try:
        return _build(g, formulas[kind], inputs, attributes, n_outputs)
    except (UnhandledError, UnknownShapeError):
        return None
    except (TypeError, ValueError, IndexError, ZeroDivisionError) as error:
        name = split_kind(kind)[1]  # No schema has checked the node.
        raise ValueError(f"{name} node {g.node_name!r} is malformed: {error}") from error


def refusal(op: Op) -> str:
    """Tell why an operator that has a formula was left as it is. Empty if there is no reason."""
    try:
        if op.kind in LOWERINGS:
            _build(op.output.builder, LOWERINGS[op.kind], op.inputs, op.attributes, len(op.outputs))
    except (UnhandledError, UnknownShapeError) as error:
        return str(error)
    return ""


def _build(
    g: Builder,
    formula: Lowering,
    inputs: Sequence[Value],
    attributes: Mapping[str, Any],
    n_outputs: int,
) -> Sequence[Value] | None:
    result = formula(g, *accepted_inputs(formula, inputs, attributes), **attributes)
    results = [result] if isinstance(result, Value) else result
    if results is not None and len(results) < n_outputs:
        raise unhandled(f"output {len(results)}")
    return results
