import numpy as np

from tests.backward.checking import Case

STEP = {"step": np.array(3)}

CASES = [
    *(
        Case(f"y = DFT<inverse={inverse}, onesided={onesided}>(x{length})", {"x": x, "n": n})
        for inverse, onesided, parts in [(0, 0, 1), (0, 0, 2), (0, 1, 1), (1, 0, 2)]
        for x, length, n in [
            ((2, 5, parts), "", np.array(0)),
            ((2, 3, parts), ", n", np.array(8)),
            ((2, 6, parts), ", n", np.array(3)),
        ]
    ),
    Case("y = DFT<inverse=1, onesided=1>(x)", {"x": (2, 5, 2)}),
    Case("y = DFT<inverse=1, onesided=1>(x, n)", {"x": (2, 3, 2), "n": np.array(5)}),
    Case('y = DFT(x, "", axis)', {"x": (2, 4, 3, 2), "axis": np.array(-3)}),
    Case("y = DFT<onesided=1>(x)", {"x": (2, 4, 3, 1)}, opset=17),
    Case("y = STFT(x, step, window)", {"x": (2, 11, 1), "window": (4,)} | STEP),
    Case('y = STFT<onesided=0>(x, step, "", n)', {"x": (1, 9, 2), "n": np.array(4)} | STEP),
]
