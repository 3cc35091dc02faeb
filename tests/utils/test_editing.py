"""Initializers, renaming, operator rewriting, types and devices."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from onnxruntime.capi._pybind_state import OrtDevice
from skl2onnx.common import data_types

from onnxtrain import utils
from tests.support import normal, parse, run

X, W, B = normal(5, 3), normal(3, 2), normal(2)
DENSE = """g (float[N,3] X) => (float[N,2] Y) {
    h = MatMul(X, w)  z = Add(h, b)  r = Relu(z)  Y = Reshape(r, shape) }"""
BRANCHES = """g (float[N,3] X, bool c) => (float[N,2] Y) {
    z = MatMul(X, w)  r = Relu(z)
    Y = If(c) <then_branch = t () => (float[N,2] a) { s = Sub(r, b)  a = Relu(s) },
               else_branch = e () => (float[N,2] d) { d = Add(r, b) }> }"""


def dense(**options):
    model = parse(DENSE, w=W, b=B, shape=[-1, 2], **options)
    model.doc_string = "mine"
    return model


@pytest.mark.parametrize(("opset", "ir_version"), [(8, 3), (21, 10)])
def test_add_initializer(opset, ir_version):
    model = parse("g (float[N,3] X) => (float[N,2] Y) { Y = MatMul(X, w) }", opset, ir_version)
    result = utils.add_initializer(model, "w", W)
    onnx.checker.check_model(result)
    assert_allclose(run(result, X)[0], X @ W, atol=1e-6)
    assert not model.graph.initializer


@pytest.mark.parametrize("name", ["w", "h", ""])
def test_add_initializer_refuses_a_taken_name(name):
    with pytest.raises(ValueError, match="already taken"):
        utils.add_initializer(dense(), name, W)


@pytest.mark.parametrize(
    "wrap", [np.float64, onnx.numpy_helper.from_array, utils.numpy_to_ort_value]
)
def test_replace_initializers(wrap):
    model = dense()
    model.graph.initializer[0].doc_string = "kernel"
    result = utils.replace_initializers_into_onnx(model, {"w": wrap(2 * W), "shape": [5, 2]})
    assert_allclose(run(result, X)[0], np.maximum(2 * X @ W + B, 0), atol=1e-6)
    assert (result.doc_string, result.graph.initializer[0].doc_string) == ("mine", "kernel")
    assert_array_equal(utils.get_train_initializer(model)["w"][0], W)


@pytest.mark.parametrize(
    ("results", "message"),
    [({"v": W}, r"no initializers \['v'\]"), ({"w": W.T}, "has shape"), ({"shape": B}, "int64")],
)
def test_replace_initializers_checks(results, message):
    with pytest.raises((ValueError, TypeError), match=message):
        utils.replace_initializers_into_onnx(dense(), results)


def test_train_initializers_are_the_floats():
    found = utils.get_train_initializer(dense())
    assert [(name, tensor.name) for name, (_, tensor) in found.items()] == [("w", "w"), ("b", "b")]
    assert_array_equal(found["b"][0], B)


def test_renamed_weights_sort_in_graph_order_and_reach_subgraphs():
    unused = {f"u{9 - i}": B for i in range(10)}
    model = parse(BRANCHES, w=W, b=B, **unused)
    assert utils.onnx_rename_weights(model) is model
    names = [tensor.name for tensor in model.graph.initializer]
    assert names == sorted(names)
    assert names[:2] == ["I00_w", "I01_b"]
    assert_allclose(run(model, X, np.array(False))[0], np.maximum(X @ W, 0) + B, atol=1e-6)


@pytest.mark.parametrize("recursive", [True, False])
def test_rewrite_operator(recursive):
    model = parse(BRANCHES, w=W, b=B)
    before = model.SerializeToString()
    # Its names are also the model's.
    sub = parse("g (float[] r) => (float[] X) { z = Tanh(r)  X = Mul(z, w) }", w=np.float32(3))
    result = utils.onnx_rewrite_operator(model, "Relu", sub, recursive)
    onnx.checker.check_model(result)
    inner = 3 * np.tanh(X @ W) - B
    expected = 3 * np.tanh(inner) if recursive else np.maximum(inner, 0)
    assert_allclose(run(result, X, np.array(True))[0], expected, atol=1e-5)
    assert model.SerializeToString() == before


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("(float[] y) { s = ReduceSum(x, axes)  y = Sub(x, s) }", lambda z: z - z.sum(1)[:, None]),
        ("(float[] x) {}", lambda z: z),
    ],
)
def test_rewrite_operator_into_an_older_opset(body, expected):
    sub = parse(f"g (float[] x) => {body}", axes=[1])
    result = utils.onnx_rewrite_operator(dense(opset=11), "Relu", sub)
    assert utils.get_onnx_opset(result) == 11
    assert_allclose(run(result, X)[0], expected(X @ W + B), atol=1e-5)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("g (float[] x) => (float[] y) { y = Softmax<axis=0>(x) }", "no equal at opset 11"),
        ("g (float[] x) => (float[] y) { y = Gelu(x) }", "no equal at opset 11"),
        ("g (float[] x, float[] v) => (float[] y) { y = Add(x, v) }", "(?s)has 1 inputs.*layer 1"),
    ],
)
def test_rewrite_operator_refuses_what_does_not_fit(text, message):
    with pytest.raises(ValueError, match=message):
        utils.onnx_rewrite_operator(dense(opset=11), "Relu", parse(text), debug_info=["layer 1"])


def test_opsets():
    model = dense(opset=13)
    model.opset_import.add(domain="ai.onnx.ml", version=2)
    assert [utils.get_onnx_opset(model, d) for d in ("", "ai.onnx", "ai.onnx.ml")] == [13, 13, 2]
    with pytest.raises(ValueError, match="does not import"):
        utils.get_onnx_opset(model, "com.example")
    with pytest.raises(TypeError, match="ModelProto"):
        utils.get_onnx_opset("model.onnx")


@pytest.mark.parametrize(
    ("dtype", "name"),
    [(np.float32, "Float"), (np.float64, "Double"), (np.int64, "Int64"), (np.int32, "Int32")],
)
def test_types(dtype, name):
    assert utils.dtype_to_var_type(dtype) is getattr(data_types, f"{name}TensorType")
    assert utils.proto_type_to_dtype(getattr(onnx.TensorProto, name.upper())) is dtype
    assert utils.proto_type_to_dtype(f"tensor({name.lower()})") is dtype


def test_unknown_types():
    with pytest.raises(ValueError, match="no tensor type"):
        utils.dtype_to_var_type("datetime64[s]")
    with pytest.raises(ValueError, match="not an ONNX element type"):
        utils.proto_type_to_dtype(0)


@pytest.mark.parametrize(
    ("given", "name", "kind", "index"),
    [("cpu", "cpu", "cpu", 0), ("gpu", "cuda", "cuda", 0), ("cuda:2", "cuda:2", "cuda", 2)],
)
def test_devices(given, name, kind, index):
    device = utils.get_ort_device(given)
    assert isinstance(device, OrtDevice)
    assert (device.device_type(), device.device_id()) == (getattr(OrtDevice, kind)(), index)
    assert (
        utils.get_ort_device_type(given)
        == utils.get_ort_device_type(device)
        == device.device_type()
    )
    assert utils.ort_device_to_string(device) == name
    assert utils.provider_to_device(utils.device_to_providers(device)[0]) == kind


def test_providers():
    assert utils.device_to_providers("cpu") == ["CPUExecutionProvider"]
    assert utils.device_to_providers("cuda") == ["CUDAExecutionProvider", "CPUExecutionProvider"]
    with pytest.raises(ValueError, match="Unknown provider"):
        utils.provider_to_device("cuda")
    with pytest.raises(ValueError, match="device must be"):
        utils.get_ort_device("tpu")


def test_ort_values_own_their_memory():
    view = utils.numpy_to_ort_value(2 * X).numpy()
    reusers = [np.zeros_like(X) for _ in range(20)]
    assert not any(np.shares_memory(view, array) for array in reusers)
    assert_array_equal(view, 2 * X)
    assert utils.numpy_to_ort_value(X).data_ptr() != X.ctypes.data
    assert utils.numpy_to_ort_value(np.float32(3)).numpy().tolist() == 3
    assert_array_equal(utils.numpy_to_ort_value(X.T, "cpu").numpy(), X.T)
    with pytest.raises(TypeError, match="numbers"):
        utils.numpy_to_ort_value(np.array(["a"]))


@pytest.mark.parametrize(("dtype", "value"), [(np.int8, 300), (np.float16, 1e6)])
def test_a_new_value_must_not_overflow(dtype, value):
    model = parse("g (float X) => (float Y) { Y = Neg(X) }", k=dtype(1))
    with pytest.raises(ValueError, match=f"'k' is {dtype.__name__}, and cannot hold {value}"):
        utils.replace_initializers_into_onnx(model, {"k": value})


def test_a_skipped_input_keeps_its_place_in_a_rewrite():
    model = parse("g (float[2] X) => (float[2] Y) { Y = Clip(X, , top) }", top=np.float32(1))

    def rewritten(inputs, node):
        sub = parse(f"g (float[2] x, {inputs}) => (float[2] y) {{ y = {node} }}")
        return utils.onnx_rewrite_operator(model, "Clip", sub)

    capped = rewritten("float low, float high", "Min(x, high)")
    assert run(capped, np.float32([0, 2]))[0].tolist() == [0, 1]
    with pytest.raises(ValueError, match="has 3 inputs"):
        rewritten("float low", "Max(x, low)")
    with pytest.raises(ValueError, match=r"reads \['low'\]"):
        rewritten("float low, float high", "Max(x, low)")
