"""Tiny causal language models in the forms that exporters write, and oracles for them."""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from scipy.special import log_softmax

from tests.support import normal, parse, run

VOCABULARY, WIDTH, HEADS, HEAD, POSITIONS = 23, 16, 2, 8, 32
PAST = "past_key_values.0.key", "past_key_values.0.value"


def weights():
    shapes = dict.fromkeys(["Wq", "Wk", "Wv", "Wo"], (WIDTH, WIDTH))
    shapes |= {"E": (VOCABULARY, WIDTH), "P": (POSITIONS, WIDTH), "scale": (WIDTH,)}
    found = {name: 0.3 * normal(*shape, seed=n) for n, (name, shape) in enumerate(shapes.items())}
    return found | {"scale": 1 + found["scale"]}


def texts(n_rows=8, length=6, seed=0):
    return np.random.default_rng(seed).integers(0, VOCABULARY, (n_rows, length))


def padded(ids, side="right"):
    """What a tokenizer gives for texts of unequal lengths."""
    lengths = 2 + np.arange(len(ids)) * 3 % (ids.shape[1] - 1)
    mask = (np.arange(ids.shape[1]) < lengths[:, None]).astype(np.int64)
    mask = mask if side == "right" else mask[:, ::-1].copy()
    return {"input_ids": ids * mask, "attention_mask": mask}


def genai(past=PAST):
    """As onnxruntime-genai writes it: the mask is summed, and the size of a head is only named."""
    own = weights()
    text = f"""<ir_version: 10, opset_import: ["": 21, "com.microsoft": 1]>
    decoder (int64[batch_size, sequence_length] input_ids,
             int64[batch_size, total_sequence_length] attention_mask,
             float[batch_size, {HEADS}, past_sequence_length, kv_cache_dim] "{past[0]}",
             float[batch_size, {HEADS}, past_sequence_length, kv_cache_dim] "{past[1]}")
        => (float[batch_size, sequence_length, {VOCABULARY}] logits,
            float[batch_size, {HEADS}, total_sequence_length, kv_cache_dim] keys,
            float[batch_size, {HEADS}, total_sequence_length, kv_cache_dim] values)
        <int64[1] ones = {{1}}, int64 one = {{1}}> {{
        count = ReduceSum<keepdims=0>(attention_mask, ones)
        last64 = Sub(count, ones)
        last = Cast<to=6>(last64)
        shape = Shape(attention_mask)
        total64 = Gather(shape, one)
        total = Cast<to=6>(total64)
        x = Gather(E, input_ids)
        h = SimplifiedLayerNormalization<epsilon=1e-5, axis=-1, stash_type=1>(x, scale)
        qkv = MatMul(h, Wqkv)
        mixed, keys, values = com.microsoft.GroupQueryAttention
            <num_heads={HEADS}, kv_num_heads={HEADS}>
            (qkv, "", "", "{past[0]}", "{past[1]}", last, total)
        update = MatMul(mixed, Wo)
        hidden = Add(x, update)
        head = Transpose<perm=[1, 0]>(E)
        logits = MatMul(hidden, head)
    }}"""
    packed = np.hstack([own["Wq"], own["Wk"], own["Wv"]])
    return parse(text, Wqkv=packed, **{name: own[name] for name in ("E", "scale", "Wo")})


_INPUTS = f"""int64[batch_size, sequence_length] input_ids,
    int64[batch_size, "past_sequence_length + sequence_length"] attention_mask,
    int64[batch_size, sequence_length] position_ids,
    float[batch_size, {HEADS}, past_sequence_length, {HEAD}] "{PAST[0]}",
    float[batch_size, {HEADS}, past_sequence_length, {HEAD}] "{PAST[1]}" """
_LOGITS = f"float[batch_size, sequence_length, {VOCABULARY}] logits"
_SETTINGS = {
    "zero": np.int64(0),
    "one": np.int64(1),
    "two": np.int64(2),
    "last_axis": np.array([-1]),
    "inner_axes": np.array([1, 2]),
    "by_head": np.array([0, 0, HEADS, HEAD]),
    "by_token": np.array([0, 0, WIDTH]),
    "epsilon": np.float32(1e-5),
    "root": np.float32(HEAD**0.5),
    "never": np.finfo(np.float32).min,
}


def _layers(with_past=True, causal=True):
    def heads(name, past=None):
        joined = f'Concat<axis=-2>("{past}", {name}2)' if past and with_past else None
        return f"""{name}0 = MatMul(h, W{name})
            {name}1 = Reshape({name}0, by_head)
            {name}2 = Transpose<perm=[0, 2, 1, 3]>({name}1)
            {name} = {joined or f"Identity({name}2)"}"""

    return f"""
        tokens = Gather(E, input_ids)
        places = Gather(P, position_ids)
        x = Add(tokens, places)
        squares = Mul(x, x)
        mean = ReduceMean(squares, last_axis)
        variance = Add(mean, epsilon)
        deviation = Sqrt(variance)
        unit = Div(x, deviation)
        h = Mul(scale, unit)
        {heads("q")}
        {heads("k", PAST[0])}
        {heads("v", PAST[1])}
        key_shape = Shape(k)
        total = Gather(key_shape, two)
        ids_shape = Shape(input_ids)
        length = Gather(ids_shape, one)
        start = Sub(total, length)
        sources = Range(zero, total, one)
        readers = Range(start, total, one)
        column = Unsqueeze(readers, last_axis)
        earlier = LessOrEqual(sources, {"column" if causal else "total"})
        present = Cast<to=9>(attention_mask)
        spread = Unsqueeze(present, inner_axes)
        allowed = And(earlier, spread)
        turned = Transpose<perm=[0, 1, 3, 2]>(k)
        products = MatMul(q, turned)
        scaled = Div(products, root)
        masked = Where(allowed, scaled, never)
        shares = Softmax<axis=-1>(masked)
        mixed0 = MatMul(shares, v)
        mixed1 = Transpose<perm=[0, 2, 1, 3]>(mixed0)
        mixed = Reshape(mixed1, by_token)
        update = MatMul(mixed, Wo)
        hidden = Add(x, update)
        logits = MatMul(hidden, head)"""


def optimum(tied=True, causal=True):
    """As Optimum writes it: in standard operators, with the embedding stored again as `head`."""
    own = weights()
    head = own["E"].T if tied else 0.3 * normal(WIDTH, VOCABULARY)
    present = f"float[batch_size, {HEADS}, total, {HEAD}]"
    text = (
        f"decoder ({_INPUTS}) => ({_LOGITS}, {present} k, {present} v) {{{_layers(True, causal)}}}"
    )
    return parse(text, opset=18, head=head, **own, **_SETTINGS)


def merged(inside=False):
    """An If chooses between graphs with a past and without. `inside`, each has its own weights."""
    own = weights() | {"head": weights()["E"].T}
    branches = {}
    for name, with_past in (("then_branch", True), ("else_branch", False)):
        graph = onnx.parser.parse_graph(f"{name} () => ({_LOGITS}) {{{_layers(with_past)}}}")
        local = {y for node in graph.node for y in node.output} | (own.keys() if inside else set())
        for names in (each for node in graph.node for each in (node.input, node.output)):
            names[:] = [f"{name}.{x}" if x in local else x for x in names]
        graph.output[0].name = f"{name}.logits"
        stored = (numpy_helper.from_array(w, f"{name}.{key}") for key, w in own.items())
        graph.initializer.extend(stored if inside else ())
        branches[name] = graph
    text = f"decoder ({_INPUTS}, bool[1] use_cache_branch) => ({_LOGITS}) {{}}"
    model = parse(text, opset=18, **({} if inside else own), **_SETTINGS)
    model.graph.node.append(helper.make_node("If", ["use_cache_branch"], ["logits"], **branches))
    return model


def logits_of(model, X, use_cache=False):
    """Run a file on plain onnxruntime, with an empty past."""
    ids = X["input_ids"] if isinstance(X, dict) else X
    mask = X["attention_mask"] if isinstance(X, dict) else np.ones_like(ids)
    known = {
        "input_ids": ids,
        "attention_mask": mask,
        "position_ids": np.maximum(mask.cumsum(1) - 1, 0),
        "use_cache_branch": np.array([use_cache]),
    }
    empty = np.zeros((len(ids), HEADS, 0, HEAD), np.float32)
    return run(model, **{x.name: known.get(x.name, empty) for x in model.graph.input})[0]


def labels_of(X):
    """The ids, without padding and without a token that follows padding."""
    if not isinstance(X, dict):
        return X
    mask = X["attention_mask"].astype(bool)
    return np.where(mask & np.roll(mask, 1, axis=1), X["input_ids"], -100)


def mean_loss(model, X, y=None, weights=None):
    """The log loss of a file, as a mean over the labelled tokens."""
    following = (labels_of(X) if y is None else y)[:, 1:]
    logs = log_softmax(logits_of(model, X)[:, :-1].astype(np.float64), -1)
    picked = np.take_along_axis(logs, np.maximum(following, 0)[..., None], -1)[..., 0]
    counted = (following >= 0) * (1 if weights is None else weights[:, None])
    return -np.average(picked, weights=counted)


def stored(model):
    return {tensor.name: numpy_helper.to_array(tensor) for tensor in model.graph.initializer}
