"""onnxruntime's blocked layout of channels, which it chooses for the processor that it runs on."""

from typing import NoReturn

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.importer.domains.unhandled import UnhandledError
from onnxtrain.graph.values import Value

_NAMES = """AveragePool Conv GlobalAveragePool GlobalMaxPool MaxPool ReorderInput ReorderOutput
Upsample"""


def _refuse(g: Builder, *inputs: Value, **attributes: object) -> NoReturn:
    raise UnhandledError(
        "the file was saved in one processor's NCHWc layout; save it again from the original, with "
        "graph_optimization_level ORT_ENABLE_EXTENDED or lower"
    )


LOWERINGS: dict[str, Lowering] = {f"com.microsoft.nchwc::{n}": _refuse for n in _NAMES.split()}
