"""Language models as they are exported: the inputs that are filled in, and tied weights."""

import numpy as np
import onnx
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from onnxtrain import LearningRateAdam, LoRA, UnsupportedModelError, inspect_model
from tests.deployed import language_models as lm
from tests.deployed.test_language import IDS, TEXTS, part, tuner
from tests.support import normal, parse


@pytest.fixture(scope="module")
def fused():
    return tuner(lm.genai(), batch_size=8).fit(TEXTS)


def test_a_genai_file_trains_and_keeps_its_inputs(fused):
    saved = fused.get_trained_onnx()
    assert_allclose(fused.train_losses_, [lm.mean_loss(lm.genai(), TEXTS)], 1e-5)
    assert_allclose(fused.losses(TEXTS).mean(), lm.mean_loss(saved, TEXTS), 1e-5)
    assert saved.graph.input == lm.genai().graph.input
    assert saved.graph.node == lm.genai().graph.node


def test_what_group_query_attention_would_not_see_is_refused(fused):
    with pytest.raises(ValueError, match=r"Row 0 of X has padding ahead.*padding_side='right'"):
        fused.predict(lm.padded(IDS, "left"))
    with pytest.raises(ValueError, match="give each text a row of its own"):
        fused.predict({"input_ids": IDS, "position_ids": np.tile([0, 1, 2], (8, 2))})


@pytest.mark.parametrize("inside", [False, True])
def test_both_graphs_of_a_merged_decoder_get_the_trained_weights(inside):
    model = tuner(lm.merged(inside), batch_size=8).fit(IDS)
    saved = model.get_trained_onnx()
    assert len(model.trained_coef_) == len(lm.weights())
    assert lm.mean_loss(saved, IDS) < model.train_losses_[0] - 0.1
    assert_allclose(lm.logits_of(saved, IDS, use_cache=True), lm.logits_of(saved, IDS), atol=1e-5)


@pytest.mark.slow
def test_a_merged_decoder_whose_graphs_differ_is_warned_of():
    model = lm.merged(inside=True)
    cached = next(a.g for a in model.graph.node[0].attribute if a.name == "then_branch")
    tensor = next(t for t in cached.initializer if t.name.endswith("Wo"))
    tensor.raw_data = normal(lm.WIDTH, lm.WIDTH).tobytes()
    with pytest.warns(UserWarning, match=r"no tensors equal to \['else_branch.Wo'\]"):
        tuner(model).fit(IDS)


def test_a_model_that_sees_later_tokens_is_refused():
    with pytest.raises(UnsupportedModelError, match="not causal"):
        tuner(lm.optimum(causal=False)).fit(IDS)


def bigram(inputs="", nodes="logits = MatMul(x, W)", rows="N, T", logits="N, T, 23"):
    text = f"""bigram (int64[{rows}] tokens {inputs}) => (float[{logits}] logits) {{
        x = Gather(E, tokens)
        {nodes}
    }}"""
    return parse(text, E=normal(23, 4), W=normal(4, 23))


@pytest.mark.parametrize(
    ("past", "nodes"),
    [
        ("float[batch, past_len, size] past_key_0", "joined = Concat<axis=1>(past_key_0, x)"),
        (
            'float["batch x heads", 4, past_len] past_key_0',
            """turned = Transpose<perm=[0, 2, 1]>(x)
            keys = Concat<axis=2>(past_key_0, turned)
            joined = Transpose<perm=[0, 2, 1]>(keys)""",
        ),
        (
            "float[2, batch, 1, past_len, 4] past_0",
            """zero = Constant<value_int=0>()
            keys = Gather(past_0, zero)
            axes = Constant<value_ints=[1]>()
            flat = Squeeze(keys, axes)
            joined = Concat<axis=1>(flat, x)""",
        ),
    ],
    ids=["named size", "heads among the rows", "stacked"],
)
def test_other_forms_of_a_past_are_left_empty(past, nodes):
    model = bigram(f", {past}", f"{nodes} logits = MatMul(joined, W)", "batch, T", "batch, U, 23")
    assert_allclose(tuner(model).fit(IDS).train_losses_, tuner(bigram()).fit(IDS).train_losses_)


def test_a_file_of_fixed_sizes_trains():
    fixed = tuner(bigram(rows="1, 6", logits="1, 6, 23")).fit(TEXTS)
    assert_allclose(fixed.losses(TEXTS), tuner(bigram()).fit(TEXTS).losses(TEXTS), 1e-5)


def test_left_padding_is_refused_where_the_file_takes_no_mask():
    with pytest.raises(ValueError, match="padding only on the right"):
        tuner(bigram()).fit(lm.padded(IDS, "left"))


def test_the_logits_of_only_the_last_position_are_refused():
    nodes = "end = Constant<value_ints=[-1]>() h = Gather<axis=1>(x, end) logits = MatMul(h, W)"
    with pytest.raises(UnsupportedModelError, match="Export the logits of every position"):
        tuner(bigram(nodes=nodes, logits="N, 1, 23")).fit(IDS)


@pytest.mark.slow
def test_another_loss_takes_a_given_past_and_ties_nothing():
    past = normal(8, lm.HEADS, 2, lm.HEAD)
    X = {"input_ids": IDS, "attention_mask": np.ones((8, 8)), "position_ids": IDS % 5}
    model = tuner(learning_loss="log_loss").fit(X | dict.fromkeys(lm.PAST, past), IDS)
    assert not np.allclose(model.trained_coef_["head"], model.trained_coef_["E"].T)
    other = model.decision_function(X | dict.fromkeys(lm.PAST, 2 * past))
    assert not np.allclose(other, model.decision_function(X | dict.fromkeys(lm.PAST, past)))


def test_inspect_model_needs_no_past():
    assert inspect_model(lm.optimum()).trainable


def torch_losses(batches, learns_positions, rate):
    """Train the same model in PyTorch, with the loss that transformers computes."""
    torch = pytest.importorskip("torch")
    w = {name: torch.tensor(x, requires_grad=True) for name, x in lm.weights().items()}
    optimizer, losses = torch.optim.Adam(w.values(), rate), []
    for X in batches:
        ids, mask = torch.tensor(X["input_ids"]), torch.tensor(X["attention_mask"])
        x = w["E"][ids] + learns_positions * w["P"][(mask.cumsum(1) - 1).clamp(min=0)]
        h = torch.nn.functional.rms_norm(x, [lm.WIDTH], w["scale"], 1e-5)
        q, k, v = ((h @ w[f"W{n}"]).unflatten(2, (lm.HEADS, -1)).transpose(1, 2) for n in "qkv")
        allowed = torch.ones(ids.shape[1], ids.shape[1]).tril().bool() & mask.bool()[:, None, None]
        mixed = torch.nn.functional.scaled_dot_product_attention(q, k, v, allowed)
        logits = (x + mixed.transpose(1, 2).flatten(2) @ w["Wo"]) @ w["E"].T
        labels = torch.tensor(lm.labels_of(X))
        loss = torch.nn.functional.cross_entropy(logits[:, :-1].transpose(1, 2), labels[:, 1:])
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses, w["E"].detach().numpy()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("make", "side"), [(lm.genai, "right"), (lm.optimum, "left"), (lm.merged, "right")]
)
def test_training_follows_pytorch_on_batches_of_unequal_labels(make, side):
    X = lm.padded(lm.texts(30, 7), side)
    batches = [part(X, slice(start, start + 3)) for start in range(0, 30, 3)]
    expected, table = torch_losses(batches, make is not lm.genai, 0.01)
    model = tuner(make(), learning_rate=LearningRateAdam(0.01, learning_rate="constant"))
    for batch in batches:
        model.partial_fit(batch)
    assert_allclose(model.train_losses_, expected, 1e-4)
    saved = lm.stored(model.get_trained_onnx())
    assert_allclose(saved["E"], table, atol=1e-4)
    assert_array_equal(saved.get("head", saved["E"].T), saved["E"].T)


@pytest.mark.slow
@pytest.mark.download
def test_distilgpt2_follows_transformers(tmp_path):
    torch, transformers = map(pytest.importorskip, ("torch", "transformers"))
    twin = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2").eval()
    tokenizer = transformers.AutoTokenizer.from_pretrained("distilbert/distilgpt2")
    tokenizer.pad_token = tokenizer.eos_token
    X = tokenizer(["The file is the model.", "It trains."], padding=True, return_tensors="pt")

    class Logits(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.twin = twin

        def forward(self, input_ids, attention_mask):
            return self.twin(input_ids, attention_mask=attention_mask, use_cache=False).logits

    sizes, path = {0: "batch", 1: "sequence"}, tmp_path / "model.onnx"
    names = {"input_names": list(X), "output_names": ["logits"], "dynamo": False}
    torch.onnx.export(
        Logits().eval(), (*X.values(),), path, dynamic_axes=dict.fromkeys(X, sizes), **names
    )
    model = tuner(path, learning_rate=LearningRateAdam(1e-4), max_iter=3).fit(X)

    optimizer, expected = torch.optim.Adam(twin.parameters(), 1e-4), []
    for _ in range(3):
        loss = twin(**X, labels=X.input_ids.where(X.attention_mask > 0, -100)).loss
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert_allclose(model.train_losses_, expected, atol=1e-3)


def test_rotary_frequencies_that_an_optimizer_has_stored_do_not_train():
    text = """g (float[N, 3, 4] x, int64[N, 3, 1] positions) => (float[N, 3, 4] y) {
        places = Cast<to=1>(positions) half = MatMul(places, frequencies)
        angles = Concat<axis=2>(half, half) c = Cos(angles) s = Sin(angles)
        h = MatMul(x, w) a = Mul(h, c) b = Mul(x, s) y = Add(a, b) }"""
    report = inspect_model(parse(text, frequencies=np.float32([[1, 0.01]]), w=normal(4, 4)))
    assert (list(report.trained), report.notes) == (["w"], ())


def dynamic(model, folder, kinds):
    tools = pytest.importorskip("onnxruntime.quantization", exc_type=ImportError)
    options = {"EnableSubgraph": True, "DefaultTensorType": 1}
    given = {"weight_type": tools.QuantType.QUInt8, "extra_options": options}
    tools.quantize_dynamic(model, folder / "q.onnx", op_types_to_quantize=kinds, **given)
    return folder / "q.onnx"


def gap_between_graphs(model):
    return np.abs(lm.logits_of(model, IDS) - lm.logits_of(model, IDS, use_cache=True)).max()


def test_both_graphs_of_a_merged_decoder_follow_under_another_loss():
    X = {"input_ids": IDS, "attention_mask": 0 * IDS + 1, "position_ids": 0 * IDS}
    trainer = tuner(lm.merged(inside=True), learning_loss="log_loss").fit(X, IDS)
    assert gap_between_graphs(trainer.get_trained_onnx()) < 1e-4


@pytest.mark.slow
def test_a_quantized_merged_decoder_follows_or_warns(tmp_path):
    path = dynamic(lm.merged(inside=True), tmp_path, ["MatMul"])
    trainer = tuner(path, train_quantized=True, learning_rate=LearningRateAdam(0.03)).fit(IDS)
    assert gap_between_graphs(trainer.get_trained_onnx()) < 1e-4
    with pytest.warns(UserWarning, match="would generate without their training"):
        tuner(path, adapter=LoRA()).fit(IDS)


@pytest.mark.slow
def test_a_quantized_table_that_is_stored_twice_stays_tied(tmp_path):
    path = dynamic(lm.optimum(), tmp_path, ["MatMul", "Gather"])
    trainer = tuner(path, train_quantized=True, learning_rate=LearningRateAdam(0.03)).fit(IDS)
    before, after = lm.stored(onnx.load(path)), lm.stored(saved := trainer.get_trained_onnx())
    assert (before["E_quantized"] != after["E_quantized"]).any()
    assert_array_equal(after["E_quantized"], after["head_quantized"].T)
    assert_allclose(trainer.losses(IDS).mean(), lm.mean_loss(saved, IDS), 1e-4)


def test_the_past_values_of_a_time_series_are_no_cache():
    text = """g (float[N, T, 4] past_values, int64[N, T] store) => (float[N, T, 4] y) {
        e = Gather(table, store) y = Add(e, past_values) }"""
    report = inspect_model(parse(text, table=normal(3, 4)))
    assert (list(report.inputs), report.trainable) == (["past_values", "store"], True)


def test_padding_does_not_count_under_given_labels(fused):
    X = lm.padded(IDS)
    assert_array_equal(fused.losses(X, X["input_ids"]), fused.losses(X))


def test_a_windowed_cache_is_refused_with_the_way_to_export():
    model = lm.genai()
    node = next(node for node in model.graph.node if node.op_type == "GroupQueryAttention")
    node.attribute.append(onnx.helper.make_attribute("sliding_window_cache", 1))
    with pytest.raises(UnsupportedModelError, match="windowed_kv_cache=false"):
        tuner(model).fit(IDS)
