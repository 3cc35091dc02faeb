"""Open a model for CTC, which needs scores for each frame."""

from typing import Any

import numpy as np

from onnxtrain.data.sequences.frames import SequenceCoding
from onnxtrain.data.targets import Outputs
from onnxtrain.estimator.outputs.codings import shown_class_axis, warn_of_guess
from onnxtrain.graph import Array
from onnxtrain.model.onnx.edits.site import Site
from onnxtrain.model.onnx.source import OnnxSource


def frame_coding(source: OnnxSource, blank: int) -> SequenceCoding:
    """Find which axis holds the classes. If the graph does not show it, take the last."""
    if source.link not in ("identity", "softmax"):
        raise ValueError(
            "CTC needs a softmax over each frame's classes, or plain scores, but this model's are "
            f"{source.link}. Name the scores with output=."
        )
    axis = shown_class_axis(source)
    coding = SequenceCoding.for_frames(source.batching.row_shape, axis or -1, blank)
    if axis is None:
        warn_of_guess(coding, source)
    return coding


def all_classes(y: Array, classes: Any, blank: int) -> Array:
    """Count from 0 to the highest class index."""
    if (given := np.ravel(0 if classes is None else classes)).dtype.kind not in "iuf":
        raise ValueError("For CTC, classes must be class indices, as y is.")
    return np.arange(1 + int(max(y.max(), given.max(initial=0), blank)))


def frame_outputs(site: Site, classes: Array) -> Outputs:
    """Describe a new head that gives scores for each frame."""
    if len(site.positions) != 1:
        raise ValueError(
            f"A head for CTC needs features for each frame, but {site.features!r} has shape "
            f"{list(site.shape)} for a row. Name another tensor with output=, and head='append'."
        )
    return Outputs(len(classes), classes, rank=2)
