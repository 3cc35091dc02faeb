"""An index beyond its table is an error on a GPU, as it is on the CPU."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose
from sklearn.base import clone

from onnxtrain import OrtRegressor, SquareLearningLoss
from onnxtrain.autodiff import OrtGradientForwardBackward
from onnxtrain.backward import gradients
from onnxtrain.graph import Builder, to_model
from onnxtrain.runtime import Session
from onnxtrain.runtime.ort.bounds import guard_lookups
from onnxtrain.runtime.ort.session import NATIVE_ERRORS
from tests.runtime.test_devices import device  # noqa: F401
from tests.support import normal, parse, run

IDS = np.random.default_rng(0).integers(-6, 6, size=(12, 2))
Y = normal(12)
OPTIONS = {"learning_rate": 0.1, "max_iter": 2, "batch_size": 4, "random_state": 0}
BEYOND = "out of data bounds"

# Each computes e[N,2] from ids X[N,2] and a table of 6 rows.
LOOKUPS = {
    "Gather": "e = Gather(t, X)",
    "arithmetic": "i = Neg(X) j = Sub(i, one) e = Gather(t, j)",
    "int32": "i = Cast<to=6>(X) e = Gather(t, i)",
    "another table": "i = Gather(codes, X) e = Gather(t, i)",
    "GatherElements": "e = GatherElements(wide, X)",
    "GatherND": "p = GatherND(square, X) u = Unsqueeze(p, one) e = Concat<axis=1>(u, u)",
    "ScatterElements": """f = Cast<to=1>(X) h = MatMul(f, flat) k = MatMul(h, wide)
        s = ScatterElements<axis=1, reduction="add">(h, X, k) e = MatMul(s, wide)""",
    "If": """m = ReduceMax<keepdims=0>(X) c = Greater(m, low) e = If(c) <
        then_branch = a () => (float[N,2] p) { p = Gather(t, X) },
        else_branch = b () => (float[N,2] q) { q = Cast<to=1>(X) }>""",
    "Scan": """e = Scan(X) <num_scan_inputs = 1, scan_input_axes = [1], scan_output_axes = [1],
        body = b (int64[N] i) => (float[N] p) { p = Gather(t, i) }>""",
}
TENSORS = {
    "t": normal(6),
    "wide": normal(6, 2) / 4,
    "flat": normal(2, 6) / 4,
    "square": normal(6, 6),
    "codes": np.array([5, 4, 3, 2, 1, 0, 6]),
    "one": np.array([1]),
    "low": np.array(-99),
}


def network(lookup, kind="int64"):
    text = f"g ({kind}[N,2] X) => (float[N,1] y) {{ {lookup} y = MatMul(e, w) }}"
    used = {name: x for name, x in TENSORS.items() if f"({name}," in text or f" {name})" in text}
    return parse(text, w=normal(2, 1), **used)


def spoiled(ids, value=6):
    bad = ids.copy()
    bad[5, 1] = value
    return bad


@pytest.mark.parametrize("case", LOOKUPS)
def test_fit_validation_and_predict_fail_where_the_file_does(device, case):  # noqa: F811
    model, ids = network(LOOKUPS[case]), abs(IDS) % 6 if case == "another table" else IDS
    with pytest.raises(NATIVE_ERRORS):
        run(model, bad := spoiled(ids))
    found, expected = (
        OrtRegressor(model, "*", device=d, **OPTIONS).fit(ids, Y) for d in (device, "cpu")
    )
    assert_allclose(found.predict(ids), run(expected.get_trained_onnx(), ids)[0][:, 0], atol=1e-4)
    for call in (
        lambda: found.predict(bad),
        lambda: found.partial_fit(bad, Y),
        lambda: clone(found).fit(ids, Y, X_val=bad, y_val=Y),
    ):
        with pytest.raises(ValueError, match=BEYOND):
            call()


@pytest.mark.parametrize(("kind", "value"), [("int32", 6), ("int32", -7), ("int64", 2**32 + 1)])
def test_the_error_is_that_of_the_cpu(device, kind, value):  # noqa: F811
    model, messages = network("[embed] e = Gather(t, X)", kind), []
    for name in (device, "cpu"):
        # A first fit would meet the id when it tries the file on the CPU.
        fitted = OrtRegressor(model, device=name, **OPTIONS).fit(IDS.astype(kind), Y)
        with pytest.raises(ValueError, match=f"embed.*idx={value} .*-6,5") as caught:
            fitted.partial_fit(spoiled(IDS, value).astype(kind), Y)
        messages.append(str(caught.value))
    assert messages[0] == messages[1]


def test_a_sequence_longer_than_the_table_of_positions(device):  # noqa: F811
    text = """g (float[N,T] X) => (float[N,1] y) {
        s = Shape<start=1>(X) n = Squeeze(s) i = Range(zero, n, one)
        p = Gather(t, i) h = Mul(X, p) y = ReduceSum(h, axis) }"""
    model = parse(text, t=normal(6), zero=np.array(0), one=np.array(1), axis=np.array([1]))
    fitted = OrtRegressor(model, device=device, **OPTIONS).fit(normal(12, 6), Y)
    # A graph that is traced for this length already fails when it folds the positions.
    with pytest.raises(ValueError, match=r"Gather.*6 .*bounds|bounds, idx=6"):
        fitted.predict(normal(12, 7))
    with pytest.raises(ValueError, match=BEYOND):
        OrtRegressor(model, device=device, **OPTIONS).fit(
            normal(12, 6), Y, X_val=normal(12, 7), y_val=Y
        )


def test_a_loss_that_looks_its_targets_up(device):  # noqa: F811
    class Costed(SquareLearningLoss):
        def loss(self, g, predicted, expected):
            costs = g.Gather(np.arange(3, dtype=np.float32), g.cast(expected, np.int64))
            return costs * super().loss(g, predicted, expected)

    estimator = OrtRegressor(learning_loss=Costed(), device=device, **OPTIONS)
    with pytest.raises(ValueError, match=BEYOND):
        estimator.fit(normal(12, 2), np.arange(12.0) % 4)


def test_a_forward_pass_of_the_toolbox(device):  # noqa: F811
    passes = OrtGradientForwardBackward(network(LOOKUPS["Gather"]), device=device)
    with pytest.raises(ValueError, match=BEYOND):
        passes.forward(spoiled(IDS))


def guarded(kind, arrays, position, attributes, known, nested):
    """On the CPU and without the operator, compute what it would get as its indices.

    Also list the faults that are found after the run. In a subgraph, the run itself fails.
    """
    g = Builder(23 if kind == "RotaryEmbedding" else 21)
    feeds = {f"x{i}": array for i, array in enumerate(arrays)}
    inputs = {
        name: g.input(name, x.dtype, x.shape if known else [None] * x.ndim)
        for name, x in feeds.items()
    }
    outputs = g.typed(kind, list(inputs.values()), attributes, [inputs["x0"]])
    outputs[0].op.depth = int(nested)
    (result,), checks = guard_lookups(g, outputs)
    wanted = {f"y{i}": y for i, y in enumerate([result.op.inputs[position], *checks])}
    indices, *reports = Session(to_model(g, inputs, wanted).SerializeToString()).run(feeds)
    faults = (check.fault(report) for check, report in zip(checks.values(), reports, strict=True))
    return indices, list(filter(None, faults))


TABLE = normal(2, 3, 4)


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize("known", [True, False])
@pytest.mark.parametrize(
    ("kind", "attributes", "others", "good", "bad"),
    [
        ("Gather", {"axis": -1}, [TABLE, None], [3, -4], [[4], [0, -5]]),
        ("Gather", {}, [TABLE, None], [], [2]),
        ("GatherElements", {"axis": 1}, [TABLE, None], [[[2]]], [[[[3]]]]),
        ("GatherND", {}, [TABLE, None], [[1, -3, 3]], [[[2, 0]], [[0, 3]], [[0, 0, -5]]]),
        ("GatherND", {"batch_dims": 1}, [TABLE, None], [[2], [-3]], [[[0], [3]]]),
        ("ScatterND", {}, [TABLE, None, TABLE], [[1], [0]], [[[0], [2]]]),
        ("RoiAlign", {}, [TABLE, TABLE, None], [0, 1], [[2], [-1]]),
        ("RotaryEmbedding", {}, [TABLE, TABLE[0], TABLE[0], None], [[2]], [[[3]], [[-1]]]),
    ],
)
def test_the_check_passes_exactly_the_indices_in_range(
    kind, attributes, others, good, bad, known, nested
):
    def check(indices):
        arrays = [np.array(indices, np.int64) if x is None else x for x in others]
        position = [x is None for x in others].index(True)
        return guarded(kind, arrays, position, attributes, known, nested)

    passed, faults = check(good)
    assert (passed.tolist(), faults) == (good, [])
    for indices in bad:
        if nested:
            with pytest.raises(ValueError, match=BEYOND):
                check(indices)
        else:
            clamped, (fault,) = check(indices)
            assert BEYOND in fault
            assert check(clamped)[1] == []


def test_an_embedding_and_its_gradient_share_one_check_and_constants_need_none():
    g = Builder()
    table, ids = g.input("t", np.float32, [500, 3]), g.input("i", np.int64, [8, 2])
    y = g.Gather(g.Gather(table, ids), [-1], axis=1)
    assert len(guard_lookups(g, [y, *gradients(g, [y], [y], [table])])[1]) == 1


def test_no_gradient_writes_beyond_its_table_before_the_check():
    g = Builder()
    table, ids = g.input("t", np.float32, [500, 3]), g.input("i", np.int64, [2, 2])
    y = g.Gather(table, ids)
    (slope,), _ = guard_lookups(g, gradients(g, [y], [y], [table]))
    # The CPU's kernels refuse any index that they are given beyond a table.
    session = Session.compile(g, {"t": table, "i": ids}, {"slope": slope})
    (found,) = session.run({"t": normal(500, 3), "i": np.array([[3, 500], [-501, 2**40]])})
    assert np.flatnonzero(found.any(1)).tolist() == [0, 3, 499]


def test_the_cpu_gets_no_check(monkeypatch):
    graphs, start = [], Session.__init__

    def recording(self, model, *args, **kwargs):
        graphs.append(onnx.load_from_string(model).graph)
        start(self, model, *args, **kwargs)

    monkeypatch.setattr(Session, "__init__", recording)
    OrtRegressor(network(LOOKUPS["Gather"]), **OPTIONS).fit(IDS, Y).predict(IDS)
    assert "Gather" in [node.op_type for node in graphs[-1].node]
    assert not [y.name for graph in graphs for y in graph.output if "check" in y.name]
