import re

import pytest

from onnxtrain.backward.registry import DECOMPOSITIONS, RULES
from tests.backward.cases import CASES
from tests.backward.checking import check


@pytest.mark.parametrize("symbolic", [False, True], ids=["static", "symbolic"])
@pytest.mark.parametrize("case", CASES, ids=str)
def test_gradient_matches_central_differences(case, symbolic):
    check(*case.model(), symbolic=symbolic, oracle=case.oracle)


def test_every_rule_has_a_case():
    covered = {op for case in CASES for op in re.findall(r"= *(?:[\w.]+\.)?(\w+)", case.nodes)}
    assert {kind.rpartition("::")[2] for kind in {*RULES, *DECOMPOSITIONS}} <= covered
