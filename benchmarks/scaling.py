"""Measure what `compare` does not: linear models, parallel searches, overheads and growth.

python -m benchmarks.scaling [linear] [search] [overheads] [growth] [checkpoints]
"""

import cProfile
import os
import statistics
import sys
import tempfile
import time
import tracemalloc
import warnings

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import numpy as np
from sklearn.base import clone
from sklearn.linear_model import SGDClassifier, SGDRegressor
from sklearn.metrics import log_loss
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier

from benchmarks.workloads import MINILM_ONNX, digits, fashion, minilm_folder, synthetic, tokens
from onnxtrain import LearningRateAdam, OrtClassifier
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.estimator.fingerprint import entry_name
from onnxtrain.estimator.fit import fit_model
from onnxtrain.training.checkpoint import Checkpoint


def medians(*functions, rounds=3):
    """The median time of each function, taking turns."""
    times = [[] for _ in functions]
    for _ in range(rounds):
        for function, results in zip(functions, times, strict=True):
            started = time.perf_counter()
            function()
            results.append(time.perf_counter() - started)
    return [statistics.median(results) for results in times]


def objective(model, X, y):
    penalty = model.alpha / 2 * np.sum(model.coef_**2)
    if isinstance(model, SGDClassifier):
        return log_loss(y, model.predict_proba(X)) + penalty
    return np.mean((model.predict(X) - y) ** 2, dtype=float) / 2 + penalty


def linear():
    """Default step sizes and the fewest epochs that reach scikit-learn's final objective."""
    X, y = synthetic(1_000_000, 50, 1)()
    for model, target in ((SGDRegressor(), y), (SGDClassifier("log_loss"), y > 0)):
        peer = clone(model).set_params(random_state=0).fit(X, target)
        goal, ours = objective(peer, X, target), Trainer(model, tol=None, random_state=0)
        for epochs in (1, 2, 4, 8, 16):
            ours.set_params(max_iter=epochs).fit(X, target)
            if (reached := objective(ours.get_trained_sklearn(), X, target)) <= goal:
                break
        mine, theirs = medians(*(lambda e=e, t=target: clone(e).fit(X, t) for e in (ours, peer)))
        print(
            f"{type(model).__name__}: {theirs:.2f} s for {goal:.5f} in {peer.n_iter_} epochs; "
            f"onnxtrain {mine:.2f} s for {reached:.5f} in {epochs}; {theirs / mine:.1f}×"
        )


def search():
    """The workers are started by a first search, which is timed by itself."""
    X, y = digits()
    trainer = Trainer(MLPClassifier(), learning_rate=LearningRateAdam(), batch_size=32, tol=None)
    grid = {"learning_rate__eta0": [1e-4, 3e-4, 1e-3, 3e-3]}
    searches = [GridSearchCV(trainer, grid, cv=3, n_jobs=n, refit=False) for n in (1, 2)]
    (first,) = medians(lambda: searches[1].fit(X, y), rounds=1)
    one, two = medians(*(lambda s=s: s.fit(X, y) for s in searches))
    print(f"{one:.1f} s in one job, {two:.1f} s in two ({one / two:.2f}×), {first:.1f} s at first")


def preparation(trainer, X, y, rounds):
    """A first `partial_fit` less a second: all that is done once."""
    trainers = [clone(trainer) for _ in range(rounds)]
    fresh, again = iter(trainers), iter(trainers)
    first, second = medians(
        *(lambda them=them: next(them).partial_fit(X, y, np.unique(y)) for them in (fresh, again)),
        rounds=rounds,
    )
    return first - second, second


def overheads():
    X, y = digits()
    trainer = OrtClassifier(MLPClassifier(), learning_rate="adam", max_iter=1)
    peer = MLPClassifier(max_iter=1).fit(X, y)
    once, each = preparation(trainer, X[:200], y[:200], rounds=21)
    (theirs,) = medians(lambda: peer.partial_fit(X[:200], y[:200]), rounds=21)
    print(f"Preparing a small MLP: {once * 1e3:.0f} ms")
    print(f"partial_fit on 200 rows: {each * 1e3:.2f} ms, scikit-learn {theirs * 1e3:.2f} ms")
    trainer.fit(X, y)
    mine, theirs = medians(lambda: trainer.predict(X[:1]), lambda: peer.predict(X[:1]), rounds=2001)
    print(f"predict on one row: {mine * 1e6:.0f} µs, scikit-learn {theirs * 1e6:.0f} µs")

    ids, labels = (array[:16] for array in tokens())
    rows = {"input_ids": ids, "attention_mask": np.ones_like(ids), "token_type_ids": 0 * ids}
    path = minilm_folder(MINILM_ONNX) / "onnx" / "model.onnx"
    minilm = OrtClassifier(path, head="append", learning_rate="adam")
    print(f"Preparing MiniLM: {preparation(minilm, rows, labels, rounds=3)[0]:.1f} s")


def growth():
    trainer = OrtClassifier(MLPClassifier(), learning_rate="adam", max_iter=2, tol=None)
    datasets = [synthetic(n_rows, 54, 7)() for n_rows in (100_000, 1_000_000)]
    times = medians(*(lambda data=data: trainer.fit(*data) for data in datasets))
    for (X, y), seconds in zip(datasets, times, strict=True):
        tracemalloc.start()
        trainer.fit(X, y)
        extra = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(
            f"{len(X):,} rows: {seconds:.2f} s ({seconds / times[0]:.1f}×), "
            f"{extra / 2**20:.1f} MiB of arrays beside {X.nbytes / 2**20:.0f} MiB of data"
        )


def checkpoints():
    """The share of a fit that goes on the fingerprint and the saves.

    They are timed within the fit, because two fits differ by more than that on a noisy machine.
    """
    X, y, _, _ = fashion()
    model = MLPClassifier((256, 128))
    for epochs in (5, 25):
        with tempfile.TemporaryDirectory() as folder, cProfile.Profile() as profile:
            options = {"batch_size": 128, "max_iter": epochs, "tol": None, "checkpoint": folder}
            OrtClassifier(model, learning_rate="adam", **options).fit(X, y)
        seconds = {entry.code: entry.totaltime for entry in profile.getstats()}
        whole, *parts = (seconds[f.__code__] for f in (fit_model, entry_name, Checkpoint.save))
        print(f"{epochs} epochs, {whole:.1f} s: fingerprint and saves {sum(parts) / whole:.1%}")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    for part in (linear, search, overheads, growth, checkpoints):
        if part.__name__ in sys.argv or not sys.argv[1:]:
            part()
