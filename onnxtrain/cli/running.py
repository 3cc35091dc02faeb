"""Run a command, and turn whatever goes wrong into one message and an exit status."""

import importlib
import io
import os
import sys
import warnings
from collections.abc import Sequence
from functools import partial

from onnxtrain.cli.arguments import parse
from onnxtrain.cli.messages import say, with_flags
from onnxtrain.errors import OnnxTrainError

_EXTRAS = {"charset_normalizer": "cli", "openpyxl": "cli", "pyarrow": "cli", "matplotlib": "plot"}
# What a shell reports for a process that SIGINT or SIGPIPE ended.
_INTERRUPTED, _PIPE_CLOSED = 130, 141


def main(argv: Sequence[str] | None = None) -> int:
    """Run the command line, and return its exit status."""
    arguments = parse(argv)
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A name that the console's encoding lacks must not fail a finished fit.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        with warnings.catch_warnings():
            warnings.showwarning = partial(_show_warning, set())
            module = arguments.command.replace("-", "_")
            importlib.import_module(f"onnxtrain.cli.commands.{module}").run(arguments)
        sys.stdout.flush()
    except KeyboardInterrupt as interrupt:
        say(f"interrupted. {interrupt}".strip())
        return _INTERRUPTED
    except BrokenPipeError:
        # The reader, such as `head`, has enough. Python's last flush must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return _PIPE_CLOSED
    except (OnnxTrainError, ValueError, TypeError, OSError, MemoryError, ImportError) as error:
        # Ctrl-C while an extension module loads surfaces as an ImportError.
        if isinstance(error.__cause__, KeyboardInterrupt):
            say("interrupted.")
            return _INTERRUPTED
        say(f"error: {_describe(error)}")
        return 1
    return 0


def _show_warning(shown: set[str], message: Warning | str, *where: object, **more: object) -> None:
    """Say each thing once, though a command may open its model several times."""
    if str(message) not in shown:
        shown.add(str(message))
        say(f"warning: {with_flags(str(message))}")


def _describe(error: Exception) -> str:
    if isinstance(error, ImportError) and (name := (error.name or "").split(".")[0]) in _EXTRAS:
        return f'This needs {name}. In onnxtrain\'s clone, run: pip install ".[{_EXTRAS[name]}]"'
    if isinstance(error, OSError) and error.filename:
        return f"{error.filename}: {error.strerror}."
    if isinstance(error, MemoryError):
        return "There is not enough memory. Try fewer rows, or a smaller --batch-size."
    return with_flags("\n".join([str(error), *getattr(error, "__notes__", ())]))
