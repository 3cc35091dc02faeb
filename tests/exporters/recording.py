"""A real export, with what its own framework did in a few steps of SGD from the same weights.

The recorders run in their frameworks' environments, so this module needs NumPy alone.
"""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

FOLDER = Path(__file__).parents[1] / "fixtures" / "exports"
N_ROWS, N_CLASSES, N_TOKENS = 8, 3, 12
N_STEPS, STEP_SIZE = 20, 0.02


@dataclass
class Recording:
    model: bytes
    X: np.ndarray
    y: np.ndarray
    #: Before each step, on all the rows.
    losses: np.ndarray
    #: The model's output after the last step.
    outputs: np.ndarray

    def save(self, name):
        FOLDER.mkdir(exist_ok=True)
        arrays = {**vars(self), "model": np.frombuffer(self.model, np.uint8)}
        np.savez_compressed(FOLDER / f"{name}.npz", **arrays)

    @classmethod
    def load(cls, name):
        with np.load(FOLDER / f"{name}.npz") as arrays:
            return cls(**{**arrays, "model": arrays["model"].tobytes()})


def draw_inputs(shape, dtype):
    """Normal numbers, or tokens with zeros as padding at the end of some rows."""
    rng = np.random.default_rng(0)
    if np.dtype(dtype).kind == "f":
        return rng.normal(size=(N_ROWS, *shape)).astype(dtype)
    tokens = rng.integers(1, N_TOKENS, (N_ROWS, *shape)).astype(dtype)
    tokens[::2, -2:] = 0
    return tokens


def draw_labels(positions):
    return np.random.default_rng(1).integers(0, N_CLASSES, (N_ROWS, *positions))
