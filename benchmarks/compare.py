"""Time whole fits against scikit-learn, PyTorch and JAX, and write docs/performance.md's table.

Run it on Linux, from the repository's root, with nothing else running:

    python -m benchmarks.compare [WORKLOAD ...] [--rounds N]
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import time

import numpy as np

from benchmarks import report
from benchmarks.workloads import WORKLOADS


class Worker:
    def __init__(self, library):
        self.process = subprocess.Popen(
            [sys.executable, "-m", "benchmarks.worker", library],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"ORT_DISABLE_TELEMETRY": "1"},
        )

    def read(self):
        return self.process.stdout.readline() or sys.exit(f"{self.process.args[-1]} failed.")

    def run(self, workload, threads, pilot=False):
        print(json.dumps([workload, threads, pilot]), file=self.process.stdin, flush=True)
        return json.loads(self.read())


def sgemm_rate():
    """The best rate of a large float32 product in NumPy, on all cores."""
    matrix, times = np.ones((2048, 2048), np.float32), []
    for _ in range(8):
        started = time.perf_counter()
        matrix @ matrix
        times.append(time.perf_counter() - started)
    return 2 * 2048**3 / min(times)


def compare(name, workers, rounds):
    """Each library's medians. The libraries take turns, so that noise falls on all alike."""
    libraries, counts = WORKLOADS[name].libraries, sorted({1, len(os.sched_getaffinity(0))})
    threads = {"onnxtrain": None} | {
        peer: min(counts, key=lambda n: workers[peer].run(name, n, pilot=True)["step"])
        for peer in libraries[1:]
    }
    runs = [{lib: workers[lib].run(name, threads[lib]) for lib in libraries} for _ in range(rounds)]
    sgemm, results = sgemm_rate(), {}
    for library in libraries:
        medians = {
            key: statistics.median(run[library][key] for run in runs) for key in runs[0][library]
        }
        results[library] = medians | {"threads": threads[library], "sgemm": sgemm, "rounds": rounds}
    return results


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("workloads", nargs="*", metavar="WORKLOAD", help=", ".join(WORKLOADS))
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    names = arguments.workloads or list(WORKLOADS)
    workers = {lib: Worker(lib) for lib in {lib for n in names for lib in WORKLOADS[n].libraries}}
    for worker in workers.values():
        worker.read()
    for name in names:
        results = compare(name, workers, arguments.rounds)
        print(*report.rows(name, results), sep="\n", flush=True)
        report.record(name, results)


if __name__ == "__main__":
    main()
