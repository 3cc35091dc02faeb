"""Resolve the loss and the penalty of a fit, and check that they suit its model."""

import copy
from dataclasses import replace

from onnxtrain import learning
from onnxtrain.data.sequences.frames import SequenceCoding
from onnxtrain.data.soft_labels import class_axis_of, has_fractions
from onnxtrain.data.tables import Dataset, slices
from onnxtrain.data.targets import Coding, Link
from onnxtrain.errors import warn
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import Opened
from onnxtrain.learning.losses import reads_logarithm, scheme_of
from onnxtrain.model.onnx.recorded import followed
from onnxtrain.model.sklearn.objectives import DataScale, loss_of, penalty_of
from onnxtrain.model.sklearn.source import SklearnSource
from onnxtrain.model.source import Source
from onnxtrain.training.objective import Term

_ROWS_AT_ONCE = 256


def resolve_loss(settings: Settings, opened: Opened, scale: DataScale) -> learning.BaseLearningLoss:
    link, coding = opened.source.link, opened.coding
    loss = copy.copy(settings.loss)
    if loss is None and settings.predictor is not None:
        loss = loss_of(settings.predictor, scale)
    if loss is None and opened.loss is None and coding.scheme:  # The fit is continued.
        options = {"blank": coding.blank} if isinstance(coding, SequenceCoding) else {}
        loss = learning.BaseLearningLoss.select(coding.scheme, **options)
    loss = _completed(loss or followed(opened.loss, link), link, coding)
    _check_loss(loss, link, coding)
    return loss


def is_implied(loss: learning.BaseLearningLoss, link: Link, coding: Coding) -> bool:
    """Tell whether "auto" would find this loss in the graph alone, where an Exp tells nothing."""
    usual = _completed(None, link, coding)
    return link != "exp" and type(loss) is type(usual) and vars(loss) == vars(usual)


def _completed(
    loss: learning.BaseLearningLoss | None, link: Link, coding: Coding
) -> learning.BaseLearningLoss:
    if loss is None:
        usual = "squared_error" if coding.labels is None else "log_loss"
        by_link = {"clipped": "modified_huber", "exp": "poisson"}
        loss = learning.BaseLearningLoss.select(by_link.get(link, usual))
    if isinstance(loss, learning.NegLogLearningLoss) and loss.multi_class == "auto":
        by_label = link == "logistic" or (coding.indicators and link != "softmax")
        loss.multi_class = "ovr" if by_label else "softmax"
    return loss


def _check_loss(loss: learning.BaseLearningLoss, link: Link, coding: Coding) -> None:
    name = type(loss).__name__
    if loss.task == "classification" and coding.labels is None:
        raise ValueError(f"{name} is for classifiers, but this is a regressor.")
    blank = loss.blank if isinstance(loss, learning.CTCLearningLoss) else None
    if (scheme_of(loss), blank) != (coding.scheme, getattr(coding, "blank", None)):
        raise ValueError(
            f"{loss!r} reads y in another way than the last fit did, which therefore cannot be "
            "continued. Call fit with warm_start=False to start again."
        )
    if reads_logarithm(loss) and link != "exp":
        raise ValueError(f"{name} needs a model that ends in Exp, such as PoissonRegressor.")
    if not reads_logarithm(loss) and link == "exp":
        raise ValueError(
            f"{name} would fit the logarithm of this model's prediction to y. Use the Poisson or "
            "the gamma loss, Tweedie's with link='log', or a subclass of one of them."
        )
    if coding.labels is None or link == "identity" or loss.task is None or scheme_of(loss):
        return
    if isinstance(loss, learning.NegLogLearningLoss):
        one_column = len(coding.labels) == 2 and link == "logistic"
        suits = one_column or link == {"ovr": "logistic", "softmax": "softmax"}[loss.multi_class]
    else:
        suits = link == "clipped" and getattr(loss, "kind", None) == "modified_huber"
    if not suits:
        warn(
            f"The model makes its probabilities by a {link} function of the scores, which {loss!r} "
            "does not fit. Its labels will be sound, but its probabilities will not."
        )


def check_domain(term: Term, *parts: Dataset | None) -> None:
    """Raise ValueError if the loss is not defined for the targets, as Poisson's is not below 0."""
    for part in filter(None, parts) if term.classifies else ():
        _check_soft_labels(term, part)
    poisson = isinstance(loss := term.loss, learning.PoissonLearningLoss)
    power = loss.power if isinstance(loss, learning.TweedieLearningLoss) else int(poisson)
    for part in filter(None, parts) if power > 0 else ():
        least = part.targets.take(slice(None))[term.target].min()
        if least < 0 or (least == 0 and power >= 2):
            name = {1.0: "The Poisson loss", 2.0: "The gamma loss"}.get(power, repr(loss))
            raise ValueError(f"{name} needs y {'>' if power >= 2 else '≥'} 0, but y holds {least}.")


def _check_soft_labels(term: Term, data: Dataset) -> None:
    """Refuse fractions under a hinge loss, and under a softmax any that do not sum to 1."""
    hinge = isinstance(term.loss, learning.HingeLearningLoss)
    # The coding has checked the sums, unless it takes y for indicators.
    unchecked = getattr(term.loss, "multi_class", "") == "softmax" and not term.rivals
    if data.targets.types[term.target].dtype.kind != "f" or not (hinge or unchecked):
        return
    for part in slices(len(data.targets), _ROWS_AT_ONCE):
        if not has_fractions(y := data.targets.take(part)[term.target]):
            continue
        if hinge:
            raise ValueError(f"{term.loss!r} needs hard labels. For soft ones, use 'log_loss'.")
        class_axis_of(y)


def resolve_penalty(
    settings: Settings, source: Source, scale: DataScale
) -> learning.BaseLearningPenalty:
    if settings.penalty is not None:
        return settings.penalty
    if not isinstance(source, SklearnSource):
        return learning.NoLearningPenalty()
    return penalty_of(source.predictor, scale)  # It holds what any search chose.


def warn_of_a_strong_penalty(settings: Settings, source: Source, scale: DataScale) -> None:
    """Warn that the penalty of a small first `partial_fit` stays, however much data follows."""
    if scale.n_rows < 200 and depends_on_rows(settings, source, scale):
        warn(
            f"The penalty is set as if the first partial_fit's {scale.n_rows} rows were all "
            "the data, which makes it strong. Give it more rows, or set learning_penalty."
        )


def depends_on_rows(settings: Settings, source: Source, scale: DataScale) -> bool:
    """Tell whether more rows would make the penalty weaker, as they do under scikit-learn's C."""
    scales = scale, replace(scale, n_rows=2 * scale.n_rows)
    now, later = (resolve_penalty(settings, source, each) for each in scales)
    return now is not later and vars(now) != vars(later)
