import pytest

from onnxtrain.backward.registry import RULES
from onnxtrain.graph.importer.domains import LOWERINGS
from tests.autodiff.oracles import TRAINING_BUILD


def pytest_runtest_setup(item):
    if item.get_closest_marker("ort_training") and not TRAINING_BUILD:
        pytest.skip("needs onnxruntime-training in place of onnxruntime")


@pytest.fixture(autouse=True)
def _restore_rules():
    """Rules are global, and other tests expect only the built-in ones."""
    before = dict(RULES)
    formulas = dict(LOWERINGS)
    yield
    RULES.clear()
    RULES.update(before)
    LOWERINGS.update(formulas)
