from typing import NamedTuple

import pytest

from onnxtrain.cli import main


class Outcome(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def command(capsys):
    """Runs a command line, whose words have no spaces."""

    def run(line):
        status = main(line.split())
        return Outcome(status, *capsys.readouterr())

    return run


@pytest.fixture
def succeed(command):
    def run(line):
        outcome = command(line)
        assert outcome.status == 0, outcome.err
        return outcome

    return run


@pytest.fixture
def fail(command):
    """Runs a command line that must end in one error, and returns that."""

    def run(line):
        outcome = command(line)
        assert (outcome.status, outcome.out, outcome.err.count("error: ")) == (1, "", 1)
        return outcome.err.partition("error: ")[2]

    return run
