"""Points where an infinite derivative meets a zero one."""

import numpy as np
import pytest

from onnxtrain.backward import gradients
from onnxtrain.graph import Builder, ops_behind
from onnxtrain.graph.finite import fragile_ops
from onnxtrain.runtime import Session
from tests.support import require_extra

INF = np.inf


def slopes(function, x, order=1):
    """The gradient of the sum of a function's results, taken `order` times."""
    g, x = Builder(), np.float32(x)
    source = g.input("x", x.dtype, x.shape)
    y = function(g, source)
    for _ in range(order):
        (y,) = gradients(g, [y], [g.full_like(y, 1)], [source])
    return Session.compile(g, {"x": source}, {"dx": y}).run({"x": x})[0]


def deviation(g, x):
    return g.Sqrt(g.ReduceMean((x - g.ReduceMean(x, [1])) ** 2, [1]))


def reshaped_where(g, x, y):
    return g.Where(g.reshape(x > 0, [-1, 1]), g.reshape(y, [-1, 1]), 0)


def first_row(g, x):
    return g.Gather(x, 0)


# The expected values are the derivatives by hand, and 0 where the whole function is flat.
CASES = {
    "sqrt of relu": (lambda g, x: g.Sqrt(g.Relu(x)), [-1, 0, 4], [0, 0, 0.25]),
    "root of relu": (lambda g, x: g.Relu(x) ** 0.25, [-1, 0, 1], [0, 0, 0.25]),
    "roots of relu": (lambda g, x: g.Relu(x) ** [0.5, 1, 0.5], [-1, -1, 4], [0, 0, 0.25]),
    "signed root": (lambda g, x: g.Sign(x) * g.Sqrt(abs(x)), [-4, 0], [0.25, 0]),
    "deviation": (deviation, [[3, 3], [0, 2]], [[0, 0], [-0.5, 0.5]]),
    "distance": (lambda g, x: g.Sqrt(g.sum(x * x, [1])), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "norm": (lambda g, x: g.ReduceL2(x, [1]), [[0, 0], [3, 4]], [[0, 0], [0.6, 0.8]]),
    "unit": (lambda g, x: g.LpNormalization(g.Relu(x)), [[-1, -1]], [[0, 0]]),
    "pool": (lambda g, x: g.LpPool(x, kernel_shape=[2], p=3), [[[0, 0]]], [[[0, 0]]]),
    "global pool": (lambda g, x: g.GlobalLpPool(x), [[[0, 0]]], [[[0, 0]]]),
    "acos": (lambda g, x: g.Acos(g.Clip(x, -1, 1)), [-2, 0, 2], [0, -1, 0]),
    "asin": (lambda g, x: g.Asin(g.Tanh(x)), [0, 50], [1, 0]),
    "acosh": (lambda g, x: g.Acosh(g.Max(x, 1)), [0, 1.25], [0, 4 / 3]),
    "clamped log": (lambda g, x: g.Max(g.Log(g.Relu(x)), -100), [-1, 2], [0, 0.5]),
    "clipped log": (lambda g, x: g.Clip(g.Log(x), -100, 100), [0, 2], [0, 0.5]),
    "clipped atanh": (lambda g, x: g.Clip(g.Atanh(x), -5, 5), [1, 0], [0, 1]),
    "clamped quotient": (lambda g, x: g.Min(2 / g.Relu(x), 5), [-1, 2], [0, -0.5]),
    "clamped log sum": (lambda g, x: g.Max(g.ReduceLogSum(x, [1]), -9), [[0], [2]], [[0], [0.5]]),
    "exp of log": (lambda g, x: g.Exp(3 * g.Log(g.Relu(x))), [-1, 2], [0, 12]),
    "spelled sigmoid": (lambda g, x: g.Reciprocal(1 + g.Exp(-x)), [-200, 0], [0, 0.25]),
    "spelled mish": (lambda g, x: x * g.Tanh(g.Log(1 + g.Exp(x))), [200], [1]),
    "spelled sech": (lambda g, x: 1 / g.Cosh(x), [200, 0], [0, 0]),
    "where log": (lambda g, x: reshaped_where(g, x, g.Log(x)), [-1, 0, 2], [0, 0, 0.5]),
    "where div": (lambda g, x: reshaped_where(g, x, 1 / x), [0, 2], [0, -0.25]),
    "where entropy": (lambda g, x: reshaped_where(g, x, x * g.Log(x)), [-1, 0, 1], [0, 0, 1]),
    "where tanh": (lambda g, x: g.Where(x > 0, g.Tanh(g.Log(x)), 0), [-1, 0, 1], [0, 0, 1]),
    "where square": (lambda g, x: g.Where(x > 0, g.Sqrt(x) ** 2, 0), [-1, 4], [0, 1]),
    "where max": (lambda g, x: g.Where(x > 0, g.Max(g.Sqrt(x), 1), 0), [-1, 4], [0, 0.25]),
    "left out": (lambda g, x: first_row(g, g.Sqrt(x)), [4, -1], [0.25, 0]),
    "masked sum": (
        lambda g, x: first_row(g, g.ReduceLogSumExp(g.Add(x, [[0], [-INF]]), [1])),
        [[1, 1], [1, 1]],
        [[0.5, 0.5], [0, 0]],
    ),
    "masked scale": (lambda g, x: g.Exp(x * g.Add(x, [0, -INF])), [1, 1], [2 * np.e, 0]),
}


@pytest.mark.parametrize("name", CASES)
def test_zero_times_infinity_is_zero(name):
    function, x, expected = CASES[name]
    np.testing.assert_allclose(slopes(function, x), expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize(
    ("function", "x", "expected"),
    [(lambda g, x: g.Sqrt(x), [-1], [np.nan]), (lambda g, x: g.Log(x), [0], [INF])],
)
def test_a_result_that_is_used_and_not_finite_is_not_hidden(function, x, expected):
    np.testing.assert_array_equal(slopes(function, x), expected)


def test_a_guard_keeps_the_second_derivative_where_the_first_is_zero():
    np.testing.assert_allclose(slopes(lambda g, x: g.Log(x) ** 2, [1], order=2), [2])


def test_a_spelled_out_normalization_needs_no_guard():
    g = Builder()
    x, scale = g.input("x", np.float32, [4, 3]), g.input("scale", np.float32, [3])
    centred = x - g.ReduceMean(x, [1])
    y = g.Tanh(centred / g.Sqrt(g.ReduceMean(centred**2, [1]) + 1e-5) * scale)
    found = gradients(g, [y], [g.like(y)], [x, scale])
    assert not list(fragile_ops(ops_behind([y])))
    assert "Where" not in {op.kind for op in ops_behind(found)}


@pytest.mark.slow
def test_pytorch_agrees_where_it_is_finite():
    require_extra("torch")
    import torch

    twins = {
        "sqrt of relu": lambda x: x.relu().sqrt(),
        "root of relu": lambda x: x.relu() ** 0.25,
        "deviation": lambda x: x.std(1, correction=0),
        "norm": lambda x: x.norm(dim=1),
        "acos": lambda x: x.clamp(-1, 1).acos(),
        "acosh": lambda x: x.clamp(min=1).acosh(),
        "clamped log": lambda x: x.relu().log().clamp(min=-100),
    }
    for name, twin in twins.items():
        function, point, _ = CASES[name]
        x = torch.tensor(point, dtype=torch.float32, requires_grad=True)
        twin(x).sum().backward()
        np.testing.assert_allclose(slopes(function, point), x.grad, 1e-5, 1e-7, err_msg=name)
