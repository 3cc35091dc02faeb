"""A table's arrays while it trains, and the rows of them that one step reads and writes."""

import math
from dataclasses import dataclass

import numpy as np
from scipy.sparse import csc_array, csr_array

from onnxtrain.data.sparse import Csr
from onnxtrain.graph import Array
from onnxtrain.training.sparse.graphs import gradient_key, read_key
from onnxtrain.training.step import weight_key


@dataclass
class Part:
    """The entries of one batch, as a matrix with a column for each of the table's `rows`."""

    #: None stands for all of them.
    rows: Array | None
    #: The data, the indices and the row pointers.
    entries: tuple[Array, Array, Array]
    shape: tuple[int, int]


class TableState:
    """A table's weights and memory, and any other arrays that have a value for each of its rows.

    All have the rows first, under the keys by which the graphs know them. The graphs take a table
    of one column as a vector, which is several times as fast to index.
    """

    def __init__(self, name: str, state: dict[str, Array], extras: dict[str, Array]) -> None:
        self.state, self.weights = state, state[weight_key(name)]
        self._keys = weight_key(name), read_key(name), gradient_key(name)
        flat = self.weights.shape[1] == 1
        self._arrays = {key: x[:, 0] if flat else x for key, x in (state | extras).items()}
        self._scratch = np.empty(len(self.weights), np.intp)

    def parts(self, matrix: Csr, n_steps: int, whole: bool) -> list[Part]:
        """Cut a selection into equal batches. Unless `whole`, each has only the rows it reads."""
        size, indices, parts = matrix.shape[0] // n_steps, np.asarray(matrix.indices, np.intp), []
        pointers = np.asarray(matrix.indptr, np.intp)
        for start in range(0, matrix.shape[0], size):
            edges = pointers[start : start + size + 1]
            span = slice(edges[0], edges[-1])
            rows, places = (None, indices[span]) if whole else self._distinct(indices[span])
            shape = size, len(self.weights if rows is None else rows)
            parts.append(Part(rows, (matrix.data[span], places, edges - edges[0]), shape))
        return parts

    def _distinct(self, indices: Array) -> tuple[Array, Array]:
        """List each index once, and find each one's place in that list. This does not sort."""
        scratch, numbers = self._scratch, np.arange(len(indices))
        scratch[indices] = numbers
        rows = indices.compress(scratch.take(indices) == numbers)
        scratch[rows] = numbers[: len(rows)]
        return rows, scratch.take(indices)

    def gather(self, part: Part, tensors: dict[str, Array]) -> None:
        for key, array in self._arrays.items():
            tensors[key] = array if part.rows is None else array.take(part.rows, axis=0)

    def read(self, part: Part, tensors: dict[str, Array], shape: tuple[int, ...]) -> None:
        """Compute what the batch reads from the gathered rows."""
        weight, read, _ = self._keys
        tensors[read] = (csr_array(part.entries, part.shape) @ tensors[weight]).reshape(shape)

    def spread_gradient(self, part: Part, tensors: dict[str, Array]) -> None:
        """Turn the gradient of what was read into that of the rows."""
        (weight, _, key), transposed = self._keys, csc_array(part.entries, part.shape[::-1])
        tensors[key] = transposed @ tensors[key].reshape(-1, *tensors[weight].shape[1:])

    def scatter(self, part: Part, tensors: dict[str, Array]) -> None:
        for key, array in self.state.items():
            if part.rows is None:
                self._arrays[key][...] = tensors[key]
            else:
                _as_items(array)[part.rows] = _as_items(tensors[key])


def _as_items(array: Array) -> Array:
    """View each row as one item, which NumPy assigns twice as fast."""
    return array.reshape(-1).view(f"V{array.itemsize * math.prod(array.shape[1:])}")
