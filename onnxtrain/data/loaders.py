"""Read the user's batches, from a DataLoader or any other iterable, once for each epoch."""

import copy
import itertools
from collections.abc import Iterable, Iterator, Mapping, Sized
from typing import Any, NamedTuple

from onnxtrain.data.collation import Lists
from onnxtrain.data.conversion import column_names, is_dict
from onnxtrain.data.dask import is_dask
from onnxtrain.errors import shortened

BATCH_FORM = (
    "A batch must be (X, y) or (X, y, sample_weight), with several inputs in a dict, as in "
    "({'ids': ids, 'mask': mask}, labels)."
)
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
        plain = isinstance(batches, Mapping | str) or hasattr(batches, "ndim")
        iterable = isinstance(batches, Iterable) or hasattr(batches, "__getitem__")
        if plain or column_names(batches) or not iterable:
            raise TypeError(
                f"{name} must be an iterable of (X, y), such as a DataLoader or a list, not a "
                f"{type(batches).__name__}. Whole arrays go to fit."
            )
        if isinstance(batches, tuple) and batches and hasattr(batches[0], "shape"):
            raise TypeError(f"{name} is one batch, not an iterable of them. Put it in a list.")
        self.name, self._batches = name, batches
        self.one_shot = isinstance(batches, Iterator)
        #: The number of batches in an epoch, once it is known.
        self.length = _length(batches)
        self._ahead: tuple[int, list[Batch], Iterator[Batch]] | None = None
        self._lists = Lists()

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
        ahead = self._ahead
        self.rewind()
        if ahead is None or (ahead[0] != epoch and not self.one_shot):
            return self._open(epoch)
        _, seen, rest = ahead
        return itertools.chain((seen.pop(0) for _ in range(len(seen))), rest)

    def rewind(self) -> None:
        """Drop what has been read ahead."""
        self._ahead = None

    def _open(self, epoch: int) -> Iterator[Batch]:
        _set_epoch(self._batches, epoch, set())
        count, kinds = 0, set()
        for count, item in enumerate(_items(self._batches), 1):
            batch = self._unpacked(item, label := f"Batch {count - 1} of {self.name}")
            kinds.add(batch.sample_weight is None)
            if len(kinds) > 1:
                raise ValueError(f"{label} differs from the first in having sample weights or not.")
            yield batch
        if not count:
            advice = " It must start afresh each time that it is iterated." if self.length else ""
            raise ValueError(f"{self.name} gave no batch.{advice}")
        self.length = count

    def _unpacked(self, item: Any, label: str) -> Batch:
        given = _parts(item, label)
        self._lists.check_inputs(given.X, label)
        if not (n_rows := count_rows((batch := Batch(*map(_on_host, given))).X)):
            raise ValueError(f"{label} has no rows.")
        self._lists.check_targets(given.y, n_rows, label)
        return batch


def _set_epoch(owner: Any, epoch: int, told: set[int]) -> None:
    if owner is not None and id(owner) not in told:
        told.add(id(owner))
        if callable(set_epoch := getattr(owner, "set_epoch", None)):
            set_epoch(epoch)
        for name in _PARTS:
            _set_epoch(getattr(owner, name, None), epoch, told)


def _items(batches: Any) -> Iterable[Any]:
    """Something that is only indexed, as in Keras, may not raise IndexError at its end."""
    indexed = isinstance(batches, Sized) and not isinstance(batches, Iterable)
    return map(batches.__getitem__, range(len(batches))) if indexed else batches


def _length(batches: Any) -> int | None:
    try:
        return len(batches) if isinstance(batches, Sized) else None
    except TypeError:  # A DataLoader over a dataset that has none.
        return None


def _parts(item: Any, label: str) -> Batch:
    parts = item if isinstance(item, tuple | list) else [item]
    if not 1 <= len(parts) <= 3 or any(getattr(x, "ndim", 1) > 1 for x in parts[2:]):
        shapes = [list(getattr(x, "shape", ())) or type(x).__name__ for x in parts]
        raise ValueError(f"{label} has {len(parts)} parts, {shortened(shapes, 100)}. {BATCH_FORM}")
    return Batch(*parts)


def count_rows(X: Any) -> int:
    if type(X) is dict:
        return count_rows(next(iter(X.values()), ()))
    return int(X.shape[0] if getattr(X, "shape", ()) else len(X) if isinstance(X, Sized) else 1)


def _on_host(data: Any) -> Any:
    """Copy a part of a batch, since a loader may fill the same memory again."""
    if is_dict(data):
        return {name: _on_host(member) for name, member in data.items()}
    if hasattr(data, "detach"):  # A tensor of PyTorch's, which may be on a GPU or need a gradient.
        data = data.detach().cpu().numpy()
    if isinstance(data, tuple | list):
        return [_on_host(member) for member in data]
    return data.compute() if is_dask(data) else copy.deepcopy(data)
