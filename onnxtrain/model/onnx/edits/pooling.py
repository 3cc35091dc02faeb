"""Average features over the positions of an image or a sequence, leaving out padding."""

import numpy as np

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, DType, Shape
from onnxtrain.graph.io.editor import Editor
from onnxtrain.graph.schemas import to_element_type
from onnxtrain.model.onnx.edits.site import Site


def to_rows_first(site: Site, edit: Editor, x: str) -> str:
    others = [axis for axis in range(len(site.shape) + 1) if axis != site.axis]
    return edit.op("Transpose", x, perm=[site.axis, *others]) if site.axis else x


def to_last_axis(site: Site, edit: Editor, x: str) -> str:
    if site.channels_first:
        return edit.op("Transpose", x, perm=[0, *range(2, len(site.shape) + 1), 1])
    return x


def pool(site: Site, edit: Editor, x: str, dtype: DType) -> str:
    if not site.positions:
        return x
    masks = [
        name
        for name, spec in site.model.inputs.items()
        if "mask" in name.lower() and _covers_positions(site, spec.shape)
    ]
    if not masks:
        if not site.channels_first:
            x = edit.op("Transpose", x, perm=[0, len(site.shape), *range(1, len(site.shape))])
        return edit.op("Flatten", edit.op("GlobalAveragePool", x))
    x = to_last_axis(site, edit, x)
    mask = edit.op("Cast", masks[0], to=to_element_type(dtype))
    if _marks_padding(masks[0], site.sample[masks[0]]):
        mask = edit.op("Sub", edit.constant(np.array(1, dtype), "one"), mask)
    row = edit.op("Reshape", mask, edit.constant(np.array([0, 1, -1], np.int64), "row_shape"))
    count = edit.op("MatMul", row, edit.op("Transpose", row, perm=[0, 2, 1]))
    guarded = edit.op("Add", count, edit.constant(np.array(1e-9, dtype), "epsilon"))
    return edit.op("Flatten", edit.op("Div", edit.op("MatMul", row, x), guarded))


def _covers_positions(site: Site, shape: Shape | None) -> bool:
    """Tell whether rows of this shape can have an entry for each step of the sequence."""
    if shape is None or len(shape) != 1 or len(site.positions) != 1:
        return False
    return isinstance(shape[0], str) or shape == site.positions


def _marks_padding(name: str, rows: Array) -> bool:
    """Tell whether a mask's 1 means a position to leave out. No row is all padding."""
    binary = np.isin(rows, (0, 1)).all()
    full, empty = rows.all(1).any(), not rows.any(1).all()
    if "key_padding" in name:  # PyTorch's own layers.
        clear, marks = not full, True
    elif "pad" in name.lower():  # Libraries disagree on this name.
        clear, marks = full != empty, empty
    else:
        clear, marks = not empty, False
    if not (binary and clear):
        raise UnsupportedModelError(
            f"The head cannot tell from the input {name!r} which positions to average. It needs "
            "0 and 1, and a name like attention_mask (1 keeps) or key_padding_mask (0 keeps). "
            "Or name a tensor that is already pooled with output=."
        )
    return bool(marks)
