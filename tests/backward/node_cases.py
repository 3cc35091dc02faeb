"""Gradient checks on the ONNX project's own test cases for single operators.

``python -m tests.backward.node_cases`` records each case's outcome in `node_outcomes.json`, and
prints how many cases have each.
"""

import enum
import json
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from onnx import TensorProto, helper, numpy_helper
from onnx.backend.test.case.node import collect_testcases
from onnx.reference import ReferenceEvaluator

from onnxtrain.backward import gradients
from onnxtrain.backward.sweep import BlockedError
from onnxtrain.graph import Builder, trace
from onnxtrain.graph.importer.trace import read_model
from onnxtrain.runtime import Session
from onnxtrain.runtime.ort.session import NATIVE_ERRORS
from tests.support import parse, run

FLOATS = (TensorProto.FLOAT16, TensorProto.FLOAT, TensorProto.DOUBLE)
AS_TRAINED = {np.dtype(np.float16): np.dtype(np.float32)}
RECORD = Path(__file__).with_name("node_outcomes.json")
VERSIONS = f"onnx {onnx.__version__} and onnxruntime {onnxruntime.__version__}"


class Outcome(enum.Enum):
    PASSES = "passes"
    NO_GRADIENT = "has no gradient"
    REFUSED = "refused"
    CANNOT_RUN = "cannot run on onnxruntime"


def load_cases():
    """The cases whose operators are all of the default domain."""
    with warnings.catch_warnings(action="ignore"):
        cases = collect_testcases(None)
    return [case for case in cases if not any(node.domain for node in case.model.graph.node)]


def read_record():
    """The versions that the outcomes were recorded with, and each case's outcome by its name."""
    record = json.loads(RECORD.read_text(encoding="utf-8"))
    outcomes = {f"test_{name}": outcome for outcome in Outcome for name in record[outcome.value]}
    return record["versions"], outcomes


def is_too_new(case):
    """Whether this onnxruntime loads no model at all of the case's opset and IR version."""
    opset = next(entry.version for entry in case.model.opset_import if not entry.domain)
    probe = parse(
        "g (float x) => (float y) { y = Identity(x) }", max(opset, 7), case.model.ir_version
    )
    try:
        run(probe, np.zeros((), np.float32))
    except NATIVE_ERRORS:
        return True
    return False


def classify(case):
    """The outcome of one case. Raises AssertionError if an output or a gradient is wrong."""
    with warnings.catch_warnings(action="ignore"):
        model, feeds, expected = _on_tensors(case)
        try:
            native = run(model, **feeds)
        except NATIVE_ERRORS:
            return Outcome.CANNOT_RUN
        if not _agree(native, expected):
            return Outcome.CANNOT_RUN
        variables = _variables(model, feeds)
        if not variables:
            return Outcome.NO_GRADIENT
        return _check(model, feeds, expected, variables)


def _check(model, feeds, expected, variables):
    try:
        differentiate = _compile(model, feeds, variables)
    except BlockedError:
        return Outcome.REFUSED
    outputs, _ = differentiate(feeds, [np.zeros(y.shape) for y in expected])
    assert _agree(outputs, expected), "the outputs are not the expected ones"

    # The given inputs are often ties and zeros, where there is no derivative to compare with.
    rng = np.random.default_rng(0)
    for sign in (-1, 1):
        point = feeds | {name: _jitter(rng, feeds[name], sign) for name in variables}
        outputs = run(_with_floats(model, None), **_cast(point, None))
        if not any(_is_float(y) and np.isnan(y).any() for y in outputs):
            break  # The point is still within the operator's domain.
    seeds = [rng.normal(size=y.shape) * _is_finite_float(y) for y in outputs]
    _, found = differentiate(point, seeds)
    for name in variables:
        direction = rng.normal(size=point[name].shape)
        gradient = found.get(name, np.zeros_like(direction))
        assert gradient.shape == direction.shape, f"the shape of the gradient of {name}"
        slope, tolerance = _slope(model, point, outputs, seeds, name, direction)
        terms = gradient * direction
        margin = tolerance * (0.1 + np.linalg.norm(np.ravel(terms)))
        assert abs(terms.sum() - slope) < margin, f"gradient of {name}: {terms.sum()} for {slope}"
    return Outcome.PASSES if found else Outcome.NO_GRADIENT


def _compile(model, feeds, variables):
    """A function from inputs and seeds to the outputs and the gradients that are not zero."""
    g = Builder()
    feeds = _cast(feeds, None)
    inputs = {name: g.input(name, feeds[name].dtype, feeds[name].shape) for name in variables}
    constants = {name: g.constant(array) for name, array in feeds.items()}
    tensors = trace(g, read_model(model), constants | inputs, precision=AS_TRAINED)
    outputs = [tensors[output.name] for output in model.graph.output]
    dys = {i: g.like(y) for i, y in enumerate(outputs) if y.dtype in (np.float32, np.float64)}
    found = gradients(g, [outputs[i] for i in dys], list(dys.values()), list(inputs.values()))
    nonzero = {name: dx for name, dx in zip(inputs, found, strict=True) if dx is not None}
    results = {f"result{i}": value for i, value in enumerate([*outputs, *nonzero.values()])}
    session = Session.compile(g, inputs | {f"seed{i}": dy for i, dy in dys.items()}, results)

    def differentiate(point, seeds):
        given = {name: np.asarray(point[name], x.dtype) for name, x in inputs.items()}
        given |= {f"seed{i}": np.asarray(seeds[i], dy.dtype) for i, dy in dys.items()}
        values = session.run(given)
        return values[: len(outputs)], dict(zip(nonzero, values[len(outputs) :], strict=True))

    return differentiate


def _slope(model, point, outputs, seeds, name, direction):
    """A central difference and its tolerance, from the most precise evaluator that can give one.

    The choice never looks at the gradient under test. An evaluator must reproduce `outputs`, and
    give the same slope for two steps, which it does not if it rounds to float32 inside.
    """
    wide = _with_floats(model, TensorProto.DOUBLE)
    # Large numbers need a longer step to stand out from their rounding.
    short = 1e-6 * max(1, _largest(point[name]) / 100)
    candidates = [
        (lambda feeds: run(wide, **feeds), np.float64, short, 1e-3),
        (lambda feeds: ReferenceEvaluator(wide).run(None, feeds), np.float64, short, 1e-3),
        (lambda feeds: run(_with_floats(model, None), **feeds), None, 4e-3, 1e-2),
    ]
    for evaluate, dtype, step, tolerance in candidates:
        feeds = _cast(point, dtype)
        try:
            if not _agree(evaluate(feeds), outputs):
                continue
        except Exception:  # ONNX's evaluator has no error class of its own.
            continue
        slope, other = (
            _difference(evaluate, feeds, seeds, name, h * direction) / h for h in (step, step / 3)
        )
        if abs(slope - other) < (1e-5 if dtype else tolerance) * (0.1 + abs(slope)):
            return slope, tolerance
    raise AssertionError(f"no evaluator gives a steady difference for {name}")


def _difference(evaluate, feeds, seeds, name, move):
    x = feeds[name]
    ahead, behind = (evaluate(feeds | {name: np.asarray(x + m, x.dtype)}) for m in (move, -move))
    triples = zip(ahead, behind, seeds, strict=True)
    return sum(((a - b) * s)[s != 0].sum() for a, b, s in triples if np.any(s)) / 2


def _jitter(rng, x, sign):
    """`x` grown or shrunk by up to 20%. Less would leave ties too close for float32."""
    noise = rng.uniform(0.02, 0.2, size=x.shape)
    return np.where(x == 0, noise, x * (1 + sign * noise)).astype(AS_TRAINED.get(x.dtype, x.dtype))


def _largest(array):
    return float(abs(array[np.isfinite(array)]).max(initial=0))


def _is_float(array):
    return array.dtype in (np.float16, np.float32, np.float64)


def _is_finite_float(array):
    return _is_float(array) and np.isfinite(array)


def _cast(feeds, dtype):
    """Floats as `dtype`, or as they are trained if that is None."""
    return {
        name: a.astype(dtype or AS_TRAINED.get(a.dtype, a.dtype)) if _is_float(a) else a
        for name, a in feeds.items()
    }


def _agree(outputs, expected):
    def same(actual, wanted):
        if np.shape(actual) != wanted.shape:
            return False
        if not _is_float(wanted):
            return np.array_equal(actual, wanted)
        tolerance = 1e-2 if wanted.dtype == np.float16 else 1e-3
        # A sum that cancels, as in a Fourier transform, keeps the rounding of its large terms.
        floor = tolerance * max(0.1, _largest(wanted) / 100)
        return np.allclose(actual, wanted, rtol=tolerance, atol=floor, equal_nan=True)

    return all(same(*pair) for pair in zip(outputs, expected, strict=True))


def _variables(model, feeds):
    """The float inputs, but for settings such as Resize's scales and Dropout's ratio."""
    version = next(entry.version for entry in model.opset_import if not entry.domain)
    settings, data = set(), set()
    for node in model.graph.node:
        formals = onnx.defs.get_schema(node.op_type, version).inputs
        for index, (name, formal) in enumerate(zip(node.input, formals, strict=False)):
            category = formal.differentiation_category
            marked = category == category.NonDifferentiable or formal.name == "scales"
            # A first input is never a setting, although ONNX marks that of DFT as one.
            # CastLike's second input is data that may be read only inside a subgraph.
            (settings if marked and index and node.op_type != "CastLike" else data).add(name)
    return [name for name, a in feeds.items() if _is_float(a) and name not in settings - data]


def _with_floats(model, element_type):
    """A copy whose floats all have `element_type`, or whose float16 is float32 if that is None."""
    replaced = FLOATS if element_type else [TensorProto.FLOAT16]
    target = element_type or TensorProto.FLOAT

    def retype(message):
        if isinstance(message, TensorProto) and message.data_type in replaced:
            array = numpy_helper.to_array(message).astype(helper.tensor_dtype_to_np_dtype(target))
            message.CopyFrom(numpy_helper.from_array(array, message.name))
        elif isinstance(message, onnx.TypeProto.Tensor) and message.elem_type in replaced:
            message.elem_type = target
        elif isinstance(message, onnx.AttributeProto) and message.name == "to":
            message.i = target if message.i in replaced else message.i
        else:
            for field, content in message.ListFields():
                if field.message_type:
                    for part in content if field.is_repeated else [content]:
                        retype(part)

    copy = onnx.ModelProto()
    copy.CopyFrom(model)
    retype(copy)
    return copy


def _on_tensors(case):
    """The model, its inputs and its outputs, with sequences and optionals taken apart."""
    model = onnx.ModelProto()
    model.CopyFrom(case.model)
    graph = model.graph
    given, wanted = case.data_sets[0]
    feeds, expected, before, after = {}, {}, [], []

    def pack(name, kind, content):
        if kind.HasField("optional_type"):
            inner = kind.optional_type.elem_type
            parts = [] if content is None else [pack(f"{name}.content", inner, content)]
            before.append(helper.make_node("Optional", parts, [name], type=inner))
        elif kind.HasField("sequence_type"):
            inner = kind.sequence_type.elem_type
            parts = [pack(f"{name}.{i}", inner, item) for i, item in enumerate(content)]
            op_type = "SequenceConstruct" if parts else "SequenceEmpty"
            before.append(helper.make_node(op_type, parts, [name]))
        else:
            feeds[name] = _array(content)
        return name

    def unpack(name, kind, content):
        if kind.HasField("optional_type"):
            after.append(helper.make_node("OptionalGetElement", [name], [f"{name}.content"]))
            unpack(f"{name}.content", kind.optional_type.elem_type, content)
        elif kind.HasField("sequence_type"):
            for i, item in enumerate(content):
                index, part = f"{name}.index{i}", f"{name}.{i}"
                graph.initializer.append(numpy_helper.from_array(np.array(i), index))
                after.append(helper.make_node("SequenceAt", [name, index], [part]))
                unpack(part, kind.sequence_type.elem_type, item)
        else:
            expected[name] = _array(content)

    for value, content in zip(graph.input, given, strict=True):
        pack(value.name, value.type, content)
    for value, content in zip(graph.output, wanted, strict=True):
        unpack(value.name, value.type, content)
    for field in ("input", "output", "node"):
        graph.ClearField(field)
    graph.node.extend([*before, *case.model.graph.node, *after])
    graph.input.extend(_describe(name, array, array.shape) for name, array in feeds.items())
    graph.output.extend(_describe(name, array, None) for name, array in expected.items())
    return model, feeds, list(expected.values())


def _array(content):
    if isinstance(content, TensorProto):
        return numpy_helper.to_array(content)
    array = np.asarray(content)
    return array.astype(object) if array.dtype.kind == "U" else array


def _describe(name, array, shape):
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), shape)


if __name__ == "__main__":
    names = {outcome.value: [] for outcome in Outcome}
    for case in sorted(load_cases(), key=lambda case: case.name):
        names[classify(case).value].append(case.name.removeprefix("test_"))
    RECORD.write_text(json.dumps({"versions": VERSIONS, **names}, indent=0) + "\n", "utf-8")
    for outcome, listed in names.items():
        print(f"| {outcome} | {len(listed)} |")
