"""Find which axis of each of a model's inputs holds the rows."""

import itertools
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from onnxtrain.data.tables import RowType
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Builder, Dim, Value

_Shapes: TypeAlias = Mapping[str, Sequence[Dim]]
_MOST_TRIALS = 10
# A later axis with such a name holds no rows.
_POSITIONS = re.compile(r"^[thw]$|time|seq|len|frame|height|width", re.IGNORECASE)

#: How an output fares under a layout. In `MOVED` it has the rows on an axis of its own.
APART, MOVED, MIXED, LOST = 0, 0.25, 1, 2


@dataclass(frozen=True)
class Layout:
    """A file's inputs, and the axis of each that holds the rows."""

    #: The dtype to compute in and the declared shape, the axis of the rows included.
    declared: Mapping[str, RowType]
    #: A scalar has no entry.
    axes: Mapping[str, int]
    #: False if the file could as well be read in another way.
    certain: bool = True
    #: Among the readings of one file, a lower rank is likelier.
    rank: tuple[float, ...] = ()

    @property
    def sizes(self) -> dict[str, Dim]:
        """The number of rows that each input is declared with."""
        return {name: (self.declared[name].shape or "?")[axis] for name, axis in self.axes.items()}

    @property
    def fixed_size(self) -> int | None:
        return next((n for n in self.sizes.values() if isinstance(n, int) and n > 0), None)

    @property
    def fixed_beside_free(self) -> str | None:
        """The name of an input with a fixed number of rows, if another takes any number."""
        fixed = [name for name, size in self.sizes.items() if isinstance(size, int)]
        return fixed[0] if 0 < len(fixed) < len(self.axes) else None

    @property
    def is_moved(self) -> bool:
        return any(self.axes.values())

    def row_types(self) -> dict[str, RowType]:
        types = {}
        for name, x in self.declared.items():
            if (axis := self.axes.get(name)) is None:
                raise UnsupportedModelError(
                    f"The model's input {name!r} is a single {x.dtype}, so it has no rows. "
                    f"Give its value with constant_inputs={{{name!r}: ...}}."
                )
            types[name] = RowType(x.dtype, x.shape and (*x.shape[:axis], *x.shape[axis + 1 :]))
        return types

    def with_rows(self, types: Mapping[str, RowType]) -> "Layout":
        """Replace the declared sizes, but that of the rows, by those of some real rows."""
        declared = {}
        for name, axis in self.axes.items():
            shape = types[name].shape or ()
            declared[name] = replace(
                types[name], shape=(*shape[:axis], self.sizes[name], *shape[axis:])
            )
        return replace(self, declared=declared)

    def declare(self, g: Builder, rows: Dim, length: int | None = None) -> dict[str, Value]:
        """Make the file's inputs for some rows. A `length` replaces every other free size."""
        inputs = {}
        for name, x in self.declared.items():
            dims = [length or n if isinstance(n, str) else n for n in x.shape or ()]
            if dims:
                dims[self.axes[name]] = rows
            inputs[name] = g.input(name, x.dtype, None if x.shape is None else dims)
        return inputs


#: Gives the mean of how the outputs fare, or infinity if the graph cannot take the layout, and the
#: number of operators that mix rows.
Judge: TypeAlias = Callable[[Layout], tuple[float, int]]


def find_layouts(
    declared: Mapping[str, RowType],
    judge: Judge,
    fixed_outputs: bool,
) -> Iterator[Layout]:
    """Yield the likeliest layout, and then any others that the data may show to be meant.

    The names of the sizes decide, and where they do not tell, the operators. `fixed_outputs` tells
    that the file declares every size of its outputs.
    """

    ranked = partial(rank, judge)
    shapes = {name: x.shape or "?" for name, x in declared.items() if x.shape != ()}
    usual, *others = layouts = [Layout(declared, axes) for axes in _candidates(shapes)]
    named = [x for x in layouts if all("batch" in str(n).lower() for n in x.sizes.values())]
    if named or not others or _is_stated(usual):
        yield [*named, usual][0]
        return
    # A fixed size is more often a width than a batch, so something must speak for it.
    doubted = fixed_outputs or _rigidity(usual)
    if not (rivals := [each for each in others if doubted or _rigidity(each) < 2]):
        yield usual  # Most callers stop here, and so pay for no trial.
    usual = ranked(usual)
    order = [usual, *map(ranked, rivals if usual.rank[0] != APART else [])]
    order.sort(key=lambda layout: layout.rank)
    if rivals:
        best = order[0]
        # A model that mixes its rows, and not its positions, looks just like a time-major one.
        clear = _is_stated(best) or not _lead(best)
        tied = best.is_moved and any(other.rank == best.rank for other in order[1:])
        yield replace(best, certain=clear and not tied and best.rank[0] < LOST)
    if usual.rank[0] != APART:
        rest = [*order[1:], *(ranked(each) for each in others if each not in rivals)]
        yield from (x for x in rest if x is usual or x.rank[0] < LOST or order[0].rank[0] >= LOST)


def rank(judge: Judge, layout: Layout) -> Layout:
    """Give a layout its rank."""
    mark, crossings = judge(layout)
    # Baked sizes can make a trial fail, and neither a name nor a single row needs one.
    if _is_stated(layout):
        mark = min(mark, MIXED + MOVED if layout.fixed_size else MOVED)
    return replace(layout, rank=(mark, _rigidity(layout), _lead(layout) > 0, crossings))


def _lead(layout: Layout) -> int:
    return next(iter(layout.axes.values()))


def _is_stated(layout: Layout) -> bool:
    sizes = layout.sizes.values()
    return all(map(_names_rows, sizes)) or set(sizes) == {1}


def _rigidity(layout: Layout) -> int:
    """Give 0 for any number of rows, 1 for one, 2 for another number, and 3 for a disagreement."""
    return 3 if layout.fixed_beside_free else min(layout.fixed_size or 0, 2)


def _names_rows(size: Dim) -> bool:
    return isinstance(size, str) and (size.lower() in ("n", "b") or "batch" in size.lower())


def _is_anonymous(size: Dim) -> bool:
    return isinstance(size, str) and size.startswith(("?", "unk__"))


def _candidates(shapes: _Shapes) -> list[dict[str, int]]:
    """List the choices of axes that can have one size, the most likely first."""
    first = dict.fromkeys(shapes, 0)
    leading = {shape[0] for shape in shapes.values()}
    fixed = {size for size in leading if isinstance(size, int)}
    free = leading - fixed
    # Such as `state[1, N, 8]` beside `x[N, 4]`.
    contradicted = any(s[0] in fixed and free.intersection(s[1:]) for s in shapes.values())
    # A first axis of 1 beside a free one is common, in files that are run a row at a time.
    agree = fixed <= {1} and not contradicted if free else len(fixed) == 1
    found = [first] if agree else []
    sizes = dict.fromkeys(size for shape in shapes.values() for size in shape)
    for size in sorted(sizes, key=lambda n: (not _names_rows(n), isinstance(n, int), n != 1)):
        options = itertools.product(*(_axes_like(shape, size) for shape in shapes.values()))
        for each in itertools.islice(options, _MOST_TRIALS // 2):
            if (axes := dict(zip(shapes, each, strict=True))) not in found:
                found.append(axes)
    # The first input is the main one, and mostly has its rows first.
    found.sort(key=lambda axes: next(iter(axes.values()), 0) > 0)
    found = found[: _MOST_TRIALS - 1]
    return found if first in found else [*found, first]


def _axes_like(shape: Sequence[Dim], size: Dim) -> list[int]:
    """List the axes that have this size, or else may have it."""
    same = [axis for axis, own in enumerate(shape) if own == size]
    free = [axis for axis, own in enumerate(shape) if isinstance(own, str)]
    same, free = (
        [a for a in axes if not (a and _POSITIONS.search(str(shape[a])))] for axes in (same, free)
    )
    if named := [axis for axis in free if "batch" in str(shape[axis]).lower()]:
        return named
    if isinstance(size, int):
        return [*same, *free[:1]]
    return same or [axis for axis in free if _is_anonymous(shape[axis])] or free
