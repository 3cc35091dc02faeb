"""Refuse what PyTorch makes of rows that are lists: a list of columns, which could pass for rows.

A column is a tensor, or a tuple if it holds text. It has an entry for each row of the batch.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from onnxtrain.data.conversion import is_dict


@dataclass
class Lists:
    """Judges the lists in one loader's batches."""

    #: The parts of y that some batch has shown to list rows, as ragged targets do.
    _of_rows: set[str] = field(default_factory=set)

    def check_inputs(self, X: Any, label: str) -> None:
        for name, members in _lists(X, "X"):
            if not _is_text(members[0]) or _may_be_columns(members, len(members)):
                raise _refusal(label, name, members, "inputs")

    def check_targets(self, y: Any, n_rows: int, label: str) -> None:
        for name, members in _lists(y, "y"):
            doubt = name not in self._of_rows and _may_be_columns(members, n_rows)
            if doubt or len(members) != n_rows or isinstance(members[0], list):
                raise _refusal(label, name, members, "outputs")
            if n_rows > 1:
                self._of_rows.add(name)


def _lists(part: Any, name: str) -> Iterator[tuple[str, Any]]:
    if is_dict(part):
        for key, member in part.items():
            yield from _lists(member, f"{name}[{key!r}]")
    elif isinstance(part, tuple | list) and part and (_has_tensor(part) or _is_text(part[0])):
        yield name, part


def _has_tensor(members: Any) -> bool:
    """Rows that are lists of lists give their columns in lists of lists."""
    first = members[0] if members else None
    nested = isinstance(first, tuple | list) and _has_tensor(first)
    return nested or any(hasattr(member, "detach") for member in members)


def _is_text(member: Any) -> bool:
    return isinstance(member, tuple) and len(member) > 0 and all(isinstance(x, str) for x in member)


def _may_be_columns(members: Any, n_rows: int) -> bool:
    lengths = {len(x) if getattr(x, "ndim", isinstance(x, tuple)) else None for x in members}
    return n_rows > 1 and lengths == {n_rows}


def _refusal(label: str, name: str, members: Any, several: str) -> ValueError:
    return ValueError(
        f"{label} has a list of {'tuples' if _is_text(members[0]) else 'tensors'} as {name}, as "
        "PyTorch makes of rows that are lists. Give the dataset's rows as arrays, or the batch as "
        f"one array. Several {several} go in a dict, by the model's names."
    )
