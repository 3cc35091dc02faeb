import errno
import io
import os
from pathlib import Path

import numpy as np
import onnx
import pytest

from tests.cli import samples
from tests.cli.samples import QUICK, X, columns_of, weights_of

parquet = pytest.importorskip("pyarrow.parquet")
FIT = f"fit model.onnx data.csv --target y {QUICK}"


@pytest.fixture(autouse=True)
def _files(_in_empty_folder):
    model = samples.linear(width=1)
    onnx.save(model, "model.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    samples.table(y=X[:, 0])


def folder():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("-o ./model.onnx", "is the model that is being read"),
        ("-o link.onnx", "is the model that is being read"),
        ("-o w.bin", "is where model.onnx keeps its weights"),
        ("-o out.onnx --plot data.csv", "is the data"),
        ("-o out.png --plot ./out.png", "cannot both be written"),
        ("-o nowhere/out.onnx", "does not exist"),
        ("-o .", "is a folder"),
    ],
)
def test_a_bad_destination_is_refused(fail, flags, message):
    os.link("model.onnx", "link.onnx")
    before = folder()
    assert message in fail(f"{FIT} {flags}")
    assert folder() == before


def test_predictions_do_not_replace_the_data(fail):
    assert "--overwrite-input" in fail("predict model.onnx data.csv -o data.csv")


def test_the_input_is_replaced_when_asked_and_keeps_its_permissions(succeed):
    Path("model.onnx").chmod(0o600)
    before, mode = folder(), Path("model.onnx").stat().st_mode
    succeed(f"{FIT} -o model.onnx --overwrite-input")
    assert Path("model.onnx").stat().st_mode == mode
    assert Path("w.bin").read_bytes() == before["w.bin"]
    Path("w.bin").unlink()
    np.testing.assert_allclose(weights_of("model.onnx")["W"].ravel(), [1, 0, 0], atol=0.3)


@pytest.mark.parametrize(
    ("where", "error", "status", "message"),
    [
        ("os.fsync", OSError(errno.ENOSPC, "No space left"), 1, "error: out.onnx: No space left."),
        ("os.fsync", KeyboardInterrupt(), 130, "interrupted."),
        (
            "onnxtrain.cli.commands.fit.fit_model",
            KeyboardInterrupt(),
            130,
            "interrupted. No model was written. With --checkpoint FOLDER, a fit can be resumed.",
        ),
    ],
)
def test_a_failure_leaves_the_last_result(command, monkeypatch, where, error, status, message):
    def stop(*arguments, **keywords):
        raise error

    Path("out.onnx").write_bytes(b"earlier")
    before = folder()
    monkeypatch.setattr(where, stop)
    assert command(f"{FIT} -o out.onnx") == (status, "", f"onnxtrain: {message}\n")
    assert folder() == before


def test_the_checkpoint_stays_until_the_model_is_written(succeed, fail, monkeypatch):
    def full_disk(path):
        raise OSError(errno.ENOSPC, "No space left", path)

    succeed(f"{FIT} -o expected.onnx")
    line = f"{FIT} -o out.onnx --checkpoint saved"
    with monkeypatch.context() as patch:
        patch.setattr("onnxtrain.graph.io.save.atomic_write", full_disk)
        assert "No space left" in fail(line)
    assert len(list(Path("saved").iterdir())) == 1
    succeed(line)
    assert not list(Path("saved").iterdir())
    assert Path("out.onnx").read_bytes() == Path("expected.onnx").read_bytes()


@pytest.mark.skipif(not hasattr(os, "mkfifo"), reason="needs named pipes")
def test_a_pipe_is_written_to_and_not_replaced(succeed):
    os.mkfifo("pipe")
    with open(os.open("pipe", os.O_RDONLY | os.O_NONBLOCK)) as pipe:
        succeed("predict model.onnx data.csv --ignore y -o pipe")
        assert len(pipe.readlines()) == 61


def test_a_name_that_the_console_cannot_show_is_escaped(succeed, monkeypatch):
    samples.write_csv("data.csv", {"é": X[:, 0], "b": X[:, 1], "c": X[:, 2], "y": X[:, 0]})
    console = io.TextIOWrapper(io.BytesIO(), "ascii")
    with monkeypatch.context() as patch:
        patch.setattr("sys.stdout", console)
        succeed(f"{FIT} -o out.onnx")
    assert rb"Features: '\xe9', 'b', 'c'" in console.buffer.getvalue()


def test_text_cannot_become_a_formula(succeed):
    risky, safe = ["=1+1", "+A1", "-2+3", "@SUM(A1)"], ["-7", "a;=1", 'a "b"', "é"]
    samples.table(rows=slice(8), **{"=note": risky + safe})
    predict = "predict model.onnx data.csv --ignore =note --keep =note"
    printed = succeed(predict).out
    assert columns_of(printed)["'=note"] == [f"'{text}" for text in risky] + safe
    assert '"a;=1"' in printed
    succeed(f"{predict} -o out.parquet")
    assert parquet.read_table("out.parquet")["=note"].to_pylist() == risky + safe
    succeed(f"{predict} -o out.tsv")
    assert Path("out.tsv").read_text(encoding="utf-8") == printed.replace(",", "\t")
