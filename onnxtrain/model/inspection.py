"""Tell, without any data, what training would do with an ONNX model."""

import contextlib
import math
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import onnx
from numpy.typing import ArrayLike

from onnxtrain.backward.sweep import by_operator
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph.io.load import ModelLike
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.learning.next_token import NEXT_TOKEN
from onnxtrain.model.lora import LoRA, check_adapter
from onnxtrain.model.metadata import read_entry
from onnxtrain.model.onnx.edits.embedding import added_embedding
from onnxtrain.model.onnx.edits.options import Options
from onnxtrain.model.onnx.endings.outputs import loss_outputs
from onnxtrain.model.onnx.exporters.shared_weights import untied_weights
from onnxtrain.model.onnx.language.ties import find_ties
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.rehearsal import USUAL_LENGTH, WHOLE_MODEL, rehearse
from onnxtrain.model.onnx.weights import lacks_weights, roles_of, weightless_nodes
from onnxtrain.model.selection import Selection, shared_weights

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
    notes : tuple of str
        How rows are read, if that is unusual, and the warnings that `fit` would give.
    options : dict of str to tuple of int
        For the parameters "as given", and for each other option under which something would
        train: the number of values that train, and an estimate of the bytes that a fit by Adam
        takes, as a fixed part and a part for each row of a batch. Free sizes count as 128.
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
    notes: tuple[str, ...] = ()
    options: dict[str, tuple[int, int, int]] = field(default_factory=dict)

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Earlier releases pickled fewer fields."""
        vars(self).update({"shared": {}, "untied": {}, "options": {}} | state)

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
            f"Options, with memory under Adam (free sizes count as {USUAL_LENGTH})": _aligned(
                {
                    name: f"{count:,} values, {_size(fixed)} and {_size(per_row)} for each row"
                    for name, (count, fixed, per_row) in self.options.items()
                }
            ),
            "Notes": list(self.notes),
            "Blocked at": by_operator(self.blocking),
        }
        blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join([*blocks, self._verdict()])

    def _describe_scores(self) -> str:
        if self.classes is not None:
            return f"{self.scores}: the scores of the classes {_some(map(repr, self.classes))}"
        return f"{self.scores}: {'the scores of classes' if self.classifies else 'plain numbers'}"

    def _verdict(self) -> str:
        if not self.trained and self.options:
            return f"Nothing would train as it is. Pass {' or '.join(self.options)}."
        if not self.trained:
            return "The model has no weights that would train."
        if WHOLE_MODEL in self.blocking:
            return "The model cannot be trained."
        if self.blocking:
            return "These weights cannot all be trained. Choose those that come after the block."
        return "The model can be trained."


def inspect_model(
    model: ModelLike | Skeleton,
    weights_to_train: Selection = None,
    output: str | None = None,
    constant_inputs: Mapping[str, ArrayLike] | None = None,
    *,
    adapter: LoRA | None = None,
    train_quantized: bool = False,
) -> ModelReport:
    """Report which weights of an ONNX model would train, why others would not, and what blocks.

    The model is opened as `fit` opens it, on a few made-up rows.

    Parameters
    ----------
    model : onnx.ModelProto, bytes or path
    weights_to_train, output, constant_inputs, adapter, train_quantized : optional
        As in `OrtGradientForwardBackwardOptimizer`.

    Returns
    -------
    ModelReport
    """
    prepared = PreparedModel.open(model, constants=constant_inputs)
    if not isinstance(output, str | None):
        raise TypeError("output must be one name. Inspect several outputs one at a time.")
    check_adapter(adapter)
    options = Options(adapter, train_quantized)
    output = output or added_embedding(prepared)
    recorded = (read_entry(prepared.skeleton.proto) or {}).get("learning_loss") or [None]
    if prepared.pasts or recorded[0] == NEXT_TOKEN:
        prepared.ties = find_ties(prepared)
    report = _report(prepared, weights_to_train, output, options)
    # Where the file leaves its axis of rows in doubt, `fit` lets the data choose.
    for other in prepared.other_readings() if WHOLE_MODEL in report.blocking else ():
        with contextlib.suppress(UnsupportedModelError):
            if (
                WHOLE_MODEL
                not in (found := _report(other, weights_to_train, output, options)).blocking
            ):
                return found
    return report


def _report(
    prepared: PreparedModel, weights_to_train: Selection, output: str | None, options: Options
) -> ModelReport:
    proto, names = prepared.skeleton.proto, {*prepared.inputs, *prepared.constants}
    inputs = {x.name: _type(x.type) for x in proto.graph.input if x.name in names}
    outputs = {y.name: _type(y.type) for y in proto.graph.output}
    losses = loss_outputs(name for name in outputs if output in (None, name))
    try:
        ending = prepared.ending(output, classifies=True)
        if not (classifies := ending.classifies or ending.link != "identity"):
            ending = prepared.ending(output, classifies=False)
        roles = roles_of(prepared, prepared.name_of(ending.scores))
    except (UnsupportedModelError, ValueError):
        if output is None and len(losses) == 1:
            return _report(prepared, weights_to_train, losses[0], options)
        if output is not None or not (weightless := _weightless_nodes(prepared)):
            raise
        return ModelReport(inputs, outputs, None, False, None, {}, {}, weightless)
    trial = rehearse(prepared, ending, classifies, weights_to_train, options)
    advice = [f"Without y, fit minimizes the output {name!r} itself." for name in losses[:1]]
    if prepared.pasts:
        advice.append("It takes past keys and values. Train it with learning_loss='next_token'.")
    frozen = {
        name: role.reason or "it is not selected"
        for name, role in trial.source.roles.items()
        if name not in trial.trained
    }
    return ModelReport(
        inputs,
        outputs,
        prepared.name_of(ending.scores),
        classifies,
        None if ending.classes is None else ending.classes.tolist(),
        {name: trial.source.arrays[name].shape for name in trial.trained},
        {name: why for name, why in _quantized(proto).items() if name not in trial.trained}
        | frozen,
        trial.blocking | (_weightless_nodes(prepared) if lacks_weights(prepared) else {}),
        shared_weights(roles),
        untied_weights(roles, prepared.arrays, prepared.copies),
        (*trial.notes, *advice),
        trial.estimates,
    )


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


def _size(n_bytes: int) -> str:
    return (
        f"{n_bytes / 2**20:,.0f} MiB" if n_bytes >= 2**20 else f"{math.ceil(n_bytes / 2**10)} KiB"
    )


def _aligned(entries: Mapping[str, str]) -> list[str]:
    width = max(map(len, entries), default=0)
    return [f"{name:{width}}  {text}" for name, text in entries.items()]


def _some(names: Iterable[str]) -> str:
    every = list(names)
    rest = f" and {len(every) - _MOST_NAMES} more" if len(every) > _MOST_NAMES else ""
    return ", ".join(every[:_MOST_NAMES]) + rest
