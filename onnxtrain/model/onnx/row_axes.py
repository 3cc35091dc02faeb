"""Find which axis of each of a model's inputs holds the rows."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

from onnxtrain.graph import Dim

_Shapes: TypeAlias = Mapping[str, Sequence[Dim]]

_MOST_TRIALS = 8


@dataclass(frozen=True)
class Layout:
    """The axis of each input that holds the rows."""

    axes: Mapping[str, int]
    #: False if the file could also be read as one that mixes the rows on its first axes.
    certain: bool = True


def find_layout(shapes: _Shapes, count_mixed: Callable[[Layout], float]) -> Layout:
    """Choose by the names of the sizes, and where they do not tell, by the operators.

    `count_mixed` counts the outputs in which the rows of a layout would affect each other.
    """

    def sizes(layout: Layout) -> list[Dim]:
        return [shapes[name][axis] for name, axis in layout.axes.items()]

    usual, *others = map(Layout, itertools.islice(_candidates(shapes), _MOST_TRIALS))
    for layout in (usual, *others):
        if all("batch" in str(size).lower() for size in sizes(layout)):
            return layout
    if not others or sizes(usual)[0] == 1 or any(map(_names_rows, sizes(usual))):
        return usual
    best, fewest = usual, count_mixed(usual)
    for layout in others:
        if fewest and (count := count_mixed(layout)) < fewest:
            best, fewest = layout, count
    # A model that mixes its rows, and not its positions, looks just like a time-major one.
    named = any(size == 1 or _names_rows(size) for size in sizes(best))
    lead = next(iter(shapes))
    return replace(best, certain=named or best.axes[lead] == usual.axes[lead])


def _names_rows(size: Dim) -> bool:
    return isinstance(size, str) and (size.lower() in ("n", "b") or "batch" in size.lower())


def _is_anonymous(size: Dim) -> bool:
    return isinstance(size, str) and size.startswith(("?", "unk__"))


def _candidates(shapes: _Shapes) -> Iterator[dict[str, int]]:
    """Yield the choices of axes that can have one size, the most likely first."""
    first = dict.fromkeys(shapes, 0)
    leading = {shape[0] for shape in shapes.values()}
    fixed = {size for size in leading if isinstance(size, int)}
    free = leading - fixed
    # Such as `state[1, N, 8]` beside `x[N, 4]`.
    contradicted = any(s[0] in fixed and free.intersection(s[1:]) for s in shapes.values())
    # A first axis of 1 beside a free one is common, in files that are run a row at a time.
    agree = fixed <= {1} and not contradicted if free else len(fixed) == 1
    found = [first] if agree else []
    yield from found
    sizes = [size for shape in shapes.values() for size in shape]
    for size in sorted(dict.fromkeys(sizes), key=lambda size: not _names_rows(size)):
        # A fixed size on a later axis is a width, unless the first axis is fixed too.
        if isinstance(size, int) and size != 1 and size not in fixed:
            continue
        options = [_axes_like(shape, size) for shape in shapes.values()]
        for each in itertools.islice(itertools.product(*options), _MOST_TRIALS):
            if (axes := dict(zip(shapes, each, strict=True))) not in found:
                found.append(axes)
                yield axes
    if first not in found:
        yield first


def _axes_like(shape: Sequence[Dim], size: Dim) -> list[int]:
    """List the axes that have this size, or else may have it."""
    same = [axis for axis, own in enumerate(shape) if own == size]
    if same or isinstance(size, int):
        return same
    free = [axis for axis, own in enumerate(shape) if isinstance(own, str)]
    return [axis for axis in free if _is_anonymous(shape[axis])] or free
