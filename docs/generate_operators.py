"""Rewrite the table in operators.md from the gradient registry."""

from collections import Counter
from pathlib import Path

import onnx

from onnxtrain.backward.registry import DECOMPOSITIONS, NO_GRADIENT, REFUSED, RULES

PAGE = Path(__file__).with_name("operators.md")
MARKER = "<!-- Everything below is written by generate_operators.py. -->\n"
NEWEST_OPSET = 28
#: Deprecated operators, which become others as the model is read.
RENAMED = {"Scatter": "ScatterElements", "Upsample": "Resize"}


def operators() -> list[str]:
    schemas = onnx.defs.get_all_schemas_with_history()
    return sorted({s.name for s in schemas if not s.domain and s.since_version <= NEWEST_OPSET})


def describe(name: str) -> tuple[str, str]:
    """An operator's status, and the reason for it. Raises LookupError if it has none."""
    if name in RENAMED:
        return describe(RENAMED[name])[0], f"It is read as {RENAMED[name]}."
    if name in RULES:
        return "rule", ""
    if name in REFUSED:
        return "refused", REFUSED[name]
    if name in NO_GRADIENT:
        return "no gradient", NO_GRADIENT[name]
    if name in DECOMPOSITIONS:
        return "decomposition", ""
    schema = onnx.defs.get_schema(name, NEWEST_OPSET)
    if schema.has_function or schema.has_context_dependent_function:
        return "function body", ""
    raise LookupError(f"{name} needs a rule, a decomposition, or a reason why it has neither.")


def render() -> str:
    rows = {name: describe(name) for name in operators()}
    counts = Counter(status for status, _ in rows.values())
    summary = ", ".join(f"{status} {count}" for status, count in counts.most_common())
    lines = [
        "",
        f"The default domain has {len(rows)} operators up to opset {NEWEST_OPSET}: {summary}.",
        "",
        "| operator | status | reason |",
        "| --- | --- | --- |",
        *(f"| {name} | {status} | {reason} |" for name, (status, reason) in rows.items()),
    ]
    prose = PAGE.read_text(encoding="utf-8").partition(MARKER)[0]
    return prose + MARKER + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render(), encoding="utf-8")
