"""Errors stay a few lines long, however large the model or the data."""

import numpy as np
import onnx
import pytest

from onnxtrain import OrtClassifier, OrtRegressor, UnsupportedModelError, inspect_model, utils
from onnxtrain.autodiff import OrtGradientForwardBackward, onnx_derivative
from onnxtrain.backward.sweep import BlockedError
from onnxtrain.errors import listed, shortened
from tests.support import normal, parse

X, Y = normal(8, 2), normal(8)
MANY = [f"encoder_layer_{i}_attention_output" for i in range(60)]
LABELS = np.array(MANY)


def test_a_list_names_its_first_items_and_counts_the_rest():
    assert listed(np.array(["a", "b"])) == "['a', 'b']"
    assert listed(np.arange(2000), 2) == "[0, 1, and 1,998 more]"
    assert len(listed(["x" * 5000, normal(500)])) < 220


def test_a_long_text_keeps_both_ends_on_one_line():
    text = shortened("start\n" + "x" * 5000 + "\n  end\n")
    assert (text[:7], text[-5:], len(text)) == ("start x", "x end", 400)


def test_blocking_nodes_are_grouped_by_operator_and_the_report_keeps_each():
    nodes = " ".join(
        f"[quantize_{i}] q{i} = QuantizeLinear(h{i}, s, z) h{i + 1} = DequantizeLinear(q{i}, s, z)"
        for i in range(40)
    )
    text = f"g (float[N,2] X) => (float[N,1] h40) {{ h0 = MatMul(X, w) {nodes} }}"
    float8 = onnx.helper.tensor_dtype_to_np_dtype(onnx.TensorProto.FLOAT8E4M3FN)
    model = parse(text, w=normal(2, 1), s=np.float32(0.1), z=np.array(0, float8))
    with pytest.raises(UnsupportedModelError) as caught:
        OrtRegressor(model, ["w"]).fit(X, Y)
    assert "QuantizeLinear node 'quantize_0' and 39 more: " in str(caught.value)
    assert len(str(caught.value).splitlines()) <= 4
    assert {f"QuantizeLinear node 'quantize_{i}'" for i in range(40)} <= {
        *inspect_model(model, ["w"]).blocking
    }


def test_many_kinds_of_blocking_operators():
    message = str(BlockedError({f"my::Op{i} node 'n'": "no rule" for i in range(100)}))
    assert len(message.splitlines()) == 7
    assert "nodes of ['my::Op4', " in message
    assert "and 88 more]" in message


def with_weights(nodes=""):
    text = f"g (float[N,2] X) => (float[N,1] y) {{ {nodes} y = MatMul(X, w) }}"
    return parse(text, w=normal(2, 1), **{name: normal(2) for name in MANY})


def rounded_weights():
    nodes = " ".join(f"r{i} = Floor({name})" for i, name in enumerate(MANY))
    total = ", ".join(f"r{i}" for i in range(len(MANY)))
    text = f"g (float[N,2] X) => (float[N,1] y) {{ {nodes} h = Sum(X, {total}) y = MatMul(h, w) }}"
    return parse(text, w=normal(2, 1), **{name: normal(2) for name in MANY})


def classifier():
    return OrtClassifier(max_iter=1, learning_rate=0.1).partial_fit(X, LABELS[:8], classes=LABELS)


CALLS = {
    "flat weights": lambda: OrtRegressor(rounded_weights(), MANY).fit(X, Y),
    "flat weights of a pass": lambda: OrtGradientForwardBackward(rounded_weights(), MANY).forward(
        X
    ),
    "unknown labels": lambda: classifier().partial_fit(normal(60, 2), np.char.upper(LABELS)),
    "other classes": lambda: classifier().partial_fit(X, LABELS[:8], classes=np.char.upper(LABELS)),
    "unknown inputs": lambda: onnx_derivative(with_weights(), label=MANY),
    "unknown initializers": lambda: utils.replace_initializers_into_onnx(
        with_weights(), {name.upper(): normal(2) for name in MANY}
    ),
    "undefined tensors": lambda: inspect_model(with_weights(f"s = Sum({', '.join(MANY).upper()})")),
}


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("case", CALLS)
def test_an_error_with_a_long_list(case):
    with pytest.raises((ValueError, UnsupportedModelError), match="and 52 more") as caught:
        CALLS[case]()
    assert len(str(caught.value)) < 800


def test_an_error_prints_no_whole_array():
    with pytest.raises(ValueError, match="Complex data not supported") as caught:
        OrtRegressor().fit(normal(30, 2), normal(30, 30) + 1j)
    assert len(str(caught.value)) <= 400


@pytest.mark.parametrize(
    ("node", "cause"),
    [
        ("e = GatherElements(t, X)", "GatherElements op: Out of range value in index tensor."),
        ("e = Gather(v, X)", "indices element out of data bounds, idx=9 must be within"),
        ("s = ReduceMax<keepdims=0>(X) k = Unsqueeze(s, zero) r, i = TopK(v, k) "
         "f = Cast<to=1>(X) m = ReduceSum(r) e = Mul(f, m)", "k argument [9] should not be"),
    ],
)  # fmt: skip
def test_an_error_of_onnxruntime_keeps_only_its_node_and_cause(node, cause):
    text = f"g (int64[N,2] X) => (float[N,1] y) {{ {node} y = MatMul(e, w) }}"
    model = parse(text, t=normal(3, 2), v=normal(3), w=normal(2, 1), zero=np.array([0]))
    ids = np.ones((8, 2), int)
    fitted = OrtRegressor(model, ["w"], max_iter=1, learning_rate=0.1).fit(ids, Y)
    for call in (lambda: fitted.predict(9 * ids), lambda: fitted.partial_fit(9 * ids, Y)):
        with pytest.raises(ValueError, match=r"this data: (Gather\w*|TopK) node") as caught:
            call()
        assert cause in str(caught.value)
        assert len(str(caught.value)) < 200
        assert "::" not in str(caught.value)
