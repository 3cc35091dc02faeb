"""Read an ONNX model into the builder, on inputs of the caller's choice."""

from collections import ChainMap
from collections.abc import Callable, Collection, Iterable, Mapping, MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import schemas
from onnxtrain.graph.builder import Builder
from onnxtrain.graph.importer.domains import lower
from onnxtrain.graph.importer.experimental import build_experimental
from onnxtrain.graph.importer.opsets import OLDEST_OPSET, build_upgraded
from onnxtrain.graph.importer.scopes import separate_names
from onnxtrain.graph.importer.sequences import RESOLVERS
from onnxtrain.graph.importer.subgraphs import Subgraph, build_nested
from onnxtrain.graph.io.protos import opsets_of, to_ir
from onnxtrain.graph.values import ABSENT, UNKNOWN, Array, DType, Op, Tensors, Value, is_float

#: Given a node, its inputs and its attributes, returns its outputs, or None for the usual ones.
Hook: TypeAlias = Callable[[ir.Node, list[Value], dict[str, Any]], Sequence[Value] | None]
_Scope: TypeAlias = MutableMapping[ir.Value, Value]


def read_model(proto: onnx.ModelProto) -> ir.Model:
    """Convert a model for `trace`. The result shares tensors with `proto`, so do not edit it."""
    check_opset(proto)
    separate_names(model := to_ir(proto))
    return model


def check_opset(proto: onnx.ModelProto) -> None:
    version = opsets_of(proto).get("", schemas.BASE_OPSET)
    if version >= OLDEST_OPSET:
        return

    def since(op_type: str, opset: int) -> int | None:
        schema = schemas.find_schema(op_type, opset)
        return schema.definition.since_version if schema else None

    standard = {node.op_type for node in proto.graph.node if node.domain in ("", "ai.onnx")}
    # Early converters of scikit-learn models stamp too low an opset for these.
    for op_type in sorted(standard - {"Cast", "Concat", "Reshape"}):
        if since(op_type, max(version, 0)) != since(op_type, OLDEST_OPSET):
            raise UnsupportedModelError(
                f"The model has opset {version}, and onnxruntime needs {OLDEST_OPSET} or later "
                f"for its {op_type} nodes. Convert it with onnx.version_converter."
            )


def declared_inputs(g: Builder, model: ir.Model) -> dict[str, Value]:
    """The inputs that have no default, with the types that the model declares."""
    required = (value for value in model.graph.inputs if value.const_value is None)
    inputs = {value.name or "": g.like_type(_declared_type(value)) for value in required}
    for name, value in inputs.items():
        value.name = name
    return inputs


def trace(
    g: Builder,
    model: ir.Model,
    given: Tensors,
    *,
    outputs: Iterable[str] | None = None,
    watch: Collection[str] = (),
    hook: Hook | None = None,
    precision: Mapping[DType, DType] | None = None,
    keep: Collection[str] = (),
) -> dict[str, Value]:
    """Build the model's nodes, and return the value of each tensor of its main graph by name.

    Local functions are inlined, the operators in `LOWERINGS` are written as their formulas, and
    the others are brought to the builder's opset.

    Parameters
    ----------
    given
        The inputs, and values that stand in for any other tensors, such as weights.
    outputs
        If given, only the nodes that these tensors need are built.
    watch
        Tensors that must stay values of their own, in order to differentiate with respect to them.
    hook
        Tried first on every node.
    precision
        Float types to replace by others throughout.
    keep
        Domains whose operators are not lowered.
    """
    versions = {"" if d == "ai.onnx" else d: v for d, v in model.opset_imports.items()}
    for domain, version in versions.items():
        g.opsets[domain] = max(g.opsets.get(domain, 1), version)
    tracer = _Tracer(g, model.functions, given, watch, hook, precision or {}, keep)
    scope: _Scope = {}
    for value in (*model.graph.inputs, *model.graph.initializers.values()):
        if value.const_value is not None or value.name in given:
            tracer.read(value, scope)
    nodes = model.graph if outputs is None else _needed(model.graph, set(outputs))
    tracer.run(nodes, scope, _Frame(versions.get("", schemas.BASE_OPSET)))
    return {value.name or "": result for value, result in scope.items()}


def expand_function(g: Builder, op: Op) -> list[Value] | None:
    """Build the body by which ONNX defines an operator, or return None if it has none."""
    if (schema := g.schema(op.kind)) is None:
        return None
    definition: Any = schema.definition
    fixed = [v for v in definition.function_opset_versions if v <= g.opsets[""]]
    typed = [v for v in definition.context_dependent_function_opset_versions if v <= g.opsets[""]]
    attributes = schema.defaults | dict(op.attributes)
    if fixed:
        serialized = definition.get_function_with_opset_version(max(fixed))
    elif typed:
        node = schemas.node_proto(
            op.kind,
            ["" if value is ABSENT else f"i{i}" for i, value in enumerate(op.inputs)],
            [f"o{i}" for i in range(len(op.outputs))],
            attributes,
            schema,
        )
        types = [schemas.type_proto(value).SerializeToString() for value in op.inputs]
        serialized = definition.get_context_dependent_function_with_opset_version(
            max(typed), node.SerializeToString(), types
        )
    else:
        return None
    body = onnx.FunctionProto.FromString(serialized)
    del body.output[len(op.outputs) :]  # It lists the outputs left out, but may not compute them.
    function = ir.serde.deserialize_function(body)
    if not function.outputs:
        return None
    tracer = _Tracer(g, {}, {}, (), None, {})
    return tracer.call(function, op.inputs, attributes, max(fixed or typed), len(op.outputs))


@dataclass
class _Frame:
    """What nodes take from the model or function around them."""

    version: int
    attributes: Mapping[str, Any] = field(default_factory=dict)
    #: Names in a function are local to it, and mean nothing to the caller.
    in_function: bool = False


@dataclass
class _Tracer:
    g: Builder
    functions: Mapping[Any, ir.Function]
    given: Tensors
    watch: Collection[str]
    hook: Hook | None
    precision: Mapping[DType, DType]
    keep: Collection[str] = ()

    def read(self, value: ir.Value | None, scope: _Scope) -> Value:
        if value is None or not value.name:
            return ABSENT
        if value not in scope:
            if value.name in self.given:
                scope[value] = self.given[value.name]
            elif value.const_value is not None:
                scope[value] = self.named(value, self.constant(_array(value.const_value)))
            else:
                raise UnsupportedModelError(
                    f"Tensor {value.name!r} is read before anything computes it: "
                    "the graph is incomplete, out of order or cyclic."
                )
        return scope[value]

    def constant(self, array: Array) -> Value:
        return self.g.constant(array, self.precision.get(array.dtype))

    def named(self, source: ir.Value, value: Value) -> Value:
        if source.name in self.watch:
            value = self.g.distinct(value)
        value.name = value.name or source.name or ""
        return value

    def run(self, nodes: Iterable[ir.Node], scope: _Scope, frame: _Frame) -> None:
        outer_name = self.g.node_name
        try:
            for node in nodes:
                if not frame.in_function:
                    self.g.node_name = node.name or ""
                results = self.build(node, scope, frame)
                for source, value in zip(node.outputs, results, strict=False):
                    if frame.in_function:
                        scope[source] = value
                    elif source.name in self.given:
                        scope[source] = self.given[source.name or ""]
                    elif source.name:
                        scope[source] = self.named(source, self.complete(source, value))
        finally:
            self.g.node_name = outer_name

    def complete(self, source: ir.Value, value: Value) -> Value:
        """Take the type of an operator unknown to ONNX from the file; keep to the precision."""
        if value.dtype == UNKNOWN and value.container is None and source.type is not None:
            declared = self.g.like_type(_declared_type(source))
            value.dtype, value.container = declared.dtype, declared.container
            if declared.shape is not None:
                # Declared sizes are often those of the batch that the model was exported with.
                value.shape = self.g.input("", value.dtype, [None] * len(declared.shape)).shape
        if value.dtype in self.precision:
            return self.g.cast(value, self.precision[value.dtype])
        return value

    def build(self, node: ir.Node, scope: _Scope, frame: _Frame) -> Sequence[Value]:
        kind = schemas.make_kind(node.domain, node.op_type)
        inputs = [self.read(value, scope) for value in node.inputs]
        attributes = _attributes(node, frame.attributes)
        n_outputs = max((i + 1 for i, value in enumerate(node.outputs) if value.name), default=1)
        if self.hook and (results := self.hook(node, inputs, attributes)) is not None:
            return results
        if function := self.functions.get(node.op_identifier()):
            version = function.opset_imports.get("", frame.version)
            return self.call(function, inputs, attributes, version, n_outputs)
        if node.domain not in self.keep and (
            results := lower(self.g, kind, inputs, attributes, n_outputs=n_outputs)
        ):
            return results
        if results := build_experimental(self.g, kind, inputs, attributes):
            return results
        if kind == "Constant":
            return [self.constant(_constant(attributes))]
        if graphs := {name: a for name, a in attributes.items() if isinstance(a, ir.Graph)}:
            attributes |= {name: self.subgraph(a, scope, frame) for name, a in graphs.items()}
            return build_nested(self.g, kind, frame.version, inputs, attributes)
        resolve = RESOLVERS.get(kind)
        if resolve and (result := resolve(self.g, *inputs, **attributes)) is not None:
            return [result]
        if kind == "CastLike" and inputs[1].dtype != UNKNOWN:
            kind, attributes["to"] = "Cast", schemas.to_element_type(inputs.pop().dtype)
        if self.precision:
            self.adapt(node, kind, inputs, attributes)
        return build_upgraded(self.g, kind, frame.version, n_outputs, inputs, attributes)

    def adapt(
        self, node: ir.Node, kind: str, inputs: list[Value], attributes: dict[str, Any]
    ) -> None:
        """Change the precision that a node names, and leave it where the node may not have it."""
        if kind == "Cast" and (target := self.precision.get(schemas.to_dtype(attributes["to"]))):
            attributes["to"] = schemas.to_element_type(target)
        schema = self.g.schema(kind)
        for index, value in enumerate(inputs):
            if not is_float(value.dtype):
                continue
            if "::" in kind or schema is None:
                # Nothing tells which kernels it has, except that the file runs.
                inputs[index] = self.g.cast(value, _precision_in_file(node.inputs[index]))
            elif not schema.accepts(index, value.dtype):
                inputs[index] = self.g.cast(value, np.float32)

    def call(
        self,
        function: ir.Function,
        inputs: Sequence[Value],
        attributes: Mapping[str, Any],
        version: int,
        n_outputs: int,
    ) -> list[Value]:
        padded = [*inputs, *[ABSENT] * len(function.inputs)]
        scope: _Scope = dict(zip(function.inputs, padded, strict=False))
        declared = function.attributes.values()
        defaults = {a.name: _attribute(a) for a in declared if a.value is not None}
        self.run(function, scope, _Frame(version, {**defaults, **attributes}, in_function=True))
        return [self.read(value, scope) for value in function.outputs[:n_outputs]]

    def subgraph(self, graph: ir.Graph, scope: _Scope, frame: _Frame) -> Subgraph:
        def build(*arguments: Value) -> list[Value]:
            # Any further inputs are initializers, which old files list among them.
            local = ChainMap(dict(zip(graph.inputs, arguments, strict=False)), scope)
            self.run(graph, local, frame)
            return [self.read(value, local) for value in graph.outputs]

        def declared(values: Iterable[ir.Value]) -> list[Value]:
            return [self.g.like_type(_declared_type(value)) for value in values]

        return Subgraph(build, declared(graph.inputs), declared(graph.outputs))


def _needed(graph: ir.Graph, names: set[str]) -> list[ir.Node]:
    needed = []
    for node in reversed(graph):
        if any(value.name in names for value in node.outputs):
            needed.append(node)
            inner = [a.value for a in node.attributes.values() if a.type == ir.AttributeType.GRAPH]
            nodes = [node, *(n for subgraph in inner for n in subgraph.all_nodes())]
            names.update(value.name for n in nodes for value in n.inputs if value and value.name)
            names.update(value.name for subgraph in inner for value in subgraph.outputs)
    return needed[::-1]


def _precision_in_file(value: ir.Value | None) -> type[np.floating]:
    """float64 if the file gives a float tensor that type, or computes it from one. Else float32."""
    while value is not None and value.dtype is None and (node := value.producer()) is not None:
        if node.op_type == "Cast":
            return _single_or_double(node.attributes["to"].value)
        if (content := node.attributes.get("value")) and content.type == ir.AttributeType.TENSOR:
            return _single_or_double(content.value.dtype)
        typed = node.inputs[1:] if node.op_type in ("CastLike", "Where") else node.inputs
        value = next(iter(typed), None)
    return _single_or_double(value and value.dtype)


def _single_or_double(element_type: object) -> type[np.floating]:
    return np.float64 if element_type == ir.DataType.DOUBLE else np.float32


def _declared_type(value: ir.Value) -> onnx.TypeProto:
    return ir.serde.serialize_value(value).type


def _array(tensor: ir.TensorProtocol) -> Array:
    array = np.asarray(tensor.numpy())
    if tensor.dtype == ir.DataType.STRING:
        strings = [s.decode() if isinstance(s, bytes) else s for s in array.flat]
        return np.array(strings, object).reshape(array.shape)
    return array


def _attribute(attribute: ir.Attr) -> Any:
    value = attribute.value
    if attribute.type == ir.AttributeType.TENSOR:
        return _array(value)
    if attribute.type == ir.AttributeType.TYPE_PROTO:
        return _declared_type(ir.Value(name="type", type=value.type, shape=value.shape))
    return list(value) if isinstance(value, tuple | list) else value


def _attributes(node: ir.Node, references: Mapping[str, Any]) -> dict[str, Any]:
    values = {
        name: references.get(attribute.ref_attr_name or "")
        if attribute.is_ref()
        else _attribute(attribute)
        for name, attribute in node.attributes.items()
    }
    return {name: value for name, value in values.items() if value is not None}


def _constant(attributes: Mapping[str, Any]) -> Array:
    ((name, content),) = attributes.items()
    return np.asarray(
        content, np.float32 if "float" in name else np.int64 if "int" in name else None
    )
