import collections
import dataclasses

import onnx
import onnxruntime
import pytest

from docs.generate_operators import PAGE
from onnxtrain.backward.registry import RULES
from tests.backward.node_cases import Outcome, classify, load_cases

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in load_cases()}


def test_no_case_is_silently_wrong_and_the_documented_counts_hold(cases):
    counts, wrong = collections.Counter(), {}
    for name, case in cases.items():
        try:
            counts[classify(case)] += 1
        except AssertionError as error:
            wrong[name] = str(error)
    assert not wrong
    assert counts[Outcome.PASSES] > 10 * counts[Outcome.REFUSED]
    page = PAGE.read_text(encoding="utf-8")
    # Other versions have other cases and other kernels.
    if f"onnx {onnx.__version__} and onnxruntime {onnxruntime.__version__}" in page:
        for outcome in Outcome:
            assert f"| {outcome.value} | {counts[outcome]} |" in page


def test_a_gradient_that_is_one_percent_off_is_noticed(cases, monkeypatch):
    off = dataclasses.replace(RULES["Exp"], function=lambda g, op, dy: 1.01 * dy * op.output)
    monkeypatch.setitem(RULES, "Exp", off)
    with pytest.raises(AssertionError, match="gradient of x"):
        classify(cases["test_exp_example"])
