"""Refuse a malformed or absurd model before it reaches code that would crash or hang on it.

Each message completes "The model cannot be used: ". Whether the types and shapes of the nodes fit
together shows later, when they are traced.
"""

import functools
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from graphlib import CycleError, TopologicalSorter
from typing import TypeAlias

import onnx
from onnx import AttributeProto, TensorProto, helper

from onnxtrain.errors import UnsupportedModelError, listed, shortened
from onnxtrain.graph import limits, schemas
from onnxtrain.graph.io.protos import NodeHolder, graphs_in, roots, stored_tensors

#: A local function's domain, name and overload.
_Key: TypeAlias = tuple[str, str, str]

_ELEMENT_TYPES = frozenset(helper.get_all_tensor_dtypes())
# Types of which several elements share a byte, with the bits of each.
_PACKED = {"INT2": 2, "UINT2": 2, "INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4}
_PACKED |= {"FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
# Sizes are divided by these, and in native code a division by zero kills the process.
_POSITIVE = frozenset({"blocksize", "dilations", "group", "kernel_shape", "num_groups", "strides"})
_TERM = rb"[a-zA-Z]*(\.\.\.[a-zA-Z]*)?"
_EQUATION = re.compile(rb"%b(,%b)*(->%b)?" % (_TERM, _TERM, _TERM))


def check_model(model: onnx.ModelProto) -> None:
    """Raise UnsupportedModelError if the model is malformed, or is beyond one of the `limits`."""
    _check_text(entry.domain for entry in model.opset_import)
    _check_extent(model)
    for root in roots(model):
        imports = root.opset_import if isinstance(root, onnx.FunctionProto) else ()
        opsets = {_domain(entry.domain): entry.version for entry in (*model.opset_import, *imports)}
        for body, _ in graphs_in(root):
            _check_declarations(body)
            for node in body.node:
                _check_node(node, opsets)
    sized = [(tensor, stored_bytes(tensor)) for tensor in stored_tensors(model)]
    inline = [(tensor, n) for tensor, n in sized if tensor.data_location != TensorProto.EXTERNAL]
    check_model_size(sum(n_bytes for _, n_bytes in inline))
    for tensor, _ in inline:
        _check_content(tensor)


def check_model_size(n_bytes: int) -> None:
    if n_bytes > limits.MAX_MODEL_BYTES:
        raise UnsupportedModelError(
            f"its size is {limits.gigabytes(n_bytes)}, and protobuf's limit of 2 GB applies here. "
            "The estimators take a larger model as the path of a file with external data."
        )


def stored_bytes(tensor: TensorProto) -> int:
    """The length that the raw data of a tensor must have."""
    if min(tensor.dims, default=0) < 0:
        raise UnsupportedModelError(f"tensor {tensor.name!r} has a negative size: {tensor.dims}.")
    _check_shape(tensor.name, tensor.data_type, tensor.dims)
    return -(-math.prod(tensor.dims) * _bits(tensor.data_type) // 8)


def _check_text(names: Iterable[object]) -> None:
    for name in names:
        if not isinstance(name, str):  # Protobuf gives bytes for what it cannot decode.
            raise UnsupportedModelError(f"it is damaged: the name {name!r} is not UTF-8 text.")


# Nesting and local functions


@dataclass(frozen=True)
class _Extent:
    """How large a graph is, once the local functions that it calls are inlined."""

    nodes: int = 0
    nesting: int = 0
    call_depth: int = 0


def _callee(node: onnx.NodeProto) -> _Key:
    return _domain(node.domain), node.op_type, node.overload


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _check_extent(model: onnx.ModelProto) -> None:
    functions = {(_domain(f.domain), f.name, f.overload): f for f in model.functions}
    calls = {
        key: {_callee(node) for body, _ in graphs_in(f) for node in body.node} & functions.keys()
        for key, f in functions.items()
    }
    extents: dict[_Key, _Extent] = {}
    try:
        for key in TopologicalSorter(calls).static_order():
            _refuse_graphs(key, functions[key].attribute_proto)
            extents[key] = _measure(functions[key], extents)
    except CycleError as error:
        name = error.args[1][0][1]
        raise UnsupportedModelError(f"its local function {name!r} is recursive.") from None
    _measure(model.graph, extents)


def _measure(root: NodeHolder, functions: Mapping[_Key, _Extent]) -> _Extent:
    nodes = nesting = call_depth = 0
    for body, depth in graphs_in(root):
        nodes, nesting = nodes + len(body.node), max(nesting, depth)
        for node in body.node if functions else ():
            if (called := functions.get(_callee(node))) is not None:
                _refuse_graphs(_callee(node), node.attribute)
                nodes += called.nodes
                nesting = max(nesting, depth + called.nesting)
                call_depth = max(call_depth, 1 + called.call_depth)
    _check_limit("with its functions inlined it has {} nodes or more", nodes, limits.MAX_NODES)
    _check_limit("its subgraphs are nested {} deep or more", nesting, limits.MAX_NESTING)
    _check_limit("its function calls are nested {} deep or more", call_depth, limits.MAX_CALL_DEPTH)
    return _Extent(nodes, nesting, call_depth)


def _refuse_graphs(function: _Key, attributes: Sequence[AttributeProto]) -> None:
    """The function could use such a graph any number of times, which `_measure` would miss."""
    if any(attribute.HasField("g") for attribute in attributes):
        raise UnsupportedModelError(
            f"its local function {function[1]!r} takes a graph as an attribute. "
            "Inline it with onnx.inliner."
        )


def _check_limit(finding: str, amount: int, limit: int) -> None:
    if amount > limit:
        raise UnsupportedModelError(f"{finding.format(f'{amount:,}')}, and the limit is {limit:,}.")


# Types and tensors


def _check_declarations(body: NodeHolder) -> None:
    declared = list(body.value_info)
    if isinstance(body, onnx.GraphProto):
        declared += [*body.input, *body.output]
        if body.sparse_initializer:
            name = body.sparse_initializer[0].values.name
            raise UnsupportedModelError(f"tensor {name!r} is sparse. Store it as a dense one.")
    _check_text(value.name for value in declared)
    for value in declared:
        _check_type(value.name, value.type)


def _check_type(name: str, declared: onnx.TypeProto, depth: int = 0) -> None:
    _check_limit("its types are nested {} deep or more", depth, limits.MAX_NESTING)
    match declared.WhichOneof("value"):
        case "sequence_type" | "optional_type" as container:
            _check_type(name, getattr(declared, container).elem_type, depth + 1)
        case "map_type":
            _check_type(name, declared.map_type.value_type, depth + 1)
        case "tensor_type":
            tensor = declared.tensor_type
            sizes = [max(dim.dim_value, 1) for dim in tensor.shape.dim]
            _check_shape(name, tensor.elem_type or TensorProto.FLOAT, sizes)


def _check_shape(name: str, element_type: int, sizes: Sequence[int]) -> None:
    if element_type not in _ELEMENT_TYPES:
        raise UnsupportedModelError(f"tensor {name!r} has the unknown type {element_type}.")
    if len(sizes) > limits.MAX_RANK:
        raise UnsupportedModelError(
            f"tensor {name!r} has {len(sizes):,} axes, and the limit is {limits.MAX_RANK}."
        )
    n_bytes = math.prod(filter(None, sizes)) * _bits(element_type) // 8
    if n_bytes > limits.MAX_TENSOR_BYTES:
        raise UnsupportedModelError(
            f"tensor {name!r} is declared with shape {list(sizes)}, which takes "
            f"{limits.gigabytes(n_bytes)}, and the limit is "
            f"{limits.gigabytes(limits.MAX_TENSOR_BYTES)}."
        )


@functools.cache
def _bits(element_type: int) -> int:
    whole_bytes = schemas.to_dtype(element_type).itemsize
    return _PACKED.get(TensorProto.DataType.Name(element_type), 8 * whole_bytes)


def _check_content(tensor: TensorProto) -> None:
    if tensor.HasField("raw_data") and tensor.data_type != TensorProto.STRING:
        found, expected, unit = len(tensor.raw_data), stored_bytes(tensor), "bytes"
    else:
        found = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
        expected, unit = math.prod(tensor.dims), "values"
        if schemas.to_dtype(tensor.data_type).kind == "c":
            expected *= 2
        elif _bits(tensor.data_type) <= 4:
            expected = stored_bytes(tensor)
    if found != expected:
        raise UnsupportedModelError(
            f"tensor {tensor.name!r} of shape {list(tensor.dims)} needs {expected:,} {unit}, but "
            f"holds {found:,}."
        )


# Nodes


def _check_node(node: onnx.NodeProto, opsets: Mapping[str, int]) -> None:
    _check_text([node.domain, node.op_type, node.name, *node.input, *node.output])
    _check_text(attribute.name for attribute in node.attribute)
    kind, version = schemas.make_kind(node.domain, node.op_type), opsets.get(_domain(node.domain))
    schema = schemas.find_schema(kind, version) if version and 0 < version < 2**31 else None
    if problem := next(_node_problems(node, schema), None):
        label = node.name or next(iter(node.output), "")
        raise UnsupportedModelError(f"its {kind} node {label!r} {problem}.")


def _node_problems(node: onnx.NodeProto, schema: schemas.Schema | None) -> Iterator[str]:
    for attribute in node.attribute:
        if attribute.HasField("sparse_tensor") or attribute.sparse_tensors or attribute.graphs:
            yield "holds a sparse tensor or a list of graphs, which is not supported"
        if attribute.type == AttributeProto.TENSOR and not (
            attribute.HasField("t") or attribute.ref_attr_name
        ):
            yield f"has no tensor in its attribute {attribute.name!r}"
        for declared in (attribute.tp, *attribute.type_protos):
            _check_type(attribute.name, declared)
    # Operators that ONNX does not define are left to onnxruntime.
    if schema is None:
        return
    definition = schema.definition
    for what, count, least, most in (
        ("inputs", len(node.input), definition.min_input, definition.max_input),
        ("outputs", len(node.output), definition.min_output, definition.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            yield f"has {count} {what}, and must have {bound}"
    for index, name in enumerate(node.input):
        if not name and not schema.is_optional(index):
            yield f"lacks its input {index}"
    for name in sorted(schema.required - {attribute.name for attribute in node.attribute}):
        yield f"lacks the attribute {name!r}"
    for attribute in node.attribute:
        expected = schema.attribute_types.get(attribute.name, attribute.type)
        if attribute.type != expected:
            yield f"must have {attribute.name!r} as {AttributeProto.AttributeType.Name(expected)}"
        if attribute.name == "equation" and not _EQUATION.fullmatch(attribute.s.replace(b" ", b"")):
            yield f"has the malformed equation {shortened(repr(attribute.s), 100)}"
        if attribute.name == "to" and attribute.i and attribute.i not in _ELEMENT_TYPES:
            yield f"casts to the unknown type {attribute.i}"
        if attribute.name in _POSITIVE and not attribute.ref_attr_name:
            values = [attribute.i] if expected == AttributeProto.INT else list(attribute.ints)
            if min(values, default=1) < 1:
                yield f"has {attribute.name}={listed(values)}, which must be positive"
