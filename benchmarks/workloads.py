"""What the libraries are timed on. All minimize the same unpenalized objective, in float32."""

import functools
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
from sklearn.base import BaseEstimator
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV

from examples import fashion_mnist

MINILM = "sentence-transformers/all-MiniLM-L6-v2"
MINILM_ONNX = "Xenova/all-MiniLM-L6-v2"
STEP_SIZE = {"sgd": 1e-3, "adam": 1e-3, "minilm": 2e-5}
OURS, WITHOUT_JIT = "onnxtrain", "onnxtrain, jit=False"

#: X and y, and for real data perhaps a test set.
Data = tuple[np.ndarray, ...]
#: One library's figures, by name.
Result = dict[str, float]


@dataclass(frozen=True)
class Grid:
    """A search over an MLP's hidden layers and step size, in one job, with no refit."""

    hidden_layers: list[tuple[int, ...]]
    step_sizes: list[float]
    folds: int

    def scores(
        self, estimator: BaseEstimator, layers: str, step_size: str, X: np.ndarray, y: np.ndarray
    ) -> np.ndarray:
        """Each candidate's mean score. `layers` and `step_size` name the estimator's parameters."""
        grid = {layers: self.hidden_layers, step_size: self.step_sizes}
        search = GridSearchCV(estimator, grid, cv=self.folds, refit=False, error_score="raise")
        return search.fit(X, y).cv_results_["mean_test_score"]


@dataclass(frozen=True)
class Workload:
    title: str
    data: Callable[[], Data]
    batch_size: int
    epochs: int
    #: The widths of an MLP, or "cnn" or "minilm".
    model: tuple[int, ...] | str
    optimizer: str = "adam"
    #: A search to time, in place of one fit.
    grid: Grid | None = None

    @property
    def is_mlp(self) -> bool:
        return isinstance(self.model, tuple)

    @property
    def regresses(self) -> bool:
        return self.is_mlp and self.model[-1] == 1

    @property
    def step_size(self) -> float:
        return STEP_SIZE["minilm" if self.model == "minilm" else self.optimizer]

    def on(self, device: str) -> list[str]:
        """The libraries that are compared on a device, ours first."""
        if device != "cpu":
            return [] if self.grid else [OURS, "PyTorch"]
        if self.grid:
            return [OURS, WITHOUT_JIT, "scikit-learn"]
        peers = ["scikit-learn", "PyTorch", "JAX"] if self.is_mlp else ["PyTorch"]
        return [OURS, WITHOUT_JIT, *peers]

    def steps(self, n_rows: int, epochs: int) -> int:
        return epochs * math.ceil(n_rows / self.batch_size)

    def flops_per_row(self) -> int:
        """Of the matrix products, forward and backward. Nothing goes back to the first input."""
        if self.is_mlp:
            products = [a * b for a, b in itertools.pairwise(self.model)]
        elif self.model == "cnn":
            products = [14 * 14 * 16 * 25, 7 * 7 * 32 * 16 * 9, 32 * 7 * 7 * 128, 128 * 10]
        else:
            products = [0, 6 * 64 * (4 * 384 * 384 + 2 * 384 * 1536 + 2 * 64 * 384)]
        return 6 * sum(products) - 2 * products[0]


def synthetic(n_rows: int, n_features: int, n_outputs: int) -> Callable[[], Data]:
    """Normal features, and the targets of a random linear model with noise."""

    def make() -> Data:
        rng = np.random.default_rng(0)
        X = rng.standard_normal((n_rows, n_features), np.float32)
        teacher = rng.standard_normal((n_features, n_outputs), np.float32) / n_features**0.5
        scores = X @ teacher + 0.3 * rng.standard_normal((n_rows, n_outputs), np.float32)
        return X, scores[:, 0] if n_outputs == 1 else scores.argmax(1)

    return make


def digits() -> Data:
    X, y = load_digits(return_X_y=True)
    return np.float32(X / 16), y


def fashion() -> Data:
    X, y, X_test, y_test = fashion_mnist.load()
    return fashion_mnist.pixels(X), y, fashion_mnist.pixels(X_test), y_test


def fashion_images() -> Data:
    X, y, _, _ = fashion_mnist.load()
    return fashion_mnist.pixels(X[:6400]).reshape(-1, 1, 28, 28), y[:6400]


def tokens() -> Data:
    rng = np.random.default_rng(0)
    return rng.integers(1000, 30000, (80, 64)), np.arange(80) % 4


@functools.cache
def minilm_folder(name: str) -> Path:
    """The first call downloads the model, so it is made ahead of any timing."""
    from huggingface_hub import hf_hub_download

    files = ["onnx/model.onnx"] if name == MINILM_ONNX else ["model.safetensors", "config.json"]
    paths = [hf_hub_download(name, file) for file in files]
    return Path(paths[-1].removesuffix(files[-1]))


WORKLOADS = {
    "tiny": Workload(
        "100-50-10-1, 750 rows, batch 15, SGD, 100 epochs",
        synthetic(750, 100, 1),
        15,
        100,
        (100, 50, 10, 1),
        "sgd",
    ),
    "digits": Workload(
        "digits 64-100-10, batch 32, Adam, 100 epochs", digits, 32, 100, (64, 100, 10)
    ),
    "table": Workload(
        "54-100-7, 100,000 rows, batch 200, Adam, 10 epochs",
        synthetic(100_000, 54, 7),
        200,
        10,
        (54, 100, 7),
    ),
    "search": Workload(
        "GridSearchCV of 24 fits on digits, batch 32, Adam, 100 epochs",
        digits,
        32,
        100,
        (64, 100, 10),
        grid=Grid([(100,), (50, 25)], [1e-4, 3e-4, 1e-3, 3e-3], folds=3),
    ),
    "fashion": Workload(
        "Fashion-MNIST 784-256-128-10, batch 128, Adam, 5 epochs",
        fashion,
        128,
        5,
        (784, 256, 128, 10),
    ),
    "wide": Workload(
        "784-1024-1024-10, batch 512, Adam, 100 steps",
        synthetic(10_240, 784, 10),
        512,
        5,
        (784, 1024, 1024, 10),
    ),
    "cnn": Workload("Fashion-MNIST CNN, batch 64, Adam, 500 steps", fashion_images, 64, 5, "cnn"),
    "minilm": Workload(
        "MiniLM, all weights, 16 × 64 tokens, Adam, 40 steps", tokens, 16, 8, "minilm"
    ),
}
