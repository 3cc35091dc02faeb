import inspect
import subprocess
import sys

import pytest

from onnxtrain import OrtGradientForwardBackwardOptimizer
from onnxtrain.cli import main
from tests.cli import samples


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "onnxtrain", "fit", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert "--target" in done.stdout
    assert "onnxtrain.cli" in imported
    assert not imported & {"onnx", "sklearn", "onnxruntime", "numpy", "pyarrow"}
    assert "charset_normalizer" not in imported


def test_the_parameters_of_the_estimator_have_flags(capsys):
    with pytest.raises(SystemExit):
        main(["fit", "--help"])
    flags = capsys.readouterr().out.replace(",", " ").split()
    names = inspect.signature(OrtGradientForwardBackwardOptimizer).parameters
    missing = {name for name in names if f"--{name.replace('_', '-')}" not in flags}
    # The command line trains one output.
    assert missing == {"model", "warm_start", "autodiff", "loss_weights"}


@pytest.mark.parametrize(
    "flags", ["--max 3", "--validation-fraction 1", "--learning-rate adam:1", "--separator ab"]
)
def test_flags_that_cannot_be_parsed(flags):
    with pytest.raises(SystemExit, match="2"):
        main(f"fit model.onnx data.csv --target y -o out.onnx {flags}".split())


@pytest.mark.parametrize(
    ("module", "flags", "extra"),
    [
        ("pyarrow", "", "cli"),
        ("charset_normalizer", "", "cli"),
        ("matplotlib", "--plot a.png", "plot"),
    ],
)
def test_a_missing_extra_gives_its_install_line(fail, monkeypatch, module, flags, extra):
    samples.linear()
    for name in [module, *(name for name in sys.modules if name.startswith(f"{module}."))]:
        monkeypatch.setitem(sys.modules, name, None)
    monkeypatch.delitem(sys.modules, "onnxtrain.cli.tables.delimited", raising=False)
    message = fail(f"fit model.onnx data.csv --target y -o out.onnx {flags}")
    assert f'pip install ".[{extra}]"' in message
