"""The package's shape: no import circles above the engine, and no heaps of files."""

import ast
import graphlib
from collections import Counter
from pathlib import Path

import pytest

import onnxtrain

ROOT = Path(onnxtrain.__file__).parent
FILES = {
    ".".join(path.relative_to(ROOT.parent).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
}


def imported(source):
    """The modules that `source` imports anywhere, in functions and under TYPE_CHECKING too."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert not node.level, "A relative import would not be followed."
            for alias in node.names:
                submodule = f"{node.module}.{alias.name}"
                yield submodule if submodule in FILES else node.module


def circle(sources):
    graph = {name: set(imported(source)) & sources.keys() for name, source in sources.items()}
    try:
        graphlib.TopologicalSorter(graph).prepare()
    except graphlib.CycleError as error:
        return error.args[1]
    return None


def sources_of(package):
    names = (name for name in FILES if f"{name}.".startswith(f"onnxtrain.{package}."))
    return {name: FILES[name].read_text(encoding="utf-8") for name in names}


# import-linter's layers rule out a circle through several packages.
@pytest.mark.parametrize(
    "package", ["estimator", "training", "model", "data", "learning", "runtime"]
)
def test_no_import_circle(package):
    sources = sources_of(package)
    assert len(sources) > 5
    assert circle(sources) is None


def test_a_circle_that_only_annotations_need_is_noticed():
    sources = sources_of("training")
    sources["onnxtrain.training.state"] += "if TYPE_CHECKING:\n from onnxtrain.training import loop"
    assert "onnxtrain.training.loop" in circle(sources)


def test_no_folder_but_the_rules_has_more_than_16_files():
    counts = Counter(path.parent for path in FILES.values())
    assert [folder.name for folder, count in counts.items() if count > 16] == ["rules"]
