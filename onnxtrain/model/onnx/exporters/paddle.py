"""Read what Paddle2ONNX's names tell of the tensors."""

import re
from collections.abc import Iterable

import onnx

# Parameters that the exporter has rearranged are named after other helpers and operators.
_NOT_A_PARAMETER = re.compile(
    r"""
    (p2o\.)?helper\.constant\.\d+ | const\.\d+  # Such as the scale of a layer that has none.
    | p2o\.pd_op\.(full|assign_value|arange)\w*\.[\d.]+  # Literals in the model's code.
    | eager_tmp_\d+  # Buffers.
    """,
    re.VERBOSE,
)


def non_parameters(proto: onnx.ModelProto, names: Iterable[str]) -> set[str]:
    """Find which `names` were constants or buffers in Paddle. Its files name no producer."""
    if not any(name.startswith("p2o.") for node in proto.graph.node for name in node.output):
        return set()
    return {name for name in names if _NOT_A_PARAMETER.fullmatch(name)}
