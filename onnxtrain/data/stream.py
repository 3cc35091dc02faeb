"""Batches that a loader makes, whose shapes may differ."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass

from onnxtrain.data.batches import Batches
from onnxtrain.data.loaders import Batch, Loader
from onnxtrain.data.tables import BatchShape, Dataset


@dataclass(frozen=True, eq=False)
class Stream:
    """A loader's batches, each checked and encoded as it comes."""

    loader: Loader
    encode: Callable[[Batch], Dataset]
    #: The first batches, which stand for all where rows must be read at will.
    sample: Batches

    @property
    def shape(self) -> BatchShape:
        """The shape of the first batch."""
        return self.sample.shape

    def parts(self, epoch: int = 0) -> Iterator[Batches]:
        """Read the loader for an epoch, and yield each batch as a dataset of its own."""
        for number, batch in enumerate(self.loader.read(epoch)):
            try:
                data = self.encode(batch)
            except ValueError as error:
                raise ValueError(f"In batch {number} of {self.loader.name}: {error}") from None
            yield Batches(data, len(data), shuffle=False)
