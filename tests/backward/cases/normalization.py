import numpy as np

from tests.backward.checking import Case, positive

X, IMAGE = {"x": (2, 3, 4)}, {"x": (2, 4, 3, 2)}
AFFINE = {"scale": (4,), "bias": (4,)}
STATISTICS = {"mean": (4,), "variance": positive(4)}

CASES = [
    Case("y = LayerNormalization(x, scale, bias)", X | AFFINE),
    Case("y = LayerNormalization<axis=1, epsilon=0.5>(x, scale)", X | {"scale": (3, 4)}),
    Case("y = RMSNormalization<epsilon=0.5, stash_type=11>(x, scale)", X | {"scale": (4,)}, 23),
    Case("y = InstanceNormalization<epsilon=0.5>(x, scale, bias)", IMAGE | AFFINE),
    Case("y = GroupNormalization<num_groups=2, stash_type=11>(x, scale, bias)", IMAGE | AFFINE),
    Case("y = MeanVarianceNormalization(x)", IMAGE),
    Case("y = MeanVarianceNormalization<axes=[1, 3]>(x)", IMAGE),
    *(
        Case("y = BatchNormalization(x, scale, bias, mean, variance)", x | AFFINE | STATISTICS, n)
        for x, n in [(IMAGE, 21), ({"x": (3, 4)}, 9)]
    ),
    *(Case(f"y = LpNormalization<p={p}, axis={axis}>(x)", X) for p, axis in [(1, 1), (2, -1)]),
    Case("y = LRN<size=3, alpha=0.5, bias=2.0>(x)", {"x": (4, 4, 2, 1)}),
    Case("y = Dropout(x)", X, opset=10),
    Case("y = Dropout(x, ratio, training)", X | {"ratio": np.array(0.3), "training": False}),
]
