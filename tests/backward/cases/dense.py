import itertools

import numpy as np

from tests.backward.checking import Case, positive

BROADCASTS = [((2, 3), (2, 3)), ((2, 3), (3,)), ((2, 1), (1, 3)), ((), (2, 3)), ((4, 1, 3), (2, 1))]
PRODUCTS = [
    ((2, 3), (3, 4)),
    ((5, 2, 3), (3, 4)),
    ((2, 3), (5, 3, 4)),
    ((5, 1, 2, 3), (6, 3, 4)),
    ((3,), (3, 4)),
    ((3,), (5, 3, 4)),
    ((5, 2, 3), (3,)),
    ((3,), (3,)),
]
REDUCTIONS = ["Sum", "Mean", "SumSquare", "L1", "L2", "LogSumExp", "Max", "Min", "Prod"]
X = {"x": (2, 3, 4)}
ZEROS = {"x": np.array([[2.0, 3.0, 4.0, 5.0], [2.0, 0.0, 4.0, 5.0], [0.0, 3.0, 0.0, 5.0]])}

CASES = [
    *(
        Case(f"y = {op}(x)", X)
        for op in ("Identity", "Neg", "Exp", "Abs", "Relu", "Sigmoid", "Tanh", "Softplus")
    ),
    *(Case(f"y = {op}(x)", {"x": positive(2, 3)}) for op in ("Log", "Sqrt", "Reciprocal")),
    Case("y = LeakyRelu<alpha=0.25>(x)", X),
    Case("y = Cast<to=11>(x)", X),
    Case("i = Cast<to=7>(x) f = Cast<to=11>(i) y = Mul(f, x)", {"x": positive(2, 3)}),
    Case("s = Floor(x) y = Mul(s, x)", X),
    *(
        Case(f"y = {op}(a, b)", {"a": a, "b": b})
        for op in ("Add", "Sub", "Mul", "Div", "Max", "Min")
        for a, b in BROADCASTS
    ),
    *(Case(f"y = {op}(a, b, a)", {"a": (2, 3), "b": (2, 3)}) for op in ("Sum", "Mean", "Max")),
    Case("y = Mul(x, x)", X),
    Case("h = Tanh(x) p = Mul(h, h) y = Add(p, h)", X),
    *(Case("y = Pow(a, b)", {"a": positive(*a), "b": b}) for a, b in BROADCASTS),
    *(Case("y = Pow(x, n)", X, constants={"n": np.array(n)}) for n in (0.0, 1.0, 2.0, 3.0, 3)),
    Case("y = Clip(x, low, high)", X | {"low": np.array(-0.5), "high": np.array(0.7)}),
    Case("y = Clip(x, low, high)", X | {"low": np.array(0.5), "high": np.array(-0.7)}),
    Case('y = Clip(x, "", high)', X | {"high": np.array(0.7)}),
    Case("y = Clip(x, low)", X | {"low": np.array(0.1)}),
    Case("y = Clip<min=-0.5, max=0.75>(x)", X, opset=9),
    Case("y = Where(c, a, b)", {"c": np.array([True, False, True]), "a": (2, 1), "b": (3,)}),
    *(
        Case(f"y = {op}<axis={axis}>(x)", X, opset)
        for op in ("Softmax", "LogSoftmax")
        for axis, opset in [(0, 21), (1, 13), (-1, 18), (1, 11), (2, 9), (0, 7)]
    ),
    Case("y = Softmax(x)", X, opset=11),
    *(Case("y = MatMul(a, b)", {"a": a, "b": b}) for a, b in PRODUCTS),
    *(
        Case(
            f"y = Gemm<transA={ta}, transB={tb}, alpha=0.5, beta=2.0>(a, b, c)",
            {"a": (3, 2) if ta else (2, 3), "b": (4, 3) if tb else (3, 4), "c": c},
        )
        for ta, tb, c in itertools.product((0, 1), (0, 1), [(4,), (2, 1)])
    ),
    Case("y = Gemm(a, b)", {"a": (2, 3), "b": (3, 4)}, opset=11),
    *(
        case
        for op in REDUCTIONS
        for case in (
            Case(f"y = Reduce{op}<keepdims=0>(x, axes)", X | {"axes": [0, -1]}),
            Case(f"y = Reduce{op}(x, axes)", X | {"axes": [1]}),
            Case(f"y = Reduce{op}<keepdims=0>(x)", X),
            Case(f"y = Reduce{op}<axes=[-2], keepdims=0>(x)", X, opset=11),
        )
    ),
    *(Case(f"y = Reduce{op}<noop_with_empty_axes=1>(x)", X) for op in REDUCTIONS),
    *(Case(f"y = Reduce{op}(x)", {"x": ()}) for op in REDUCTIONS),
    *(
        Case(f"y = Reduce{op}<keepdims=0>(x, axes)", {"x": shape, "axes": [1]})
        for op in ("Sum", "Mean", "L2", "Max", "Prod")
        for shape in [(0, 3), (2, 1)]
    ),
    Case("y = ReduceSum(x, axes)", {"x": (2, 0), "axes": [1]}),
    Case("y = ReduceLogSum<keepdims=0>(x, axes)", {"x": positive(2, 3), "axes": [0]}),
    Case("y = ReduceProd(x, axes)", ZEROS | {"axes": [1]}),
    *(
        Case(f"y = {op}<exclusive={e}, reverse={r}>(x, axis)", ZEROS | {"axis": np.array(-1)}, 26)
        for op, e, r in itertools.product(("CumSum", "CumProd"), (0, 1), (0, 1))
    ),
    *(
        Case("y = MatMul(a, b)", {"a": a, "b": b})
        for a, b in [((0, 3), (3, 2)), ((2, 0, 3), (3, 2)), ((2, 2, 0), (0, 3))]
    ),
    Case("y = Add(a, b)", {"a": (0, 3), "b": (1, 3)}),
    Case("y = Concat<axis=0>(a, b)", {"a": (0, 3), "b": (2, 3)}),
    Case("y = Pow(x, n)", {"x": [0.0, 2.0]}, constants={"n": np.array([[0.0], [1.0], [2.0]])}),
    Case("y = Pow(x, n)", {"n": positive(2)}, constants={"x": np.array([0.0, 2.0])}),
    Case("y = Reshape(x, shape)", X | {"shape": [0, -1, 2]}),
    Case("y = Flatten<axis=2>(x)", X),
    Case("y = Squeeze(x)", {"x": (1, 3, 1)}),
    Case("y = Squeeze<axes=[0]>(x)", {"x": (1, 3, 1)}, opset=11),
    Case("y = Unsqueeze(x, axes)", X | {"axes": [0, -1]}),
    Case("y = Expand(x, shape)", {"x": (3, 1), "shape": [2, 1, 4]}),
    Case("y = Transpose(x)", X),
    Case("y = Transpose<perm=[1, 2, 0]>(x)", X),
    Case("y = Concat<axis=-1>(a, b, a)", {"a": (2, 3), "b": (2, 1)}),
    Case("y, unused, z = Split<axis=2>(x, widths)", X | {"widths": [1, 1, 2]}, outputs=("y", "z")),
    Case("unused, y = Split<axis=2>(x)", X, opset=11),
    *(
        Case(
            "h = MatMul(x, w) z = Add(h, b) a = Tanh(z) p = Softmax<axis=1>(a) y = Log(p)",
            {"x": (5, 3), "w": (3, 4), "b": (4,)},
            opset,
        )
        for opset in (7, 9, 11, 13, 18, 21)
    ),
]
