"""Find how to run a model on batches, and check that it then computes as the file does."""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from onnxtrain.data.tables import BatchShape, types_of
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Arrays, Builder, Tensors, Value
from onnxtrain.graph.rows import COUNTS, Mixing, RowAxis, Traced, track_rows
from onnxtrain.graph.schemas import RANDOM
from onnxtrain.model.onnx.batching import Batching, Method, row_shapes
from onnxtrain.model.onnx.original import Observed, Original, count_rows
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.weights import roles_of
from onnxtrain.runtime import Session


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
    if candidate.mixing and not candidate.mixing.known and _shows_mixing(candidate, sample):
        candidate = replace(candidate, mixing=replace(candidate.mixing, known=True))
    if candidate.mixing and candidate.mixing.known and (name := model.layout.fixed_beside_free):
        raise UnsupportedModelError(
            f"The model's input {name!r} has no axis for the rows that the others have. Give its "
            f"value with constant_inputs={{{name!r}: ...}}."
        )
    if witness != scores:
        width = int(model.tensor(scores).dims[-1])
        candidate = replace(candidate, scores=scores, row_shape=(width,), flattened=False, axis=0)
    return candidate, values


def find_shared(model: PreparedModel, tensor: str, sample: Arrays) -> Batching | None:
    """Find the `Batching` of a tensor that is one number for several rows, or None if it is not."""
    size = model.declared_batch
    rows = np.resize(np.arange(count_rows(sample)), size or count_rows(sample))
    expected = Original(model, tensor).run(sample, rows)
    if expected.size > 1 or size == 1:
        return None
    mixing = Mixing(f"{tensor!r}, which is one number for all", True)
    batching = Batching(model, tensor, "chunked" if size else "plain", size or 1, (1,))
    batching = replace(batching, mixing=mixing, shared=True)
    inputs, _ = BatchShape(len(rows), types_of(sample)).declare(g := Builder())
    run = _compiled(g, inputs, batching.forward(g, inputs, {}, None))
    actual = run({name: x[rows] for name, x in sample.items()})
    # The second row stands for the spread, by which `_agree` sets its tolerance.
    if not _agree(model, np.array([actual[0, 0], 0]), np.array([expected.item(), 0])):
        raise UnsupportedModelError(
            f"The model could not be prepared for training: it gives another {tensor!r} than the "
            "file does."
        )
    return batching


def _shows_mixing(batching: Batching, sample: Arrays) -> bool:
    """Tell whether rows give other results in other company, under weights that hide nothing.

    The operators can prove that rows stay apart, but they suspect some graphs wrongly.
    """
    model, rng = batching.model, np.random.default_rng(0)
    trained = (name for name, role in roles_of(model, batching.scores).items() if not role.reason)
    params = {name: model.arrays[name].astype(model.dtype) for name in trained}
    for w in params.values():
        w += (w.std() or 1) * rng.uniform(-0.5, 0.5, w.shape)

    def compiled(n_rows: int) -> Callable[[Arrays], Array]:
        inputs, _ = BatchShape(n_rows, types_of(sample)).declare(g := Builder())
        scores = batching.forward(g, inputs, {n: g.constant(w) for n, w in params.items()}, None)
        return _compiled(g, inputs, scores)

    together, in_pairs = compiled(count_rows(sample))(sample), compiled(2)
    pairs = ([1, 0], [2, 4], [4, 3], [0, 3])
    results = (in_pairs({name: x[pair] for name, x in sample.items()}) for pair in pairs)
    return not _agree(model, np.concatenate([*results]), together[np.ravel(pairs)], ours=True)


def _compiled(g: Builder, inputs: Tensors, scores: Value) -> Callable[[Arrays], Array]:
    session = Session.compile(g, inputs, {"onnxtrain.scores": scores}, optimize=False)
    return lambda rows: np.asarray(session.run(rows)[0])


def measure(model: PreparedModel, tensor: str, sample: Arrays) -> Batching:
    """Find only the shape of a tensor's rows, and the axis that holds them."""
    seen, rows = Original(model, tensor).observe(sample), None
    batching = Batching(model, tensor, "reshaped" if seen.size else "plain", seen.size or 1)
    if seen.axis is not None:
        rows = RowAxis(seen.axis)
    elif model.layout.is_moved:
        with contextlib.suppress(ValueError):
            rows = _Trial(batching, sample, seen).axis
    return batching.laid_out(seen.results[0].shape, seen.size or count_rows(sample), rows)


def _witness(model: PreparedModel, scores: str) -> str:
    """Name the tensor to compare: `scores`, or the output of a linear node that they lie in."""
    nodes = model.skeleton.proto.graph.node
    if scores in model.inputs or any(scores in node.output for node in nodes):
        return scores
    owners = {slot.owner for slot in model.slots.values()}
    changed = [n for n in nodes if owners & set(n.input if n.op_type == "Add" else n.output)]
    return str(changed[-1].output[-1])


class _Trial:
    """One way to run a model on batches, as its operators and a sample show it."""

    def __init__(self, batching: Batching, sample: Arrays, seen: Observed) -> None:
        self._batching, self._sample, self._seen = batching, sample, seen
        self._traces: dict[int, tuple[Builder, dict[str, Value], Value]] = {}
        self.axis, self.mixing = None, None
        if batching.method != "chunked" or batching.size > 1:
            self.axis, self.mixing = self._track()

    def _trace(self, n_rows: int) -> tuple[Builder, dict[str, Value], Value]:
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
            many = COUNTS if batching.model.reads_shapes else COUNTS[:1]
            return follow([batching.size] if batching.method == "chunked" else many)
        try:
            return follow(COUNTS if batching.model.reads_shapes else own)
        except ValueError:  # It takes only so many rows, as when a table is cut to the batch.
            axis, mixing = follow(own)
            return axis, mixing or Mixing("a node that limits their number")

    def check(self, axis: RowAxis | None) -> tuple[Batching, Array]:
        """Complete the batching, and run it. Raise ValueError if it differs from the file."""
        seen, model, n_rows = self._seen, self._batching.model, count_rows(self._sample)
        if guessed := axis is None or seen.axis not in (None, axis.axis):
            axis = None if seen.axis is None else RowAxis(seen.axis)
        shape = seen.results[0].shape
        batching = self._batching.laid_out(shape, seen.size or n_rows, axis)
        expected = np.concatenate([batching.by_row(result) for result in seen.results])
        mixing, pair = self.mixing, expected[n_rows:]
        if not (seen.size or mixing or model.is_quantized or _agree(model, pair, expected[:2])):
            mixing = Mixing(f"a node ahead of {batching.scores!r}")
        # The comparison below lays out both sides alike, so it cannot notice a wrong guess.
        alike = (
            seen.size
            and seen.size > 1
            and (model.tensor(batching.scores).shape or shape).count(seen.size) > 1
        )
        confirmed = not seen.size and _agree(model, pair, expected[:2])
        # Past a scramble, a merged axis is no better a place for them than one of their own size.
        rivalled = batching.flattened and (seen.size or 1) > 1 and seen.size in shape
        if mixing and (rivalled or (guessed and (batching.flattened or alike))) and not confirmed:
            raise UnsupportedModelError(
                f"it is not clear where {batching.scores!r} has the rows in its shape "
                f"{list(shape)}. Name another tensor with output=, or export a dynamic batch axis"
            )

        if batching.method == "chunked":
            inputs, _ = BatchShape(n_rows, types_of(self._sample)).declare(g := Builder())
            scores = batching.forward(g, inputs, {}, None)
        else:
            g, inputs, scores = self._trace(n_rows)
            scores = batching.rows_first(g, scores, inputs)
        if scores.dims[0] != n_rows:
            raise ValueError(f"{batching.scores!r} does not have a row for each row of the input")
        actual = _compiled(g, inputs, scores)(self._sample)
        if not _agree(model, actual.reshape(expected[:n_rows].shape), expected[:n_rows]):
            raise ValueError(f"it gives other values for {batching.scores!r} than the file does")
        tried_on = row_shapes(self._sample)
        return replace(batching, mixing=mixing, pools=seen.pools, tried_on=tried_on), actual


def _agree(model: PreparedModel, actual: Array, expected: Array, ours: bool = False) -> bool:
    """Compare two results. If both are `ours`, neither was computed in 16 bits."""
    if model.op_types & (RANDOM - {"Dropout"}):
        return True
    known = np.isfinite(expected)
    expected = np.where(known, expected, 0).astype(np.float64)
    error = np.abs(np.where(known, actual, 0) - expected).max()
    scale = np.abs(expected).max()
    if model.is_quantized or (model.has_halves and not ours):
        return bool(error <= 0.05 * scale)
    # An untrained model's rows differ so little that mixing them up would pass a plain tolerance.
    spread = np.ptp(expected, axis=0).max()
    return bool(error <= min(1e-3 * scale, 0.01 * spread) + 2e-5 * scale + 1e-7)
