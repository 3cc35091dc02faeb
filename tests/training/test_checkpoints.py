import io
import os
import pickle
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from sklearn.neural_network import MLPClassifier

from onnxtrain import BaseLearningLoss, BaseLearningPenalty, LearningRateAdam, OrtClassifier
from onnxtrain.estimator import fingerprint
from onnxtrain.training import checkpoint
from onnxtrain.training.trainer import LocalTrainer
from tests.estimator.samples import CODES, X, assert_same_weights, network
from tests.support import require_extra

FIXTURES = Path(__file__).parents[1] / "fixtures"
SETTINGS = {"batch_size": 16, "max_iter": 12, "random_state": 0}


class Crash(Exception):
    pass


def fit_until(trainer, epochs, error=Crash, rows=X, y=CODES):
    """Fit, but fail in the middle of the epoch after `epochs`. Returns how many it ran."""
    start, count = LocalTrainer.start, []

    def fail_in_time(done, total):
        if len(count) == epochs:
            raise error

    def started(self, state, batches, progress):
        epoch = start(self, state, batches, fail_in_time)
        return lambda *arguments: (epoch(*arguments), count.append(1))[0]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(LocalTrainer, "start", started)
        patch.setattr(checkpoint, "_WORK_PER_SAVE", -1)
        if epochs is None:
            trainer.fit(rows, y)
        else:
            with pytest.raises(error):
                trainer.fit(rows, y)
    return len(count)


@pytest.mark.parametrize(
    "options",
    [
        {"model": MLPClassifier((6,))},
        {"model": network(), "head": "replace", "learning_rate": "nesterov"},
        {"model": network("y = Dropout(z)"), "train_mode": True, "learning_rate": "adam"},
        {
            "learning_rate": LearningRateAdam(1, learning_rate="adaptive"),
            "early_stopping": True,
            "n_iter_no_change": 2,
        },
    ],
    ids=["auto", "head", "dropout", "stopping"],
)
@pytest.mark.slow
def test_a_resumed_fit_ends_with_the_same_bits(options, engine, tmp_path):
    rows = X * [1, 50, 1, 1]
    whole = OrtClassifier(**options, **SETTINGS).fit(rows, CODES)
    trainer = clone(whole).set_params(checkpoint=tmp_path)
    fit_until(clone(trainer), 3, rows=rows)
    fit_until(clone(trainer), 4, rows=rows)

    assert fit_until(trainer, None, rows=rows) == whole.n_iter_ - 7
    assert_same_weights(trainer, whole)
    assert trainer.train_losses_.tolist() == whole.train_losses_.tolist()
    assert trainer.validation_losses_.tolist() == whole.validation_losses_.tolist()
    assert not list(tmp_path.iterdir())


def test_a_fit_without_a_seed_resumes(tmp_path):
    trainer = OrtClassifier(learning_rate="adam", max_iter=12, checkpoint=tmp_path)
    fit_until(trainer, 5)
    assert fit_until(trainer, None) == 7
    assert trainer.train_losses_[0] != clone(trainer).fit(X, CODES).train_losses_[0]


class Scaled(BaseLearningLoss):
    def loss(self, g, predicted, expected):
        return (predicted - expected) ** 2


def edited_loss():
    class Scaled(BaseLearningLoss):
        def loss(self, g, predicted, expected):
            return (predicted - expected) ** 4

    return Scaled()


def test_another_fits_entry_is_never_used(tmp_path):
    rule = LearningRateAdam(learning_rate=lambda epoch: 0.01)
    trainer = OrtClassifier(
        network(),
        learning_rate=rule,
        learning_loss=Scaled(),
        checkpoint=tmp_path,
        tol=None,
        **SETTINGS,
    )
    fit_until(trainer, 5)
    for change in (
        {"model": network(opset=13)},
        {"weights_to_train": 1},
        {"learning_rate__learning_rate": lambda epoch: 0.02},
        {"learning_rate__beta_1": 0.8},
        {"learning_loss": edited_loss()},
        {"learning_penalty": "elastic"},
        {"class_weight": {0: 2}},
        {"batch_size": 17},
        {"random_state": 1},
    ):
        assert fit_until(clone(trainer).set_params(**change), None) == 12, change
    assert fit_until(trainer, None, rows=X + (np.arange(90) == 77)[:, None]) == 12
    assert fit_until(trainer, None, y=CODES[::-1]) == 12
    GridSearchCV(trainer, {"batch_size": [8, 16]}, cv=2, refit=False).fit(X, CODES)
    assert fit_until(trainer.set_params(verbose=1), None) == 7


def test_a_damaged_entry_is_refused_by_name(tmp_path):
    trainer = OrtClassifier(network(), learning_rate="adam", checkpoint=tmp_path, **SETTINGS)
    fit_until(trainer, 2)
    (path,) = tmp_path.iterdir()
    content = path.read_bytes()
    with np.load(path) as members:
        place = content.index(members["weights.0"].tobytes())
    flipped = content[:place] + bytes([content[place] ^ 1]) + content[place + 1 :]
    for damaged in (b"", content[:-30], flipped, pickle.dumps({})):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=f"{path.name} cannot be used"):
            trainer.fit(X, CODES)


def test_a_full_disk_leaves_the_previous_save(tmp_path, monkeypatch):
    trainer = OrtClassifier(network(), learning_rate="adam", checkpoint=tmp_path, **SETTINGS)
    fit_until(trainer, 2)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}

    def full(file, **members):
        file.write(b"PK")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(np, "savez", full)
    with pytest.warns(UserWarning, match="No space left"):
        fit_until(trainer, 3)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


@pytest.mark.parametrize("epochs", [1, 2, 3])
def test_ctrl_c_keeps_the_last_whole_epoch(epochs, engine, monkeypatch):
    monkeypatch.setattr("onnxtrain.runtime.ort.program._CALL_STEPS", 1)
    trainer = OrtClassifier(network(), learning_rate="adam", **SETTINGS)
    fit_until(trainer, epochs, KeyboardInterrupt)
    assert_same_weights(trainer, clone(trainer).set_params(max_iter=epochs).fit(X, CODES))
    trainer.set_params(warm_start=True, max_iter=12 - epochs).fit(X, CODES)
    assert_same_weights(trainer, clone(trainer).set_params(max_iter=12).fit(X, CODES))


KILLED = """
import os, pickle, signal, sys, time
import numpy as np
from onnxtrain.training import checkpoint

checkpoint._WORK_PER_SAVE = -1  # Most of the time is then spent in the middle of a save.
trainer, X, y = pickle.load(sys.stdin.buffer)
for delay in np.linspace(0.05, 0.3, 8):
    if not (child := os.fork()):
        trainer.fit(X, y)
        os._exit(0)
    while not os.listdir(trainer.checkpoint):
        time.sleep(0.01)
    time.sleep(delay)
    os.kill(child, signal.SIGKILL)
    assert os.waitpid(child, 0)[1] == signal.SIGKILL
"""


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(signal, "SIGKILL") or not hasattr(os, "fork"), reason="needs fork")
def test_sigkill_at_any_moment_of_a_compiled_fit(tmp_path):
    require_extra("jit")
    trainer = OrtClassifier(
        MLPClassifier((6,)), max_iter=3000, tol=None, random_state=0, checkpoint=tmp_path, jit=True
    )
    subprocess.run(
        [sys.executable, "-c", KILLED], input=pickle.dumps((trainer, X, CODES)), check=True
    )
    (entry,) = tmp_path.glob("*.npz")
    assert 0 < checkpoint.read_state(entry, entry.stem).epoch < 3000
    assert_same_weights(trainer.fit(X, CODES), clone(trainer).fit(X, CODES))
    assert not list(tmp_path.iterdir())


def test_the_files_of_format_1_still_load(tmp_path):
    """Both were made from `trainer`, stopped after 3 of its 6 epochs. They must never be remade."""
    with np.load(FIXTURES / "format1" / "expected.npz") as expected:
        rows, y, after_3, after_6 = (expected[key] for key in ("X", "y", "after_3", "after_6"))
    trainer = pickle.loads((FIXTURES / "format1" / "estimator.pickle").read_bytes())
    np.testing.assert_allclose(trainer.predict_proba(rows), after_3, atol=1e-6)
    assert trainer.classes_.tolist() == ["a", "b", "c"]

    shutil.copytree(FIXTURES / "format1" / "checkpoint", tmp_path, dirs_exist_ok=True)
    resumed = clone(trainer).set_params(checkpoint=tmp_path)
    assert fit_until(resumed, None, rows=rows, y=y) == 3
    for _ in range(3):
        trainer.partial_fit(rows, y)
    for finished in (trainer, resumed):
        np.testing.assert_allclose(finished.predict_proba(rows), after_6, atol=1e-5)


def test_a_class_attribute_of_a_loss_is_part_of_the_fingerprint(tmp_path):
    class Power(BaseLearningLoss):
        exponent = 2

        def loss(self, g, predicted, expected):
            return (predicted - expected) ** self.exponent

    options = {"learning_loss": Power(), "learning_rate": "adam", "tol": None, **SETTINGS}
    trainer = OrtClassifier(network(), checkpoint=tmp_path, **options)
    fit_until(trainer, 5)
    Power.exponent = 4
    assert fit_until(trainer, None) == 12
    Power.exponent = 2
    assert fit_until(trainer, None) == 7


def test_code_that_builds_the_same_graph_finds_the_entry(tmp_path):
    class Renamed(BaseLearningLoss):
        def loss(self, g, predicted, expected):
            residual = predicted - expected
            return residual * residual

    options = {"learning_loss": Scaled(), "learning_rate": "adam", "tol": None, **SETTINGS}
    trainer = OrtClassifier(network(), checkpoint=tmp_path, **options)
    fit_until(trainer, 5)
    assert fit_until(trainer.set_params(learning_loss=Renamed()), None) == 7


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({}, "1de2a6c8384336c8ee9205cb74e7275ed5db76cc"),
        (
            {"learning_rate": "sgd", "learning_loss": "hinge"},
            "4d59b60e00ee199e56b3d78457be3a63cd96d78b",
        ),
        (
            {"learning_rate": "nesterov", "learning_penalty": "elastic"},
            "cb8caa4544ffc80f20bc5f9d556dbc9192de627e",
        ),
    ],
)
def test_fingerprints_never_change(options, name, tmp_path):
    """Users' entries are found by these names. A change needs a way to compute the old ones."""
    rows = np.arange(360.0).reshape(90, 4) % 7
    trainer = OrtClassifier(checkpoint=tmp_path, **options, **SETTINGS)
    fit_until(trainer, 1, rows=rows, y=np.arange(90) % 3)
    assert [path.stem for path in tmp_path.iterdir()] == [name]


def test_a_pickle_names_only_modules_that_released_pickles_keep_in_place():
    named = set()

    class Watching(pickle.Unpickler):
        def find_class(self, module, name):
            named.add(f"{module}.{name}")
            return super().find_class(module, name)

    trainer = OrtClassifier(network(), learning_rate=LearningRateAdam(), **SETTINGS).fit(X, CODES)
    twin = Watching(io.BytesIO(pickle.dumps(trainer))).load()
    ours = {name for name in named if name.startswith("onnxtrain")}
    assert ours == {"onnxtrain.estimator.fitted.blank", "onnxtrain.learning.rates.LearningRateAdam"}
    np.testing.assert_array_equal(twin.predict_proba(X), trainer.predict_proba(X))


class Listed(LearningRateAdam):
    """Hands out its step sizes one by one, and has fewer than a long fit would need."""

    def step_size(self, epoch, n_epochs):
        self.left = getattr(self, "left", [0.1 / (n + 1) for n in range(30)])
        return self.left.pop(0)


def test_the_fingerprint_does_not_use_up_a_rules_step_sizes(tmp_path):
    options = SETTINGS | {"max_iter": 100, "tol": 10, "n_iter_no_change": 2}
    plain = OrtClassifier(network(), learning_rate=Listed(), **options)
    assert_same_weights(
        clone(plain).set_params(checkpoint=tmp_path).fit(X, CODES), plain.fit(X, CODES)
    )


STRENGTH = 0.1


class Global(BaseLearningPenalty):
    def penalty(self, g, weight):
        return STRENGTH * g.sum(weight * weight)


class Decaying(LearningRateAdam):
    decay = 0.9

    def step_size(self, epoch, n_epochs):
        return 0.01 * self.decay**epoch


def test_what_a_penalty_or_a_rule_reads_outside_itself_is_part_of_the_fingerprint(tmp_path):
    options = {"learning_penalty": Global(), "learning_rate": Decaying(), "tol": None, **SETTINGS}
    trainer = OrtClassifier(network(), checkpoint=tmp_path, **options)
    fit_until(trainer, 5)
    for target in ((sys.modules[__name__], "STRENGTH"), (Decaying, "decay")):
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(*target, 0.5)
            assert fit_until(trainer, None) == 12
    assert fit_until(trainer, None) == 7


def test_a_released_entry_warns_that_it_cannot_vouch_for_a_users_class(tmp_path, monkeypatch):
    def released_name(folder, model, data, others):
        components = [model.loss, model.penalty, model.schedule.rule]
        return fingerprint._digest(model, data, others, components)[:32]

    options = {"learning_loss": Scaled(), "learning_rate": "adam", "tol": None, **SETTINGS}
    trainer = OrtClassifier(network(), checkpoint=tmp_path, **options)
    with monkeypatch.context() as patch:
        patch.setattr("onnxtrain.estimator.fit.entry_name", released_name)
        fit_until(trainer, 5)
    with pytest.warns(UserWarning, match="class attributes or globals that Scaled reads"):
        assert fit_until(trainer, None) == 7


def test_a_folder_that_has_become_read_only_loses_no_fit(tmp_path, monkeypatch):
    trainer = OrtClassifier(network(), learning_rate="adam", checkpoint=tmp_path, **SETTINGS)
    fit_until(trainer, 2)

    def denied(path, *arguments, **options):
        raise PermissionError(13, "Permission denied", str(path))

    with monkeypatch.context() as patch:  # Permissions would not hold for root.
        patch.setattr(Path, "unlink", denied)
        patch.setattr("onnxtrain.atomic.open", denied, raising=False)
        with pytest.warns(UserWarning, match="could not be (saved|removed): Permission") as caught:
            trainer.fit(X, CODES)
    assert "could not be removed" in str(caught[-1].message)
    assert_same_weights(trainer, clone(trainer).set_params(checkpoint=None).fit(X, CODES))
