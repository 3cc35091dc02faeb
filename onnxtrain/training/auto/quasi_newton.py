"""L-BFGS for an objective whose coordinates differ widely in curvature, and may have an L1 penalty.

SciPy's cannot follow a preconditioner that changes or cross L1's kinks, and with a million weights
its own work takes several times as long as the objective.
"""

import math
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from onnxtrain.graph import Array

_MEMORY = 8
# A step must gain this share of what the slope promises.
_ARMIJO = 1e-4


@dataclass(frozen=True)
class Point:
    weights: Array
    value: float
    #: The gradient of all but the L1 penalty.
    gradient: Array


class Preconditioner(Protocol):
    """A rough Hessian."""

    def observe(self, step: Array, bend: float) -> None:
        """Learn from a step, whose product with the change of the gradient was `bend`."""

    def inverse(self) -> Callable[[Array], Array]:
        """Give the function that multiplies a vector by the inverse."""


def dot(a: Array, b: Array) -> float:
    """Multiply two vectors without BLAS, whose sums depend on its number of threads."""
    return float(np.einsum("i,i", a, b))


def descend(
    evaluate: Callable[[Array], Point],
    weights: Array,
    preconditioner: Preconditioner,
    l1: Array | None,
) -> Iterator[Point]:
    """Yield the best point so far after each evaluation, until no direction leads down.

    With `l1`, a strength for each weight, no step takes a weight across zero, as in OWL-QN.
    """
    yield (here := evaluate(weights))
    pairs: deque[tuple[Array, Array, float]] = deque(maxlen=_MEMORY)
    while True:
        slope = here.gradient if l1 is None else _steepest(here, l1)
        direction = _direction(slope, pairs, preconditioner.inverse())
        if l1 is not None:
            direction[(l1 > 0) & (here.weights == 0) & (direction * slope >= 0)] = 0
        if not (promise := dot(slope, direction)) < 0:
            if not pairs:
                return
            pairs.clear()
            continue
        size = 1.0
        while True:
            weights = here.weights + size * direction
            if l1 is not None:
                weights[(l1 > 0) & (weights * here.weights < 0)] = 0
            there = evaluate(weights)
            if (rise := there.value - here.value) <= _ARMIJO * size * promise:
                break
            yield here
            # The lowest point of the parabola through both values.
            best = -promise * size / (2 * (rise - promise * size)) if math.isfinite(rise) else 0
            size *= min(max(best, 0.01), 0.5)
        step, change = there.weights - here.weights, there.gradient - here.gradient
        if (bend := dot(step, change)) > 0:
            pairs.append((step, change, bend))
            preconditioner.observe(step, bend)
        yield (here := there)


def _steepest(point: Point, l1: Array) -> Array:
    """Give the subgradient that is nearest to zero."""
    at_zero = point.gradient - np.clip(point.gradient, -l1, l1)
    elsewhere = point.gradient + l1 * np.sign(point.weights)
    return np.asarray(np.where(point.weights == 0, at_zero, elsewhere))


def _direction(
    slope: Array, pairs: deque[tuple[Array, Array, float]], solve: Callable[[Array], Array]
) -> Array:
    """Multiply the downward slope by the inverse Hessian, in the two-loop recursion."""
    vector, shares = -slope, []
    for step, change, bend in reversed(pairs):
        shares.append(dot(step, vector) / bend)
        vector -= shares[-1] * change
    vector = solve(vector)
    if pairs:
        _, change, bend = pairs[-1]
        vector *= bend / dot(change, solve(change))
    for step, change, bend in pairs:
        vector += (shares.pop() - dot(change, vector) / bend) * step
    return np.asarray(vector)
