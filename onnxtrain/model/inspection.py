"""Tell, without any data, what training would do with an ONNX model."""

import math
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import onnx

from onnxtrain.backward.sweep import BlockedError, gradients
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Builder
from onnxtrain.graph.io.load import ModelLike
from onnxtrain.model.onnx.exporters.shared_weights import untied_weights
from onnxtrain.model.onnx.prepared import PreparedModel, weightless_nodes
from onnxtrain.model.selection import Selection, select_weights, shared_weights

_MOST_NAMES = 6


@dataclass(frozen=True)
class ModelReport:
    """What `inspect_model` found. Print it to read it.

    Attributes
    ----------
    inputs, outputs : dict of str to str
        The declared type of each, such as ``"float32[N, 4]"``.
    scores : str or None
        The tensor that the loss would read. None for a model without weights, such as a tree.
    classifies : bool
        Whether the graph ends in probabilities or labels.
    classes : list or None
        The labels that the graph gives to its scores, if it does.
    trained : dict of str to tuple of int
        The shape of each weight that would train.
    frozen : dict of str to str
        The reason why each other stored tensor would not.
    blocking : dict of str to str
        The nodes that the gradient cannot pass and the weights that it cannot reach, each
        with the reason.
    shared : dict of str to list of str
        The nodes that read each weight that has several. It trains as one.
    untied : dict of str to str
        The weights that start out equal to another but train apart from it, each with the relation.
    """

    inputs: dict[str, str]
    outputs: dict[str, str]
    scores: str | None
    classifies: bool
    classes: list[Any] | None
    trained: dict[str, tuple[int, ...]]
    frozen: dict[str, str]
    blocking: dict[str, str]
    shared: dict[str, list[str]] = field(default_factory=dict)
    untied: dict[str, str] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases pickled fewer fields."""
        vars(self).update({"shared": {}, "untied": {}} | state)

    @property
    def trainable(self) -> bool:
        """Whether there are weights to train, and nothing blocks their gradient."""
        return bool(self.trained) and not self.blocking

    def __str__(self) -> str:
        by_reason = defaultdict(list)
        for name, reason in self.frozen.items():
            by_reason[reason].append(name)
        size = sum(map(math.prod, self.trained.values()))
        sections = {
            "Inputs": _aligned(self.inputs),
            "Outputs": _aligned(self.outputs),
            "The loss reads": [self._describe_scores()] if self.scores else [],
            f"Weights to train ({size:,} values)": _aligned(
                {name: str(list(shape)) for name, shape in self.trained.items()}
            ),
            "Not trained": [f"{_some(names)}: {reason}" for reason, names in by_reason.items()],
            "Shared": [f"{name}: read by {_some(nodes)}" for name, nodes in self.shared.items()],
            "Untied": [f"{name}: {relation}" for name, relation in self.untied.items()],
            "Blocked at": [f"{node}: {reason}" for node, reason in self.blocking.items()],
        }
        blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join([*blocks, self._verdict()])

    def _describe_scores(self) -> str:
        if self.classes is not None:
            return f"{self.scores}: the scores of the classes {_some(map(repr, self.classes))}"
        return f"{self.scores}: {'the scores of classes' if self.classifies else 'plain numbers'}"

    def _verdict(self) -> str:
        if not self.trained:
            return "The model has no weights that would train."
        if self.blocking:
            return "These weights cannot all be trained. Choose those that come after the block."
        return "The model can be trained."


def inspect_model(
    model: ModelLike, weights_to_train: Selection = None, output: str | None = None
) -> ModelReport:
    """Report which weights of an ONNX model would train, why others would not, and what blocks.

    Parameters
    ----------
    model : onnx.ModelProto, bytes or path
    weights_to_train, output : optional
        As in `OrtGradientForwardBackwardOptimizer`.

    Returns
    -------
    ModelReport
    """
    prepared = PreparedModel.open(model)
    proto = prepared.original
    inputs = {x.name: _type(x.type) for x in proto.graph.input if x.name in prepared.inputs}
    outputs = {y.name: _type(y.type) for y in proto.graph.output}
    try:
        if not (ending := prepared.ending(output, classifies=True)).classifies:
            ending = prepared.ending(output, classifies=False)
        scores = prepared.name_of(ending.scores)
        roles = prepared.roles(scores)
    except (UnsupportedModelError, ValueError):
        if output is not None or not (weightless := _weightless_nodes(prepared)):
            raise
        return ModelReport(inputs, outputs, None, False, None, {}, {}, weightless)
    nothing = weights_to_train is None and all(role.reason for role in roles.values())
    trained = [] if nothing else select_weights(roles, weights_to_train)
    frozen = {
        n: role.reason or "it is not selected" for n, role in roles.items() if n not in trained
    }
    return ModelReport(
        inputs,
        outputs,
        scores,
        ending.classifies,
        None if ending.classes is None else ending.classes.tolist(),
        {name: prepared.arrays[name].shape for name in trained},
        frozen | _quantized(proto),
        _blocking(prepared, scores, trained),
        shared_weights(roles),
        untied_weights(roles, prepared.arrays, prepared.copies),
    )


def _blocking(model: PreparedModel, scores: str, trained: Sequence[str]) -> dict[str, str]:
    g = Builder()
    weights = {name: g.input(name, model.dtype, model.arrays[name].shape) for name in trained}
    result = model.trace_declared(g, weights, outputs=[scores])[scores]
    try:
        found = gradients(g, [result], [g.like(result)], list(weights.values()))
    except BlockedError as error:
        return error.blocking
    return {
        f"the weight {name!r}": "it is unused, or acts only through piecewise constant operators"
        for name, gradient in zip(weights, found, strict=True)
        if gradient is None
    }


def _weightless_nodes(model: PreparedModel) -> dict[str, str]:
    found = weightless_nodes(model)
    return {f"{n.op_type} node {n.name or n.outputs[0].name!r}": why for n, why in found}


def _quantized(proto: onnx.ModelProto) -> dict[str, str]:
    """Find matrices of narrow integers. Other integer tensors are shapes and indices."""
    narrow = {getattr(onnx.TensorProto, name) for name in ("INT8", "UINT8", "INT4", "UINT4")}
    return {
        tensor.name: "it is quantized to integers"
        for tensor in proto.graph.initializer
        if tensor.data_type in narrow and len(tensor.dims) > 1
    }


def _type(declared: onnx.TypeProto) -> str:
    if declared.HasField("sequence_type"):
        return f"sequence of {_type(declared.sequence_type.elem_type)}"
    if not (tensor := declared.tensor_type).elem_type:
        return (declared.WhichOneof("value") or "unknown").removesuffix("_type")
    dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
    sizes = (
        d.dim_param or (str(d.dim_value) if d.dim_value > 0 else "?") for d in tensor.shape.dim
    )
    shape = f"[{', '.join(sizes)}]" if tensor.HasField("shape") else ""
    return f"{'string' if dtype.kind == 'O' else dtype}{shape}"


def _aligned(entries: Mapping[str, str]) -> list[str]:
    width = max(map(len, entries), default=0)
    return [f"{name:{width}}  {text}" for name, text in entries.items()]


def _some(names: Iterable[str]) -> str:
    every = list(names)
    rest = f" and {len(every) - _MOST_NAMES} more" if len(every) > _MOST_NAMES else ""
    return ", ".join(every[:_MOST_NAMES]) + rest
