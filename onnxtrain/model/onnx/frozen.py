"""Split off the part of an ONNX model that lies ahead of every trained weight."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, replace

from onnxtrain.data.tables import RowType
from onnxtrain.graph import Array, Builder, Value, ops_behind
from onnxtrain.graph.values import values_after
from onnxtrain.model.network import Network, Tensors, TrainMode
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.runtime import Device, Session, choose_threads
from onnxtrain.runtime.cost import estimate_seconds

# A frozen part that is cheaper than this share of the forward pass stays in the training step.
_WORTHWHILE = 0.1


@dataclass
class FrozenPart:
    """Computes the inputs of the rest of the network from the model's own."""

    session: Session
    inputs: list[str]
    outputs: list[str]
    rows_per_run: int

    def __call__(self, features: Mapping[str, Array]) -> dict[str, Array]:
        results = self.session.run({name: features[name] for name in self.inputs})
        return dict(zip(self.outputs, results, strict=True))


def split_frozen(
    source: OnnxSource,
    network: Network,
    sample: Mapping[str, Array],
    device: Device,
    n_threads: int | None,
) -> tuple[FrozenPart | None, Network]:
    """The frozen part, if splitting it off pays, and the network that then remains to be trained.

    `network` must have the input shapes of `sample`.
    """
    if source.batching.method == "chunked" or (cut := _find_cut(source, network)) is None:
        return None, network
    synonyms, seconds = cut
    names = list(synonyms)
    g = Builder()
    inputs = network.input_values(g, "rows")
    tensors = source.batching.tensors(source.model, g, inputs, {}, None)
    outputs = {f"onnxtrain.frozen.{i}": tensors[name] for i, name in enumerate(names)}
    rows = max(1, min(4096, int(0.3 / seconds)))
    session = Session.compile(g, inputs, outputs, device, choose_threads(n_threads, seconds * rows))
    frozen = FrozenPart(session, list(inputs), names, rows)
    results = frozen(sample)
    if any(x.shape[:1] != next(iter(sample.values())).shape[:1] for x in results.values()):
        return None, network

    def forward(g: Builder, cached: Tensors, weights: Tensors, mode: TrainMode | None) -> Value:
        # The model's own inputs are traced for their shapes, and nothing reads their values.
        shapes = network.input_values(g, next(iter(cached.values())).dims[0])
        known = {other: cached[name] for name in names for other in synonyms[name]}
        return network.forward(g, shapes, {**known, **weights}, mode)

    rest = {name: RowType(x.dtype, x.shape[1:]) for name, x in results.items()}
    return frozen, replace(network, inputs=rest, forward=forward)


def _find_cut(source: OnnxSource, network: Network) -> tuple[dict[str, list[str]], float] | None:
    """The last tensors that have a row for each row and no trained weight behind them.

    Returns their names and the estimated cost of one row, or None if they are not worth caching.
    Each name maps to all those of its tensor, since a file may compute one tensor several times.
    """

    def trace(rows: int) -> tuple[dict[str, Value], set[Value], set[Value]]:
        g = Builder()
        inputs, weights = network.input_values(g, rows), network.weight_values(g)
        mode = TrainMode() if network.train_mode else None
        tensors = source.batching.tensors(source.model, g, inputs, weights, mode)
        return tensors, set(inputs.values()), {*weights.values(), *(mode.noise if mode else ())}

    tensors, from_data, changing = trace(61)
    scores = tensors[source.batching.scores]
    ops = ops_behind([scores])
    from_data, changing = values_after(from_data, ops), values_after(changing, ops)
    fixed = from_data - changing
    edge = [x for op in ops if op.output in changing for x in op.operands if x in fixed]
    # Strings cannot be bound to buffers, and unknown sizes make poor gradients.
    necessary = any(x.dtype.kind == "O" or x.static_shape is None for x in fixed)
    if not necessary and estimate_seconds(edge) <= _WORTHWHILE * estimate_seconds([scores]):
        return None

    others = trace(67)[0]
    names = {value: name for name, value in reversed(tensors.items())}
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
    if set(cut) <= set(network.inputs):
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
