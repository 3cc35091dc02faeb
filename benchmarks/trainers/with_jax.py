import functools
import itertools
import os
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks.workloads import Workload

Layers = list[tuple[jax.Array, jax.Array]]
#: The layers, Adam's two moments, and the number of steps taken.
State = tuple[Layers, Layers, Layers, jax.Array]


def start(device: str) -> str:
    return jax.__version__


def forward(layers: Layers, x: jax.Array) -> jax.Array:
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


def make_epoch(workload: Workload) -> Callable[..., Any]:
    """A whole epoch as one compiled `lax.scan`. Rows that fill a short batch have a share of 0."""

    def objective(layers: Layers, x: jax.Array, y: jax.Array, share: jax.Array) -> jax.Array:
        scores = forward(layers, x)
        if workload.regresses:
            return (scores[:, 0] - y) ** 2 @ share / 2
        return -(jax.nn.log_softmax(scores) * jax.nn.one_hot(y, scores.shape[1])).sum(1) @ share

    def update(state: State, slopes: Layers) -> State:
        layers, first, second, count = state
        rate = workload.step_size
        if workload.optimizer == "sgd":
            return jax.tree.map(lambda w, g: w - rate * g, layers, slopes), first, second, count
        count += 1
        first = jax.tree.map(lambda m, g: 0.9 * m + 0.1 * g, first, slopes)
        second = jax.tree.map(lambda v, g: 0.999 * v + 0.001 * g * g, second, slopes)
        rate *= jnp.sqrt(1 - 0.999**count) / (1 - 0.9**count)
        layers = jax.tree.map(
            lambda w, m, v: w - rate * m / (jnp.sqrt(v) + 1e-8), layers, first, second
        )
        return layers, first, second, count

    @functools.partial(jax.jit, donate_argnums=0)
    def epoch(
        state: State, X: jax.Array, y: jax.Array, batches: jax.Array, shares: jax.Array
    ) -> tuple[State, jax.Array]:
        def step(state: State, batch: tuple[jax.Array, jax.Array]) -> tuple[State, jax.Array]:
            rows, share = batch
            loss, slopes = jax.value_and_grad(objective)(state[0], X[rows], y[rows], share)
            return update(state, slopes), loss

        return jax.lax.scan(step, state, (batches, shares))

    return epoch


class Trainer:
    def __init__(
        self, workload: Workload, X: np.ndarray, y: np.ndarray, threads: int | None, device: str
    ) -> None:
        # XLA sizes its thread pool from the affinity when it starts, which is after this.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
        self.rng = np.random.default_rng(0)
        layers = [
            (np.float32(self.rng.uniform(-1, 1, (a, b)) * np.sqrt(6 / (a + b))), np.zeros(b, "f"))
            for a, b in itertools.pairwise(workload.model)
        ]
        zeros = [jax.tree.map(np.zeros_like, layers) for _ in range(2)]
        self.state = jax.device_put((layers, *zeros, np.float32(0)))
        self.X, self.y = jax.device_put((X, y))
        self.epoch = make_epoch(workload)
        real = np.arange(workload.steps(len(X), 1) * workload.batch_size) < len(X)
        self.real = real.reshape(-1, workload.batch_size)
        self.shares = jax.device_put(np.float32(self.real / self.real.sum(1, keepdims=True)))

    def train(self, epochs: int) -> float:
        for _ in range(epochs):
            batches = np.resize(self.rng.permutation(len(self.X)), self.real.shape).astype(np.int32)
            self.state, losses = self.epoch(self.state, self.X, self.y, batches, self.shares)
        return np.average(np.asarray(losses), weights=self.real.sum(1))

    def predict(self, X: np.ndarray) -> np.ndarray:
        return np.asarray(forward(self.state[0], X)).argmax(1)
