"""Each loss and schedule against its formula, and classes of a user's own."""

import numpy as np
import pytest
from scipy.special import log_softmax
from sklearn.metrics import mean_poisson_deviance

import onnxtrain
from onnxtrain import (
    BaseLearningLoss,
    BaseLearningPenalty,
    BaseLearningRate,
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    OrtClassifier,
    OrtRegressor,
)
from tests.support import normal, parse

Z = 2 * normal(12, 3, dtype=np.float64)
VALUES = np.round(abs(normal(12, 3, seed=1, dtype=np.float64)) * 2)
LABELS = np.arange(12) % 3
SIGNS = 2 * np.eye(3)[LABELS] - 1


def huber(d, delta):
    return np.where(abs(d) <= delta, d**2 / 2, delta * (abs(d) - delta / 2))


def poisson(z):
    return np.vectorize(lambda y, z: mean_poisson_deviance([y], [np.exp(z)]) / 2)(VALUES, z)


LOSSES = [
    ("squared_error", {}, VALUES, lambda z: (z - VALUES) ** 2 / 2),
    ("absolute_error", {}, VALUES, lambda z: abs(z - VALUES)),
    (
        "elastic_error",
        {"l1_weight": 2},
        VALUES,
        lambda z: 2 * abs(z - VALUES) + (z - VALUES) ** 2 / 2,
    ),
    ("huber", {"delta": 1.5}, VALUES, lambda z: huber(z - VALUES, 1.5)),
    ("epsilon_insensitive", {"epsilon": 1}, VALUES, lambda z: np.maximum(abs(z - VALUES) - 1, 0)),
    (
        "squared_epsilon_insensitive",
        {},
        VALUES,
        lambda z: np.maximum(abs(z - VALUES) - 0.1, 0) ** 2,
    ),
    ("poisson", {}, VALUES, poisson),
    ("log", {}, LABELS, lambda z: -log_softmax(z, 1) * (SIGNS > 0)),
    ("log_loss", {"multi_class": "ovr"}, LABELS, lambda z: np.logaddexp(0, -SIGNS * z)),
    ("hinge", {}, LABELS, lambda z: np.maximum(1 - SIGNS * z, 0)),
    ("squared_hinge", {}, LABELS, lambda z: np.maximum(1 - SIGNS * z, 0) ** 2),
    ("perceptron", {}, LABELS, lambda z: np.maximum(-SIGNS * z, 0)),
    (
        "modified_huber",
        {},
        LABELS,
        lambda z: np.where(SIGNS * z < -1, -4 * SIGNS * z, np.maximum(1 - SIGNS * z, 0) ** 2),
    ),
    ("square_error", {}, LABELS, lambda z: (z - SIGNS) ** 2 / 2),
]


def one_step(scores, y, **options):
    """A step of size 1 on a model whose weights are its scores for the rows of the identity."""
    kind = "double" if scores.dtype == np.float64 else "float"
    model = parse(
        f"g ({kind}[N, 12] x) => ({kind}[N, C] y) {{ z = MatMul(x, w) y = Exp(z) }}", w=scores
    )
    trainer = OrtClassifier if y.dtype.kind == "i" else OrtRegressor
    options = {"learning_rate": 1.0, "max_iter": 1, "output": "z", **options}
    return trainer(model, **options).fit(np.eye(12), y)


@pytest.mark.parametrize(
    ("name", "options", "y", "formula"), LOSSES, ids=[row[0] for row in LOSSES]
)
def test_loss_and_gradient(name, options, y, formula):
    trainer = one_step(Z, y, learning_loss=BaseLearningLoss.select(name, **options))
    assert trainer.train_losses_[0] == pytest.approx(formula(Z).sum(1).mean())
    moves = 1e-6 * np.eye(3)
    slopes = np.transpose([(formula(Z + h) - formula(Z - h)).sum(1) / 2e-6 for h in moves])
    np.testing.assert_allclose(12 * (Z - trainer.trained_coef_["w"]), slopes, atol=1e-6)


@pytest.mark.parametrize(
    ("width", "y"), [(1, LABELS % 2), (3, LABELS), (3, np.eye(3, dtype=int)[LABELS])]
)
def test_log_loss_is_finite_for_extreme_logits(width, y):
    scores = np.float32(100 * np.sign(Z[:, :width]))
    trainer = one_step(scores, y)
    assert 10 < trainer.train_losses_[0] < 300
    assert 0 < abs(trainer.trained_coef_["w"] - scores).max() <= 1.001 / 12


def test_l1_is_a_proximal_step():
    trainer = one_step(Z, Z.copy(), learning_penalty=ElasticLearningPenalty(l1=0.7, l2=0.1))
    assert trainer.train_losses_[0] == pytest.approx(0.7 * abs(Z).sum() + 0.1 * (Z**2).sum())
    expected = np.sign(Z) * np.maximum(0.8 * abs(Z) - 0.7, 0)
    np.testing.assert_allclose(trainer.trained_coef_["w"], expected, rtol=1e-12)


@pytest.mark.parametrize(
    ("schedule", "sizes"),
    [
        ("constant", [0.1] * 6),
        ("invscaling", 0.1 / np.arange(1, 7) ** 0.25),
        ("optimal", 0.1 * 48 / (48 + np.arange(6))),
        ("cosine", [0.1, 0.0855018, 0.0505, 0.0154982, 0.001, 0.001]),
        (lambda epoch: 0.5**epoch, 0.5 ** np.arange(6)),
    ],
)
def test_schedules_go_on_across_calls(schedule, sizes):
    """Under the absolute loss, a far-off weight moves by the step size."""
    model = parse("g (double[N, 1] x) => (double[N, 1] y) { y = MatMul(x, w) }", w=np.zeros((1, 1)))
    rule = LearningRateSGD(0.1, alpha=1 / 16, learning_rate=schedule)
    trainer = OrtRegressor(model, learning_loss="absolute_error", learning_rate=rule, max_iter=4)
    path = [trainer.partial_fit([[1]], [100]).trained_coef_["w"].item() for _ in sizes]
    np.testing.assert_allclose(np.diff([0, *path]), sizes, rtol=1e-5)


def test_select():
    assert (
        BaseLearningRate.select("aDaM", eta0=0.5).get_params() == LearningRateAdam(0.5).get_params()
    )
    assert BaseLearningRate.select(0.3).get_params() == LearningRateSGD(0.3).get_params()
    assert isinstance(BaseLearningRate.select("Nesterov"), onnxtrain.LearningRateSGDNesterov)
    assert isinstance(BaseLearningPenalty.select(None), onnxtrain.NoLearningPenalty)
    assert BaseLearningPenalty.select("l1l2", l1=0).get_params() == {"l1": 0, "l2": 0.5}
    assert BaseLearningLoss.select(loss := onnxtrain.HuberLearningLoss()) is loss


class Quartic(BaseLearningLoss):
    def loss(self, g, predicted, expected):
        return g.sum((predicted - expected) ** 4, [1])


class Cubic(BaseLearningPenalty):
    def penalty(self, g, weight):
        return abs(weight) ** 3


class Normalized(BaseLearningRate):
    def __init__(self, length=0.1):
        self.length = length

    def update(self, g, weight, gradient, step):
        step.memory["all"] += gradient
        return weight - self.length * step.memory["all"] / g.ReduceL2(step.memory["all"])


def test_classes_of_ones_own():
    trainer = one_step(
        Z,
        VALUES,
        learning_loss=Quartic(),
        learning_penalty=Cubic(),
        learning_rate=Normalized(),
        max_iter=3,
    )
    w, total = Z, 0
    for _ in range(3):
        total = total + 4 * (w - VALUES) ** 3 / 12 + 3 * w * abs(w)
        w = w - 0.1 * total / np.linalg.norm(total)
    np.testing.assert_allclose(trainer.trained_coef_["w"], w)


def test_a_loss_that_averages_the_rows_is_refused():
    class Averaged(BaseLearningLoss):
        def loss(self, g, predicted, expected):
            return g.ReduceMean(abs(predicted - expected))

    with pytest.raises(ValueError, match="a row for each"):
        one_step(Z, VALUES, learning_loss=Averaged())
