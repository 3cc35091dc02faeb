"""Load ONNX models, which may be damaged or come from a stranger."""

import os
from pathlib import Path
from typing import TypeAlias

import onnx
from google.protobuf.message import DecodeError

from onnxtrain.errors import UnsupportedModelError, shortened
from onnxtrain.graph.io.ordering import sort_nodes
from onnxtrain.graph.io.protos import copy_model, stored_tensors
from onnxtrain.graph.io.validate import check_model, check_model_size, stored_bytes

ModelLike: TypeAlias = onnx.ModelProto | bytes | str | os.PathLike[str]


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
    path = None if isinstance(model, onnx.ModelProto | bytes) else Path(model)
    label = "The model" if path is None else repr(str(path))
    try:
        proto = model if isinstance(model, onnx.ModelProto) else _parse(model, label)
        if not proto.graph.output or not proto.opset_import:
            raise ValueError(f"{label} is not an ONNX model: it has no outputs or no opset.")
        check_model(proto)  # Before the copy, which overflows the stack on very deep nesting.
        if proto is model:
            proto = copy_model(proto)
        sort_nodes(proto)
        if weights:
            _read_external_data(proto, path)
    except UnsupportedModelError as error:
        raise UnsupportedModelError(f"{label} cannot be used: {error}") from None
    return proto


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


def _read_external_data(proto: onnx.ModelProto, path: Path | None) -> None:
    tensors = [t for t in stored_tensors(proto) if t.data_location == onnx.TensorProto.EXTERNAL]
    if not tensors:
        return
    if path is None:
        raise ValueError("The model refers to external data. Pass the path of its file instead.")
    check_model_size(path.stat().st_size + sum(map(stored_bytes, tensors)))
    for tensor in tensors:
        try:
            tensor.raw_data = _read_tensor(tensor, path)
        except (OSError, ValueError) as error:
            raise UnsupportedModelError(
                f"the external data of tensor {tensor.name!r} is unusable: {shortened(error)}."
            ) from None
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")


def _read_tensor(tensor: onnx.TensorProto, model: Path) -> bytes:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, length = entries.get("location", ""), stored_bytes(tensor)
    path, offset = _locate(location, model), int(entries.get("offset", 0))
    if int(entries.get("length", length)) != length:
        raise ValueError(f"its shape needs {length:,} bytes, but its length is {entries['length']}")
    if not 0 <= offset <= path.stat().st_size - length:
        raise ValueError(f"{location!r} is truncated: it lacks {length:,} bytes at {offset:,}")
    with path.open("rb") as file:
        file.seek(offset)
        return file.read(length)


def _locate(location: str, model: Path) -> Path:
    """The file that `location` names. Any other file's bytes would leak into the trained model."""
    relative = Path(location)
    path = Path(os.path.realpath(model.parent / relative))
    # In Hugging Face's cache, the model and its data are both links into one folder of blobs.
    homes = (model.parent.resolve(), model.resolve().parent)
    if relative.anchor or ".." in relative.parts or not any(map(path.is_relative_to, homes)):
        raise ValueError(f"{location!r} points outside the model's folder")
    if not path.is_file():
        raise ValueError(f"there is no file {location!r} in the model's folder")
    return path
