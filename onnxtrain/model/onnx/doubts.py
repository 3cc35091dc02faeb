"""Put into words what was inferred of a file but could not be checked, or does not hold."""

from collections.abc import Mapping

import numpy as np

from onnxtrain.data.tables import Rows, RowType
from onnxtrain.errors import listed
from onnxtrain.model.onnx.batch_search import trace_mixing
from onnxtrain.model.onnx.batching import Batching
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.model.onnx.endings.outputs import unread_labels
from onnxtrain.model.onnx.endings.probabilities import holds_probabilities, squashing
from onnxtrain.model.onnx.original import Original, sample_for
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.train_mode import training_nodes


def review_model(
    batching: Batching, ending: Ending, as_scores: bool, classifies: bool
) -> tuple[str, ...]:
    """List the warnings for a model. With `as_scores`, a link will be applied to its ending."""
    model, name, notes = batching.model, batching.scores, []
    moved = next((each for each, axis in model.layout.axes.items() if axis), None)
    if moved and not model.layout.certain:
        notes.append(
            f"The rows are taken to lie on axis {model.layout.axes[moved]} of the file's input "
            f"{moved!r}, which its sizes leave in doubt. X must still have them "
            "first. To settle it, name that size 'batch' in the file."
        )
    if batching.pools:
        notes.append(
            f"The file does not give {name!r} a row for each of several rows, so it is run on one "
            "row at a time. If that is not meant, name another tensor with output=."
        )
    if (mixing := batching.mixing) and not mixing.known and batching.method == "chunked":
        notes.append(
            f"The file takes {batching.size} rows at a time, and {mixing}. Rows are repeated to "
            f"fill a shorter batch, so make batch_size and the number of rows multiples of that."
        )
    if as_scores and squashing(ending.scores) and ending.scores in model.outputs.values():
        notes.append(
            f"{name!r} is made from probabilities, but is not bound to lie between 0 and 1, so it "
            "is read as scores. If it is meant as probabilities, name their scores with output=."
        )
    if classifies and (labels := unread_labels(model.outputs, ending)):
        notes.append(
            f"predict gives the class with the highest of {name!r}. The file computes "
            f"{listed(labels)} in some other way, which may differ. Check output=."
        )
    return tuple(notes)


def review_result(batching: Batching, features: Rows) -> list[str]:
    """Run a trained file that has 16-bit floats, which overflow long before those of `predict`."""
    model = batching.model
    name = model.original.graph.output[0].name if model.slots else batching.scores
    seen = Original(model, name).observe(sample_for(model, features, 64))
    if all(np.isfinite(result.astype(np.float32)).all() for result in seen.results):
        return []
    return [
        f"The trained file overflows: its 16-bit {name!r} is not finite on some training rows, "
        "though predict, which has 32 bits, may be. Scale X or y down, or use a float32 file."
    ]


def review_format_1(batching: Batching, types: Mapping[str, RowType], as_scores: bool) -> list[str]:
    """List the warnings for a fit by release 0.1.0, which misread some files."""
    model, faults = batching.model, []
    if (mixing := trace_mixing(batching, types)) and mixing.known:
        faults.append(f"overlooked that {mixing}")
    if as_scores and holds_probabilities(model.tensor(batching.scores)):
        faults.append(f"took the probabilities in {batching.scores!r} for scores")
    return [
        f"This estimator was fitted by onnxtrain 0.1.0, which {fault}. It predicts as it did then, "
        "and not as its saved file does. Fit it again, with warm_start=False."
        for fault in faults
    ]


def mode_notes(model: PreparedModel) -> list[str]:
    """List the warnings for training in inference mode."""
    nodes = (node for _, node in training_nodes(model.original) if node.op_type != "Dropout")
    if not any(node.input[3] in model.arrays for node in nodes):
        return []
    return [
        "The file's BatchNormalization is in training mode. It is trained and saved in inference "
        "mode, on the running statistics as they are. To update those, set train_mode=True."
    ]
