"""The loss and the labels that a file was trained with, which its graph does not show."""

import math
from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxtrain import learning
from onnxtrain.data.targets import Link, labels_in
from onnxtrain.errors import shortened
from onnxtrain.graph import Array
from onnxtrain.graph.io.skeleton import Skeleton
from onnxtrain.learning.losses import stored_name, stored_parameters
from onnxtrain.model.metadata import KEY, read_entry, write_entry
from onnxtrain.model.onnx.prepared import PreparedModel

_TASKS = {True: "classification", False: "regression"}
#: The items of the metadata entry that are about the inputs, or about the entry itself.
_LASTING = ("format", "graph", "features", "targets", "constant_inputs")
_OF_THE_DATA = (*_LASTING, "labels")


@dataclass(frozen=True)
class Recorded:
    """What the metadata entry says of the task and the loss."""

    classifies: bool
    #: The name and the parameters of the loss to go on with.
    learning_loss: Any = None
    #: A warning about a loss that is not followed.
    note: str | None = None

    @classmethod
    def find(cls, model: PreparedModel, output: str | None) -> Self | None:
        """Read the record, unless there is none or it is about other scores than `output`'s."""
        items = read_entry(model.skeleton.proto) or {}
        if (task := items.get("task")) not in _TASKS.values():
            return None
        classifies = task == _TASKS[True]
        if (theirs := items.get("output")) != output:
            try:
                a, b = (model.ending(name, classifies).scores for name in (theirs, output))
            except ValueError:  # The tensor is gone, or is one of several outputs.
                return None
            if a is not b:
                return None
        loss, usual = items.get("learning_loss"), f"so 'auto' takes the usual loss for {task}"
        if own := items.get("own_loss"):
            note = f"The file was trained with {own}, which it cannot hold, {usual}."
        elif items.get("loss_is_current"):
            return cls(classifies, loss)
        elif loss and loss[0] not in ("SquareLearningLoss", "NegLogLearningLoss"):
            note = f"Release 0.1.0 recorded {loss[0]}, but did not keep that up to date, {usual}."
        else:
            return None
        return cls(classifies, note=f"{note} Set learning_loss to choose.")

    def loss(self) -> learning.BaseLearningLoss | None:
        if self.learning_loss is None:
            return None
        try:
            name, parameters = self.learning_loss
            loss = learning.BaseLearningLoss.select(name, **parameters)
            loss.check()
        except (ValueError, TypeError) as error:
            raise ValueError(
                f"The loss in the file's metadata entry {KEY!r} cannot be rebuilt, so set "
                f"learning_loss. {shortened(error)}"
            ) from None
        return loss


def followed(
    recorded: learning.BaseLearningLoss | None, link: Link
) -> learning.BaseLearningLoss | None:
    """Leave the kind of log loss to a model's link, if it has one: a third class may change it."""
    if link != "identity" and isinstance(recorded, learning.NegLogLearningLoss):
        share = recorded.label_smoothing
        return learning.NegLogLearningLoss(label_smoothing=share) if share else None
    return recorded


def recorded_labels(
    model: PreparedModel, y: Array | None, classes: Any, shape: tuple[int, ...], extends: bool
) -> Array | None:
    """Give the recorded label of each score, where a row's scores have this `shape`.

    They do not apply if `y` has none of them, or if its labels can only be column numbers. Soft
    labels name none, and `y` is then None.
    """
    labels = (read_entry(model.skeleton.proto) or {}).get("labels")
    if not labels or len(labels) not in (max(size, 2) for size in (*shape, math.prod(shape))):
        return None
    if y is None and classes is None:
        return np.array(labels)
    known, given = set(labels), set(labels_in(classes if y is None else y, classes).tolist())
    by_number = not extends and not given <= known and given <= set(range(len(labels)))
    return np.array(labels) if given & known and not by_number else None


def record_columns_only(model: Skeleton, features: list[str] | None) -> None:
    """Bring the entry up to date after a fit that had no single output with a loss of ours."""
    kept = {
        key: item for key, item in (read_entry(model.proto) or {}).items() if key in _OF_THE_DATA
    }
    if kept or features is not None:
        write_entry(model, kept if features is None else kept | {"features": features})


def record_fit(
    model: Skeleton,
    *,
    classifies: bool,
    loss: learning.BaseLearningLoss | str | None,
    output: str | None = None,
    new_head: bool = False,
    link: Link = "identity",
    features: list[str] | None = None,
    labels: list[Any] | None = None,
) -> None:
    """Bring the metadata entry up to date. A model with nothing to record gets no entry.

    `loss` is None if it is the one that the graph implies, and words if a file cannot hold it.
    `features` is None if unknown, and `labels` if the graph has them.
    """
    found = read_entry(model.proto) or {}
    about = {"task": _TASKS[classifies], "output": output}
    same = not new_head and all(found.get(key, now) == now for key, now in about.items())
    # Only the command line writes "link", and with it how scores turn into labels.
    whole = same and "link" in found
    kept = {key: item for key, item in found.items() if whole or key in _LASTING}
    news: dict[str, Any] = {"link": link, "learning_loss": None, "own_loss": None} if whole else {}
    if features is not None:
        news["features"] = features
    if labels and labels != list(range(len(labels))):
        news |= about | {"labels": labels}
    elif labels and len(kept.get("labels") or labels) != len(labels):
        news["labels"] = None
    if loss is not None:
        if not isinstance(loss, str) and (name := stored_name(loss)):
            news |= about | {"learning_loss": [name, stored_parameters(loss)]}
        else:
            news |= about | {"own_loss": loss if isinstance(loss, str) else type(loss).__name__}
    if kept.keys() <= {"format", "graph", *news}:
        kept = {}  # Nothing older is left, so the digest of the new graph vouches for all.
    if found or news:
        write_entry(model, kept | news)
