"""Compare a traced and exported model with the original, on plain onnxruntime."""

import numpy as np

from onnxtrain.graph import Builder, to_model, trace
from onnxtrain.graph.importer.trace import declared_inputs, read_model
from tests.support import run

#: What tracing is told about each input: its shape, its rank only, or its content.
MODES = ("static", "symbolic", "constant")


def assert_traces_faithfully(model, feeds, mode, expected=None):
    """Assert that the results are the original's, and that the inferred shapes are true."""
    expected = run(model, **feeds) if expected is None else expected
    g, source = Builder(), read_model(model)
    inputs, constants = declared_inputs(g, source), {}
    for name, array in feeds.items():
        if inputs[name].container is not None:
            continue
        if mode == "constant":
            del inputs[name]
            constants[name] = g.constant(array)
        else:
            shape = array.shape if mode == "static" else [None] * array.ndim
            inputs[name] = g.input(name, array.dtype, shape)
    tensors = trace(g, source, inputs | constants)
    outputs = {f"result{i}": tensors[y.name] for i, y in enumerate(model.graph.output)}
    actual = run(to_model(g, inputs, outputs), **{name: feeds[name] for name in inputs})
    _assert_same(actual, expected)
    sizes = {}
    arrays = [*(feeds[name] for name in inputs), *expected]
    for value, array in zip([*inputs.values(), *outputs.values()], arrays, strict=True):
        if value.shape is not None:
            for dim, size in zip(value.shape, array.shape, strict=True):
                assert size == (dim if isinstance(dim, int) else sizes.setdefault(dim, size))


def _assert_same(actual, expected):
    if isinstance(expected, list):
        for pair in zip(actual, expected, strict=True):
            _assert_same(*pair)
    elif isinstance(expected, np.ndarray) and expected.dtype.kind == "f":
        rtol, atol = (1e-2, 1e-3) if expected.itemsize == 2 else (1e-4, 1e-5)
        np.testing.assert_allclose(actual, expected, rtol, atol, strict=True)
    else:
        np.testing.assert_array_equal(actual, expected, strict=True)
