"""Defaults, stopping, weights, and continuing a fit."""

import pickle
import warnings

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.datasets import load_breast_cancer, load_diabetes, load_wine
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import Lasso, LinearRegression, LogisticRegression, Ridge, SGDClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier, MLPRegressor

from onnxtrain import LearningRateAdam, LearningRateSGD, OrtClassifier, OrtRegressor
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.runtime import Session
from tests.estimator.samples import CODES, TARGETS, X, assert_same_weights, network
from tests.support import normal, parse

MLP = MLPClassifier((6,))


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("scaled", [True, False])
def test_defaults_reach_least_squares_on_diabetes(scaled, seed):
    X, y = load_diabetes(return_X_y=True, scaled=scaled)
    best = LinearRegression().fit(X, y).score(X, y)
    assert Trainer(LinearRegression(), random_state=seed).fit(X, y).score(X, y) > best - 0.02


def test_defaults_cope_with_unscaled_data():
    X, y = load_wine(return_X_y=True)
    assert Trainer(MLP, random_state=0).fit(X[::2], y[::2]).score(X[1::2], y[1::2]) > 0.9
    prices = 1e5 * X[:, 0] + 300 * X[:, -1]
    assert Trainer(MLPRegressor(), random_state=0).fit(X, prices).score(X, prices) > 0.98


@pytest.mark.parametrize("max_iter", [1, 100])
@pytest.mark.parametrize("model", [LinearRegression(), Ridge(3), Lasso(0.5, tol=1e-10)], ids=str)
def test_continuing_a_good_model_never_makes_it_worse(model, max_iter):
    X, y = load_diabetes(return_X_y=True)

    def objective(m):
        l1, l2 = {Lasso: (0.5, 0), Ridge: (0, 1.5 / len(y))}.get(type(m), (0, 0))
        return (
            np.mean((m.predict(X) - y) ** 2) / 2 + l1 * abs(m.coef_).sum() + l2 * m.coef_ @ m.coef_
        )

    start = clone(model).fit(X, y)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        end = Trainer(start, max_iter=max_iter, random_state=0).fit(X, y).get_trained_sklearn()
    assert objective(end) <= objective(start)
    kept = any("starting weights were kept" in str(warning.message) for warning in caught)
    assert kept == np.array_equal(end.coef_, start.coef_)


@pytest.mark.parametrize("n_threads", [1, 2])
def test_the_same_seed_gives_the_same_bits(n_threads, engine):
    trainer = Trainer(MLPClassifier((300,)), batch_size=64, max_iter=3, n_threads=n_threads)
    a, b, other = (clone(trainer).set_params(random_state=s).fit(X, CODES) for s in (1, 1, 2))
    assert_same_weights(a, b)
    assert a.get_trained_onnx() == b.get_trained_onnx() != other.get_trained_onnx()


@pytest.mark.parametrize("shuffle", [False, True])
def test_an_epoch_visits_every_row_once(shuffle):
    """Row i alone moves weight i, by its share of the mean of its batch."""
    model = parse(
        "g (float[N, 10] x) => (float[N, 1] y) { y = MatMul(x, w) }", w=np.zeros((10, 1), "f")
    )
    trainer = OrtRegressor(
        model, learning_rate=1.0, batch_size=4, max_iter=1, shuffle=shuffle, random_state=0
    )
    moved = trainer.fit(np.eye(10), np.ones(10)).trained_coef_["w"].ravel()
    assert sorted(moved) == [1 / 4] * 8 + [1 / 2] * 2
    assert (list(moved) == sorted(moved)) != shuffle
    assert trainer.train_losses_.tolist() == [0.5]


def test_weights_of_one_change_nothing_and_their_scale_does_not_matter():
    trainer = OrtClassifier(network(), learning_rate=0.1, batch_size=16, max_iter=3, random_state=0)
    plain = clone(trainer).fit(X, CODES)
    for weight in (1, 8):
        assert_same_weights(plain, clone(trainer).fit(X, CODES, np.full(90, weight)))
    by_class = clone(trainer).set_params(class_weight={0: 3, 2: 0.5}).fit(X, CODES)
    assert_same_weights(by_class, trainer.fit(X, CODES, np.array([3, 1, 0.5])[CODES]))


@pytest.mark.parametrize("rule", ["sgd", "adam", "auto"])
def test_a_batch_of_zero_weights_gives_no_nan(rule):
    trainer = OrtClassifier(network(), learning_rate=rule, batch_size=30, shuffle=False, max_iter=2)
    trainer.fit(X, CODES, np.arange(90) >= 30)
    assert np.isfinite(trainer.train_losses_).all()
    assert np.isfinite(trainer.predict_proba(X)).all()


def test_losses_are_those_of_each_row():
    trainer = Trainer(LogisticRegression(), max_iter=3).fit(X, y := TARGETS["multiclass"])
    expected = -np.log(trainer.predict_proba(X)[np.arange(90), CODES])
    np.testing.assert_allclose(trainer.losses(X, y), expected, atol=1e-5)


def test_tol_stops_and_none_runs_every_epoch():
    trainer = OrtRegressor(learning_rate=LearningRateSGD(0.5), n_iter_no_change=3, random_state=0)
    curve = trainer.fit(X, TARGETS["single"]).train_losses_
    assert len(curve) == trainer.n_iter_ < 100
    assert list(-np.diff(curve)[-4:] < 1e-4) == [False, True, True, True]
    assert trainer.set_params(tol=None).fit(X, TARGETS["single"]).n_iter_ == 100
    with pytest.warns(ConvergenceWarning, match="max_iter=2"):
        trainer.set_params(tol=1e-4, max_iter=2).fit(X, TARGETS["single"])


def test_the_adaptive_schedule_slows_down_before_it_stops():
    def fit(schedule):
        rule = LearningRateSGD(0.3, learning_rate=schedule)
        trainer = OrtRegressor(learning_rate=rule, batch_size=5, n_iter_no_change=2, random_state=0)
        return trainer.fit(X, TARGETS["single"])

    constant, adaptive = fit("constant"), fit("adaptive")
    assert constant.n_iter_ + 10 < adaptive.n_iter_ < 100
    assert adaptive.train_losses_[-1] < 0.9 * constant.train_losses_[-1]


def test_early_stopping_keeps_the_best_epoch():
    y = TARGETS["binary"]
    trainer = Trainer(
        MLPClassifier((50,)),
        learning_rate=LearningRateAdam(0.1),
        early_stopping=True,
        random_state=0,
    )
    trainer.fit(X[:30], y[:30], X_val=X[30:], y_val=y[30:])
    curve = trainer.validation_losses_
    assert len(curve) == trainer.n_iter_ == curve.argmin() + 11
    assert log_loss(y[30:], trainer.predict_proba(X[30:])) == pytest.approx(curve.min(), abs=1e-5)
    assert trainer.set_params(max_iter=20).fit(X, y).score(X, y) > 0.8
    assert trainer.classes_.tolist() == ["no", "yes"]


@pytest.mark.parametrize("rule", [LearningRateSGD(0.1), "nesterov", "adam"], ids=str)
def test_continuing_equals_one_long_fit(rule):
    trainer = Trainer(MLP, learning_rate=rule, batch_size=16, tol=None, random_state=0)
    long = clone(trainer).set_params(max_iter=4).fit(X, CODES)
    warm = clone(trainer).set_params(max_iter=2, warm_start=True).fit(X, CODES).fit(X, CODES)
    for _ in range(4):
        trainer.partial_fit(X, CODES, classes=[0, 1, 2])
    for other in (warm, trainer):
        assert_same_weights(long, other)
        np.testing.assert_array_equal(long.train_losses_, other.train_losses_)
    assert_same_weights(long, long.__sklearn_clone__().fit(X, CODES).fit(X, CODES))


@pytest.mark.parametrize("rule", ["auto", "adam"])
@pytest.mark.parametrize("model", [MLP, network()], ids=["sklearn", "onnx"])
def test_a_pickle_between_two_calls_changes_nothing(model, rule):
    rows = X * [1, 100, 1, 1] + 20
    trainer = OrtClassifier(model, learning_rate=rule, batch_size=16, random_state=0)
    trainer.partial_fit(rows[:50], CODES[:50], classes=[0, 1, 2])
    twin = pickle.loads(pickle.dumps(trainer))
    assert_same_weights(*(t.partial_fit(rows[50:], CODES[50:]) for t in (trainer, twin)))


@pytest.mark.parametrize("model", [None, network()], ids=["sklearn", "onnx"])
def test_batches_that_lack_classes_keep_one_mapping(model):
    y = np.array(["b", "c", "a"])[CODES]
    trainer = OrtClassifier(model, learning_rate=LearningRateAdam(0.03), random_state=0)
    for label in "cab" * 30:
        trainer.partial_fit(X[y == label][:20], y[y == label][:20], classes=["c", "b", "a"])
    assert trainer.classes_.tolist() == ["a", "b", "c"]
    assert trainer.score(X, y) > 0.75


def test_repeated_calls_compile_nothing(monkeypatch):
    trainer = OrtClassifier(network(), batch_size=16).partial_fit(X, CODES)
    trainer.predict(X)
    monkeypatch.setattr(Session, "__init__", None)
    assert len(trainer.predict(X[:1])) == 1
    assert trainer.partial_fit(X[:40], CODES[:40]).n_iter_ == 2


def test_parameters_may_change_between_calls():
    trainer = OrtClassifier(network(), 1, learning_rate="adam", max_iter=2, warm_start=True)
    last_layer = dict(trainer.fit(X, CODES).trained_coef_)
    trainer.set_params(weights_to_train=["w1"], learning_rate=0.1).fit(X, CODES)
    stored = {t.name: t.raw_data for t in trainer.get_trained_onnx().graph.initializer}
    assert stored["w2"] == last_layer["w2"].tobytes()
    assert stored["w1"] == trainer.trained_coef_["w1"].tobytes() != (normal(4, 5) / 2).tobytes()
    with pytest.raises(ValueError, match="model has changed"):
        trainer.set_params(model=network(width=2)).fit(X, CODES)


def test_reinitialize_draws_only_the_trained_weights():
    trainer = OrtClassifier(network(), 1, reinitialize=True, learning_rate=1e-12, max_iter=1)
    before, after = (
        {t.name: t for t in m.graph.initializer}
        for m in (network(), trainer.fit(X, CODES).get_trained_onnx())
    )
    assert [name for name in ("w1", "b1", "w2") if before[name] != after[name]] == ["w2"]
    assert 0.5 < abs(trainer.trained_coef_["w2"]).max() <= np.sqrt(6 / 8)


def test_verbose_shows_the_loss(capsys):
    trainer = OrtRegressor(max_iter=3, verbose=1).fit(X, TARGETS["single"])
    assert f"loss={trainer.train_losses_[-1]:.4g}" in capsys.readouterr().err


DIABETES, PROGRESSION = load_diabetes(return_X_y=True, scaled=False)
DAYS = np.arange(442)


@pytest.mark.parametrize(
    ("rows", "y", "weights"),
    [
        (DIABETES[:201], PROGRESSION[:201], None),
        (np.c_[DIABETES, 1.7e9 + DAYS], PROGRESSION + DAYS, None),
        (np.where(DAYS[:, None] < 5, -99999, DIABETES), PROGRESSION, DAYS >= 5),
        (DIABETES, np.c_[1e6 * PROGRESSION, PROGRESSION], None),
    ],
    ids=["a last batch of one", "timestamps", "rows of no weight", "targets of two scales"],
)
def test_defaults_reach_least_squares_on_awkward_data(rows, y, weights):
    best = LinearRegression().fit(rows, y, weights).score(rows, y, weights)
    trainer = OrtRegressor(dtype="float64", random_state=0).fit(rows, y, weights)
    assert trainer.score(rows, y, weights) > best - 0.02


def test_a_warm_start_finds_its_own_step_size():
    trainer = OrtRegressor(warm_start=True, random_state=0).fit(DIABETES, PROGRESSION)
    assert trainer.fit(DIABETES, PROGRESSION + 100).score(DIABETES, PROGRESSION + 100) > 0.5


def test_early_stopping_may_keep_the_starting_weights():
    start = LogisticRegression().fit(X, CODES)
    trainer = Trainer(start, learning_rate=1.0, early_stopping=True)
    trainer.fit(X[:9], CODES[9:18], X_val=X, y_val=CODES)
    np.testing.assert_array_equal(trainer.get_trained_sklearn().coef_, start.coef_)


@pytest.mark.parametrize("as_file", [False, True])
def test_a_continued_fit_notices_other_weights(as_file, tmp_path):
    models = [Ridge(alpha).fit(X, TARGETS["single"]) for alpha in (1, 9)]
    protos = [
        Trainer(m, learning_rate=1e-9, max_iter=1).fit(X, X[:, 0]).get_trained_onnx()
        for m in models
    ]
    paths = [tmp_path / "a.onnx", tmp_path / "b.onnx"]
    paths[0].write_bytes(protos[0].SerializeToString())
    for first, second in [paths] if as_file else [models, protos]:
        trainer = Trainer(first, learning_rate=0.1).partial_fit(X, X[:, 0]).partial_fit(X, X[:, 0])
        with pytest.raises(ValueError, match="model has changed"):
            trainer.set_params(model=second).partial_fit(X, X[:, 0])


def test_a_continued_fit_follows_the_models_new_settings():
    trainer = Trainer(SGDClassifier("modified_huber"), max_iter=3, warm_start=True).fit(X, CODES)
    twin = trainer.set_params(model__loss="log_loss").fit(X, CODES).get_trained_sklearn()
    assert twin.loss == "log_loss"
    np.testing.assert_allclose(trainer.predict_proba(X), twin.predict_proba(X), atol=1e-5)


@pytest.mark.parametrize(
    ("trainer", "message"),
    [
        (Trainer(LogisticRegression(), learning_rate=0.1), "as if the first partial_fit's 5 rows"),
        (OrtClassifier(), "5 rows are too few"),
        (
            Trainer(SGDClassifier("modified_huber"), learning_loss="log", learning_rate=0.1),
            "probabilities will not",
        ),
    ],
)
def test_warnings_point_at_the_caller(trainer, message):
    with pytest.warns(UserWarning, match=message) as caught:
        trainer.partial_fit(X[:5], CODES[:5], classes=[0, 1, 2])
    assert {warning.filename for warning in caught} == {__file__}


@pytest.mark.parametrize("reinitialize", [False, True])
def test_the_automatic_step_is_small_for_a_large_pretrained_model(reinitialize, monkeypatch):
    monkeypatch.setattr("onnxtrain.training.auto.trials._LARGE", 10)
    trainer = OrtClassifier(network(), reinitialize=reinitialize, max_iter=3).fit(X, CODES)
    assert (trainer._fitted.state.found_rate <= 1e-4) != reinitialize


def test_with_early_stopping_the_automatic_step_does_not_overfit_at_once():
    """With this many features, a large step separates the training rows within an epoch."""
    rng = np.random.default_rng(0)
    y = rng.integers(0, 8, 1700)
    rows = rng.normal(size=(1700, 384)) + 0.1 * rng.normal(size=(8, 384))[y]
    trainer = OrtClassifier(early_stopping=True, random_state=0).fit(rows[:1200], y[:1200])
    peer = LogisticRegression(C=0.01).fit(rows[:1200], y[:1200])
    loss = trainer.losses(rows[1200:], y[1200:]).mean()
    assert loss < 1.15 * log_loss(y[1200:], peer.predict_proba(rows[1200:]))


@pytest.mark.parametrize("seed", range(5))
def test_easy_unseen_rows_do_not_inflate_the_automatic_step(seed):
    rows, new, y, expected = train_test_split(*load_breast_cancer(return_X_y=True), random_state=0)
    trainer = OrtClassifier(early_stopping=True, random_state=seed).fit(rows, y)
    assert trainer.score(new, expected) > 0.85
