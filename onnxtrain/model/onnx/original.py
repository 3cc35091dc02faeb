"""Run the user's file on plain onnxruntime, to see what it computes."""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from onnxtrain.data.tables import Rows, spread
from onnxtrain.graph import Array, Arrays, Builder, ops_behind
from onnxtrain.graph.importer.domains import quantized
from onnxtrain.graph.values import values_after
from onnxtrain.model.onnx.inputs.pasts import past_sizes
from onnxtrain.model.onnx.inputs.trials import likely_lengths
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.train_mode import leave_training_mode
from onnxtrain.runtime import ExecutionError, Session
from onnxtrain.runtime.cost import size_of

# The most elements in a tensor of one row whose free sizes are made up.
_LARGEST = 2**23


@dataclass(frozen=True)
class Observed:
    """A tensor of the file, for a sample of rows."""

    #: The number of rows that the file takes at a time, or None if it takes any.
    size: int | None
    #: The tensor for each group of `size` rows. Else for all rows, and then for the first two.
    results: list[Array]
    #: If the file takes any number of rows, the axis that grows with it.
    axis: int | None = None
    #: Whether the file takes several rows, and gives one result for all of them.
    pools: bool = False


class Original:
    """Computes one tensor of the file, in inference mode."""

    def __init__(self, model: PreparedModel, tensor: str) -> None:
        self._model, self._tensor, proto = model, tensor, model.skeleton.taking_weights()
        leave_training_mode(proto, model.constants)
        if all(output.name != tensor for output in proto.graph.output):
            proto.graph.output.add(name=tensor)
        self._session = Session(proto.SerializeToString(), optimize=False)

    def run(self, sample: Arrays, rows: Array | slice) -> Array:
        model = self._model
        feeds = {
            name: np.moveaxis(x[rows], 0, model.layout.axes[name]).astype(model.dtypes[name], "C")
            for name, x in sample.items()
        }
        n_rows = len(next(iter(sample.values()))[rows])
        for name, shape in model.pasts.items():
            feeds[name] = np.zeros(past_sizes(shape, n_rows), model.dtypes[name])
        feeds |= {**model.constants, **model.skeleton.weights}
        # A copy, since the result itself would keep all the session's memory.
        return np.array(self._session.run(feeds, [self._tensor])[0])

    def observe(self, sample: Arrays) -> Observed:
        """Run on all rows at once if the file can, and else on as many as it takes."""
        n_rows, errors, pools = count_rows(sample), [], False
        if not self._model.declared_batch:
            try:
                whole, pair = (self.run(sample, slice(count)) for count in (n_rows, 2))
                if (axis := _growing_axis(whole, pair, n_rows)) is not None:
                    return Observed(None, [whole, pair], axis)
                pools = True
            except ExecutionError:
                pass  # A size may be baked in.
        for size in self._batch_sizes():
            try:
                groups = np.resize(np.arange(n_rows), (math.ceil(n_rows / size), size))
                return Observed(size, [self.run(sample, rows) for rows in groups], pools=pools)
            except ExecutionError as error:
                errors.append(error)
        raise errors[0]

    def _batch_sizes(self) -> Iterator[int]:
        yield self._model.declared_batch or 1
        if not self._model.declared_batch:
            reshapes = (value.made_by("Reshape") for value in self._model.tensors.values())
            requests = (op.inputs[1].constant for op in reshapes if op)
            depth = 1 + max(self._model.layout.axes.values())
            baked = {int(n) for r in requests if r is not None for n in r[:depth] if 1 < n <= 4096}
            # A size may also be baked in as part of a product.
            yield from dict.fromkeys([*sorted(baked), *range(2, 9)] if baked or depth > 1 else [])


def _growing_axis(whole: Array, pair: Array, n_rows: int) -> int | None:
    if whole.ndim != pair.ndim:
        return None
    axes = [axis for axis in range(whole.ndim) if whole.shape[axis] != pair.shape[axis]]
    in_step = [axis for axis in axes if whole.shape[axis] * 2 == pair.shape[axis] * n_rows]
    return axes[0] if len(axes) == 1 and in_step else None


def count_rows(sample: Arrays) -> int:
    return len(next(iter(sample.values())))


def _sample_size(model: PreparedModel) -> int:
    return 5 if model.declared_batch != 5 else 7


def sample_for(model: PreparedModel, rows: Rows, count: int = 5) -> dict[str, Array]:
    """Pick some rows to try a model on: five, or seven if five is its own batch size."""
    sample = rows.take(np.resize(spread(len(rows), count), max(count, _sample_size(model))))
    return {name: x for name, x in sample.items() if name in model.inputs}  # No partners.


def _stays_small(model: PreparedModel, length: int) -> bool:
    """Attention takes memory by the square of a length, and an image has two."""
    inputs = model.layout.declare(g := Builder(), n_rows := model.declared_batch or 1, length)
    try:
        ops = ops_behind(model.trace(g, inputs).values())
    except ValueError:
        return False
    return max(map(size_of, values_after(inputs.values(), ops))) <= _LARGEST * n_rows


def made_up_samples(model: PreparedModel) -> Iterator[dict[str, Array]]:
    """Make up rows that the file accepts, for each likely size of their free axes."""
    made = (x for x in model.tensors.values() if x.op and x.op.kind not in quantized.LOWERINGS)
    if any(x.op and not x.builder.schema(x.op.kind) for x in made):
        return  # Operators that ONNX does not define may crash on what they do not expect.
    original, rng = (
        Original(model, model.skeleton.proto.graph.output[0].name),
        np.random.default_rng(0),
    )
    free = any(isinstance(n, str) for spec in model.inputs.values() for n in spec.shape or "?")
    for length in [8, *likely_lengths(model.model.graph, model.arrays)] if free else [0]:
        shapes = {
            name: [
                length if isinstance(n, str) else n for n in ("?" if x.shape is None else x.shape)
            ]
            for name, x in model.inputs.items()
        }
        if length > 64 and not _stays_small(model, length):
            continue
        for integer in (1, 0):
            sample = {}
            for name, spec in model.inputs.items():
                shape = (_sample_size(model), *shapes[name])
                fill = {"f": rng.random(shape), "O": "a"}.get(spec.dtype.kind, integer)
                sample[name] = np.full(shape, fill, spec.dtype)
            try:
                original.observe(sample)
            except ExecutionError:
                if not free and all(spec.dtype.kind == "f" for spec in model.inputs.values()):
                    raise  # No other rows would fare better.
                continue
            yield sample
            break
