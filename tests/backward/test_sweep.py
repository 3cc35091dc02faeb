import numpy as np
import pytest

from onnxtrain.backward import gradients
from onnxtrain.backward.registry import DECOMPOSITIONS, RULES, Rule
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Builder, control, to_model, trace
from onnxtrain.graph.importer.trace import declared_inputs, read_model
from tests.backward.blocking import blocking_ops
from tests.support import normal, parse, run

QUANTIZER = {"scale": np.float32(0.1), "zero": np.int8(0)}


def traced(nodes, **constants):
    """The builder, the inputs x and w, and the output y."""
    g = Builder()
    text = f"g (float[3, 2] x, float[2] w) => (y) {{ {nodes} }}"
    model = read_model(parse(text, **constants))
    inputs = declared_inputs(g, model)
    return g, inputs, trace(g, model, inputs)["y"]


def blockers(nodes, **constants):
    g, inputs, y = traced(nodes, **constants)
    return blocking_ops(g, [y], [inputs["w"]])


def kinds(blocking):
    return sorted(node.split()[0] for node in blocking)


def test_one_error_lists_every_blocking_node_and_the_ways_out():
    g, inputs, y = traced("a = my.First(w) b = my.Second(a) c = my.Third(w) y = Add(b, c)")
    with pytest.raises(UnsupportedModelError) as caught:
        gradients(g, [y], [g.like(y)], [inputs["w"]])
    for part in ("First node that computes 'a'", "Second", "Third", "freeze", "register a rule"):
        assert part in str(caught.value)


def test_blocking_nodes_are_listed_from_inside_subgraphs():
    blocking = blockers(
        """a = my.Outer(w) m = ReduceSum<keepdims=0>(x) go = Greater(m, m)
        y = Scan<num_scan_inputs=1, body=g (row) => (out) {
            out = If<then_branch=g () => (b) { b = my.Then(a) },
                     else_branch=g () => (c) { c = my.Else(row, w) }>(go) }>(x)"""
    )
    assert kinds(blocking) == ["my::Else", "my::Outer", "my::Then"]


@pytest.mark.parametrize(
    "nodes",
    [
        "q = QuantizeLinear(x, scale, zero) h = DequantizeLinear(q, scale, zero) y = Mul(h, w)",
        """y = Scan<num_scan_inputs=1, body=g (row) => (out) { q = QuantizeLinear(row, scale, zero)
            h = DequantizeLinear(q, scale, zero) out = Mul(h, w) }>(x)""",
        """a, b = Scan<num_scan_inputs=1, body=g (row) => (p, q) {
            p = Mul(row, w) q = Neg(row) }>(x)
        c = QuantizeLinear(b, scale, zero) d = DequantizeLinear(c, scale, zero) y = Add(a, d)""",
        """unused, y = Scan<num_scan_inputs=1, body=g (s, row) => (next, out) {
            q = QuantizeLinear(s, scale, zero) next = DequantizeLinear(q, scale, zero)
            out = Mul(row, w) }>(w, x)""",
    ],
    ids=["ahead", "ahead in a body", "after a flat result", "in an unused state"],
)
def test_a_node_off_the_gradients_path_blocks_nothing(nodes):
    g, inputs, y = traced(nodes, **QUANTIZER)
    (dw,) = gradients(g, [y], [g.full_like(y, 1)], [inputs["w"]])
    x = np.float32([[1, 2], [3, 4], [5, 6]])
    np.testing.assert_allclose(run(to_model(g, inputs, {"dw": dw}), x, x[0])[0], [9, 12], 1e-6)


@pytest.mark.parametrize(
    ("nodes", "expected"),
    [
        ("q = QuantizeLinear(w, scale, zero) y = DequantizeLinear(q, scale, zero)", [1, 1]),
        (
            "q = QuantizeLinear(w, scale, zero) t = Transpose(q) f = Cast<to=1>(t) y = Add(f, w)",
            [11, 11],
        ),
        (
            """q = Scan<num_scan_inputs=1, body=g (row) => (out) {
                p = Mul(row, w) out = QuantizeLinear(p, scale, zero) }>(x)
            y = Cast<to=1>(q)""",
            [90, 120],
        ),
        (
            """q = QuantizeLinear(w, scale, zero)
            y = Scan<num_scan_inputs=1, body=g (row) => (out) {
                f = Cast<to=1>(q) out = Mul(row, f) }>(x)""",
            [90, 120],
        ),
    ],
    ids=["pair", "cast", "out of a body", "into a body"],
)
def test_the_gradient_passes_straight_through_quantization(nodes, expected):
    g, inputs, y = traced(nodes, **QUANTIZER)
    (dw,) = gradients(g, [y], [g.full_like(y, 1)], [inputs["w"]])
    x = np.float32([[1, 2], [3, 4], [5, 6]])
    np.testing.assert_allclose(run(to_model(g, inputs, {"dw": dw}), x, x[0])[0], expected, 1e-6)


def test_a_random_draw_that_the_backward_pass_would_repeat_is_refused():
    blocking = blockers(
        """y = Scan<num_scan_inputs=1, body=g (row) => (out) {
            noise = RandomNormalLike(row) out = Mul(noise, w) }>(x)"""
    )
    assert kinds(blocking) == ["RandomNormalLike"]


def test_a_sequence_that_cannot_be_traced_is_refused():
    blocking = blockers(
        """s = SequenceConstruct(w, x) flat = ReduceSum<keepdims=0>(x) i = Cast<to=7>(flat)
        y = SequenceAt(s, i)"""
    )
    assert kinds(blocking) == ["SequenceAt", "SequenceConstruct"]


def test_a_decomposition_of_only_the_first_output_carries_its_gradient(monkeypatch):
    monkeypatch.setitem(DECOMPOSITIONS, "my::Pair", lambda g, op: op.input * 3)
    g = Builder()
    w = g.input("w", np.float32, (2,))
    first, _ = g.typed("my::Pair", [w], {}, [w, w])
    (dw,) = gradients(g, [first], [g.full_like(first, 1)], [w])
    np.testing.assert_array_equal(dw.constant, [3, 3])


@pytest.mark.parametrize(
    "faulty",
    [lambda g, op, dy: g.Concat(dy, dy, axis=0), lambda g, op, dy: g.cast(dy, np.float64)],
    ids=["shape", "dtype"],
)
def test_a_gradient_that_does_not_fit_is_an_error_that_names_the_node(faulty, monkeypatch):
    monkeypatch.setitem(RULES, "Tanh", Rule(faulty, all_outputs=False, ignores=()))
    with pytest.raises(ValueError, match=r"Tanh node that computes 'y'.*does not fit"):
        blockers("y = Tanh(w)")


def test_a_scan_can_be_differentiated_again():
    g, inputs, y = traced(
        "y = Scan<num_scan_inputs=1, body=g (s, row) => (next) { next = Mul(s, w) }>(w, x)"
    )
    for _ in range(2):
        (y,) = gradients(g, [y], [g.full_like(y, 1)], [inputs["w"]])
    w = normal(2)
    np.testing.assert_allclose(
        run(to_model(g, inputs, {"y": y}), normal(3, 2), w)[0], 12 * w**2, 1e-5
    )


def test_asking_for_blocking_nodes_first_leaves_the_gradient_right():
    g, inputs, y = traced(
        """y = Loop<body=g (int64 i, bool go, s) => (bool on, next) {
            on = Identity(go) p = Mul(s, w) next = Concat<axis=0>(s, p) }>(two, "", x)""",
        two=np.int64(2),
    )
    assert not blocking_ops(g, [y], [inputs["w"]])
    (dw,) = gradients(g, [y], [g.full_like(y, 1)], [inputs["w"]])
    x, w = normal(3, 2), normal(2)
    (actual,) = run(to_model(g, inputs, {"dw": dw}), x, w)
    np.testing.assert_allclose(actual, 2 * (1 + w) * x.sum(0), 1e-5)


def test_a_recurrent_layer_has_the_same_gradient_inside_a_subgraph():
    g = Builder()
    x, w = g.input("x", np.float32, (2, 4, 1, 3)), g.input("w", np.float32, (1, 12, 3))

    def gradient(batch, weight):
        weight = g.distinct(weight)
        y = g.LSTM(batch, weight, weight, hidden_size=3)
        return gradients(g, [y], [y], [weight])

    def descend(weight, batch):
        return [weight - gradient(batch, weight)[0]]

    (looped,) = control.scan(g, [w], [x], descend)
    (unrolled,) = descend(*descend(w, g.Gather(x, 0)), g.Gather(x, 1))
    model = to_model(g, {"x": x, "w": w}, {"looped": looped, "unrolled": unrolled})
    actual, expected = run(model, normal(2, 4, 1, 3), normal(1, 12, 3))
    assert not np.allclose(expected, normal(1, 12, 3))
    np.testing.assert_allclose(actual, expected, atol=1e-5)


@pytest.mark.slow
def test_a_long_chain_needs_no_recursion():
    chain = " ".join(f"h{i + 1} = Tanh(h{i})" for i in range(10_000))
    g, inputs, y = traced(f"h0 = Mul(x, w) {chain} y = Neg(h10000)")
    (dw,) = gradients(g, [y], [y], [inputs["w"]])
    assert len(to_model(g, inputs, {"dw": dw}).graph.node) > 30_000
