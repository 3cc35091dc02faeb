import inspect
import pickle

import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
import scipy.sparse
import sklearn
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LinearRegression, LogisticRegression, Ridge
from sklearn.model_selection import GridSearchCV, cross_val_score, cross_validate
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from sklearn.svm import LinearSVC
from sklearn.utils import estimator_html_repr
from sklearn.utils.estimator_checks import parametrize_with_checks

from onnxtrain import LearningRateAdam, LearningRateSGD, OrtClassifier, OrtRegressor
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from tests.estimator.samples import CODES, TARGETS, X, assert_same_weights, network

STILL = LearningRateSGD(1e-12)
NOT_FOR_SGD = {
    f"check_sample_weight_equivalence_on_{kind}_data": "Repeating rows changes the batches."
    for kind in ("dense", "sparse")
}


def with_checks(*estimators):
    return parametrize_with_checks(estimators, expected_failed_checks=lambda _: NOT_FOR_SGD)


@with_checks(OrtClassifier(max_iter=20), OrtRegressor(max_iter=20))
def test_estimator_checks(estimator, check):
    check(estimator)


@pytest.mark.slow
@with_checks(Trainer(), OrtClassifier(), OrtRegressor())
def test_estimator_checks_at_the_defaults(estimator, check):
    check(estimator)


@pytest.mark.slow
def test_grid_search_over_nested_parameters_in_two_processes():
    trainer = Trainer(
        MLPClassifier((3,)), learning_rate=LearningRateAdam(), max_iter=30, random_state=0
    )
    grid = {"net__learning_rate__eta0": [1e-6, 0.05], "net__model__hidden_layer_sizes": [(8,)]}
    pipeline = Pipeline([("scale", StandardScaler()), ("net", trainer)])
    search = GridSearchCV(pipeline, grid, n_jobs=2, cv=2, error_score="raise").fit(
        X, TARGETS["binary"]
    )

    assert search.best_params_["net__learning_rate__eta0"] == 0.05
    assert search.best_estimator_["net"].trained_coef_["coefs_[0]"].shape == (4, 8)
    assert search.best_score_ > 0.8
    assert (trainer.model.hidden_layer_sizes, trainer.learning_rate.eta0) == ((3,), 1e-3)


def test_a_fitted_model_stays_fitted():
    y = TARGETS["single"]
    start = make_pipeline(StandardScaler(), Ridge()).fit(X, y)
    trainer = Trainer(start, learning_rate=STILL, max_iter=1)
    expected = cross_val_score(FrozenEstimator(start), X, y)

    np.testing.assert_allclose(cross_val_score(trainer, X, y), expected, atol=1e-5)
    for twin in (
        clone(trainer),
        pickle.loads(pickle.dumps(trainer)),
        clone(make_pipeline(trainer)),
    ):
        np.testing.assert_allclose(twin.fit(X, y).predict(X), start.predict(X), atol=1e-5)
    for grid in ({"model": [FrozenEstimator(start)]}, {"model__ridge__alpha": [5.0]}):
        search = GridSearchCV(trainer, grid).fit(X, y)
        assert search.best_score_ == pytest.approx(expected.mean(), abs=1e-5)
    assert start[-1].alpha == 1


def test_metadata_routing():
    y, weights = TARGETS["single"], np.arange(90.0)
    plain = OrtRegressor(max_iter=5, random_state=0)
    with sklearn.config_context(enable_metadata_routing=True):
        routed = (
            clone(plain).set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        )
        folds = [(np.arange(60), np.arange(60, 90))]
        result = cross_validate(
            make_pipeline(routed),
            X,
            y,
            cv=folds,
            params={"sample_weight": weights},
            return_estimator=True,
        )
    assert_same_weights(result["estimator"][0][0], plain.fit(X[:60], y[:60], weights[:60]))
    assert result["test_score"][0] == plain.score(X[60:], y[60:], weights[60:])


@pytest.mark.parametrize(
    ("trainer", "classifies"),
    [
        (Trainer(), False),
        (Trainer(learning_loss="hinge"), True),
        (Trainer(make_pipeline(StandardScaler(), LogisticRegression())), True),
        (Trainer(LogisticRegression(), learning_loss="squared_error"), True),
        (Trainer(network()), False),
        (Trainer(network("y = Softmax(z)")), True),
        (Trainer(network("y = Sigmoid(z)"), learning_loss="huber"), False),
        (Trainer("no such file.onnx"), False),
        (Trainer(3, learning_loss="nonsense"), False),
        (OrtClassifier(network()), True),
    ],
)
def test_tags_tell_the_task(trainer, classifies):
    assert (is_classifier(trainer), is_regressor(trainer)) == (classifies, not classifies)
    assert hasattr(trainer, "decision_function") == classifies


def test_only_models_with_probabilities_have_predict_proba():
    assert hasattr(OrtClassifier(), "predict_proba")
    assert hasattr(Trainer(LinearSVC(), learning_loss="log_loss"), "predict_proba")
    assert not hasattr(Trainer(LinearSVC()), "predict_proba")
    assert not hasattr(OrtClassifier(learning_loss="hinge"), "predict_proba")


def test_nested_parameters_that_cannot_be_set():
    with pytest.raises(ValueError, match=r"learning_rate is 'auto'.*LearningRateAdam\(\)"):
        Trainer().set_params(learning_rate__eta0=0.1)
    fitted = Trainer(MLPClassifier((3,), max_iter=1).fit(X, CODES))
    with pytest.raises(ValueError, match="hidden_layer_sizes of a fitted model"):
        fitted.set_params(max_iter=7, model__hidden_layer_sizes=(9,))
    assert (fitted.max_iter, fitted.model.hidden_layer_sizes) == (100, (3,))
    scaled = Trainer(make_pipeline(MinMaxScaler(), Ridge()).fit(X, CODES))
    with pytest.raises(ValueError, match="feature_range of a fitted model"):
        scaled.set_params(model__minmaxscaler__feature_range=(0, 0.5))
    both = Trainer().set_params(learning_rate=LearningRateAdam(), learning_rate__eta0=0.5)
    assert both.learning_rate.eta0 == 0.5


def test_displays_do_not_print_weights():
    pipeline = make_pipeline(StandardScaler(), Trainer(network()))
    assert "GraphProto('net'" in repr(pipeline[-1])
    assert "raw_data" not in repr(pipeline) + estimator_html_repr(pipeline)


@pytest.mark.parametrize(
    "convert",
    [
        scipy.sparse.csc_matrix,
        scipy.sparse.csr_array,
        np.asfortranarray,
        np.ndarray.tolist,
        lambda X: pd.DataFrame(X, columns=list("abcd")),
        lambda X: pl.DataFrame(X, schema=list("abcd")),
    ],
)
@pytest.mark.parametrize("model", [LinearRegression(), network(width=1)], ids=["sklearn", "onnx"])
def test_containers_give_the_same_model(model, convert):
    trainer = OrtRegressor(model, max_iter=2, batch_size=16, random_state=0)
    plain, other = (clone(trainer).fit(data, TARGETS["single"]) for data in (X, convert(X)))
    assert_same_weights(plain, other)
    np.testing.assert_array_equal(other.predict(convert(X)), plain.predict(X))


def test_a_pickle_does_not_need_the_file(tmp_path):
    onnx.save(network("y = Softmax(z)"), path := tmp_path / "net.onnx")
    trainer = Trainer(path, max_iter=3).fit(X, CODES)
    path.unlink()
    twin = pickle.loads(pickle.dumps(trainer))
    np.testing.assert_array_equal(twin.predict_proba(X), trainer.predict_proba(X))
    assert twin.get_trained_onnx() == trainer.get_trained_onnx()


class Wrapper(OrtRegressor):
    def fit(self, X, y):
        self._model = "the wrapper's own"
        return super().fit(X, y)


def test_a_subclass_keeps_its_type_and_its_attributes_in_a_pickle():
    trainer = Wrapper(max_iter=2, tol=None).fit(X, TARGETS["single"])
    loaded = pickle.loads(pickle.dumps(trainer))
    assert (type(loaded), loaded._model) == (Wrapper, "the wrapper's own")
    np.testing.assert_array_equal(loaded.predict(X), trainer.predict(X))


@pytest.mark.parametrize("public", [OrtClassifier, LearningRateAdam])
def test_the_source_of_a_public_class_can_be_shown(public):
    assert inspect.getsource(public).startswith(f"class {public.__name__}(")


def test_edited_feature_names_are_the_ones_that_count():
    frame, y = pd.DataFrame(X, columns=list("abcd")), TARGETS["single"]
    trainer = OrtRegressor(max_iter=2, tol=None).fit(frame, y)
    expected, renamed = trainer.predict(frame), frame.rename(columns=str.upper)
    trainer.feature_names_in_ = np.array(list("ABCD"), object)
    np.testing.assert_array_equal(trainer.predict(renamed), expected)
    assert trainer.partial_fit(renamed, y).feature_names_in_.tolist() == list("ABCD")
    with pytest.raises(ValueError, match="feature names should match"):
        trainer.predict(frame)
