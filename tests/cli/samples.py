"""Small models and tables, written to the current folder."""

import csv
import io
from pathlib import Path

import numpy as np
import onnx

from tests.support import normal, parse

X = normal(60, 3).round(3)
CLASSES = np.array(["ant", "bee", "cat"])
LABELS = CLASSES[X.argmax(1)]
#: Skips the search for a step size.
QUICK = "--learning-rate adam:eta0=0.1 --max-iter 40 --tol none"


def linear(path="model.onnx", width=3, ending="Identity", rows="N", W=None):
    text = f"""g (float[{rows}, 3] X) => (float[{rows}, {width}] Y) {{
        product = MatMul(X, W)
        logits = Add(product, B)
        Y = {ending}(logits)
    }}"""
    W = normal(3, width) if W is None else np.float32(W)
    model = parse(text, W=W, B=np.zeros(width, np.float32))
    onnx.save(model, path)
    return model


def table(path="data.csv", rows=slice(None), **others):
    columns = {"a": X[:, 0], "b": X[:, 1], "c": X[:, 2], **others}
    write_csv(path, {name: np.asarray(values)[rows] for name, values in columns.items()})


def write_csv(path, columns):
    with Path(path).open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([list(columns), *zip(*columns.values(), strict=True)])


def columns_of(text):
    header, *rows = csv.reader(io.StringIO(text))
    return dict(zip(header, map(list, zip(*rows, strict=True)), strict=True))


def metrics_of(text):
    rows = (line.split() for line in text.splitlines()[-3 if "perplexity" in text else -2 :])
    return {name: [float(value) for value in values] for name, *values in rows}


def weights_of(path):
    return {t.name: onnx.numpy_helper.to_array(t) for t in onnx.load(path).graph.initializer}
