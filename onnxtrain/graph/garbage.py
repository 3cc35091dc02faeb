"""Have Python's collector free dropped graphs, and the weights that they hold, soon and cheaply.

A value and its operator refer to each other, so only the collector frees them. One that is alive
at a collection or two counts as old, and brings on a search of the whole process's objects.
"""

import gc
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from onnxtrain.graph.values import Array

# A model counts as at least the first, for its graph. All objects are searched after the second.
_LEAST_BYTES, _MOST_BYTES = 2**18, 2**26

_paused = False
_opened_bytes = 0


def count_model(weights: Iterable[Array]) -> None:
    """Note that a model with these weights was opened, and will be dropped in time."""
    global _opened_bytes
    _opened_bytes += max(sum(array.nbytes for array in weights), _LEAST_BYTES)


def collect_dropped_models() -> None:
    """Free the young ones at once, and the old ones as they add up. Call it before opening one.

    Python would not. It counts objects, not bytes, and `collected_afterwards` resets its count.
    """
    global _opened_bytes
    if not gc.isenabled():
        return
    if _opened_bytes < _MOST_BYTES:
        gc.collect(1)
    else:
        _opened_bytes = 0
        gc.collect()


@contextmanager
def collected_afterwards() -> Iterator[None]:
    """Pause the collector, unless it is off already, and then collect what the block has left."""
    global _paused
    if not gc.isenabled():
        yield
        return
    try:
        _paused = True
        gc.disable()
        yield
    finally:
        _paused = False
        gc.enable()
    gc.collect(0)


if hasattr(os, "register_at_fork"):  # A child lacks the thread that would end the pause.
    os.register_at_fork(after_in_child=lambda: gc.enable() if _paused else None)
