"""Quantized operators: their formulas against the kernels, and their straight-through gradients."""

import re

import numpy as np
import onnx
import onnxruntime
import pytest

from onnxtrain.backward import gradients
from onnxtrain.backward.registry import RULES
from onnxtrain.backward.rules import quantized
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Builder, ops_behind, to_model, trace
from onnxtrain.graph.importer.domains.quantized import FORMULAS, build_formula
from onnxtrain.graph.importer.domains.quantized.codes import unrounded
from onnxtrain.graph.importer.trace import read_model
from onnxtrain.graph.schemas import make_kind
from tests.deployed.quantized_cases import CASES, RANGES, model_of, run_kernels, weights
from tests.support import normal, require_extra, run

cases = pytest.mark.parametrize("case", CASES.values(), ids=CASES)


def traced(model, shape, hook=None):
    g = Builder()
    x = g.input("x", np.float32, shape)
    return g, x, trace(g, read_model(model), {"x": x}, hook=hook and hook(g))["y"]


def formulas(g):
    def hook(node, inputs, attributes):
        if (kind := make_kind(node.domain, node.op_type)) in FORMULAS:
            results = build_formula(g, kind, inputs, attributes)
            return [g.cast(results[0], np.int32)] if kind.endswith("Integer") else results

    return hook


def without_rounding(g):
    """Build the formulas on codes that are floats, and so keep their fractions."""

    def hook(node, inputs, attributes):
        kind = make_kind(node.domain, node.op_type)
        if kind == "DynamicQuantizeLinear":
            return inputs[0], g.constant(1, np.float32), g.constant(0, np.uint8)
        if kind.endswith("DynamicQuantizeMatMul"):
            x, w, scale, zero, bias = inputs
            return [x @ g.DequantizeLinear(w, scale, zero) + bias]
        if kind not in FORMULAS:
            if any(x.dtype == np.float32 for x in inputs):
                inputs[:] = [g.cast(x, "f") if x.dtype == np.uint8 else x for x in inputs]
            return None
        y, *others = build_formula(g, kind, inputs, attributes)
        if op := y.made_by("QuantizeLinear"):
            y = unrounded(g, *op.inputs, axis=op["axis"], block_size=op["block_size"])
        return [y, *others]

    return hook


def gradient(model, x, dy, shape=None):
    g, given, y = traced(model, shape or x.shape)
    seed = g.input("dy", np.float32, y.shape)
    (dx,) = gradients(g, [y], [seed], [given])
    return run(to_model(g, {"x": given, "dy": seed}, {"dx": dx}), x, dy)[0]


@pytest.mark.parametrize("kind", sorted(kind for kind, rule in RULES.items() if rule.quantized))
def test_every_operator_has_a_case(kind):
    name = kind.replace("com.microsoft::", "ms.")
    assert any(re.search(rf"= {name}\b", case.nodes) for case in CASES.values())


@cases
def test_the_formula_matches_the_kernel(case):
    (expected,) = run_kernels(case.model, case.x)
    g, x, y = traced(case.model, case.shape, formulas)
    (found,) = run_kernels(to_model(g, {"x": x}, {"y": y}), case.x)
    np.testing.assert_allclose(found, expected, atol=case.tolerance)
    assert np.ptp(expected) > 4 * case.tolerance


@cases
def test_a_node_stays_its_kernel_and_knows_its_shape(case):
    (expected,) = run_kernels(case.model, case.x)
    g, x, y = traced(case.model, case.shape)
    kinds = {make_kind(node.domain, node.op_type) for node in case.model.graph.node}
    assert {op.kind for op in ops_behind([y])} == kinds
    assert (y.dtype, y.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(run_kernels(to_model(g, {"x": x}, {"y": y}), case.x)[0], expected)


@cases
@pytest.mark.parametrize("symbolic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_gradient_is_that_of_the_unrounded_function(case, symbolic):
    dy = normal(*run_kernels(case.model, case.x)[0].shape, seed=1)
    shape = ("rows", *case.shape[1:]) if symbolic else None
    found = gradient(case.model, case.x, dy, shape)
    g, x, y = traced(case.model, case.shape, without_rounding)
    direction, step = normal(*case.shape, seed=2), 2e-3
    smooth = to_model(g, {"x": x}, {"y": y})
    ahead, behind = (run_kernels(smooth, case.x + h * direction)[0] for h in (step, -step))
    expected = np.sum(dy * (ahead - behind)) / (2 * step)
    # Where the function is not linear, the gradient is taken at the rounded numbers.
    curved = re.search("Sigmoid|Softmax|Attention|q, s, z, q", case.nodes)
    size = float(np.linalg.norm(found * direction))
    assert np.sum(found * direction) == pytest.approx(
        expected, abs=size * (0.03 if curved else 3e-3)
    )


@pytest.mark.slow
def test_a_range_that_clips_stops_the_gradient_as_in_pytorch():
    require_extra("torch")
    import torch

    nodes = "q = QuantizeLinear(x, s, z) y = DequantizeLinear(q, s, z)"
    model = model_of(nodes, (500,), s=np.float32(0.01), z=np.int8(-20))
    x, dy = torch.tensor(normal(500), requires_grad=True), normal(500, seed=1)
    torch.fake_quantize_per_tensor_affine(x, 0.01, -20, -128, 127).backward(torch.tensor(dy))
    assert 50 < (x.grad == 0).sum() < 450
    np.testing.assert_allclose(gradient(model, normal(500), dy), x.grad, rtol=1e-5)


@pytest.mark.parametrize(
    "product",
    [
        "r = QLinearMatMul(q, s, z, w, k, n, t, u)",
        """a = DequantizeLinear(q, s, z) b = DequantizeLinear(w, k, n) p = MatMul(a, b)
        r = QuantizeLinear(p, t, u)""",
    ],
    ids=["QOperator", "QDQ"],
)
def test_a_product_has_no_gradient_at_the_ends_of_its_range(product):
    run_kernels(CASES["QLinearMatMul"].model, CASES["QLinearMatMul"].x)  # Both forms run on it.
    nodes = f"q = QuantizeLinear(x, s, z) {product} y = DequantizeLinear(r, t, u)"
    w, narrow = weights(6, 4), {"t": np.float32(0.004), "u": np.uint8(0)}
    model = model_of(nodes, (20, 6), w=w, k=np.float32(0.01), n=np.int8(0), **RANGES | narrow)
    x, dy = np.clip(normal(20, 6), -3, 3), normal(20, 4)
    result = np.round(run_kernels(model, x)[0] / 0.004)
    assert {0, 255} < {*result.flat}
    expected = (dy * (result > 0) * (result < 255)) @ w.T * 0.01
    np.testing.assert_allclose(gradient(model, x, dy), expected, atol=1e-5)


def test_a_wide_layer_is_dequantized_in_parts(monkeypatch):
    case = CASES["MatMulNBits with a bias and a short block"]
    dy = normal(*run_kernels(case.model, case.x)[0].shape)
    whole = gradient(case.model, case.x, dy)
    monkeypatch.setattr(quantized, "_MOST_WEIGHTS", 2 * 5 * 16)
    np.testing.assert_allclose(gradient(case.model, case.x, dy), whole, atol=1e-6)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        (
            "q = QuantizeLinear(x, s, z) i = Cast<to=7>(q) y = Gather(table, i)",
            "Gather node .*: it needs whole numbers",
        ),
        (
            """y = ms.MatMulNBits<K=16, N=1, block_size=16>(x, packed, table, "", order)""",
            "MatMulNBits node .*: .* its input g_idx",
        ),
        (
            "y = ms.MatMulNBits<K=16, N=1, block_size=16, novel=1>(x, packed, table)",
            "its attribute novel",
        ),
        (
            """q = QuantizeLinear(x, s, z) r = ms.NhwcMaxPool<novel=1>(q)
            y = DequantizeLinear(r, s, z)""",
            "its attribute novel",
        ),
        (
            "q = QuantizeLinear<output_dtype=17>(x, s) y = DequantizeLinear(q, s)",
            "QuantizeLinear node .*: it rounds to float8",
        ),
    ],
    ids=["an index", "an input", "an attribute", "a window's attribute", "float8"],
)
def test_what_is_not_handled_is_refused_by_name(nodes, message):
    stored = {"table": normal(1), "packed": np.zeros((1, 1, 8), "B"), "order": np.zeros(16, "i")}
    g, x, y = traced(model_of(nodes, (1, 2, 2, 16), **RANGES, **stored), (1, 2, 2, 16))
    with pytest.raises(UnsupportedModelError, match=message):
        gradients(g, [y], [g.input("dy", np.float32, y.shape)], [x])


@pytest.mark.parametrize(
    "name", ["stored filters", "QLinearConv", "MatMulInteger", "MatMulNBits", "MatMulBnb4 of FP4"]
)
def test_the_backward_pass_dequantizes_only_once_it_has_its_gradient(name, tmp_path):
    """Else onnxruntime would fold the floats into the session, or keep the forward pass's."""
    case = CASES[name]
    g, x, y = traced(case.model, case.shape)
    dy = g.like(y)
    model = to_model(g, {"x": x, "dy": dy}, {"dx": gradients(g, [y], [dy], [x])[0]})
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_EXTENDED
    options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
    onnxruntime.InferenceSession(model.SerializeToString(), options)
    graph = onnx.load(options.optimized_model_filepath).graph
    waiting = {"dy"}
    for node in graph.node:
        waiting.update(node.output if waiting.intersection(node.input) else ())
    products = [
        n for n in graph.node if n.output[0] in waiting and re.search("Conv|Gemm|MatMul", n.op_type)
    ]
    assert products[0].input[1] in waiting
