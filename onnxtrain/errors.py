"""Our exceptions and warnings. Bad data and parameters raise `ValueError` or `TypeError`."""

import inspect
import itertools
import os
import traceback
import warnings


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
