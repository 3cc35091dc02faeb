"""Connectionist temporal classification.

A row's L labels, with a blank around each, make 2L + 1 states. An alignment is in one state at each
frame, and then stays, moves on by one, or skips a blank between labels that differ.
"""

from typing import NoReturn

import numpy as np

from onnxtrain.backward import with_gradient
from onnxtrain.graph import Builder, Value, control
from onnxtrain.learning.base import check_number
from onnxtrain.learning.losses import NAMES, BaseLearningLoss

# The logarithm of no chance at all. With −∞, a difference of two would be NaN.
_NEVER = -1e30


class CTCLearningLoss(BaseLearningLoss):
    """The negative log likelihood of a sequence of labels, over all its alignments to the frames.

    The model gives scores for each frame, and `y` has each row's class indices, padded with -100
    or as lists of any lengths. Every frame counts. A row with too few frames for its labels has no
    loss and no gradient, as with PyTorch's ``zero_infinity=True``, and `fit` warns of it.

    Parameters
    ----------
    blank : int, default=0
        The class that stands for no label.
    """

    task = "classification"
    _onnxtrain_scheme = "CTC"

    def __init__(self, blank: int = 0) -> None:
        self.blank = blank

    def check(self) -> None:
        check_number(self, "blank", integer=True)

    def _batch(self, *_: object) -> NoReturn:
        raise TypeError("CTC does not work in a hand-written loop. Use fit_batches or partial_fit.")

    def loss(self, g: Builder, predicted: Value, expected: Value) -> Value:
        """Write the loss of scores ``[rows, frames, classes]`` and indices ``[rows, labels]``."""
        logs = g.distinct(g.LogSoftmax(predicted, axis=-1))
        lattice = _Lattice(g, logs, g.cast(expected, np.int64), self.blank)
        ends = _log_sum(g, g.Gather(lattice.forward, -1) + lattice.last)
        impossible = ends < _NEVER / 2

        def gradient(dy: Value) -> Value:
            return lattice.by_class(lattice.occupancy() * g.Where(impossible, 0, -dy))

        return with_gradient(g, g.Where(impossible, 0, -ends), logs, gradient)


NAMES["ctc"] = CTCLearningLoss


class _Lattice:
    """The states of all rows at all frames, as logarithms of shape ``[frames, states, rows]``."""

    def __init__(self, g: Builder, logs: Value, labels: Value, blank: int) -> None:
        self.g, self.logs = g, logs
        n_rows, n_frames, n_labels = g.dim(logs, 0), g.dim(logs, 1), g.dim(labels, 1)
        self.n_states = g.reshape(2 * g.sizes([n_labels]) + 1, [])
        self.states = g.Unsqueeze(g.Range(0, self.n_states, 1), [1])
        # Padding turns into further blanks, from which no alignment comes back.
        filled = g.Unsqueeze(g.Where(labels < 0, blank, labels), [2])
        pairs = g.Flatten(g.Concat(filled, g.full_like(filled, blank), axis=2), axis=1)
        classes = g.Concat(g.Expand([blank], g.sizes([n_rows, 1])), pairs, axis=1)
        self.classes = g.Transpose(classes)
        self.columns = g.Expand(g.Unsqueeze(classes, [1]), g.sizes([1, n_frames, 1]))
        picked = g.Max(g.GatherElements(logs, self.columns, axis=2), _NEVER)
        self.emitted = g.Transpose(picked, perm=[1, 2, 0])
        final = 2 * g.sum(g.cast(labels >= 0, np.int64), [1])
        self.first = g.Expand(self._only(self.states < 2), g.Shape(self.classes))
        self.last = self._only(g.And(self.states >= final - 1, self.states <= final))
        #: The chance of all the frames so far, and of being in each state.
        self.forward = self._walk(self.first, 1)

    def occupancy(self) -> Value:
        """Compute the chance itself of each state at each frame, given the labels."""
        g = self.g
        through = self.forward + self._walk(self.last, -1) - self.emitted
        chances = g.Exp(through - g.ReduceMax(through, [1]))
        # Each frame has its own total, which cancels most of the rounding of a long walk.
        return chances / g.ReduceSum(chances, [1])

    def by_class(self, by_state: Value) -> Value:
        """Add up the states of each class, in the shape of the scores."""
        g, zeros = self.g, self.g.full_like(self.logs, 0)
        by_row = g.Transpose(by_state, perm=[2, 0, 1])
        return g.ScatterElements(zeros, self.columns, by_row, axis=2, reduction="add")

    def _walk(self, start: Value, direction: int) -> Value:
        """Sum the chances of all alignments from `start`, forward or backward in time."""
        g = self.g
        moves = np.arange(3).reshape(3, 1, 1)
        origins = self.states - direction * moves
        inside = g.And(origins >= 0, origins < self.n_states)
        sources = g.Squeeze(g.Where(inside, origins, 0), [2])
        differ = g.Not(g.Equal(g.Gather(self.classes, sources), self.classes))
        barred = self._only(g.And(inside, g.Or(differ, moves < 2)))

        def step(arrived: Value, emitted: Value) -> list[Value]:
            here = arrived + emitted
            return [_log_sum(g, g.Gather(here, sources) + barred), here]

        outer, g.in_range = g.in_range, True  # Or a GPU would wait for a check at every frame.
        _, walked = control.scan(g, [start], [self.emitted], step, reverse=direction < 0)
        g.in_range = outer
        return walked

    def _only(self, allowed: Value) -> Value:
        return _NEVER * self.g.cast(self.g.Not(allowed), self.logs.dtype)


def _log_sum(g: Builder, logs: Value) -> Value:
    """ReduceLogSumExp over the first axis, in operators that are several times as fast."""
    largest = g.ReduceMax(logs, [0], keepdims=0)
    return largest + g.Log(g.sum(g.Exp(logs - largest), [0]))
