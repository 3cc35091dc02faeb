"""The pieces of the random models, in ONNX's text format with a few shorthands.

A piece computes `$y` from `$x`, which is [rows, C] or [rows, T, C]. Capitals after `$` are sizes:
`$CxT` is a product, `$F` the float type, `$ROW` the shape of a row, and `$R` and `$RT` stand for
the rows and for rows times positions in a Reshape, as -1 or as a number that is baked in. Other
names after `$` belong to the piece. `W[...]`, `b[...]`, `positive[...]` and `zeros[...]` are new
weights of that shape, and `real[...]`, `int[...]` and `ints[...]` are constants of that value.
"""

_ROWS = "$n = Shape<end=1>($x)"
_TIME_FIRST = "$t = Transpose<perm=[1, 0, 2]>($x)"
_ROWS_FIRST = "$s = Squeeze($o, ints[1]) $y = Transpose<perm=[1, 0, 2]>($s)"
_ATTEND = """$kt = Transpose<perm=[0, 2, 1]>($k) $s = MatMul($q, $kt) $p = Softmax($s)
    $o = MatMul($p, $q)"""

ANY = {
    "dense": "$p = MatMul($x, W[$C, $C]) $s = Add($p, b[$C]) $y = Tanh($s)",
    "relu": "$p = MatMul($x, W[$C, $C]) $s = Add($p, b[$C]) $r = Relu($s) $y = Add($x, $r)",
    "gate": "$p = MatMul($x, W[$C, $C]) $s = Sigmoid($p) $y = Mul($x, $s)",
    "inner softmax": "$p = MatMul($x, W[$C, $C]) $y = Softmax($p)",
    "einsum": '$y = Einsum<equation="...i,ji->...j">($x, W[$C, $C])',
    "layer norm": "$y = LayerNormalization<epsilon=0.1>($x, positive[$C], b[$C])",
    "dropout": "$y = Dropout($x, real[0.5], $TRAINING)",
    "ravel": """$s = Shape($x) $f = Reshape($x, ints[-1]) $t = Sin($f) $y = Reshape($t, $s)""",
    "reshape": "$f = Reshape($x, ints[$R, $ROW, 1]) $t = Sin($f) $y = Reshape($t, ints[$R, $ROW])",
    "loop": """$y = Loop(int[2], $TRUE, $x) <body = step (int64 $i, bool $go, $F[$ANY] $h)
        => (bool $on, $F[$ANY] $next) {
        $on = Identity($go) $p = MatMul($h, W[$C, $C]) $next = Tanh($p) }>""",
    "if on width": """$s = Shape<start=-1>($x) $wide = Greater($s, ints[2]) $y = If($wide) <
        then_branch = wide () => ($F[$ANY] $a) { $a = Sin($x) },
        else_branch = narrow () => ($F[$ANY] $b) { $b = Tanh($x) }>""",
}
FLAT = {
    "gemm": "$p = Gemm<transB=1>($x, W[$C, $C], b[$C]) $y = Tanh($p)",
    "columns": "$p = Gemm<transB=1>(W[$C, $C], $x) $t = Tanh($p) $y = Transpose($t)",
    "batch norm": """$y$STATISTICS = BatchNormalization<training_mode=$MODE>(
        $x, positive[$C], b[$C], b[$C], positive[$C])""",
    "token": f"""{_ROWS} $s = Concat<axis=0>($n, ints[$C]) $e = Expand(b[1, $C], $s)
        $j = Concat<axis=1>($e, $x) $y = MatMul($j, W[$Cx2, $C])""",
}
#: Each position is computed on its own.
POSITIONWISE = {
    "merged rows": """$f = Reshape($x, ints[$RT, $C]) $p = Gemm($f, W[$C, $C], b[$C])
        $y = Reshape($p, ints[$R, $T, $C])""",
    "merged time first": f"""{_TIME_FIRST} $f = Reshape($t, ints[$RT, $C])
        $p = MatMul($f, W[$C, $C]) $s = Reshape($p, ints[$T, $R, $C])
        $y = Transpose<perm=[1, 0, 2]>($s)""",
}
SEQUENCE = {
    "conv": """$t = Transpose<perm=[0, 2, 1]>($x) $c = Conv<pads=[1, 1]>($t, W[$C, $C, 3], b[$C])
        $a = Tanh($c) $y = Transpose<perm=[0, 2, 1]>($a)""",
    "conv 2d": """$u = Unsqueeze($x, ints[1]) $c = Conv<pads=[1, 1, 1, 1]>($u, W[2, 1, 3, 3])
        $m = MaxPool<kernel_shape=[2, 1], pads=[1, 0, 0, 0]>($c)
        $y = ReduceMean<keepdims=0>($m, ints[1])""",
    "lstm": f"""{_TIME_FIRST}
        $o = LSTM<hidden_size=$C>($t, W[1, $Cx4, $C], W[1, $Cx4, $C], b[1, $Cx8]) {_ROWS_FIRST}""",
    "gru": f"""{_TIME_FIRST} {_ROWS} $d = Concat<axis=0>(ints[1], $n, ints[$C])
        $h = Expand(real[0], $d)
        $o = GRU<hidden_size=$C>($t, W[1, $Cx3, $C], W[1, $Cx3, $C], , , $h) {_ROWS_FIRST}""",
    "attention": f"""$q = MatMul($x, W[$C, $C]) $k = MatMul($x, W[$C, $C]) {_ATTEND}
        $y = Add($x, $o)""",
    "heads in the batch": f"""$w = MatMul($x, W[$C, $Cx2]) $h = Reshape($w, ints[$R, $T, 2, $C])
        $t = Transpose<perm=[0, 2, 1, 3]>($h) $q = Reshape($t, ints[$R2, $T, $C]) $k = Sin($q)
        {_ATTEND} $u = Reshape($o, ints[$R, 2, $T, $C]) $y = ReduceMean<keepdims=0>($u, ints[1])""",
    "scan": """$first = ReduceMean<keepdims=0>($x, ints[1])
        $last, $y = Scan($first, $x) <num_scan_inputs=1, scan_input_axes=[1], scan_output_axes=[1],
        body = step ($F[?, $C] $h, $F[?, $C] $now) => ($F[?, $C] $next, $F[?, $C] $out) {
        $p = Gemm($h, W[$C, $C], $now) $next = Tanh($p) $out = Identity($next) }>""",
    "loop over time": """$first = ReduceMean<keepdims=0>($x, ints[1])
        $last, $all = Loop(int[$T], $TRUE, $first) <body = step (int64 $i, bool $go, $F[?, $C] $h)
        => (bool $on, $F[?, $C] $next, $F[?, $C] $out) { $on = Identity($go)
        $now = Gather<axis=1>($x, $i) $p = Gemm($h, W[$C, $C], $now) $next = Tanh($p)
        $out = Identity($next) }> $y = Transpose<perm=[1, 0, 2]>($all)""",
    "running sum": "$s = CumSum($x, int[1]) $y = Tanh($s)",
}
#: onnxruntime has no float64 kernel for these.
NO_DOUBLE = {"conv", "conv 2d", "lstm", "gru", "stateful rnn", "hard sigmoid", "mean of sigmoids"}
#: These put the number of rows into a Reshape.
BAKING = {"reshape", "merged rows", "merged time first", "heads in the batch", "flatten"}
POOLING = {
    "mean": "$y = ReduceMean<keepdims=0>($x, ints[1])",
    "max": "$y = ReduceMax<keepdims=0>($x, ints[1])",
    "last": "$s = CumSum($x, int[1]) $y = Gather<axis=1>($s, int[-1])",
    "flatten": "$f = Reshape($x, ints[$R, $CxT]) $y = Gemm($f, W[$CxT, $C], b[$C])",
}

_MEAN = "$m = ReduceMean($x, ints[0])"
#: A row's result depends on the other rows, on their number or on its place among them.
MIXING = {
    "batch mean": f"{_MEAN} $h = Mul($m, real[0.75]) $y = Sub($x, $h)",
    "batch statistics": f"""{_MEAN} $d = Sub($x, $m) $q = Mul($d, $d) $v = ReduceMean($q, ints[0])
        $e = Add($v, real[0.125]) $s = Sqrt($e) $z = Div($d, $s) $y = Add($x, $z)""",
    "mean of everything": "$m = ReduceMean<keepdims=0>($x) $y = Add($x, $m)",
    "batch maximum": "$m = ReduceMax($x, ints[0]) $y = Add($x, $m)",
    "softmax over rows": "$p = Softmax<axis=0>($x) $y = Add($x, $p)",
    "sum of earlier rows": "$s = CumSum($x, int[0]) $y = Tanh($s)",
    "first row": "$f = Gather($x, ints[0]) $y = Add($x, $f)",
    "reversed rows": """$r = Slice($x, ints[-1], ints[-2147483648], ints[0], ints[-1])
        $y = Add($x, $r)""",
    "attention among rows": """$f = Flatten($x) $s = Gemm<transB=1>($f, $f) $p = Softmax($s)
        $o = MatMul($p, $f) $d = Shape($x) $y = Reshape($o, $d)""",
    "scrambled": "$t = Transpose($x) $d = Shape($x) $y = Reshape($t, $d)",
    "table by row": f"{_ROWS} $t = Slice(b[16, $ROW], ints[0], $n, ints[0]) $y = Add($x, $t)",
    "divided by the rows": f"{_ROWS} $c = Cast<to=$TYPE>($n) $y = Div($x, $c)",
    "behind a zero kernel": f"{_MEAN} $p = MatMul($m, zeros[$C, $C]) $y = Add($x, $p)",
    "behind a zero scale": f"{_MEAN} $p = Mul($m, zeros[$C]) $y = Add($x, $p)",
    "mean in a loop": """$y = Loop(int[2], $TRUE, $x) <body = step (int64 $i, bool $go,
        $F[$ANY] $h) => (bool $on, $F[$ANY] $next) { $on = Identity($go)
        $m = ReduceMean($h, ints[0]) $s = Add($h, $m) $next = Tanh($s) }>""",
    "if on the batch": """$m = ReduceSum<keepdims=0>($x) $up = Greater($m, real[0]) $y = If($up) <
        then_branch = up () => ($F[$ANY] $a) { $a = Sin($x) },
        else_branch = down () => ($F[$ANY] $b) { $b = Cos($x) }>""",
}

#: Further inputs of flat models: their axes, of which "rows" is one, and how they are read.
STATES = {
    "stacked state": ((2, "rows", "C"), "$h = Gather(state, int[1]) $y = Add($x, $h)"),
    "narrow state": ((2, "rows", 1), "$h = Gather(state, int[0]) $y = Add($x, $h)"),
    "state in columns": (("C", "rows"), "$y = Gemm<transA=1>(state, W[$C, $C], $x)"),
    "number for each row": (("rows",), "$h = Unsqueeze(state, ints[1]) $y = Mul($x, $h)"),
}
STATEFUL_RNN = f"""{_TIME_FIRST}
    $o = RNN<hidden_size=$C>($t, W[1, $C, $C], W[1, $C, $C], , , state) {_ROWS_FIRST}"""
_BRANCHES = """<then_branch = on () => ($F[$ANY] $a) { $a = Sin($x) },
    else_branch = off () => ($F[$ANY] $b) { $b = Cos($x) }>"""
#: Inputs without rows: their type, the values that they may have, and how they are read.
SETTINGS = {
    "rate": ("int64", [8000, 16000], f"$e = Equal(setting, int[16000]) $y = If($e) {_BRANCHES}"),
    "flag": ("bool[1]", [[True], [False]], f"$y = If(setting) {_BRANCHES}"),
    "temperature": ("$F", [0.5, 2], "$y = Div($x, setting)"),
    "pair": ("$F[2]", [[0.5, 0.25]], "$s = ReduceSum(setting) $y = Mul($x, $s)"),
}

# Endings compute `$y` from the scores `$x`, whose classes are on the axis `$A`. `$OTHER` holds a
# second set of scores, and `$FLOOR` is a quarter shared among the classes.
VALUES = {
    "plain": "$y = Identity($x)",
    "tanh": "$y = Tanh($x)",
    "bounded": "$y = Sigmoid($x)",
    "exp": "$y = Exp($x)",
    "rescaled": "$m = Mul($x, real[3]) $y = Add($m, real[1])",
}
_SOFTMAX = "$p = Softmax<axis=$A>($x)"
SOFTMAX = {
    "softmax": "$y = Softmax<axis=$A>($x)",
    "softmax spelled out": "$e = Exp($x) $s = ReduceSum($e, ints[$A]) $y = Div($e, $s)",
    "clipped softmax": f"{_SOFTMAX} $y = Clip($p, real[0.125], real[0.75])",
    "mean of softmaxes": f"""{_SOFTMAX} $q = Softmax<axis=$A>($OTHER) $s = Add($p, $q)
        $y = Mul($s, real[0.5])""",
    "softmax with a floor": f"{_SOFTMAX} $m = Mul($p, real[0.75]) $y = Add($m, $FLOOR)",
    "softmax twice": f"{_SOFTMAX} $y = Softmax<axis=$A>($p)",
    "softmax on a matrix": """$s = Shape($x) $f = Flatten<axis=$A>($x) $p = Softmax($f)
        $y = Reshape($p, $s)""",
    "cooled softmax": "$t = Div($x, real[2]) $y = Softmax<axis=$A>($t)",
    "cast softmax": f"{_SOFTMAX} $y = Cast<to=$TYPE>($p)",
    "exp of log softmax": "$l = LogSoftmax<axis=$A>($x) $y = Exp($l)",
    "log softmax": "$y = LogSoftmax<axis=$A>($x)",
    "log of softmax": f"{_SOFTMAX} $y = Log($p)",
    "log of clipped softmax": f"{_SOFTMAX} $c = Clip($p, real[0.125]) $y = Log($c)",
}
SIGMOID = {
    "sigmoid": "$y = Sigmoid($x)",
    "sigmoid spelled out": "$n = Neg($x) $e = Exp($n) $s = Add($e, real[1]) $y = Reciprocal($s)",
    "reshaped sigmoid": """$s = Shape($x) $u = Unsqueeze($x, ints[1]) $p = Sigmoid($u)
        $y = Reshape($p, $s)""",
    "clipped sigmoid": "$p = Sigmoid($x) $y = Clip($p, real[0.125], real[0.875])",
    "hard sigmoid": "$y = HardSigmoid<alpha=0.0625>($x)",
    "shifted tanh": "$t = Tanh($x) $s = Add($t, real[1]) $y = Div($s, real[2])",
    "mean of sigmoids": "$p = Sigmoid($x) $q = Sigmoid($OTHER) $y = Mean($p, $q)",
    "product of sigmoids": "$p = Sigmoid($x) $q = Sigmoid($OTHER) $y = Mul($p, $q)",
    "log of sigmoid": "$p = Sigmoid($x) $y = Log($p)",
    "joined sigmoids": """$a = Slice($x, ints[0], ints[1], ints[$A]) $p = Sigmoid($a)
        $b = Slice($x, ints[1], ints[9], ints[$A]) $q = Sigmoid($b) $y = Concat<axis=$A>($p, $q)""",
}
NORMALIZED = "$s = ReduceSum($x, ints[$A]) $y = Div($x, $s)"
TWO_SIDED = "$n = Sub(real[1], $x) $y = Concat<axis=$A>($n, $x)"
