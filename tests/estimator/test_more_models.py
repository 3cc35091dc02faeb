"""Quantiles, deviances, group penalties, and models that have searched for their parameters."""

import pickle

import numpy as np
import onnx
import pytest
from scipy.optimize import minimize
from sklearn import linear_model as lm
from sklearn.base import clone, is_classifier
from sklearn.frozen import FrozenEstimator
from sklearn.metrics import mean_pinball_loss, mean_tweedie_deviance
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import (
    Builder,
    LearningRateAdam,
    LearningRateSGD,
    OrtRegressor,
    QuantileLearningLoss,
    TweedieLearningLoss,
    UnsupportedModelError,
)
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.learning import GroupLearningPenalty
from onnxtrain.runtime import Backend
from tests.estimator.samples import TARGETS, X
from tests.support import normal, run

# The same models go to scikit-learn's solvers, which need their settings.
pytestmark = pytest.mark.filterwarnings("ignore:.*solver does not run", "ignore::FutureWarning")

Y = TARGETS | {"positive": np.random.default_rng(0).gamma(8, (5 + X[:, 0] - 0.5 * X[:, 1]) / 10)}
WEIGHTS = np.random.default_rng(0).uniform(0.2, 3, len(X))
EXACT = {"tol": 1e-11, "max_iter": 100_000}
STEP = LearningRateSGD(0.1, learning_rate="constant")
ONE_STEP = {"learning_rate": STEP, "max_iter": 1, "dtype": "float64"}


def name(value):
    return value if isinstance(value, str) else type(value).__name__


def logistic_search(l1_ratio):
    search = lm.LogisticRegressionCV(l1_ratios=[l1_ratio], solver="saga", cv=2, **EXACT)
    grid = {"alphas": [5.0, 9.0]} if hasattr(search, "alphas") else {"Cs": [0.2, 0.11]}
    return search.set_params(**grid)


SMOOTH = [
    (lm.GammaRegressor(alpha=0.3, **EXACT), "positive"),
    *(
        (lm.TweedieRegressor(power=power, link=link, alpha=0.3, **EXACT), "positive")
        for power, link in [
            (-1, "log"), (0, "auto"), (0, "log"), (0.5, "auto"), (1, "auto"), (3, "auto"),
            (-1, "auto"), (1, "identity"), (1.5, "identity"), (2, "identity"),
        ]
    ),
    (lm.TweedieRegressor(power=1.5, alpha=0.3, **EXACT), "counts"),
    (lm.MultiTaskLasso(0.3, **EXACT), "multi"),
    (lm.MultiTaskElasticNet(0.4, l1_ratio=0.6, **EXACT), "multi"),
    (lm.LassoLars(0.2), "single"),
    (lm.RidgeCV([20, 50]), "multi"),
    (lm.RidgeClassifierCV([20, 50], class_weight="balanced"), "multiclass"),
    (lm.LassoCV(alphas=[0.2, 0.3], cv=2, **EXACT), "single"),
    (lm.LassoLarsCV(cv=2), "single"),
    (lm.ElasticNetCV(alphas=[0.2, 0.3], l1_ratio=[0.3, 0.6], cv=2, **EXACT), "single"),
    (lm.MultiTaskLassoCV(alphas=[0.2, 0.3], cv=2, **EXACT), "multi"),
    (lm.MultiTaskElasticNetCV(alphas=[0.2, 0.3], l1_ratio=[0.3, 0.6], cv=2, **EXACT), "multi"),
    (logistic_search(0), "multiclass"),
    (logistic_search(0.7), "binary"),
]  # fmt: skip


@pytest.mark.parametrize(("model", "target"), SMOOTH, ids=name)
def test_scikit_learns_solution_is_where_a_step_stays_and_it_exports(model, target):
    y = Y[target]
    weights = (
        {} if "Lars" in name(model) or "MultiTask" in name(model) else {"sample_weight": WEIGHTS}
    )
    peer = clone(model).fit(X, y, **weights)
    trainer = Trainer(peer, **ONE_STEP).fit(X, y, **weights)
    twin = trainer.get_trained_sklearn()

    assert type(twin) is type(peer)
    assert twin.coef_.shape == peer.coef_.shape
    np.testing.assert_allclose(twin.coef_, peer.coef_, atol=1e-7)
    np.testing.assert_allclose(twin.intercept_, peer.intercept_, atol=1e-7)
    np.testing.assert_array_equal(twin.coef_ == 0, peer.coef_ == 0)
    unpenalized = Trainer(peer, learning_penalty=None, **ONE_STEP).fit(X, y, **weights)
    assert abs(unpenalized.trained_coef_["coef_"] - peer.coef_).max() > 1e-5

    onnx.checker.check_model(exported := trainer.get_trained_onnx(), full_check=True)
    for found in (trainer.predict(X), run(exported, X)[0].reshape(y.shape)):
        if is_classifier(peer):
            np.testing.assert_array_equal(found, peer.predict(X))
        else:
            np.testing.assert_allclose(found, peer.predict(X), atol=1e-5)


@pytest.mark.parametrize("link", ["log", "identity"])
@pytest.mark.parametrize("power", [-1.5, 0, 1, 1.3, 2, 3])
def test_the_tweedie_loss_is_half_the_deviance(power, link):
    y = Y["positive"][:20] * (np.arange(20) % 4 > 0 if power < 2 else 1) - 2 * (power <= 0)
    mean = np.exp(X[:20, 0] / 2)
    scores = np.log(mean) if link == "log" else mean
    found = TweedieLearningLoss(power, link).loss_scores("cpu", y, scores).numpy()
    wanted = [
        mean_tweedie_deviance([a], [b], power=power) / 2 for a, b in zip(y, mean, strict=True)
    ]
    np.testing.assert_allclose(found, wanted, rtol=1e-9)


def test_a_mean_below_zero_is_pushed_back():
    y, mean = np.array([0.0, 0, 2, 2]), np.array([-1.0, 0, -1, 0])
    loss, gradient = TweedieLearningLoss(1.5, "identity").loss_gradient("cpu", y, mean)
    assert np.isfinite(loss.numpy())
    assert (gradient.numpy() < 0).all()


def test_a_quantile_regressor_has_scikit_learns_objective():
    y = Y["single"]
    model = lm.QuantileRegressor(quantile=0.8, alpha=0.05)
    peer = clone(model).fit(X, y, sample_weight=WEIGHTS)

    def objective(fitted):
        pinball = mean_pinball_loss(y, fitted.predict(X), alpha=0.8, sample_weight=WEIGHTS)
        return pinball + 0.05 * abs(fitted.coef_).sum()

    at_minimum = Trainer(peer, **ONE_STEP).fit(X, y, WEIGHTS)
    assert at_minimum.train_losses_[0] == pytest.approx(objective(peer))

    rule = LearningRateSGD(0.5, learning_rate="cosine")
    trainer = Trainer(model, learning_rate=rule, max_iter=400, tol=None).fit(X, y, WEIGHTS)
    assert 0 <= objective(trainer.get_trained_sklearn()) - objective(peer) < 1e-4
    exported = run(trainer.get_trained_onnx(), np.float32(X))[0]
    np.testing.assert_allclose(exported.ravel(), trainer.predict(X), atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "target"),
    [
        (lm.MultiTaskElasticNet(0.4, l1_ratio=0.6), "multi"),
        (lm.GammaRegressor(alpha=0.3), "positive"),
        (lm.TweedieRegressor(power=1.5, link="identity", alpha=0.3), "positive"),
        (lm.ElasticNetCV(alphas=[0.01, 0.2, 0.9], cv=3), "single"),
    ],
    ids=name,
)
def test_an_unfitted_model_reaches_scikit_learns_minimum(model, target):
    peer = clone(model).set_params(**EXACT).fit(X, Y[target])
    rule = LearningRateAdam(0.1, learning_rate="cosine", beta_1=0.7)
    trainer = Trainer(model, learning_rate=rule, max_iter=500, tol=None, random_state=0)
    trainer = pickle.loads(pickle.dumps(trainer.fit(X, Y[target])))
    twin = trainer.get_trained_sklearn()

    assert not hasattr(model, "coef_")
    assert twin.get_params() == model.get_params()
    np.testing.assert_allclose(twin.coef_, peer.coef_, atol=1e-3)
    np.testing.assert_array_equal(twin.coef_ == 0, peer.coef_ == 0)
    exported = run(trainer.get_trained_onnx(), np.float32(X))[0].reshape(Y[target].shape)
    for found in (twin.predict(X), exported):
        np.testing.assert_allclose(found, trainer.predict(X), atol=1e-4)


def test_the_group_step_is_proximal_when_each_weight_has_its_own_step_size():
    feeds = {
        "w": normal(3, 8, dtype=np.float64),
        "step": np.exp(2 * normal(3, 8, seed=1), dtype="d"),
    }
    g = Builder()
    inputs = {key: g.input(key, x.dtype, x.shape) for key, x in feeds.items()}
    shrunk = GroupLearningPenalty(2, 0).shrink(g, inputs["w"], inputs["step"])
    (found,) = Backend(n_threads=1).compile(g, inputs, {"new": shrunk}, seconds=0).run(feeds)

    assert 0 < (~found.any(0)).sum() < 8
    for new, w, step in zip(found.T, feeds["w"].T, feeds["step"].T, strict=True):

        def cost(x, w=w, step=step):
            return ((x - w) ** 2 / step).sum() / 2 + 2 * np.linalg.norm(x)

        assert cost(new) < minimize(cost, w).fun + 1e-6


@pytest.mark.slow
def test_a_loss_alone_stands_for_its_linear_model():
    rule = LearningRateAdam(0.1, learning_rate="cosine")
    options = {"learning_rate": rule, "max_iter": 300, "tol": None}
    gamma = OrtRegressor(learning_loss="gamma", **options).fit(X, Y["positive"])
    peer = lm.GammaRegressor(alpha=0, **EXACT).fit(X, Y["positive"])
    np.testing.assert_allclose(gamma.predict(X), peer.predict(X), rtol=1e-3)
    upper = OrtRegressor(learning_loss=QuantileLearningLoss(0.9), **options).fit(X, Y["single"])
    assert np.mean(Y["single"] < upper.predict(X)) == pytest.approx(0.9, abs=0.04)


@pytest.mark.parametrize(
    ("trainer", "y", "message"),
    [
        (Trainer(lm.GammaRegressor()), Y["counts"], "gamma loss needs y > 0, but y holds 0"),
        (Trainer(learning_loss="tweedie"), Y["single"], "needs y ≥ 0"),
        (Trainer(lm.TweedieRegressor(power=1, link="identity")), Y["single"], "needs y ≥ 0"),
        (Trainer(lm.Ridge(), learning_loss="gamma"), Y["positive"], "ends in Exp"),
        (Trainer(learning_loss=QuantileLearningLoss(1)), Y["single"], r"in \(0, 1\)"),
    ],
)
def test_targets_and_models_that_do_not_suit_the_loss(trainer, y, message):
    with pytest.raises(ValueError, match=message):
        trainer.fit(X, y)


def test_validation_targets_are_checked_too():
    with pytest.raises(ValueError, match="needs y > 0"):
        Trainer(learning_loss="gamma").fit(X, Y["positive"], X_val=X, y_val=Y["counts"])


def test_a_fitted_search_stands_for_its_best_estimator():
    y, grid = Y["single"], {"alpha": [7, 300]}
    inside = make_pipeline(StandardScaler(), GridSearchCV(lm.Ridge(), grid, cv=2)).fit(X, y)
    steps = make_pipeline(StandardScaler(), lm.Ridge())
    outside = GridSearchCV(steps, {"ridge__alpha": [7, 300]}, cv=2).fit(X, y)
    for search in (inside, outside, FrozenEstimator(outside)):
        twin = clone(Trainer(search, **ONE_STEP)).fit(X, y).get_trained_sklearn()
        assert twin[-1].alpha == 7
        np.testing.assert_allclose(twin.predict(X), search.predict(X), atol=1e-9)


def test_a_search_is_never_ignored():
    y, search = Y["single"], GridSearchCV(lm.Ridge(), {"alpha": [1, 2]}, cv=2)
    with pytest.raises(UnsupportedModelError, match="Fit it first"):
        Trainer(search).fit(X, y)
    with pytest.raises(UnsupportedModelError, match="alpha_per_target"):
        Trainer(lm.RidgeCV(alpha_per_target=True)).fit(X, Y["multi"])
    with pytest.raises(ValueError, match="Pass its best_estimator_"):
        Trainer(search.fit(X, y)).set_params(model__estimator__alpha=3)
    with pytest.raises(ValueError, match="Cannot change alphas of a fitted model"):
        Trainer(lm.RidgeCV().fit(X, y)).set_params(model__alphas=(3,))

    trainer = Trainer(lm.RidgeCV((30, 900)), warm_start=True, **ONE_STEP).fit(X, y)
    assert trainer.fit(X[:9], y[:9]).get_trained_sklearn().alpha_ == 30
    with pytest.raises(ValueError, match="model has changed"):
        trainer.set_params(model__alphas=(3,)).fit(X, y)


def test_three_classes_export_with_a_softmax_whatever_the_solver():
    trainer = Trainer(lm.LogisticRegression(solver="liblinear"), **ONE_STEP).fit(X, Y["multiclass"])
    np.testing.assert_allclose(run(trainer.get_trained_onnx(), X)[1], trainer.predict_proba(X))
