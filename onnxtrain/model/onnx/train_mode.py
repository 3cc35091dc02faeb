"""Dropout and BatchNormalization, which behave differently in training.

Both are written in primitive operators: onnxruntime's Dropout repeats patterns from one step to
the next, and its training BatchNormalization overwrites its inputs.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir
from onnx import numpy_helper

from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import ABSENT, Arrays, Builder, Value
from onnxtrain.graph.io.protos import NodeHolder, graphs_in, roots
from onnxtrain.model.network import TrainMode

#: The operators that `build_in_mode` writes.
MODAL = frozenset({"Dropout", "BatchNormalization"})


def build_in_mode(
    g: Builder,
    node: ir.Node,
    inputs: list[Value],
    attributes: dict[str, Any],
    mode: TrainMode | None,
) -> Sequence[Value] | None:
    """Build the node's outputs in training mode, or in inference mode if `mode` is None."""
    if node.domain or node.op_type not in MODAL:
        return None
    x = inputs[0]
    if mode is not None and (g.depth or not x.is_sized):
        raise UnsupportedModelError(
            f"train_mode=True cannot be used with {node.op_type} node {node.name!r}, which lies in "
            "a subgraph or has sizes known only at run time."
        )
    if node.op_type == "Dropout":
        if mode is None:
            return x, g.Expand(g.constant(True), g.Shape(x))
        given = len(inputs) > 1 and inputs[1] is not ABSENT
        ratio = inputs[1] if given else g.constant(attributes.get("ratio", 0.5))
        return _dropout(g, x, ratio, mode)
    if not attributes.get("spatial", 1):
        return None
    if mode is None:
        mean, variance = inputs[3:]
        return g.BatchNormalization(*inputs, epsilon=attributes.get("epsilon")), mean, variance
    return _batch_normalization(g, inputs, attributes, mode)


def training_nodes(
    proto: onnx.ModelProto, constants: Arrays
) -> Iterator[tuple[NodeHolder, onnx.NodeProto]]:
    """Yield each node that may run in training mode, given `constants`, with its graph."""
    bodies = [body for root in roots(proto) for body, _ in graphs_in(root)]
    nodes = [(body, node) for body in bodies for node in body.node if not node.domain]
    if not (modal := [(body, node) for body, node in nodes if node.op_type in MODAL]):
        return
    stored = {t.name: t for body in bodies for t in getattr(body, "initializer", ())}
    stored |= {n.output[0]: n.attribute[0].t for _, n in nodes if n.op_type == "Constant"}
    stored |= {name: numpy_helper.from_array(array) for name, array in constants.items()}
    for body, node in modal:
        if node.op_type == "BatchNormalization":
            flagged = any(a.name == "training_mode" and a.i for a in node.attribute)
            training = flagged or any(node.output[1:])
        elif training := any(node.input[2:]):
            flag = stored.get(node.input[2], onnx.TensorProto())
            training = not flag.data_type or bool(numpy_helper.to_array(flag).any())
        if training:
            yield body, node


def leave_training_mode(proto: onnx.ModelProto, constants: Arrays) -> None:
    """Put every node in inference mode, in place, so that the file computes what `predict` does."""
    for body, node in list(training_nodes(proto, constants)):
        if node.op_type == "Dropout":
            del node.input[2:]
            continue
        for attribute in (a for a in node.attribute if a.name == "training_mode"):
            attribute.i = 0
        # Its other outputs are statistics, which something may read.
        place = list(body.node).index(node) + 1
        for statistic, output in zip(node.input[3:] * 2, node.output[1:], strict=False):
            if output:
                body.node.insert(place, onnx.helper.make_node("Identity", [statistic], [output]))
        del node.output[1:]


def _dropout(g: Builder, x: Value, ratio: Value, mode: TrainMode) -> Sequence[Value]:
    mode.noise.append(g.input("noise", np.float32, x.shape))
    kept = mode.noise[-1] >= g.cast(ratio, np.float32)
    return x * (g.cast(kept, x.dtype) * (1 / (1 - g.cast(ratio, x.dtype)))), kept


def _batch_normalization(
    g: Builder, inputs: list[Value], attributes: dict[str, Any], mode: TrainMode
) -> Sequence[Value]:
    x, scale, bias, running_mean, running_variance = inputs
    axes = [0, *range(2, x.rank)]
    count = g.cast(g.ReduceProd(g.sizes(g.dim(x, axis) for axis in axes), keepdims=0), np.float64)

    def average(value: Value) -> Value:
        # Trailing axes first: onnxruntime reduces those much faster.
        return g.sum(g.sum(value, axes[1:], keepdims=True), [0], keepdims=True) * g.cast(
            1 / count, x.dtype
        )

    mode.means.append(mean := average(x))
    centred = x - mean
    variance = average(centred**2)
    gain = g.reshape_like(scale, mean) / g.Sqrt(variance + attributes.get("epsilon", 1e-5))
    momentum = attributes.get("momentum", 0.9)
    # As in PyTorch, the running variance is the unbiased one. One number alone has none.
    unbiased = variance * g.cast(count / g.Max(count - 1, 1), x.dtype)
    several = count > 1
    for running, batch in {running_mean: mean, running_variance: unbiased}.items():
        previous = mode.statistics.get(running.name, running)
        moved = momentum * previous + (1 - momentum) * g.reshape_like(batch, running)
        if several.constant is None:
            mode.statistics[running.name] = g.Where(several, moved, previous)
        elif several.constant:
            mode.statistics[running.name] = moved
    return centred * gain + g.reshape_like(bias, mean), running_mean, running_variance
