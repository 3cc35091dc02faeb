"""Turn an ONNX model into a network, and write trained weights back into a copy of it."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import onnx

from onnxtrain.data.inputs import Columns, InputSchema, Steps
from onnxtrain.data.tables import Rows
from onnxtrain.data.targets import Coding, Link
from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.graph import Array, Arrays, Builder, Tensors, Value
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.model.network import SCORES, FrozenPart, Network, TrainMode
from onnxtrain.model.onnx.batch_search import find_batching, find_shared
from onnxtrain.model.onnx.batching import Batching
from onnxtrain.model.onnx.dense import Dense
from onnxtrain.model.onnx.doubts import review_codes, review_model, review_result
from onnxtrain.model.onnx.edits.lora.export import adapted_kernel, merged, separated
from onnxtrain.model.onnx.edits.lora.record import Adaptation
from onnxtrain.model.onnx.edits.pipeline import prepend
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.model.onnx.endings.probabilities import past_the_bounds, scores_of
from onnxtrain.model.onnx.endings.values import distribution_in
from onnxtrain.model.onnx.frozen import split_frozen
from onnxtrain.model.onnx.inputs.layouts import Layout
from onnxtrain.model.onnx.language.ties import left_behind
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.train_mode import leave_training_mode
from onnxtrain.model.onnx.weights import roles_of
from onnxtrain.model.roles import Role
from onnxtrain.model.selection import Selection
from onnxtrain.model.source import Source
from onnxtrain.runtime import Backend


@dataclass
class OnnxSource(Source):
    """Training works on a prepared copy; weights go back into a copy of the original."""

    batching: Batching
    link: Link
    classes: Array | None
    class_axis: int | None
    #: Whether `batching` gives probabilities, from which the scores are recovered.
    wrapped: bool = False
    #: Computes the index of the file's label, if that is not simply the best score's.
    decision: Batching | None = None
    notes: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        self.model = model = self.batching.model
        self.inputs, self.dtype, self.steps = model.inputs, model.dtype, []
        self.arrays, self.allows_nan = model.arrays, model.allows_nan
        self.mixing, self.group = self.batching.mixing, self.batching.group
        self.adaptation = Adaptation.find(model.skeleton.proto)

    @classmethod
    def open(cls, model: PreparedModel, ending: Ending, sample: Arrays, classifies: bool) -> Self:
        """Check the prepared model against the file on `sample`, a few rows of each input."""
        scores = model.name_of(ending.scores, last=True)
        roles = roles_of(model, scores)
        batching, values = find_batching(model, scores, sample)
        link, wrapped = ending.link, ending.wrapped
        axis = None if ending.class_axis is None else batching.axis_of(ending.class_axis)
        if classifies and (summed := distribution_in(values, ending)):
            link, wrapped, axis = "softmax", True, summed
        source = cls(batching, link, ending.classes, axis, wrapped)
        source.notes = source.judge(ending, values, classifies)
        vars(source)["roles"] = source._without_the_ending(roles)
        return source

    def judge(self, ending: Ending, values: Array, classifies: bool) -> tuple[str, ...]:
        """List the warnings for a model that gave these `values` on its sample."""
        scores = values if self.link == "identity" else None
        return review_model(self.batching, ending, scores, classifies)

    @classmethod
    def open_loss(cls, model: PreparedModel, name: str, sample: Arrays) -> Self:
        """Open a loss that the file computes, for each row or for the whole batch."""
        if shared := find_shared(model, name, sample):
            return cls(shared, "identity", None, None)
        return cls.open(model, model.ending(name, False), sample, False)

    @classmethod
    def open_classifier(
        cls, model: PreparedModel, ending: Ending, sample: Arrays, code: Callable[[Self], Coding]
    ) -> tuple[Self, Coding]:
        """Open a classifier. `code` matches the labels to a source's scores."""
        source = cls.open(model, ending, sample, classifies=True)
        try:
            fits = source._sums_over_classes(ending, coding := code(source))
            # Such a y has the shape of the file's own probabilities.
            fits = fits and not (coding.indicators and coding.rank > 2 and ending.rearranged)
        except ValueError:
            # The file may give its probabilities another shape than the scores have.
            if ending.probabilities is None or not ending.rearranged:
                raise
            fits = False
        if not fits:
            ending = ending.taken_as_given()
            coding = code(source := cls.open(model, ending, sample, classifies=True))
        if ending.decision is not None and not ending.picks_the_best:
            decision, _ = find_batching(model, model.name_of(ending.decision), sample)
            n_scores = math.prod(shape := source.batching.row_shape)
            if math.prod(decision.row_shape) * coding.width(shape) == n_scores:
                source.decision = replace(decision, mixing=source.mixing or decision.mixing)
        normalizes = False if source.wrapped and not ending.wrapped else ending.normalizes
        return source, replace(coding, clips=ending.clips, normalizes=normalizes)

    def _sums_over_classes(self, ending: Ending, coding: Coding) -> bool:
        """Tell whether the file normalizes its probabilities over the classes, if at all."""
        if not (ending.normalizes or self.link == "softmax"):
            return True
        if self.class_axis is None:
            return ending.class_axis is None  # Or else it does so over the rows.
        shape = (0, *self.batching.row_shape)
        # Before opset 13 a Softmax flattens its input, so its axis may be longer than this one.
        own, file_shape = ending.class_axis, ending.scores.shape
        traced = file_shape[own] if file_shape and own is not None and not self.wrapped else ""
        summed = traced if isinstance(traced, int) else shape[self.class_axis]
        if coding.rank == 1 or (coding.indicators and coding.rank == 2):
            return summed == math.prod(shape[1:]) and (summed > 1 or self.link != "softmax")
        axis = -1 if coding.indicators else coding.class_axis
        return summed == shape[axis] and (axis - self.class_axis) % len(shape) == 0

    @cached_property
    def roles(self) -> Mapping[str, Role]:  # type: ignore[override]
        return self._without_the_ending(roles_of(self.model, self.batching.scores))

    def _without_the_ending(self, roles: dict[str, Role]) -> dict[str, Role]:
        """Freeze what acts on probabilities: trained, it could take them beyond 0 and 1."""
        result = self.model.tensor(self.batching.scores)
        after = {op.output.name for op in past_the_bounds(result)} - {""} if self.wrapped else ()
        for name, role in roles.items():
            if not role.reason and role.op and role.op.output.name in after:
                roles[name] = replace(role, reason="it acts on the probabilities")
        return roles

    def forward(
        self, g: Builder, inputs: Tensors, params: Tensors, mode: TrainMode | None
    ) -> Value:
        return self.unwrapped(g, self.batching.forward(g, inputs, params, mode))

    def unwrapped(self, g: Builder, result: Value) -> Value:
        """Turn what `batching` gives into the scores."""
        return scores_of(g, result, self.link) if self.wrapped else result

    @property
    def batchings(self) -> list[Batching]:
        return [self.batching]

    def decisions(self) -> Network | None:
        if (decision := self.decision) is None:
            return None

        def forward(g: Builder, x: Tensors, params: Tensors, mode: TrainMode | None) -> Tensors:
            return {SCORES: g.cast(decision.forward(g, x, params, mode), np.int64)}

        return Network(forward, self.dtype, mixing=decision.mixing, group=decision.group)

    def split_frozen(
        self, network: Network, features: Rows, backend: Backend
    ) -> tuple[FrozenPart | None, Network]:
        return split_frozen(self.batchings, network, features, backend)

    def review(self, params: Arrays, features: Rows) -> list[str]:
        arrays, layers = (
            {**self.arrays, **params},
            self.adaptation.layers if self.adaptation else (),
        )
        halves = (x for x in layers if x.merges and self.arrays[x.kernel].itemsize == 2)
        kernels = {layer.kernel: adapted_kernel(layer, arrays) for layer in halves}
        notes = super().review({**params, **kernels}, features)
        if self.model.has_halves and not notes:
            for batching in self.with_params(params).batchings:
                notes += review_result(batching, features)
        return notes + review_codes(self.model, params)

    def with_params(self, params: Arrays) -> Self:
        return self.on(self.model.edited(self.model.with_tensors(self.changed(params))))

    def on(self, model: PreparedModel) -> Self:
        """Make the same source of a model that differs only in its weights."""
        decision = self.decision and replace(self.decision, model=model)
        return replace(self, batching=replace(self.batching, model=model), decision=decision)

    @cached_property
    def _dense(self) -> Dense | None:
        return Dense.behind(self.model, self.batching.scores)

    def linear_weights(self, params: Arrays, coding: Coding) -> tuple[Array, Any] | None:
        if self.wrapped or self.model.layout.is_moved or not (self._dense and self._dense.alone):
            return None
        return coding.coefficients(*self._dense.weights({**self.arrays, **self.as_stored(params)}))

    def to_onnx(self, params: Arrays) -> onnx.ModelProto:
        return self.to_skeleton(params).whole()

    def to_skeleton(self, params: Arrays) -> Skeleton:
        model, changed, lora = self.model, self.changed(params, copy=False), self.adaptation
        trained = merged(model, lora, changed) if lora else model.with_tensors(changed)
        leave_training_mode(trained.proto, model.constants)
        return trained

    def to_base_and_adapter(self, params: Arrays) -> tuple[Skeleton, dict[str, Array]]:
        if self.adaptation is None:
            return super().to_base_and_adapter(params)
        base, factors = separated(self.model, self.adaptation, self.changed(params))
        leave_training_mode(base.proto, self.model.constants)
        return base, factors

    def selection_notes(self, selection: Selection) -> list[str]:
        notes, layers = (
            super().selection_notes(selection),
            self.adaptation.layers if self.adaptation else [],
        )
        factors = {name for layer in layers for name in (layer.down, layer.up)}
        moved = [
            *(n for n in self.select(selection) if n not in factors),
            *(x.kernel for x in layers),
        ]
        if stale := left_behind(self.model, moved):
            notes.append(
                f"The merged decoder's graph with a past has no tensors equal to {listed(stale)}, "
                "so it would generate without their training. Export the model as one graph."
            )
        return notes

    def changed(self, params: Arrays, copy: bool = True) -> dict[str, Array]:
        self.model.skeleton.check_files()  # To read a map beyond its file's end kills the process.
        return super().changed(params, copy)

    def read_features(self, schema: InputSchema, X: Any) -> Rows:
        self.model.skeleton.check_files()  # Sessions read mapped weights at each run.
        return super().read_features(schema, X)

    def to_onnx_after(self, steps: Steps, columns: Columns, params: Arrays) -> onnx.ModelProto:
        if len(self.inputs) > 1:
            raise UnsupportedModelError("A pipeline cannot feed a model with several inputs.")
        prepend(model := self.to_onnx(params), steps, columns, self.dtype)
        return model

    def content(self) -> list[Any]:
        model = self.model
        content = [model.skeleton.serialized(), self.batching.scores]
        # Only a fit that release 0.1.0 would have made in the same way may find its checkpoints.
        news = [model.constants, model.layout.is_moved, self.wrapped, self.batching.axis]
        news.append(self.mixing is not None and self.mixing.known)
        return [*content, *news] if any(news) else content

    def save(self) -> dict[str, Any]:
        dtype = self.model.requested_dtype
        return {
            "kind": "onnx",
            "model": self.model.skeleton.proto.SerializeToString(),
            "weights": {tensor.name: array for tensor, array in self.model.skeleton.hollow()},
            "dtype": dtype and dtype.name,
            "constants": self.model.constants,
            "pasts": self.model.pasts,
            "ties": self.model.ties,
            "float_copies": bool(self.model.quantized),
            "row_axes": dict(self.model.layout.axes),
            **self.save_output(),
        }

    def save_output(self) -> dict[str, Any]:
        return {
            "batching": self.batching.save(),
            "decision": self.decision and self.decision.save(),
            **{name: getattr(self, name) for name in ("link", "classes", "class_axis", "wrapped")},
        }

    @classmethod
    def load(cls, state: Mapping[str, Any]) -> Self:
        proto, dtype = onnx.ModelProto.FromString(state["model"]), state["dtype"]
        # Before format 4, the model had all its weights in it.
        skeleton = (
            Skeleton(proto, state["weights"]) if "weights" in state else Skeleton.take_from(proto)
        )
        model = PreparedModel(skeleton, dtype and np.dtype(dtype), state.get("constants"))
        model.leave_empty(state.get("pasts", {}))
        if state.get("float_copies"):
            model.add_float_copies()
        model.ties = state.get("ties", {})
        axes = state.get("row_axes", dict.fromkeys(model.declared, 0))
        model.layout = Layout(model.declared, axes)
        return cls.load_output(model, state)

    @classmethod
    def load_output(cls, model: PreparedModel, state: Mapping[str, Any]) -> Self:
        decision = state.get("decision") and Batching.load(model, state["decision"])
        ending = {name: state[name] for name in ("link", "classes", "class_axis")}
        batching = Batching.load(model, state["batching"])
        return cls(batching, **ending, wrapped=state.get("wrapped", False), decision=decision)
