"""fit_batches."""

import pickle
import warnings
import weakref
from types import SimpleNamespace

import numpy as np
import pytest
from scipy import sparse
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import LearningRateAdam, OrtClassifier, OrtRegressor
from onnxtrain.runtime import Backend
from tests.estimator.samples import assert_same_weights, network
from tests.jobs.models import (
    SHAPES,
    SIZES,
    Crash,
    Epochs,
    X,
    assert_weights,
    cut,
    follow_in_pytorch,
    sequences,
    tagger,
)
from tests.support import normal, require_extra, run

EXACT = {"learning_rate": LearningRateAdam(0.02), "tol": None, "random_state": 0, "max_iter": 3}
BATCHES = cut(30, X, SHAPES)
RAGGED = [sequences(6 - n % 2, 2 + n % 9) for n in range(20)]


@pytest.mark.parametrize(
    "options",
    [
        {"model": network()},
        {"model": network("y = Dropout(z)"), "train_mode": True, "batch_size": 100},
        {"model": network(width=2), "head": "replace", "weights_to_train": "head.*"},
        {"model": LogisticRegression(C=0.1), "class_weight": "balanced"},
        {"model": MLPClassifier((5,), alpha=1), "class_weight": {"disc": 3}},
    ],
    ids=["file", "dropout", "head", "linear", "mlp"],
)
def test_the_batches_of_arrays_give_what_fit_gives(options):
    """The rows are sorted, so the first batches show neither all labels nor the mean weight."""
    order, options = np.argsort(SHAPES), EXACT | {"batch_size": 3, "shuffle": False} | options
    data, size = (X[order], SHAPES[order], np.linspace(0.1, 3, 100)), options["batch_size"]
    fitted = OrtClassifier(**options).fit(*data, X_val=X[:70], y_val=SHAPES[:70])
    loaded = OrtClassifier(**options).fit_batches(cut(size, *data), cut(9, X[:70], SHAPES[:70]))
    assert_same_weights(loaded, fitted, atol=1e-5)
    np.testing.assert_allclose(loaded.train_losses_, fitted.train_losses_, rtol=1e-5)
    np.testing.assert_allclose(loaded.validation_losses_, fitted.validation_losses_, rtol=1e-5)


def test_a_dataloader_that_shuffles_and_augments_follows_pytorch():
    require_extra("torch")
    import torch

    class Noisy(torch.utils.data.Dataset):
        def __len__(self):
            return 40

        def __getitem__(self, row):
            x, y = RAGGED[row % 20]
            return torch.tensor(x[0]) + torch.randn(x[0].shape), torch.tensor(y[0])

    def collate(rows):
        (x, y), pad = zip(*rows, strict=True), torch.nn.utils.rnn.pad_sequence
        return pad(x, batch_first=True), pad(y, batch_first=True, padding_value=-100)

    def loss_of(torch, w, batch):
        scores = torch.tanh(batch[0] @ w["w1"]) @ w["w2"] + w["b2"]
        total = torch.nn.functional.cross_entropy(scores.mT, batch[1], reduction="sum")
        return total / len(scores)

    loader = torch.utils.data.DataLoader(Noisy(), 2, shuffle=True, collate_fn=collate)
    torch.manual_seed(0)
    batches = [[part.numpy() for part in batch] for _ in range(2) for batch in loader]
    _, expected = follow_in_pytorch(tagger(), loss_of, batches, 0.02)
    torch.manual_seed(0)
    assert_weights(OrtClassifier(tagger(), **EXACT | {"max_iter": 2}).fit_batches(loader), expected)


@pytest.mark.parametrize("n_batches", [4, 20, 60])
@pytest.mark.slow
def test_the_defaults_learn_from_batches_of_many_shapes(n_batches):
    trainer = OrtClassifier(tagger(), reinitialize=True, max_iter=15, random_state=0)
    trainer.fit_batches((RAGGED * 3)[:n_batches])
    x, y = sequences(50, 12)
    assert trainer.score(x, y) > 0.8
    loaded = pickle.loads(pickle.dumps(trainer))
    np.testing.assert_allclose(
        loaded.predict_proba(x), run(trainer.get_trained_onnx(), x)[0], atol=1e-5
    )


def test_the_defaults_cope_with_unscaled_data():
    rows, y = X * 1000 + 5000, SIZES[:, 0] * 1e4
    assert OrtRegressor(random_state=0).fit_batches(cut(10, rows, y)).score(rows, y) > 0.99


@pytest.mark.parametrize("trained", [None, 1])
def test_two_alternating_lengths_compile_twice(monkeypatch, trained):
    compile_step, steps = Backend.compile_step, []
    monkeypatch.setattr(Backend, "compile_step", lambda *a: steps.append(1) or compile_step(*a))
    batches = [sequences(6, 3), sequences(6, 5)] * 4
    loaded = OrtClassifier(tagger(), trained, **EXACT | {"max_iter": 1}).fit_batches(batches)
    stepped = OrtClassifier(tagger(), trained, **EXACT, shuffle=False)
    for batch in batches:
        stepped.partial_fit(*batch)
    assert len(steps) == 4
    assert_same_weights(loaded, stepped, atol=1e-6)


def test_an_iterator_serves_for_one_epoch_and_may_reuse_its_memory():
    def refilled():
        x, y = np.empty((4, 4), np.float32), np.empty(4, SHAPES.dtype)
        for x[:], y[:] in cut(4, X, SHAPES):
            yield x, y

    trainer = OrtClassifier(network(), **EXACT | {"max_iter": 1})
    listed = pickle.loads(pickle.dumps(trainer.fit_batches(cut(4, X, SHAPES))))
    assert_same_weights(trainer.fit_batches(refilled()), listed)


def test_each_epoch_reads_the_loader_once_and_keeps_no_later_batch():
    class Watched(np.ndarray):
        def __deepcopy__(self, memo):
            alive.append(weakref.ref(twin := np.array(self)))
            most.append(sum(each() is not None for each in alive))
            return twin

    alive, most = [], []
    loader = Epochs([(X[:5].view(Watched), np.arange(5) % 3)] * 100)
    trainer = OrtClassifier(network(), **EXACT, warm_start=True)
    trainer.fit_batches(loader).fit_batches(loader)
    assert loader.read == list(range(6))
    assert 16 <= max(most) < 40


@pytest.mark.parametrize("batches", [BATCHES, RAGGED[:3]], ids=["one shape", "several"])
@pytest.mark.parametrize("seed", [0, None])
def test_a_resumed_fit_ends_with_the_same_bits(tmp_path, batches, seed):
    model = network() if batches is BATCHES else tagger()
    trainer = OrtClassifier(model, **EXACT | {"max_iter": 4, "random_state": seed})
    expected = pickle.loads(pickle.dumps(trainer.fit_batches(Epochs(batches))))
    with pytest.raises(Crash):
        trainer.set_params(checkpoint=tmp_path).fit_batches(Epochs(batches, fails_in=1))
    assert_same_weights(trainer.fit_batches(loader := Epochs(batches)), expected)
    assert loader.read[-4:] == [0, 1, 2, 3]
    assert loader.read.count(0) == 1  # For the fingerprint.
    assert not list(tmp_path.iterdir())


def test_an_entry_is_found_in_any_order_of_the_rows_but_not_for_other_rows(tmp_path):
    codes = np.unique(SHAPES, return_inverse=True)[1]
    trainer = OrtClassifier(network(), **EXACT, checkpoint=tmp_path)
    with pytest.raises(Crash):
        trainer.fit_batches(Epochs(cut(4, X, codes), fails_in=1))
    other = X.copy()
    other[-1, -1] += 1
    with pytest.warns(UserWarning, match="starts afresh"):
        trainer.fit_batches(Epochs(cut(4, other, codes)))
    assert list(tmp_path.iterdir())
    trainer.fit_batches(Epochs(cut(4, X[::-1], codes[::-1])))
    assert not list(tmp_path.iterdir())


class Once:
    def __init__(self):
        self.rest = iter(BATCHES)

    def __iter__(self):
        return self.rest


MANY = cut(2, X, SHAPES) * 2
WIDE = sparse.eye(4, 2**16, format="csr")


@pytest.mark.parametrize(
    ("options", "batches", "message"),
    [
        ({}, iter(BATCHES), "only once, but max_iter=3 reads it again.*or set max_iter=1"),
        ({"max_iter": 1, "checkpoint": "unused"}, iter(BATCHES), "but checkpoint reads it again"),
        ({"max_iter": 1, "head": "replace"}, iter(MANY), "Pass classes"),
        ({}, Once(), "gave no batch. It must start afresh"),
        ({}, [], "gave no batch"),
        ({}, X, "Whole arrays go to fit"),
        ({}, (X, SHAPES), "is one batch"),
        ({}, [(X, SHAPES, None, None)], "has 4 parts"),
        ({}, [(X, X, X)], r"has 3 parts, \[\[100, 4\].*several inputs in a dict"),
        ({}, [{"x": X, "labels": SHAPES}], "have no y. A batch must be"),
        ({}, [*BATCHES, (X[:0], SHAPES[:0])], "Batch 4 of batches has no rows"),
        ({}, [*MANY, (X * np.nan, SHAPES)], "In batch 100 of batches: Input X contains NaN"),
        ({}, [*BATCHES, (X, SHAPES, np.ones(100))], "Batch 4 .* sample weights"),
        ({"early_stopping": True}, BATCHES, "needs validation"),
        ({"learning_rate": LearningRateAdam(lazy=True)}, BATCHES, "lazy=True does not work"),
        ({"model": make_pipeline(StandardScaler(), MLPClassifier())}, BATCHES, "cannot be fitted"),
        ({"model": None}, [(WIDE, [0, 1, 0, 1])], "wide sparse"),
    ],
)
def test_what_does_not_fit_is_named(options, batches, message):
    with pytest.raises((ValueError, TypeError), match=message):
        OrtClassifier(**{"model": network()} | EXACT | options).fit_batches(batches)


def test_an_iterator_cannot_give_the_count_that_a_penalty_needs():
    with pytest.warns(UserWarning, match="cannot be counted"):
        OrtRegressor(Ridge(), **EXACT | {"max_iter": 1}).fit_batches(iter(cut(2, X, SIZES)))


@pytest.mark.parametrize(
    "wrap", [list, lambda rows: {"x": rows}, lambda rows: [x.tolist() for x in rows]]
)
def test_ragged_rows_in_fit_point_to_fit_batches(wrap):
    with pytest.raises(ValueError, match=r"different shapes, such as \[3.*fit_batches"):
        OrtClassifier(tagger()).fit(wrap([normal(3, 4), normal(5, 4)]), [[0] * 3, [1] * 5])


def test_a_long_update_that_nothing_guards_warns():
    trainer = OrtClassifier(network(), max_iter=6)
    with pytest.warns(UserWarning, match="cannot rehearse"):
        trainer.fit_batches(MANY)
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot rehearse")
        trainer.fit_batches(BATCHES)
        trainer.set_params(early_stopping=True).fit_batches(MANY, BATCHES)


def test_the_defaults_go_by_the_whole_of_a_loader_that_is_in_order():
    """The model knows the first 60 batches already."""
    rows, weights = normal(1200, 4), normal(4)
    y = rows @ weights + np.where(np.arange(1200) < 300, 0, rows @ normal(4, seed=1))
    deployed = Ridge(1e-6).fit(rows[:300], y[:300])
    trainer = OrtRegressor(deployed, max_iter=5).fit_batches(cut(5, rows, y))
    assert trainer.score(rows, y) > deployed.score(rows, y) + 0.2
    with pytest.warns(UserWarning, match="cannot be sampled"):
        OrtRegressor(deployed, max_iter=1, learning_penalty=None).fit_batches(iter(cut(5, rows, y)))


def test_a_short_first_batch_does_not_set_the_penalty():
    batches = [(X[:1], SHAPES[:1]), *BATCHES]
    trainer = OrtClassifier(MLPClassifier(alpha=0.6), **EXACT).fit_batches(batches)
    assert trainer._fitted.penalty.l2 == pytest.approx(0.6 / 30 / 2)


def test_labels_that_go_together_only_in_a_late_batch_are_multilabel():
    y = np.eye(3, dtype=int)[np.arange(100) % 3]
    y[-1] = 1
    assert OrtClassifier(**EXACT).fit_batches(cut(2, X, y)).predict(X).shape == (100, 3)


def test_a_loader_may_be_indexed_shared_with_validation_and_nest_its_sampler():
    class Indexed:
        batch_sampler = SimpleNamespace(sampler=Epochs([]))

        def __len__(self):
            return 25

        def __getitem__(self, number):
            return X[4 * number :][:4], SHAPES[4 * number :][:4]

    class Rewinding:
        """Like a DataLoader with persistent workers, it has one position for all its readers."""

        def __iter__(self):
            self.done = 0
            while self.done < 25:
                self.done += 1
                yield X[4 * self.done - 4 :][:4], np.arange(4) % 3

    assert OrtClassifier(network(), **EXACT).fit_batches(Indexed())._fitted.state.steps == 75
    assert Indexed.batch_sampler.sampler.epoch == 2
    trainer = OrtClassifier(network(), **EXACT, early_stopping=True)
    assert trainer.fit_batches(loader := Rewinding(), loader)._fitted.state.steps == 75


@pytest.mark.parametrize("size", [2, 8])
def test_targets_that_pytorch_collates_into_columns_are_refused(size):
    torch = pytest.importorskip("torch")
    loader = torch.utils.data.DataLoader([(row, [row[0], row[1]]) for row in X], size)
    with pytest.raises(ValueError, match="list of tensors as y"):
        OrtRegressor().fit_batches(loader)
