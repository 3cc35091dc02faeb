"""What a file computes, and its loss, from plain onnxruntime and NumPy. Nothing of ours is used."""

from dataclasses import dataclass, field

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, numpy_helper


@dataclass(frozen=True)
class Facts:
    """What the author of a file knows about it."""

    #: The tensor with the values, scores or probabilities. It need not be an output.
    result: str
    #: "values", "scores", "softmax", "sigmoid", or "two-sided" for the columns [1 - p, p].
    ending: str
    #: Whether `result` is the logarithm of the probabilities.
    log: bool = False
    #: The sigmoids ahead of a final p / Σp.
    unnormalized: str | None = None
    label: str | None = None
    #: The class of each column, if it is not the column's number.
    classes: np.ndarray | None = None
    #: The axis of the classes, once the rows are first.
    class_axis: int = -1
    #: The axis of the rows in each tensor that does not have them first.
    row_axes: dict[str, int] = field(default_factory=dict)
    constant_inputs: dict = field(default_factory=dict)
    #: The number of rows that the file must be given, if it fixes one.
    batch: int | None = None


class File:
    """A model on plain onnxruntime, which takes and gives arrays with their rows first."""

    def __init__(self, model, facts):
        self.facts = facts
        self.names = [name for name in (facts.result, facts.unnormalized, facts.label) if name]
        hidden = set(self.names) - {output.name for output in model.graph.output}
        more = onnx.GraphProto(output=[onnx.ValueInfoProto(name=name) for name in sorted(hidden)])
        # Protobuf merges concatenated messages, which adds the outputs without a copy.
        content = model.SerializeToString() + onnx.ModelProto(graph=more).SerializeToString()
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads, options.log_severity_level = 1, 4
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        self.session = onnxruntime.InferenceSession(content, options, ["CPUExecutionProvider"])
        self.dtypes = {
            x.name: onnx.helper.tensor_dtype_to_np_dtype(x.type.tensor_type.elem_type)
            for x in model.graph.input
        }

    def run(self, X):
        """Run the rows as one batch, or in consecutive groups if the file fixes their size."""
        n_rows = len(next(iter(X.values())))
        size = self.facts.batch or n_rows
        groups = np.resize(np.arange(n_rows), (-(-n_rows // size), size))
        parts = [self._run_group(take(X, rows), size) for rows in groups]
        return {name: np.concatenate([part[name] for part in parts])[:n_rows] for name in parts[0]}

    def _run_group(self, X, n_rows):
        axes = self.facts.row_axes
        feeds = {name: np.moveaxis(x, 0, axes.get(name, 0)) for name, x in X.items()}
        feeds |= self.facts.constant_inputs
        feeds = {name: np.array(x, self.dtypes[name], order="C") for name, x in feeds.items()}
        results = {}
        for name, array in zip(self.names, self.session.run(self.names, feeds), strict=True):
            array = np.moveaxis(array, axes.get(name, 0), 0)
            merged = len(array) != n_rows  # The rows share their axis with the next one.
            results[name] = array.reshape(n_rows, -1, *array.shape[1:]) if merged else array
        return results

    def chances(self, array, y):
        """Turn a result into probabilities, laid out as y is if that has a 0 or 1 for each."""
        array = array.astype(np.float64)
        if is_indicator(array, y):
            array = array.reshape(-1, *y.shape[1:])
            array = 1 / (1 + np.exp(-array)) if self.facts.ending == "scores" else array
            return np.exp(array) if self.facts.log else array
        array = np.moveaxis(array, self.facts.class_axis, -1) if array.ndim > 1 else array
        array = array.reshape(len(array), *y.shape[1:], -1)
        if self.facts.ending == "scores":
            array = np.concatenate([0 * array, array], -1) if array.shape[-1] == 1 else array
            array = np.exp(array - array.max(-1, keepdims=True))
            return array / array.sum(-1, keepdims=True)
        return np.exp(array) if self.facts.log else array

    def predict_proba(self, X, y):
        """Give the probabilities of the sorted classes. `y` only tells the layout."""
        result = self.run(X)[self.facts.result]
        chances = self.chances(result, y)
        if is_indicator(result, y):
            return chances
        if chances.shape[-1] == 1:
            chances = np.concatenate([1 - chances, chances], -1)
        return chances[..., np.argsort(self.classes(chances.shape[-1]))]

    def classes(self, count):
        return np.arange(max(count, 2)) if self.facts.classes is None else self.facts.classes

    def losses(self, X, y):
        """Compute the loss of each row of one batch."""
        facts = self.facts
        result = self.run(X)[facts.unnormalized or facts.result].astype(np.float64)
        if facts.ending == "values":
            terms = (result.reshape(y.shape) - y) ** 2 / 2
        elif is_indicator(result, y):
            terms = _cross_entropy(self.chances(result, y), y == 1)
        else:
            chances = self.chances(result, y)
            hot = y[..., None] == self.classes(chances.shape[-1])
            if facts.ending == "sigmoid":
                terms = _cross_entropy(chances, hot[..., -chances.shape[-1] :])
            else:
                terms = -np.log((chances * hot).sum(-1) / chances.sum(-1))
        return terms.reshape(len(y), -1).sum(1)

    def epoch_loss(self, X, y, batch_size):
        """Average the rows' losses, in consecutive batches."""
        batches = [slice(start, start + batch_size) for start in range(0, len(y), batch_size)]
        return np.concatenate([self.losses(take(X, rows), y[rows]) for rows in batches]).mean()


def _cross_entropy(chances, truth):
    return -np.log(np.where(truth, chances, 1 - chances))


def is_indicator(result, y):
    return y.ndim > 1 and y[0].size == result[0].size


def take(X, rows):
    return {name: x[rows] for name, x in X.items()}


def graphs(graph):
    """Yield the graph and all its subgraphs."""
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute):
        if attribute.HasField("g"):
            yield from graphs(attribute.g)


def tensors(model):
    """Find the initializers and the values of Constant nodes, by name."""
    found = {}
    for graph in graphs(model.graph):
        found |= {tensor.name: tensor for tensor in graph.initializer}
        constants = (node for node in graph.node if node.op_type == "Constant")
        found |= {n.output[0]: n.attribute[0].t for n in constants if n.attribute[0].HasField("t")}
    return found


def with_tensors(model, arrays):
    """Copy the model, with other values for some of its tensors."""
    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    stored = tensors(copy)
    for name, array in arrays.items():
        stored[name].CopyFrom(numpy_helper.from_array(array, stored[name].name))
    return copy


def widened(model):
    """Copy the model, so that it computes in float32 with the same float16 values."""
    half, single = TensorProto.FLOAT16, TensorProto.FLOAT
    narrow = {name: tensor for name, tensor in tensors(model).items() if tensor.data_type == half}
    copy = with_tensors(
        model, {k: numpy_helper.to_array(t).astype("f4") for k, t in narrow.items()}
    )
    for graph in graphs(copy.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == half:
                value.type.tensor_type.elem_type = single
        for attribute in (each for node in graph.node for each in node.attribute):
            if attribute.name == "to" and attribute.i == half:
                attribute.i = single
    return copy
