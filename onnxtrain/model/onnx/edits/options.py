"""Add to an opened model the weights that ``adapter`` and ``train_quantized`` ask for."""

from dataclasses import dataclass

import numpy as np

from onnxtrain.errors import listed
from onnxtrain.model.lora import LoRA, patterns_of
from onnxtrain.model.onnx.edits.lora.attach import attach
from onnxtrain.model.onnx.edits.lora.targets import TIED, choose, linear_layers
from onnxtrain.model.onnx.inputs.pasts import USE_CACHE
from onnxtrain.model.onnx.language.source import LanguageSource
from onnxtrain.model.onnx.language.ties import find_ties
from onnxtrain.model.onnx.source import OnnxSource
from onnxtrain.model.quantized import untrainable_weights


@dataclass(frozen=True)
class Options:
    """The estimator's parameters of these names."""

    adapter: LoRA | None = None
    train_quantized: bool = False

    def apply(
        self, source: OnnxSource, new_head: bool, rng: np.random.Generator
    ) -> tuple[OnnxSource, list[str]]:
        """Give a source that computes the same, and any warnings. A `new_head` is not adapted."""
        notes, asked = [], self.adapter or self.train_quantized
        if (
            asked
            and source.dtype != np.float32
            and "DynamicQuantizeLinear" in source.model.op_types
        ):
            raise ValueError(
                "A dynamically quantized model trains in float32. Leave dtype at None."
            )
        if lora := self.adapter:
            head = source.select(1) if new_head else []
            layers, refused = linear_layers(source.model, source.roles)
            targets = choose(
                [x for x in layers if x.kernel not in head], refused, patterns_of(lora)
            )
            source = source.on(source.model.edited(attach(source.model, targets, lora, head, rng)))
            if missed := [
                name for name, why in refused.items() if why != TIED and not lora.targets
            ]:
                notes.append(
                    f"LoRA leaves out {listed(missed)}: {refused[missed[0]]}. To accept this, "
                    "pass targets='*'."
                )
        if self.train_quantized:
            (model := source.model.edited(source.model.skeleton)).add_float_copies()
            source = source.on(model)
            if not model.quantized:
                reasons = (f"of {n!r}, {why}" for n, why in untrainable_weights(model).items())
                reason = next(reasons, "the file has no quantized weights")
                notes.append(f"train_quantized=True changes nothing: {reason}.")
        language = isinstance(source, LanguageSource)  # Its float tensors are tied already.
        if source.model.quantized if language else USE_CACHE in source.model.constants:
            model = source.model.edited(source.model.skeleton)
            model.ties = find_ties(model, embeddings=language) | model.ties
            source = source.on(model)
        return source, notes
