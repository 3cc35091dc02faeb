"""A fit is continued only with the model that it began with."""

import copy
import pickle

import numpy as np
import onnx
import pytest
from sklearn.frozen import FrozenEstimator
from sklearn.linear_model import Ridge
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import OrtRegressor
from onnxtrain.estimator import warm_start
from tests.estimator.samples import assert_same_weights
from tests.support import normal, parse, require_extra

X, Y = normal(6, 5000), normal(6)
OPTIONS = {"learning_rate": 1e-4, "max_iter": 1, "warm_start": True, "random_state": 0}
CHANGED = "model has changed"


def wide(last=0.0, slope=0.1, factor=2.0):
    w = normal(5000, 1) / 100
    w[-1] = last
    nodes = f"p = MatMul(x, w) h = LeakyRelu<alpha={slope}>(p) k = Constant<value_float={factor}>()"
    return parse(f"g (float[N, 5000] x) => (float[N, 1] y) {{ {nodes} y = Mul(h, k) }}", w=w)


def ridge(last=0.0):
    model = Ridge().fit(X, Y)
    model.coef_[-1] = last
    return model


def scaled(shift=0.0):
    return make_pipeline(FrozenEstimator(StandardScaler().fit(X + shift)), Ridge())


@pytest.mark.parametrize(
    ("make", "change"),
    [(wide, "last"), (wide, "slope"), (wide, "factor"), (ridge, "last"), (scaled, "shift")],
)
def test_any_difference_is_noticed(make, change):
    trainer = OrtRegressor(make(), **OPTIONS).fit(X, Y)
    for each in (trainer, pickle.loads(pickle.dumps(trainer))):
        for method in (each.fit, each.partial_fit):
            each.model = make(**{change: 0.5})
            with pytest.raises(ValueError, match=CHANGED):
                method(X, Y)
        assert each.set_params(model=make()).partial_fit(X, Y).n_iter_ == 2


def test_fit_notices_an_edit_in_place():
    trainer = OrtRegressor(model := wide(), **OPTIONS).fit(X, Y)
    model.CopyFrom(wide(last=1.0))
    with pytest.raises(ValueError, match=CHANGED):
        trainer.fit(X, Y)


@pytest.mark.parametrize("external", [False, True])
def test_a_replaced_file_is_noticed(external, tmp_path):
    def save(model):
        (tmp_path / "data").unlink(missing_ok=True)
        onnx.save(model, tmp_path / "m.onnx", save_as_external_data=external, location="data")

    save(wide())
    trainer = OrtRegressor(tmp_path / "m.onnx", **OPTIONS).fit(X, Y)
    save(wide(last=1.0))
    for method in (trainer.fit, trainer.partial_fit):
        with pytest.raises(ValueError, match=CHANGED):
            method(X, Y)


def test_a_fit_goes_on_when_its_file_is_moved_overwritten_by_its_result_or_gone(tmp_path):
    onnx.save(wide(), path := tmp_path / "m.onnx")
    trainer = OrtRegressor(path, **OPTIONS).fit(X, Y)
    trainer.set_params(model=(path := path.rename(tmp_path / "moved.onnx"))).fit(X, Y)
    onnx.save(trainer.get_trained_onnx(), path)
    trainer.partial_fit(X, Y).fit(X, Y)
    path.unlink()
    trainer = pickle.loads(pickle.dumps(trainer)).fit(X, Y)
    assert_same_weights(trainer, OrtRegressor(wide(), **OPTIONS | {"max_iter": 5}).fit(X, Y))


@pytest.mark.parametrize("as_file", [False, True])
def test_partial_fit_reads_the_whole_model_once(as_file, tmp_path, monkeypatch):
    onnx.save(wide(), path := tmp_path / "m.onnx")
    trainer = OrtRegressor(path if as_file else wide(), **OPTIONS).partial_fit(X, Y)
    twin = copy.deepcopy(trainer).partial_fit(X, Y)
    monkeypatch.setattr(warm_start, "_content", None)
    assert_same_weights(trainer.partial_fit(X, Y).partial_fit(X, Y), twin.partial_fit(X, Y))


def test_a_path_goes_on_between_this_process_and_a_cluster(tmp_path):
    require_extra("dask")
    import dask.array as da
    import distributed

    onnx.save(wide(), path := tmp_path / "m.onnx")
    trainer = OrtRegressor(path, **OPTIONS).fit(X, Y)
    options = {"n_workers": 1, "processes": False, "host": "127.0.0.1", "dashboard_address": None}
    with (
        distributed.LocalCluster(protocol="tcp://", **options) as cluster,
        distributed.Client(cluster),
    ):
        trainer.fit(da.from_array(X), da.from_array(Y))
    whole = OrtRegressor(path, **OPTIONS | {"max_iter": 3}).fit(X, Y)
    np.testing.assert_allclose(trainer.fit(X, Y).predict(X), whole.predict(X), atol=1e-5)
