"""Turn gradients into new weights, by a chain of transformations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import TypeAlias

from onnxtrain.graph import Array, Arrays, Builder, DType, Tensors, Value
from onnxtrain.learning import BaseLearningPenalty, BaseLearningRate, Step
from onnxtrain.learning.groups import Groups, Rules
from onnxtrain.learning.rates import schedule_of
from onnxtrain.learning.step import Memory
from onnxtrain.model.network import Network

#: The scalars that control a step: its size, which groups have under longer keys, and its number.
RATE, COUNT = "rate", "count"
#: Where batches accumulate: this one's part of the step's rows so far, and 1 if it is the last.
PORTION, APPLIES = "portion", "applies"
#: The slot of the memory that holds the mean gradient of those rows. It ends with its step.
GATHERED = "gathered_gradient"


@dataclass
class Move:
    """One weight on its way through the chain."""

    before: Value
    #: The weight as the transformations so far have left it.
    after: Value
    gradient: Value
    step: Step
    penalized: bool
    rule: BaseLearningRate
    #: The factor that the step size in `step` has been given.
    gain: Array | None = None
    #: For the rows of a table that steps may skip, a factor on their penalty.
    emphasis: Value | None = None


Moves: TypeAlias = Mapping[str, Move]
#: One link of the chain. It changes the moves of all weights in place.
Transformation: TypeAlias = Callable[[Builder, Moves], None]


@dataclass(frozen=True, eq=False)
class Conditioning:
    """The gains and means with which the first and last layer learn as on standardized data."""

    #: Factors on the step size, which broadcast to each weight.
    gains: Arrays = field(default_factory=dict)
    #: The first layer's kernel and bias, and the axis of the features in the kernel.
    kernel: str = ""
    bias: str = ""
    axis: int = 0
    #: The features' means, shaped to broadcast to the kernel, if they are centred.
    means: Array | None = None
    #: If the rule moves ``V`` in place of the kernel ``W = A·V``, the matrix ``A``.
    whitener: Array | None = None
    #: The kernel's gain without a whitener.
    plain_gain: Array | None = None

    def unwhitened(self) -> "Conditioning":
        """Give the conditioning for other rows, on which whitened steps could be of any size."""
        if self.whitener is None:
            return self
        gains = {} if self.plain_gain is None else {self.kernel: self.plain_gain}
        return replace(self, gains={**self.gains, **gains}, whitener=None, plain_gain=None)

    def standardize(self, g: Builder, moves: Moves) -> None:
        """Scale the step sizes, and take the gradients of the layer ``(x − means)·W + b′``."""
        for name, gain in self.gains.items():
            moves[name].gain = gain
            moves[name].step.rate *= gain
        if self.means is not None:
            per_unit = g.reshape(moves[self.bias].gradient, [-1, 1] if self.axis else [1, -1])
            moves[self.kernel].gradient -= per_unit * self.means
        if self.whitener is not None:
            kernel = moves[self.kernel]
            kernel.gradient = self._times(g, self.whitener.T, kernel.gradient)
            kernel.after = g.full_like(kernel.before, 0)  # So that the rule gives the change.

    def restore(self, g: Builder, moves: Moves) -> None:
        """Go back from ``V`` to ``W``, and from ``b′`` to ``b = b′ − means·W``."""
        if self.whitener is not None:
            kernel = moves[self.kernel]
            kernel.after = kernel.before + self._times(g, self.whitener, kernel.after)
        if self.means is not None:
            kernel, bias = moves[self.kernel], moves[self.bias]
            drift = g.sum((kernel.after - kernel.before) * self.means, [self.axis])
            bias.after -= g.reshape_like(drift, bias.before)

    def _times(self, g: Builder, matrix: Array, kernel: Value) -> Value:
        return g.MatMul(kernel, matrix.T.copy()) if self.axis else g.MatMul(matrix.copy(), kernel)


@dataclass(frozen=True)
class Optimizer:
    """The chain: accumulation, clipping, conditioning, the user's rules, and the proximal step."""

    rule: Rules
    penalty: BaseLearningPenalty
    conditioning: Conditioning
    #: Further links, which change the gradients just before the rule reads them.
    corrections: tuple[Transformation, ...] = ()
    #: The most batches that make one step.
    accumulate_steps: int = 1

    @property
    def groups(self) -> Groups:
        return Groups.of(self.rule)

    @property
    def rules(self) -> dict[str, BaseLearningRate]:
        """Each group's rule, under the key of its step size."""
        groups = self.groups
        keys = [f"{RATE}.{pattern}" for pattern in groups.patterns] or [RATE]
        return dict(zip(keys, groups.rules, strict=True))

    @property
    def fixed_rates(self) -> dict[str, float]:
        """The step sizes that never change."""
        steady = ((key, rule) for key, rule in self.rules.items() if not rule.warmup_steps)
        return {key: rule.eta0 for key, rule in steady if schedule_of(rule) == "constant"}

    @property
    def accumulates(self) -> bool:
        return self.accumulate_steps > 1

    @property
    def is_proximal(self) -> bool:
        """Whether the penalty moves the weights after the rule has, as L1 does."""
        return bool(self.penalty.l1) or type(self.penalty).shrink is not BaseLearningPenalty.shrink

    def rate_key(self, name: str) -> str:
        """Give the key of a weight's step size."""
        return list(self.rules)[self.groups.place(name)]

    def declare(self, g: Builder, dtype: DType) -> dict[str, Value]:
        """Declare the scalars that control a step."""
        keys = [*self.rules, COUNT, *([PORTION, APPLIES] if self.accumulates else [])]
        return {key: g.input(key, dtype, []) for key in keys}

    def update(self, network: Network, params: Tensors, grads: Tensors, controls: Tensors) -> Moves:
        """Build the new value and the new memory of each trained weight."""
        moves = {}
        for name, parameter in network.params.items():
            weight, rule = params[name], self.groups.rule_for(name)
            step = Step(controls[self.rate_key(name)], controls[COUNT], Memory(weight))
            moves[name] = Move(weight, weight, grads[name], step, parameter.penalized, rule)
        before = [self._clip, self.conditioning.standardize, *self.corrections]
        chain = [*before, self._apply_rule, self._shrink, self.conditioning.restore]
        if self.accumulates:
            chain = [partial(_gather, controls[PORTION]), *chain, partial(_hold, controls[APPLIES])]
        for transform in chain:
            transform(controls[COUNT].builder, moves)
        return moves

    def _clip(self, g: Builder, moves: Moves) -> None:
        for names in self.groups.clipped_together(moves):
            clipped = moves[names[0]].rule.clip(g, [moves[name].gradient for name in names])
            for name, gradient in zip(names, clipped, strict=True):
                moves[name].gradient = gradient

    def _apply_rule(self, g: Builder, moves: Moves) -> None:
        for move in moves.values():
            new = move.rule.update(g, move.after, move.gradient, move.step)
            move.after, memory = _like_weight(g, new, move), move.step.memory
            memory.update({slot: _like_weight(g, memory[slot], move) for slot in memory.inputs})

    def _shrink(self, g: Builder, moves: Moves) -> None:
        for move in (move for move in moves.values() if move.penalized):
            rate = move.step.rate if move.step.effective_rate is None else move.step.effective_rate
            rate = rate if move.emphasis is None else rate * move.emphasis
            move.after = self.penalty.shrink(g, move.after, rate)


def _like_weight(g: Builder, value: Value, move: Move) -> Value:
    weight = move.before
    if isinstance(value, Value) and value.dtype == weight.dtype:
        value = value if value.shape == weight.shape else g.Expand(value, g.Shape(weight))
        if value.static_shape in (None, weight.shape):
            return value
    raise ValueError(
        f"{type(move.rule).__name__}.update must return, and keep in step.memory, values like "
        f"the weight {weight!r}, not {value!r}."
    )


def _gather(portion: Value, g: Builder, moves: Moves) -> None:
    """Keep a running mean of the gradients. A portion of 1 begins the next one."""
    for move in moves.values():
        memory = move.step.memory
        mean = memory[GATHERED] * (1 - portion) + move.gradient * portion
        move.gradient = memory[GATHERED] = mean


def _hold(applies: Value, g: Builder, moves: Moves) -> None:
    """Leave the weights and the rule's memory as they were, until a step's last batch."""
    for move in moves.values():
        move.after, memory = g.Where(applies > 0, move.after, move.before), move.step.memory
        for slot, before in memory.inputs.items():
            if slot != GATHERED:
                memory[slot] = g.Where(applies > 0, memory[slot], before)
