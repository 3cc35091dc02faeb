"""Compare hashed texts with SGDClassifier, and an embedding of 1,000,000 rows with one of 100,000.

Run ``python -m benchmarks.sparse`` on Linux, with Debian's package ``fortunes``. Each fit has a
fresh process, forked after the imports. A figure is the median of the rounds.
"""

import argparse
import multiprocessing
import resource
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import onnx
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.linear_model import SGDClassifier
from sklearn.model_selection import train_test_split

from onnxtrain import LearningRateAdam, LearningRateSGD, OrtClassifier
from onnxtrain.training.callbacks import Stopping

FORTUNES = Path("/usr/share/games/fortunes")
ON_COMPUTERS = ["computers", "debian", "knghtbrd", "linux", "linuxcookie", "perl"]
ENGINES: dict[str, bool | str] = {'`jit="auto"`': "auto", "`jit=False`": False}
RULES = {
    '`"auto"`': "auto",
    "SGD": LearningRateSGD(0.1),
    "Adam, lazy": LearningRateAdam(0.01, lazy=True),
}
HEIGHTS, WIDTH, IDS, ROWS, BATCH = (100_000, 1_000_000), 32, 10, 20_000, 200

Figures = dict[str, float]


def in_fresh_process(function: Callable[[], Figures]) -> Figures:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function).result()


def medians(functions: list[Callable[[], Figures]], rounds: int) -> list[Figures]:
    """Run the functions in turns, so that a slow spell of the machine meets them all."""
    runs = [[in_fresh_process(function) for function in functions] for _ in range(rounds)]
    return [
        {key: float(np.median([run[key] for run in own])) for key in own[0]}
        for own in zip(*runs, strict=True)
    ]


def peak_megabytes() -> float:
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024


def fit_and_predict(model: Any, X: Any, X_test: Any, y: Any, y_test: Any) -> Figures:
    before, started = peak_megabytes(), time.perf_counter()
    model.fit(X, y)
    fitted = time.perf_counter()
    predicted = model.predict(X_test)
    return {
        "fit": fitted - started,
        "predict": time.perf_counter() - fitted,
        "accuracy": float(np.mean(predicted == y_test)),
        "epochs": model.n_iter_,
        "memory": peak_megabytes() - before,
    }


def read_fortunes() -> tuple[list[str], list[str]]:
    """Give each text, and the name of its file."""
    pairs = [
        (text, path.name)
        for path in sorted(FORTUNES.iterdir())
        if path.is_file() and not path.suffix
        for text in path.read_text(errors="replace").split("\n%\n")
        if text.strip()
    ]
    return [text for text, _ in pairs], [name for _, name in pairs]


def hashed_texts(rounds: int) -> Iterator[list[str]]:
    texts, files = read_fortunes()
    tasks = {f"{len(set(files))} files": files, "on computers or not": np.isin(files, ON_COMPUTERS)}
    plain = SGDClassifier(random_state=0)
    models = {"SGDClassifier": plain}
    models |= {name: OrtClassifier(plain, jit=jit) for name, jit in ENGINES.items()}
    for task, y in tasks.items():
        for bits in (18, 20):
            X = HashingVectorizer(n_features=2**bits).transform(texts)
            data = train_test_split(X, np.asarray(y), random_state=0)
            found = medians([partial(fit_and_predict, m, *data) for m in models.values()], rounds)
            for name, each in zip(models, found, strict=True):
                yield [
                    f"{task}, 2^{bits} columns" if each is found[0] else "",
                    name,
                    f"{each['fit']:.3g} s",
                    f"{each['fit'] / found[0]['fit']:.2f}×",
                    f"{each['epochs']:.0f}",
                    f"{each['accuracy']:.1%}",
                    f"{each['predict'] * 1e3:.0f} ms",
                    f"{each['memory']:.0f} MiB",
                ]


def bag_of_ids(height: int) -> onnx.ModelProto:
    model = onnx.parser.parse_model(f"""
        <ir_version: 10, opset_import: ["": 21]>
        bag (int64[N, {IDS}] ids) => (float[N, 2] probabilities) {{
            one = Constant<value_ints=[1]>()
            rows = Gather(table, ids)
            mean = ReduceMean<keepdims=0>(rows, one)
            scores = Gemm(mean, kernel, bias)
            probabilities = Softmax(scores)
        }}""")
    rng = np.random.default_rng(0)
    for name, shape in {"table": (height, WIDTH), "kernel": (WIDTH, 2), "bias": (2,)}.items():
        values = 0.1 * rng.standard_normal(shape, np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(values, name))
    return model


def fit_embedding(height: int, rule: Any, jit: bool | str) -> Figures:
    """The first id of a row tells its label. The others are spread evenly over the table."""
    ids = np.random.default_rng(0).integers(height, size=(2 * ROWS, IDS))
    ids[:, 0] %= 100
    options: dict[str, Any] = {"max_iter": 8, "tol": None, "batch_size": BATCH, "random_state": 0}
    model = OrtClassifier(bag_of_ids(height), learning_rate=rule, jit=jit, **options)
    ends, on_epoch_end = [], Stopping.on_epoch_end

    def noted(*arguments: Any) -> Any:
        ends.append(time.perf_counter())
        return on_epoch_end(*arguments)

    with patch.object(Stopping, "on_epoch_end", noted):
        figures = fit_and_predict(model, *np.split(ids, 2), *np.split(ids[:, 0] % 2, 2))
    # Whatever is done once in each epoch counts toward its steps.
    return figures | {"step": float(np.median(np.diff(ends))) * BATCH / ROWS}


def embeddings(rounds: int) -> Iterator[list[str]]:
    for title, rule in RULES.items():
        for number, (name, jit) in enumerate(ENGINES.items()):
            small, large = medians([partial(fit_embedding, n, rule, jit) for n in HEIGHTS], rounds)
            yield [
                "" if number else title,
                name,
                f"{small['step'] * 1e6:.0f} µs",
                f"{large['step'] * 1e6:.0f} µs",
                f"{large['step'] / small['step']:.2f}×",
                f"{small['fit']:.2g} s, {large['fit']:.2g} s",
                f"{small['predict']:.2g} s, {large['predict']:.2g} s",
                f"{small['memory']:.0f}, {large['memory']:.0f} MiB",
            ]


def print_table(header: list[str], rows: Iterator[list[str]]) -> None:
    print(f"| {' | '.join(header)} |\n| --- | --- |{' --: |' * (len(header) - 2)}")
    for row in rows:
        print(f"| {' | '.join(row)} |", flush=True)
    print()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["texts", "embeddings"])
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()
    warnings.simplefilter("ignore")
    ending = ["first `predict`", "added memory"]
    if arguments.only != "embeddings":
        if not FORTUNES.is_dir():
            raise SystemExit(f"{FORTUNES} is missing. Install Debian's package fortunes.")
        header = ["fortunes", "trainer", "whole fit", "ratio", "epochs", "test accuracy"]
        print_table([*header, *ending], hashed_texts(arguments.rounds))
    if arguments.only != "texts":
        header = ["rule", "engine", *(f"step, {n:,} rows" for n in HEIGHTS), "ratio", "whole fit"]
        print_table([*header, *ending], embeddings(arguments.rounds))


if __name__ == "__main__":
    main()
