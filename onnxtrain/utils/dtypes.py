"""Convert between the types of NumPy, ONNX and skl2onnx."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike

from onnxtrain.graph.schemas import to_dtype


def dtype_to_var_type(dtype: DTypeLike) -> type[Any]:
    """skl2onnx's tensor type for a dtype.

    Parameters
    ----------
    dtype : dtype

    Returns
    -------
    type
        Such as ``FloatTensorType`` for float32. Call it with a shape.
    """
    from skl2onnx.common.data_types import guess_data_type  # It takes a second to import.

    try:
        ((_, tensor_type),) = guess_data_type(np.empty((1, 1), dtype))
    except NotImplementedError:
        raise ValueError(f"skl2onnx has no tensor type for {np.dtype(dtype)}.") from None
    return type(tensor_type)


def proto_type_to_dtype(proto_type: int | str) -> type[np.generic]:
    """NumPy's scalar type for an ONNX element type.

    Parameters
    ----------
    proto_type : int or str
        Such as ``TensorProto.FLOAT``, or onnxruntime's spelling, ``"tensor(float)"``.

    Returns
    -------
    type
        Such as ``numpy.float32``.
    """
    for name, number in onnx.TensorProto.DataType.items():
        if number and proto_type in (number, f"tensor({name.lower()})"):
            scalar: type[np.generic] = to_dtype(number).type
            return scalar
    raise ValueError(
        f"{proto_type!r} is not an ONNX element type, such as TensorProto.FLOAT or 'tensor(float)'."
    )
