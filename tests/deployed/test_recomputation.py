"""A large step computes cheap tensors again, and that changes nothing but its memory."""

import numpy as np
import pytest

from onnxtrain import LearningRateAdam, LoRA, OrtClassifier
from onnxtrain.backward import gradients
from onnxtrain.backward.recomputation import recompute
from onnxtrain.graph import Builder, ops_behind
from onnxtrain.graph.values import values_after
from tests.deployed import language_models


@pytest.fixture
def for_any_size(monkeypatch):
    return lambda: monkeypatch.setattr("onnxtrain.backward.recomputation._LEAST_SAVED_BYTES", 0)


def test_a_gated_mlp_keeps_only_its_two_products(for_any_size):
    g = Builder()
    x, seed = g.input("x", "f", [64, 64]), g.input("seed", "f", [64, 64])
    weights = [g.input("w", "f", shape) for shape in ([64, 256], [64, 256], [256, 64])]
    gate, up = x @ weights[0], x @ weights[1]
    y = (gate * g.Sigmoid(gate) * up) @ weights[2]
    found, forward = gradients(g, [y], [seed], weights), ops_behind([y])

    def kept():
        late = values_after([seed], ops := ops_behind(found))
        return {v for op in ops if op.output in late for v in op.inputs if v.op in forward}

    assert len(kept()) > 2
    for_any_size()
    recompute(g, y, found, [x], seed)
    assert kept() == {gate, up}


@pytest.mark.parametrize("adapter", [None, LoRA()])
@pytest.mark.parametrize("lengths", [[6], pytest.param([3, 4, 5, 6, 7, 8], marks=pytest.mark.slow)])
def test_the_weights_are_the_same(for_any_size, adapter, lengths):
    def trained():
        trainer = OrtClassifier(language_models.genai(), adapter=adapter, random_state=0)
        trainer.set_params(learning_loss="next_token", learning_rate=LearningRateAdam(0.01))
        batches = [language_models.texts(4, length) for length in lengths]
        return trainer.set_params(max_iter=3, tol=None).fit_batches(batches).trained_coef_

    expected = trained()
    for_any_size()
    for name, weight in trained().items():
        np.testing.assert_allclose(weight, expected[name], atol=1e-5)
