"""`scoring`, against scikit-learn's scorers on fits that ended in the same epoch."""

import functools
import pickle

import numpy as np
import pandas as pd
import polars as pl
import pytest
from sklearn.base import clone
from sklearn.compose import make_column_transformer
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import f1_score, fbeta_score, get_scorer, make_scorer
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import ConvergenceError, OrtClassifier, OrtRegressor
from onnxtrain.estimator.monitoring.scoring import describe
from onnxtrain.model.network import FrozenPart
from onnxtrain.runtime import Backend
from onnxtrain.training import checkpoint
from tests.estimator.samples import CODES, TARGETS, X, assert_same_weights, network
from tests.runtime.test_devices import need
from tests.sparse import samples as sparse
from tests.support import normal, parse

EXACT = {"learning_rate": 0.1, "batch_size": 16, "max_iter": 3, "tol": None, "random_state": 0}
SOFTMAX = network("y = Softmax(z)")
FRAME = pd.DataFrame(X, columns=list("abcd"), index=np.arange(len(X))[::-1])
SCALED = make_pipeline(
    make_column_transformer((StandardScaler(), ["c", "a"])), LogisticRegression()
)
TAGGER = parse(
    "net (float[N, T, 4] x) => (float[N, T, 3] y) { z = MatMul(x, w) y = Softmax(z) }",
    w=normal(4, 3),
)


def fit(estimator, rows=X, y=CODES):
    return estimator.fit(rows[:50], y[:50], X_val=rows[50:], y_val=y[50:])


def scripted(*scores):
    """A scorer that gives these scores in turn, and keeps the estimators that it was shown."""

    def scorer(estimator, rows, y):
        scorer.seen.append(estimator)
        return scores[len(scorer.seen) - 1]

    scorer.seen = []
    return scorer


@pytest.mark.parametrize(
    ("estimator", "scoring", "rows", "y"),
    [
        (OrtClassifier(), "roc_auc", X, TARGETS["binary"]),
        (OrtClassifier(), "f1_macro", X, TARGETS["multiclass"]),
        (OrtClassifier(), "average_precision", X, TARGETS["multilabel"]),
        (OrtRegressor(), "neg_mean_absolute_error", X, TARGETS["multi"]),
        (OrtClassifier(SCALED), "neg_log_loss", FRAME, CODES),
        (OrtClassifier(SOFTMAX, 1), "neg_log_loss", X, CODES),
        (OrtClassifier(LogisticRegression()), "neg_log_loss", sparse.X, sparse.CODES),
    ],
    ids=["strings", "labels", "multilabel", "regression", "pipeline", "frozen", "sparse"],
)
def test_each_score_is_that_of_a_fit_that_ended_there(estimator, scoring, rows, y):
    estimator = clone(estimator).set_params(**EXACT)
    scored = fit(clone(estimator).set_params(scoring=scoring), rows, y)
    shorter = [fit(clone(estimator).set_params(max_iter=n), rows, y) for n in (1, 3)]
    expected = [get_scorer(scoring)(each, rows[50:], y[50:]) for each in shorter]
    np.testing.assert_allclose(scored.validation_scores_[::2], expected, rtol=1e-5)
    assert_same_weights(scored, shorter[-1])
    assert shorter[-1].validation_scores_.shape == (0,)


@pytest.mark.slow
def test_a_scorer_may_keep_its_estimator(engine):
    scored = fit(OrtClassifier(SOFTMAX, scoring=(scorer := scripted(0, 0, 0)), **EXACT))
    first, expected = scorer.seen[0], fit(OrtClassifier(SOFTMAX, **EXACT | {"max_iter": 1}))
    assert_same_weights(first, expected)
    np.testing.assert_allclose(first.predict_proba(X), expected.predict_proba(X), atol=1e-6)
    assert (first.n_iter_, scored.n_iter_) == (1, 3)


def test_more_epochs_compile_nothing_more_and_repeat_no_frozen_layer(monkeypatch):
    calls = []
    for owner, name in ((Backend, "compile"), (FrozenPart, "__call__")):

        def counted(*arguments, original=getattr(owner, name), name=name):  # noqa: B008
            calls[-1].append(name)
            return original(*arguments)

        monkeypatch.setattr(owner, name, counted)
    for n_epochs in (1, 4):
        calls.append([])
        fit(OrtClassifier(SOFTMAX, 1, scoring="accuracy", **EXACT | {"max_iter": n_epochs}))
    assert calls[0] == calls[1]
    assert "__call__" in calls[0]


def test_rows_that_a_scorer_edits_go_through_the_frozen_layers_again():
    def scorer(estimator, rows, y):
        rows += 1
        plain = pickle.loads(pickle.dumps(estimator.set_params(scoring=None)))
        return np.abs(estimator.predict_proba(rows) - plain.predict_proba(rows)).max()

    scored = fit(OrtClassifier(SOFTMAX, 1, scoring=scorer, **EXACT), X.copy())
    assert scored.validation_scores_.max() < 1e-6


@pytest.mark.parametrize(
    "form",
    [np.asarray, np.ndarray.tolist, lambda _: FRAME, lambda x: pl.DataFrame(x), lambda x: {"x": x}],
    ids=["array", "list", "pandas", "polars", "dict"],
)
def test_held_out_rows_come_as_they_were_given(form):
    def scorer(estimator, rows, y, sample_weight):
        assert type(rows) is type(form(X))
        assert type(y) is pd.Series
        matrix = rows["x"] if isinstance(rows, dict) else rows
        numbers = sample_weight.astype(int) - 1
        np.testing.assert_array_equal(matrix, X[numbers])
        np.testing.assert_array_equal(y, CODES[numbers])
        return -np.average(estimator.losses(rows, y), weights=sample_weight)

    estimator = OrtClassifier(SOFTMAX, scoring=scorer, early_stopping=True, **EXACT)
    estimator.fit(form(X), pd.Series(CODES, FRAME.index), np.arange(len(X)) + 1)
    np.testing.assert_allclose(-estimator.validation_scores_, estimator.validation_losses_, 1e-5)


def test_sample_weights_reach_a_named_scorer_or_are_said_not_to():
    estimator = OrtRegressor(scoring="neg_mean_squared_error", early_stopping=True, **EXACT)
    estimator.fit(X, TARGETS["single"], weights := np.arange(len(X)))
    np.testing.assert_allclose(
        -estimator.validation_scores_ / 2, estimator.validation_losses_, 1e-5
    )
    with pytest.warns(UserWarning, match="takes no sample_weight"):
        estimator.set_params(scoring="neg_max_error").fit(X, TARGETS["single"], weights)


def test_a_named_scorer_takes_the_labelled_positions_as_rows():
    rows, y = normal(70, 5, 4), np.random.default_rng(0).choice([0, 1, 2, -100], (70, 5))
    scored = fit(OrtClassifier(TAGGER, scoring="f1_macro", **EXACT), rows, y)
    kept = y[50:] != -100
    expected = f1_score(y[50:][kept], scored.predict(rows[50:])[kept], average="macro")
    assert scored.validation_scores_[-1] == pytest.approx(expected)


@pytest.mark.parametrize(("model", "rows"), [(SOFTMAX, X), (TAGGER, normal(90, 5, 4))])
def test_a_named_scorer_takes_a_soft_label_as_its_most_likely_class(model, rows):
    y = np.random.default_rng(0).dirichlet([1, 1, 1], rows.shape[:-1])
    scored = fit(OrtClassifier(model, scoring="f1_macro", **EXACT), rows, y)
    found = scored.predict(rows[50:]).ravel()
    expected = f1_score(y[50:].argmax(-1).ravel(), found, average="macro")
    assert scored.validation_scores_[-1] == pytest.approx(expected)


@pytest.mark.slow
@pytest.mark.parametrize("weights_to_train", [None, 1])
def test_a_device_gives_the_scores_of_the_cpu(weights_to_train):
    options = EXACT | {"scoring": "neg_log_loss", "early_stopping": True}
    found, expected = (
        fit(OrtClassifier(SOFTMAX, weights_to_train, device=device, **options))
        for device in (need("webgpu"), "cpu")
    )
    np.testing.assert_allclose(found.validation_scores_, expected.validation_scores_, rtol=1e-4)
    assert_same_weights(found, expected, atol=1e-4)


@pytest.mark.parametrize(
    ("scores", "best"),
    [([1, 3, 2, 2], 2), ([1, 3, 3, 3], 2), ([np.nan, -9, np.nan, np.nan], 2), ([1, 2, 2.05, 2], 3)],
    ids=["peak", "ties", "NaN", "within tol"],
)
@pytest.mark.filterwarnings("ignore:scoring gave NaN")
def test_early_stopping_follows_the_score(scores, best):
    options = EXACT | {"max_iter": 9, "tol": 0.1, "n_iter_no_change": 2, "early_stopping": True}
    scored = fit(OrtClassifier(scoring=scripted(*scores), **options))
    np.testing.assert_array_equal(scored.validation_scores_, scores)
    assert_same_weights(scored, fit(OrtClassifier(**EXACT | {"max_iter": best})))


def test_a_trained_model_is_kept_unless_an_epoch_scores_higher():
    estimator = OrtClassifier(SOFTMAX, early_stopping=True, **EXACT)
    fit(estimator.set_params(scoring=(scorer := scripted(5, 1, 5, 2))))
    assert estimator.validation_scores_.tolist() == [1, 5, 2]
    np.testing.assert_array_equal(estimator.trained_coef_["w1"], normal(4, 5) / 2)
    with pytest.warns(UserWarning, match="scoring gave NaN"):
        fit(estimator.set_params(scoring=(scorer := scripted(np.nan, 1, 5, 2))))
    assert_same_weights(estimator, scorer.seen[2])


@pytest.mark.parametrize("rows", [X, sparse.texts(90)[0]], ids=["dense", "sparse"])
@pytest.mark.slow
def test_the_automatic_rate_keeps_the_best_epoch(rows):
    estimator = OrtRegressor(scoring="r2", early_stopping=True, max_iter=12, random_state=0)
    y = np.asarray(rows @ normal(rows.shape[1]))
    fit(estimator, rows, y)
    best = estimator.validation_scores_.max()
    assert estimator.score(rows[50:], y[50:]) == pytest.approx(best, abs=1e-5)


def test_scores_go_on_in_a_warm_start_and_in_a_pickle():
    estimator = OrtClassifier(scoring="neg_log_loss", warm_start=True, **EXACT)
    twin = fit(pickle.loads(pickle.dumps(fit(estimator))))
    whole = fit(clone(estimator).set_params(max_iter=6))
    np.testing.assert_array_equal(twin.validation_scores_, whole.validation_scores_)


class Interrupting:
    """A scorer that presses Ctrl-C once, after the third epoch."""

    armed = True

    def __call__(self, estimator, rows, y):
        if estimator.n_iter_ == 3 and Interrupting.armed:
            Interrupting.armed = False
            raise KeyboardInterrupt
        assert estimator.n_iter_ >= 3 or Interrupting.armed, "The fit has started again."
        return [1.0, 4.0, np.nan, 3.0, 2.0][estimator.n_iter_ - 1]


@pytest.mark.filterwarnings("ignore:scoring gave NaN")
def test_a_resumed_fit_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    monkeypatch.setattr(checkpoint, "_WORK_PER_SAVE", -1)
    monkeypatch.setattr(Interrupting, "armed", True)
    estimator = OrtClassifier(early_stopping=True, checkpoint=tmp_path, **EXACT | {"max_iter": 5})
    with pytest.raises(KeyboardInterrupt):
        fit(estimator.set_params(scoring=Interrupting()))
    assert estimator.validation_scores_.tolist() == [1, 4]
    for other in (None, "accuracy"):
        fit(clone(estimator).set_params(scoring=other))
    assert len(list(tmp_path.iterdir())) == 1
    fit(estimator.set_params(scoring=Interrupting()))
    np.testing.assert_array_equal(estimator.validation_scores_, [1, 4, np.nan, 3, 2])
    assert_same_weights(estimator, fit(OrtClassifier(**EXACT | {"max_iter": 2})))
    assert not list(tmp_path.iterdir())


def test_scorers_that_differ_have_different_fingerprints():
    def scorers():
        def top(k):
            return lambda estimator, rows, y: k

        return [
            *map(get_scorer, ["f1_macro", "f1_micro", "accuracy"]),
            *(make_scorer(fbeta_score, beta=beta) for beta in (1, 2)),
            make_scorer(fbeta_score, beta=2, greater_is_better=False),
            *(make_scorer(f) for f in (lambda y, p: 1, lambda y, p: 2)),
            *(functools.partial(f1_score, average=average) for average in ("macro", "micro")),
            *map(top, [1, 2, [1], OrtClassifier()]),
            Interrupting(),
            lambda *_: described,
        ]

    described, again = ([repr(describe(scorer)) for scorer in scorers()] for _ in range(2))
    assert len(set(described)) == len(described)
    assert described == again
    assert " at 0x" not in "".join(described)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"scoring": "f2"}, ValueError, "not a valid scoring value"),
        ({"scoring": ["f1", "accuracy"]}, TypeError, "one scorer"),
        ({"scoring": lambda *_: {"a": 1}}, TypeError, "one number"),
        ({"scoring": "f1"}, ValueError, "came from scoring"),
        ({"scoring": "neg_log_loss", "learning_loss": "hinge"}, ValueError, "needs predict_proba"),
        (
            {"model": make_pipeline(StandardScaler(copy=False), LogisticRegression())},
            ValueError,
            "standardscaler__copy=True",
        ),
    ],
)
def test_a_scorer_that_cannot_work_leaves_no_fit(options, error, message):
    estimator = OrtClassifier(scoring="accuracy", **EXACT).set_params(**options)
    with pytest.raises(error, match=message):
        fit(estimator, X.copy())
    assert not hasattr(estimator, "n_iter_")


def test_scoring_needs_validation_rows():
    with pytest.raises(ValueError, match=r"early_stopping=True .* X_val and y_val"):
        OrtClassifier(scoring="accuracy").fit(X, CODES)
    with pytest.raises(ValueError, match="partial_fit does not take"):
        OrtClassifier(scoring="accuracy").partial_fit(X, CODES, classes=[0, 1, 2])


def test_divergence_is_not_blamed_on_the_scorer():
    estimator = OrtRegressor(scoring="r2", **EXACT | {"learning_rate": 1e38, "batch_size": 50})
    with pytest.raises(ConvergenceError):
        fit(estimator, 100 * X, TARGETS["single"])


@pytest.mark.slow
def test_dask_is_refused_by_name():
    da = pytest.importorskip("dask.array")
    with pytest.raises(ValueError, match="scoring does not work with Dask"):
        OrtClassifier(scoring="accuracy", early_stopping=True).fit(da.from_array(X), CODES)
