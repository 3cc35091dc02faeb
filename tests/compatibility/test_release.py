"""What release 0.1.0 wrote is still read, and what it computed is still computed."""

import io
import json
import pickle

import numpy as np
import onnx
import pytest
from sklearn.base import clone
from sklearn.metrics import r2_score

from tests.compatibility import scenarios
from tests.compatibility.scenarios import FOLDER, SAVED, SEEDED, STOPPED, examples, load, observe

#: The share of an array's largest entry by which another CPU's rounding may move any entry.
ROUNDING = 1e-4


def recorded(path, group):
    prefix = f"{group}/"
    return {k.removeprefix(prefix): a for k, a in load(path).items() if k.startswith(prefix)}


def assert_same(found, expected, tolerance=ROUNDING):
    assert expected
    assert list(found) == list(expected)
    for name, wanted in expected.items():
        if wanted.dtype.kind == "f":
            margin = tolerance * np.abs(wanted).max(initial=0)
            np.testing.assert_allclose(found[name], wanted, 0, margin, err_msg=name, strict=True)
        else:
            assert found[name].tolist() == wanted.tolist(), name


def assert_as_good(trainer, X, y, expected):
    """A new fit under "auto" makes its own plan, so its numbers are not those of the release."""
    found = observe(trainer, X)
    shaped = [name for name in expected if "losses" not in name]
    assert list(found) == list(expected)
    assert [found[name].shape for name in shaped] == [expected[name].shape for name in shaped]
    if y.dtype.kind == "f":
        assert r2_score(y, found["predict"]) > r2_score(y, expected["predict"]) - 0.02
    else:
        assert np.mean(found["predict"] == y) > np.mean(expected["predict"] == y) - 0.02


class WithoutPandas(pickle.Unpickler):
    def find_class(self, module, name):
        assert module.partition(".")[0] != "pandas", f"The pickle needs {module}.{name}."
        return super().find_class(module, name)


def unpickled(name):
    """The estimator, its features and its targets."""
    content = (FOLDER / "stopped" / name / "estimator.pickle").read_bytes()
    return WithoutPandas(io.BytesIO(content)).load(), *examples(*STOPPED[name][1:])


@pytest.mark.parametrize("name", STOPPED)
def test_a_pickle_has_the_same_attributes_and_predictions(name):
    trainer, X, _ = unpickled(name)
    expected = recorded(f"stopped/{name}/expected.npz", "stopped")
    assert_same(observe(trainer, X), expected, 1e-5)
    assert_same(observe(pickle.loads(pickle.dumps(trainer)), X), expected, 1e-5)


@pytest.mark.parametrize("name", ["pipeline", "auto_early_stopping"])
def test_a_pickle_still_checks_the_names_of_its_features(name):
    trainer, X, _ = unpickled(name)
    assert trainer.feature_names_in_.tolist() == scenarios.COLUMNS
    with pytest.raises(ValueError, match="mass"):
        trainer.predict(X.rename(columns={"mass": "weight"}))


@pytest.mark.parametrize("way", scenarios.CONTINUATIONS)
@pytest.mark.parametrize("name", STOPPED)
def test_a_pickle_goes_on_to_the_same_result(name, way):
    trainer, X, y = unpickled(name)
    before = observe(trainer, X)
    scenarios.CONTINUATIONS[way](trainer, X, y)
    if way == "warm_start" and trainer.learning_rate == "auto":
        assert_as_good(trainer, X, y, before)
        curve = before["train_losses_"]
        assert trainer.n_iter_ > len(curve)
        np.testing.assert_array_equal(trainer.train_losses_[: len(curve)], curve)
    else:
        assert_same(observe(trainer, X), recorded(f"stopped/{name}/expected.npz", way))


def copy_with_first_loss(entry, folder, loss):
    """Copy a checkpoint, with a mark in its loss curve that a new fit would not reproduce."""
    members = load(entry)
    header = json.loads(members["header"].tobytes())
    header["progress"]["train_losses"][0] = loss
    members["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    np.savez(folder / entry.name, **members)


@pytest.mark.parametrize("name", STOPPED)
def test_a_checkpoint_is_resumed_to_the_same_result(name, tmp_path):
    trainer, X, y = unpickled(name)
    expected = recorded(f"stopped/{name}/expected.npz", "resumed")
    expected["train_losses_"][0] *= 1.5
    (entry,) = (FOLDER / "stopped" / name / "checkpoint").iterdir()
    copy_with_first_loss(entry, tmp_path, expected["train_losses_"][0])

    resumed = clone(trainer).set_params(checkpoint=tmp_path).fit(X, y)
    assert not list(tmp_path.iterdir()), "The entry was not found: the fingerprint has changed."
    assert_same(observe(resumed, X), expected)


@pytest.mark.parametrize("name", SEEDED)
def test_a_seeded_fit_gives_the_same_weights_and_losses(name):
    trainer, *data = SEEDED[name]
    X, y = examples(*data)
    trainer, expected = clone(trainer).fit(X, y), recorded(f"seeded/{name}.npz", "fitted")
    if trainer.learning_rate == "auto":
        assert_as_good(trainer, X, y, expected)
    else:
        assert_same(observe(trainer, X), expected)


@pytest.mark.parametrize("use", scenarios.USES)
@pytest.mark.parametrize("name", SAVED)
def test_a_model_that_the_command_saved_gives_the_same_results(name, use, tmp_path):
    found = scenarios.USES[use](FOLDER / "saved" / name / "model.onnx", SAVED[name][1], tmp_path)
    assert_same(found, recorded(f"saved/{name}/expected.npz", use))


def test_the_state_of_an_exported_step_is_still_taken_over():
    state = scenarios.state_after_five_steps(onnx.load(FOLDER / "step" / "step.onnx"))
    assert_same(scenarios.after_loading(state), recorded("step/expected.npz", "loaded"))


def test_a_new_export_reaches_the_same_state_under_the_same_names(tmp_path):
    scenarios.step_owner().export_training_step(tmp_path / "step.onnx")
    state = scenarios.state_after_five_steps(onnx.load(tmp_path / "step.onnx"))
    assert_same(state, recorded("step/expected.npz", "state"))


def test_a_fit_of_a_file_that_the_release_misread_opens_with_warnings():
    """Its file is Clip(Sigmoid(z - mean(z))), which the release ran on one row at a time."""
    with pytest.warns(UserWarning, match="fitted by onnxtrain 0.1.0") as caught:
        trainer = pickle.loads((FOLDER / "misread.pickle").read_bytes())
    mixing, squashing = (str(each.message) for each in caught)
    assert "affect each other at ReduceMean" in mixing
    assert "took the probabilities in 'y' for scores" in squashing
    np.testing.assert_allclose(trainer.predict_proba([[1.0, 2.0]])[0, 1], 1 / (1 + np.exp(-0.5)))
