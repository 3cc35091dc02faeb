import json
import os
import re
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest

from onnxtrain import OrtRegressor
from onnxtrain.graph import limits
from onnxtrain.graph.io.load import load_model
from tests.graph import hard_models
from tests.graph.hard_models import CASES, calls, external, function, linear, nested_branches
from tests.support import normal, parse, run

X, Y = normal(16, 3), normal(16)


@pytest.fixture(scope="module")
def outcomes(tmp_path_factory):
    """What `fit` said to each hard model, in a process with 1 GB of memory and a minute."""
    pytest.importorskip("resource")
    done = subprocess.run(
        [sys.executable, "-m", "tests.graph.hard_models", tmp_path_factory.mktemp("hard")],
        cwd=Path(hard_models.__file__).parents[2],
        env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
        capture_output=True,
        text=True,
        timeout=60,
    )
    assert done.returncode == 0, done.stderr
    return dict(map(json.loads, done.stdout.splitlines()))


@pytest.mark.slow
def test_hard_models_are_refused_clearly_under_a_cap_on_memory_and_time(outcomes):
    for name, (_, expected) in CASES.items():
        assert re.search(expected, outcomes[name] or "it trained"), name


def test_a_file_cut_anywhere_is_refused():
    content = parse("g (float[N, 3] x) => (y) { y = MatMul(x, w) }", w=X[:3]).SerializeToString()
    for length in range(len(content)):
        with pytest.raises(ValueError, match="not an ONNX model"):
            load_model(content[:length])


def assert_trains(model):
    fitted = OrtRegressor(model, max_iter=3, learning_rate=0.05).fit(X, Y)
    assert fitted.train_losses_[-1] < fitted.train_losses_[0]
    trained = fitted.get_trained_onnx()
    np.testing.assert_allclose(run(trained, X)[0].ravel(), fitted.predict(X), atol=1e-5)
    return trained


def test_nodes_out_of_order_train():
    model = linear(
        """y = If<then_branch=t () => (float[N, 1] a) { a = Neg(b) b = Neg(late) },
                  else_branch=e () => (float[N, 1] c) { c = Neg(h) }>(go)
        late = local.f(h)""",
        functions=function("f", "b = Tanh(t) t = Neg(a)"),
        go=True,
    )
    before = model.SerializeToString()
    onnx.checker.check_model(assert_trains(model))
    assert model.SerializeToString() == before


def test_a_model_in_order_is_loaded_as_it_is():
    model = linear("a = Neg(h) b = Neg(x) c = Abs(a) y = Add(c, h)")
    assert load_model(model) == model


def test_models_at_the_limits_of_nesting_train():
    assert_trains(nested_branches(limits.MAX_NESTING))
    assert_trains(calls(limits.MAX_CALL_DEPTH, 1))


@pytest.mark.parametrize("raw", [False, True])
def test_tensors_of_every_type_are_accepted(raw):
    model = linear()
    for number in onnx.helper.get_all_tensor_dtypes():
        dtype = onnx.helper.tensor_dtype_to_np_dtype(number)
        array = np.full(5, "a" if dtype == np.dtype(object) else 1, dtype)
        model.graph.initializer.append(
            onnx.numpy_helper.from_array(array, f"t{number}")
            if raw
            else onnx.helper.make_tensor(f"t{number}", number, [5], array)
        )
    assert load_model(model) == model


def test_external_data_is_read_wherever_tensors_lie(tmp_path):
    model = linear(
        "c = Constant<value=float[1] {2}>() t = Mul(h, c) y = local.f(t)",
        functions=function("f", "k = Constant<value=float[1] {3}>() b = Mul(a, k)"),
    )
    for tensor in (model.graph.node[1].attribute[0].t, model.functions[0].node[0].attribute[0].t):
        tensor.CopyFrom(onnx.numpy_helper.from_array(onnx.numpy_helper.to_array(tensor)))
    expected = run(model, X)
    (tmp_path / "weights").mkdir()
    layout = {"location": "weights/all.bin", "size_threshold": 0, "convert_attribute": True}
    onnx.save(model, tmp_path / "model.onnx", save_as_external_data=True, **layout)
    np.testing.assert_array_equal(run(load_model(tmp_path / "model.onnx"), X), expected)


def test_a_model_in_hugging_faces_cache_trains(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "751bff" / "onnx"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    external(snapshot)
    for blob, name in (("759c3c", "model.onnx"), ("0a1b2c", "data.bin")):
        (snapshot / name).rename(blobs / blob)
        (snapshot / name).symlink_to(f"../../../blobs/{blob}")
    assert_trains(snapshot / "model.onnx")
