"""Find the coordinates in which a linear model's features are uncorrelated."""

import numpy as np

from onnxtrain.data.tables import slices
from onnxtrain.graph import Array
from onnxtrain.training.auto.layers import Dense, OuterLayers

#: The most features to whiten. The cost of a step grows with their square.
MOST_FEATURES = 1024


def find_whitener(
    layers: OuterLayers, layer: Dense, l2: float, classifies: bool
) -> tuple[Array, Array]:
    """Give the features' means, and a matrix ``A`` with ``Aᵀ·(covariance + 2·l2)·A ≈ I``.

    A direction in which the features vary by no more than rounding gets a column of zeros, so that
    of equally good weights the fit finds the smallest, in units of the features' spreads.
    """
    means, covariance, resolution = _moments(layers, centred=layer.bias is not None)
    # In units of each feature's spread, or the largest would swamp the others' eigenvalues.
    noise = (resolution * means) ** 2
    varies = np.diag(covariance) > 4 * noise
    curvature = covariance[np.ix_(varies, varies)] + 2 * l2 * np.eye(varies.sum())
    spreads = np.sqrt(np.diag(curvature))
    values, vectors = np.linalg.eigh(curvature / np.outer(spreads, spreads))
    rounding = (noise[varies] / spreads**2 + resolution**2) @ vectors**2
    # scikit-learn's least squares also ignores singular values below a millionth of the largest.
    kept = values > np.maximum(4 * rounding, 1e-12 * values.max(initial=0))
    # With few rows for each feature, classes can be told apart along any faint direction. Steps
    # that reach those as fast as the strong ones find a boundary that holds on no other rows.
    crowding = len(values) / len(layers.data)
    values += 0.3 * crowding if classifies and crowding > 0.1 else 0
    whitener = np.zeros_like(covariance)
    whitener[varies, : kept.sum()] = vectors[:, kept] / np.sqrt(values[kept]) / spreads[:, None]
    return means, whitener


def _moments(layers: OuterLayers, centred: bool) -> tuple[Array, Array, float]:
    """Read every row: one that a sample left out could lie far along a direction of high gain."""
    data, sample = layers.data, layers.features(layers.sample)
    origin = sample.mean(0, np.float64) * centred  # Sums around it lose no digits.
    order, total = data.order(), 0.0
    sums, products = np.zeros_like(origin), np.zeros((len(origin), len(origin)))
    for rows in (order[part] for part in slices(len(order), len(sample))):
        weights = np.ones(len(rows)) if data.sample_weight is None else data.sample_weight[rows]
        x = (layers.features(rows) - origin) * np.sqrt(weights)[:, None]
        total, sums, products = (
            total + weights.sum(),
            sums + np.sqrt(weights) @ x,
            products + x.T @ x,
        )
    shift = sums / total * centred
    covariance = products / total - np.outer(shift, shift)
    return origin + shift, covariance, float(np.finfo(sample.dtype).eps)
