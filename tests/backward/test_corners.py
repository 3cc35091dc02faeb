"""What differences cannot check: ties, kinks, threads and refusals."""

import numpy as np
import pytest

from onnxtrain.backward import gradients
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Builder
from onnxtrain.runtime import Session
from tests.support import normal


def compiled(function, x, threads=1):
    """A function from the seed to the output and the gradient of `x`."""
    g = Builder(26)
    source = g.input("x", x.dtype, x.shape)
    y = function(g, source)
    dy = g.like(y)
    (dx,) = gradients(g, [y], [dy], [source])
    session = Session.compile(g, {"x": source, "dy": dy}, {"y": y, "dx": dx}, threads=threads)
    return lambda seed: session.run({"x": x, "dy": np.full(y.shape, seed, x.dtype)})


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [
        (lambda g, x: g.Relu(x), [0, 1], [0, 1]),
        (lambda g, x: abs(x), [0, -1], [0, -1]),
        (lambda g, x: g.Max(x, 2), [2, 3], [0.5, 1]),
        (lambda g, x: g.Clip(x, 0, 6), [0, 6, 7], [1, 1, 0]),
        (lambda g, x: g.ReduceMax(x), [3, 1, 3], [0.5, 0, 0.5]),
        (lambda g, x: g.ReduceL2(x), [0, 0], [0, 0]),
        (lambda g, x: g.ReduceLogSumExp(x), [-np.inf, 1e4], [0, 1]),
        (lambda g, x: g.ScatterElements(x, [0], [2], reduction="max"), [2, 1], [0.5, 1]),
        (lambda g, x: g.Elu(x), [-1e30, 1e30], [0, 1]),
        (lambda g, x: g.Gelu(x), [-1e4, 1e4], [0, 1]),
        (lambda g, x: g.Gelu(x, approximate="tanh"), [-1e4, 1e4], [0, 1]),
    ],
)
def test_gradient_at_ties_kinks_and_extremes(function, x, expected):
    _, dx = compiled(function, np.float32(x))(1)
    np.testing.assert_allclose(dx, expected, atol=1e-6)


@pytest.mark.parametrize("rows", [8, 300, 30522])
def test_embedding_sums_repeated_and_negative_indices_on_two_threads(rows):
    indices = np.random.default_rng(0).integers(-8, 8, size=(16, 64))
    seed, expected = normal(16, 64, 64), np.zeros((rows, 64))
    np.add.at(expected, indices, seed)
    run = compiled(lambda g, x: g.Gather(x, indices), normal(rows, 64), threads=2)
    for _ in range(5):
        np.testing.assert_allclose(run(seed)[1], expected, atol=1e-3)


def test_scatter_nd_loses_no_update_on_two_threads():
    def add_rows(g, updates):
        zeros, indices = np.zeros((1, 64), np.float32), np.zeros((4096, 1), np.int64)
        return g.ScatterND(zeros, indices, updates, reduction="add")

    run = compiled(add_rows, np.ones((4096, 64), np.float32), threads=2)
    for _ in range(5):
        np.testing.assert_array_equal(run(1)[0], 4096)


@pytest.mark.parametrize(
    ("function", "shape", "reason"),
    [
        (lambda g, x: g.Det(x), (65, 65), "limited to 64"),
        (lambda g, x: g.DFT(x, 8, inverse=1, onesided=1), (1, 3, 2), "8 samples from 3 bins"),
        (lambda g, x: x + g.cast(g.cast(x, "float8_e4m3fn"), x.dtype), (2,), "8 bits or fewer"),
        (lambda g, x: x + g.cast(g.cast(x, "float8_e5m2"), x.dtype), (2,), "8 bits or fewer"),
        (lambda g, x: g.BitCast(g.BitwiseNot(g.BitCast(x, to=6)), to=1), (2,), "bits"),
    ],
)
def test_refusal_gives_its_reason(function, shape, reason):
    with pytest.raises(UnsupportedModelError, match=reason):
        compiled(function, normal(*shape))
