import dataclasses
import functools
import re

import numpy as np
import pytest

from onnxtrain.backward.registry import DECOMPOSITIONS, RULES
from onnxtrain.graph.importer.domains import FUSED
from tests.backward.cases import CASES
from tests.backward.checking import check, check_built

#: Operators that become others as a model is read, but not in a formula such as a user's loss.
#: Each has a function of a float32 value, and the same in NumPy.
BUILT = {
    "CastLike": (lambda g, x: g.Sin(g.CastLike(x, g.constant(np.float64(0)))), np.sin),
}


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradient_matches_central_differences(case, symbolic):
    check(*case.model(), symbolic=symbolic, oracle=case.oracle)


@pytest.mark.parametrize("kind", BUILT)
def test_gradient_of_a_built_graph_matches_central_differences(kind):
    check_built(*BUILT[kind])


def checks_naming(kind):
    if kind in BUILT:
        yield functools.partial(check_built, *BUILT[kind])
    for case in CASES:
        if re.search(rf"\b{kind.rpartition('::')[2]}\b", case.nodes):
            yield functools.partial(check, *case.model(), oracle=case.oracle)


def is_noticed(kind, complaint):
    """Whether some check that names the operator fails with this complaint."""
    for run_check in checks_naming(kind):
        try:
            run_check()
        except AssertionError as error:
            if complaint not in str(error):
                raise
            return True
    return False


def one_percent_more(values):
    if isinstance(values, list | tuple):
        return [one_percent_more(value) for value in values]
    return 1.01 * values if values is not None and values.dtype.kind == "f" else values


# Rounding defeats central differences, so tests/deployed has the cases of quantized operators.
@pytest.mark.parametrize("kind", sorted(k for k, rule in RULES.items() if not rule.quantized))
def test_a_case_notices_a_rule_that_is_one_percent_off(kind, monkeypatch):
    rule = RULES[kind]

    def off(g, op, dy, *needed):
        return rule.function(g, op, one_percent_more(dy), *needed)

    monkeypatch.setitem(RULES, kind, dataclasses.replace(rule, function=off))
    assert is_noticed(kind, "gradient of"), f"No case depends on the rule of {kind}. Add one."


@pytest.mark.parametrize("kind", sorted(DECOMPOSITIONS.keys() - FUSED.keys()))
def test_a_case_notices_a_decomposition_that_is_one_percent_off(kind, monkeypatch):
    decompose = DECOMPOSITIONS[kind]
    monkeypatch.setitem(DECOMPOSITIONS, kind, lambda g, op: one_percent_more(decompose(g, op)))
    assert is_noticed(kind, "Not equal"), f"No case depends on decomposing {kind}. Add one."
