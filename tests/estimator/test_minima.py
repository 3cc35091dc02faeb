"""With the automatic loss and penalty, training ends where scikit-learn's own solvers do."""

import numpy as np
import pytest
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.svm import LinearSVC, LinearSVR

from onnxtrain import LearningRateAdam, LearningRateSGD, LearningRateSGDNesterov
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from tests.estimator.samples import TARGETS, X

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
