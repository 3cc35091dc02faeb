"""Trace the ONNX project's own node tests, at each opset where their operator changed."""

import numpy as np
import onnx
import pytest

from onnxtrain.graph.importer.opsets import OLDEST_OPSET
from onnxtrain.runtime.ort.session import NATIVE_ERRORS
from tests.graph.comparing import MODES, assert_traces_faithfully
from tests.support import run

NEWEST_OPSET, NEWEST_IR = 28, 13
RANDOM = ("test_bernoulli", "test_training_dropout")
# onnxruntime has no kernel for it, and expands its definition only when all sizes are known.
STATIC_ONLY = "test_causal_conv_with_state"
# How many variants run with onnx 1.24 and onnxruntime 1.32. Later versions add many, and drop few.
N_VARIANTS = 3801


def variants(model):
    model.ir_version = min(model.ir_version, NEWEST_IR)
    default = next((opset for opset in model.opset_import if not opset.domain), None)
    if default is None:
        yield model
        return
    versions = {min(max(default.version, OLDEST_OPSET), NEWEST_OPSET)}
    if len(model.graph.node) == 1:
        kind = model.graph.node[0].op_type
        versions |= {
            max(onnx.defs.get_schema(kind, version).since_version, OLDEST_OPSET)
            for version in range(OLDEST_OPSET, NEWEST_OPSET)
            if onnx.defs.has(kind, version)
        }
    for default.version in sorted(versions):
        yield model


def as_feed(data):
    if isinstance(data, onnx.TensorProto):
        return onnx.numpy_helper.to_array(data)
    return np.asarray(data) if isinstance(data, np.generic) else data


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
def test_every_case_that_onnxruntime_runs_is_traced_faithfully():
    from onnx.backend.test.case.node import collect_testcases

    failures, count = [], 0
    for case in collect_testcases(None):
        if case.name.startswith(RANDOM):
            continue
        names = [value.name for value in case.model.graph.input]
        feeds = dict(zip(names, map(as_feed, case.data_sets[0][0]), strict=False))
        for model in variants(onnx.load_from_string(case.model.SerializeToString())):
            try:
                expected = run(model, **feeds)
            except (*NATIVE_ERRORS, ValueError, TypeError):
                continue
            count += 1
            for mode in ["static"] if case.name.startswith(STATIC_ONLY) else MODES:
                try:
                    assert_traces_faithfully(model, feeds, mode, expected)
                except Exception as error:
                    opsets = [opset.version for opset in model.opset_import]
                    failures.append(f"{case.name} {opsets} {mode}: {error!r:.200}")
    assert not failures, "\n".join(failures)
    assert count >= 0.99 * N_VARIANTS
