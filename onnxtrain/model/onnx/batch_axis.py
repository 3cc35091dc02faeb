"""Make a model take batches with their rows first, and check that it computes as the file does."""

import contextlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal, Self, TypeAlias

import numpy as np

from onnxtrain.data.tables import BatchShape, RowType, types_of
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Arrays, Builder, Tensors, Value, control
from onnxtrain.graph.rows import COUNTS, Mixing, RowAxis, Traced, track_rows
from onnxtrain.graph.schemas import RANDOM
from onnxtrain.model.network import TrainMode
from onnxtrain.model.onnx.original import Observed, Original, count_rows
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.reshapes import free_reshapes
from onnxtrain.model.onnx.train_mode import MODAL
from onnxtrain.runtime import Session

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

    @property
    def group(self) -> int:
        """The number of which a batch's size must be a multiple."""
        fixed = self.method == "chunked" and self.mixing is not None and self.mixing.known
        return self.size if fixed else 1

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
        scores = self.tensors(g, inputs, params, mode)[self.scores]
        return self._rows_first(g, scores, _count_rows(g, inputs))

    def tensors(
        self, g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None
    ) -> dict[str, Value]:
        """Build the file's tensors on the way to the scores. If "chunked", for one chunk."""
        model, hook = self.model, None
        if self.method == "reshaped":
            hook = free_reshapes(g, model.model.graph, inputs, self.size, _count_rows(g, inputs))
        moved = {n: control.move_axis(g, x, 0, model.layout.axes[n]) for n, x in inputs.items()}
        return model.trace(g, {**moved, **params}, mode, hook, outputs=[self.scores])

    def _rows_first(self, g: Builder, scores: Value, rows: int | Value) -> Value:
        dims: list[Any] = list(self.row_shape)
        if self.flattened:
            dims[max(self.axis - 1, 0)] = -1
        dims.insert(self.axis, rows)
        if self.flattened or scores.shape is None or scores.rank < 2:
            scores = g.reshape(scores, dims)
        scores = control.move_axis(g, scores, self.axis, 0)
        unknown = isinstance(rows, int) and scores.static_shape is None
        return g.reshape(scores, [rows, *self.row_shape]) if unknown else scores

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
            tensors = self.tensors(g, dict(zip(inputs, parts, strict=True)), params, None)
            return [self._rows_first(g, tensors[self.scores], self.size)]

        (stacked,) = control.scan(g, [], chunks, one_chunk)
        trailing = [g.dim(stacked, axis) for axis in range(2, stacked.rank)]
        return g.Slice(g.reshape(stacked, [n_chunks * self.size, *trailing]), [0], rows, [0])

    def laid_out(self, shape: tuple[int, ...], n_rows: int, rows: RowAxis | None) -> Self:
        """Describe scores that the file gives this `shape` for `n_rows`, with them on `rows`."""
        shape = shape or (1,)
        if rows is None or rows.axis >= len(shape) or shape[rows.axis] % (n_rows * rows.outer):
            # The operators do not tell, so the sizes must.
            exact = [axis for axis, size in enumerate(shape[:2]) if size == n_rows]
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
        return replace(self, row_shape=row_shape, flattened=flattened, axis=len(ahead))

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


def _count_rows(g: Builder, inputs: Tensors) -> int | Value:
    return g.dim(next(iter(inputs.values())), 0)


def find_batching(model: PreparedModel, scores: str, sample: Arrays) -> tuple[Batching, Array]:
    """Find the simplest `Batching` that computes what the file does, and its result on `sample`.

    The operators must show that it does, and the values on `sample` must agree.
    """
    witness = _witness(model, scores)
    seen = Original(model, witness).observe(sample)
    known_axis, problem = None, ""
    methods: list[Method] = ["plain", "reshaped", "chunked"] if seen.size else ["plain"]
    for method in methods:
        try:
            trial = _Trial(Batching(model, witness, method, seen.size or 1), sample, seen)
            known_axis = known_axis or trial.axis
            if trial.mixing and seen.size and method != "chunked":
                continue  # With more rows in a batch than the file takes, it is another function.
            candidate, values = trial.check(trial.axis or known_axis)
            break
        except (ValueError, UnsupportedModelError) as error:
            problem = str(error).rstrip(".")
    else:
        raise UnsupportedModelError(f"The model could not be prepared for training: {problem}.")
    if candidate.mixing and (name := model.fixed_beside_free()):
        raise UnsupportedModelError(
            f"The model's input {name!r} has no axis for the rows that the others have. Give its "
            f"value with constant_inputs={{{name!r}: ...}}."
        )
    if witness != scores:
        width = int(model.tensor(scores).dims[-1])
        candidate = replace(candidate, scores=scores, row_shape=(width,), flattened=False, axis=0)
    return candidate, values


def trace_mixing(batching: Batching, types: Mapping[str, RowType]) -> Mixing | None:
    """Find where the file itself mixes rows, from its operators alone."""
    if batching.model.declared_batch or batching.size > 1:
        counts = [batching.size] if batching.method == "chunked" else COUNTS
    else:
        batching, counts = replace(batching, method="plain"), COUNTS

    def trace(n_rows: int) -> Traced:
        inputs, _ = BatchShape(n_rows, types).declare(g := Builder())
        return dict.fromkeys(inputs.values(), 0), [
            batching.tensors(g, inputs, {}, None)[batching.scores]
        ]

    with contextlib.suppress(ValueError):
        if counts != [1]:
            rows = track_rows(trace, counts)
            return rows.mixing(*rows.outputs)
    return None


def measure(model: PreparedModel, tensor: str, sample: Arrays) -> Batching:
    """Find only the shape of a tensor's rows, and the axis that holds them."""
    seen, rows = Original(model, tensor).observe(sample), None
    batching = Batching(model, tensor, "reshaped" if seen.size else "plain", seen.size or 1)
    if seen.axis is not None:
        rows = RowAxis(seen.axis)
    elif any(model.layout.axes.values()):
        with contextlib.suppress(ValueError):
            rows = _Trial(batching, sample, seen).axis
    return batching.laid_out(seen.results[0].shape, seen.size or count_rows(sample), rows)


def _witness(model: PreparedModel, scores: str) -> str:
    """Name the tensor to compare: `scores`, or the output of a linear node that they lie in."""
    nodes = model.original.graph.node
    if scores in model.inputs or any(scores in node.output for node in nodes):
        return scores
    owners = {slot.owner for slot in model.slots.values()}
    changed = [n for n in nodes if owners & set(n.input if n.op_type == "Add" else n.output)]
    return str(changed[-1].output[-1])


class _Trial:
    """One way to run a model on batches, as its operators and a sample show it."""

    def __init__(self, batching: Batching, sample: Arrays, seen: Observed) -> None:
        self._batching, self._sample, self._seen = batching, sample, seen
        self._traces: dict[int, tuple[Builder, Tensors, Value]] = {}
        self.axis, self.mixing = None, None
        if batching.method != "chunked" or batching.size > 1:
            self.axis, self.mixing = self._track()

    def _trace(self, n_rows: int) -> tuple[Builder, Tensors, Value]:
        if n_rows not in self._traces:
            inputs, _ = BatchShape(n_rows, types_of(self._sample)).declare(g := Builder())
            tensors = self._batching.tensors(g, inputs, {}, None)
            self._traces[n_rows] = g, inputs, tensors[self._batching.scores]
        return self._traces[n_rows]

    def _track(self) -> tuple[RowAxis | None, Mixing | None]:
        def trace(n_rows: int) -> Traced:
            _, inputs, scores = self._trace(n_rows)
            return dict.fromkeys(inputs.values(), 0), [scores]

        def follow(counts: Sequence[int]) -> tuple[RowAxis | None, Mixing | None]:
            rows = track_rows(trace, counts)
            return rows.axis(*rows.outputs), rows.mixing(*rows.outputs)

        batching, own = self._batching, [count_rows(self._sample)]
        if self._seen.size:
            return follow([batching.size] if batching.method == "chunked" else COUNTS)
        try:
            return follow(COUNTS if batching.model.reads_shapes else own)
        except ValueError:  # It takes only so many rows, as when a table is cut to the batch.
            axis, mixing = follow(own)
            return axis, mixing or Mixing("a node that limits their number")

    def check(self, axis: RowAxis | None) -> tuple[Batching, Array]:
        """Complete the batching, and run it. Raise ValueError if it differs from the file."""
        seen, model, n_rows = self._seen, self._batching.model, count_rows(self._sample)
        if seen.axis is not None and (axis is None or axis.axis != seen.axis):
            axis = RowAxis(seen.axis)
        batching = self._batching.laid_out(seen.results[0].shape, seen.size or n_rows, axis)
        expected = np.concatenate([batching.by_row(result) for result in seen.results])
        mixing, pair = self.mixing, expected[n_rows:]
        if not (seen.size or mixing or model.is_quantized or _agree(model, pair, expected[:2])):
            mixing = Mixing(f"a node ahead of {batching.scores!r}")

        if batching.method == "chunked":
            inputs, _ = BatchShape(n_rows, types_of(self._sample)).declare(g := Builder())
            scores = batching.forward(g, inputs, {}, None)
        else:
            g, inputs, scores = self._trace(n_rows)  # type: ignore[assignment]
            scores = batching._rows_first(g, scores, n_rows)
        if scores.dims[0] != n_rows:
            raise ValueError(f"{batching.scores!r} does not have a row for each row of the input")
        session = Session.compile(g, inputs, {"onnxtrain.scores": scores}, optimize=False)
        actual = np.asarray(session.run(self._sample)[0])
        if not _agree(model, actual.reshape(expected[:n_rows].shape), expected[:n_rows]):
            raise ValueError(f"it gives other values for {batching.scores!r} than the file does")
        return replace(batching, mixing=mixing, pools=seen.pools), actual


def _agree(model: PreparedModel, actual: Array, expected: Array) -> bool:
    if model.op_types & (RANDOM - {"Dropout"}):
        return True
    known = np.isfinite(expected)
    expected = np.where(known, expected, 0).astype(np.float64)
    error = np.abs(np.where(known, actual, 0) - expected).max()
    scale = np.abs(expected).max()
    if model.is_quantized or model.has_halves:
        return bool(error <= 0.05 * scale)
    # An untrained model's rows differ so little that mixing them up would pass a plain tolerance.
    spread = np.ptp(expected, axis=0).max()
    return bool(error <= min(1e-3 * scale, 0.01 * spread) + 2e-5 * scale + 1e-7)
