"""What is known about each operator's gradient.

An operator has a rule, or a decomposition into operators that have one, or no gradient by nature,
or is refused for a stated reason. Any other is expanded by its ONNX function body if it has one.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TypeAlias, TypeVar

from onnxtrain.graph import Builder, Op, Value


class Zero:
    """The type of `ZERO`."""


#: What a rule gives for an input that gets nothing from this operator.
ZERO = Zero()

#: One input's gradient. A function is called only if that gradient is needed. None means that
#: the rule has none to give, which is an error if it is needed. It may still have the broadcast
#: shape: the sweep sums it down to the input's.
Gradient: TypeAlias = Value | Callable[[], Value] | Zero | None
#: The gradient of the first input, or those of `op.operands` in order.
Gradients: TypeAlias = Gradient | Sequence[Gradient]
Decomposition: TypeAlias = Callable[[Builder, Op], Value | Sequence[Value]]

_Rule = TypeVar("_Rule", bound=Callable[..., Gradients])
_Decomposition = TypeVar("_Decomposition", bound=Decomposition)


@dataclass(frozen=True)
class Rule:
    function: Callable[..., Gradients]
    all_outputs: bool
    ignores: tuple[int, ...]
    selective: bool = False
    quantized: bool = False


RULES: dict[str, Rule] = {}
DECOMPOSITIONS: dict[str, Decomposition] = {}
#: Operators whose gradient is zero wherever it exists, with the reason.
NO_GRADIENT: dict[str, str] = {}
#: Operators that training cannot go through, with the reason.
REFUSED: dict[str, str] = {}


class NoGradientError(Exception):
    """Raised by a rule that cannot handle this use of its operator. The message says why."""


def rule(
    *kinds: str,
    all_outputs: bool = False,
    ignores: Sequence[int] = (),
    selective: bool = False,
    quantized: bool = False,
) -> Callable[[_Rule], _Rule]:
    """Register ``function(g, op, dy) -> gradients`` as the gradient of some operators.

    Parameters
    ----------
    *kinds : str
        Operators, as ``"Name"`` or ``"domain::Name"``.
    all_outputs : bool
        If true, `dy` is a list with an entry for each output, None where the gradient is zero.
        Otherwise it is the gradient of the first output, and the others must have none.
    ignores : sequence of int
        Positions of float inputs whose gradient is zero, such as those read only for their type.
    selective : bool
        If true, a fourth argument is the set of operands whose gradients are needed. It serves
        rules that compute them all together.
    quantized : bool
        If true, its integers stand for floats, and their gradients are float32. Any other rule is
        shown float copies of such integers.
    """

    def register(function: _Rule) -> _Rule:
        entry = Rule(function, all_outputs, tuple(ignores), selective, quantized)
        RULES.update(dict.fromkeys(kinds, entry))
        return function

    return register


def decomposition(*kinds: str) -> Callable[[_Decomposition], _Decomposition]:
    """Register ``function(g, op) -> outputs``, which computes an operator from simpler ones.

    On the gradient's path it takes the operator's place, in the forward pass too.
    """

    def register(function: _Decomposition) -> _Decomposition:
        DECOMPOSITIONS.update(dict.fromkeys(kinds, function))
        return function

    return register


def no_gradient(reason: str, *kinds: str) -> None:
    NO_GRADIENT.update(dict.fromkeys(kinds, reason))


def refuse(reason: str, *kinds: str) -> None:
    REFUSED.update(dict.fromkeys(kinds, reason))
