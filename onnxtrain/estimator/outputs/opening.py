"""Open the estimator's `model` for a first fit, with each output that y is about."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from typing import Any, TypeAlias, cast

import numpy as np

from onnxtrain.data.sequences.tokens import Tokens
from onnxtrain.data.targets import IGNORED, Coding, require_target
from onnxtrain.errors import listed, warn
from onnxtrain.estimator.outputs.output import FileLoss, is_paired, lacks_target
from onnxtrain.estimator.outputs.reading import Reader, about, by_output, check_names, classes_for
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import (
    FitData,
    Loaded,
    Opened,
    load_onnx,
    open_output,
    open_sklearn,
    record_for,
    with_new_labels,
)
from onnxtrain.estimator.tasks import is_onnx
from onnxtrain.graph.garbage import collect_dropped_models, collected_afterwards, count_model
from onnxtrain.learning import BaseLearningLoss
from onnxtrain.model.onnx.doubts import mode_notes
from onnxtrain.model.onnx.edits.embedding import added_embedding, with_embedding
from onnxtrain.model.onnx.edits.options import Options
from onnxtrain.model.onnx.endings.outputs import loss_outputs
from onnxtrain.model.onnx.joint import JointSource
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.selection import draw_weights
from onnxtrain.model.source import Source

#: The model up to each trained output, by its key in y. A plain y has the key None.
Parts: TypeAlias = Mapping[str | None, Opened]


def open_model(settings: Settings, data: FitData, rng: np.random.Generator) -> Parts:
    """Make a private copy of the model, with any new weights drawn from `rng`."""
    collect_dropped_models()
    if is_onnx(settings.model):
        with collected_afterwards():
            return _edited(settings, _open_onnx(settings, data, rng), data.classes, rng)
    # A pipeline's steps and a search are fitted here, which may take too long for that pause.
    if lacks_target(settings.loss) or settings.losses or by_output(data.y, frames=False):
        raise ValueError(
            "Several outputs, pairs and learning_loss=None are for ONNX models. A scikit-learn "
            "model takes y as one array."
        )
    check_suits(settings, [None])
    opened = open_sklearn(settings, data, rng)
    count_model(opened.source.arrays.values())
    return _edited(settings, {None: opened}, data.classes, rng)


def _edited(settings: Settings, parts: Parts, classes: Any, rng: np.random.Generator) -> Parts:
    if settings.extends:
        parts = {None: with_new_labels(settings, parts[None], classes, settings.output, {})}
    source = opened = joined(parts)
    if isinstance(source, OnnxSource):
        options, new_head = Options(settings.adapter, settings.train_quantized), settings.head
        source, notes = options.apply(source, bool(new_head or settings.extends), rng)
        for note in notes:
            warn(note)
    if settings.reinitialize:
        trained = {name: source.arrays[name] for name in source.select(settings.weights_to_train)}
        source = source.with_params(draw_weights(trained, source.roles, rng))
        parts = {name: replace(part, fresh=True) for name, part in parts.items()}
    if source is opened:
        return parts
    return {name: replace(part, source=source.parts[name]) for name, part in parts.items()}


def _open_onnx(settings: Settings, data: FitData, rng: np.random.Generator) -> Parts:
    loaded = load_onnx(settings, data.X)
    settings = replace(settings, loss=settings.loss or _implied_loss(settings, loaded.model, data))
    ys = _targets(settings, loaded, data.y)
    check_suits(settings, ys)
    each = {name: settings.for_output(name) for name in ys}
    for name, own in each.items():  # Edits come first, since the outputs share one model.
        if is_paired(own.loss):
            with about(name):
                model, tensor = with_embedding(loaded.model, own.output, loaded.sample)
            loaded, each[name] = replace(loaded, model=model), replace(own, output=tensor)
    parts = {}
    for name, own in each.items():
        with about(name):
            if lacks_target(own.loss):
                parts[name] = _open_without_target(own, loaded, ys[name])
            else:
                part = FitData(data.X, ys[name], classes=classes_for(name, data.classes))
                parts[name] = open_output(own, loaded, part, rng)
            labels = parts[name].coding.labels
            if name is not None and labels is not None and IGNORED in labels.tolist():
                raise ValueError(
                    f"{IGNORED} leaves out a position, but not a row. Every row needs a label."
                )
    sources = [cast(OnnxSource, part.source) for part in parts.values()]
    notes = [note for source in sources for note in source.notes]
    for note in dict.fromkeys(
        notes + ([] if settings.train_mode else mode_notes(sources[0].model))
    ):
        warn(note)
    return parts


def _implied_loss(
    settings: Settings, model: PreparedModel, data: FitData
) -> BaseLearningLoss | None:
    """Find out whether "auto" means the file's own loss, or the pairs that the file records."""
    if settings.losses or settings.head or settings.extends:
        return None
    if data.y is None:
        names = [settings.output] if settings.output else model.outputs
        return FileLoss() if loss_outputs(names) else None
    if settings.output == added_embedding(model):  # The record does not name that output.
        settings = replace(settings, output=None)
    recorded = record_for(settings, model, settings.classifies)
    if not (recorded and is_paired(loss := recorded.loss())):
        return None
    if settings.classifies is False:
        warn(
            "The file was tuned on pairs, so y is taken for each row's partner. If y holds values "
            "to predict, pass a learning_loss such as 'squared_error'."
        )
    return loss


def _targets(settings: Settings, loaded: Loaded, y: Any) -> dict[str | None, Any]:
    """Split y by output, with None for those that are losses."""
    model, named = loaded.model, settings.losses or {}
    whole = lacks_target(settings.loss) or isinstance(loaded.rows, Tokens)
    parts = None if whole else by_output(y, frames=bool(named))
    if parts is None and not named:
        return {None: y}
    own = {name: None for name, loss in named.items() if isinstance(loss, FileLoss)}
    if not (ys := own | (parts or {})) or (parts is None and y is not None):
        require_target(y)
        raise ValueError("For several outputs, y must be a dict with the targets of each.")
    for name in ys:
        if name in model.inputs:
            raise ValueError(
                f"y has {name!r}, which is an input of the model and belongs in X. If y holds "
                "each row's partner, pass learning_loss='contrastive'."
            )
        if name not in model.tensors:
            raise ValueError(
                f"The model has no output {name!r}. Its outputs are {listed(model.outputs)}."
            )
    # The file's order, so that a fit does not depend on that of the dict.
    return {name: ys[name] for name in model.tensors if name in ys}


def check_suits(settings: Settings, names: Collection[str | None]) -> None:
    """Refuse the parameters that do not go with these outputs."""
    check_names(names, settings.losses or (), "learning_loss")
    check_names(names, settings.loss_weights or (), "loss_weights")
    weights = settings.loss_weights or {}
    if not any(weights.get(name or "", 1) for name in names):
        raise ValueError("loss_weights are all zero, so nothing can be learned.")
    given = {"head": settings.head or settings.extends, "class_weight": settings.class_weight}
    if None not in names:
        what, given["output"] = "several outputs", settings.output
    elif lacks_target(settings.loss):
        what = "pairs" if is_paired(settings.loss) else "a model's own loss"
        given["OrtClassifier"] = settings.classifies
    else:
        return
    if refused := next((name for name, value in given.items() if value), None):
        raise ValueError(f"{refused} does not work with {what}.")


def _open_without_target(settings: Settings, loaded: Loaded, y: Any) -> Opened:
    """Open an output that is an embedding or a loss."""
    model, name = loaded.model, settings.output or _loss_output(loaded.model)
    if is_paired(settings.loss):
        source = OnnxSource.open(model, model.ending(name, False), loaded.sample, False)
    else:
        source = OnnxSource.open_loss(model, name, loaded.sample)
    y = Reader(source, loaded.schema, coding := Coding(None, 2), settings.loss).read(loaded.rows, y)
    opened = Opened(source, loaded.schema, coding, loaded.rows, y)
    return replace(opened, digest=loaded.digest, loss=settings.loss)


def _loss_output(model: PreparedModel) -> str:
    if len(likely := loss_outputs(model.outputs) or list(model.outputs)) > 1:
        raise ValueError(f"Any of {listed(likely)} may be the loss. Choose one with output=.")
    return likely[0]


def joined(parts: Parts) -> Source:
    """Give the source of all outputs together."""
    if None in parts:
        return parts[None].source
    return JointSource({name: cast(OnnxSource, part.source) for name, part in parts.items()})


def readers_of(parts: Parts) -> dict[str | None, Reader]:
    return {name: Reader(p.source, p.schema, p.coding, p.loss) for name, p in parts.items()}


def refuse_weights(source: Source) -> None:
    """Refuse sample weights, if the model gives one loss for a whole batch."""
    for batching in source.batchings if isinstance(source, OnnxSource) else ():
        if batching.shared:
            raise ValueError(
                f"sample_weight cannot apply to {batching.scores!r}, which is one number for the "
                "whole batch. Have the model give a loss for each row."
            )
