"""Seeded random graphs from X[N, 4] to y[N, 4], with shared tensors and shared weights."""

import numpy as np
import onnx

from tests.support import parse

WIDTH = 4
# Each computes {y} from the earlier tensors {a} and {b}, and from a weight matrix {W}, vector {v}
# or scalar {s}. {t} and {u} are its own. None has a kink at 0, where earlier results often lie.
LAYERS = [
    "{y} = MatMul({a}, {W})",
    "{y} = Gemm({a}, {W}, {v})",
    "{y} = Gemm<transB=1, alpha=0.5, beta=2.0>({a}, {W}, {b})",
    "{t} = Transpose({W}) {u} = MatMul({a}, {t}) {y} = Sub({b}, {u})",
    "{t} = MatMul({a}, {W}) {u} = Mul({t}, half) {y} = Add({u}, {t})",
    "{t} = MatMul({a}, {W}) {u} = MatMul({b}, {W}) {y} = Sub({t}, {u})",
    '{y} = Einsum<equation="ni,ji->nj">({a}, {W})',
    "{y} = Add({a}, {v})",
    "{y} = Mul({s}, {a})",
    "{t} = Tanh({b}) {y} = Mul({a}, {t})",
    "{y} = Sum({a}, {b}, {v})",
    "{t} = Sigmoid({b}) {u} = Add({t}, half) {y} = Div({a}, {u})",
    "{t} = Tanh({a}) {y} = Pow({t}, two)",
    "{t} = Neg({a}) {y} = Identity({t})",
    "{y} = Sin({a})",
    "{t} = Add({a}, {v}) {y} = Relu({t})",
    "{t} = Sub({v}, {a}) {y} = Abs({t})",
    "{y} = Max({a}, {v})",
    "{t} = Greater(X, half) {y} = Where({t}, {a}, {v})",
    "{y} = Softmax({a})",
    "{y} = LogSoftmax({a})",
    "{t} = Add({a}, X) {y} = LayerNormalization<epsilon=0.1>({t}, {v})",
    "{t} = ReduceMean({a}, last) {y} = Sub({b}, {t})",
    "{t} = ReduceLogSumExp({a}, last) {y} = Mul({t}, {v})",
    "{t}, {u} = Split<axis=1, num_outputs=2>({a}) {y} = Concat<axis=1>({u}, {t})",
    "{y} = Gather<axis=1>({a}, picks)",
    "{y} = CumSum({a}, one)",
    "{t} = Reshape({a}, squares) {u} = Transpose<perm=[0, 2, 1]>({t}) {y} = Flatten({u})",
    "{t} = Shape({b}) {u} = Expand({v}, {t}) {y} = Mul({u}, {a})",
]
CONSTANTS = {
    "last": np.array([-1]),
    "one": np.array(1),
    "picks": np.array([3, -1, 0, 1]),
    "squares": np.array([-1, 2, 2]),
}
_SHAPES = {"W": (WIDTH, WIDTH), "v": (WIDTH,), "s": ()}


def random_graph(seed, dtype=np.float64):
    """The model, and the names of its weights. Each layer reads the one before it."""
    rng = np.random.default_rng(seed)
    tensors, nodes, weights = ["X"], [], {}
    for index, layer in enumerate([LAYERS[1], *rng.choice(LAYERS, rng.integers(3, 9))]):
        names = {key: f"{key}{index}" for key in "ytu"} | {"a": tensors[-1]}
        for key, shape in _SHAPES.items():
            names[key] = f"{key}_{rng.integers(3)}"
            if f"{{{key}}}" in layer:
                weights.setdefault(names[key], np.asarray(rng.normal(0, 0.5, shape), dtype))
        nodes.append(layer.format(b=rng.choice(tensors), **names))
        tensors.append(names["y"])
    kind = {"float64": "double", "float32": "float"}[np.dtype(dtype).name]
    text = f"""g ({kind}[N, {WIDTH}] X) => ({kind}[N, {WIDTH}] y) {{
        {" ".join(nodes)} y = Add({tensors[-1]}, {tensors[1]}) }}"""
    return parse(text, half=dtype(0.5), two=dtype(2), **CONSTANTS, **weights), list(weights)


def take_out(model, names):
    """Remove these initializers, and return them by name."""
    taken = {tensor.name: tensor for tensor in model.graph.initializer if tensor.name in names}
    for tensor in taken.values():
        model.graph.initializer.remove(tensor)
    return taken


def as_function_of(model, names):
    """A copy of the model that takes these weights as inputs, and their values."""
    copy = onnx.ModelProto.FromString(model.SerializeToString())
    taken = take_out(copy, names)
    for name, tensor in taken.items():
        info = onnx.helper.make_tensor_value_info(name, tensor.data_type, tensor.dims)
        copy.graph.input.append(info)
    return copy, {name: onnx.numpy_helper.to_array(tensor) for name, tensor in taken.items()}
