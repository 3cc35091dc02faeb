"""``head="extend"`` adds labels to a classifier, and keeps what it knows of the others."""

import pickle

import numpy as np
import onnx
import pytest
import skl2onnx
from scipy.special import expit
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.neural_network import MLPClassifier
from sklearn.svm import LinearSVC

from onnxtrain import LearningRateAdam, OrtClassifier, OrtRegressor, UnsupportedModelError
from tests.estimator.samples import network
from tests.support import normal, parse, require_extra, run

CODES = np.arange(80) % 4
X = 3 * np.eye(4, dtype=np.float32)[CODES] + normal(80, 4) / 2
WORDS = np.array(["ant", "eel", "cat", "bumblebee"])[CODES]
STILL = {"head": "extend", "learning_rate": 1e-30, "max_iter": 1}
LEARN = {"head": "extend", "learning_rate": LearningRateAdam(0.2), "max_iter": 40, "tol": None}
MLP = MLPClassifier(6, solver="lbfgs", alpha=1, random_state=0)
MODELS = [
    lm.LogisticRegression(),
    lm.SGDClassifier("log_loss", alpha=0.1, average=True, random_state=0),
    lm.SGDClassifier("modified_huber", alpha=0.1, random_state=0),
    lm.RidgeClassifierCV(),
    LinearSVC(fit_intercept=False),
    MLP,
]
each_count = pytest.mark.parametrize("n_known", [2, pytest.param(3, marks=pytest.mark.slow)])


def name(model):
    return f"{type(model).__name__}-{getattr(model, 'loss', '')}"


def fitted_on(model, n_known, y=WORDS):
    return clone(model).fit(X[n_known > CODES], y[n_known > CODES])


def assert_starts_as(trainer, old):
    """The old labels keep their scores, or with two labels their difference or their odds."""
    assert trainer.predict(X).tolist() == old.predict(X).tolist()
    columns = np.searchsorted(trainer.classes_, old.classes_)
    scores = trainer.decision_function(X)[:, columns]
    if hasattr(old, "predict_proba") and getattr(old, "loss", "") != "modified_huber":
        chances = trainer.predict_proba(X)[:, columns]
        np.testing.assert_allclose(
            chances / chances.sum(1)[:, None], old.predict_proba(X), atol=1e-5
        )
    else:
        own = scores if len(columns) > 2 else scores[:, 1]
        np.testing.assert_allclose(own, old.decision_function(X), atol=1e-5)


def assert_is_the_saved_file(trainer, rows=X):
    onnx.checker.check_model(saved := trainer.get_trained_onnx(), full_check=True)
    labels, scores = run(saved, rows)
    assert labels.tolist() == trainer.predict(rows).tolist()
    if isinstance(scores, list):
        scores = [[row[label] for label in trainer.classes_] for row in scores]
    method = getattr(trainer, "predict_proba", trainer.decision_function)
    np.testing.assert_allclose(scores, method(rows), atol=1e-5)
    return saved


@each_count
@pytest.mark.parametrize("model", MODELS, ids=name)
def test_a_fitted_model(model, n_known):
    old = fitted_on(model, n_known)
    before = pickle.dumps(old)
    assert_starts_as(OrtClassifier(old, **STILL).fit(X, WORDS), old)

    trainer = OrtClassifier(old, **LEARN).fit(X, WORDS)
    twin = trainer.get_trained_sklearn()
    assert trainer.classes_.tolist() == twin.classes_.tolist() == sorted(set(WORDS))
    assert trainer.score(X, WORDS) == twin.score(X, WORDS) > 0.95
    assert_is_the_saved_file(trainer)
    assert pickle.dumps(old) == before
    if hasattr(twin, "partial_fit"):
        assert twin.partial_fit(X, WORDS).score(X, WORDS) > 0.9


@pytest.mark.slow
@each_count
@pytest.mark.parametrize("model", MODELS, ids=name)
def test_our_own_export(model, n_known):
    old = fitted_on(model, n_known)
    saved = OrtClassifier(old, **STILL).fit(X[:2], WORDS[:2]).get_trained_onnx()
    trainer = OrtClassifier(saved, **STILL).fit(X, WORDS)
    assert_starts_as(trainer, old)
    assert_is_the_saved_file(trainer)


@each_count
@pytest.mark.parametrize(
    ("model", "y", "dtype"),
    [
        (lm.LogisticRegression(), WORDS, np.float32),
        (lm.LogisticRegression(), np.array([9, 2, 5, -1])[CODES], np.float64),
        (MLP, np.array([9, 2, 5, -1])[CODES], np.float32),
    ],
)
def test_a_file_from_skl2onnx_keeps_its_outputs_and_names(model, y, dtype, n_known):
    old, rows = fitted_on(model, n_known, y), X.astype(dtype)
    options = {"zipmap": dtype == np.float32}
    saved = skl2onnx.to_onnx(old, rows[:1], target_opset=21, options=options)
    assert_starts_as(OrtClassifier(saved, **STILL).fit(rows, y), old)

    trainer = OrtClassifier(saved, **LEARN).fit(rows, y)
    assert trainer.score(rows, y) > 0.95
    extended = assert_is_the_saved_file(trainer, rows)
    assert [x.name for x in extended.graph.output] == [x.name for x in saved.graph.output]
    same = OrtClassifier(saved, **STILL).fit(rows[:2], y[:2])
    assert list(trainer.trained_coef_) == list(same.trained_coef_)
    assert OrtClassifier(extended, **STILL).fit(rows, y).score(rows, y) > 0.95


@pytest.mark.parametrize("ending", ["Identity(z)", "Softmax(z)", "LogSoftmax(z)"])
def test_a_network_without_labels_counts_on(ending):
    model = network(f"y = {ending}")
    extended = OrtClassifier(model, **STILL).fit(X, CODES).get_trained_onnx()
    onnx.checker.check_model(extended, full_check=True)
    (old,), (new,) = run(model, X), run(extended, X)
    if ending != "Identity(z)":
        old, new = (np.exp(x) if "Log" in ending else x for x in (old, new))
        np.testing.assert_allclose(new.sum(1), 1, atol=1e-6)
        new = new / (1 - new[:, 3:])
    np.testing.assert_allclose(new[:, :3], old, atol=1e-6)


def test_a_single_logit_becomes_a_softmax():
    model = network(width=1)
    trainer = OrtClassifier(model, output="z", **STILL).partial_fit(X[:3], CODES[:3])
    chances = trainer.partial_fit(X, CODES).predict_proba(X)
    np.testing.assert_allclose(
        chances[:, 1] / chances[:, :2].sum(1), expit(run(model, X)[0][:, 0]), atol=1e-6
    )
    assert run(trainer.get_trained_onnx(), X)[0].shape == (80, 4)


def test_a_tagger_keeps_its_other_outputs():
    model = parse(
        """g (float[N, T, 4] x) => (float[N, T, 3] logits, float[N, T, 4] h) {
            h = Tanh(x) turned = Transpose(w) [tag] logits = MatMul(h, turned)
        }""",
        w=normal(3, 4),
    )
    rows, tags = X.reshape(16, 5, 4), CODES.reshape(16, 5).copy()
    tags[:, 0] = -100
    trainer = OrtClassifier(model, "tag", **LEARN).fit(rows, tags)
    logits, hidden = run(trainer.get_trained_onnx(), rows)
    assert trainer.score(rows, tags) > 0.9
    np.testing.assert_array_equal(logits.argmax(-1), trainer.predict(rows))
    np.testing.assert_allclose(hidden, np.tanh(rows), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "head"),
    [(None, None), (MLPClassifier(6), "extend"), (network(width=2), None), (network(), "replace")],
)
@pytest.mark.parametrize("method", [pytest.param("fit", marks=pytest.mark.slow), "partial_fit"])
def test_a_label_that_appears_in_a_continued_fit(model, head, method):
    trainer = OrtClassifier(model, **LEARN | {"head": head}, warm_start=True, random_state=0)
    old = pickle.loads(pickle.dumps(trainer.fit(X[CODES < 2], WORDS[CODES < 2])))
    if head != "extend":
        with pytest.raises(ValueError, match=r"does not know.*head='extend'"):
            getattr(trainer, method)(X, WORDS)
    getattr(trainer.set_params(**STILL), method)(X[CODES < 3], WORDS[CODES < 3])
    assert_starts_as(trainer, old)

    trainer = pickle.loads(pickle.dumps(trainer)).set_params(**LEARN).fit(X, WORDS)
    assert trainer.score(X, WORDS) > 0.95
    assert trainer.n_iter_ == 81
    columns = run(trainer.get_trained_onnx(), X)[-1].argmax(1)
    np.testing.assert_array_equal(trainer.classes_[columns], trainer.predict(X))


def test_classes_may_name_labels_ahead_of_their_rows():
    trainer = OrtClassifier(**STILL).partial_fit(X[:2], CODES[:2])
    assert trainer.partial_fit(X[:3], CODES[:3], classes=[7]).classes_.tolist() == [0, 1, 2, 7]
    search = OrtClassifier(lm.RidgeClassifierCV(), **STILL | {"head": None})
    search.partial_fit(X[CODES < 2], CODES[CODES < 2], classes=range(4))
    assert search.get_trained_sklearn().classes_.tolist() == [0, 1, 2, 3]


def test_without_a_new_label_nothing_changes():
    y = CODES % 3
    plain = OrtClassifier(network(), **LEARN | {"head": None}, random_state=0).fit(X, y)
    extended = OrtClassifier(network(), **LEARN, random_state=0).fit(X, y)
    assert extended.get_trained_onnx() == plain.get_trained_onnx()


@pytest.mark.slow
def test_a_label_in_one_row_of_a_dask_array():
    require_extra("dask")
    import dask.array as da
    from distributed import Client

    rows, y = np.tile(X, (300, 1)), np.tile(CODES % 3, 300)
    y[1] = 3
    with Client(processes=False, n_workers=1, threads_per_worker=1, dashboard_address=None):
        trainer = OrtClassifier(warm_start=True, **STILL).fit(X, CODES % 3)
        assert len(trainer.fit(da.from_array(rows), da.from_array(y)).classes_) == 4


@pytest.mark.parametrize(
    ("trainer", "y", "error", "message"),
    [
        (OrtRegressor(**STILL), CODES, ValueError, "this is a regressor"),
        (OrtClassifier(network(), **STILL), WORDS, ValueError, "does not name its classes"),
        (OrtClassifier(network(), **STILL), 2 * CODES, ValueError, "with no gap"),
        (OrtClassifier(network()), CODES, ValueError, "head='extend' to add columns"),
        (OrtClassifier(fitted_on(LinearSVC(), 2), **STILL), CODES, ValueError, "do not mix"),
        (OrtClassifier(network("y = Mul(z, z)"), **STILL), CODES, UnsupportedModelError, "dense"),
        (
            OrtClassifier(network("y = Mul(z, z)"), output="z", **STILL),
            CODES,
            UnsupportedModelError,
            "its output 'y' is no plain label",
        ),
        (
            OrtClassifier(
                parse(
                    """g (float[N, 4] x) => (float[N, 3] y) {
                        a = MatMul(x, w) h = Gemm<transB=1>(a, w) y = MatMul(h, w)
                    }""",
                    w=normal(4, 3),
                ),
                **STILL,
            ),
            CODES,
            UnsupportedModelError,
            "something else reads the weights",
        ),
    ],
)
def test_what_cannot_be_extended(trainer, y, error, message):
    with pytest.raises(error, match=message):
        trainer.fit(X, y)
