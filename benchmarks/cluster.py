"""Fashion-MNIST on one machine, and on a Dask cluster of two worker processes.

Run ``python -m benchmarks.cluster`` on an idle machine: the bytes are all those that cross its
loopback interface. The network is 784-256-128-10, trained by Adam for 5 epochs.
"""

import argparse
import os
import time

import dask.array as da
import numpy as np
import psutil
from distributed import Client, LocalCluster, SchedulerPlugin, wait
from sklearn.neural_network import MLPClassifier

from examples.fashion_mnist import load, pixels
from onnxtrain import OrtClassifier

EPOCHS = 5
BLOCKS_PER_WORKER = 5


class Killer(SchedulerPlugin):
    """Kills the worker that has just made the average with this number."""

    def __init__(self, pids, number):
        self.pids, self.remaining = pids, number

    def transition(self, key, start, finish, *args, worker=None, **kwargs):
        if finish == "memory" and str(key).startswith("average"):
            self.remaining -= 1
            if self.remaining == 0:
                psutil.Process(self.pids[worker]).kill()


def read_images(rows):
    return pixels(load()[0][rows])


def distribute(client, order):
    """The images in this order: each worker reads one half, a block at a time."""
    blocks = []
    for half, worker in zip(np.array_split(order, 2), sorted(client.nthreads()), strict=True):
        for rows in np.array_split(half, BLOCKS_PER_WORKER):
            future = client.submit(read_images, rows, workers=[worker], allow_other_workers=True)
            blocks.append(da.from_delayed(future, (len(rows), 784), np.float32))
    X = da.concatenate(blocks).persist()
    wait(X)
    return X


def loopback_bytes():
    counters = psutil.net_io_counters(pernic=True)
    return sum(counter.bytes_sent for name, counter in counters.items() if name in ("lo", "lo0"))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=0)
    seed = parser.parse_args().seed
    images, y, test_images, y_test = load()
    X_test = pixels(test_images)

    def estimator(**options):
        network = MLPClassifier((256, 128))
        fixed = {"learning_rate": "Adam", "tol": None, "n_threads": 1, "random_state": seed}
        return OrtClassifier(network, max_iter=EPOCHS, **fixed).set_params(**options)

    def report(name, X, y, batch_size=128):
        sent, started = loopback_bytes(), time.perf_counter()
        fitted = estimator(batch_size=batch_size).fit(X, y)
        seconds, moved = time.perf_counter() - started, loopback_bytes() - sent
        print(
            f"| {name} | {batch_size} | {fitted.score(X_test, y_test):.2%} "
            f"| {seconds / EPOCHS:.2f} | {moved / EPOCHS / 1e6:.0f} |",
            flush=True,
        )

    print("| fit | batch | test accuracy | s per epoch | MB moved per epoch |")
    print("| --- | --- | --- | --- | --- |")
    for batch_size in (128, 4096):
        report("one process, one thread", pixels(images), y, batch_size)
    options = {"n_workers": 2, "threads_per_worker": 1, "host": "127.0.0.1"}
    with LocalCluster(dashboard_address=None, **options) as cluster, Client(cluster) as client:
        X = distribute(client, np.arange(len(y)))
        estimator(max_iter=1, batch_size=len(y) // 8).fit(X, y)  # The workers' imports.
        for batch_size in (128, 4096):
            report("two workers", X, y, batch_size)
        order = np.argsort(y, kind="stable")
        X = distribute(client, order)
        report("two workers, five classes each", X, y[order])
        pids = client.run(os.getpid)
        client.register_plugin(Killer(pids, 300))
        report("the same, one killed in the third epoch", X, y[order])
        if all(map(psutil.pid_exists, pids.values())):
            raise SystemExit("No worker was killed.")


if __name__ == "__main__":
    main()
