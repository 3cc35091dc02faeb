"""Each fused operator's formula against onnxruntime's kernel, and the slopes of that kernel."""

import numpy as np
import onnxruntime
import pytest

from onnxtrain.graph import Builder, ops_behind, trace
from onnxtrain.graph.importer.domains import FUSED
from onnxtrain.graph.importer.trace import read_model
from onnxtrain.graph.rows import track_rows
from tests.backward.checking import differentiate
from tests.deployed.fused_cases import CASES, RUNTIME, SIZES
from tests.support import normal

STEP = 1e-3
SYMBOLIC = {name: name for name in SIZES}
VARYING = {"B": "(2|3)", "S": "(5|7)", "P": "(3|4)", "T": "(8|11)", "L": "(6|9)", "D": "(4|6)"}


def kernel_of(model):
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(
        model.SerializeToString(), options, providers=["CPUExecutionProvider"]
    )
    return lambda feeds: session.run(None, feeds)


def traced(case, sizes):
    g, feeds, model = Builder(), case.feeds(), case.model()
    inputs = {k: g.input(k, feeds[k].dtype, dims) for k, dims in case.dims(sizes).items()}
    tensors = trace(g, read_model(model), inputs)
    return inputs, [tensors[output.name] for output in model.graph.output]


@pytest.mark.parametrize(
    "sizes",
    [
        pytest.param(SIZES, id="static"),
        pytest.param(SYMBOLIC, id="symbolic", marks=pytest.mark.slow),
        pytest.param(VARYING, id="varying", marks=pytest.mark.slow),
    ],
)
@pytest.mark.parametrize("case", CASES, ids=str)
def test_values_and_gradients_are_the_kernels(case, sizes):
    if case.since > RUNTIME:
        pytest.skip("needs a later onnxruntime")
    model, feeds = case.model(), case.feeds()
    kernel = kernel_of(model)
    expected = kernel(feeds)
    seeds = [normal(*y.shape, seed=9) for y in expected]
    outputs, found = differentiate(model, feeds, seeds, symbolic=case.dims(sizes), dtype=np.float32)
    for actual, wanted in zip(outputs, expected, strict=True):
        assert (actual.shape, actual.dtype) == (wanted.shape, wanted.dtype)
        np.testing.assert_allclose(actual, wanted, rtol=1e-5, atol=1e-5)

    def objective(name, moved):
        results = zip(kernel(feeds | {name: moved}), seeds, strict=True)
        return sum((y.astype(np.float64) * seed).sum() for y, seed in results)

    for name, gradient in found.items():
        assert gradient.shape == feeds[name].shape
        direction = normal(*gradient.shape, seed=20)
        ahead, behind = (objective(name, feeds[name] + h * direction) for h in (STEP, -STEP))
        terms = (gradient * direction).ravel()
        margin = 2e-3 * (1 + np.linalg.norm(terms))
        assert abs(terms.sum() - (ahead - behind) / (2 * STEP)) < margin, f"gradient of {name}"


def test_every_lowering_has_a_case():
    lowered = {kind.removeprefix("com.microsoft::") for kind in FUSED if "nchwc" not in kind}
    assert lowered == {case.op_type for case in CASES}


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if "S" in str(case.inputs)], ids=str)
def test_the_result_keeps_the_symbols_of_the_inputs(case):
    _, outputs = traced(case, SYMBOLIC)
    assert not any("::" in op.kind for op in ops_behind(outputs))
    if "Conv" not in case.op_type:
        assert all(isinstance(dim, int) or dim in SIZES for dim in outputs[0].dims)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if "B" in str(case.inputs)], ids=str)
def test_rows_mix_only_where_the_kernel_reads_across_them(case):
    axes = {k: dims.index("B") for k, dims in case.dims(SYMBOLIC).items() if "B" in dims}

    def for_rows(n):
        inputs, outputs = traced(case, SIZES | {"B": n, "D": 2 * n})
        return {inputs[name]: axis for name, axis in axes.items()}, outputs

    rows = track_rows(for_rows)
    if "bounds" in case.inputs or case.node.endswith("cos, sin, at)"):
        assert rows.mixing(rows.outputs[0])
    else:
        assert rows.mixing(rows.outputs[0]) is None
        assert rows.axis(rows.outputs[0]).axis == 0
