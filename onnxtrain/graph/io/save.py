"""Write a model atomically, whatever its size."""

import os
import re
import secrets
from contextlib import suppress
from pathlib import Path

import onnx

from onnxtrain.atomic import atomic_write, is_stream
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph.io.external import external_tensors
from onnxtrain.graph.io.load import load_model
from onnxtrain.graph.io.protos import copy_model
from onnxtrain.graph.io.serialization import raw_bytes
from onnxtrain.graph.io.skeleton import Skeleton

# On every system, onnxruntime can map a tensor that starts at a multiple of this.
_ALIGNMENT = 2**16


def save_model(model: onnx.ModelProto | Skeleton, path: str | os.PathLike[str]) -> None:
    """Write a model in the format that `onnx.save` takes from the path's ending."""
    skeleton = model if isinstance(model, Skeleton) else Skeleton(model)
    encoding = onnx.serialization.registry.get_format_from_file_extension(Path(path).suffix)
    if not skeleton.fits_protobuf:
        _save_with_external_data(skeleton, Path(path))
        return
    with atomic_write(path) as file:
        if encoding in (None, "protobuf"):
            file.writelines(skeleton.serialized())
        else:
            onnx.save(skeleton.whole(), file, encoding)


def check_place_for_data(path: Path) -> None:
    if is_stream(path) or path.is_symlink():
        raise ValueError(
            f"A model over 2 GB needs its data beside it, but {str(path)!r} is a link or a stream."
        )


def _save_with_external_data(model: Skeleton, path: Path) -> None:
    """The data goes under a name that is free, so replacing the model's own file commits both."""
    check_place_for_data(path)
    data, outdated = path.with_name(f"{path.name}.data"), _earlier_data(path)
    if os.path.lexists(data):
        data = path.with_name(f"{path.name}.{secrets.token_hex(4)}.data")
    model = model.edited(copy_model(model.proto))
    with atomic_write(data) as file:
        for tensor, array in model.hollow():
            offset = file.seek(-file.tell() % _ALIGNMENT, os.SEEK_CUR)
            file.write(raw_bytes(array))
            tensor.data_location = onnx.TensorProto.EXTERNAL
            entries = {"location": data.name, "offset": offset, "length": array.nbytes}
            for key, value in entries.items():
                tensor.external_data.add(key=key, value=str(value))
    try:
        with atomic_write(path) as file:
            file.write(model.proto.SerializeToString())
    except OSError:
        data.unlink()
        raise
    for each in outdated:
        with suppress(OSError):
            each.unlink()


def _earlier_data(path: Path) -> list[Path]:
    """Find the data of the model at `path`, if its name shows that an earlier save made it."""
    try:
        tensors = external_tensors(load_model(path, weights=False))
    except (OSError, ValueError, UnsupportedModelError):
        return []
    names = {e.value for tensor in tensors for e in tensor.external_data if e.key == "location"}
    ours = re.compile(rf"{re.escape(path.name)}\.[0-9a-f]{{8}}\.data")
    return [path.with_name(name) for name in names if ours.fullmatch(name)]
