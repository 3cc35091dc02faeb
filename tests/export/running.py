"""Run exported files on plain onnxruntime."""

import numpy as np
import onnx
import onnxruntime

QUICK = {"learning_rate": 0.1, "max_iter": 5, "random_state": 0}
#: Steps too small to move a weight.
STILL = {"learning_rate": 1e-30, "max_iter": 1}


def outputs_of(model, X):
    """Feed an array, or each column of a frame that the file has an input for."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 4
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    dtypes = {
        info.name: onnx.helper.tensor_dtype_to_np_dtype(info.type.tensor_type.elem_type)
        for info in model.graph.input
    }
    if len(dtypes) == 1:
        return session.run(None, {name: np.asarray(X, dtype) for name, dtype in dtypes.items()})
    return session.run(None, {name: np.asarray(X[[name]], dtypes[name]) for name in X.columns})


def assert_same(model, fitted, X, atol=1e-5):
    """Compare a file's outputs with the methods of a fitted model."""
    predicted, *scores = outputs_of(model, X)
    expected = fitted.predict(X)
    if not scores:
        np.testing.assert_allclose(predicted, expected.reshape(len(X), -1), rtol=1e-4, atol=atol)
        return
    np.testing.assert_array_equal(predicted, expected)
    if hasattr(fitted, "predict_proba"):
        np.testing.assert_allclose(scores[0], fitted.predict_proba(X), atol=atol)
    elif hasattr(fitted, "decision_function"):
        expected = fitted.decision_function(X)
        found = scores[0][:, 1] if expected.ndim == 1 else scores[0]
        np.testing.assert_allclose(found, expected, atol=atol)
