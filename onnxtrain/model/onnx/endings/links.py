"""Find the scores behind a tensor of probabilities, and the link between the two."""

from dataclasses import dataclass, replace

from onnxtrain.data.targets import Link
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, Op, Value
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.model.onnx.endings.formulas import (
    from_the_end,
    is_complement,
    is_two_sided,
    logistic_input,
    normalized_part,
    number_in,
    pair_of_columns,
    plus_one,
    softmax_axis,
)
from onnxtrain.model.onnx.endings.probabilities import distribution_axis, holds_probabilities


@dataclass(frozen=True)
class Ending:
    """The tensor that a loss should read, and what the model does with it."""

    scores: Value
    link: Link = "identity"
    #: Whether the ending alone shows a classifier. Any link allows for one.
    classifies: bool = False
    classes: Array | None = None
    class_axis: int | None = None
    #: Whether the label is the class with the highest clipped score.
    clips: bool = False
    #: Whether `scores` already holds probabilities, so that the link must be inverted.
    wrapped: bool = False
    #: The probabilities that the model gives, if any, and whether it makes them sum to 1.
    probabilities: Value | None = None
    normalizes: bool | None = None
    #: Whether the model gives those another shape than the scores have.
    rearranged: bool = False
    #: The tensor in which the model picks a class, and whether that is simply the best score's.
    decision: Value | None = None
    picks_the_best: bool = True

    def taken_as_given(self) -> "Ending":
        """Read the probabilities one by one. That suits any, whatever axis they sum to 1 along."""
        if self.probabilities is None:
            raise UnsupportedModelError(
                f"The model's LogSoftmax of {self.scores.name!r} does not run over the classes of "
                "y. Check the shape of y, or name another tensor with output=."
            )
        given = replace(self, scores=self.probabilities, link="logistic", wrapped=True)
        return replace(given, class_axis=None, normalizes=False, picks_the_best=False)


def read_link(output: Value) -> Ending:
    """Find the scores from which `output` is computed, exactly, by one of the usual links."""
    ending, value = Ending(output, probabilities=output), output
    while (op := value.op) is not None:
        if op.kind in RESHAPES:
            if ending.class_axis is not None and _changes_rank(op):
                break  # Behind this, the classes are on another axis.
            value = op.input  # This counts only if something decisive lies behind it.
            continue
        ending = replace(ending, rearranged=ending.rearranged or value.shape != output.shape)
        if op.kind == "Transpose" and not ending.normalizes:
            behind = read_link(op.input)
            logged = behind.probabilities is not op.input
            if behind.link == "identity" or not _keeps_positions(op, behind, logged):
                break
            given = behind.probabilities if logged else ending.probabilities
            classifies = ending.classifies or (behind.classifies and behind.link == "softmax")
            return replace(behind, classifies=classifies, probabilities=given, rearranged=True)
        if (linked := _linked(op, ending)) is not None:
            pair = linked.scores.op if linked.link != "softmax" else None
            if pair and pair.kind == "Concat" and is_two_sided(pair) and not is_complement(pair):
                linked = replace(linked, scores=pair.inputs[1])
            # The logarithm of a sigmoid may as well be a regressor's prediction.
            return replace(linked, classifies=ending.classifies or ending.probabilities is output)
        if op.kind == "Log" and holds_probabilities(op.input):
            value, ending = op.input, replace(ending, probabilities=op.input)
        elif (normalized := normalized_part(op)) and holds_probabilities(normalized[0]):
            value, axis = normalized
            ending = replace(ending, normalizes=True, class_axis=axis)
        elif (pair := pair_of_columns(op)) is not None:
            across = None if from_the_end(pair.output, pair["axis"]) == -1 else pair["axis"]
            value, ending = pair.inputs[1], replace(ending, classifies=True, class_axis=across)
            # The columns of `1 - z, z` cross at a half, where a plain score does not change sign.
            ending = replace(
                ending, picks_the_best=is_complement(pair) == holds_probabilities(value)
            )
        else:
            break
        ending = replace(ending, scores=value)
    if not holds_probabilities(ending.scores):
        return replace(ending, probabilities=None, normalizes=None, rearranged=False)
    rivals, summed = distribution_axis(ending.scores)
    return replace(
        ending,
        link="softmax" if rivals else "logistic",
        class_axis=summed if ending.class_axis is None else ending.class_axis,
        wrapped=True,
        normalizes=bool(ending.normalizes),
    )


def _changes_rank(op: Op) -> bool:
    before, after = op.input.shape, op.output.shape
    return before is not None and after is not None and len(before) != len(after)


def _linked(op: Op, ending: Ending) -> Ending | None:
    softmax = replace(ending, link="softmax", normalizes=True)
    if op.kind in ("Softmax", "LogSoftmax"):
        given = ending.probabilities if op.kind == "Softmax" else None
        return replace(softmax, scores=op.input, class_axis=op["axis"], probabilities=given)
    if (axis := softmax_axis(op)) is not None and (exp := op.input.op):
        return replace(softmax, scores=exp.input, class_axis=axis)
    separate = replace(ending, normalizes=bool(ending.normalizes))
    if (logits := logistic_input(op)) is not None:
        return replace(separate, scores=logits, link="logistic")
    # Modified Huber's probability is (clip(z, -1, 1) + 1) / 2.
    shifted = plus_one(op.input) if op.kind == "Div" and number_in(op.inputs[1]) == 2 else None
    clip = None if shifted is None else shifted.made_by("Clip")
    if clip and [*map(number_in, clip.inputs[1:])] == [-1, 1]:
        return replace(separate, scores=clip.input, link="clipped")
    return None


def _keeps_positions(transpose: Op, ending: Ending, logged: bool) -> bool:
    """Tell whether the axes that hold neither rows nor classes are sure to keep their order."""
    perm = transpose.get("perm") or range(len(transpose.input.shape or "???"))[::-1]
    if len(perm) < 3 or ending.class_axis is None:
        return len(perm) < 3 + logged  # Logarithms cannot be taken as they are given.
    others = [axis for axis in perm if axis != ending.class_axis % len(perm)]
    return len(perm) == 3 or (others == sorted(others) and not ending.rearranged)
