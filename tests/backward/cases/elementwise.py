import numpy as np
from scipy.special import erf, ndtr

from tests.backward.checking import Case, positive, within

X = {"x": (2, 3, 4)}
WIDE = {"x": within(-5, 5, 4, 6)}
ACTIVATIONS = [
    "Elu",
    "Elu<alpha=-0.5>",
    "HardSigmoid",
    "HardSigmoid<alpha=-0.5, beta=0.25>",
    "HardSwish",
    "Mish",
    "Selu",
    "Selu<alpha=2.0, gamma=3.0>",
    "Softsign",
    "ThresholdedRelu<alpha=-1.0>",
]

CASES = [
    *(Case(f"y = {op}(x)", X) for op in ("Sin", "Cos", "Atan", "Sinh", "Cosh", "Asinh")),
    *(
        Case(f"y = {op}(x)", {"x": within(-0.9, 0.9, 2, 3)})
        for op in ("Tan", "Asin", "Acos", "Atanh")
    ),
    Case("y = Acosh(x)", {"x": within(1.1, 4, 2, 3)}),
    # ONNX's evaluator rounds Erf to float32.
    Case("y = Erf(x)", X, oracle=lambda feeds: [erf(feeds["x"])]),
    Case("y = Gelu(x)", X, oracle=lambda feeds: [feeds["x"] * ndtr(feeds["x"])]),
    Case('y = Gelu<approximate="tanh">(x)', X),
    *(Case(f"y = {op}(x)", WIDE) for op in ACTIVATIONS),
    Case("y = Celu<alpha=2.0>(x)", WIDE, opset=28),
    # onnxruntime's float64 kernel rounds to float32.
    Case(
        "y = Shrink<lambd=1.5, bias=0.5>(x)",
        WIDE,
        oracle=lambda feeds: [(feeds["x"] - 0.5 * np.sign(feeds["x"])) * (abs(feeds["x"]) > 1.5)],
    ),
    Case("y = Swish<alpha=1.5>(x)", WIDE, opset=24),
    Case("y = SwiGLU<alpha=0.5>(a, b)", {"a": (2, 3), "b": (2, 3)}, opset=28),
    *(Case("y = PRelu(x, slope)", X | {"slope": shape}) for shape in [(3, 1), (1,), (2, 3, 4)]),
    Case("y = Mod<fmod=1>(x, m)", WIDE | {"m": positive(6) * [1, -1, 1, -1, 1, -1]}),
    Case("y = Mod(x, m)", WIDE | {"m": positive(6) * [1, -1, 1, -1, 1, -1]}, opset=28),
    Case("y = CastLike(x, like)", X | {"like": (2,)}),
    # The branch that is not taken holds infinities and NaN.
    *(
        Case(
            f"{branch} c = Greater(x, least) y = Where(c, h, x)",
            {"x": np.array([-1.0, 0.0, 2.0, 3.0]), "w": ()},
            constants={"least": np.array(1.0), "big": np.array(-800.0)},
        )
        for branch in (
            "h = Sqrt(x)",
            "h = Reciprocal(x)",
            "h = Div(w, x)",
            "h = Pow(x, w)",
            "l = Log(x) h = Mul(w, l)",
            "l = Log(x) h = Tanh(l)",
            "z = Mul(x, big) h = Exp(z)",
        )
    ),
    Case(
        "z = Add(x, mask) p = Softmax(z) n = IsNaN(p) y = Where(n, zero, p)",
        {"x": (2, 2)},
        constants={"mask": np.array([[0, 0], [-np.inf, -np.inf]]), "zero": np.array(0.0)},
    ),
]
