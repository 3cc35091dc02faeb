"""A model's forward and backward passes as two sessions, for hand-written loops."""

from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import onnx

from onnxtrain.backward import gradients
from onnxtrain.data.batches import input_key
from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.graph import Builder, Tensors, Value, ops_behind
from onnxtrain.graph.io.load import ModelLike
from onnxtrain.graph.rewrite import rewrite
from onnxtrain.graph.values import UNKNOWN, is_float
from onnxtrain.model.onnx.endings.outputs import unzipped
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.weights import roles_of
from onnxtrain.model.roles import Role
from onnxtrain.model.selection import Selection, select_weights
from onnxtrain.runtime import Backend, Device, DeviceValue, Session
from onnxtrain.runtime.cache import cached
from onnxtrain.runtime.cost import estimate_seconds
from onnxtrain.runtime.memory import Tensor, as_feed, dtype_of, input_like, shape_of
from onnxtrain.training.step import weight_key

_CACHED_SHAPES = 8


@dataclass(frozen=True)
class _Passes:
    """The sessions for one set of input shapes."""

    #: Returns the model's outputs, and then the activations named in `saved`.
    forward: Session
    #: Takes the forward session's inputs, the activations and ``seed.<output>``.
    backward: Session
    saved: list[str]


class OrtGradientForwardBackward:
    """Run a model forward, and then backward from the gradient of any loss.

    The forward pass leaves on the device the activations that the backward pass reads, so that it
    is not computed twice. Both are compiled on first use for each set of input shapes. Dropout and
    BatchNormalization run as in inference.

    Parameters
    ----------
    model : ModelProto, bytes or path
        Never modified. Parameters that PyTorch's exporter merged are separated, as in a fit.
    weights_to_train : str, list of str or int, optional
        Names or glob patterns, or the last n layers. By default weights are picked by their role,
        as the estimators pick them.
    device : str or OrtDevice, default="cpu"
    outputs : str or list of str, optional
        The tensors that `forward` returns, such as the logits ahead of a Softmax. By default the
        model's float outputs, with the probabilities behind a ZipMap in its place.

    Attributes
    ----------
    weights : dict of str to OrtValue
        The current weights. Update them in place or assign new ones, but not between `forward` and
        its `backward`.
    input_names, output_names : list of str
    """

    def __init__(
        self,
        model: ModelLike,
        weights_to_train: Selection = None,
        device: object = "cpu",
        *,
        outputs: str | Sequence[str] | None = None,
    ) -> None:
        self._model = PreparedModel.open(model)
        self._device = Device.parse(device)
        self._device.require([self._model.dtype])
        self.input_names = list(self._model.declared)
        self.output_names = _output_names(self._model, outputs)
        names = select_weights(_roles(self._model, self.output_names), weights_to_train)
        self._initial = {name: self._model.arrays[name] for name in names}
        self.weights = {
            name: self._device.copy(array.astype(self._model.dtype))
            for name, array in self._initial.items()
        }
        self._compiled: dict[Hashable, _Passes] = {}
        # The last forward pass in training: its sessions, what it kept, and its outputs.
        self._pending: tuple[_Passes, dict[str, Tensor], list[DeviceValue]] | None = None

    def forward(self, *inputs: Tensor, training: bool = False) -> list[DeviceValue]:
        """Compute the outputs with the current `weights`.

        Parameters
        ----------
        *inputs : ndarray or OrtValue
            One for each of `input_names`. Arrays are cast to the input's type.
        training : bool, default=False
            Whether to keep the activations for `backward`, in place of any kept before.

        Returns
        -------
        list of OrtValue
            One for each of `output_names`.
        """
        weights = {weight_key(name): w for name, w in self._checked_weights().items()}
        feeds = self._input_feeds(inputs) | weights
        passes = self._passes(feeds)
        results = passes.forward.run_on_device(feeds)
        outputs, saved = results[: len(self.output_names)], results[len(self.output_names) :]
        if training:
            self._pending = passes, feeds | dict(zip(passes.saved, saved, strict=True)), outputs[:]
        return outputs

    def backward(self, *output_gradients: Tensor) -> dict[str, DeviceValue]:
        """Compute the weights' gradients for the last ``forward(..., training=True)``, once.

        Parameters
        ----------
        *output_gradients : ndarray or OrtValue
            The gradient of the loss with respect to each output, in that output's shape.

        Returns
        -------
        dict of str to OrtValue
            The gradient of the loss with respect to each of `weights`.
        """
        if self._pending is None:
            raise RuntimeError("Each backward needs its own forward(..., training=True) before it.")
        passes, kept, outputs = self._pending
        _check_count("a gradient", self.output_names, output_gradients)
        seeds = {}
        for name, output, seed in zip(self.output_names, outputs, output_gradients, strict=True):
            label = f"The gradient of {name!r}"
            _check_shape(label, seed, shape_of(output))
            seeds[f"seed.{name}"] = as_feed(seed, label, dtype_of(output))
        results = passes.backward.run_on_device(kept | seeds)
        self._pending = None
        return dict(zip(self._initial, results, strict=True))

    def get_trained_onnx(self) -> onnx.ModelProto:
        """A copy of the model that holds the current `weights`."""
        weights = self._checked_weights().items()
        read = {name: w if isinstance(w, np.ndarray) else w.numpy() for name, w in weights}
        arrays = {name: np.asarray(w, self._initial[name].dtype) for name, w in read.items()}
        return self._model.with_tensors(arrays).whole()

    def _input_feeds(self, inputs: Sequence[Tensor]) -> dict[str, Tensor]:
        _check_count("a tensor", self.input_names, inputs)
        feeds = {}
        for (name, spec), tensor in zip(self._model.declared.items(), inputs, strict=True):
            if spec.shape is not None:
                _check_shape(f"Input {name!r}", tensor, spec.shape)
            feeds[input_key(name)] = as_feed(tensor, f"Input {name!r}", spec.dtype)
        return feeds

    def _checked_weights(self) -> dict[str, Tensor]:
        if others := sorted(self.weights.keys() ^ self._initial.keys()):
            raise ValueError(
                f"weights must keep its names, but {listed(others)} were added or removed. "
                "Choose the weights with weights_to_train."
            )
        weights = {}
        for name, initial in self._initial.items():
            label, weight = f"Weight {name!r}", self.weights[name]
            _check_shape(label, weight, initial.shape)
            weights[name] = as_feed(weight, label, self._model.dtype)
        return weights

    def _passes(self, feeds: Mapping[str, Tensor]) -> _Passes:
        key = tuple(map(shape_of, feeds.values()))
        return cached(self._compiled, key, lambda: self._compile(feeds), _CACHED_SHAPES)

    def _compile(self, feeds: Mapping[str, Tensor]) -> _Passes:
        g = Builder()
        inputs = {key: input_like(g, key, tensor) for key, tensor in feeds.items()}
        weights = {name: inputs[weight_key(name)] for name in self._initial}
        given = {name: inputs[input_key(name)] for name in self.input_names} | weights
        tensors = self._model.trace(g, given, outputs=self.output_names)
        outputs = [tensors[name] for name in self.output_names]
        seeds = {f"seed.{name}": g.like(tensors[name]) for name in self.output_names}
        grads = _gradients(g, outputs, list(seeds.values()), weights)

        saved = {f"saved.{i}": x for i, x in enumerate(_activations(outputs, grads))}
        stand_ins = {key: g.like(value) for key, value in saved.items()}
        grads = rewrite(g, grads, {saved[key]: stand_ins[key] for key in saved})

        def session(takes: Tensors, gives: Tensors) -> Session:
            return Backend(self._device).compile(g, takes, gives, estimate_seconds(gives.values()))

        return _Passes(
            session(inputs, {f"output.{i}": y for i, y in enumerate(outputs)} | saved),
            session(inputs | stand_ins | seeds, {f"gradient.{i}": x for i, x in enumerate(grads)}),
            list(saved),
        )


def _output_names(model: PreparedModel, chosen: str | Sequence[str] | None) -> list[str]:
    if chosen is None:
        named = model.outputs.items()
        names = [n if unzipped(y) is y else model.name_of(unzipped(y)) for n, y in named]
        names = [name for name in names if is_float(model.tensor(name).dtype)]
    else:
        names = [chosen] if isinstance(chosen, str) else list(chosen)
        if others := [name for name in names if not is_float(model.tensor(name).dtype)]:
            raise ValueError(
                f"The outputs {listed(others)} are not float tensors, so have no gradient."
            )
    if not names or len(set(names)) < len(names):
        raise ValueError(
            f"Name one or more distinct float tensors with outputs=, not {listed(names)}."
        )
    return names


def _roles(model: PreparedModel, outputs: Sequence[str]) -> dict[str, Role]:
    """A tensor is a weight if it is one for any of the outputs."""
    roles: dict[str, Role] = {}
    for output in outputs:
        for name, role in roles_of(model, output).items():
            if name not in roles or roles[name].reason:
                roles[name] = role
    return roles


def _gradients(
    g: Builder, outputs: Sequence[Value], seeds: Sequence[Value], weights: Tensors
) -> list[Value]:
    found = gradients(g, outputs, seeds, list(weights.values()))
    if flat := [name for name, grad in zip(weights, found, strict=True) if grad is None]:
        raise UnsupportedModelError(
            f"The outputs do not vary smoothly with {listed(flat)}. "
            "Leave them out of weights_to_train."
        )
    return [grad for grad in found if grad is not None]


def _activations(outputs: Sequence[Value], grads: Sequence[Value]) -> list[Value]:
    """The tensors of the forward pass that the backward pass reads."""
    computed = {y for op in ops_behind(outputs) for y in op.outputs if y.dtype != UNKNOWN}
    read = [*grads, *(x for op in ops_behind(grads, stop=computed) for x in op.operands)]
    return [value for value in dict.fromkeys(read) if value in computed]


def _check_count(what: str, names: Sequence[str], given: Sequence[Tensor]) -> None:
    if len(given) != len(names):
        raise ValueError(f"Expected {what} for each of {listed(names)}, but got {len(given)}.")


def _check_shape(label: str, tensor: Tensor, expected: Sequence[int | str]) -> None:
    shape = shape_of(tensor)
    if len(shape) != len(expected) or any(
        isinstance(size, int) and size != found for size, found in zip(expected, shape, strict=True)
    ):
        sizes = [size if isinstance(size, int) else None for size in expected]
        raise ValueError(f"{label} must have shape {sizes}, not {list(shape)}.")
