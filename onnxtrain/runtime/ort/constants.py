"""Choose the constants that a session is fed at each run, in place of holding them.

onnxruntime copies an initializer, and may pack or fold it into a further copy. It reads an input
where it lies, so all the sessions of a model can share one array, or one map of its file.
"""

from collections.abc import Sequence

from onnxtrain.graph import Array, Op, Value
from onnxtrain.graph.io.skeleton import is_large
from onnxtrain.graph.values import is_float

# Matrices are fed from the first total size on. Other weights, whose kernels are much faster with
# a copy of their own, are fed from the second.
_MANY_BYTES, TOO_MANY_BYTES = 2**27, 2**30
_PLAIN_READERS = ("Add", "Cast", "Gather", "Gemm", "MatMul", "Transpose")


def constants_to_feed(ops: Sequence[Op], optimized: bool, as_file: bool) -> dict[Value, Array]:
    """Pick among the constants of `ops`. A graph that is not `optimized` gains from no copy.

    With `as_file`, kernels keep the weights that they pack, since they may round otherwise without.
    """
    large = {
        x: x.constant
        for op in ops
        for x in op.inputs
        if x.constant is not None and is_large(x.dtype, x.constant.shape)
    }
    total = sum(array.nbytes for array in large.values())
    if not optimized or (total >= TOO_MANY_BYTES and not as_file):
        return large
    packed = {x for op in ops if op.kind not in _PLAIN_READERS for x in op.inputs}
    matrices = (x for x in large if is_float(x.dtype) and x.rank == 2 and x not in packed)
    return {x: large[x] for x in matrices} if total >= _MANY_BYTES else {}
