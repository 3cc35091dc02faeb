import os
from unittest import mock

import numpy as np
import onnxruntime
import pytest

from onnxtrain import LearningRateSGD, OrtRegressor
from onnxtrain.autodiff import onnx_derivative, register_python_op
from onnxtrain.runtime import Session
from tests.autodiff.oracles import TARGET, WEIGHTS, X, assert_close, network
from tests.support import normal, parse

with mock.patch.dict(os.environ):  # It sets a variable that would slow other tests' processes.
    extensions = pytest.importorskip("onnxruntime_extensions")

HEADER = '<ir_version: 10, opset_import: ["": 21, "ai.onnx.contrib": 1, "my.ops": 1]>'


def network_with(activation):
    text = f"""g (float[N,3] X) => (float[N,2] Y) {{
        p = MatMul(X, W) z = Add(p, b) h = ai.onnx.contrib.{activation}(z) Y = MatMul(h, V)
    }}"""
    return parse(HEADER + text, **WEIGHTS)


def tanh_gradient(dy, x):
    return dy / np.cosh(x) ** 2


def fit(model):
    rate = LearningRateSGD(0.05)
    return OrtRegressor(model, learning_rate=rate, batch_size=2, max_iter=4, random_state=0).fit(
        X, TARGET
    )


def test_the_estimator_trains_through_it():
    register_python_op("PyTanh", np.tanh, tanh_gradient)
    ours, standard = fit(network_with("PyTanh")), fit(network())
    for name, start in WEIGHTS.items():
        assert np.abs(ours.trained_coef_[name] - start).max() > 1e-3
        assert_close(ours.trained_coef_[name], standard.trained_coef_[name])
    assert_close(ours.predict(X), standard.predict(X))
    assert ours.get_trained_onnx().graph.node == network_with("PyTanh").graph.node


def test_several_inputs_and_outputs_on_plain_onnxruntime():
    def forward(index, a, b):
        return a[index] @ b, b * 2

    def backward(d_product, d_double, index, a, b):
        da = np.zeros_like(a)
        np.add.at(da, index, d_product @ b.T)
        return da, a[index].T @ d_product + 2 * d_double

    register_python_op(
        "my.ops::Lookup",
        forward,
        backward,
        inputs=[np.int64, np.float32, np.float32],
        n_outputs=2,
        shapes=lambda index, a, b: [(index[0], b[1]), b],
    )
    graph = "g (int64[N] i, float[4,3] a, float[3,2] b) => (float[N,2] y) {{ {} y = Softmax(p) }}"
    ours = onnx_derivative(parse(HEADER + graph.format("p, unused = my.ops.Lookup(i, a, b)")))
    standard = onnx_derivative(parse(graph.format("rows = Gather(a, i) p = MatMul(rows, b)")))
    feeds = {"i": np.array([0, 3, 3, 1, 0]), "a": normal(4, 3), "b": normal(3, 2), "y_grad": TARGET}
    options = onnxruntime.SessionOptions()
    options.register_custom_ops_library(extensions.get_library_path())
    found, expected = (
        onnxruntime.InferenceSession(model.SerializeToString(), options).run(None, feeds)
        for model in (ours, standard)
    )
    for actual, wanted in zip(found, expected, strict=True):
        assert_close(actual, wanted)


def test_torch_functions():
    torch = pytest.importorskip("torch")

    def backward(dy, x):
        x = torch.from_numpy(x).requires_grad_()
        return torch.autograd.grad(torch.tanh(x), x, torch.from_numpy(dy))

    register_python_op("TorchTanh", lambda x: torch.tanh(torch.from_numpy(x)), backward)
    assert_close(fit(network_with("TorchTanh")).predict(X), fit(network()).predict(X))


def test_open_sessions_survive_later_registrations():
    register_python_op("First", np.tanh, tanh_gradient)
    session = Session(network_with("First").SerializeToString())
    (before,) = session.run({"X": X})
    for n in range(20):
        register_python_op(f"Later{n}", np.tanh, tanh_gradient)
    assert_close(session.run({"X": X})[0], before)


def test_registering_again_replaces_the_functions():
    register_python_op("Again", np.sin, lambda dy, x: dy * np.cos(x))
    register_python_op("Again", np.tanh, tanh_gradient)
    assert_close(fit(network_with("Again")).predict(X), fit(network()).predict(X))
    with pytest.raises(ValueError, match="already registered with other types"):
        register_python_op("Again", np.add, np.add, inputs=["float32"] * 2)


def test_a_function_may_overwrite_its_arguments():
    register_python_op("InPlace", lambda x: np.tanh(x, out=x), tanh_gradient)
    assert_close(fit(network_with("InPlace")).predict(X), fit(network()).predict(X))


@pytest.mark.parametrize(
    ("backward", "error", "message"),
    [
        (lambda dy, x: {}["missing"], KeyError, "missing"),
        (lambda dy, x: dy.sum(0), ValueError, r"FaultyGrad returned shapes \[\(4,\)\], not"),
        (lambda dy, x: None, ValueError, r"returned shapes \[\], not"),
    ],
)
def test_errors_reach_the_caller(backward, error, message):
    register_python_op("Faulty", np.tanh, backward)
    with pytest.raises(error, match=message):
        fit(network_with("Faulty"))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"name": "::Tanh"}, ValueError, "in your own domain"),
        ({"backward": None}, TypeError, "must be functions"),
        ({"inputs": [np.float64]}, ValueError, "inputs must be among"),
        ({"n_outputs": 0}, ValueError, "n_outputs must be"),
    ],
)
def test_bad_arguments(changes, error, message):
    with pytest.raises(error, match=message):
        register_python_op(**{"name": "Bad", "forward": np.tanh, "backward": np.add} | changes)
