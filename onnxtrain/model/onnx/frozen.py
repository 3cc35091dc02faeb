"""Split off the part of an ONNX model that lies ahead of every trained weight."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from onnxtrain.data.tables import BatchShape, Rows, RowType, spread, types_of
from onnxtrain.graph import Builder, Tensors, Value, ops_behind
from onnxtrain.graph.control import move_axis
from onnxtrain.graph.rows import COUNTS, Traced, track_rows
from onnxtrain.graph.values import values_after
from onnxtrain.model.network import FrozenPart, Network, TrainMode, rows_per_run
from onnxtrain.model.onnx.batching import Batching
from onnxtrain.runtime import Backend
from onnxtrain.runtime.cost import estimate_seconds

# A frozen part that is cheaper than this share of the forward pass stays in the training step.
_WORTHWHILE = 0.1


@dataclass(frozen=True)
class _Edge:
    """A tensor at the end of the frozen part."""

    #: A file may compute one tensor several times.
    names: list[str]
    #: The axis that holds its rows in the file.
    axis: int


def split_frozen(
    batchings: Sequence[Batching], network: Network, features: Rows, backend: Backend
) -> tuple[FrozenPart | None, Network]:
    """Split a network into the frozen part ahead of its weights, if that pays, and the rest."""
    types, (batching, *others) = features.types, batchings
    if batching.method == "chunked" or any(other.method != batching.method for other in others):
        return None, network
    ends = [each.scores for each in batchings]
    try:
        cut = _find_cut(batching, ends, network, types)
    except ValueError:
        if not network.mixing:
            raise
        cut = None  # The model takes only so many rows.
    if cut is None:
        return None, network
    edges, rows, seconds = cut
    g = Builder()
    inputs, _ = BatchShape("rows", types).declare(g)
    tensors = batching.tensors(g, inputs, {}, None, ends)
    moved = (move_axis(g, tensors[name], edge.axis, 0) for name, edge in edges.items())
    outputs = {f"onnxtrain.frozen.{i}": value for i, value in enumerate(moved)}
    rows = max(1, min(rows, 4096, int(0.3 / seconds)))
    session = backend.compile(g, inputs, outputs, seconds * rows)
    sample = spread(len(features), 2)
    results = dict(zip(edges, session.run(features.take(sample)), strict=True))
    if any(x.shape[:1] != sample.shape for x in results.values()):
        return None, network

    def forward(g: Builder, cached: Tensors, params: Tensors, mode: TrainMode | None) -> Tensors:
        # The model's own inputs are traced for their shapes, and nothing reads their values.
        shapes, _ = BatchShape(next(iter(cached.values())).dims[0], types).declare(g)
        known = {
            name: move_axis(g, cached[key], 0, edge.axis)
            for key, edge in edges.items()
            for name in edge.names
        }
        return network.forward(g, shapes, {**known, **params}, mode)

    return FrozenPart(session, types_of(results), rows), replace(network, forward=forward)


def _find_cut(
    batching: Batching, ends: Sequence[str], network: Network, types: Mapping[str, RowType]
) -> tuple[dict[str, _Edge], int, float] | None:
    """Find the last tensors in which each row is by itself, with no trained weight behind them.

    Returns them by name, with the rows to compute at once and the estimated cost of one. Returns
    None if they are not worth caching.
    """

    @functools.cache
    def trace_on(rows: int) -> tuple[Tensors, Tensors, set[Value]]:
        g = Builder()
        inputs, _ = BatchShape(rows, types).declare(g)
        params, mode = network.declare(g), network.mode()
        tensors = batching.tensors(g, inputs, params, mode, ends)
        changing = {*params.values(), *((*mode.noise, *mode.means) if mode else ())}
        return tensors, inputs, changing

    def traced(rows: int) -> Traced:
        tensors, inputs, _ = trace_on(rows)
        return dict.fromkeys(inputs.values(), 0), [tensors[name] for name in ends]

    tensors, inputs, changing = trace_on(n_rows := COUNTS[0])
    ops = ops_behind(scores := [tensors[name] for name in ends])
    changing = values_after(changing, ops)
    fixed = values_after(inputs.values(), ops) - changing
    edge = [x for op in ops if op.output in changing for x in op.operands if x in fixed]
    edge += [x for x in scores if x in fixed and len(scores) > 1]
    # Strings cannot be bound to buffers, and unknown sizes make poor gradients.
    necessary = any(x.dtype.kind == "O" or x.static_shape is None for x in fixed)
    if not necessary and estimate_seconds(edge) <= _WORTHWHILE * estimate_seconds(scores):
        return None

    rows, others = track_rows(traced), trace_on(COUNTS[1])[0]
    names = {value: name for name, value in reversed([*tensors.items()])}
    cut: dict[str, _Edge] = {}
    seen = set(edge)
    while edge:
        value = edge.pop()
        place = None if rows.mixing(value) or value not in names else rows.axis(value)
        if place and _can_be_cached(value, place.axis, others[names[value]]):
            twin = others[names[value]]
            same = [name for name, x in tensors.items() if x is value and others[name] is twin]
            cut[names[value]] = _Edge(same, place.axis)
        elif value.op is not None:
            earlier = [x for x in dict.fromkeys(value.op.operands) if x in fixed and x not in seen]
            seen.update(earlier)
            edge += earlier
    if set(cut) <= set(types):
        return None
    results = [tensors[name] for name in cut]
    return cut, rows_per_run(inputs, results, n_rows), estimate_seconds(results) / n_rows


def _can_be_cached(value: Value, axis: int, twin: Value) -> bool:
    if value.container is not None or value.dtype.kind == "O":
        return False
    if value.shape is None or twin.shape is None:
        return not axis  # Running it will tell.
    if (value.shape[axis], twin.shape[axis]) != COUNTS:
        return False
    pairs = zip(value.shape, twin.shape, strict=True)
    return sum(a != b and isinstance(a, int) for a, b in pairs) == 1
