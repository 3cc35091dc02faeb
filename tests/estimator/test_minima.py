"""With the automatic loss and penalty, training ends where scikit-learn's own solvers do."""

import numpy as np
import pytest
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.svm import LinearSVC, LinearSVR

from onnxtrain import LearningRateAdam, LearningRateSGD, LearningRateSGDNesterov
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from tests.estimator.samples import TARGETS, X

# The same models go to scikit-learn's solvers, which need their settings.
pytestmark = pytest.mark.filterwarnings("ignore:.*solver does not run")

WEIGHTS = np.random.default_rng(0).uniform(0, 6, len(X))
EXACT = {"tol": 1e-10, "max_iter": 100_000}
RULES = [
    LearningRateSGD(0.8, learning_rate="constant"),
    LearningRateSGDNesterov(0.2, learning_rate="constant", momentum=0.7),
    LearningRateAdam(learning_rate=lambda epoch: 0.3 * 0.99**epoch, beta_1=0.7),
]


def reach(model, y, rule, weights=None, epochs=600, **options):
    trainer = Trainer(
        model, learning_rate=rule, max_iter=epochs, tol=None, random_state=0, **options
    )
    return trainer.fit(X, y, sample_weight=weights).trained_coef_


@pytest.mark.parametrize("weights", [None, WEIGHTS], ids=["plain", "weighted"])
@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
@pytest.mark.parametrize(
    ("model", "target", "has_zeros"),
    [
        (lm.Ridge(20), "multi", False),
        (lm.Lasso(0.2, **EXACT), "single", True),
        (lm.ElasticNet(0.4, l1_ratio=0.6, **EXACT), "single", True),
        (lm.LogisticRegression(C=0.1, **EXACT), "multiclass", False),
        (lm.LogisticRegression(C=0.1, l1_ratio=0.7, solver="saga", **EXACT), "binary", True),
    ],
    ids=lambda value: type(value).__name__,
)
def test_reaches_the_same_coefficients(model, target, has_zeros, rule, weights):
    peer = clone(model).fit(X, TARGETS[target], sample_weight=weights)
    found = reach(model, TARGETS[target], rule, weights)

    assert found["coef_"].shape == peer.coef_.shape
    np.testing.assert_allclose(found["coef_"], peer.coef_, atol=2e-4)
    # Softmax leaves the sum of the intercepts free.
    free = np.mean(found["intercept_"] - peer.intercept_) if target == "multiclass" else 0
    np.testing.assert_allclose(found["intercept_"] - free, peer.intercept_, atol=2e-4)
    np.testing.assert_array_equal(found["coef_"] == 0, peer.coef_ == 0)
    assert (peer.coef_ == 0).any() == has_zeros


@pytest.mark.parametrize(
    ("model", "target", "tolerance"),
    [
        (lm.LinearRegression(fit_intercept=False), "single", 1e-4),
        (lm.PoissonRegressor(alpha=0.3, **EXACT), "counts", 1e-4),
        (lm.RidgeClassifier(30, class_weight={3: 2, 5: 1, 8: 0.5}), "multiclass", 1e-4),
        (lm.RidgeClassifier(30, class_weight="balanced"), "multiclass", 1e-4),
        (lm.LogisticRegression(C=0.2, class_weight="balanced", **EXACT), "binary", 1e-4),
        (lm.HuberRegressor(alpha=0.5), "single", 5e-3),
        (LinearSVC(C=0.05, fit_intercept=False, **EXACT), "multiclass", 1e-4),
        (LinearSVC(C=0.02, penalty="l1", fit_intercept=False, **EXACT), "binary", 1e-4),
        (
            LinearSVR(
                C=0.05,
                epsilon=0.3,
                loss="squared_epsilon_insensitive",
                fit_intercept=False,
                **EXACT,
            ),
            "single",
            1e-4,
        ),
        (
            lm.SGDClassifier("log_loss", alpha=0.1, max_iter=3000, tol=None, random_state=0),
            "multiclass",
            1e-2,
        ),
        (
            lm.SGDClassifier("modified_huber", alpha=0.5, max_iter=3000, tol=None, random_state=0),
            "binary",
            1e-2,
        ),
        (
            lm.SGDRegressor("huber", epsilon=1, alpha=0.1, max_iter=3000, tol=None, random_state=0),
            "single",
            1e-2,
        ),
    ],
    ids=lambda value: type(value).__name__,
)
def test_other_objectives(model, target, tolerance):
    peer = clone(model).fit(X, TARGETS[target], sample_weight=WEIGHTS)
    rule = LearningRateSGDNesterov(0.1, learning_rate="constant", momentum=0.8)
    found = reach(model, TARGETS[target], rule, WEIGHTS, dtype="float64")

    np.testing.assert_allclose(found["coef_"], peer.coef_, atol=tolerance)
    assert ("intercept_" in found) == model.fit_intercept


@pytest.mark.parametrize("rule", RULES, ids=lambda rule: type(rule).__name__)
def test_warns_when_l1_zeroes_everything(rule):
    with pytest.warns(UserWarning, match="set every weight to zero"):
        found = reach(None, TARGETS["single"] / 10, rule, epochs=40, learning_penalty="elastic")
    assert not found["coef_"].any()


@pytest.mark.parametrize(
    ("model", "tolerance"),
    [
        (lm.RidgeClassifier(30), 1e-4),
        (lm.SGDClassifier("log_loss", alpha=0.1, max_iter=3000, tol=None, random_state=0), 1e-2),
        (lm.LogisticRegression(C=0.2, **EXACT), 1e-4),
        (LinearSVC(C=0.05, fit_intercept=False, **EXACT), 1e-4),
    ],
    ids=lambda value: type(value).__name__,
)
def test_each_model_balances_weighted_classes_in_its_own_way(model, tolerance):
    y, model = TARGETS["binary"], clone(model).set_params(class_weight="balanced")
    weights = WEIGHTS * np.where(y == "yes", 1, 0.2)
    peer = clone(model).fit(X, y, sample_weight=weights)
    found = reach(model, y, RULES[1], weights, epochs=200, dtype="float64")
    np.testing.assert_allclose(found["coef_"].ravel(), peer.coef_.ravel(), atol=tolerance)


@pytest.mark.parametrize(
    ("model", "target", "weights", "batch_size"),
    [
        (MLPRegressor(solver="lbfgs", tol=1e-10), "single", WEIGHTS, 30),
        (MLPClassifier(solver="lbfgs", tol=1e-10, batch_size=5), "multiclass", None, 30),
        (MLPRegressor(solver="sgd", batch_size=30, momentum=0, tol=0), "single", None, 90),
    ],
)
def test_an_mlps_alpha_is_divided_as_its_solver_divides_it(model, target, weights, batch_size):
    """Without a hidden layer there is one minimum."""
    model = clone(model).set_params(hidden_layer_sizes=(), alpha=20, random_state=0)
    peer = clone(model).set_params(learning_rate_init=0.01, max_iter=300, n_iter_no_change=300)
    peer.fit(X, TARGETS[target], sample_weight=weights)
    rule = LearningRateSGD(learning_rate=lambda epoch: 0.3 * 0.97**epoch)
    found = reach(model, TARGETS[target], rule, weights, epochs=200, batch_size=batch_size)
    np.testing.assert_allclose(found["coefs_[0]"], peer.coefs_[0], atol=1e-2)
