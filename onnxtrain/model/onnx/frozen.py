"""Split off the part of an ONNX model that lies ahead of every trained weight."""

from collections.abc import Mapping
from dataclasses import replace

from onnxtrain.data.tables import BatchShape, Rows, RowType, spread, types_of
from onnxtrain.graph import Builder, Tensors, Value, ops_behind
from onnxtrain.graph.values import values_after
from onnxtrain.model.network import FrozenPart, Network, TrainMode
from onnxtrain.model.onnx.batch_axis import Batching
from onnxtrain.runtime import Backend
from onnxtrain.runtime.cost import estimate_seconds

# A frozen part that is cheaper than this share of the forward pass stays in the training step.
_WORTHWHILE = 0.1


def split_frozen(
    batching: Batching, network: Network, features: Rows, backend: Backend
) -> tuple[FrozenPart | None, Network]:
    """Split a network into the frozen part ahead of its weights, if that pays, and the rest."""
    types = features.types
    if batching.method == "chunked" or (cut := _find_cut(batching, network, types)) is None:
        return None, network
    synonyms, seconds = cut
    g = Builder()
    inputs, _ = BatchShape("rows", types).declare(g)
    tensors = batching.tensors(g, inputs, {}, None)
    outputs = {f"onnxtrain.frozen.{i}": tensors[name] for i, name in enumerate(synonyms)}
    rows = max(1, min(4096, int(0.3 / seconds)))
    session = backend.compile(g, inputs, outputs, seconds * rows)
    sample = spread(len(features), 2)
    results = dict(zip(synonyms, session.run(features.take(sample)), strict=True))
    if any(x.shape[:1] != sample.shape for x in results.values()):
        return None, network

    def forward(g: Builder, cached: Tensors, params: Tensors, mode: TrainMode | None) -> Tensors:
        # The model's own inputs are traced for their shapes, and nothing reads their values.
        shapes, _ = BatchShape(next(iter(cached.values())).dims[0], types).declare(g)
        known = {other: cached[name] for name, others in synonyms.items() for other in others}
        return network.forward(g, shapes, {**known, **params}, mode)

    return FrozenPart(session, types_of(results), rows), replace(network, forward=forward)


def _find_cut(
    batching: Batching, network: Network, types: Mapping[str, RowType]
) -> tuple[dict[str, list[str]], float] | None:
    """Find the last tensors that have a row for each row and no trained weight behind them.

    Returns their names and the estimated cost of one row, or None if they are not worth caching.
    Each name maps to all those of its tensor, since a file may compute one tensor several times.
    """

    def trace_on(rows: int) -> tuple[Tensors, set[Value], set[Value]]:
        g = Builder()
        inputs, _ = BatchShape(rows, types).declare(g)
        params, mode = network.declare(g), network.mode()
        tensors = batching.tensors(g, inputs, params, mode)
        return (
            tensors,
            set(inputs.values()),
            {*params.values(), *((*mode.noise, *mode.means) if mode else ())},
        )

    tensors, from_data, changing = trace_on(61)
    scores = tensors[batching.scores]
    ops = ops_behind([scores])
    from_data, changing = values_after(from_data, ops), values_after(changing, ops)
    fixed = from_data - changing
    edge = [x for op in ops if op.output in changing for x in op.operands if x in fixed]
    # Strings cannot be bound to buffers, and unknown sizes make poor gradients.
    necessary = any(x.dtype.kind == "O" or x.static_shape is None for x in fixed)
    if not necessary and estimate_seconds(edge) <= _WORTHWHILE * estimate_seconds([scores]):
        return None

    others = trace_on(67)[0]
    names = {value: name for name, value in reversed([*tensors.items()])}
    cut: dict[str, list[str]] = {}
    seen = set(edge)
    while edge:
        value = edge.pop()
        if value in names and _has_rows(value, others[names[value]]):
            twin = others[names[value]]
            cut[names[value]] = [n for n, x in tensors.items() if x is value and others[n] is twin]
        elif value.op is not None:
            earlier = [x for x in dict.fromkeys(value.op.operands) if x in fixed and x not in seen]
            seen.update(earlier)
            edge += earlier
    if set(cut) <= set(types):
        return None
    return cut, estimate_seconds([tensors[name] for name in cut]) / 61


def _has_rows(at_61: Value, at_67: Value) -> bool:
    if at_61.container is not None or at_61.dtype.kind == "O":
        return False
    if at_61.shape is None or at_67.shape is None:
        return True  # Running it will tell.
    if (at_61.shape[:1], at_67.shape[:1]) != ((61,), (67,)):
        return False
    pairs = zip(at_61.shape[1:], at_67.shape[1:], strict=True)
    return all(a == b or isinstance(a, str) for a, b in pairs)
