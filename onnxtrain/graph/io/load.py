"""Load ONNX models, which may be damaged or come from a stranger."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from onnxtrain.errors import UnsupportedModelError, shortened
from onnxtrain.graph.io.external import Extent, MappedFile, as_array, external_tensors
from onnxtrain.graph.io.ordering import sort_nodes
from onnxtrain.graph.io.protos import copy_model
from onnxtrain.graph.io.skeleton import Skeleton, large_initializers
from onnxtrain.graph.io.validate import check_model, check_model_size, stored_bytes

ModelLike: TypeAlias = onnx.ModelProto | bytes | str | os.PathLike[str]

# Less external data than this is copied, which leaves its file free to change.
_LEAST_TO_MAP = 2**28


def load_model(model: ModelLike, *, weights: bool = True) -> onnx.ModelProto:
    """A checked, private copy of a model or of the model in a file, with its nodes in order.

    With `weights`, its external data is read in.

    Raises
    ------
    ValueError
        If it is not an ONNX model.
    UnsupportedModelError
        If it is malformed or beyond the limits, or its external data is unusable.
    """
    if not isinstance(model, onnx.ModelProto | bytes | str | os.PathLike):
        raise TypeError(f"model must be an onnx.ModelProto or a path, not {type(model).__name__}.")
    with _naming(model) as label:
        proto = model if isinstance(model, onnx.ModelProto) else _parse(model, label)
        if not proto.graph.output or not proto.opset_import:
            raise ValueError(f"{label} is not an ONNX model: it has no outputs or no opset.")
        check_model(proto)  # Before the copy, which overflows the stack on very deep nesting.
        if proto is model:
            proto = copy_model(proto)
        sort_nodes(proto)
        if weights:
            _read_external_data(proto, model)
    return proto


def load_skeleton(model: ModelLike | Skeleton) -> Skeleton:
    """Do as `load_model` does, for a model of any size. Much external data is mapped, not read."""
    if isinstance(model, Skeleton):
        return model.edited(copy_model(model.proto))
    proto = load_model(model, weights=False)
    large = [t for t in large_initializers(proto) if t.data_location == onnx.TensorProto.EXTERNAL]
    with _naming(model):
        extents = [Extent.take_from(tensor, _path_of(model)) for tensor in large]
        _read_external_data(proto, model)
    maps = sum(extent.length for extent in extents) >= _LEAST_TO_MAP
    # A map of a file for each tensor would use up the process's descriptors.
    paths = {extent.path for extent in extents if maps}
    files = {path: MappedFile(path) for path in paths} if len(paths) <= 256 else {}
    weights = {
        tensor.name: as_array(tensor, files[extent.path].content, extent.offset)
        if files
        else as_array(tensor, extent.read())
        for tensor, extent in zip(large, extents, strict=True)
    }
    inline = Skeleton.take_from(proto)
    return Skeleton(inline.proto, {**inline.weights, **weights}, tuple(files.values()))


@contextmanager
def _naming(model: ModelLike) -> Iterator[str]:
    label = "The model" if isinstance(model, onnx.ModelProto | bytes) else repr(str(Path(model)))
    try:
        yield label
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{label} cannot be used: {error}") from None


def _parse(source: bytes | str | os.PathLike[str], label: str) -> onnx.ModelProto:
    if isinstance(source, bytes):
        check_model_size(len(source))
    else:
        check_model_size(os.path.getsize(source))
        if not os.path.isfile(source):
            raise ValueError(f"{label} is not an ONNX model: it is a folder, a pipe or a device.")
        source = Path(source).read_bytes()
    try:
        return onnx.ModelProto.FromString(source)
    except UnicodeDecodeError:  # Only protobuf's Python parser checks this itself.
        raise ValueError(f"{label} is damaged: a name in it is not UTF-8 text.") from None
    except DecodeError as error:
        raise ValueError(
            f"{label} is not an ONNX model, or is truncated or nested too deeply: "
            f"{shortened(error)}"
        ) from None


def _path_of(model: ModelLike) -> Path:
    if isinstance(model, onnx.ModelProto | bytes):
        raise ValueError("The model refers to external data. Pass the path of its file instead.")
    return Path(model)


def _read_external_data(proto: onnx.ModelProto, model: ModelLike) -> None:
    if tensors := external_tensors(proto):
        path = _path_of(model)
        check_model_size(path.stat().st_size + sum(map(stored_bytes, tensors)))
        for tensor in tensors:
            tensor.raw_data = Extent.take_from(tensor, path).read()
