import numpy as np

from tests.backward.checking import Case

X = {"x": (2, 3, 4)}
LAST = np.iinfo(np.int64).max
FIRST = np.iinfo(np.int64).min
SLICES = [
    ([1], [3], [2], [1]),
    ([-2, 0], [LAST, -1], [-1, 1], [1, 1]),
    ([-9], [9], [1], [1]),
    ([2], [1], [1], [1]),
    ([7], [9], [1], [1]),
    ([1], [LAST], [2], [2]),
    ([-1], [FIRST], [1], [-1]),
    ([9, 1], [0, 2], [2, 0], [-2, 1]),
    ([1], [2], [2], [-1]),
]
REDUCTIONS = ["none", "add", "mul", "max", "min"]
# Makes a constant vector known only at run time.
HIDE = "s = ReduceMax<keepdims=0>(x) n = IsNaN(s) zero = Cast<to=7>(n)"

CASES = [
    *(
        Case(f"y = Gather<axis={axis}>(x, i)", X | {"i": i})
        for axis, i in [
            (1, [-1, 2, 0]),
            (2, [3, -1]),
            (0, [[0, 1, 1], [-2, 0, 1]]),
            (-1, np.array([[1], [1]], np.int32)),
            (1, np.array(1)),
            (-1, np.array(-1)),
            (0, [-2]),
            (1, np.zeros(0, np.int64)),
        ]
    ),
    Case("y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", X | {"i": [3, 0, 3]}),
    Case("y = ai.onnx.ml.ArrayFeatureExtractor(x, i)", {"x": (5,), "i": [[3], [0]]}),
    Case("y = Gather(x, i)", {"x": (5,), "i": np.array(3)}),
    Case("y = Gather(x, i)", {"x": (200, 2), "i": [[199, 0], [-1, 199]]}),
    Case("y = Gather(x, i)", {"x": (9, 2), "i": [[8, 0], [-1, 8]]}, opset=11),
    Case(f"{HIDE} j = Add(i, zero) y = Gather<axis=1>(x, j)", X | {"i": np.array(-2)}),
    Case("y = GatherElements<axis=1>(x, i)", {"x": (2, 3), "i": [[2, -1, 0, 2], [1, 1, 0, -3]]}),
    Case("y = GatherElements(x, i)", {"x": (3, 3), "i": [[2, 0], [2, 1]]}),
    Case("y = GatherND(x, i)", X | {"i": [[0, 1], [1, -1], [0, 1]]}),
    Case("y = GatherND(x, i)", X | {"i": [1, 2, 3]}),
    Case("y = GatherND<batch_dims=1>(x, i)", X | {"i": [[[2], [2]], [[0], [-1]]]}),
    Case("y = Compress<axis=-1>(x, keep)", X | {"keep": [True, False, True]}),
    Case("y = Compress(x, keep)", X | {"keep": [False, True, False, False, True]}),
    Case("y = Compress<axis=0>(x, keep)", X | {"keep": [False, False]}),
    *(
        Case("y = Slice(x, a, b, axes, steps)", X | {"a": a, "b": b, "axes": axes, "steps": steps})
        for a, b, axes, steps in SLICES
    ),
    Case("y = Slice(x, a, b)", X | {"a": np.int32([1, 0]), "b": np.int32([2, -1])}),
    Case("y = Slice<starts=[1], ends=[1000], axes=[1]>(x)", X, opset=9),
    Case(
        f"{HIDE} from = Add(a, zero) y = Slice(x, from, b, axes)",
        X | {"a": [-3], "b": [3], "axes": [2]},
    ),
    Case(
        f"{HIDE} along = Add(axes, zero) y = Slice(x, a, b, along, steps)",
        X | {"a": [3], "b": [0], "axes": [2], "steps": [-2]},
    ),
    Case("y = Tile(x, repeats)", X | {"repeats": [2, 1, 3]}),
    Case("y = Tile(x, repeats)", {"x": (2, 1), "repeats": [0, 2]}),
    Case("y = Trilu(x)", X),
    Case("y = Trilu<upper=0>(x, k)", X | {"k": np.array(-1)}),
    *(
        Case(f"y, i = TopK<{attributes}>(x, k)", X | {"k": [2]}, outputs=("y", "i"))
        for attributes in ("axis=-1", "axis=1, largest=0")
    ),
    Case("y, i = TopK<k=1, axis=0>(x)", X, opset=9),
    Case("y = Unique(x)", X),
    Case("y, i = Unique<axis=-2, sorted=0>(x)", X),
    Case("g = Gather(x, i) y = Unique(g)", {"x": (3,), "i": [2, 0, 2]}),
    Case("y = ReverseSequence(x, lengths)", X | {"lengths": [2, 1, 0]}),
    Case("y = ReverseSequence<batch_axis=0, time_axis=1>(x, lengths)", X | {"lengths": [2, 3]}),
    Case("y = OneHot<axis=0>(i, depth, x)", {"i": [0, -1, 7], "depth": np.array(3), "x": (2,)}),
    Case(
        "y = Range(start, limit, delta)",
        {"start": np.array(0.5), "limit": np.array(3.0), "delta": np.array(0.7)},
    ),
    *(
        case
        for how in REDUCTIONS
        for case in (
            Case(
                f'y = ScatterElements<axis=-1, reduction="{how}">(x, i, u)',
                {"x": (3, 4), "i": [[1, 1, -3], [0, 3, -1]], "u": (2, 3)},
            ),
            Case(
                f'y = ScatterND<reduction="{how}">(x, i, u)',
                X | {"i": [[0, 1], [1, -1], [0, 1]], "u": (3, 4)},
            ),
        )
    ),
    Case(
        'y = ScatterElements<reduction="mul">(x, i, u)',
        {"x": [2.0, 3.0, 0.0], "i": [0, 0, 1, 1, 2], "u": [0.0, 5.0, 0.0, 0.0, 4.0]},
    ),
    Case("y = Scatter(x, i, u)", {"x": (3, 2), "i": [[2, 0]], "u": (1, 2)}, opset=9),
    Case("y = ScatterND(x, i, u)", X | {"i": [[[1]], [[0]]], "u": (2, 1, 3, 4)}, opset=11),
    Case("y = TensorScatter(x, u)", X | {"u": (2, 2, 4)}, opset=24),
    Case("y = TensorScatter(x, u, i)", X | {"u": (2, 2, 4), "i": [1, 0]}, opset=24),
    Case(
        'y = TensorScatter<axis=2, mode="circular">(x, u, i)',
        X | {"u": (2, 3, 2), "i": [3, 5]},
        opset=24,
    ),
]
