"""Measure the scales of the features and the targets, for a `Conditioning`.

The first layer then moves as it would on standardized or whitened features, and the last as it
would on standardized targets. Only the path changes: the model and the objective stay as they are.
"""

from dataclasses import replace

import numpy as np

from onnxtrain.data.sparse import Selection
from onnxtrain.graph import Array, Arrays, DType
from onnxtrain.learning.losses import may_rest_at_zero, reads_logarithm
from onnxtrain.runtime.cost import size_of
from onnxtrain.training.auto.layers import Dense, OuterLayers
from onnxtrain.training.auto.whitening import find_whitener
from onnxtrain.training.optimizer import Conditioning
from onnxtrain.training.schedule import Schedule
from onnxtrain.training.step import Recipe

# Spreads within this factor of 1 are left alone, which spares the step some nodes.
_TOLERATED = 5.0
# A sparse column stands out if its entries differ from the usual size by this factor.
_UNUSUAL = 3.0
# Its spread is only rounding if it is below this share of its entries.
_ROUNDING = 1e-6
# A new label's weights have all the way to go, while the others should hardly move.
_HEAD_START = 30.0


def condition(
    recipe: Recipe,
    layers: OuterLayers,
    params: Arrays,
    schedule: Schedule,
    whiten: bool,
    bias_gain: float,
) -> tuple[Conditioning, dict[str, Array]]:
    """Find how to train on the rows of `layers`, and the weights to start from.

    Fresh weights were drawn for standardized data, and are rescaled to suit these.
    """
    dtype, term = recipe.network.dtype, recipe.objective.terms[0]
    first, last, fresh = layers.first, layers.last, schedule.fresh
    weights, gains = dict(params), dict[str, Array]()
    drawn = weights if fresh else {}
    if fresh and last is not None:
        # What random weights compute stays in a model as noise. One layer has no symmetry to break.
        from_zero = layers.sparse and not may_rest_at_zero(term.loss)
        share = 0.2 if first is not last else 0.0 if from_zero else 0.01
        weights[last.kernel] = weights[last.kernel] * share
    if last is not None and not term.classifies and term.target in layers.data.targets.types:
        y = layers.data.targets.take(layers.sample)[term.target]
        _suit_targets(last, y, reads_logarithm(term.loss), gains, drawn)
    if last is not None and len(schedule.added) == last.output.dims[-1]:
        _set_gains(last, np.where(schedule.added, _HEAD_START, 1), gains)
    if last is not None and last.bias and bias_gain != 1:
        gains[last.bias] = np.asarray(gains.get(last.bias, 1) * bias_gain)
    found, l2 = Conditioning(), getattr(recipe.objective.penalty, "l2", 0)
    if first is not None and whiten:
        means, whitener = find_whitener(layers, first, l2, term.classifies)
        _suit_features(first, layers.features(layers.sample), plain := dict(gains), {})
        plain_gain = np.asarray(plain.get(first.kernel, 1), dtype)
        found = Conditioning(whitener=whitener.astype(dtype), plain_gain=plain_gain)
        if fresh:
            kernel = weights[first.kernel]
            weights[first.kernel] = kernel @ whitener.T if first.axis else whitener @ kernel
        found = _on_layer(found, first, means, drawn, dtype)
    elif first is not None and layers.sparse:
        centre = _suit_columns(first, layers.sparse, layers.data.order(), l2, gains, drawn)
        found = found if centre is None else _on_layer(found, first, centre, drawn, dtype)
    elif first is not None:
        if fresh and first.bias and first is not last:
            _spread_units(first, weights)
        centre = _suit_features(first, layers.features(layers.sample), gains, drawn)
        found = found if centre is None else _on_layer(found, first, centre, drawn, dtype)
    typed = {name: np.asarray(gain, dtype) for name, gain in gains.items()}
    return replace(found, gains=typed), {name: np.asarray(w, dtype) for name, w in weights.items()}


def _on_layer(
    found: Conditioning, layer: Dense, means: Array, fresh: dict[str, Array], dtype: DType
) -> Conditioning:
    """Name the first layer, and centre its features if it has a bias to make up for that."""
    found = replace(found, kernel=layer.kernel, axis=layer.axis)
    if layer.bias is None:
        return found
    means = means.reshape((1, -1) if layer.axis else (-1, 1))
    if fresh:
        offset = (fresh[layer.kernel] * means).sum(layer.axis)
        fresh[layer.bias] = fresh[layer.bias] - offset.reshape(layer.bias_shape)
    return replace(found, bias=layer.bias, means=means.astype(dtype))


def _spread_units(layer: Dense, fresh: dict[str, Array]) -> None:
    """Give the units biases, so that they do not all bend at the mean of the features."""
    assert layer.bias is not None
    spreads = np.linalg.norm(fresh[layer.kernel], axis=layer.axis)
    fresh[layer.bias] = (spreads * np.linspace(-1, 1, len(spreads))).reshape(layer.bias_shape)


def _set_gains(layer: Dense, by_output: Array, gains: dict[str, Array]) -> None:
    gains[layer.kernel] = by_output.reshape((-1, 1) if layer.axis else (1, -1))
    if layer.bias:
        gains[layer.bias] = by_output.reshape(layer.bias_shape)


def _suit_targets(
    layer: Dense, y: Array, log: bool, gains: dict[str, Array], fresh: dict[str, Array]
) -> None:
    """Set the last layer's gains. With `log`, the scores are logarithms of the targets."""
    if y[0].size != size_of(layer.output) // len(y):
        return
    y = y.reshape(len(y), -1).astype(np.float64)
    mean = np.log(np.maximum(y.mean(0), 1e-10)) if log else y.mean(0)
    scales = np.where(log | (np.ptp(y, axis=0) == 0), 1, y.std(0))
    if scales.min() < 1 / _TOLERATED or scales.max() > _TOLERATED:
        _set_gains(layer, scales, gains)
        if fresh:
            fresh[layer.kernel] = fresh[layer.kernel] * gains[layer.kernel]
    if fresh and layer.bias:
        fresh[layer.bias] = mean.reshape(layer.bias_shape)


def _suit_features(
    layer: Dense, x: Array, gains: dict[str, Array], fresh: dict[str, Array]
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
    _divide_by(scales, layer, gains, fresh)
    return np.asarray(means)


def _suit_columns(
    layer: Dense,
    x: Selection,
    rows: Array,
    l2: float,
    gains: dict[str, Array],
    fresh: dict[str, Array],
) -> Array | None:
    """Do as `_suit_features` does, for sparse features. Only those that stand out are changed."""
    counts, sums, squares = np.zeros((3, x.height))
    for _, matrix in x.pieces(rows):
        values = matrix.data.astype(np.float64)
        for total, terms in ((counts, values != 0), (sums, values), (squares, values**2)):
            total += np.bincount(matrix.indices, terms, x.height)
    if not counts.any() or not np.isfinite(squares).all():
        return None
    # A column's scale is that of its entries, however few they are.
    scales, means = np.sqrt(squares / np.maximum(counts, 1)), sums / len(rows)
    usual = np.median(scales[counts > 0])
    unit = 1 if 1 / _TOLERATED < usual < _TOLERATED else usual
    spreads = np.sqrt(np.maximum(squares / len(rows) - means**2, 0))
    centred = (np.abs(means) > 2 * spreads) & (layer.bias is not None)
    scales = np.where(centred & (spreads > _ROUNDING * scales), spreads, scales)
    stands_out = (counts > 0) & ((scales < usual / _UNUSUAL) | (scales > usual * _UNUSUAL))
    # The penalty holds a faint column's weights, however little the loss feels them.
    scales = np.maximum(scales, min(usual, np.sqrt(2 * l2)))
    scales = unit * np.where(stands_out, scales / usual, 1)
    if (scales != 1).any():
        _divide_by(scales, layer, gains, fresh)
    return np.where(centred, means, 0) if centred.any() else None


def _divide_by(
    scales: Array, layer: Dense, gains: dict[str, Array], fresh: dict[str, Array]
) -> None:
    scales = scales.reshape((1, -1) if layer.axis else (-1, 1))
    gains[layer.kernel] = gains.get(layer.kernel, 1) / scales
    if fresh:
        fresh[layer.kernel] = fresh[layer.kernel] / scales
