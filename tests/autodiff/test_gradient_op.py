import numpy as np
import pytest

from onnxtrain.autodiff import GradientOp
from tests.autodiff.oracles import (
    TARGET,
    WEIGHTS,
    X,
    assert_close,
    backward,
    differences,
    forward,
    names,
    network,
    network_with_loss,
    results,
)
from tests.support import parse

OF_SUM, OF_LOSS = backward(np.ones((5, 2))), backward(2 * (forward() - TARGET))


def test_each_final_with_each_input():
    op = GradientOp(["X", "z"], ["Y", "loss"], ["a", "b2", "c", "d2"])
    model = op.apply(network_with_loss())
    found = results(model, X=X, label=TARGET)
    expected = {"a": OF_SUM["X"], "b2": OF_SUM["z"], "c": OF_LOSS["X"], "d2": OF_LOSS["z"]}
    assert list(found) == ["Y", "loss", *expected]
    for name, gradient in expected.items():
        assert_close(found[name], gradient)
    assert "z" in {name for node in model.graph.node for name in node.output}


def test_lists_of_one_length_are_paired():
    model = GradientOp(["h", "W"], ["Y", "loss"], ["dh", "dW"]).apply(network_with_loss())
    found = results(model, X=X, label=TARGET)
    assert_close(found["dh"], OF_SUM["h"])
    assert_close(found["dW"], OF_LOSS["W"])


def test_between_intermediate_tensors():
    found = results(GradientOp("z", "h", "slope").apply(network()), X=X)
    z = X @ WEIGHTS["W"] + WEIGHTS["b"]
    assert_close(found["slope"], differences(lambda z: np.tanh(z).sum(), z))


def test_a_tensor_is_not_confused_with_an_equal_one():
    model = parse("g (float[3] x) => (float[3] y) { a = Exp(x) b = Exp(x) y = Mul(a, b) }")
    assert_close(results(GradientOp("a", "y", "da").apply(model), x=X[0])["da"], np.exp(X[0]))


@pytest.mark.parametrize(
    ("mode", "active"),
    [
        (None, ["train", "eval", "test"]),
        ("eval", ["eval"]),
        (["train", "test"], ["train", "test"]),
        ("!train", ["eval", "test"]),
        ({"!train", "!eval"}, ["test"]),
    ],
)
def test_modes(mode, active):
    op, model = GradientOp("X", "Y", "dX", mode), network()
    for now in ("train", "eval", "test"):
        applied = op.apply(model, now)
        assert applied is not model
        assert names(applied.graph.output) == (["Y", "dX"] if now in active else ["Y"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ((["X", "W"], "Y", "dX"), "give 2 gradients"),
        (("X", "Y", "dX", ["eval", "!train"]), "either modes to use or"),
        (("X", "Y", "Y"), "'Y' is already in use"),
        ((["X", "W"], "Y", ["d", "d"]), "'d' is already in use"),
        (("V", "h", "dV"), "do not vary smoothly"),
    ],
)
def test_bad_arguments(arguments, message):
    with pytest.raises(ValueError, match=message):
        GradientOp(*arguments).apply(network())
