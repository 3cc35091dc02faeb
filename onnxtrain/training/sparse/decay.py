"""Follow a weight through the steps of plain SGD that do not read it, without taking them.

Under the penalty ``l1·Σ|w| + l2·Σw²``, such a step multiplies it by ``1 − 2·l2·η``, and then moves
it by ``l1·η`` toward 0. Any number of them has the same form as one: see `shrunk`.
"""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from onnxtrain.graph import Array

#: The scale and the shift of no step at all.
UNMOVED = np.array([1.0, 0.0])
# The steps of one `Decay` may scale a weight by e to this power, up or down.
_RANGE = 100.0


def shrunk(weights: Array, scale: float, shift: float) -> Array:
    """Scale the weights, and then move them by `shift` toward 0."""
    scaled = weights * float(scale)
    if shift:
        scaled -= np.clip(scaled, -float(shift), float(shift))
    return scaled


def _factors(l2: float, rates: Array) -> Array:
    factors = 1 - 2 * l2 * rates.astype(np.float64)
    return np.where(factors == 0, 1e-40, factors)


def longest_decay(l2: float, rates: Array) -> int:
    """Give the most of these steps that one `Decay` can hold in float64."""
    steepest = np.abs(np.log(np.abs(_factors(l2, rates)))).max()
    return len(rates) if steepest * len(rates) < _RANGE else max(1, int(_RANGE / steepest))


class Decay:
    """Some steps in a row, with their `rates` and their numbers of rows.

    Before step ``t``, a weight that no step has read is ``scale[t]·max(0, level − floor[t])``, up
    to its sign. Its level stays the same throughout.
    """

    def __init__(self, l1: float, l2: float, rates: Array, n_rows: Array) -> None:
        self._l1, self._l2, self._n_rows = l1, l2, n_rows
        self._scale = np.cumprod([1, *_factors(l2, rates)])
        size = np.abs(self._scale)
        self._floor = floor = np.cumsum([0, *(l1 * rates / size[1:])])
        # A step's penalty on the weight is a polynomial in its level. These are the sums of the
        # coefficients from each step on, which lose no digits as the terms dwindle.
        linear, square = l1 * size, l2 * size**2
        terms = np.array([floor * (square * floor - linear), linear - 2 * square * floor, square])
        self._to_come = np.cumsum((terms * np.append(n_rows, 0))[:, ::-1], axis=1)[:, ::-1].copy()

    def catch_up(self, rows: Array, since: Array, now: int) -> float:
        """Take each of `rows`, in place, through the steps from its `since` up to `now`.

        Returns their penalty before each of those steps, times its number of rows, summed.
        """
        then, rows = self._scale.take(since), rows[:, None] if rows.ndim == 1 else rows
        if not self._l1:
            ahead = self._to_come[2]
            totals = np.einsum("ij,ij->i", rows, rows) * (ahead.take(since) - ahead[now]) / then**2
            rows *= (self._scale[now] / then).astype(rows.dtype)[:, None]
            return float(totals.sum())
        flat = rows.reshape(-1)
        owners = (alive := np.flatnonzero(flat != 0)) // rows.shape[1]
        start, plain = since.take(owners), flat.take(alive) / then.take(owners)
        level = np.abs(plain) + self._floor.take(start)
        left, stop = np.maximum(level - self._floor[now], 0), np.full(len(level), now)
        stop[left == 0] = np.searchsorted(self._floor[:now], level[left == 0])
        flat[alive] = np.copysign(left, plain) * self._scale[now]
        stop = np.maximum(start, stop)
        constant, linear, square = (x.take(start) - x.take(stop) for x in self._to_come)
        return float((constant + level * (linear + level * square)).sum())

    def pass_over(self, idle: "IdleWeights", moved: Array) -> tuple[float, Array]:
        """Give the sum that `catch_up` would for idle weights, and their new scale and shift."""
        scales = moved[0] * self._scale
        shifts = np.abs(self._scale) * (moved[1] + self._floor)
        total = idle.penalty(scales[:-1], shifts[:-1]) @ self._n_rows
        return float(total), np.array([scales[-1], shifts[-1]])


class IdleWeights:
    """The weights that a whole fit does not read. They count only for the penalty."""

    def __init__(self, l1: float, l2: float, tables: Sequence[tuple[Array, Array]]) -> None:
        """Each table comes with the numbers of the rows that are not idle."""
        self._l1, self._l2, self._tables = l1, l2, tables

    def penalty(self, scales: Array, shifts: Array) -> Array:
        """Compute the penalty on the weights after `shrunk`, for each scale and shift."""
        scales = np.abs(scales)
        if not self._l1:
            return np.asarray(self._l2 * scales**2 * self._squares)
        sizes, sums, squares = self._sorted
        with np.errstate(all="ignore"):
            count = len(sizes) - np.searchsorted(sizes, (shifts / scales).astype(sizes.dtype))
        first, second = scales * sums[count], scales**2 * squares[count]
        second += shifts * (count * shifts - 2 * first)
        return np.asarray(self._l1 * (first - count * shifts) + self._l2 * second)

    @cached_property
    def _squares(self) -> float:
        norms = ((np.einsum("ij,ij->i", table, table), used) for table, used in self._tables)
        return float(sum(np.delete(each, used).sum(dtype=np.float64) for each, used in norms))

    @cached_property
    def _sorted(self) -> tuple[Array, Array, Array]:
        """The sizes, and for each number of the largest ones, their sum and that of the squares."""
        parts = [np.delete(table, used, axis=0).ravel("K") for table, used in self._tables]
        sizes = np.concatenate([np.zeros(0, np.float32), *(np.abs(x[x != 0]) for x in parts)])
        sizes.sort()
        sums = np.append(0.0, sizes[::-1])
        squares = sums**2
        return sizes, np.cumsum(sums, out=sums), np.cumsum(squares, out=squares)
