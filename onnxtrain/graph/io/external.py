"""Read a model's external data, or map it into memory."""

import mmap
import os
import weakref
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Self

import numpy as np
import onnx

from onnxtrain.errors import UnsupportedModelError, shortened
from onnxtrain.graph.io.protos import stored_tensors
from onnxtrain.graph.io.validate import stored_bytes
from onnxtrain.graph.schemas import to_dtype
from onnxtrain.graph.values import Array


def external_tensors(model: onnx.ModelProto) -> list[onnx.TensorProto]:
    return [t for t in stored_tensors(model) if t.data_location == onnx.TensorProto.EXTERNAL]


@dataclass(frozen=True)
class Extent:
    """Where a tensor's bytes lie."""

    path: Path
    offset: int
    length: int

    @classmethod
    def take_from(cls, tensor: onnx.TensorProto, model: Path) -> Self:
        """Check what a tensor of the file `model` refers to, and leave the tensor hollow."""
        entries = {entry.key: entry.value for entry in tensor.external_data}
        location, length = entries.get("location", ""), stored_bytes(tensor)
        try:
            path, offset = _locate(location, model), int(entries.get("offset", 0))
            if int(given := entries.get("length", length)) != length:
                raise ValueError(f"its shape needs {length:,} bytes, but its length is {given}")
            with path.open("rb") as file:
                size = file.seek(0, os.SEEK_END)
            if not 0 <= offset <= size - length:
                raise ValueError(
                    f"{location!r} is truncated: it lacks {length:,} bytes at {offset:,}"
                )
        except (OSError, ValueError) as error:
            raise UnsupportedModelError(
                f"the external data of tensor {tensor.name!r} is unusable: {shortened(error)}."
            ) from None
        tensor.ClearField("data_location")
        tensor.ClearField("external_data")
        return cls(path, offset, length)

    def read(self) -> bytes:
        with self.path.open("rb") as file:
            file.seek(self.offset)
            return file.read(self.length)


class MappedFile:
    """A file that arrays are views of. It may be replaced or deleted, but not written to."""

    def __init__(self, path: Path) -> None:
        self._path, self._descriptor = path, os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self.content = mmap.mmap(self._descriptor, 0, access=mmap.ACCESS_READ)
        self._seen, self._checksum = self._state(), zlib.crc32(self.content)

    def _state(self) -> tuple[int, int]:
        state = os.fstat(self._descriptor)
        return state.st_size, state.st_mtime_ns

    def check(self) -> None:
        """Raise ValueError if the mapped bytes have changed. A new date alone does no harm."""
        if (state := self._state()) == self._seen:
            return
        if state[0] < len(self.content) or zlib.crc32(self.content) != self._checksum:
            raise ValueError(
                f"{str(self._path)!r} has been written to since the model was opened, and its "
                "weights are read from there. Restore its content. trained_coef_ still has what "
                "was trained."
            )
        self._seen = state


def as_array(tensor: onnx.TensorProto, content: bytes | mmap.mmap, offset: int = 0) -> Array:
    """View a tensor's bytes. They are copied only if a kernel could not read them as they lie."""
    dtype = to_dtype(tensor.data_type)
    view = np.ndarray(tuple(tensor.dims), dtype.newbyteorder("<"), content, offset)
    return np.require(view, dtype, ["ALIGNED"])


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
