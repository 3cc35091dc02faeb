"""onnxruntime's Attention, MultiHeadAttention and RotaryEmbedding."""

from collections.abc import Sequence

import numpy as np

from onnxtrain.graph.builder import Builder, Lowering
from onnxtrain.graph.importer.domains.heads import (
    from_heads,
    hiding,
    positions,
    rotate,
    scaled_scores,
    split,
    to_heads,
    width_of,
)
from onnxtrain.graph.importer.domains.unhandled import refuse_given, unhandled
from onnxtrain.graph.values import ABSENT, Value


def _attention(
    g: Builder,
    x: Value,
    weights: Value,
    bias: Value = ABSENT,
    mask_index: Value = ABSENT,
    past: Value = ABSENT,
    attention_bias: Value = ABSENT,
    past_sequence_length: Value = ABSENT,
    /,
    *,
    num_heads: int,
    qkv_hidden_sizes: Sequence[int] = (),
    scale: float = 0.0,
    unidirectional: bool = False,
    mask_filter_value: float = -10000.0,
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> Sequence[Value]:
    """`rotary_embedding_dim` has no effect without `do_rotary`, which has no CPU kernel."""
    refuse_given(
        do_rotary=do_rotary,
        past_present_share_buffer=past_present_share_buffer,
        past_sequence_length=past_sequence_length,
    )
    if mask_index is not ABSENT and mask_index.rank > 3:
        raise unhandled(f"input mask_index with {mask_index.rank} axes")
    packed = x @ weights if bias is ABSENT else x @ weights + bias
    widths = list(qkv_hidden_sizes) or [width_of(packed) // 3] * 3
    q, k, v = (to_heads(g, part, num_heads) for part in split(g, packed, widths, 2))
    if past is not ABSENT and past.dims[3] != 0:
        k, v = (g.Concat(g.Gather(past, i), new, axis=2) for i, new in enumerate((k, v)))
    last = _last_keys(g, q, k, q) if unidirectional else ABSENT
    scores = _masked(
        g, scaled_scores(g, q, k, scale), attention_bias, mask_index, mask_filter_value, last
    )
    y = from_heads(g, g.Softmax(scores) @ v)
    if widths[1] != widths[2]:
        return [y]
    return y, g.Concat(g.Unsqueeze(k, [0]), g.Unsqueeze(v, [0]), axis=0)


def _multi_head_attention(
    g: Builder,
    query: Value,
    key: Value = ABSENT,
    value: Value = ABSENT,
    bias: Value = ABSENT,
    key_padding_mask: Value = ABSENT,
    attention_bias: Value = ABSENT,
    past_key: Value = ABSENT,
    past_value: Value = ABSENT,
    past_sequence_length: Value = ABSENT,
    cache_indirection: Value = ABSENT,
    /,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: bool = False,
    mask_filter_value: float = -10000.0,
) -> Sequence[Value]:
    refuse_given(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if value is ABSENT:
        raise unhandled(f"input {'query' if key is ABSENT else 'key'} with packed values")
    parts = [query, key, value]
    if bias is not ABSENT:
        widths = [width_of(query), width_of(query), width_of(bias) - 2 * width_of(query)]
        # Keys and values that come as heads are a cache, which has had its bias.
        terms = zip(parts, split(g, bias, widths, 0), strict=True)
        parts = [x + term if x.rank == 3 else x for x, term in terms]
    q, k, v = (to_heads(g, x, num_heads) if x.rank == 3 else x for x in parts)
    new_keys = k
    if past_key is not ABSENT and past_key.dims[2] != 0:
        k, v = g.Concat(past_key, k, axis=2), g.Concat(past_value, v, axis=2)
    last = _last_keys(g, q, k, new_keys) if unidirectional else ABSENT
    scores = scaled_scores(g, q, k, scale)
    scores = _masked(g, scores, attention_bias, key_padding_mask, mask_filter_value, last)
    return from_heads(g, g.Softmax(scores) @ v), k, v, scores


def _last_keys(g: Builder, q: Value, k: Value, new_keys: Value) -> Value:
    """The last key that each query may see. The kernel hides none from the last query."""
    length, total = g.sizes([g.dim(q, 2)]), g.sizes([g.dim(k, 2)])
    queries = positions(g, g.dim(q, 2))
    last = g.Where(queries < length - 1, queries + (total - g.dim(new_keys, 2)), total)
    return g.Unsqueeze(last, [1])


def _masked(g: Builder, scores: Value, bias: Value, mask: Value, fill: float, last: Value) -> Value:
    """Add to the scores. The small terms are summed first, to pass over the scores once."""
    keys, terms = positions(g, g.dim(scores, 3)), [] if bias is ABSENT else [bias]
    if mask is not ABSENT:
        terms.append(hiding(g, _seen(g, mask, keys, scores), scores, fill))
    if last is not ABSENT:
        terms.append(hiding(g, keys <= last, scores))
    return g.assume(scores + sum(terms[1:], terms[0]), scores) if terms else scores


def _seen(g: Builder, mask: Value, keys: Value, scores: Value) -> Value:
    """Read a mask of zeros and ones, or one that has each row's end and then maybe its start."""
    if mask.rank > 1:
        return g.Unsqueeze(mask > 0, [1, 2] if mask.rank == 2 else [1])
    bounds = g.Unsqueeze(g.cast(mask, np.int64), [1, 2, 3])
    if mask.dims[0] == scores.dims[0]:
        return keys < bounds
    rows = g.sizes([g.dim(scores, 0)])
    has_starts = g.cast(g.Equal(g.Shape(mask), 2 * rows), np.int64)
    ends, starts = (g.Slice(bounds, at, at + rows) for at in (0 * rows, has_starts * rows))
    return g.And(keys < ends, keys >= starts * has_starts)


def _rotary_embedding(
    g: Builder,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    /,
    *,
    interleaved: bool = False,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    refuse_given(is_packed_batching=is_packed_batching)
    if scale != 1:
        raise unhandled(f"attribute scale={scale}")
    if rotary_embedding_dim not in (0, 2 * width_of(cos)):
        raise unhandled(f"attribute rotary_embedding_dim={rotary_embedding_dim} with wider caches")
    heads = x
    if x.rank == 3:
        heads = to_heads(g, x, num_heads or width_of(x) // (2 * width_of(cos)))
    if position_ids.rank < 2:  # It holds the first position of all rows.
        position_ids = positions(g, g.dim(heads, 2)) + g.reshape(position_ids, [])
    y = rotate(g, heads, cos, sin, position_ids, interleaved)
    return from_heads(g, y) if x.rank == 3 else y


LOWERINGS: dict[str, Lowering] = {
    "com.microsoft::Attention": _attention,
    "com.microsoft::MultiHeadAttention": _multi_head_attention,
    "com.microsoft::RotaryEmbedding": _rotary_embedding,
}
