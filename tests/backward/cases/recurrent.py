"""Recurrent layers. onnxruntime has them only in float32, so the oracle is written out here."""

import numpy as np

from tests.backward.checking import Case

STEPS, BATCH, FEATURES, HIDDEN = 4, 3, 2, 5
GATES = {"RNN": 1, "GRU": 3, "LSTM": 4}
DEFAULTS = {"RNN": ["Tanh"], "GRU": ["Sigmoid", "Tanh"], "LSTM": ["Sigmoid", "Tanh", "Tanh"]}


def activation(name, alphas, betas):
    takes_beta = name in ("Affine", "HardSigmoid", "ScaledTanh")
    a = next(alphas) if takes_beta or name in ("Elu", "LeakyRelu", "ThresholdedRelu") else None
    b = next(betas) if takes_beta else None
    return {
        "Affine": lambda x: a * x + b,
        "Elu": lambda x: np.where(x > 0, x, a * np.expm1(x)),
        "HardSigmoid": lambda x: np.clip(a * x + b, 0, 1),
        "LeakyRelu": lambda x: np.where(x > 0, x, a * x),
        "Relu": lambda x: np.maximum(x, 0),
        "ScaledTanh": lambda x: a * np.tanh(b * x),
        "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
        "Softplus": lambda x: np.logaddexp(0, x),
        "Softsign": lambda x: x / (1 + abs(x)),
        "Tanh": np.tanh,
        "ThresholdedRelu": lambda x: np.where(x > a, x, 0),
    }[name]


def cell(kind, options, functions, x, h, c, w, r, b, p):
    """One step for one row, as the ONNX specification writes it."""
    limit = options.get("clip", np.inf)

    def gate(which, z):
        return functions[which](np.clip(z, -limit, limit))

    wb, rb = np.split(b, 2)
    xs, hs = np.split(w @ x + wb, GATES[kind]), np.split(r @ h + rb, GATES[kind])
    if kind == "RNN":
        return gate(0, xs[0] + hs[0]), c
    if kind == "GRU":
        update, reset = gate(0, xs[0] + hs[0]), gate(0, xs[1] + hs[1])
        early = np.split(r @ (reset * h) + rb, 3)[2]
        new = gate(1, xs[2] + (reset * hs[2] if options.get("linear_before_reset") else early))
        return (1 - update) * new + update * h, c
    pi, po, pf = np.split(p, 3)
    i = gate(0, xs[0] + hs[0] + pi * c)
    f = 1 - i if options.get("input_forget") else gate(0, xs[2] + hs[2] + pf * c)
    c = f * c + i * gate(1, xs[3] + hs[3])
    return gate(0, xs[1] + hs[1] + po * c) * functions[2](c), c


def evaluate(kind, options, lengths, feeds):
    layout, count = options.get("layout"), len(feeds["w"])
    x, h0, c0 = (
        feeds[name].swapaxes(0, 1 if layout else 0)
        if name in feeds
        else np.zeros((count, BATCH, HIDDEN))
        for name in ("x", "h", "c")
    )
    b = feeds.get("b", np.zeros((count, 2 * GATES[kind] * HIDDEN)))
    p = feeds.get("p", np.zeros((count, 3 * HIDDEN)))
    alphas, betas = (iter(options.get(f"activation_{key}", ())) for key in ("alpha", "beta"))
    names = options.get("activations", DEFAULTS[kind] * count)
    functions = np.reshape([activation(name, alphas, betas) for name in names], (count, -1))
    y, hn, cn = np.zeros((STEPS, count, BATCH, HIDDEN)), np.zeros_like(h0), np.zeros_like(c0)
    for d, row in np.ndindex(count, BATCH):
        h, c, times = h0[d, row], c0[d, row], range(lengths[row] if lengths else STEPS)
        weights = feeds["w"][d], feeds["r"][d], b[d], p[d]
        for t in reversed(times) if d or options.get("direction") == "reverse" else times:
            h, c = cell(kind, options, functions[d], x[t, row], h, c, *weights)
            y[t, d, row], hn[d, row], cn[d, row] = h, h, c
    if layout:
        y, hn, cn = y.transpose(2, 0, 1, 3), hn.swapaxes(0, 1), cn.swapaxes(0, 1)
    return {"y": y, "hn": hn, "cn": cn}


def layer(kind, optional="", lengths=None, outputs=None, opset=21, **options):
    """A case with the optional inputs among b, h, c and p whose letters are in `optional`."""
    count, width = 2 if options.get("direction") == "bidirectional" else 1, GATES[kind] * HIDDEN
    state = (BATCH, count, HIDDEN) if options.get("layout") else (count, BATCH, HIDDEN)
    shapes = {
        "x": (BATCH, STEPS, FEATURES) if options.get("layout") else (STEPS, BATCH, FEATURES),
        "w": (count, width, FEATURES),
        "r": (count, width, HIDDEN),
        "b": (count, 2 * width),
        "h": state,
        "c": state,
        "p": (count, 3 * HIDDEN),
    }
    rng = np.random.default_rng(0)
    inputs = {k: rng.normal(0, 0.5, shape) for k, shape in shapes.items() if k in "xwr" + optional}
    if lengths:
        inputs["n"] = np.array(lengths, np.int32)
    results = ("y", "hn", "cn")[: 3 if kind == "LSTM" else 2]
    outputs = outputs or results
    left = ", ".join(name if name in outputs else '""' for name in results)
    right = ", ".join(k if k in inputs else '""' for k in "xwrbnhcp"[: 8 if kind == "LSTM" else 6])
    attributes = "".join(f"{key}={value!r}, ".replace("'", '"') for key, value in options.items())
    return Case(
        f"{left} = {kind}<{attributes}hidden_size={HIDDEN}>({right})",
        inputs,
        opset,
        outputs,
        oracle=lambda feeds: list(map(evaluate(kind, options, lengths, feeds).get, outputs)),
    )


BOTH_WAYS = {"direction": "bidirectional"}

CASES = [
    *(
        case
        for kind, states in [("RNN", "h"), ("GRU", "h"), ("LSTM", "hc")]
        for case in (
            layer(kind, outputs=("y",), opset=7),
            layer(kind, "b" + states, outputs=("hn",), direction="reverse", clip=0.5),
            layer(kind, "b" + states, lengths=[2, 4, 0], **BOTH_WAYS),
            layer(kind, "b" + states, lengths=[4, 1, 3], layout=1, **BOTH_WAYS),
        )
    ),
    layer("GRU", "bh", lengths=[4, 4, 4], linear_before_reset=1, clip=0.75, **BOTH_WAYS),
    layer("GRU", linear_before_reset=1),
    layer("LSTM", "bhcp", clip=0.75, **BOTH_WAYS),
    layer("LSTM", "bcp", outputs=("cn",), input_forget=1),
    layer("RNN", "b", activations=["Relu", "Sigmoid"], **BOTH_WAYS),
    layer("RNN", "b", activations=["LeakyRelu"], activation_alpha=[0.25]),
    layer(
        "GRU",
        "bh",
        activations=["Sigmoid", "ThresholdedRelu", "HardSigmoid", "Elu"],
        activation_alpha=[0.25, 0.75, 0.5],
        activation_beta=[0.375],
        **BOTH_WAYS,
    ),
    layer(
        "LSTM",
        "bhc",
        activations=["Softsign", "ScaledTanh", "Affine", "Sigmoid", "Softplus", "Tanh"],
        activation_alpha=[1.5, 0.5],
        activation_beta=[0.75, 0.25],
        **BOTH_WAYS,
    ),
]
