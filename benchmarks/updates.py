"""Update a fitted model with a few more rows, at the defaults, and measure the change in its score.

It uses only what release 0.1.0 has, so that `quality` can run it on that release too.
"""

import json
import sys
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
from skl2onnx import to_onnx
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.neural_network import MLPClassifier, MLPRegressor

from benchmarks.tables import N_SPLITS, TABLES, Rows, Table
from onnxtrain import OrtGradientForwardBackwardOptimizer

SIZES = (20, 50, 200, 2000)
NAMES = ("digits", "breast_cancer", "DAAG/spam7", "Ecdat/Computers", "modeldata/wa_churn")
# The deployed model is fitted on this many rows, or on two thirds of a smaller table's.
OLD_ROWS = 1000


def drifted(rows: Rows, seed: int) -> Rows:
    """Give each column another gain and offset, as a new sensor would."""
    rng = np.random.default_rng(seed)
    gains, offsets = rng.lognormal(0, 0.5, rows.X.shape[1]), rng.normal(0, 1, rows.X.shape[1])
    return Rows(rows.X * gains + offsets, rows.y)


def changes(table: Table, seed: int) -> Iterator[dict[str, Any]]:
    train, test = table.split(table.load(), seed)
    n_old = min(OLD_ROWS, len(train.y) * 2 // 3 - 60)
    old, new = train[:n_old], train[n_old:]
    linear, mlp = (LogisticRegression, MLPClassifier) if table.classifies else (Ridge, MLPRegressor)
    for family, kind in (("linear", linear), ("MLP", mlp)):
        model = kind(random_state=seed).fit(old.X, old.y)
        file = to_onnx(model, old.X[:1].astype(np.float32), target_opset=21)
        for shifted in (False, True):
            more, unseen = (drifted(rows, seed) if shifted else rows for rows in (new, test))
            before = model.score(unseen.X, unseen.y)
            for size in (size for size in SIZES if size <= len(more.y)):
                for form, start in (("model", model), ("file", file)):
                    trainer = OrtGradientForwardBackwardOptimizer(start, random_state=seed)
                    after = trainer.fit(more.X[:size], more.y[:size]).score(unseen.X, unseen.y)
                    case = {"table": table.name, "start": f"{family} {form}", "rows": size}
                    case |= {"split": seed, "shifted": shifted}
                    yield case | {"points": 100 * (after - before)}


def main() -> None:
    warnings.simplefilter("ignore")
    tables = [table for table in TABLES if table.name in NAMES]
    json.dump([x for t in tables for seed in range(N_SPLITS) for x in changes(t, seed)], sys.stdout)


if __name__ == "__main__":
    main()
