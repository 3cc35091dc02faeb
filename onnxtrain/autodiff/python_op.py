"""Nodes that NumPy or torch code computes, and that training goes through."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx.defs import OpSchema

from onnxtrain.backward.registry import Gradients, rule
from onnxtrain.graph import Array, Builder, DType, Op, Shape, Value, schemas
from onnxtrain.runtime.ort.python_ops import Kernel, define

_Shapes: TypeAlias = Callable[..., Sequence[Shape]]

_DEFAULT_DOMAIN = "ai.onnx.contrib"
_FLOAT = np.dtype(np.float32)
_INPUT_TYPES = ("float32", "int64", "int32", "bool")


def register_python_op(
    name: str,
    forward: Callable[..., Any],
    backward: Callable[..., Any],
    *,
    inputs: Sequence[DTypeLike] = ("float32",),
    n_outputs: int = 1,
    shapes: _Shapes | None = None,
) -> None:
    """Define an operator by two Python functions, so that models can train through it.

    Both get NumPy arrays, and return an array or a torch tensor, or a tuple of them. Registering
    a name again replaces its functions. This needs the ``pyop`` extra.

    Parameters
    ----------
    name : str
        ``"domain::Name"``, or ``"Name"`` in the domain ``ai.onnx.contrib``. The node has no
        attributes. Its gradient is a node of the same domain, ``NameGrad``.
    forward : callable
        ``forward(*inputs)`` returns the outputs, which are taken as float32.
    backward : callable
        ``backward(*output_gradients, *inputs)`` returns the gradient of each float input.
    inputs : sequence of dtype, default=("float32",)
        The type of each input: float32, int64, int32 or bool.
    n_outputs : int, default=1
    shapes : callable, optional
        ``shapes(*input_shapes)`` returns a list with the shape of each output. A size known only
        at run time is given to it as a string. By default the outputs have the shape of the
        first input. Results of any other shape are an error.

    Examples
    --------
    >>> register_python_op("Cube", lambda x: x**3, lambda dy, x: 3 * x**2 * dy)  # doctest: +SKIP
    """
    kind = name if "::" in name else schemas.make_kind(_DEFAULT_DOMAIN, name)
    domain, op_type = schemas.split_kind(kind)
    if not op_type.isidentifier() or not domain or domain in ("ai.onnx", "ai.onnx.ml"):
        raise ValueError(f"name must be 'Name' or 'domain::Name' in your own domain, not {name!r}.")
    if not callable(forward) or not callable(backward):
        raise TypeError("forward and backward must be functions.")
    if n_outputs < 1:
        raise ValueError(f"n_outputs must be at least 1, not {n_outputs!r}.")
    dtypes = tuple(np.dtype(dtype) for dtype in inputs)
    if _FLOAT not in dtypes or any(dtype.name not in _INPUT_TYPES for dtype in dtypes):
        raise ValueError(f"inputs must be among {_INPUT_TYPES}, with a float32, not {inputs!r}.")
    floats = [index for index, dtype in enumerate(dtypes) if dtype == _FLOAT]
    results = (_FLOAT,) * n_outputs

    def gradient_shapes(*given: Shape) -> list[Shape]:
        return [given[n_outputs + index] for index in floats]

    _define(kind, forward, dtypes, n_outputs, shapes or (lambda x, *others: [x] * n_outputs))
    _define(f"{kind}Grad", backward, results + dtypes, len(floats), gradient_shapes)

    @rule(kind, all_outputs=True)
    def gradient(g: Builder, op: Op, dys: Sequence[Value | None]) -> Gradients:
        pairs = zip(op.outputs, dys, strict=True)
        seeds = [g.full_like(y, 0) if dy is None else dy for y, dy in pairs]
        grads = g.multi(f"{kind}Grad", len(floats), *seeds, *op.inputs)
        return [grads[floats.index(i)] if i in floats else None for i in range(len(dtypes))]


def _define(
    kind: str,
    function: Callable[..., Any],
    inputs: tuple[DType, ...],
    n_outputs: int,
    shapes: _Shapes,
) -> None:
    def compute(*arrays: Array) -> tuple[Array, ...]:
        # The arrays are onnxruntime's own buffers, which other nodes go on to read.
        returned = function(*(array.copy() for array in arrays))
        listed = returned if isinstance(returned, tuple | list) else [returned]
        results = tuple(_as_array(result) for result in listed if result is not None)
        expected = [tuple(shape) for shape in shapes(*(array.shape for array in arrays))]
        if (found := [result.shape for result in results]) != expected:
            raise ValueError(f"The function of {kind} returned shapes {found}, not {expected}.")
        return results

    kernel = Kernel(compute, inputs, (_FLOAT,) * n_outputs)
    define(kind, kernel)
    _register_schema(kind, kernel, shapes)


def _as_array(result: Any) -> Array:
    is_torch = hasattr(result, "detach")
    return np.asarray(result.detach().cpu().numpy() if is_torch else result, _FLOAT)


def _register_schema(kind: str, kernel: Kernel, shapes: _Shapes) -> None:
    """Tell ONNX the operator's types and shapes, which the rules of the nodes after it need."""

    def parameters(prefix: str, dtypes: Sequence[DType]) -> list[OpSchema.FormalParameter]:
        return [
            OpSchema.FormalParameter(f"{prefix}{index}", schemas.type_name(dtype))
            for index, dtype in enumerate(dtypes)
        ]

    def infer(context: Any) -> None:
        types = (context.get_input_type(index) for index in range(len(kernel.inputs)))
        given = [proto and schemas.read_type(proto)[1] for proto in types]
        unknown = [None] * len(kernel.outputs)
        for index, shape in enumerate(unknown if None in given else shapes(*given)):
            output = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, shape)
            context.set_output_type(index, output)

    domain, op_type = schemas.split_kind(kind)
    inputs, outputs = parameters("x", kernel.inputs), parameters("y", kernel.outputs)
    schema = OpSchema(op_type, domain, 1, inputs=inputs, outputs=outputs)
    schema.set_type_and_shape_inference_function(infer)
    if onnx.defs.has(op_type, domain):
        onnx.defs.deregister_schema(op_type, 1, domain)
    onnx.defs.register_schema(schema)
    schemas.find_schema.cache_clear()
