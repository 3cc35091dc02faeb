"""The formulas that are chosen for the CPU, against NumPy."""

import numpy as np
import pytest
from scipy.special import erf

from onnxtrain.graph import Builder, ops_behind
from onnxtrain.runtime import Session
from onnxtrain.runtime.ort.fusion import cheapen_steps
from tests.support import normal


def cheapened(formula, *arrays):
    """The operators of a formula after the pass, and its result."""
    g = Builder()
    feeds = {f"x{n}": array for n, array in enumerate(arrays)}
    inputs = {name: g.input(name, x.dtype, x.shape) for name, x in feeds.items()}
    (y,) = cheapen_steps(g, [formula(g, *inputs.values())])
    return [op.kind for op in ops_behind([y])], Session.compile(g, inputs, {"y": y}).run(feeds)[0]


@pytest.mark.parametrize(
    ("inner", "rows", "columns", "adds", "n_transposes"),
    [
        (515, 301, 523, False, 1),
        (515, 301, 523, True, 1),
        (1027, 1101, 67, False, 2),
        (1027, 1101, 67, True, 0),
        (15, 301, 523, False, 0),
    ],
)
def test_a_large_transposed_product(inner, rows, columns, adds, n_transposes):
    def formula(g, a, b, c):
        return g.Gemm(a, b, c if adds else None, transA=1, alpha=-0.5, beta=3.0)

    a, b, c = normal(inner, rows), normal(inner, columns), normal(rows, columns)
    kinds, y = cheapened(formula, a, b, c)
    assert kinds.count("Transpose") == n_transposes
    np.testing.assert_allclose(y, -0.5 * np.float64(a).T @ b + 3 * adds * c, atol=2e-4)


@pytest.mark.parametrize(("scale", "shift"), [(0.5, 0.5), (1.5, 0.5), (0.5, 1.5), (2, 2)])
def test_only_the_normal_distribution_is_clipped(scale, shift):
    x = np.float32([*np.linspace(-6, 6, 49), np.inf, -np.inf, np.nan])
    kinds, y = cheapened(lambda g, x: scale * g.Erf(x) + shift, x)
    assert ("HardSigmoid" in kinds) == (scale == shift == 0.5)
    np.testing.assert_allclose(y, scale * erf(x) + shift, atol=1e-6)


@pytest.mark.parametrize(("n_rows", "n_transposes"), [(1031, 2), (31, 0)])
def test_rows_that_are_added_at_repeated_indices(n_rows, n_transposes):
    def formula(g, at, rows):
        table = g.Expand(g.constant(2, np.float32), [57, 131])
        return g.ScatterElements(table, g.Expand(at, rows.shape), rows, reduction="add")

    at, rows = np.random.default_rng(0).integers(-57, 57, (n_rows, 1)), normal(n_rows, 131)
    kinds, y = cheapened(formula, at, rows)
    assert kinds.count("Transpose") == n_transposes
    np.add.at(expected := np.full((57, 131), 2.0), at[:, 0], rows)
    np.testing.assert_allclose(y, expected, atol=1e-5)
