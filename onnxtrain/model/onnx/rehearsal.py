"""Open a model as `fit` does and build its gradient, without the user's data."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

from onnxtrain.backward.sweep import BlockedError, gradients
from onnxtrain.data.tables import BatchShape, RowType, types_of
from onnxtrain.data.targets import Coding
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Arrays, Builder, Tensors, Value
from onnxtrain.model.lora import LoRA
from onnxtrain.model.memory import Estimate, estimate
from onnxtrain.model.network import SCORES
from onnxtrain.model.onnx.batching import Batching
from onnxtrain.model.onnx.doubts import mode_notes
from onnxtrain.model.onnx.edits.options import Options
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.model.onnx.endings.outputs import loss_outputs
from onnxtrain.model.onnx.original import count_rows, made_up_samples
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.quantized import quantized_weights
from onnxtrain.model.selection import Selection
from onnxtrain.runtime import Session

#: What blocks, if it is no one node or weight.
WHOLE_MODEL = "the model"
AS_GIVEN = "as given"
#: What the estimates take for a size that the file leaves free.
USUAL_LENGTH = 128
_NOT_RUN = "The file was not run on made-up rows. Only fit can check it against onnxruntime."


@dataclass(frozen=True)
class Rehearsal:
    """What a fit would train, what would stop it, and what it would warn of."""

    source: OnnxSource
    trained: Sequence[str]
    blocking: dict[str, str]
    notes: tuple[str, ...]
    estimates: dict[str, Estimate]


def rehearse(
    model: PreparedModel,
    ending: Ending,
    classifies: bool,
    selection: Selection,
    options: Options,
) -> Rehearsal:
    source, sample, blocking, notes = None, None, {}, [_NOT_RUN]
    try:
        if opened := _open(model, ending, classifies):
            source, sample = opened
            notes = [*_describe_rows(source), *source.notes]
    except (UnsupportedModelError, ValueError) as error:
        blocking, notes = {WHOLE_MODEL: str(error)}, []
    # A model that cannot be opened still has its roles, and its gradient for the declared shapes.
    unchecked = Batching(model, model.name_of(ending.scores), "plain", 1)
    plain = source or OnnxSource(unchecked, "identity", None, None)
    source, warnings = options.apply(plain, False, np.random.default_rng(0))
    estimates = dict(_estimates(plain, source, selection, options, sample)) if sample else {}
    if selection is None and all(role.reason for role in source.roles.values()):
        return Rehearsal(source, [], blocking, (*notes, *warnings), estimates)
    trained = source.select(selection)
    try:
        if sample is None:
            blocking |= _blocking_as_declared(source.model, unchecked.scores, trained)
        else:
            blocking |= _blocking_on(source, trained, sample)
    except BlockedError as error:
        blocking |= error.blocking
    except (UnsupportedModelError, ValueError) as error:
        blocking.setdefault(WHOLE_MODEL, str(error))
    notes += [*warnings, *mode_notes(model), *source.selection_notes(selection)]
    return Rehearsal(source, trained, blocking, tuple(notes), estimates)


def _estimates(
    plain: OnnxSource, given: OnnxSource, selection: Selection, options: Options, sample: Arrays
) -> Iterator[tuple[str, Estimate]]:
    """Yield an estimate for the parameters as given, and for each option that would train."""
    model, rng = plain.model, np.random.default_rng(0)
    others = {"adapter=LoRA()": Options(adapter=LoRA())} if options.adapter is None else {}
    if not options.train_quantized and quantized_weights(model):
        others["train_quantized=True"] = Options(train_quantized=True)
    stored = model.skeleton.serialized().n_bytes
    for name, other in {AS_GIVEN: None, **others}.items():
        with suppress(UnsupportedModelError, ValueError):
            source = other.apply(plain, False, rng)[0] if other else given
            network = source.network(Coding(None, 1), source.select(None if other else selection))
            for types in (_at_usual_length(model, sample), types_of(sample)):
                with suppress(ValueError):  # The graph may not take that length.
                    found = estimate(network, types, count_rows(sample), stored)
                    yield name, found
                    break


def _at_usual_length(model: PreparedModel, sample: Arrays) -> dict[str, RowType]:
    """Raise each free size of the sample's rows to `USUAL_LENGTH`."""
    types = {}
    for name, x in types_of(sample).items():
        pairs = zip(x.shape or (), model.inputs[name].shape or x.shape or (), strict=True)
        sizes = (max(int(n), USUAL_LENGTH) if isinstance(free, str) else n for n, free in pairs)
        types[name] = RowType(x.dtype, tuple(sizes))
    return types


def _open(
    model: PreparedModel, ending: Ending, classifies: bool
) -> tuple[OnnxSource, Arrays] | None:
    """Open the model on the first sample that suits it. A wrong length can run, and still not."""
    errors, name = [], model.name_of(ending.scores)
    for sample in made_up_samples(model):
        try:
            if name in loss_outputs(model.outputs):
                return OnnxSource.open_loss(model, name, sample), sample
            return OnnxSource.open(model, ending, sample, classifies), sample
        except (UnsupportedModelError, ValueError) as error:
            errors.append(error)
    if errors:
        raise errors[0]
    return None


def _describe_rows(source: OnnxSource) -> Iterator[str]:
    for name, axis in source.model.layout.axes.items():
        if axis:
            yield f"The file has the rows of {name!r} on axis {axis}. X has them first."
    if (group := source.group) > 1:
        yield f"Rows should come in multiples of {group}: {source.mixing}."
    elif source.mixing and source.batching.scores not in loss_outputs(source.model.outputs):
        yield f"predict runs its rows as one batch: {source.mixing}."


def _blocking_on(source: OnnxSource, trained: Sequence[str], sample: Arrays) -> dict[str, str]:
    """Build the gradient for a batch like `sample`, and see that onnxruntime has its kernels."""
    g, network = Builder(), source.network(Coding(None, 1), trained)
    (inputs, _), params = (
        BatchShape(count_rows(sample), types_of(sample)).declare(g),
        network.declare(g),
    )
    scores = network.forward(g, inputs, params, None)[SCORES]
    seed = g.like(scores)
    found = _gradients(g, scores, seed, params)
    if outputs := {
        f"gradient.{i}": grad for i, grad in enumerate(found.values()) if grad is not None
    }:
        feeds = {f"input.{i}": x for i, x in enumerate([*inputs.values(), *params.values(), seed])}
        Session.compile(g, feeds, outputs, optimize=False)
    return _unreached(found)


def _blocking_as_declared(
    model: PreparedModel, scores: str, trained: Sequence[str]
) -> dict[str, str]:
    g = Builder()
    params = {name: g.input(name, model.dtype, model.arrays[name].shape) for name in trained}
    result = model.trace_declared(g, params, outputs=[scores])[scores]
    return _unreached(_gradients(g, result, g.like(result), params))


def _gradients(g: Builder, scores: Value, seed: Value, params: Tensors) -> dict[str, Value | None]:
    return dict(zip(params, gradients(g, [scores], [seed], list(params.values())), strict=True))


def _unreached(found: Mapping[str, Value | None]) -> dict[str, str]:
    reason = "it is unused, or acts only through piecewise constant operators"
    return {f"the weight {name!r}": reason for name, grad in found.items() if grad is None}
