"""Read the user's batches, from a DataLoader or any other iterable, once for each epoch."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

import numpy as np
from scipy.sparse import issparse

from onnxtrain.data.conversion import column_names
from onnxtrain.errors import shortened

# The parts of a DataLoader that may shuffle or augment by the epoch.
_PARTS = ("sampler", "batch_sampler", "dataset")


class Batch(NamedTuple):
    """One of the user's batches, as the arguments of `fit`."""

    X: Any
    y: Any = None
    sample_weight: Any = None


class Loader:
    """The user's batches. What is read ahead is kept for its epoch, so that no batch is lost."""

    def __init__(self, batches: Iterable[Any], name: str) -> None:
        plain = isinstance(batches, np.ndarray | Mapping | str) or issparse(batches)
        iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if plain or column_names(batches) or not iterable:
            raise TypeError(
                f"{name} must be an iterable of (X, y), such as a DataLoader or a list, not a "
                f"{type(batches).__name__}. Whole arrays go to fit."
            )
        self.name, self._batches = name, batches
        self.one_shot = isinstance(batches, Iterator)
        #: The number of batches in an epoch, once it is known.
        self.length = _length(batches)
        self._ahead: tuple[int, list[Batch], Iterator[Batch]] | None = None

    def peek(self, epoch: int) -> Iterator[Batch]:
        """Yield an epoch's first batches, as far as they are asked for. `read` gives them again."""
        if self._ahead is None or self._ahead[0] != epoch:
            self._ahead = epoch, [], self._open(epoch)
        _, seen, rest = self._ahead
        yield from list(seen)
        for batch in rest:
            seen.append(batch)
            yield batch

    def read(self, epoch: int) -> Iterator[Batch]:
        ahead, self._ahead = self._ahead, None
        if ahead is None or (ahead[0] != epoch and not self.one_shot):
            return self._open(epoch)
        _, seen, rest = ahead
        return itertools.chain((seen.pop(0) for _ in range(len(seen))), rest)

    def _open(self, epoch: int) -> Iterator[Batch]:
        for part in (self._batches, *(getattr(self._batches, name, None) for name in _PARTS)):
            if callable(set_epoch := getattr(part, "set_epoch", None)):
                set_epoch(epoch)
        count = 0
        for count, item in enumerate(self._batches, 1):
            yield _unpacked(item, f"Batch {count - 1} of {self.name}")
        if not count:
            again = " again. It must start afresh each time that it is iterated" * bool(self.length)
            raise ValueError(f"{self.name} gave no batch{again}.")
        self.length = count


def _length(batches: Any) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A DataLoader over a dataset that has none.
        return None


def _unpacked(item: Any, label: str) -> Batch:
    parts = item if isinstance(item, tuple | list) else [item]
    if not 1 <= len(parts) <= 3:
        raise ValueError(
            f"{label} must be (X, y) or (X, y, sample_weight), but it has {len(parts)} parts: "
            f"{shortened(repr(item), 100)}. Several inputs go in a dict as X."
        )
    return Batch(*map(_on_host, parts))


def _on_host(data: Any) -> Any:
    """Copy a part of a batch, since a loader may fill the same memory again."""
    if isinstance(data, Mapping) and not issparse(data):
        return {name: _on_host(member) for name, member in data.items()}
    if hasattr(data, "detach"):  # A tensor of PyTorch's, which may be on a GPU or need a gradient.
        data = data.detach().cpu().numpy()
    return copy.deepcopy(list(data) if isinstance(data, tuple) else data)
