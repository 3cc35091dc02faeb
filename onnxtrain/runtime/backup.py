"""Keep a copy of a state that is about to be overwritten."""

import mmap
import tempfile
import weakref
from contextlib import suppress
from functools import cached_property
from typing import IO

import numpy as np

from onnxtrain.graph import Array, Arrays

_MOST_BYTES_IN_MEMORY = 2**26


class Backup:
    """Room for one copy, which each next one replaces: new memory is many times as slow to fill.

    A large copy goes to a file without a name, and takes memory only when it is read.
    """

    def __init__(self) -> None:
        self._arrays: dict[str, Array] = {}

    def copy(self, arrays: Arrays) -> dict[str, Array]:
        if sum(array.nbytes for array in arrays.values()) > _MOST_BYTES_IN_MEMORY:
            with suppress(OSError):  # The disk may be full.
                return self._on_disk(arrays)
        self._arrays = self._arrays or {name: np.empty_like(x) for name, x in arrays.items()}
        for name, array in arrays.items():
            self._arrays[name][...] = array
        return self._arrays

    def _on_disk(self, arrays: Arrays) -> dict[str, Array]:
        file, starts = self._file, {}
        file.seek(0)
        for name, array in arrays.items():
            starts[name] = file.tell()
            file.write(array.data)
        file.flush()
        mapped = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)
        return {
            name: np.ndarray(x.shape, x.dtype, mapped, starts[name]) for name, x in arrays.items()
        }

    @cached_property
    def _file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, _close, file)
        return file


def _close(file: IO[bytes]) -> None:
    with suppress(OSError):  # It would try again to write what did not fit.
        file.close()
