"""A user's own loss, on targets whose shape is not that of the scores."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import log_softmax
from sklearn.neural_network import MLPRegressor

from onnxtrain import BaseLearningLoss, OrtRegressor
from tests.estimator.samples import assert_same_weights
from tests.jobs.against_torch import TWENTY_STEPS, assert_follows_torch, two_layers
from tests.runtime.test_devices import need
from tests.support import normal, run

X, SEQUENCES = normal(28, 3), normal(28, 28, 3)
Y = X[:, 0] + normal(28) / 2
QUICK = {"learning_rate": 0.01, "max_iter": 2, "random_state": 0}


def column(g, x, index):
    return g.Gather(x, [index], axis=-1)


class Gaussian(BaseLearningLoss):
    n_outputs = 2

    def loss(self, g, predicted, expected):
        mean, log_variance = column(g, predicted, 0), column(g, predicted, 1)
        return (log_variance + (mean - expected) ** 2 * g.Exp(-log_variance)) / 2


class Quantiles(BaseLearningLoss):
    n_outputs = 3

    def loss(self, g, predicted, expected):
        residual = predicted - expected
        return 0.5 * abs(residual) + (0.5 - np.array([0.1, 0.5, 0.9])) * residual


class Censored(BaseLearningLoss):
    n_outputs = 1

    def loss(self, g, predicted, expected):
        time, happened = column(g, expected, 0), column(g, expected, 1)
        return time * g.Exp(predicted) - happened * predicted


class Picked(BaseLearningLoss):
    def loss(self, g, predicted, expected):
        return -g.GatherElements(g.LogSoftmax(predicted), g.cast(expected, np.int64), axis=1)


def gaussian(z, y):
    y = y.reshape(y.shape + (1,) * (z.ndim - y.ndim))
    return (z[..., 1:] + (z[..., :1] - y) ** 2 * np.exp(-z[..., 1:])) / 2


TIMES = np.c_[np.exp(Y), Y < 1]
CASES = {
    "mean and variance": (Gaussian(), X, 2, Y, gaussian),
    "by position": (Gaussian(), SEQUENCES, 2, normal(28, 28), gaussian),
    "one for all positions": (Gaussian(), SEQUENCES, 2, Y, gaussian),
    "censored": (Censored(), X, 1, TIMES, lambda z, y: y[:, 0] * np.exp(z) - y[:, 1] * z),
    "integers": (Picked(), X, 4, np.arange(28) % 4, lambda z, y: -log_softmax(z, 1)[range(28), y]),
}


@pytest.mark.parametrize(("loss", "rows", "width", "y", "formula"), CASES.values(), ids=CASES)
def test_predict_gives_the_outputs_and_score_minus_the_loss(loss, rows, width, y, formula):
    model = two_layers(width=width, axes="N" if rows is X else "N, T")
    trainer = OrtRegressor(model, learning_loss=loss, **QUICK).fit(rows, y, X_val=rows, y_val=y)
    trainer = pickle.loads(pickle.dumps(trainer))
    (z,) = run(trainer.get_trained_onnx(), rows)
    assert_allclose(trainer.predict(rows), z := z.squeeze(), atol=1e-6)
    losses, weights = formula(z, y).reshape(28, -1).sum(1), np.arange(28)
    assert_allclose(trainer.losses(rows, y), losses, rtol=1e-4, atol=1e-5)
    assert_allclose(trainer.score(rows, y, weights), -np.average(losses, weights=weights), 1e-5)
    assert trainer.validation_losses_[1] < trainer.validation_losses_[0]


def test_mean_and_variance_follow_pytorch():
    def losses(z, y):
        return (z[:, 1] + (z[:, 0] - y) ** 2 * (-z[:, 1]).exp()) / 2

    model = two_layers(width=2, axes="N")
    trainer = OrtRegressor(model, learning_loss=Gaussian(), **TWENTY_STEPS).fit(X, Y)
    assert_follows_torch(trainer, X, Y, losses)


@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"model": MLPRegressor(hidden_layer_sizes=(8,))}, marks=pytest.mark.slow),
        pytest.param({"model": two_layers(axes="N"), "head": "replace"}, marks=pytest.mark.slow),
    ],
    ids=["linear", "MLP", "head"],
)
def test_a_new_model_gets_the_outputs_that_the_loss_asks_for(options):
    rows = normal(1000, 3)
    y = rows[:, 0] + normal(1000)
    trainer = OrtRegressor(learning_loss=Quantiles(), random_state=0, **options).fit(rows, y)
    assert_allclose((y[:, None] < trainer.predict(rows)).mean(0), [0.1, 0.5, 0.9], atol=0.04)
    assert_allclose(
        run(trainer.get_trained_onnx(), rows)[0].reshape(-1, 3), trainer.predict(rows), atol=1e-5
    )


@pytest.mark.parametrize("gpu", ["webgpu", "cuda"])
@pytest.mark.slow
def test_a_gpu_takes_the_same_steps(gpu):
    a, b = (
        OrtRegressor(learning_loss=Censored(), device=device, **QUICK).fit(X, TIMES)
        for device in (need(gpu), "cpu")
    )
    assert_same_weights(a, b, atol=1e-5)


def test_rows_are_never_broadcast_against_rows():
    class Careless(BaseLearningLoss):
        def loss(self, g, predicted, expected):
            return g.sum((g.Gather(predicted, 0, axis=1) - expected) ** 2, [1])

    with pytest.raises(ValueError, match=r"Careless.loss, Sub broadcasts \[N\] against \[N, 1\]"):
        OrtRegressor(two_layers(axes="N"), learning_loss=Careless(), **QUICK).fit(X, Y)


def test_our_losses_and_later_targets_are_still_checked():
    trainer = OrtRegressor(learning_loss=Gaussian(), **QUICK).fit(X, Y)
    with pytest.raises(ValueError, match=r"predicts shape \[2\], but y has shape \[1\]"):
        trainer.set_params(learning_loss="squared_error").partial_fit(X, Y)
    with pytest.raises(ValueError, match=r"y has shape \[28, 2\], but"):
        trainer.losses(X, TIMES)
