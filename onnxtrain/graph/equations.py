"""Read the equation of an Einsum."""

from __future__ import annotations

import string

from onnxtrain.graph.values import Op


def spell_out(op: Op) -> tuple[list[str], str]:
    """The letters of each operand and of the result, with letters in place of any ellipsis."""
    equation: str = op.attributes["equation"].replace(" ", "")
    left, arrow, result = equation.partition("->")
    terms = left.split(",")
    if not arrow:
        result = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    widths = [
        x.rank - len(term.replace("...", "")) if "..." in term else 0
        for x, term in zip(op.inputs, terms, strict=True)
    ]
    batch = "".join(c for c in string.ascii_letters if c not in equation)[: max(widths)]
    spelled = [
        term.replace("...", batch[len(batch) - width :])
        for term, width in zip(terms, widths, strict=True)
    ]
    return spelled, result.replace("...", batch)
