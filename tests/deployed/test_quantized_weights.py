"""The float copies through which stored codes train."""

import numpy as np
import pytest
from onnx import numpy_helper

from onnxtrain.backward import gradients
from onnxtrain.graph import Builder, to_model
from onnxtrain.graph.importer.model import ImportedModel
from onnxtrain.model.quantized import quantized_weights, untrainable_weights
from onnxtrain.model.roles import find_roles
from onnxtrain.model.unnamed import UnnamedTensors
from tests.deployed.quantized_cases import CASES, codes, floats, model_of, run_kernels, scales
from tests.support import normal, run

TIED = floats(
    """few = Slice(x, first, fifth, last) ids = ArgMax<axis=1, keepdims=0>(few)
    flat = Reshape(w, rows) e = ms.GatherBlockQuantized<bits=4, block_size=16>(flat, ids, s)
    h = Add(e, x) y = ms.MatMulNBits<K=32, N=5, bits=4, block_size=16>(h, w, s)""",
    (3, 32), w=codes(5, 2, 8), s=scales(5, 2, size=0.05), rows=[5, 16],
    first=[0], fifth=[5], last=[1],
)  # fmt: skip
NAMES = [
    "stored codes", "stored filters", "MatMulInteger", "ConvInteger", "MatMulIntegerToFloat",
    "DynamicQuantizeMatMul", "QLinearMatMul", "QLinearConv", "QGemm", "QGemm to floats",
    "GatherBlockQuantized with zero points", "QAttention", "QEmbedLayerNormalization",
    "DynamicQuantizeLSTM", "stored blocks of 4 bits",
    *(name for name in CASES if "MatMulNBits" in name),
]  # fmt: skip
cases = pytest.mark.parametrize("case", [*map(CASES.get, NAMES), TIED], ids=[*NAMES, "tied"])


def opened(case):
    """The model, its weights, and a builder with an input for x and for each float copy."""
    run_kernels(case.model, case.x)
    model, g = ImportedModel(case.model), Builder()
    weights = quantized_weights(model)
    copies = {name: g.input(name, np.float32, weight.shape) for name, weight in weights.items()}
    given = {name: weights[name].codes(g, w) for name, w in copies.items()}
    x = {"x": g.input("x", np.float32, case.shape)}
    return model, weights, g, x | copies, x | given


@cases
def test_floats_encode_to_the_stored_codes(case):
    stored = {x.name: numpy_helper.to_array(x) for x in case.model.graph.initializer}
    weights = quantized_weights(ImportedModel(case.model))
    assert "w" in weights
    for name, weight in weights.items():
        assert (weight.floats().dtype, weight.floats().shape) == (np.float32, weight.shape)
        np.testing.assert_array_equal(weight.encode(weight.floats()), stored[name], strict=True)


@cases
def test_training_computes_what_the_file_will_and_its_gradient_predicts_the_change(case):
    model, weights, g, inputs, given = opened(case)
    y = model.trace(g, given)["y"]
    dy = normal(*y.shape)
    found = gradients(g, [y], [g.constant(dy)], [inputs[name] for name in weights])
    step = to_model(g, inputs, {"y": y} | {f"d{i}": dw for i, dw in enumerate(found)})
    start = {name: weight.floats() for name, weight in weights.items()}
    before, *slopes = run_kernels(step, case.x, **start)
    for (name, weight), slope in zip(weights.items(), slopes, strict=True):
        # A bias must go far enough to move a rounded result.
        size = 0.5 if weight.stored.dtype == np.int32 else 0.05 * np.abs(start[name]).max()
        size += np.abs(weight.scale).max()
        encoded = weight.encode(start[name] + size * np.sign(slope))
        edited = model.with_tensors({name: encoded}).whole()
        moved = quantized_weights(ImportedModel(edited))[name].floats()
        (after,) = run_kernels(edited, case.x)
        asked = start | {name: start[name] + size * np.sign(slope)}
        np.testing.assert_allclose(run_kernels(step, case.x, **asked)[0], after, atol=1e-4)
        predicted, change = np.sum(slope * (moved - start[name])), np.sum(dy * (after - before))
        assert predicted > 0
        assert change == pytest.approx(float(predicted), rel=0.25)


@cases
def test_a_copy_is_a_kernel_or_a_bias_and_scales_stay_settings(case):
    model, weights, g, inputs, given = opened(case)
    others = {name: g.input(name, x.dtype, x.shape) for name, x in model.arrays.items()}
    y = model.trace(g, given | others, hook=UnnamedTensors(g, model.model))["y"]
    arrays = model.arrays | {name: weight.floats() for name, weight in weights.items()}
    roles = find_roles(y, others | {name: inputs[name] for name in weights}, arrays)
    trained = {name: role.kind for name, role in roles.items() if not role.reason}
    assert trained.pop("w") == "kernel"
    assert trained.pop("b", None) == ("bias" if "b" in arrays else None)
    assert trained.keys() == weights.keys() - {"w", "b"}
    assert not any(role.missed for role in roles.values())


@pytest.mark.parametrize(
    ("stored", "limits"),
    [(np.int8([[-64, 20]]), [-64, 64]), (np.int8([[3, 127]]), [-127, 127]),
     (np.uint8([[0, 127]]), [0, 127]), (np.uint8([[0, 255]]), [0, 255])],
)  # fmt: skip
def test_codes_keep_to_the_range_that_the_quantizer_used(stored, limits):
    model = model_of("d = DequantizeLinear(w, s) y = MatMul(x, d)", (1, 1), w=stored, s=scales())
    weight = quantized_weights(ImportedModel(model))["w"]
    assert weight.encode(np.float32([[-9, 9]])).tolist() == [limits]


def test_a_block_whose_scale_is_zero_keeps_its_codes():
    case = floats(TIED.nodes, TIED.shape, **TIED.stored | {"s": np.float32(np.eye(5, 2))})
    _, weights, g, inputs, given = opened(case)
    (found,) = run(to_model(g, {"w": inputs["w"]}, {"y": given["w"]}), weights["w"].floats())
    np.testing.assert_array_equal(found, TIED.stored["w"])


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (CASES["MatMulBnb4 of NF4"].model, "not evenly spaced"),
        (CASES["GatherBlockQuantized of int4"].model, "stored as int4"),
        (model_of("y = DequantizeLinear(w, x)", (), w=codes(2, 2)), "computed at run time"),
        (
            model_of("y = DequantizeLinear(w, s)", (), w=np.int32([2**28 + 1]), s=scales()),
            "more digits",
        ),
    ],
    ids=["bnb4", "int4", "a computed scale", "a huge bias"],
)
def test_what_cannot_train_has_a_reason(model, reason):
    assert not quantized_weights(ImportedModel(model))
    assert reason in untrainable_weights(ImportedModel(model))["w"]
