"""Refuse by name whatever a formula does not take, so that nothing about a node is ignored."""

import functools
import inspect
from collections.abc import Mapping, Sequence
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
    """Check that `formula` has a parameter for each attribute and input, and return the inputs."""
    count, names = _parameters(formula)
    for name in attributes:
        if names is not None and name not in names:
            raise unhandled(f"attribute {name}")
    for index, value in enumerate(inputs):
        if count is not None and index >= count and value is not ABSENT:
            raise unhandled(f"input {index}" + (f", {value.name!r}" if value.name else ""))
    return inputs[:count]


@functools.cache
def _parameters(formula: Lowering) -> tuple[int | None, frozenset[str] | None]:
    """How many inputs a formula takes, and which attributes. None stands for any."""
    _, *parameters = inspect.signature(formula).parameters.values()
    kinds = [parameter.kind for parameter in parameters]
    count = sum(kind < inspect.Parameter.VAR_POSITIONAL for kind in kinds)
    names = frozenset(p.name for p in parameters if p.kind != p.POSITIONAL_ONLY)
    return (
        None if inspect.Parameter.VAR_POSITIONAL in kinds else count,
        None if inspect.Parameter.VAR_KEYWORD in kinds else names,
    )
