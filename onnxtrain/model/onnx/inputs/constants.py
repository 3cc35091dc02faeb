"""Check the values of the inputs that have no rows."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from onnxtrain.errors import listed
from onnxtrain.graph import Array, Tensors, Value


def read_constants(given: Mapping[str, Any], declared: Tensors) -> dict[str, Array]:
    """Copy ``constant_inputs``, with the types and shapes that the file declares."""
    if unknown := [name for name in given if name not in declared]:
        raise ValueError(
            f"constant_inputs has {unknown[0]!r}, but the model's inputs are {listed(declared)}."
        )
    return {name: _read(name, given[name], x) for name, x in declared.items() if name in given}


def _read(name: str, given: Any, declared: Value) -> Array:
    wanted = f"constant_inputs[{name!r}] must be {declared.dtype}"
    try:
        with np.errstate(all="ignore"):
            array = (original := np.asarray(given)).astype(declared.dtype)
    except (ValueError, TypeError, OverflowError) as error:
        raise ValueError(f"{wanted}: {error}") from None
    if declared.dtype.kind == "O":
        exact = all(isinstance(item, str) for item in array.flat)
    elif original.dtype.kind not in "biuf":
        exact = False
    elif declared.dtype.kind in "biu":
        exact = np.array_equal(array, original)
    else:  # A mask may hold infinities of its own.
        exact = np.array_equal(np.isfinite(array), ~np.isinf(original))
    if not exact:
        raise ValueError(f"{wanted}, and {original.ravel()[:3].tolist()} does not fit that.")
    if (shape := declared.shape) is None:
        return array
    if array.size == 1 and all(size == 1 or isinstance(size, str) for size in shape):
        return array.reshape([1] * len(shape))
    pairs = zip(shape, array.shape, strict=False)
    if array.ndim != len(shape) or any(isinstance(a, int) and a != b for a, b in pairs):
        sizes = [size if isinstance(size, int) else "any" for size in shape]
        raise ValueError(f"{wanted} of shape {sizes}, not of shape {list(array.shape)}.")
    return array
