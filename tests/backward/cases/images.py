import numpy as np

from tests.backward.checking import Case, within

LINE, IMAGE, VOLUME = {"x": (2, 2, 7)}, {"x": (2, 2, 5, 6)}, {"x": (1, 2, 4, 3, 4)}
SQUARE = "kernel_shape=[2, 2], strides=[2, 2]"

CONVOLUTIONS = [
    Case("y = Conv(x, w, b)", IMAGE | {"w": (3, 2, 3, 2), "b": (3,)}),
    Case("y = Conv<pads=[1, 1, 1, 1]>(x, w)", {"x": (1, 4, 4, 3), "w": (2, 4, 3, 3)}),
    Case("y = Conv<strides=[2], dilations=[2], pads=[0, 3]>(x, w)", LINE | {"w": (3, 2, 2)}, 11),
    Case("y = Conv<group=2, strides=[2, 3]>(x, w)", IMAGE | {"w": (4, 1, 2, 2)}),
    Case('y = Conv<auto_pad="SAME_LOWER">(x, w)', VOLUME | {"w": (2, 2, 2, 1, 3)}),
    Case("y = Conv(x, w)", IMAGE | {"w": (3, 2, 1, 1)}),
    Case("y = ConvTranspose<strides=[2, 2]>(x, w, b)", IMAGE | {"w": (2, 3, 2, 2), "b": (3,)}),
    Case(
        "y = ConvTranspose<strides=[3], pads=[2, 0], output_padding=[1]>(x, w)",
        LINE | {"w": (2, 3, 4)},
    ),
    Case(
        "y = Col2Im<strides=[2, 1], pads=[1, 0, 0, 1]>(x, image, block)",
        {"x": (2, 8, 6), "image": [4, 3], "block": [2, 2]},
    ),
    Case(
        "y = DeformConv<pads=[1, 0, 0, 0], offset_group=2>(x, w, offset, b, mask)",
        {"x": (1, 2, 2, 3), "w": (2, 2, 2, 2), "offset": (1, 16, 2, 2)}
        | {"b": (2,), "mask": (1, 8, 2, 2)},
        22,
    ),
]

POOLS = [
    Case(f"y = MaxPool<{SQUARE}>(x)", IMAGE),
    Case(f"y = MaxPool<{SQUARE}>(x)", {"x": (2, 2, 4, 6)}, 8),
    Case("y = MaxPool<kernel_shape=[3, 3], strides=[2, 2], pads=[1, 1, 1, 1]>(x)", IMAGE),
    Case("y = MaxPool<kernel_shape=[2], strides=[2], dilations=[2], ceil_mode=1>(x)", LINE),
    Case("y, i = MaxPool<kernel_shape=[2, 2], storage_order=1>(x)", IMAGE, outputs=("y", "i")),
    Case("y = MaxPool<kernel_shape=[2, 2, 2]>(x)", VOLUME),
    Case(f"p, i = MaxPool<{SQUARE}>(x) y = MaxUnpool<{SQUARE}>(p, i)", {"x": (1, 2, 4, 4)}),
    Case(f"y = MaxUnpool<{SQUARE}>(x, i)", {"x": (1, 1, 2, 2), "i": [[[[5, 5], [9, 15]]]]}),
    Case(f"y = AveragePool<{SQUARE}>(x)", IMAGE),
    Case("y = AveragePool<kernel_shape=[3], pads=[1, 2], count_include_pad=1>(x)", LINE),
    Case("y = AveragePool<kernel_shape=[3, 2], strides=[2, 1], pads=[1, 1, 1, 0]>(x)", IMAGE),
    *(Case(f"y = LpPool<kernel_shape=[3], strides=[2], p={p}>(x)", LINE) for p in (1, 2, 3)),
    Case("y = GlobalAveragePool(x)", VOLUME),
    Case("y = GlobalMaxPool(x)", IMAGE),
    Case(
        "y = GlobalLpPool<p=3>(x)",
        LINE,
        oracle=lambda feeds: [np.linalg.norm(feeds["x"], 3, axis=2, keepdims=True)],
    ),
]


def resize(attributes, *scales):
    scales = np.array([1, 1, *scales], np.float32)
    inputs = {"x": (1, 2, 3, 4)}
    return Case(f'y = Resize<{attributes}>(x, "", scales)', inputs, constants={"scales": scales})


RESAMPLINGS = [
    resize('coordinate_transformation_mode="asymmetric", nearest_mode="floor"', 2, 3),
    resize('mode="linear"', 2, 0.5),
    resize('mode="cubic", exclude_outside=1', 2, 1.5),
    Case('y = Resize<mode="linear", axes=[2]>(x, "", "", sizes)', LINE | {"sizes": [10]}),
    Case("y = Pad(x, pads, fill)", LINE | {"pads": [0, 1, -2, 1, 0, 3], "fill": ()}),
    *(
        Case(
            f'y = Pad<mode="{mode}">(x, pads, "", axes)',
            IMAGE | {"pads": [3, 0, 2, 4], "axes": [-1, 2]},
        )
        for mode in ("constant", "reflect", "edge", "wrap")
    ),
    Case("y = CenterCropPad(x, shape)", LINE | {"shape": [2, 5, 4]}),
    Case("y = CenterCropPad<axes=[-1, 2]>(x, shape)", IMAGE | {"shape": [3, 8]}),
    Case("y = SpaceToDepth<blocksize=2>(x)", {"x": (2, 3, 4, 6)}),
    *(
        Case(f'y = DepthToSpace<blocksize=2, mode="{mode}">(x)', {"x": (2, 12, 2, 3)})
        for mode in ("DCR", "CRD")
    ),
]

SAMPLINGS = [
    *(
        Case(
            f'y = GridSample<mode="{mode}", padding_mode="{padding}">(x, grid)',
            {"x": (2, 2, 3, 4), "grid": within(-1.5, 1.5, 2, 2, 3, 2)},
        )
        for mode, padding in [("linear", "zeros"), ("nearest", "border"), ("cubic", "reflection")]
    ),
    Case("y = AffineGrid(theta, size)", {"theta": (2, 2, 3), "size": [2, 1, 3, 4]}),
    Case(
        "y = AffineGrid<align_corners=1>(theta, size)",
        {"theta": (2, 3, 4), "size": [2, 1, 3, 4, 2]},
    ),
    Case(
        "y = RoiAlign<output_height=2, output_width=3, spatial_scale=0.5>(x, boxes, owners)",
        IMAGE | {"owners": [1, 0, 1]},
        constants={"boxes": np.array([[1.0, 2, 9, 7], [-4, 0, 5, 15], [3, 3, 4, 5]])},
    ),
]

CASES = [*CONVOLUTIONS, *POOLS, *RESAMPLINGS, *SAMPLINGS]
