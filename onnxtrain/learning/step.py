"""What an update rule is told about a step, and what it keeps for the next."""

from dataclasses import dataclass

from onnxtrain.graph import Value


class Memory(dict[str, Value]):
    """What a rule keeps for one weight. An entry has the weight's shape, and starts at zero."""

    def __init__(self, weight: Value) -> None:
        self._weight = weight
        #: The graph inputs that bring the entries in from the previous step.
        self.inputs: dict[str, Value] = {}

    def __missing__(self, name: str) -> Value:
        self[name] = self.inputs[name] = self._weight.builder.like(self._weight)
        return self[name]


@dataclass
class Step:
    """What an update rule knows about the step, for one weight tensor.

    Attributes
    ----------
    rate : Value
        The step size η, after the schedule and the warm-up.
    count : Value
        The number of this step, from 1, as a float.
    memory : dict of str to Value
        Tensors kept from one step to the next. Any name can be read, and starts as zeros in the
        weight's shape; assign to it to keep a new value.
    effective_rate : Value or None
        How far a steady gradient of 1 moves the weight in a step, if that is not `rate`. A rule
        sets it so that an L1 penalty has the same minimum under every rule.
    """

    rate: Value
    count: Value
    memory: Memory
    effective_rate: Value | None = None
