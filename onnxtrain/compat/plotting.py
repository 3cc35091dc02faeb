"""Draw a model's nodes with matplotlib."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxtrain.graph.io.load import ModelLike, load_model


def plot_onnxs(
    *onx: ModelLike, ax: Any = None, title: str | Sequence[str] | None = None, show: bool = False
) -> Any:
    """Draw the main graph of each model, side by side, with its inputs at the top.

    It needs matplotlib, and no Graphviz.

    Parameters
    ----------
    *onx : ModelProto or path
    ax : matplotlib Axes, or one for each model, optional
        None or ``"new"`` makes a new figure.
    title : str or list of str, optional
        One for the figure, or one for each model.
    show : bool, default=False
        Whether to call ``pyplot.show``.

    Returns
    -------
    Axes, or an array of them for several models
    """
    from matplotlib import pyplot  # It is an extra.

    if not onx:
        raise ValueError("plot_onnxs needs at least one model.")
    axes = np.ravel(pyplot.subplots(1, len(onx))[1] if ax is None or isinstance(ax, str) else ax)
    if len(axes) != len(onx):
        raise ValueError(f"ax must hold {len(onx)} Axes, one for each model, not {len(axes)}.")
    for model, each in zip(onx, axes, strict=True):
        _draw(model, each)
    if isinstance(title, str):
        axes[0].figure.suptitle(title)
    else:
        for each, text in zip(axes, title or (), strict=False):
            each.set_title(text)
    if show:
        pyplot.show()
    return axes if len(onx) > 1 else axes[0]


def _draw(model: ModelLike, ax: Any) -> None:
    """Put each node one level below the deepest one that it reads. Constants are left out."""
    graph = load_model(model, weights=False).graph
    boxes: list[tuple[str, list[str], list[str], str]]
    boxes = [(info.name, [], [info.name], "palegreen") for info in graph.input]
    boxes += [(node.op_type, [*node.input], [*node.output], "white") for node in graph.node]
    boxes += [(info.name, [info.name], [], "lightblue") for info in graph.output]
    places: dict[str, tuple[int, int]] = {}
    widths: Counter[int] = Counter()
    for text, reads, writes, colour in boxes:
        sources = [places[name] for name in reads if name and name in places]
        level = 1 + max((y for _, y in sources), default=-1)
        place = widths[level], level
        widths[level] += 1
        places |= dict.fromkeys(writes, place)
        for source in sources:
            arrow = {"arrowstyle": "->", "color": "grey", "connectionstyle": "arc3,rad=0.2"}
            ax.annotate("", place, source, arrowprops=arrow, zorder=1)
        box = {"boxstyle": "round", "facecolor": colour, "linewidth": 0.5}
        ax.text(*place, text, ha="center", va="center", fontsize=6, bbox=box, parse_math=False)
    ax.set(xlim=(-0.5, max(widths.values()) - 0.5), ylim=(len(widths) - 0.5, -0.5))
    ax.set_axis_off()
