"""The code in the README and the manual, and the examples, run as they stand."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_of_a_page(page, tmp_path):
    """In a process of its own, since pages register rules and start clusters."""
    (script := tmp_path / "page.py").write_text("\n".join(BLOCK.findall(page.read_text())))
    result = subprocess.run([sys.executable, script], cwd=tmp_path, capture_output=True, text=True)
    if missing := re.search(r"No module named '(?!onnxtrain)(\w+)", result.stderr):
        pytest.skip(f"needs {missing[1]}")
    assert result.returncode == 0, result.stderr


@pytest.fixture
def percentages(tmp_path, monkeypatch, capsys):
    """Runs an example, and returns the percentages that it prints."""

    def run(name):
        monkeypatch.chdir(tmp_path)
        runpy.run_path(ROOT / "examples" / name, run_name="__main__")
        run.output = capsys.readouterr().out
        return [float(number) for number in re.findall(r"([\d.]+)%", run.output)]

    return run


@pytest.mark.parametrize("name", ["quickstart.py", "grid_search.py"])
def test_the_exported_file_is_as_good_as_the_estimator(percentages, name):
    trained, exported = percentages(name)
    assert trained == exported > 94


def test_updating_a_deployed_model(percentages):
    before, after = percentages("update_deployed_model.py")
    assert before < 60 < 85 < after


def test_own_classes(percentages):
    assert percentages("own_classes.py") == [pytest.approx(90, abs=1)]


@pytest.mark.slow
@pytest.mark.download
def test_fashion_mnist(percentages):
    assert percentages("fashion_mnist.py")[0] > 87
    assert "same label for 10000 of 10000" in percentages.output
