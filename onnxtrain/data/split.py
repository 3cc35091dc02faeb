"""Hold out rows for early stopping."""

from dataclasses import dataclass
from typing import Generic, TypeVar

import numpy as np
from sklearn.model_selection import train_test_split

from onnxtrain.data.tables import Dataset
from onnxtrain.data.targets import TARGET, Coding

_Part = TypeVar("_Part")


@dataclass(frozen=True)
class Split(Generic[_Part]):
    """The rows to train on, and any to validate on."""

    train: _Part
    validation: _Part | None = None


def count_held(fraction: float, n_rows: int, group: int = 1) -> int:
    if (n_held := group * int(np.ceil(fraction * n_rows / group))) >= n_rows:
        raise ValueError(
            f"validation_fraction={fraction} leaves none of the {n_rows} samples to train on."
        )
    return n_held


def hold_out(
    data: Dataset, coding: Coding | None, fraction: float, seed: int, group: int = 1
) -> Split[Dataset]:
    """Split off a multiple of `group` rows, in the classes' proportions where each has enough."""
    n_held = count_held(fraction, len(data), group)
    codes = None
    if coding and coding.labels is not None and coding.rank == 1:
        codes = data.targets.take(slice(None))[TARGET]
        codes = codes.argmax(1) if codes.dtype.kind == "f" else codes.ravel()
        counts = np.unique(codes, return_counts=True)[1]
        if counts.min() < 2 or len(counts) > min(n_held, len(data) - n_held):
            codes = None
    parts = train_test_split(data.order(), test_size=n_held, random_state=seed, stratify=codes)
    return Split(data.only(np.sort(parts[0])), data.only(np.sort(parts[1])))
