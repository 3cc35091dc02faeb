"""Give a classifier's last layer an output for each new label."""

from dataclasses import dataclass
from typing import Any, Self

import numpy as np

from onnxtrain.data.targets import labels_in
from onnxtrain.errors import listed
from onnxtrain.graph import Array


@dataclass(frozen=True)
class Extension:
    """A model's labels, in the order of its columns, before and after."""

    known: Array
    labels: Array

    @classmethod
    def find(cls, known: Array, y: Array, classes: Any) -> Self | None:
        """Add the labels that `y` or `classes` has beyond `known`, if there are any.

        Sorted labels stay sorted, so that the columns keep the order of ``classes_``.
        """
        found = labels_in(y).tolist() + ([] if classes is None else labels_in(y, classes).tolist())
        if not (new := set(found) - set(known.tolist())):
            return None
        if len({isinstance(label, str) for label in (*new, known[0])}) > 1:
            raise ValueError(
                f"Unknown label type: y has {listed(new)}, which cannot join the model's classes, "
                f"{listed(known)}. Strings and numbers do not mix."
            )
        added = np.array(sorted(new))
        if known.dtype.kind == "O" or (known.dtype.kind in "iu" and added.dtype.kind == "f"):
            added = added.astype(object if known.dtype.kind == "O" else np.int64)
        labels = np.concatenate([known, added])
        return cls(known, np.sort(labels) if (known[:-1] < known[1:]).all() else labels)

    def widen(self, kernel: Array, bias: Array, softmax: bool) -> tuple[Array, Array]:
        """Add columns that score 1 below the mean of the old ones, and so change no prediction.

        A single score ``s`` first becomes ``−s, s``, or half that ahead of a `softmax`, which
        keeps the odds between the two classes.
        """
        old = np.vstack([kernel, bias])
        if old.shape[1] == 1:
            old = np.hstack([-old, old]) / (2 if softmax else 1)
        new = np.repeat(old.mean(1, keepdims=True), len(self.labels), axis=1)
        new[-1] -= 1
        places = {label: place for place, label in enumerate(self.labels.tolist())}
        new[:, [places[label] for label in self.known.tolist()]] = old
        return new[:-1], new[-1]


def column_numbers(width: int, y: Array, classes: Any) -> Array:
    """Label the `width` scores of a model that names none, if new labels count on from those."""
    known, found = np.arange(max(width, 2)), labels_in(y)
    numbers = found.dtype.kind in "biuf"
    extension = Extension.find(known, y, classes) if numbers else None
    if not numbers or (extension and (extension.labels != np.arange(len(extension.labels))).any()):
        raise ValueError(
            f"The model does not name its classes, so head='extend' takes 0 to {known[-1]} for "
            f"them, and new labels from {len(known)} on, with no gap. But y has {listed(found)}."
        )
    return known
