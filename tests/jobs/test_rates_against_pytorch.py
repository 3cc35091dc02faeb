"""Groups, accumulation and a cosine by steps follow PyTorch, from the same weights and batches."""

import numpy as np
import pytest
from onnx.numpy_helper import to_array

from onnxtrain import (
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    LearningRateSGDNesterov,
    OrtClassifier,
)
from tests.estimator.samples import CODES, X, network

pytestmark = pytest.mark.slow

IN_ORDER = {"shuffle": False, "tol": None}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.fixture
def weights(torch):
    tensors = network().graph.initializer
    return {x.name: torch.tensor(to_array(x), requires_grad=True) for x in tensors}


@pytest.fixture
def losses(torch, weights):
    """Gives the loss of each of some rows."""

    def losses(rows):
        hidden = torch.tanh(torch.tensor(X[rows]).float() @ weights["w1"] + weights["b1"])
        scores, y = hidden @ weights["w2"] + weights["b2"], torch.tensor(CODES[rows])
        return torch.nn.functional.cross_entropy(scores, y, reduction="none")

    return losses


def cut(rows, size):
    return [rows[start : start + size] for start in range(0, len(rows), size)]


def assert_follows(fitted, weights):
    assert fitted._fitted.state.steps == 20
    for start in network().graph.initializer:
        expected = weights[start.name].detach().numpy()
        assert np.abs(expected - to_array(start)).max() > 0.01
        np.testing.assert_allclose(fitted.trained_coef_[start.name], expected, rtol=0, atol=1e-4)


def test_groups(torch, weights, losses, engine):
    """The first two groups share a norm, and the biases of the body are not clipped."""
    rules = {
        "*2": LearningRateAdam(0.02, weight_decay=0.1, warmup_steps=6, clip_norm=0.3),
        "w*": LearningRateSGD(0.2, learning_rate="invscaling", clip_norm=0.3),
        "*": LearningRateSGDNesterov(0.05, learning_rate="constant"),
    }
    trainer = OrtClassifier(network(), learning_rate=rules, batch_size=20, max_iter=4, **IN_ORDER)

    head = torch.optim.AdamW([weights["w2"], weights["b2"]], 0.02, weight_decay=0.1)
    kernel = torch.optim.SGD([weights["w1"]], 0.2)
    bias = torch.optim.SGD([weights["b1"]], 0.05, momentum=0.9, nesterov=True)
    schedules = [
        torch.optim.lr_scheduler.LambdaLR(head, lambda step: min((step + 1) / 6, 1)),
        torch.optim.lr_scheduler.LambdaLR(kernel, lambda step: (step // 5 + 1) ** -0.25),
    ]
    for rows in cut(np.arange(90), 20) * 4:
        losses(rows).mean().backward()
        torch.nn.utils.clip_grad_norm_([weights[name] for name in ("w2", "b2", "w1")], 0.3)
        for optimizer in (head, kernel, bias):
            optimizer.step()
            optimizer.zero_grad()
        for schedule in schedules:
            schedule.step()
    assert_follows(trainer.fit(X, CODES), weights)


def test_accumulation(torch, weights, losses, engine):
    """An epoch ends on a step of two batches in place of three, and the last of those is short."""
    trainer = OrtClassifier(
        network(),
        learning_rate=LearningRateAdam(0.02, warmup_steps=6, clip_norm=0.3),
        learning_penalty=ElasticLearningPenalty(0, 0.01),
        batch_size=8,
        accumulate_steps=3,
        max_iter=5,
        **IN_ORDER,
    )
    sample_weight = np.linspace(0, 2, 85)

    adam = torch.optim.Adam(weights.values(), 0.02)
    warmup = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: min((step + 1) / 6, 1))
    for step in cut(np.arange(85), 24) * 5:
        for rows in cut(step, 8):
            ((losses(rows) * torch.tensor(sample_weight[rows])).sum() / len(step)).backward()
        (0.01 * (weights["w1"].square().sum() + weights["w2"].square().sum())).backward()
        torch.nn.utils.clip_grad_norm_(weights.values(), 0.3)
        adam.step()
        adam.zero_grad()
        warmup.step()
    assert_follows(trainer.fit(X[:85], CODES[:85], sample_weight), weights)


@pytest.mark.parametrize(("n_epochs", "size"), [(1, 4), (2, 8)])
def test_a_cosine_over_few_epochs(torch, weights, losses, n_epochs, size):
    rule = LearningRateAdam(0.03, learning_rate="cosine")
    options = {"learning_rate": rule, "batch_size": size, "max_iter": n_epochs, **IN_ORDER}

    adam = torch.optim.Adam(weights.values(), 0.03)
    cosine = torch.optim.lr_scheduler.CosineAnnealingLR(adam, 20, eta_min=0.03 / 100)
    for rows in cut(np.arange(78), size) * n_epochs:
        losses(rows).mean().backward()
        adam.step()
        adam.zero_grad()
        cosine.step()
    assert_follows(OrtClassifier(network(), **options).fit(X[:78], CODES[:78]), weights)
