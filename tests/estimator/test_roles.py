"""Which tensors train by default, where the way from a tensor to the data is not a plain one."""

import functools
import pickle
import re
import warnings

import numpy as np
import pytest

from onnxtrain import LearningRateSGD, OrtRegressor, UnsupportedModelError, inspect_model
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


HEADER = '<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1, "own": 1]>'
OTHERS = {
    "filters": normal(3, 1, 3), "cube": [-1, 1, 3], "flat": [-1, 3], "zeros": np.zeros(3, "f"),
    "ones": np.ones(3, "f"), "integers": np.arange(9, dtype=np.int8).reshape(3, 3),
    "mask": np.float32([0, -np.inf, 0]), "powers": np.float32([1, 2, 3]), "last": normal(3, 3),
    "spreading": normal(1, 3, 3), "pads": [2, 2],
}  # fmt: skip
LITERAL = "Constant<value = float[3, 3] {{{}, 0.2, 0.3, 0.4, 0.5, 0.6, 0.7, 0.8, 0.9}}>()"
LOCAL = (
    f'<domain: "own", opset_import: ["": 21]> Dense (a) => (b) {{ k = {LITERAL.format(0.1)}'
    " t = Transpose(k) b = MatMul(a, t) }"
)


def ending_in_last(nodes):
    text = f"g (float[N, 3] x) => (float[N, 3] y) {{ {nodes} y = MatMul(h, last) }}"
    return parse(HEADER + text + LOCAL, **TENSORS, **OTHERS)


def fit_and_listen(model, selection=None):
    trainer = OrtRegressor(model, selection, learning_rate=0.01, max_iter=1)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            trainer.partial_fit(normal(8, 3), normal(8, 3, seed=1))
    return set(trainer.trained_coef_), [str(warning.message) for warning in caught]


UNKNOWN = (
    "c = Reshape(x, cube) f = com.microsoft.ConvTransposeWithDynamicPads(c, spreading, pads, zeros)"
    " r = Reshape(f, flat) h = Add(r, beta)"
)
LEFT_OUT = {
    "a convolution of another domain": (
        UNKNOWN,
        "zeros, spreading: onnxtrain does not know com.microsoft::ConvTr.*\n  - beta: it follows",
    ),
    "a token for missing values": ("m = Less(x, epsilon) h = Where(m, beta, x)", "beta: .* Where"),
    "a sum of three": ("h = Sum(x, x, beta)", "beta: .* Sum"),
    "a weight that is also a limit": (
        "a = Gemm(x, last, beta) h = Max(a, beta)",
        "beta: it is a setting of Max.*though Gemm",
    ),
    "a local function": ("h = own.Dense(x)", "Dense/k: it is inside a local function"),
    "integers": (
        "k = DequantizeLinear(integers, epsilon) h = MatMul(x, k)",
        "integers: it is quantized",
    ),
}


@pytest.mark.parametrize(("nodes", "line"), LEFT_OUT.values(), ids=LEFT_OUT)
def test_a_weight_that_we_leave_out_gives_one_warning(nodes, line):
    trained, (message,) = fit_and_listen(ending_in_last(nodes))
    assert trained == {"last"}
    assert re.search(f"look like weights:\n  - {line}", message), message


def test_weights_of_one_name_in_two_branches_are_not_left_out():
    one, other = (f"g () => (o) {{ k = {LITERAL.format(n)} o = MatMul(x, k) }}" for n in (0.1, 1.1))
    condition = "m = ReduceSum<keepdims=0>(x) c = Less(m, epsilon)"
    branching = ending_in_last(f"{condition} h = If<then_branch={one}, else_branch={other}>(c)")
    assert fit_and_listen(branching) == ({"k", "k_1", "last"}, [])


def test_a_choice_gives_a_warning_only_for_what_it_covers():
    ahead = ending_in_last(UNKNOWN)
    assert fit_and_listen(ahead, "*") == fit_and_listen(ahead, 1) == ({"last"}, [])
    between = ending_in_last("a = MatMul(x, w) h = Sum(a, a, beta)")
    assert "weights_to_train=2 leaves out" in fit_and_listen(between, 2)[1][0]
    assert fit_and_listen(between, ["*", "beta"]) == ({"w", "beta", "last"}, [])
    with pytest.raises(UnsupportedModelError, match="'Dense/k' cannot be trained: it is inside"):
        inspect_model(ending_in_last("h = own.Dense(x)"), "Dense/k")


def test_settings_masks_and_statistics_give_no_warning():
    nodes = (
        "s = Mul(x, gamma) n = BatchNormalization(s, ones, zeros, beta, powers)"
        " c = Clip(n, epsilon) p = Pow(c, powers) m = Less(p, gamma) u = Where(m, mask, p)"
        " a = Add(u, mask) h = Max(a, beta)"
    )
    assert fit_and_listen(ending_in_last(nodes)) == ({"ones", "zeros", "last"}, [])


@pytest.mark.parametrize(
    ("nodes", "weights"),
    [
        ("h = com.microsoft.FusedMatMul<transB=1>(x, w)", {"w"}),
        ("a = MatMul(x, w) h = com.microsoft.BiasGelu(a, beta)", {"w", "beta"}),
        (
            'c = Reshape(x, cube) f = com.microsoft.FusedConv<activation="Relu">(c, filters, zeros)'
            " r = Reshape(f, flat) h = Add(r, beta)",
            {"filters", "zeros", "beta"},
        ),
    ],
)
def test_the_weights_of_fused_nodes_train(nodes, weights):
    assert fit_and_listen(ending_in_last(nodes)) == (weights | {"last"}, [])


def assert_one_step_follows_the_file(make, weights, X, y, trained):
    """Compare a step of SGD with central differences of the file's loss on plain onnxruntime."""
    rule = LearningRateSGD(0.1, learning_rate="constant")
    trainer = OrtRegressor(make(**weights), learning_rate=rule, max_iter=1, batch_size=len(X))
    found = trainer.fit(X, y).trained_coef_
    assert set(found) == trained

    def loss(step):
        moved = {name: w + step * (found.get(name, w) - w) for name, w in weights.items()}
        return 0.5 * ((run(make(**moved), X)[0] - y) ** 2).sum() / len(X)

    squares = sum(((found[name] - weights[name]) ** 2).sum() for name in found)
    assert (loss(1e-4) - loss(-1e-4)) / 2e-4 == pytest.approx(-squares / 0.1, rel=1e-5)


def with_token(rows="N", **weights):
    expand = "n = Shape<end=1>(x) s = Concat<axis=0>(n, rest) t = Expand(token, s)"
    text = f"""g (double[{rows}, 2, 3] x) => (double[{rows}, 1] y) <int64[2] rest = {{1, 1}}> {{
        {expand if rows == "N" else "t = Identity(token)"}
        c = Concat<axis=1>(t, x) p = Add(c, positions) f = Flatten(p) y = MatMul(f, w) }}"""
    others = {"positions": normal(3, 3, dtype=float), "w": normal(9, 1, dtype=float)}
    return parse(text, **others | weights)


def test_a_token_that_is_concatenated_to_the_input_trains():
    shapes = {"token": (1, 1, 3), "positions": (3, 3), "w": (9, 1)}
    weights = {name: normal(*shape, dtype=float) for name, shape in shapes.items()}
    X, y = normal(8, 2, 3, dtype=float), normal(8, 1, dtype=float)
    assert_one_step_follows_the_file(with_token, weights, X, y, set(weights))


@pytest.mark.parametrize(
    ("rows", "token", "reason"),
    [("N", np.zeros((1, 1, 3)), "all zero"), (4, np.tile([0.1, 0.2, 0.3], (4, 1, 1)), "each row")],
)
def test_a_token_in_doubt_gives_a_warning(rows, token, reason):
    trainer = OrtRegressor(with_token(rows, token=token), learning_rate=0.01, max_iter=1)
    with pytest.warns(UserWarning, match=f"token: .*{reason}"):
        trainer.fit(normal(8, 2, 3), normal(8, 1))
    assert "token" not in trainer.trained_coef_


def test_a_token_that_is_drawn_afresh_still_trains():
    model = with_token(token=normal(1, 1, 3, dtype=float))
    trainer = OrtRegressor(model, learning_rate=0.01, max_iter=1, reinitialize=True)
    assert "token" in trainer.fit(normal(8, 2, 3), normal(8, 1)).trained_coef_


def test_a_filler_that_is_concatenated_to_the_input_does_not_train():
    assert set(inspect_model(with_token(token=np.ones((1, 1, 3)))).trained) == {"w"}


@pytest.mark.parametrize(
    ("product", "number", "trained"),
    [
        ("MatMul(x, w)", np.array(1e-5), {"w"}),
        ("MatMul(x, w)", np.array([np.finfo("f").eps], float), {"w"}),
        ("Gemm(x, w, b)", np.array(0.5), {"w", "b"}),
        ("MatMul(x, w)", np.array(0.0), {"w", "number"}),
        ("MatMul(x, w)", np.array([3.7e-9]), {"w", "number"}),
    ],
)
def test_an_epsilon_after_a_product_of_one_column_is_no_bias(product, number, trained):
    text = f"g (double[N, 3] x) => (double[N, 1] y) {{ p = {product} y = Add(p, number) }}"
    weights = {"w": normal(3, 1, dtype=float), "b": np.ones(1), "number": number}
    X, y = normal(8, 3, dtype=float), normal(8, 1, dtype=float)
    assert_one_step_follows_the_file(functools.partial(parse, text), weights, X, y, trained)


def test_the_report_lists_shared_and_untied_weights():
    table = normal(5, 3)
    tied = parse(
        """<ir_version: 10, opset_import: ["": 21], producer_name: "pytorch">
        g (int64[N] ids) => (float[N, 5] y) {
            second = Identity(first)
            e = Gather(table, ids)
            [once] a = Gemm(e, w, first)
            [again] b = Gemm(a, w, second)
            y = MatMul(b, decoder)
        }""",
        table=table, decoder=table.T, w=normal(3, 3), first=np.zeros(3, "f"),
    )  # fmt: skip
    report = inspect_model(tied)
    assert report.shared == {"w": ["Gemm node 'once'", "Gemm node 'again'"]}
    assert report.untied == {
        "second": "a copy of first, with which the exporter merged it",
        "decoder": "the transpose of table",
    }
    assert "Shared\n  w: read by Gemm node 'once', Gemm node 'again'\n\nUntied\n" in str(report)

    del vars(report)["shared"], vars(report)["untied"]  # As release 0.1.0 pickled it.
    assert "Shared" not in str(pickle.loads(pickle.dumps(report)))
