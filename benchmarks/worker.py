"""Imports one library, then answers each request in a fresh forked process."""

import importlib
import json
import math
import multiprocessing
import resource
import sys
import time
from types import ModuleType
from typing import Any

from benchmarks.workloads import (
    MINILM,
    MINILM_ONNX,
    OURS,
    WITHOUT_JIT,
    WORKLOADS,
    Result,
    Workload,
    minilm_folder,
)

MODULES = {
    OURS: "with_jit",
    WITHOUT_JIT: "with_onnxtrain",
    "scikit-learn": "with_sklearn",
    "PyTorch": "with_torch",
    "JAX": "with_jax",
}
#: Steps are timed for about this long at least, so that what a call costs by itself is lost in it.
STEADY_SECONDS = 0.5


def describe(library: ModuleType, device: str) -> tuple[bool, str]:
    """Whether the library can use the device, and what it runs on or why not."""
    try:
        return True, library.start(device)
    except RuntimeError as error:
        return False, str(error)


def pilot(library: ModuleType, device: str, name: str, threads: int) -> float:
    """The time of a step in a short run, to choose the thread count by."""
    workload = WORKLOADS[name]
    n_rows = workload.batch_size * (50 if workload.is_mlp else 10)
    X, y = (array[:n_rows] for array in workload.data()[:2])
    trainer = library.Trainer(workload, X, y, threads, device)
    trainer.train(1)
    return time_steps(trainer, workload, len(X), max(1, workload.epochs // 20))["step"]


def measure(library: ModuleType, device: str, name: str, threads: int | None) -> Result:
    workload = WORKLOADS[name]
    X, y, *test = workload.data()
    if name == "minilm" and library.__name__.endswith("torch"):
        importlib.import_module("transformers.models.bert.modeling_bert")
        minilm_folder(MINILM)
    elif name == "minilm":
        minilm_folder(MINILM_ONNX)
    if device != "cpu":
        library.start(device)  # Like an import, starting the driver is no part of a fit.

    started = time.perf_counter()
    trainer = library.Trainer(workload, X, y, threads, device)
    if workload.grid:
        scores = trainer.search(workload.grid, workload.epochs)
        result = {"best": float(scores.max()), "mean": float(scores.mean())}
    else:
        result = {"loss": float(trainer.train(workload.epochs))}
    result["fit"] = time.perf_counter() - started
    result["memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if workload.grid:
        return result
    if test:
        result["accuracy"] = float((trainer.predict(test[0]) == test[1]).mean())
    epochs = max(workload.epochs // 5, math.ceil(workload.epochs * STEADY_SECONDS / result["fit"]))
    return result | time_steps(trainer, workload, len(X), epochs)


def time_steps(trainer: Any, workload: Workload, n_rows: int, epochs: int) -> Result:
    started = time.perf_counter()
    trainer.train(epochs)
    elapsed = time.perf_counter() - started
    return {
        "step": elapsed / workload.steps(n_rows, epochs),
        "flops": workload.flops_per_row() * n_rows * epochs / elapsed,
    }


def answer(library: ModuleType, device: str, function: str, *arguments: object) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # A library may print too.
    call: Any = {"describe": describe, "pilot": pilot, "measure": measure}[function]
    print(json.dumps(call(library, device, *arguments)), file=answers, flush=True)


def serve(name: str, device: str) -> None:
    library = importlib.import_module(f"benchmarks.trainers.{MODULES[name]}")
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(
            target=answer, args=(library, device, *json.loads(line))
        )
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(child.exitcode)


if __name__ == "__main__":
    serve(*sys.argv[1:])
