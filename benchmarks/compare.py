"""Time whole fits against scikit-learn, PyTorch and JAX.

Run it on Linux, from the repository's root, with nothing else running:

    python -m benchmarks.compare [WORKLOAD ...] [--rounds N] [--device cuda]

On the CPU it rewrites the table and the chart of docs/performance.md. With ``--device cuda`` it
runs the CUDA tests, measures beside PyTorch on the GPU, and only prints its table.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks import report
from benchmarks.workloads import OURS, WITHOUT_JIT, WORKLOADS, Result

ROOT = Path(__file__).parents[1]
ENVIRONMENT = os.environ | {"ORT_DISABLE_TELEMETRY": "1"}
#: Unless --rounds is given, a library's fit is repeated until either of these is reached.
MOST_RUNS, ENOUGH_SECONDS = 3, 20
#: A step with this many operations is faster on all cores, and needs no pilot to show it.
LARGE_STEP = 1e9


class Worker:
    """A process that has imported one library, and forks for each request."""

    def __init__(self, library: str, device: str) -> None:
        self.library = library
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", library, device],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            cwd=ROOT,
            env=ENVIRONMENT,
        )

    def ask(self, function: str, *arguments: object) -> Any:
        """Call a function of `benchmarks.worker` in a fresh process."""
        assert self.process.stdout
        print(json.dumps([function, *arguments]), file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline() or sys.exit(f"{self.library} failed."))


def sgemm_rate() -> float:
    """The best rate of a large float32 product in NumPy, on all cores."""
    matrix, times = np.ones((2048, 2048), np.float32), []
    for _ in range(8):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def choose_threads(name: str, worker: Worker, device: str) -> int | None:
    """A peer's faster thread count. onnxtrain chooses its own, and so does any library on a GPU."""
    if worker.library in (OURS, WITHOUT_JIT) or device != "cpu":
        return None
    workload, cores = WORKLOADS[name], len(os.sched_getaffinity(0))
    if cores == 1 or workload.flops_per_row() * workload.batch_size > LARGE_STEP:
        return cores
    return min((1, cores), key=lambda threads: worker.ask("pilot", name, threads))


def compare(
    name: str, workers: Sequence[Worker], device: str, rounds: int | None
) -> dict[str, Result]:
    """Each library's medians. The libraries take turns, so that noise falls on all alike."""
    threads = {worker: choose_threads(name, worker, device) for worker in workers}
    runs: dict[Worker, list[Result]] = {worker: [] for worker in workers}
    for _ in range(rounds or MOST_RUNS):
        for worker, done in runs.items():
            if rounds or sum(run["fit"] for run in done) < ENOUGH_SECONDS:
                done.append(worker.ask("measure", name, threads[worker]))
    machine = {"sgemm": sgemm_rate()} if device == "cpu" else {}
    return {
        worker.library: {key: statistics.median(run[key] for run in done) for key in done[0]}
        | {"threads": threads[worker] or 0, "runs": len(done), **machine}
        for worker, done in runs.items()
    }


def start(libraries: Sequence[str], device: str) -> dict[str, Worker]:
    """Start a worker for each library, and exit unless every one can use the device."""
    workers = {library: Worker(library, device) for library in libraries}
    answers = {library: worker.ask("describe") for library, worker in workers.items()}
    faults = [f"{library}: {text}" for library, (usable, text) in answers.items() if not usable]
    if faults:
        sys.exit("\n".join([f"Nothing was tested or measured: no usable '{device}'.", *faults]))
    print(*(f"{library}: {text}" for library, (_, text) in answers.items()), sep="\n", flush=True)
    return workers


def cuda_tests_pass() -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "-m", "not download", "-k", "cuda"]
    environment = ENVIRONMENT | {"ONNXTRAIN_REQUIRE_CUDA": "1"}
    return subprocess.run([*command, "tests/runtime"], cwd=ROOT, env=environment).returncode == 0


def run(libraries: Mapping[str, Sequence[str]], device: str, rounds: int | None) -> None:
    """Measure each workload with its libraries."""
    workers = start(list({lib: None for some in libraries.values() for lib in some}), device)
    passed = device == "cpu" or cuda_tests_pass()
    columns = report.COLUMNS if device == "cpu" else report.GPU_COLUMNS
    print("", *report.header(columns), sep="\n", flush=True)
    for name, some in libraries.items():
        results = compare(name, [workers[library] for library in some], device, rounds)
        print(*report.rows(name, results, columns), sep="\n", flush=True)
        if device == "cpu":
            report.record(name, results)
    if not passed:
        sys.exit("The CUDA tests failed, so these figures may be those of wrong fits.")


def main(command: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument(
        "--rounds",
        type=int,
        help=f"runs of each fit (default: {MOST_RUNS}, or as many as take {ENOUGH_SECONDS} s)",
    )
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    arguments = parser.parse_args(command)
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    offered = {name: some for name, w in WORKLOADS.items() if (some := w.on(arguments.device))}
    for name in arguments.workloads:
        if name not in offered:
            parser.error(f"{arguments.device} has no workload {name!r}: {', '.join(offered)}")
    chosen = {name: offered[name] for name in arguments.workloads or offered}
    run(chosen, arguments.device, arguments.rounds)


if __name__ == "__main__":
    main()
