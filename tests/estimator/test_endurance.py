"""Long graphs, many fits and many threads."""

import gc
import multiprocessing
import pickle
import threading
import weakref
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone

from onnxtrain import LearningRateAdam, OrtClassifier, OrtRegressor, inspect_model
from onnxtrain.graph.io.protos import to_ir
from onnxtrain.runtime.forks import holders
from tests.support import normal, parse, run

STATUS = Path("/proc/self/status")


def two_layers(width):
    text = "g (float[N, 64] X) => (y) { h = MatMul(X, a) r = Tanh(h) y = MatMul(r, b) }"
    return parse(text, a=normal(64, width) / 8, b=normal(width, 1) / 8)


@pytest.mark.slow
def test_a_chain_of_10_000_nodes_trains():
    X, start = normal(16, 3), normal(3, 1)
    # The rounds change signs and shift, so the gradient neither vanishes nor explodes.
    chain = " ".join(f"n{i} = Neg(h{i}) h{i + 1} = Add(n{i}, one)" for i in range(5000))
    text = f"g (float[N, 3] X) => (y) {{ h0 = MatMul(X, w) {chain} y = Identity(h5000) }}"
    model = parse(text, w=start, one=np.float32(1))
    trained = OrtRegressor(model, ["w"], learning_rate=0.1).partial_fit(X, X[:, 0]).trained_coef_
    gradient = X.T @ (X @ start - X[:, :1]) / len(X)
    np.testing.assert_allclose(trained["w"], start - 0.1 * gradient, atol=1e-5)


def megabytes_added_by_200_fits():
    X, y, model = normal(64, 64), normal(64), two_layers(1024)

    def megabytes_after(n_fits):
        for _ in range(n_fits):
            rule = LearningRateAdam()
            OrtRegressor(model, learning_rate=rule, max_iter=1, n_threads=1).fit(X, y).predict(X)
        gc.collect()
        return int(STATUS.read_text().partition("RssAnon:")[2].split()[0]) / 1024

    warm = megabytes_after(30)
    return megabytes_after(200) - warm


@pytest.mark.slow
@pytest.mark.skipif(not STATUS.exists(), reason="It reads the memory in use from /proc.")
def test_200_fits_do_not_grow_memory():
    # In this process, the room that other tests have freed would hide the growth.
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as fresh:
        added = fresh.submit(megabytes_added_by_200_fits).result()
    # Keeping just one copy of the weights from each fit would take 50 MB.
    assert added < 20


@pytest.mark.parametrize("way", ["fit", "fit again", "unpickle", "inspect"])
@pytest.mark.slow
def test_dropped_models_are_freed_as_their_weights_add_up(way, monkeypatch):
    X, y, model = normal(8, 64), normal(8), two_layers(2048)
    monkeypatch.setattr("onnxtrain.graph.garbage._MOST_BYTES", 2**20)  # Two such models.
    fitted = OrtRegressor(model, learning_rate=0.01, max_iter=1).fit(X, y)
    stored = pickle.dumps(fitted)
    open_one = {
        "fit": lambda: clone(fitted).fit(X, y).predict(X),
        "fit again": lambda: fitted.fit(X, y).predict(X),
        "unpickle": lambda: pickle.loads(stored).predict(X),
        "inspect": lambda: inspect_model(model),
    }[way]
    graphs = []

    def to_ir_watched(proto):
        graphs.append(weakref.ref((imported := to_ir(proto)).graph))
        return imported

    monkeypatch.setattr("onnxtrain.graph.importer.model.to_ir", to_ir_watched)
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # Python's own collections come too late for large models.
    try:
        for _ in range(5):
            open_one()
        assert len(graphs) >= 5
        assert sum(graph() is not None for graph in graphs) <= 3
    finally:
        gc.set_threshold(*thresholds)


def test_a_dropped_classifier_closes_its_sessions_without_the_collector():
    X, labels = normal(8, 64), np.arange(8) % 2
    fitted = OrtClassifier(two_layers(4), learning_rate=0.01, max_iter=1)
    gc.disable()
    try:
        before = set(holders)
        fitted.fit(X, labels).predict(X)
        assert set(holders) - before
        del fitted
        assert not set(holders) - before
    finally:
        gc.enable()


def test_threads_that_predict_at_once_get_their_own_answers():
    estimator = OrtRegressor(two_layers(256), learning_rate=0.01, max_iter=1)
    trained = estimator.fit(normal(32, 64), normal(32)).get_trained_onnx()
    batches = [normal(1 + 40 * n, 64) for n in range(8)]
    together = threading.Barrier(len(batches))

    def predict(X):
        together.wait()  # The first calls also race to compile the graph.
        return [estimator.predict(X) for _ in range(20)]

    with ThreadPoolExecutor(len(batches)) as pool:
        for X, answers in zip(batches, pool.map(predict, batches), strict=True):
            np.testing.assert_allclose(answers, [run(trained, X)[0].ravel()] * 20, atol=1e-5)
