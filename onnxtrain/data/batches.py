"""Order a dataset's rows, cut them into batches, and bring those to the device."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from onnxtrain.data.tables import BatchShape, Dataset, Index, Table, row_bytes, slices, types_of
from onnxtrain.graph import Array, Builder, DType
from onnxtrain.runtime import CPU, Device, DeviceValue, Session
from onnxtrain.runtime.feeds import Gathered

# The most bytes of data that are kept on a device. WebGPU promises no larger buffer.
_DEVICE_BUDGET = {"cuda": 2**31, "webgpu": 2**27}
# What Gather takes on each device. Anything else would be copied whole to the host for each batch.
_GATHERED = {
    "cuda": {"bool", "float16", "float32", "float64", "int8", "int16", "int32", "int64", "uint8"},
    "webgpu": {"float16", "float32", "int32"},
}


def input_key(name: str) -> str:
    """Name a model's input among those of a batch, where the targets keep their own names."""
    return f"input.{name}"


class Stack(NamedTuple):
    """The batches of one call into the back end."""

    shape: BatchShape
    n_steps: int
    #: How many of their rows are real. In a dataset with `counts`, each stands for its labels.
    n_rows: int
    #: The inputs, the targets, ``rows`` (how many are real) and ``share`` (each row's factor in
    #: the mean). They have a first axis of steps if the call takes several.
    feeds: dict[str, Array | Gathered | DeviceValue]


@dataclass(frozen=True, eq=False)
class Batches:
    """The batches of a dataset that is held in arrays. If it fits on a GPU, it stays there."""

    dataset: Dataset
    size: int
    shuffle: bool = True
    device: Device = CPU

    @property
    def shape(self) -> BatchShape:
        return self.dataset.shape(self.size)

    def parts(self) -> Iterator["Batches"]:
        """Yield the rows in datasets of one shape each."""
        yield self

    def order(self, rng: np.random.Generator) -> Array:
        """List the rows in the order of one epoch."""
        return self.dataset.order(rng if self.shuffle else None)

    def stacks(
        self,
        order: Array,
        steps_per_call: Callable[[BatchShape], int],
        pad: bool,
        dtype: DType,
        lazy: bool = False,
    ) -> Iterator[Stack]:
        """Load the rows in `order`. Where `steps_per_call` gives 0, batches are not stacked.

        With `pad`, a short last batch is filled with rows whose share is zero. With `lazy`, inputs
        that need no conversion may be left as `Gathered`.
        """
        whole = len(order) if pad else len(order) - len(order) % self.size
        for size, rows in ((self.size, order[:whole]), (len(order) - whole, order[whole:])):
            if len(rows):
                count = steps_per_call(shape := self.dataset.shape(size))
                for part in slices(len(rows), size * max(count, 1)):
                    n_steps, feeds = self._load(rows[part], size, count > 0, dtype, lazy)
                    yield Stack(shape, n_steps, self.dataset.only(rows[part]).n_counted, feeds)

    def _load(
        self, rows: Array, size: int, stacked: bool, dtype: DType, lazy: bool
    ) -> tuple[int, dict[str, Array | Gathered | DeviceValue]]:
        counts, share = _even_shares(len(rows), size, dtype)
        steps, filling = counts.shape if stacked else (), len(share) - len(rows)
        index = np.concatenate([rows, np.full(filling, rows[-1])]) if filling else rows
        if self.dataset.counts is not None:
            counts = np.add.reduceat(self.dataset.counts[rows], range(0, len(rows), size))
            share = ((share > 0) / np.repeat(np.maximum(counts, 1), size)).astype(dtype)
            counts = counts.astype(dtype)
        if self.dataset.sample_weight is not None:
            share = (share * self.dataset.sample_weight[index]).astype(dtype)
        feeds = {"rows": counts.reshape(steps), "share": share.reshape(*steps, size, 1)}
        if self._resident is not None:
            arrays, gather = self._resident
            values = gather.run_on_device({**arrays, "index": index.astype(np.int32)})
            return len(counts), feeds | dict(zip(arrays, values, strict=True))
        ready = self._ready if lazy else {}
        taken = self.dataset.targets.take(index) if ready else take_batch(self.dataset, index)
        feeds |= {key: x.reshape(*steps, size, *x.shape[1:]) for key, x in taken.items()}
        left = {key: Gathered(x, index.reshape(*steps, size)) for key, x in ready.items()}
        return len(counts), {**feeds, **left}

    @cached_property
    def _ready(self) -> dict[str, Array]:
        """The inputs, if all of them lie in arrays just as the model takes them."""
        if not isinstance(table := self.dataset.features, Table):
            return {}
        arrays = {name: table.columns[name] for name in table.types}
        plain = all(isinstance(x, np.ndarray) and x.flags.c_contiguous for x in arrays.values())
        fits = plain and types_of(arrays) == table.types
        return {input_key(name): x for name, x in arrays.items()} if fits else {}

    @cached_property
    def _resident(self) -> tuple[dict[str, DeviceValue], Session] | None:
        """The whole dataset on a GPU, and the graph that gathers a batch from it."""
        dataset, kind = self.dataset, self.device.kind
        if self.device.is_cpu:
            return None
        types = types_of(take_batch(dataset, slice(0, 1)))
        fits = row_bytes(types) * len(dataset.features) <= _DEVICE_BUDGET[kind]
        if not fits or any(spec.dtype.name not in _GATHERED[kind] for spec in types.values()):
            return None
        arrays = take_batch(dataset, slice(None))
        g = Builder()
        inputs = {name: g.input(name, array.dtype, array.shape) for name, array in arrays.items()}
        index, g.in_range = g.input("index", np.int32, ["rows"]), True
        outputs = {f"batch.{name}": g.Gather(value, index) for name, value in inputs.items()}
        gather = Session.compile(g, {**inputs, "index": index}, outputs, self.device)
        return {name: self.device.upload(array) for name, array in arrays.items()}, gather


def take_batch(dataset: Dataset, index: Index) -> dict[str, Array]:
    features = dataset.features.take(index)
    return {input_key(name): x for name, x in features.items()} | dataset.targets.take(index)


@functools.lru_cache(maxsize=8)
def _even_shares(n_rows: int, batch_size: int, dtype: DType) -> tuple[Array, Array]:
    """Count the real rows in each batch, and give each row its factor in its batch's mean."""
    counts = np.minimum(n_rows - np.arange(0, n_rows, batch_size), batch_size).astype(dtype)
    share = np.repeat(1 / counts, batch_size)
    share[n_rows:] = 0
    return counts, share
