"""Take a linear model on a sparse matrix the rest of the way to its minimum.

Steps of one size cannot serve columns that are rare, faint or correlated, and the curve of losses
does not show what they have left undone. L-BFGS on all rows does, if it knows their curvature.
"""

import math
from collections.abc import Iterator
from itertools import islice

import numpy as np
from sklearn.exceptions import ConvergenceWarning

from onnxtrain.data.batches import Batches
from onnxtrain.errors import warn
from onnxtrain.graph import Array, Arrays
from onnxtrain.learning.losses import may_rest_at_zero
from onnxtrain.learning.penalties import BaseLearningPenalty, GroupLearningPenalty
from onnxtrain.training.auto.curvature import Curvature
from onnxtrain.training.auto.layers import Dense, OuterLayers
from onnxtrain.training.auto.minimum import FAR, warn_of_minimum
from onnxtrain.training.auto.quasi_newton import Point, descend
from onnxtrain.training.sparse.trainer import SparseTrainer
from onnxtrain.training.step import Recipe

# The search has arrived when this many passes in a row gain less than this share of the objective.
_PATIENCE, _GAIN = 10, 1e-3
# An objective that goes to zero counts as at least this share of where the search began.
_NEGLIGIBLE = 0.01
# The search may take this many passes for each epoch that the fit was allowed.
_PASSES_PER_EPOCH = 5
# A penalty this weak, as from C=1e9, is meant to be none.
_NO_PENALTY = 1e-9


def can_finish(recipe: Recipe) -> bool:
    """Tell whether weights with a lower objective are sure to be the ones that the user wants."""
    penalty = recipe.objective.penalty
    if type(penalty).shrink not in (BaseLearningPenalty.shrink, GroupLearningPenalty.shrink):
        return False  # They may break a constraint.
    penalized = penalty.l1 + getattr(penalty, "l2", 0) > _NO_PENALTY
    # Or else they may shrink to zero, or grow without end on classes that are separable.
    return all(
        term.loss.task == "regression"
        or not term.classifies
        or (penalized and not may_rest_at_zero(term.loss))
        for term in recipe.objective.terms
    )


def finish(
    trainer: SparseTrainer, params: Arrays, batches: Batches, before: float, n_epochs: int
) -> Arrays:
    """Search from `params` until the objective, once `before`, stops falling. Else warn.

    Unless it `can_finish`, it only warns if the minimum is far, and returns `params`.
    """
    optimizer, layers = trainer.recipe.optimizer, OuterLayers(trainer, batches)
    if optimizer.is_proximal and not optimizer.penalty.l1:
        return params  # A user's constraint is no part of the objective that we could search.
    assert layers.only is not None
    n_passes = max(2 * _PATIENCE, _PASSES_PER_EPOCH * n_epochs)
    keeps, values, arrived = can_finish(trainer.recipe), [], False
    with np.errstate(all="ignore"):
        for best in islice(_search(trainer, layers, params, batches), n_passes):
            values.append(best.value)
            if not keeps and values[0] - best.value > FAR * abs(before):
                warn_of_minimum(values[0], best.value)
                break
            enough = _GAIN * max(abs(best.value), _NEGLIGIBLE * abs(values[0]))
            if arrived := len(values) > _PATIENCE and values[-1 - _PATIENCE] - best.value <= enough:
                break
    if not keeps:
        return params
    if len(values) == n_passes and not arrived:
        warn(
            f"The objective was still falling at {best.value:.4g}, so its minimum is below that. "
            "Raise max_iter, or strengthen the penalty.",
            ConvergenceWarning,
        )
    return {**params, **_named(layers.only, best.weights, params)}


def _search(
    trainer: SparseTrainer, layers: OuterLayers, params: Arrays, batches: Batches
) -> Iterator[Point]:
    layer, penalty = layers.only, trainer.recipe.optimizer.penalty
    assert layer is not None
    assert layers.sparse is not None
    trained, start = trainer.recipe.network.params, _flat(layer, params)
    penalized = _flat(layer, {n: np.full_like(params[n], p.penalized) for n, p in trained.items()})
    l2 = getattr(penalty, "l2", 0) * penalized[:: params[layer.kernel].shape[1 - layer.axis]]
    l1 = penalty.l1 * penalized if penalty.l1 else None

    def evaluate(weights: Array) -> Point:
        value, gradients = trainer.differentiate(_named(layer, weights, params), batches)
        gradient = _flat(layer, gradients)
        if l1 is not None:
            gradient = np.nan_to_num(gradient) - l1 * np.sign(weights)
        return Point(weights, value if math.isfinite(value) else math.inf, gradient)

    return descend(evaluate, start, Curvature(layers.sparse, layers.data, bool(layer.bias), l2), l1)


def _flat(layer: Dense, arrays: Arrays) -> Array:
    """Make one vector of the kernel, with a row for each column of the data, and any bias."""
    kernel = arrays[layer.kernel].T if layer.axis else arrays[layer.kernel]
    return np.append(kernel, arrays[layer.bias]) if layer.bias else kernel.ravel()


def _named(layer: Dense, flat: Array, like: Arrays) -> dict[str, Array]:
    """Undo `_flat`."""
    kernel, bias = np.split(flat, [like[layer.kernel].size])
    arrays = {
        layer.kernel: kernel.reshape(like[layer.kernel].shape, order="F" if layer.axis else "C")
    }
    return arrays | ({layer.bias: bias.reshape(layer.bias_shape)} if layer.bias else {})
