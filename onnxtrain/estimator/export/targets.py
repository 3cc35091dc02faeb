"""Undo the transformer of a TransformedTargetRegressor, for which skl2onnx has no converter."""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy.special import expit
from sklearn import preprocessing as pre
from sklearn.pipeline import Pipeline

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.estimator.export.responses import column, joined, logistic
from onnxtrain.graph import Array, Builder, Value
from onnxtrain.model.sklearn.objectives import working_steps

_SCALERS = (pre.MaxAbsScaler, pre.MinMaxScaler, pre.RobustScaler, pre.StandardScaler)
_FUNCTIONS: dict[Any, Callable[[Builder, Value], Value]] = {
    None: lambda g, x: x,
    np.exp: lambda g, x: g.Exp(x),
    np.exp2: lambda g, x: g.Exp(x * np.log(2)),
    np.expm1: lambda g, x: g.Exp(x) - 1,
    np.log: lambda g, x: g.Log(x),
    np.log1p: lambda g, x: g.Log(x + 1),
    np.reciprocal: lambda g, x: 1 / x,
    np.sinh: lambda g, x: (g.Exp(x) - g.Exp(-x)) / 2,
    np.sqrt: lambda g, x: g.Sqrt(x),
    np.square: lambda g, x: x * x,
    expit: logistic,
}


def inverse(g: Builder, transformer: Any, x: Value) -> Value:
    """Write ``transformer.inverse_transform(x)``, for float64 `x`."""
    kind = type(transformer)
    if kind is Pipeline:
        for _, step in reversed(working_steps(transformer.steps)):
            x = inverse(g, step, x)
        return x
    if kind in _SCALERS:
        width = transformer.n_features_in_
        zero, one = np.asarray(transformer.inverse_transform(np.outer([0.0, 1], np.ones(width))))
        return g.Add(x * (one - zero), zero)
    if kind is pre.PowerTransformer:
        x = inverse(g, transformer._scaler, x) if transformer.standardize else x
        undo = _undo_box_cox if transformer.method == "box-cox" else _undo_yeo_johnson
        powers = enumerate(transformer.lambdas_)
        return joined(g, [undo(g, column(g, x, n), power) for n, power in powers], x.dtype)
    if kind is pre.QuantileTransformer:
        if transformer.output_distribution == "normal":  # onnxruntime has no Erf for float64.
            x = (g.cast(g.Erf(g.cast(x / np.sqrt(2), np.float32)), x.dtype) + 1) / 2
        curves = enumerate(transformer.quantiles_.T)
        parts = [interpolated(g, column(g, x, n), transformer.references_, y) for n, y in curves]
        return joined(g, parts, x.dtype)
    is_function = kind is pre.FunctionTransformer
    if is_function and transformer.inverse_func in _FUNCTIONS and not transformer.inv_kw_args:
        return _FUNCTIONS[transformer.inverse_func](g, x)
    functions = ", ".join(function.__name__ for function in _FUNCTIONS if function)
    raise UnsupportedModelError(
        f"The target's {'inverse_func' if is_function else kind.__name__} cannot be written in "
        f"ONNX. Use a scaler, PowerTransformer, QuantileTransformer, or as inverse_func one of "
        f"NumPy's and SciPy's {functions}."
    )


def interpolated(g: Builder, x: Value, knots: Array, values: Array) -> Value:
    """Write ``np.interp`` for one column: add up the part of each segment that `x` has passed."""
    knots, values = np.asarray(knots, float), np.asarray(values, float)
    rises = np.diff(values)
    if not (sloped := rises != 0).any():
        return g.full_like(x, values[0])
    passed = g.Clip((x - knots[:-1][sloped]) / np.diff(knots)[sloped], 0, 1)
    return g.Add(passed @ rises[sloped, None], values[0])


def _undo_box_cox(g: Builder, x: Value, power: float) -> Value:
    return g.Exp(x if abs(power) < 1e-8 else g.Log(x * power + 1) / power)


def _undo_yeo_johnson(g: Builder, x: Value, power: float) -> Value:
    return _undo_box_cox(g, g.Max(x, 0), power) - _undo_box_cox(g, g.Max(-x, 0), 2 - power)
