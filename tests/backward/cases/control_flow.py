import numpy as np

from tests.backward.checking import Case

RECURRENCE = {"h": (2, 3), "x": (4, 2, 3), "w": (3, 3)}
STEP = """g (s, item) => (next, out) {
    p = MatMul(s, w) q = Add(p, item) next = Tanh(q) out = Mul(next, s) }"""
LOOP_STEP = """g (int64 i, bool go, s) => (bool on, next, out) {
    on = Identity(go) item = Gather(x, i) p = MatMul(s, w) q = Add(p, item) next = Tanh(q)
    out = Mul(next, s) }"""
BOTH = ("y", "z")

SCAN = [
    *(
        Case(f"y, z = Scan<num_scan_inputs=1, body={STEP}>(h, x)", RECURRENCE, opset, outputs)
        for opset, outputs in [(21, BOTH), (9, ("y",)), (16, ("z",))]
    ),
    Case(
        f"""y, z = Scan<scan_input_axes=[1], scan_input_directions=[1], scan_output_axes=[-1],
        scan_output_directions=[1], num_scan_inputs=1, body={STEP}>(h, x)""",
        RECURRENCE | {"x": (2, 4, 3)},
        outputs=BOTH,
    ),
    Case(  # No state, and a value that is both scanned and captured.
        "y = Scan<num_scan_inputs=1, body=g (row) => (out) { out = Mul(row, x) }>(x)", {"x": (3, 2)}
    ),
    Case(  # The backward pass reads nothing of the forward pass.
        "y = Scan<num_scan_inputs=1, body=g (s, row) => (next) { next = Neg(s) }>(h, x)",
        {"h": (2,), "x": (3, 2)},
    ),
    Case(  # An integer state, and a weight that takes two iterations to reach the result.
        """n, a, y = Scan<num_scan_inputs=1, body=g (k, s, t, row) => (k2, s2, t2) {
            k2 = Add(k, one) f = Cast<to=11>(k) p = Mul(row, w) s2 = Mul(p, f) q = Sin(t)
            t2 = Add(q, s) }>(one, zero, zero, x)""",
        {"x": (4, 2), "w": (2,), "one": np.array(1)},
        constants={"zero": np.zeros(2)},
    ),
    Case(  # States that swap places, and a captured value that is computed from another.
        """v = Mul(w, two) y, z = Scan<num_scan_inputs=1, body=g (s, t, row) => (s2, t2) {
            s2 = Identity(t) p = Mul(s, v) q = Mul(row, w) t2 = Add(p, q) }>(h, h, x)""",
        {"h": (2,), "x": (3, 2), "w": (2,)},
        outputs=BOTH,
        constants={"two": np.array(2.0)},
    ),
    Case(  # A state that is only handed on, and is also stacked and read after the Scan.
        """v, y, z = Scan<num_scan_inputs=1, body=g (k, s, row) => (k2, next, out) {
            k2 = Identity(k) p = Mul(s, k) next = Add(p, row) out = Identity(k) }>(w, h, x)""",
        {"h": (2,), "x": (3, 2), "w": (2,)},
        outputs=("v", *BOTH),
    ),
    Case(
        f"""y, z = Scan<num_scan_inputs=1, body=g (outer, block) => (last, all) {{
            last, all = Scan<num_scan_inputs=1, body={STEP}>(outer, block) }}>(h, x)""",
        RECURRENCE | {"x": (2, 4, 2, 3)},
        outputs=BOTH,
    ),
]

BRANCHES = """then_branch=g () => (a, b) { a = Mul(x, w) b = Tanh(x) },
    else_branch=g () => (c, d) { c = Exp(x) d = Concat<axis=0>(x, x) }"""

IF = [
    *(
        Case(
            f"m = ReduceSum<keepdims=0>(x) go = {test}(m, limit) y, z = If<{BRANCHES}>(go)",
            {"x": (2, 3), "w": (3,)},
            outputs=outputs,
            constants={"limit": np.array(100.0)},
        )
        for test in ("Less", "Greater")
        for outputs in (BOTH, ("z",))
    ),
    Case(f"y, z = If<{BRANCHES}>(go)", {"x": (2, 3), "w": (3,), "go": np.array(True)}),
    Case(
        """y = Scan<num_scan_inputs=1, body=g (s, row) => (next) {
            m = ReduceSum<keepdims=0>(row) go = Less(m, limit)
            next = If<then_branch=g () => (a) { a = Mul(s, w) },
                      else_branch=g () => (b) { b = Add(s, row) }>(go) }>(h, x)""",
        {"h": (2,), "x": (6, 2), "w": (2,)},
        constants={"limit": np.array(0.0)},
    ),
]

GO = {"yes": np.array(True)}

LOOP = [
    *(
        Case(
            f"y, z = Loop<body={LOOP_STEP}>(n, {condition}, h)",
            RECURRENCE | GO | {"n": np.array(n)},
            outputs=outputs,
        )
        for n, condition, outputs in [
            (4, "yes", BOTH),
            (3, '""', ("z",)),
            (1, "yes", ("y",)),
            (0, "yes", ("y",)),
        ]
    ),
    *(
        Case(  # The data decide the number of iterations, which may be zero.
            """size = ReduceL1<keepdims=0>(h) start = Less(size, limit)
            y = Loop<body=g (int64 i, bool go, s) => (bool on, next) {
                next = Mul(s, w) m = ReduceL1<keepdims=0>(next) on = Less(m, limit)
            }>("", start, h)""",
            {"h": (3,), "w": np.array([1.5, 2.0, -1.7])},
            constants={"limit": np.array(limit)},
        )
        for limit in (10.0, 0.0)
    ),
    Case(  # A state that grows, beside an integer one.
        """y, count = Loop<body=g (int64 i, bool go, s, k) => (bool on, next, k2) {
            on = Identity(go) k2 = Add(k, i) f = Cast<to=11>(k2) t = Tanh(s) p = Mul(t, w)
            q = Add(p, f) next = Concat<axis=0>(s, q) }>(n, yes, h, n)""",
        {"h": (1, 2), "w": (2,), "n": np.array(3)} | GO,
    ),
    Case(  # The inner loop grows what the outer one grows, and runs 0, 1 and 2 times.
        """y = Loop<body=g (int64 i, bool go, s) => (bool on, next) {
            on = Identity(go)
            next = Loop<body=g (int64 j, bool go2, t) => (bool on2, t2) {
                on2 = Identity(go2) p = Mul(t, w) t2 = Concat<axis=0>(p, t) }>(i, yes, s)
        }>(n, yes, h)""",
        {"h": (1, 2), "w": (2,), "n": np.array(3)} | GO,
    ),
    *(
        Case(  # States that are only handed on, around one that changes.
            """v, y, u, z = Loop<body=g (int64 i, bool go, k, s, c) => (bool on, k2, s2, c2, out) {
                on = Identity(go) k2 = Identity(k) c2 = Identity(c) p = MatMul(s, k) q = Add(p, c)
                s2 = Tanh(q) out = Mul(c, s) }>(n, yes, w, h, b)""",
            {"h": (2, 3), "w": (3, 3), "b": (3,), "n": np.array(n)} | GO,
            outputs=outputs,
        )
        for n, outputs in [(3, ("v", "u", *BOTH)), (0, ("v", "y"))]
    ),
    Case(  # No state changes.
        """y, z = Loop<body=g (int64 i, bool go, k) => (bool on, k2, out) {
            on = Identity(go) k2 = Identity(k) row = Gather(x, i) out = Mul(row, k) }>(n, "", w)""",
        {"x": (3, 2), "w": (2,), "n": np.array(3)},
        outputs=BOTH,
    ),
    Case(  # A state that broadcasting widens in the first iteration.
        """y = Loop<body=g (int64 i, bool go, s) => (bool on, next) {
            on = Identity(go) next = Mul(s, w) }>(n, yes, h)""",
        {"h": (), "w": (2, 3), "n": np.array(3)} | GO,
    ),
]

HEADER = '<domain: "local", opset_import: ["": 21, "local": 1]>'

FUNCTIONS = [
    Case(
        "h = local.Block<scale=0.5>(x, w) y = local.Block(h, w)",
        {"x": (2, 3), "w": (3, 3)},
        suffix=f"""
        {HEADER} Layer <a> (x, w) => (y) {{ h = Gemm<alpha: float=@a>(x, w) y = Tanh(h) }}
        {HEADER} Block <scale: float=0.25> (x, w) => (y) {{
            h = local.Layer<a: float=@scale>(x, w) y = Add(h, x) }}""",
    ),
    Case(
        "y = local.Recur(h, x, w)",
        RECURRENCE,
        suffix=f"""{HEADER} Recur (h, x, w) => (z) {{
            y, z = Scan<num_scan_inputs=1, body={STEP}>(h, x) }}""",
    ),
]

CASES = [*SCAN, *IF, *LOOP, *FUNCTIONS]
