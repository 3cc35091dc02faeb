"""From the same weights and batches, training follows scikit-learn and PyTorch."""

import copy

import numpy as np
import pytest
from sklearn.neural_network import MLPClassifier, MLPRegressor

from onnxtrain import (
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    LearningRateSGDNesterov,
    OrtClassifier,
)
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from tests.estimator.samples import CODES, TARGETS, X, network
from tests.support import normal

RULES = {
    "sgd": (LearningRateSGD(0.02, learning_rate="constant"), {"momentum": 0}),
    "momentum": (
        LearningRateSGDNesterov(0.02, learning_rate="constant", nesterov=False),
        {"nesterovs_momentum": False},
    ),
    "nesterov": (LearningRateSGDNesterov(0.02, learning_rate="constant"), {}),
}


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize(
    ("kind", "activation", "target", "batch_size", "alpha"),
    [
        (MLPRegressor, "relu", "single", 15, 0.1),
        (MLPRegressor, "identity", "multi", 32, 0),  # The last batch is short.
        (MLPClassifier, "tanh", "binary", 32, 0),
        (MLPClassifier, "relu", "multiclass", 15, 0.1),
        (MLPClassifier, "logistic", "multilabel", 30, 1e-4),
    ],
)
def test_follows_the_mlp_of_scikit_learn(rule, kind, activation, target, batch_size, alpha):
    ours, options = RULES[rule]
    y = TARGETS[target]
    start = (
        kind((6, 5), activation=activation, alpha=alpha, max_iter=1, random_state=0)
        if kind is MLPClassifier
        else kind(
            hidden_layer_sizes=(6, 5),
            activation=activation,
            alpha=alpha,
            max_iter=1,
            random_state=0,
        )
    )
    start.fit(X, y)
    peer = copy.deepcopy(start).set_params(
        solver="sgd", learning_rate_init=0.02, batch_size=batch_size, shuffle=False, **options
    )
    del peer._optimizer
    peer.set_params(warm_start=True, max_iter=5).fit(X, y)

    trainer = Trainer(start, learning_rate=ours, batch_size=batch_size, shuffle=False, max_iter=5)
    trained = trainer.fit(X, y).get_trained_sklearn()

    for mine, theirs in zip(
        trained.coefs_ + trained.intercepts_, peer.coefs_ + peer.intercepts_, strict=True
    ):
        np.testing.assert_allclose(mine, theirs, atol=1e-4)
    if target != "multi":  # There scikit-learn reports the mean over the outputs, not their sum.
        np.testing.assert_allclose(trainer.train_losses_, peer.loss_curve_[1:], atol=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"weight_decay": 0.1},
        {"clip_norm": 0.3},
        {"warmup_steps": 7},
        {"beta_1": 0.5, "epsilon": 1e-2},
    ],
    ids=str,
)
@pytest.mark.slow
def test_adam_follows_pytorch(options):
    torch = pytest.importorskip("torch")
    rule = LearningRateAdam(0.01, **options)
    weights = np.abs(normal(90)) + 0.1
    trainer = OrtClassifier(
        network(),
        learning_rate=rule,
        learning_penalty=ElasticLearningPenalty(l1=0, l2=0.01),
        batch_size=32,
        shuffle=False,
        max_iter=5,
    ).fit(X, CODES, sample_weight=weights)

    p = {
        t.name: torch.tensor(
            np.frombuffer(t.raw_data, np.float32).reshape(t.dims).copy(), requires_grad=True
        )
        for t in network().graph.initializer
    }
    adam = torch.optim.AdamW(
        p.values(), 0.01, (rule.beta_1, 0.999), rule.epsilon, rule.weight_decay
    )
    warmup = torch.optim.lr_scheduler.LambdaLR(
        adam, lambda t: min(1, (t + 1) / (rule.warmup_steps or 1))
    )
    columns = torch.tensor(X).float(), torch.tensor(CODES), torch.tensor(weights / weights.mean())
    curve = np.zeros(5)
    for epoch in range(5):
        for x, y, s in zip(*(column.split(32) for column in columns), strict=True):
            logits = torch.tanh(x @ p["w1"] + p["b1"]) @ p["w2"] + p["b2"]
            loss = (s * torch.nn.functional.cross_entropy(logits, y, reduction="none")).mean()
            loss = loss + 0.01 * (p["w1"].square().sum() + p["w2"].square().sum())
            adam.zero_grad()
            loss.backward()
            torch.nn.utils.clip_grad_norm_(p.values(), rule.clip_norm or np.inf)
            adam.step()
            warmup.step()
            curve[epoch] += loss.item() * len(x) / 90

    for name, tensor in p.items():
        np.testing.assert_allclose(trainer.trained_coef_[name], tensor.detach(), atol=1e-5)
    np.testing.assert_allclose(trainer.train_losses_, curve, atol=1e-5)
