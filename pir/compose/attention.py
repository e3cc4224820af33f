"""Attention, with its usual ways to hide keys, and rotary embedding."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from pir.compose.sizes import Size, all_static, flip, is_number, pick
from pir.dialects.attention import AttentionOp, capped, grouped_product, masked
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.reduce import wide_dtype
from pir.dialects.slicing import END
from pir.dialects.types import BOOL, I64


def attention(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    offset: Any = 0,
    lengths: Any = None,
    **options: Any,
) -> Value:
    """`attend` for [..., heads, positions, size] of any rank from 2, where the axes before the heads broadcast.

    `offset` and `lengths` are numbers, or have the shape of those axes.
    """
    q, k, v = (x.floating() for x in b.promote(q, k, v))
    if min(q.rank, k.rank, v.rank) < 2:
        raise b.error(f"attention needs operands of rank 2 or more, found ranks {q.rank}, {k.rank} and {v.rank}")
    rank = max(q.rank, k.rank, v.rank)
    q, k, v = (_with_rank(b, x, max(rank, 4)) for x in (q, k, v))
    batch = [_stretched(b, sizes) for sizes in zip(*(b.dims(x)[:-3] for x in (q, k, v)), strict=True)]
    if q.shape[-3] == 1 and k.shape[-3] != 1:
        q = b.broadcast_to(q, [*b.dims(q)[:-3], b.dims(k)[-3], *b.dims(q)[-2:]])
    q, k, v = (_one_batch(b, x, batch, 3) for x in (q, k, v))
    if rank > 4:
        mask = _one_batch(b, mask, batch, 3) if mask is not None and mask.rank > 3 else mask
        offset, lengths = (x if x is None else _one_batch(b, b.value(x), batch, 0) for x in (offset, lengths))
    out = attend(b, q, k, v, mask, offset=offset, lengths=lengths, **options)
    if rank < 4:
        return b.squeeze(out, range(4 - rank))
    return out.reshape(*batch, *b.dims(out)[1:]) if rank > 4 else out


def attend(
    b: Builder,
    q: Value,
    k: Value,
    v: Value,
    mask: Value | None = None,
    *,
    scale: Any = None,
    causal: bool = False,
    offset: Any = 0,
    lengths: Any = None,
    window: tuple[Size | None, Size | None] = (None, None),
    softcap: float = 0.0,
) -> Value:
    """`softmax(scale * q @ k.mT + mask) @ v` for [batch, heads, positions, size]. A query that sees no key gives zeros.

    The keys and values may have fewer heads, which neighbouring heads of the queries share. A bool `mask` is true for
    the keys that are seen. `scale` is by default `1 / sqrt(size)`.

    Query `i` stands at key `offset + i`. It sees `window[0]` keys before that one and `window[1]` after it, where None
    is no limit, and none after it if `causal`. Only the first `lengths` keys are seen at all. `offset` and `lengths`
    are numbers, or have one element for each of the batch.
    """
    wide = wide_dtype(q.dtype)
    operands = [q, k, v, b.value(default_scale(b, q) if scale is None else scale, wide).astype(wide)]
    operands += key_bounds(b, b.dims(q)[-2], offset, lengths, window[0], 0 if causal else window[1])
    if mask is not None:
        operands.append(mask if mask.dtype in (BOOL, q.dtype) else mask.astype(wide))
    return b.emit(AttentionOp, *operands, softcap=float(softcap))


def attend_with_sinks(
    b: Builder, q: Value, k: Value, v: Value, sinks: Value, limits: Sequence[Value], scale: Any, softcap: float
) -> Value:
    """Each head's softmax has one more score, from `sinks`, whose value is 0. `limits` are `pir.attention`'s last operands.

    That only shrinks the result of plain attention, by a factor that needs the scores once more.
    """
    scale = b.value(default_scale(b, q) if scale is None else scale, q.dtype)
    out = b.emit(AttentionOp, q, k, v, scale, *limits, softcap=float(softcap))
    scores = masked(b, capped(b, grouped_product(b, q * scale, k.astype(q.dtype).mT), softcap), *limits)
    sinks = sinks[:, None, None]
    top = b.maximum(scores.max(3, keepdims=True), sinks)
    total = b.exp(scores - top).sum(3, keepdims=True)
    return out * (total / (total + b.exp(sinks - top)))


def default_scale(b: Builder, q: Value) -> Any:
    size = b.dims(q)[-1]
    return 1 / b.sqrt(size.astype(wide_dtype(q.dtype))) if isinstance(size, Value) else 1 / math.sqrt(max(size, 1))


def key_bounds(
    b: Builder, queries: Size, offset: Any, lengths: Any, before: Size | None, after: Size | None
) -> tuple[Value, Value]:
    """For each query, the first key that it sees and the one after its last."""

    def for_each_row(number: Any) -> Value:
        x: Value = b.value(number).astype(I64)
        return b.unsqueeze(x, [-2, -1]) if x.rank else x

    first, end = b.constant(0, I64), b.constant(END, I64) if lengths is None else for_each_row(lengths)
    if before is not None:
        first = b.arange(queries) + (for_each_row(offset) - before)
    if after is not None:
        last = b.arange(queries) + (for_each_row(offset) + (after + 1))
        end = last if lengths is None else b.minimum(last, end)
    return first, end


def rotate(b: Builder, x: Value, cos: Value, sin: Value, interleaved: bool) -> Value:
    """Rotary embedding: turns pairs of the last axis, one for each angle in `cos` and `sin`, and leaves the rest.

    A pair is two neighbours if `interleaved`, and else one element from each half. It takes one kernel, since the
    partner of each element is read through a view.
    """
    (*outer, size), count = b.dims(x), b.dims(cos)[-1]
    whole, axis = all_static((size, count)) and size == 2 * count, -1 if interleaved else -2
    pairs = (x if whole else x[..., : 2 * count]).reshape(*outer, *([count, 2] if interleaved else [2, count]))
    cos, sin = (b.unsqueeze(angles.astype(x.dtype), axis) for angles in (cos, sin))
    signs = b.constant([-1, 1] if interleaved else [[-1], [1]], x.dtype)
    turned = (pairs * cos + flip(b, pairs, axis) * sin * signs).reshape(*outer, 2 * count)
    return turned if whole else b.concat([turned, x[..., 2 * count :]], -1)


def _with_rank(b: Builder, x: Value, rank: int) -> Value:
    return b.unsqueeze(x, range(rank - x.rank)) if x.rank < rank else x


def _stretched(b: Builder, sizes: tuple[Size, ...]) -> Size:
    """The size that `sizes` broadcast to, if they do."""
    result: Size = 1
    for size in sizes:
        result = result if is_number(size, 1) else pick(b, result == 1, size, result)
    return result


def _one_batch(b: Builder, x: Value, batch: list[Size], kept: int) -> Value:
    """`x` with all axes but the last `kept` broadcast to `batch`, and made one."""
    rest = b.dims(x)[x.rank - kept :]
    x = b.broadcast_to(x, [*batch, *rest])
    return x.reshape(math.prod(batch[1:], start=batch[0]), *rest) if len(batch) > 1 else x
