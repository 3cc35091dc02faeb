"""The fast forms of a step give what the plain graph gives."""

import copy
from dataclasses import replace

import numpy as np
import pytest
from scipy.special import logsumexp
from sklearn.neural_network import MLPClassifier

from onnxtrain import (
    AbsoluteLearningLoss,
    BaseLearningLoss,
    BaseLearningPenalty,
    BaseLearningRate,
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    LearningRateSGDNesterov,
    OrtClassifier,
    OrtRegressor,
)
from onnxtrain.backward import gradients
from onnxtrain.data.tables import BatchShape, RowType
from onnxtrain.graph import Builder, ops_behind, to_model
from onnxtrain.runtime.jit import program as compiled
from onnxtrain.runtime.ort import program
from onnxtrain.runtime.ort.fusion import fuse_products
from onnxtrain.runtime.ort.packing import pack_state
from onnxtrain.training.objective import Term
from onnxtrain.training.step import build_step
from tests.estimator.samples import CODES, X, assert_same_weights, network
from tests.support import normal, parse, run

# Each weight is read both as it is and through operators that the builder merges.
RESHAPED = network(
    """row = Constant<value_ints=[1, 3]>() r = Reshape(b2, row) s2 = Mul(z, r) t = Transpose(w2)
    flat = Constant<value_ints=[3, 5]>() f = Reshape(w2, flat) u = Add(f, t)
    y = Gemm<transB=1>(h, u, s2)"""
)


class Trusting(BaseLearningRate):
    """Reads each tensor as a whole, so it must not be packed."""

    def update(self, g, weight, gradient, step):
        mean = step.memory["mean"] = 0.9 * step.memory["mean"] + 0.1 * gradient
        return weight - step.rate * mean / (g.ReduceL2(mean, keepdims=0) + 0.1)


class ByName(BaseLearningRate):
    """Is elementwise, but has another formula for some tensors."""

    def update(self, g, weight, gradient, step):
        decay = 0.5 if "1" in weight.name else 0.9
        squares = step.memory["squares"] = decay * step.memory["squares"] + gradient**2
        return weight - step.rate * gradient / g.Sqrt(squares + 0.1)


RULES = [
    LearningRateSGD(0.1, learning_rate="constant"),
    LearningRateSGD(0.1, clip_norm=0.5),
    LearningRateSGDNesterov(0.05, learning_rate="constant"),
    LearningRateAdam(0.01, weight_decay=0.1, warmup_steps=4),
    "auto",
    Trusting(0.05),
    ByName(0.05),
]


@pytest.mark.parametrize("rule", RULES, ids=str)
@pytest.mark.parametrize(
    "penalty", [None, ElasticLearningPenalty(0, 0.03), ElasticLearningPenalty(0.01, 1e-6)], ids=str
)
@pytest.mark.parametrize(
    ("model", "dtype"),
    [(MLPClassifier((6, 5)), "float32"), (network(), "float64"), (RESHAPED, "float32")],
    ids=["sklearn", "onnx", "reshaped"],
)
@pytest.mark.slow
def test_equal_to_the_plain_graph(model, dtype, penalty, rule, monkeypatch):
    options = {
        "learning_rate": rule,
        "learning_penalty": penalty,
        "dtype": dtype,
        "random_state": 0,
    }
    rows = X * [1, 30, 1, 1] if rule == "auto" else X

    def fit(jit):
        return OrtClassifier(model, batch_size=32, max_iter=3, jit=jit, **options).fit(
            rows, CODES, np.arange(90)
        )

    forms = [fit(False), fit("auto")]
    monkeypatch.setattr(compiled, "_MOST_PRODUCTS", 0)
    monkeypatch.setattr(compiled, "_LEAST_IN_PLACE", 0)
    forms.append(fit("auto"))
    monkeypatch.setattr(program, "_LONGEST_IN_SCAN", 0)
    monkeypatch.setattr(program, "pack_state", lambda step: (step, []))
    monkeypatch.setattr(program, "fuse_products", lambda g, outputs: outputs)
    monkeypatch.setattr(program, "cheapen_steps", lambda g, outputs: outputs)
    plain = fit(False)
    tolerance = 2e-5 if dtype == "float32" else 1e-12
    for fast in forms:
        assert_same_weights(fast, plain, atol=tolerance)
        np.testing.assert_allclose(fast.train_losses_, plain.train_losses_, rtol=tolerance)


def plain_step(trainer):
    return build_step(trainer._fitted.recipe, trainer._fitted.batch_shape(32))


def test_a_constant_rate_makes_each_update_one_product():
    trainer = OrtClassifier(network(), learning_rate=RULES[0], max_iter=1).fit(X, CODES)
    step = pack_state(plain_step(trainer))[0].rewritten(fuse_products)
    assert [value.op.kind for value in step.updated.values()] == ["Gemm"] * 4
    assert len(ops_behind(step.updated.values())) == 16


def test_a_weak_decay_is_not_rounded_away():
    """A step takes 2e-8 of each weight, less than float32 can take from 1 in a Gemm's factor."""
    trainer = OrtClassifier(
        network(),
        learning_rate=RULES[0],
        learning_penalty=ElasticLearningPenalty(0, 1e-7),
        max_iter=1,
    ).fit(X, CODES)
    step = plain_step(trainer).rewritten(fuse_products)
    factors = [op["beta"] for op in ops_behind([step.updated["weight.w1"]]) if op.kind == "Gemm"]
    assert pytest.approx(2e-8) in factors


def test_the_sweep_refuses_a_value_that_may_have_been_bypassed():
    g = Builder()
    x = g.reshape(g.input("whole", "float32", [1, 4]), [4])
    y = g.reshape(x, [2, 2])
    with pytest.raises(ValueError, match="distinct"):
        gradients(g, [y], [g.like(y)], [x])


def test_a_loss_that_mixes_rows_is_reported_batch_by_batch():
    class InBatch(BaseLearningLoss):
        def loss(self, g, predicted, expected):
            return g.ReduceLogSumExp(predicted, [0]) - predicted * expected

    w, y = normal(4, 2), normal(90, 2)
    model = parse("g (float[N, 4] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=w)
    options = {"learning_rate": 1e-12, "batch_size": 30, "max_iter": 1, "shuffle": False}
    trainer = OrtRegressor(model, learning_loss=InBatch(), **options).fit(X, y)
    scores = (X @ w).reshape(3, 30, 2)
    losses = logsumexp(scores, 1, keepdims=True) - scores * y.reshape(3, 30, 2)
    np.testing.assert_allclose(trainer.train_losses_, [losses.sum(2).mean()], rtol=1e-5)


def test_the_terms_of_an_objective_add_up():
    w, x, y, other = normal(4, 2), normal(8, 4), normal(8, 2), normal(8, 2, seed=1)
    model = parse("g (float[N, 4] x) => (float[N, 2] y) { y = MatMul(x, w) }", w=w)
    recipe = OrtRegressor(model, learning_rate=RULES[0], max_iter=1).fit(x, y)._fitted.recipe
    terms = (*recipe.objective.terms, Term("scores", "other", AbsoluteLearningLoss(), False))
    recipe = replace(recipe, objective=replace(recipe.objective, terms=terms))
    targets = dict.fromkeys(["target", "other"], RowType(y.dtype, (2,)))
    step = build_step(recipe, BatchShape(8, {"x": RowType(x.dtype, (4,))}, targets))
    feeds = {"weight.w": w, "input.x": x, "target": y, "other": other}
    feeds["share"] = np.full((8, 1), 1 / 8, np.float32)
    inputs = {key: {**step.state, **step.batch}[key] for key in feeds}
    outputs = {"loss": step.loss, "new": step.updated["weight.w"]}
    loss, new = run(to_model(step.g, inputs, outputs), **feeds)
    scores = x @ w
    assert loss == pytest.approx(((scores - y) ** 2 / 2 + abs(scores - other)).sum() / 8, 1e-5)
    np.testing.assert_allclose(
        new, w - 0.1 * x.T @ (scores - y + np.sign(scores - other)) / 8, 1e-5
    )


class NotNegative(BaseLearningPenalty):
    def penalty(self, g, weight):
        return 0 * weight

    def shrink(self, g, weight, rate):
        return g.Relu(weight)


@pytest.mark.parametrize("rule", ["auto", LearningRateAdam(0.1), LearningRateSGDNesterov(0.1)])
def test_a_users_proximal_step_spares_the_bias(rule):
    options = {"learning_penalty": NotNegative(), "learning_rate": rule, "batch_size": 30}
    trainer = OrtRegressor(**options, tol=None, random_state=0).fit(X, X @ [1, 2, 3, 4] - 5)
    assert trainer.predict(np.zeros((1, 4))) == pytest.approx(-5, abs=0.05)


def test_recipes_differ_by_any_field():
    recipe, twin = (OrtClassifier(network(), max_iter=1, tol=None).fit(X, CODES) for _ in "ab")
    recipe, foreign = recipe._fitted.recipe, twin._fitted.recipe.network
    objective, optimizer = recipe.objective, recipe.optimizer
    (term,) = objective.terms

    def with_term(**changes):
        return replace(recipe, objective=replace(objective, terms=(replace(term, **changes),)))

    assert recipe.builds_the_same(with_term(loss=copy.deepcopy(term.loss)))
    for other in (
        with_term(target="another"),
        with_term(loss=AbsoluteLearningLoss()),
        replace(recipe, network=foreign),
        replace(recipe, optimizer=replace(optimizer, corrections=(print,))),
    ):
        assert not recipe.builds_the_same(other)
