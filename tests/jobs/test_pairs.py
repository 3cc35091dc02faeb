"""Embeddings that are trained on pairs."""

import pickle

import numpy as np
import pytest
from sklearn.base import clone

from onnxtrain import ContrastiveLearningLoss, LearningRateAdam, OrtRegressor, inspect_model
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.graph.io.editor import rename
from tests.estimator.samples import assert_same_weights, network
from tests.jobs.models import (
    SHAPES,
    X,
    assert_weights,
    cut,
    encoder,
    follow_in_pytorch,
    texts,
    two_heads,
)
from tests.support import normal, run

QUERIES, PASSAGES = texts(29, 4), texts(29, 7)
EXACT = {
    "learning_loss": ContrastiveLearningLoss(0.2),
    "learning_rate": LearningRateAdam(0.02),
    "shuffle": False,
    "tol": None,
    "batch_size": 8,
    "max_iter": 5,
}


def loss_of(torch, w, batch):
    def embed(x):
        hidden, mask = torch.tanh(w["table"][x["ids"]] @ w["w"] + w["b"]), x["attention_mask"]
        mean = (hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)
        return torch.nn.functional.normalize(mean)

    similarities = embed(batch[0]) @ embed(batch[1]).T / 0.2
    return torch.nn.functional.cross_entropy(similarities, torch.arange(len(similarities)))


@pytest.mark.parametrize("opset", [11, 21])
def test_pairs_with_a_short_last_batch_follow_pytorch(opset):
    losses, expected = follow_in_pytorch(encoder(), loss_of, cut(8, QUERIES, PASSAGES) * 5, 0.02)
    trainer = Trainer(encoder(opset), **EXACT).fit(QUERIES, PASSAGES)
    assert_weights(trainer, expected)
    by_epoch = losses.reshape(5, 4) @ [8, 8, 8, 5] / 29
    np.testing.assert_allclose(trainer.train_losses_, by_epoch, atol=1e-4)


def test_pairs_of_changing_lengths_follow_pytorch():
    batches = [(texts(8 - n % 3, 2 + n % 7, n), texts(8 - n % 3, 3 + n % 5)) for n in range(20)]
    _, expected = follow_in_pytorch(encoder(), loss_of, batches, 0.02)
    trainer = Trainer(encoder(), **EXACT | {"max_iter": 1, "batch_size": "auto"})
    assert_weights(trainer.fit_batches(batches), expected)


def test_transform_is_an_output_of_the_saved_file_and_leaves_out_padding():
    trainer = pickle.loads(pickle.dumps(Trainer(encoder(), **EXACT).fit(QUERIES, PASSAGES)))
    saved = trainer.get_trained_onnx()
    assert [output.name for output in saved.graph.output] == ["hidden", "embedding"]
    (hidden, queries), passages = run(saved, **QUERIES), run(saved, **PASSAGES)[1]
    np.testing.assert_allclose(trainer.transform(QUERIES), queries, atol=1e-6)
    means = (hidden * QUERIES["attention_mask"][..., None]).sum(1)
    np.testing.assert_allclose(queries, means / np.linalg.norm(means, axis=1)[:, None], atol=1e-6)
    similarities = queries @ passages.T
    assert trainer.score(QUERIES, PASSAGES) == np.mean(similarities.argmax(1) == np.arange(29))
    losses = np.log(np.exp(similarities / 0.2).sum(1)) - similarities.diagonal() / 0.2
    np.testing.assert_allclose(trainer.losses(QUERIES, PASSAGES), losses, atol=1e-4)


def test_the_saved_file_goes_on_with_its_loss_and_gets_no_second_output():
    first = Trainer(encoder(), **EXACT | {"learning_rate": 0.1}).fit(QUERIES, PASSAGES)
    second = clone(first).set_params(model=first.get_trained_onnx(), learning_loss="auto")
    second.set_params(learning_rate=0.1, max_iter=1).fit(QUERIES, PASSAGES)
    third = clone(second).set_params(learning_loss=EXACT["learning_loss"]).fit(QUERIES, PASSAGES)
    assert_same_weights(second, third)
    assert len(second.get_trained_onnx().graph.output) == 2
    assert second.partial_fit(QUERIES, PASSAGES).transform(QUERIES).shape == (29, 6)


def test_the_defaults_learn_pairs_and_a_pooled_model_stays_as_it_is():
    rows = normal(300, 4)
    partners = rows * [1, 1, 1, -1] + normal(300, 4, seed=1) / 20
    trainer = Trainer(network(), learning_loss="contrastive", batch_size=50, early_stopping=True)
    trainer.set_params(max_iter=30).fit(rows[:200], partners[:200])
    start = clone(trainer).set_params(learning_rate=1e-9, max_iter=1).fit(rows, partners)
    assert trainer.score(rows[200:], partners[200:]) > start.score(rows[200:], partners[200:]) + 0.3
    (expected,) = run(trainer.get_trained_onnx(), rows)
    np.testing.assert_allclose(trainer.transform(rows), expected, atol=1e-5)


def test_a_subclass_writes_its_own_loss_beside_another_output():
    class Distance(ContrastiveLearningLoss):
        def loss(self, g, predicted, expected):
            return (predicted - expected) ** 2

    y = {"shape": SHAPES, "size": X[::-1]}
    trainer = Trainer(two_heads(), **EXACT | {"learning_loss": {"size": Distance()}}).fit(X, y)
    chances, sizes = run(trainer.get_trained_onnx(), X)
    picked = chances[np.arange(100), np.unique(SHAPES, return_inverse=True)[1]]
    expected = np.square(sizes - sizes[::-1]).sum(1) - np.log(picked)
    np.testing.assert_allclose(trainer.losses(X, y), expected, atol=1e-5)
    np.testing.assert_allclose(trainer.transform(X), sizes, atol=1e-6)


def test_only_a_model_of_pairs_is_a_transformer():
    assert hasattr(Trainer(encoder(), learning_loss="contrastive"), "transform")
    assert not hasattr(Trainer(encoder()), "transform")


@pytest.mark.parametrize(
    ("options", "y", "message"),
    [
        ({}, np.arange(29), "y holds each row's partner.*several inputs"),
        ({}, texts(9, 4), "X has 29 rows and y has 9"),
        ({"batch_size": 1}, PASSAGES, "two pairs or more"),
        ({"head": "append"}, PASSAGES, "head does not work with pairs"),
        ({"learning_loss": "auto"}, PASSAGES, "learning_loss='contrastive'"),
        ({"learning_loss": ContrastiveLearningLoss(0)}, PASSAGES, "temperature"),
    ],
)
def test_what_does_not_fit_is_named(options, y, message):
    with pytest.raises(ValueError, match=message):
        Trainer(encoder(), **EXACT | options).fit(QUERIES, y)


@pytest.mark.parametrize("inner", ["e", "embedding"])
def test_a_saved_file_keeps_one_embedding_under_that_name(inner):
    rename((model := encoder()).graph, {"e": inner})
    named, recorded = {"output": "hidden"}, {"learning_loss": "auto"}
    for options in (named, named, recorded, recorded | {"output": "embedding"}):
        trainer = Trainer(model, **EXACT | options).fit(QUERIES, PASSAGES)
        model = trainer.get_trained_onnx()
        assert [output.name for output in model.graph.output] == ["hidden", "embedding"]
        np.testing.assert_allclose(trainer.transform(QUERIES), run(model, **QUERIES)[1], atol=1e-6)
    assert inspect_model(model).scores == "embedding"


def test_validation_of_one_pair_at_a_time_is_refused():
    trainer = Trainer(encoder(), learning_loss="contrastive")
    with pytest.raises(ValueError, match="two pairs or more"):
        trainer.fit_batches([(QUERIES, PASSAGES)], cut(1, QUERIES, PASSAGES))


def test_a_regressor_warns_when_the_file_makes_pairs_of_its_targets():
    saved = Trainer(encoder(), **EXACT).fit(QUERIES, PASSAGES).get_trained_onnx()
    with pytest.warns(UserWarning, match="tuned on pairs.*'squared_error'"):
        OrtRegressor(saved, learning_rate=0.1, max_iter=1).fit(QUERIES, PASSAGES)
