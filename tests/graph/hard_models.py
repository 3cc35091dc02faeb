"""Damaged and absurd models. Run as a script, it tries them all under a cap on memory."""

import json
import os
import sys
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from tests.support import normal, parse

HEADER = '<ir_version: 10, opset_import: ["": 21, "local": 1]>'
#: For each case, a function from a folder to the model, and what its refusal must say.
CASES = {}


def refused(message):
    def register(make):
        CASES[make.__name__] = make, message
        return make

    return register


def linear(nodes="y = Identity(h)", x="float[N, 3]", y="float[N, 1]", functions="", **constants):
    """A model that trains, unless the arguments spoil it."""
    text = f"{HEADER} g ({x} x) => ({y} y) {{ h = MatMul(x, w) {nodes} }} {functions}"
    return parse(text, w=normal(3, 1), **constants)


def function(name, nodes):
    return f'<domain: "local", opset_import: ["": 21, "local": 1]> {name} (a) => (b) {{ {nodes} }}'


def calls(depth, copies):
    """Functions that each call the next `copies` times."""
    names = ["a", *(f"t{i}" for i in range(1, copies)), "b"]
    functions = [
        function(
            f"f{i}", " ".join(f"{names[j + 1]} = local.f{i + 1}({names[j]})" for j in range(copies))
        )
        for i in range(depth - 1)
    ]
    last = function(f"f{depth - 1}", "b = Tanh(a)")
    return linear("y = local.f0(h)", functions=" ".join([*functions, last]))


def nested_branches(depth):
    """Built in place, as protobuf can neither copy nor parse the deepest of these."""
    model = linear("s = ReduceSum<keepdims=0>(x) go = GreaterOrEqual(s, s) y = Identity(o0)")
    graph = model.graph
    for level in range(depth):
        node = graph.node.add(op_type="If", input=["go"], output=[f"o{level}"])
        other = onnx.parser.parse_graph(f"e () => (float[N, 1] e{level}) {{ e{level} = Neg(h) }}")
        node.attribute.append(helper.make_attribute("else_branch", other))
        graph = node.attribute.add(name="then_branch", type=onnx.AttributeProto.GRAPH).g
        graph.name = "t"
        graph.output.append(helper.make_tensor_value_info(f"o{level + 1}", TensorProto.FLOAT, None))
    graph.node.add(op_type="Tanh", input=["h"], output=[f"o{depth}"])
    return model


def external(folder, location="data.bin", dims=(3, 1), **entries):
    """The path of a model whose weight is at `location`."""
    model = linear()
    (weight,) = model.graph.initializer
    (folder / "data.bin").write_bytes(weight.raw_data)
    weight.ClearField("raw_data")
    weight.data_location, weight.dims[:] = TensorProto.EXTERNAL, dims
    for key, value in {"location": location, **entries}.items():
        weight.external_data.add(key=key, value=str(value))
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def outside(folder):
    path = folder.with_suffix(".private")
    path.write_bytes(bytes(12))
    return path


def with_weight(**fields):
    model = linear()
    model.graph.initializer[0].CopyFrom(TensorProto(name="w", **{"data_type": 1, **fields}))
    return model


def expanding(nodes, **constants):
    return linear(f"{nodes} t = ReduceSum<keepdims=0>(big) y = Add(h, t)", **constants)


@refused("is a folder, a pipe or a device")
def a_pipe(folder):
    os.mkfifo(folder / "model.onnx")
    return folder / "model.onnx"


@refused("limit of 2 GB")
def a_file_of_3_gb(folder):
    with (folder / "model.onnx").open("wb") as file:
        file.truncate(3 * 2**30)
    return folder / "model.onnx"


@refused("'data.bin' points outside")
def external_data_behind_a_link(folder):
    path = external(folder)
    (folder / "data.bin").unlink()
    (folder / "data.bin").symlink_to(outside(folder))
    return path


@refused("points outside")
def external_data_behind_a_linked_folder(folder):
    (folder / "up").symlink_to(folder.parent)
    return external(folder, f"up/{outside(folder).name}")


@refused("types are nested")
def deeply_nested_types(folder):
    model = linear()
    declared = model.graph.value_info.add(name="s").type
    for _ in range(50_000):
        declared = declared.sequence_type.elem_type
        declared.SetInParent()
    return model


@refused("is sparse")
def a_sparse_tensor(folder):
    model = linear()
    model.graph.sparse_initializer.add(dims=[10**6, 10**6])
    return model


@refused("200,001 nodes or more")
def too_many_nodes(folder):
    model = linear()
    model.graph.node.extend([onnx.NodeProto(op_type="Neg")] * 199_999)
    return model


HUGE, ONE = np.array([10**6, 10**6]), np.ones((1, 1), np.float32)
CASES |= {
    "an empty file": (lambda _: b"", "not an ONNX model"),
    "a truncated file": (lambda _: linear().SerializeToString()[:60], "truncated"),
    "a name that is not text": (
        lambda _: linear().SerializeToString().replace(b"MatMul", b"Mat\xfful"),
        "not UTF-8",
    ),
    "a cycle": (lambda _: linear("a = Add(h, y) y = Neg(a)"), "cycle through"),
    "a node that reads itself": (lambda _: linear("y = Add(h, y)"), "cycle through"),
    "a cycle through a subgraph": (
        lambda _: linear(
            "y = If<then_branch=t () => (a) { a = Neg(y) }, else_branch=e () => (b) { b = Neg(h) }>"
            "(go)",
            go=True,
        ),
        "cycle through",
    ),
    "a missing tensor": (lambda _: linear("y = Add(h, b)"), r"nothing computes.*'b'"),
    "a tensor computed twice": (lambda _: linear("y = Neg(h) y = Abs(h)"), "'y' is defined twice"),
    "a recursive function": (
        lambda _: linear("y = local.f(h)", functions=function("f", "b = local.f(a)")),
        "'f' is recursive",
    ),
    "functions that call each other": (
        lambda _: linear(
            "y = local.f(h)",
            functions=function("f", "b = local.k(a)") + function("k", "b = local.f(a)"),
        ),
        "is recursive",
    ),
    "functions that expand to 10^30 nodes": (lambda _: calls(31, 10), "functions inlined"),
    "2,000 nested calls": (lambda _: calls(2000, 1), "calls are nested"),
    "a graph passed to a function": (
        lambda _: linear(
            "y = local.f<g=t () => (a) { a = Neg(h) }>(h)", functions=function("f", "b = Neg(a)")
        ),
        "takes a graph",
    ),
    "13 nested subgraphs": (lambda _: nested_branches(13), "subgraphs are nested"),
    "20,000 nested subgraphs": (lambda _: nested_branches(20_000), "subgraphs are nested"),
    "a file with 50 nested subgraphs": (
        lambda _: nested_branches(50).SerializeToString(),
        "nested too deeply",
    ),
    "mixed types": (lambda _: linear("y = Add(h, b)", b=1), "mix float32 and int64"),
    "mismatched sizes": (lambda _: linear("y = MatMul(h, w)"), "MatMul node"),
    "a wrongly declared output": (lambda _: linear(y="int64[N, 1]"), "Type"),
    "too few inputs": (lambda _: linear("y = Add(h)"), "has 1 inputs"),
    "a required input left out": (lambda _: linear('y = Add(h, "")'), "lacks its input 1"),
    "a missing attribute": (lambda _: linear("y = Cast(h)"), "lacks the attribute 'to'"),
    "a mistyped attribute": (lambda _: linear('y = Softmax<axis="1">(h)'), "'axis' as INT"),
    "a cast to no type": (lambda _: linear("y = Cast<to=99>(h)"), "unknown type 99"),
    "a stride of zero": (
        lambda _: linear("y = MaxPool<kernel_shape=[1], strides=[0]>(h)"),
        "must be positive",
    ),
    "a malformed equation": (
        lambda _: linear('y = Einsum<equation="i.->i">(h)'),
        "malformed equation",
    ),
    "an absurd input": (lambda _: linear(x="float[N, 1000000000000]"), "declared with shape"),
    "an absurd batch": (lambda _: linear(x="float[100000000, 3]"), "100,000,000 rows at a time"),
    "an absurd rank": (lambda _: linear(x=f"float{[1] * 1000}"), "1,000 axes"),
    "an absurd weight": (lambda _: with_weight(dims=[2**62] * 20), "declared with shape"),
    "a negative size": (lambda _: with_weight(dims=[-3, -1], raw_data=bytes(12)), "negative"),
    "an unknown type": (lambda _: with_weight(data_type=99), "unknown type 99"),
    "too few bytes": (lambda _: with_weight(dims=[3, 1], raw_data=bytes(8)), "needs 12 bytes"),
    "too many values": (lambda _: with_weight(dims=[3, 1], float_data=[1] * 4), "needs 3 values"),
    "a huge fill": (lambda _: expanding("big = ConstantOfShape(n)", n=HUGE), "limit is 4.0 GB"),
    "a huge tiling": (lambda _: expanding("big = Tile(a, n)", a=ONE, n=HUGE), "limit is 4.0 GB"),
    "a huge range": (
        lambda _: expanding("big = Range(a, b, a)", a=np.float32(1), b=np.float32(1e10)),
        "limit is 4.0 GB",
    ),
    "a huge outer product": (
        lambda _: expanding("b = Transpose(a) big = Mul(a, b)", a=normal(1, 10**5)),
        "limit is 4.0 GB",
    ),
    "a constant that doubles 40 times": (
        lambda _: expanding(
            " ".join(f"c{i + 1} = Concat<axis=0>(c{i}, c{i})" for i in range(40))
            + " big = Neg(c40)",
            c0=ONE,
        ),
        "limit is 4.0 GB",
    ),
    "a huge tensor that nothing reads": (
        lambda _: linear("big = Expand(a, n) y = Neg(h)", a=ONE, n=HUGE),
        "limit is 4.0 GB",
    ),
    "external data in the parent folder": (
        lambda folder: external(folder, f"../{outside(folder).name}"),
        "points outside",
    ),
    "external data at an absolute path": (
        lambda folder: external(folder, outside(folder)),
        "points outside",
    ),
    "missing external data": (lambda folder: external(folder, "gone.bin"), "no file 'gone.bin'"),
    "truncated external data": (lambda folder: external(folder, offset=4), "is truncated"),
    "external data of another length": (lambda folder: external(folder, length=8), "needs 12"),
    "3 GB of external data that is not there": (
        lambda folder: external(folder, dims=[3, 2**28]),
        "lacks 3,221,225,472 bytes",
    ),
    "external data without a folder": (lambda folder: external(folder).read_bytes(), "the path"),
}


def main(root):
    import resource

    from onnxtrain import OnnxTrainError, OrtRegressor

    resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
    for index, (name, (make, _)) in enumerate(CASES.items()):
        (folder := root / str(index)).mkdir()
        model, message = make(folder), None
        # A cap for each model, which kills the process.
        resource.setrlimit(
            resource.RLIMIT_CPU, (int(time.process_time()) + 5, resource.RLIM_INFINITY)
        )
        try:
            OrtRegressor(model, max_iter=1, n_threads=1).fit(normal(8, 3), normal(8))
        except (OnnxTrainError, ValueError) as error:
            message = str(error)
        print(json.dumps([name, message]), flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
