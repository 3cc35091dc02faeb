"""`learning_rate="auto"` serves unseen rows, and takes a linear model to its minimum."""

import warnings

import numpy as np
import pytest
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.datasets import load_diabetes, load_digits
from sklearn.exceptions import ConvergenceWarning
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import scale

from onnxtrain import ElasticLearningPenalty, OrtClassifier, OrtRegressor
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from tests.support import normal, parse
from tests.training.test_checkpoints import fit_until

IMAGES, DIGITS = load_digits(return_X_y=True)
ORDER = np.random.default_rng(0).permutation(len(DIGITS))
IMAGES, DIGITS = scale(IMAGES)[ORDER], DIGITS[ORDER]
OLD, NEW, TEST = slice(800), slice(800, 1200), slice(1200, None)


@pytest.fixture(scope="module")
def deployed():
    return lm.LogisticRegression().fit(IMAGES[OLD], DIGITS[OLD])


def spectra(n_rows=150, n_features=40):
    """Columns that are nearly the same, with the signal in their faint differences."""
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(n_rows, n_features))
    turn = np.linalg.qr(rng.normal(size=(n_features, n_features)))[0]
    X = (factors * np.geomspace(10, 1e-3, n_features)) @ turn + 3
    return X, factors[:, ::5].sum(1) + 0.1 * rng.normal(size=n_rows)


@pytest.mark.filterwarnings("ignore:y has only")
@pytest.mark.parametrize("n_rows", [1, 3, 8, 20, 200])
def test_an_update_with_like_rows_keeps_what_the_model_knew(deployed, n_rows):
    trainer = Trainer(deployed, random_state=0).fit(IMAGES[NEW][:n_rows], DIGITS[NEW][:n_rows])
    test = IMAGES[TEST], DIGITS[TEST]
    assert trainer.score(*test) > deployed.score(*test) - 0.02


def test_a_stream_of_like_rows_keeps_it_too(deployed):
    trainer, test = Trainer(deployed, random_state=0), (IMAGES[TEST], DIGITS[TEST])
    for rows in np.arange(800, 1200).reshape(-1, 20):
        with warnings.catch_warnings(action="ignore"):
            trainer.partial_fit(IMAGES[rows], DIGITS[rows])
        assert trainer.score(*test) > deployed.score(*test) - 0.02
    assert not np.array_equal(trainer.coef_, deployed.coef_.astype(np.float32))


def test_an_update_with_shifted_rows_adapts(deployed):
    moved = np.roll(IMAGES, 1, axis=1)
    trainer = Trainer(deployed, random_state=0).fit(moved[NEW], DIGITS[NEW])
    assert deployed.score(moved[TEST], DIGITS[TEST]) < 0.6
    assert trainer.score(moved[TEST], DIGITS[TEST]) > 0.88


@pytest.mark.parametrize(("n_rows", "least"), [(20, 0.3), (200, 0.48)])
def test_an_update_follows_an_offset_in_the_targets(n_rows, least):
    X, y = load_diabetes(return_X_y=True, scaled=False)
    start = lm.LinearRegression().fit(X[200:], y[200:])
    trainer = Trainer(start, random_state=0).fit(X[:n_rows], y[:n_rows] + 80)
    assert start.score(X, y + 80) < 0
    assert trainer.score(X, y + 80) > least


def test_the_users_validation_rows_judge_an_update(deployed):
    moved = np.roll(IMAGES, 1, axis=1)
    trainer = Trainer(deployed, early_stopping=True, learning_penalty=None, random_state=0)
    trainer.fit(moved[NEW][:15], DIGITS[NEW][:15], X_val=moved[OLD], y_val=DIGITS[OLD])
    test = moved[TEST], DIGITS[TEST]
    assert trainer.score(*test) > deployed.score(*test) + 0.1


def test_an_untrained_file_learns_four_rows_by_heart():
    text = (
        "xor (float[N, 2] x) => (float[N, 2] y) { a = Gemm(x, w, b) h = Tanh(a) y = MatMul(h, v) }"
    )
    model = parse(text, w=normal(2, 16), b=normal(16, seed=1), v=0.01 * normal(16, 2, seed=2))
    X, y = [[0, 0], [0, 1], [1, 0], [1, 1]], [0, 1, 1, 0]
    assert OrtClassifier(model, random_state=0).fit(X, y).score(X, y) == 1


def test_a_rehearsal_that_runs_out_of_steps_risks_nothing(deployed, monkeypatch):
    monkeypatch.setattr("onnxtrain.training.auto.rehearsal._SECONDS", (0, 12e-4))
    monkeypatch.setattr("onnxtrain.training.trainer.LocalTrainer.seconds_per_step", lambda *_: 1e-4)
    trainer = Trainer(deployed, random_state=0).fit(IMAGES[NEW][:20], DIGITS[NEW][:20])
    test = IMAGES[TEST], DIGITS[TEST]
    assert trainer.score(*test) > deployed.score(*test) - 0.02


def test_an_update_without_most_classes_warns(deployed):
    rows = DIGITS[NEW] < 2
    with pytest.warns(UserWarning, match="only 2 of the model's 10 classes"):
        Trainer(deployed, max_iter=1).fit(IMAGES[NEW][rows], DIGITS[NEW][rows])


def test_an_update_learns_a_new_label_from_a_few_rows():
    known = DIGITS[OLD] < 9
    start = lm.LogisticRegression().fit(IMAGES[OLD][known], DIGITS[OLD][known])
    trainer = Trainer(start, head="extend", random_state=0).fit(IMAGES[NEW][:80], DIGITS[NEW][:80])
    right = trainer.predict(IMAGES[TEST]) == DIGITS[TEST]
    assert right[DIGITS[TEST] == 9].mean() > 0.5
    assert right[DIGITS[TEST] < 9].mean() > 0.93


def test_rows_that_help_nothing_leave_the_weights_and_warn():
    X, y = spectra()
    start = lm.LinearRegression().fit(X, y)
    with pytest.warns(ConvergenceWarning, match="starting weights were kept"):
        trainer = Trainer(start, random_state=0).fit(X[:60], y[:60])
    np.testing.assert_array_equal(trainer.get_trained_sklearn().coef_, start.coef_)


def test_a_penalty_that_the_user_sets_is_followed(deployed):
    trainer = Trainer(deployed, learning_penalty=ElasticLearningPenalty(0.01, 0), random_state=0)
    assert np.mean(trainer.fit(IMAGES[NEW], DIGITS[NEW]).coef_ == 0) > 0.5


@pytest.mark.parametrize("early_stopping", [False, True])
def test_an_mlp_does_not_overfit_a_small_table(early_stopping):
    X, y = load_diabetes(return_X_y=True)
    linear = lm.LinearRegression().fit(X[:300], y[:300]).score(X[300:], y[300:])
    trainer = Trainer(MLPRegressor(), early_stopping=early_stopping, random_state=0)
    assert trainer.fit(X[:300], y[:300]).score(X[300:], y[300:]) > linear - 0.04


def test_a_new_model_warns_if_there_is_nothing_to_learn():
    noise = np.random.default_rng(0).normal(size=(100, 31))
    with pytest.warns(ConvergenceWarning, match="learns next to nothing"):
        trainer = OrtClassifier(random_state=0).fit(noise[:, 1:], noise[:, 0] > 0)
    assert np.abs(trainer.predict_proba(noise[:, 1:]) - 0.5).max() < 0.1


@pytest.mark.filterwarnings("error::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize("factor", [1, 1e-4])
@pytest.mark.parametrize(
    ("model", "n_rows"),
    [
        (lm.LinearRegression(), 150),
        (lm.Ridge(1e-3), 150),
        (lm.Ridge(1e-3, fit_intercept=False), 150),
        (lm.Ridge(1e-3), 25),
    ],
    ids=["least squares", "ridge", "no intercept", "fewer rows than columns"],
)
def test_correlated_columns_give_the_exact_solution(model, n_rows, factor):
    X, y = spectra()
    fitted = X[:n_rows], factor * y[:n_rows], np.linspace(0, 2, n_rows)
    expected = clone(model).fit(*fitted).predict(X)
    found = Trainer(model, random_state=0).fit(*fitted).predict(X)
    np.testing.assert_allclose(found, expected, atol=0.01 * expected.std())


def test_a_warm_start_follows_the_path_of_minima():
    X, y = spectra()
    trainer = Trainer(lm.Ridge(1e-3), warm_start=True, random_state=0).fit(X, y)
    found = trainer.set_params(model__alpha=100).fit(X, y).predict(X)
    np.testing.assert_allclose(found, lm.Ridge(100).fit(X, y).predict(X), atol=0.01)


@pytest.mark.parametrize("model", [lm.Ridge(1e-3), lm.Lasso(1e-4)], ids=["ridge", "lasso"])
def test_a_linear_fit_that_ends_far_from_its_minimum_warns(model):
    with pytest.warns(ConvergenceWarning, match="its minimum is below") as caught:
        Trainer(model, max_iter=1, batch_size=2, random_state=0).fit(*spectra())
    claimed = float(str(caught[0].message).split("below ")[1].split(". ")[0])
    X, y = spectra()
    assert claimed > np.mean((lm.LinearRegression().fit(X, y).predict(X) - y) ** 2) / 2


def test_a_stream_after_a_whitened_fit_copes_with_unscaled_features():
    rng = np.random.default_rng(0)
    years = rng.uniform(0, 50, 400)
    X, y = np.c_[years, years**2], 0.08 * years - 0.001 * years**2 + 0.1 * rng.normal(size=400)
    trainer = OrtRegressor(random_state=0).fit(X, y)
    before = trainer.score(X, y)
    assert trainer.partial_fit(X[:50], y[:50]).score(X, y) > before - 0.001


def test_other_rows_after_a_whitened_fit_take_small_steps():
    X, y = spectra()
    trainer = OrtRegressor(random_state=0).fit(X, y)
    before = trainer.coef_.copy()
    trainer.partial_fit(np.random.default_rng(1).normal(size=X.shape), y)
    assert 0 < np.abs(trainer.coef_ - before).max() < 0.1


@pytest.mark.parametrize("model", [lm.Ridge(), lm.Lasso(0.01)], ids=["whitened", "momentum"])
def test_a_resumed_linear_fit_ends_with_the_same_bits(model, tmp_path):
    X, y = spectra()
    trainer = Trainer(model, max_iter=5, random_state=0, checkpoint=tmp_path)
    whole = clone(trainer).fit(X, y)
    fit_until(trainer, 2, rows=X, y=y)
    assert fit_until(trainer, None, rows=X, y=y) == 3
    np.testing.assert_array_equal(trainer.coef_, whole.coef_)


def test_a_stream_after_an_interrupted_update_keeps_its_small_steps(deployed):
    moved, test = IMAGES + 0.3, (IMAGES[TEST] + 0.3, DIGITS[TEST])
    trainer = Trainer(deployed, random_state=0)
    fit_until(trainer, 1, KeyboardInterrupt, moved[NEW][:60], DIGITS[NEW][:60])
    before = trainer.coef_.copy()
    trainer.partial_fit(moved[NEW][:60], DIGITS[NEW][:60])
    assert 0 < np.abs(trainer.coef_ - before).max() < 0.011
    assert trainer.score(*test) > deployed.score(*test) - 0.01
