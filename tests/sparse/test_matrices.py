"""A named rule on a sparse matrix gives the result that it gives on the dense one."""

import itertools
import pickle
import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import LogisticRegression, Ridge, SGDClassifier
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline

from onnxtrain import (
    BaseLearningPenalty,
    ConvergenceError,
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    OrtClassifier,
    OrtRegressor,
    UnsupportedModelError,
)
from onnxtrain.learning.penalties import GroupLearningPenalty
from onnxtrain.training.sparse.decay import UNMOVED, Decay, IdleWeights, longest_decay, shrunk
from onnxtrain.training.sparse.graphs import Compiled
from tests.sparse.samples import (
    CODES,
    EXACT,
    SIGNAL,
    WIDTH,
    X,
    assert_same_fit,
    fit_both_ways,
    sparse_runs,
    texts,
)
from tests.support import normal, parse, run

SGD = LearningRateSGD(0.3, warmup_steps=4)
ELASTIC, L2 = ElasticLearningPenalty(0.01, 0.03), ElasticLearningPenalty(0, 0.1)
PENALIZED = {"learning_rate": SGD, "learning_penalty": ELASTIC, **EXACT}
slow = pytest.mark.slow


class Neighbours(BaseLearningPenalty):
    """It ties each column's weights to the next one's, and so needs them all, in order."""

    def penalty(self, g, weight):
        return 0.1 * (g.Slice(weight, [1], [WIDTH], [1]) - g.Slice(weight, [0], [-1], [1])) ** 2


class Drifting(LearningRateSGD):
    def update(self, g, weight, gradient, step):
        return weight - step.rate * gradient + 0.001


@pytest.mark.parametrize("seed", range(20))
def test_catching_up_equals_taking_each_step(seed):
    rng = np.random.default_rng(seed)
    l1, l2 = [(0, 0.1), (0.05, 0), (0.02, 0.3), (0.01, 0.9), (0.001, 0.5)][seed % 5]
    rates = rng.choice([0, 0.1, 0.5, 1], 12)  # With l2 ≥ 0.5, a step zeroes or flips a weight.
    rates = rates[: longest_decay(l2, rates)]
    n_rows, start = rng.integers(1, 9, len(rates)), rng.normal(size=(30, 3)) / 4
    since, expected, total = rng.integers(0, len(rates) + 1, 30), start.copy(), np.zeros(30)
    since[:10], start[0], expected[0] = 0, 0, 0
    for step, (rate, count) in enumerate(zip(rates, n_rows, strict=True)):
        w = expected[due := since <= step]
        total[due] += count * (l1 * np.abs(w) + l2 * w**2).sum(1)
        w = w - rate * 2 * l2 * w
        expected[due] = np.sign(w) * np.maximum(np.abs(w) - rate * l1, 0)

    decay, found = Decay(l1, l2, rates, n_rows), start.copy()
    assert decay.catch_up(found, since, len(rates)) == pytest.approx(total.sum(), abs=1e-9)
    np.testing.assert_allclose(found, expected, atol=1e-12)
    idle_total, moved = decay.pass_over(IdleWeights(l1, l2, [(start, np.arange(10, 30))]), UNMOVED)
    assert idle_total == pytest.approx(total[:10].sum(), abs=1e-9)
    np.testing.assert_allclose(shrunk(start[:10], *moved), expected[:10], atol=1e-12)


@pytest.mark.parametrize(
    ("model", "y", "rule", "penalty"),
    [
        (LogisticRegression(), CODES, SGD, ELASTIC),
        (SGDClassifier(), CODES > 0, SGD, L2),
        (MLPClassifier((4,)), CODES, SGD, ELASTIC),
        (MLPClassifier((4,)), CODES, "adam", L2),
        (LogisticRegression(), CODES, LearningRateSGD(0.3, clip_norm=0.1), L2),
        (LogisticRegression(), CODES, SGD, Neighbours()),
        (LogisticRegression(fit_intercept=False), CODES > 0, Drifting(0.1), None),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (MLPClassifier((4,)), CODES, LearningRateSGD(0.3, clip_norm=0.1), None),
                (MLPClassifier(()), CODES > 0, "nesterov", ELASTIC),
                (LogisticRegression(), CODES > 0, SGD, Neighbours()),
                (LogisticRegression(), CODES, SGD, GroupLearningPenalty(0.01, 0.01)),
                (LogisticRegression(), CODES, LearningRateAdam(0.01, weight_decay=0.1), None),
                (LogisticRegression(), CODES, 1.0, ElasticLearningPenalty(0.001, 0.5)),
                (LogisticRegression(), CODES, 1.0, ElasticLearningPenalty(0, 0.7)),
            ]
        ),
    ],
)
def test_weights_and_losses_are_the_dense_ones(model, y, rule, penalty):
    estimator = OrtClassifier(model, learning_rate=rule, learning_penalty=penalty, **EXACT)
    found = fit_both_ways(estimator, lambda each: each.fit(X, y))
    np.testing.assert_allclose(
        found.decision_function(X), found.decision_function(X.toarray()), atol=1e-12
    )


def test_in_float32_too_and_with_exact_zeros():
    estimator = OrtRegressor(Ridge(), **PENALIZED | {"dtype": None})
    found = fit_both_ways(estimator, lambda each: each.fit(X, SIGNAL), atol=1e-5)
    assert found.coef_.shape == (3, WIDTH)
    assert 0 < np.count_nonzero(found.coef_) < found.coef_.size * 0.9


@pytest.mark.parametrize("kind", ["held out", "sparse", pytest.param("dense", marks=slow)])
def test_with_weights_and_early_stopping(kind):
    rows, signal = texts(20, seed=5)
    held = {"X_val": rows.toarray() if kind == "dense" else rows, "y_val": signal.argmin(1)}
    options = {"early_stopping": True, "class_weight": "balanced", "max_iter": 6}
    estimator = OrtClassifier(LogisticRegression(), **PENALIZED | options)
    weights, held = np.arange(len(CODES)) % 3, {} if kind == "held out" else held
    fit_both_ways(estimator, lambda each: each.fit(X, CODES, weights, **held))


@pytest.mark.parametrize("rule", [SGD, pytest.param("adam", marks=slow)])
def test_a_stream_goes_on_from_any_kind_of_rows(rule):
    def train(estimator):
        estimator.fit(X[:30], CODES[:30])
        for rows in (X[30:50], X[30:50].toarray(), X[50:]):
            estimator.partial_fit(rows, CODES[50:])
        estimator.set_params(warm_start=True).fit(X[40:], CODES[40:])

    fit_both_ways(OrtClassifier(**PENALIZED | {"learning_rate": rule}), train)


def test_a_stream_compiles_no_graph_after_its_first_calls(monkeypatch):
    estimator = OrtClassifier(LogisticRegression(), learning_penalty=L2, random_state=0)
    for start in (0, 10):
        estimator.partial_fit(X[start : start + 20], CODES[start : start + 20], classes=[0, 1, 2])
    monkeypatch.setattr(Compiled, "__init__", None)
    with sparse_runs() as runs:
        estimator.partial_fit(X[50:], CODES[50:])
    assert len(runs) == 1


def test_any_layout_of_the_same_matrix_gives_the_same_fit_and_is_left_alone():
    plain = sparse.vstack([sparse.csr_array((20, WIDTH)), X[20:]], format="csr")
    order = np.concatenate([np.r_[a:b, a:b][::-1] for a, b in itertools.pairwise(plain.indptr)])
    indices, edges = plain.indices[order].astype(np.int64), 2 * plain.indptr.astype(np.int64)
    doubled = sparse.csr_array((plain.data[order] / 2, indices, edges), plain.shape)
    estimator = OrtClassifier(**PENALIZED, shuffle=False)  # Its first batch has no entries.
    expected = fit_both_ways(estimator, lambda each: each.fit(plain, CODES))
    for matrix in (doubled, sparse.csc_matrix(plain), plain.tocoo()):
        assert_same_fit(estimator.fit(matrix, CODES), expected)
        np.testing.assert_allclose(estimator.predict_proba(matrix), expected.predict_proba(plain))
    OrtClassifier(LogisticRegression(), max_iter=1).fit(doubled, CODES)
    np.testing.assert_array_equal(doubled.indices, plain.indices[order])
    np.testing.assert_array_equal(doubled.data, plain.data[order] / 2)


@pytest.mark.parametrize("rule", ["auto", SGD])
def test_a_matrix_without_entries_trains_the_bias(rule):
    empty, y = sparse.csr_array((40, WIDTH), dtype=bool), np.arange(40) > 9
    estimator = OrtClassifier(LogisticRegression(), learning_rate=rule, max_iter=20, tol=None)
    assert 0.6 < estimator.fit(empty, y).predict_proba(empty)[0, 1] < 0.8


@pytest.mark.parametrize("column", [WIDTH, -1])
def test_an_index_outside_the_matrix_is_refused(column):
    broken, estimator = X.copy(), OrtClassifier(**PENALIZED)
    broken.indices[3] = column
    with pytest.raises(ValueError, match="outside its 1100 columns"):
        estimator.fit(broken, CODES)
    with pytest.raises(ValueError, match="outside its 1100 columns"):
        estimator.fit(X, CODES).predict(broken)


@pytest.mark.parametrize(
    ("layer", "by_rows"),
    [
        ("z = Gemm<transB=1, alpha=2.0, beta=0.5>(x, w, b)", True),
        ("t = Transpose(w) p = MatMul(x, t) s = Shape(x) n = Slice(s, zero, one) "
         "to = Concat<axis=0>(n, three) q = Reshape(p, to) z = Add(q, b)", True),
        ("p = Gemm<transB=1>(x, w, b) s = ReduceSum(x, one) z = Mul(p, s)", False),
        ("p = Gemm<transB=1>(x, w, b) s = ReduceMax<keepdims=0>(w) z = Mul(p, s)", False),
    ],
    ids=["Gemm", "MatMul", "input read twice", "kernel read twice"],
)  # fmt: skip
def test_an_onnx_file_is_followed(layer, by_rows):
    model = parse(
        f"net (float[N, {WIDTH}] x) => (float[N, 3] y) {{ {layer} y = Softmax(z) }}",
        w=normal(3, WIDTH),
        b=normal(3),
        zero=[0],
        one=[1],
        three=[3],
    )
    found = fit_both_ways(OrtClassifier(model, **PENALIZED), lambda e: e.fit(X, CODES), by_rows)
    (expected,) = run(found.get_trained_onnx(), X.toarray().astype(np.float32))
    np.testing.assert_allclose(found.predict_proba(X), expected, atol=1e-5)


def test_a_frozen_first_layer_is_not_made_dense(monkeypatch):
    def train(estimator):
        estimator.fit(X, CODES).partial_fit(X.toarray(), CODES)

    estimator = OrtClassifier(MLPClassifier((4,)), weights_to_train=1, **PENALIZED)
    fit_both_ways(estimator, train, by_rows=False)
    monkeypatch.setattr(sparse.csr_array, "toarray", None)
    assert estimator.fit(X, CODES).predict(X).shape == CODES.shape


@slow
def test_a_text_pipeline_agrees_with_its_exports():
    documents = [f"{['red fox', 'blue jay'][i % 2]} number{i}" for i in range(40)]
    model = make_pipeline(HashingVectorizer(n_features=2**12), SGDClassifier())
    with sparse_runs() as runs:
        estimator = OrtClassifier(model, random_state=0).fit(documents, np.arange(40) % 2)
    assert runs
    assert estimator.predict(["a fox", "a jay"]).tolist() == [0, 1]
    for twin in (estimator.get_trained_sklearn(), pickle.loads(pickle.dumps(estimator))):
        expected = estimator.decision_function(documents)
        np.testing.assert_allclose(twin.decision_function(documents), expected, atol=1e-5)


@pytest.mark.parametrize("rule", ["auto", SGD])
def test_memory_follows_the_weights_and_not_the_dense_rows(rule, tmp_path):
    rows, signal = texts(200, width := 2**18)
    estimator = OrtRegressor(Ridge(), learning_rate=rule, max_iter=2, checkpoint=tmp_path)
    tracemalloc.start()
    estimator.fit(rows, signal[:, 0]).predict(rows)
    assert estimator.coef_.shape == (width,)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 20 * 4 * width  # Dense, the rows alone would take ten times this.


def test_failures_are_explained():
    with pytest.raises(ConvergenceError, match="Training diverged"):
        OrtRegressor(Ridge(), learning_rate=1e3, batch_size=4).fit(X, SIGNAL)
    with pytest.raises(ConvergenceError, match=r"cannot start: on some rows, .* gives infinity"):
        OrtRegressor(Ridge(), learning_rate=0.1).fit(X * 1e30, SIGNAL)
    with pytest.raises(UnsupportedModelError, match=r"jit=True, but .*'coef_'"):
        OrtRegressor(Ridge(), jit=True).fit(X, SIGNAL)
