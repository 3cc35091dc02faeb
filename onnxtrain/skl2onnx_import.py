"""Act on the import of skl2onnx, whoever asks for it. It takes a second, so we do not cause it.

Our estimators must be in its tables before a user's own ``skl2onnx.to_onnx`` reads them. And
skl2onnx 1.20 imports two classes that scikit-learn 1.10 no longer has.
"""

import copy
import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_REMOVED = ("PassiveAggressiveClassifier", "PassiveAggressiveRegressor")
_waiting: list[Callable[[], None]] = []


def after_import(action: Callable[[], None]) -> None:
    """Call `action` once skl2onnx is imported: now, if it already is."""
    if sys.modules.get("skl2onnx") is None:
        _waiting.append(action)
    else:
        action()


class _Finder:
    """Finds skl2onnx as Python would, and wraps the running of its top module."""

    def find_spec(
        self, name: str, path: Sequence[str] | None = None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        if name != "skl2onnx":
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec is not None and spec.loader is not None:
            execute = spec.loader.exec_module
            loader: Any = copy.copy(spec.loader)  # It may load other modules too.
            loader.exec_module = lambda module: _run(execute, module)
            spec.loader = loader
        return spec


def _run(execute: Callable[[ModuleType], None], module: ModuleType) -> None:
    """The placeholders last only for the import, so no other code takes them for the classes."""
    home = importlib.import_module("sklearn.linear_model")
    placeholders = {name: type(name, (), {}) for name in _REMOVED if not hasattr(home, name)}
    vars(home).update(placeholders)
    try:
        execute(module)
    finally:
        for name in placeholders:
            delattr(home, name)
    while _waiting:
        _waiting.pop(0)()


def watch() -> None:
    sys.meta_path.insert(0, _Finder())
