"""The registry of non-standard operators that every reader of a model gets in standard ones."""

from collections.abc import Mapping, Sequence
from typing import Any

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.importer.domains import microsoft, ml, quantized
from onnxtrain.graph.values import UnknownShapeError, Value

LOWERINGS = ml.LOWERINGS | microsoft.LOWERINGS | quantized.LOWERINGS


def lower(
    g: Builder,
    kind: str,
    inputs: Sequence[Value],
    attributes: dict[str, Any],
    formulas: Mapping[str, Lowering] = LOWERINGS,
) -> Sequence[Value] | None:
    """Build an operator's formula. Return None if it has none, or that needs an unknown rank."""
    if kind not in formulas:
        return None
    try:
        result = formulas[kind](g, *inputs, **attributes)
    except UnknownShapeError:
        return None
    return [result] if isinstance(result, Value) else result
