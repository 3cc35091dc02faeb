"""Elementary functions in vector instructions, within a few units of the last place."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
from numpy.polynomial import chebyshev
from numpy.polynomial.polynomial import polyval

from onnxtrain.graph import Array
from onnxtrain.runtime.jit.nodes import Node, Operand, apply, where

# ln 2 in two parts. The first has so few digits that its product with an exponent is exact.
_LN2 = (0.693145751953125, 1.428606820309417232e-06)


def maximum(a: Operand, b: Operand) -> Node:
    return apply("maximum", a, b)


def minimum(a: Operand, b: Operand) -> Node:
    return apply("minimum", a, b)


def equal(a: Operand, b: Operand) -> Node:
    return apply("equal", a, b)


def sqrt(x: Node) -> Node:
    return apply("sqrt", x)


def rint(x: Node) -> Node:
    whole = 2.0 ** np.finfo(x.dtype).nmant  # From here on, floats have no fraction.
    return where(abs(x) < whole, apply("copysign", abs(x) + whole - whole, x), x)


def floor(x: Node) -> Node:
    return rint(x) - (rint(x) > x)


def exp(x: Node) -> Node:
    half_scale, rest = _exp_parts(x)
    return apply("fma", rest, 2, 2) * half_scale


def expm1(x: Node) -> Node:
    """``exp(x) - 1`` for x ≤ 0."""
    half_scale, rest = _exp_parts(x)
    return apply("fma", 2 * half_scale, rest, 2 * half_scale - 1)


def _exp_parts(x: Node) -> tuple[Node, Node]:
    """``2ⁿ⁻¹`` and ``exp(r) - 1``, where ``x = n·ln 2 + r``. The first runs out to 0 and inf."""
    info = np.finfo(x.dtype)
    x = minimum(maximum(x, info.minexp * math.log(2)), (info.maxexp + 1) * math.log(2))
    # This sum is rounded to a whole number, whose last bits are the exponent bits of the result.
    offset = 2.0**info.nmant + info.maxexp - 2
    bits = apply("fma", x, 1 / math.log(2), offset)
    r = apply("fma", bits - offset, -_LN2[1], apply("fma", bits - offset, -_LN2[0], x))
    series = [1 / math.factorial(k + 1) for k in range(7 if info.bits == 32 else 13)]
    return apply("into_exponent", bits), r * _polynomial(r, series)


def log(x: Node) -> Node:
    info, mantissa = np.finfo(x.dtype), apply("mantissa", x)
    halved = mantissa > math.sqrt(2)
    m = where(halved, 0.5 * mantissa, mantissa)
    n = apply("out_of_exponent", x) - (2.0**info.nmant + info.maxexp - 1) + halved
    s = (m - 1) / (m + 1)  # log(m) = 2·artanh(s)
    series = [2 / (2 * k + 1) for k in range(5 if info.bits == 32 else 11)]
    result = apply("fma", n, math.log(2), s * _polynomial(s * s, series))
    return where(x > 0, where(x < math.inf, result, x), where(equal(x, 0), -math.inf, math.nan))


def sigmoid(x: Node) -> Node:
    return 1 / (1 + exp(-x))


def softplus(x: Node) -> Node:
    small = exp(-abs(x))
    rounded = 1 + small
    return maximum(x, 0) + (log(rounded) + (small - (rounded - 1)) / rounded)


def tanh(x: Node) -> Node:
    e = expm1(-2 * abs(x))
    return apply("copysign", e / (e + 2), x)


def erf(x: Node) -> Node:
    """``1 - exp(-x·q(x))`` with a polynomial q, up to where the result rounds to 1."""
    limit, degree = (4, 10) if x.dtype == np.float32 else (6, 30)
    size = minimum(abs(x), limit)
    q = _polynomial(apply("fma", size, 2 / limit, -1), _erf_series(limit, degree))
    return apply("copysign", expm1(-size * q), x)


@functools.cache
def _erf_series(limit: float, degree: int) -> list[float]:
    def q(t: float) -> float:
        x = (t + 1) * limit / 2
        return -(math.log1p(-math.erf(x)) if x < 1 else math.log(math.erfc(x))) / x

    def fit(function: Callable[[float], float]) -> Array:
        return chebyshev.cheb2poly(chebyshev.chebinterpolate(np.vectorize(function), degree))

    rough = fit(q)  # The second fit takes away the rounding errors of this one.
    return list(rough + fit(lambda t: q(t) - polyval(t, rough)))


def _polynomial(x: Node, coefficients: Sequence[float]) -> Node:
    """Horner's rule. The constant term comes first."""
    result = apply("fma", x, coefficients[-1], coefficients[-2])
    for coefficient in coefficients[-3::-1]:
        result = apply("fma", result, x, coefficient)
    return result
