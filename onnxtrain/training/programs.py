"""Keep a recipe's compiled graphs, for batches of the shapes that it meets."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from functools import partial

from onnxtrain.data.tables import BatchShape, Dataset
from onnxtrain.graph import Array, Arrays
from onnxtrain.graph.garbage import collected_afterwards
from onnxtrain.runtime import Backend
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.program import Program
from onnxtrain.training.evaluation import Evaluator
from onnxtrain.training.step import Recipe, build_step, fragile_nodes

_CACHED_SHAPES = 4


@dataclass(frozen=True, eq=False)
class Programs:
    """Compiles steps and evaluations as they are needed."""

    #: Gives the recipe for batches of a shape.
    recipe_for: Callable[[BatchShape], Recipe]
    backend: Backend
    #: The nodes of the steps compiled so far that some weights can make infinite or NaN.
    fragile: list[str] = field(default_factory=list, init=False)
    _steps: dict[BatchShape, Program] = field(default_factory=dict, init=False)
    _evaluators: dict[Hashable, Evaluator] = field(default_factory=dict, init=False)

    def expect(self, shapes: list[BatchShape]) -> None:
        """Take note of the shapes of a loader's first batches."""

    def step(self, shape: BatchShape) -> Program:
        """Give a program for batches of this shape, with the sizes of its feeds in `batch`."""

        def build() -> Program:
            with collected_afterwards():
                step = build_step(self.recipe_for(shape), shape)
                self.fragile[:] = fragile_nodes(step)
                return self.backend.compile_step(step)

        return cached(self._steps, shape, build, _CACHED_SHAPES)

    def losses(self, params: Arrays, data: Dataset, batch_size: int) -> tuple[Array, float]:
        """Compute each row's loss, and the penalty. Rows that mix do so in `batch_size`."""
        recipe = self.recipe_for(shape := data.shape(len(data)))
        build = partial(
            Evaluator, recipe.network, recipe.objective, shape, self.backend, batch_size
        )
        evaluator = cached(self._evaluators, (shape, batch_size), build, _CACHED_SHAPES)
        return evaluator.losses(params, data)
