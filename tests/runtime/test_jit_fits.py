"""Fits with compiled steps: what compiles, how often, and what is left when one is cut short."""

import _thread
import copy
import pickle
import signal
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression, PoissonRegressor, Ridge, SGDClassifier
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier, MLPRegressor

import onnxtrain
from onnxtrain import (
    BaseLearningRate,
    ConvergenceError,
    LearningRateAdam,
    LearningRateSGD,
    OrtClassifier,
    OrtRegressor,
    UnsupportedModelError,
)
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.runtime.jit import machine
from onnxtrain.runtime.program import StepState
from tests.estimator.samples import CODES, TARGETS, X, assert_same_weights, network
from tests.support import require_extra
from tests.training.test_checkpoints import fit_until
from tests.training.test_step import ByName, Trusting

QUICK = {"max_iter": 2, "batch_size": 32, "random_state": 0}


@pytest.fixture
def _installed():
    require_extra("jit")


compiles = pytest.mark.usefixtures("_installed")


def assert_compiles_to_the_same(trainer, y, atol=2e-5):
    a, b = (clone(trainer).set_params(jit=jit).fit(X, y) for jit in (True, False))
    assert_same_weights(a, b, atol=atol)
    np.testing.assert_allclose(a.train_losses_, b.train_losses_, rtol=atol)


#: These take no label for each row. One runs a Scan over the frames, and the other mixes the rows.
NOT_COMPILED = {"CTCLearningLoss", "ContrastiveLearningLoss"}


def exported(base):
    found = (getattr(onnxtrain, name) for name in onnxtrain.__all__ if name not in NOT_COMPILED)
    classes = (x for x in found if isinstance(x, type) and issubclass(x, base) and x is not base)
    return [x() for x in classes]


@compiles
@pytest.mark.parametrize(
    ("parameter", "part"),
    [
        *(("learning_loss", x) for x in exported(onnxtrain.BaseLearningLoss)),
        *(("learning_penalty", x) for x in exported(onnxtrain.BaseLearningPenalty)),
        *(("learning_rate", x) for x in exported(onnxtrain.BaseLearningRate)),
        *(("learning_rate", x) for x in (Trusting(0.05), ByName(0.05), "auto")),
    ],
    ids=str,
)
def test_every_loss_penalty_and_rule_compiles(parameter, part):
    ending = "y = Exp(z)" if "Poisson" in str(part) or "Tweedie" in str(part) else "y = Sigmoid(z)"
    model = network(ending, width=1) if parameter == "learning_loss" else MLPClassifier((5,))
    trainer = Trainer(model, learning_rate=0.05, dtype="float64", **QUICK)
    assert_compiles_to_the_same(trainer.set_params(**{parameter: part}), CODES > 0, atol=1e-9)


@compiles
@pytest.mark.parametrize(
    ("model", "target", "options"),
    [
        (MLPClassifier((5, 3), activation="logistic"), "binary", {}),
        (MLPClassifier((5,), activation="tanh"), "multilabel", {"batch_size": 1}),
        (MLPRegressor(hidden_layer_sizes=(1, 9), activation="identity"), "multi", {}),
        (LogisticRegression(), "multiclass", {"class_weight": "balanced"}),
        (SGDClassifier("modified_huber", penalty="elasticnet"), "multiclass", {}),
        (Ridge(), "single", {"batch_size": 90}),
        (PoissonRegressor(), "counts", {}),
        (network("y = Dropout(z)"), "multi", {"train_mode": True, "dtype": "float64"}),
    ],
    ids=str,
)
def test_dense_models_compile(model, target, options):
    trainer = Trainer(model, learning_rate=LearningRateAdam(0.01), **QUICK | options)
    assert_compiles_to_the_same(trainer, TARGETS[target])


@compiles
def test_batch_normalization_compiles_with_its_short_last_batch():
    model = network(
        """k = Constant<value_floats=[1., 2., 3.]>() c = Constant<value_floats=[0.1, 0.2, 0.3]>()
        m = Constant<value_floats=[0., 0., 0.]>() v = Constant<value_floats=[1., 1., 1.]>()
        y = BatchNormalization(z, k, c, m, v)"""
    )
    trainer = OrtRegressor(model, train_mode=True, learning_rate=0.05, **QUICK)
    assert_compiles_to_the_same(trainer, TARGETS["multi"])


@compiles
def test_a_search_compiles_nothing_for_other_sizes_rates_and_penalties():
    trainer = OrtClassifier(MLPClassifier((7,)), learning_rate=LearningRateAdam(0.02), **QUICK)
    trainer.fit(X, CODES)
    before = len(machine.this_machine().compiled)
    grid = {"learning_rate__eta0": [0.1, 0.9], "model__alpha": [0.1, 0.003], "batch_size": [16, 24]}
    GridSearchCV(trainer, grid, cv=2, error_score="raise").fit(X, CODES)
    assert len(machine.this_machine().compiled) == before


@compiles
def test_insisting_names_what_cannot_be_compiled():
    trainer = OrtClassifier(network("y = Sin(z)"), learning_rate=0.1, **QUICK)
    with pytest.raises(UnsupportedModelError, match=r"jit=True.* Sin node"):
        clone(trainer).set_params(jit=True).fit(X, CODES)
    assert_same_weights(trainer.fit(X, CODES), clone(trainer).set_params(jit=False).fit(X, CODES))


@pytest.mark.parametrize(
    "llvmlite", [None, SimpleNamespace(binding=SimpleNamespace(llvm_version_info=(15, 0, 7)))]
)
def test_without_a_recent_llvmlite_only_true_fails(llvmlite, monkeypatch):
    monkeypatch.setattr(machine, "_machine", machine._machine.__wrapped__)
    monkeypatch.setitem(sys.modules, "llvmlite", llvmlite)
    monkeypatch.setitem(sys.modules, "llvmlite.binding", llvmlite and llvmlite.binding)
    trainer = OrtClassifier(network(), learning_rate="adam", **QUICK)
    assert_same_weights(trainer.fit(X, CODES), clone(trainer).set_params(jit=False).fit(X, CODES))
    with pytest.raises(UnsupportedModelError, match=r"onnxtrain\[jit\]"):
        trainer.set_params(jit=True).fit(X, CODES)


class Guarded(BaseLearningRate):
    def update(self, g, weight, gradient, step):
        return weight - step.rate * gradient / (abs(gradient) + 1e-38)


class Still(BaseLearningRate):
    def update(self, g, weight, gradient, step):
        return weight


def test_a_denormal_epsilon_still_guards_a_division(engine):
    trainer = OrtRegressor(Ridge(alpha=0), learning_rate=Guarded(0.01), **QUICK)
    coef = trainer.fit(X * [1, 1, 1, 0], TARGETS["single"]).coef_
    assert np.isfinite(coef).all()


def test_a_rule_may_leave_every_weight_as_it_is(engine):
    trainer = OrtRegressor(network(), learning_rate=Still(0.01), **QUICK).fit(X, TARGETS["multi"])
    np.testing.assert_array_equal(trainer.trained_coef_["b2"], 0)


@compiles
def test_a_compiled_fit_has_the_same_bits_on_any_threads_and_if_none_can_start(monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    trainer = OrtClassifier(MLPClassifier((300, 200)), learning_rate="adam", jit=True, **QUICK)
    rows = X.astype(np.float32)
    expected = clone(trainer).set_params(n_threads=1).fit(rows, CODES)
    assert_same_weights(trainer.set_params(n_threads=5).fit(rows, CODES), expected)
    monkeypatch.setattr(threading.Thread, "start", refuse)
    assert_same_weights(trainer.fit(rows, CODES), expected)


def test_a_checkpoint_goes_on_with_the_other_back_end(tmp_path):
    trainer = OrtClassifier(network(), learning_rate="adam", **QUICK).set_params(max_iter=5)
    fit_until(clone(trainer).set_params(checkpoint=tmp_path, jit=False), 3)
    resumed = clone(trainer).set_params(checkpoint=tmp_path)
    assert fit_until(resumed, None) == 2
    assert_same_weights(resumed, trainer.fit(X, CODES), atol=1e-6)


def test_a_failed_fit_leaves_the_last_one_whole(engine):
    rule = LearningRateSGD(0.01, learning_rate="constant")
    trainer = OrtRegressor(network(), learning_rate=rule, warm_start=True, **QUICK)
    before = pickle.loads(pickle.dumps(trainer.fit(X, TARGETS["multi"])))
    with pytest.raises(ConvergenceError):
        trainer.set_params(learning_rate__eta0=1e6, max_iter=9).fit(X, TARGETS["multi"])
    assert_same_weights(trainer, before)


def test_going_on_changes_no_weights_that_were_handed_out(engine):
    trainer = OrtClassifier(network(), learning_rate="adam", **QUICK).fit(X, CODES)
    twin, weights = copy.copy(trainer), copy.deepcopy(trainer.trained_coef_)
    trainer.partial_fit(X, CODES)
    np.testing.assert_equal(dict(twin.trained_coef_), dict(weights))


def test_ctrl_c_needs_no_temporary_folder(engine, monkeypatch, tmp_path):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "missing"))
    trainer = OrtClassifier(network(), learning_rate="adam", **QUICK)
    fit_until(cut := clone(trainer).set_params(max_iter=9), 2, KeyboardInterrupt)
    assert_same_weights(cut, trainer.fit(X, CODES))


def test_threads_share_a_compiled_step(engine):
    first = OrtClassifier(network(), learning_rate="adam", warm_start=True, **QUICK).fit(X, CODES)

    def go_on(scale):
        return copy.copy(first).set_params(max_iter=30).fit(X * scale, CODES)

    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(go_on, [1, 2, 3]))
    for scale, trainer in enumerate(together, 1):
        assert_same_weights(trainer, go_on(scale))


@compiles
@pytest.mark.parametrize(("jit", "width"), [(True, 300), ("auto", 600)], ids=["whole", "in place"])
def test_ctrl_c_answers_within_a_second_in_an_epoch_of_many(jit, width, monkeypatch, request):
    # A process that a script starts in the background ignores the signal.
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, handler))
    pressed, advance = [], StepState.advance
    timer = threading.Timer(
        0.1, lambda: (pressed.append(time.monotonic()), _thread.interrupt_main())
    )

    def advancing(*arguments):
        if not timer.ident:
            timer.start()
        return advance(*arguments)

    monkeypatch.setattr(StepState, "advance", advancing)
    model = MLPClassifier((width, width))
    trainer = OrtClassifier(model, learning_rate="adam", batch_size=2, max_iter=1, jit=jit)
    with pytest.raises(KeyboardInterrupt):
        trainer.fit(np.tile(X, (5000, 1)), np.tile(CODES, 5000))
    assert time.monotonic() - pressed[0] < 1
