"""Save a fit's state, so that a run that is killed can go on to the same result.

An entry is one ``.npz`` file, named after the fit's fingerprint. Its member ``header`` is JSON
with the format version, the fingerprint, the counters, and the names of the arrays, which are the
other members. Nothing in it is pickled.
"""

import json
import os
import time
import zipfile
import zlib
from pathlib import Path
from typing import Any

import numpy as np

from onnxtrain.atomic import atomic_write
from onnxtrain.errors import warn
from onnxtrain.graph import Array
from onnxtrain.training.callbacks import Callback
from onnxtrain.training.state import TrainState

#: The version of the format. A change needs a migration in `read_state`. Format 1 has no plan.
FORMAT = 2
_ARRAYS = ("weights", "memory", "best_weights")
# Training goes on for this many times as long as a save took, before the next.
_WORK_PER_SAVE = 40


class Checkpoint(Callback):
    """One fit's entry in a folder that many fits may share."""

    def __init__(self, folder: str | os.PathLike[str], fingerprint: str) -> None:
        self.fingerprint = fingerprint
        self.path = Path(folder) / f"{fingerprint}.npz"
        self.path.parent.mkdir(parents=True, exist_ok=True)
        self._next_save = 0.0
        #: The state that an earlier run of the fit has left.
        self.saved = read_state(self.path, fingerprint) if self.path.exists() else None

    def on_epoch_end(self, state: TrainState) -> TrainState:
        """Save the first epoch, and later ones as often as is cheap."""
        if (started := time.monotonic()) >= self._next_save:
            self.save(state)
            self._next_save = started + (1 + _WORK_PER_SAVE) * (time.monotonic() - started)
        return state

    def save(self, state: TrainState) -> None:
        """Write the entry. A failure leaves the previous one whole, and does not stop the fit."""
        try:
            with atomic_write(self.path) as file:
                np.savez(file, allow_pickle=False, **_members(state.save(), self.fingerprint))
        except OSError as error:
            warn(f"The checkpoint {self.path} could not be saved: {error.strerror}")

    def remove(self) -> None:
        """Remove the entry, with any drafts that killed runs left. A failure only warns."""
        try:
            for path in self.path.parent.glob(f"{self.fingerprint}.*"):
                path.unlink(missing_ok=True)
        except OSError as error:
            warn(
                f"The fit is complete, but its checkpoint {error.filename} could not be removed: "
                f"{error.strerror}. Delete it, or the same fit will go on from it next time."
            )


def _members(state: dict[str, Any], fingerprint: str) -> dict[str, Array]:
    members: dict[str, Array] = {}
    for group in _ARRAYS:
        if state[group] is not None:
            members |= {f"{group}.{i}": array for i, array in enumerate(state[group].values())}
            state[group] = list(state[group])
    header = {"format": FORMAT, "fingerprint": fingerprint, "progress": state}
    return {"header": np.frombuffer(json.dumps(header).encode(), np.uint8), **members}


def read_state(path: Path, fingerprint: str) -> TrainState:
    """Read an entry. Raise ValueError if it is damaged, which the checksums of its members show."""
    try:
        with path.open("rb") as file, np.load(file, allow_pickle=False) as members:
            header = json.loads(members["header"].tobytes())
            if header["format"] > FORMAT:
                raise ValueError(f"its format {header['format']} needs a newer onnxtrain")
            if header["fingerprint"] != fingerprint:
                raise ValueError("it belongs to another fit")
            state: dict[str, Any] = header["progress"]
            for group in _ARRAYS:
                if state[group] is not None:
                    state[group] = {n: members[f"{group}.{i}"] for i, n in enumerate(state[group])}
            return TrainState.load(state)
    except (FileNotFoundError, PermissionError):
        raise
    except (
        ValueError, KeyError, TypeError, EOFError, OSError, RuntimeError, SyntaxError,
        zipfile.BadZipFile, zlib.error,
    ) as error:  # fmt: skip
        raise ValueError(
            f"The checkpoint {path} cannot be used: {error}. Delete it to start this fit again."
        ) from error
