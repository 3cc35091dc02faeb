"""Put into words what was inferred of a file but could not be checked, or does not hold."""

import numpy as np

from onnxtrain.data.tables import Rows
from onnxtrain.errors import listed
from onnxtrain.graph import Array, Arrays
from onnxtrain.model.onnx.batching import Batching
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.model.onnx.endings.outputs import unread_labels
from onnxtrain.model.onnx.endings.values import may_be_probabilities
from onnxtrain.model.onnx.original import Original, sample_for
from onnxtrain.model.onnx.prepared import PreparedModel
from onnxtrain.model.onnx.train_mode import training_nodes


def review_model(
    batching: Batching, ending: Ending, scores: Array | None, classifies: bool
) -> tuple[str, ...]:
    """List the warnings for a model. `scores` is a sample of its ending, if that has no link."""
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
    doubtful = classifies and scores is not None and may_be_probabilities(scores, ending)
    if doubtful and ending.scores in model.outputs.values():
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
    name = model.skeleton.proto.graph.output[0].name if model.slots else batching.scores
    seen = Original(model, name).observe(sample_for(model, features, 64))
    if all(np.isfinite(result.astype(np.float32)).all() for result in seen.results):
        return []
    return [
        f"The trained file overflows: its 16-bit {name!r} is not finite on some training rows, "
        "though predict, which has 32 bits, may be. Scale X or y down, or use a float32 file."
    ]


def review_codes(model: PreparedModel, params: Arrays) -> list[str]:
    """Warn if the float copies of quantized kernels moved, but none far enough to round anew."""
    copies = {name: x for name, x in model.quantized.items() if name in params}
    kernels = {name: x for name, x in copies.items() if x.stored.itemsize < 4}
    if all(np.array_equal(params[name], model.arrays[name]) for name in kernels):
        return []
    if any((x.encode(params[name]) != x.stored).any() for name, x in kernels.items()):
        return []
    return [
        "No quantized weight moved far enough to round to another integer. Raise learning_rate or "
        "max_iter."
    ]


def mode_notes(model: PreparedModel) -> list[str]:
    """List the warnings for training in inference mode."""
    nodes = (
        node for _, node in training_nodes(model.skeleton.proto, {}) if node.op_type != "Dropout"
    )
    if not any(node.input[3] in model.arrays for node in nodes):
        return []
    return [
        "The file's BatchNormalization is in training mode. It is trained and saved in inference "
        "mode, on the running statistics as they are. To update those, set train_mode=True."
    ]
