"""Check gradients against central differences of the original model, in float64."""

from dataclasses import dataclass, field

import numpy as np
import onnx
from onnx.reference import ReferenceEvaluator

from onnxtrain.backward import gradients
from onnxtrain.errors import UnsupportedModelError
from onnxtrain.graph import Builder, trace
from onnxtrain.graph.importer.trace import read_model
from onnxtrain.runtime import Session
from tests.support import normal, parse, run


@dataclass
class Case:
    """Nodes in ONNX's text format that compute `outputs`.

    An input is a shape, for normal random numbers, or an array. Gradients are checked for every
    float input. Arrays of other types, and those in `constants`, become initializers.
    """

    nodes: str
    inputs: dict
    opset: int = 21
    outputs: tuple = ("y",)
    constants: dict = field(default_factory=dict)
    #: What follows the graph in the text, such as local functions.
    suffix: str = ""
    #: A float64 function from the inputs to the outputs, where ONNX's evaluator has none.
    oracle: object = None

    def __str__(self):
        shapes = ",".join(str(list(a.shape)) for a in self.arrays().values())
        return f"{' '.join(self.nodes.split())[:70]} {shapes} opset {self.opset}"

    def arrays(self):
        rng = np.random.default_rng(0)
        return {
            name: np.asarray(rng.normal(size=spec) if isinstance(spec, tuple) else spec)
            for name, spec in self.inputs.items()
        }

    def model(self):
        arrays = self.arrays()
        floats = {name: a for name, a in arrays.items() if a.dtype.kind == "f"}
        fixed = {name: a for name, a in arrays.items() if name not in floats} | self.constants
        text = f"g () => () {{ {self.nodes} }} {self.suffix}"
        model = parse(text, self.opset, 10 if self.suffix else None, **fixed)
        model.opset_import.extend(
            onnx.helper.make_opsetid(domain, 1) for domain in {f.domain for f in model.functions}
        )
        for name, array in floats.items():
            info = onnx.helper.make_tensor_value_info(name, onnx.TensorProto.DOUBLE, array.shape)
            model.graph.input.append(info)
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in self.outputs)
        return model, floats


def positive(*shape):
    return np.random.default_rng(shape).uniform(0.5, 2, size=shape)


def within(low, high, *shape):
    return np.random.default_rng(shape).uniform(low, high, size=shape)


class ContradictedError(Exception):
    """The feeds do not have the sizes that a graph assumes."""


def differentiate(model, feeds, seeds, *, symbolic=False, dtype=np.float64):
    """The outputs and the gradients of the float inputs, as onnxruntime computes them.

    With `symbolic`, the graph is built without knowing any size of the inputs. If that is a
    dictionary, it has their shapes, with sizes that vary. Without `seeds`, the graph makes its own.
    """
    g = Builder()
    feeds = {k: a.astype(dtype) if a.dtype.kind == "f" else a for k, a in feeds.items()}
    shapes = {name: [None] * a.ndim if symbolic else a.shape for name, a in feeds.items()}
    shapes |= symbolic if isinstance(symbolic, dict) else {}
    inputs = {name: g.input(name, a.dtype, shapes[name]) for name, a in feeds.items()}
    precision = {np.dtype(np.float64): np.dtype(dtype)} if dtype != np.float64 else None
    tensors = trace(g, read_model(model), inputs, precision=precision)
    outputs = [tensors[output.name] for output in model.graph.output]
    floats = [(i, y) for i, y in enumerate(outputs) if y.dtype.kind == "f"]
    given = {} if seeds is None else {f"seed{i}": seeds[i].astype(y.dtype) for i, y in floats}
    dys = {f"seed{i}": g.like(y) if given else _waves(g, y) for i, y in floats}
    wrt = {name: x for name, x in inputs.items() if x.dtype.kind == "f"}
    found = gradients(g, [y for _, y in floats], [*dys.values()], [*wrt.values()])
    results = {f"output{i}": y for i, y in enumerate(outputs)}
    for (name, x), gradient in zip(wrt.items(), found, strict=True):
        results[f"d_{name}"] = g.full_like(x, 0) if gradient is None else gradient
    session = Session.compile(g, inputs | (dys if given else {}), results)
    if g.varying:
        declared = [dim for x in inputs.values() for dim in x.dims]
        actual = [size for a in feeds.values() for size in a.shape]
        if (sizes := g.assumptions.sizes(declared, actual)) is None:
            raise ContradictedError
        feeds |= sizes.feeds
    values = session.run(feeds | {name: np.asarray(seed) for name, seed in given.items()})
    return values[: len(outputs)], dict(zip(wrt, values[len(outputs) :], strict=True))


def _waves(g, y):
    """A seed of any size, whose numbers all differ."""
    return g.reshape_like(g.Sin(g.cast(g.Range(1, g.Size(y) + 1, 1), y.dtype)), y)


def float64_oracle(model):
    """The model as a function: plain onnxruntime if it has float64 kernels, else ONNX's own."""
    evaluator = []

    def evaluate(feeds):
        if not evaluator:
            try:
                return run(model, **feeds)
            except Exception as error:
                if "NOT_IMPLEMENTED" not in str(error) and "INVALID_GRAPH" not in str(error):
                    raise
                evaluator.append(ReferenceEvaluator(model))
        return evaluator[0].run(None, feeds)

    return evaluate


def check(model, feeds, *, symbolic=False, oracle=None):
    """Assert that outputs match the oracle's, and gradients its slopes along random directions."""
    oracle = oracle or float64_oracle(model)
    rng = np.random.default_rng(1)
    expected = [np.asarray(y) for y in oracle(feeds)]
    seeds = [np.asarray(rng.normal(size=y.shape)) for y in expected]
    try:
        outputs, found = differentiate(model, feeds, seeds, symbolic=symbolic)
        tolerance = 1e-6
    except UnsupportedModelError as error:
        if "onnxruntime cannot run" not in str(error):
            raise
        # Some operators have no float64 kernel. The differences are still taken in float64.
        outputs, found = differentiate(model, feeds, seeds, symbolic=symbolic, dtype=np.float32)
        tolerance = 1e-4
    for actual, wanted in zip(outputs, expected, strict=True):
        assert actual.shape == wanted.shape
        np.testing.assert_allclose(actual, wanted, rtol=tolerance, atol=tolerance)

    def objective(name, moved):
        results = zip(oracle(feeds | {name: np.asarray(moved)}), seeds, strict=True)
        return sum((y * seed).sum() for y, seed in results if np.asarray(y).dtype.kind == "f")

    for name, gradient in found.items():
        assert gradient.shape == feeds[name].shape
        for _ in range(2):
            direction = rng.normal(size=gradient.shape)
            ahead, behind = (objective(name, feeds[name] + h * direction) for h in (1e-6, -1e-6))
            terms = gradient * direction
            margin = tolerance * (1 + np.linalg.norm(np.ravel(terms)))
            assert abs(terms.sum() - (ahead - behind) / 2e-6) < margin, f"gradient of {name}"


def check_built(function, oracle):
    """Assert that an elementwise function of graph values has the oracle's values and slopes."""
    g, point = Builder(), normal(2, 3)
    x = g.input("x", point.dtype, point.shape)
    y = function(g, x)
    (dx,) = gradients(g, [y], [g.full_like(y, 1)], [x])
    output, gradient = Session.compile(g, {"x": x}, {"y": y, "dx": dx}).run({"x": point})
    wide = point.astype(np.float64)
    np.testing.assert_allclose(output, oracle(wide), rtol=1e-6)
    slopes = (oracle(wide + 1e-6) - oracle(wide - 1e-6)) / 2e-6
    assert gradient.dtype == point.dtype
    np.testing.assert_allclose(gradient, slopes, rtol=1e-5, err_msg="gradient of x")
