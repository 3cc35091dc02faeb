"""Examples that train for long, at a small size."""

import runpy
from pathlib import Path

import pytest

EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.mark.slow
def test_the_line_recognizer_trains_and_saves(tmp_path, monkeypatch, capsys):
    """To read well, it needs minutes."""
    pytest.importorskip("PIL")
    monkeypatch.chdir(tmp_path)
    example = runpy.run_path(str(EXAMPLES / "line_recognizer.py"))
    first, last = example["main"](n_lines=96, n_epochs=2).train_losses_
    assert last < 0.8 * first
    assert "Character error rate on unseen lines" in capsys.readouterr().out
    assert example["edit_distance"]("kitten", "sitting") == 3
