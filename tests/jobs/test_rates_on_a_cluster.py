"""Groups, accumulation, a cosine by steps and progress, on Dask's workers."""

import pytest
from sklearn.base import clone
from sklearn.neural_network import MLPClassifier

from onnxtrain import LearningRateAdam, LearningRateSGD, OrtClassifier
from tests.estimator.samples import CODES, X, assert_same_weights, network
from tests.estimator.test_cluster import client, place  # noqa: F401
from tests.jobs.test_schedules import PLAIN, cosine, distance

pytestmark = pytest.mark.slow


def test_whole_batches_give_the_groups_of_one_machine(place):  # noqa: F811
    rules = {"*2": LearningRateSGD(0.5, warmup_steps=3), "*": 0.05}
    trainer = OrtClassifier(
        network(), learning_rate=rules, max_iter=1, **PLAIN | {"batch_size": 90}
    )
    assert_same_weights(clone(trainer).fit(place(X), CODES), trainer.fit(X, CODES), atol=1e-10)


@pytest.mark.parametrize(("size", "per_step", "large"), [(3, 5, 15), (2, 9, 18), (9, 1000, 90)])
def test_workers_accumulate_their_shares_of_a_large_batch(place, size, per_step, large):  # noqa: F811
    rules = {"coefs_*": LearningRateAdam(0.05, learning_rate="cosine"), "*": "nesterov"}
    trainer = OrtClassifier(MLPClassifier((4,), alpha=3), learning_rate=rules, max_iter=2, **PLAIN)
    small = clone(trainer).set_params(batch_size=size, accumulate_steps=per_step)
    expected = trainer.set_params(batch_size=large).fit(place(X), CODES)
    assert_same_weights(small.fit(place(X), CODES), expected, atol=1e-10)


def test_a_cosine_follows_the_steps_and_rounds_report_their_progress(place, monkeypatch):  # noqa: F811
    from onnxtrain.training.dask.trainer import DaskTrainer

    start, heard = DaskTrainer.start, []
    monkeypatch.setattr(
        DaskTrainer, "start", lambda *args: start(*args[:3], lambda *done: heard.append(done))
    )
    assert distance("cosine", 2, place(X), batch_size=15) == pytest.approx(cosine(12))
    assert heard == [(3, 6), (6, 6)] * 2
