"""The elementwise primitives, as vector instructions."""

import numpy as np

from onnxtrain.runtime.jit.code import Code

# No flag lets LLVM reorder or contract, so arithmetic rounds as onnxruntime's does.
_ARITHMETIC = {"add": "fadd", "subtract": "fsub", "multiply": "fmul", "divide": "fdiv"}
_COMPARISONS = {"less": "olt", "at_most": "ole", "equal": "oeq"}
# Each is an instruction on any processor, but for pow. That calls the C library, lane by lane,
# because only it is exact wherever the result is a whole number.
_INTRINSICS = {
    "abs": "fabs",
    "copysign": "copysign",
    "fma": "fmuladd",
    "maximum": "maximum",
    "minimum": "minimum",
    "power": "pow",
    "sqrt": "sqrt",
}


def compute(code: Code, kind: str, *operands: str) -> str:
    """Apply a primitive to vectors."""
    vector, mask, x = code.vector, code.vector_of("i1"), operands[0]
    if kind == "copy":
        return x
    if kind == "negate":
        return code.let(f"fneg {vector} {x}")
    if kind in _ARITHMETIC:
        return code.let(f"{_ARITHMETIC[kind]} {vector} {x}, {operands[1]}")
    if kind in _COMPARISONS:
        holds = code.let(f"fcmp {_COMPARISONS[kind]} {vector} {x}, {operands[1]}")
        return select(code, f"{mask} {holds}", code.literal(1), code.literal(0))
    if kind == "where":
        holds = code.let(f"fcmp une {vector} {x}, zeroinitializer")
        return select(code, f"{mask} {holds}", *operands[1:])
    if kind in _INTRINSICS:
        # To order -0 before 0 would double their cost.
        flags = "nsz" if kind in ("maximum", "minimum") else ""
        arguments = ", ".join(f"{vector} {operand}" for operand in operands)
        return code.let(f"call {flags} {vector} @llvm.{_INTRINSICS[kind]}({arguments})")
    return _on_bits(code, kind, x)


def select(code: Code, condition: str, then: str, otherwise: str) -> str:
    return code.let(f"select {condition}, {code.vector} {then}, {code.vector} {otherwise}")


def _on_bits(code: Code, kind: str, x: str) -> str:
    info = np.finfo(code.dtype)
    digits, bias, integer = info.nmant, info.maxexp - 1, f"i{info.bits}"
    steps = {
        # The last bits of the mantissa become the exponent.
        "into_exponent": [("shl", digits)],
        # The exponent becomes the last bits of 2 ** digits.
        "out_of_exponent": [("lshr", digits), ("or", (bias + digits) << digits)],
        # The same digits, between 1 and 2.
        "mantissa": [("and", (1 << digits) - 1), ("or", bias << digits)],
    }[kind]
    integers = code.vector_of(integer)
    bits = code.let(f"bitcast {code.vector} {x} to {integers}")
    for instruction, operand in steps:
        bits = code.let(f"{instruction} {integers} {bits}, splat ({integer} {operand})")
    return code.let(f"bitcast {integers} {bits} to {code.vector}")
