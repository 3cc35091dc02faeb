"""Operators that are differentiated through the simpler ones that they are made of."""

import numpy as np
from onnx.reference.ops.op_rotary_embedding import rotary_embedding

from tests.backward.checking import Case, positive

LABELS = {"x": (2, 3, 2), "labels": [[0, 2], [1, 2]]}
QKV = {"q": (2, 4, 3, 2), "k": (2, 2, 5, 2), "v": (2, 2, 5, 3)}
# The second query may see no key.
SEEN = np.array([[1, 0, 1, 1, 0], [0, 0, 0, 0, 0], [1, 1, 1, 1, 1]], bool)


def rotary(inputs, positions=None, **attributes):
    """RotaryEmbedding takes no float64, so the graph casts and only the oracle is exact."""
    casts = " ".join(f"{name}32 = Cast<to=1>({name})" for name in inputs)
    listed = ", ".join(f"{name}={value}" for name, value in attributes.items())
    at = "" if positions is None else ", at"
    return Case(
        f"{casts} y = RotaryEmbedding<{listed}>(x32, cos32, sin32{at})",
        inputs,
        opset=23,
        constants={} if positions is None else {"at": positions},
        oracle=lambda feeds: [rotary_embedding(*feeds.values(), positions, **attributes)],
    )


CASES = [
    *(
        case
        for op in ("NegativeLogLikelihoodLoss", "SoftmaxCrossEntropyLoss")
        for case in (
            Case(f"y = {op}(x, labels)", LABELS, opset=13),
            Case(f'y = {op}<reduction="none">(x, labels, w)', LABELS | {"w": positive(3)}),
            Case(f"y = {op}<ignore_index=1>(x, labels, w)", LABELS | {"w": positive(3)}),
            Case(f'y = {op}<reduction="sum", ignore_index=2>(x, labels)', LABELS),
        )
    ),
    Case("y, z = SoftmaxCrossEntropyLoss(x, labels)", LABELS, outputs=("y", "z")),
    Case("y = Attention(q, k, v)", QKV, opset=23),
    Case("y = Attention<scale=0.25, softcap=2.0>(q, k, v, m)", QKV | {"m": (3, 5)}, opset=23),
    Case("y = Attention(q, k, v, m)", QKV | {"m": SEEN}, opset=24),
    Case(
        "y = Attention<is_causal=1, q_num_heads=4, kv_num_heads=2>(q, k, v)",
        {"q": (2, 3, 8), "k": (2, 3, 4), "v": (2, 3, 4)},
        opset=24,
    ),
    Case(
        'y, keys, values = Attention<is_causal=1>(q, k, v, "", pk, pv)',
        QKV | {"pk": (2, 2, 1, 2), "pv": (2, 2, 1, 3)},
        opset=23,
        outputs=("y", "keys", "values"),
    ),
    Case(
        'y = Attention<is_causal=1, left_window_size=1>(q, k, v, m, "", "", lengths)',
        QKV | {"m": SEEN[:, :4], "lengths": [2, 4]},
        opset=25,
    ),
    *(
        Case(
            f'y, "", "", z = Attention<qk_matmul_output_mode={mode}, softcap=1.5>(q, k, v, m)',
            QKV | {"m": (3, 5)},
            opset=23,
            outputs=("y", "z"),
        )
        for mode in (1, 2, 3)
    ),
    rotary(
        {"x": (2, 2, 3, 4), "cos": (5, 2), "sin": (5, 2)},
        positions=np.array([[0, 1, 2], [4, 1, 1]]),
        interleaved=0,
    ),
    rotary(
        {"x": (2, 3, 12), "cos": (2, 3, 2), "sin": (2, 3, 2)},
        interleaved=1,
        num_heads=2,
        rotary_embedding_dim=4,
    ),
]
