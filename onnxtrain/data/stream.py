"""Batches that a loader makes, whose shapes may differ."""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from statistics import median_high
from typing import Any, Self

import numpy as np

from onnxtrain.data.batches import Batches, Stack
from onnxtrain.data.loaders import Batch, Loader
from onnxtrain.data.sample_weights import joined_weights
from onnxtrain.data.tables import BatchShape, Dataset, Joined, Table, side_by_side
from onnxtrain.errors import located
from onnxtrain.graph import Array


@dataclass(frozen=True, eq=False)
class Stream:
    """A loader's batches, each checked and encoded as it comes."""

    loader: Loader
    encode: Callable[[Batch], Dataset]
    #: Some batches, which stand for all where rows must be read at will.
    sample: Batches
    #: The shapes of those batches.
    shapes: list[BatchShape]
    #: Whether they were drawn from a whole epoch, and are not just its beginning.
    typical: bool = False
    #: Hands on an epoch's batches, and may judge them as a whole.
    audit: Callable[[Iterator[Batches]], Iterator[Batches]] = iter

    @classmethod
    def of(
        cls, loader: Loader, encode: Callable[[Batch], Dataset], some: Mapping[int, Batch]
    ) -> Self:
        parts = list(_encoded(loader, encode, some.items()))
        return cls(loader, encode, _together(parts), [part.shape for part in parts])

    @property
    def shape(self) -> BatchShape:
        """The shape of the first batch."""
        return self.shapes[0]

    @property
    def extent(self) -> int:
        """Estimate how long the sample's dataset would be, if it had a whole epoch."""
        n_held = len(self.shapes)
        return len(self.sample.dataset) * (self.loader.length or 2 * n_held) // n_held

    def parts(self, epoch: int = 0) -> Iterator[Batches]:
        """Read the loader for an epoch, and yield each batch as a dataset of its own."""
        return self.audit(_encoded(self.loader, self.encode, enumerate(self.loader.read(epoch))))

    def mapped(self, change: Callable[[Dataset], Dataset]) -> Self:
        """Put each batch through `change`."""
        sample = [replace(part, dataset=change(part.dataset)) for part in self.sample.parts()]
        if len(sample) > 1:
            shapes = [part.shape for part in sample]
        else:
            shapes = [sample[0].dataset.shape(shape.rows) for shape in self.shapes]
        encode = self.encode
        return replace(
            self, encode=lambda b: change(encode(b)), sample=_together(sample), shapes=shapes
        )


def sample_of(batches: Any) -> Any:
    """Give the rows that can be read at will: those of arrays, or some of a loader."""
    return batches.sample if isinstance(batches, Stream) else batches


def _encoded(
    loader: Loader, encode: Callable[[Batch], Dataset], batches: Iterable[tuple[int, Batch]]
) -> Iterator[Batches]:
    for number, batch in batches:
        with located(f"In batch {number} of {loader.name}", ValueError):
            data = encode(batch)
        yield Batches(data, len(data), shuffle=False)


@dataclass(frozen=True, eq=False)
class Assorted(Batches):
    """Batches that cannot trade rows, since their shapes differ. Its own rows are their numbers."""

    members: Sequence[Batches] = field(default=())

    @property
    def shape(self) -> BatchShape:
        return self.members[0].shape

    def parts(self) -> Iterator[Batches]:
        return (self.members[number] for number in self.dataset.order())

    def stacks(self, order: Array, *arguments: Any, **options: Any) -> Iterator[Stack]:
        parts = (self.members[number] for number in order)
        stacks = (part.stacks(part.dataset.order(), *arguments, **options) for part in parts)
        return itertools.chain.from_iterable(stacks)


def _together(parts: Sequence[Batches]) -> Batches:
    if len(parts) == 1:
        return parts[0]
    datasets = [part.dataset for part in parts]
    if len({data.shape(1) for data in datasets}) > 1:
        numbers = Table.of({"number": np.arange(len(parts))})
        return Assorted(Dataset(numbers, side_by_side([])), 1, members=parts)
    weights = joined_weights([data.sample_weight for data in datasets], [*map(len, datasets)])
    targets = [data.targets for data in datasets if data.targets.types]
    features = Joined([data.features for data in datasets])
    joined = Dataset(features, Joined(targets) if targets else side_by_side([]), weights)
    if counts := [data.counts for data in datasets if data.counts is not None]:
        joined = replace(joined, counts=np.concatenate(counts))
    return Batches(joined, median_high(part.size for part in parts))
