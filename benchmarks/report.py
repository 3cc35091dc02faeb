"""Write the results of `compare` into docs/performance.md, and draw them."""

import re
from pathlib import Path

from benchmarks.workloads import WORKLOADS

PAGE = Path(__file__).parents[1] / "docs" / "performance.md"
HEADER = [
    "| workload | library | whole fit | ratio | step | final loss | peak memory | of SGEMM |",
    "| --- | --- | --: | --: | --: | --: | --: | --: |",
]
COLOURS = {"scikit-learn": "#e69f00", "PyTorch": "#d55e00", "JAX": "#0072b2"}
_TABLE = re.compile(r"(?<=<!-- table -->\n\n).*(?=\n\n<!-- /table -->)", re.DOTALL)


def rows(name, results):
    for library, result in results.items():
        step = result["step"]
        threads = f" ({result['threads']})" if result["threads"] else ""
        accuracy = f", test {result['accuracy']:.1%}" if "accuracy" in result else ""
        cells = [
            WORKLOADS[name].title if library == "onnxtrain" else "",
            library + threads,
            f"{result['fit']:.3g} s",
            f"{result['fit'] / results['onnxtrain']['fit']:.2f}×",
            f"{step * 1e6:.0f} µs" if step < 1e-3 else f"{step * 1e3:.4g} ms",
            f"{result['loss']:.3g}{accuracy}",
            f"{result['memory'] / 2**20:.0f} MiB",
            f"{result['flops'] / result['sgemm']:.0%}",
        ]
        yield f"| {' | '.join(cells)} |"


def record(name, results):
    """Replace one workload's rows. The table is the only place where figures are kept."""
    text, blocks = PAGE.read_text(), {}
    for line in _TABLE.search(text)[0].splitlines()[len(HEADER) :]:
        if title := line.split("|")[1].strip():
            block = blocks[title] = []
        block.append(line)
    blocks[WORKLOADS[name].title] = list(rows(name, results))
    blocks = {w.title: blocks[w.title] for w in WORKLOADS.values() if w.title in blocks}
    table = "\n".join([*HEADER, *(line for block in blocks.values() for line in block)])
    PAGE.write_text(_TABLE.sub(lambda _: table, text))
    draw(blocks)


def draw(blocks):
    from matplotlib.figure import Figure

    figure = Figure((8, 0.4 + 0.75 * len(blocks)), layout="constrained")
    axes, bars = figure.subplots(), {}
    for position, lines in enumerate(blocks.values()):
        for index, line in enumerate(lines[1:]):
            cells = [cell.strip() for cell in line.split("|")]
            library, ratio = cells[2].split(" ")[0], float(cells[4].rstrip("×"))
            offset = 0.28 * (index - (len(lines) - 2) / 2)
            bars[library] = axes.barh(position + offset, ratio - 1, 0.26, 1, color=COLOURS[library])
            axes.annotate(
                f" {ratio:.2g}×" if ratio < 10 else f" {ratio:.0f}×",
                (max(ratio, 1), position + offset),
                va="center",
                size=8,
            )
    axes.set_yticks(range(len(blocks)), [title.replace(", ", "\n", 1) for title in blocks], size=8)
    axes.set(
        xscale="log", xlim=(0.4, 40), xlabel="time of a whole fit, as a multiple of onnxtrain's"
    )
    axes.set_xticks([0.5, 1, 2, 5, 10, 20], ["0.5", "1", "2", "5", "10", "20"])
    axes.axvline(1, color="black", linewidth=0.8)
    axes.invert_yaxis()
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(bars.values(), bars.keys(), loc="lower right", frameon=False)
    figure.savefig(PAGE.with_suffix(".png"), dpi=110)
