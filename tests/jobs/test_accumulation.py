"""Several batches make the update of one large batch."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier

from onnxtrain import (
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    LearningRateSGDNesterov,
    OrtClassifier,
)
from onnxtrain.training.programs import Programs
from tests.estimator.samples import CODES, X, assert_same_weights, network
from tests.runtime.test_devices import need
from tests.sparse import samples as sparse
from tests.training.test_checkpoints import fit_until

#: 90 rows make steps of 28, 28, 28 and 6, and 70 rows steps of 28, 28 and 14.
SMALL = {"batch_size": 7, "accumulate_steps": np.int64(4)}
PLAIN = {"max_iter": 3, "tol": None, "random_state": 0, "dtype": "float64"}
ADAM = LearningRateAdam(0.05, learning_rate="cosine", warmup_steps=5, clip_norm=0.2)
PENALTY = ElasticLearningPenalty(0.01, 0.03)


def assert_like_one_batch(trainer, *data, atol=1e-10, large=28, **small):
    found = clone(trainer).set_params(**SMALL | small).fit(*data)
    expected = clone(trainer).set_params(batch_size=large).fit(*data)
    sparse.assert_same_fit(found, expected, atol)
    assert found._fitted.state.steps == expected._fitted.state.steps
    assert found._fitted.state.memory.keys() == expected._fitted.state.memory.keys()


def test_with_sample_weights_a_penalty_clipping_and_a_schedule(engine):
    trainer = OrtClassifier(network(), learning_rate=ADAM, learning_penalty=PENALTY, **PLAIN)
    assert_like_one_batch(trainer, X[:81], CODES[:81], np.linspace(0, 3, 81))


@pytest.mark.parametrize(
    "rule",
    [LearningRateSGD(0.1, learning_rate="constant"), {"coefs_*": ADAM, "*": "nesterov"}],
    ids=["constant", "groups"],
)
def test_an_mlps_alpha_is_that_of_the_large_batch(rule):
    trainer = OrtClassifier(MLPClassifier((4,), alpha=3), learning_rate=rule, **PLAIN)
    assert_like_one_batch(trainer, X, CODES)


def test_more_batches_than_there_are_make_one_step_of_an_epoch():
    trainer = OrtClassifier(network(), learning_rate=ADAM, **PLAIN)
    assert_like_one_batch(trainer, X, CODES, large=90, accumulate_steps=10**9)


@pytest.mark.parametrize(
    "model", [LogisticRegression(), MLPClassifier((4,))], ids=["linear", "mlp"]
)
def test_auto_makes_the_plan_of_the_large_batch(model, monkeypatch):
    monkeypatch.setattr("onnxtrain.training.trainer.LocalTrainer.seconds_per_step", lambda *_: 1e-4)
    assert_like_one_batch(OrtClassifier(model, **PLAIN), 100 + 20 * X, CODES, atol=1e-7)


def test_no_graph_takes_more_than_a_small_batch(monkeypatch):
    step, sizes = Programs.step, set()
    monkeypatch.setattr(Programs, "step", lambda self, x: sizes.add(x.rows) or step(self, x))
    OrtClassifier(network(), **PLAIN, **SMALL).fit(X, CODES)
    assert sizes == {7}


@pytest.mark.parametrize(
    "rule",
    [LearningRateSGD(0.3, learning_rate="cosine"), ADAM, LearningRateAdam(0.05, lazy=True)],
    ids=["skipping", "whole", "lazy"],
)
def test_on_a_sparse_matrix(rule):
    options = {"learning_rate": rule, "learning_penalty": PENALTY, **PLAIN}
    with sparse.sparse_runs() as runs:
        data = sparse.X[:66], sparse.CODES[:66], np.linspace(0, 3, 66)
        assert_like_one_batch(OrtClassifier(MLPClassifier((3,)), **options), *data)
    assert {trainer.recipe.optimizer.accumulate_steps for trainer in runs} == {1, 4}


def test_on_a_lazy_embedding():
    rule = LearningRateAdam(0.05, lazy=True)
    trainer = OrtClassifier(sparse.embedding(), learning_rate=rule, **PLAIN)
    assert_like_one_batch(trainer, sparse.IDS, sparse.CODES)


def test_batch_statistics_are_those_of_each_batch_on_both_paths(monkeypatch):
    monkeypatch.setattr("onnxtrain.training.sparse.choice._SMALL", 0)
    monkeypatch.setattr("onnxtrain.training.sparse.choice._TIMES_THE_BATCH", 1e-9)
    lookup = "r = Gather(table, ids) e = BatchNormalization(r, scale, shift, mean, variance)"
    norms = {name: np.ones(3, np.float32) for name in ("scale", "shift", "mean", "variance")}
    options = {"train_mode": True, "learning_rate": 0.3, **PLAIN, **SMALL}
    trainer = OrtClassifier(sparse.embedding(lookup, **norms), **options)
    with pytest.warns(UserWarning, match="not that of one large batch.*BatchNormalization"):
        sparse.fit_both_ways(trainer, lambda each: each.fit(sparse.IDS[:66], sparse.CODES[:66]))


def test_checkpoints_and_pickles_go_on(tmp_path):
    trainer = OrtClassifier(network(), learning_rate=ADAM, checkpoint=tmp_path, **PLAIN, **SMALL)
    whole = clone(trainer).fit(X, CODES)
    fit_until(stopped := clone(trainer), 2, KeyboardInterrupt)
    assert fit_until(clone(trainer).set_params(accumulate_steps=3), None) == 3
    assert fit_until(trainer, None) == 1
    assert_same_weights(trainer, whole, atol=0)
    assert_same_weights(pickle.loads(pickle.dumps(stopped)).partial_fit(X, CODES), whole, atol=0)


def test_the_exported_step_refuses_it_until_it_is_switched_off(tmp_path):
    trainer = OrtClassifier(network(), learning_rate=ADAM, **PLAIN, **SMALL).fit(X, CODES)
    with pytest.raises(ValueError, match="does not apply accumulate_steps"):
        trainer.export_training_step(tmp_path / "step.onnx")
    trainer.set_params(accumulate_steps=1).export_training_step(tmp_path / "step.onnx")
    assert b"gathered" not in (tmp_path / "step.onnx").read_bytes()


@pytest.mark.parametrize("device", ["webgpu", "cuda"])
@pytest.mark.slow
def test_a_device_accumulates_for_groups(device):
    rules = {"*2": ADAM, "*": LearningRateSGDNesterov(0.05, learning_rate="constant")}
    trainer = OrtClassifier(network(), learning_rate=rules, **PLAIN | {"dtype": None})
    assert_like_one_batch(trainer, X, CODES, atol=1e-4, device=need(device))
