"""Carry a fit over to the next one, under `warm_start` and `partial_fit`."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from onnxtrain.data.inputs import steps_to_fit
from onnxtrain.estimator.fitted_model import FittedModel
from onnxtrain.estimator.outputs.opening import check_suits
from onnxtrain.estimator.outputs.output import FileLoss, is_paired
from onnxtrain.estimator.outputs.reading import read_all
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData, Opened, record_for, with_new_labels
from onnxtrain.estimator.tasks import is_onnx
from onnxtrain.graph.io.load import load_skeleton
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.model.lora import describe_adapter
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.sklearn.objectives import split_pipeline, working_steps
from onnxtrain.model.sklearn.searches import SEARCHES
from onnxtrain.model.sklearn.source import ARCHITECTURE, is_fitted, read_weights

# Each partial_fit makes an outline of the model, in which larger tensors count by shape alone.
_COMPARED = 4096


class Identity(dict[str, Any]):
    """What cannot change while a fit is continued. It is pickled as a plain dict."""

    #: The object whose ``"content"`` this has, and the state of its file, if it is a path.
    model: Any
    file: tuple[int, ...] | None

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def checked_identity(
    settings: Settings, previous: FittedModel | None, digest: str | None = None
) -> Identity:
    """Describe a fit. Raise ValueError if it cannot go on from `previous`.

    `digest` is that of a file which has just been read.
    """
    now = Identity(identity_of(settings))
    now.model, now.file = settings.model, _file_state(settings.model)
    if previous is None:
        now["content"] = digest or _content(settings.model)
        return now
    before = previous.identity
    if settings.extends:  # Any head can be extended.
        now["head"] = before.get("head")
    changed = [name for name in now if now[name] != before.get(name)]
    if "model" not in changed and _needs_no_reading(now, before, settings.partial):
        now["content"] = before.get("content")
    elif isinstance(now.model, str | os.PathLike) and now.file is None:
        now["content"] = None
    else:
        now["content"] = _content(settings.model)
    if before.get("content") is not None:  # Release 0.1.0 kept the outline only.
        same = now["content"] == before["content"] or _is_result_of(previous, now)
        changed = [*([] if same else ["model"]), *(name for name in changed if name != "model")]
    if changed:
        raise ValueError(
            f"{changed[0]} has changed since the last fit, which therefore cannot be continued. "
            "Call fit with warm_start=False to start again."
        )
    return now


def identity_of(settings: Settings) -> dict[str, Any]:
    """Describe the parameters that cannot change while a fit is continued."""
    given = settings.constant_inputs or {}
    constants = {name: np.ravel(value).tolist() for name, value in given.items()}
    return {
        "model": _outline(settings.model, settings.predictor),
        "output": settings.output,
        "head": settings.head,
        "dtype": settings.dtype and settings.dtype.name,
        "constant_inputs": constants or None,
        "adapter": describe_adapter(settings.adapter),
        "train_quantized": bool(settings.train_quantized) or None,
    }


def _needs_no_reading(now: Identity, before: Mapping[str, Any], partial: bool) -> bool:
    """A fit needs no file to go on, and each partial_fit must not read the whole model again."""
    if isinstance(now.model, str | os.PathLike):
        known = isinstance(before, Identity) and before.file == now.file
        return now.file is None or (partial and known)
    return partial and isinstance(before, Identity) and before.model is now.model


def _file_state(model: Any) -> tuple[int, ...] | None:
    if not isinstance(model, str | os.PathLike) or not os.path.isfile(model):
        return None
    state = os.stat(model)
    return state.st_ino, state.st_size, state.st_mtime_ns, state.st_ctime_ns


def _is_result_of(previous: FittedModel, now: Identity) -> bool:
    """Tell whether the trained model was saved over its file. A cluster gets that as bytes."""
    if not isinstance(now.model, bytes | str | os.PathLike):
        return False
    source, params = previous.source, previous.state.params
    return isinstance(source, OnnxSource) and now["content"] == source.to_skeleton(params).digest()


def _content(model: Any) -> str:
    """Digest all of a model. An ONNX one is the same as a path, as bytes and as a ModelProto."""
    if model is None:
        return ""
    if not is_onnx(model):
        return _digest(_sklearn_parts(model))
    return (
        Skeleton(model) if isinstance(model, onnx.ModelProto) else load_skeleton(model)
    ).digest()


def _sklearn_parts(model: Any) -> Iterator[bytes]:
    steps, _, predictor = split_pipeline(model)
    yield str(sorted(architecture(model).items())).encode()
    if fitted := is_fitted(predictor):
        yield from (array.tobytes() for array in read_weights(predictor).values())
        yield str(np.asarray(getattr(predictor, "classes_", ())).tolist()).encode()
    for _, step in working_steps(steps) if fitted or not steps_to_fit(steps) else ():
        for name, value in sorted(getattr(step, "__dict__", {}).items()):
            if name.endswith("_") and isinstance(value, np.ndarray) and value.dtype.kind in "fiub":
                yield value.tobytes()


def _outline(model: Any, predictor: Any) -> Any:
    """Describe a model cheaply. Released pickles hold this, so it must not change."""
    if model is None or isinstance(model, str | os.PathLike):
        return model and os.fspath(model)
    if predictor is not None:
        weights = read_weights(predictor) if is_fitted(predictor) else {}
        parts = [array.flat[:_COMPARED].tobytes() for array in weights.values()]
        return architecture(model), _digest(parts)
    if isinstance(model, bytes):
        return _digest([model])
    if isinstance(model, Skeleton):
        model = model.proto
    nodes = model.graph.node
    parts = [f"{node.op_type}{list(node.output)}".encode() for node in nodes]
    lists = (attribute.floats for node in nodes for attribute in node.attribute)
    parts += [np.float32(floats[:_COMPARED]).tobytes() for floats in lists if floats]
    for tensor in model.graph.initializer:
        parts.append(f"{tensor.name}{list(tensor.dims)}".encode())
        if math.prod(tensor.dims) <= _COMPARED and tensor.data_type != onnx.TensorProto.STRING:
            parts.append(b"" if tensor.external_data else numpy_helper.to_array(tensor).tobytes())
    return _digest(parts)


def _digest(parts: Iterable[bytes]) -> str:
    digest = hashlib.sha256()
    for index, part in enumerate(parts):
        digest.update(b" " if index else b"")
        digest.update(part)
    return digest.hexdigest()


def reopen_model(
    settings: Settings, data: FitData, previous: FittedModel
) -> dict[str | None, Opened]:
    """Read new data for the previous fit's model."""
    _check_same_outputs(settings, previous)
    source, schema = previous.source.with_settings(settings.predictor), previous.schema
    rows, opened = source.read_features(schema, data.X), {}
    ys = read_all(previous.readers(schema), rows, data.y)
    for output in previous.outputs:
        loss = output.loss if output.target_shape is None else None
        if loss is None and isinstance(source, OnnxSource) and previous.identity["head"] is None:
            own, classifies = settings.for_output(output.name), output.coding.labels is not None
            recorded = record_for(own, source.model, classifies)
            loss = recorded.loss() if recorded else None
        part, y = source.parts[output.name], ys[output.name]
        opened[output.name] = Opened(part, schema, output.coding, rows, y, loss=loss)
    if not settings.extends:
        return opened
    name, trained = settings.output if previous.identity["head"] is None else None, previous.state
    return {None: with_new_labels(settings, opened[None], data.classes, name, trained.params)}


def _check_same_outputs(settings: Settings, previous: FittedModel) -> None:
    """A loss may change, but not what y is to it."""
    check_suits(settings, [output.name for output in previous.outputs])
    for output in previous.outputs:
        loss = settings.for_output(output.name).loss or output.loss
        if (is_paired(loss), isinstance(loss, FileLoss)) != (
            is_paired(output.loss),
            output.is_loss,
        ):
            raise ValueError(
                "learning_loss reads y in another way than in the last fit, which therefore "
                "cannot be continued. Call fit with warm_start=False to start again."
            )


def warm_start(model: FittedModel, previous: FittedModel) -> FittedModel:
    """Give a prepared model the previous fit's weights, curves and, if it holds, optimizer."""
    state = previous.state.for_new_fit()
    if model.source.arrays is not previous.source.arrays:
        state = replace(state, params=model.state.params)  # Other weights train now.
    elif model.schedule.goes_on_from(previous.schedule):
        return replace(
            model, conditioning=previous.conditioning, state=model.schedule.resume(state)
        )
    return replace(model, state=model.schedule.restart(state, model.state.horizon))


def architecture(model: Any) -> dict[str, Any]:
    """Describe the parameters that a scikit-learn model's weights depend on."""
    steps, _, predictor = split_pipeline(model)
    keys = (key for key in ARCHITECTURE if hasattr(predictor, key))
    shape = {key: np.ravel(getattr(predictor, key)).tolist() for key in keys}
    if isinstance(predictor, SEARCHES):  # The search is not run again.
        params = predictor.get_params(deep=False)
        shape |= {k: str(v) for k, v in params.items() if _is_plain(v) and k != "class_weight"}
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
