"""Tell a file's weights from its other tensors, by their readers and by its exporter's habits."""

import math
from collections.abc import Iterator, Mapping
from dataclasses import replace

import onnx_ir as ir

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Builder
from onnxtrain.graph.importer.domains import SETTINGS
from onnxtrain.graph.importer.domains.ml import ML
from onnxtrain.graph.importer.model import ImportedModel
from onnxtrain.graph.schemas import ELEMENTWISE, make_kind
from onnxtrain.graph.values import is_float
from onnxtrain.model.onnx.edits.lora.record import Adaptation
from onnxtrain.model.onnx.exporters import paddle
from onnxtrain.model.onnx.exporters.pytorch import Provenance
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.quantized import untrainable_weights
from onnxtrain.model.roles import AFTER_FROZEN_LAYER, PREPROCESSING, Role, find_roles
from onnxtrain.model.unnamed import QUANTIZED, UnnamedTensors

AMONG_QUANTIZED = "it belongs to a quantized body, which float layers follow"


def roles_of(model: PreparedModel, scores: str) -> dict[str, Role]:
    """Find what each stored float tensor does for the tensor named `scores`."""
    g = Builder()
    stored = {
        name: g.input(name, model.precision.get(array.dtype, array.dtype), array.shape)
        for name, array in model.arrays.items()
        if is_float(array.dtype) and name not in model.ties
    }
    unnamed = UnnamedTensors(g, model.model)
    traced = model.trace_declared(g, stored, outputs=[scores], hook=unnamed)[scores]
    roles = find_roles(traced, stored, model.arrays, model.declared_batch, unnamed.found)
    kernels = {name for name, role in roles.items() if role.kind == "kernel" and not role.reason}
    for name, reason in _known_reasons(model).items():
        if name in roles:
            roles[name] = replace(roles[name], reason=reason)
    provenance = Provenance(model.skeleton.proto)
    for name, reason in _exporters_constants(model, roles, kernels, provenance).items():
        if (roles[name].missed or not roles[name].reason) and name not in model.slots:
            roles[name] = replace(roles[name], reason=reason, missed=False)
    for name in _among_quantized(model, roles):
        roles[name] = replace(roles[name], reason=AMONG_QUANTIZED, missed=True)
    tied = ((name, (copy,)) for copy, name in model.ties.items())
    for name, aliases in (*provenance.parameter_names().items(), *tied):
        if name in roles:
            roles[name] = replace(roles[name], aliases=(*roles[name].aliases, *aliases))
    if all(role.reason for role in roles.values()):
        refuse_weightless(model)
        if not kernels and model.model.producer_name != "skl2onnx":
            # With no layer for them to prepare the data for, they are the model.
            only = (n for n in roles if roles[n].reason in (PREPROCESSING, AFTER_FROZEN_LAYER))
            roles |= {name: replace(roles[name], reason="", missed=False) for name in only}
    return roles


def _among_quantized(model: PreparedModel, roles: Mapping[str, Role]) -> list[str]:
    """List the floats of a quantized body that float layers follow, such as a new head.

    Left frozen, that body runs once for all epochs. Either option for it asks for more than that.
    """
    if not model.rounds_activations or model.quantized or Adaptation.find(model.skeleton.proto):
        return []
    weights = {name: role for name, role in roles.items() if not role.reason}
    last = max((r.layer for r in roles.values() if r.reason == QUANTIZED), default=math.inf)
    heads = (r.layer for r in weights.values() if r.kind == "kernel" and r.layer > last)
    first = min(heads, default=-1)
    return [name for name, role in weights.items() if role.layer < first]


def _known_reasons(model: PreparedModel) -> dict[str, str]:
    """Say why some tensors do not train, where the nodes tell more than their formulas."""
    reasons = untrainable_weights(model) if model.quantized else {}
    for node in model.model.graph.all_nodes():
        for index in SETTINGS.get(make_kind(node.domain, node.op_type), ()):
            if index < len(node.inputs) and (value := node.inputs[index]) and value.name:
                reasons[value.name] = f"it is a setting of {node.op_type}, not a weight"
    return reasons


def _exporters_constants(
    model: PreparedModel, roles: Mapping[str, Role], kernels: set[str], provenance: Provenance
) -> dict[str, str]:
    """Find tensors that are read as weights are, but that their exporter shows to be none."""
    if model.model.producer_name == "skl2onnx":
        # Each of its predictors has a bias. PCA and the like do not.
        biased = {role.op for role in roles.values() if role.kind == "bias" and not role.loose}
        layers = {
            r.op for r in roles.values() if r.missed and r.op and r.op.kind not in ELEMENTWISE
        }
        others = (n for n, r in roles.items() if r.loose or r.op not in biased | layers)
        return dict.fromkeys(others, PREPROCESSING)
    constants = provenance.non_parameters()
    reasons = dict.fromkeys(constants & roles.keys(), "it was not a parameter in PyTorch")
    made_up = paddle.non_parameters(model.skeleton.proto, roles)
    reasons |= dict.fromkeys(made_up, "it was not a parameter in Paddle")
    # Paddle keeps all its weights in Constant nodes, and PyTorch none.
    if len(kernels & model.in_nodes) < len(kernels - model.in_nodes):
        for name in model.in_nodes & roles.keys():
            if roles[name].loose or provenance.from_pytorch:
                reasons[name] = "it is a constant of the model's formulas"
    return reasons


def weightless_nodes(model: ImportedModel) -> Iterator[tuple[ir.Node, str]]:
    """Yield each node that predicts from something other than weights, with the reason."""
    graph = model.model.graph
    for node in graph:
        if node.domain == ML and node.op_type.startswith("TreeEnsemble"):
            yield node, "a tree's output is piecewise constant, so it has no gradient"
        elif node.op_type in ("SVMClassifier", "SVMRegressor", "CDist"):
            yield node, "a kernel model predicts from stored rows, not from weights"
        elif node.op_type == "TopK" and any(other.op_type == "Scan" for other in graph):
            yield node, "a nearest-neighbours model predicts from stored rows, and has no weights"


def lacks_weights(model: PreparedModel) -> bool:
    """Tell whether the model predicts from something else, in whole or in part."""
    # TopK tells of a neighbours model only if there are no weights, which `roles_of` checks.
    return any(node.op_type != "TopK" or not model.arrays for node, _ in weightless_nodes(model))


def refuse_weightless(model: ImportedModel) -> None:
    for node, why in weightless_nodes(model):
        raise UnsupportedModelError(f"The model's {node.op_type} node cannot be trained: {why}.")
