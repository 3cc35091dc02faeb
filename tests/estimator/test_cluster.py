"""Fits and predictions on Dask collections, with workers that are threads of this process."""

import pickle

import numpy as np
import onnx
import pytest
from scipy import sparse
from sklearn.base import clone
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import LogisticRegression, Ridge, RidgeClassifier
from sklearn.metrics import r2_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import ConvergenceError, OrtClassifier, OrtRegressor
from onnxtrain.training import callbacks
from tests.estimator.samples import CODES, TARGETS, X, assert_same_weights, network
from tests.sparse.samples import texts
from tests.support import normal, parse

distributed = pytest.importorskip("distributed")
dask = pytest.importorskip("dask")
da = pytest.importorskip("dask.array")

#: With all rows in each step, the average of the workers' steps is the step of one machine.
EXACT = {"learning_rate": 0.1, "batch_size": 1000, "max_iter": 2, "tol": None, "random_state": 0}
WEIGHTS = np.linspace(0, 3, len(X))


@pytest.fixture(scope="module")
def client():
    options = {"n_workers": 2, "threads_per_worker": 1, "processes": False, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(protocol="tcp://", dashboard_address=None, **options) as cluster,
        distributed.Client(cluster) as client,
    ):
        yield client


@pytest.fixture
def place(client):
    """Cuts rows into blocks: two for one worker, and the last, of 30 rows, for the other."""
    first, second = sorted(client.nthreads())

    def place(array):
        parts = [(array[:-30][:25], first), (array[25:-30], first), (array[-30:], second)]
        futures = [client.scatter([part], workers=worker, hash=False)[0] for part, worker in parts]
        return da.concatenate(
            [
                da.from_delayed(future, part.shape, array.dtype)
                for future, (part, _) in zip(futures, parts, strict=True)
            ]
        )

    return place


def by_target(y, *others):
    order = np.argsort(y, kind="stable")
    return (array[order] for array in (y, *others))


@pytest.mark.parametrize(
    ("estimator", "target"),
    [
        (OrtClassifier(LogisticRegression(C=0.1), class_weight="balanced"), "multiclass"),
        (OrtClassifier(RidgeClassifier(class_weight="balanced")), "multiclass"),
        (OrtClassifier(class_weight={"no": 3}), "binary"),
        (OrtRegressor(Ridge(alpha=30)), "single"),
    ],
)
def test_whole_batches_give_the_weights_of_one_machine(place, estimator, target):
    y, rows = by_target(TARGETS[target], X)
    estimator = clone(estimator).set_params(**EXACT)
    here = clone(estimator).fit(rows, y, WEIGHTS, X[:20], TARGETS[target][:20])
    # Each argument is cut in its own way.
    y_blocks, X_val = da.from_array(y, chunks=40), da.from_array(X[:20], chunks=(15, 3))
    estimator.fit(place(rows), y_blocks, WEIGHTS, X_val, TARGETS[target][:20])
    assert_same_weights(estimator, here, atol=1e-6)
    np.testing.assert_allclose(estimator.train_losses_, here.train_losses_, rtol=1e-5)
    np.testing.assert_allclose(estimator.validation_losses_, here.validation_losses_, rtol=1e-5)
    assert estimator.n_features_in_ == 4


def test_a_file_with_a_frozen_part_is_continued_as_on_one_machine(place, tmp_path):
    onnx.save(network(), tmp_path / "net.onnx")
    here, there = (OrtClassifier(tmp_path / "net.onnx", 1, **EXACT) for _ in range(2))
    here.fit(X, CODES).partial_fit(X, CODES)
    there = pickle.loads(pickle.dumps(there.fit(place(X), CODES))).partial_fit(place(X), CODES)
    assert_same_weights(there, here, atol=1e-6)
    assert there.n_iter_ == 3


@pytest.mark.slow
def test_frames_with_an_empty_partition_go_through_frozen_steps(client):
    dd, pd = pytest.importorskip("dask.dataframe"), pytest.importorskip("pandas")
    frame = pd.DataFrame(X, columns=list("abcd")).assign(y=TARGETS["binary"])
    lazy = dd.from_pandas(frame.assign(row=range(90)), npartitions=3).query("row >= 30")
    frame, columns = frame[30:], list("abcd")
    scaler = FrozenEstimator(StandardScaler().fit(frame[columns]))
    here = OrtClassifier(make_pipeline(scaler, LogisticRegression()), **EXACT)
    there = clone(here).fit(lazy[columns], lazy["y"])
    assert_same_weights(there, here.fit(frame[columns], frame["y"]), atol=1e-6)
    assert there.feature_names_in_.tolist() == columns
    assert there.score(lazy[columns], lazy["y"]) == here.score(frame[columns], frame["y"])


def test_wide_sparse_blocks_take_the_ordinary_step(client):
    matrix, signal = texts(200)
    rows = da.from_array(sparse.csr_matrix(matrix), (100, -1), asarray=False)
    trainer = OrtRegressor(max_iter=20, random_state=0).fit(rows, da.from_array(signal[:, 0], 100))
    assert trainer.score(matrix, signal[:, 0]) > 0.8
    np.testing.assert_allclose(trainer.predict(rows), trainer.predict(matrix.toarray()), atol=1e-4)


def test_sparse_blocks_and_several_labels(client):
    matrix, y = sparse.csr_matrix(X * (X > 0)), TARGETS["multilabel"]
    blocks = da.from_array(matrix, chunks=(45, 4), asarray=False)
    there, here = (OrtClassifier(**EXACT).fit(rows, y) for rows in (blocks, matrix))
    assert_same_weights(there, here, atol=1e-6)


@pytest.mark.slow
def test_the_automatic_step_size_copes_with_unscaled_data(place):
    y, rows = by_target(1000 * TARGETS["single"], X * [1, 100, 0.01, 1] + 500)
    here = OrtRegressor(max_iter=8, batch_size=12, random_state=0)
    there = clone(here).fit(place(rows), y)
    assert there.score(rows, y) > here.fit(rows, y).score(rows, y) - 0.02


def test_early_stopping_keeps_the_best_epoch(place):
    options = EXACT | {"early_stopping": True, "max_iter": 20, "tol": 0, "n_iter_no_change": 1}
    wrong = (CODES + 1) % 3
    estimator = OrtClassifier(**options).fit(place(X), CODES, X_val=X, y_val=wrong)
    assert estimator.n_iter_ < 20
    assert estimator.losses(X, wrong).mean() == pytest.approx(estimator.validation_losses_.min())
    estimator.set_params(max_iter=2).fit(place(X), CODES)
    assert len(estimator.validation_losses_) == 2


def test_a_worker_with_too_few_rows_holds_none_out(place):
    y = TARGETS["single"]
    trainer = OrtRegressor(early_stopping=True, validation_fraction=0.9, **EXACT)
    assert trainer.fit(place(X[:31]), y[:31]).validation_losses_.min() > 0
    with pytest.raises(ValueError, match="No worker has enough rows"):
        trainer.set_params(validation_fraction=0.97).fit(place(X[:60]), y[:60])


def test_early_stopping_keeps_given_weights_that_no_epoch_beats(place):
    y = TARGETS["single"]
    model = Ridge().fit(X, y)
    trainer = OrtRegressor(model, early_stopping=True, **EXACT)
    trainer.fit(place(X), -y, X_val=X, y_val=y)
    np.testing.assert_allclose(trainer.predict(X), model.predict(X), atol=1e-4)


def test_targets_are_not_paired_with_a_frame_that_dask_has_sorted(client):
    pandas, dd = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    frame = pandas.DataFrame(X, index=np.arange(len(X))[::-1])
    y = pandas.Series(CODES, frame.index)
    with pytest.raises(ValueError, match="sort_index"):
        OrtClassifier(**EXACT).fit(dd.from_pandas(frame, npartitions=2), y)
    trainer = OrtClassifier(**EXACT).fit(dd.from_pandas(frame, npartitions=2), y.sort_index())
    assert_same_weights(trainer, OrtClassifier(**EXACT).fit(frame, y), atol=1e-5)
    for method in (trainer.score, trainer.losses):
        with pytest.raises(ValueError, match="sort_index"):
            method(dd.from_pandas(frame, npartitions=2), y)


def merged(shuffle):
    """A frame that Dask must shuffle to merge, with columns to prune, and pandas' own result."""
    pd, dd = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    keys = np.random.default_rng(0).permutation(400)
    left = pd.DataFrame({"key": np.arange(400), "a": normal(400), "unused": 0.0})
    right = pd.DataFrame({"key": keys, "b": normal(400, seed=1), "noise": normal(400, seed=2)})
    parts = dd.from_pandas(left, npartitions=4), dd.from_pandas(right, npartitions=3)
    lazy = dd.merge(*parts, on="key", shuffle_method=shuffle, broadcast=False)
    return (
        frame.assign(y=frame.a + 2 * frame.b + frame.noise / 9, w=abs(frame.a))
        for frame in (lazy, left.merge(right, on="key"))
    )


@pytest.mark.filterwarnings("ignore:X does not have valid", "error:.*separate shuffles")
@pytest.mark.parametrize(
    ("shuffle", "arrays", "scheduler"),
    [
        (None, "", "cluster"),
        ("disk", "", "threads"),
        pytest.param("disk", "", "cluster", marks=pytest.mark.slow),
        *(pytest.param("p2p", x, "cluster", marks=pytest.mark.slow) for x in ("", "X", "y", "Xyw")),
    ],
)
def test_the_rows_of_a_merged_frame_keep_their_targets(client, shuffle, arrays, scheduler):
    lazy, frame = merged(shuffle)
    columns = {"X": ["a", "b"], "y": "y", "w": "w"}
    X, y, w = (frame[name] for name in columns.values())
    given = [lazy[c].to_dask_array() if k in arrays else lazy[c] for k, c in columns.items()]
    here = OrtRegressor(Ridge(), **EXACT).fit(X, y, w)
    predicted = here.get_trained_sklearn().predict(X)
    with dask.config.set(scheduler=client if scheduler == "cluster" else scheduler):
        assert here.score(*given) == pytest.approx(r2_score(y, predicted, sample_weight=w), 1e-4)
        losses = np.sort(here.losses(*given[:2]).compute())
    np.testing.assert_allclose(losses, np.sort((predicted - y) ** 2 / 2), atol=1e-4)
    if shuffle and scheduler == "cluster":
        assert_same_weights(clone(here).fit(*given), here, atol=1e-5)


@pytest.mark.filterwarnings("error:.*separate shuffles")
def test_arrays_from_separate_shuffles_on_disk_give_a_warning():
    lazy, frame = merged("disk")
    fitted = OrtRegressor(**EXACT).fit(frame[["a", "b"]].to_numpy(), frame.y)
    with pytest.warns(UserWarning, match="X and y come from separate shuffles"):
        fitted.losses(lazy[["a", "b"]].to_dask_array(), lazy.y)
    whole = lazy[["a", "b", "y"]].to_dask_array()
    with dask.config.set(scheduler="threads"):
        found = fitted.score(whole[:, :2], whole[:, 2])
    assert found == pytest.approx(r2_score(frame.y, fitted.predict(frame[["a", "b"]].values)), 1e-4)


def test_an_array_between_two_frames_is_not_mistaken_for_one_of_them(client):
    pd, dd = pytest.importorskip("pandas"), pytest.importorskip("dask.dataframe")
    frame, y = pd.DataFrame(X, columns=list("abcd")).assign(w=WEIGHTS), abs(TARGETS["single"])
    lazy, here = dd.from_pandas(frame, npartitions=2), OrtRegressor(Ridge(), **EXACT)
    there = clone(here).fit(lazy[list("abcd")], da.from_array(y, 45), lazy.w)
    assert_same_weights(there, here.fit(frame[list("abcd")], y, WEIGHTS), atol=1e-5)


def test_no_row_comes_to_the_client(client, place, monkeypatch):
    received, gather = [], distributed.Client.gather
    result = distributed.Future.result

    def record(value):
        received.append(pickle.dumps(value))
        return value

    monkeypatch.setattr(distributed.Client, "gather", lambda *a, **k: record(gather(*a, **k)))
    monkeypatch.setattr(distributed.Future, "result", lambda *a, **k: record(result(*a, **k)))
    rows, y = X.astype(np.float32), TARGETS["single"]
    OrtRegressor(max_iter=2).fit(place(rows), place(y)).score(place(rows), place(y))
    everything = b"".join(received)
    assert b"coef_" in everything
    assert not any(row.tobytes() in everything for row in (*rows, *y))


def test_an_interrupt_keeps_the_last_whole_epoch(place, monkeypatch):
    def interrupt(bar):
        raise KeyboardInterrupt

    monkeypatch.setattr(callbacks.tqdm, "update", interrupt)
    estimator = OrtClassifier(verbose=1, **EXACT)
    with pytest.raises(KeyboardInterrupt):
        estimator.fit(place(X), CODES)
    here = OrtClassifier(**EXACT | {"max_iter": 1}).fit(X, CODES)
    assert_same_weights(estimator, here, atol=1e-6)


def test_predictions_wait_until_they_are_computed(client):
    y = TARGETS["multiclass"]
    estimator = OrtClassifier(**EXACT).fit(X, y)
    blocks = da.from_array(X, chunks=(50, 2))
    for method in (estimator.predict, estimator.predict_proba, estimator.decision_function):
        lazy, expected = method(blocks), method(X)
        assert (lazy.shape, lazy.dtype) == (expected.shape, expected.dtype)
        np.testing.assert_allclose(lazy.compute(), expected, atol=1e-6)
    np.testing.assert_allclose(estimator.losses(blocks, y), estimator.losses(X, y), atol=1e-6)
    assert estimator.score(blocks, da.from_array(y), WEIGHTS) == estimator.score(X, y, WEIGHTS)

    unusable, later, expected = (estimator.predict(x) for x in (blocks * np.nan, blocks, X))
    estimator.fit(X, -y)
    np.testing.assert_array_equal(later.compute(), expected)
    with pytest.raises(ValueError, match="contains NaN"):
        unusable.compute()


def test_sequences_of_another_length_get_their_own_shape(client):
    text = "net (int64[N, T] x) => (float[N, T, 3] y) { y = Gather(w, x) }"
    tokens = np.arange(60).reshape(10, 6) % 4
    estimator = OrtClassifier(parse(text, w=normal(4, 3)), **EXACT)
    estimator.fit(da.from_array(tokens, chunks=5), tokens % 3)
    lazy = estimator.predict(da.from_array(tokens[:, :4]))
    assert lazy.shape == (10, 4)
    np.testing.assert_array_equal(lazy.compute(), estimator.predict(tokens[:, :4]))


@pytest.mark.parametrize(
    ("options", "arguments", "error", "message"),
    [
        ({"checkpoint": "folder"}, {}, ValueError, "checkpoint does not work with Dask"),
        ({"model": make_pipeline(StandardScaler(), Ridge())}, {}, ValueError, "FrozenEstimator"),
        ({"learning_rate": 1e20}, {}, ConvergenceError, "diverged"),
        ({}, {"y": CODES[1:]}, ValueError, "X has 90 rows and y has 89"),
        ({}, {"y": None}, ValueError, "requires y"),
        ({}, {"sample_weight": 0 * WEIGHTS}, ValueError, "all zero"),
        ({}, {"X": X, "y": da.from_array(CODES)}, TypeError, "X itself must be a Dask"),
        ({}, {"X": {"X": da.from_array(X)}}, TypeError, "X itself must be a Dask"),
    ],
)
def test_what_cannot_work_is_refused(client, options, arguments, error, message):
    estimator = OrtRegressor(**EXACT | options)
    with pytest.raises(error, match=message):
        estimator.fit(**{"X": da.from_array(X), "y": CODES} | arguments)
    assert not hasattr(estimator, "n_features_in_")


def test_fits_in_tasks_leave_their_threads_to_the_training(client):
    def fit():
        return OrtClassifier(**EXACT).fit(da.from_array(X, chunks=45), CODES)

    for there in client.gather([client.submit(fit, pure=False) for _ in range(2)]):
        assert_same_weights(there, OrtClassifier(**EXACT).fit(X, CODES), atol=1e-6)
