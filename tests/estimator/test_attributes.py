"""What scikit-learn's tools read from an estimator, and what it reads from its inner model."""

import pickle
import warnings

import numpy as np
import pytest
import skl2onnx
from scipy.special import log_expit, log_softmax
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.feature_selection import RFE, RFECV, SelectFromModel
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from onnxtrain import OrtClassifier, OrtRegressor
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from tests.estimator.samples import CODES, TARGETS, X, assert_same_weights, network
from tests.support import normal, parse

STILL = {"learning_rate": 1e-30, "max_iter": 1}
QUICK = {"learning_rate": 0.3, "max_iter": 20, "random_state": 0}
LINEAR = [
    (lm.LinearRegression(), "single"),
    (lm.Ridge(), "multi"),
    (lm.PoissonRegressor(), "counts"),
    (lm.LogisticRegression(), "binary"),
    (lm.LogisticRegression(), "multiclass"),
    (LinearSVC(), "binary"),
]


@pytest.mark.parametrize(
    "form", ["fitted", "unfitted", "float32", pytest.param("float64", marks=pytest.mark.slow)]
)
@pytest.mark.parametrize(("model", "target"), LINEAR)
def test_coefficients_have_scikit_learns_shapes(model, target, form):
    peer = clone(model).fit(X, y := TARGETS[target])
    if form.startswith("float"):
        start = OrtClassifier if hasattr(peer, "classes_") else OrtRegressor
        model = start(peer, dtype=form, **STILL).fit(X, y).get_trained_onnx()
    trainer = Trainer(peer if form == "fitted" else model, **STILL)
    assert not hasattr(trainer, "coef_")
    trainer.fit(X, y)
    for name in ("coef_", "intercept_"):
        assert np.shape(getattr(trainer, name)) == np.shape(getattr(peer, name))
        if form != "unfitted":
            np.testing.assert_allclose(getattr(trainer, name), getattr(peer, name), atol=1e-6)


@pytest.mark.parametrize(
    ("model", "y"),
    [
        (None, TARGETS["multilabel"]),
        (lm.LogisticRegression(fit_intercept=False), CODES),
        (
            parse(
                "g (float[N, 4] x) => (float[N, 2] y) { y = Gemm<transB=1>(x, w, b) }",
                w=normal(2, 4),
                b=normal(2),
            ),
            TARGETS["binary"],
        ),
        (
            parse(
                """g (float[N, 4] x) => (int64[N] y) {
                    z = MatMul(x, w) best = ArgMax<axis=1, keepdims=0>(z) y = Gather(labels, best)
                }""",
                w=normal(4, 3),
                labels=np.array([8, 3, 5]),
            ),
            TARGETS["multiclass"],
        ),
    ],
)
def test_trained_coefficients_give_the_decision_function(model, y):
    trainer = pickle.loads(pickle.dumps(OrtClassifier(model, **QUICK).fit(X, y)))
    scores = (X @ trainer.coef_.T + trainer.intercept_).squeeze()
    np.testing.assert_allclose(scores, trainer.decision_function(X), atol=1e-5)
    trainer.coef_[:] = 0
    assert trainer.coef_.all()


def test_other_models_have_no_coefficients():
    scaled = make_pipeline(StandardScaler(), lm.LogisticRegression()).fit(X, CODES)
    converted = skl2onnx.to_onnx(scaled, np.float32(X[:1]), target_opset=21)
    for model in (MLPClassifier(3), network(), scaled, converted):
        trainer = OrtClassifier(model, **STILL).fit(X, CODES)
        assert not hasattr(trainer, "intercept_")
        with pytest.raises(AttributeError, match="trained_coef_ has the weights"):
            _ = trainer.coef_
        assert trainer.loss_curve_ == trainer.train_losses_.tolist() != []


def test_feature_selection_drops_the_column_of_noise():
    regressor, classifier = OrtRegressor(lm.Ridge(), **QUICK), OrtClassifier(**QUICK)
    for selector, y in [
        (RFE(classifier, n_features_to_select=3), CODES),
        (RFECV(regressor, cv=2, min_features_to_select=3), TARGETS["multi"]),
        (SelectFromModel(regressor, threshold=0.5), TARGETS["multi"]),
    ]:
        support = selector.fit(X, y).get_support()
        assert support[:3].all()
        assert isinstance(selector, RFECV) or not support[3]


@pytest.mark.parametrize(
    ("model", "target", "formula"),
    [
        (lm.LogisticRegression(), "multiclass", lambda z: log_softmax(z, 1)),
        (lm.LogisticRegression(), "binary", lambda z: log_expit(np.c_[-z, z])),
        (lm.SGDClassifier("log_loss"), "multiclass", lambda z: log_softmax(log_expit(z), 1)),
        (None, "multilabel", log_expit),
    ],
)
def test_log_probabilities_stay_exact_where_probabilities_vanish(model, target, formula):
    trainer = OrtClassifier(model, **QUICK).fit(X, TARGETS[target])
    np.testing.assert_allclose(np.exp(trainer.predict_log_proba(X)), trainer.predict_proba(X))
    far = trainer.predict_log_proba(1e4 * X)
    assert far.min() < -1000
    wanted = formula(np.float64(trainer.decision_function(1e4 * X)))
    np.testing.assert_allclose(far, wanted, atol=1e-12)


def test_log_probabilities_go_with_probabilities():
    assert not hasattr(OrtClassifier(LinearSVC()), "predict_log_proba")
    assert not hasattr(OrtRegressor(), "predict_log_proba")
    trainer = OrtClassifier(lm.SGDClassifier("modified_huber"), **QUICK).fit(X, CODES)
    np.testing.assert_allclose(np.exp(trainer.predict_log_proba(X)), trainer.predict_proba(X))


def test_the_inner_seed_counts_when_there_is_no_other():
    def fit(inner, outer):
        model = make_pipeline(
            StandardScaler(), MLPRegressor(hidden_layer_sizes=3, random_state=inner)
        )
        options = {"batch_size": 16, "learning_rate": 0.1, "max_iter": 2}
        return Trainer(model, random_state=outer, **options).fit(X, TARGETS["single"])

    seeded, state = fit(None, 7), np.random.RandomState(7)
    for same in (fit(7, None), fit(1, 7), fit(state, None), fit(state, None)):
        assert_same_weights(same, seeded)
    assert fit(8, None).loss_curve_ != seeded.loss_curve_


def test_ignored_settings_give_one_warning():
    model = MLPClassifier(3, alpha=1, max_iter=7, learning_rate_init=0.1, beta_1=0.5, tol=0.1)
    trainer = OrtClassifier(model, tol=0.1, warm_start=True, **STILL)
    with pytest.warns(UserWarning, match="solver does not run") as caught:
        trainer.fit(X, CODES).fit(X, CODES).partial_fit(X, CODES)
    assert [str(each.message) for each in caught if each.category is UserWarning] == [
        "MLPClassifier's solver does not run, so training ignores its learning_rate_init=0.1, "
        "max_iter=7, beta_1=0.5. Set learning_rate, max_iter on OrtClassifier instead."
    ]
    assert caught[0].filename == __file__


@pytest.mark.parametrize(
    "model",
    [
        lm.Ridge(max_iter=50).fit(X, TARGETS["single"]),
        lm.LassoCV(cv=2, max_iter=500),
        lm.SGDRegressor("huber", epsilon=2, alpha=0.1, random_state=3),
    ],
)
def test_settings_that_were_not_in_vain_give_none(model):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*solver does not run")
        assert Trainer(model, **STILL).fit(X, TARGETS["single"]).n_iter_ == 1


@pytest.mark.parametrize("model", [lm.Lasso(0.1), lm.Ridge()])
def test_the_default_threshold_of_a_selection_is_the_inner_models(model):
    y = X @ [5, 0.5, 0, 0]
    selectors = (SelectFromModel(each).fit(X, y) for each in (OrtRegressor(model, **QUICK), model))
    np.testing.assert_array_equal(*(selector.get_support() for selector in selectors))
