"""The two graphs of a sparse step: one for the gradients, and one for the update.

Between them, the gradient of what was read from a table becomes that of the table's rows.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from onnxtrain.data.batches import input_key
from onnxtrain.data.sparse import Selection
from onnxtrain.data.tables import BatchShape, slices
from onnxtrain.graph import Array, Arrays, Builder, Tensors, Value
from onnxtrain.learning import BaseLearningRate, LearningRateSGD, NoLearningPenalty
from onnxtrain.learning.base import gradient_of_sum
from onnxtrain.learning.penalties import is_elementwise
from onnxtrain.model.lookups import Lookups
from onnxtrain.model.network import Network, Parameter, TrainMode
from onnxtrain.model.roles import Role
from onnxtrain.runtime import Backend
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.cost import estimate_seconds
from onnxtrain.training.optimizer import COUNT, RATE, Conditioning, Moves, Optimizer
from onnxtrain.training.step import Recipe, build_step, fragile_nodes, memory_key, weight_key


@dataclass(frozen=True)
class Skipping:
    """What a step does about the rows that its batch does not read.

    By default it skips them, and they catch up on the penalty later, as is exact for plain SGD.
    """

    #: Whether it updates them like the others.
    whole: bool = False
    #: Each table's own rule, if that leaves them as they are. The rows that it does read then get
    #: the penalty times their ``emphasis``.
    rules: Mapping[str, BaseLearningRate] = field(default_factory=dict)
    #: The penalty's ``l1`` and ``l2``, unless `whole`.
    strengths: tuple[float, float] = (0.0, 0.0)


def gradient_key(name: str) -> str:
    return f"gradient.{name}"


def read_key(name: str) -> str:
    return f"read.{name}"


def extra_key(kind: str, name: str) -> str:
    """Name a table's ``gain``, ``means`` or ``emphasis``, which have a value for each row."""
    return f"{kind}.{name}"


class Compiled:
    """A graph that takes its inputs from a dict of tensors, and puts its results there."""

    def __init__(self, g: Builder, inputs: Tensors, outputs: Tensors, backend: Backend) -> None:
        self.inputs, self.results = dict(inputs), list(outputs)
        self.seconds = estimate_seconds(outputs.values())
        results = {f"result.{key}": value for key, value in outputs.items()}
        self._session = backend.compile(g, inputs, results, self.seconds)

    def __call__(self, tensors: dict[str, Array]) -> None:
        results = self._session.run({key: tensors[key] for key in self.inputs})
        tensors.update(zip(self.results, results, strict=True))


def without_tables(recipe: Recipe, network: Network) -> Recipe:
    """Give the recipe for a `network` that lacks the tables, which its optimizer would miss."""
    plain = Optimizer(LearningRateSGD(), NoLearningPenalty(), Conditioning())
    return replace(recipe, network=network, optimizer=plain)


def _transposed(value: Value) -> Value:
    return value.builder.distinct(value.builder.Transpose(value, perm=[1, 0]))


def _penalized(recipe: Recipe, lookups: Lookups) -> list[str]:
    if isinstance(recipe.objective.penalty, NoLearningPenalty):
        return []
    return [name for name in lookups.tables if recipe.network.params[name].penalized]


class Gradients(Compiled):
    """The ``loss`` without the tables' penalty, each ``gradient.<name>``, and new statistics.

    For a table, it takes ``read.<name>`` and gives the gradient of that.
    """

    def __init__(
        self,
        recipe: Recipe,
        lookups: Lookups,
        backend: Backend,
        shape: BatchShape,
        selections: Mapping[str, Selection],
    ) -> None:
        rest, tables = lookups.rest, lookups.tables
        self.read_shapes = {
            name: (int(shape.rows), *selections[name].shape, table.width)
            for name, table in tables.items()
        }

        def forward(g: Builder, x: Tensors, params: Tensors, mode: TrainMode | None) -> Tensors:
            others = {name: value for name, value in params.items() if name not in tables}
            return rest.forward(g, {**x, **{name: params[name] for name in tables}}, others, mode)

        # What is read stands in for the table, as a weight that has no penalty.
        zero, params = np.zeros((), rest.dtype), dict(rest.params)
        for name, sizes in self.read_shapes.items():
            params[name] = Parameter(np.broadcast_to(zero, sizes), Role("bias"))
        network = replace(rest, forward=forward, params=params)
        step = build_step(without_tables(recipe, network), shape)

        names = {weight_key(name): name for name in params}
        inputs = {key: x for key, x in step.batch.items() if key not in (RATE, COUNT)}
        inputs |= {
            read_key(names[k]) if names.get(k) in tables else k: x for k, x in step.state.items()
        }
        outputs = {gradient_key(names[each.keys[0]]): each.gradient for each in step.updates}
        outputs |= {key: value for key, value in step.updated.items() if key not in names}
        self.fragile = fragile_nodes(step)
        self._noise = {k: x.static_shape for k, x in inputs.items() if k.startswith("noise.")}
        super().__init__(step.g, inputs, outputs | {"loss": step.loss}, backend)

    def compute(self, tensors: dict[str, Array], rng: np.random.Generator) -> None:
        """Draw any random numbers, and run."""
        for key, sizes in self._noise.items():
            tensors[key] = rng.random(sizes or (), np.float32)
        self(tensors)


class InPieces:
    """Computes what `Gradients` does for a step's rows, from a batch of them at a time."""

    def __init__(
        self, graph_for: Callable[[BatchShape], Gradients], shape: BatchShape, size: int
    ) -> None:
        n_rows = int(shape.rows)
        spans = slices(n_rows, size)
        self._pieces = [(s, graph_for(replace(shape, rows=s.stop - s.start))) for s in spans]
        tables = self._pieces[0][1].read_shapes
        self.read_shapes = {name: (n_rows, *sizes[1:]) for name, sizes in tables.items()}
        self._by_row = [*map(input_key, shape.inputs), *shape.targets, *map(read_key, tables)]

    def compute(self, tensors: dict[str, Array], rng: np.random.Generator) -> None:
        n_real, sums = int(tensors["rows"]), dict[str, Array]()
        reads = {gradient_key(n): np.zeros_like(tensors[read_key(n)]) for n in self.read_shapes}
        for span, graph in self._pieces:
            if (portion := (min(span.stop, n_real) - span.start) / n_real) <= 0:
                break  # The rest only fills a short step.
            own = tensors | {key: tensors[key][span] for key in self._by_row}
            own["share"] = tensors["share"][span] / portion
            graph.compute(own, rng)
            for key in graph.results:
                if key in reads:
                    reads[key][span] = portion * own[key]
                elif key in graph.inputs:  # A running statistic.
                    tensors[key] = own[key]
                else:
                    sums[key] = sums.get(key, 0) + portion * own[key]
        tensors.update(sums | reads)


class Penalty:
    """The penalty on the compact tables."""

    def __init__(self, recipe: Recipe, lookups: Lookups, backend: Backend) -> None:
        self._recipe, self._backend = recipe, backend
        self._tables = {name: lookups.tables[name] for name in _penalized(recipe, lookups)}
        self._sessions: dict[bool, Compiled] = {}

    def total(self, params: Arrays) -> float:
        return sum(map(float, self._run(params, differentiated=False).values()))

    def gradients(self, params: Arrays) -> dict[str, Array]:
        return self._run(params, differentiated=True)

    def _run(self, params: Arrays, differentiated: bool) -> dict[str, Array]:
        tensors = {name: table.by_rows(params[name]) for name, table in self._tables.items()}
        if tensors:
            cached(self._sessions, differentiated, lambda: self._compile(differentiated), 2)(
                tensors
            )
        return tensors

    def _compile(self, differentiated: bool) -> Compiled:
        g, dtype, inputs, outputs = Builder(), self._recipe.network.dtype, {}, {}
        penalty = self._recipe.objective.penalty
        for name, table in self._tables.items():
            # A user's penalty may need the shape, and is given all rows.
            rows = f"rows of {name}" if is_elementwise(penalty) else table.height
            inputs[name] = g.input(name, dtype, [rows, table.width])
            turns = table.axis and (differentiated or not is_elementwise(penalty))
            weight = _transposed(inputs[name]) if turns else inputs[name]
            total = penalty.total(g, weight)
            outputs[name] = gradient_of_sum(g, total, weight) if differentiated else total
        return Compiled(g, inputs, outputs, self._backend)


class Update(Compiled):
    """The optimizer's chain, on some rows of each table and on all other weights.

    It also gives any penalty on those rows ``before`` the step, and for a lazy rule ``after`` it.
    If it takes all rows, the rule and the penalty see a table in the shape that it has.
    """

    def __init__(
        self, recipe: Recipe, lookups: Lookups, backend: Backend, skipping: Skipping
    ) -> None:
        self._g, self._tables, self._whole = (g := Builder()), lookups.tables, skipping.whole
        network, penalty, lazy = recipe.network, recipe.objective.penalty, skipping.rules
        self._dtype, self.inputs = network.dtype, {}
        shapes = {name: p.initial.shape for name, p in network.params.items()}
        params = {name: self._input(weight_key(name), name, s) for name, s in shapes.items()}
        grads = {name: self._input(gradient_key(name), name, s) for name, s in shapes.items()}
        optimizer = replace(recipe.optimizer, accumulate_steps=1)  # Its gradients are a step's.
        self.inputs |= (controls := optimizer.declare(g, network.dtype))

        penalized = _penalized(recipe, lookups)
        emphasis = {name: self._extra("emphasis", name, (1, 1)) for name in penalized if lazy}
        for name in penalized:
            pull = gradient_of_sum(g, penalty.penalty(g, params[name]), params[name])
            grads[name] += pull * emphasis.get(name, 1)

        def skip_rows(g: Builder, moves: Moves) -> None:
            for name, rule in lazy.items():
                moves[name].rule, moves[name].emphasis = rule, emphasis.get(name)

        conditioning = self._by_rows(optimizer.conditioning)
        optimizer = replace(optimizer, conditioning=conditioning, corrections=(skip_rows,))
        moves, outputs = optimizer.update(network, params, grads, controls), {}
        #: The key of each entry of the memory, with the name of its weight.
        self.memory: dict[str, str] = {}
        for name, move in moves.items():
            outputs[weight_key(name)] = self._output(name, move.after)
            for slot, value in move.step.memory.inputs.items():
                g.redirect(value, self._input(key := memory_key(slot, name), name, shapes[name]))
                outputs[key], self.memory[key] = self._output(name, move.step.memory[slot]), name
        stages = {"before": params, "after": {name: move.after for name, move in moves.items()}}
        for stage, weights in stages.items():
            if penalized and (lazy or stage == "before"):
                first, *others = (penalty.total(g, weights[name]) for name in penalized)
                outputs[stage] = sum(others, first)
        super().__init__(g, self.inputs, outputs, backend)

    def _input(self, key: str, name: str, shape: tuple[int, ...]) -> Value:
        """Declare a tensor of the weight `name`. That of a table is fed as `TableState` has it."""
        g, table = self._g, self._tables.get(name)
        if table is None:
            self.inputs[key] = g.input(key, self._dtype, shape)
            return self.inputs[key]
        rows, axis = table.height if self._whole else f"rows of {name}", self._axis(name)
        if table.width == 1:
            self.inputs[key] = g.input(key, self._dtype, [rows])
            return g.distinct(g.Unsqueeze(self.inputs[key], [1 - axis]))
        self.inputs[key] = g.input(key, self._dtype, [rows, shape[1 - table.axis]])
        return _transposed(self.inputs[key]) if axis else self.inputs[key]

    def _output(self, name: str, value: Value) -> Value:
        if name not in self._tables:
            return value
        if self._tables[name].width == 1:
            return self._g.reshape(value, [-1])
        return _transposed(value) if self._axis(name) else value

    def _axis(self, name: str) -> int:
        """Give the axis of a table's rows in the graph. Broadcasting to one column is slow."""
        table = self._tables[name]
        return table.axis if self._whole else int(table.width == 1)

    def _extra(self, kind: str, name: str, shape: tuple[int, ...]) -> Value:
        return self._input(extra_key(kind, name), name, (1, 1, *shape)[-2:])

    def _by_rows(self, conditioning: Conditioning) -> Conditioning:
        """Feed the tables' gains and means with their rows, instead of holding them."""
        gains: dict[str, Any] = dict(conditioning.gains)
        for name in gains.keys() & self._tables.keys():
            gains[name] = self._extra("gain", name, gains[name].shape)
        if conditioning.means is None or conditioning.kernel not in self._tables:
            return replace(conditioning, gains=gains)
        means: Any = self._extra("means", conditioning.kernel, conditioning.means.shape)
        return replace(conditioning, gains=gains, means=means, axis=self._axis(conditioning.kernel))
