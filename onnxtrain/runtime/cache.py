"""Keep the compiled graphs that were used last."""

from collections.abc import Callable
from typing import TypeVar

_K = TypeVar("_K")
_T = TypeVar("_T")


def cached(cache: dict[_K, _T], key: _K, make: Callable[[], _T], limit: int) -> _T:
    """Fetch or make the entry for `key`. Beyond `limit`, the longest unused one is dropped."""
    cache[key] = entry = cache.pop(key) if key in cache else make()
    if len(cache) > limit:
        del cache[next(iter(cache))]
    return entry
