"""Scaled dot-product attention, and the fused nodes that the importer could not lower."""

import functools
import math
from typing import NoReturn

from onnxtrain.backward.registry import NoGradientError, decomposition
from onnxtrain.backward.rules.gathering import along, counting
from onnxtrain.graph import Builder, Op, Value
from onnxtrain.graph.importer.domains import FUSED, refusal
from onnxtrain.graph.importer.domains.heads import grouped_product


@decomposition(*FUSED)
def _left_fused(g: Builder, op: Op) -> NoReturn:
    raise NoGradientError(refusal(op) or "it has a formula only as a node of a model")


@decomposition("Attention")
def _attention(g: Builder, op: Op) -> list[Value]:
    """ONNX's own body copies the keys for each query head, and makes more passes over scores."""
    q, k, v = op.inputs[:3]
    if packed := q.rank == 3:
        q = _split_heads(g, q, op["q_num_heads"])
        k, v = (_split_heads(g, x, op["kv_num_heads"]) for x in (k, v))
    if op.optional(4) is not None:
        k, v = g.Concat(op.inputs[4], k, axis=2), g.Concat(op.inputs[5], v, axis=2)

    scale = op.get("scale") or g.cast(g.Gather(g.Shape(q), 3), q.dtype) ** -0.5
    scores = grouped_product(g, q * scale, g.Transpose(k, perm=[0, 1, 3, 2]))
    capped = g.Tanh(scores / op["softcap"]) * op["softcap"] if op["softcap"] > 0 else scores
    bias, sees = _bias(g, op, scores), g.constant(1, q.dtype)
    biased = logits = capped if bias is None else capped + bias
    if bias is not None:
        # A query that may see no key gets zeros. Its bias is dropped, lest Softmax make NaN.
        sighted = g.ReduceMax(bias, [-1]) > -math.inf
        logits, sees = capped + g.Where(sighted, bias, 0), g.cast(sighted, q.dtype)
    weights = g.Softmax(logits, axis=-1)
    y = grouped_product(g, weights, v) * sees
    if packed:
        y = g.reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1])
    return [y, k, v, (scores, capped, biased, weights * sees)[op["qk_matmul_output_mode"]]]


def _split_heads(g: Builder, x: Value, heads: int) -> Value:
    return g.Transpose(g.reshape(x, [0, 0, heads, -1]), perm=[0, 2, 1, 3])


def _bias(g: Builder, op: Op, scores: Value) -> Value | None:
    """What the mask, causality, the window and the padding add to the scores."""
    mask, past, lengths = op.optional(3), op.optional(4), op.optional(6)
    key, query = counting(g, scores, 3), along(g, counting(g, scores, 2), 2, 4)
    allowed = []
    if past is not None:
        query = query + g.dim(past, 2)
    elif lengths is not None:
        query = query + along(g, lengths, 0, 4) - g.dim(scores, 2)
    if lengths is not None:
        allowed.append(key < along(g, lengths, 0, 4))
    if op["is_causal"]:
        allowed.append(key <= query)
    if (left := op.get("left_window_size", -1)) >= 0:
        allowed.append(key >= query - left)
    if (right := op.get("right_window_size", -1)) >= 0:
        allowed.append(key <= query + right)

    def additive(seen: Value) -> Value:
        return g.Where(seen, g.constant(0, scores.dtype), -math.inf)

    terms = [additive(functools.reduce(g.And, allowed))] if allowed else []
    if mask is not None:
        mask = additive(mask) if mask.dtype == bool else g.cast(mask, scores.dtype)
        if g.opsets[""] >= 24 and mask.dims[-1] != scores.dims[-1]:
            # Since opset 24, a mask that is too short hides the remaining keys.
            missing = g.dim(scores, 3) - g.dim(mask, -1)
            mask = g.Pad(mask, g.sizes([*[0] * (2 * mask.rank - 1), missing]), -math.inf)
        terms.append(mask)
    return functools.reduce(g.Add, terms) if terms else None
