"""The largest models that are opened. Each limit lies well above what real models need."""

import math

from onnxtrain.graph.values import Value

#: Protobuf's own limit. A larger model must have its large initializers as external data.
MAX_MODEL_BYTES = 2**31 - 1
#: Of any one tensor, for inputs of the declared shapes. An unknown size counts as 1.
MAX_TENSOR_BYTES = 2**32
#: NumPy's own limit.
MAX_RANK = 64
#: Of a fixed first axis. The file is run on that many rows, to compare it with the prepared graph.
MAX_DECLARED_ROWS = 2**22
#: With those of subgraphs, and with every call of a local function replaced by its body.
MAX_NODES = 200_000
#: Of subgraphs within subgraphs, and of sequences within sequences.
MAX_NESTING = 12
#: Of local functions that call one another.
MAX_CALL_DEPTH = 64


def check_size(result: Value) -> None:
    """Raise ValueError if what is known of its shape already puts a result beyond the limits."""
    shape = result.shape or ()
    if len(shape) > MAX_RANK:
        raise ValueError(f"its result has {len(shape):,} axes, and the limit is {MAX_RANK}")
    n_bytes = result.dtype.itemsize * math.prod(n for n in shape if isinstance(n, int))
    if n_bytes > MAX_TENSOR_BYTES:
        raise ValueError(
            f"its result of shape {list(shape)} takes {gigabytes(n_bytes)}, and the limit is "
            f"{gigabytes(MAX_TENSOR_BYTES)}"
        )


def gigabytes(n_bytes: int) -> str:
    """A size for a message."""
    # Declared sizes can multiply to more than a float holds.
    return f"{n_bytes / 2**30:,.1f} GB" if n_bytes < 2**70 else "over a trillion GB"
