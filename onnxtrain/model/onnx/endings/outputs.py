"""Choose, among a model's outputs, the tensor that the loss reads."""

import re
from collections.abc import Iterable
from dataclasses import replace

from onnxtrain.errors import UnsupportedModelError, listed
from onnxtrain.graph import Tensors, Value, ops_behind
from onnxtrain.graph.schemas import RESHAPES
from onnxtrain.graph.values import UNKNOWN, is_float, look_past, values_after
from onnxtrain.model.onnx.endings.labels import read_ending
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.runtime.cost import size_of


def class_scores(outputs: Tensors, chosen: Value | None) -> Ending:
    """Find the ending to classify with: that of `chosen`, or the only one among the outputs."""
    endings = {name: read_ending(value) for name, value in outputs.items()}
    own = [] if chosen is None else [read_ending(chosen)]
    scores = own[0].scores if own else _main_scores(endings)
    # Labels may be taken ahead of the activation, and so know less about the same scores.
    same = [ending for ending in (*own, *endings.values()) if ending.scores is scores]
    main = max(same, key=lambda ending: (ending.link != "identity", ending.decision is None))
    labels = [ending for ending in same if ending.decision is not None] or [
        replace(ending, picks_the_best=False, class_axis=None, clips=False)
        for ending in endings.values()
        if _labels_from(ending, main)
    ]
    label = max(labels, key=lambda ending: ending.picks_the_best, default=main)
    same = [main, *same, *labels]
    # Under a softmax, a threshold on each score is not the same as taking the best.
    compared = label.decision is not None and not label.decision.made_by("ArgMax")
    return replace(
        main,
        classifies=any(e.classifies for e in same),
        classes=next((e.classes for e in same if e.classes is not None), None),
        class_axis=next((e.class_axis for e in same if e.class_axis is not None), None),
        clips=any(e.clips for e in same),
        decision=label.decision,
        picks_the_best=label.picks_the_best and not (compared and main.link == "softmax"),
    )


def _main_scores(endings: dict[str, Ending]) -> Value:
    given = [e for e in endings.values() if e.decision is None and e.link != "identity"]
    # Probabilities say more than the labels that go with them, and the scores that they come from.
    others = {
        name: ending
        for name, ending in endings.items()
        if not any(_labels_from(ending, main) for main in given)
    }
    classifying = {name: e.scores for name, e in others.items() if e.classifies}
    candidates = classifying or {name: e.scores for name, e in others.items()}
    for ending in (ending for ending in given if ending.wrapped):
        if all(_becomes(other, ending.scores) for other in candidates.values()):
            return ending.scores
    return _only(candidates)


def _labels_from(label: Ending, main: Ending) -> bool:
    """Tell whether `label` is picked from the probabilities of `main`, or from what gives those."""
    if label.decision is None or label.scores is main.scores or main.probabilities is None:
        return False
    if main.wrapped and _becomes(label.scores, main.scores):
        return True
    return _leads_to(look_past(main.probabilities, *RESHAPES, "Transpose"), label.scores)


def _becomes(scores: Value, probabilities: Value) -> bool:
    """Tell whether all of the scores go into these. The chance of the best class is not that."""
    return size_of(scores) <= size_of(probabilities) and _leads_to(scores, probabilities)


def _leads_to(value: Value, result: Value) -> bool:
    return result in values_after([value], ops_behind([result], stop={value}))


def unread_labels(outputs: Tensors, ending: Ending) -> list[str]:
    """Name the outputs that look like labels made from the scores, in a way that is not known."""
    if ending.decision is not None:
        return []
    labels = {
        n: y
        for n, y in outputs.items()
        if look_past(y, *RESHAPES).dtype.kind in "biuO" or y.dtype.kind in "biuO"
    }

    def one_for_each(y: Value) -> bool:
        return y.shape == ending.scores.shape or all(size == 1 for size in (y.shape or ())[1:])

    return [name for name, y in labels.items() if one_for_each(y) and _leads_to(ending.scores, y)]


def regression_output(outputs: Tensors, chosen: Value | None, log: bool) -> Ending:
    """Find the ending to regress with. With `log`, the loss reads the input of a final Exp."""
    scores = _only({name: unzipped(y) for name, y in outputs.items()}) if chosen is None else chosen
    if not log:
        return Ending(scores)
    if exp := look_past(scores, *RESHAPES).made_by("Exp"):
        return Ending(exp.input, "exp")
    if chosen is not None and chosen not in outputs.values():
        return Ending(chosen, "exp")
    raise ValueError(
        "The loss reads the logarithm of the mean, so the model must end in Exp. "
        "If another tensor holds that logarithm, name it with output=."
    )


def _only(candidates: Tensors) -> Value:
    computed = {name: y for name, y in candidates.items() if y.constant is None}
    floats = {n: y for n, y in computed.items() if is_float(y.dtype) or y.dtype == UNKNOWN}
    # Where one candidate is computed from another, as a softmax from its logits, take the first.
    distinct = set(floats.values())
    later = {
        v for v in distinct if v.made_by("Concat") and distinct & set(v.op.inputs if v.op else ())
    }
    if len(distinct - later) == 1:
        return (distinct - later).pop()
    if "logits" in floats:
        return floats["logits"]
    if floats:
        raise ValueError(
            f"The model has several outputs, {listed(floats)}. Choose one with output=."
        )
    operands = (x for op in reversed(ops_behind(computed.values())) for x in op.inputs)
    last = next((x.name for x in operands if is_float(x.dtype) and x.op and x.name), None)
    raise UnsupportedModelError(
        f"No float scores were found behind the outputs {listed(computed or candidates)}. Name the "
        f"tensor that the loss should read with output={f', such as {last!r}' if last else ''}."
    )


def unzipped(output: Value) -> Value:
    """Give the probabilities behind a ZipMap, and any other tensor as it is."""
    return look_past(output, "ai.onnx.ml::ZipMap")


def loss_outputs(names: Iterable[str]) -> list[str]:
    """Pick the outputs whose names say that they are a loss."""
    likely = [name for name in names if re.search(r"(?<![a-z])loss|Loss|LOSS", name)]
    return ["loss"] if "loss" in likely else likely
