"""Small datasets and models for the estimator's tests."""

import numpy as np
import onnx
from onnx import numpy_helper

from tests.support import normal, parse

X = normal(90, 4, dtype=np.float64)
_SIGNAL = X @ np.array([[2.0, -1, 0.5], [0, 1.5, -1], [-1, 0, 1], [0, 0, 0]])
_NOISY = _SIGNAL + 0.5 * normal(90, 3, seed=1)
TARGETS = {
    "single": _NOISY[:, 0] + 1,
    "multi": _NOISY,
    "counts": np.random.default_rng(0).poisson(np.exp(0.4 * _SIGNAL[:, 0])).astype(float),
    "binary": np.array(["no", "yes"])[(_NOISY[:, 0] > 0).astype(int)],
    "multiclass": np.array([3, 5, 8])[_NOISY.argmax(1)],
    "multilabel": (_NOISY > 0).astype(int),
}
CODES = _NOISY.argmax(1)


def network(ending="y = Identity(z)", width=3, rows="N", opset=21, **options):
    """A two-layer network whose last nodes are `ending`."""
    return parse(
        f"""net (float[{rows}, 4] x) => (float[{rows}, {width}] y) {{
            p = MatMul(x, w1) s = Add(p, b1) h = Tanh(s) z = Gemm(h, w2, b2) {ending}
        }}""",
        opset,
        **options,
        w1=normal(4, 5) / 2,
        b1=normal(5) / 10,
        w2=normal(5, width) / 2,
        b2=np.zeros(width, np.float32),
    )


def without_weights(model):
    """A copy of a model with its float contents blanked, but their types and sizes kept."""
    blank = onnx.ModelProto()
    blank.CopyFrom(model)
    attributes = [a for node in blank.graph.node for a in node.attribute]
    for tensor in (*blank.graph.initializer, *(a.t for a in attributes if a.HasField("t"))):
        array = numpy_helper.to_array(tensor)
        if array.dtype.kind == "f":
            tensor.CopyFrom(numpy_helper.from_array(np.zeros_like(array), tensor.name))
    for attribute in attributes:
        if attribute.name in ("coefficients", "intercepts"):
            attribute.floats[:] = [0] * len(attribute.floats)
    return blank


def assert_same_weights(a, b, **tolerance):
    assert a.trained_coef_.keys() == b.trained_coef_.keys()
    for name, weight in a.trained_coef_.items():
        np.testing.assert_allclose(weight, b.trained_coef_[name], **({"rtol": 0} | tolerance))
