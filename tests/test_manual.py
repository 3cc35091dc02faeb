"""The code in the README and the manual, and the examples, run as they stand."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support import EXTRAS, require_extra

ROOT = Path(__file__).parents[1]
BLOCK = re.compile(r"^```python\n(.*?)^```", re.DOTALL | re.MULTILINE)
PAGES = [
    p for p in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if BLOCK.search(p.read_text())
]
#: The extras that the code of a page may use. Any other missing module is an error.
PAGE_EXTRAS = {"gradients.md": ["pyop", "torch"], "large-data.md": ["dask"]}


def run_code(code, folder, extras=()):
    """In a process of its own, since pages register rules and start clusters."""
    (script := folder / "page.py").write_text(code)
    result = subprocess.run([sys.executable, script], cwd=folder, capture_output=True, text=True)
    missing = re.findall(r"No module named '(\w+)'", result.stderr)
    for extra in extras:
        if result.returncode and missing and missing[-1] in EXTRAS[extra]:
            require_extra(extra)
    assert result.returncode == 0, result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_code_of_a_page(page, tmp_path):
    run_code("\n".join(BLOCK.findall(page.read_text())), tmp_path, PAGE_EXTRAS.get(page.name, ()))


@pytest.mark.parametrize(
    ("code", "extras", "required", "outcome"),
    [
        ("import absent", ["optional"], "0", pytest.skip.Exception),
        ("import absent", ["optional"], "1", pytest.fail.Exception),
        ("import absent", [], "0", AssertionError),
        ("import misspelt", ["optional"], "0", AssertionError),
        ("import onnxtrain.absent", ["optional"], "0", AssertionError),
        ("1 / 0; import absent", ["optional"], "0", AssertionError),
    ],
)
def test_only_a_named_extra_excuses_a_page(code, extras, required, outcome, tmp_path, monkeypatch):
    monkeypatch.setitem(EXTRAS, "optional", ["absent"])
    monkeypatch.setenv("ONNXTRAIN_REQUIRE_EXTRAS", required)
    with pytest.raises((AssertionError, pytest.fail.Exception, pytest.skip.Exception)) as raised:
        run_code(code, tmp_path, extras)
    assert raised.type is outcome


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


@pytest.mark.slow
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
