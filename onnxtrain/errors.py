"""Our exceptions and warnings. Bad data and parameters raise `ValueError` or `TypeError`."""

import inspect
import itertools
import os
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager


class OnnxTrainError(Exception):
    """Base class of the errors that onnxtrain defines."""


class ConvergenceError(OnnxTrainError):
    """Training diverged: the loss or the weights are no longer finite."""


class UnsupportedModelError(OnnxTrainError):
    """The model cannot be trained by gradient descent, or is not a valid model."""


class DeviceError(OnnxTrainError):
    """The device that was asked for cannot be used."""


def warn(message: str, category: type[Warning] = UserWarning) -> None:
    """Warn at the line of the caller's own code, however deep in onnxtrain this is."""
    package = os.path.dirname(__file__) + os.sep
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    inside = itertools.takewhile(lambda frame: frame.f_code.co_filename.startswith(package), frames)
    warnings.warn(message, category, stacklevel=1 + len(list(inside)))


@contextmanager
def located(place: str, *kinds: type[Exception]) -> Iterator[None]:
    """Put `place` ahead of the message of an error of these `kinds`."""
    try:
        yield
    except kinds as error:
        error.args = (f"{place}: {error}",)
        raise


def listed(items: Iterable[object], most: int = 8) -> str:
    """Write a list for a message: ``['a', 'b']``, or ``['a', 'b', and 98 more]`` beyond `most`."""
    every = list(items)
    # NumPy's scalars would print their type too.
    plain = (item.tolist() if hasattr(item, "tolist") else item for item in every[:most])
    rest = [f"and {len(every) - most:,} more"] if len(every) > most else []
    return f"[{', '.join([*(shortened(repr(item), 100) for item in plain), *rest])}]"


def shortened(text: object, most: int = 400) -> str:
    """Put a name, or another library's message, on one line. A long one loses its middle."""
    line = " ".join(filter(None, map(str.strip, str(text).splitlines())))
    return line if len(line) <= most else f"{line[: most // 2]} ... {line[5 - most // 2 :]}"
