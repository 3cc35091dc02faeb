"""Read from a sample of a tensor's values what its operators do not show."""

import numpy as np

from onnxtrain.graph import Array
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.model.onnx.endings.probabilities import squashing


def distribution_in(values: Array, ending: Ending) -> int | None:
    """Find the axis along which an ending that is no plain softmax sums to 1 all the same.

    Ensembles and mixtures of experts do. `values` has the rows first.
    """
    if ending.link != "identity" and not (ending.wrapped and not ending.normalizes):
        return None
    # Weights of zero give the same in each row, which may sum to 1 by chance.
    ops = squashing(ending.scores) or []
    by_chance = not np.ptp(values, axis=0).any() and not any("Softmax" in op.kind for op in ops)
    return None if by_chance else _sums_to_one(values)


def _sums_to_one(values: Array) -> int | None:
    axes = (a for a in range(values.ndim - 1, 0, -1) if values.shape[a] > 1 and values.min() >= 0)
    return next((axis for axis in axes if np.allclose(values.sum(axis), 1, atol=1e-4)), None)


def may_be_probabilities(values: Array, ending: Ending) -> bool:
    """Tell whether what is read as scores is made from probabilities, and not their logarithm."""
    logarithms = values.max() <= 0 and _sums_to_one(np.exp(values))
    return not logarithms and squashing(ending.scores) is not None
