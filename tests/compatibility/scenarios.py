"""What `record.py` asked of release 0.1.0, and the tests ask again of the present code.

Only the public API and the command line are used, so that this runs on every release. A change to
a scenario makes its recording untrue: add a new scenario instead.
"""

import contextlib
import io
from pathlib import Path

import numpy as np
import onnx
import pandas as pd
from sklearn.linear_model import LogisticRegression
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from onnxtrain import (
    ElasticLearningPenalty,
    LearningRateAdam,
    LearningRateSGD,
    LearningRateSGDNesterov,
    OrtClassifier,
    OrtRegressor,
)
from onnxtrain.cli import main
from tests.support import normal, parse, run

FOLDER = Path(__file__).parents[1] / "fixtures" / "release-0.1.0"
COLUMNS = ["length", "width", "height", "mass"]
#: A fit that is stopped part-way has run `STOPPED_AFTER` of its `EPOCHS`.
EPOCHS, STOPPED_AFTER = 8, 3
SETTINGS = {"batch_size": 16, "max_iter": EPOCHS, "random_state": 0}


def load(path):
    with np.load(FOLDER / path) as arrays:
        return dict(arrays)


def features(name):
    """Read from a file, since a checkpoint is found by every bit of its data."""
    data = load("data.npz")
    if name == "frame":
        return pd.DataFrame(data["unscaled"], columns=COLUMNS)
    if name == "tokens":
        return {"ids": data["ids"], "attention_mask": data["attention_mask"]}
    return data[name]


def examples(X, y):
    return features(X), load("data.npz")[y]


# Models. No weight has a gradient that is zero but for rounding, such as a bias ahead of a
# BatchNormalization: Adam would turn that rounding, which differs between CPUs, into whole steps.


def drawn(**shapes):
    return {name: 0.5 * normal(*shape, seed=i) for i, (name, shape) in enumerate(shapes.items())}


def dense(width=3, ending="Softmax"):
    return parse(
        f"""dense (float[N, 4] x) => (float[N, {width}] y) {{
            a = Gemm(x, w1, b1)
            h = Tanh(a)
            z = Gemm(h, w2, b2)
            y = {ending}(z)
        }}""",
        **drawn(w1=(4, 6), b1=(6,), w2=(6, width), b2=(width,)),
    )


def cnn():
    return parse(
        """cnn (float[N, 1, 6, 6] x) => (float[N, 3] y) {
            a = Conv<pads = [1, 1, 1, 1]>(x, k1, b1)
            h = Relu(a)
            p = MaxPool<kernel_shape = [2, 2], strides = [2, 2]>(h)
            c = Conv(p, k2, b2)
            t = Tanh(c)
            f = Flatten(t)
            y = Gemm<transB = 1>(f, w, b)
        }""",
        **drawn(k1=(3, 1, 3, 3), b1=(3,), k2=(4, 3, 2, 2), b2=(4,), w=(3, 16), b=(3,)),
    )


def transformer():
    """One block with masked self-attention. It gives a vector for each position."""
    square = dict.fromkeys(("wq", "wk", "wv", "w1", "w2"), (6, 6))
    return parse(
        """transformer (int64[N, T] ids, int64[N, T] attention_mask) => (float[N, T, 6] y)
        <int64[1] middle = {1}, float one = {1}, float far = {-10000}, float scale = {0.4}> {
            e = Gather(table, ids)
            q = MatMul(e, wq)
            k = MatMul(e, wk)
            v = MatMul(e, wv)
            kt = Transpose<perm = [0, 2, 1]>(k)
            products = MatMul(q, kt)
            scaled = Mul(products, scale)
            seen = Cast<to = 1>(attention_mask)
            unseen = Sub(one, seen)
            offsets = Mul(unseen, far)
            by_key = Unsqueeze(offsets, middle)
            masked = Add(scaled, by_key)
            shares = Softmax(masked)
            mixed = MatMul(shares, v)
            residual = Add(e, mixed)
            n = LayerNormalization(residual, gain, shift)
            a = MatMul(n, w1)
            biased = Add(a, b1)
            h = Gelu(biased)
            f = MatMul(h, w2)
            y = Add(n, f)
        }""",
        gain=np.ones(6, np.float32),
        **drawn(table=(12, 6), **square, shift=(6,), b1=(6,)),
    )


def regularized():
    """The two Dropouts have one shape, so that a swap of their random numbers shows."""
    return parse(
        """regularized (float[N, 4] x) => (float[N, 3] y) <float few = {0.2}, float many = {0.4}> {
            a = MatMul(x, w1)
            n = BatchNormalization(a, gain, shift, mean, variance)
            h = Tanh(n)
            d = Dropout(h, few)
            c = Gemm(d, w2, b2)
            t = Tanh(c)
            e = Dropout(t, many)
            y = Gemm(e, w3, b3)
        }""",
        gain=np.ones(6, np.float32),
        variance=np.ones(6, np.float32),
        **drawn(w1=(4, 6), shift=(6,), mean=(6,), w2=(6, 6), b2=(6,), w3=(6, 3), b3=(3,)),
    )


def classifier(model=None, rate="auto", **options):
    return OrtClassifier(model, learning_rate=rate, **SETTINGS | options)


def regressor(model=None, rate="auto", **options):
    return OrtRegressor(model, learning_rate=rate, **SETTINGS | options)


#: Fits that are stopped part-way: the estimator, and the names of its features and its targets.
STOPPED = {
    "pipeline": (
        classifier(make_pipeline(StandardScaler(), MLPClassifier((6,))), LearningRateAdam(0.02)),
        "frame",
        "species",
    ),
    "auto": (regressor(MLPRegressor(hidden_layer_sizes=(6,))), "unscaled", "price"),
    "auto_early_stopping": (
        classifier(early_stopping=True, validation_fraction=0.25, n_iter_no_change=3),
        "frame",
        "noisy",
    ),
    "replaced_head": (
        classifier(dense(5), LearningRateSGDNesterov(0.1), head="replace"),
        "scaled",
        "species",
    ),
    "appended_head": (classifier(transformer(), head="append"), "tokens", "topic"),
    "unseeded": (classifier(None, LearningRateAdam(0.05), random_state=None), "scaled", "species"),
}

#: Fits that run to their end, in the same form.
SEEDED = {
    "linear_auto": (regressor(), "unscaled", "price"),
    "linear_sgd": (classifier(LogisticRegression(), LearningRateSGD(0.2)), "scaled", "species"),
    "linear_l1": (
        classifier(
            None, LearningRateAdam(0.05), learning_penalty=ElasticLearningPenalty(0.1, 0.01)
        ),
        "scaled",
        "species",
    ),
    "mlp_auto": (classifier(MLPClassifier((6, 5)), class_weight="balanced"), "frame", "species"),
    "mlp_nesterov": (classifier(dense(), "nesterov", early_stopping=True), "scaled", "species"),
    "cnn_auto": (classifier(cnn(), reinitialize=True), "images", "band"),
    "cnn_sgd": (classifier(cnn(), LearningRateSGD(0.1, clip_norm=1)), "images", "band"),
    "transformer_auto": (classifier(transformer(), head="append"), "tokens", "tags"),
    "transformer_adam": (
        classifier(
            transformer(),
            LearningRateAdam(0.01, weight_decay=0.1, learning_rate="cosine", warmup_steps=4),
            head="append",
        ),
        "tokens",
        "topic",
    ),
    "train_mode": (
        classifier(regularized(), LearningRateAdam(0.02), train_mode=True),
        "scaled",
        "species",
    ),
}

_ATTRIBUTES = (
    "classes_", "feature_names_in_", "n_features_in_", "n_iter_", "train_losses_",
    "validation_losses_",
)  # fmt: skip


def observe(trainer, X):
    """The fitted attributes and the predictions, as arrays that need no pickle."""
    methods = [name for name in ("predict", "predict_proba") if hasattr(trainer, name)]
    found = {name: getattr(trainer, name) for name in _ATTRIBUTES if hasattr(trainer, name)}
    found |= {name: getattr(trainer, name)(X) for name in methods}
    found |= {f"weight {name}": array for name, array in trainer.trained_coef_.items()}
    arrays = {name: np.asarray(value) for name, value in found.items()}
    return {name: a.astype(str) if a.dtype == object else a for name, a in arrays.items()}


def by_partial_fit(trainer, X, y):
    trainer.set_params(early_stopping=False)
    for _ in range(EPOCHS - STOPPED_AFTER):
        trainer.partial_fit(X, y)
    return trainer


def by_warm_start(trainer, X, y):
    return trainer.set_params(warm_start=True, max_iter=EPOCHS - STOPPED_AFTER).fit(X, y)


CONTINUATIONS = {"partial_fit": by_partial_fit, "warm_start": by_warm_start}

# The command line

#: Models that ``onnxtrain fit`` saves: what it starts from, the target, and its other flags.
SAVED = {
    "new_head": (dense(5), "species", "--head replace"),
    "labels_in_entry": (
        dense(3, "Identity"),
        "species",
        "--learning-loss log_loss:multi_class=ovr",
    ),
    "regression": (
        dense(1, "Identity"),
        "price",
        "--task regression --learning-loss huber:delta=9",
    ),
}
FIT_FLAGS = "--max-iter 4 --batch-size 16 --learning-rate adam:eta0=0.05"


def command(*words, flags=""):
    """What a command prints. It must succeed with no warning, such as that of a changed graph."""
    out, err = io.TextIOWrapper(io.BytesIO(), "utf-8", write_through=True), io.StringIO()
    with contextlib.redirect_stdout(out), contextlib.redirect_stderr(err):
        status = main([*map(str, words), *flags.split()])
    assert status == 0, err.getvalue()
    assert "has changed" not in err.getvalue()
    return out.buffer.getvalue().decode()


def write_table(path, names):
    data = load("data.npz")
    columns = dict(zip(COLUMNS, data["scaled"].T, strict=True))
    columns |= {"species": data["species"], "price": data["price"]}
    pd.DataFrame({name: columns[name] for name in names}).to_csv(path, index=False)
    return path


def reordered_table(folder):
    """Only the model's metadata entry tells which of these columns it takes, and in what order."""
    return write_table(folder / "reordered.csv", ["price", *COLUMNS[::-1], "species"])


def predicted(model, target, folder):
    flags = "--probabilities" if target == "species" else ""
    printed = command("predict", model, reordered_table(folder), flags=flags)
    table = pd.read_csv(io.StringIO(printed))
    return {name: np.array(table[name].tolist()) for name in table}


def scored(model, target, folder):
    lines = command("score", model, reordered_table(folder)).splitlines()
    return {name: np.array(float(value)) for name, value in map(str.split, lines)}


def fitted_further(model, target, folder):
    further = folder / "further.onnx"
    table = reordered_table(folder)
    command("fit", model, table, "--target", target, "-o", further, flags=FIT_FLAGS)
    graph = onnx.load(further).graph
    weights = {f"weight {w.name}": onnx.numpy_helper.to_array(w) for w in graph.initializer}
    floats = {name: array for name, array in weights.items() if array.dtype.kind == "f"}
    return floats | predicted(further, target, folder)


USES = {"predict": predicted, "score": scored, "fit": fitted_further}

# The exported step


def step_owner():
    """The estimator whose step is exported. It has weights, Adam's moments and a new head."""
    X, y = examples("scaled", "species")
    return classifier(dense(5), LearningRateAdam(0.02), head="replace", max_iter=2).fit(X, y)


def state_after_five_steps(step):
    X, y = examples("scaled", "species")
    batch = {"input.x": X, "target": np.unique(y, return_inverse=True)[1].astype(np.int32)}
    state = {
        value.name: np.zeros(
            [dim.dim_value for dim in value.type.tensor_type.shape.dim],
            onnx.helper.tensor_dtype_to_np_dtype(value.type.tensor_type.elem_type),
        )
        for value in step.graph.input
        if value.name not in batch
    }
    names = [value.name for value in step.graph.output]
    for _ in range(5):
        results = dict(zip(names, run(step, **batch, **state), strict=True))
        state = {name: results[f"next.{name}"] for name in sorted(state)}
    return state


def after_loading(state):
    """One more epoch shows whether the update rule's memory was taken over too."""
    X, y = examples("scaled", "species")
    return observe(step_owner().load_training_state(state).partial_fit(X, y), X)
