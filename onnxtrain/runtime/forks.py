"""Keep working in the child of ``os.fork()``, where every other thread is gone."""

import ctypes
import functools
import os
import sys
import threading
import weakref
from typing import Protocol


class Lock:
    """A lock that is free in a forked child, since the thread that held it is not there."""

    def __init__(self) -> None:
        self.reset()
        _locks.add(self)

    def reset(self) -> None:
        self._lock = threading.RLock()

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()


class Holder(Protocol):
    """Holds something of onnxruntime's that has threads or locks of its own."""

    def disown(self) -> object:
        """Give it up, and return it."""


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()
#: Held while a session opens, which takes locks of onnxruntime's own. A fork waits for it.
opening = threading.RLock()
#: Added to only under `opening`.
holders: weakref.WeakSet[Holder] = weakref.WeakSet()
# The child drops the other threads' data before it calls us, which must not free a holder.
_kept: list[Holder] = []


def _before() -> None:
    opening.acquire()
    _kept.extend(holders)


def _after() -> None:
    _kept.clear()
    opening.release()


def _in_child() -> None:
    for holder in _kept:
        # To free it would wait for its threads, even at exit, so it gets a reference for good.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(holder.disown()))
    for lock in _locks:
        lock.reset()
    if sys.version_info < (3, 12):
        _free_cached_properties()
    _after()


def _free_cached_properties() -> None:
    """Up to Python 3.11, each has one lock for all instances, held while any of them computes."""
    modules = (module for name, module in [*sys.modules.items()] if name.startswith("onnxtrain."))
    classes = {x for module in modules for x in vars(module).values() if isinstance(x, type)}
    for attribute in (x for owner in classes for x in vars(owner).values()):
        if isinstance(attribute, functools.cached_property):
            vars(attribute)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before, after_in_parent=_after, after_in_child=_in_child)
