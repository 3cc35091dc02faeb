import collections
import dataclasses

import pytest

from docs.generate_operators import PAGE
from onnxtrain.backward.registry import RULES
from tests.backward.node_cases import (
    VERSIONS,
    Outcome,
    classify,
    is_too_new,
    load_cases,
    read_record,
)

#: The share of the recorded cases that other versions may drop, rename or fail to run.
TURNOVER = 0.02


@pytest.fixture(scope="module")
def cases():
    return {case.name: case for case in load_cases()}


def test_the_documented_counts_are_the_recorded_ones():
    versions, recorded = read_record()
    page = " ".join(PAGE.read_text(encoding="utf-8").split())
    assert f"{versions} on the CPU, {len(recorded)} use only the default domain" in page
    counts = collections.Counter(recorded.values())
    for outcome in Outcome:
        assert f"| {outcome.value} | {counts[outcome]} |" in page


@pytest.mark.slow
def test_no_case_is_silently_wrong_and_each_keeps_its_recorded_outcome(cases):
    found, wrong = {}, {}
    for name, case in cases.items():
        try:
            found[name] = classify(case)
        except AssertionError as error:
            wrong[name] = str(error)
    assert not wrong
    counts = collections.Counter(found.values())
    assert counts[Outcome.PASSES] > 10 * counts[Outcome.REFUSED]

    versions, recorded = read_record()
    if versions == VERSIONS:
        assert found == recorded
    # Other versions have other cases and other kernels. The rest is up to onnxtrain alone.
    ran, runs = (
        {name for name, outcome in outcomes.items() if outcome is not Outcome.CANNOT_RUN}
        for outcomes in (recorded, found)
    )
    changed = {n: (recorded[n], found[n]) for n in ran & runs if found[n] is not recorded[n]}
    assert not changed
    lost = [name for name in sorted(ran - runs) if name not in cases or not is_too_new(cases[name])]
    assert len(lost) <= TURNOVER * len(ran), lost


@pytest.mark.slow
def test_a_gradient_that_is_one_percent_off_is_noticed(cases, monkeypatch):
    off = dataclasses.replace(RULES["Exp"], function=lambda g, op, dy: 1.01 * dy * op.output)
    monkeypatch.setitem(RULES, "Exp", off)
    with pytest.raises(AssertionError, match="gradient of x"):
        classify(cases["test_exp_example"])
