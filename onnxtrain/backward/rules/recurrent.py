"""RNN, GRU and LSTM, as a Scan over time. The inputs of all steps are projected in one product."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TypeAlias

from onnxtrain.backward.registry import NoGradientError, decomposition
from onnxtrain.graph import Builder, Op, Value, control

_Activation: TypeAlias = Callable[[Value], Value]
#: From a step's projected input and the states, to the new states. The first is the output.
_Cell: TypeAlias = Callable[..., Sequence[Value]]

# Each function with the defaults of its alpha and beta, if it takes them. None is no default.
_ACTIVATIONS: dict[str, tuple[Callable[..., Value], tuple[float | None, ...]]] = {
    "affine": (lambda g, x, a, b: a * x + b, (None, None)),
    "elu": (lambda g, x, a: g.Elu(x, alpha=a), (1.0,)),
    "hardsigmoid": (lambda g, x, a, b: g.Clip(a * x + b, 0, 1), (0.2, 0.5)),
    "leakyrelu": (lambda g, x, a: g.LeakyRelu(x, alpha=a), (0.01,)),
    "relu": (lambda g, x: g.Relu(x), ()),
    "scaledtanh": (lambda g, x, a, b: a * g.Tanh(b * x), (None, None)),
    "sigmoid": (lambda g, x: g.Sigmoid(x), ()),
    "softplus": (lambda g, x: g.Softplus(x), ()),
    "softsign": (lambda g, x: x / (1 + abs(x)), ()),
    "tanh": (lambda g, x: g.Tanh(x), ()),
    "thresholdedrelu": (lambda g, x, a: x * g.step(x, a), (None,)),
}


@dataclass
class _Direction:
    """The weights and activations for one direction of a layer."""

    g: Builder
    op: Op
    index: int
    activations: Sequence[_Activation]

    def operand(self, position: int) -> Value | None:
        whole = self.op.optional(position)
        return None if whole is None else self.part(whole)

    def part(self, whole: Value) -> Value:
        both = self.op["direction"] == "bidirectional"
        return self.g.Squeeze(self.split(whole, 2, axis=0)[self.index] if both else whole, [0])

    def split(self, x: Value, count: int, axis: int = -1) -> tuple[Value, ...]:
        return self.g.multi("Split", count, x, axis=axis, num_outputs=count)

    def gate(self, which: int, x: Value) -> Value:
        limit = self.op.get("clip")
        return self.activations[which](x if limit is None else self.g.Clip(x, -limit, limit))

    @property
    def recurrence(self) -> Value:
        return self.part(self.op.inputs[2])

    @property
    def bias(self) -> Value | None:
        """The input's and the recurrence's biases together."""
        both = self.operand(3)
        return None if both is None else self.g.Add(*self.split(both, 2))


@decomposition("RNN")
def _rnn(g: Builder, op: Op) -> Sequence[Value]:
    def make_cell(d: _Direction) -> tuple[Value | None, _Cell]:
        r = d.recurrence
        return d.bias, lambda x, h: [d.gate(0, g.Gemm(h, r, x, transB=1))]

    return _layer(g, op, ["Tanh"], make_cell)


@decomposition("GRU")
def _gru(g: Builder, op: Op) -> Sequence[Value]:
    def reset_last(d: _Direction) -> tuple[Value | None, _Cell]:
        r, both = d.recurrence, d.operand(3)
        input_bias, bias = (None, None) if both is None else d.split(both, 2)

        def cell(x: Value, h: Value) -> list[Value]:
            xz, xr, xn = d.split(x, 3)
            hz, hr, hn = d.split(g.Gemm(h, r, bias, transB=1), 3)
            new = d.gate(1, xn + d.gate(0, xr + hr) * hn)
            return [new + d.gate(0, xz + hz) * (h - new)]

        return input_bias, cell

    def reset_first(d: _Direction) -> tuple[Value | None, _Cell]:
        rz, rr, rn = d.split(d.recurrence, 3, axis=0)

        def cell(x: Value, h: Value) -> list[Value]:
            xz, xr, xn = d.split(x, 3)
            reset = d.gate(0, g.Gemm(h, rr, xr, transB=1))
            new = d.gate(1, g.Gemm(reset * h, rn, xn, transB=1))
            return [new + d.gate(0, g.Gemm(h, rz, xz, transB=1)) * (h - new)]

        return d.bias, cell

    make_cell = reset_last if op["linear_before_reset"] else reset_first
    return _layer(g, op, ["Sigmoid", "Tanh"], make_cell)


@decomposition("LSTM")
def _lstm(g: Builder, op: Op) -> Sequence[Value]:
    def make_cell(d: _Direction) -> tuple[Value | None, _Cell]:
        r, all_peepholes = d.recurrence, d.operand(7)
        peepholes = None if all_peepholes is None else d.split(all_peepholes, 3)

        def gate(which: int, z: Value, c: Value) -> Value:
            return d.gate(0, z if peepholes is None else z + peepholes[which] * c)

        def cell(x: Value, h: Value, c: Value) -> list[Value]:
            zi, zo, zf, zc = d.split(g.Gemm(h, r, x, transB=1), 4)
            write = gate(0, zi, c)
            keep = 1 - write if op["input_forget"] else gate(2, zf, c)
            c = keep * c + write * d.gate(1, zc)
            return [gate(1, zo, c) * d.activations[2](c), c]

        return d.bias, cell

    return _layer(g, op, ["Sigmoid", "Tanh", "Tanh"], make_cell)


def _layer(
    g: Builder,
    op: Op,
    default_activations: list[str],
    make_cell: Callable[[_Direction], tuple[Value | None, _Cell]],
) -> list[Value]:
    """The outputs of all steps, then the final states. `make_cell` gives input bias and cell."""

    def time_first(x: Value) -> Value:
        return g.Transpose(x, perm=[1, 0, 2]) if op["layout"] else x

    backwards = {"forward": [False], "reverse": [True], "bidirectional": [False, True]}
    directions = backwards[op["direction"]]
    activations = _activations(g, op, default_activations * len(directions))
    x = time_first(op.input)
    steps, batch, hidden = g.dim(x, 0), g.dim(x, 1), g.dim(op.inputs[2], 2)
    initial = [op.optional(i) for i in ((5, 6) if op.kind == "LSTM" else (5,))]
    zeros = g.Expand(g.constant(0, x.dtype), g.sizes([batch, hidden]))
    runs = []
    for index, backward in enumerate(directions):
        d = _Direction(g, op, index, [next(activations) for _ in default_activations])
        bias, cell = make_cell(d)
        projected = g.Gemm(g.Flatten(x, axis=2), d.part(op.inputs[1]), bias, transB=1)
        projected = g.reshape(projected, [steps, batch, g.dim(projected, 1)])
        states = [zeros if s is None else g.assume(d.part(time_first(s)), zeros) for s in initial]
        runs.append(_run(g, cell, states, projected, op.optional(4), backward))
    *finals, ys = zip(*runs, strict=True)
    y = _stack(g, ys, axis=1)
    return [
        g.Transpose(y, perm=[2, 0, 1, 3]) if op["layout"] else y,
        *(_stack(g, final, axis=op["layout"]) for final in finals),
    ]


def _run(
    g: Builder, cell: _Cell, states: list[Value], x: Value, lengths: Value | None, backward: bool
) -> Sequence[Value]:
    """The final states, then the outputs of all steps, which are zero past a row's length."""

    def step(*arguments: Value) -> list[Value]:
        new = cell(arguments[-1], *arguments[:-1])
        return [*new, new[0]]

    def masked_step(*arguments: Value) -> list[Value]:
        *old, item, valid = arguments
        new = [g.Where(valid, a, b) for a, b in zip(cell(item, *old), old, strict=True)]
        return [*new, new[0]]

    if lengths is None or (lengths.constant is not None and {*lengths.constant} == {x.dims[0]}):
        return control.scan(g, states, [x], step, reverse=backward)
    column = g.Unsqueeze(lengths, [1])
    times = g.Range(0, g.cast(g.Gather(g.Shape(x), 0), lengths.dtype), 1)
    valid = g.Unsqueeze(times, [1, 2]) < column
    *finals, y = control.scan(g, states, [x, valid], masked_step, reverse=backward)
    # onnxruntime gives a row of length 0 final states of zero, not the initial ones.
    return [*(s * g.cast(column > 0, s.dtype) for s in finals), y * g.cast(valid, y.dtype)]


def _stack(g: Builder, parts: Sequence[Value], axis: int) -> Value:
    return g.Concat(*(g.Unsqueeze(part, [axis]) for part in parts), axis=axis)


def _activations(g: Builder, op: Op, default: list[str]) -> Iterator[_Activation]:
    """The layer's activations in order. Those that take an alpha or a beta use up the next one."""
    given = [iter(op.attributes.get(f"activation_{key}", ())) for key in ("alpha", "beta")]

    def bind(name: str) -> _Activation:
        if name.lower() not in _ACTIVATIONS:
            raise NoGradientError(f"its activation {name!r} is not one that ONNX defines")
        function, defaults = _ACTIVATIONS[name.lower()]
        parameters = [next(values, d) for values, d in zip(given, defaults, strict=False)]
        if None in parameters:
            raise NoGradientError(f"it does not give the parameters of its activation {name}")
        return lambda x: function(g, x, *parameters)

    return map(bind, op.attributes.get("activations", default))
