"""Measure the memory of calls whose intermediate results are far larger than their data.

Run ``python -m benchmarks.memory`` on Linux. Each call runs in a fresh process, at its own number
of rows and at ten times that. A figure is the peak of resident memory, less that before the call.
"""

import argparse
import multiprocessing
import re
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx

from onnxtrain import OrtClassifier

Call = Callable[[], object]
CLASSES, WORDS = 50_000, 1000
ONE_EPOCH = {"learning_rate": 0.01, "max_iter": 1, "tol": None, "batch_size": 16, "random_state": 0}


def model_of(text: str, **shapes: int | tuple[int, ...]) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["": 17]> {text}')
    rng = np.random.default_rng(0)
    for name, shape in shapes.items():
        array = 0.1 * rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(array, name))
    return model


def tokens(n_rows: int, length: int) -> tuple[np.ndarray, np.ndarray]:
    ids = np.random.default_rng(0).integers(0, WORDS, (n_rows, length))
    return ids, np.arange(n_rows) % 2


# Each of these prepares its model and data, and returns the call to measure.


def many_classes(n_rows: int, call: str) -> Call:
    text = f"g (float[N, 8] x) => (float[N, {CLASSES}] p) {{ z = Gemm(x, W, b) p = Softmax(z) }}"
    model = model_of(text, W=(8, CLASSES), b=CLASSES)
    rng = np.random.default_rng(0)
    X, y = rng.standard_normal((n_rows, 8), np.float32), rng.integers(0, CLASSES, n_rows)
    fitted = OrtClassifier(model, **ONE_EPOCH).fit(X[:16], y[:16])
    calls = {
        "predict": lambda: fitted.predict(X),
        "score": lambda: fitted.score(X, y),
        "slices": lambda: [fitted.predict(X[i : i + 50]) for i in range(0, n_rows, 50)],
    }
    return calls[call]


def head_on_embedding(n_rows: int, weights: str | None) -> Call:
    text = "g (int64[N, T] ids) => (float[N, T, 384] hidden) { hidden = Gather(table, ids) }"
    model = model_of(text, table=(WORDS, 384))
    estimator = OrtClassifier(model, weights, head="append", **ONE_EPOCH | {"max_iter": 2})
    return partial(estimator.fit, *tokens(n_rows, 256))


def long_rows(n_rows: int, fitted_length: int) -> Call:
    text = """g (int64[N, T] ids) => (float[N, 2] scores) {
        embedded = Gather(table, ids)
        hidden = Relu(embedded)
        pooled = ReduceMean<axes=[1], keepdims=0>(hidden)
        scores = Gemm(pooled, W, b) }"""
    model = model_of(text, table=(WORDS, 256), W=(256, 2), b=2)
    fitted = OrtClassifier(model, **ONE_EPOCH).fit(*tokens(16, fitted_length))
    return partial(fitted.predict, tokens(n_rows, 512)[0])


#: The name of a call, its number of rows, and what prepares it. A comparison follows its case.
CASES = [
    ("`predict`, 50,000 classes", 5000, partial(many_classes, call="predict")),
    ("`score`, 50,000 classes", 5000, partial(many_classes, call="score")),
    ("against `predict` on 50 rows at a time", 5000, partial(many_classes, call="slices")),
    (
        "`fit` of a head on a frozen embedding, 256 tokens of width 384, batch 16",
        2000,
        partial(head_on_embedding, weights="head.*"),
    ),
    ("against training the embedding too", 2000, partial(head_on_embedding, weights=None)),
    ("`predict` on 512 positions after a fit on 16", 1500, partial(long_rows, fitted_length=16)),
    ("against a fit on 512", 1500, partial(long_rows, fitted_length=512)),
]


def resident_bytes(field: str) -> int:
    return 1024 * int(re.search(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def added_bytes(prepare: Callable[[int], Call], n_rows: int) -> int:
    call = prepare(n_rows)
    Path("/proc/self/clear_refs").write_text("5")  # Forget this process's peak so far.
    before = resident_bytes("VmRSS")
    call()
    return resident_bytes("VmHWM") - before


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--factors", type=float, nargs="+", default=[1, 10], help="of the rows")
    factors = parser.parse_args().factors
    print("| call | rows |", *(f"MB added at {factor:g}× the rows |" for factor in factors))
    print("| --- " * (2 + len(factors)) + "|")
    with ProcessPoolExecutor(
        1, multiprocessing.get_context("spawn"), max_tasks_per_child=1
    ) as pool:
        for name, n_rows, prepare in CASES:
            added = [pool.submit(added_bytes, prepare, int(f * n_rows)).result() for f in factors]
            print(f"| {name} | {n_rows:,} |", *(f"{x / 1e6:,.0f} |" for x in added), flush=True)


if __name__ == "__main__":
    main()
