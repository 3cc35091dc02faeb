"""Compiled steps against plain onnxruntime and SciPy, and within their memory."""

import ctypes
import mmap
import sys

import numpy as np
import pytest
from scipy import special

from onnxtrain.graph import Builder, to_model
from onnxtrain.runtime import Backend
from onnxtrain.runtime.devices import CPU
from onnxtrain.runtime.feeds import Gathered
from onnxtrain.runtime.jit import arena, in_place, lowering
from onnxtrain.runtime.jit import program as compiled
from onnxtrain.runtime.jit.machine import this_machine
from onnxtrain.runtime.jit.nodes import NotCompilableError
from onnxtrain.runtime.ort.program import tune
from onnxtrain.runtime.program import StepState
from onnxtrain.runtime.step import StepGraph, Update
from tests.support import normal, require_extra, run

#: The bytes of a vector and the number of registers: SSE, NEON, AVX2 and AVX-512.
PROCESSORS = [(16, 16), (16, 32), (32, 16), (64, 32)]


@pytest.fixture(autouse=True)
def _installed():
    require_extra("jit")


def pretend(monkeypatch, processor):
    """LLVM splits vectors that are too wide for this processor, so any width runs anywhere."""
    monkeypatch.setattr(this_machine(), "vector_bytes", processor[0])
    monkeypatch.setattr(this_machine(), "registers", processor[1])


def fenced(array):
    """A copy that ends where an unreadable page begins. To overrun it kills the process."""
    if sys.platform == "win32":
        return np.array(array)
    size = -(-array.nbytes // mmap.PAGESIZE) * mmap.PAGESIZE
    pages = np.frombuffer(mmap.mmap(-1, size + 2 * mmap.PAGESIZE), np.uint8)
    for start in (0, mmap.PAGESIZE + size):
        address = ctypes.c_void_p(pages.ctypes.data + start)
        assert ctypes.CDLL(None).mprotect(address, ctypes.c_size_t(mmap.PAGESIZE), 0) == 0
    copy = np.ndarray(array.shape, array.dtype, pages, mmap.PAGESIZE + size - array.nbytes)
    copy[...] = array
    return copy


@pytest.fixture(autouse=True)
def _fenced_arena(monkeypatch):
    """The padding starts as NaN, so any of it that reaches a result is seen."""
    monkeypatch.setattr(arena, "aligned_zeros", lambda n, dtype: fenced(np.full(n, np.nan, dtype)))


def advance(program, state, batches):
    """The state after the batches, each in a call of its own."""
    buffers = StepState({"total": np.zeros((), program.state["total"][1])} | state, CPU)
    views = {key: fenced(array) for key, array in buffers.current.views.items()}
    buffers.current.views = views
    for batch in batches:
        fed = {
            name: np.asarray((batch | {"rows": np.ones((), program.state["total"][1])})[name])
            for name in program.batch
        }
        program.run(
            buffers, {k: fenced(x[None] if program.steps_per_call else x) for k, x in fed.items()}
        )
    return buffers.current.views


def evaluate(formula, *arrays, dtype=np.float32):
    """A formula's value by compiled code, and the model of that formula."""
    g = Builder()
    inputs = {f"x{n}": g.input(f"x{n}", x.dtype, x.shape) for n, x in enumerate(arrays)}
    y = g.cast(formula(g, *inputs.values()), dtype)
    zero = g.constant(0, dtype)
    step = StepGraph(g, {"y": g.input("y", dtype, y.shape)}, {"y": y}, inputs, zero, {}, zero, [])
    program = Backend(jit=True).compile_step(step)
    found = advance(
        program, {"y": np.zeros(y.shape, dtype)}, [dict(zip(inputs, arrays, strict=True))]
    )
    return found["y"], to_model(g, inputs, {"y": y})


# Operators

A, B = normal(5, 11) * 3, normal(5, 11, seed=1)
A[0, :4] = [0, 1, -2.5, 3.5]
B[0, :4] = [0, 1, 2, -1]
UNARY = "Abs Ceil Celu Elu Erf Exp Floor Gelu HardSigmoid HardSwish LeakyRelu Log Mish Neg"
UNARY += " Reciprocal Relu Round Selu Sigmoid Sign Softplus Softsign Sqrt Tanh ThresholdedRelu"
BINARY = "Add Div Equal Greater GreaterOrEqual Less LessOrEqual Max Min Mul PRelu Pow Sub Sum"
REDUCING = "L1 L2 LogSum LogSumExp Max Mean Min Sum SumSquare"
CASES = {
    **{k: [lambda g, a, b, k=k: g.op(k, a)] for k in UNARY.split()},
    **{k: [lambda g, a, b, k=k: g.op(k, a, b)] for k in BINARY.split()},
    **{k: [lambda g, a, b, k=k: g.op(k, a > 0, b > 0)] for k in ("And", "Or", "Xor")},
    **{
        f"Reduce{k}": [
            lambda g, a, b, k=k, axes=axes: g.op(f"Reduce{k}", a + 5, axes, keepdims=int(not axes))
            for axes in ([0], [-1], None)
        ]
        for k in REDUCING.split()
    },
    **{
        k: [lambda g, a, b, k=k, axis=axis: g.op(k, 40 * a, axis=axis) for axis in (0, -1)]
        for k in ("Softmax", "LogSoftmax")
    },
    "Cast": [lambda g, a, b: g.cast(a, bool)],
    "Clip": [lambda g, a, b: g.Clip(a, -1, 2), lambda g, a, b: g.Clip(a, None, 2)],
    "Expand": [lambda g, a, b: g.Expand(g.sum(a, [0]), [3, 11])],
    "Flatten": [lambda g, a, b: g.Flatten(g.Tanh(g.reshape(a, [5, 1, 11])))],
    "Gemm": [
        lambda g, a, b: g.Gemm(a, b, g.sum(a, [0]), transA=1, alpha=0.3, beta=-2.0),
        lambda g, a, b: g.Gemm(a, b, transB=1),
    ],
    "Identity": [lambda g, a, b: g.distinct(a) + b],
    "IsNaN": [lambda g, a, b: g.IsNaN(g.Sqrt(a))],
    "MatMul": [lambda g, a, b: a @ g.sum(b, [0]), lambda g, a, b: g.sum(a, [1]) @ b],
    "Not": [lambda g, a, b: g.Not(a > b)],
    "Reshape": [lambda g, a, b: a * g.reshape(g.sum(b, [1]), [5, 1])],
    "Squeeze": [lambda g, a, b: g.Squeeze(g.sum(a, [1], keepdims=True), [1])],
    "Transpose": [lambda g, a, b: g.Transpose(a)],
    "Unsqueeze": [lambda g, a, b: g.Unsqueeze(a, [1])],
    "Where": [lambda g, a, b: g.Where(a > b, a, 2 * b)],
}
CASES["Gelu"] += [lambda g, a, b: g.Gelu(a, approximate="tanh")]
CASES["Pow"] += [lambda g, a, b: a**3, lambda g, a, b: 0.9**a, lambda g, a, b: a ** g.Round(3 * b)]
for kind in ("Celu", "Elu", "HardSigmoid", "LeakyRelu", "Selu", "ThresholdedRelu"):
    CASES[kind] += [lambda g, a, b, kind=kind: g.op(kind, a, alpha=0.7)]


def test_every_rule_has_a_case():
    assert {*lowering.ELEMENTWISE, *lowering.STRUCTURAL} == {*CASES, "GatherND"}


@pytest.mark.parametrize("kind", CASES)
def test_an_operator_equals_onnxruntimes(kind):
    for formula in CASES[kind]:
        found, model = evaluate(formula, A, B)
        np.testing.assert_allclose(found, run(model, A, B)[0], rtol=1e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("kind", "exact"),
    {
        "Erf": special.erf,
        "Exp": np.exp,
        "Floor": np.floor,
        "Log": np.log,
        "Relu": lambda x: np.maximum(x, 0),
        "Round": np.rint,
        "Sigmoid": special.expit,
        "Sign": np.sign,
        "Softplus": lambda x: np.logaddexp(x, 0),
        "Tanh": np.tanh,
    }.items(),
)
def test_a_function_is_accurate_over_all_floats(kind, exact, dtype):
    info = np.finfo(dtype)
    sizes = [*np.geomspace(4 * info.tiny, info.max / 2, 3000), *np.linspace(0, 8, 3000)]
    sizes += [*np.linspace(0, 1.1 * np.log(info.max), 3000), 1, info.max, np.inf, np.nan]
    x = np.array([sizes, np.negative(sizes)], dtype)
    found, _ = evaluate(lambda g, x: g.op(kind, x), x, dtype=dtype)
    with np.errstate(all="ignore"):
        expected = exact(x.astype(np.float64)).astype(dtype)
    np.testing.assert_allclose(found, expected, rtol=8 * info.eps, atol=4 * info.tiny)


@pytest.mark.parametrize(
    "formula",
    [
        lambda g, a, n: g.cast(a, np.int64),
        lambda g, a, n: g.cast(a, np.float16),
        lambda g, a, n: g.cast(a, np.float64) / 3,
        lambda g, a, n: n / 2,
        lambda g, a, n: g.Equal(n, 2**24 + 1),
        lambda g, a, n: g.GatherND(np.eye(3, dtype=np.float32), n),
        lambda g, a, n: g.reshape(a, [4, 6]),
        lambda g, a, n: g.sum(a, [1]),
        lambda g, a, n: a * np.float32([1, 2, 3, 4]),
        lambda g, a, n: a * np.ones((3, 4), np.float32).cumsum(0),
    ],
)
def test_what_matrices_of_floats_cannot_express_is_left_to_onnxruntime(formula):
    g = Builder()
    inputs = g.input("a", np.float32, [2, 3, 4]), g.input("n", np.int64, [2, 1])
    dtype = np.dtype(np.float32)
    nodes = {x: lowering.Node("input", lowering.matrix(x.shape), dtype) for x in inputs}
    with pytest.raises(NotCompilableError, match="no operation on matrices"):
        lowering.lower([formula(g, *inputs)], nodes, dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_whole_powers_are_exact(dtype):
    x, y = np.arange(-10, 11, dtype=dtype)[:, None], np.arange(8, dtype=dtype)
    np.testing.assert_array_equal(evaluate(lambda g, x, y: x**y, x, y, dtype=dtype)[0], x**y)
    np.testing.assert_array_equal(evaluate(lambda g, x: 2**x, x, dtype=dtype)[0], 2**x)


def test_a_label_that_does_not_exist_reads_no_memory():
    def one_hot(g, labels):
        g.targets.add(labels)
        return g.GatherND(np.eye(3, dtype=np.float32), g.cast(labels, np.int64))

    found, _ = evaluate(one_hot, np.int32([[2], [3], [-(2**31)], [2**31 - 1], [0]]))
    np.testing.assert_array_equal(found, [[0, 0, 1], *[[0, 0, 0]] * 3, [1, 0, 0]])


def test_rows_are_gathered_only_from_within_their_table():
    g = Builder()
    w, x = (g.input(name, np.float32, [2, 11]) for name in "wx")
    step = StepGraph(g, {"w": w}, {"w": 10 * w + x}, {"x": x}, g.sum(w), {}, w, [])
    program, table = Backend(jit=True).compile_step(step), fenced(A)

    def feed(index):
        state = program.allocate({})
        program.run(state, {"x": Gathered(table, np.int32(index)), "rows": np.float32([2, 2])})
        return state.current.read("w")

    np.testing.assert_allclose(feed([[4, 0], [1, 4]]), 10 * A[[4, 0]] + A[[1, 4]], rtol=1e-6)
    np.testing.assert_array_equal(feed([[-1, 0], [1, -1]]), feed([[4, 0], [1, 4]]))
    with pytest.raises(IndexError):
        feed([[4, 0], [1, 5]])


def test_the_caller_keeps_its_denormal_numbers():
    evaluate(lambda g, a: a + a, A)
    assert np.float32(1e-38) / np.float32(16) > 0


# Random steps

SIZES = [1, 1, 2, 3, 7, 8, 9, 16, 17, 33, 41, 64, 67]


def random_step(rng, dtype):
    """A graph of bounded operators, whose state is read in every way that could clash."""
    g, sizes = Builder(), [int(size) for size in rng.choice(SIZES, 3)]

    def pick(items):
        return items[rng.integers(len(items))]

    def declare(prefix, shapes):
        return {f"{prefix}{n}": g.input(f"{prefix}{n}", dtype, x) for n, x in enumerate(shapes)}

    rows, inner, columns = sizes
    state = declare("w", [(inner, columns)] * 3 + [(columns,), (columns,), (inner, 1), ()])
    batch = declare("x", [(rows, inner), (rows, 1), ()])
    pool = [*state.values(), *batch.values()]

    def fitting(shape):
        """Something that broadcasts to `shape`."""
        pairs = ((x, zip(x.shape[::-1], shape[::-1], strict=False)) for x in pool)
        return pick(
            [x for x, p in pairs if x.rank <= len(shape) and all(a in (1, b) for a, b in p)]
        )

    def product(x):
        turned, matrices = int(rng.integers(2)), [y for y in pool if y.rank == 2]
        pairs = [(y, t) for y in matrices for t in (0, 1) if y.shape[t] == x.shape[1 - turned]]
        y, transposed = pick(pairs)
        return g.Tanh(g.Gemm(x, y, transA=turned, transB=transposed, alpha=0.125))

    anything = [
        lambda x: g.Relu(x),
        lambda x: g.Sigmoid(x),
        lambda x: g.Sqrt(abs(x) + 1),
        lambda x: g.Tanh(x * fitting(x.shape)),
        lambda x: 0.5 * (x - fitting(x.shape)),
        lambda x: x / (1 + fitting(x.shape) ** 2),
        lambda x: g.ReduceMean(x, keepdims=0),
        lambda x: g.reshape(x, [-1, 1]) if x.rank == 1 else x,
    ]
    on_matrices = [
        *[product] * 5,
        lambda x: g.Transpose(x),
        lambda x: g.Softmax(x, axis=pick([0, 1])),
        lambda x: g.ReduceMean(x, [pick([0, 1])], keepdims=pick([0, 1])),
    ]
    for _ in range(25):
        x = pick(pool)
        pool.append(pick(anything + on_matrices * (x.rank == 2))(x))
    updated = {key: 0.5 * w + fitting(w.shape) * fitting(w.shape) for key, w in state.items()}
    updated["w2"], updated["w4"] = pick([state["w0"], updated["w0"], state["w2"]]), state["w3"]
    loss = sum(g.ReduceMean(x, keepdims=0) for x in pool[-8:])
    updates = [Update(keys, loss, loss) for keys in (["w0", "w1", "w6"], ["w3", "w5"])]
    return StepGraph(g, state, updated, batch, loss, {}, loss, updates)


def compare_with_onnxruntime(seed, dtype, spoil):
    rng = np.random.default_rng(seed)
    step = random_step(rng, dtype)

    def draw(values):
        return {name: np.asarray(rng.normal(size=x.shape), dtype) for name, x in values.items()}

    state, batches = draw(step.state), [draw(step.batch) for _ in range(2)]
    if spoil:
        batches[-1]["x0"][-1, -1] = np.nan
    results = {f"next.{key}": value for key, value in (step.updated | {"total": step.loss}).items()}
    model, expected, total = to_model(step.g, step.state | step.batch, results), state, 0
    for batch in batches:
        *arrays, loss = run(model, **expected, **batch)
        expected, total = dict(zip(state, arrays, strict=True)), total + loss

    tuned, tolerance = tune(step, CPU), 2e-5 if dtype == np.float32 else 1e-12
    for compile_ in compiled.compile_whole, compiled.compile_update:
        program = compile_(tuned, 1 + seed % 3)
        found = advance(program, state, batches)
        for key, array in (expected | {"total": total}).items():
            np.testing.assert_allclose(found[key], array, tolerance, tolerance, err_msg=key)


@pytest.mark.parametrize("processor", PROCESSORS, ids=str)
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 12))]
)
def test_a_random_step_equals_onnxruntimes(seed, dtype, processor, monkeypatch):
    pretend(monkeypatch, processor)
    monkeypatch.setattr(in_place, "_NUMBERS_PER_THREAD", 1)
    monkeypatch.setattr(arena, "_ELEMENTS_PER_THREAD", 1)
    compare_with_onnxruntime(4 * seed + PROCESSORS.index(processor), dtype, spoil=seed % 3 == 2)


@pytest.mark.parametrize("processor", PROCESSORS, ids=str)
def test_products_of_every_width(processor, monkeypatch):
    pretend(monkeypatch, processor)
    for vectors in range(1, 11):
        a, b = normal(3, 9 + vectors), normal(3, vectors * processor[0] // 4 - vectors % 3)
        found, _ = evaluate(lambda g, a, b: g.Gemm(a, b, transA=1), a, b)
        np.testing.assert_allclose(found, a.T @ b, atol=1e-5)


def test_a_batch_of_another_size_is_refused():
    step = random_step(np.random.default_rng(0), np.float32)
    state = {key: np.zeros(x.shape, np.float32) for key, x in step.state.items()}
    batch = {name: np.zeros(1000, np.float32) for name in step.batch}
    with pytest.raises(ValueError, match="reshape"):
        advance(Backend(jit=True).compile_step(step), state, [batch])
