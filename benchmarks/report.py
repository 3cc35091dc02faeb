"""Write the results of `compare` into docs/performance.md, and draw them."""

import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from benchmarks.workloads import OURS, WITHOUT_JIT, WORKLOADS, Result

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
GPU_COLUMNS = ["workload", "library", "whole fit", "fit ratio", "step", "step ratio", "result"]
COLUMNS = [*GPU_COLUMNS, "peak memory", "memory ratio", "of SGEMM", "runs"]
COLOURS = {"scikit-learn": "#e69f00", "PyTorch": "#d55e00", "JAX": "#0072b2"}
_TABLE = re.compile(r"(?<=<!-- table -->\n\n).*(?=\n\n<!-- /table -->)", re.DOTALL)


def header(columns: Sequence[str]) -> list[str]:
    return [_line(columns), _line(["---", "---", *["--:"] * (len(columns) - 2)])]


def rows(name: str, results: Mapping[str, Result], columns: Sequence[str]) -> Iterator[str]:
    for library, result in results.items():
        cells = {
            "workload": WORKLOADS[name].title if library == OURS else "",
            "library": library + (f" ({result['threads']})" if result["threads"] else ""),
            "whole fit": f"{result['fit']:.3g} s",
            "result": _outcome(result),
            "peak memory": f"{result['memory'] / 2**20:.0f} MiB",
            "runs": str(result["runs"]),
        }
        for figure in result.keys() & {"fit", "step", "memory"}:
            cells[f"{figure} ratio"] = _ratios(figure, library, results)
        if step := result.get("step"):
            cells["step"] = f"{step * 1e6:.3g} µs" if step < 999e-6 else f"{step * 1e3:.4g} ms"
            if "sgemm" in result:
                cells["of SGEMM"] = f"{result['flops'] / result['sgemm']:.0%}"
        yield _line([cells.get(column, "") for column in columns])


def _line(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _outcome(result: Result) -> str:
    if "best" in result:
        return f"best {result['best']:.1%}, mean {result['mean']:.1%}"
    accuracy = f", test {result['accuracy']:.1%}" if "accuracy" in result else ""
    return f"loss {result['loss']:.3g}{accuracy}"


def _ratios(figure: str, library: str, results: Mapping[str, Result]) -> str:
    """A library's figure over ours, and for a peer, in brackets, over ours without compiling."""
    if library == OURS:
        return ""
    text = f"{results[library][figure] / results[OURS][figure]:.2f}×"
    if library != WITHOUT_JIT and WITHOUT_JIT in results:
        text += f" ({results[library][figure] / results[WITHOUT_JIT][figure]:.2f}×)"
    return text


def record(name: str, results: Mapping[str, Result]) -> None:
    """Replace one workload's rows. The table is the only place where figures are kept."""
    text, blocks = PAGE.read_text(), {}
    for line in _TABLE.search(text)[0].splitlines()[2:]:
        if title := line.split("|")[1].strip():
            block = blocks[title] = []
        block.append(line)
    blocks[WORKLOADS[name].title] = list(rows(name, results, COLUMNS))
    blocks = {w.title: blocks[w.title] for w in WORKLOADS.values() if w.title in blocks}
    table = "\n".join([*header(COLUMNS), *(line for block in blocks.values() for line in block)])
    PAGE.write_text(_TABLE.sub(lambda _: table, text))
    draw(blocks)


def draw(blocks: Mapping[str, Sequence[str]]) -> None:
    from matplotlib.figure import Figure

    figure = Figure((8, 0.4 + 0.75 * len(blocks)), layout="constrained")
    axes, bars = figure.subplots(), {}
    for position, lines in enumerate(blocks.values()):
        peers = [line for line in lines if OURS not in line]
        for index, line in enumerate(peers):
            cells = [cell.strip() for cell in line.split("|")]
            library, ratio = cells[2].split(" ")[0], float(cells[4].split("×")[0])
            offset = 0.28 * (index - (len(peers) - 1) / 2)
            bars[library] = axes.barh(position + offset, ratio - 1, 0.26, 1, color=COLOURS[library])
            axes.annotate(
                f" {ratio:.2g}×" if ratio < 10 else f" {ratio:.0f}×",
                (max(ratio, 1), position + offset),
                va="center",
                size=8,
            )
    axes.set_yticks(range(len(blocks)), [title.replace(", ", "\n", 1) for title in blocks], size=8)
    axes.set(
        xscale="log", xlim=(0.4, 80), xlabel="time of a whole fit, as a multiple of onnxtrain's"
    )
    axes.set_xticks([0.5, 1, 2, 5, 10, 20, 50], ["0.5", "1", "2", "5", "10", "20", "50"])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(bars.values(), bars.keys(), loc="lower right", frameon=False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)
