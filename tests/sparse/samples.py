"""Sparse data, models with embeddings, and ways to compare the sparse path with the dense one."""

from contextlib import contextmanager

import numpy as np
import pytest
from scipy import sparse
from sklearn.base import clone

from onnxtrain.training.sparse.trainer import SparseTrainer
from tests.support import normal, parse

WIDTH, HEIGHT = 1100, 40
EXACT = {"max_iter": 3, "batch_size": 16, "tol": None, "random_state": 0, "dtype": "float64"}


def texts(n_rows=70, width=WIDTH, seed=0, words=6):
    """Rows with a few common columns and many rare ones, and a signal that is linear in them."""
    rng = np.random.default_rng(seed)
    columns = (rng.zipf(1.3, (n_rows, words)) * 37) % WIDTH
    rows = np.repeat(np.arange(n_rows), words)
    X = sparse.csr_array((rng.uniform(0.2, 1, rows.size), (rows, columns.ravel())), (n_rows, width))
    signal = X[:, :WIDTH] @ normal(WIDTH, 3, seed=1)
    return X, signal - signal.mean(0)


X, SIGNAL = texts()
CODES = SIGNAL.argmax(1)
IDS = np.random.default_rng(0).integers(-8, 20, (len(CODES), 3))


def embedding(lookup="e = Gather(table, ids)", height=HEIGHT, rows="N", **weights):
    """A classifier of ids, whose `lookup` gives ``e`` of shape [rows, any, 4]."""
    return parse(
        f"""net (int64[{rows}, 3] ids) => (float[{rows}, 3] y) {{
            {lookup}
            m = ReduceMean<keepdims=0>(e, one) h = Tanh(m) z = Gemm(h, w, b) y = Softmax(z)
        }}""",
        table=normal(height, 4),
        w=normal(4, 3, seed=1),
        b=np.zeros(3, np.float32),
        one=[1],
        **weights,
    )


@contextmanager
def sparse_runs():
    """Collect the trainer of each run of sparse steps."""
    run, trainers = SparseTrainer.run, []
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(SparseTrainer, "run", lambda *args: trainers.append(args[0]) or run(*args))
        yield trainers


@contextmanager
def only_dense():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("onnxtrain.estimator.fit.sparse_trainer", lambda *_: None)
        patch.setattr("onnxtrain.data.sparse._NARROW", np.inf)
        yield


def assert_same_fit(found, expected, atol=1e-10):
    assert found.trained_coef_.keys() == expected.trained_coef_.keys()
    for name, weight in expected.trained_coef_.items():
        np.testing.assert_allclose(found.trained_coef_[name], weight, rtol=0, atol=atol)
    for curve in ("train_losses_", "validation_losses_"):
        np.testing.assert_allclose(getattr(found, curve), getattr(expected, curve), 0, atol)


def fit_both_ways(estimator, train, by_rows=True, atol=1e-10):
    """Check that `train` gives the dense result, and whether it takes sparse steps."""
    found, expected = (clone(estimator).set_params(jit=False) for _ in range(2))
    with sparse_runs() as runs:
        train(found)
    assert bool(runs) == by_rows
    with only_dense():
        train(expected)
    assert_same_fit(found, expected, atol)
    return found
