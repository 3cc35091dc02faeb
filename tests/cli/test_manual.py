import re
import shlex
from pathlib import Path

import pytest

from onnxtrain.cli import main
from tests.cli.samples import columns_of
from tests.support import require_extra

PAGE = (Path(__file__).parents[2] / "docs" / "command-line.md").read_text(encoding="utf-8")


def blocks(language):
    return "".join(re.findall(f"```{language}\n(.*?)```", PAGE, re.DOTALL))


def test_the_commands_of_the_manual_run():
    require_extra("cli")
    require_extra("plot")
    exec(blocks("python"), {})
    for line in blocks("sh").replace("\\\n", "").splitlines():
        program, *arguments = shlex.split(line)
        assert (program, main(arguments)) == ("onnxtrain", 0), line
    result = columns_of(Path("predictions.csv").read_text())
    assert sum(a == b for a, b in zip(result["species"], result["prediction"], strict=True)) > 140
    assert Path("loss.png").read_bytes().startswith(b"\x89PNG")


def test_the_flags_of_the_manual_exist(capsys):
    for name in ("fit", "predict"):
        with pytest.raises(SystemExit):
            main([name, "--help"])
    flag = re.compile(r"--[a-z][a-z-]+")
    assert set(flag.findall(PAGE)) <= set(flag.findall(capsys.readouterr().out))
