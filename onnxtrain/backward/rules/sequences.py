"""Sequences and optionals. Tracing turns most into tensor operators; these are the rest."""

from onnxtrain.backward.registry import no_gradient, refuse

no_gradient("It reads only how much its input holds.", "OptionalHasElement", "SequenceLength")

refuse(
    "The gradient passes a sequence only where its items can be traced: in a split, in a list of "
    "known length, or in a list that a Loop appends to and that is then joined.",
    "ConcatFromSequence", "SequenceAt", "SequenceConstruct", "SequenceErase", "SequenceInsert",
    "SplitToSequence",
)  # fmt: skip
refuse(
    "The gradient passes an optional only where the same graph wraps and unwraps it.",
    "Optional", "OptionalGetElement",
)  # fmt: skip
