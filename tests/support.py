"""Helpers that several test modules share."""

import importlib.util
import os

import numpy as np
import onnx
import onnxruntime
import pytest

#: The modules that each optional extra installs.
EXTRAS = {
    "jit": ["llvmlite"],
    "cli": ["openpyxl", "pyarrow"],
    "dask": ["dask", "distributed"],
    "plot": ["matplotlib"],
    "pyop": ["onnxruntime_extensions"],
    "torch": ["torch", "onnxscript"],
}


def require_extra(extra):
    """Skip the test if an extra is not installed, or fail it under ONNXTRAIN_REQUIRE_EXTRAS=1.

    Nothing is imported, so an extra that is installed but broken causes no skip.
    """
    if not all(map(importlib.util.find_spec, EXTRAS[extra])):
        required = os.environ.get("ONNXTRAIN_REQUIRE_EXTRAS") == "1"
        (pytest.fail if required else pytest.skip)(f"needs onnxtrain[{extra}]")


def parse(text, opset=21, ir_version=None, **weights):
    """A model from ONNX's text format, with `weights` as its initializers."""
    versions = [onnx.helper.make_opsetid("", opset)]
    ir_version = ir_version or max(4, onnx.helper.find_min_ir_version_for(versions))
    ml = ', "ai.onnx.ml": 1' if "ai.onnx.ml" in text else ""
    header = (
        ""
        if text.lstrip().startswith("<")
        else f'<ir_version: {ir_version}, opset_import: ["": {opset}{ml}]>'
    )
    model = onnx.parser.parse_model(header + text)
    for name, array in weights.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def run(model, *inputs, **named):
    """The outputs of a model on plain onnxruntime."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    options.log_severity_level = 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    names = [value.name for value in session.get_inputs()]
    return session.run(None, dict(zip(names, inputs, strict=False)) | named)


def normal(*shape, seed=0, dtype=np.float32):
    return np.asarray(np.random.default_rng([seed, *shape]).normal(size=shape), dtype)
