import itertools

import numpy as np
import onnx
import pytest
from scipy.special import log_softmax, softmax
from skl2onnx.algebra.onnx_ops import OnnxIdentity, OnnxMul, OnnxRelu
from skl2onnx.common.data_types import FloatTensorType, Int64TensorType

from onnxtrain.autodiff import (
    OnnxBroadcastGradientArgs,
    OnnxFusedMatMul,
    OnnxSoftmaxGrad,
    OnnxYieldOp,
    lower_gradient_ops,
)
from tests.autodiff.oracles import assert_close, differences, names, native, results
from tests.support import normal, parse, run

HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>'
DY, Z = normal(2, 3, 4), normal(2, 3, 4, seed=1)
LABELS, CLASS_WEIGHTS = np.array([[0, 2, 1, 2], [1, 1, 0, 2]]), np.float32([0.5, 2, 3])


def slope(function, dy=DY):
    """The gradient at Z of a function whose output has the gradient `dy`."""
    return differences(lambda z: (function(z) * dy).sum(), Z)


def broadcast_case(a, b, a_axes, b_axes):
    return "BroadcastGradientArgs", [np.int64(a), np.int64(b)], [a_axes, b_axes]


def cross_entropy_case(reduction, weighted, ignored):
    share = np.where(ignored == LABELS, 0, CLASS_WEIGHTS[LABELS] if weighted else 1)
    dy = normal(2, 4) if reduction == "none" else np.float32(1.5)

    def loss(z):
        losses = -share * np.take_along_axis(log_softmax(z, 1), LABELS[:, None], 1)[:, 0]
        return losses / share.sum() if reduction == "mean" else losses

    ignoring = "" if ignored is None else f", ignore_index={ignored}"
    inputs = [dy, log_softmax(Z, 1), LABELS, *[CLASS_WEIGHTS] * weighted]
    node = f'SoftmaxCrossEntropyLossGrad<reduction="{reduction}"{ignoring}>'
    return node, inputs, [slope(loss, dy)]


def softmax_cases(name, function):
    forms = {"": (1, 2), "<axis=2>": 2, "<axis=0>": (0, 1, 2), "_13<axis=1>": 1, "_13<axis=-1>": 2}
    forms["_13"] = 2
    for suffix, axes in forms.items():
        yield name + suffix, [DY, function(Z, axes)], [slope(lambda z, a=axes: function(z, a))]


CASES = [
    broadcast_case([2, 3, 4], [2, 3, 4], [], []),
    broadcast_case([2, 16, 1, 8], [16, 5, 1], [2], [3, 0]),
    broadcast_case([], [2, 1], [1, 0], []),
    broadcast_case([1, 1, 3], [1, 3], [], [0]),
    broadcast_case([0, 3], [1, 1], [], [1, 0]),
    broadcast_case([], [], [], []),
    ("FusedMatMul<transA=1, alpha=0.5>", [DY, Z], [0.5 * DY.mT @ Z]),
    ("FusedMatMul<transB=1>", [DY, Z[0]], [DY @ Z[0].T]),
    ("FusedMatMul<transB=1>", [DY, Z[0, 0]], [DY @ Z[0, 0]]),
    (
        "FusedMatMul<transBatchA=1, transBatchB=1, transA=1>",
        [DY, Z],
        [np.einsum("kbi,kbj->bij", DY, Z)],
    ),
    ("ReluGrad", [DY, Z], [slope(lambda z: np.maximum(z, 0))]),
    ("ReluGrad", [DY, 0 * Z], [0 * Z]),
    ("SigmoidGrad", [DY, 1 / (1 + np.exp(-Z))], [slope(lambda z: 1 / (1 + np.exp(-z)))]),
    ("TanhGrad", [DY, np.tanh(Z)], [slope(np.tanh)]),
    *softmax_cases("SoftmaxGrad", softmax),
    *softmax_cases("LogSoftmaxGrad", log_softmax),
    ("Scale", [Z, np.float32([3])], [Z * 3]),
    ("Scale<scale_down=1>", [Z, np.int64(4)], [Z / 4]),
    ("ReduceSumTraining", [Z, np.int64([2, 0])], [Z.sum((0, 2), keepdims=True)]),
    ("ReduceSumTraining<keepdims=0>", [Z, np.int64([])], [Z.sum()]),
    ("ReduceSumTraining<noop_with_empty_axes=1>", [Z, np.int64([])], [Z]),
    *itertools.starmap(
        cross_entropy_case, itertools.product(["mean", "sum", "none"], [False, True], [None, 1])
    ),
]
each_case = pytest.mark.parametrize(
    ("node", "inputs", "expected"), CASES, ids=[c[0] for c in CASES]
)


def one_node(node, inputs, expected):
    """A model that knows only the ranks of its inputs, and its feeds."""
    feeds = {f"x{n}": np.asarray(x) for n, x in enumerate(inputs)}
    outputs = [f"y{n}" for n in range(len(expected))]
    line = f"{', '.join(outputs)} = com.microsoft.{node}({', '.join(feeds)})"
    model = parse(f"{HEADER} g () => () {{ {line} }}")

    def declare(name, dtype, rank):
        element = onnx.helper.np_dtype_to_tensor_dtype(dtype)
        return onnx.helper.make_tensor_value_info(name, element, [None] * rank)

    model.graph.input.extend(declare(name, x.dtype, x.ndim) for name, x in feeds.items())
    model.graph.output.extend(
        declare(name, feeds["x0"].dtype, np.ndim(y))
        for name, y in zip(outputs, expected, strict=True)
    )
    return model, feeds


@each_case
def test_lowered_operator_follows_its_formula(node, inputs, expected):
    model, feeds = one_node(node, inputs, expected)
    lowered = lower_gradient_ops(model)
    assert [opset.domain for opset in lowered.opset_import] == [""]
    for actual, wanted in zip(results(lowered, **feeds).values(), expected, strict=True):
        assert_close(actual, wanted)


@pytest.mark.ort_training
@each_case
def test_lowered_operator_matches_the_real_kernel(node, inputs, expected):
    model, feeds = one_node(node, inputs, expected)
    lowered = run(lower_gradient_ops(model), **feeds)
    for actual, wanted in zip(lowered, run(model, **feeds), strict=True):
        assert_close(actual, wanted)


@pytest.mark.ort_training
def test_a_whole_backward_graph_of_the_real_builder():
    text = """g (float[N,3,3] x, float[?,?,4] shift, int64[N,4] label) => (float loss) {
        p = MatMul(x, w) q = Add(p, shift) r = Relu(q) s = Sigmoid(r) t = Tanh(s) u = Softmax(t)
        v = LogSoftmax<axis=1>(u) m = ReduceMean(q) k = Mul(v, m)
        loss, log_p = SoftmaxCrossEntropyLoss(k, label)
    }"""
    forward = parse(text, 17, w=normal(3, 4)).SerializeToString()
    builder = native.GradientGraphBuilder(forward, {"loss"}, {"x", "w", "shift"}, "loss")
    builder.build()
    model = onnx.load_from_string(builder.get_model())
    lowered = lower_gradient_ops(model)
    assert not any(node.domain for node in lowered.graph.node)
    feeds = {"x": normal(2, 3, 3), "shift": normal(1, 1, 4), "label": LABELS}
    for actual, wanted in zip(run(lowered, **feeds), run(model, **feeds), strict=True):
        assert_close(actual, wanted)


def test_yield_op_gives_inputs_and_the_rest_is_kept():
    text = """g (float[N,2] x) => (float[N,2] dx) {
        best = ArgMax(x) y = Mul(x, a)
        dy = com.microsoft.YieldOp<non_differentiable_outputs=[0], full_shape_outputs=[1]>(best, y)
        scaled = Mul(dy, a) dx = Mul(scaled, b)
    }"""
    two = np.float32([2, 2])
    model = parse(HEADER + text, a=two, b=two)
    before = model.SerializeToString()
    lowered = lower_gradient_ops(model)
    assert model.SerializeToString() == before
    assert (names(lowered.graph.input), names(lowered.graph.initializer)) == (
        ["x", "dy"],
        ["a", "b"],
    )
    assert_close(results(lowered, x=normal(3, 2), dy=normal(3, 2))["dx"], 4 * normal(3, 2))


def evaluate(operator, outputs, opset=15, **feeds):
    inputs = {name: x for name, x in feeds.items() if not name.endswith("_grad")}
    model = operator.to_onnx(inputs, outputs, target_opset=opset)
    return results(lower_gradient_ops(model), **feeds)


def test_onnx_broadcast_gradient_args():
    operator = OnnxBroadcastGradientArgs("a", "b", output_names=["a_axes", "b_axes"])
    outputs = [(name, Int64TensorType([None])) for name in ("a_axes", "b_axes")]
    found = evaluate(operator, outputs, a=np.int64([2, 1, 4]), b=np.int64([3, 1]))
    assert (list(found["a_axes"]), list(found["b_axes"])) == ([1], [2, 0])


def test_onnx_fused_matmul():
    product = OnnxFusedMatMul("a", Z[0], transB=1, alpha=2, op_version=15)
    operator = OnnxRelu(product, op_version=15, output_names=["y"])
    found = evaluate(operator, [("y", FloatTensorType([None, 3]))], a=DY[0])
    assert_close(found["y"], np.maximum(2 * DY[0] @ Z[0].T, 0))


def test_onnx_softmax_grad():
    operator = OnnxSoftmaxGrad("dy", "y", output_names=["dx"])
    found = evaluate(operator, [("dx", FloatTensorType())], dy=DY, y=softmax(Z, (1, 2)))
    assert_close(found["dx"], slope(lambda z: softmax(z, (1, 2))))


def test_onnx_yield_op():
    seed = OnnxYieldOp(OnnxIdentity("x", op_version=15), output_names=["y_grad"])
    operator = OnnxMul(seed, "x", op_version=15, output_names=["dx"])
    assert_close(evaluate(operator, [("dx", FloatTensorType())], x=Z, y_grad=DY)["dx"], DY * Z)
