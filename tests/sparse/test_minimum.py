"""Columns that are faint, rare or correlated do not keep a default fit from its minimum."""

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import (
    Lasso,
    LogisticRegression,
    MultiTaskLasso,
    Perceptron,
    Ridge,
    SGDClassifier,
)
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPRegressor

from onnxtrain import ElasticLearningPenalty, OrtClassifier, OrtRegressor
from tests.sparse.samples import WIDTH

N = 3000
rng = np.random.default_rng(0)
LEVELS, NOISE, NUMBERS = rng.integers(WIDTH, size=N), rng.normal(size=N), rng.normal(size=(N, 4))
ONE_HOT = sparse.csr_matrix((np.ones(N), (np.arange(N), LEVELS)), (N, WIDTH))
EFFECTS = rng.normal(size=WIDTH)[LEVELS]
SCATTERED = sparse.random(N, WIDTH, 0.005, format="csr", random_state=0)
YEARS, RATES = rng.integers(1990, 2020, N), 0.01 * rng.random(N) * (rng.random(N) < 0.4)
slow = pytest.mark.slow


def beside(columns, signal):
    return sparse.hstack([ONE_HOT, columns.reshape(N, -1)], "csr"), EFFECTS + signal + 0.1 * NOISE


CASES = {
    "correlated": beside(NUMBERS[:, :1] + 0.03 * NUMBERS, NUMBERS[:, 1] - NUMBERS[:, 2]),
    "faint": beside(0.03 * NUMBERS[:, 0], 3 * NUMBERS[:, 0]),
    "faint and often absent": beside(RATES, 1000 * RATES),
    "rare": beside(1.0 * (LEVELS < 3), 100 * (LEVELS < 3)),
    "years and their squares": beside(np.c_[YEARS, YEARS**2 / 2000], (YEARS - 2005) ** 2 / 64),
    "long tail": (ONE_HOT, np.exp(1.5 * EFFECTS + 0.2 * NOISE)),
    "all sizes": (
        SCATTERED @ sparse.diags(10 ** rng.uniform(-2.5, 0.5, WIDTH)),
        SCATTERED @ rng.normal(size=WIDTH) + 0.1 * NOISE,
    ),
}


def objective(model, fitted, X, y, weights=None):
    w = fitted.coef_.astype(float)
    if isinstance(model, LogisticRegression):
        losses = log_loss(y, fitted.predict_proba(X), normalize=False, sample_weight=weights)
        return model.C * losses + (w**2).sum() / 2
    squares = ((y - fitted.predict(X)) ** 2).sum()
    if isinstance(model, Ridge):
        return squares + model.alpha * (w**2).sum()
    return squares / 2 / N + model.alpha * np.linalg.norm(np.atleast_2d(w), axis=0).sum()


def assert_at_minimum(estimator, X, y, weights=None, dense=False):
    model, options = estimator.model, {} if weights is None else {"sample_weight": weights}
    exact = clone(model).set_params(tol=1e-8, max_iter=5000)
    exact.fit(X.toarray() if dense else X, y, **options)
    estimator.set_params(random_state=0).fit(X, y, **options)
    found, best = (objective(model, each, X, y, weights) for each in (estimator, exact))
    assert found == pytest.approx(best, rel=0.005)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=() if name == "correlated" else slow) for name in CASES]
)
def test_ridge(name):
    assert_at_minimum(OrtRegressor(Ridge(0.01)), *CASES[name])


@slow
@pytest.mark.parametrize(
    "estimator",
    [
        OrtRegressor(Ridge(1e-4), tol=None, max_iter=20),
        OrtRegressor(Ridge(1e-4, fit_intercept=False)),
        OrtRegressor(Lasso(1e-5), max_iter=20),
    ],
    ids=["tol=None", "no bias", "L1"],
)
def test_other_regressions(estimator):
    assert_at_minimum(estimator, *CASES["all sizes"])


@slow
def test_a_penalty_on_groups():
    X, y = CASES["faint"]
    estimator = OrtRegressor(MultiTaskLasso(3e-4), max_iter=30)
    assert_at_minimum(estimator, X, np.c_[y, EFFECTS], dense=True)


@slow
@pytest.mark.parametrize("weights", [None, np.exp(2 * NOISE)], ids=["alike", "uneven"])
def test_sorted_labels_and_sample_weights(weights):
    X, y = CASES["faint"]
    order = np.argsort(labels := np.digitize(y, [-1, 2]), kind="stable")
    estimator = OrtClassifier(LogisticRegression(C=10), shuffle=False)
    assert_at_minimum(estimator, X[order], labels[order], weights)


@slow
def test_a_search_that_runs_out_of_passes_warns():
    # Each column is told apart from its neighbours only through the whole chain.
    X = sparse.diags([1.0, -1.0], [0, 1], (WIDTH - 1, WIDTH), format="csr")
    estimator = OrtRegressor(Ridge(1e-9, fit_intercept=False), max_iter=2, random_state=0)
    with pytest.warns(ConvergenceWarning, match="still falling"):
        estimator.fit(X, 1 + NOISE[: WIDTH - 1])


@slow
def test_the_search_does_not_break_a_users_constraint():
    class Positive(ElasticLearningPenalty):
        def shrink(self, g, weight, step):
            return g.Relu(super().shrink(g, weight, step))

    estimator = OrtRegressor(Ridge(), learning_penalty=Positive(1e-5, 0), max_iter=5)
    with pytest.warns(ConvergenceWarning, match="its minimum is below"):
        estimator.set_params(random_state=0).fit(ONE_HOT, EFFECTS**3)
    assert estimator.coef_.min() == 0


@slow
@pytest.mark.parametrize("name", ["faint", "faint and often absent"])
def test_a_network_learns_from_a_faint_column(name):
    X, y = CASES[name]
    estimator = OrtRegressor(MLPRegressor(hidden_layer_sizes=(8,)), random_state=0, max_iter=30)
    assert estimator.fit(X[:2400], y[:2400]).score(X[2400:], y[2400:]) > 0.85


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "options",
    [
        {"model": Perceptron()},
        pytest.param({"model": Perceptron(fit_intercept=False, penalty="l2")}, marks=slow),
        pytest.param({"learning_loss": "perceptron", "model": SGDClassifier()}, marks=slow),
        pytest.param({"model": LogisticRegression(C=1e9)}, marks=slow),
    ],
    ids=["perceptron", "penalized", "as a loss", "no penalty"],
)
def test_a_classifier_without_a_useful_minimum_neither_vanishes_nor_explodes(options):
    estimator = OrtClassifier(**options, max_iter=20, random_state=0).fit(ONE_HOT, EFFECTS > 0)
    assert estimator.score(ONE_HOT, EFFECTS > 0) > 0.9
    assert np.abs(estimator.coef_).max() < 200
