"""Compute a tensor of a file for batches of any size, with their rows first."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Arrays, Builder, Shape, Tensors, Value, control
from onnxtrain.graph.rows import Mixing, RowAxis
from onnxtrain.graph.values import is_known
from onnxtrain.model.network import TrainMode
from onnxtrain.model.onnx.inputs.reshapes import free_reshapes
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.train_mode import MODAL

Method: TypeAlias = Literal["plain", "reshaped", "chunked"]


@dataclass(frozen=True)
class Batching:
    """Computes a model's tensor `scores` for a batch of any size, with the rows first throughout.

    "plain" runs the graph as it is. "reshaped" first replaces the batch size `size` that was
    baked into its Reshape nodes. "chunked" runs it on `size` rows at a time, and suits any graph.
    """

    model: PreparedModel
    scores: str
    method: Method
    size: int
    #: The shape of one row's scores, for the rows that it was tried on.
    row_shape: tuple[int, ...] = ()
    #: Whether the model joins the rows and a neighbouring axis into one.
    flattened: bool = False
    #: How many axes of `row_shape` lie ahead of the rows in the file.
    axis: int = 0
    #: Where the file lets the rows of a batch affect each other, if it does.
    mixing: Mixing | None = None
    #: Whether the file gives one result for several rows, and so is run on one at a time.
    pools: bool = False
    #: The axis of the file's scores that holds the rows, if that is on record.
    file_axis: int | None = None
    #: The shapes of the rows that it was tried on, if those are on record.
    tried_on: tuple[Shape, ...] = ()
    #: Whether the tensor is one number for the whole batch, as a loss is. Each row then gets it.
    shared: bool = False

    @property
    def group(self) -> int:
        """The number of which a batch's size must be a multiple."""
        return self.size if self.mixing and self.method == "chunked" else 1

    def axis_of(self, axis: int) -> int | None:
        """Find where an axis of the file's scores goes. Return None if it holds the rows."""
        if self.flattened and len(self.row_shape) == 1:
            return None if self.method == "plain" else -1
        rank = len(self.model.tensor(self.scores).shape or ()) or len(self.row_shape) + 1
        rows = max(self.axis - self.flattened, 0)
        if (place := axis % rank) == rows:
            return None
        if place < rows:
            return place + 1
        return place - rank if self.flattened or len(self.row_shape) == 1 else axis

    def forward(
        self, g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None
    ) -> Value:
        if self.method == "chunked":
            return self._chunked(g, inputs, params, mode)
        return self.result(g, inputs, self.tensors(g, inputs, params, mode))

    def result(self, g: Builder, inputs: Tensors, tensors: Tensors) -> Value:
        return self.rows_first(g, tensors[self.scores], inputs)

    def tensors(
        self,
        g: Builder,
        inputs: Tensors,
        params: Tensors,
        mode: TrainMode | None,
        others: Sequence[str] = (),
    ) -> dict[str, Value]:
        """Build the file's tensors on the way to the scores and `others`, for one chunk if any."""
        model, hook = self.model, None
        if self.method == "reshaped":
            hook = free_reshapes(g, model.model.graph, inputs, self.size, _count_rows(g, inputs))
        moved = {n: control.move_axis(g, x, 0, model.layout.axes[n]) for n, x in inputs.items()}
        # MatMulNBits rounds its input only in predict, so the first check can try the formulas.
        rounds = model.is_quantized if params else model.rounds_activations
        kernels = rounds and all(x.constant is not None for x in params.values())
        given = {**moved, **params}
        return model.trace(g, given, mode, hook, kernels, outputs=[self.scores, *others])

    def rows_first(self, g: Builder, scores: Value, inputs: Tensors) -> Value:
        """Lay out the file's scores for `inputs` as a batch."""
        rows, as_tried = _count_rows(g, inputs), self.tried_on in ((), row_shapes(inputs))
        if self.shared:
            return g.Expand(g.reshape(scores, [1, 1]), g.sizes([rows, 1]))
        if self.flattened or scores.shape is None or scores.rank < 2:
            sizes = self._parted(g, scores, as_tried)
            scores = g.reshape(scores, [*sizes[: self.axis], rows, *sizes[self.axis :]])
        scores = control.move_axis(g, scores, self.axis, 0)
        if scores.is_sized or not all(x.is_sized for x in inputs.values()):
            return scores
        # What inference cannot tell was measured. Of other rows, only the width can be expected.
        sizes = [*self.row_shape]
        if not as_tried:
            sizes = [g.dim(scores, axis) for axis in range(1, scores.rank)]
            sizes[-1] = sizes[-1] if is_known(scores.dims[-1]) else self.row_shape[-1]
        return g.reshape(scores, [rows, *sizes])

    def _parted(self, g: Builder, scores: Value, as_tried: bool) -> list[int | Value]:
        """Give the sizes of a row of the file's scores, with -1 for one joined with the rows."""
        sizes: list[int | Value] = [*self.row_shape]
        if not self.flattened:
            if as_tried or len(sizes) == 1:
                return sizes
            return [g.dim(scores, axis) for axis in range(len(sizes) + 1) if axis != self.axis]
        if as_tried or scores.shape is None or (at := self.file_axis) is None:
            sizes[max(self.axis - 1, 0)] = -1
            return sizes
        own = [g.dim(scores, axis) for axis in range(scores.rank)]
        behind = [] if scores.dims[at + 1 :] == (1,) else own[at + 1 :]
        return [*own[:at], -1, *sizes[at + 1 : len(sizes) - len(behind)], *behind]

    def _chunked(
        self, g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None
    ) -> Value:
        if mode is not None and self.model.op_types & MODAL:
            raise UnsupportedModelError(
                f"train_mode=True needs whole batches, but the model takes only {self.size} rows "
                "at a time. Export it with a dynamic batch axis."
            )
        rows = g.sizes([_count_rows(g, inputs)])
        n_chunks = (rows + (self.size - 1)) / self.size
        # Rows repeat to fill the last chunk.
        index = g.Mod(g.Range(0, g.reshape(n_chunks * self.size, []), 1), rows)
        chunks = [g.Gather(x, g.reshape(index, [n_chunks, self.size])) for x in inputs.values()]

        def one_chunk(*parts: Value) -> list[Value]:
            chunk = dict(zip(inputs, parts, strict=True))
            return [self.rows_first(g, self.tensors(g, chunk, params, None)[self.scores], chunk)]

        (stacked,) = control.scan(g, [], chunks, one_chunk)
        trailing = [g.dim(stacked, axis) for axis in range(2, stacked.rank)]
        return g.Slice(g.reshape(stacked, [n_chunks * self.size, *trailing]), [0], rows, [0])

    def laid_out(self, shape: tuple[int, ...], n_rows: int, rows: RowAxis | None) -> Self:
        """Describe scores that the file gives this `shape` for `n_rows`, with them on `rows`."""
        shape = shape or (1,)
        if rows is None or rows.axis >= len(shape) or shape[rows.axis] % (n_rows * rows.outer):
            # The operators do not tell, so the sizes must.
            declared = self.model.tensor(self.scores).shape or ()
            exact = [axis for axis, size in enumerate(shape) if size == n_rows]
            exact.sort(key=lambda axis: declared[axis : axis + 1] != (n_rows,))
            exact = exact if n_rows > 1 else [axis for axis in exact if axis < 2]
            rows = RowAxis(exact[0] if exact and (n_rows > 1 or len(shape) > 2) else 0)
        if shape[rows.axis] % n_rows:
            raise UnsupportedModelError(
                f"For {n_rows} rows, {self.scores!r} has shape {list(shape)}: no axis holds the "
                "rows. Name a tensor that has them with output=."
            )
        inner = shape[rows.axis] // (n_rows * rows.outer)
        ahead = [*shape[: rows.axis], *[rows.outer] * (rows.outer > 1)]
        behind = [*[inner] * (inner > 1), *shape[rows.axis + 1 :]]
        if flattened := shape[rows.axis] != n_rows:
            behind = behind[:-1] if shape[rows.axis + 1 :] == (1,) else behind
        row_shape = (*ahead, *behind) or (1,)
        return replace(
            self, row_shape=row_shape, flattened=flattened, axis=len(ahead), file_axis=rows.axis
        )

    def by_row(self, result: Array) -> Array:
        """Give a matrix with a row for each row, from the file's tensor for some rows."""
        ahead, behind = map(math.prod, np.split(self.row_shape, [self.axis]))
        rows = result.reshape(ahead, -1, behind).swapaxes(0, 1)
        return rows.reshape(len(rows), -1)

    def save(self) -> dict[str, Any]:
        fields = {name: value for name, value in vars(self).items() if name != "model"}
        return fields | {"mixing": self.mixing and vars(self.mixing)}

    @classmethod
    def load(cls, model: PreparedModel, saved: dict[str, Any]) -> Self:
        mixing = saved.get("mixing")
        return cls(model, **{**saved, "mixing": mixing and Mixing(**mixing)})


def row_shapes(inputs: Tensors | Arrays) -> tuple[Shape, ...]:
    return tuple((inputs[name].shape or ())[1:] for name in sorted(inputs))


def _count_rows(g: Builder, inputs: Tensors) -> int | Value:
    return g.dim(next(iter(inputs.values())), 0)
