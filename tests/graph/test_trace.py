import numpy as np
import onnx
import pytest

from onnxtrain.backward import gradients
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Builder, to_model, trace
from onnxtrain.graph.importer.trace import declared_inputs, expand_function, read_model
from onnxtrain.runtime import Session
from tests.backward.checking import differentiate
from tests.graph.comparing import MODES, assert_traces_faithfully
from tests.support import normal, parse, run

IMAGE = {"x": normal(1, 2, 4, 6)}
YES = np.array(True)
SUM = "g (float[2] s, float[2] r) => (float[2] t, float[2] u) { t = Add(s, r) u = Neg(t) }"

# Each is an opset, nodes that compute y, and inputs.
MODELS = {
    "a last pooling window in the padding": (
        12,
        "y = MaxPool<kernel_shape=[1, 1], strides=[2, 2], ceil_mode=1>(x)",
        IMAGE,
    ),
    "dilated pooling with automatic padding": (
        19,
        'y = AveragePool<kernel_shape=[2], strides=[2], dilations=[2], auto_pad="SAME_UPPER">(x)',
        {"x": normal(1, 1, 5)},
    ),
    "a transposed convolution with automatic and extra padding": (
        11,
        'y = ConvTranspose<strides=[3], auto_pad="SAME_LOWER", output_padding=[1]>(x, w)',
        {"x": normal(1, 1, 4), "w": normal(1, 1, 3)},
    ),
    "an Einsum letter that is broadcast from 1": (
        21,
        'y = Einsum<equation="ij,ij->ij">(a, b)',
        {"a": normal(1, 3), "b": normal(2, 1)},
    ),
    "attention with heads in one axis": (
        23,
        "y = Attention<q_num_heads=2, kv_num_heads=2>(x, x, x)",
        {"x": normal(2, 3, 8)},
    ),
    "resizing to sizes": (19, 'y = Resize(x, "", "", s)', IMAGE | {"s": np.array([1, 2, 3, 7])}),
    "old resizing that shrinks one axis and grows another": (
        10,
        "y = Resize(x, s)",
        IMAGE | {"s": np.float32([1, 1, 0.75, 1.5])},
    ),
    "upsampling": (7, 'y = Upsample<mode="linear", scales=[1.0, 1.0, 2.0, 1.5]>(x)', IMAGE),
    "old softmax": (11, "y = Softmax<axis=1>(x)", IMAGE),
    "old padding": (9, "y = Pad<pads=[0, 0, 1, 0, 0, 0, 0, 2], value=1.5>(x)", IMAGE),
    "padding with int32 axes": (
        18,
        'y = Pad(x, pads, "", axes)',
        IMAGE | {"pads": np.array([1, 2]), "axes": np.int32([-1])},
    ),
    "a range up to a vector": (
        13,
        "y = Range(a, b, a)",
        {"a": np.array(1), "b": np.array([4])},
    ),
    "a split shape": (
        13,
        "s = Shape(x) a, b = Split(s) t = Concat<axis=0>(b, a) y = Reshape(x, t)",
        IMAGE,
    ),
    "a reduction over no axes": (18, "y = ReduceProd<noop_with_empty_axes=1>(x)", IMAGE),
    "a scan with a batch axis": (
        8,
        f'z, y = Scan<num_scan_inputs=1, directions=[1], body={SUM}>("", h, x)',
        {"h": normal(3, 2), "x": normal(3, 4, 2)},
    ),
    "a loop that only its body stops": (
        21,
        """two = Constant<value_int=2>() n = Constant<value_int=5>()
        y = Loop<body=g (int64 i, bool go) => (bool on, int64 j) {
            on = Less(i, two) j = Identity(i) }>(n, "")""",
        {},
    ),
    "a loop whose index is a vector": (
        21,
        """y = Loop<body=g (int64[1] i, bool[1] go) => (bool[1] on, int64[1] j) {
            on = Identity(go) j = Neg(i) }>(n, yes)""",
        {"n": np.array([3]), "yes": np.array([True])},
    ),
    "a loop that puts another shape in a sequence": (
        21,
        """first = SequenceConstruct(x) last = Constant<value_int=-1>()
        all = Loop<body=g (int64 i, bool go, seq(float) s) => (bool on, seq(float) t) {
            on = Identity(go) t = SequenceInsert(s, z) }>(n, yes, first)
        y = SequenceAt(all, last)""",
        {"x": normal(2), "z": normal(3), "n": np.array(2), "yes": YES},
    ),
    "a map over a sequence of unknown length": (
        21,
        """s = SplitToSequence(x)
        m = SequenceMap<body=g (float[1, 2] a) => (float[1, 2] b) { b = Exp(a) }>(s)
        y = ConcatFromSequence<axis=1>(m)""",
        {"x": normal(3, 2)},
    ),
}


def declare(opset, nodes, feeds):
    model = parse(f"g () => () {{ {nodes} }}", opset)
    for name, array in feeds.items():
        element_type = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, element_type, None))
    model.graph.output.add(name="y")
    return model


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("name", MODELS)
def test_tracing_keeps_results_and_infers_true_shapes(name, mode):
    assert_traces_faithfully(declare(*MODELS[name]), MODELS[name][2], mode)


@pytest.mark.parametrize(
    "node",
    [
        "MaxPool<kernel_shape=[1], strides=[2], ceil_mode=1>(x)",
        "AveragePool<kernel_shape=[2], strides=[3], pads=[1, 1], ceil_mode=1>(x)",
        'ConvTranspose<strides=[2], auto_pad="SAME_UPPER", output_padding=[1]>(x, w)',
        'ConvTranspose<strides=[3], auto_pad="SAME_LOWER", output_padding=[2]>(x, w)',
    ],
)
def test_gradients_pass_where_onnx_infers_other_sizes_than_the_kernel_gives(node):
    feeds = {"x": normal(1, 1, 4), "w": normal(1, 1, 3)}
    model = declare(19, f"h = {node} y = Mul(h, h)", feeds)
    (y,) = run(model, **feeds)
    seed = normal(*y.shape)
    gradient = differentiate(model, feeds, [seed], dtype=np.float32)[1]["x"]
    # Euler's theorem, for a function that is homogeneous of degree 2.
    assert np.vdot(gradient, feeds["x"]) == pytest.approx(2 * np.vdot(seed, y), rel=1e-4)


@pytest.mark.parametrize("n_outputs", [1, 2])
def test_a_function_body_expands_without_its_optional_outputs(n_outputs):
    g, feeds = Builder(), {"x": normal(2, 3)}
    inputs = {"x": g.input("x", np.float32, [2, 3])}
    whole = g.multi("LayerNormalization", n_outputs, inputs["x"], normal(3))
    expected, actual = (
        run(to_model(g, inputs, {f"y{i}": y for i, y in enumerate(outputs)}), **feeds)
        for outputs in (whole, expand_function(g, whole[0].op))
    )
    for pair in zip(actual, expected, strict=True):
        np.testing.assert_allclose(*pair, rtol=1e-5)


@pytest.mark.parametrize(
    "change", [("float16", "float32"), ("float32", "float64"), ("float64", "float32")]
)
def test_an_operator_of_another_domain_gets_the_precision_that_the_file_gives_it(change):
    model = parse(
        """g (float[2] single, double[2] wide) => (y) {
            a = Neg(single) b = Neg(wide) c = Cast<to=11>(a) d = Constant<value=double {1}>()
            y = my.Own(a, b, c, d) }"""
    )
    g, source = Builder(), read_model(model)
    precision = {np.dtype(change[0]): np.dtype(change[1])}
    inputs = {
        k: g.cast(x, precision.get(x.dtype, x.dtype)) for k, x in declared_inputs(g, source).items()
    }
    own = trace(g, source, inputs, precision=precision)["y"].op
    assert [x.dtype.name for x in own.inputs] == ["float32", "float64", "float64", "float64"]


def test_a_traced_scatter_nd_loses_no_update_on_two_threads():
    model = parse(
        'g (float[4096, 64] u) => (y) { y = ScatterND<reduction="add">(zeros, indices, u) }',
        zeros=np.zeros((1, 64), np.float32),
        indices=np.zeros((4096, 1), np.int64),
    )
    g, source = Builder(), read_model(model)
    inputs = declared_inputs(g, source)
    outputs = {"y": trace(g, source, inputs)["y"]}
    # The fault is a race, which a busy machine can hide.
    assert "ScatterND" not in {node.op_type for node in to_model(g, inputs, outputs).graph.node}
    session = Session.compile(g, inputs, outputs, threads=2)
    np.testing.assert_array_equal(session.run({"u": np.ones((4096, 64), np.float32)})[0], 4096)


def test_the_callers_model_is_not_modified():
    model = parse(
        """g (float[N, 3] x) => (float[N, 3] y) {
            h = MatMul(x, w) c = Clip<min=-1.0>(h) y = Softmax(c) }""",
        opset=9,
        w=normal(3, 3),
    )
    before = model.SerializeToString()
    g, source = Builder(), read_model(model)
    inputs = declared_inputs(g, source)
    tensors = trace(g, source, inputs, watch=["w"])
    (dw,) = gradients(g, [tensors["y"]], [tensors["y"]], [tensors["w"]])
    assert run(to_model(g, inputs, {"dw": dw}), normal(2, 3))[0].any()
    assert model.SerializeToString() == before


@pytest.mark.parametrize("kind", ["Bernoulli", "RandomUniformLike", "RandomNormalLike"])
def test_random_operators_are_never_merged(kind):
    model = parse(f"g (float[99] p) => (y) {{ a = {kind}(p) b = {kind}(p) y = Sub(a, b) }}")
    g, source = Builder(), read_model(model)
    inputs = declared_inputs(g, source)
    exported = to_model(g, inputs, {"y": trace(g, source, inputs)["y"]})
    assert [node.op_type for node in exported.graph.node] == [kind, kind, "Sub"]


def test_an_unknown_operator_with_a_subgraph_is_refused_by_name():
    model = parse("g (float[2] x) => (y) { y = my.Search<step=g (a) => (b) { b = Neg(a) }>(x) }")
    g, source = Builder(), read_model(model)
    with pytest.raises(UnsupportedModelError, match=r"my::Search.*subgraph"):
        trace(g, source, declared_inputs(g, source))
