"""Find the blocks of rows of Dask collections on a cluster, without fetching any."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import dask
import numpy as np
from dask.core import flatten
from distributed import Client, Future, get_client, get_worker, worker_client
from scipy.sparse import issparse

from onnxtrain.data.dask import by_rows, check_order, is_dask, is_frame, stack_rows
from onnxtrain.data.inputs import is_pandas
from onnxtrain.data.tables import Index


@dataclass(frozen=True)
class Block:
    """The same rows of several collections."""

    #: For each collection its future, or None if the collection is None.
    parts: list[Future | None]
    n_rows: int
    #: The addresses of the workers that hold the first part.
    holders: Sequence[str]


@contextmanager
def current_client() -> Iterator[Client]:
    """Yield the default client, or in a task the worker's own, with its thread given up."""
    try:
        client = get_client()
    except ValueError:
        raise ValueError(
            "Training on Dask collections needs a cluster. Start a dask.distributed.Client first, "
            "or call compute() on the data to train in this process."
        ) from None
    if _in_task():
        with worker_client() as client:
            yield client
    else:
        yield client


def _in_task() -> bool:
    try:
        get_worker()
    except ValueError:
        return False
    return True


def take_rows(part: Any, index: Index) -> Any:
    return part.iloc[index] if is_pandas(part) else part[index]


def find_blocks(client: Client, collections: dict[str, Any]) -> list[Block]:
    """Keep the collections in the workers' memory, all cut into blocks like the first.

    Any of them may be in this process instead, and any but the first may be None.
    """
    check_order(collections)
    lazy = {name: by_rows(value) for name, value in collections.items() if is_dask(value)}
    # Together, so that what they have in common is computed once and their rows stay in step.
    # Given frames and arrays in one call, Dask can return each one's data under another's name.
    persisted: dict[str, Any] = {}
    for frames in (True, False):
        alike = {name: value for name, value in lazy.items() if is_frame(value) == frames}
        persisted |= dask.persist(alike, scheduler=client)[0]
    futures = {
        name: _futures(client, persisted[name]) if name in lazy else [_send(client, value)]
        for name, value in collections.items()
        if value is not None
    }
    edges = {
        name: np.cumsum([0, *client.gather(client.map(_count_rows, parts, pure=False))])
        for name, parts in futures.items()
    }
    first, *others = collections
    n_rows = edges[first][-1]
    if not n_rows:
        raise ValueError(f"{first} has no rows.")
    for name in futures:
        if edges[name][-1] != n_rows:
            raise ValueError(
                f"{first} has {n_rows} rows and {name} has {edges[name][-1]}: inconsistent "
                "numbers of samples."
            )
    holders = client.who_has(futures[first])
    blocks = []
    for future, start, stop in zip(futures[first], edges[first], edges[first][1:], strict=False):
        if start < stop:
            rest = [
                _cut(client, futures[name], edges[name], start, stop) if name in futures else None
                for name in others
            ]
            blocks.append(Block([future, *rest], int(stop - start), holders[future.key]))
    return blocks


def _futures(client: Client, persisted: Any) -> list[Future]:
    keys = list(flatten(persisted.__dask_keys__()))
    return list(client.get(persisted.__dask_graph__(), keys, sync=False))


def _send(client: Client, value: Any) -> Future:
    """Send a value within a task, which can be run again. What is scattered can be lost."""
    part: Any = value if hasattr(value, "shape") else np.asarray(value)
    part = part.tocsr() if issparse(part) else part
    future: Future = client.submit(stack_rows, [part], pure=False)
    return future


def _count_rows(part: Any) -> int:
    return int(part.shape[0])


def _cut(client: Client, futures: list[Future], edges: Any, start: int, stop: int) -> Future:
    """Take rows `start` to `stop` of a collection whose parts begin at `edges`."""
    low, high = np.searchsorted(edges, start, "right") - 1, np.searchsorted(edges, stop)
    index = slice(start - edges[low], stop - edges[low])
    future: Future = client.submit(_rows_of, futures[low:high], index, pure=False)
    return future


def _rows_of(parts: list[Any], index: slice) -> Any:
    return take_rows(stack_rows(parts), index)


def by_worker(blocks: Sequence[Block]) -> dict[str | None, list[Block]]:
    """Put each block under one worker that holds it, or under None if it was just lost."""
    groups: dict[str | None, list[Block]] = {}
    for block in blocks:
        worker = min(sorted(block.holders), key=lambda w: len(groups.get(w, ())), default=None)
        groups.setdefault(worker, []).append(block)
    return groups
