"""Attention and rotary embedding, as the standard has them and as ONNX Runtime does.

A cache keeps its own dtype, so that a step never converts all of it. Without one, 16-bit floats are widened as usual.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pir.base.dtypes import is_half
from pir.compose import norms
from pir.compose.attention import attend, attend_with_sinks, default_scale, key_bounds, rotate
from pir.compose.sizes import Size, at_least, pick, require
from pir.dialects.attention import capped, grouped_product, masked, weights_for
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.types import BOOL, F64, I64, DType
from pir.errors import LoadError
from pir.formats.onnx.node import Node
from pir.formats.onnx.precision import before_rounding, half_of, marked
from pir.formats.onnx.rules import MICROSOFT, Ints, refuse, rule
from pir.formats.onnx.sliding_cache import SlidingCache
from pir.formats.onnx.tensors import dtype_of


def _in(dtype: DType, x: Value) -> Value:
    return (before_rounding(x) if is_half(x.dtype) and x.dtype != dtype else x).astype(dtype)


def _dtype(query: Value, past_key: Value | None, past_value: Value | None) -> DType:
    if (past_key is None) != (past_value is None):
        raise LoadError("it has only one of 'past_key' and 'past_value'")
    return wide_dtype(query.dtype) if past_key is None else past_key.dtype


def _results(query: Value, *results: Value) -> list[Value]:
    return [marked(x, half_of(query)) for x in results]


def _heads(b: Builder, x: Value, count: int) -> Value:
    """[batch, positions, count * size] as [batch, positions, count, size]."""
    if x.rank != 3 or count < 1:
        raise LoadError(f"cannot split a {x.type} into {count} heads")
    batch, positions, width = b.dims(x)
    return x.reshape(batch, positions, count, width // count)


def _swapped(x: Value) -> Value:
    """With the heads before the positions, or back."""
    return x.transpose(0, 2, 1, 3)


def _merged(b: Builder, x: Value) -> Value:
    batch, positions, heads, size = b.dims(x)
    return x.reshape(batch, positions, heads * size)


def _extended(b: Builder, past: Value | None, new: Value) -> Value:
    return new if past is None else b.concat([past.astype(new.dtype), new], 2)


def _angles(b: Builder, positions: Value, *tables: Value) -> list[Value]:
    """The tables' rows for [batch, positions], with an axis for the heads."""
    positions = b.check(positions, positions >= 0, "a position of the rotary embedding is negative")
    return [b.unsqueeze(b.gather(table, [positions]), -2) for table in tables]


def _rotated(b: Builder, x: Value, heads: int, angles: Sequence[Value], width: int, interleaved: int) -> Value:
    """`x` is [batch, heads, positions, size] or [batch, positions, heads * size]. A `width` of 0 is the angles' own."""
    cos, sin = (y[..., : width // 2] if width else y for y in angles)
    if x.rank == 4:
        return _swapped(rotate(b, _swapped(x), cos, sin, bool(interleaved)))
    return _merged(b, rotate(b, _heads(b, x, heads), cos, sin, bool(interleaved)))


@rule("RotaryEmbedding")
def rotary_embedding(
    n: Node,
    x: Value,
    cos: Value,
    sin: Value,
    position_ids: Value | None = None,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
) -> Value:
    b = n.b
    angles = [b.unsqueeze(y, 2) for y in (cos, sin)] if position_ids is None else _angles(b, position_ids, cos, sin)
    return _rotated(b, x, num_heads, angles, rotary_embedding_dim, interleaved)


@rule("RotaryEmbedding", domain=MICROSOFT)
def runtime_rotary_embedding(
    n: Node,
    x: Value,
    position_ids: Value,
    cos: Value,
    sin: Value,
    *,
    interleaved: int = 0,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    is_packed_batching: int = 0,
    scale: float = 1.0,
) -> Value:
    refuse(is_packed_batching=is_packed_batching, scale=scale != 1)
    b = n.b
    if position_ids.rank < 2:  # where the positions start
        position_ids = b.unsqueeze(n.scalar(position_ids) + b.arange(b.dims(x)[-2]), 0)
    if x.rank == 3 and not num_heads:
        if (width := x.shape[2]) is None or not (half := cos.shape[-1]):
            raise LoadError("without 'num_heads', the widths of the input and of the tables must be static")
        num_heads = width // (2 * half)
    return _rotated(b, x, num_heads, _angles(b, position_ids, cos, sin), rotary_embedding_dim, interleaved)


@rule("Attention", float16="own")
def standard_attention(
    n: Node,
    query: Value,
    key: Value,
    value: Value,
    attn_mask: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    nonpad_kv_seqlen: Value | None = None,
    *,
    is_causal: int = 0,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float = 0.0,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    left_window_size: int = -1,
    right_window_size: int = -1,
) -> list[Value]:
    b, dtype, softcap = n.b, _dtype(query, past_key, past_value), max(softcap, 0.0)
    refuse(qk_matmul_output_mode=qk_matmul_output_mode not in range(4))
    refuse(left_window_size=left_window_size < -1, right_window_size=right_window_size < -1)
    q, k, v = (
        _in(dtype, x) if x.rank == 4 else _swapped(_heads(b, _in(dtype, x), count))
        for x, count in ((query, q_num_heads), (key, kv_num_heads), (value, kv_num_heads))
    )
    present = _extended(b, past_key, k), _extended(b, past_value, v)
    q, k, v = (x.astype(F64 if dtype_of(softmax_precision) == F64 else dtype) for x in (q, *present))
    queries, lengths = b.dims(q)[2], nonpad_kv_seqlen
    offset = b.dims(past_key)[2] if past_key is not None else 0 if lengths is None else lengths - queries
    before, after = (None if size < 0 else size for size in (left_window_size, right_window_size))
    window, mask = (before, 0 if is_causal else after), _for_all_keys(b, attn_mask, b.dims(k)[2], wide_dtype(q.dtype))
    out = attend(b, q, k, v, mask, scale=scale, offset=offset, lengths=lengths, window=window, softcap=softcap)
    results = [out.astype(dtype) if query.rank == 4 else _merged(b, _swapped(out)).astype(dtype), *present]
    if n.wants(3):
        q, k = (x.astype(wide_dtype(x.dtype)) for x in (q, k))
        limits = *key_bounds(b, queries, offset, lengths, *window), *([] if mask is None else [mask])
        stages = [grouped_product(b, q, k.mT) * (default_scale(b, q) if scale is None else scale)]
        stages.append(capped(b, stages[-1], softcap))
        stages.append(masked(b, stages[-1], *limits))
        stages.append(weights_for(b, stages[-1], "empty"))
        results.append(stages[qk_matmul_output_mode].astype(dtype))
    return _results(query, *results)


def _for_all_keys(b: Builder, mask: Value | None, keys: Size, dtype: DType) -> Value | None:
    """The standard's mask may stop short of the last keys, which are then hidden."""
    if mask is None:
        return None
    mask = mask if mask.dtype == BOOL else _in(dtype, mask)
    if mask.rank == 0:
        return mask
    widths = [(0, 0)] * (mask.rank - 1) + [(0, at_least(b, keys - b.dims(mask)[-1], 0))]
    return b.pad(mask, widths, False if mask.dtype == BOOL else -math.inf)


@rule("GroupQueryAttention", domain=MICROSOFT, float16="own")
def group_query_attention(
    n: Node,
    query: Value,
    key: Value | None,
    value: Value | None,
    past_key: Value | None,
    past_value: Value | None,
    seqlens_k: Value,
    total_sequence_length: Value,
    cos: Value | None = None,
    sin: Value | None = None,
    position_ids: Value | None = None,
    attention_bias: Value | None = None,
    head_sink: Value | None = None,
    k_scale: Value | None = None,
    v_scale: Value | None = None,
    q_norm_weight: Value | None = None,
    k_norm_weight: Value | None = None,
    query_seqlens: Value | None = None,
    *,
    num_heads: int,
    kv_num_heads: int,
    scale: float = 0.0,
    softcap: float = 0.0,
    causal: int = 1,
    local_window_size: int = -1,
    do_rotary: int = 0,
    rotary_interleaved: int = 0,
    qk_norm_epsilon: float = 1e-6,
    q_norm_epsilon: float | None = None,
    k_norm_epsilon: float | None = None,
    smooth_softmax: int = 0,
    sliding_window_cache: int = 0,
    qk_output: int = 0,
    k_quant_type: str = "NONE",
    v_quant_type: str = "NONE",
    kv_cache_bit_width: int = 0,
) -> list[Value]:
    refuse(k_scale=k_scale, v_scale=v_scale, query_seqlens=query_seqlens)
    refuse(qk_output=qk_output)
    if sliding_window_cache and (local_window_size < 1 or past_key is None):
        raise LoadError("'sliding_window_cache' needs a cache and a 'local_window_size'")
    refuse(k_quant_type=k_quant_type != "NONE", v_quant_type=v_quant_type != "NONE")
    refuse(kv_cache_bit_width=kv_cache_bit_width, local_window_size=local_window_size == 0)
    b, dtype = n.b, _dtype(query, past_key, past_value)
    wide, both = wide_dtype(dtype), num_heads + kv_num_heads
    if key is None and value is None:
        packed = _heads(b, _in(wide, query), both + kv_num_heads)
        parts, v = [packed[:, :, :both]], packed[:, :, both:]  # the queries and the keys turn in one kernel
    elif key is not None and value is not None:
        given = (query, num_heads), (key, kv_num_heads), (value, kv_num_heads)
        *parts, v = (_heads(b, _in(wide, x), count) for x, count in given)
    else:
        raise LoadError("it has only one of 'key' and 'value'")

    def apart() -> list[Value]:
        return parts if len(parts) == 2 else [parts[0][:, :, :num_heads], parts[0][:, :, num_heads:]]

    if q_norm_weight is not None or k_norm_weight is not None:
        parts = [
            x if weight is None else norms.rms_norm(b, x, [3], epsilon or qk_norm_epsilon) * _in(wide, weight)
            for x, weight, epsilon in zip(
                apart(), (q_norm_weight, k_norm_weight), (q_norm_epsilon, k_norm_epsilon), strict=True
            )
        ]
    queries, total, lengths = b.dims(parts[0])[1], n.size(total_sequence_length), seqlens_k.astype(I64) + 1
    lengths = lengths if lengths.rank == 1 else lengths.reshape(-1)
    # A first prompt may be padded at its end.
    starts = pick(b, total == queries, b.zeros_like(lengths), lengths - queries)
    message = "'seqlens_k' must be from the number of new tokens to 'total_sequence_length', less 1"
    starts = b.check(starts, (starts >= 0) & (lengths >= 0) & (lengths <= total), message)
    places, added = starts[:, None] + b.arange(queries), b.dims(v)[1]
    # A layer that borrows another's cache adds no keys: those of its queries are there already.
    v = require(b, v, (added == queries) | (added == 0), "there must be as many new keys as queries, or none")
    if past_key is None or sliding_window_cache:
        v = require(b, v, added == queries, "with no new keys, it needs a cache of the whole sequence")
    else:
        filled = (added == queries) | (total <= b.dims(past_key)[2])
        v = require(b, v, filled, "with no new keys, the cache must hold 'total_sequence_length' positions")
    if do_rotary:
        if cos is None or sin is None:
            raise LoadError("'do_rotary' needs the tables of cosines and sines")
        if position_ids is not None:  # a first prompt counts on from the first of them
            position_ids = pick(b, total == queries, position_ids[:1, :1] + places, position_ids)
        cos, sin = _angles(b, places if position_ids is None else position_ids, cos, sin)
        turned = rotate(b, parts[0], cos, sin, bool(rotary_interleaved))
        parts = [turned, *(rotate(b, x, cos[:, :added], sin[:, :added], bool(rotary_interleaved)) for x in parts[1:])]
    q, k, v = map(_swapped, (*apart(), v))
    bias = None if attention_bias is None else _in(wide, attention_bias)[..., :total]
    places, sliding = places[:, :added], None
    if sliding_window_cache and past_key is not None:  # from here on, positions count from the cache's first row
        sliding = SlidingCache(b, b.dim(past_key, 2), local_window_size, starts, lengths)
        places, starts, lengths = places - sliding.first[:, None], sliding.starts, lengths - sliding.first
        total = b.maximum(starts.max(), 0) + queries
        bias = None if bias is None else sliding.columns(bias, total)
    present = [_written(b, past, new.astype(dtype), places, total) for past, new in ((past_key, k), (past_value, v))]
    k, v = (x[:, :, :total] for x in present)
    before = local_window_size - 1 if local_window_size > 0 else None
    options: dict[str, Any] = {"scale": scale or None, "softcap": max(softcap, 0.0)}
    if head_sink is None and smooth_softmax != 1:
        out = attend(
            b, q, k, v, bias, causal=bool(causal), offset=starts, lengths=lengths, window=(before, None), **options
        )
    else:
        limits = (
            *key_bounds(b, queries, starts, lengths, before, 0 if causal else None),
            *([] if bias is None else [bias]),
        )
        sinks = b.zeros([1], wide) if head_sink is None else _in(wide, head_sink)
        out = attend_with_sinks(b, q, k, v, sinks, limits, **options)
    return _results(query, _merged(b, _swapped(out)), *(present if sliding is None else map(sliding.evicted, present)))


def _written(b: Builder, past: Value | None, new: Value, places: Value, total: Size) -> Value:
    """A cache of at least `total` positions, with `new` at the `places` of each row. In a loop, both steps are in place."""
    batch, heads, _, size = b.dims(new)
    extra = total if past is None else at_least(b, total - b.dims(past)[2], 0)
    cache = _extended(b, past, b.zeros([batch, heads, extra, size], new.dtype))
    return b.scatter(cache, [b.arange(batch)[:, None, None], b.arange(heads)[:, None], places[:, None]], new)


def _padding(b: Builder, mask: Value, batch: Size, keys: Size, hidden: Value) -> Value:
    """ONNX Runtime's integer masks, as one that adds `hidden`. So a row with nothing to see still has a softmax."""
    if mask.rank == 1:  # where each row's keys end, and then perhaps where they start
        count, key = b.dims(mask)[0], b.arange(keys)
        fits = (count == batch) | (count == 2 * batch) | (count == 3 * batch + 2)
        mask = require(b, mask, fits, "a mask of rank 1 must have one or two elements for each row")
        starts = b.pad(mask, [(0, batch)])[batch : 2 * batch] * b.value(count == 2 * batch).astype(mask.dtype)
        seen = (key < mask[:batch, None]) & (key >= starts[:, None])
    elif mask.rank in (2, 3):
        seen = mask > 0
    else:
        raise LoadError(f"a mask of rank {mask.rank} is not supported")
    return b.unsqueeze(b.where(seen, 0, hidden), [1, 2] if seen.rank == 2 else 1)


def _runtime_attention(
    b: Builder, q: Value, k: Value, v: Value, mask: Value | None, bias: Value | None, hidden: float, **options: Any
) -> Value:
    wide = wide_dtype(q.dtype)
    bias = None if bias is None else _in(wide, bias)
    if mask is not None:
        mask = _padding(b, mask, b.dims(q)[0], b.dims(k)[2], b.constant(hidden, wide))
        bias = mask if bias is None else bias + mask
    return _merged(b, _swapped(attend(b, q, k, v, bias, **options)))


@rule("MultiHeadAttention", domain=MICROSOFT, float16="own")
def multi_head_attention(
    n: Node,
    query: Value,
    key: Value | None = None,
    value: Value | None = None,
    bias: Value | None = None,
    key_padding_mask: Value | None = None,
    attention_bias: Value | None = None,
    past_key: Value | None = None,
    past_value: Value | None = None,
    past_sequence_length: Value | None = None,
    cache_indirection: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
) -> list[Value]:
    refuse(past_sequence_length=past_sequence_length, cache_indirection=cache_indirection)
    if n.wants(3):
        raise LoadError("the output 'qk' is not supported")
    b, dtype = n.b, _dtype(query, past_key, past_value)
    parts: list[Value] = []
    ready: list[Value] = []  # the keys and values of a cross-attention, which have their bias and their heads already
    for x in (_in(dtype, x) for x in (query, key, value) if x is not None):
        if x.rank == 5:
            parts += [x[:, :, :, i] for i in range(2 if parts else 3)]
        else:
            (ready if x.rank == 4 and parts else parts).append(x if x.rank == 4 else _heads(b, x, num_heads))
    if len(parts) + len(ready) != 3:
        raise LoadError("its inputs do not hold one query, one key and one value")
    if bias is not None:
        start: Size = 0
        for i, x in enumerate(parts):
            heads, size = b.dims(x)[2:]
            parts[i] = x + _in(dtype, bias)[start : start + heads * size].reshape(heads, size)
            start = start + heads * size
    q, k, v = *map(_swapped, parts), *ready
    k, v = _extended(b, past_key, k), _extended(b, past_value, v)
    options: dict[str, Any] = {"scale": scale or None}
    if unidirectional:  # the last query sees every key, even where there are more new keys than queries
        queries = b.dims(q)[2]
        options["window"] = None, b.where(b.arange(queries) == queries - 1, b.dim(k, 2), 0)
    offset = 0 if past_key is None else b.dims(past_key)[2]
    out = _runtime_attention(b, q, k, v, key_padding_mask, attention_bias, mask_filter_value, offset=offset, **options)
    return _results(query, out, k, v)


@rule("Attention", domain=MICROSOFT)
def projecting_attention(
    n: Node,
    x: Value,
    weights: Value,
    bias: Value | None = None,
    mask_index: Value | None = None,
    past: Value | None = None,
    attention_bias: Value | None = None,
    past_sequence_length: Value | None = None,
    *,
    num_heads: int,
    scale: float = 0.0,
    unidirectional: int = 0,
    mask_filter_value: float = -10000.0,
    qkv_hidden_sizes: Ints = (),
    past_present_share_buffer: int = 0,
    do_rotary: int = 0,
    rotary_embedding_dim: int = 0,
) -> list[Value]:
    refuse(past_present_share_buffer=past_present_share_buffer, past_sequence_length=past_sequence_length)
    refuse(do_rotary=do_rotary)
    b, projected = n.b, n.matmul(x, weights)
    projected = projected if bias is None else projected + bias
    if len(set(qkv_hidden_sizes)) > 1:
        first, second, _ = qkv_hidden_sizes
        parts = projected[..., :first], projected[..., first : first + second], projected[..., first + second :]
        q, k, v = (_swapped(_heads(b, part, num_heads)) for part in parts)
    else:
        heads = _swapped(_heads(b, projected, 3 * num_heads))
        q, k, v = (heads[:, i * num_heads : (i + 1) * num_heads] for i in range(3))
    present = [b.stack([k, v])] if past is not None or n.wants(1) else []
    if past is not None:
        present = [b.concat([past, *present], 3)]
        k, v = present[0][0], present[0][1]
    options = {"scale": scale or None, "causal": bool(unidirectional), "offset": 0 if past is None else b.dims(past)[3]}
    return [_runtime_attention(b, q, k, v, mask_index, attention_bias, mask_filter_value, **options), *present]
