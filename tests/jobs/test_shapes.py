"""Batches of many shapes share a step, and train as they would with a step for each shape."""

import gc
import math
import pickle
import warnings
import weakref

import numpy as np
import pytest

from onnxtrain import (
    ContrastiveLearningLoss,
    LearningRateAdam,
    LearningRateSGD,
    OrtClassifier,
    OrtRegressor,
)
from onnxtrain import OrtGradientForwardBackwardOptimizer as Trainer
from onnxtrain.data.tables import Dataset, Table
from onnxtrain.runtime import Backend, Session
from onnxtrain.training import sharing
from tests.autodiff.oracles import TRAINING_BUILD
from tests.estimator.samples import assert_same_weights
from tests.jobs.models import encoder, sequences, tagger, texts
from tests.runtime.test_devices import need
from tests.support import normal, parse, require_extra, run

SGD = {"learning_rate": LearningRateSGD(0.05, learning_rate="constant"), "max_iter": 1, "tol": None}
# The first have as many rows as positions. Then come sizes of 1, and a last batch that is short.
LENGTHS = [(2, 2), (3, 3), (4, 4), (5, 5), (6, 6), (4, 7), (1, 3), (4, 1), (1, 1), (3, 9)]
# The first are square and even, and later ones are not.
IMAGES = [(3, n, n) for n in (4, 8, 12, 16, 20)] + [(2, 5, 10), (1, 3, 3), (3, 9, 11)]

TRANSFORMER = parse(
    """g (int64[N, L] ids, int64[N, L] attention_mask) => (float[N, 3] y)
        <int64[1] zero = {0}, int64[1] one = {1}, int64[2] heads = {2, 3}, int64[1] width = {6},
         int64[2] middle = {1, 2}, float large = {1000}, float unit = {1}, float ratio = {0.3}> {
        size = Shape(ids) length = Gather(size, one) places = Slice(positions, zero, length)
        words = Gather(table, ids) sum = Add(words, places) x = Dropout(sum, ratio)
        split = Concat<axis=0>(size, heads) p = MatMul(x, w) r = Reshape(p, split)
        q = Transpose<perm=[0, 2, 1, 3]>(r) k = Transpose<perm=[0, 2, 3, 1]>(r) s = MatMul(q, k)
        mask = Cast<to=1>(attention_mask) m = Unsqueeze(mask, middle) hidden = Sub(m, unit)
        bias = Mul(hidden, large) biased = Add(s, bias) a = Softmax(biased) d = Dropout(a, ratio)
        mixed = MatMul(d, q) back = Transpose<perm=[0, 2, 1, 3]>(mixed)
        whole = Concat<axis=0>(size, width) joined = Reshape(back, whole) t = Add(joined, x)
        n = LayerNormalization(t, gain, shift) mean = ReduceMean<keepdims=0>(n, one)
        y = Gemm(mean, v) }""",
    table=normal(20, 6),
    positions=normal(12, 6),
    w=normal(6, 6) / 3,
    gain=1 + normal(6) / 5,
    shift=normal(6, seed=1),
    v=normal(6, 3),
)
SEGMENTER = parse(
    """g (float[N, 2, H, W] x) => (float[N, 3, H, W] y) <int64[1] two = {2}, float ratio = {0.2}> {
        a = Conv<strides=[2, 2], pads=[1, 1, 1, 1]>(x, k1)
        n = BatchNormalization(a, s, b, mean, var) t = Tanh(n) d = Dropout(t, ratio)
        m = MaxPool<kernel_shape=[2, 2], strides=[2, 2]>(d)
        c = Conv<auto_pad="SAME_UPPER", strides=[1, 2]>(m, k2)
        p = AveragePool<kernel_shape=[2, 2], pads=[0, 0, 1, 1]>(c)
        area = Shape<start=2>(x) up = Resize<mode="linear", axes=[2, 3]>(p, , , area)
        both = Concat<axis=1>(up, x) z = Conv(both, k3) y = Softmax<axis=1>(z) }""",
    k1=normal(4, 2, 3, 3) / 4,
    k2=normal(3, 4, 3, 3) / 6,
    k3=normal(3, 5, 1, 1) / 2,
    s=1 + normal(4) / 5,
    b=normal(4, seed=1),
    mean=normal(4, seed=2),
    var=np.exp(normal(4, seed=3)),
)


def per_position(nodes, rows="N", outputs="float[N, L, 3] y", **weights):
    return parse(f"g (float[{rows}, L, 4] x) => ({outputs}) {{ {nodes} }}", **weights)


def recurrent(kind, gates):
    nodes = f"""t = Transpose<perm=[1, 0, 2]>(x)
        h = {kind}<hidden_size=2, direction="bidirectional">(t, w, r)
        b = Transpose<perm=[2, 0, 1, 3]>(h) f = Reshape(b, merged) y = MatMul(f, v)"""
    w, r = normal(2, 2 * gates, 4) / 2, normal(2, 2 * gates, 2) / 2
    return per_position(nodes, w=w, r=r, v=normal(4, 3), merged=[0, 0, -1])


W = normal(4, 3)
TAGGERS = {
    "LSTM": recurrent("LSTM", 4),
    "flattened": per_position(
        "f = Flatten<axis=2>(x) y = Gemm(f, w)", outputs="float[M, 3] y", w=W
    ),
    "rows that mix": per_position(
        "h = MatMul(x, w) m = ReduceMean(h, first) y = Add(h, m)", w=W, first=[0]
    ),
    "one row, baked in": per_position(
        "n = Shape<start=1>(x) s = Concat<axis=0>(one, n) r = Reshape(x, s) y = MatMul(r, w)",
        1,
        "float[1, L, 3] y",
        w=W,
        one=[1],
    ),
    "one row at a time": per_position(
        "r = Squeeze(x, first) h = Gemm(r, w) y = Unsqueeze(h, first)",
        1,
        "float[1, L, 3] y",
        w=W,
        first=[0],
    ),
    "length unknown": per_position(
        """n = Shape<start=1, end=2>(x) all = Expand(yes, n) kept = Compress<axis=1>(x, all)
        y = MatMul(kept, w)""",
        w=W,
        yes=[True],
    ),
}


def labelled_texts():
    return [(texts(n, length), np.arange(length, length + n) % 3) for n, length in LENGTHS]


def labelled_images():
    return [(x := normal(n, 2, h, w), (x > 0).sum(1)) for n, h, w in IMAGES]


def labelled_sequences():
    return [sequences(*shape) for shape in LENGTHS]


@pytest.fixture
def compiled(monkeypatch):
    """Tells of each step that is compiled whether it is shared. Only five batches are foreseen."""
    found, compile_step = [], Backend.compile_step

    def counted(backend, step):
        program = compile_step(backend, step)
        found.append(step.g.varying is not None)
        return program

    monkeypatch.setattr(Backend, "compile_step", counted)
    monkeypatch.setattr(sharing, "_MOST_EXPECTED", 5)
    return found


def fit(model, batches, kind=OrtClassifier, validation=None, **options):
    classes = range(3) if kind is OrtClassifier else None
    estimator = kind(model, **SGD | {"random_state": 0} | options)
    return estimator.fit_batches(batches, validation, classes)


def assert_shares(compiled, model, batches, *, device="cpu", atol=2e-6, **options):
    """Train with shared steps, and compare with a step for each shape on the CPU."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*cannot share")
        shared = fit(model, batches, device=device, **options)
    assert all(compiled)
    assert 0 < len(compiled) <= 4
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sharing, "FEW_SHAPES", math.inf)
        compiled.clear()
        apart = fit(model, batches, **options | {"jit": False})
    assert not any(compiled)
    assert_same_weights(shared, apart, atol=atol)
    np.testing.assert_allclose(shared.train_losses_, apart.train_losses_, rtol=10 * atol)
    return shared, apart


@pytest.mark.parametrize("train_mode", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_transformer_with_a_mask(compiled, train_mode):
    assert_shares(compiled, TRANSFORMER, labelled_texts(), train_mode=train_mode)


@pytest.mark.parametrize("train_mode", [pytest.param(False, marks=pytest.mark.slow), True])
def test_images_of_any_height_and_width(compiled, train_mode):
    rate = LearningRateSGD(1e-3, learning_rate="constant")
    options = {"train_mode": train_mode, "learning_rate": rate}
    shared, apart = assert_shares(compiled, SEGMENTER, labelled_images(), **options)
    x = normal(2, 2, 5, 3)  # The running statistics show in this.
    np.testing.assert_allclose(shared.predict_proba(x), apart.predict_proba(x), atol=1e-5)


@pytest.mark.parametrize("name", [*TAGGERS, pytest.param("GRU", marks=pytest.mark.slow)])
def test_a_label_for_each_position(compiled, name):
    assert_shares(compiled, TAGGERS.get(name) or recurrent(name, 3), labelled_sequences())


def test_a_number_for_each_position(compiled):
    batches = [(x := normal(*shape, 4), x @ normal(4, 3, seed=1)) for shape in LENGTHS]
    assert_shares(compiled, per_position("y = MatMul(x, w)", w=W), batches, kind=OrtRegressor)


def test_pairs_whose_sides_have_lengths_of_their_own(compiled):
    batches = [(texts(n, length), texts(n, 1 + length % 4, seed=1)) for n, length in LENGTHS]
    options = {"kind": Trainer, "learning_loss": ContrastiveLearningLoss(0.2)}
    assert_shares(compiled, encoder(), batches, **options)


def test_joined_rows_are_parted_by_the_sizes_of_each_batch(compiled):
    text = "g (float[N, H, W] x) => (float[M, W] y) { f = Flatten<axis=2>(x) y = Mul(f, w) }"
    model, batches = parse(text, w=np.float32([0.5])), [(x := normal(*s), x) for s in IMAGES]
    still = LearningRateSGD(1e-12)
    trained = fit(model, batches, OrtRegressor, weights_to_train=["w"], learning_rate=still)
    losses = np.concatenate([(x * x).sum((1, 2)) / 8 for x, _ in batches])
    assert trained.train_losses_[0] == pytest.approx(losses.mean(), rel=1e-5)
    np.testing.assert_allclose(trained.predict(x := normal(2, 6, 2)), x / 2, rtol=1e-5)


def test_the_update_is_compiled_in_place(compiled, monkeypatch):
    require_extra("jit")
    from onnxtrain.runtime.jit import program

    updates, update = [], program.InPlaceUpdate.__call__
    monkeypatch.setattr(program, "_LEAST_IN_PLACE", 0)
    monkeypatch.setattr(program.InPlaceUpdate, "__call__", lambda *a: updates.append(update(*a)))
    options = {"learning_rate": LearningRateAdam(0.01), "accumulate_steps": 2}
    assert_shares(compiled, tagger(), labelled_sequences(), **options)
    assert len(updates) >= len(LENGTHS)


def test_a_step_that_must_be_compiled_whole_is_so_once_for_each_shape(compiled):
    require_extra("jit")
    model = parse("g (float[N, 4] x) => (float[N, 3] y) { y = Gemm(x, w) }", w=W)
    batches = [(normal(n, 4), np.arange(n) % 3) for n in range(3, 9)]
    whole = fit(model, batches, jit=True, max_iter=2)
    assert compiled == [False] * len(batches)
    assert_same_weights(whole, fit(model, batches, max_iter=2), atol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("device", ["webgpu", "cuda"])
@pytest.mark.parametrize("name", ["transformer", "images"])
def test_on_a_device(compiled, device, name):
    model, batches = {
        "transformer": (TRANSFORMER, labelled_texts()),
        "images": (SEGMENTER, labelled_images()),
    }[name]
    options = {"train_mode": True, "learning_rate": LearningRateSGD(1e-3)}
    options["validation"] = batches[4:7]
    shared, apart = assert_shares(
        compiled, model, batches[:7], device=need(device), atol=1e-4, **options
    )
    np.testing.assert_allclose(shared.validation_losses_, apart.validation_losses_, rtol=1e-3)


@pytest.mark.skipif(not TRAINING_BUILD, reason="needs onnxruntime-training")
def test_with_the_gradients_of_onnxruntime_training(compiled):
    assert_shares(compiled, TRANSFORMER, labelled_texts(), autodiff="onnxruntime-training")


def test_validation_batches_share_a_graph_too(monkeypatch):
    graphs, compile = [], Backend.compile
    monkeypatch.setattr(Backend, "compile", lambda *a: graphs.append(a[1]) or compile(*a))
    held = [sequences(n, length) for n in (2, 5, 3) for length in range(2, 9)]
    trained = fit(tagger(), labelled_sequences(), validation=held)
    assert len(graphs) == 1
    model, losses = trained.get_trained_onnx(), []
    for x, y in held:
        losses += [*-np.log(np.take_along_axis(run(model, x)[0], y[..., None], 2)).sum((1, 2))]
    assert trained.validation_losses_[-1] == pytest.approx(np.mean(losses), rel=1e-5)


def test_arrays_of_many_lengths_are_evaluated_batch_by_batch(monkeypatch):
    estimator, graphs, compile = OrtClassifier(tagger(), **SGD), [], Backend.compile
    trainer = estimator.partial_fit(*sequences(3, 2), classes=range(3))._trainer
    params, model = estimator._fitted.state.params, estimator.get_trained_onnx()
    monkeypatch.setattr(Backend, "compile", lambda *a: graphs.append(a[1]) or compile(*a))
    for length in range(2, 14):
        x, y = sequences(7, length)
        data = Dataset(Table.of({"x": x}), Table.of({"target": np.int32(y[..., None])}))
        expected = -np.log(np.take_along_axis(run(model, x)[0], y[..., None], 2)).sum((1, 2))
        np.testing.assert_allclose(trainer.programs.losses(params, data, 3)[0], expected, 1e-5)
    assert [bool(g.varying) for g in graphs] == [False] * 8 + [True]


def test_partial_fit_begins_to_share_and_lets_go_of_its_earlier_programs(compiled, monkeypatch):
    sessions, open_session = weakref.WeakSet(), Session._open
    monkeypatch.setattr(Session, "_open", lambda s: sessions.add(n := open_session(s)) or n)
    monkeypatch.setattr("onnxtrain.runtime.ort.program._LONGEST_IN_SCAN", 0)  # It counts as large.
    estimator = OrtClassifier(tagger(), **SGD, jit=False, shuffle=False)
    for length in range(2, 12):
        estimator.partial_fit(*sequences(3, length), classes=range(3))
    assert compiled == [False] * 4 + [True]
    gc.collect()
    assert len(sessions) == 1
    copy = pickle.loads(pickle.dumps(estimator))
    assert_same_weights(*(x.partial_fit(*sequences(3, 20)) for x in (copy, estimator)), atol=1e-6)


def test_sharing_may_begin_while_a_batch_waits_for_its_own_program(compiled, monkeypatch):
    batches = [sequences(2, length) for length in [2] * 40 + [3, 4, 5, 6, 7, 2]]
    options = {"accumulate_steps": 2, "jit": False}  # That looks one batch ahead.
    trained = fit(tagger(), batches, **options)
    assert compiled == [False] * 4 + [True]
    monkeypatch.setattr(sharing, "FEW_SHAPES", math.inf)
    assert_same_weights(trained, fit(tagger(), batches, **options), atol=1e-6)


def test_partial_fit_on_many_batches_keeps_a_step_of_its_own(compiled):
    estimator = OrtClassifier(tagger(), **SGD, batch_size=8, jit=False)
    for n_rows in (2, 3, 4, 5, 6, 400):
        estimator.partial_fit(*sequences(n_rows, 2), classes=range(3))
    assert compiled == [False] * 4 + [True, False]


def test_fits_on_arrays_never_share(compiled):
    estimator = OrtClassifier(tagger(), **SGD, warm_start=True, jit=False)
    for length in range(2, 8):
        estimator.fit(*sequences(6, length))
    assert compiled == [False] * 6


def test_labels_of_another_length_are_refused_and_do_not_end_the_sharing(compiled):
    estimator = fit(tagger(), labelled_sequences(), warm_start=True)
    x, y = sequences(3, 5)
    with pytest.raises(ValueError, match=r"predicts shape \[5\], but y has shape \[1\]"):
        estimator.partial_fit(x, y[:, :1])
    estimator.partial_fit(*sequences(3, 17))
    assert all(compiled)


@pytest.mark.parametrize("order", [1, -1], ids=["later", "at once"])
def test_a_model_that_cannot_share_warns_once_and_trains(compiled, monkeypatch, order):
    # Squeeze drops every axis that happens to be 1, so its result has no one rank.
    nodes = """h = MatMul(x, w) m = ReduceMax(h, last) s = Squeeze(m) k = Dropout(s)
        t = ReduceSum<keepdims=0>(k) y = Add(h, t)"""
    model = per_position(nodes, w=W, last=[2])
    batches, options = labelled_sequences()[::order], {"train_mode": True, "learning_rate": 1e-3}
    with pytest.warns(UserWarning, match="cannot share one step.*Dropout node") as caught:
        trained = fit(model, batches, **options)
    assert len(caught) == 1
    assert compiled.count(False) == (3 if order == 1 else len(LENGTHS))
    monkeypatch.setattr(sharing, "FEW_SHAPES", math.inf)
    assert_same_weights(trained, fit(model, batches, **options), atol=1e-6)
