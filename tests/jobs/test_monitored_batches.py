"""Scores and callbacks on loaders, several outputs, pairs and a model's own loss."""

import weakref

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import f1_score, get_scorer, log_loss, make_scorer, roc_auc_score

from onnxtrain import OrtClassifier, OrtRegressor
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.training import callbacks
from tests.estimator.samples import CODES, TARGETS, X, assert_same_weights
from tests.jobs.test_callbacks import Recorder, monitor_of, needs_callbacks, scores_by_epoch
from tests.jobs.test_scoring import TAGGER, Interrupting
from tests.support import normal, parse

EXACT = {"learning_rate": 0.1, "max_iter": 2, "tol": None, "random_state": 0}
POOLED = "m = ReduceMean<keepdims=0>(x, one) z = MatMul(m, w)"
WEIGHTS = {"w": normal(4, 3), "one": [1]}
SEQUENCES = [normal(rows, length, 4) for rows, length in [(9, 3), (4, 5), (7, 2)]]
LABELS = [np.arange(len(x)) % 3 for x in SEQUENCES]


def cut(*arrays):
    """Batches of unequal sizes."""
    parts = (slice(0, 5), slice(5, 40), slice(40, None))
    return [tuple(array[part] for array in arrays) for part in parts]


def pooled(ending, outputs, **weights):
    text = f"net (float[N, T, 4] x) => ({outputs}) {{ {POOLED} {ending} }}"
    return parse(text, **WEIGHTS, **weights)


def over(method, batches):
    return np.concatenate([method(x) for x in batches])


@pytest.mark.parametrize("rows", [X, pd.DataFrame(X, columns=list("abcd"))], ids=["array", "frame"])
@pytest.mark.parametrize("named", [True, False])
def test_a_score_on_a_loader_is_that_of_all_its_rows(named, rows):
    def scorer(estimator, joined, y, sample_weight):
        assert type(joined) is type(rows)
        return roc_auc_score(y, estimator.decision_function(joined), sample_weight=sample_weight)

    y, weights = TARGETS["binary"], np.linspace(0.1, 2, len(X))
    estimator = OrtClassifier(scoring="roc_auc" if named else scorer, **EXACT)
    estimator.fit_batches(cut(rows, y), cut(rows, y[::-1], weights))
    expected = get_scorer("roc_auc")(estimator, rows, y[::-1], sample_weight=weights)
    assert estimator.validation_scores_[-1] == pytest.approx(expected)


def test_a_named_scorer_keeps_no_batch_and_takes_a_new_order_each_time():
    class Shuffled:
        rng = np.random.default_rng(0)

        def __iter__(self):
            return ((X[at], CODES[at]) for at in self.rng.permutation(90).reshape(18, 5))

    class Counting(OrtClassifier):
        def predict(self, rows):
            seen.append(weakref.ref(rows))
            assert sum(each() is not None for each in seen) <= 2
            return super().predict(rows)

    seen = []
    estimator = Counting(scoring="f1_macro", **EXACT).fit_batches(cut(X, CODES), Shuffled())
    assert len(seen) == 36
    expected = f1_score(CODES, estimator.predict(X), average="macro")
    assert estimator.validation_scores_[-1] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("scoring", "as_dict"),
    [
        ("neg_log_loss", False),
        (lambda estimator, rows, y: -log_loss(y, estimator.predict_proba(rows)), False),
        (lambda estimator, rows, y: -estimator.losses(rows, y).mean(), True),
    ],
)
def test_batches_whose_lengths_differ(scoring, as_dict):
    batches = [({"x": x} if as_dict else x, y) for x, y in zip(SEQUENCES, LABELS, strict=True)]
    estimator = OrtClassifier(pooled("y = Softmax(z)", "float[N, 3] y"), scoring=scoring, **EXACT)
    estimator.fit_batches(batches, batches)
    expected = -log_loss(np.concatenate(LABELS), over(estimator.predict_proba, SEQUENCES))
    assert estimator.validation_scores_[-1] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "scoring", ["accuracy", lambda estimator, rows, y: estimator.score(rows, y)]
)
def test_a_label_for_each_position_of_lengths_that_differ(scoring):
    tags = [np.random.default_rng(0).choice([0, 1, 2, -100], x.shape[:2]) for x in SEQUENCES]
    batches = list(zip(SEQUENCES, tags, strict=True))
    estimator = OrtClassifier(TAGGER, scoring=scoring, **EXACT).fit_batches(batches, batches)
    found, y = over(lambda x: estimator.predict(x).ravel(), SEQUENCES), over(np.ravel, tags)
    assert estimator.validation_scores_[-1] == pytest.approx(np.mean((found == y)[y != -100]))


@pytest.mark.slow
def test_values_whose_shapes_differ_come_as_lists_of_rows():
    def scorer(estimator, rows, y):
        return -sum(np.abs(a - b).sum() for a, b in zip(estimator.predict(rows), y, strict=True))

    model = parse(
        "net (float[N, T, 4] x) => (float[N, T, 3] y) { y = MatMul(x, w) }", w=normal(4, 3)
    )
    batches = [(x, x[..., :3]) for x in SEQUENCES]
    estimator = OrtRegressor(model, scoring=scorer, **EXACT).fit_batches(batches, batches)
    expected = -sum(np.abs(estimator.predict(x) - y).sum() for x, y in batches)
    assert estimator.validation_scores_[-1] == pytest.approx(expected)
    for scoring in ("r2", lambda estimator, rows, y: estimator.score(rows, y)):
        with pytest.raises(ValueError, match="differ"):
            estimator.set_params(scoring=scoring).fit_batches(batches, batches)


def test_a_function_gets_the_dicts_of_several_outputs():
    def scorer(estimator, rows, y):
        errors = np.abs(estimator.predict(rows)["b"] - y["b"])
        return -errors.mean() - log_loss(
            y["a"], estimator.predict_proba(rows)["a"], labels=[0, 1, 2]
        )

    model = pooled(
        "a = Softmax(z) b = MatMul(z, v)", "float[N, 3] a, float[N, 1] b", v=normal(3, 1)
    )
    rows, y = normal(30, 5, 4), {"a": CODES[:30], "b": normal(30)}
    estimator = Trainer(model, "v", scoring=scorer, **EXACT)
    halves = [(rows[at], {k: v[at] for k, v in y.items()}) for at in (slice(9), slice(9, None))]
    for fit in (
        lambda: estimator.fit(rows, y, X_val=rows, y_val=y),
        lambda: estimator.fit_batches(halves, halves),
    ):
        assert fit().validation_scores_[-1] == pytest.approx(scorer(estimator, rows, y), rel=1e-5)
    assert len(estimator.set_params(early_stopping=True).fit(rows, y).validation_scores_) == 2
    with pytest.raises(ValueError, match=r"y is a dict\. As scoring, pass a function"):
        estimator.set_params(scoring="accuracy").fit(rows, y)


def test_pairs_are_ranked_against_the_partners_of_all_batches():
    partners = [x[:, 1:] for x in SEQUENCES]
    batches = list(zip(SEQUENCES, partners, strict=True))
    estimator = Trainer(pooled("", "float[N, 3] z"), learning_loss="contrastive", **EXACT)
    estimator.set_params(scoring=lambda estimator, rows, y: estimator.score(rows, y))
    estimator.fit_batches(batches, batches)
    rows, others = (over(estimator.transform, side) for side in (SEQUENCES, partners))
    nearest = (rows @ others.T / np.linalg.norm(others, axis=1)).argmax(1)
    assert estimator.validation_scores_[-1] == np.mean(nearest == np.arange(20))
    with pytest.raises(ValueError, match="y holds pairs"):
        estimator.set_params(scoring="r2").fit_batches(batches, batches)


def test_a_model_with_its_own_loss_is_scored_without_y():
    model = pooled("loss = ReduceSumSquare<keepdims=0>(z, one)", "float[N] loss")
    estimator = Trainer(model, learning_loss=None, **EXACT)
    estimator.set_params(scoring=lambda estimator, rows, y: estimator.score(rows, y))
    batches = [(x,) for x in SEQUENCES]
    estimator.fit_batches(batches, batches)
    np.testing.assert_allclose(-estimator.validation_scores_, estimator.validation_losses_, 1e-5)
    with pytest.raises(ValueError, match="has no y"):
        estimator.set_params(scoring="r2").fit_batches(batches, batches)


def test_the_sequences_of_ctc_are_padded_to_one_length():
    def wrong_rows(y, predicted):
        return sum(list(a[a >= 0]) != list(b[b >= 0]) for a, b in zip(y, predicted, strict=True))

    labels = [[[1, 2][: n % 3] for n in range(len(x))] for x in SEQUENCES]
    batches = list(zip(SEQUENCES, labels, strict=True))
    estimator = OrtClassifier(TAGGER, learning_loss="ctc", scoring=make_scorer(wrong_rows), **EXACT)
    estimator.fit_batches(batches, batches)
    expected = sum(wrong_rows(map(np.array, y), estimator.predict(x)) for x, y in batches)
    assert estimator.validation_scores_[-1] == expected

    estimator.set_params(scoring=lambda estimator, rows, y: estimator.score(rows, y))
    estimator.fit_batches(batches, batches)
    counts = [sum(map(len, y)) for y in labels]
    expected = np.average([estimator.score(*batch) for batch in batches], weights=counts)
    assert estimator.validation_scores_[-1] == pytest.approx(expected)
    with pytest.raises(ValueError, match="labels of CTC"):
        estimator.set_params(scoring="accuracy").fit_batches(batches, batches)


def test_a_resumed_fit_on_batches_keeps_its_scores(tmp_path, monkeypatch):
    monkeypatch.setattr(Interrupting, "armed", True)
    options = EXACT | {"max_iter": 5, "scoring": Interrupting(), "early_stopping": True}
    estimator, batches = OrtClassifier(checkpoint=tmp_path, **options), cut(X, CODES)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit_batches(batches, batches)
    with pytest.warns(UserWarning, match="NaN"):
        estimator.fit_batches(batches, batches)
    np.testing.assert_array_equal(estimator.validation_scores_, [1, 4, np.nan, 3, 2])
    assert_same_weights(estimator, OrtClassifier(**EXACT).fit_batches(batches))


def test_scoring_needs_validation_batches():
    with pytest.raises(ValueError, match="validation to fit_batches"):
        OrtClassifier(scoring="accuracy").fit_batches(cut(X, CODES))


@needs_callbacks
def test_a_callback_stops_a_fit_on_batches():
    estimator = OrtClassifier(**EXACT | {"max_iter": 5}).set_callbacks(recorder := Recorder(last=1))
    estimator.fit_batches(cut(X, CODES))
    assert_same_weights(estimator, OrtClassifier(**EXACT).fit_batches(cut(X, CODES)))
    assert [shown[1:] for shown in recorder.seen] == [(None, None, None)] * 3


@needs_callbacks
def test_a_scoring_monitor_sees_the_batches_that_the_epoch_trained_on():
    class Noisy:
        def __init__(self):
            self.rng = np.random.default_rng(0)

        def __iter__(self):
            self.rows = X + self.rng.normal(size=X.shape)
            return iter(cut(self.rows, CODES))

    monitor = monitor_of("neg_log_loss")
    estimator = OrtClassifier(**EXACT).set_callbacks(monitor).fit_batches(loader := Noisy())
    expected = get_scorer("neg_log_loss")(estimator, loader.rows, CODES)
    assert scores_by_epoch(monitor, "neg_log_loss")[1] == pytest.approx(expected, rel=1e-5)
    assert_same_weights(estimator, OrtClassifier(**EXACT).fit_batches(Noisy()))


def test_the_bar_counts_the_batches_of_a_loader_without_a_length(monkeypatch):
    shown = []
    monkeypatch.setattr(callbacks.tqdm, "update", lambda bar, n=1: shown.append(bar.postfix))
    monkeypatch.setattr(callbacks, "LONG_EPOCH", 0)
    endless = ((X, TARGETS["single"]) for _ in range(20))
    OrtRegressor(verbose=1, **EXACT | {"max_iter": 1}).fit_batches(endless)
    assert shown[:20] == [f"batch={n + 1}" for n in range(20)]
