"""Open a causal language model for ``learning_loss="next_token"``."""

from typing import Any

import numpy as np

from onnxtrain.data.sequences.next_tokens import TokenCoding
from onnxtrain.data.sequences.tokens import Tokens, check_vocabulary, ids_input, read_tokens
from onnxtrain.data.targets import Coding
from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.estimator.settings import Settings
from onnxtrain.graph import Arrays
from onnxtrain.learning.losses import scheme_of
from onnxtrain.learning.next_token import NEXT_TOKEN
from onnxtrain.model.onnx.endings.outputs import loss_outputs
from onnxtrain.model.onnx.language.source import LanguageSource, short_sample
from onnxtrain.model.onnx.language.ties import find_ties
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.recorded import Recorded
from onnxtrain.model.onnx.source import OnnxSource


def reads_tokens(settings: Settings, model: PreparedModel, recorded: Recorded | None) -> bool:
    """Tell whether the loss is that of the next token, and refuse what does not go with it."""
    loss = settings.loss or (recorded.loss() if recorded else None)
    named = [each for each in (settings.losses or {}).values() if each]
    outputs = (output.name for output in model.skeleton.proto.graph.output)
    if model.pasts and not (loss or recorded or named or settings.head or loss_outputs(outputs)):
        raise ValueError(
            "The model takes past keys and values, as a language model does. To train it on token "
            f"ids, pass learning_loss={NEXT_TOKEN!r}."
        )
    if NEXT_TOKEN not in map(scheme_of, (loss, *named)):
        return False
    refused = {
        "A dict of losses": named,
        "head": settings.head or settings.extends,
        "class_weight": settings.class_weight,
        "lazy=True": settings.lazy,
        settings.owner: settings.classifies is False,
    }
    for name in (name for name, given in refused.items() if given):
        raise ValueError(f"{name} does not work with learning_loss={NEXT_TOKEN!r}.")
    return True


def load_tokens(model: PreparedModel, X: Any) -> tuple[Tokens, Arrays]:
    """Tie the model's weights, read `X`, and make a sample to try the model on."""
    if ids_input(model.inputs) is None:
        raise UnsupportedModelError(
            f"{NEXT_TOKEN} needs an input of integer token ids, named 'input_ids' if there are "
            f"several. The model's inputs are {listed(model.inputs)}."
        )
    model.ties = find_ties(model)
    rows = read_tokens(X, model.inputs)
    return rows, short_sample(model, rows)


def open_tokens(
    model: PreparedModel, output: str | None, rows: Tokens, sample: Arrays
) -> tuple[OnnxSource, Coding]:
    # A decoder's further outputs are the past of its next call.
    first = next(iter(model.outputs)) if model.pasts and "logits" not in model.outputs else None
    ending = model.ending(output or first, classifies=True)
    if len(shape := ending.scores.shape or ()) == 3 and isinstance(size := shape[2], int):
        check_vocabulary("X", rows.ids, size)  # Or else the sample would fail first.
    source = LanguageSource.open(model, ending, sample, classifies=True)
    source.check_tokens(rows)
    return source, TokenCoding(np.arange(source.vocabulary), 2)
