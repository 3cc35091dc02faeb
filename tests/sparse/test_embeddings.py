"""An embedding trains by the rows that are read."""

import numpy as np
import pytest

from onnxtrain import ElasticLearningPenalty, LearningRateAdam, LearningRateSGD, OrtClassifier
from onnxtrain.training.sparse import choice
from tests.sparse.samples import CODES, EXACT, HEIGHT, IDS, embedding, fit_both_ways, sparse_runs
from tests.support import normal, run

PENALIZED = {
    "learning_rate": LearningRateSGD(0.3),
    "learning_penalty": ElasticLearningPenalty(0.01, 0.03),
    **EXACT,
}
LOOKUPS = {
    "plain": "e = Gather(table, ids)",
    "masked": "r = Gather(table, ids) k = Greater(ids, zero) f = Cast<to=1>(k) "
    "u = Unsqueeze(f, two) e = Mul(r, u)",
    "twice, and rows second": "t = Transpose(ids) j = Add(t, one) a = Gather(table, j) "
    "p = Transpose<perm=[1, 0, 2]>(a) i = Slice(ids, zero, one, one) q = Gather(table, i) "
    "e = Sub(p, q)",
    "two tables": "p = Gather(table, ids) q = Gather(other, ids) e = Mul(p, q)",
    "tied": "r = Gather(table, ids) s = ReduceMean(table, zero) e = Add(r, s)",
    "indices from weights": "p = Gather(other, ids) i = ArgMax<axis=2, keepdims=0>(p) "
    "q = Gather(table, i) e = Mul(p, q)",
}


def model_of(lookup, **options):
    return embedding(lookup, zero=[0], two=[2], other=normal(HEIGHT, 4, seed=2), **options)


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(choice, "_SMALL", 0)
    monkeypatch.setattr(choice, "_TIMES_THE_BATCH", 1e-9)


@pytest.mark.usefixtures("any_size")
@pytest.mark.parametrize("name", LOOKUPS)
def test_sgd_gives_the_dense_result(name):
    estimator = OrtClassifier(model_of(LOOKUPS[name]), **PENALIZED, early_stopping=True)
    found = fit_both_ways(estimator, lambda each: each.fit(IDS, CODES), by_rows=name != "tied")
    (expected,) = run(found.get_trained_onnx(), IDS)
    np.testing.assert_allclose(found.predict_proba(IDS), expected, atol=1e-5)


@pytest.mark.slow
@pytest.mark.usefixtures("any_size")
def test_so_it_does_with_dropout_and_batch_statistics():
    lookup = """r = Gather(table, ids) d = Dropout(r, half)
        e = BatchNormalization(d, scale, shift, mean, variance)"""
    norms = {name: np.ones(3, np.float32) for name in ("scale", "shift", "mean", "variance")}
    model = embedding(lookup, half=np.float32(0.5), **norms)
    estimator = OrtClassifier(model, train_mode=True, **PENALIZED)
    found = fit_both_ways(estimator, lambda each: each.fit(IDS, CODES))
    assert (found._fitted.state.params["variance"] != 1).all()


@pytest.mark.slow
@pytest.mark.usefixtures("any_size")
def test_validation_rows_may_have_another_length():
    model = embedding()
    model.graph.input[0].type.tensor_type.shape.dim[1].dim_param = "length"
    held = {"X_val": np.c_[IDS, IDS + 9], "y_val": CODES}
    fit_both_ways(OrtClassifier(model, **PENALIZED), lambda each: each.fit(IDS, CODES, **held))


@pytest.mark.parametrize(
    ("rule", "height", "by_rows"),
    [("sgd", 2**16, True), ("auto", 2**16, True), ("adam", 2**16, False), ("auto", 500, False)],
)
def test_only_a_large_table_skips_rows_and_a_named_adam_does_not(rule, height, by_rows):
    estimator = OrtClassifier(embedding(height=height), learning_rate=rule, max_iter=1, jit=False)
    with sparse_runs() as runs:
        estimator.fit(IDS, CODES)
    assert bool(runs) == by_rows


@pytest.mark.slow
@pytest.mark.parametrize("strengths", [(0, 1e-3), (1e-4, 0), (0, 0)])
def test_under_auto_only_a_penalty_shrinks_the_rows_that_are_not_read(strengths):
    model, penalty = embedding(height=2**16), ElasticLearningPenalty(*strengths)
    estimator = OrtClassifier(model, learning_penalty=penalty, max_iter=2, random_state=0)
    start, unread = normal(2**16, 4), slice(100, -100)
    if any(strengths):
        found = fit_both_ways(estimator, lambda each: each.fit(IDS, CODES), by_rows=False)
        assert abs(found.trained_coef_["table"][unread]).sum() < abs(start[unread]).sum()
    else:
        table = estimator.fit(IDS, IDS[:, 0] % 3).trained_coef_["table"]
        assert (table != start).any()
        np.testing.assert_array_equal(table[unread], start[unread])


def test_lazy_adam_leaves_other_rows_and_their_moments_alone():
    model, rate, ids = embedding(), 0.05, IDS % HEIGHT
    options = EXACT | {"shuffle": False, "max_iter": 1}
    estimator = OrtClassifier(model, learning_rate=LearningRateAdam(rate, lazy=True), **options)
    weights = [x.astype(float) for x in (normal(HEIGHT, 4), normal(4, 3, seed=1), np.zeros(3))]
    first, second = ([np.zeros_like(w) for w in weights] for _ in range(2))
    count = 0
    for call in (slice(0, 40), slice(40, 45), slice(45, None)):
        estimator.partial_fit(IDS[call], CODES[call])
        for start in range(0, len(CODES[call]), 16):
            batch, y = ids[call][start : start + 16], CODES[call][start : start + 16]
            hidden = np.tanh(weights[0][batch].mean(1))
            odds = np.exp(hidden @ weights[1] + weights[2])
            error = (odds / odds.sum(1, keepdims=True) - np.eye(3)[y]) / len(y)
            grads = [np.zeros((HEIGHT, 4)), hidden.T @ error, error.sum(0)]
            np.add.at(grads[0], batch, (error @ weights[1].T * (1 - hidden**2))[:, None] / 3)
            count += 1
            places = [np.unique(batch), slice(None), slice(None)]
            for w, m, v, grad, at in zip(weights, first, second, grads, places, strict=True):
                m[at], v[at] = 0.9 * m[at] + 0.1 * grad[at], 0.999 * v[at] + 0.001 * grad[at] ** 2
                spread = np.sqrt(v[at] / (1 - 0.999**count)) + 1e-8
                w[at] -= rate * m[at] / (1 - 0.9**count) / spread
    for name, expected in zip(("table", "w", "b"), weights, strict=True):
        np.testing.assert_allclose(estimator.trained_coef_[name], expected, atol=1e-9)


@pytest.mark.parametrize("bad", [HEIGHT, -HEIGHT - 1, 2**40])
def test_an_index_outside_the_table_is_an_error(bad):
    ids = IDS.copy()
    ids[33, 1] = bad
    estimator = OrtClassifier(embedding(), learning_rate=LearningRateAdam(lazy=True), max_iter=1)
    with pytest.raises(ValueError, match=str(bad)):
        estimator.fit(ids, CODES)


def test_lazy_must_be_a_bool():
    with pytest.raises(ValueError, match="lazy of LearningRateAdam"):
        LearningRateAdam(lazy="yes").check()
