"""What losses, penalties and learning rates have in common."""

import inspect
import math
import numbers
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeVar

from sklearn.base import BaseEstimator

from onnxtrain.backward import gradients
from onnxtrain.errors import shortened
from onnxtrain.graph import Builder, Value
from onnxtrain.learning.manual_loop import Workspace
from onnxtrain.runtime import Device

_T = TypeVar("_T")


class LearningComponent(BaseEstimator):
    """A small estimator, so that its parameters can be searched."""

    def check(self) -> None:
        """Raise ValueError or TypeError if a parameter is invalid. Called before training."""

    def build_onnx_function(
        self, opset: int | None = None, device: object = "cpu", n_tensors: int | None = None
    ) -> None:
        """Start a hand-written loop afresh: check the device, and forget any earlier steps.

        Calling it is optional. Each graph is compiled on first use, when its shapes are known.
        Neither the graphs nor a rule's memory go into a clone, a copy or a pickle.

        Parameters
        ----------
        opset : int, optional
            The opset of the graphs, if it is to be above 21. It need not be the model's.
        device : str or OrtDevice, default="cpu"
        n_tensors : int, optional
            The number of weight tensors, against which their numbers are then checked.
        """
        Device.parse(device).require()
        self._workspace().restart(opset, n_tensors)

    def _workspace(self) -> Workspace:
        """Fetch the workspace, without the sessions that were compiled for other parameters."""
        workspace = Workspace.of(self)
        if not workspace.is_for(vars(self)):
            self.check()
            workspace.parameters, workspace.sessions = dict(vars(self)), {}
        return workspace


def select(
    base: type[_T], known: Mapping[str, Callable[..., _T]], name: object, kwargs: Mapping[str, Any]
) -> _T:
    """Make what `name` stands for: a key of `known`, a class's name, or an instance."""
    if isinstance(name, base):
        if kwargs:
            raise TypeError(f"Parameters {sorted(kwargs)} go with a name, not with an instance.")
        return name
    if not isinstance(name, str):
        hint = f" Pass {name.__name__}(), not the class." if isinstance(name, type) else ""
        given = shortened(repr(name), 100)
        raise TypeError(f"Expected a name or a {base.__name__}, not {given}.{hint}")
    classes: dict[str, Callable[..., _T]] = {
        make.__name__: make for make in known.values() if isinstance(make, type)
    }
    for key, make in {**known, **classes}.items():
        if key.lower() == name.lower():
            taken = list(inspect.signature(make).parameters) if kwargs else []
            if unknown := [parameter for parameter in kwargs if parameter not in taken]:
                raise TypeError(f"{name!r} takes {taken or 'no parameters'}, not {unknown}.")
            return make(**kwargs)
    raise ValueError(f"Unknown name {name!r}: pass one of {sorted(known)} or a {base.__name__}.")


def check_number(
    owner: object,
    name: str,
    low: float = 0,
    high: float = math.inf,
    *,
    above: bool = False,
    integer: bool = False,
) -> None:
    """Check that an attribute lies in ``[low, high)``, or in ``(low, high)`` with `above`."""
    value = getattr(owner, name)
    kind = numbers.Integral if integer else numbers.Real
    right_type = isinstance(value, kind) and not isinstance(value, bool)
    if right_type and low <= float(value) < high and not (above and value == low):
        return
    expected = f"{'an integer' if integer else 'a number'} in {'(' if above else '['}{low}, {high})"
    message = f"{name} of {type(owner).__name__} must be {expected}, not {shortened(repr(value))}."
    raise (ValueError if right_type else TypeError)(message)


def check_choice(owner: object, name: str, choices: Collection[object]) -> None:
    value = getattr(owner, name)
    if not any(
        value is choice or (isinstance(value, str) and value == choice) for choice in choices
    ):
        raise ValueError(
            f"{name} of {type(owner).__name__} must be one of {list(choices)}, "
            f"not {shortened(repr(value))}."
        )


def gradient_of_sum(g: Builder, terms: Value, x: Value) -> Value:
    """Build the gradient of ``Σ terms`` with respect to `x`."""
    seed = g.constant(1, terms.dtype) if terms.shape == () else g.full_like(terms, 1)
    (grad,) = gradients(g, [terms], [seed], [x])
    return g.full_like(x, 0) if grad is None else grad
