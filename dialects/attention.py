"""Attention, as one op that is defined by plain ones."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from xdsl.irdl import irdl_op_definition, operand_def, opt_operand_def

from pir.dialects.base import CompositeOp, Setting, common_dtype
from pir.dialects.building.value import Value
from pir.dialects.gradient import Gradients
from pir.dialects.reduce import wide_dtype
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.slicing import END
from pir.dialects.types import BOOL, I64, AnyTensor
from pir.errors import VerifyError

if TYPE_CHECKING:
    from pir.dialects.building.builder import Builder
    from pir.dialects.gradient_builder import GradientBuilder

GUARDS = ("empty", "nan", "none")


@irdl_op_definition
class AttentionOp(CompositeOp):
    """`softmax(scale * q @ k.mT + mask) @ v`, where each query sees the keys from its `first` up to its `end`.

    `q` is [batch, heads, queries, size], `k` is [batch, groups, keys, size] and `v` is [batch, groups, keys, any size].
    Neighbouring heads share a group, and float32 queries may have 16-bit keys and values. `first` and `end` broadcast to [batch, heads, queries], and `mask` to
    [batch, heads, queries, keys]; where a bool mask is false, the score is `fill`, and where any other is below `cutoff`, it is the mask alone. A `softcap` other than 0 turns each
    scaled product `s` into `softcap * tanh(s / softcap)`, before the mask.

    `guard` says which queries give zeros in place of NaN: those that see no key (`empty`), all whose softmax is NaN
    (`nan`), or `none`.
    """

    name = "pir.attention"
    q = operand_def(AnyTensor)
    k = operand_def(AnyTensor)
    v = operand_def(AnyTensor)
    scale = operand_def(AnyTensor)
    first = operand_def(AnyTensor)
    end = operand_def(AnyTensor)
    mask = opt_operand_def(AnyTensor)
    softcap: Setting[float] = Setting(float, 0.0)
    fill: Setting[float] = Setting(float, -math.inf)
    cutoff: Setting[float] = Setting(float, -math.inf)
    guard: Setting[str] = Setting(str, "empty")

    def infer(self, s: Sizes, q: Spec, k: Spec, v: Spec, scale: Spec, first: Spec, end: Spec, *mask: Spec) -> Spec:
        if self.guard not in GUARDS:
            raise VerifyError(f"the guard {self.guard!r} is not one of {', '.join(GUARDS)}")
        if not 0 <= self.softcap < math.inf:
            raise VerifyError(f"the softcap must be finite and not negative, found {self.softcap}")
        if not self.fill < math.inf:
            raise VerifyError(f"the fill must be a number or -inf, found {self.fill}")
        if not q.rank == k.rank == v.rank == 4:
            raise VerifyError(f"needs queries, keys and values of rank 4, found {q.rank}, {k.rank} and {v.rank}")
        dtype = common_dtype("f", q, *(x for x in (k, v) if wide_dtype(x.dtype) != q.dtype))
        common_dtype("f", k, v)
        if scale.rank or scale.dtype != wide_dtype(dtype):
            raise VerifyError(f"the scale must be a tensor of {wide_dtype(dtype)} and rank 0, found a {scale.type()}")
        misfit = "queries {}, keys {} and values {} do not fit together", q.shape, k.shape, v.shape
        batch, groups, keys = (s.same(a, b, *misfit) for a, b in zip(k.shape[:3], v.shape[:3], strict=True))
        s.same(q.shape[3], k.shape[3], *misfit)
        rows = (s.same(q.shape[0], batch, *misfit), *q.shape[1:3])
        s.require(rows[1] // s.max(groups, 1) * groups == rows[1], *misfit)
        for bound in (first, end):
            if bound.dtype != I64:
                raise VerifyError(f"the bounds of the keys must be int64, found {bound.dtype}")
            s.fits(bound.shape, rows)
        for x in mask:
            if x.dtype not in (BOOL, dtype, wide_dtype(dtype)):
                raise VerifyError(f"the mask must be bool or {dtype}, found {x.dtype}")
            s.fits(x.shape, (*rows, keys))
        return Spec((*rows, v.shape[3]), dtype)

    def operations(self, out: Spec, q: Spec, k: Spec, *_: Spec) -> Size:
        """As if no key were hidden."""
        return 2 * math.prod(out.shape[:3]) * k.shape[2] * (q.shape[3] + out.shape[3])

    def expand(self, b: Builder, q: Value, k: Value, v: Value, scale: Value, *limits: Value) -> Value:
        q = _checked(b, q, k, v) if self.can_fail() else q
        dtype, (q, k, v) = q.dtype, (x.astype(scale.dtype) for x in (q, k, v))
        scores = capped(b, grouped_product(b, q * scale, k.mT), self.softcap)
        scores = masked(b, self._uncut(b, scores, *limits[2:]), *limits, fill=self.fill)
        return grouped_product(b, weights_for(b, scores, self.guard), _in_use(b, v, *limits[:2])).astype(dtype)

    def _uncut(self, b: Builder, x: Value, *mask: Value) -> Value:
        """`x`, with 0 where the mask is below the cutoff."""
        if not mask or mask[0].dtype == BOOL or self.cutoff == -math.inf:
            return x
        return b.where(mask[0] < self.cutoff, 0, x)

    def vjp(
        self, b: GradientBuilder, g: Value, out: Value, q: Value, k: Value, v: Value, scale: Value, *limits: Value
    ) -> Gradients:
        """The weights are computed again, so that nothing of their size is kept from the forward pass."""
        dtypes, (g, q, k, v) = (q.dtype, k.dtype, v.dtype), (x.astype(scale.dtype) for x in (g, q, k, v))
        k, v = (_in_use(b, x, *limits[:2]) for x in (k, v))
        products = grouped_product(b, q, k.mT)
        scores = capped(b, products * scale, self.softcap)
        weights, of_weights = (
            weights_for(b, masked(b, self._uncut(b, scores, *limits[2:]), *limits, fill=self.fill), self.guard),
            grouped_product(b, g, v.mT),
        )
        of_scores = weights * (of_weights - (of_weights * weights).sum(3, keepdims=True))
        of_mask = [None if x.dtype == BOOL else b.unbroadcast(of_scores, x).astype(x.dtype) for x in limits[2:]]
        if self.mask and limits[2].dtype == BOOL and self.fill != -math.inf:
            of_scores = b.where(limits[2], of_scores, 0)
        of_scores = self._uncut(b, of_scores, *limits[2:])
        if self.softcap:
            of_scores = of_scores * (1 - (scores / self.softcap) ** 2)
        of_q = grouped_product(b, of_scores, k) * scale
        of_k = (_by_group(b, of_scores, k).mT @ _by_group(b, q, k)) * scale
        of_v = _by_group(b, weights, k).mT @ _by_group(b, g, k)
        return [*map(Value.astype, (of_q, of_k, of_v), dtypes), (of_scores * products).sum(), None, None, *of_mask]


def capped(b: Builder, scores: Value, softcap: float) -> Value:
    return softcap * b.tanh(scores / softcap) if softcap else scores


def masked(b: Builder, scores: Value, first: Value, end: Value, *mask: Value, fill: float = -math.inf) -> Value:
    for x in mask:
        scores = b.where(x, scores, fill) if x.dtype == BOOL else scores + x.astype(scores.dtype)
    seen = _within(b, b.dim(scores, 3), first, end)
    return scores if seen is None else b.where(seen, scores, -math.inf)


def weights_for(b: Builder, scores: Value, guard: str) -> Value:
    """How much each query takes from each key."""
    top = scores.max(3, keepdims=True)
    if guard == "empty":
        top = b.where(top == -math.inf, 0, top)
    powers = b.exp(scores - top)
    total = powers.sum(3, keepdims=True)
    if guard == "empty":
        total = b.where(total == 0, 1, total)
    weights = powers * (1 / total)
    return b.where(total == total, weights, 0) if guard == "nan" else weights


def _checked(b: Builder, q: Value, k: Value, v: Value) -> Value:
    """`q`, if the shapes fit. The products alone would let a batch or a group of 1 broadcast."""
    heads, groups = b.dim(q, 1), b.dim(k, 1)
    fits = (heads // b.maximum(groups, 1) * groups == heads) & (b.dim(q, 0) == b.dim(k, 0))
    for x, axis in ((q, 3), (v, 0), (v, 1), (v, 2)):
        fits = fits & (b.dim(x, axis) == b.dim(k, axis))
    return b.check(q, fits, "the queries, keys and values of attention do not fit together")


def _is_always(bound: Value, number: int) -> bool:
    return bound.const is not None and bool((bound.const == number).all())


def _within(b: Builder, keys: Value, first: Value, end: Value) -> Value | None:
    """Which keys lie between the bounds, or None if all are known to."""
    seen = None
    if not _is_always(first, 0):
        seen = b.arange(keys) >= b.unsqueeze(first, -1)
    if not _is_always(end, END):
        before = b.arange(keys) < b.unsqueeze(end, -1)
        seen = before if seen is None else seen & before
    return seen


def _in_use(b: Builder, x: Value, first: Value, end: Value) -> Value:
    """Keys or values, with zeros outside the bounds of all the queries of a row. A cache may hold anything there."""
    if _is_always(first, 0) and _is_always(end, END):
        return x
    first, end = (b.unsqueeze(bound, range(3 - bound.rank)) for bound in (first, end))
    key = b.arange(b.dim(x, 2))[:, None]
    used = (key >= first.min((1, 2), keepdims=True)[..., None]) & (key < end.max((1, 2), keepdims=True)[..., None])
    return b.where(used, x, 0)


def _is_grouped(x: Value, shared: Value) -> bool:
    return x.shape[1] is None or x.shape[1] != shared.shape[1]


def _by_group(b: Builder, x: Value, shared: Value) -> Value:
    """`x` with the rows of all the heads of a group in one matrix."""
    if not _is_grouped(x, shared):
        return x
    (batch, heads, rows, size), groups = b.dims(x), b.dim(shared, 1)
    return x.reshape(batch, groups, heads // b.maximum(groups, 1) * rows, size)


def grouped_product(b: Builder, x: Value, shared: Value) -> Value:
    """The matrix of each head of `x`, times that of its group in `shared`."""
    product = _by_group(b, x, shared) @ shared
    return product.reshape(*b.dims(x)[:3], b.dim(shared, 3)) if _is_grouped(x, shared) else product
