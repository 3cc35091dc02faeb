"""What a fit takes over from the one before it, under `warm_start` and `partial_fit`."""

from __future__ import annotations

import hashlib
import math
import os
from dataclasses import replace
from typing import Any

import numpy as np
import onnx

from onnxtrain.estimator.fitted import Fitted
from onnxtrain.estimator.settings import Settings
from onnxtrain.model.sklearn.objectives import split_pipeline, working_steps
from onnxtrain.model.sklearn.source import ARCHITECTURE, is_fitted, read_weights
from onnxtrain.model.source import Source

# Each partial_fit checks that the model is the same, so larger tensors count by their shape alone.
_COMPARED = 4096


def identity_of(settings: Settings) -> dict[str, Any]:
    """The parameters that cannot change while a fit is continued."""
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
        return architecture(model), _digest(
            [a.flat[:_COMPARED].tobytes() for a in weights.values()]
        )
    if isinstance(model, bytes):
        return _digest([model])
    nodes = model.graph.node
    parts = [f"{node.op_type}{list(node.output)}".encode() for node in nodes]
    parts += [
        np.float32(a.floats[:_COMPARED]).tobytes()
        for node in nodes
        for a in node.attribute
        if a.floats
    ]
    for tensor in model.graph.initializer:
        parts.append(f"{tensor.name}{list(tensor.dims)}".encode())
        if math.prod(tensor.dims) <= _COMPARED and tensor.data_type != onnx.TensorProto.STRING:
            parts.append(
                onnx.numpy_helper.to_array(tensor).tobytes() if not tensor.external_data else b""
            )
    return _digest(parts)


def _digest(parts: list[bytes]) -> str:
    return hashlib.sha256(b" ".join(parts)).hexdigest()


def continued_source(settings: Settings, previous: Fitted) -> Source:
    """The last fit's model, with the settings that the estimator's scikit-learn model now has."""
    now = identity_of(settings)
    if changed := [name for name in now if now[name] != previous.identity[name]]:
        raise ValueError(
            f"{changed[0]} has changed since the last fit, which therefore cannot be continued. "
            "Call fit with warm_start=False to start again."
        )
    return previous.source.with_settings(settings.predictor)


def continuing(start: Fitted, previous: Fitted | None, partial: bool) -> Fitted:
    """`start`, with its first weights and with all that it can take over from the last fit."""
    same_weights = previous is not None and start.source.arrays is previous.source.arrays
    if previous is not None and same_weights:
        weights = previous.progress.weights
    else:
        weights = {**start.network.weights, **start.network.statistics}
    if previous is None:
        return replace(start, progress=replace(start.progress, weights=weights))
    progress = replace(previous.progress.for_new_fit(), weights=weights)
    same_rule = type(start.rule) is type(previous.rule) and start.automatic == previous.automatic
    # An automatic schedule has run down by the end of a fit, so the next fit needs its own.
    if same_weights and same_rule and (partial or not start.automatic):
        slowdowns = 0 if start.automatic else progress.slowdowns
        progress = replace(progress, slowdowns=slowdowns)
        return replace(start, conditioning=previous.conditioning, progress=progress)
    progress = replace(progress, memory={}, steps=0, found_rate=None, slowdowns=0)
    if start.automatic:
        progress = replace(progress, horizon=start.progress.horizon, found_at=progress.epoch)
    return replace(start, progress=progress)


def architecture(model: Any) -> dict[str, Any]:
    """What a scikit-learn model's weights depend on."""
    steps, _, predictor = split_pipeline(model)
    shape = {
        key: np.ravel(getattr(predictor, key)).tolist()
        for key in ARCHITECTURE
        if hasattr(predictor, key)
    }
    for name, step in working_steps(steps):
        params = step.get_params() if hasattr(step, "get_params") else {}
        shape[name] = type(step).__name__
        shape |= {f"{name}__{key}": str(value) for key, value in params.items() if _is_plain(value)}
    return {"the type": type(predictor).__name__, **shape}


def _is_plain(value: Any) -> bool:
    """Whether a parameter prints the same in every process. Those of nested steps come apart."""
    if isinstance(value, dict):
        value = list(value.items())
    if isinstance(value, list | tuple):
        return all(map(_is_plain, value))
    return isinstance(value, str | int | float | np.generic | np.ndarray | None)
