"""Memory maps and sparse matrices are read a few rows at a time, and never copied whole."""

import tracemalloc

import numpy as np
import pytest
from scipy import sparse
from sklearn.decomposition import TruncatedSVD
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import OrtClassifier, OrtRegressor
from onnxtrain.data import inputs
from onnxtrain.model import network
from onnxtrain.runtime import Session
from onnxtrain.runtime.ort import program
from tests.estimator import samples
from tests.support import normal, parse

ROWS, COLUMNS = 16_000, 250
#: One byte for each element, which the smallest copy or mask of the data would take.
LIMIT = ROWS * COLUMNS
LABELS = np.arange(ROWS) % 3
QUICK = {"max_iter": 1, "learning_rate": 1e-3, "random_state": 0}


@pytest.fixture(autouse=True)
def _small_chunks(monkeypatch):
    """The usual ones are nearly as large as the data here."""
    monkeypatch.setattr(network, "_RUN_ELEMENTS", 2**16)
    monkeypatch.setattr(program, "_CALL_BYTES", 2**18)
    monkeypatch.setattr(inputs, "_PIECE", 2**16)


def mapped(folder, array, name="X"):
    np.save(folder / f"{name}.npy", array)
    return np.load(folder / f"{name}.npy", mmap_mode="r")


def digits(dtype):
    return np.random.default_rng(0).integers(0, 4, (ROWS, COLUMNS), np.uint8).astype(dtype)


def peak_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def peak_of_fit_and_predict(estimator, X, y=LABELS, **arguments):
    return peak_bytes(lambda: estimator.fit(X, y, **arguments).predict(X))


@pytest.mark.parametrize(
    ("dtype", "order"), [("float32", "C"), ("float64", "C"), ("uint8", "C"), ("float32", "F")]
)
def test_a_memory_map_is_not_copied(tmp_path, dtype, order):
    X = mapped(tmp_path, np.asarray(digits(dtype), order=order))
    estimator = OrtClassifier(early_stopping=True, class_weight="balanced", **QUICK)
    assert peak_of_fit_and_predict(estimator, X, sample_weight=1.0 + LABELS) < LIMIT


def test_the_automatic_step_size_and_a_checkpoint_need_no_copy(tmp_path):
    X = mapped(tmp_path, digits("float64"))
    estimator = OrtClassifier(max_iter=1, checkpoint=tmp_path)
    # Conditioning works on 2000 rows in float64, however many there are.
    assert peak_of_fit_and_predict(estimator, X) < X.nbytes / 2


@pytest.mark.parametrize("frozen", [False, True])
def test_a_fitted_pipeline_transforms_a_few_rows_at_a_time(tmp_path, frozen):
    X = np.asarray(mapped(tmp_path, digits("float32")))  # A view that is not an np.memmap.
    model = make_pipeline(StandardScaler(), LogisticRegression()).fit(X[:30], LABELS[:30])
    if frozen:
        model = make_pipeline(FrozenEstimator(model[0]), LogisticRegression())
    assert peak_of_fit_and_predict(OrtClassifier(model, **QUICK), X) < LIMIT


def test_a_step_that_works_in_place_leaves_the_file_alone(tmp_path):
    mapped(tmp_path, samples.X)
    X = np.load(tmp_path / "X.npy", mmap_mode="r+")
    scaler = FrozenEstimator(StandardScaler(copy=False).fit(samples.X))
    OrtClassifier(make_pipeline(scaler, LogisticRegression()), **QUICK).fit(X, samples.CODES)
    np.testing.assert_array_equal(X, samples.X)


def test_a_sparse_matrix_is_neither_copied_nor_made_dense():
    X = sparse.csr_array(digits("uint8") == 0, dtype=np.float64)
    assert peak_of_fit_and_predict(OrtClassifier(early_stopping=True, **QUICK), X) < LIMIT


@pytest.mark.slow
def test_what_a_pipeline_makes_dense_is_not_kept_beyond_the_budget(monkeypatch):
    X = sparse.random_array((ROWS, COLUMNS), density=0.01, format="csr", rng=0)
    svd = FrozenEstimator(TruncatedSVD(100, n_iter=1, random_state=0).fit(X[:200]))
    model = make_pipeline(svd, LogisticRegression())
    kept = OrtClassifier(model, **QUICK).fit(X, LABELS)
    monkeypatch.setattr(inputs, "CACHE_BUDGET", LIMIT)
    streamed = OrtClassifier(model, **QUICK)
    assert peak_of_fit_and_predict(streamed, X) < LIMIT
    samples.assert_same_weights(streamed, kept, atol=1e-6)


@pytest.mark.slow
def test_labels_for_each_position_are_not_copied(tmp_path):
    model = parse(
        f"""net (int64[N, {COLUMNS}] x) => (float[N, {COLUMNS}, 2] y) {{ y = Gather(w, x) }}""",
        w=normal(4, 2),
    )
    # Whole numbers stored as floats, which must be checked before they are cast.
    X, y = mapped(tmp_path, digits("float32")), mapped(tmp_path, digits("uint8") % 2, "y")
    assert peak_bytes(lambda: OrtClassifier(model, batch_size=64, **QUICK).fit(X, y)) < LIMIT


def test_a_bad_value_is_located_without_a_mask_of_all_rows(tmp_path):
    values = digits("float32")
    values[11_234, 7] = np.nan
    X = mapped(tmp_path, values)

    def fit():
        with pytest.raises(ValueError, match=r"NaN, first at \[11234, 7\]"):
            OrtRegressor().fit(X, LABELS)

    assert peak_bytes(fit) < LIMIT


def test_the_weights_do_not_depend_on_where_the_data_is(tmp_path):
    scaler = FrozenEstimator(StandardScaler(with_mean=False).fit(samples.X))
    model = make_pipeline("passthrough", scaler, LogisticRegression())
    in_memory, *others = (
        OrtClassifier(model, batch_size=16, **QUICK).fit(X, samples.CODES)
        for X in (samples.X, mapped(tmp_path, samples.X), sparse.csr_array(samples.X))
    )
    for other in others:
        samples.assert_same_weights(other, in_memory, atol=1e-6)


def largest_run(monkeypatch, call):
    """Count the most rows that one run takes during `call`."""
    rows, run = [], Session.run

    def counted(session, feeds, outputs=None):
        rows.append(len(feeds["ids"]))
        return run(session, feeds, outputs)

    monkeypatch.setattr(Session, "run", counted)
    call()
    return max(rows)


def tagger(width):
    nodes = "e = Gather(table, ids) h = Tanh(e) m = ReduceMean<keepdims=0>(h, a1) y = MatMul(m, w)"
    weights = {"table": normal(9, 64), "w": normal(64, width), "a1": [1]}
    return parse(f"g (int64[N, T] ids) => (y) {{ {nodes} }}", **weights)


@pytest.mark.parametrize("method", ["predict", "score", "losses"])
def test_the_scores_of_many_classes_are_never_all_in_memory(method):
    ids, y = np.arange(2000)[:, None] % 9, np.arange(2000)
    trainer = OrtClassifier(tagger(2000), **QUICK).fit(ids[:9], y[:9])
    arguments = (ids,) if method == "predict" else (ids, y)
    assert peak_bytes(lambda: getattr(trainer, method)(*arguments)) < 2000 * 2000 * 4 / 4


def test_runs_are_sized_by_the_rows_given_and_not_by_those_of_the_fit(monkeypatch):
    trainer = OrtClassifier(tagger(2), **QUICK).fit(np.zeros((4, 2), int), [0, 1, 0, 1])
    trainer.predict(np.zeros((4, 2), int))
    rows = largest_run(monkeypatch, lambda: trainer.predict(np.zeros((50, 128), int)))
    assert rows == 2**16 // (128 * 64)


def test_a_frozen_part_runs_on_few_long_rows_at_a_time(monkeypatch):
    ids, y = np.zeros((50, 128), int), np.arange(50) % 2
    rows = largest_run(monkeypatch, lambda: OrtClassifier(tagger(2), "w", **QUICK).fit(ids, y))
    assert rows == 2**16 // (128 * 64)
