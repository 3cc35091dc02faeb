"""ONNX files of every make: where their weights are, how they end, and how they take rows."""

import numpy as np
import onnx
import pandas as pd
import pytest
from scipy.special import expit, softmax

from onnxtrain import (
    LearningRateSGD,
    OrtClassifier,
    OrtRegressor,
    UnsupportedModelError,
    inspect_model,
)
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.autodiff import OrtGradientForwardBackward
from onnxtrain.data import tables
from onnxtrain.model.network import FrozenPart
from onnxtrain.model.onnx import frozen
from tests.estimator.samples import (
    CODES,
    TARGETS,
    X,
    assert_same_weights,
    network,
    without_weights,
)
from tests.support import normal, parse, run

STEPS = {"learning_rate": LearningRateSGD(0.1), "max_iter": 2, "batch_size": 32, "shuffle": False}
X32, Y = X.astype(np.float32), TARGETS["multi"]
W, B = normal(4, 3), normal(3)


def linear(nodes="p = MatMul(x, w) y = Add(p, b)", rows="N", opset=21, **constants):
    text = f"g (float[{rows}, 4] x) => (float[{rows}, 3] y) {{ {nodes} }}"
    return parse(text, opset, w=W, b=B, **constants)


def assert_trains_like_linear(model, rows=X, names=("w", "b")):
    trainer = OrtRegressor(model, **STEPS).fit(rows, Y)
    expected = OrtRegressor(linear(), **STEPS).fit(X, Y)
    assert tuple(trainer.trained_coef_) == names
    for mine, theirs in zip(
        trainer.trained_coef_.values(), expected.trained_coef_.values(), strict=True
    ):
        np.testing.assert_allclose(mine.reshape(theirs.shape), theirs, atol=1e-5)
    np.testing.assert_allclose(trainer.predict(rows), expected.predict(X), atol=1e-5)
    assert without_weights(trainer.get_trained_onnx()) == without_weights(model)
    return trainer


def test_weights_in_constant_nodes():
    model = parse("g (float[N, 4] x) => (float[N, 3] y) { p = MatMul(x, w) y = Add(p, b) }")
    model.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["w"], value=onnx.numpy_helper.from_array(W))
    )
    model.graph.node.insert(
        0, onnx.helper.make_node("Constant", [], ["b"], value_floats=B.tolist())
    )
    trainer = OrtRegressor(model, **STEPS).fit(X, Y)
    assert_same_weights(trainer, OrtRegressor(linear(), **STEPS).fit(X, Y))
    np.testing.assert_allclose(
        run(trainer.get_trained_onnx(), X32)[0], trainer.predict(X), atol=1e-5
    )


def test_a_file_from_an_old_converter():
    """IR 3 lists the weights as inputs, and the batch size is 1."""
    model = linear(rows=1, opset=7)
    model.ir_version, model.doc_string = 3, "kept"
    for name, shape in (("w", [4, 3]), ("b", [3])):
        model.graph.input.append(onnx.helper.make_tensor_value_info(name, 1, shape))
    onnx.checker.check_model(assert_trains_like_linear(model).get_trained_onnx())


def test_an_old_linear_classifier_with_one_row_of_weights():
    model = parse(
        """<ir_version: 3, opset_import: ["": 1, "ai.onnx.ml": 1]>
        g (float[1, 4] x) => (string[1] label, float[1, 2] scores) {
            inner, scores = ai.onnx.ml.LinearClassifier<
                classlabels_strings=["no", "yes"], coefficients=[0.1, 0.2, 0.3, 0.4],
                intercepts=[0.5], post_transform="NONE">(x)
            label = Identity(inner)
        }"""
    )
    trainer = Trainer(model, random_state=0).fit(X, y := TARGETS["binary"])
    assert trainer.score(X, y) > 0.9
    assert list(trainer.trained_coef_) == [
        "LinearClassifier.coefficients",
        "LinearClassifier.intercepts",
    ]
    exported = trainer.get_trained_onnx()
    assert [run(exported, row[None])[0][0] for row in X32[:9]] == list(trainer.predict(X[:9]))


@pytest.mark.parametrize(
    ("nodes", "rows", "constants", "method"),
    [
        ("p = MatMul(x, w) y = Add(p, b)", 8, {}, "plain"),
        ("r = Reshape(x, s) p = MatMul(r, w) y = Add(p, b)", 1, {"s": [1, -1]}, "reshaped"),
        ("r = Reshape(x, s) p = MatMul(r, w) y = Add(p, b)", 5, {"s": [5, 4]}, "reshaped"),
        ("p = MatMul(x, w) q = Add(p, b) y = Reshape(q, s)", "N", {"s": [1, 3]}, "reshaped"),
        ("p = MatMul(x, w) q = Add(p, b) y = Reshape(q, s)", "N", {"s": [7, 3]}, "reshaped"),
        (
            "r = Squeeze(x, s) p = MatMul(r, w) q = Add(p, b) y = Unsqueeze(q, s)",
            1,
            {"s": [0]},
            "chunked",
        ),
        ("r = Gather(x, s) p = MatMul(r, w) y = Add(p, b)", 4, {"s": [0, 1, 2, 3]}, "chunked"),
        ("r = ReduceSum(x, s) p = MatMul(r, w) y = Add(p, b)", 1, {"s": [0]}, "chunked"),
    ],
)
def test_a_baked_in_batch_size(nodes, rows, constants, method):
    trainer = assert_trains_like_linear(linear(nodes, rows, **constants))
    assert trainer._fitted.source.batching.method == method
    for count in (1, 3):
        np.testing.assert_allclose(
            trainer.predict(X[:count]), trainer.predict(X)[:count], atol=1e-6
        )


def test_sizes_given_as_minus_one():
    model = linear()
    for info in (*model.graph.input, *model.graph.output):
        for dim in info.type.tensor_type.shape.dim:
            dim.dim_value = -1
    assert_trains_like_linear(model)


@pytest.mark.parametrize("opset", [9, 11, 13, 18, 21, 25])
@pytest.mark.parametrize(
    "ending", ["y = Softmax(z)", "y = LogSoftmax(z)", "q = Softmax<axis=1>(z) y = Identity(q)"]
)
def test_softmax_is_applied_once_at_any_opset(ending, opset):
    trainer = Trainer(network(ending, opset=opset), **STEPS).fit(X, CODES)
    assert_same_weights(trainer, OrtClassifier(network(), **STEPS).fit(X, CODES))
    (output,) = run(trainer.get_trained_onnx(), X32)
    np.testing.assert_allclose(
        trainer.predict_proba(X), np.exp(output) if "Log" in ending else output, atol=1e-6
    )


@pytest.mark.parametrize(
    "ending",
    [
        "y = Sigmoid(z)",
        "one = Constant<value=float{1}>() n = Neg(z) e = Exp(n) d = Add(one, e) y = Reciprocal(d)",
    ],
)
@pytest.mark.parametrize(("width", "target"), [(1, "binary"), (3, "multilabel")])
def test_sigmoid_is_applied_once(ending, width, target):
    y = TARGETS[target]
    trainer = Trainer(network(ending, width), **STEPS).fit(X, y)
    assert_same_weights(trainer, OrtClassifier(network(width=width), **STEPS).fit(X, y))
    np.testing.assert_allclose(
        trainer.predict_proba(X)[:, -width:], run(trainer.get_trained_onnx(), X32)[0], atol=1e-6
    )


def test_a_regressor_fits_the_output_after_the_activation():
    trainer = OrtRegressor(network("y = Sigmoid(z)"), random_state=0).fit(X, expit(Y))
    assert trainer.score(X, expit(Y)) > 0.8
    np.testing.assert_allclose(
        trainer.predict(X), run(trainer.get_trained_onnx(), X32)[0], atol=1e-6
    )


def test_one_hot_targets_for_a_softmax():
    trainer = Trainer(network("y = Softmax(z)"), **STEPS).fit(X, np.eye(3)[CODES])
    by_label = Trainer(network("y = Softmax(z)"), **STEPS).fit(X, CODES)
    assert_same_weights(trainer, by_label)
    np.testing.assert_array_equal(trainer.predict(X).argmax(1), by_label.predict(X))


def test_labels_of_the_file_that_are_not_sorted():
    nodes = """p = MatMul(x, w) z = Add(p, b) chances = Softmax(z)
        i = ArgMax<axis=1, keepdims=0>(z) label = Gather(names, i)"""
    names = np.array(["c", "a", "b"], object)
    model = parse(
        f"g (float[N, 4] x) => (string[N] label, float[N, 3] chances) {{ {nodes} }}",
        w=W,
        b=B,
        names=names,
    )
    trainer = Trainer(model, random_state=0).fit(X, names[CODES])
    label, chances = run(trainer.get_trained_onnx(), X32)
    assert trainer.classes_.tolist() == ["a", "b", "c"]
    assert (label == names[CODES]).mean() > 0.8
    np.testing.assert_array_equal(trainer.predict(X), label)
    np.testing.assert_allclose(trainer.predict_proba(X), chances[:, [1, 2, 0]], atol=1e-6)


def test_what_is_not_a_weight_is_not_trained():
    model = linear(
        """c = Sub(x, centre) p = MatMul(c, w) q = Add(p, b) e = Add(q, epsilon) m = Mul(e, mask)
        n = BatchNormalization(m, gamma, beta, mean, variance) a = Add(n, hide) y = Clip(a, low)""",
        centre=normal(4), epsilon=np.float32(1e-5), mask=np.float32([1, 0, 1]),
        unused=normal(3, 3),
        gamma=np.ones(3, "f"), beta=np.zeros(3, "f"), mean=np.zeros(3, "f"),
        variance=np.ones(3, "f"),
        hide=np.float32([0, -1e9, 0]), low=np.float32(-9),
    )  # fmt: skip
    assert list(OrtRegressor(model, **STEPS).fit(X, Y).trained_coef_) == ["w", "b", "gamma", "beta"]
    assert list(OrtRegressor(model, ["centre", "epsilon"], **STEPS).fit(X, Y).trained_coef_) == [
        "centre",
        "epsilon",
    ]
    with pytest.raises(UnsupportedModelError, match=r"does not vary smoothly with \['unused'\]"):
        OrtRegressor(model, ["w", "unused"]).fit(X, Y)


def test_nothing_to_train():
    model = parse("g (float[N, 4] x) => (float[N, 4] y) { y = Mul(x, k) }", k=np.float32(2))
    with pytest.raises(
        UnsupportedModelError, match=r"(?s)no float weights.*k: it is a single number"
    ):
        OrtRegressor(model).fit(X, X)


@pytest.mark.parametrize(
    ("selection", "names"),
    [
        (1, ["w2", "b2"]),
        (2, ["w1", "b1", "w2", "b2"]),
        ("b*", ["b1", "b2"]),
        (["w2", "/first/*"], ["w1", "w2"]),
    ],
)
def test_choosing_weights(selection, names):
    model = network()
    model.graph.node[0].name = "/first/MatMul"
    trainer = OrtRegressor(model, selection, **STEPS).fit(X, Y)
    assert list(trainer.trained_coef_) == names
    pairs = zip(model.graph.initializer, trainer.get_trained_onnx().graph.initializer, strict=True)
    assert [old.name for old, new in pairs if old != new] == names


def test_biases_and_scales_are_not_penalized():
    model = linear("p = MatMul(x, w) q = Add(p, b) y = LayerNormalization(q, gamma)", gamma=B + 2)
    plain, penalized = (
        OrtRegressor(model, learning_rate=0.1, max_iter=1, learning_penalty=p, random_state=0)
        .fit(X, Y)
        .trained_coef_
        for p in (None, "elastic")
    )
    assert [name for name in plain if not np.allclose(plain[name], penalized[name])] == ["w"]


def test_a_shared_weight_sums_its_gradients():
    shared = linear("p = MatMul(x, w) t = Transpose(w) q = Gemm<transB=1>(x, t, b) y = Add(p, q)")
    trainer = OrtRegressor(shared, learning_rate=0.1, max_iter=1).fit(X, Y)
    expected = W - 0.1 * 2 * X.T @ (2 * X @ W + B - Y) / 90
    np.testing.assert_allclose(trainer.trained_coef_["w"], expected, atol=1e-5)


def test_operators_without_a_rule():
    model = linear(
        """[ahead] a = com.microsoft.Inverse(pairs) r = Reshape(a, flat) p = MatMul(r, w)
        [first] q = com.microsoft.Trilu(p) [second] d = com.microsoft.Trilu(q) y = Add(d, b)""",
        flat=[-1, 4], square=[-1, 2, 2],
    )  # fmt: skip
    model.graph.node.insert(0, onnx.helper.make_node("Reshape", ["x", "square"], ["pairs"]))
    model.opset_import.append(onnx.helper.make_opsetid("com.microsoft", 1))
    assert list(OrtRegressor(model, ["b"], **STEPS).fit(X, Y).trained_coef_) == ["b"]
    with pytest.raises(
        UnsupportedModelError, match=r"(?s)'first' and 1 more.*freeze.*register"
    ) as error:
        OrtRegressor(model, ["w", "b"]).fit(X, Y)
    assert "ahead" not in str(error.value)


TWO_INPUTS = parse(
    """g (float[N, 4] x, int64[N] item) => (float[N, 3] y, float[N, 3] extra) {
        p = MatMul(x, w) extra = Gather(table, item) y = Add(p, extra)
    }""",
    w=W,
    table=normal(5, 3),
)
ITEMS = np.arange(90) % 5


@pytest.mark.parametrize(
    "rows",
    [
        pd.DataFrame({"item": ITEMS.astype(float), "x": list(X), "other": 0}),
        np.array(list(zip(X, ITEMS, strict=True)), [("x", "f8", 4), ("item", "u1")]),
    ],
    ids=["frame", "structured"],
)
def test_several_inputs_are_matched_by_name(rows):
    trainer = OrtRegressor(TWO_INPUTS, output="y", **STEPS).fit(rows, Y)
    assert_same_weights(
        trainer, OrtRegressor(TWO_INPUTS, output="y", **STEPS).fit({"x": X, "item": ITEMS}, Y)
    )
    np.testing.assert_allclose(
        trainer.predict(rows), run(trainer.get_trained_onnx(), X32, ITEMS)[0], atol=1e-5
    )


@pytest.mark.parametrize(
    ("rows", "output", "message"),
    [
        ({"x": X, "item": ITEMS}, None, r"several outputs, \['y', 'extra'\]"),
        (X, "y", "several inputs"),
        ({"x": X}, "y", "nothing for the model's input 'item'"),
        ({"x": X, "item": ITEMS[:9]}, "y", "same, positive number of rows"),
        ({"x": X, "item": ITEMS + 0.5}, "y", "does not fit int64"),
        ({"x": X, "item": ITEMS * (np.arange(90) == 3) * 9}, "y", "out of data bounds"),
    ],
)
def test_bad_inputs(rows, output, message):
    with pytest.raises(ValueError, match=message):
        OrtRegressor(TWO_INPUTS, output=output).fit(rows, Y)


def test_a_choice_among_outputs():
    trainer = OrtRegressor(TWO_INPUTS, output="extra", **STEPS).fit({"x": X, "item": ITEMS}, Y)
    assert list(trainer.trained_coef_) == ["table"]


@pytest.mark.parametrize("channels_first", [False, True])
def test_a_label_for_each_position(channels_first):
    ending = "y = Transpose<perm=[0, 2, 1]>(z)" if channels_first else "y = Softmax(z)"
    model = parse(
        f"g (float[N, T, 4] x) => (float[N, A, B] y) {{ p = MatMul(x, w) z = Add(p, b) {ending} }}",
        w=W,
        b=B,
    )
    labels = np.where(np.arange(90) % 7, CODES, -100)
    options = {"learning_rate": 0.1, "max_iter": 3}
    trainer = OrtClassifier(model, **options).fit(X.reshape(18, 5, 4), labels.reshape(18, 5))
    # The same as rows of their own, but that a row's loss is the sum over its positions.
    kept = labels >= 0
    options["learning_rate"] *= kept.sum() / 18
    flat = OrtClassifier(linear(), **options).fit(X[kept], labels[kept])
    assert_same_weights(trainer, flat, atol=1e-5)
    assert trainer.score(X.reshape(18, 5, 4), labels.reshape(18, 5)) == pytest.approx(
        flat.score(X[kept], labels[kept])
    )
    np.testing.assert_allclose(
        trainer.predict_proba(X.reshape(45, 2, 4)).reshape(90, 3), flat.predict_proba(X), atol=1e-5
    )
    assert trainer.partial_fit(X[:1, None], CODES[:1, None]).predict(X[None]).shape == (1, 90)


def test_float16_weights_train_in_float32():
    text = "g (float16[N, 4] x) => (float16[N, 3] y) { p = MatMul(x, w) y = Add(p, b) }"
    model = parse(text, w=W.astype("f2"), b=B.astype("f2"))
    trainer = OrtRegressor(model, **STEPS).fit(X, Y)
    assert_same_weights(trainer, OrtRegressor(linear(), **STEPS).fit(X, Y), atol=2e-3)
    assert trainer.trained_coef_["w"].dtype == np.float32
    exported = trainer.get_trained_onnx()
    assert without_weights(exported) == without_weights(model)
    np.testing.assert_allclose(run(exported, X.astype("f2"))[0], trainer.predict(X), atol=2e-2)


def test_another_precision_than_the_files():
    trainer = OrtRegressor(network(), dtype="float64", **STEPS).fit(X, Y)
    assert trainer.trained_coef_["w1"].dtype == np.float64
    assert_same_weights(trainer, OrtRegressor(network(), **STEPS).fit(X, Y), atol=1e-6)
    assert without_weights(trainer.get_trained_onnx()) == without_weights(network())


def test_external_data(tmp_path, monkeypatch):
    (source := tmp_path / "source").mkdir()
    onnx.save(
        linear(), source / "m.onnx", save_as_external_data=True, location="m.data", size_threshold=0
    )
    before = {path: path.read_bytes() for path in source.iterdir()}
    monkeypatch.chdir(tmp_path)
    trainer = OrtRegressor("source/m.onnx", **STEPS).fit(X, Y)
    for name in ("a", "b"):
        onnx.save(
            trainer.get_trained_onnx(),
            f"{name}.onnx",
            save_as_external_data=True,
            location=f"{name}.data",
            size_threshold=0,
        )
    for name in ("a", "b"):
        np.testing.assert_allclose(
            run(onnx.load(f"{name}.onnx"), X32)[0], trainer.predict(X), atol=1e-5
        )
    assert {path: path.read_bytes() for path in source.iterdir()} == before
    with pytest.raises(ValueError, match="Pass the path"):
        OrtRegressor(onnx.load(source / "m.onnx", load_external_data=False)).fit(X, Y)


@pytest.mark.parametrize(("budget", "passes"), [(2**30, 1), (100, 5)])
def test_the_frozen_part_is_computed_once_within_a_budget(monkeypatch, budget, passes):
    options = STEPS | {"max_iter": 5}
    monkeypatch.setattr(frozen, "_WORTHWHILE", np.inf)
    whole = OrtClassifier(network(), 1, **options).fit(X, CODES)
    monkeypatch.undo()

    counts, compute = [], FrozenPart.__call__
    monkeypatch.setattr(
        FrozenPart,
        "__call__",
        lambda self, x: counts.append(len(x["x"])) or compute(self, x),
    )
    monkeypatch.setattr(tables, "CACHE_BUDGET", budget)
    assert_same_weights(OrtClassifier(network(), 1, **options).fit(X, CODES), whole, atol=1e-6)
    assert sum(counts) // 90 == passes


@pytest.mark.parametrize("ending", ["y = Identity(z)", "y = Softmax(z)"])
def test_replacing_the_head(ending):
    y = np.array(list("abcd"))[(X[:, 0] > 0) + 2 * (X[:, 1] > 0)]
    trainer = OrtClassifier(
        network(ending, opset=11), head="replace", max_iter=200, random_state=0
    ).fit(X, y)
    assert {n: w.shape for n, w in trainer.trained_coef_.items()} == {
        "w1": (4, 5),
        "b1": (5,),
        "head.weight": (5, 4),
        "head.bias": (4,),
    }
    assert trainer.score(X, y) > 0.9
    onnx.checker.check_model(exported := trainer.get_trained_onnx(), full_check=True)
    assert "w2" not in {tensor.name for tensor in exported.graph.initializer}
    label, chances = run(exported, X32)
    np.testing.assert_array_equal(label, trainer.predict(X))
    np.testing.assert_allclose(chances, trainer.predict_proba(X), atol=1e-5)
    assert Trainer(exported, max_iter=1).fit(X[:2], y[:2]).classes_.tolist() == list("abcd")


def test_early_stopping_never_keeps_a_random_head():
    trainer = OrtClassifier(network(), head="replace", early_stopping=True, **STEPS)
    trainer.set_params(random_state=0).fit(X, CODES, X_val=X, y_val=(CODES + 1) % 3)
    assert trainer.trained_coef_["head.bias"].any()


@pytest.mark.parametrize(
    ("kind", "target"),
    [(OrtRegressor, "single"), (OrtRegressor, "multi"), (OrtClassifier, "multilabel")],
)
def test_a_head_for_other_targets(kind, target):
    trainer = kind(network(), head="append", output="h", random_state=0).fit(
        X, y := TARGETS[target]
    )
    assert trainer.score(X, y) > 0.65
    np.testing.assert_allclose(
        run(trainer.get_trained_onnx(), X32)[0].reshape(y.shape), trainer.predict(X), atol=1e-5
    )


@pytest.mark.parametrize(("name", "kept"), [("attention_mask", 1), ("src_key_padding_mask", 0)])
def test_an_appended_head_pools_over_the_unmasked_positions(name, kept):
    model = parse(
        f"g (int64[N, T] ids, int64[N, T] {name}) => (float[N, T, 6] h) {{ h = Gather(t, ids) }}",
        t=normal(9, 6),
    )
    ids = np.random.default_rng(0).integers(0, 9, (90, 5))
    mask = (np.arange(5) <= ITEMS[:, None]).astype(int)
    inputs = {"ids": ids, name: np.where(mask, kept, 1 - kept)}
    trainer = OrtClassifier(model, head="append", **STEPS).fit(inputs, CODES)
    table, kernel, bias = trainer.trained_coef_.values()
    pooled = (table[ids] * mask[..., None]).sum(1) / mask.sum(1, keepdims=True)
    np.testing.assert_allclose(
        run(trainer.get_trained_onnx(), **inputs)[1], softmax(pooled @ kernel + bias, 1), atol=1e-5
    )


@pytest.mark.parametrize(
    ("head", "per_pixel"),
    [("append", False), ("append", True), ("replace", False), ("replace", True)],
)
@pytest.mark.slow
def test_heads_on_images(head, per_pixel):
    model = parse(
        """g (float[N, 1, 2, 2] x) => (float[N, 7, 2, 2] y) {
            c = Conv<pads=[1, 1, 1, 1]>(x, k) r = Relu(c) y = Conv(r, last)
        }""",
        k=normal(8, 1, 3, 3), last=normal(7, 8, 1, 1),
    )  # fmt: skip
    y = (X > 0).reshape(90, 2, 2) * 5 if per_pixel else CODES
    trainer = OrtClassifier(model, head=head, random_state=0).fit(X, y)
    assert ("last" in trainer.trained_coef_) == (head == "append")
    assert trainer.score(X, y) > 0.8
    onnx.checker.check_model(exported := trainer.get_trained_onnx(), full_check=True)
    np.testing.assert_array_equal(run(exported, X32.reshape(90, 1, 2, 2))[0], trainer.predict(X))


@pytest.mark.parametrize("head", ["append", "replace"])
def test_a_float_head_on_a_quantized_body(head):
    model = linear(
        """q, scale, zero = DynamicQuantizeLinear(x) i = MatMulInteger(q, codes, zero)
        f = Cast<to=1>(i) s = Mul(scale, steps) p = Mul(f, s) y = Add(p, b)""",
        codes=np.int8(W * 30), steps=np.float32([1, 1.1, 0.9]) / 30,
    )  # fmt: skip
    trainer = OrtClassifier(model, head=head, random_state=0).fit(X, CODES)
    assert list(trainer.trained_coef_) == ["head.weight", "head.bias"]
    assert trainer.score(X, CODES) > 0.6
    np.testing.assert_array_equal(run(trainer.get_trained_onnx(), X32)[0], trainer.predict(X))


def test_dropout_drops_only_in_train_mode():
    model = parse(
        "g (float[N, 400] x) => (float[N, 400] y) { p = Mul(x, w) y = Dropout(p, ratio) }",
        w=np.zeros(400, "f"), ratio=np.float32(0.25),
    )  # fmt: skip

    def moves(n_steps, **options):
        """Far from its target, a weight moves by 1 in each step, or by 4/3 if it is kept."""
        trainer = OrtRegressor(
            model,
            learning_loss="absolute_error",
            learning_rate=1.0,
            batch_size=1,
            max_iter=1,
            random_state=0,
            **options,
        )
        trainer.fit(np.ones((n_steps, 400)), np.full((n_steps, 400), 1e3))
        np.testing.assert_array_equal(
            trainer.predict(np.ones((1, 400)))[0], trainer.trained_coef_["w"]
        )
        return trainer.trained_coef_["w"]

    assert set(moves(1)) == {1}
    assert set(moves(1, train_mode=True)) == {0, np.float32(4 / 3)}
    kept = moves(100, train_mode=True) * 3 / 4
    assert kept.mean() == pytest.approx(75, abs=1)
    assert kept.var() == pytest.approx(100 * 0.75 * 0.25, rel=0.25)  # Steps are independent.


def masked(name):
    text = f"g (int64[N, T] ids, float[N, T] {name}) => (float[N, T, 6] h) {{ h = Gather(t, ids) }}"
    return OrtClassifier(parse(text, t=normal(9, 6)), head="append", random_state=0, **STEPS)


def test_a_mask_is_read_the_right_way_round_or_refused():
    ids = np.random.default_rng(0).integers(0, 9, (90, 5))
    real = (np.arange(5) <= ITEMS[:, None]) * 1.0
    usual = masked("mask").fit({"ids": ids, "mask": real}, CODES)
    for mask in (real, 1 - real):
        assert_same_weights(masked("pad_mask").fit({"ids": ids, "pad_mask": mask}, CODES), usual)
    unclear = np.tile([1, 1, 0, 0, 0], (90, 1))
    for name, mask in (("mask", 1 - real), ("mask", -1e4 * (1 - real)), ("pad_mask", unclear)):
        with pytest.raises(UnsupportedModelError, match="which positions to average"):
            masked(name).fit({"ids": ids, name: mask}, CODES)


def test_parallel_last_layers_cannot_be_replaced():
    model = linear("p = MatMul(x, w) q = MatMul(x, v) y = Add(p, q)", v=W + 1)
    with pytest.raises(UnsupportedModelError, match="parallel layers"):
        OrtClassifier(model, head="replace").fit(X, CODES)


def test_train_mode_warns_if_it_changes_nothing():
    with pytest.warns(UserWarning, match="no Dropout and no BatchNormalization"):
        OrtRegressor(linear(), train_mode=True, **STEPS).fit(X, Y)


@pytest.mark.parametrize("learned", [False, True])
def test_a_first_state_trains_only_if_it_is_not_zero(learned):
    model = parse(
        """g (float[1, 4] x) => (float[1, 3] y) {
            s = Unsqueeze(x, first) unused, h = RNN<hidden_size=3>(s, w, r, "", "", h0)
            y = Squeeze(h, first)
        }""",
        first=[0], w=normal(1, 3, 4), r=normal(1, 3, 3), h0=normal(1, 1, 3) * learned,
    )  # fmt: skip
    assert ("h0" in OrtRegressor(model, **STEPS).fit(X, Y).trained_coef_) == learned


def test_every_front_reads_a_fused_product_as_a_layer():
    tensors = {"a": normal(3, 4), "w": normal(3, 3)}
    header = "net (float[N, 4] x) => (float[N, 3] y)"
    plain = parse(f"{header} {{ h = Gemm<transB=1, alpha=0.5>(x, a) y = MatMul(h, w) }}", **tensors)
    fused = parse(
        f"{header} {{ h = com.microsoft.FusedMatMul<transB=1, alpha=0.5>(x, a) y = MatMul(h, w) }}",
        **tensors,
    )
    fused.opset_import.add(domain="com.microsoft", version=1)
    trainers = [OrtRegressor(model, **STEPS).fit(X, Y) for model in (fused, plain)]
    assert_same_weights(*trainers, atol=1e-6)
    saved = trainers[0].get_trained_onnx()
    assert saved.graph.node == fused.graph.node
    np.testing.assert_allclose(run(saved, X32)[0], trainers[0].predict(X), atol=1e-5)
    assert list(inspect_model(fused).trained) == ["a", "w"]
    assert list(OrtGradientForwardBackward(fused).weights) == ["a", "w"]


def test_a_head_can_be_appended_to_another():
    first = OrtClassifier(network(), head="replace", **STEPS).fit(X, CODES).get_trained_onnx()
    second = OrtClassifier(first, head="append", output="probabilities", **STEPS).fit(X, CODES)
    _, probabilities = run(second.get_trained_onnx(), X32)
    np.testing.assert_allclose(probabilities, second.predict_proba(X), atol=1e-6)


def test_batch_statistics_ahead_of_the_trained_weights_are_not_cached():
    ones, zeros = np.ones(4, np.float32), np.zeros(4, np.float32)
    nodes = "h = BatchNormalization(x, s, t, m, v) p = MatMul(h, w) y = Add(p, b)"
    model = linear(nodes, s=ones, t=zeros, m=zeros + 1, v=ones * 2)
    options = STEPS | {"max_iter": 1, "batch_size": 90}
    trainer = OrtRegressor(model, ["w", "b"], train_mode=True, **options).fit(X, Y)
    normalized = (X - X.mean(0)) / np.sqrt(X.var(0) + 1e-5)
    gradient = normalized.T @ (normalized @ W + B - Y) / 90
    np.testing.assert_allclose(trainer.trained_coef_["w"], W - 0.1 * gradient, atol=1e-5)
    stored = {
        t.name: onnx.numpy_helper.to_array(t) for t in trainer.get_trained_onnx().graph.initializer
    }
    np.testing.assert_allclose(stored["m"], 0.9 + 0.1 * X.mean(0), atol=1e-6)
