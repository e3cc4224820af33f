"""Gives the heads of a group an axis of their own, where attention has them among the rows of its products.

A grouped `einsum` merges them for each product, and splits them again for the mask and the softmax:

    %scores = pir.reshape (pir.matmul %q, %k), %groups, %heads, %queries, %keys
    %out = pir.matmul (pir.reshape %weights, %groups, %rows, %keys), %v
becomes
    %scores = pir.matmul (pir.reshape %q, %groups, %heads, %queries, %size), %k[:, None]
    %out = pir.reshape (pir.matmul %weights, %v[:, None]), %groups, %rows, %size
"""

from __future__ import annotations

from collections.abc import Sequence

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.linalg import MatMulOp
from pir.dialects.shape import ReshapeOp, TransposeOp
from pir.passes.analysis.extents import Extents
from pir.passes.analysis.symbolic import same_shape, same_size
from pir.passes.attention_chains import Chain
from pir.passes.rewrite import forward


def unmerge_rows(b: Builder, extents: Extents, chain: Chain, product: MatMulOp) -> MatMulOp | None:
    """Rewrites both products of the chain, if it has that form, and returns the second."""
    first, (split, *later), (merged, *earlier) = chain.values[-1], chain.values[-2::-1], chain.values
    if not (
        isinstance(split.op, ReshapeOp) and isinstance(merged.op, ReshapeOp) and first.source(0).rank == first.rank
    ):
        return None
    if not (_splits_rows(extents, first, split) and _splits_rows(extents, merged, earlier[0])):
        return None
    (out,) = b.wrap(product.results)
    if out.rank != merged.rank:
        return None

    scores = later[0] if _swaps_rows(later[0]) else split
    q, k = first.source(0), first.source(1)
    weights = earlier[0].source(0) if _swaps_rows(earlier[0]) else earlier[0]
    with b.ahead_of(product):
        inner = weights @ b.unsqueeze(out.source(1), -3)
        rows = inner if weights.ssa is earlier[0].ssa else _swapped(b, inner)
        *lead, heads, queries, size = b.dims(rows)
        forward(out.ssa, b.narrowed(rows.reshape(*lead, heads * queries, size), out.type).ssa)
    with b.ahead_of(split.op):
        sizes = b.wrap(split.op.operands[-3:-1])
        q = q.reshape(*b.dims(q)[:-2], *sizes, b.dims(q)[-1])
        new = (q if scores is split else _swapped(b, q)) @ b.unsqueeze(k, -3)
        forward(scores.ssa, b.narrowed(new, scores.type).ssa)
    return inner.op if isinstance(inner.op, MatMulOp) else None


def _splits_rows(extents: Extents, merged: Value, split: Value) -> bool:
    """Whether the two differ only in that the rows of `merged` are two axes of `split`."""
    one, two = extents[merged.ssa], extents[split.ssa]
    return len(two) == len(one) + 1 > 2 and same_shape(one[:-2], two[:-3]) and same_size(one[-1], two[-1])


def _row_swap(rank: int) -> Sequence[int]:
    return (*range(rank - 3), rank - 2, rank - 3, rank - 1)


def _swaps_rows(x: Value) -> bool:
    return isinstance(x.op, TransposeOp) and x.op.perm == _row_swap(x.rank)


def _swapped(b: Builder, x: Value) -> Value:
    return b.transpose(x, _row_swap(x.rank))
