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
from onnxtrain.graph.importer.domains.unhandled import refuse_given, unhandled
from onnxtrain.graph.shapes import sizes_differ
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
    causal: bool = True,
    local_window_size: int = -1,
    do_rotary: bool = False,
    rotary_interleaved: bool = False,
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
        k_scale=k_scale,
        v_scale=v_scale,
        q_norm_weight=q_norm_weight,
        k_norm_weight=k_norm_weight,
    )
    if qk_output not in (0, 1, 2):
        raise unhandled(f"attribute qk_output={qk_output}")
    if local_window_size == 0:  # It meant no window, and now means no keys.
        raise unhandled("attribute local_window_size=0")
    if key is ABSENT:
        counts = [num_heads, kv_num_heads, kv_num_heads]
        q, k, v = split(g, to_heads(g, query, sum(counts)), counts, 1)
    elif sizes_differ(query, key, 2):
        raise unhandled("input key with another length than the query")
    else:
        q = to_heads(g, query, num_heads)
        k, v = to_heads(g, key, kv_num_heads), to_heads(g, value, kv_num_heads)

    length, places = g.sizes([g.dim(q, 2)]), positions(g, g.dim(q, 2))
    ends = _per_row(g, seqlens_k, q) + 1
    total = g.reshape(g.cast(total_sequence_length, np.int64), [1])
    cached = past_key is not ABSENT and past_key.dims[2] != 0
    # A prompt starts at 0 and is padded at its end. Any other step ends where its row does.
    is_prompt = total <= length if cached else g.constant(True)
    starts = g.Where(is_prompt, 0, ends - length)
    if query_seqlens is not ABSENT:
        starts = ends - _per_row(g, query_seqlens, q)
    places = places + starts if cached else places
    angles = places if position_ids is ABSENT else position_ids
    if position_ids is not ABSENT and query_seqlens is ABSENT:
        # Of a prompt's positions, the kernel reads only the first of the first row.
        first = g.Gather(g.reshape(position_ids, [-1]), 0)
        angles = g.Where(is_prompt, places + first, position_ids)
    if do_rotary:
        q, k = (rotate(g, x, cos, sin, angles, rotary_interleaved) for x in (q, k))
    if cached:
        k, v = _appended(g, past_key, k, starts, total), _appended(g, past_value, v, starts, total)

    scores = scaled_scores(g, q, k, scale)
    if softcap > 0:
        scores = g.Tanh(scores / softcap) * softcap
    if attention_bias is not ABSENT:
        scores = g.assume(scores + attention_bias, scores)
    seen = _seen(g, positions(g, g.dim(k, 2)), places, ends, causal, local_window_size)
    logits = g.assume(scores + hiding(g, seen, scores), scores)
    if head_sink is not ABSENT:
        weights = _softmax_with_sink(g, logits, g.Unsqueeze(head_sink, [1, 2]))
    elif smooth_softmax == 1:
        weights = _softmax_with_sink(g, logits, g.constant(0, logits.dtype))
    else:
        weights = g.Softmax(logits)
    shown = g.cast(seen, q.dtype)
    y = grouped_product(g, weights, v)
    if local_window_size > 0:  # The window of a padded position may hold no key at all.
        y = g.assume(y * g.ReduceMax(shown, [3]), y)
    qk = {1: [scores * shown], 2: [weights * shown]}.get(qk_output, [])
    return from_heads(g, y), k, v, *qk


def _per_row(g: Builder, counts: Value, q: Value) -> Value:
    return g.reshape(g.cast(counts, np.int64), [g.dim(q, 0), 1])


def _seen(g: Builder, keys: Value, places: Value, ends: Value, causal: bool, window: int) -> Value:
    """Which keys each query sees, as [batch, 1, query, key]."""
    queries = g.Unsqueeze(places, [-1])
    seen = keys < g.Unsqueeze(ends, [-1])
    if causal:
        seen = g.And(seen, keys <= queries)
    if window > 0:
        seen = g.And(seen, keys > queries - window)
    return g.Unsqueeze(seen, [1])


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
