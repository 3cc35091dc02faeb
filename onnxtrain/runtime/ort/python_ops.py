"""Operators computed by Python functions, through onnxruntime-extensions.

That library has two ways to end the process, and our sessions avoid both. Adding an operator to a
domain frees those that open sessions still use, so each gets an alias in a domain of its own. And
an exception must not reach it, so one is held back until the run is over.
"""

import os
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType

import numpy as np
import onnx
import onnxruntime as ort

from onnxtrain.graph import Array, DType
from onnxtrain.graph.io.protos import graphs_in, roots
from onnxtrain.graph.schemas import make_kind, split_kind, to_element_type


@dataclass(frozen=True)
class Kernel:
    """A function from arrays of the types `inputs` to arrays of the types `outputs`."""

    function: Callable[..., tuple[Array, ...]]
    inputs: tuple[DType, ...]
    outputs: tuple[DType, ...]


_KERNELS: dict[str, Kernel] = {}
_thread = threading.local()


def define(kind: str, kernel: Kernel) -> None:
    """Have `kernel` compute the operator `kind`, in any session that loads the library."""
    if (earlier := _KERNELS.get(kind)) is None:
        _declare(kind, kernel, lambda *arrays: _KERNELS[kind].function(*arrays))
        _declare(_alias(kind), kernel, lambda *arrays: _guarded(_KERNELS[kind], arrays))
    elif (earlier.inputs, earlier.outputs) != (kernel.inputs, kernel.outputs):
        raise ValueError(f"{kind} is already registered with other types. Choose another name.")
    _KERNELS[kind] = kernel


def link(model: bytes, options: ort.SessionOptions) -> bytes:
    """Prepare a model for `options`, which get the library if it has Python operators."""
    if not any(split_kind(kind)[1].encode() in model for kind in _KERNELS):
        return model
    proto = onnx.ModelProto.FromString(model)
    domains = set()
    bodies = (body for root in roots(proto) for body, _ in graphs_in(root))
    for node in (node for body in bodies for node in body.node):
        if (kind := make_kind(node.domain, node.op_type)) in _KERNELS:
            node.domain = split_kind(_alias(kind))[0]
            domains.add(node.domain)
    for imports in (proto.opset_import, *(function.opset_import for function in proto.functions)):
        imports.extend(onnx.helper.make_opsetid(domain, 1) for domain in sorted(domains))
    options.register_custom_ops_library(_extensions().get_library_path())
    return proto.SerializeToString()


def raise_held_error() -> None:
    """Raise what a Python operator raised during this thread's last run."""
    if (error := vars(_thread).pop("error", None)) is not None:
        raise error


def _guarded(kernel: Kernel, arrays: Sequence[Array]) -> tuple[Array, ...]:
    if not hasattr(_thread, "error"):
        try:
            return kernel.function(*arrays)
        except BaseException as error:  # Ctrl-C too.
            _thread.error = error
    return tuple(np.zeros(0, dtype) for dtype in kernel.outputs)


def _alias(kind: str) -> str:
    domain, name = split_kind(kind)
    return make_kind(f"onnxtrain.{domain}.{name}", name)


def _declare(kind: str, kernel: Kernel, function: Callable[..., tuple[Array, ...]]) -> None:
    inputs, outputs = (list(map(to_element_type, t)) for t in (kernel.inputs, kernel.outputs))
    _extensions().onnx_op(op_type=kind, inputs=inputs, outputs=outputs)(function)


def _extensions() -> ModuleType:
    # Importing it selects protobuf's slow Python parser for every child process from then on.
    variable = "PROTOCOL_BUFFERS_PYTHON_IMPLEMENTATION"
    before = os.environ.get(variable)
    try:
        import onnxruntime_extensions
    except ImportError as error:
        raise ImportError(
            'Python operators need an extra. In the clone of onnxtrain: pip install ".[pyop]"'
        ) from error
    finally:
        os.environ.pop(variable, None)
        os.environ.update({variable: before} if before else {})
    module: ModuleType = onnxruntime_extensions
    return module
