"""Keep a recipe's compiled graphs, for batches of the shapes that it meets."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np

from onnxtrain.backward.recomputation import recompute
from onnxtrain.data.batches import input_key
from onnxtrain.data.tables import BatchShape, Dataset, slices
from onnxtrain.graph import Array, Arrays
from onnxtrain.graph.garbage import collected_afterwards
from onnxtrain.runtime import Backend
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.program import Program
from onnxtrain.training.evaluation import BatchLosses, Evaluator
from onnxtrain.training.sharing import FEW_SHAPES, Sharing, family_of
from onnxtrain.training.step import Recipe, build_step, fragile_nodes

# Steps that are compiled whole cannot share a program, and take little memory.
_CACHED_WHOLE_STEPS = 64
_LONG_SECONDS = 2.0


@dataclass(eq=False)
class Programs:
    """Compiles steps and evaluations as they are needed.

    Each shape has its own, unless shapes are expected to vary. Then more than a few share one.
    """

    #: Gives the recipe for batches of a shape.
    recipe_for: Callable[[BatchShape], Recipe]
    backend: Backend
    #: The nodes of the steps compiled so far that some weights can make infinite or NaN.
    fragile: list[str] = field(default_factory=list, init=False)
    expected: list[BatchShape] = field(default_factory=list, init=False)
    _steps: dict[BatchShape, Program] = field(default_factory=dict, init=False)
    _evaluators: dict[Hashable, Evaluator] = field(default_factory=dict, init=False)
    _shared_steps: dict[Hashable, Sharing[Program]] = field(default_factory=dict, init=False)
    _shared_losses: dict[Hashable, Sharing[BatchLosses]] = field(default_factory=dict, init=False)

    def expect(self, shapes: Sequence[BatchShape]) -> None:
        """Take note of the first shapes of a fit whose shapes may vary, or of none for arrays."""
        self.expected = [*dict.fromkeys(shapes)]
        if not shapes:
            self._shared_steps, self._shared_losses = {}, {}

    def step(self, shape: BatchShape) -> Program:
        """Give a program for batches of this shape, with the sizes of its feeds in `batch`."""

        def own(limit: int = FEW_SHAPES) -> Program:
            return cached(self._steps, shape, lambda: self._compiler(shape)(shape), limit)

        if self.expected and self.backend.jit:
            return own(_CACHED_WHOLE_STEPS)
        if not self.expected or ((known := self._steps.get(shape)) and known.steps_per_call):
            return own()
        if (family := self._family(shape)) not in self._shared_steps:
            compile, release = self._compiler(shape), partial(_drop_large, self._steps)
            self._shared_steps[family] = Sharing(compile, self._like(shape), release, "step")
        return self._shared_steps[family].get(shape, own)

    def losses(self, params: Arrays, data: Dataset, batch_size: int) -> tuple[Array, float]:
        """Compute each row's loss, and the penalty. Rows that mix do so in `batch_size`."""
        recipe = self.recipe_for(shape := data.shape(len(data)))
        parts, key = (recipe.network, recipe.objective), (shape, batch_size)

        def own() -> Evaluator:
            build = partial(Evaluator, *parts, shape, self.backend, batch_size)
            return cached(self._evaluators, key, build, FEW_SHAPES)

        are_few = not self._shared_losses and len(self._evaluators) < FEW_SHAPES
        if not self.expected or (len(data) > batch_size and (are_few or key in self._evaluators)):
            return own().losses(params, data)
        if len(data) > batch_size:
            order = data.order()
            batches = (data.only(order[part]) for part in slices(len(order), batch_size))
            found = [self.losses(params, batch, batch_size) for batch in batches]
            return np.concatenate([losses for losses, _ in found]), found[0][1]
        if (family := self._family(shape)) not in self._shared_losses:
            compile, like = partial(BatchLosses.compile, *parts, self.backend), self._like(shape)
            # A few training shapes tell nothing about those of the validation batches.
            examples, release = like if len(like) > FEW_SHAPES else [], self._evaluators.clear
            self._shared_losses[family] = Sharing(compile, examples, release, "evaluation")
        return self._shared_losses[family].get(shape, own).losses(params, data)

    def release(self) -> None:
        """Free the memory of the steps that take longer to run than to open again."""
        for program in [*self._steps.values(), *(x.graph for x in self._shared_steps.values())]:
            if program and program.release and program.seconds > _LONG_SECONDS:
                program.release()

    def _compiler(self, shape: BatchShape) -> Callable[[BatchShape], Program]:
        # No closure over self: a circle would keep the sessions until Python's next collection.
        return partial(_compile_step, self.backend, self.fragile, self.recipe_for(shape))

    def _family(self, shape: BatchShape) -> Hashable:
        return self.recipe_for(shape).network, family_of(shape)

    def _like(self, shape: BatchShape) -> list[BatchShape]:
        """List the expected shapes that can share a graph with `shape`."""
        return [other for other in self.expected if self._family(other) == self._family(shape)]


def _drop_large(steps: dict[BatchShape, Program]) -> None:
    """Steps that run many to a call are small, and batches may have been stacked for them."""
    for shape in [shape for shape, program in steps.items() if not program.steps_per_call]:
        del steps[shape]


def _compile_step(
    backend: Backend, fragile: list[str], recipe: Recipe, shape: BatchShape
) -> Program:
    with collected_afterwards():
        step = build_step(recipe, shape)
        fragile[:] = fragile_nodes(step)
        if backend.device.is_cpu and not backend.jit:
            rows = [x for name, x in step.batch.items() if name.startswith(input_key(""))]
            recompute(step.g, step.loss, [*step.updated.values()], rows, step.batch["share"])
        return backend.compile_step(step)
