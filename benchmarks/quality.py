"""Compare the defaults with scikit-learn's on real tables: held-out score, log loss and time.

It prints the tables of docs/defaults.md, and fails if a goal is missed.
"""

import argparse
import io
import os
import subprocess
import sys
import time
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from sklearn import linear_model as lm
from sklearn.base import clone
from sklearn.metrics import log_loss
from sklearn.neural_network import MLPClassifier, MLPRegressor

from benchmarks.tables import N_SPLITS, TABLES, Rows, Table
from onnxtrain import OrtGradientForwardBackwardOptimizer

#: Each goal, with whether it was met.
Goals = dict[str, bool]

#: Each linear model, with the settings at which scikit-learn solves it exactly. On standardized
#: targets, Lasso's default alpha would set every weight to zero.
LINEAR: dict[bool, list[tuple[Any, dict[str, Any]]]] = {
    True: [
        (lm.LogisticRegression(), {"solver": "newton-cg", "tol": 1e-8}),
        (lm.RidgeClassifier(), {}),
    ],
    False: [
        (lm.LinearRegression(), {}),
        (lm.Ridge(), {}),
        (lm.Lasso(alpha=0.01), {"tol": 1e-8, "max_iter": 1_000_000, "precompute": True}),
    ],
}


def measure(model: Any, train: Rows, test: Rows) -> dict[str, float]:
    began = time.perf_counter()
    model.fit(train.X, train.y)
    seconds = time.perf_counter() - began
    loss = (
        log_loss(test.y, model.predict_proba(test.X)) if hasattr(model, "predict_proba") else None
    )
    return {"score": model.score(test.X, test.y), "log loss": loss or np.nan, "time": seconds}


def contests(table: Table, family: str, n_splits: int) -> Iterator[dict[str, Any]]:
    rows, mlp = table.load(), MLPClassifier() if table.classifies else MLPRegressor()
    for seed in range(n_splits):
        train, test = table.split(rows, seed)
        for model, exact in LINEAR[table.classifies] if family == "linear" else [(mlp, {})]:
            seeding = {"random_state": seed} if family == "mlp" else {}
            ours = OrtGradientForwardBackwardOptimizer(model, random_state=seed)
            name = table.name + " †" * (not table.tuned_on)
            case = {"table": name, "size": "{:,} × {}".format(*rows.X.shape)}
            case["model"] = type(model).__name__
            yield case | {"who": "ours"} | measure(ours, train, test)
            theirs = clone(model).set_params(**exact, **seeding)
            yield case | {"who": "theirs"} | measure(theirs, train, test)


def compare(family: str, n_splits: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Give our means over the splits and scikit-learn's, by table and model."""
    found = pd.DataFrame(x for table in TABLES for x in contests(table, family, n_splits))
    means = found.groupby(["who", "table", "size", "model"], sort=False).mean()
    return means.xs("ours"), means.xs("theirs")


def linear(n_splits: int) -> Goals:
    ours, theirs = compare("linear", n_splits)
    rows = []
    for model, gaps in (ours - theirs).groupby("model", sort=False):
        extremes = (f"{x:+.4f}" for x in (gaps["score"].min(), gaps["score"].max()))
        widest = gaps["log loss"].abs().max()
        seconds = (side.xs(model, level="model")["time"].sum() for side in (ours, theirs))
        times = "{:.2f} / {:.2f}".format(*seconds)
        rows.append([model, len(gaps), " to ".join(extremes), cell("{:.4f}", widest), times])
    show(["model", "tables", "score, ours less theirs", "widest gap in log loss", "seconds"], rows)
    gap = (ours - theirs)["score"].abs().max()
    return {f"Linear models are within 0.01 on every table: {gap:.4f}": gap <= 0.01}


def mlp(n_splits: int) -> Goals:
    ours, theirs = compare("mlp", n_splits)
    for side in (ours, theirs):
        side.loc[("mean", "", ""), :] = side.mean()
    forms = {"score": "{:.3f} / {:.3f}", "log loss": "{:.3f} / {:.3f}", "time": "{:.2f} / {:.2f}"}
    rows = [
        [*key[:2], *(cell(form, ours.at[key, k], theirs.at[key, k]) for k, form in forms.items())]
        for key in ours.index
    ]
    show(["table", "rows × columns", "accuracy or R²", "log loss", "seconds"], rows)
    gaps, share = ours - theirs, ours["time"].iloc[-1] / theirs["time"].iloc[-1]
    behind = {key[0]: round(gap, 3) for key, gap in gaps["score"].items() if gap < -0.01}
    score, loss, _ = gaps.iloc[-1]
    return {
        f"MLPs are no more than 0.01 behind on any table: {behind or 'none is'}": not behind,
        f"MLPs are ahead in mean score: {score:+.4f}": score > 0,
        f"MLPs are ahead in mean log loss: {loss:+.4f}": loss < 0,
        f"MLPs take at most half the time: {share:.2f}": share <= 0.5,
    }


def run_updates(package: Path) -> pd.Series:
    """Run `benchmarks.updates` on the onnxtrain in this folder."""
    paths = os.pathsep.join(str(path.resolve()) for path in (package, Path(__file__).parents[1]))
    command = [sys.executable, "-P", "-m", "benchmarks.updates"]
    printed = subprocess.check_output(command, env=os.environ | {"PYTHONPATH": paths}, text=True)
    found = pd.read_json(io.StringIO(printed))
    return found.set_index(["shifted", "rows", "start", "table", "split"])["points"]


def updates(baseline: Path) -> Goals:
    now, before = run_updates(Path(__file__).parents[1]), run_updates(baseline)
    like, lead = now[False], (now - before)[True]
    columns = {
        "like rows": like.groupby("rows").median(),
        "worst table": like.groupby(["rows", "start", "table"]).median().groupby("rows").min(),
        "worst run": like.groupby("rows").min(),
        "baseline": before[False].groupby("rows").median(),
        "shifted rows": now[True].groupby("rows").median(),
        "lead over baseline": lead.groupby("rows").median(),
        "lead on worst table": lead.groupby(["rows", "start", "table"])
        .median()
        .groupby("rows")
        .min(),
    }
    table = pd.DataFrame(columns).round(1) + 0.0  # No negative zeros.
    show(["new rows", *columns], [[n, *map("{:+.1f}".format, x)] for n, x in table.iterrows()])
    lost, led = (x.groupby(["rows", "start"]).median().min() for x in (like, lead))
    return {
        f"Like rows cost each kind of model at most 2 points: {lost:+.1f}": lost >= -2,
        f"On shifted rows each is at most 2 points behind the baseline: {led:+.1f}": led >= -2,
    }


def cell(form: str, *values: float) -> str:
    return "" if np.isnan(values).any() else form.format(*values)


def show(header: list[str], rows: list[list[Any]]) -> None:
    for line in (header, ["---", *["--:"] * len(header[1:])], *rows):
        print("|", " | ".join(map(str, line)), "|")
    print(flush=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=["linear", "mlp", "updates"])
    parser.add_argument("--baseline", type=Path, help="a checkout to compare updates with")
    parser.add_argument("--splits", type=int, default=N_SPLITS, help="for linear models and MLPs")
    options = parser.parse_args()
    parts = {
        "linear": lambda: linear(options.splits),
        "mlp": lambda: mlp(options.splits),
        "updates": lambda: updates(options.baseline),
    }
    chosen = [options.only] if options.only else list(parts)
    if "updates" in chosen and not (options.baseline and (options.baseline / "onnxtrain").is_dir()):
        parser.error("updates need --baseline, a folder that holds another onnxtrain package")
    warnings.simplefilter("ignore")
    goals = {goal: met for name in chosen for goal, met in parts[name]().items()}
    for goal, met in goals.items():
        print("met   " if met else "MISSED", goal)
    return 0 if all(goals.values()) else 1


if __name__ == "__main__":
    sys.exit(main())
