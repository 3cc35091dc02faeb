"""Let batches of many shapes share one compiled graph, whose varying sizes are symbols."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Generic, Protocol, Self, TypeVar

from onnxtrain.data.tables import BatchShape, RowType
from onnxtrain.errors import UnsupportedModelError, shortened, warn
from onnxtrain.graph import Dim
from onnxtrain.graph.values import varying_size
from onnxtrain.graph.varying import Assumptions, Sizes
from onnxtrain.runtime.cache import cached

#: Up to this many shapes each get a graph of their own.
FEW_SHAPES = 4
_MOST_EXPECTED = 16
# What is kept for a shape is a few numbers, which take milliseconds to work out again.
_CACHED_SIZES = 256


class _Compiled(Protocol):
    @property
    def assumptions(self) -> Assumptions: ...

    def sized(self, sizes: Sizes) -> Self: ...


_T = TypeVar("_T", bound=_Compiled)
_Own = TypeVar("_Own")


class Sharing(Generic[_T]):
    """Leaves the first few shapes of a family their own graphs, and then gives all of them one.

    Parameters
    ----------
    expected
        Shapes that count as seen already.
    release
        Drops the shapes' own graphs, each of which holds as much memory as the shared one will.
    what
        Names the graph in a warning.
    """

    def __init__(
        self,
        compile: Callable[[BatchShape], _T],
        expected: Iterable[BatchShape],
        release: Callable[[], None],
        what: str,
    ) -> None:
        self._compile, self._release, self._what = compile, release, what
        self._examples = [*filter(_can_share, expected)][:_MOST_EXPECTED]
        #: Serves the examples, and all shapes that agree with what those have in common.
        self.graph: _T | None = None
        self._fitted: dict[BatchShape, _T | None] = {}
        self._has_failed = False

    def get(self, shape: BatchShape, own: Callable[[], _Own]) -> _T | _Own:
        """Give the shared graph, fitted to `shape`, or else what `own` gives."""
        if not _can_share(shape) or (self.graph is None and self._has_failed):
            return own()
        if self.graph is None and len(examples := self._with(shape)) <= FEW_SHAPES:
            graph, self._examples = own(), examples
            return graph
        return cached(self._fitted, shape, partial(self._fit, shape, own), _CACHED_SIZES) or own()

    def _with(self, shape: BatchShape) -> list[BatchShape]:
        return self._examples if shape in self._examples else [*self._examples, shape]

    def _fit(self, shape: BatchShape, own: Callable[[], object]) -> _T | None:
        """Fit the graph to `shape`, after widening it if that contradicts what it assumes."""
        if fitted := self._fitted_to(shape):
            return fitted
        try:
            self.graph = self._compile(_common(examples := self._with(shape)))
        except (ValueError, TypeError, UnsupportedModelError) as error:
            cause = shortened(error).rstrip(".")
        else:
            self._examples = examples
            self._fitted.clear()
            self._release()
            return self._fitted_to(shape)
        own()  # This raises if the batch is at fault.
        if not self._has_failed:
            self._has_failed = True
            warn(
                f"Batches of different shapes cannot share one {self._what}, so it is compiled for "
                f"each shape, which is slow: {cause}. Pad them to at most {FEW_SHAPES} shapes."
            )
        return None

    def _fitted_to(self, shape: BatchShape) -> _T | None:
        if self.graph is None:
            return None
        sizes = self.graph.assumptions.sizes(_sizes(_common(self._examples)), _sizes(shape))
        return None if sizes is None else self.graph.sized(sizes)


def family_of(shape: BatchShape) -> BatchShape:
    """Leave out the sizes of a shape, and keep its names, dtypes and ranks."""
    return _with_sizes(shape, [0] * len(_sizes(shape)))


def _can_share(shape: BatchShape) -> bool:
    return all(isinstance(size, int) and size > 0 for size in _sizes(shape))


def _common(examples: Sequence[BatchShape]) -> BatchShape:
    columns = zip(*(map(int, _sizes(shape)) for shape in examples), strict=True)
    return _with_sizes(examples[0], map(varying_size, columns))


def _sizes(shape: BatchShape) -> list[Dim]:
    types = (*shape.inputs.values(), *shape.targets.values())
    return [shape.rows, *(size for spec in types for size in spec.shape or ())]


def _with_sizes(shape: BatchShape, sizes: Iterable[Dim]) -> BatchShape:
    remaining = iter(sizes)

    def filled(types: Mapping[str, RowType]) -> dict[str, RowType]:
        return {
            name: replace(spec, shape=spec.shape and tuple(next(remaining) for _ in spec.shape))
            for name, spec in types.items()
        }

    return replace(
        shape, rows=next(remaining), inputs=filled(shape.inputs), targets=filled(shape.targets)
    )
