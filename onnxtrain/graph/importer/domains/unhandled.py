"""Refuse by name whatever a formula does not take, so that nothing about a node is ignored."""

import functools
import sys
from collections.abc import Mapping, Sequence
from inspect import Parameter, signature
from typing import Any

from onnxtrain.graph.builder import Lowering
from onnxtrain.graph.values import ABSENT, Value


class UnhandledError(Exception):
    """A formula does not cover this node. The message says which part of it."""


def unhandled(part: str) -> UnhandledError:
    return UnhandledError(f"onnxtrain does not handle its {part}")


def refuse_given(**parts: object) -> None:
    """Refuse the first of these optional inputs that is present, or attributes that is not 0."""
    for name, given in parts.items():
        if isinstance(given, Value):
            if given is not ABSENT:
                raise unhandled(f"input {name}")
        elif given not in (0, "NONE"):
            raise unhandled(f"attribute {name}={given!r}")


def accepted_inputs(
    formula: Lowering, inputs: Sequence[Value], attributes: Mapping[str, Any]
) -> Sequence[Value]:
    """Check that `formula` has a parameter for each attribute and input, and return the inputs.

    An attribute whose default is a bool must be 0 or 1, since kernels differ on other numbers.
    """
    count, defaults = _parameters(formula)
    if defaults is not None:
        for name, given in attributes.items():
            if name not in defaults:
                raise unhandled(f"attribute {name}")
            if isinstance(defaults[name], bool) and given not in (0, 1):
                raise unhandled(f"attribute {name}={given!r}")
    for index, value in enumerate(inputs):
        if index >= count and value is not ABSENT:
            raise unhandled(f"input {index}" + (f", {value.name!r}" if value.name else ""))
    return inputs[:count]


@functools.cache
def _parameters(formula: Lowering) -> tuple[int, dict[str, Any] | None]:
    """How many inputs a formula takes, and its attributes' defaults, or None if it takes any."""
    _, *parameters = signature(formula).parameters.values()
    kinds = [parameter.kind for parameter in parameters]
    count = sum(kind < Parameter.VAR_POSITIONAL for kind in kinds)
    defaults = {p.name: p.default for p in parameters if p.kind != p.POSITIONAL_ONLY}
    return (
        sys.maxsize if Parameter.VAR_POSITIONAL in kinds else count,
        None if Parameter.VAR_KEYWORD in kinds else defaults,
    )
