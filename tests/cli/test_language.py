"""``--learning-loss next_token``, against plain onnxruntime."""

import numpy as np
import onnx
import pytest

from onnxtrain.estimator.outputs.output import Output
from tests.cli.samples import metrics_of
from tests.deployed import language_models as tiny
from tests.support import normal, parse, require_extra

IDS = tiny.texts()
X = tiny.padded(IDS)
LABELS = np.where(np.arange(6) < 2, -100, tiny.labels_of(X))
TOKENS = "--learning-loss next_token"
QUICK = "--learning-rate adam:eta0=0.01 --max-iter 2 --no-jit"
ALL = f"{QUICK} --validation-fraction 0"


@pytest.fixture(autouse=True)
def _model(_in_empty_folder):
    onnx.save(tiny.genai(), "model.onnx")


def write_lists(path, **columns):
    require_extra("cli")
    import pyarrow as pa
    from pyarrow import parquet

    parquet.write_table(pa.table(columns), path)


def unpadded(matrix):
    return [row[kept == 1].tolist() for row, kept in zip(matrix, X["attention_mask"], strict=True)]


def expected(path, y):
    logits, loss = tiny.logits_of(model := onnx.load(path), X), tiny.mean_loss(model, X, y)
    right = (logits.argmax(-1)[:, :-1] == y[:, 1:])[y[:, 1:] != -100]
    return pytest.approx([right.mean(), loss, np.exp(loss)], rel=1e-4)


def column(outcome, index=0):
    return [values[index] for values in metrics_of(outcome.out).values()]


def test_a_fit_on_lists_of_any_length_is_recorded(succeed):
    write_lists("data.parquet", text=unpadded(IDS), answer=unpadded(LABELS))
    fitted = succeed(
        f"fit model.onnx data.parquet {TOKENS} {QUICK} --features text --target answer "
        "--adapter lora --validation-data data.parquet -o out.onnx"
    )
    assert column(fitted) == expected("model.onnx", LABELS)
    assert column(fitted, 1) == expected("out.onnx", LABELS)
    assert column(succeed("score out.onnx data.parquet")) == expected("out.onnx", LABELS)
    succeed("predict out.onnx data.parquet -o p.npz")
    best = tiny.logits_of(onnx.load("out.onnx"), X).argmax(-1)
    predicted = np.load("p.npz")["prediction"]
    np.testing.assert_array_equal(predicted, np.where(X["attention_mask"], best, -100))


def test_scores_are_measured_a_few_rows_at_a_time(succeed, monkeypatch):
    sizes, losses = [], Output.losses
    monkeypatch.setattr("onnxtrain.training.evaluation.rows_per_run", lambda *_: 3)
    monkeypatch.setattr(Output, "losses", lambda o, s, y: sizes.append(len(s)) or losses(o, s, y))
    np.savez("data.npz", **X)
    scored = succeed(f"score model.onnx data.npz {TOKENS}")
    assert (column(scored), sizes) == (expected("model.onnx", tiny.labels_of(X)), [3, 3, 2])


@pytest.mark.slow
def test_a_column_named_labels_is_the_target_until_it_is_gone(succeed):
    onnx.save(tiny.merged(), "model.onnx")
    np.savez("data.npz", **X, labels=LABELS)
    np.savez("plain.npz", **X)
    fitted = succeed(f"fit model.onnx data.npz {TOKENS} {ALL} -o out.onnx")
    assert "taking 'labels' as the target" in fitted.err
    succeed(f"fit out.onnx data.npz {ALL} -o out.onnx --overwrite-input")
    assert column(succeed("score out.onnx data.npz")) == expected("out.onnx", LABELS)
    scored = succeed("score out.onnx plain.npz")
    assert "every token counts" in scored.err
    assert column(scored) == expected("out.onnx", tiny.labels_of(X))


@pytest.mark.slow
def test_a_past_is_empty_unless_the_table_has_it(succeed):
    text = """g (int64[N, T] input_ids, float[N, P, 2] past) => (float[N, 2] y) {
        new = Gather(table, input_ids)
        all = Concat<axis=1>(past, new)
        y = ReduceSum<keepdims=0>(all, axes) }"""
    table, past = normal(tiny.VOCABULARY, 2), normal(len(IDS), 3, 2)
    onnx.save(parse(text, table=table, axes=np.array([1])), "model.onnx")
    for columns, earlier in (({}, 0), ({"past": past}, past.sum(1))):
        np.savez("data.npz", input_ids=IDS, **columns)
        succeed("predict model.onnx data.npz --task regression -o p.npz")
        predicted = np.load("p.npz")["prediction"]
        np.testing.assert_allclose(predicted, table[IDS].sum(1) + earlier, atol=1e-5)


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ({"ids": [[1, 2]]}, "no column 'input_ids'"),
        ({"input_ids": ["a text"]}, "needs a list of integers"),
        ({"input_ids": [[1, 2], []]}, "row 2, column 'input_ids': the list is empty"),
        ({"input_ids": [[1, 2], [None, 1]]}, "row 2, column 'input_ids': nan is not an integer"),
        ({"input_ids": [[1, 2], [1]], "labels": [[1], [1, 2]]}, "1 values for 2 token ids"),
    ],
)
def test_a_faulty_column_is_named(fail, columns, message):
    write_lists("data.parquet", **columns)
    assert message in fail(f"score model.onnx data.parquet {TOKENS}")


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("score model.onnx data.npz", f"pass {TOKENS}"),
        ("predict model.onnx data.npz", f"pass {TOKENS}"),
        (f"predict model.onnx data.npz {TOKENS} --probabilities", "does not work with next_token"),
        ("predict model.onnx data.npz --learning-loss hinge", "no other --learning-loss"),
        (f"export-step model.onnx data.npz {TOKENS} -o out.onnx", "not take the loss next_token"),
        (f"fit data.npz {TOKENS} -o out.onnx", "needs a MODEL"),
    ],
)
def test_what_does_not_go_with_tokens(fail, line, message):
    np.savez("data.npz", **X)
    assert message in fail(line)
