"""Check that a linear model's fit has come near its minimum."""

import math
from contextlib import suppress

import numpy as np
from scipy.optimize import minimize
from sklearn.exceptions import ConvergenceWarning

from onnxtrain.backward import gradients
from onnxtrain.data.batches import Batches, input_key, take_batch
from onnxtrain.data.tables import row_bytes, slices
from onnxtrain.errors import warn
from onnxtrain.graph import Array, Arrays, Builder
from onnxtrain.training.state import TrainState
from onnxtrain.training.step import weight_key
from onnxtrain.training.trainer import LocalTrainer

# A fit is far from its minimum if this share of its starting objective is still to gain.
FAR = 0.005


class _Spent(Exception):
    """The search has made as many passes over the rows as it may."""


def check_minimum(trainer: LocalTrainer, end: TrainState, batches: Batches, before: float) -> None:
    """Warn if other weights have a much lower objective, for one that was `before` at the start."""
    optimizer, far = trainer.recipe.optimizer, FAR * abs(before)
    if not far or (optimizer.is_proximal and not optimizer.penalty.l1):
        return  # A user's constraint is no part of the objective that we could search.
    n_passes = min(30, max(3, end.epochs_in_fit * end.plan.passes // 4))
    params = {name: end.params[name] for name in trainer.recipe.network.initial}
    found = _search(trainer, params, batches, far, n_passes)
    if found[0] - min(found) > far:
        warn_of_minimum(found[0], min(found))


def warn_of_minimum(ended: float, lower: float) -> None:
    warn(
        f"The objective ended at {ended:.4g}, but its minimum is below {lower:.4g}. "
        "Raise max_iter or batch_size, or set tol=None.",
        ConvergenceWarning,
    )


def _search(
    trainer: LocalTrainer, params: Arrays, batches: Batches, enough: float, n_passes: int
) -> list[float]:
    """List the objectives that L-BFGS meets from `params` on, until it has gained `enough`.

    Neither the gradient nor the curve of losses shows a long, narrow valley, as correlated
    features make. This does. It moves in the fit's own coordinates, and keeps L1's zeros.
    """
    objective, conditioning = _Objective(trainer, batches), trainer.recipe.optimizer.conditioning
    edges, found = np.cumsum([w.size for w in params.values()]), list[float]()

    def turned(name: str, array: Array, back: bool) -> Array:
        if name != conditioning.kernel or conditioning.whitener is None:
            free = params[name] != 0 if trainer.recipe.optimizer.is_proximal else 1
            return np.asarray(array * conditioning.gains.get(name, 1) * free)
        matrix = conditioning.whitener if back else conditioning.whitener.T
        array = array * conditioning.gains.get(name, 1)
        return np.asarray(array @ matrix.T if conditioning.axis else matrix @ array)

    def evaluate(flat: Array) -> tuple[float, Array]:
        if len(found) >= n_passes or (found and found[0] - min(found) > enough):
            raise _Spent
        pairs = zip(params.items(), np.split(flat, edges[:-1]), strict=True)
        moves = {n: turned(n, part.reshape(w.shape), True) for (n, w), part in pairs}
        if (means := conditioning.means) is not None:
            drift = (moves[conditioning.kernel] * means).sum(conditioning.axis)
            moves[conditioning.bias] -= drift.reshape(moves[conditioning.bias].shape)
        value, grads = objective({n: np.asarray(w + moves[n], w.dtype) for n, w in params.items()})
        if means is not None:
            per_unit = grads[conditioning.bias].reshape((-1, 1) if conditioning.axis else (1, -1))
            grads[conditioning.kernel] = grads[conditioning.kernel] - per_unit * means
        found.append(value if math.isfinite(value) else math.inf)
        slope = np.concatenate([turned(n, x, False).ravel() for n, x in grads.items()])
        return value / enough, np.nan_to_num(slope) / enough

    with suppress(_Spent), np.errstate(all="ignore"):
        minimize(evaluate, np.zeros(edges[-1]), jac=True, method="L-BFGS-B", tol=1e-7)
    return found


class _Objective:
    """Computes the objective on all rows, and its gradient."""

    def __init__(self, trainer: LocalTrainer, batches: Batches) -> None:
        network, objective = trainer.recipe.network, trainer.recipe.objective
        self._data, self._dtype, g = batches.dataset, network.dtype, Builder()
        most = max(1, 2**22 // max(1, row_bytes(self._data.features.types)))
        self._size = math.ceil(len(self._data) / math.ceil(len(self._data) / most))
        (inputs, targets), params = self._data.shape(self._size).declare(g), network.declare(g)
        g.targets.update(targets.values())
        share, part = g.input("share", self._dtype, [self._size]), g.input("part", self._dtype, [])
        terms = objective.losses(g, network.forward(g, inputs, params, None), targets)
        means = (g.sum(g.sum(x, range(1, x.rank)) * share) for x in terms)
        total = sum(means, part * objective.penalty_value(g, network, params))
        grads = gradients(g, [total], [g.full_like(total, 1)], list(params.values()))
        self._names = list(params)
        outputs = {f"result.{i}": x for i, x in enumerate([total, *grads]) if x is not None}
        feeds = {input_key(name): x for name, x in inputs.items()} | targets
        feeds |= {weight_key(name): x for name, x in params.items()}
        self._session = trainer.backend.compile(
            g, feeds | {"share": share, "part": part}, outputs, 0
        )

    def __call__(self, params: Arrays) -> tuple[float, dict[str, Array]]:
        data, order = self._data, self._data.order()
        weights = {weight_key(name): array for name, array in params.items()}
        sums = [np.zeros(()), *(np.zeros(params[name].shape) for name in self._names)]
        for part in slices(len(order), self._size):
            rows, n_real = np.resize(order[part], self._size), part.stop - part.start
            share = (np.arange(self._size) < n_real) / len(order)
            share = share if data.sample_weight is None else share * data.sample_weight[rows]
            shares = {"share": share, "part": n_real / len(order)}
            feeds = {name: np.asarray(x, self._dtype) for name, x in shares.items()}
            results = self._session.run(weights | feeds | take_batch(data, rows))
            sums = [x + y for x, y in zip(sums, results, strict=True)]
        return float(sums[0]), dict(zip(self._names, sums[1:], strict=True))
