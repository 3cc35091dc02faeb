"""Graphs in the styles of tf2onnx, JAX and Paddle train as their plain equivalents do."""

import numpy as np
import onnx
import pytest
from scipy.special import softmax

from onnxtrain import ElasticLearningPenalty, LearningRateAdam, LearningRateSGD, OrtClassifier
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from tests.support import normal, parse, run

IMAGES, LABELS = normal(22, 2, 4, 4), np.arange(22) % 3
NHWC = IMAGES.transpose(0, 2, 3, 1).copy()
STEPS = {"batch_size": 8, "max_iter": 7, "shuffle": False, "tol": None, "n_threads": 1}
RATES = pytest.mark.parametrize("rate", [LearningRateSGD(0.1), LearningRateAdam(0.01)], ids=str)
CNN = {
    "kernel": normal(5, 2, 3, 3) / 3,
    "bias": normal(5),
    "gamma": 1 + normal(5, seed=1) / 3,
    "beta": normal(5, seed=2),
    "mean": normal(5, seed=3),
    "variance": np.exp(normal(5, seed=4)),
    "w": normal(5, 3),
    "b": normal(3),
}
PLAIN_CNN = parse(
    """g (float[N, 2, 4, 4] x) => (float[N, 3] y) {
        c = Conv<pads=[1, 1, 1, 1]>(x, kernel, bias) r = HardSwish(c)
        n = BatchNormalization(r, gamma, beta, mean, variance)
        p = GlobalAveragePool(n) f = Flatten(p) y = Gemm(f, w, b)
    }""",
    **CNN,
)


def assert_train_alike(model, X, plain, plain_X, **options):
    trainer = Trainer(model, **STEPS, **options).fit(X, LABELS)
    expected = OrtClassifier(plain, **STEPS, **options).fit(plain_X, LABELS)
    np.testing.assert_allclose(trainer.train_losses_, expected.train_losses_, rtol=1e-4)
    assert trainer.trained_coef_.keys() == expected.trained_coef_.keys()
    np.testing.assert_allclose(
        run(trainer.get_trained_onnx(), X)[0], expected.predict_proba(plain_X), atol=1e-4
    )


def as_paddle(text, **tensors):
    """Every tensor is in a Constant node, and the batch size is -1."""
    model = parse(text, opset=11)
    for name, array in tensors.items():
        value = onnx.numpy_helper.from_array(np.asarray(array), name)
        model.graph.node.insert(0, onnx.helper.make_node("Constant", [], [name], value=value))
    for info in (*model.graph.input, *model.graph.output):
        info.type.tensor_type.shape.dim[0].dim_value = -1
    return model


@RATES
@pytest.mark.parametrize("train_mode", [False, True])
def test_a_paddle_cnn(train_mode, rate):
    model = as_paddle(
        """g (float[N, 2, 4, 4] x) => (float[N, 3] y) {
            k = Conv<pads=[1, 1, 1, 1]>(x, kernel) column = Reshape(bias, per_channel)
            c = Add(k, column)
            shifted = Add(c, three) gate = Clip(shifted, zero, six) m = Mul(c, gate) r = Div(m, six)
            n = BatchNormalization(r, gamma, beta, mean, variance) p = GlobalAveragePool(n)
            sizes = Shape(p) narrow = Cast<to=6>(sizes) first = Slice(narrow, start, end)
            rows = Cast<to=7>(first) flat = Concat<axis=0>(rows, width) f = Reshape(p, flat)
            q = MatMul(f, w) z = Add(q, b) s = Softmax<axis=1>(z) y = Identity(s)
        }""",
        **CNN, per_channel=[1, 5, 1, 1], start=[0], end=[1], width=[5],
        zero=np.float32(0), three=np.float32([3]), six=np.float32(6),
    )  # fmt: skip
    assert_train_alike(model, IMAGES, PLAIN_CNN, IMAGES, train_mode=train_mode, learning_rate=rate)


@RATES
def test_a_weight_that_is_read_both_as_it_is_and_reshaped(rate):
    def model(second_use):
        return parse(
            f"""g (float[N, 2, 4, 4] x) => (float[N, 3] y) {{
                f = Flatten(x) p = Gemm(f, w, b) t = Tanh(p) {second_use} y = Softmax(z)
            }}""",
            w=normal(32, 3) / 6, b=normal(3), row=[1, 1, 3], flat=[-1, 3],
        )  # fmt: skip

    reshaped = model("r = Reshape(b, row) a = Add(t, r) z = Reshape(a, flat)")
    assert_train_alike(reshaped, IMAGES, model("z = Add(t, b)"), IMAGES, learning_rate=rate)


def test_a_new_head_leaves_paddles_scales_trainable():
    model = as_paddle(
        """g (float[N, 2, 4, 4] x) => (float[N, 5] y) {
            f = Flatten(x) p = MatMul(f, w) m = Mul(p, gamma) y = Add(m, beta)
        }""",
        w=normal(32, 5), gamma=CNN["gamma"], beta=CNN["beta"],
    )  # fmt: skip
    trainer = OrtClassifier(model, head="append", learning_rate=0.1, **STEPS).fit(IMAGES, LABELS)
    assert set(trainer.trained_coef_) == {"w", "gamma", "beta", "head.weight", "head.bias"}


@pytest.mark.parametrize("per_pixel", [False, True])
@pytest.mark.parametrize(
    ("layer", "last"),
    [
        ("u = ConvTranspose<strides=[2, 2]>(r, last)", (5, 7, 2, 2)),
        ('c = Conv(r, last) u = Resize<mode="linear">(c, none, twice)', (7, 5, 1, 1)),
    ],
)
def test_replacing_a_convolution_whose_bias_is_added_apart(layer, last, per_pixel):
    model = as_paddle(
        f"""g (float[N, 2, 4, 4] x) => (float[N, 7, 8, 8] y) {{
            k = Conv<pads=[1, 1, 1, 1]>(x, kernel) r = Relu(k) {layer}
            column = Reshape(bias, per_channel) z = Add(u, column) y = Sigmoid(z)
        }}""",
        kernel=CNN["kernel"], last=normal(*last), bias=normal(7), per_channel=[1, 7, 1, 1],
        none=np.float32([]), twice=np.float32([1, 1, 2, 2]),
    )  # fmt: skip
    y = np.resize(np.arange(3), (22, 8, 8)) if per_pixel else LABELS
    trainer = OrtClassifier(model, head="replace", learning_rate=0.01, **STEPS).fit(IMAGES, y)
    assert set(trainer.trained_coef_) == {"kernel", "head.weight", "head.bias"}
    chances = run(trainer.get_trained_onnx(), IMAGES)[1]
    assert chances.shape == (*y.shape, 3)
    np.testing.assert_allclose(chances, trainer.predict_proba(IMAGES), atol=1e-5)


@pytest.mark.parametrize(
    "ending",
    [
        "y = Softmax(z)",
        "e = Exp(z) s = ReduceSum(e, one) y = Div(e, s)",
        """top = ReduceMax<axes=[1]>(z) d = Sub(z, top) e = Exp(d) s = ReduceSum<keepdims=0>(e, one)
        u = Unsqueeze(s, one) sizes = Shape(e) total = Expand(u, sizes) y = Div(e, total)""",
    ],
    ids=["softmax", "written out", "from jax"],
)
def test_a_tf2onnx_cnn_with_its_channels_last(ending):
    model = parse(
        f"""g (float[unk__1, 4, 4, 2] x) => (float[unk__2, 3] y) {{
            t = Transpose<perm=[0, 3, 1, 2]>(x) k = Conv<auto_pad="SAME_UPPER">(t, kernel)
            back = Transpose<perm=[0, 2, 3, 1]>(k) c = Add(back, bias) r = HardSwish(c)
            again = Transpose<perm=[0, 3, 1, 2]>(r)
            n = BatchNormalization(again, gamma, beta, mean, variance)
            p = GlobalAveragePool(n) f = Squeeze(p, spatial) q = MatMul(f, w) z = Add(q, b) {ending}
        }}""",
        opset=15, **CNN, spatial=[2, 3], one=[1],
    )  # fmt: skip
    assert_train_alike(model, NHWC, PLAIN_CNN, IMAGES, train_mode=True, learning_rate=0.1)


@pytest.mark.parametrize(
    ("nodes", "kernel", "positions"),
    [
        ("c = Conv(x, k) t = Transpose<perm=[0, 2, 3, 1]>(c) y = Relu(t)", (5, 2, 1, 1), (1, 2)),
        ("y = MatMul(x, k)", (4, 5), (1, 2)),
        ("r = Reshape(x, line) c = Conv(r, k) y = Relu(c)", (5, 2, 3), 2),
    ],
    ids=["channels last", "dense on an image", "convolution on a sequence"],
)
def test_an_appended_head_finds_the_axis_of_the_features(nodes, kernel, positions):
    text = f"g (float[N, 2, 4, 4] x) => (y) {{ {nodes} }}"
    model = parse(text, k=normal(*kernel), line=[0, 2, 16])
    model.graph.output[0].type.tensor_type.elem_type = onnx.TensorProto.FLOAT
    trainer = OrtClassifier(model, "head.*", head="append", learning_rate=0.1, **STEPS)
    weight, bias = trainer.fit(IMAGES, LABELS).trained_coef_.values()
    expected = softmax(run(model, IMAGES)[0].mean(positions) @ weight + bias, 1)
    np.testing.assert_allclose(run(trainer.get_trained_onnx(), IMAGES)[1], expected, atol=1e-5)


def test_merged_tensors_in_a_pytorch_file_that_has_lost_its_notes():
    def model(scale, shift, variance, b):
        tensors = {"w": normal(32, 3) / 6, "zeros": np.zeros(3, "f"), "ones": np.ones(3, "f")}
        tensors |= dict.fromkeys([scale, variance], tensors["ones"])
        tensors |= dict.fromkeys([shift, b], tensors["zeros"])
        text = f"""g (float[N, 2, 4, 4] x) => (float[N, 3] y) {{
            f = Flatten(x) p = Gemm(f, w, {b}) t = Tanh(p)
            y = BatchNormalization(t, {scale}, {shift}, zeros, {variance})
        }}"""
        return parse(text, **tensors)

    merged, apart = model("ones", "zeros", "ones", "zeros"), model("ones", "beta", "variance", "b")
    merged.producer_name = "pytorch"
    losses = [
        OrtClassifier(each, learning_rate=0.1, **STEPS).fit(IMAGES, LABELS).train_losses_
        for each in (merged, apart)
    ]
    np.testing.assert_allclose(*losses, rtol=1e-5)


@RATES
def test_a_tf2onnx_recurrent_layer_written_as_a_loop(rate):
    """Keras's while loop carries its counter and condition, and reads each step by index."""
    weights = {
        "kernel": normal(8, 5) / 3, "recurrent": normal(5, 5) / 3, "bias": normal(5),
        "w": normal(5, 3), "b": normal(3),
    }  # fmt: skip
    looped = parse(
        """g (float[unk__1, unk__2, 8] x) => (float[unk__3, 3] y) {
            steps = Transpose<perm=[1, 0, 2]>(x) sizes = Shape(steps)
            length = Gather(sizes, zero) limit = Cast<to=6>(length) rows = Gather(sizes, second)
            state_shape = Concat<axis=0>(rows, units) start = Expand(nothing, state_shape)
            go = Less(time, limit)
            end, last, states = Loop(length, go, time, start) <body = step (
                int64 i, bool going, int32 t, float[unk__4, 5] h
            ) => (bool more, int32 later, float[unk__5, 5] new, float[unk__6, 5] kept) {
                item = Gather(steps, t) a = MatMul(item, kernel) c = Add(a, bias)
                r = MatMul(h, recurrent) s = Add(c, r) new = Tanh(s) kept = Identity(new)
                later = Add(t, tick) more = Less(later, limit)
            }>
            tail = Slice(states, minus_one, huge, first) f = Squeeze(tail, first)
            q = MatMul(f, w) z = Add(q, b) y = Softmax(z)
        }""",
        opset=15, **weights, zero=0, second=[1], units=[5], nothing=np.float32(0),
        time=np.int32(0), tick=np.int32(1), minus_one=[-1], huge=[2**31 - 1], first=[0],
    )  # fmt: skip
    unrolled = "h0 = Gemm(x0, kernel, bias) t0 = Tanh(h0)" + "".join(
        f" a{t} = Gemm(x{t}, kernel, bias) h{t} = Gemm(t{t - 1}, recurrent, a{t}) t{t} = Tanh(h{t})"
        for t in (1, 2, 3)
    )
    plain = parse(
        f"""g (float[N, 32] x) => (float[N, 3] y) {{
            x0, x1, x2, x3 = Split<axis=1, num_outputs=4>(x) {unrolled} y = Gemm(t3, w, b)
        }}""",
        **weights,
    )
    X = IMAGES.reshape(22, 4, 8)
    assert_train_alike(looped, X, plain, X.reshape(22, 32), learning_rate=rate)


# Two layers, whose biases are still zero.
STACKED = {"kernels": normal(2, 8, 8) / 3, "biases": np.zeros((2, 8), "f")}
SHARED = {"kernels": normal(8, 8) / 3, "biases": np.zeros(8, "f")}
LAYER = "p = MatMul(s, k) q = Add(p, c) next = Tanh(q)"
HANDED_ON = f"k2 = Identity(k) c2 = Identity(c) {LAYER}"


@pytest.mark.parametrize(
    ("weights", "layers"),
    [
        (
            STACKED,
            f"h = Scan<num_scan_inputs=2, body=g (s, k, c) => (next) {{ {LAYER} }}>"
            "(x, kernels, biases)",
        ),
        (
            SHARED,
            "u, v, h = Scan<num_scan_inputs=1, body=g (k, c, s, tick) => (k2, c2, next) "
            f"{{ {HANDED_ON} }}>(kernels, biases, x, ticks)",
        ),
        (
            SHARED,
            "u, v, h = Loop<body=g (int64 i, bool go, k, c, s) => (bool on, k2, c2, next) "
            f'{{ on = Identity(go) {HANDED_ON} }}>(two, "", kernels, biases, x)',
        ),
    ],
    ids=["scanned", "states of a Scan", "states of a Loop"],
)
def test_weights_that_enter_a_subgraph_as_inputs_keep_their_roles(weights, layers):
    def model(text):
        return parse(
            f"""g (float[N, 8] x) => (float[N, 3] y) {{
                {text} z = Gemm(h, w, b) y = Softmax(z)
            }}""",
            **weights, w=normal(8, 3), b=normal(3), zero=0, one=1, two=2, ticks=normal(2),
        )  # fmt: skip

    pick = "Gather({}, {})" if weights is STACKED else "Identity({})"
    unrolled = " ".join(
        f"k{n} = {pick.format('kernels', n)} c{n} = {pick.format('biases', n)} "
        f"p{n} = Gemm({source}, k{n}, c{n}) {result} = Tanh(p{n})"
        for n, source, result in [("zero", "x", "t"), ("one", "t", "h")]
    )
    X = IMAGES.reshape(22, 32)[:, :8]
    # The penalty tells kernels from biases.
    options = {"learning_rate": 0.1, "learning_penalty": ElasticLearningPenalty(l1=0, l2=0.1)}
    assert_train_alike(model(layers), X, model(unrolled), X, **options)
