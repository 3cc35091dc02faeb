"""Which tensors train by default, where the way from a tensor to the data is not a plain one."""

import numpy as np
import pytest

from onnxtrain import OrtRegressor, inspect_model
from tests.support import normal, parse, run

TENSORS = {
    "w": normal(3, 3), "v": normal(3, 3, seed=1), "stack": normal(2, 3, 3),
    "gamma": normal(3), "beta": normal(3, seed=1), "state": np.zeros((4, 3), "f"),
    "epsilon": np.float32(1e-3), "first": [0], "second": [1], "two": 2,
}  # fmt: skip
LOOP = "Loop<body=g (int64 i, bool go, {}) => (bool on, {}) {{ on = Identity(go) {} }}>"
STEP = "p = MatMul(s, k) next = Tanh(p)"


def model(nodes, rows="N"):
    text = f"g (float[{rows}, 3] x) => (float[{rows}, 3] y) {{ {nodes} y = MatMul(h, last) }}"
    return parse(text, **TENSORS, last=normal(3, 3, seed=2))


CASES = {
    "read only for its shape": (
        "a = MatMul(x, v) s = Shape(a) z = ConstantOfShape(s) b = MatMul(x, w) h = Add(b, z)",
        {"w"},
    ),
    "made into a kernel by a Scan": (
        "z = Scan<num_scan_inputs=1, body=g (k) => (o) { o = MatMul(k, v) }>(stack)"
        " u = ReduceSum<keepdims=0>(z, first) h = MatMul(x, u)",
        {"stack", "v"},
    ),
    "chosen by an If": (
        "m = ReduceSum<keepdims=0>(x) c = Less(m, epsilon)"
        " k = If<then_branch=g () => (a) { a = Identity(w) },"
        " else_branch=g () => (b) { b = Transpose(v) }>(c) h = MatMul(x, k)",
        {"w", "v"},
    ),
    "a state from the second iteration on": (
        f'u, h = {LOOP.format("k, s", "k2, next", f"k2 = Identity(v) {STEP}")}(two, "", w, x)',
        {"w", "v"},
    ),
    "picked from a sequence": (
        "both = SequenceConstruct(w, v)"
        f' h = {LOOP.format("s", "next", f"k = SequenceAt(both, i) {STEP}")}(two, "", x)',
        {"w", "v"},
    ),
    "a learned first state": (
        "rows = Shape(x) h0 = Expand(beta, rows)"
        f' h = {LOOP.format("s", "next", "a = Add(s, x) next = MatMul(a, w)")}(two, "", h0)',
        {"w", "beta"},
    ),
    "a normalization ahead of the first kernel": (
        "m = ReduceMean(x, second) c = Sub(x, m) q = Mul(c, c) var = ReduceMean(q, second)"
        " e = Add(var, epsilon) d = Sqrt(e) u = Div(c, d) s = Mul(u, gamma) h = Add(s, beta)",
        {"gamma", "beta"},
    ),
    "a scaler behind a magnitude": (
        "q = Mul(x, x) e = Add(q, epsilon) d = Sqrt(e) s = Mul(d, gamma) h = Add(s, beta)",
        set(),
    ),
}


@pytest.mark.parametrize(("nodes", "names"), CASES.values(), ids=CASES)
def test_the_weights_are_found_and_move(nodes, names):
    trainer = OrtRegressor(model(nodes), learning_rate=0.01, max_iter=1, batch_size=1)
    trainer.fit(normal(20, 3), normal(20, 3, seed=1))
    assert set(trainer.trained_coef_) == {*names, "last"}
    assert all((trainer.trained_coef_[name] != TENSORS[name]).any() for name in names)


def test_weights_in_a_sequence_state_are_refused_and_not_frozen():
    loop = LOOP.format("ks, s", "same, next", f"same = Identity(ks) k = SequenceAt(ks, i) {STEP}")
    report = inspect_model(model(f'q = SequenceConstruct(w, v) u, h = {loop}(two, "", q, x)'))
    assert {"w", "v"} <= set(report.trained)
    assert report.blocking


@pytest.mark.parametrize("use", ["Mul(a, state)", "Add(a, state)", "Gemm(state, v, a)"])
def test_the_zero_state_of_a_fixed_batch_leaves_the_rows_alike(use):
    fixed = model(f"a = MatMul(x, w) b = {use} h = Add(a, b)", rows=4)
    trainer = OrtRegressor(fixed, learning_rate=0.01, max_iter=2)
    trainer.fit(normal(8, 3), normal(8, 3, seed=1))
    (outputs,) = run(trainer.get_trained_onnx(), np.ones((4, 3), "f"))
    np.testing.assert_allclose(outputs, outputs[[0, 0, 0, 0]], atol=1e-6)


def test_automatic_steps_for_a_kernel_that_first_reads_a_constant():
    recurrent = model("rows = Shape(x) z = ConstantOfShape(rows) h = Gemm(z, v, x)")
    trainer = OrtRegressor(recurrent, max_iter=5).fit(normal(8, 3), normal(8, 3, seed=1))
    assert trainer.train_losses_[-1] < trainer.train_losses_[0]
