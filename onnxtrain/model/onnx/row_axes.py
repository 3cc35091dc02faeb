"""Find which axis of each of a model's inputs holds the rows."""

import itertools
import math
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
    #: False if the file could also be read as one that mixes the rows on its first axes.
    certain: bool = True


#: How an output fares under a layout. It is worse the higher it is.
APART, MIXED, LOST = 0, 1, 2


def find_layouts(
    shapes: _Shapes, judge: Callable[[Layout], float], fixed_outputs: bool
) -> Iterator[Layout]:
    """Yield the likeliest layout, and then any others that the data may show to be meant.

    The names of the sizes decide, and where they do not tell, the operators. `judge` gives the mean
    of `APART`, `MIXED` or `LOST` over the outputs, or infinity if the graph cannot take a layout.
    `fixed_outputs` tells that the file declares every size of its outputs.
    """

    def sizes(layout: Layout) -> list[Dim]:
        return [shapes[name][axis] for name, axis in layout.axes.items()]

    def is_fixed(layout: Layout) -> bool:
        return any(isinstance(size, int) and size > 1 for size in sizes(layout))

    def is_named(layout: Layout) -> bool:
        return all(map(_names_rows, sizes(layout)))

    usual, *others = layouts = [*map(Layout, _candidates(shapes)[:_MOST_TRIALS])]
    named = [each for each in layouts if all("batch" in str(n).lower() for n in sizes(each))]
    if named or not others or all(size == 1 or _names_rows(size) for size in sizes(usual)):
        yield [*named, usual][0]
        return
    # A fixed size is more often a width than a batch, so something must speak for it.
    rivals = [each for each in others if fixed_outputs or is_fixed(usual) or not is_fixed(each)]
    best = usual
    if rivals and (mark := judge(usual)) != APART:
        marks = [mark, *(min(judge(x), MIXED if is_named(x) else math.inf) for x in rivals)]
        ranks = [(m, is_fixed(each)) for m, each in zip(marks, [usual, *rivals], strict=True)]
        best = [usual, *rivals][ranks.index(min(ranks))]
        # A model that mixes its rows, and not its positions, looks just like a time-major one.
        lead = next(iter(shapes))
        clear = (
            is_named(best)
            or 1 in sizes(best)
            or not best.axes[lead]
            or (fixed_outputs and mark > MIXED)
        )
        sole = ranks.count(min(ranks)) == 1
        best = replace(best, certain=not any(best.axes.values()) or (clear and sole))
    yield best
    rest = [each for each in layouts if each.axes != best.axes]
    yield from (each for each in rest if each is usual or judge(each) <= MIXED)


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
