"""A cosine over few epochs moves with each step, under every trainer."""

import json

import numpy as np
import pytest
from sklearn.base import clone

from onnxtrain import BaseLearningRate, LearningRateAdam, OrtClassifier
from onnxtrain.training.auto.schedule import schedule_for
from onnxtrain.training.sparse.trainer import SparseTrainer
from onnxtrain.training.state import TrainState
from tests.estimator.samples import CODES, X, assert_same_weights, network
from tests.sparse import samples as sparse
from tests.training.test_checkpoints import fit_until

PLAIN = {"batch_size": 10, "tol": None, "random_state": 0, "dtype": "float64"}


class Odometer(BaseLearningRate):
    """Leaves each weight at the sum of the step sizes."""

    def update(self, g, weight, gradient, step):
        step.memory["distance"] += step.rate
        return step.memory["distance"] + 0 * gradient


def distance(schedule, n_epochs, rows=X, y=CODES, **options):
    rule = Odometer(1, learning_rate=schedule)
    trainer = OrtClassifier(learning_rate=rule, max_iter=n_epochs, **PLAIN | options)
    return trainer.fit(rows, y).intercept_[0]


def cosine(length):
    return sum(0.01 + 0.99 * (1 + np.cos(np.pi * np.arange(length) / length)) / 2)


@pytest.mark.parametrize(
    ("schedule", "n_epochs", "expected"),
    [
        ("cosine", 1, cosine(9)),
        ("cosine", 5, cosine(45)),
        ("cosine", 6, 9 * cosine(6)),
        ("invscaling", 2, 9 + 9 / 2**0.25),
        (lambda epoch: 1 + epoch, 2, 27),
    ],
)
def test_only_a_short_cosine_moves_within_an_epoch(schedule, n_epochs, expected):
    assert distance(schedule, n_epochs) == pytest.approx(expected)


def test_a_step_of_several_batches_counts_once():
    assert distance("cosine", 2, accumulate_steps=2) == pytest.approx(cosine(10))


def test_sparse_steps_follow_it_and_report_their_progress(monkeypatch):
    start, heard = SparseTrainer.start, []
    monkeypatch.setattr(
        SparseTrainer, "start", lambda *args: start(*args[:3], lambda *done: heard.append(done))
    )
    found = distance("cosine", 2, sparse.X, sparse.CODES, accumulate_steps=3)
    assert found == pytest.approx(cosine(6))
    assert heard == [(3, 7), (6, 7), (7, 7)] * 2


def test_after_its_end_it_stays_at_its_floor():
    rule = Odometer(1, learning_rate="cosine")
    trainer = OrtClassifier(learning_rate=rule, max_iter=1, **PLAIN).fit(X, CODES)
    assert trainer.partial_fit(X, CODES).intercept_[0] == pytest.approx(cosine(9) + 0.09)


@pytest.mark.parametrize("n_epochs", [1, 3, 8])
def test_auto_covers_the_distance_that_it_planned(n_epochs):
    schedule, total = schedule_for(None, n_epochs=n_epochs), 0.0
    state = schedule._shortened(TrainState({}, 0, n_epochs, found_rate=0.1), 0.1, 0.5, 50)
    for _ in range(schedule.length(state)):
        (sizes,) = schedule.rates(state).over(50).at(state.steps + np.arange(50))
        total += np.broadcast_to(sizes, 50).sum()
        state = state.after_epoch(0.0, 50, {}, {})
    assert total == pytest.approx(0.5, rel=0.015)  # The floor adds 1%.
    assert np.size(sizes) == (50 if n_epochs <= 5 else 1)


def test_an_older_checkpoint_goes_on_by_epochs(tmp_path):
    rule = LearningRateAdam(0.05, learning_rate="cosine")
    trainer = OrtClassifier(network(), learning_rate=rule, max_iter=3, **PLAIN)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onnxtrain.training.schedule.FEW_EPOCHS", 0)
        expected = clone(trainer).fit(X, CODES)
        fit_until(trainer.set_params(checkpoint=tmp_path), 1)
    (entry,) = tmp_path.iterdir()
    with np.load(entry) as file:
        members = dict(file)
    header = json.loads(members["header"].tobytes())
    del header["progress"]["follows_steps"], header["progress"]["steps_in_fit"]
    np.savez(entry, **members | {"header": np.frombuffer(json.dumps(header).encode(), np.uint8)})
    assert fit_until(trainer, None) == 2
    assert_same_weights(trainer, expected, atol=0)
