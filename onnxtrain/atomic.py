"""Write a file whole or not at all."""

import contextlib
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO


@contextmanager
def atomic_write(target: str | os.PathLike[str]) -> Iterator[BinaryIO]:
    """Open a draft that takes the place of `target` once it is complete and on the disk.

    The draft lies beside `target`, and its name begins with that of `target`.
    """
    if is_stream(target):
        with open(target, "wb") as stream:
            yield stream
        return
    path = Path(target).resolve()
    draft = path.with_name(f"{path.name[:50]}.{secrets.token_hex(8)}.part")
    try:
        with open(draft, "xb") as file:
            if path.exists():
                shutil.copymode(path, draft)
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(draft, path)
    except OSError as error:
        raise OSError(error.errno, error.strerror or str(error), os.fspath(target)) from None
    finally:
        with contextlib.suppress(OSError):
            draft.unlink()


def is_stream(path: str | os.PathLike[str]) -> bool:
    """Tell whether `path` is a pipe or a device, which a rename would destroy."""
    return os.path.exists(path) and not os.path.isfile(path)
