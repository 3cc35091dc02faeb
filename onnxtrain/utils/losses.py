"""Add a loss and penalties to a model, at its own opset."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike

from onnxtrain.data.targets import Link
from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.graph import Builder, Tensors, Value
from onnxtrain.graph.importer.model import ImportedModel
from onnxtrain.graph.importer.opsets import OLDEST_OPSET
from onnxtrain.graph.importer.trace import declared_inputs
from onnxtrain.graph.io.editor import Editor, rename
from onnxtrain.graph.io.load import ModelLike, load_model
from onnxtrain.graph.io.protos import opsets_of, own_names, set_opsets, tensor_names
from onnxtrain.graph.schemas import BASE_OPSET, to_dtype
from onnxtrain.graph.values import is_float
from onnxtrain.learning import BaseLearningLoss, ElasticLearningPenalty, NegLogLearningLoss
from onnxtrain.learning.losses import weighted_losses
from onnxtrain.model.onnx.endings.outputs import class_scores, regression_output
from onnxtrain.model.onnx.endings.probabilities import scores_of
from onnxtrain.model.onnx.weights import refuse_weightless
from onnxtrain.utils.opsets import export_at, maskable

Penalties: TypeAlias = Mapping[str, float | Mapping[str, float]]

# Each name's loss class, and a factor on it: the square loss of that class is halved.
_SCORES = {
    "squared_error": ("squared_error", 2),
    "l2": ("squared_error", 2),
    "absolute_error": ("absolute_error", 1),
    "l1": ("absolute_error", 1),
    "elastic": ("elastic_error", 1),
    "log": ("log", 1),
}


def add_loss_output(
    onx: ModelLike,
    score_name: str = "squared_error",
    loss_name: str = "loss",
    label_name: str = "label",
    weight_name: str | None = None,
    penalty: Penalties | None = None,
    output_index: int | str | None = None,
    **kwargs: Any,
) -> onnx.ModelProto:
    """A copy of a model that also takes the targets, and returns the loss summed over the rows.

    The model keeps its opset and its outputs, and its nodes too with one exception: a
    LinearClassifier or LinearRegressor is written out as MatMul and Add if the loss needs the
    logits or the weights inside it.

    Parameters
    ----------
    onx : ModelProto or path
    score_name : str, default="squared_error"
        With ``d`` the residual:

        - ``"squared_error"`` or ``"l2"``: ``Σd²``.
        - ``"absolute_error"`` or ``"l1"``: ``Σ|d|``.
        - ``"elastic"``: ``l1_weight·Σ|d| + l2_weight·Σd²``.
        - ``"log"``: log loss, from the logits behind the model's Softmax or Sigmoid. Several
          columns behind a Sigmoid are each one class against the rest. An output with no such
          activation is taken for logits. From opset 9 on, the model may mask a class to −∞.
    loss_name : str, default="loss"
        The new output, which comes first and has shape ``[1, 1]``.
    label_name : str, default="label"
        The new input for the targets, shaped like the prediction. For ``"log"`` it holds int64
        class indices, with a last axis of size 1. If the model computes a tensor of this name, as
        skl2onnx's classifiers do, that one becomes ``predicted_<label_name>``.
    weight_name : str, optional
        A new input of shape ``[N]``, with a factor for each row's loss.
    penalty : dict, optional
        ``{weight: {"l1": a, "l2": b}}`` adds ``a·Σ|w| + b·Σw²``. ``{weight: b}`` adds ``b·Σw²``.
    output_index : int or str, optional
        The output that the loss reads, by position or name, if there is a choice.
    **kwargs
        For the loss's class: ``l1_weight`` and ``l2_weight``, both 0.5 by default.

    Returns
    -------
    ModelProto
    """
    if score_name not in _SCORES:
        raise ValueError(f"score_name must be one of {list(_SCORES)}, not {score_name!r}.")
    kind, factor = _SCORES[score_name]
    loss = BaseLearningLoss.select(kind, **kwargs)
    loss.check()
    model = load_model(onx)
    _free_names(model, loss_name, label_name, weight_name)
    opset = _usable_opset(model)
    imported, reader = ImportedModel(model), Builder()
    tensors = imported.trace(reader, declared_inputs(reader, imported.model))
    outputs = {info.name: tensors[info.name] for info in model.graph.output}
    chosen = _chosen(outputs, output_index)

    g = Builder(opset)
    classifies = loss.task == "classification"
    if isinstance(loss, NegLogLearningLoss):
        scores, inverted = _logits(imported, outputs, chosen, loss)
    else:
        scores, inverted = _prediction(model, outputs, chosen), None
    own = own_names(model.graph)
    read = [_name(scores, tensors, own), *(penalty or ())]
    inputs = {name: _stand_in(g, name, tensors) for name in read}
    label, predicted, expected = _targets(g, label_name, inputs[read[0]], classifies)
    predicted = scores_of(g, predicted, inverted) if inverted else predicted
    predicted = maskable(opset, g, predicted) if classifies else predicted
    new = {label_name: label}
    if weight_name is not None:
        new[weight_name] = g.input(weight_name, predicted.dtype, [None])
    weight = new.get(weight_name or "")
    total = factor * g.sum(weighted_losses(g, loss, predicted, expected, weight))
    for name, strength in (penalty or {}).items():
        total += g.cast(_penalty(name, strength).total(g, inputs[name]), total.dtype)
    result = {loss_name: g.reshape(total, [1, 1])}
    fragment = export_at(opset, g, inputs | new, result, "loss").graph

    model = model if own.issuperset(read) else imported.lowered
    Editor(model, loss_name).splice(fragment, {name: name for name in (*inputs, *new, loss_name)})
    model.graph.input.extend(info for info in fragment.input if info.name in new)
    model.graph.output.insert(0, fragment.output[0])
    return model


def penalty_loss_onnx(
    name: str,
    dtype: DTypeLike | int,
    l1: float | None = None,
    l2: float | None = None,
    existing_names: Iterable[str] | None = None,
) -> tuple[list[onnx.TensorProto], list[onnx.NodeProto]]:
    """The initializers and nodes that compute ``l1·Σ|w| + l2·Σw²``, valid at any opset from 7.

    Parameters
    ----------
    name : str
        The tensor ``w``.
    dtype : dtype or int
        Its type, as a dtype or as an ONNX element type.
    l1, l2 : float, optional
        At least one must be given.
    existing_names : iterable of str, optional
        Names that the new tensors and nodes must not take.

    Returns
    -------
    initializers : list of TensorProto
    nodes : list of NodeProto
        The last one's output is the penalty, of shape ``[1]``.
    """
    if l1 is None and l2 is None:
        raise ValueError(f"The penalty of {name!r} needs l1, l2 or both.")
    g = Builder()
    weight = g.input(name, to_dtype(dtype) if isinstance(dtype, int) else dtype, None)
    if not is_float(weight.dtype):
        raise TypeError(f"Only floats can be penalized, and {name!r} is {weight.dtype}.")
    total = g.reshape(_penalty(name, {"l1": l1 or 0, "l2": l2 or 0}).total(g, weight), [1])
    graph = export_at(BASE_OPSET, g, {"weight": weight}, {"total": total}, "penalty").graph
    edit = Editor(onnx.ModelProto(), f"{name}.penalty", existing_names or ())
    edit.splice(graph, {"weight": name})
    return list(graph.initializer), list(graph.node)


def _penalty(name: str, strength: float | Mapping[str, float]) -> ElasticLearningPenalty:
    terms = strength if isinstance(strength, Mapping) else {"l2": strength}
    if not terms or terms.keys() - {"l1", "l2"}:
        raise ValueError(f"The penalty of {name!r} takes 'l1' and 'l2', not {list(terms)}.")
    penalty = ElasticLearningPenalty(terms.get("l1", 0), terms.get("l2", 0))
    penalty.check()
    return penalty


def _free_names(model: onnx.ModelProto, loss: str, label: str, weight: str | None) -> None:
    """Check the new names, and move a predicted label out of the way of the true one."""
    names = [loss, label, *([] if weight is None else [weight])]
    if not all(names) or len(set(names)) < len(names):
        raise ValueError(f"loss_name, label_name and weight_name must be distinct names: {names}.")
    if any(label in node.output for node in model.graph.node):
        rename(model.graph, {label: Editor(model).unique(f"predicted_{label}")})
    defined = tensor_names(model.graph)
    if clashes := [name for name in names if name in defined]:
        raise ValueError(
            f"The model already has {clashes}. Choose another loss_name, label_name or weight_name."
        )


def _usable_opset(model: onnx.ModelProto) -> int:
    """A model of ``ai.onnx.ml`` nodes alone may import no default opset, or a very old one."""
    version = opsets_of(model).get("", 0)
    if version >= OLDEST_OPSET or any(not node.domain for node in model.graph.node):
        return version
    set_opsets(model, [*opsets_of(model).items(), ("", OLDEST_OPSET)])
    return OLDEST_OPSET


def _chosen(outputs: Tensors, index: int | str | None) -> Value | None:
    if index is None:
        return None
    names = list(outputs)
    name = names[index] if isinstance(index, int) and -len(names) <= index < len(names) else index
    if name not in names:
        raise ValueError(
            f"output_index={index!r} is not among the model's outputs, {listed(names)}."
        )
    return outputs[str(name)]


def _prediction(model: onnx.ModelProto, outputs: Tensors, chosen: Value | None) -> Value:
    if chosen is None and sum(is_float(value.dtype) for value in outputs.values()) > 1:
        raise ValueError(
            f"The model has the outputs {listed(outputs)}. Choose one with output_index."
        )
    scores = regression_output(outputs if chosen is None else {"": chosen}, None, log=False).scores
    # skl2onnx flattens the columns of a regressor with several targets into one.
    flattened = scores.made_by("Reshape") if model.producer_name == "skl2onnx" else None
    return flattened.input if flattened and len(flattened.input.shape or ()) == 2 else scores


def _logits(
    model: ImportedModel, outputs: Tensors, chosen: Value | None, loss: NegLogLearningLoss
) -> tuple[Value, Link | None]:
    """The logits, or else probabilities and the link to invert. `loss` is set to suit the link."""
    ending = class_scores(outputs, chosen)
    if ending.link == "identity":
        # The output of a forest or the like is no logit, although no activation is in sight.
        refuse_weightless(model)
    if ending.link == "clipped" or ending.class_axis not in (None, -1, ending.scores.rank - 1):
        raise UnsupportedModelError("The log loss needs logits, with the classes on the last axis.")
    if ending.link == "logistic" and loss.multi_class == "auto":
        loss.multi_class = "ovr"
    return ending.scores, ending.link if ending.wrapped else None


def _name(value: Value, tensors: Tensors, preferred: set[str]) -> str:
    names = [name for name, tensor in tensors.items() if tensor is value]
    if not names:
        raise UnsupportedModelError(f"The loss must read {value!r}, which the model does not name.")
    return next((name for name in names if name in preferred), names[0])


def _stand_in(g: Builder, name: str, tensors: Tensors) -> Value:
    if name not in tensors or not is_float(tensors[name].dtype):
        stored = [k for k, x in tensors.items() if x.constant is not None and is_float(x.dtype)]
        raise ValueError(
            f"The model has no float tensor {name!r}. Its weights include {listed(stored)}."
        )
    return g.input(name, tensors[name].dtype, tensors[name].shape)


def _targets(g: Builder, name: str, scores: Value, classes: bool) -> tuple[Value, Value, Value]:
    """The input for the labels, and the predicted and expected values that a loss takes."""
    # Sizes are left open and enforced by Reshape: a single label must not broadcast to all rows.
    sizes = [None, *(size if isinstance(size, int) else None for size in scores.dims[1:])]
    if not classes:
        label = g.input(name, scores.dtype, sizes)
        return label, scores, g.reshape_like(label, scores)
    if scores.rank == 1:
        scores, sizes = g.reshape(scores, [-1, 1]), [None, 1]
    if not isinstance(width := sizes[-1], int):
        raise UnsupportedModelError(f"The number of classes in {scores!r} is not known.")
    label = g.input(name, np.int64, [*sizes[:-1], 1])
    # Gather fails on an index beyond the classes, which would otherwise match none of them. It
    # would count a negative one from the end, so that is moved beyond them too.
    known = np.arange(max(width, 2))
    wrapped = g.Gather(known, label)
    index = g.Gather(known, wrapped + (wrapped - label))
    one_hot = g.Equal(index, known[-width:])
    return label, scores, g.reshape_like(g.cast(one_hot, scores.dtype), scores)
