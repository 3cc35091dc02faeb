"""Let the graphs that are built and dropped on the way die young.

A value and its operator refer to each other, so only Python's collector frees them. One that is
alive at a collection or two counts as old, and brings on a search of the whole process's objects.
"""

import gc
import os
from collections.abc import Iterator
from contextlib import contextmanager

_paused = False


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
