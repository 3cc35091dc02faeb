import pytest

from docs.generate_operators import PAGE, describe, operators, render
from onnxtrain.backward.registry import RULES


def test_every_operator_is_accounted_for():
    statuses = {name: describe(name) for name in operators()}
    left_out = [why for status, why in statuses.values() if status in ("refused", "no gradient")]
    assert left_out
    assert all(left_out)


def test_an_operator_without_a_status_is_noticed(monkeypatch):
    monkeypatch.delitem(RULES, "Add")
    with pytest.raises(LookupError, match="Add needs a rule"):
        render()


def test_page_is_current():
    assert PAGE.read_text(encoding="utf-8") == render(), "Run python docs/generate_operators.py"
