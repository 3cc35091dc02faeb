"""Probabilities as a classifier's y, and label smoothing."""

import pickle

import numpy as np
import onnx
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.special import expit, log_softmax, softmax
from sklearn.base import clone
from sklearn.feature_selection import SelectKBest
from sklearn.linear_model import LogisticRegression, SGDClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

from onnxtrain import NegLogLearningLoss, OrtClassifier
from onnxtrain.model.metadata import read_entry
from tests.estimator.samples import assert_same_weights
from tests.jobs.against_torch import TWENTY_STEPS, assert_follows_torch, import_torch, two_layers
from tests.runtime.test_devices import need
from tests.support import normal, parse, run
from tests.training.test_checkpoints import fit_until

X, SEQUENCES = normal(28, 3), normal(28, 5, 3)
P = softmax(2 * X @ normal(3, 4), -1)
HARD = P.argmax(1)
BY_POSITION = softmax(normal(28, 5, 4), -1) * (normal(28, 5, 1) > -1)
TAGS = np.where(BY_POSITION.any(-1), BY_POSITION.argmax(-1), -100)
QUICK = {"learning_rate": 0.1, "max_iter": 2, "random_state": 0}
WORDS = np.array(["ant", "bee", "cat", "dog"])


def dense(ending="y = Softmax(z)", width=4):
    return two_layers(ending, width, axes="N")


def named():
    """A classifier whose graph has its labels, and not in sorted order."""
    return parse(
        """g (float[N, 3] x) => (string[N] label, float[N, 4] p) {
            z = MatMul(x, w) p = Softmax(z) best = ArgMax<axis=1, keepdims=0>(p)
            label = Gather(names, best)
        }""",
        w=normal(3, 4, seed=1),
        names=WORDS[[2, 0, 3, 1]].astype(object),
    )


@pytest.mark.parametrize(
    ("rows", "y", "share"),
    [(X, P, 0), (X, P, 0.2), (X, HARD, 0.1), (SEQUENCES, TAGS, 0.1), (SEQUENCES, BY_POSITION, 0)],
    ids=["soft", "both", "smoothed", "smoothed by position", "soft by position"],
)
def test_cross_entropy_follows_pytorch(rows, y, share):
    def losses(z, y):
        y = y.movedim(-1, 1) if y.is_floating_point() else y
        options = {"reduction": "none", "label_smoothing": share}
        return import_torch().nn.functional.cross_entropy(z.movedim(-1, 1), y, **options)

    model = dense() if rows is X else two_layers()
    loss = NegLogLearningLoss(label_smoothing=share)
    trainer = OrtClassifier(model, learning_loss=loss, **TWENTY_STEPS).fit(rows, y)
    assert_follows_torch(trainer, rows, y, losses)


@pytest.mark.parametrize(
    ("ending", "kind", "share"), [("y = Sigmoid(z)", "auto", 0), ("y = Identity(z)", "ovr", 0.2)]
)
def test_separate_labels_follow_pytorch(ending, kind, share):
    def losses(z, y):
        entropy = import_torch().nn.functional.binary_cross_entropy_with_logits
        return entropy(z, (1 - share) * y + share / 2, reduction="none")

    y, loss = expit(normal(28, 4)), NegLogLearningLoss(kind, share)
    trainer = OrtClassifier(dense(ending), learning_loss=loss, **TWENTY_STEPS).fit(X, y)
    assert trainer.score(X, y) == trainer.score(X, y > 0.5)
    assert trainer.predict(X).shape == y.shape
    assert_follows_torch(trainer, X, y, losses)


def test_a_binary_model_takes_the_probability_of_its_second_class():
    def losses(z, y):
        entropy = import_torch().nn.functional.binary_cross_entropy_with_logits
        return entropy(z[:, 0], y, reduction="none")

    y = P[:, 0]
    fitted = LogisticRegression().fit(X, np.where(y > 0.5, "yes", "no"))
    a, b = (OrtClassifier(fitted, **QUICK).fit(X, each) for each in (y, np.c_[1 - y, y]))
    assert_same_weights(a, b, atol=0)
    trainer = OrtClassifier(dense("y = Sigmoid(z)", 1), **TWENTY_STEPS).fit(X, y)
    assert trainer.score(X, y) == (trainer.predict(X) == (y > 0.5)).mean()
    assert_follows_torch(trainer, X, y, losses)


def test_it_stays_a_classifier_and_takes_hard_labels_too():
    trainer = OrtClassifier(named(), **QUICK).fit(X, P, X_val=X, y_val=WORDS[HARD])
    assert_array_equal(trainer.classes_, WORDS)
    assert_array_equal(trainer.predict(X), run(trainer.get_trained_onnx(), X)[0])
    logs = np.log(trainer.predict_proba(X))
    assert_allclose(trainer.losses(X, P), -(P * logs).sum(1), rtol=1e-5)
    assert trainer.validation_losses_[-1] == pytest.approx(-logs[range(28), HARD].mean())
    assert trainer.score(X, P) == trainer.score(X, WORDS[HARD]) < 1
    frame = pd.DataFrame(P, columns=WORDS).iloc[:, ::-1]
    assert_same_weights(clone(trainer).fit(X, frame), trainer, atol=0)
    twin = pickle.loads(pickle.dumps(trainer))
    trainer.partial_fit(X, WORDS[HARD]).partial_fit(X, P)
    assert_same_weights(twin.partial_fit(X, np.eye(4)[HARD]).partial_fit(X, P), trainer, atol=1e-6)


def test_labels_that_only_the_metadata_has_are_kept():
    first = OrtClassifier(dense(), **QUICK).fit(X, WORDS[HARD])
    assert_array_equal(OrtClassifier(first.get_trained_onnx(), **QUICK).fit(X, P).classes_, WORDS)


def test_images_may_have_their_classes_first_or_last():
    model = parse(
        "g (float[N,3,H,W] x) => (float[N,4,H,W] y) { z = Conv(x, w) y = Softmax<axis=1>(z) }",
        w=normal(4, 3, 1, 1),
    )
    images, y = normal(6, 3, 4, 4), softmax(normal(6, 4, 4, 4), 1)
    first, last = (OrtClassifier(model, **QUICK).fit(images, p) for p in (y, np.moveaxis(y, 1, 3)))
    assert_same_weights(first, last, atol=0)
    (chances,) = run(first.get_trained_onnx(), images)
    assert_allclose(first.losses(images, y), -(y * np.log(chances)).sum((1, 2, 3)), rtol=1e-5)
    assert first.score(images, y) == (chances.argmax(1) == y.argmax(1)).mean()


def test_positions_without_a_label_are_not_scored():
    trainer = OrtClassifier(two_layers(), **QUICK).fit(SEQUENCES, BY_POSITION)
    assert trainer.score(SEQUENCES, BY_POSITION) == trainer.score(SEQUENCES, TAGS)


@pytest.mark.parametrize("n_classes", [2, 4])
@pytest.mark.slow
def test_a_linear_model_reaches_the_minimum_for_rows_weighted_by_class(n_classes):
    y = P[:, :n_classes] / P[:, :n_classes].sum(1, keepdims=True)
    rows, labels = np.repeat(X, n_classes, 0), np.tile(range(n_classes), 28)
    expected = LogisticRegression(tol=1e-8).fit(rows, labels, y.ravel())
    trainer = OrtClassifier(LogisticRegression(), random_state=0).fit(X, y)
    assert_allclose(trainer.predict_proba(X), expected.predict_proba(X), atol=5e-3)
    assert_array_equal(trainer.get_trained_sklearn().predict(X), trainer.predict(X))


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (make_pipeline(SelectKBest(k=2), MLPClassifier((5,))), {"early_stopping": True}),
        (dense(width=2), {"head": "replace"}),
        (dense(width=3), {"head": "extend"}),
    ],
    ids=["pipeline", "replace", "extend"],
)
@pytest.mark.slow
def test_a_new_last_layer_has_a_class_for_each_column(model, options):
    trainer = OrtClassifier(model, **QUICK, **options).fit(X, P)
    assert_array_equal(trainer.classes_, range(4))
    assert_allclose(trainer.losses(X, P), -(P * trainer.predict_log_proba(X)).sum(1), rtol=1e-5)


def test_a_row_weighs_as_much_as_its_classes_do():
    weighted = OrtClassifier(dense(), class_weight="balanced", **QUICK).fit(X, P)
    by_hand = OrtClassifier(dense(), **QUICK).fit(X, P, P @ (1 / P.sum(0)))
    assert_same_weights(weighted, by_hand, atol=1e-6)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (dense(), {}),
        (dense("y = Identity(z)"), {}),
        (dense(width=2), {"head": "replace"}),
        (MLPClassifier((5,)), {}),
    ],
    ids=["softmax", "logits", "head", "MLP"],
)
def test_a_loader_may_give_one_hot_rows_labels_and_mixed_rows(model, options):
    hot, mixed = np.eye(4)[HARD], (X[:9], P[:9])
    a, b = (
        OrtClassifier(model, **QUICK, **options).fit_batches([(X, y), mixed, (X, HARD)])
        for y in (hot, HARD)
    )
    assert_same_weights(a, b, atol=1e-6)
    assert_array_equal(a.predict(X), b.predict(X))


def test_one_label_in_each_row_is_still_multilabel_under_a_sigmoid():
    batches = [(X, np.eye(4)[HARD]), (X, P > 0.2), (X, P / 2)]
    trainer = OrtClassifier(dense("y = Sigmoid(z)"), **QUICK).fit_batches(batches)
    assert trainer.predict(X).shape == (28, 4)


@pytest.mark.slow
def test_a_checkpoint_resumes(tmp_path):
    loss = NegLogLearningLoss(label_smoothing=0.1)
    trainer = OrtClassifier(dense(), learning_loss=loss, checkpoint=tmp_path, **QUICK)
    fit_until(trainer, 1, rows=X, y=P)
    assert fit_until(clone(trainer).set_params(learning_loss="log"), None, rows=X, y=P) == 2
    assert fit_until(trainer, None, rows=X, y=P) == 1


def test_the_exported_step_takes_probabilities(tmp_path):
    trainer = OrtClassifier(named(), **QUICK).fit(X, P)
    trainer.export_training_step(tmp_path / "step.onnx")
    step = onnx.load(tmp_path / "step.onnx")
    state = {"weight.w": np.zeros((3, 4), "f"), "steps": np.int32([0])[0], "rate": np.float32(0)}
    loss, *_ = run(step, X, P, **{name: np.asarray(x) for name, x in state.items()})
    assert loss == pytest.approx(trainer.losses(X, P).mean())


@pytest.mark.parametrize("gpu", ["webgpu", "cuda"])
@pytest.mark.slow
def test_a_gpu_takes_the_same_steps(gpu):
    loss = NegLogLearningLoss(label_smoothing=0.1)
    a, b = (
        OrtClassifier(two_layers(), learning_loss=loss, device=device, **QUICK)
        for device in (need(gpu), "cpu")
    )
    assert_same_weights(a.fit(SEQUENCES, BY_POSITION), b.fit(SEQUENCES, BY_POSITION), atol=1e-5)


def test_smoothing_is_recorded_only_if_it_is_set():
    loss = NegLogLearningLoss(label_smoothing=0.3)
    first = OrtClassifier(dense(), learning_loss=loss, **QUICK).fit(X, HARD)
    second = OrtClassifier(first.get_trained_onnx(), **QUICK).fit(X, HARD)
    logs = log_softmax(first.decision_function(X), 1)
    expected = -(0.7 * logs[range(28), HARD] + 0.3 * logs.mean(1)).mean()
    assert second.train_losses_[0] == pytest.approx(expected)
    plain = OrtClassifier(
        dense("y = Identity(z)"), learning_loss=NegLogLearningLoss("ovr"), **QUICK
    )
    recorded = read_entry(plain.fit(X, HARD).get_trained_onnx())["learning_loss"]
    assert recorded == ["NegLogLearningLoss", {"multi_class": "ovr"}]


@pytest.mark.parametrize(
    ("model", "y", "message"),
    [
        (dense(), P * np.where(np.arange(28) == 5, 0.9, 1)[:, None], "row 5 of y they sum to 0.9"),
        (dense("y = Identity(z)"), P / 2, "must sum to 1.*multi_class='ovr'"),
        (None, P / 2, "must sum to 1"),
        (dense(), np.log(P), "between 0 and 1"),
        (dense("y = Sigmoid(z)"), 2 * P, "between 0 and 1"),
        (dense(width=3), P, "probabilities for 4 classes"),
        (None, P[:, 0], "continuous"),
        (dense(), P[:, 0], "probabilities for 2 classes"),
        (SGDClassifier(), P, "needs hard labels"),
    ],
)
def test_bad_probabilities_are_refused(model, y, message):
    with pytest.raises(ValueError, match=message):
        OrtClassifier(model, **QUICK).fit(X, y)


def test_a_fit_that_began_with_indicators_checks_the_sums_too():
    trainer = OrtClassifier(dense(), **QUICK).fit(X, np.eye(4)[HARD]).partial_fit(X, P)
    with pytest.raises(ValueError, match="must sum to 1"):
        trainer.partial_fit(X, P / 2)
