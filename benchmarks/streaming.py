"""Fit and predict on a memory-mapped file, and report the peak of process-private memory.

Run ``python -m benchmarks.streaming`` on Linux. It writes 4 GB to a temporary folder, and removes
it. The mapped pages themselves are not private: the kernel drops them when it needs the room.
"""

import argparse
import re
import tempfile
import threading
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
from sklearn.frozen import FrozenEstimator
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import OrtClassifier

COLUMNS, CLASSES = 500, 10
ROWS_PER_WRITE = 10_000
LIMIT = 1e9


def private_bytes():
    status = Path("/proc/self/status").read_text()
    return 1024 * sum(map(int, re.findall(r"(?:RssAnon|RssShmem|VmSwap):\s+(\d+)", status)))


@contextmanager
def reported(name):
    """Time the block, and sample its private memory every 5 ms."""
    samples, done = [private_bytes()], threading.Event()

    def watch():
        while not done.wait(0.005):
            samples.append(private_bytes())

    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    started = time.perf_counter()
    yield
    done.set()
    watcher.join()
    print(f"| {name} | {time.perf_counter() - started:.1f} | {max(samples) / 1e6:.0f} |")
    if max(samples) >= LIMIT:
        raise SystemExit(f"{name} took more than {LIMIT / 1e9:g} GB of private memory.")


def write_data(path, n_rows):
    """Random float32 rows, labelled by a linear rule. Returns their map and the labels."""
    rng = np.random.default_rng(0)
    rule = rng.standard_normal((COLUMNS, CLASSES), np.float32)
    labels = []
    with path.open("wb") as file:
        for start in range(0, n_rows, ROWS_PER_WRITE):
            rows = rng.random((min(ROWS_PER_WRITE, n_rows - start), COLUMNS), np.float32) - 0.5
            rows.tofile(file)
            labels.append((rows @ rule).argmax(1))
    return np.memmap(path, np.float32, "r", shape=(n_rows, COLUMNS)), np.concatenate(labels)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--gigabytes", type=float, default=4)
    n_rows = int(parser.parse_args().gigabytes * 1e9 / 4 / COLUMNS)
    with tempfile.TemporaryDirectory() as folder:
        X, y = write_data(Path(folder) / "X.bin", n_rows)
        print(f"{n_rows} rows of {COLUMNS} float32: {X.nbytes / 1e9:.1f} GB")
        print(f"Private memory at the start: {private_bytes() / 1e6:.0f} MB")
        print("| call | seconds | peak private MB |\n| --- | --- | --- |")
        network = MLPClassifier((32,))
        plain = OrtClassifier(network, max_iter=1, random_state=0)
        with reported("`fit`, one epoch"):
            plain.fit(X, y)
        with reported("`predict`"):
            predicted = plain.predict(X)
        model = make_pipeline(FrozenEstimator(StandardScaler().fit(X[:10_000])), network)
        piped = OrtClassifier(model, learning_rate="Adam", max_iter=1, tol=None, random_state=0)
        with reported("`fit` with a fitted scaler, sample weights and early stopping"):
            piped.set_params(early_stopping=True).fit(X, y, sample_weight=1.0 + y % 2)
        print(f"Accuracy of the first fit on its rows: {np.mean(predicted == y):.1%}")


if __name__ == "__main__":
    main()
