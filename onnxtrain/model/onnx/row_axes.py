"""Find which axis of each of a model's inputs holds the rows."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxtrain.graph import Dim

_Shapes: TypeAlias = Mapping[str, Sequence[Dim]]

_MOST_TRIALS = 10


@dataclass(frozen=True)
class Layout:
    """The axis of each input that holds the rows."""

    axes: Mapping[str, int]
    #: False if the file could as well be read in another way.
    certain: bool = True
    #: Among the readings of one file, a lower rank is likelier.
    rank: tuple[float, int] = (0, 0)


#: How an output fares under a layout. In `MOVED` it has the rows on an axis of its own.
APART, MOVED, MIXED, LOST = 0, 0.25, 1, 2


def find_layouts(
    shapes: _Shapes, judge: Callable[[Layout], float], fixed_outputs: bool
) -> Iterator[Layout]:
    """Yield the likeliest layout, and then any others that the data may show to be meant.

    The names of the sizes decide, and where they do not tell, the operators. `judge` gives the mean
    of how the outputs fare, or infinity if the graph cannot take a layout. `fixed_outputs` tells
    that the file declares every size of its outputs.
    """

    def sizes(layout: Layout) -> list[Dim]:
        return [shapes[name][axis] for name, axis in layout.axes.items()]

    def ranked(layout: Layout) -> Layout:
        mark = judge(layout)
        # Baked sizes can make a trial fail, and neither a name nor a single row needs one.
        vouched = all(map(_names_rows, sizes(layout))) or set(sizes(layout)) == {1}
        rank = min(mark, MIXED + MOVED) if vouched else mark, _rigidity(sizes(layout))
        return replace(layout, rank=rank)

    usual, *others = layouts = [*map(Layout, _candidates(shapes)[:_MOST_TRIALS])]
    named = [each for each in layouts if all("batch" in str(n).lower() for n in sizes(each))]
    if named or not others or all(map(_names_rows, sizes(usual))) or set(sizes(usual)) == {1}:
        yield [*named, usual][0]
        return
    # A fixed size is more often a width than a batch, so something must speak for it.
    doubted = fixed_outputs or _rigidity(sizes(usual))
    rivals = [each for each in others if doubted or _rigidity(sizes(each)) < 2]
    if not rivals:
        yield usual
    if (usual := ranked(usual)).rank[0] == APART:
        yield from [usual] * bool(rivals)
        return
    order = sorted([usual, *map(ranked, rivals)], key=lambda layout: layout.rank)
    if rivals:
        best = order[0]
        # A model that mixes its rows, and not its positions, looks just like a time-major one.
        stated = all(_names_rows(size) or size == 1 for size in sizes(best))
        clear = (best is usual or stated or _lead(best) == _lead(usual)) and best.rank[0] < LOST
        tied = best.rank == order[1].rank and any(best.axes.values())
        yield replace(best, certain=clear and not tied)
    rest = [*order[1:], *(ranked(each) for each in others if each not in rivals)]
    yield from (x for x in rest if x is usual or x.rank[0] < LOST or order[0].rank[0] >= LOST)


def _lead(layout: Layout) -> int:
    return next(iter(layout.axes.values()))


def _rigidity(sizes: Sequence[Dim]) -> int:
    """Give 0 for any number of rows, 1 for one, 2 for another number, and 3 for a disagreement."""
    if not (fixed := [size for size in sizes if isinstance(size, int)]):
        return 0
    return min(fixed[0], 2) if len(fixed) == len(sizes) else 3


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
    found.sort(key=lambda axes: next(iter(axes.values())) > 0)
    return found if first in found else [*found[: _MOST_TRIALS - 1], first]


def _axes_like(shape: Sequence[Dim], size: Dim) -> list[int]:
    """List the axes that have this size, or else may have it."""
    same = [axis for axis, own in enumerate(shape) if own == size]
    free = [axis for axis, own in enumerate(shape) if isinstance(own, str)]
    if named := [axis for axis in free if "batch" in str(shape[axis]).lower()]:
        return named
    if isinstance(size, int):
        return [*same, *free[:1]]
    return same or [axis for axis in free if _is_anonymous(shape[axis])] or free
