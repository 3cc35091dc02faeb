"""A small network with gradients worked out in NumPy, and other things to compare with."""

import numpy as np
import onnx
from onnxruntime.capi import _pybind_state as native

from tests.support import normal, parse, run

TRAINING_BUILD = hasattr(native, "GradientGraphBuilder")

X, TARGET = normal(5, 3), normal(5, 2, seed=1)
WEIGHTS = {"W": normal(3, 4), "b": normal(4), "V": normal(4, 2)}
_LAYERS = "p = MatMul(X, W) z = Add(p, b) h = Tanh(z) Y = MatMul(h, V)"


def network(opset=21, ir_version=None):
    return parse(
        f"g (float[N,3] X) => (float[N,2] Y) {{ {_LAYERS} }}", opset, ir_version, **WEIGHTS
    )


def network_with_loss():
    text = f"""g (float[N,3] X, float[N,2] label) => (float[N,2] Y, float loss) {{
        {_LAYERS} d = Sub(Y, label) s = Mul(d, d) loss = ReduceSum<keepdims=0>(s)
    }}"""
    return parse(text, **WEIGHTS)


def forward(x=X, **changed):
    w = WEIGHTS | changed
    return np.tanh(x @ w["W"] + w["b"]) @ w["V"]


def backward(dy, x=X, **changed):
    """The gradient of each of the network's tensors."""
    w = WEIGHTS | changed
    h = np.tanh(x @ w["W"] + w["b"])
    dh = dy @ w["V"].T
    dz = dh * (1 - h * h)
    return {"X": dz @ w["W"].T, "W": x.T @ dz, "b": dz.sum(0), "V": h.T @ dy, "h": dh, "z": dz}


def differences(function, x, step=1e-6):
    """The gradient of a scalar function, by central differences in float64."""
    steps = np.eye(x.size).reshape(-1, *x.shape) * step
    return np.reshape([function(x + s) - function(x - s) for s in steps], x.shape) / (2 * step)


def names(values):
    return [value.name for value in values]


def results(model, **feeds):
    """The outputs by name, of a model that must pass ONNX's checker."""
    onnx.checker.check_model(model, full_check=True)
    return dict(zip(names(model.graph.output), run(model, **feeds), strict=True))


def assert_close(actual, expected, tolerance=1e-5):
    assert np.shape(actual) == np.shape(expected)
    np.testing.assert_allclose(actual, expected, rtol=tolerance, atol=tolerance)


def assert_gradients(found, expected, wrt):
    assert [name for name in found if name.endswith("_grad")] == [f"{x}_grad" for x in wrt]
    for name in wrt:
        assert_close(found[f"{name}_grad"], expected[name])
