"""Rounds of local steps and their averages, run here without a cluster."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
from sklearn.linear_model import Lasso

from onnxtrain import LearningRateSGD, OrtRegressor
from onnxtrain.data.split import Split
from onnxtrain.data.tables import Joined, Table
from onnxtrain.estimator.fit import trainer_for
from onnxtrain.estimator.prepare import prepare
from onnxtrain.estimator.settings import Settings
from onnxtrain.estimator.sources import FitData
from onnxtrain.training.dask.shards import Round, RoundResult, Shard, average
from onnxtrain.training.pacing import Rates
from tests.estimator.samples import TARGETS, X

ORDER = np.argsort(TARGETS["single"])
ROWS, Y = X[ORDER], TARGETS["single"][ORDER]


def prepared(model=None):
    estimator = OrtRegressor(model, learning_rate=LearningRateSGD(), random_state=0)
    settings = Settings.of(estimator)
    model, data = prepare(settings, FitData(ROWS, Y))
    return SimpleNamespace(model=model, data=data), trainer_for(model, settings, data.train)


def run(setup, trainer, datasets, step_sizes, n_rounds, n_steps):
    splits = [Split(replace(setup.data.train, dataset=data)) for data in datasets]
    shards = [Shard(i, lambda data=data: (trainer, data)) for i, data in enumerate(splits)]
    state, results = RoundResult(setup.model.state.params, {}), [RoundResult({}, {})] * len(shards)
    for epoch, size in enumerate(step_sizes):
        for number in range(n_rounds):
            turn = Round(0, epoch, True, Rates((size,)), number, n_rounds, n_steps, 0)
            results = [s.train(turn, state, last) for s, last in zip(shards, results, strict=True)]
            state = average(state, results)
    return state


def test_unlike_shards_of_unequal_sizes_reach_the_minimum_of_all_rows():
    setup, trainer = prepared(Lasso(alpha=0.3))
    datasets = [setup.data.train.dataset.only(rows) for rows in np.split(np.arange(90), [20])]
    weights = run(setup, trainer, datasets, [0.1] * 60, n_rounds=1, n_steps=5).params
    exact = Lasso(alpha=0.3, tol=1e-8).fit(ROWS, Y)
    np.testing.assert_allclose(weights["coef_"][0], exact.coef_, atol=0.02)


def test_a_shard_with_fewer_rows_than_rounds_sits_some_out():
    setup, trainer = prepared()
    datasets = [setup.data.train.dataset.only(rows) for rows in np.split(np.arange(90), [2])]
    state = run(setup, trainer, datasets, [0.0], n_rounds=7, n_steps=2)
    assert state.n_rows == 90
    residuals = ROWS @ state.params["coef_"][0] + state.params["intercept_"] - Y
    np.testing.assert_allclose(state.total, (residuals**2).sum() / 2, rtol=1e-5)


def test_every_round_draws_on_all_blocks_and_an_epoch_on_every_row():
    taken = []

    class Watched(Joined):
        def take(self, index):
            taken.append(index)
            rows = super().take(index)
            np.testing.assert_array_equal(rows["X"], ROWS[index].astype(np.float32))
            return rows

    setup, trainer = prepared()
    blocks = [Table.of({"X": part.astype(np.float32)}) for part in np.split(ROWS, 3)]
    run(setup, trainer, [replace(setup.data.train.dataset, features=Watched(blocks))], [0.1], 3, 2)
    assert all(set(rows // 30) == {0, 1, 2} for rows in taken)
    assert sorted(np.concatenate(taken)) == list(range(90))
