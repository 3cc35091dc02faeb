"""Estimate how a linear model's objective bends, from the columns of its sparse matrix."""

from collections.abc import Callable, Iterator

import numpy as np

from onnxtrain.data.sparse import Csr, Selection
from onnxtrain.data.tables import Dataset
from onnxtrain.graph import Array
from onnxtrain.training.auto.quasi_newton import dot

# So many of the columns with most entries have their correlations measured.
_COMMON = 128
# A variance below this share of the mean square is only rounding.
_ROUNDING = 1e-11
# Columns that cancel exactly, as two one-hot groups do, count as having this share of a variance.
_CANCELLED = 1e-3


class Curvature:
    """A rough Hessian: the columns' covariance times a factor for the loss, plus the penalty's.

    Its vectors hold a row of weights for each column, and then one for the bias, if any.
    """

    def __init__(self, x: Selection, data: Dataset, bias: bool, l2: Array) -> None:
        """`l2` has the penalty's strength for each of those rows."""
        counts, means, squares = np.zeros((3, x.height))
        for shares, matrix in _weighted(x, data):
            counts += np.bincount(matrix.indices, minlength=x.height)
            means += shares @ matrix * bias
            squares += shares @ matrix.power(2)
        variances = squares - means**2
        varies = variances > _ROUNDING * squares
        common = np.argsort(-counts * varies, kind="stable")[: min(_COMMON, varies.sum())]
        self._common, self._covariance = common, _covariance(x, data, common, means[common])
        variances = np.append(np.where(varies, variances, squares), [1] * bias)
        self._variances, self._means = variances.astype(x.dtype), means.astype(x.dtype)
        self._bias, self._of_penalty, self._of_loss = bias, 2 * l2, 1.0

    def observe(self, step: Array, bend: float) -> None:
        rows = step.reshape(len(self._variances), -1)
        squares = np.einsum("ij,ij->i", rows, rows)
        of_loss = bend - dot(squares, self._of_penalty)
        if self._bias:
            squares[-1] = np.square(rows[-1] + np.einsum("i,ij", self._means, rows[:-1])).sum()
        squares[self._common], common = 0, rows[self._common]
        length = dot(squares, self._variances) + (common * (self._covariance @ common)).sum()
        if of_loss > 0 and length > 0:
            self._of_loss = of_loss / float(length)

    def inverse(self) -> Callable[[Array], Array]:
        diagonal = self._of_loss * self._variances + self._of_penalty
        factors = np.where(diagonal > 0, 1 / diagonal, 0)[:, None]
        penalty = np.diag(self._of_penalty[self._common])
        block = np.linalg.inv(self._of_loss * self._covariance + penalty)

        def solve(vector: Array) -> Array:
            rows = vector.reshape(len(factors), -1).copy()
            if self._bias:  # As if the columns were centred.
                rows[:-1] -= self._means[:, None] * rows[-1]
            common = block @ rows[self._common]
            rows *= factors
            rows[self._common] = common
            if self._bias:
                rows[-1] -= np.einsum("i,ij", self._means, rows[:-1])
            return rows.ravel()

        return solve


def _weighted(x: Selection, data: Dataset) -> Iterator[tuple[Array, Csr]]:
    """Yield pieces of the matrix, with each row's share of all the sample weights."""
    order, weights = data.order(), data.sample_weight
    total = len(order) if weights is None else weights[order].sum(dtype=np.float64)
    for rows, matrix in x.pieces(order):
        shares = np.ones(len(rows)) if weights is None else weights[rows].astype(np.float64)
        yield shares / total, matrix.astype(np.float64)


def _covariance(x: Selection, data: Dataset, columns: Array, means: Array) -> Array:
    """Measure the covariance of some columns that vary, and make sure that it has an inverse."""
    covariance = -np.outer(means, means)
    for shares, matrix in _weighted(x, data):
        part = matrix[:, columns]
        covariance += (part.T @ part.multiply(shares[:, None])).toarray()
    scales = np.sqrt(np.outer(*[covariance.diagonal()] * 2))
    values, vectors = np.linalg.eigh(covariance / scales)
    values = np.where(values > _ROUNDING, values, _CANCELLED)
    return np.asarray((vectors * values) @ vectors.T * scales)
