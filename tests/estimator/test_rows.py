"""Rows on any axis, inputs without rows, and models and losses whose rows mix."""

import pickle

import numpy as np
import pytest

from onnxtrain import (
    BaseLearningLoss,
    OrtClassifier,
    OrtRegressor,
    UnsupportedModelError,
    inspect_model,
)
from onnxtrain.data.tables import BatchShape, RowType
from onnxtrain.graph import Builder
from onnxtrain.graph.rows import track_rows
from onnxtrain.learning.losses import NAMES
from onnxtrain.model.network import SCORES, Network
from onnxtrain.training.objective import Objective, Term
from tests.support import normal, parse, require_extra, run

STEP = 0.1
ONE_EPOCH = {"learning_rate": STEP, "max_iter": 1, "tol": None, "shuffle": False}
X, Y = normal(10, 2), normal(10, 1, seed=1)
W, V = normal(2, 3), normal(3, 1)


def descend(loss, weights, batches):
    """Take an SGD step for each batch, by central differences. Also return the mean loss."""
    weights, total = {name: w.astype(float) for name, w in weights.items()}, []
    for batch in batches:
        total += [loss(weights, batch)] * len(batch)
        grads = {name: np.zeros_like(w) for name, w in weights.items()}
        for name, w in weights.items():
            for index in np.ndindex(w.shape):
                (nudge := np.zeros_like(w))[index] = 1e-5
                up, down = (loss(weights | {name: w + s * nudge}, batch) for s in (1, -1))
                grads[name][index] = (up - down) / 2e-5
        weights = {name: w - STEP * grads[name] for name, w in weights.items()}
    return weights, np.mean(total)


def assert_follows(trainer, loss, weights, batch_size, n_rows=10):
    batches = np.split(np.arange(n_rows), range(batch_size, n_rows, batch_size))
    expected, mean = descend(loss, weights, batches)
    assert trainer.train_losses_[0] == pytest.approx(mean, rel=1e-4)
    assert trainer.trained_coef_.keys() == expected.keys()
    for name, w in expected.items():
        np.testing.assert_allclose(trainer.trained_coef_[name], w, atol=1e-5)


def half_square(predicted, expected):
    return 0.5 * np.square(predicted - expected).sum() / len(expected)


@pytest.mark.parametrize(
    "inputs",
    [
        "float[N, 2] x, float[2, N, 1] h",
        "float[?, 2] x, float[2, ?, 1] h",
        "float[2, 2] x, float[3, 2, 1] h",
        "float[1, 2] x, float[2, 1, 1] h",
    ],
)
def test_rows_go_to_the_axis_that_the_file_declares(inputs):
    nodes = "p = MatMul(x, w) first = Gather(h, zero) y = Add(p, first)"
    model = parse(f"g ({inputs}) => (y) {{ {nodes} }}", w=W[:, :1], zero=np.int64(0))
    h = normal(10, 3 if "[3" in inputs else 2, 1)
    trainer = OrtRegressor(model, batch_size=4, **ONE_EPOCH).fit({"x": X, "h": h}, Y)
    loss = lambda p, rows: half_square(X[rows] @ p["w"] + h[rows, 0], Y[rows])  # noqa: E731
    assert_follows(trainer, loss, {"w": W[:, :1]}, 4)
    n = 1 if "[1" in inputs else 2
    (saved,) = run(trainer.get_trained_onnx(), X[:n], h[:n].swapaxes(0, 1).copy())
    reloaded = pickle.loads(pickle.dumps(trainer))
    np.testing.assert_allclose(reloaded.predict({"x": X, "h": h})[:n], saved, atol=1e-6)
    assert "rows of 'h' on axis 1" in str(inspect_model(model))


def time_major(dims, ending="y = Softmax(z)"):
    nodes = f"c = CumSum(x, zero) z = MatMul(c, w) {ending}"
    return parse(f"g (float[{dims}, 2] x) => (y) {{ {nodes} }}", w=W, zero=np.int64(0), by3=[-1, 3])


@pytest.mark.parametrize("dims", ["T, N", "time, batch_size", "4, N", "T, 1", "4, 1"])
@pytest.mark.parametrize("ending", ["y = Softmax(z)", "y = Reshape(z, by3)"])
@pytest.mark.filterwarnings("error")
def test_a_time_major_tagger(dims, ending):
    x, tags = normal(10, 4, 2), np.arange(40).reshape(10, 4) % 3
    trainer = OrtClassifier(time_major(dims, ending), batch_size=4, **ONE_EPOCH).fit(x, tags)

    def chances(w, rows):
        exp = np.exp(x[rows].cumsum(1) @ w)
        return exp / exp.sum(-1, keepdims=True)

    def loss(p, rows):
        return -np.log(
            np.take_along_axis(chances(p["w"], rows), tags[rows, :, None], -1)
        ).sum() / len(rows)

    assert_follows(trainer, loss, {"w": W}, 4)
    expected = chances(trainer.trained_coef_["w"], slice(None))
    np.testing.assert_allclose(trainer.predict_proba(x), expected, atol=1e-5)


def test_an_axis_that_only_the_operators_suggest_gives_a_warning():
    with pytest.warns(UserWarning, match="taken to lie on axis 1 .* name that size 'batch'"):
        OrtRegressor(time_major("s0, s1"), **ONE_EPOCH).fit(normal(10, 4, 2), normal(10, 4, 3))


def test_a_head_on_a_time_major_body():
    x, y = normal(10, 4, 2), np.arange(10) % 2
    trainer = OrtClassifier(time_major("T, N", "y = Tanh(z)"), head="append", **ONE_EPOCH).fit(x, y)
    coef = trainer.trained_coef_
    scores = np.tanh(x.cumsum(1) @ coef["w"]).mean(1) @ coef["head.weight"] + coef["head.bias"]
    _, saved = run(trainer.get_trained_onnx(), x.swapaxes(0, 1).copy())
    np.testing.assert_allclose(
        saved[:, 1], 1 / (1 + np.exp(scores[:, 0] - scores[:, 1])), atol=1e-6
    )
    np.testing.assert_allclose(trainer.predict_proba(x), saved, atol=1e-6)


WITH_CONSTANTS = parse(
    """g (float[N, 2] x, int64 rate, bool[1] flag, float[2, 2] mix) => (y) {
        r = Cast<to=1>(rate) m = MatMul(x, mix) scaled = Div(m, r)
        y = If<then_branch = a () => (p) { p = MatMul(scaled, w) },
               else_branch = b () => (q) { q = MatMul(scaled, other) }>(flag)
    }""",
    w=W[:, :1],
    other=W[:, 1:2],
)
CONSTANTS = {"rate": 2, "flag": True, "mix": normal(2, 2)}


def test_inputs_without_rows():
    trainer = OrtRegressor(WITH_CONSTANTS, constant_inputs=CONSTANTS, batch_size=4, **ONE_EPOCH)
    loss = lambda p, rows: half_square(X[rows] @ CONSTANTS["mix"] / 2 @ p["w"], Y[rows])  # noqa: E731
    assert_follows(trainer.fit(X, Y), loss, {"w": W[:, :1]}, 4)
    (saved,) = run(trainer.get_trained_onnx(), X, np.array(2), np.array([True]), CONSTANTS["mix"])
    np.testing.assert_allclose(pickle.loads(pickle.dumps(trainer)).predict(X), saved, atol=1e-6)
    assert list(inspect_model(WITH_CONSTANTS, constant_inputs=CONSTANTS).trained) == ["w"]
    with pytest.raises(ValueError, match="constant_inputs has changed"):
        trainer.set_params(constant_inputs=CONSTANTS | {"rate": 3}).partial_fit(X, Y)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rate": None}, r"'rate' is a single int64.*constant_inputs=\{'rate'"),
        ({"flag": None}, "constant_inputs"),
        ({"mix": None}, "constant_inputs"),
        ({"rat": 1}, "has 'rat', but the model's inputs are"),
        ({"rate": 2.5}, r"must be int64, and \[2.5\] does not fit"),
        ({"rate": "2"}, "must be int64"),
        ({"flag": 2}, "must be bool"),
        ({"mix": np.ones(4)}, r"of shape \[2, 2\], not of shape \[4\]"),
        ({"mix": np.full((2, 2), np.nan)}, "does not fit"),
    ],
)
def test_bad_constant_inputs(changes, message):
    constants = {name: x for name, x in (CONSTANTS | changes).items() if x is not None}
    with pytest.raises((ValueError, UnsupportedModelError), match=message):
        OrtRegressor(WITH_CONSTANTS, constant_inputs=constants).fit(X, Y)


def centred(rows="N", v=V):
    nodes = "h = MatMul(x, w) [mean] m = ReduceMean(h, a0) c = Sub(h, m) y = MatMul(c, v)"
    return parse(f"g (float[{rows}, 2] x) => (y) {{ {nodes} }}", w=W, v=v, a0=[0])


def centred_loss(p, rows):
    h = X[rows] @ p["w"]
    return half_square((h - h.mean(0)) @ p["v"], Y[rows])


@pytest.mark.parametrize("v", [V, 0 * V], ids=["plain", "behind a zero weight"])
def test_rows_that_mix_train_on_real_batches(v):
    trainer = OrtRegressor(centred(v=v), batch_size=4, **ONE_EPOCH).fit(X, Y, X_val=X, y_val=Y)
    assert_follows(trainer, centred_loss, {"w": W, "v": v}, 4)
    parts = np.split(np.arange(10), [4, 8])
    held_out = sum(centred_loss(trainer.trained_coef_, rows) * len(rows) for rows in parts) / 10
    assert trainer.validation_losses_[0] == pytest.approx(held_out, rel=1e-5)
    many = normal(9000, 2) + np.linspace(0, 5, 9000, dtype="f")[:, None]
    (saved,) = run(trainer.get_trained_onnx(), many)
    np.testing.assert_allclose(trainer.predict(many), saved, atol=1e-4)
    assert "as one batch" in inspect_model(centred(v=v)).notes[0]


def test_a_frozen_part_is_not_cached_past_the_mixing():
    trainer = OrtRegressor(centred(), "v", batch_size=4, **ONE_EPOCH).fit(X, Y)
    assert_follows(trainer, lambda p, rows: centred_loss(p | {"w": W}, rows), {"v": V}, 4)


def test_a_fixed_batch_that_mixes_takes_whole_groups():
    trainer = OrtRegressor(centred(5), batch_size=5, **ONE_EPOCH).fit(X, Y)
    assert_follows(trainer, centred_loss, {"w": W, "v": V}, 5)
    saved = [run(trainer.get_trained_onnx(), rows)[0] for rows in (X[:5], X[5:])]
    np.testing.assert_allclose(trainer.predict(X), np.concatenate(saved), atol=1e-6)
    message = "exactly 5 rows.* ReduceMean node 'mean'. So {}.* must be a multiple of 5"
    with pytest.raises(ValueError, match=message.format("the number of rows")):
        trainer.predict(X[:7])
    with pytest.raises(ValueError, match=message.format("the number of rows to train")):
        trainer.fit(X[:7], Y[:7])
    with pytest.raises(ValueError, match=message.format("batch_size")):
        trainer.set_params(batch_size=4).fit(X, Y)


def test_a_file_for_one_row_is_not_given_more():
    model = parse(
        """g (float[1, 2] x) => (y) {
            h = MatMul(x, w) m = ReduceMax(h) c = Sub(h, m) y = MatMul(c, v) }""",
        w=W,
        v=0 * V,
    )

    def loss(p, rows):
        h = X[rows] @ p["w"]
        return half_square((h - h.max(1, keepdims=True)) @ p["v"], Y[rows])

    trainer = OrtRegressor(model, batch_size=4, **ONE_EPOCH).fit(X, Y)
    assert_follows(trainer, loss, {"w": W, "v": 0 * V}, 4)


@pytest.mark.slow
def test_batch_statistics_without_running_ones_follow_pytorch(tmp_path):
    require_extra("torch")
    import torch

    torch.manual_seed(0)
    norm = torch.nn.BatchNorm1d(3, track_running_stats=False)
    module = torch.nn.Sequential(
        torch.nn.Linear(2, 3), norm, torch.nn.Tanh(), torch.nn.Linear(3, 1)
    )
    options = {"dynamic_shapes": [{0: "batch"}], "verbose": False}
    torch.onnx.export(module, (torch.tensor(X),), tmp_path / "m.onnx", **options)
    trainer = OrtRegressor(tmp_path / "m.onnx", batch_size=4, **ONE_EPOCH).fit(X, Y)
    sgd = torch.optim.SGD(module.parameters(), STEP)
    for x, y in zip(torch.tensor(X).split(4), torch.tensor(Y).split(4), strict=True):
        sgd.zero_grad()
        (0.5 * (module(x) - y).square().mean()).backward()
        sgd.step()
    np.testing.assert_allclose(trainer.predict(X), module(torch.tensor(X)).detach(), atol=1e-5)


class InBatchLoss(BaseLearningLoss):
    def loss(self, g, predicted, expected):
        pairs = predicted @ g.Transpose(expected)
        return g.ReduceLogSumExp(pairs, [1]) - g.sum(predicted * expected, [1], keepdims=True)


def test_a_loss_that_couples_rows_is_exact():
    model, y = parse("g (float[N, 2] x) => (y) { y = MatMul(x, w) }", w=W), normal(10, 3)

    def losses(p, rows):
        pairs = X[rows] @ p["w"] @ y[rows].T
        return np.log(np.exp(pairs).sum(1)) - pairs.diagonal()

    trainer = OrtRegressor(model, learning_loss=InBatchLoss(), batch_size=4, **ONE_EPOCH)
    trainer.fit(X, y, X_val=X, y_val=y)
    assert_follows(trainer, lambda p, rows: losses(p, rows).mean(), {"w": W}, 4)
    by_batch = [losses(trainer.trained_coef_, rows) for rows in np.split(np.arange(10), [4, 8])]
    assert trainer.validation_losses_[0] == pytest.approx(np.concatenate(by_batch).mean(), rel=1e-5)
    whole = losses(trainer.trained_coef_, slice(None))
    np.testing.assert_allclose(trainer.losses(X, y), whole, rtol=1e-4)


@pytest.mark.parametrize("name", sorted(NAMES.keys() - {"contrastive", "ctc", "next_token"}))
def test_none_of_our_losses_couples_rows(name):
    """Training takes that for granted. It traces a user's loss, and the contrastive one."""
    ours = BaseLearningLoss.select(name)

    class Copy(BaseLearningLoss):
        def loss(self, g, predicted, expected):
            return ours.loss(g, predicted, expected)

    row = RowType(np.dtype("f"), (3,))
    objective = Objective((Term(SCORES, "target", Copy(), False),), None)
    network = Network(lambda g, inputs, *_: inputs, row.dtype)
    assert objective.mixing(network, BatchShape(4, {SCORES: row}, {"target": row})) is None


def test_nor_does_that_of_the_next_token():
    def trace(n_rows):
        g = Builder()
        scores, labels = g.input("scores", "f", [n_rows, 5, 7]), g.input("y", "i4", [n_rows, 5])
        return {scores: 0, labels: 0}, [
            BaseLearningLoss.select("next_token").loss(g, scores, labels)
        ]

    rows = track_rows(trace)
    assert rows.mixing(*rows.outputs) is None


def test_dask_refuses_rows_that_mix():
    require_extra("dask")
    import dask.array as da

    trainer = OrtRegressor(centred(), **ONE_EPOCH).fit(X, Y)
    with pytest.raises(ValueError, match=r"ReduceMean node 'mean'\. Call compute"):
        trainer.predict(da.from_array(X, chunks=(5, 2)))


def test_one_result_for_all_rows_gives_a_warning():
    nodes = "m = ReduceMean(x, a0) y = MatMul(m, w)"
    model = parse(f"g (float[N, 2] x) => (y) {{ {nodes} }}", w=W[:, :1], a0=[0])
    with pytest.warns(UserWarning, match="run on one row at a time"):
        trainer = OrtRegressor(model, **ONE_EPOCH).fit(X, Y)
    assert_follows(trainer, lambda p, rows: half_square(X @ p["w"], Y), {"w": W[:, :1]}, 10)


def test_heads_that_are_joined_along_the_rows():
    nodes = "a = MatMul(x, w) b = MatMul(x, v) y = Concat<axis=0>(a, b)"
    weights, y = {"w": W[:, :1], "v": W[:, 1:2]}, normal(10, 2)
    model = parse(f"g (float[N, 2] x) => (y) {{ {nodes} }}", **weights)
    trainer = OrtRegressor(model, batch_size=4, **ONE_EPOCH).fit(X, y)
    assert_follows(
        trainer, lambda p, r: half_square(X[r] @ np.c_[p["w"], p["v"]], y[r]), weights, 4
    )


@pytest.mark.filterwarnings("error")
def test_a_fixed_batch_in_which_each_row_picks_from_itself_takes_any_rows():
    """PyTorch writes ``h[arange(4), i]`` in this way."""
    nodes = """h = MatMul(x, w) flat = Reshape(h, by1) best = ArgMax<axis=1, keepdims=0>(x)
        i = Add(best, starts) y = Gather(flat, i)"""
    model = parse(f"g (float[4, 2] x) => (y) {{ {nodes} }}", w=W, by1=[-1, 1], starts=[0, 3, 6, 9])

    def loss(p, rows):
        return half_square(
            np.take_along_axis(X[rows] @ p["w"], X[rows].argmax(1)[:, None], 1), Y[rows]
        )

    assert_follows(OrtRegressor(model, batch_size=3, **ONE_EPOCH).fit(X, Y), loss, {"w": W}, 3)


def test_mixing_that_is_only_suspected_gives_a_warning_and_no_refusal():
    nodes = "h = MatMul(x, w) a = Gather(h, swap) b = Gather(a, swap) y = MatMul(b, v)"
    model = parse(f"g (float[4, 2] x) => (y) {{ {nodes} }}", w=W, v=V, swap=[1, 0, 3, 2])
    with pytest.warns(UserWarning, match="may affect each other at Gather.*filled with repeated"):
        trainer = OrtRegressor(model, batch_size=4, **ONE_EPOCH).fit(X, Y)
    loss = lambda p, rows: half_square(X[rows] @ p["w"] @ p["v"], Y[rows])  # noqa: E731
    assert_follows(trainer, loss, {"w": W, "v": V}, 4)


def test_early_stopping_holds_out_whole_groups():
    trainer = OrtRegressor(centred(5), early_stopping=True, batch_size=5, **ONE_EPOCH).fit(X, Y)
    assert len(trainer.validation_losses_) == 1


def test_a_loss_that_takes_rows_in_pairs():
    class Pairs(BaseLearningLoss):
        def loss(self, g, predicted, expected):
            pairs = g.reshape(predicted - expected, [-1, 2])
            return 0.5 * g.reshape(pairs - g.ReduceMean(pairs, [1]), [-1, 1]) ** 2

    def loss(p, rows):
        pairs = (X[rows] @ p["w"] - Y[rows]).reshape(-1, 2)
        return 0.5 * np.square(pairs - pairs.mean(1, keepdims=True)).mean()

    model = parse("g (float[N, 2] x) => (y) { y = MatMul(x, w) }", w=W[:, :1])
    trainer = OrtRegressor(model, learning_loss=Pairs(), batch_size=4, **ONE_EPOCH).fit(X, Y)
    assert_follows(trainer, loss, {"w": W[:, :1]}, 4)
