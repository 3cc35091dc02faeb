"""Subgraphs and functions that use one name for several tensors."""

import pickle

import numpy as np
import pytest

from onnxtrain import LearningRateSGD, OrtRegressor
from tests.support import normal, parse, run

X, Y, W = np.abs(normal(6, 2)), normal(6, 1), normal(2, 1)
# True for X and false for -X, in any batch.
TEST = "low = ReduceMin<keepdims=0>(x) zero = Constant<value_float=0.0>() up = Greater(low, zero)"


def branches(then, otherwise, name="y"):
    return f"""{TEST} {name} = If<then_branch = a () => (float[N,1] r) {then},
        else_branch = b () => (float[N,1] r) {otherwise}>(up)"""


def model_of(nodes, suffix="", **weights):
    header = '<ir_version: 10, opset_import: ["": 18, "own": 1]>'
    return parse(f"{header} g (float[N,2] x) => (float[N,1] y) {{ {nodes} }} {suffix}", **weights)


def one_step(model, rows=X, **options):
    before, rule = model.SerializeToString(), LearningRateSGD(0.1, learning_rate="constant")
    estimator = OrtRegressor(model, learning_rate=rule, max_iter=1, **options).fit(rows, Y)
    assert model.SerializeToString() == before
    assert estimator.train_losses_[0] == pytest.approx(np.mean((run(model, rows)[0] - Y) ** 2) / 2)
    for each in (X, -X):
        (saved,) = run(estimator.get_trained_onnx(), each)
        np.testing.assert_allclose(pickle.loads(pickle.dumps(estimator)).predict(each), saved, 1e-5)
    return estimator


def stepped(weight, rows=X, factor=1):
    return weight - 0.1 * factor * rows.T @ (factor * rows @ weight - Y) / len(rows)


TWICE = "{ c = Constant<value_float=2.0>() r = Mul(h, c) }"
LOOP = """n = Constant<value_int=1>() y = Loop<body = b (int64 i, bool go, float[N,1] {0})
    => (bool on, float[N,1] r) {{ on = Identity(go) r = Add({0}, {0}) }}>(n, "", h)"""
FUNCTION = '<domain: "own", opset_import: ["": 18]> Twice (x) => (y) {{ {} }}'
# Each computes 2·x·W, with a function if it needs one.
CLASHES = {
    "constants of two types": (
        branches(TWICE, "{ c = Constant<value_ints=[-1, 1]>() r = Reshape(h, c) }"),
        "",
    ),
    "a constant and a result": (branches(TWICE, "{ c = Cast<to=7>(h) r = Cast<to=1>(c) }"), ""),
    "a branch's initializer and the weight": (
        branches("<float W = {2.0}> { r = Mul(h, W) }", "{ r = Neg(h) }"),
        "",
    ),
    "a branch's initializer and the input": (
        branches("<float x = {2.0}> { r = Mul(h, x) }", "{ r = Neg(h) }"),
        "",
    ),
    "a loop's state and the weight": (LOOP.format("W"), ""),
    "a loop's state and the input": (LOOP.format("x"), ""),
    "a function's constant and the weight": (
        "y = own.Twice(h)",
        FUNCTION.format("W = Constant<value_float=2.0>() y = Mul(x, W)"),
    ),
    "a function's branch and the weight": (
        "y = own.Twice(h)",
        FUNCTION.format(
            """yes = Constant<value=bool {1}>() y = If<
            then_branch = a () => (float[N,1] r) <float W = {2.0}> { r = Mul(x, W) },
            else_branch = b () => (float[N,1] r) { r = Neg(x) }>(yes)"""
        ),
    ),
}


@pytest.mark.parametrize("name", CLASHES)
def test_a_local_name_means_its_own_tensor(name):
    nodes, function = CLASHES[name]
    estimator = one_step(model_of(f"h = MatMul(x, W) {nodes}", function, W=W))
    assert list(estimator.trained_coef_) == ["W"]
    np.testing.assert_allclose(estimator.trained_coef_["W"], stepped(W, factor=2), rtol=1e-5)


def as_initializer(numbers):
    return f"<float[2,1] W = {{{numbers}}}> {{ r = MatMul(x, W) }}"


def as_constant(numbers):
    return f"{{ W = Constant<value=float[2,1] {{{numbers}}}>() r = MatMul(x, W) }}"


@pytest.mark.parametrize("stored", [as_initializer, as_constant])
@pytest.mark.parametrize("sign", [1, -1])
def test_sibling_weights_of_one_name_train_apart(stored, sign):
    estimator = one_step(model_of(branches(stored("1, 2"), stored("3, 4"))), sign * X)
    expected = {"W": np.float32([[1], [2]]), "W_1": np.float32([[3], [4]])}
    taken = "W" if sign > 0 else "W_1"
    expected[taken] = stepped(expected[taken], sign * X)
    for name, rows in (("W", X), ("W_1", -X)):
        np.testing.assert_allclose(estimator.trained_coef_[name], expected[name], rtol=1e-5)
        np.testing.assert_allclose(estimator.predict(rows), rows @ expected[name], rtol=1e-5)


def test_equal_sibling_weights_of_one_name_are_one_weight():
    estimator = one_step(model_of(branches(as_initializer("1, 2"), as_constant("1, 2"))))
    (saved,) = run(estimator.get_trained_onnx(), -X)
    np.testing.assert_allclose(saved, -X @ stepped(np.float32([[1], [2]])), rtol=1e-5)
