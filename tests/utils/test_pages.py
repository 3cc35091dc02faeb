"""The manual covers the helpers."""

from pathlib import Path

from onnxtrain import utils

DOCS = Path(__file__).parents[2] / "docs"


def test_every_helper_is_documented():
    page = (DOCS / "utilities.md").read_text()
    assert [name for name in utils.__all__ if f"`{name}(" not in page] == []
