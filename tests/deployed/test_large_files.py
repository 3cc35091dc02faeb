"""Models beyond protobuf's limit, which is lowered here so that a small one is beyond it."""

import os
import pickle

import numpy as np
import onnx
import onnxruntime as ort
import pytest

from onnxtrain import LoRA, OrtRegressor, UnsupportedModelError, inspect_model
from onnxtrain.data.inputs import is_on_disk
from onnxtrain.graph.io.load import load_skeleton
from tests.support import normal, parse

X = normal(8, 128)
Y = X[:, :1]


@pytest.fixture
def path(tmp_path):
    model = parse(
        """g (float[N, 128] x) => (float[N, 1] y) {
            a = MatMul(x, u) b = Tanh(a) c = MatMul(b, v) y = MatMul(c, k) }""",
        u=normal(128, 128) / 11, v=normal(128, 128, seed=1) / 11, k=normal(128, 1) / 11,
    )  # fmt: skip
    onnx.save(model, tmp_path / "m.onnx", save_as_external_data=True, location="m.onnx.data")
    return tmp_path / "m.onnx"


@pytest.fixture
def enlarge(monkeypatch):
    def lower_the_limits():
        monkeypatch.setattr("onnxtrain.graph.limits.MAX_MODEL_BYTES", 60_000)
        monkeypatch.setattr("onnxtrain.graph.io.load._LEAST_TO_MAP", 0)
        monkeypatch.setattr("onnxtrain.runtime.ort.constants.TOO_MANY_BYTES", 0)

    return lower_the_limits


def fit(path, **options):
    return OrtRegressor(path, learning_rate=0.02, max_iter=2, random_state=0, **options).fit(X, Y)


def predictions(path):
    return ort.InferenceSession(path).run(None, {"x": X})[0]


@pytest.mark.parametrize("options", [{"weights_to_train": "u"}, {"adapter": LoRA()}])
def test_a_large_model_trains_and_saves_as_a_small_one_does(path, enlarge, options):
    small = fit(path, **options)
    small.save_trained_onnx(whole := path.with_name("whole.onnx"))
    assert whole.read_bytes() == small.get_trained_onnx().SerializeToString()
    enlarge()
    large = pickle.loads(pickle.dumps(fit(path, **options)))
    large.save_trained_onnx(saved := path.with_name("saved.onnx"))
    assert saved.stat().st_size < 2000 < path.with_name("saved.onnx.data").stat().st_size
    np.testing.assert_allclose(predictions(saved), predictions(whole), atol=1e-6)
    np.testing.assert_allclose(large.predict(X), predictions(saved), atol=1e-6)
    with pytest.raises(ValueError, match="Use save_trained_onnx"):
        large.get_trained_onnx()


def test_large_external_data_is_mapped(path, enlarge):
    assert not load_skeleton(path).files
    enlarge()
    assert all(map(is_on_disk, load_skeleton(path).weights.values()))
    assert inspect_model(path).trainable


def test_a_large_model_in_memory_is_refused_with_advice(path, enlarge):
    model = onnx.load(path)
    enlarge()
    with pytest.raises(UnsupportedModelError, match="path of a file with external data"):
        fit(model)


def test_a_model_can_be_saved_over_its_own_file_and_trained_on(path, enlarge):
    enlarge()
    original = path.with_name("m.onnx.data").read_bytes()
    fitted = fit(path, adapter=LoRA(), warm_start=True)
    for _ in range(2):
        fitted.save_trained_onnx(path)
        np.testing.assert_allclose(predictions(path), fitted.predict(X), atol=1e-6)
        fitted.fit(X, Y)
    assert len(list(path.parent.iterdir())) == 3  # The data of the first save is gone.
    assert path.with_name("m.onnx.data").read_bytes() == original


def test_a_save_that_fails_leaves_the_earlier_model(path, enlarge, monkeypatch):
    enlarge()
    before, fitted, replace = predictions(path), fit(path), os.replace

    def full_disk(draft, target):
        if target == path:
            raise OSError(28, "No space left on device")
        replace(draft, target)

    monkeypatch.setattr("os.replace", full_disk)
    with pytest.raises(OSError, match="No space"):
        fitted.save_trained_onnx(path)
    np.testing.assert_array_equal(predictions(path), before)
    assert len(list(path.parent.iterdir())) == 2


@pytest.mark.parametrize(
    "spoil", [lambda file: file.write(b"other"), lambda file: file.truncate(0)]
)
def test_a_mapped_file_may_be_touched_or_deleted_but_not_written_to(path, enlarge, spoil):
    enlarge()
    fitted, data = fit(path, weights_to_train="u"), path.with_name("m.onnx.data")
    expected = fitted.predict(X)
    with data.open("r+b") as file:
        os.utime(data, (0, 0))
        data.unlink()
        np.testing.assert_array_equal(fitted.predict(X), expected)
        spoil(file)
    uses = fitted.predict, lambda _: fitted.save_trained_onnx(path), lambda _: pickle.dumps(fitted)
    for use in uses:
        with pytest.raises(ValueError, match="has been written to since"):
            use(X)


def test_a_large_model_is_not_saved_through_a_link(path, enlarge):
    enlarge()
    (link := path.with_name("link.onnx")).symlink_to(path)
    with pytest.raises(ValueError, match="is a link"):
        fit(path).save_trained_onnx(link)
