"""The guarantees hold on seeded random models, and the check notices when they do not."""

from dataclasses import replace

import numpy as np
import pytest

from onnxtrain import OrtClassifier, OrtRegressor
from tests.guarantees import pieces
from tests.guarantees.checking import DOUBTED, Case, LastStepOnly, check, names_a_cause
from tests.guarantees.oracle import Facts
from tests.guarantees.random_models import random_model
from tests.support import normal, parse

QUICK, SLOW = 24, 300
SEEDS = [*range(QUICK), *(pytest.param(s, marks=pytest.mark.slow) for s in range(QUICK, SLOW))]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_model_is_refused_by_name_or_trains_and_predicts_as_its_file(seed):
    """``python -m tests.guarantees --show SEED`` prints the model."""
    _, case = random_model(seed)
    expected = {f"refused: {case.refusal}" if case.refusal else "trained"}
    assert check(case).outcome in expected | ({DOUBTED} if case.doubtful else set())


@pytest.mark.slow
def test_the_seeds_use_every_piece():
    drafts = [random_model(seed)[0] for seed in range(500)]
    tables = (table for table in vars(pieces).items() if table[0].isupper())
    names = {name for _, table in tables if isinstance(table, dict) for name in table}
    assert names <= {name for draft in drafts for name in draft.used}


@pytest.fixture
def case():
    text = "g (float[N, 4] x) => (float[N, 3] p) { z = MatMul(x, W) p = Softmax(z) }"
    model = parse(text, W=normal(4, 3))
    return Case(model, Facts("p", "softmax"), {"x": normal(5, 4)}, np.arange(5) % 3, batch_size=3)


def test_a_second_softmax_is_noticed(case):
    assert check(case).outcome == "trained"
    with pytest.raises(AssertionError, match="the first loss"):
        check(replace(case, facts=Facts("p", "scores")))


def test_a_step_that_is_three_percent_off_is_noticed(case, monkeypatch):
    update = LastStepOnly.update
    monkeypatch.setattr(
        LastStepOnly,
        "update",
        lambda self, g, w, slope, step: update(self, g, w, 1.03 * slope, step),
    )
    with pytest.raises(AssertionError, match="slope"):
        check(case)


def test_a_saved_file_without_the_update_is_noticed(case, monkeypatch):
    monkeypatch.setattr(OrtClassifier, "get_trained_onnx", lambda self: case.model)
    with pytest.raises(AssertionError, match="slope"):
        check(case)


def test_predictions_that_are_a_little_off_are_noticed(case, monkeypatch):
    predict = OrtRegressor.predict
    monkeypatch.setattr(OrtRegressor, "predict", lambda self, X: predict(self, X) + 1e-3)
    with pytest.raises(AssertionError, match="predict"):
        check(replace(case, facts=Facts("p", "values"), y=normal(5, 3)))


def test_a_refusal_must_name_something(case):
    assert names_a_cause("'z' has no rows.", case.model)
    assert names_a_cause("Choose one with output=.", case.model)
    assert not names_a_cause("The model has an output that cannot be trained.", case.model)
