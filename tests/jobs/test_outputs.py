"""Several outputs, and a model that computes its own loss."""

import pickle

import numpy as np
import pandas as pd
import pytest
from sklearn.linear_model import Ridge
from sklearn.metrics import accuracy_score, log_loss, r2_score
from sklearn.model_selection import GridSearchCV, KFold

from onnxtrain import LearningRateAdam, OrtClassifier, inspect_model
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from tests.estimator.samples import assert_same_weights, network
from tests.jobs.models import (
    SHAPES,
    SIZES,
    Crash,
    Epochs,
    X,
    Y,
    assert_weights,
    cut,
    follow_in_pytorch,
    two_heads,
)
from tests.support import normal, parse, require_extra, run

CODES = np.unique(SHAPES, return_inverse=True)[1]
EXACT = {"learning_rate": LearningRateAdam(0.02), "shuffle": False, "tol": None, "batch_size": 30}


def test_two_heads_follow_pytorch():
    def loss_of(torch, w, batch):
        x, codes, sizes, weights = batch
        h, f = torch.tanh(x @ w["w"] + w["b"]), torch.nn.functional
        shape = f.cross_entropy(h @ w["w_shape"] + w["b_shape"], codes, reduction="none")
        size = f.huber_loss(h @ w["w_size"] + w["b_size"], sizes, reduction="none").sum(1)
        return (weights * (shape + 0.3 * size)).mean()

    weights = np.linspace(0, 2, 100, dtype=np.float32)
    batches = cut(30, X, CODES, SIZES, weights) * 5
    losses, expected = follow_in_pytorch(two_heads(), loss_of, batches, 0.02)
    options = {"learning_loss": {"size": "huber"}, "loss_weights": {"size": 0.3}, "max_iter": 5}
    trainer = Trainer(two_heads(), **EXACT, **options).fit(X, Y, weights)
    assert_weights(trainer, expected)
    by_epoch = losses.reshape(5, 4) @ [0.3, 0.3, 0.3, 0.1]
    np.testing.assert_allclose(trainer.train_losses_, by_epoch, atol=1e-4)


@pytest.mark.parametrize("rows", ["N", 1])
def test_the_results_are_those_of_the_saved_file(rows):
    trainer = Trainer(two_heads(rows=rows), loss_weights={"size": 0.5}, max_iter=20).fit(X, Y)
    trainer, saved = pickle.loads(pickle.dumps(trainer)), trainer.get_trained_onnx()
    results = [run(saved, X)] if rows == "N" else [run(saved, x[None]) for x in X]
    chances, sizes = map(np.concatenate, zip(*results, strict=True))
    predicted, labels = trainer.predict(X), trainer.classes_["shape"][chances.argmax(1)]
    assert list(predicted) == ["shape", "size"]
    assert predicted["shape"].tolist() == labels.tolist()
    np.testing.assert_allclose(predicted["size"], sizes, atol=1e-5)
    np.testing.assert_allclose(trainer.predict_proba(X)["shape"], chances, atol=1e-5)
    score = (accuracy_score(SHAPES, labels) + r2_score(SIZES, sizes)) / 2
    assert trainer.score(X, Y) == pytest.approx(score, abs=1e-5)
    assert score > 0.8
    loss = log_loss(SHAPES, chances) + 0.25 * np.square(sizes - SIZES).sum(1).mean()
    assert trainer.losses(X, Y).mean() == pytest.approx(loss, abs=1e-5)


def test_heads_share_one_dropout_and_one_update_of_the_statistics():
    trunk = "n = BatchNormalization(s, gain, shift, mean, spread) t = Tanh(n) h = Dropout(t)"
    tensors = dict(zip(["gain", "shift", "mean", "spread"], 1 + normal(4, 6) / 9, strict=True))
    # The bias ahead of the normalization has a gradient of zero, whose rounding Adam would amplify.
    options = EXACT | {"learning_rate": 0.1, "train_mode": True, "max_iter": 2, "random_state": 0}
    both = Trainer(two_heads(trunk, **tensors), loss_weights={"size": 0}, **options).fit(X, Y)
    alone = Trainer(two_heads(trunk, **tensors), output="shape", **options).fit(X, SHAPES)
    np.testing.assert_allclose(both.predict_proba(X)["shape"], alone.predict_proba(X), atol=1e-5)


def test_last_layers_are_counted_from_each_output_over_a_cached_trunk():
    model = two_heads(
        "t = MatMul(s, wide) u = Tanh(t) h = MatMul(u, back)",
        wide=normal(6, 300),
        back=normal(300, 6) / 30,
    )
    cached = Trainer(model, 1, **EXACT, max_iter=3).fit(X, Y)
    assert cached._trainer.frozen
    for name, y in Y.items():  # With the trunk frozen, the heads do not affect each other.
        alone = Trainer(model, 1, output=name, **EXACT, max_iter=3).fit(X, y)
        assert list(alone.trained_coef_) == [f"w_{name}", f"b_{name}"]
        for key, weight in alone.trained_coef_.items():
            np.testing.assert_allclose(cached.trained_coef_[key], weight, atol=1e-5)
    assert len(cached.trained_coef_) == 4


def test_several_outputs_are_continued_batched_and_resumed(tmp_path):
    whole = Trainer(two_heads(), **EXACT, max_iter=4).fit(X, Y)
    halves = Trainer(two_heads(), **EXACT, max_iter=2, warm_start=True).fit(X, Y)
    assert_same_weights(whole, pickle.loads(pickle.dumps(halves)).fit(X, dict(reversed(Y.items()))))
    batches = cut(30, X, Y)
    assert_same_weights(
        whole, Trainer(two_heads(), **EXACT, max_iter=4).fit_batches(batches), atol=1e-6
    )
    trainer = Trainer(two_heads(), max_iter=4, random_state=0, early_stopping=True)
    expected = trainer.fit_batches(Epochs(batches), batches[:2]).validation_losses_
    with pytest.raises(Crash):
        trainer.set_params(checkpoint=tmp_path).fit_batches(Epochs(batches, 1), batches[:2])
    trainer.fit_batches(loader := Epochs(batches), batches[:2])
    assert loader.read == [0, 1, 2, 3]  # The first reading is for the fingerprint alone.
    np.testing.assert_array_equal(trainer.validation_losses_, expected)


def test_a_search_takes_the_targets_as_a_structured_array():
    y = np.empty(100, [("shape", "U4"), ("size", np.float32, 2)])
    y["shape"], y["size"] = SHAPES, SIZES
    grid = {"loss_weights": [{"size": 0}, {"size": 1}]}
    search = GridSearchCV(
        Trainer(two_heads(), **EXACT, max_iter=10), grid, cv=KFold(2), error_score="raise"
    )
    assert search.fit(X, y).best_params_ == {"loss_weights": {"size": 1}}


def test_a_frame_has_a_column_for_each_output_that_a_dict_of_losses_names():
    trainer = Trainer(two_heads(), learning_loss={"shape": "log_loss"}, **EXACT, max_iter=1)
    assert list(trainer.fit(X, pd.DataFrame({"shape": SHAPES})).predict(X)) == ["shape"]


def test_the_exported_step_has_a_target_for_each_output(tmp_path):
    import onnx

    trainer = Trainer(two_heads(), **EXACT | {"batch_size": 100}, max_iter=1).fit(X, Y)
    trainer.export_training_step(path := tmp_path / "step.onnx")
    step, twin = onnx.load(path), pickle.loads(pickle.dumps(trainer))
    feeds = {"input.x": X, "target.shape": CODES.astype(np.int32), "target.size": SIZES}
    for x in step.graph.input:
        tensor = x.type.tensor_type
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        feeds.setdefault(x.name, np.zeros([d.dim_value for d in tensor.shape.dim], dtype))
    results = dict(zip((y.name for y in step.graph.output), run(step, **feeds), strict=True))
    assert results["scores.size"].shape == (100, 2)
    assert_same_weights(trainer.load_training_state(results), twin.partial_fit(X, Y), atol=1e-6)


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, {"colour": SHAPES}, r"no output 'colour'. Its outputs are \['shape', 'size'\]"),
        ({}, {"shape": np.where(CODES, CODES, -100)}, "'shape': -100 leaves out a position"),
        ({}, {"x": X}, "an input of the model"),
        ({}, Y | {"size": SIZES[:9]}, "For the output 'size': X has 100 rows and y has 9"),
        ({"loss_weights": {"sizes": 1}}, Y, r"loss_weights has \['sizes'\]"),
        ({"loss_weights": {"size": 1}, "output": "size"}, SIZES, "y is no dict"),
        ({"loss_weights": {"size": -1}}, Y, "from 0 up"),
        ({"loss_weights": {"size": 0, "shape": 0}}, Y, "all zero"),
        ({"learning_loss": {"size": "huber"}}, SIZES, "y must be a dict"),
        ({"learning_loss": {"size": "huber"}}, {"shape": SHAPES}, r"learning_loss has \['size'\]"),
        ({"class_weight": "balanced"}, Y, "class_weight does not work with several outputs"),
        ({"head": "replace"}, Y, "head does not work with several outputs"),
        ({"model": Ridge()}, Y, "for ONNX models"),
        ({"output": "size"}, None, "requires y.*learning_loss=None"),
    ],
)
def test_what_does_not_fit_is_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        Trainer(**{"model": two_heads()} | options).fit(X, y)


def test_later_data_must_have_the_same_outputs():
    trainer = Trainer(two_heads(), **EXACT, max_iter=1).fit(X, Y)
    for y in (SIZES, {"size": SIZES}):
        with pytest.raises(ValueError, match=r"dict with the targets of \['shape', 'size'\]"):
            trainer.partial_fit(X, y)


def test_a_cluster_refuses_several_outputs():
    require_extra("dask")
    import dask.array as da

    with pytest.raises(ValueError, match="cluster trains one output"):
        Trainer(two_heads()).fit(da.from_array(X), Y)


def with_loss(reduction="mean", rows="N"):
    shape = f"[{rows}]" if reduction == "none" else ""
    return parse(
        f"""net (float[{rows}, 4] x, int64[{rows}] labels)
        => (float{shape} loss, float[{rows}, 3] z) {{
            z = Gemm(x, w, b)
            loss = SoftmaxCrossEntropyLoss<reduction="{reduction}", ignore_index=-100>(z, labels)
        }}""",
        w=normal(4, 3) / 2,
        b=normal(3) / 10,
    )


@pytest.mark.parametrize(
    ("reduction", "rows", "size"), [("mean", "N", 30), ("none", "N", 30), ("mean", 25, 25)]
)
def test_a_models_own_loss_follows_pytorch(reduction, rows, size):
    """The mean is over the labelled rows of a batch, so a row by itself would not do."""

    def loss_of(torch, w, batch):
        scores = batch[0] @ w["w"] + w["b"]
        return torch.nn.functional.cross_entropy(scores, batch[1], reduction=reduction).mean()

    model, labels = with_loss(reduction, rows), np.where(X[:, 0] > 0.5, -100, CODES)
    _, expected = follow_in_pytorch(model, loss_of, cut(size, X, labels) * 5, 0.02)
    data, options = {"x": X, "labels": labels}, EXACT | {"batch_size": size, "max_iter": 5}
    trainer = pickle.loads(pickle.dumps(Trainer(model, **options).fit(data)))
    assert_weights(trainer, expected)
    assert_weights(Trainer(model, **options).fit_batches([x for (x,) in cut(size, data)]), expected)
    (first,) = cut(25, data)[0]
    loss = run(trainer.get_trained_onnx(), **first)[0].mean()
    assert trainer.score(first) == pytest.approx(-loss, abs=1e-6)


def test_an_own_loss_trains_at_the_defaults_and_beside_an_output():
    data = {"x": X, "labels": CODES}
    trainer = Trainer(with_loss(), early_stopping=True, max_iter=20).fit(data, X_val=data)
    assert trainer.losses(data).mean() < 0.5 * run(with_loss(), **data)[0]
    twice = Trainer(with_loss(), learning_loss={"loss": None, "z": "log_loss"}, **EXACT, max_iter=2)
    twice.fit(data, {"z": CODES})
    once = Trainer(with_loss(), **EXACT, max_iter=2).fit(data)
    np.testing.assert_allclose(twice.train_losses_, 2 * once.train_losses_, rtol=1e-4)
    assert list(twice.predict(data)) == ["z"]


def test_what_an_own_loss_cannot_use_is_refused():
    data = {"x": X, "labels": CODES}
    with pytest.raises(ValueError, match="one number for the whole batch"):
        Trainer(with_loss()).fit(data, sample_weight=np.arange(100))
    with pytest.raises(ValueError, match="y would go unused"):
        Trainer(with_loss(), learning_loss=None).fit(data, CODES)
    with pytest.raises(ValueError, match="OrtClassifier does not work"):
        OrtClassifier(with_loss()).fit(data)
    with pytest.raises(ValueError, match="requires y"):
        Trainer(network(width=1)).fit(X)
    with pytest.raises(ValueError, match="requires y"):
        Trainer(
            parse("g (float[N, 4] x) => (float[N, 4] gloss) { gloss = Mul(x, w) }", w=X[0])
        ).fit(X)
    for model in (with_loss(), with_loss("none")):
        report = inspect_model(model)
        assert report.notes == ("Without y, fit minimizes the output 'loss' itself.",)
        assert not report.blocking
    with pytest.raises(TypeError, match="own loss"):
        Trainer(with_loss(), **EXACT, max_iter=1).fit(data).predict(data)
