"""Groups, accumulation and a cosine by steps, on batches of any shape and number."""

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.neural_network import MLPClassifier

from onnxtrain import LearningRateAdam, OrtClassifier
from tests.estimator.samples import CODES, X, assert_same_weights, network
from tests.jobs.models import Crash, Epochs, cut, sequences, tagger
from tests.jobs.test_schedules import Odometer, cosine

PLAIN = {"max_iter": 2, "tol": None, "random_state": 0, "dtype": "float64"}
RULES = {
    "*2": LearningRateAdam(0.05, learning_rate="cosine", warmup_steps=3, clip_norm=0.2),
    "*": "nesterov",
}


def padded_together(batches):
    """Join batches of sequences. The positions that this adds have no label."""
    length = max(y.shape[1] for _, y in batches)
    x = [np.pad(x, [(0, 0), (0, length - x.shape[1]), (0, 0)]) for x, _ in batches]
    y = [np.pad(y, [(0, 0), (0, length - y.shape[1])], constant_values=-100) for _, y in batches]
    return np.concatenate(x), np.concatenate(y)


def test_batches_of_unequal_shapes_make_the_step_of_their_union():
    small = [sequences(2 + n % 4, 3 + n) for n in range(8)]
    large = [padded_together(small[start : start + 3]) for start in (0, 3, 6)]
    trainer = OrtClassifier(tagger(), learning_rate=RULES, **PLAIN)
    found = clone(trainer).set_params(accumulate_steps=3).fit_batches(small)
    assert_same_weights(found, trainer.fit_batches(large), atol=1e-10)
    np.testing.assert_allclose(found.train_losses_, trainer.train_losses_)


def test_an_iterator_ends_on_a_step_of_what_is_left():
    trainer = OrtClassifier(network(), learning_rate="adam", **PLAIN | {"max_iter": 1})
    found = clone(trainer).set_params(accumulate_steps=5).fit_batches(iter(cut(4, X, CODES)))
    expected = trainer.set_params(batch_size=20, shuffle=False).fit(X, CODES)
    assert_same_weights(found, expected, atol=1e-10)


def test_an_mlps_alpha_is_that_of_the_large_batch():
    trainer = OrtClassifier(MLPClassifier((4,), alpha=3), learning_rate="adam", **PLAIN)
    found = clone(trainer).set_params(accumulate_steps=3).fit_batches(cut(8, X, CODES))
    assert_same_weights(found, trainer.fit_batches(cut(24, X, CODES)), atol=1e-10)


def odometer(n_epochs):
    rule = Odometer(1, learning_rate="cosine")
    return OrtClassifier(network(), learning_rate=rule, **PLAIN | {"max_iter": n_epochs})


def test_a_loader_without_a_length_is_counted_for_a_cosine():
    found = odometer(1).fit_batches(Epochs(cut(3, X, CODES)))
    assert found.trained_coef_["b2"][0] == pytest.approx(cosine(30))


def test_an_iterator_cannot_be_counted_and_warns():
    with pytest.warns(UserWarning, match="cosine schedule stays at its first step size"):
        found = odometer(1).fit_batches(iter(cut(3, X, CODES)))
    assert found.trained_coef_["b2"][0] == pytest.approx(30)


def test_a_resumed_fit_takes_the_same_steps(tmp_path):
    trainer = OrtClassifier(network(), learning_rate=RULES, accumulate_steps=4, **PLAIN)
    expected, batches = clone(trainer).fit_batches(Epochs(cut(3, X, CODES))), cut(3, X, CODES)
    with pytest.raises(Crash):
        trainer.set_params(checkpoint=tmp_path).fit_batches(Epochs(batches, fails_in=1))
    assert list(tmp_path.iterdir())
    assert_same_weights(trainer.fit_batches(Epochs(batches)), expected, atol=0)


def test_a_lazy_group_is_refused():
    trainer = OrtClassifier(network(), learning_rate={"w1": LearningRateAdam(lazy=True), "*": 0.1})
    with pytest.raises(ValueError, match="lazy=True does not work with fit_batches"):
        trainer.fit_batches(cut(30, X, CODES))
