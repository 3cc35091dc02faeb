"""Measure the scales of the features and the targets, for a `Conditioning`.

The first layer then moves as it would on standardized features, and the last as it would on
standardized targets. Only the path changes: the model and the objective stay as they are.
"""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from onnxtrain.data.batches import Batches
from onnxtrain.data.tables import row_bytes
from onnxtrain.graph import Array, Arrays, Builder, Op, Tensors, Value, ops_behind
from onnxtrain.graph.values import values_after
from onnxtrain.learning.losses import reads_logarithm
from onnxtrain.model.roles import producer
from onnxtrain.runtime import Backend
from onnxtrain.runtime.cost import size_of
from onnxtrain.training.optimizer import Conditioning
from onnxtrain.training.step import Recipe

# Spreads within this factor of 1 are left alone, which spares the step some nodes.
_TOLERATED = 5.0


@dataclass(frozen=True)
class _Dense:
    features: Value
    kernel: str
    axis: int
    bias: str | None
    bias_shape: tuple[int, ...]
    output: Value


def condition(
    recipe: Recipe, params: Arrays, batches: Batches, fresh: bool
) -> tuple[Conditioning, dict[str, Array]]:
    """Find how to train on `batches`, and the weights to start from.

    Weights that are `fresh` were drawn for standardized data, and are rescaled to suit these.
    """
    network, term = recipe.network, recipe.objective.terms[0]
    data = batches.dataset
    count = max(32, min(2000, 2**24 // max(row_bytes(data.features.types), 1)))
    rows = data.spread(batches.size if network.mixing else count)
    if data.sample_weight is not None and data.sample_weight[rows].any():
        rows = rows[data.sample_weight[rows] > 0]
    g = Builder()
    inputs, tensors = data.shape(len(rows)).declare(g)[0], network.declare(g)
    scores = network.forward(g, inputs, tensors, None)[term.output]
    first, last = _outer_layers(scores, inputs, tensors, set(network.params))
    weights = dict(params)
    gains: dict[str, Array] = {}
    if fresh and first is not None and first is last:
        weights[first.kernel] = weights[first.kernel] * 0.01  # No symmetry to break.
    if last is not None and not term.classifies:
        log = reads_logarithm(term.loss)
        y = data.targets.take(rows)[term.target]
        _suit_targets(last, y, log, gains, weights if fresh else {})
    means = None
    if first is not None:
        sample = data.features.take(rows)
        if first.features.op is not None:
            outputs = {"onnxtrain.features": first.features}
            (x,) = Backend(n_threads=1).compile(g, inputs, outputs, seconds=0).run(sample)
        else:
            x = sample[first.features.name]
        means = _suit_features(first, x, gains, weights if fresh else {})
    typed = {name: np.asarray(gain, network.dtype) for name, gain in gains.items()}
    weights = {name: np.asarray(array, network.dtype) for name, array in weights.items()}
    if first is None or first.bias is None or means is None:
        return Conditioning(typed), weights
    means = means.astype(network.dtype)
    return Conditioning(typed, first.kernel, first.bias, first.axis, means), weights


def _suit_targets(
    layer: _Dense, y: Array, log: bool, gains: dict[str, Array], fresh: dict[str, Array]
) -> None:
    """Set the last layer's gains. With `log`, the scores are logarithms of the targets."""
    if y[0].size != size_of(layer.output) // len(y):
        return
    y = y.reshape(len(y), -1).astype(np.float64)
    mean = np.log(np.maximum(y.mean(0), 1e-10)) if log else y.mean(0)
    scales = np.where(log | (np.ptp(y, axis=0) == 0), 1, y.std(0))
    if scales.min() < 1 / _TOLERATED or scales.max() > _TOLERATED:
        gains[layer.kernel] = scales.reshape((-1, 1) if layer.axis else (1, -1))
        if layer.bias:
            gains[layer.bias] = scales.reshape(layer.bias_shape)
        if fresh:
            fresh[layer.kernel] = fresh[layer.kernel] * gains[layer.kernel]
    if fresh and layer.bias:
        fresh[layer.bias] = mean.reshape(layer.bias_shape)


def _suit_features(
    layer: _Dense, x: Array, gains: dict[str, Array], fresh: dict[str, Array]
) -> Array | None:
    """Set the first layer's gains. Return the means to centre on, if the features need it."""
    resolution, x = 4 * np.finfo(x.dtype).eps, x.astype(np.float64)
    means = x.mean(0) if layer.bias else np.zeros(x.shape[1])
    # The range keeps a rare feature, whose variance is tiny, from getting huge steps.
    scales = np.maximum(np.sqrt(((x - means) ** 2).mean(0)), np.ptp(x, axis=0) / 8)
    varies = scales > resolution * np.abs(means)
    if not varies.any() or not np.isfinite(scales).all():
        return None
    usual = np.median(scales[varies])
    scales = np.where(varies, scales, np.maximum(usual, np.abs(means)))
    off_centre = (np.abs(means) > 2 * scales).any()
    tolerable = usual > 1 / _TOLERATED and scales.max() < _TOLERATED and scales.min() > usual / 1e3
    if tolerable and not off_centre:
        return None
    shape = (1, -1) if layer.axis else (-1, 1)
    gains[layer.kernel] = gains.get(layer.kernel, 1) / scales.reshape(shape)
    if fresh:
        fresh[layer.kernel] = fresh[layer.kernel] / scales.reshape(shape)
        if layer.bias:
            offset = (fresh[layer.kernel] * means.reshape(shape)).sum(layer.axis)
            fresh[layer.bias] = fresh[layer.bias] - offset.reshape(layer.bias_shape)
    return np.asarray(means.reshape(shape))


def _outer_layers(
    scores: Value, inputs: Tensors, tensors: Tensors, trained: set[str]
) -> tuple[_Dense | None, _Dense | None]:
    """Find the dense layer that reads the data and the one that gives the scores, if any."""
    names = {value: name for name, value in tensors.items() if name in trained}
    ops = ops_behind([scores])
    raw = values_after(inputs.values(), ops) - values_after(tensors.values(), ops)
    adds = {x: op for op in ops if op.kind == "Add" for x in op.inputs}
    layers = [layer for op in ops if (layer := _dense(op, names, adds))]
    first = [layer for layer in layers if layer.features in raw]
    last = [layer for layer in layers if layer.output.op is producer(scores)]
    return first[0] if len(first) == 1 else None, last[0] if last else None


def _dense(op: Op, names: Mapping[Value, str], adds: Mapping[Value, Op]) -> _Dense | None:
    if op.kind not in ("Gemm", "MatMul") or op.get("transA") or op.get("alpha", 1) != 1:
        return None
    transpose = op.inputs[1].made_by("Transpose")
    kernel = transpose.input if transpose else op.inputs[1]
    if kernel not in names or kernel.rank != 2 or len(op.input.static_shape or ()) != 2:
        return None
    axis = op.get("transB", 0) ^ bool(transpose)
    bias, output = op.optional(2) if op.get("beta", 1) == 1 else None, op.output
    if op.optional(2) is None and (add := adds.get(output)):
        other = add.inputs[add.input is output]
        if other in names or other.constant is not None:
            bias, output = other, add.output
    name = names.get(bias) if bias is not None and size_of(bias) == kernel.dims[1 - axis] else None
    shape = (bias.static_shape if bias is not None else None) or ()
    return _Dense(op.input, names[kernel], axis, name, shape, output)
