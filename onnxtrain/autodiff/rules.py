"""Gradient rules of the user's own: as a function, or as a list of nodes."""

import copy
import json
import re
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import onnx

from onnxtrain.backward.registry import Gradients, rule
from onnxtrain.graph import ABSENT, Builder, DType, Op, Value
from onnxtrain.graph.importer.domains import LOWERINGS, lower
from onnxtrain.graph.importer.opsets import build_upgraded
from onnxtrain.graph.schemas import make_kind, split_kind

_Rule = TypeVar("_Rule", bound=Callable[..., Gradients])

_GIVEN = re.compile(r"(I|O|GO)\(\d+\)")
_RESULT = re.compile(r"GI\(\d+\)")
_LIKE = re.compile(r"([IO])ElemType\((\d+)\)")
_DTYPES = {"int": "int64", "float": "float32", "string": "object"}


def register_gradient(*op_types: str, all_outputs: bool = False) -> Callable[[_Rule], _Rule]:
    """Register the decorated ``function(g, op, dy)`` as the gradient of some operators.

    The function gets the `Builder`, the `Op` and the gradient of its output. It returns the
    gradient of the first input, or a tuple with one for each input, None where there is none. A
    gradient may keep a broadcast shape: it is summed down to that of its input. The rule replaces
    any earlier one, for the estimators too, until the process ends.

    Parameters
    ----------
    *op_types : str
        ``"Name"`` for a standard operator, else ``"domain::Name"``. A model's local functions are
        differentiated through their bodies, and take no rule.
    all_outputs : bool, default=False
        If true, `dy` is a list with an entry for each output, None where the gradient is zero.

    Examples
    --------
    >>> @register_gradient("Round")  # doctest: +SKIP
    ... def straight_through(g: Builder, op: Op, dy: Value) -> Value:
    ...     return dy
    """
    if not op_types or not all(isinstance(op_type, str) for op_type in op_types):
        raise TypeError("Name the operators, as in @register_gradient('domain::Name').")
    kinds = [_kind(op_type) for op_type in op_types]
    for kind in kinds:
        LOWERINGS.pop(kind, None)  # The rule would never meet a node that became its formula.
    return rule(*kinds, all_outputs=all_outputs)


def _kind(op_type: str) -> str:
    domain, name = split_kind(op_type)
    if not name or "::" in domain:
        raise ValueError(f"An operator is written 'Name' or 'domain::Name', not {op_type!r}.")
    kind = make_kind(domain, name)
    if kind == name and not onnx.defs.has(name):
        raise ValueError(f"{name!r} is not a standard operator. Write it as 'domain::{name}'.")
    return kind


@dataclass
class GradientNodeAttributeDefinition:
    """An attribute of a `GradientNodeDefinition`.

    Parameters
    ----------
    name : str
    value_json : str
        A number, a string or a list of them, in JSON.
    dtype : str
        ``"int"``, ``"float"``, ``"bool"``, ``"string"`` or a NumPy name; or ``"IElemType(i)"`` or
        ``"OElemType(i)"`` for the type of the forward node's input or output ``i``.
    is_tensor : bool, default=False
        Whether the attribute is a tensor, as the value of a Constant is.
    """

    name: str = ""
    value_json: str = ""
    dtype: str = ""
    is_tensor: bool = False


@dataclass
class GradientNodeDefinition:
    """One node of a gradient given to `register_gradient_definition`.

    Parameters
    ----------
    op_type : str
        Standard operators have their signatures of opset 21.
    domain : str, default=""
    inputs : list of str
        ``"I(i)"`` and ``"O(i)"`` are the forward node's input and output ``i``, and ``"GO(i)"`` is
        the gradient of that output. Any other name is an output of an earlier node.
    outputs : list of str
        ``"GI(i)"`` is the gradient of the forward node's input ``i``.
    attributes : list of GradientNodeAttributeDefinition
    """

    op_type: str = ""
    domain: str = ""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    attributes: list[GradientNodeAttributeDefinition] = field(default_factory=list)


def register_gradient_definition(key: str, definitions: Iterable[GradientNodeDefinition]) -> None:
    """Register an operator's gradient as a list of nodes, in onnxruntime-training's notation.

    It has the same effect as `register_gradient`.

    Parameters
    ----------
    key : str
        ``"domain::Name"``. For a standard operator, ``"::Name"`` or ``"Name"``.
    definitions : list of GradientNodeDefinition
        The nodes, each after those that it reads.
    """
    nodes = copy.deepcopy(list(definitions))
    _check(key, nodes)

    @register_gradient(key, all_outputs=True)
    def build(g: Builder, op: Op, dys: Sequence[Value | None]) -> Gradients:
        values = {"": ABSENT} | {f"I({i})": x for i, x in enumerate(op.inputs)}
        for i, (y, dy) in enumerate(zip(op.outputs, dys, strict=True)):
            values |= {f"O({i})": y, f"GO({i})": g.full_like(y, 0) if dy is None else dy}
        for node in nodes:
            if missing := [name for name in node.inputs if name not in values]:
                raise ValueError(f"its definition reads {missing}, which this node does not have")
            results = _build_node(g, op, node, [values[name] for name in node.inputs])
            values |= {name: y for name, y in zip(node.outputs, results, strict=False) if name}
        return [values.get(f"GI({i})") for i in range(len(op.inputs))]


def _check(key: str, nodes: Sequence[GradientNodeDefinition]) -> None:
    defined = {""}
    for node in nodes:
        if not isinstance(node, GradientNodeDefinition):
            raise TypeError(f"definitions must hold GradientNodeDefinition objects, not {node!r}.")
        _kind(make_kind(node.domain, node.op_type))
        if unknown := [x for x in node.inputs if x not in defined and not _GIVEN.fullmatch(x)]:
            raise ValueError(
                f"In the gradient of {key}, {node.op_type} reads {unknown}. An input is I(i), "
                "O(i), GO(i) or the output of an earlier node."
            )
        if twice := [y for y in node.outputs if y and (y in defined or _GIVEN.fullmatch(y))]:
            raise ValueError(f"In the gradient of {key}, {node.op_type} overwrites {twice}.")
        defined.update(node.outputs)
    if not any(_RESULT.fullmatch(name) for name in defined):
        raise ValueError(f"No node in the gradient of {key} has an output GI(i).")


def _build_node(
    g: Builder, op: Op, node: GradientNodeDefinition, inputs: list[Value]
) -> Sequence[Value]:
    kind = make_kind(node.domain, node.op_type)
    attributes = {attribute.name: _attribute(op, attribute) for attribute in node.attributes}
    if kind == "Constant":
        (attribute,) = node.attributes
        return [g.constant(attributes[attribute.name], _dtype(op, attribute))]
    return lower(g, kind, inputs, attributes) or build_upgraded(
        g, kind, g.opsets[""], len(node.outputs), inputs, attributes
    )


def _attribute(op: Op, attribute: GradientNodeAttributeDefinition) -> Any:
    array = np.array(json.loads(attribute.value_json), _dtype(op, attribute))
    return array if attribute.is_tensor else array.tolist()


def _dtype(op: Op, attribute: GradientNodeAttributeDefinition) -> DType:
    if like := _LIKE.fullmatch(attribute.dtype):
        values = op.inputs if like[1] == "I" else op.outputs
        if int(like[2]) >= len(values):
            raise ValueError(f"its definition uses {like[0]}, which this node does not have")
        return values[int(like[2])].dtype
    return np.dtype(_DTYPES.get(attribute.dtype, attribute.dtype))
