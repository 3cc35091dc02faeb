"""Widen a classifier's last layer, and write its outputs again under their own names."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from onnxtrain.data.targets import Link
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Array, DType, Value, ops_behind
from onnxtrain.graph.io.editor import Editor, rename
from onnxtrain.graph.io.protos import copy_model, opsets_of, tensor_names
from onnxtrain.graph.schemas import to_element_type
from onnxtrain.graph.values import values_after
from onnxtrain.model.extension import Extension
from onnxtrain.model.onnx.dense import Dense
from onnxtrain.model.onnx.edits.head import ending_in
from onnxtrain.model.onnx.endings.labels import read_ending
from onnxtrain.model.onnx.endings.links import Ending
from onnxtrain.model.onnx.prepared import PreparedModel


def extend(
    model: PreparedModel, output: str | None, extension: Extension, softmax: bool
) -> onnx.ModelProto:
    """Return a copy of the model with more classes. Its weights and outputs keep their names.

    `softmax` tells whether the loss will make rivals of the classes, if a model has only two.
    """
    ending = model.ending(output, classifies=True)
    dense = None if ending.wrapped else Dense.behind(model, model.name_of(ending.scores, last=True))
    if dense is None or ending.class_axis not in (None, -1, ending.scores.rank - 1):
        raise _refusal("its scores do not come straight from a dense layer of floats")
    kernel, bias = dense.weights(model.arrays)
    link, normalizes = ending.link, bool(ending.normalizes)
    if kernel.shape[1] == 1:
        link, normalizes = "softmax" if softmax and link == "logistic" else link, True
    kernel, bias = extension.widen(kernel, bias, softmax and link != "clipped")

    before = copy_model(model.original)
    # The old weights step aside, and go once nothing reads them.
    old = {
        name: Editor(before).unique(f"{name}.old") for name in (dense.kernel, dense.bias) if name
    }
    for info in [info for info in before.graph.input if info.name in old]:
        before.graph.input.remove(info)
    rename(before.graph, old)
    before.ir_version = max(before.ir_version, 4)
    edit = Editor(copy_model(before), "head", reserved=old)
    rank = model.tensor(dense.features).rank
    scores = _layer(edit, dense, kernel, bias, rank)
    writer = _Writer(edit, scores, rank - 1, kernel.dtype, link, normalizes, extension.labels)

    changed = values_after([ending.scores], ops_behind(model.outputs.values()))
    results, names = [], {}
    for info in before.graph.output:
        results.append(info)
        if (value := model.tensor(info.name)) in changed:
            results[-1] = writer.output(info, value, ending)
            names[results[-1].name] = info.name
    if output is not None and output not in model.outputs:
        names[scores] = output
    proto = ending_in(results, edit.model, before)
    if tensor_names(proto.graph) & {*old.values(), *names.values()}:
        raise _refusal("something else reads the weights or the scores of its last layer")
    del proto.graph.output[:]  # onnx-ir has lost the type of a ZipMap's.
    proto.graph.output.extend(results)
    rename(proto.graph, names)
    return proto


def _refusal(why: str) -> UnsupportedModelError:
    return UnsupportedModelError(f"The model cannot be extended: {why}. Use head='replace'.")


def _layer(edit: Editor, dense: Dense, kernel: Array, bias: Array, rank: int) -> str:
    stored = kernel.T if dense.transposed else kernel
    edit.add_initializers([numpy_helper.from_array(stored, dense.kernel)])
    if dense.bias:
        edit.add_initializers([numpy_helper.from_array(bias, dense.bias)])
    weight, shift = dense.kernel, dense.bias or edit.constant(bias, "bias")
    x = edit.op("Cast", dense.features, to=to_element_type(kernel.dtype))
    if rank == 2:
        x = edit.op("Gemm", x, weight, shift, transB=int(dense.transposed))
    else:
        weight = edit.op("Transpose", weight, perm=[1, 0]) if dense.transposed else weight
        x = edit.op("MatMul", x, weight)
    if dense.node:  # `weights_to_train` may go by it.
        edit.graph.node[-1].name = dense.node
    return x if rank == 2 else edit.op("Add", x, shift)


@dataclass
class _Writer:
    """Makes from the new scores whatever an old output made from the old ones."""

    edit: Editor
    scores: str
    #: The last axis of the scores.
    axis: int
    dtype: DType
    link: Link
    normalizes: bool
    labels: Array

    def output(self, old: onnx.ValueInfoProto, value: Value, main: Ending) -> onnx.ValueInfoProto:
        edit, labels, own = self.edit, self.labels, read_ending(value)
        turned = any(op.kind == "Transpose" for op in ops_behind([value], stop={main.scores}))
        is_label = own.decision is not None
        if own.scores is not main.scores or turned or (is_label and not own.picks_the_best):
            raise _refusal(f"its output {old.name!r} is no plain label, probability or score")
        new = onnx.ValueInfoProto()
        new.CopyFrom(old)
        x = self.scores if own.link == "identity" else self.probabilities
        if not new.type.HasField("tensor_type"):
            new.name = self._zip(x, labels)
            return new
        tensor = new.type.tensor_type
        if is_label:
            keeps = len(value.shape or ()) > self.axis
            x = edit.op("ArgMax", self.scores, axis=self.axis, keepdims=int(keeps))
            if own.classes is not None:
                table = labels.astype(object if isinstance(labels[0], str) else np.int64)
                x = edit.op("Gather", edit.constant(table, "classes"), x)
            if tensor.elem_type == TensorProto.BOOL:
                tensor.elem_type = TensorProto.INT64
        else:
            if own.link != "identity" and own.probabilities is not value:
                softmax = self.link == "softmax"
                x = (
                    edit.op("LogSoftmax", self.scores, axis=self.axis)
                    if softmax
                    else edit.op("Log", x)
                )
            if tensor.HasField("shape"):
                del tensor.shape.dim[self.axis :]
                tensor.shape.dim.add(dim_value=len(labels))
        text = tensor.elem_type == TensorProto.STRING
        new.name = x if text else edit.op("Cast", x, to=tensor.elem_type)
        return new

    @cached_property
    def probabilities(self) -> str:
        edit, opset = self.edit, opsets_of(self.edit.model)[""]
        if self.link == "softmax":
            return edit.op("Softmax", self.scores, axis=self.axis)
        x = edit.op("Sigmoid", self.scores)
        if self.link == "clipped":
            if opset < 11:
                x = edit.op("Clip", self.scores, min=-1.0, max=1.0)
            else:
                x = edit.op("Clip", self.scores, self._number(-1), self._number(1))
            x = edit.op("Div", edit.op("Add", x, self._number(1)), self._number(2))
        if not self.normalizes:
            return x
        if opset < 13:
            total = edit.op("ReduceSum", x, axes=[self.axis])
        else:
            total = edit.op("ReduceSum", x, edit.constant(np.array([self.axis], np.int64), "axis"))
        # As in scikit-learn, classes that all have no chance get an equal one.
        none = edit.op("Not", edit.op("Cast", total, to=TensorProto.BOOL))
        none = edit.op("Cast", none, to=to_element_type(self.dtype))
        spare = edit.op("Mul", none, self._number(len(self.labels)))
        return edit.op("Div", edit.op("Add", x, none), edit.op("Add", total, spare))

    def _number(self, number: float) -> str:
        return self.edit.constant(np.array(number, self.dtype), "number")

    def _zip(self, x: str, labels: Array) -> str:
        kind = "classlabels_strings" if isinstance(labels[0], str) else "classlabels_int64s"
        x = self.edit.op("Cast", x, to=TensorProto.FLOAT)
        zipped = self.edit.op("ZipMap", x, **{kind: labels.tolist()})
        self.edit.graph.node[-1].domain = "ai.onnx.ml"
        return zipped
