"""What `benchmarks.compare` writes, with made-up libraries in place of the timed ones."""

import shutil

import pytest

from benchmarks import compare, report
from benchmarks.workloads import OURS, WORKLOADS
from tests.support import require_extra


class Worker:
    """Any library but onnxtrain takes three times as long, and twice the memory."""

    usable = True

    def __init__(self, library, device):
        self.library = library

    def ask(self, function, *arguments):
        time, memory = (1, 2**20) if self.library == OURS else (3, 2**21)
        figures = {"fit": time, "step": time / 1e5, "memory": memory, "loss": 0.5, "flops": 1}
        return {"describe": (self.usable, "no GPU"), "pilot": 1, "measure": figures}[function]


@pytest.fixture
def page(tmp_path, monkeypatch):
    monkeypatch.setattr(report, "PAGE", shutil.copy(report.PAGE, tmp_path / report.PAGE.name))
    monkeypatch.setattr(compare, "Worker", Worker)
    monkeypatch.setattr(compare, "sgemm_rate", lambda: 2)
    return report.PAGE


def test_one_workload_leaves_the_rows_of_the_others(page):
    require_extra("plot")
    before = page.read_text().splitlines()
    compare.main(["digits"])
    after = page.read_text().splitlines()
    first = next(n for n, line in enumerate(after) if WORKLOADS["digits"].title in line)
    rest = after[first + len(WORKLOADS["digits"].on("cpu")) :]
    assert (before[:first], before[-len(rest) :]) == (after[:first], rest)
    assert "| JAX (1) | 3 s | 3.00× (1.00×) | 30 µs | 3.00× (1.00×) |" in after[first + 4]
    assert "| 2 MiB | 2.00× (1.00×) |" in after[first + 4]


def test_a_gpu_is_tested_and_measured_and_writes_nothing(page, monkeypatch, capsys):
    before = page.read_text()
    monkeypatch.setattr(compare, "cuda_tests_pass", lambda: False)
    with pytest.raises(SystemExit, match="The CUDA tests failed"):
        compare.main(["--device", "cuda"])
    assert "| PyTorch | 3 s | 3.00× |" in capsys.readouterr().out
    assert (page.read_text(), list(page.parent.iterdir())) == (before, [page])


def test_without_a_gpu_nothing_runs(page, monkeypatch):
    monkeypatch.setattr(Worker, "usable", False)
    with pytest.raises(SystemExit, match=r"usable 'cuda'\.\nonnxtrain: no GPU\nPyTorch: no GPU"):
        compare.main(["--device", "cuda"])
