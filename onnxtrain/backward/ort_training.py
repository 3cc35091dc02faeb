"""Gradients from onnxruntime-training's builder, in place of our own sweep."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import onnx
import onnx_ir as ir

from onnxtrain.backward.activity import varying
from onnxtrain.backward.registry import DECOMPOSITIONS, Decomposition, NoGradientError
from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.graph import ABSENT, Builder, Op, Value, ops_behind, to_model, trace
from onnxtrain.graph.importer.trace import expand_function, read_model
from onnxtrain.graph.schemas import type_proto
from onnxtrain.runtime.ort.training_build import add_backward_graph, require_training_build

#: The operators that the builder is trusted with. It accepts more, but gives wrong gradients for
#: Where under broadcasting, Split with an unused output, Gelu's tanh form and the scatters.
SUPPORTED = frozenset({
    "Abs", "Add", "Cast", "Clip", "Concat", "Conv", "Cos", "Div", "Erf", "Exp", "Expand", "Flatten",
    "Gather", "Gemm", "GlobalAveragePool", "Identity", "LeakyRelu", "Log", "LogSoftmax", "MatMul",
    "MaxPool", "Mul", "Neg", "Pow", "Reciprocal", "ReduceLogSumExp", "ReduceMean", "ReduceSum",
    "Relu", "Reshape", "Sigmoid", "Sin", "Slice", "Softmax", "Sqrt", "Squeeze", "Sub", "Tanh",
    "Transpose", "Unsqueeze",
})  # fmt: skip

# Attributes that the builder takes to have these values, whatever a node says.
_ASSUMED = {"auto_pad": "NOTSET", "noop_with_empty_axes": 0, "storage_order": 0}


def ort_training_gradients(
    g: Builder, outputs: Sequence[Value], seeds: Sequence[Value], wrt: Sequence[Value]
) -> list[Value | None]:
    """What `gradients` gives, with the backward graph written by onnxruntime-training."""
    require_training_build()
    first, *others = (g.sum(y * seed) for y, seed in zip(outputs, seeds, strict=True))
    total = sum(others, first)
    _decompose_unsupported(g, total, wrt)
    path, active = _path(total, wrt)
    if not path:
        return [None] * len(wrt)

    # The builder sees only the path, and its backward nodes then read our own forward values.
    read = dict.fromkeys(x for op in path for x in op.inputs if x is not ABSENT)
    made = dict.fromkeys(y for op in path for y in op.outputs if y in active and y.op is op)
    names = {value: f"t{n}" for n, value in enumerate(read | made) if value.constant is None}
    inputs = {name: x for x, name in names.items() if x not in made}
    forward = to_model(g, inputs, {names[y]: y for y in made})
    _separate_repeated_inputs(forward.graph)
    reached = {x: f"{names[x]}_grad" for x in wrt if x in names}
    model = add_backward_graph(forward, names[total], [names[x] for x in reached])

    seed, one = f"{names[total]}_grad", g.constant(1, total.dtype)
    model.graph.input.append(onnx.helper.make_value_info(seed, type_proto(one)))
    given = {name: value for value, name in names.items()} | {seed: one}
    tensors = trace(g, read_model(model), given, outputs=reached.values(), hook=partial(_lower, g))
    return [g.assume(tensors[reached[x]], x) if x in reached else None for x in wrt]


def _lower(
    g: Builder, node: ir.Node, inputs: list[Value], attributes: dict[str, Any]
) -> Sequence[Value] | None:
    """Write MaxPoolGrad in standard operators. The importer lowers the other gradient nodes."""
    if node.op_type == "MaxPoolGrad" and (pool := inputs[1].made_by("MaxPool")):
        # Its kernel crashes unless the graph declares the shape of its output.
        flat = (g.reshape(x, [-1]) for x in (g.full_like(pool.input, 0), inputs[1], inputs[0]))
        return [g.reshape_like(g.ScatterElements(*flat, reduction="add"), pool.input)]
    return None


def _path(output: Value, wrt: Sequence[Value]) -> tuple[list[Op], set[Value]]:
    """The operators that the gradient goes through, and the values that vary with `wrt`."""
    ops = ops_behind([output])
    active = varying(ops, wrt)
    ends = {
        y for op in ops for y in op.outputs if y not in active or active.isdisjoint(op.operands)
    }
    return ops_behind([output], stop=ends), active


def _separate_repeated_inputs(graph: onnx.GraphProto) -> None:
    """The builder fails on a node that reads one tensor twice, as ``Mul(x, x)`` does."""
    nodes = []
    for node in graph.node:
        for index, name in enumerate(node.input):
            if name and name in node.input[:index]:
                node.input[index] = f"{node.output[0]}.input{index}"
                nodes.append(onnx.helper.make_node("Identity", [name], [node.input[index]]))
        nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _is_supported(op: Op, active: set[Value]) -> bool:
    if op.kind in ("Clip", "Pow") and not active.isdisjoint(op.inputs[1:]):
        return False
    if op.kind == "MatMul" and any(len(x.shape or ()) < 2 for x in op.inputs):
        return False
    return op.kind in SUPPORTED and all(op.attributes.get(k, v) == v for k, v in _ASSUMED.items())


def _decompose_unsupported(g: Builder, output: Value, wrt: Sequence[Value]) -> None:
    """Write the operators on the path that the builder lacks in simpler ones."""
    while True:
        path, active = _path(output, wrt)
        if not (pending := [op for op in path if not _is_supported(op, active)]):
            return
        parts = {op: _decomposed(g, op) for op in pending}
        if blocking := [op for op in pending if not parts[op]]:
            kinds = listed(dict.fromkeys(op.kind for op in blocking))
            raise UnsupportedModelError(
                f"onnxruntime-training has no usable gradient for the operators {kinds}, first at "
                f"{blocking[0]!r}. Use autodiff='builtin'."
            )
        for op in pending:
            for old, new in zip(op.outputs, parts[op], strict=False):
                g.redirect(old, new)


def _decomposed(g: Builder, op: Op) -> Sequence[Value]:
    try:
        parts = (DECOMPOSITIONS | _SIMPLER_FORMS).get(op.kind, expand_function)(g, op)
    except NoGradientError:
        return ()
    return [parts] if isinstance(parts, Value) else parts or ()


def _softplus(g: Builder, op: Op) -> Value:
    """``log(exp(x) + exp(0))``. ONNX's form overflows, and that with Max has a kink at 0."""
    x = g.Unsqueeze(op.input, [0])
    return g.ReduceLogSumExp(g.Concat(x, g.full_like(x, 0), axis=0), [0], keepdims=0)


_SIMPLER_FORMS: dict[str, Decomposition] = {
    "Softplus": _softplus,
    "Sum": lambda g, op: sum(op.inputs[1:], op.input),
}
