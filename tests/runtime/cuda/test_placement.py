"""Where onnxruntime's CUDA provider puts a step's nodes. `.ci/cuda` runs this without a GPU."""

import numpy as np
import pytest

from onnxtrain.graph import Builder
from onnxtrain.runtime import Device, Session, Stateful
from tests.runtime.cuda.networks import NETWORKS, NEWEST, fit
from tests.runtime.test_devices import FITS, X, mlp, need, placements  # noqa: F401


class FirstStepError(Exception):
    """Ends a fit whose graphs are ready, since the stand-in for CUDA computes nothing."""


@pytest.fixture
def on_host(placements, monkeypatch):  # noqa: F811
    """A function that starts a fit, and lists the operators that it has put on the host."""
    need("cuda")

    def stop(*arguments):
        raise FirstStepError

    def start(fitting, *arguments, **options):
        with pytest.raises(FirstStepError):
            fitting(*arguments, **options)
        return placements()

    monkeypatch.setattr(Stateful, "run", stop)
    return start


@pytest.mark.parametrize(
    ("name", "opset"),
    [(name, n) for name, (_, oldest) in NETWORKS.items() for n in range(oldest, NEWEST + 1)],
)
def test_a_file_of_any_opset(on_host, name, opset):
    assert on_host(fit, name, opset, device="cuda") == []


@pytest.mark.parametrize("opset", [17, NEWEST])
@pytest.mark.parametrize("name", ["mlp", "resnet", "encoder"])
def test_train_mode(on_host, name, opset):
    assert on_host(fit, name, opset, device="cuda", train_mode=True) == []


@pytest.mark.parametrize("name", ["mlp", "resnet", "encoder"])
def test_the_automatic_rate(on_host, name):
    assert on_host(fit, name, 17, device="cuda", learning_rate="auto") == []


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("case", FITS)
def test_each_loss_and_rule(on_host, case, dtype):
    y, options = FITS[case]
    assert on_host(mlp(y, device="cuda", dtype=dtype, **options).fit, X, y) == []


def test_a_node_on_the_host_is_noticed(placements):  # noqa: F811
    g = Builder()
    x = g.input("x", np.float32, [2, 2])
    Session.compile(g, {"x": x}, {"y": g.Det(x + 1)}, Device(need("cuda")))
    assert placements() == ["Det"]
