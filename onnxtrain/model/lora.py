"""The parameters of low-rank adaptation."""

from collections.abc import Sequence
from typing import Any

from sklearn.base import BaseEstimator

from onnxtrain.errors import shortened
from onnxtrain.learning.base import check_number


class LoRA(BaseEstimator):
    """Low-rank adaptation: a linear layer's ``x·W`` becomes ``x·W + (alpha/rank)·x·A·B``.

    Only ``A`` and ``B`` train. ``A`` starts at random and ``B`` at zero, as in PEFT, so training
    starts from the model as it is. The saved file has the update merged into a float ``W``, and
    as a side branch beside a quantized one.

    Parameters
    ----------
    rank : int, default=8
    alpha : float, default=16
    targets : str, list of str or None, default=None
        Glob patterns over the names of weights and of the nodes that use them, such as
        ``"*q_proj*"``. None is every linear layer, but a new head and a tied output layer.
    """

    __module__ = "onnxtrain"  # Pickles name it as users import it.

    def __init__(
        self, rank: int = 8, alpha: float = 16, targets: str | Sequence[str] | None = None
    ) -> None:
        self.rank = rank
        self.alpha = alpha
        self.targets = targets


def patterns_of(lora: LoRA) -> list[str] | None:
    return None if (x := lora.targets) is None else [x] if isinstance(x, str) else list(x)


def describe_adapter(lora: LoRA | None) -> list[Any] | None:
    return None if lora is None else [int(lora.rank), float(lora.alpha), patterns_of(lora)]


def check_adapter(lora: object) -> None:
    """Raise ValueError or TypeError unless this is None, or a LoRA with valid parameters."""
    if lora is None:
        return
    if not isinstance(lora, LoRA):
        raise TypeError(f"adapter must be LoRA() or None, not {shortened(repr(lora), 100)}.")
    check_number(lora, "rank", 1, integer=True)
    check_number(lora, "alpha", above=True)
    given = ["*"] if lora.targets is None or isinstance(lora.targets, str) else lora.targets
    if not (isinstance(given, list | tuple | set) and all(isinstance(x, str) for x in given)):
        raise TypeError(f"targets of LoRA must be patterns, not {shortened(repr(given), 100)}.")
    if not given:
        raise ValueError("targets of LoRA is empty. None stands for every linear layer.")
