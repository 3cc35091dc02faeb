"""Train several outputs of one ONNX model together."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import fields
from functools import cached_property
from math import lcm
from typing import Any, Self

from onnxtrain.data.targets import Coding
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Arrays, Builder, Tensors, Value
from onnxtrain.model.network import TrainMode
from onnxtrain.model.onnx.batching import Batching
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.onnx.train_mode import MODAL
from onnxtrain.model.roles import Role


class JointSource(OnnxSource):
    """A source for each output of one model. Where one must stand for all, the first does."""

    def __init__(self, parts: Mapping[str | None, OnnxSource]) -> None:
        first, self._parts = next(iter(parts.values())), parts
        super().__init__(*(getattr(first, field.name) for field in fields(first)))
        mixings = [part.mixing for part in parts.values() if part.mixing]
        self.mixing = max(mixings, key=lambda mixing: mixing.known, default=None)
        self.group = lcm(*(part.group for part in parts.values()))

    @property
    def parts(self) -> Mapping[str | None, OnnxSource]:
        return self._parts

    @property
    def batchings(self) -> list[Batching]:
        return [part.batching for part in self.parts.values()]

    @cached_property
    def roles(self) -> Mapping[str, Role]:  # type: ignore[override]
        """A tensor trains if it is a weight for any of the outputs."""
        roles: dict[str, Role] = {}
        for name, role in (item for part in self.parts.values() for item in part.roles.items()):
            known = roles.setdefault(name, role)
            if known.reason and (not role.reason or role.missed):
                roles[name] = role
        return roles

    def scores(
        self, g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None
    ) -> dict[str | None, Value]:
        """Trace the outputs together, so that they share each Dropout and each batch statistic."""
        by_method: dict[str, dict[str | None, OnnxSource]] = defaultdict(dict)
        for name, part in self.parts.items():
            by_method[part.batching.method][name] = part
        if len(by_method) > 1 and mode is not None and self.model.op_types & MODAL:
            raise UnsupportedModelError(
                "train_mode=True needs one pass for all outputs, but only some of them take any "
                "number of rows. Export the model with a dynamic batch axis."
            )
        found = {
            name: part.forward(g, inputs, params, mode)
            for name, part in by_method.pop("chunked", {}).items()
        }
        for parts in by_method.values():
            first, *others = (part.batching for part in parts.values())
            tensors = first.tensors(g, inputs, params, mode, [each.scores for each in others])
            for name, part in parts.items():
                found[name] = part.unwrapped(g, part.batching.result(g, inputs, tensors))
        return {name: found[name] for name in self.parts}

    def on(self, model: PreparedModel) -> Self:
        return type(self)({name: part.on(model) for name, part in self.parts.items()})

    def linear_weights(self, params: Arrays, coding: Coding) -> tuple[Array, Any] | None:
        return None

    def content(self) -> list[Any]:
        tensors = {name: [p.batching.scores, p.wrapped] for name, p in self.parts.items()}
        return [*super().content(), tensors]

    def save(self) -> dict[str, Any]:
        parts = {name: part.save_output() for name, part in self.parts.items()}
        return super().save() | {"kind": "joint", "parts": parts}

    @classmethod
    def load(cls, state: Mapping[str, Any]) -> Self:
        model, parts = OnnxSource.load(state).model, state["parts"]
        return cls({name: OnnxSource.load_output(model, part) for name, part in parts.items()})
