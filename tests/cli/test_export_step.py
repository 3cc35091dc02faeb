import numpy as np
import onnx
from scipy.special import softmax

from tests.cli.samples import LABELS, X, linear, table, weights_of
from tests.support import run

EXPORT = "export-step model.onnx data.csv --target kind -o step.onnx"


def test_the_step_starts_from_the_models_own_weights(succeed):
    linear(ending="Softmax")
    table(kind=LABELS)
    outcome = succeed(f"{EXPORT} --learning-rate 0.5 --weights-to-train W")
    assert "Classes, from index 0: ['ant', 'bee', 'cat']" in outcome.out

    step, start, indices = onnx.load("step.onnx"), weights_of("model.onnx")["W"], X.argmax(1)
    state = {"weight.W": 0 * start, "steps": np.zeros((), "i4"), "rate": np.zeros((), "f4")}
    results = run(step, **{"input.X": X, "target": indices.astype("i4")}, **state)
    trained = results[[output.name for output in step.graph.output].index("next.weight.W")]
    gradient = X.T @ (softmax(X @ start, 1) - np.eye(3)[indices]) / len(X)
    np.testing.assert_allclose(trained, start - 0.5 * gradient, atol=1e-6)


def test_the_rule_is_adam_unless_given_and_cannot_be_automatic(succeed, fail):
    linear(ending="Softmax")
    table(kind=LABELS)
    succeed(f"{EXPORT} --batch-size 4 --weighted")
    inputs = {x.name: x.type.tensor_type.shape.dim for x in onnx.load("step.onnx").graph.input}
    assert inputs["sample_weight"][0].dim_value == 4
    assert sum(name.startswith("memory.") for name in inputs) == 4
    assert "needs a fit" in fail(f"{EXPORT} --learning-rate auto")
