"""Where the rows go in a graph, and whether they mix, against what onnxruntime computes."""

import numpy as np
import pytest

from onnxtrain.graph import Builder, trace
from onnxtrain.graph.importer.trace import read_model
from onnxtrain.graph.rows import RowAxis, track_rows
from tests.support import normal, parse, run

CONSTANTS = {
    "w": normal(4, 4), "v": normal(4), "kernel": normal(3, 3, 1), "table": normal(300, 3, 4),
    "gates": normal(1, 8, 4), "recurrent": normal(1, 8, 2), "zero": np.int64(0), "one": np.int64(1),
    "three": np.int64(3), "a0": [0], "a1": [1], "a2": [2], "a12": [1, 2], "last": [-1],
    "far": [-(2**40)], "by4": [-1, 4], "by12": [-1, 12], "back": [-1, 3, 4], "time": [3, -1, 4],
    "down": [1, 0, 0, -1, 0, 0], "along": [0, 1, 0, 0, 0, 0], "twice": [1, 2, 1],
}  # fmt: skip
COUNT = "s = Shape(x) n = Gather(s, zero) "
NUMBERS = COUNT + "r = Range(zero, n, one) "
TIME_MAJOR = "t = Transpose<perm=[1, 0, 2]>(x) "
SCAN = """y = Scan<num_scan_inputs=1, body = b (h, item) => (next) {{ next = Add(h, item) }}>({})"""
LOOP = """y = Loop<body = b (int64 i, bool go, h) => (bool more, next) {{
    more = Identity(go) {} }}>(three, "", x)"""

#: For x[N, 3, 4], each graph with the place of its rows.
APART = {
    "y = MatMul(x, w)": RowAxis(0),
    "y = MatMul(x, v)": RowAxis(0),
    "t = Transpose<perm=[0, 2, 1]>(x) y = MatMul(x, t)": RowAxis(0),
    "r = Reshape(x, by4) y = Gemm<transB=1>(w, r)": RowAxis(1),
    "y = Conv(x, kernel)": RowAxis(0),
    "y = Softmax<axis=1>(x)": RowAxis(0),
    "y = LayerNormalization(x, v)": RowAxis(0),
    "y = CumSum(x, one)": RowAxis(0),
    "y = Pad(x, along)": RowAxis(0),
    "y = Tile(x, twice)": RowAxis(0),
    "y = Unsqueeze(x, a0)": RowAxis(1),
    "y = Flatten<axis=2>(x)": RowAxis(0),
    'y = Einsum<equation="ntc,cd->dn">(x, w)': RowAxis(1),
    TIME_MAJOR + "y = ReduceMean<keepdims=0>(t, a0)": RowAxis(0),
    TIME_MAJOR + "y = Gather(t, one)": RowAxis(0),
    TIME_MAJOR + "y = Reshape(t, by4)": RowAxis(0, outer=3),
    TIME_MAJOR + "r = Reshape(t, by4) y = Reshape(r, time)": RowAxis(1),
    TIME_MAJOR + "y = LSTM<hidden_size=2>(t, gates, recurrent)": RowAxis(2),
    TIME_MAJOR + "h = Gather(t, zero) " + SCAN.format("h, t"): RowAxis(0),
    LOOP.format("next = MatMul(h, w)"): RowAxis(0),
    COUNT + "e = Expand(v, s) y = Concat<axis=1>(e, x)": RowAxis(0),
    COUNT + "t = Gather(s, one) f = Cast<to=1>(t) y = Div(x, f)": RowAxis(0),
    "c = Concat<axis=0>(x, x) y = MatMul(c, w)": RowAxis(0, outer=2),
    "c = Concat<axis=0>(x, x) a, b = Split<axis=0, num_outputs=2>(c) y = Mul(a, b)": RowAxis(0),
    "i = ArgMax<axis=2>(x) y = GatherElements<axis=2>(x, i)": RowAxis(0),
    # PyTorch's two ways to write x[arange(n), i].
    NUMBERS + "f = Reshape(x, by4) m = Mul(r, three) i = Add(m, one) y = Gather(f, i)": RowAxis(0),
    NUMBERS
    + "c = Unsqueeze(r, a1) k = Shape(c) e = Expand(one, k) i = Concat<axis=1>(c, e) "
    + "y = GatherND(x, i)": RowAxis(0),
}
MIXING = [
    "m = ReduceMean(x, a0) y = Sub(x, m)",
    "m = ReduceMax(x) y = Div(x, m)",
    "y = Softmax<axis=0>(x)",
    "y = CumSum(x, zero)",
    "y = Pad(x, down)",
    "y = Slice(x, last, far, a0, last)",
    "i = ArgMax<axis=2>(x) y = GatherElements<axis=2>(table, i)",
    "first = Gather(x, zero) y = Add(x, first)",
    "r = Reshape(x, by12) t = Transpose(r) g = MatMul(r, t) y = MatMul(g, r)",
    'y = Einsum<equation="ntc,mtc->nt">(x, x)',
    "y = LayerNormalization<axis=0>(x, v)",
    "y = MeanVarianceNormalization<axes=[0]>(x)",
    "y = LSTM<hidden_size=2>(x, gates, recurrent)",
    "t = Reshape(x, time) y = Transpose<perm=[1, 0, 2]>(t)",
    TIME_MAJOR + "y = Reshape(t, back)",
    "h = Gather(x, zero) u = " + SCAN.format("h, x")[4:] + " y = Add(x, u)",
    LOOP.format("m = ReduceMean(h, a0) next = Add(h, m)"),
    COUNT + "f = Cast<to=1>(n) y = Div(x, f)",
    COUNT + "u = Unsqueeze(n, a0) p = Slice(table, a0, u, a0) y = Add(x, p)",
    NUMBERS + "p = Gather(table, r) y = Add(x, p)",
    NUMBERS + "f = Cast<to=1>(r) u = Unsqueeze(f, a12) y = Mul(x, u)",
    NUMBERS + "f = Reshape(x, by4) y = Gather(f, r)",
    """m = ReduceMin<keepdims=0>(x) z = Cast<to=1>(zero) c = Greater(m, z) y = If<
        then_branch = a () => (p) { p = Neg(x) }, else_branch = b () => (q) { q = Abs(x) }>(c)""",
]


def model_of(nodes):
    return parse(f"g (float[N, 3, 4] x) => (y) {{ {nodes} }}", **CONSTANTS)


def tracked(nodes):
    model = read_model(model_of(nodes))

    def build(n_rows):
        x = (g := Builder()).input("x", np.float32, [n_rows, 3, 4])
        return {x: 0}, [trace(g, model, {"x": x})["y"]]

    rows = track_rows(build)
    return rows.axis(*rows.outputs), rows.mixing(*rows.outputs)


def each_row_is_by_itself(nodes, place):
    """Compare a batch with its rows one at a time. Only the first row is positive throughout."""
    model, x = model_of(nodes), normal(5, 3, 4)
    x[0] = abs(x[0])

    def by_row(rows):
        (y,) = run(model, rows)
        ahead = place.outer * int(np.prod(y.shape[: place.axis]))
        return y.reshape(ahead, len(rows), -1).swapaxes(0, 1)

    alone = np.concatenate([by_row(row[None]) for row in x])
    return np.allclose(by_row(x), alone, atol=1e-5)


@pytest.mark.parametrize(("nodes", "place"), APART.items())
def test_rows_that_stay_apart_are_followed(nodes, place):
    assert each_row_is_by_itself(nodes, place)
    assert tracked(nodes) == (place, None)


@pytest.mark.parametrize("nodes", MIXING)
def test_mixing_is_found(nodes):
    assert not each_row_is_by_itself(nodes, RowAxis(0))
    assert tracked(nodes)[1] is not None


def test_an_operator_without_a_rule_may_mix():
    _, mixing = tracked("[odd] i = NonZero(x) y = Cast<to=1>(i)")
    assert str(mixing) == "the rows of a batch may affect each other at NonZero node 'odd'"
