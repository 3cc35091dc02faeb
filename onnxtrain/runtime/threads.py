"""How many threads a session gets."""

import os

import joblib

# Waking a thread costs more than it saves unless it gets about this many seconds of a run.
_SECONDS_PER_THREAD = 250e-6


def choose_threads(requested: int | None, seconds: float) -> int:
    """Choose the thread count for a graph that is estimated to take `seconds` on one thread."""
    if requested is not None and requested > 0:
        return requested
    if requested is not None:
        return _available()
    worthwhile = int(seconds / _SECONDS_PER_THREAD)
    return min(worthwhile, _available()) if worthwhile > 1 else 1


def _available() -> int:
    """onnxruntime itself ignores CPU affinity, and the limit that joblib gives its workers."""
    cores: int = joblib.cpu_count(only_physical_cores=True)
    limit = os.environ.get("OMP_NUM_THREADS", "").split(",")[0]
    return max(1, min(cores, int(limit))) if limit.isdecimal() else cores
