"""Formulas that the builder recognizes, and near misses that it must leave alone."""

import math

import numpy as np
import pytest
from scipy import special

from onnxtrain.backward import gradients
from onnxtrain.graph import Builder, ops_behind
from onnxtrain.runtime import Session

ROOT = math.sqrt(2)


@pytest.mark.parametrize(
    ("formula", "is_gelu"),
    [
        (lambda erf, x: x * (erf(x / ROOT) + 1) * 0.5, True),
        (lambda erf, x: (0.5 * x) * (1 + erf(x * (1 / ROOT))), True),
        (lambda erf, x: ((erf(x / ROOT) + 1) * -3) * x, True),
        (lambda erf, x: x * (erf(x / 1.414) + 1) * 0.5, False),
        (lambda erf, x: x * (erf(x / -ROOT) + 1) * 0.5, False),
        (lambda erf, x: x * (erf(x / ROOT) + 2) * 0.5, False),
        (lambda erf, x: (x + 1) * (erf(x / ROOT) + 1), False),
    ],
)
def test_gelu_written_with_erf(formula, is_gelu):
    g = Builder()
    x = g.input("x", np.float32, [41])
    y = formula(g.Erf, x)
    assert any(op.kind == "Gelu" for op in ops_behind([y])) == is_gelu
    (dx,) = gradients(g, [y], [g.full_like(y, 1)], [x])
    points = np.linspace(-5, 5, 41)
    value, slope = Session.compile(g, {"x": x}, {"y": y, "dx": dx}).run({"x": np.float32(points)})
    above, below = (formula(special.erf, points + shift) for shift in (1e-6, -1e-6))
    np.testing.assert_allclose(value, formula(special.erf, points), atol=5e-6)
    np.testing.assert_allclose(slope, (above - below) / 2e-6, atol=5e-6)
