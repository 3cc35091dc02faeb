"""Record tests/fixtures/release-0.1.0, with the package as it was at commit 3245730.

The files hold later releases to that one, so they must never be remade with newer code. To record
a new scenario, put this folder and the fixtures in a checkout of that commit, and run this from
its root. Files that exist are left as they are::

    python -m tests.compatibility.record
"""

import contextlib
import copy
import io
import pickle
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import onnx
from sklearn.base import clone
from tqdm.auto import tqdm

import onnxtrain
from tests.compatibility import scenarios
from tests.compatibility.scenarios import FOLDER, examples, observe
from tests.support import normal

COMMIT = "3245730"


def check_release():
    package = Path(onnxtrain.__file__).parent
    if subprocess.run(["git", "diff", "--quiet", COMMIT, "--", "."], cwd=package).returncode:
        raise SystemExit(f"{package} is not as it was at commit {COMMIT}.")


def save(path, **groups):
    """Save groups of arrays in one file, as ``<group>/<name>``."""
    arrays = {f"{group}/{k}": a for group, members in groups.items() for k, a in members.items()}
    np.savez_compressed(path, allow_pickle=False, **arrays)


def record_data(path):
    rng = np.random.default_rng(0)
    scaled, images = normal(60, 4), normal(60, 1, 6, 6).round(1)
    ids = rng.integers(1, 12, (60, 5))
    mask = (np.arange(5) < rng.integers(2, 6, (60, 1))).astype(np.int64)
    codes = scaled[:, :3].argmax(1)
    np.savez_compressed(
        path,
        scaled=scaled,
        # Means far larger than the spreads would cancel in float32, and magnify its rounding.
        unscaled=scaled * [1, 50, 0.02, 300] + [0, 150, 0.04, -600],
        images=images,
        ids=ids * mask,
        attention_mask=mask,
        species=np.array(["wren", "crow", "lark"])[codes],
        noisy=np.where(rng.random(60) < 0.6, rng.integers(0, 3, 60), codes),
        price=500 + scaled @ [40, -20, 10, 5],
        band=images.reshape(60, 3, 12).sum(2).argmax(1),
        topic=np.where(ids[:, 0] > 6, "high", "low"),
        tags=np.where(mask, ids % 3, -100),
    )


def interrupt(trainer, X, y):
    """Fit, and press Ctrl-C as the progress bar counts the last epoch to keep."""
    counted = [None] * (scenarios.STOPPED_AFTER - 1) + [KeyboardInterrupt]
    with (
        mock.patch.object(tqdm, "update", side_effect=counted),
        contextlib.redirect_stderr(io.StringIO()),
        contextlib.suppress(KeyboardInterrupt),
    ):
        trainer.set_params(verbose=1).fit(X, y)
    assert trainer.n_iter_ == scenarios.STOPPED_AFTER
    return trainer.set_params(verbose=0)


def record_stopped(folder, trainer, X, y):
    folder.mkdir(parents=True)
    trainer = interrupt(clone(trainer).set_params(checkpoint=folder), X, y)
    trainer.set_params(checkpoint=None)
    (folder / "estimator.pickle").write_bytes(pickle.dumps(trainer, protocol=5))
    groups = {"stopped": observe(trainer, X)}
    for name, go_on in scenarios.CONTINUATIONS.items():
        groups[name] = observe(go_on(copy.deepcopy(trainer), X, y), X)
    (entry,) = folder.glob("*.npz")
    with tempfile.TemporaryDirectory() as scratch:
        (Path(scratch) / entry.name).write_bytes(entry.read_bytes())
        groups["resumed"] = observe(clone(trainer).set_params(checkpoint=scratch).fit(X, y), X)
        assert not list(Path(scratch).iterdir())
    (folder / "checkpoint").mkdir()
    entry.rename(folder / "checkpoint" / entry.name)
    save(folder / "expected.npz", **groups)


def record_seeded(path, trainer, X, y):
    path.parent.mkdir(exist_ok=True)
    save(path, fitted=observe(clone(trainer).fit(X, y), X))


def record_saved(folder, model, target, flags):
    folder.mkdir(parents=True)
    saved = folder / "model.onnx"
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        onnx.save(model, start := scratch / "start.onnx")
        table = scenarios.write_table(scratch / "table.csv", [*scenarios.COLUMNS, target])
        flags = f"--target {target} {flags} {scenarios.FIT_FLAGS}"
        scenarios.command("fit", start, table, "-o", saved, flags=flags)
        groups = {name: use(saved, target, scratch) for name, use in scenarios.USES.items()}
    save(folder / "expected.npz", **groups)


def record_step(folder):
    folder.mkdir()
    scenarios.step_owner().export_training_step(folder / "step.onnx")
    state = scenarios.state_after_five_steps(onnx.load(folder / "step.onnx"))
    save(folder / "expected.npz", state=state, loaded=scenarios.after_loading(state))


def main():
    def unless_recorded(record, name, *arguments):
        if not (FOLDER / name).exists():
            record(FOLDER / name, *arguments)
            print(f"Recorded {name}")

    check_release()
    FOLDER.mkdir(exist_ok=True)
    unless_recorded(record_data, "data.npz")
    for name, (trainer, *data) in scenarios.STOPPED.items():
        unless_recorded(record_stopped, f"stopped/{name}", trainer, *examples(*data))
    for name, (trainer, *data) in scenarios.SEEDED.items():
        unless_recorded(record_seeded, f"seeded/{name}.npz", trainer, *examples(*data))
    for name, scenario in scenarios.SAVED.items():
        unless_recorded(record_saved, f"saved/{name}", *scenario)
    unless_recorded(record_step, "step")


if __name__ == "__main__":
    main()
