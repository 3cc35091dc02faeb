"""Separate forward and backward passes, against derivatives worked out on paper."""

import re
import runpy
from pathlib import Path

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from scipy.special import expit
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression

from onnxtrain import UnsupportedModelError
from onnxtrain.autodiff import OrtGradientForwardBackward
from onnxtrain.autodiff import forward_backward as module
from onnxtrain.graph import to_model
from onnxtrain.utils import numpy_to_ort_value
from tests.support import normal, parse, run

X, U, V, B, DY = normal(5, 3), normal(3, 4), normal(4, 2), normal(2), normal(5, 2)
MLP = """g (float[N,3] X) => (float[N,2] Y) {
    a = MatMul(X, u)  h = Tanh(a)  p = MatMul(h, v)  z = Add(p, b)  Y = Sigmoid(z) }"""


def mlp(opset=21):
    return parse(MLP, opset, u=U, v=V, b=B)


def by_hand(x, dy, dh=0):
    h = np.tanh(x @ U)
    y = expit(h @ V + B)
    dz = dy * y * (1 - y)
    return y, {"u": x.T @ ((dz @ V.T + dh) * (1 - h * h)), "v": h.T @ dz, "b": dz.sum(0)}


def assert_gradients(found, expected):
    assert found.keys() == expected.keys()
    for name, value in found.items():
        assert_allclose(value.numpy(), expected[name], atol=1e-5)


@pytest.mark.parametrize("opset", [9, 21])
def test_gradients_for_any_number_of_rows(opset):
    network = OrtGradientForwardBackward(mlp(opset))
    for rows in (5, 1, 5):
        y, slopes = by_hand(X[:rows], DY[:rows])
        (found,) = network.forward(numpy_to_ort_value(X[:rows]), training=True)
        assert_allclose(found.numpy(), y, atol=1e-6)
        assert_gradients(network.backward(DY[:rows]), slopes)


def test_several_outputs_and_chosen_weights():
    network = OrtGradientForwardBackward(mlp(), ["u", "b"], outputs=["h", "Y"])
    dh = normal(5, 4)
    network.forward(X, training=True)
    slopes = by_hand(X, DY, dh)[1]
    assert_gradients(network.backward(dh, DY), {"u": slopes["u"], "b": slopes["b"]})


def test_what_the_caller_does_in_between_leaves_the_gradient_alone():
    network, x = OrtGradientForwardBackward(mlp()), X.copy()
    (y,) = network.forward(x, training=True)
    x[:] = 0
    y.update_inplace(np.zeros_like(DY))
    network.forward(2 * X)
    assert_gradients(network.backward(DY), by_hand(X, DY)[1])


def test_the_forward_pass_is_not_repeated(monkeypatch):
    graphs, compile_ = [], module.Session.compile

    def record(g, inputs, outputs, *rest, **options):
        graphs.append([node.op_type for node in to_model(g, inputs, outputs).graph.node])
        return compile_(g, inputs, outputs, *rest, **options)

    monkeypatch.setattr(module.Session, "compile", record)
    network = OrtGradientForwardBackward(mlp())
    for _ in range(2):
        network.forward(X, training=True)
        network.backward(DY)
    _, backward = graphs
    assert not {"Tanh", "Sigmoid"} & set(backward)
    assert backward.count("MatMul") + backward.count("Gemm") == 3


def test_backward_sees_the_random_numbers_of_forward():
    text = "g (float[N,3] X) => (float[N,3] Y) { r = RandomUniformLike(X)  Y = Mul(r, w) }"
    network = OrtGradientForwardBackward(parse(text, w=np.ones(3, np.float32)), "w")
    network.forward(X)
    (noise,) = network.forward(X, training=True)
    assert_gradients(network.backward(X), {"w": (noise.numpy() * X).sum(0)})


def test_a_skl2onnx_classifier_is_trained_in_its_attributes():
    classifier = LogisticRegression().fit(X, [0, 1, 1, 0, 1])
    model = to_onnx(classifier, X)
    before = model.SerializeToString()
    network = OrtGradientForwardBackward(model, "*.intercepts")
    (p,) = network.forward(X, training=True)
    assert_allclose(p.numpy(), classifier.predict_proba(X), atol=1e-6)
    ((name, slope),) = network.backward(DY).items()
    assert_allclose(slope.numpy(), (DY[:, 1] - DY[:, 0]) @ p.numpy().prod(1), atol=1e-5)

    network.weights[name] = numpy_to_ort_value(np.float32([2]))
    trained = network.get_trained_onnx()
    expected = expit(X @ classifier.coef_[0] + 2)
    assert_allclose([row[1] for row in run(trained, X)[1]], expected, atol=1e-6)
    assert trained.graph.output == model.graph.output
    assert model.SerializeToString() == before


def test_misuse():
    network = OrtGradientForwardBackward(mlp())
    with pytest.raises(ValueError, match=r"Input 'X' must have shape \[None, 3\]"):
        network.forward(X.T)
    with pytest.raises(ValueError, match=r"for each of \['X'\]"):
        network.forward(X, X)
    network.forward(X, training=True)
    with pytest.raises(ValueError, match=r"gradient of 'Y' must have shape \[5, 2\]"):
        network.backward(DY[:1])
    network.backward(DY)
    with pytest.raises(RuntimeError, match="its own forward"):
        network.backward(DY)
    with pytest.raises(UnsupportedModelError, match=r"\['v'\]"):
        OrtGradientForwardBackward(mlp(), ["u", "v"], outputs="h").forward(X)


def test_the_example_finds_its_quantile(capsys):
    example = runpy.run_path(str(Path(__file__).parents[2] / "examples" / "own_loop.py"))
    assert isinstance(example["main"](), onnx.ModelProto)
    printed = capsys.readouterr().out
    assert 88 < float(re.search(r"([\d.]+)% of the targets", printed)[1]) < 92
    # The true quantile has a loss of 0.053, and the best constant one of 0.11.
    assert float(re.findall(r"loss ([\d.]+)", printed)[-1]) < 0.06


def test_weights_can_be_assigned_but_not_added():
    network = OrtGradientForwardBackward(mlp(), "b")
    network.weights["b"] = np.zeros(2)
    assert_allclose(run(network.get_trained_onnx(), X)[0], expit(np.tanh(X @ U) @ V), atol=1e-6)
    network.weights["u"] = np.zeros_like(U)
    with pytest.raises(ValueError, match=r"\['u'\] were added or removed"):
        network.forward(X)


@pytest.mark.slow
def test_parameters_that_the_exporter_merged_get_their_own_gradients():
    torch = pytest.importorskip("torch")
    pytest.importorskip("onnxscript")
    layers = torch.nn.Sequential(torch.nn.LayerNorm(3), torch.nn.Tanh(), torch.nn.LayerNorm(3))
    x = torch.from_numpy(X)
    exported = torch.onnx.export(layers.eval(), (x,), verbose=False).model_proto
    network = OrtGradientForwardBackward(exported)
    network.forward(X, training=True)
    layers(x).backward(x)
    expected = {name: parameter.grad for name, parameter in layers.named_parameters()}
    assert_gradients(network.backward(X), expected)
