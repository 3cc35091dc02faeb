"""Carry a fit over to the next one, under `warm_start` and `partial_fit`."""

import hashlib
import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxtrain.data.targets import check_rows
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData, Opened
from onnxtrain.model.sklearn.objectives import split_pipeline, working_steps
from onnxtrain.model.sklearn.source import ARCHITECTURE, is_fitted, read_weights

# Each partial_fit checks that the model is the same, so larger tensors count by their shape alone.
_COMPARED = 4096


def identity_of(settings: Settings) -> dict[str, Any]:
    """Describe the parameters that cannot change while a fit is continued."""
    return {
        "model": _model_identity(settings.model, settings.predictor),
        "output": settings.output,
        "head": settings.head,
        "dtype": settings.dtype and settings.dtype.name,
    }


def _model_identity(model: Any, predictor: Any) -> Any:
    if model is None or isinstance(model, str | os.PathLike):
        return model and os.fspath(model)
    if predictor is not None:
        weights = read_weights(predictor) if is_fitted(predictor) else {}
        parts = [array.flat[:_COMPARED].tobytes() for array in weights.values()]
        return architecture(model), _digest(parts)
    if isinstance(model, bytes):
        return _digest([model])
    nodes = model.graph.node
    parts = [f"{node.op_type}{list(node.output)}".encode() for node in nodes]
    lists = (attribute.floats for node in nodes for attribute in node.attribute)
    parts += [np.float32(floats[:_COMPARED]).tobytes() for floats in lists if floats]
    for tensor in model.graph.initializer:
        parts.append(f"{tensor.name}{list(tensor.dims)}".encode())
        if math.prod(tensor.dims) <= _COMPARED and tensor.data_type != onnx.TensorProto.STRING:
            parts.append(b"" if tensor.external_data else numpy_helper.to_array(tensor).tobytes())
    return _digest(parts)


def _digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b" ".join(parts)).hexdigest()


def reopen_model(settings: Settings, data: FitData, previous: FittedModel) -> Opened:
    """Read new data for the previous fit's model, unless the estimator now has another."""
    now = identity_of(settings)
    if changed := [name for name in now if now[name] != previous.identity[name]]:
        raise ValueError(
            f"{changed[0]} has changed since the last fit, which therefore cannot be continued. "
            "Call fit with warm_start=False to start again."
        )
    source = previous.source.with_settings(settings.predictor)
    rows = source.read_features(previous.schema, data.X)
    check_rows(rows, y := previous.coding.read(data.y))
    return Opened(source, previous.schema, previous.coding, rows, y)


def warm_start(model: FittedModel, previous: FittedModel, partial: bool) -> FittedModel:
    """Give a prepared model the previous fit's weights, curves and, if it holds, optimizer."""
    state = previous.state.for_new_fit()
    if model.source.arrays is not previous.source.arrays:
        state = replace(state, params=model.state.params)  # Other weights train now.
    elif model.schedule.goes_on_from(previous.schedule, partial):
        return replace(
            model, conditioning=previous.conditioning, state=model.schedule.resume(state)
        )
    return replace(model, state=model.schedule.restart(state, model.state.horizon))


def architecture(model: Any) -> dict[str, Any]:
    """Describe the parameters that a scikit-learn model's weights depend on."""
    steps, _, predictor = split_pipeline(model)
    keys = (key for key in ARCHITECTURE if hasattr(predictor, key))
    shape = {key: np.ravel(getattr(predictor, key)).tolist() for key in keys}
    for name, step in working_steps(steps):
        params = step.get_params() if hasattr(step, "get_params") else {}
        shape[name] = type(step).__name__
        shape |= {f"{name}__{key}": str(value) for key, value in params.items() if _is_plain(value)}
    return {"the type": type(predictor).__name__, **shape}


def _is_plain(value: Any) -> bool:
    """Tell whether a parameter prints the same in every process, as no nested step does."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | np.generic | np.ndarray | None)
