"""learning_loss="next_token": its objective, and the estimator's methods under it."""

import pickle

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.linear_model import SGDClassifier

from onnxtrain import (
    LearningRateAdam,
    LearningRateSGD,
    OrtClassifier,
    OrtGradientForwardBackwardOptimizer,
    OrtRegressor,
)
from onnxtrain.graph import Builder, ops_behind
from onnxtrain.learning import BaseLearningLoss
from onnxtrain.learning.base import gradient_of_sum
from onnxtrain.training.checkpoint import Checkpoint
from tests.deployed import language_models as lm
from tests.support import require_extra

IDS = lm.texts()
TEXTS = lm.padded(IDS)


def tuner(model=None, rate=0.1, **options):
    rule = LearningRateSGD(rate, learning_rate="constant")
    defaults = {"learning_loss": "next_token", "learning_rate": rule, "max_iter": 1, "tol": None}
    defaults |= {"shuffle": False, "batch_size": 4, "jit": False}
    return OrtGradientForwardBackwardOptimizer(model or lm.optimum(), **defaults | options)


def part(X, rows, length=None):
    return {name: x[rows, :length] for name, x in X.items()}


def assert_same_weights(a, b):
    assert a.trained_coef_.keys() == b.trained_coef_.keys()
    for name, w in a.trained_coef_.items():
        assert_allclose(w, b.trained_coef_[name], atol=2e-6, err_msg=name)


@pytest.fixture(scope="module")
def fitted():
    return tuner(batch_size=8).fit(TEXTS, X_val=lm.texts(3, 9, seed=1))


def test_the_curves_are_logarithms_of_perplexities(fitted):
    assert_allclose(fitted.train_losses_, [lm.mean_loss(lm.optimum(), TEXTS)], 1e-5)
    held_out = lm.mean_loss(fitted.get_trained_onnx(), lm.texts(3, 9, seed=1))
    assert_allclose(fitted.validation_losses_, [held_out], 1e-5)


def test_predict_score_and_losses_are_those_of_the_saved_file(fitted):
    saved, X = fitted.get_trained_onnx(), lm.padded(lm.texts(40, 7, seed=2), "left")
    best, real = lm.logits_of(saved, X).argmax(-1), X["attention_mask"] > 0
    assert_array_equal(fitted.predict(X)[real], best[real])
    following = lm.labels_of(X)[:, 1:]
    assert fitted.score(X) == pytest.approx((best[:, :-1] == following)[following >= 0].mean())
    assert_allclose(fitted.losses(X).mean(), lm.mean_loss(saved, X), 1e-5)
    y = np.where(np.arange(6) < 3, -100, IDS)
    assert_allclose(fitted.losses(IDS, y).mean(), lm.mean_loss(saved, IDS, y), 1e-5)


def test_lists_of_any_lengths_and_either_padding_mean_the_same(fitted):
    lists = [row[mask > 0].tolist() for row, mask in zip(*TEXTS.values(), strict=True)]
    shifts = (TEXTS["attention_mask"] == 0).sum(1)
    left = {k: np.array([*map(np.roll, x, shifts)]) for k, x in TEXTS.items()}
    for X in (lists, {"input_ids": lists}, left):
        assert_allclose(fitted.losses(X), fitted.losses(TEXTS), 1e-5)


def test_accumulated_batches_of_unequal_labels_equal_one_large_batch(fitted):
    accumulated = tuner(batch_size=3, accumulate_steps=3).fit(TEXTS)
    assert_same_weights(accumulated, fitted)
    assert_allclose(accumulated.train_losses_, fitted.train_losses_, 1e-6)


def test_a_loader_may_give_ids_pairs_or_a_collators_dicts_of_any_shape(fitted):
    short = part(TEXTS, [0, 2, 5, 7], 3)
    pair = part(TEXTS, [1, 4], 5), lm.labels_of(part(TEXTS, [1, 4], 5))
    collated = part(TEXTS, [3]) | {"labels": lm.labels_of(part(TEXTS, [3]))}
    unlabelled = IDS[:1, :5], np.full((1, 5), -100)
    batches = [unlabelled, short, pair, collated, IDS[6:7, :5]]
    streamed = tuner(batch_size="auto", accumulate_steps=5).fit_batches(batches)
    assert_same_weights(streamed, fitted)
    assert_allclose(streamed.train_losses_, fitted.train_losses_, 1e-6)


def test_a_sample_weight_of_two_counts_a_row_twice():
    weights = np.array([2, 1, 0, 1, 1, 2, 1, 1])
    weighted = tuner(batch_size=8).fit(TEXTS, sample_weight=weights)
    assert_same_weights(
        weighted, tuner(batch_size=9).fit(part(TEXTS, np.repeat(range(8), weights)))
    )
    assert_allclose(
        weighted.train_losses_, [lm.mean_loss(lm.optimum(), TEXTS, None, weights)], 1e-5
    )


def test_a_pickle_and_the_saved_file_go_on_with_the_loss_and_the_ties(fitted):
    restored = pickle.loads(pickle.dumps(fitted))
    assert b"NextToken" not in pickle.dumps(fitted)
    assert_array_equal(restored.predict(IDS), fitted.predict(IDS))
    restored.set_params(learning_loss="auto").partial_fit(IDS)
    again = tuner(fitted.get_trained_onnx(), learning_loss="auto", batch_size=8).fit(IDS)
    assert_same_weights(restored, again)
    saved = lm.stored(restored.get_trained_onnx())
    assert_array_equal(saved["head"], saved["E"].T)


def test_the_gradient_needs_two_tensors_as_large_as_the_logits_at_a_time():
    g = Builder()
    logits, labels = g.input("logits", np.float32, [4, 7, 99]), g.input("y", np.int32, [4, 7])
    losses = BaseLearningLoss.select("next_token").loss(g, logits, labels)
    ops = ops_behind([losses, gradient_of_sum(g, losses, logits)])
    large = [op for op in ops if op.output.shape == logits.shape and op.kind != "Identity"]
    assert [op.kind for op in large] == ["LogSoftmax", "Exp", "ScatterElements", "Mul"]


@pytest.mark.parametrize(
    ("X", "y", "message"),
    [
        (IDS + 20, None, r"Row 0 of X has the token \d+, but the model's are 0 to 22"),
        (IDS - 100, None, "Row 0 of X has the token -"),
        (IDS, IDS * 0 + 23, "Row 0 of y has the token 23"),
        (IDS, IDS * 0 - 1, "-100 leaves one out"),
        (IDS, IDS[:, 1:], "not shifted"),
        (IDS, IDS * 0 - 100, "no token to predict"),
        (IDS[:, :1], None, "two tokens or more"),
        (IDS[0], None, "a row of integers for each text"),
        (["some text", "more"], None, "as a tokenizer gives them"),
        (IDS + 0.5, None, "does not fit int64"),
        ({"ids": IDS}, None, "no token ids under 'input_ids'"),
        (TEXTS | {"labels": IDS}, IDS, "Leave out one of them"),
        (TEXTS | {"attention_mask": IDS}, None, "1 for a token and 0 for padding"),
        (TEXTS | {"attention_mask": IDS[:, 1:]}, None, r"but the ids have \[8, 6\]"),
    ],
)
def test_bad_data_is_refused(fitted, X, y, message):
    with pytest.raises(ValueError, match=message):
        fitted.score(X, y)


@pytest.mark.parametrize(
    ("options", "X", "message"),
    [
        ({}, IDS + 20, "the model's are 0 to 22"),
        ({}, IDS[:, :1], "two tokens or more"),
        ({"learning_loss": "auto"}, IDS, "pass learning_loss='next_token'"),
        ({"learning_loss": {"logits": "next_token"}}, IDS, "A dict of losses does not work"),
        ({"head": "replace"}, IDS, "head does not work"),
        ({"class_weight": "balanced"}, IDS, "class_weight does not work"),
        ({"learning_rate": LearningRateAdam(lazy=True)}, IDS, "lazy=True does not work"),
    ],
)
def test_a_fit_that_cannot_be_right_is_refused(options, X, message):
    with pytest.raises(ValueError, match=message):
        tuner(**options).fit(X)


def test_other_models_and_the_exported_step_are_refused(fitted, tmp_path):
    with pytest.raises(ValueError, match="OrtRegressor does not work"):
        OrtRegressor(lm.optimum(), learning_loss="next_token").fit(IDS)
    with pytest.raises(ValueError, match="next_token needs an ONNX model"):
        OrtClassifier(SGDClassifier(), learning_loss="next_token").fit(IDS)
    with pytest.raises(ValueError, match="The step cannot hold next_token"):
        fitted.export_training_step(tmp_path / "step.onnx")


@pytest.mark.slow
def test_dask_is_refused(fitted):
    require_extra("dask")
    X = pytest.importorskip("dask.array").from_array(IDS, (4, -1))
    with pytest.raises(ValueError, match="A cluster does not train with next_token"):
        tuner().fit(X)
    for method in (fitted.score, fitted.losses):
        with pytest.raises(TypeError, match=r"next_token, call compute\(\)"):
            method(X)


@pytest.mark.slow
def test_a_loader_without_any_label_is_refused():
    with pytest.raises(ValueError, match="no token to predict in the batches"):
        tuner().fit_batches([(IDS[:4], np.full((4, 6), -100))])


@pytest.mark.slow
def test_a_scorer_sees_validation_batches_of_any_shapes():
    held, seen = [lm.texts(2, 4, seed=1), lm.texts(3, 7, seed=2)], []

    def scorer(estimator, X, y):
        seen.append(estimator.losses(X, y).mean())
        return estimator.score(X, y)

    model = tuner(scoring=scorer, batch_size="auto").fit_batches([IDS], held)
    assert_allclose(seen, model.validation_losses_, 1e-5)
    assert model.validation_scores_[0] == model.score([*held[0], *held[1]])
    with pytest.raises(ValueError, match="labels of next_token are not aligned"):
        tuner(scoring="accuracy").fit(IDS, X_val=IDS)


@pytest.mark.slow
def test_an_interrupted_fit_resumes_from_its_checkpoint(tmp_path, monkeypatch):
    options = {"max_iter": 3, "early_stopping": True, "random_state": 0, "shuffle": True}

    def interrupt(self, state):
        if state.epoch == 2:
            raise KeyboardInterrupt
        return state

    with monkeypatch.context() as patch:
        patch.setattr(Checkpoint, "on_epoch_end", interrupt)
        with pytest.raises(KeyboardInterrupt):
            tuner(checkpoint=tmp_path, **options).fit(TEXTS)
    assert len(list(tmp_path.glob("*.npz"))) == 1
    resumed = tuner(checkpoint=tmp_path, **options).fit(TEXTS)
    assert not list(tmp_path.glob("*.npz"))
    assert_same_weights(resumed, tuner(**options).fit(TEXTS))


@pytest.mark.slow
def test_the_defaults_learn_a_language_and_then_tune_it_on_a_few_rows():
    def chains(n_rows, chance, seed):
        """Each token is the last plus 2 with this chance, and else plus 1."""
        rng = np.random.default_rng(seed)
        steps = 1 + (rng.random((n_rows, 16)) < chance)
        return (rng.integers(0, lm.VOCABULARY, (n_rows, 1)) + steps.cumsum(1)) % lm.VOCABULARY

    def perplexity(model, chance):
        return np.exp(model.losses(chains(300, chance, seed=9)).mean())

    # The least perplexities are 2 and 1.38.
    base = OrtClassifier(lm.genai(), learning_loss="next_token", random_state=0)
    assert perplexity(base.fit(chains(200, 0.5, seed=0)), 0.5) < 2.2
    tuned = OrtClassifier(base.get_trained_onnx(), random_state=0).fit(chains(30, 0.9, seed=1))
    assert perplexity(tuned, 0.9) < 1.6 < 1.9 < perplexity(base, 0.9)


@pytest.mark.slow
def test_the_automatic_batch_size_goes_by_the_tokens():
    model = tuner(batch_size="auto").fit(lm.texts(200, 32))
    assert_same_weights(model, tuner(batch_size=64).fit(lm.texts(200, 32)))
