"""onnxruntime's GroupQueryAttention."""

from collections.abc import Sequence

import numpy as np

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.importer.domains.heads import (
    from_heads,
    grouped_product,
    hiding,
    positions,
    rotate,
    scaled_scores,
    split,
    to_heads,
)
from onnxtrain.graph.importer.domains.unhandled import refuse_given
from onnxtrain.graph.values import ABSENT, Value


def _group_query_attention(
    g: Builder,
    query: Value,
    key: Value,
    value: Value,
    past_key: Value,
    past_value: Value,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos: Value = ABSENT,
    sin: Value = ABSENT,
    position_ids: Value = ABSENT,
    attention_bias: Value = ABSENT,
    head_sink: Value = ABSENT,
    k_scale: Value = ABSENT,
    v_scale: Value = ABSENT,
    q_norm_weight: Value = ABSENT,
    k_norm_weight: Value = ABSENT,
    query_seqlens: Value = ABSENT,
    /,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    smooth_softmax: int = 0,
    qk_output: int = 0,
    sliding_window_cache: int = 0,
    kv_cache_bit_width: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
) -> Sequence[Value]:
    refuse_given(
        k_quant_type=k_quant_type,
        v_quant_type=v_quant_type,
        kv_cache_bit_width=kv_cache_bit_width,
        sliding_window_cache=sliding_window_cache,
        qk_output=qk_output,
        k_scale=k_scale,
        v_scale=v_scale,
        q_norm_weight=q_norm_weight,
        k_norm_weight=k_norm_weight,
        query_seqlens=query_seqlens,
    )
    if key is ABSENT:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split(g, to_heads(g, query, sum(counts)), counts, 1)
    else:
        q = to_heads(g, query, num_heads)
        k, v = to_heads(g, key, kv_num_heads), to_heads(g, value, kv_num_heads)

    length = g.sizes([g.dim(q, 2)])
    ends = g.reshape(g.cast(seqlens_k, np.int64), [g.dim(q, 0), 1]) + 1
    total = g.reshape(g.cast(total_sequence_length, np.int64), [1])
    places = positions(g, g.dim(q, 2))
    if cached := past_key is not ABSENT and past_key.dims[2] != 0:
        # A prompt starts at 0 and is padded at its end. Any other step ends where its row does.
        starts = (ends - length) * g.cast(total > length, np.int64)
        places = places + starts
    if do_rotary:
        angles = places if position_ids is ABSENT else position_ids
        q, k = (g.assume(rotate(g, x, cos, sin, angles, rotary_interleaved), x) for x in (q, k))
    if cached:
        k, v = (
            _appended(g, old, new, starts, total) for old, new in ((past_key, k), (past_value, v))
        )

    scores = scaled_scores(g, q, k, scale)
    if softcap > 0:
        scores = g.Tanh(scores / softcap) * softcap
    keys, queries = positions(g, g.dim(k, 2)), g.Unsqueeze(places, [-1])
    seen = keys < g.Unsqueeze(ends, [-1])
    if causal:
        seen = g.And(seen, keys <= queries)
    if local_window_size >= 0:
        seen = g.And(seen, keys > queries - local_window_size)
    mask = hiding(g, g.Unsqueeze(seen, [1]), scores)
    logits = g.assume(
        scores + (mask if attention_bias is ABSENT else mask + attention_bias), scores
    )
    if head_sink is not ABSENT:
        weights = _softmax_with_sink(g, logits, g.Unsqueeze(head_sink, [1, 2]))
    elif smooth_softmax == 1:
        weights = _softmax_with_sink(g, logits, g.constant(0, logits.dtype))
    else:
        weights = g.Softmax(logits)
    return from_heads(g, grouped_product(g, weights, v)), k, v


def _appended(g: Builder, past: Value, new: Value, starts: Value, total: Value) -> Value:
    """Each row's cache up to its start, then `new`, then zeros. A cache may have room to spare."""
    held, length = g.dim(past, 2), g.dim(new, 2)
    place = positions(g, g.Max(total, g.sizes([held])))
    source = g.Where(place < starts, place, g.Min(place - starts, g.sizes([length])) + held)
    both = g.Pad(g.Concat(past, new, axis=2), [0, 1], None, [2])
    sizes = g.sizes([g.dim(new, 0), g.dim(new, 1), g.dim(place, 0), g.dim(new, 3)])
    picked = g.GatherElements(both, g.Expand(g.Unsqueeze(source, [1, 3]), sizes), axis=2)
    return g.Reshape(picked, sizes)


def _softmax_with_sink(g: Builder, logits: Value, sink: Value) -> Value:
    """The sink is one more logit, whose weight goes to no value."""
    column = g.Expand(sink, g.sizes([*(g.dim(logits, axis) for axis in range(3)), 1]))
    weights = g.Softmax(g.Concat(logits, column, axis=3))
    return g.assume(g.Slice(weights, [0], [-1], [3]), logits)


LOWERINGS: dict[str, Lowering] = {"com.microsoft::GroupQueryAttention": _group_query_attention}
