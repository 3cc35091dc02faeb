"""Image operators have many attributes, on which onnxruntime, ONNX's evaluator and the
specification do not always agree. What counts is what onnxruntime computes, so it is the oracle.
"""

import itertools

import numpy as np
import pytest

from onnxtrain.errors import UnsupportedModelError
from tests.backward.checking import Case, differentiate, within
from tests.support import normal, run

X = {"x": (2, 4, 7, 6)}
PADDINGS = [
    "pads=[1, 0, 2, 1]",
    *(f'auto_pad="{m}"' for m in ("SAME_UPPER", "SAME_LOWER", "VALID")),
]
STRIDES = ["strides=[1, 1]", "strides=[3, 2]", "strides=[2, 4]"]
LAYOUTS = [
    *(f"{padding}, {strides}" for padding, strides in itertools.product(PADDINGS, STRIDES)),
    *(f"pads=[1, 1, 2, 0], dilations=[2, 3], {strides}" for strides in STRIDES),
]
COORDINATES = [
    "half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners", "asymmetric",
]  # fmt: skip
INTERPOLATIONS = [
    *(f'nearest_mode="{mode}"' for mode in ("round_prefer_floor", "floor", "ceil")),
    'mode="linear"',
    'mode="cubic", cubic_coeff_a=-0.5',
    'mode="linear", antialias=1',
    'mode="cubic", antialias=1',
]


def resize(attributes, scales, **constants):
    constants["scales"] = np.array([1, 1, *scales], np.float32)
    roi = "roi" if "roi" in constants else '""'
    return Case(f"y = Resize<{attributes}>(x, {roi}, scales)", X, constants=constants)


#: Each is linear in each of its inputs.
LINEAR = [
    *(
        Case(f"y = {op}<{layout}, group={group}>(x, w)", X | {"w": (4, 4 // group, 3, 2)})
        for op in ("Conv", "ConvTranspose")
        for layout, group in zip(LAYOUTS, itertools.cycle([1, 1, 2, 4, 1]))
    ),
    Case("y = Conv<pads=[3, 0, 0, 4]>(x, w)", X | {"w": (2, 4, 2, 2)}),
    Case(
        "y = Conv<pads=[1, 0, 2, 1], strides=[1, 2]>(x, w)",
        {"x": (2, 16, 3, 4), "w": (3, 16, 3, 2)},
    ),
    Case("y = Conv(x, w)", {"x": (2, 16, 3, 2), "w": (3, 16, 1, 1)}),
    Case("y = ConvTranspose<strides=[2]>(x, w)", {"x": (2, 3, 4), "w": (3, 16, 3)}),
    Case("y = Conv<strides=[2, 2]>(x, w)", X | {"w": (8, 4, 1, 1)}),
    Case("y = Conv<pads=[1, 0, 1, 0], group=2>(x, w)", {"x": (1, 8, 3, 2), "w": (16, 4, 3, 1)}),
    *(
        Case(f"y = ConvTranspose<strides=[3, 2], {extra}>(x, w)", X | {"w": (4, 2, 3, 3)})
        for extra in (
            "output_padding=[2, 1]",
            "output_shape=[20, 10]",
            "output_shape=[22, 14]",
            "output_shape=[21, 12], output_padding=[1, 1]",
            'output_shape=[20, 10], auto_pad="SAME_UPPER"',
        )
    ),
    *(
        Case(
            f"y = AveragePool<kernel_shape=[3, 2], {layout}, {extra}>(x)", {"x": (1, 16, 7, 6)}, 22
        )
        for layout in LAYOUTS
        for extra in ("count_include_pad=0", "count_include_pad=1, ceil_mode=1")
    ),
    *(
        resize(f'{interpolation}, coordinate_transformation_mode="{coordinates}"', scales)
        for interpolation, coordinates in itertools.product(INTERPOLATIONS, COORDINATES)
        for scales in ([2, 3], [0.6, 1.1])
    ),
    # Strides so long that SAME would call for negative padding.
    *(
        Case(f'y = {op}<kernel_shape=[1, 2], strides=[4, 6], auto_pad="{mode}">{reads}', inputs)
        for op, reads, inputs in [
            ("Conv", "(x, w)", X | {"w": (4, 4, 1, 2)}),
            ("ConvTranspose", "(x, w)", X | {"w": (4, 4, 1, 2)}),
            ("AveragePool", "(x)", X),
        ]
        for mode in ("SAME_UPPER", "SAME_LOWER")
    ),
    Case(
        'y = Conv<strides=[4, 6], auto_pad="SAME_UPPER">(x, w)',
        {"x": (1, 16, 7, 6)},
        constants={"w": normal(16, 16, 1, 2, dtype=np.float64) / 4},
    ),
    # The last window would begin in the padding.
    Case(
        "y = AveragePool<kernel_shape=[2], strides=[2], pads=[1, 1], ceil_mode=1>(x)",
        {"x": (1, 2, 5)},
        22,
    ),
    resize('mode="linear"', [1.1, 1.1]),
    resize('mode="linear", coordinate_transformation_mode="pytorch_half_pixel"', [0.2, 1]),
    *(
        resize(
            f'mode="{mode}", coordinate_transformation_mode="tf_crop_and_resize", '
            "extrapolation_value=3.0",
            scales,
            roi=np.array([0, 0, 0.3, -0.2, 1, 1, 1.2, 0.7], np.float32),
        )
        for mode in ("nearest", "linear")
        for scales in ([1.5, 0.7], [1, 2], [1, 1])
    ),
    Case("y = Upsample<scales=[1.0, 1.0, 2.0, 1.5]>(x)", X, 7),
    *(
        Case(f'y = Pad<mode="{mode}">(x, pads)', X | {"pads": [0, 0, -2, 3, 0, 1, 2, -1]})
        for mode in ("constant", "reflect", "edge", "wrap")
    ),
    *(
        Case(
            f'y = GridSample<mode="{mode}", padding_mode="{padding}", align_corners={aligned}>'
            "(x, grid)",
            X,
            constants={"grid": within(-2, 2, 2, 5, 6, 2)},
        )
        for mode in ("linear", "nearest", "cubic")
        for padding in ("zeros", "border", "reflection")
        for aligned in (0, 1)
    ),
    *(
        Case(
            f"y = RoiAlign<output_height=3, output_width=2, sampling_ratio={n}>(x, boxes, owners)",
            X | {"owners": [1, 0, 1]},
            opset,
            constants={"boxes": np.array([[1.0, 2, 9, 7], [-4, 0, 5, 15], [3, 3, 3.5, 3.2]])},
        )
        for n, opset in [(0, 10), (2, 16)]
    ),
]


def in_float32(case):
    model, feeds = case.model()
    for value in model.graph.input:
        value.type.tensor_type.elem_type = 1
    for tensor in model.graph.initializer:
        if tensor.data_type == 11:
            tensor.data_type = 1
            tensor.raw_data = np.frombuffer(tensor.raw_data).astype(np.float32).tobytes()
    return model, {name: array.astype(np.float32) for name, array in feeds.items()}


def gradients_of(case, seed):
    return differentiate(*in_float32(case), [seed], dtype=np.float32)[1]


@pytest.mark.parametrize("case", LINEAR, ids=lambda case: case.nodes)
def test_gradient_is_the_transpose_of_what_onnxruntime_computes(case):
    model, feeds = in_float32(case)
    (y,) = run(model, **feeds)
    seed = normal(*y.shape)
    (traced,), found = differentiate(model, feeds, [seed], dtype=np.float32)
    np.testing.assert_allclose(traced, y, atol=1e-4)
    for name, gradient in found.items():
        step = normal(*gradient.shape, seed=1)
        (moved,) = run(model, **feeds | {name: feeds[name] + step})
        assert np.sum(gradient * step) == pytest.approx(np.sum((moved - y) * seed), abs=1e-3)


@pytest.mark.parametrize("stride", [1, 2])
def test_max_pool_counts_a_tie_once(stride):
    nodes = f"y = MaxPool<kernel_shape=[2, 2], strides=[{stride}, {stride}]>(x)"
    seed = np.ones((1, 1, 2 // stride + 1, 2 // stride + 1))
    assert gradients_of(Case(nodes, {"x": np.ones((1, 1, 4, 4))}), seed)["x"].sum() == seed.size


@pytest.mark.parametrize(
    ("nodes", "reason"),
    [
        (
            'y = Resize<keep_aspect_ratio_policy="not_larger", axes=[2, 3]>(x, "", "", sizes)',
            "keep_aspect_ratio_policy",
        ),
        (
            'y = AveragePool<kernel_shape=[2, 2], dilations=[2, 3], auto_pad="SAME_UPPER">(x)',
            "ignores dilations",
        ),
        ('y = RoiAlign<mode="max">(x, boxes, sizes)', "mode='avg'"),
    ],
)
def test_forms_without_a_gradient_are_refused(nodes, reason):
    case = Case(nodes, X | {"sizes": [1, 1]}, constants={"boxes": np.ones((2, 4))})
    with pytest.raises(UnsupportedModelError, match=reason):
        gradients_of(case, normal(1))


def test_cnn_on_a_flat_background_follows_pytorch():
    """The pools meet ties, which we share and PyTorch gives to the first. Weights cannot tell."""
    torch = pytest.importorskip("torch")
    x = np.zeros((2, 1, 16, 16))
    x[..., 5:9, 6:9] = normal(2, 1, 4, 3)
    layer = "Conv<pads=[1, 1, 1, 1]>"
    pool = "MaxPool<kernel_shape=[2, 2], strides=[2, 2]>"
    nodes = f"c = {layer}(x, w, b) r = Relu(c) p = {pool}(r) d = {layer}(p, v) y = {pool}(d)"
    case = Case(nodes, {"w": (16, 1, 3, 3), "b": (16,), "v": (3, 16, 3, 3)}, constants={"x": x})
    seed = normal(2, 3, 4, 4, dtype=np.float64)

    weights = {name: torch.tensor(a, requires_grad=True) for name, a in case.arrays().items()}
    f = torch.nn.functional
    hidden = f.conv2d(torch.tensor(x), weights["w"], weights["b"], padding=1).relu()
    y = f.max_pool2d(f.conv2d(f.max_pool2d(hidden, 2), weights["v"], padding=1), 2)
    y.backward(torch.tensor(seed))
    for name, gradient in gradients_of(case, seed).items():
        np.testing.assert_allclose(gradient, weights[name].grad, atol=1e-4)
