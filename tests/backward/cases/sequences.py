import numpy as np

from tests.backward.checking import Case

X = {"x": (2, 5)}
AT = {"first": np.array(0), "last": np.array(-1)}
LOOP = {"n": np.array(3), "yes": np.array(True)}


def appending(start, item, join):
    """A list that a loop appends to, as TorchScript exports it."""
    return Case(
        f"""start = {start}
        z, all = Loop<body=g (int64 i, bool go, s, list) => (bool on, next, longer) {{
            on = Identity(go) p = Mul(s, w) next = Tanh(p) item = {item}
            longer = SequenceInsert(list, item) }}>(n, yes, x, start)
        joined = ConcatFromSequence<{join}>(all) y = Mul(joined, joined)""",
        X | LOOP | {"w": (5,), "axes": [1]},
        outputs=("y", "z"),
    )


CASES = [
    *(
        Case(
            f"""s = SplitToSequence<axis=-1, keepdims={keepdims}>({inputs})
            y = SequenceAt(s, first) z = SequenceAt(s, last)""",
            X | AT | {"width": np.array(2), "widths": [1, 1, 3]},
            outputs=("y", "z"),
        )
        for inputs, keepdims in [("x", 0), ("x", 1), ("x, width", 1), ("x, widths", 1)]
    ),
    Case(
        "s = SplitToSequence<axis=1>(x, widths) y = ConcatFromSequence<axis=0>(s)",
        {"x": (2, 4), "widths": [2, 2]},
    ),
    *(
        Case(
            f"""t = Tanh(x) e = Exp(x) s = SequenceEmpty<dtype=11>() s1 = SequenceInsert(s, x)
            s2 = SequenceInsert(s1, t, first) s3 = SequenceInsert(s2, e, last)
            s4 = SequenceInsert(s3, e) s5 = SequenceErase(s4, last)
            y = ConcatFromSequence<axis=-1, new_axis={new_axis}>(s5)""",
            X | AT,
        )
        for new_axis in (0, 1)
    ),
    *(
        Case(  # A list that a loop reads.
            f"""t = Tanh(x) s = {make} n = SequenceLength(s)
            y = Loop<body=g (int64 i, bool go, total) => (bool on, next) {{
                on = Identity(go) item = SequenceAt(s, i) p = Mul(total, item) next = Sin(p)
            }}>(n, yes, w)""",
            X | {"w": (5,), "yes": np.array(True)},
        )
        for make in ("SequenceConstruct(x, t)", "SplitToSequence(t)")
    ),
    appending("SequenceEmpty<dtype=11>()", "Identity(next)", "axis=-1, new_axis=1"),
    appending("SequenceConstruct(x)", "Identity(next)", "axis=0, new_axis=1"),
    appending("SequenceEmpty<dtype=11>()", "Unsqueeze(next, axes)", "axis=1"),
    Case(
        """t = Tanh(x) s = SequenceConstruct(x, t)
        m = SequenceMap<body=g (double[2, 5] a, double[5] b) => (double[2, 5] c) {
            c = Mul(a, b) }>(s, w)
        y = ConcatFromSequence<axis=0>(m)""",
        X | {"w": (5,)},
    ),
    Case(
        """o = Optional(x) has = OptionalHasElement(o)
        y = If<then_branch=g () => (a) { e = OptionalGetElement(o) a = Tanh(e) },
               else_branch=g () => (b) { b = Neg(x) }>(has)""",
        X,
    ),
]
