"""CTC: its value and gradient, and fits with it."""

import itertools
import pickle

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import softmax
from sklearn.base import clone

from onnxtrain import Builder, CTCLearningLoss, LearningRateAdam, OrtClassifier, OrtRegressor
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.cli import main
from onnxtrain.graph import to_model
from onnxtrain.learning.base import gradient_of_sum
from tests.estimator.samples import assert_same_weights
from tests.jobs.against_torch import TWENTY_STEPS, assert_follows_torch, import_torch, two_layers
from tests.runtime.test_devices import need
from tests.support import normal, run
from tests.training.test_checkpoints import fit_until

X = normal(28, 6, 3)
LISTS = [[1, 1, 2], [], [3, 3, 3], [2], [1, 2, 3, 1, 2, 3], [2, 1], [3, 1, 1, 2]] * 4
QUICK = {"learning_loss": "ctc", "learning_rate": 0.1, "max_iter": 2, "random_state": 0}


def padded(lists, width=None):
    width = width or max(map(len, lists))
    return np.array([[*labels, *[-100] * (width - len(labels))] for labels in lists])


Y = padded(LISTS)


def collapsed(path, blank=0):
    return [label for label, _ in itertools.groupby(path) if label != blank]


def loss_and_gradient(z, y, blank=0):
    """From a graph that knows neither the number of rows, nor of frames, nor of labels."""
    g = Builder()
    inputs = {"z": g.input("z", z.dtype, ["N", "T", z.shape[2]]), "y": g.input("y", int, "NL")}
    losses = CTCLearningLoss(blank).loss(g, *inputs.values())
    outputs = {"losses": losses, "gradient": gradient_of_sum(g, losses, inputs["z"])}
    return run(to_model(g, inputs, outputs), z, y)


def torch_losses(z, y):
    logs, frames = z.log_softmax(-1).transpose(0, 1), [z.shape[1]] * len(z)
    return import_torch().nn.functional.ctc_loss(
        logs, y.clamp(min=0), frames, (y >= 0).sum(1).tolist(), reduction="none", zero_infinity=True
    )


@pytest.mark.parametrize(("n_frames", "blank"), [(1, 0), (4, 0), (5, 2)])
def test_the_loss_sums_over_all_paths_and_its_gradient_is_the_slope(n_frames, blank):
    a, b = sorted({0, 1, 2} - {blank})
    lists = [[], [a], [a, a], [a, b], [b, a, b], [a, a, a], [a, b, b, a, a]]
    z = 2 * normal(len(lists), n_frames, 3, dtype=np.float64)

    def by_paths(z):
        totals = np.zeros(len(z))
        for path in itertools.product(range(3), repeat=n_frames):
            chances = softmax(z, -1)[:, range(n_frames), path].prod(1)
            totals += chances * [collapsed(path, blank) == labels for labels in lists]
        return -np.log(np.where(totals > 0, totals, 1))

    losses, gradient = loss_and_gradient(z, padded(lists), blank)
    assert_allclose(losses, by_paths(z), rtol=1e-10)
    move = 1e-5 * normal(*z.shape, seed=1)
    slopes = (by_paths(z + move) - by_paths(z - move)) / 2
    assert_allclose((gradient * move).sum((1, 2)), slopes, rtol=1e-6)
    assert not gradient[-1].any()


def test_classes_masked_to_minus_infinity_take_no_part():
    z = normal(7, 6, 4)
    masked = np.concatenate([z, np.full((7, 6, 1), -np.inf, np.float32)], -1)
    (losses, gradient), expected = loss_and_gradient(masked, Y[:7]), loss_and_gradient(z, Y[:7])
    assert_allclose(losses, expected[0], rtol=1e-6)
    assert_allclose(gradient, np.pad(expected[1], [(0, 0), (0, 0), (0, 1)]), atol=1e-6)


@pytest.mark.slow
def test_float32_is_enough_for_hundreds_of_frames():
    z, y = 3 * normal(2, 600, 20), np.random.default_rng(0).integers(1, 20, (2, 120))
    single, double = loss_and_gradient(z, y), loss_and_gradient(np.float64(z), y)
    assert_allclose(single[0], double[0], rtol=1e-5)
    assert_allclose(single[1], double[1], atol=1e-3)


def test_it_follows_pytorch_with_repeated_labels_empty_targets_and_a_target_too_long():
    y = padded([[2, 2, 2, 2], *LISTS[1:-1], [1, 2, 3, 1, 2, 3, 1]])
    trainer = OrtClassifier(two_layers(), learning_loss="ctc", **TWENTY_STEPS)
    with pytest.warns(UserWarning, match="2 of 28 rows have too few frames"):
        trainer.fit(X, y)
    with pytest.warns(UserWarning, match="2 of 28 rows have too few frames"):
        assert_array_equal(np.flatnonzero(trainer.losses(X, y) == 0), [0, 27])
    assert_follows_torch(trainer, X, y, torch_losses)


@pytest.fixture(scope="module")
def fitted():
    return OrtClassifier(two_layers(), **QUICK).fit(X, Y)


@pytest.mark.filterwarnings("error::UserWarning", "ignore:The loss was still falling")
@pytest.mark.parametrize(
    ("ending", "out"),
    [
        ("y = Softmax(z)", "N, T, 4"),
        ("t = Transpose<perm=[1, 0, 2]>(z) y = LogSoftmax(t)", "T, N, 4"),
        ("y = Transpose<perm=[1, 0, 2]>(z)", "T, N, 4"),
        ("y = Transpose<perm=[0, 2, 1]>(z)", "N, 4, T"),
        ("t = Transpose<perm=[0, 2, 1]>(z) y = Softmax<axis=1>(t)", "N, 4, T"),
    ],
)
def test_any_layout_and_ending_trains_alike(fitted, ending, out):
    trainer = Trainer(two_layers(ending, out=out), **QUICK).fit(X, LISTS)
    assert_same_weights(trainer, fitted, atol=1e-5)
    assert_array_equal(trainer.predict(X), fitted.predict(X))
    assert_allclose(trainer.predict_proba(X), fitted.predict_proba(X), atol=1e-5)


def test_predictions_are_those_of_the_saved_file(fitted):
    longer = 3 * normal(9, 11, 3)
    (z,) = run(fitted.get_trained_onnx(), longer)
    assert_array_equal(fitted.predict(longer), padded([*map(collapsed, z.argmax(-1))], 11))
    assert_allclose(fitted.predict_proba(longer), softmax(z, -1), atol=1e-6)
    assert_allclose(fitted.losses(longer, LISTS[:9]), loss_and_gradient(z, Y[:9])[0], rtol=1e-5)
    assert_array_equal(fitted.classes_, range(4))
    assert_array_equal(pickle.loads(pickle.dumps(fitted)).predict(X), fitted.predict(X))


def test_the_score_is_one_minus_the_label_error_rate(fitted):
    def distance(a, b):
        if not a or not b:
            return len(a) + len(b)
        same = distance(a[1:], b[1:]) + (a[0] != b[0])
        return min(same, 1 + distance(a[1:], b), 1 + distance(a, b[1:]))

    read, weights = [row[row >= 0].tolist() for row in fitted.predict(3 * X)], np.arange(28)
    edits = [*map(distance, read, LISTS)]
    expected = 1 - weights @ edits / (weights @ [*map(len, LISTS)])
    assert len(set(edits)) > 3
    assert fitted.score(3 * X, LISTS, weights) == pytest.approx(expected)
    assert fitted.score(3 * X, read) == 1


def test_the_saved_file_records_the_loss():
    y = np.where(Y > 0, Y - 1, Y)
    first = Trainer(two_layers(), **QUICK | {"learning_loss": CTCLearningLoss(3)}).fit(X, y)
    second = Trainer(first.get_trained_onnx(), learning_rate=0.1, max_iter=1).fit(X, y)
    assert second.train_losses_[0] == pytest.approx(first.losses(X, y).mean())


@pytest.mark.slow
def test_a_fit_goes_on(fitted, tmp_path):
    trainer = clone(fitted).set_params(max_iter=1).fit(X, Y)
    trainer = pickle.loads(pickle.dumps(trainer)).set_params(learning_loss="auto", warm_start=True)
    assert_same_weights(trainer.fit(X, LISTS), fitted, atol=1e-6)
    assert len(trainer.partial_fit(X[:1, :2], [[]]).train_losses_) == 3
    with pytest.raises(ValueError, match="reads y in another way"):
        trainer.set_params(learning_loss="log_loss").fit(X, Y)
    resumed = clone(fitted).set_params(checkpoint=tmp_path)
    fit_until(resumed, 1, rows=X, y=LISTS)
    assert fit_until(resumed, None, rows=X, y=LISTS) == 1
    assert_same_weights(resumed, fitted, atol=1e-6)


def spoken(n_rows, n_frames=8, seed=0):
    """Frames that show their class, with silence as zeros."""
    paths = np.random.default_rng(seed).integers(0, 4, (n_rows, n_frames))
    return np.float32(np.eye(4)[paths][..., 1:]), [*map(collapsed, paths)]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (4, {"reinitialize": True}),
        (4, {"learning_rate": LearningRateAdam(0.05), "early_stopping": True}),
        (2, {"head": "replace"}),
        (5, {"head": "append", "weights_to_train": "head.*"}),
        (3, {"head": "extend", "learning_rate": LearningRateAdam(0.05)}),
    ],
    ids=str,
)
def test_it_learns(width, options):
    model = two_layers("y = Softmax(z)" if width < 5 else "y = Tanh(z)", width)
    trainer = Trainer(model, learning_loss="ctc", batch_size=16, random_state=0, **options)
    trainer.fit(*spoken(100))
    unseen, labels = spoken(20, 15, seed=1)
    assert trainer.score(unseen, labels) == 1
    scores = run(trainer.get_trained_onnx(), unseen)[-1]
    assert [*map(collapsed, scores.argmax(-1))] == labels


@pytest.mark.slow
def test_batches_of_changing_shapes_share_a_program_and_take_the_same_steps(recwarn):
    batches = [spoken(2 + n % 3, 3 + n, seed=n) for n in range(14)]
    batches[3] = batches[3][0], [[1] * 9, []]
    options = {"learning_loss": "ctc", "learning_rate": TWENTY_STEPS["learning_rate"]}
    trainer = Trainer(model := two_layers(), max_iter=1, tol=None, **options).fit_batches(batches)
    assert [str(each.message)[:32] for each in recwarn] == ["1 of 41 rows have too few frames"]
    w = {tensor.name: onnx.numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
    for x, y in batches:
        h = np.tanh(x @ w["w1"])
        dz = loss_and_gradient(h @ w["w2"] + w["b"], padded(y))[1] * np.float32(0.1 / len(x))
        dp = dz @ w["w2"].T * (1 - h * h)
        w["w1"] = w["w1"] - np.einsum("nti,ntj->ij", x, dp)
        w["w2"], w["b"] = w["w2"] - np.einsum("nti,ntj->ij", h, dz), w["b"] - dz.sum((0, 1))
    for name, weight in w.items():
        assert_allclose(trainer.trained_coef_[name], weight, atol=1e-4)
    with pytest.raises(ValueError, match="all 2 rows"):
        trainer.fit_batches([(X[:1], [[1] * 9]), (X[:1, :2], [[1, 1]])])


@pytest.mark.slow
def test_the_defaults_train_a_new_head_on_a_loader():
    batches = [(np.zeros((2, 4, 3), np.float32), [[], []])]
    batches += [spoken(8, 5 + n % 9, seed=n) for n in range(60)]
    trainer = Trainer(two_layers(), learning_loss="ctc", head="replace", max_iter=8, random_state=0)
    trainer.fit_batches(batches, validation=[spoken(9, 20, seed=99)])
    assert trainer.score(*spoken(20, 15, seed=100)) == 1


def test_it_may_be_one_of_several_losses(fitted):
    model = two_layers("y = Softmax(z) m = ReduceMean<keepdims=0>(h, axes)")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.array([1]), "axes"))
    model.graph.output.append(onnx.helper.make_tensor_value_info("m", 1, ["N", 6]))
    options = {"learning_loss": {"y": "ctc", "m": "squared_error"}, "loss_weights": {"m": 0}}
    trainer = Trainer(model, **QUICK | options).fit(X, {"y": LISTS, "m": normal(28, 6)})
    assert_same_weights(trainer, fitted, atol=1e-6)
    assert_array_equal(trainer.predict(X)["y"], fitted.predict(X))


@pytest.mark.parametrize("device", ["webgpu", "cuda"])
@pytest.mark.slow
def test_a_gpu_takes_the_same_steps(fitted, device):
    trainer = clone(fitted).set_params(device=need(device)).fit(X, Y)
    assert_same_weights(trainer, fitted, atol=1e-4)


@pytest.mark.parametrize(
    ("y", "options", "message"),
    [
        (np.maximum(Y, 0), {}, "Row 0 of y has the label 0, which is the blank"),
        (np.where(Y == 3, 4, Y), {}, "Row 2 of y has the label 4, which is none"),
        (np.maximum(Y, -1), {}, "label -1.*padding is -100"),
        (Y[:, ::-1], {}, "a label after -100"),
        (["ab"] * 28, {}, "class indices"),
        (Y / 3, {}, "class indices"),
        ([[1] * 4] * 28, {}, "too few frames for the labels of all 28 rows"),
        (Y, {"learning_loss": CTCLearningLoss(4)}, "blank is 4"),
        (Y, {"class_weight": "balanced"}, "class_weight"),
        (Y, {"model": None}, "CTC needs an ONNX model"),
        (Y, {"model": two_layers("y = Sigmoid(z)")}, "CTC needs a softmax"),
        (Y, {"model": two_layers("y = Flatten(z)", out="N, K")}, "each frame and class"),
    ],
)
def test_bad_input_is_refused(y, options, message):
    with pytest.raises(ValueError, match=message):
        OrtClassifier(**{"model": two_layers()} | QUICK | options).fit(X, y)


def test_what_cannot_do_ctc_says_so(fitted, tmp_path):
    with pytest.raises(ValueError, match="cannot hold CTC"):
        fitted.export_training_step(tmp_path / "step.onnx")
    with pytest.raises(TypeError, match="hand-written loop"):
        CTCLearningLoss().loss_gradient("cpu", Y, X)
    with pytest.raises(ValueError, match="CTCLearningLoss is for classifiers"):
        OrtRegressor(two_layers(), **QUICK).fit(X, Y)


@pytest.mark.slow
def test_the_command_line_decodes_and_does_not_train(fitted, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    onnx.save(fitted.get_trained_onnx(), "reader.onnx")
    np.savez("rows.npz", x=X, y=Y)
    assert main(["predict", "reader.onnx", "rows.npz", "-o", "read.npz"]) == 0
    assert_array_equal(np.load("read.npz")["prediction"], fitted.predict(X))
    for line in ("fit reader.onnx rows.npz -o new.onnx", "score reader.onnx rows.npz"):
        assert main([*line.split(), "--target", "y"]) == 1
        assert "With CTC" in capsys.readouterr().err
