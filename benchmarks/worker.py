"""Imports one library, then runs each fit that it is asked for in a fresh forked process."""

import importlib
import json
import multiprocessing
import resource
import sys
import time

from benchmarks.workloads import MINILM, MINILM_ONNX, WORKLOADS, minilm_folder

MODULES = {
    "onnxtrain": "with_onnxtrain",
    "scikit-learn": "with_sklearn",
    "PyTorch": "with_torch",
    "JAX": "with_jax",
}


def measure(module, name, threads, pilot):
    """A pilot is a short run, to choose the thread count by."""
    workload = WORKLOADS[name]
    X, y, *test = workload.data()
    if pilot:
        rows = min(
            len(X),
            workload.batch_size
            * (2 if name == "minilm" else 10 if name in ("wide", "cnn") else 100),
        )
        X, y = X[:rows], y[:rows]
    if name == "minilm" and module.__name__.endswith("torch"):
        importlib.import_module("transformers.models.bert.modeling_bert")
    if name == "minilm":
        minilm_folder(MINILM if module.__name__.endswith("torch") else MINILM_ONNX)

    started = time.perf_counter()
    trainer = module.Trainer(workload, X, y, threads)
    result = {"loss": float(trainer.train(1 if pilot else workload.epochs))}
    result["fit"] = time.perf_counter() - started
    result["memory"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    if test:
        result["accuracy"] = float((trainer.predict(test[0]) == test[1]).mean())

    epochs = max(1, workload.epochs // (20 if pilot else 5))
    started = time.perf_counter()
    trainer.train(epochs)
    elapsed = time.perf_counter() - started
    result["step"] = elapsed / workload.steps(len(X), epochs)
    result["flops"] = workload.flops_per_row() * len(X) * epochs / elapsed
    print(json.dumps(result), flush=True)


if __name__ == "__main__":
    library = importlib.import_module(f"benchmarks.trainers.{MODULES[sys.argv[1]]}")
    print("ready", flush=True)
    for line in sys.stdin:
        child = multiprocessing.get_context("fork").Process(
            target=measure, args=(library, *json.loads(line))
        )
        child.start()
        child.join()
        if child.exitcode:
            sys.exit(child.exitcode)
