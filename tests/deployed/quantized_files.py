"""A tiny network, in each form that onnxruntime's quantizers write."""

import copy
import functools
import logging
import tempfile
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.deployed.quantized_cases import CASES, run_kernels
from tests.support import normal, parse

X = normal(96, 1, 6, 6)
Y = np.argmax(X.reshape(96, 3, 12).sum(axis=2), axis=1)


def network(rows="N", ending="Identity"):
    """A CNN whose last layer is a Gemm, with a float normalization in its middle."""
    return parse(
        f"""g (float[{rows},1,6,6] x) => (float[{rows},3] y) {{
            c = Conv<pads=[1,1,1,1]>(x, filters, shifts) r = Relu(c)
            p = MaxPool<kernel_shape=[2,2], strides=[2,2]>(r) f = Flatten(p)
            m = MatMul(f, dense) a = Add(m, offsets) n = LayerNormalization(a, gamma, beta)
            scores = Gemm<transB=1>(n, last, bias) y = {ending}(scores) }}""",
        opset=17,
        filters=normal(4, 1, 3, 3) / 3, shifts=normal(4) / 9, dense=normal(36, 16) / 6,
        offsets=normal(16) / 4, gamma=1 + normal(16, seed=1) / 9, beta=normal(16, seed=2) / 9,
        last=normal(3, 16) / 2, bias=normal(3) / 9,
    )  # fmt: skip


class Reader:
    """The calibration data, as onnxruntime asks for it."""

    def __init__(self, batches):
        self.batches = iter(batches)

    def get_next(self):
        return next(({"x": x} for x in self.batches), None)


def _static(form, **options):
    def write(tools, model, path):
        run_kernels(CASES["QLinearMatMul"].model, CASES["QLinearMatMul"].x)  # It may skip the test.
        rows = model.graph.input[0].type.tensor_type.shape.dim[0].dim_value or len(X)
        reader = Reader(np.split(X, len(X) // rows))
        onnx.save(model, source := path.with_name("float.onnx"))
        tools.quantize_static(
            source, path, reader, getattr(tools.QuantFormat, form), reduce_range=True,
            activation_type=tools.QuantType.QUInt8,
            op_types_to_quantize=["Conv", "Relu", "MaxPool", "MatMul", "Add", "Gemm", "Softmax"],
            **options,
        )  # fmt: skip

    return write


def _dynamic(tools, model, path):
    tools.quantize_dynamic(model, path, weight_type=tools.QuantType.QUInt8, reduce_range=True)


def _dynamic_and_optimized(tools, model, path):
    _dynamic(tools, model, path)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(path)
    onnxruntime.InferenceSession(path.read_bytes(), options)


def _as_products(model):
    """The quantizers of 4 bits take only MatMul."""
    gemm = next(node for node in model.graph.node if node.op_type == "Gemm")
    last = next(x for x in model.graph.initializer if x.name == "last")
    last.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(last).T, "last"))
    place = list(model.graph.node).index(gemm)
    gemm.CopyFrom(onnx.helper.make_node("Add", ["product", "bias"], ["scores"]))
    model.graph.node.insert(place, onnx.helper.make_node("MatMul", ["n", "last"], ["product"]))
    return model


def _nbits(tools, model, path):
    module = pytest.importorskip("onnxruntime.quantization.matmul_nbits_quantizer")
    quantizer = module.MatMulNBitsQuantizer(_as_products(model), block_size=16)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


def _bnb4(tools, model, path):
    name = "onnxruntime.quantization.matmul_bnb4_quantizer"
    module = pytest.importorskip(name, exc_type=ImportError)
    quantizer = module.MatMulBnb4Quantizer(_as_products(model), 1, 16)
    quantizer.process()
    quantizer.model.save_model_to_file(str(path))


FORMS = {
    "QDQ": _static("QDQ"),
    "QDQ by channel": _static("QDQ", per_channel=True),
    "QOperator": _static("QOperator"),
    "QOperator by channel": _static("QOperator", per_channel=True),
    "dynamic": _dynamic,
    "dynamic and optimized": _dynamic_and_optimized,
    "MatMulNBits": _nbits,
    "bnb4": _bnb4,
}


@functools.cache
def quantized(form, rows="N", ending="Identity"):
    """Callers share the result, and must not change it."""
    return quantize(form, network(rows, ending))


def quantize(form, model):
    tools = pytest.importorskip("onnxruntime.quantization", exc_type=ImportError)
    logging.disable(logging.WARNING)
    try:
        with tempfile.TemporaryDirectory() as folder:
            FORMS[form](tools, copy.deepcopy(model), path := Path(folder, "model.onnx"))
            return onnx.load(path)
    finally:
        logging.disable(logging.NOTSET)
