"""Plot the losses of a fit."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import ArrayLike
from sklearn.utils.validation import check_is_fitted

from onnxtrain.model.sklearn.objectives import split_pipeline

if TYPE_CHECKING:
    from matplotlib.axes import Axes


class LossCurveDisplay:
    """The loss of each epoch, in the style of scikit-learn's displays. Needs the extra ``plot``.

    `from_estimator` is the usual way to make one.

    Parameters
    ----------
    train_losses : array-like of shape (n_epochs,)
    validation_losses : array-like, optional
        If there are fewer of them, they are taken to be those of the last epochs.
    name : str, optional
        Tells this fit from others on the same axes, in the legend.

    Attributes
    ----------
    ax_ : matplotlib Axes
    figure_ : matplotlib Figure
    lines_ : list of matplotlib Line2D
        The training curve, then any validation curve.
    """

    def __init__(
        self,
        *,
        train_losses: ArrayLike,
        validation_losses: ArrayLike | None = None,
        name: str | None = None,
    ) -> None:
        self.train_losses = train_losses
        self.validation_losses = validation_losses
        self.name = name

    @classmethod
    def from_estimator(
        cls, estimator: Any, *, ax: Axes | None = None, name: str | None = None, **line_kw: Any
    ) -> Self:
        """Plot ``train_losses_``, which include the penalty, and ``validation_losses_``.

        Parameters
        ----------
        estimator : estimator
            A fitted estimator of onnxtrain, or a pipeline or a search that ends in one.
        ax : matplotlib Axes, optional
            By default a new figure is made.
        name : str, optional
        **line_kw
            Passed to matplotlib's ``plot``.
        """
        check_is_fitted(estimator)
        last = split_pipeline(getattr(estimator, "best_estimator_", estimator))[2]
        if not hasattr(last, "train_losses_"):
            raise TypeError(f"Expected an estimator of onnxtrain, not {type(last).__name__}.")
        display = cls(
            train_losses=last.train_losses_, validation_losses=last.validation_losses_, name=name
        )
        return display.plot(ax, **line_kw)

    def plot(self, ax: Axes | None = None, *, name: str | None = None, **line_kw: Any) -> Self:
        """Draw the curves, on a logarithmic scale if they span more than a factor of 30."""
        try:
            from matplotlib import cbook, lines, pyplot, ticker
        except ImportError as error:
            raise ImportError(
                "LossCurveDisplay needs matplotlib. In the clone of onnxtrain: "
                'pip install ".[plot]"',
                name=error.name,
            ) from error
        if ax is None:
            ax = pyplot.subplots()[1]
        name = name or self.name
        train = np.asarray(self.train_losses, float)
        validation = np.asarray(() if self.validation_losses is None else self.validation_losses)
        line_kw = cbook.normalize_kwargs(line_kw, lines.Line2D)
        self.lines_ = []
        for label, losses, style in (("Training", train, "-"), ("Validation", validation, "--")):
            if losses.size:
                defaults: dict[str, Any] = {
                    "label": f"{label} ({name})" if name else label,
                    "linestyle": style,
                    "marker": "o" if losses.size <= 10 else None,
                }
                epochs = np.arange(len(train) - len(losses), len(train)) + 1
                self.lines_ += ax.plot(epochs, losses, **(defaults | line_kw))
        drawn = np.concatenate([train, validation])
        if 0 < 30 * drawn.min() < drawn.max():
            ax.set_yscale("log")
        ax.set(xlabel="Epoch", ylabel="Loss")
        ax.xaxis.set_major_locator(
            ticker.MaxNLocator("auto", integer=True, min_n_ticks=1, steps=[1, 2, 5, 10])
        )
        ax.legend()
        self.ax_, self.figure_ = ax, ax.figure
        return self
