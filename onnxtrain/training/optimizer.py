"""Turn gradients into new weights, by a chain of transformations."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import TypeAlias

from onnxtrain.graph import Array, Arrays, Builder, Tensors, Value
from onnxtrain.learning import BaseLearningPenalty, BaseLearningRate, Step
from onnxtrain.learning.step import Memory
from onnxtrain.model.network import Network


@dataclass
class Move:
    """One weight on its way through the chain."""

    before: Value
    #: The weight as the transformations so far have left it.
    after: Value
    gradient: Value
    step: Step
    penalized: bool
    #: The factor that the step size in `step` has been given.
    gain: Array | None = None
    #: For the rows of a table that steps may skip: their own rule, and a factor on their penalty.
    rule: BaseLearningRate | None = None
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
    """The chain: clipping, conditioning, the user's rule, and the penalty's proximal step."""

    rule: BaseLearningRate
    penalty: BaseLearningPenalty
    conditioning: Conditioning
    #: Further links, which change the gradients just before the rule reads them.
    corrections: tuple[Transformation, ...] = ()

    @property
    def fixed_rate(self) -> float | None:
        """The step size, if it never changes."""
        constant = self.rule.learning_rate == "constant" and not self.rule.warmup_steps
        own_schedule = type(self.rule).step_size is not BaseLearningRate.step_size
        return self.rule.eta0 if constant and not own_schedule else None

    @property
    def is_proximal(self) -> bool:
        """Whether the penalty moves the weights after the rule has, as L1 does."""
        return bool(self.penalty.l1) or type(self.penalty).shrink is not BaseLearningPenalty.shrink

    def update(
        self, network: Network, params: Tensors, grads: Tensors, rate: Value, count: Value
    ) -> Moves:
        """Build the new value and the new memory of each trained weight."""
        moves = {}
        for name, parameter in network.params.items():
            weight, step = params[name], Step(rate, count, Memory(params[name]))
            moves[name] = Move(weight, weight, grads[name], step, parameter.penalized)
        before = [self._clip, self.conditioning.standardize, *self.corrections]
        for transform in (*before, self._apply_rule, self._shrink, self.conditioning.restore):
            transform(rate.builder, moves)
        return moves

    def _clip(self, g: Builder, moves: Moves) -> None:
        clipped = self.rule.clip(g, [move.gradient for move in moves.values()])
        for move, gradient in zip(moves.values(), clipped, strict=True):
            move.gradient = gradient

    def _apply_rule(self, g: Builder, moves: Moves) -> None:
        for move in moves.values():
            new = (move.rule or self.rule).update(g, move.after, move.gradient, move.step)
            move.after, memory = self._like_weight(g, new, move.before), move.step.memory
            memory.update({s: self._like_weight(g, memory[s], x) for s, x in memory.inputs.items()})

    def _shrink(self, g: Builder, moves: Moves) -> None:
        for move in (move for move in moves.values() if move.penalized):
            rate = move.step.rate if move.step.effective_rate is None else move.step.effective_rate
            rate = rate if move.emphasis is None else rate * move.emphasis
            move.after = self.penalty.shrink(g, move.after, rate)

    def _like_weight(self, g: Builder, value: Value, weight: Value) -> Value:
        if isinstance(value, Value) and value.dtype == weight.dtype:
            value = value if value.shape == weight.shape else g.Expand(value, g.Shape(weight))
            if value.static_shape in (None, weight.shape):
                return value
        raise ValueError(
            f"{type(self.rule).__name__}.update must return, and keep in step.memory, values like "
            f"the weight {weight!r}, not {value!r}."
        )
