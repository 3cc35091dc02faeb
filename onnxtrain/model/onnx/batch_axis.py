"""Make a model take any number of rows, and check that it then computes what the file does."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, Literal

import numpy as np
import onnx
import onnx_ir as ir

from onnxtrain.data.tables import BatchShape, Rows, spread, types_of
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Arrays, Builder, Tensors, Value, control
from onnxtrain.graph.importer.trace import Hook
from onnxtrain.graph.schemas import RANDOM
from onnxtrain.model.network import TrainMode
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.train_mode import MODAL
from onnxtrain.runtime import ExecutionError, Session


@dataclass(frozen=True)
class Batching:
    """Computes a model's tensor `scores` for a batch of any size.

    "plain" runs the graph as it is. "reshaped" first replaces the batch size `size` that was
    baked into its Reshape nodes. "chunked" runs it on `size` rows at a time, and suits any graph.
    """

    model: PreparedModel
    scores: str
    method: Literal["plain", "reshaped", "chunked"]
    size: int
    #: The shape of one row's scores, for the rows that it was tried on.
    row_shape: tuple[int, ...]
    #: Whether the model joins the rows and the next axis into one.
    flattened: bool = False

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
        """Build all tensors on the way to the scores, unless the method is "chunked"."""
        hook = (
            _free_reshapes(g, self.model, self.size, inputs) if self.method == "reshaped" else None
        )
        return self.model.trace(g, {**inputs, **params}, mode, hook, outputs=[self.scores])

    def _rows_first(self, g: Builder, scores: Value, rows: int | Value) -> Value:
        if self.flattened:
            scores = g.reshape(scores, [rows, -1, *self.row_shape[1:]])
        unknown = scores.shape is None or (isinstance(rows, int) and scores.static_shape is None)
        return g.reshape(scores, [rows, *self.row_shape]) if unknown or scores.rank < 2 else scores

    def _chunked(
        self, g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None
    ) -> Value:
        if mode is not None and self.model.op_types & MODAL:
            raise UnsupportedModelError(
                f"train_mode=True needs whole batches, but the model takes only {self.size} rows "
                "at a time. Export it with a dynamic first axis."
            )
        rows = g.sizes([_count_rows(g, inputs)])
        n_chunks = (rows + (self.size - 1)) / self.size
        # Rows repeat to fill the last chunk.
        index = g.Mod(g.Range(0, g.reshape(n_chunks * self.size, []), 1), rows)
        chunks = [g.Gather(x, g.reshape(index, [n_chunks, self.size])) for x in inputs.values()]

        def one_chunk(*parts: Value) -> list[Value]:
            given = {**dict(zip(inputs, parts, strict=True)), **params}
            scores = self.model.trace(g, given, outputs=[self.scores])[self.scores]
            return [self._rows_first(g, scores, self.size)]

        (stacked,) = control.scan(g, [], chunks, one_chunk)
        trailing = [g.dim(stacked, axis) for axis in range(2, stacked.rank)]
        return g.Slice(g.reshape(stacked, [n_chunks * self.size, *trailing]), [0], rows, [0])


def _count_rows(g: Builder, inputs: Tensors) -> int | Value:
    return g.dim(next(iter(inputs.values())), 0)


def _free_reshapes(g: Builder, model: PreparedModel, size: int, inputs: Tensors) -> Hook:
    """Guess which of a Reshape's sizes is the batch. `find_batching` checks the guess."""
    rows = _count_rows(g, inputs)
    from_data = set(model.inputs)
    for node in model.model.graph:
        if any(value and value.name in from_data for value in node.inputs):
            from_data.update(value.name or "" for value in node.outputs)

    def hook(node: ir.Node, values: list[Value], attributes: dict[str, Any]) -> list[Value] | None:
        if node.op_type != "Reshape" or (request := values[1].constant) is None or not request.size:
            return None
        if getattr(node.inputs[0], "name", None) not in from_data or values[0].constant is not None:
            return None
        dims: list[Any] = request.tolist()
        if size in dims and (-1 not in dims or dims[0] == size):
            dims[dims.index(size)] = rows
        elif -1 not in dims:
            dims[0] = -1
        return [g.reshape(values[0], dims)]

    return hook


def run_original(model: PreparedModel, tensor: str, sample: Arrays) -> tuple[list[Array], int]:
    """Compute a tensor of the file on chunks of `sample`. Also return the size that it takes."""
    # Protobuf merges concatenated messages, so this adds an output without copying the model.
    extra = onnx.ModelProto(graph=onnx.GraphProto(output=[onnx.ValueInfoProto(name=tensor)]))
    listed = any(output.name == tensor for output in model.original.graph.output)
    content = model.original.SerializeToString() + (b"" if listed else extra.SerializeToString())
    session = Session(content, optimize=False)
    n_rows = len(next(iter(sample.values())))
    typed, errors = {k: x.astype(model.declared[k].dtype) for k, x in sample.items()}, []
    for size in _batch_sizes(model, n_rows):
        chunks = np.resize(np.arange(n_rows), (-(-n_rows // size), size))
        try:
            feeds = ({name: x[rows] for name, x in typed.items()} for rows in chunks)
            return [session.run(each, [tensor])[0] for each in feeds], size
        except ExecutionError as error:
            errors.append(error)
    raise errors[0]


def _batch_sizes(model: PreparedModel, n_rows: int) -> Iterator[int]:
    if model.declared_batch:
        yield model.declared_batch
        return
    if "DynamicQuantizeLinear" in model.op_types:  # Its scale depends on the whole batch.
        yield n_rows
    yield 1
    reshapes = (value.made_by("Reshape") for value in model.tensors.values())
    requests = (op.inputs[1].constant for op in reshapes if op)
    yield from sorted(
        {int(r[0]) for r in requests if r is not None and r.size and 1 < r[0] <= 4096}
    )


def find_batching(model: PreparedModel, scores: str, sample: Arrays) -> Batching:
    """Find the simplest `Batching` that gives, on `sample`, what the file gives row by row."""
    n_rows = len(next(iter(sample.values())))
    witness = _witness(model, scores)
    chunks, size = run_original(model, witness, sample)
    shape = np.shape(chunks[0])
    if size > 1 and (not shape or shape[0] % size):
        raise UnsupportedModelError(
            f"For {size} rows, {witness!r} has shape {list(shape)}: its first axis is not the rows."
        )
    expected = np.concatenate([np.reshape(chunk, (size, -1)) for chunk in chunks])[:n_rows]
    leading, *rest = shape or (size,)
    if flattened := leading != size:
        rest = [leading // size, *([] if rest == [1] else rest)]
    candidate = Batching(model, witness, "plain", size, tuple(rest) or (1,), flattened)
    for method in ("plain", "reshaped", "chunked"):
        candidate = replace(candidate, method=method)
        try:
            actual = _run_prepared(candidate, sample)
            if _agree(model, actual.reshape(expected.shape), expected):
                break
            problem = f"it gives other values for {witness!r} than the file does"
        except (ValueError, UnsupportedModelError) as error:
            problem = str(error)
    else:
        raise UnsupportedModelError(f"The model could not be prepared for training: {problem}.")
    if witness == scores:
        return candidate
    width = model.tensor(scores).dims[-1]
    return Batching(model, scores, candidate.method, size, (int(width),))


def _witness(model: PreparedModel, scores: str) -> str:
    """Name the tensor to compare: `scores`, or the output of a linear node that they lie in."""
    nodes = model.original.graph.node
    if scores in model.inputs or any(scores in node.output for node in nodes):
        return scores
    owners = {slot.owner for slot in model.slots.values()}
    changed = [n for n in nodes if owners & set(n.input if n.op_type == "Add" else n.output)]
    return str(changed[-1].output[-1])


def _run_prepared(batching: Batching, sample: Arrays) -> Array:
    g = Builder()
    inputs, _ = BatchShape(len(next(iter(sample.values()))), types_of(sample)).declare(g)
    scores = batching.forward(g, inputs, {}, None)
    if scores.dims[0] != len(next(iter(sample.values()))):
        raise ValueError(f"{batching.scores!r} does not have a row for each row of the input")
    session = Session.compile(g, inputs, {"onnxtrain.scores": scores}, optimize=False)
    return np.asarray(session.run(sample)[0])


def _agree(model: PreparedModel, actual: Array, expected: Array) -> bool:
    if _is_stochastic(model):
        return True
    coarse = any(array.dtype.itemsize == 2 for array in model.arrays.values()) or any(
        "Quantize" in op_type for op_type in model.op_types
    )
    known = np.isfinite(expected)
    expected = np.where(known, expected, 0).astype(np.float64)
    error = np.abs(np.where(known, actual, 0) - expected).max()
    scale = np.abs(expected).max()
    if coarse:
        return bool(error <= 0.05 * scale)
    # An untrained model's rows differ so little that mixing them up would pass a plain tolerance.
    spread = np.ptp(expected, axis=0).max()
    return bool(error <= min(1e-3 * scale, 0.01 * spread) + 2e-5 * scale + 1e-7)


def _is_stochastic(model: PreparedModel) -> bool:
    """Tell whether the file draws random numbers, or was exported in training mode."""

    def is_training(node: ir.Node) -> bool:
        if node.op_type == "Dropout":
            flag = node.inputs[2] if len(node.inputs) > 2 else None
            tensor = ir.convenience.get_const_tensor(flag) if flag else None
            return tensor is not None and bool(tensor.numpy())
        return node.op_type in RANDOM or (
            node.op_type == "BatchNormalization" and len(node.outputs) > 1
        )

    return any(is_training(node) for node in model.model.graph.all_nodes())


def sample_for(model: PreparedModel, rows: Rows) -> dict[str, Array]:
    """Pick five rows to try a model on, or seven if five is its own batch size."""
    return rows.take(np.resize(spread(len(rows), 5), 5 if model.declared_batch != 5 else 7))
