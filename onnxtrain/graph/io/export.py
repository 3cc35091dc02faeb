"""Turn built values into an ONNX model."""

from collections.abc import Mapping, Sequence

import onnx
from onnx import helper, numpy_helper

from onnxtrain.graph import schemas
from onnxtrain.graph.builder import Builder
from onnxtrain.graph.values import ABSENT, UNKNOWN, Array, Body, Op, Tensors, Value, ops_behind

# Constants up to this size are repeated in each subgraph, where shape inference can see them.
_SMALL = 256


def to_model(
    g: Builder,
    inputs: Tensors,
    outputs: Tensors,
    *,
    name: str = "onnxtrain",
    external: dict[str, Array] | None = None,
) -> onnx.ModelProto:
    """The model that computes `outputs` from `inputs`, with only the nodes that it needs.

    If `external` is given, large constants are put there, and the model only declares them.
    """
    # onnx's own defaults are newer than what onnxruntime loads.
    versions = [helper.make_opsetid("", g.opsets[""])]
    model = onnx.ModelProto(
        ir_version=helper.find_min_ir_version_for(versions), producer_name="onnxtrain"
    )
    writer = _Writer(g, model.graph, {*inputs, *outputs}, external)
    ops = ops_behind(outputs.values(), stop=set(inputs.values()))
    writer.write(model.graph, name, list(inputs.items()), list(outputs.items()), ops, {})
    model.opset_import.extend(helper.make_opsetid(d, g.opsets[d]) for d in sorted(writer.domains))
    return model


class _Writer:
    def __init__(
        self, g: Builder, root: onnx.GraphProto, taken: set[str], external: dict[str, Array] | None
    ) -> None:
        self.g, self.root, self.taken, self.external = g, root, taken, external
        self.domains = {""}
        self.large: dict[Value, str] = {}
        self.node_names: set[str] = set()

    def write(
        self,
        graph: onnx.GraphProto,
        name: str,
        inputs: Sequence[tuple[str, Value]],
        outputs: Sequence[tuple[str, Value]],
        ops: Sequence[Op],
        outer: Mapping[Value, str],
    ) -> None:
        graph.name = name
        names = {ABSENT: "", **outer, **{value: name for name, value in inputs}}
        wanted: dict[Value, str] = {}
        for output, value in outputs:
            wanted.setdefault(_source(value, names), output)
        for op in _weights_first(ops):
            if op.kind != "Identity":
                self.write_node(graph, op, names, wanted)
        for output, value in outputs:
            if (computed := self.name_of(graph, value, names)) != output:
                copy = helper.make_node("Identity", [computed], [output], self.label("Identity"))
                graph.node.append(copy)
        graph.input.extend(_describe(name, value) for name, value in inputs)
        graph.output.extend(_describe(name, value) for name, value in outputs)

    def write_node(
        self, graph: onnx.GraphProto, op: Op, names: dict[Value, str], wanted: Mapping[Value, str]
    ) -> None:
        inputs = [self.name_of(graph, value, names) for value in op.inputs]
        outputs = []
        for value in op.outputs:
            if value.op is op and value not in names:
                names[value] = wanted.get(value) or self.unique(value.name or op.kind)
                outputs.append(names[value])
                # onnxruntime plans and fuses by shapes, and cannot infer those that are fed.
                if self.g.varying and value.is_sized and value not in wanted:
                    graph.value_info.append(_describe(names[value], value))
            else:  # This output was redirected, or is given as an input.
                outputs.append(self.unique("unused"))
        plain = {key: a for key, a in op.attributes.items() if not isinstance(a, Body)}
        node = graph.node.add()
        node.CopyFrom(schemas.node_proto(op.kind, inputs, outputs, plain, self.g.schema(op.kind)))
        node.name = self.label(node.op_type, op.name)
        self.domains.add(node.domain)
        for key, body in op.attributes.items():
            if isinstance(body, Body):
                self.write(
                    node.attribute.add(name=key, type=onnx.AttributeProto.GRAPH).g,
                    key,
                    [(self.unique("in"), value) for value in body.inputs],
                    [(self.unique("out"), value) for value in body.outputs],
                    body.ops,
                    {value: self.name_of(graph, value, names) for value in body.captures},
                )

    def name_of(self, graph: onnx.GraphProto, value: Value, names: dict[Value, str]) -> str:
        value = _source(value, names)
        if value in names:
            return names[value]
        if value.constant is None:
            raise ValueError(f"The graph needs {value!r}, which is not among its inputs.")
        if value.constant.size <= _SMALL:
            names[value] = self.add_constant(graph, value.name, value.constant)
            return names[value]
        if value not in self.large:
            self.large[value] = self.add_constant(self.root, value.name, value.constant)
        return self.large[value]

    def add_constant(self, graph: onnx.GraphProto, hint: str, array: Array) -> str:
        name = self.unique(hint or "constant")
        if self.external is None or array.nbytes < 2**20 or array.dtype.kind not in "biuf":
            graph.initializer.append(numpy_helper.from_array(array, name))
            return name
        self.external[name] = array
        tensor = graph.initializer.add(name=name, dims=array.shape)
        tensor.data_type = schemas.to_element_type(array.dtype)
        tensor.data_location = onnx.TensorProto.EXTERNAL
        tensor.external_data.add(key="location", value="memory")
        return name

    def unique(self, hint: str) -> str:
        """A tensor name."""
        return _take(hint, self.taken)

    def label(self, op_type: str, origin: str = "") -> str:
        """A node name: that of the model's node `origin`, the first time.

        onnxruntime 1.19 names a fused node after its source, so two fusions of nameless nodes get
        the same name, and it refuses the graph.
        """
        is_free = origin and origin not in self.node_names
        return _take(origin if is_free else f"{origin or 'onnxtrain'}/{op_type}", self.node_names)


def _weights_first(ops: Sequence[Op]) -> list[Op]:
    """Put first what dequantizes stored weights, and rearranges them.

    Of a node's inputs, onnxruntime first computes the one that is written last. If that is the
    weight, it has every layer's floats in memory before it runs the first layer.
    """
    weights: set[Value] = set()
    for op in ops:
        begins = op.kind.endswith("DequantizeLinear") or not weights.isdisjoint(op.operands)
        if begins and all(
            x in weights or x is ABSENT or x.constant is not None for x in op.operands
        ):
            weights.update(op.outputs)
    return sorted(ops, key=lambda op: weights.isdisjoint(op.outputs))


def _take(hint: str, taken: set[str]) -> str:
    name, suffix = hint, len(taken)
    while name in taken:
        name, suffix = f"{hint}_{suffix}", suffix + 1
    taken.add(name)
    return name


def _source(value: Value, names: Mapping[Value, str]) -> Value:
    while value not in names and (identity := value.made_by("Identity")):
        value = identity.input
    return value


def _describe(name: str, value: Value) -> onnx.ValueInfoProto:
    if value.container is not None:
        return helper.make_value_info(name, value.container)
    if value.dtype == UNKNOWN:
        return onnx.ValueInfoProto(name=name)
    shape = value.shape and [None if str(dim).startswith("?") else dim for dim in value.shape]
    return helper.make_tensor_value_info(name, schemas.to_element_type(value.dtype), shape)
