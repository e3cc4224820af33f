"""Reductions, running totals and sorting."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pir.compose import floats, indexing, reductions, selection
from pir.compose.sizes import Size, is_number
from pir.dialects.building.value import Value
from pir.dialects.scan import scan_by
from pir.dialects.types import I64
from pir.errors import LoadError, UnsupportedError
from pir.formats.torch.rules import Call, Dims, Scalar, rule


def _reduction(names: str, fold: Callable[..., Any]) -> None:
    """Enters `fold(n, x, axes, keepdim)`."""
    rule(names)(lambda n, x, /, dim=None, keepdim=False: fold(n, x, n.axes(x, dim), keepdim))


def _without_nan(n: Call, x: Value) -> Value:
    return n.cast(n.b.where(x == x, x, n.cast(0, x.dtype)))


_reduction("sum", lambda n, x, *how: n.cast(x).sum(*how))
_reduction("prod", lambda n, x, *how: n.cast(x).prod(*how))
_reduction("mean", lambda n, x, *how: n.cast(x).mean(*how))
_reduction("amax max.default", lambda n, x, *how: x.max(*how))
_reduction("amin min.default", lambda n, x, *how: x.min(*how))
_reduction("aminmax", lambda n, x, *how: (x.min(*how), x.max(*how)))
_reduction("count_nonzero", lambda n, x, *how: x.astype(bool).sum(*how))
_reduction("nansum", lambda n, x, *how: _without_nan(n, x).sum(*how))
_reduction("nanmean", lambda n, x, *how: _without_nan(n, x).sum(*how) / n.cast((x == x).sum(*how)))
_reduction("logsumexp special_logsumexp", lambda n, x, *how: reductions.log_sum_exp(n.b, n.cast(x), *how))
rule("any")(lambda n, x, /, dim=None, keepdim=False: x.any(() if dim == [] else n.axes(x, dim), keepdim))
rule("all")(lambda n, x, /, dim=None, keepdim=False: x.all(() if dim == [] else n.axes(x, dim), keepdim))
rule("trace")(lambda n, x, /: n.numpy("trace", n.cast(x)))
rule("equal")(lambda n, x, y, /: n.numpy("array_equal", x, y))


@rule("var std var_mean std_mean")
def variance(
    n: Call, x: Value, /, dim: Dims = None, unbiased: bool = True, correction: Scalar = None, keepdim: bool = False
) -> tuple[Value, Value]:
    b, axes = n.b, n.axes(x, dim)
    freedom = b.relu(n.cast(b.count(x, axes)) - n.cast(unbiased if correction is None else correction))
    gaps = x - x.mean(axes, keepdims=True)
    spread = (gaps * gaps).sum(axes, keepdim) / freedom
    return floats.root(b, spread) if n.node.op.startswith("std") else spread, x.mean(axes, keepdim)


@rule("linalg_vector_norm")
def vector_norm(n: Call, x: Value, /, ord: float = 2, dim: Dims = None, keepdim: bool = False) -> Value:
    return reductions.p_norm(n.b, n.cast(x), ord, n.axes(x, dim), keepdim)


@rule("norm frobenius_norm")
def norm(n: Call, x: Value, /, p: float | None = None, dim: Dims = None, keepdim: bool = False) -> Value:
    return vector_norm(n, x, 2 if p is None else p, dim, keepdim)


@rule("linalg_norm")
def linalg_norm(n: Call, x: Value, /, ord: Any = None, dim: Dims = None, keepdim: bool = False) -> Value:
    if ord in (None, "fro") or len(n.axes(x, dim)) < 2:
        return vector_norm(n, x, 2 if ord in (None, "fro") else ord, dim, keepdim)
    if ord in ("nuc", 2, -2):
        raise UnsupportedError(f"the matrix norm {ord!r} needs singular values, which pir does not compute")
    return n.numpy("linalg.norm", n.cast(x), ord, dim, keepdim)


@rule("linalg_matrix_norm")
def matrix_norm(n: Call, x: Value, /, ord: Any = "fro", dim: Dims = (-2, -1), keepdim: bool = False) -> Value:
    return linalg_norm(n, x, ord, dim, keepdim)


@rule("renorm")
def renorm(n: Call, x: Value, p: float, dim: int, limit: float, /) -> Value:
    norms = reductions.p_norm(n.b, x, p, [axis for axis in range(x.rank) if axis != n.b.axis(dim, x.rank)], True)
    return x * n.b.where(norms > limit, limit / (norms + 1e-7), 1)


@rule("sum_to_size")
def sum_to_size(n: Call, x: Value, size: list[Size], /) -> Value:
    x = n.cast(x).sum(range(x.rank - len(size)))
    return x.sum([axis for axis, count in enumerate(size) if is_number(count, 1)], keepdims=True)


# Along one axis


def _along_axis(names: str) -> Callable[[Callable[..., Any]], None]:
    """Enters `convert(n, x, dim)`, for which a scalar is a vector of one element."""

    def enter(convert: Callable[..., Any]) -> None:
        @rule(names)
        def apply(n: Call, x: Value, /, dim: int) -> list[Value]:
            return _lowered(x, convert(n, x if x.rank else x[None], dim))

    return enter


def _lowered(x: Value, results: Any) -> list[Value]:
    return [y if x.rank else y.reshape(()) for y in (results if isinstance(results, tuple) else [results])]


_along_axis("cumsum")(lambda n, x, dim: n.cast(x).cumsum(dim))
_along_axis("cumprod")(lambda n, x, dim: reductions.running(n.b, n.cast(x), dim, "prod"))
_along_axis("logcumsumexp")(lambda n, x, dim: scan_by(n.b, x, dim, lambda *xs: floats.log_add_exp(n.b, *xs)))


@_along_axis("cummax cummin")
def running_extreme(n: Call, x: Value, dim: int) -> tuple[Value, Value]:
    return reductions.running_extreme(n.b, x, dim, n.node.op == "cummax")


@rule("diff")
def diff(
    call: Call, x: Value, /, n: int = 1, dim: int = -1, prepend: Value | None = None, append: Value | None = None
) -> Value:
    parts = [call.cast(part) for part in ((prepend, x, append) if n else [x]) if part is not None]
    return call.numpy("diff", call.b.concat(parts, dim), n, dim)


@rule("argmax argmin")
def position(n: Call, x: Value, /, dim: int | None = None, keepdim: bool = False) -> Value:
    found = getattr(x, n.node.op)(dim if x.rank else None)
    return n.b.unsqueeze(found, n.axes(x, dim)) if keepdim else found


def _picked(n: Call, x: Value, dim: int, keepdim: bool, choose: Callable[[Value], Value]) -> list[Value]:
    """The elements at the positions that `choose` finds along `dim`, and those positions."""
    whole = x if x.rank else x[None]
    order = n.b.unsqueeze(choose(whole), dim)
    results = indexing.take_along(n.b, whole, order, dim), order
    return [y if keepdim and x.rank else n.b.squeeze(y, dim) for y in results]


rule("max.dim")(lambda n, x, /, dim, keepdim=False: _picked(n, x, dim, keepdim, lambda y: y.argmax(dim)))
rule("min.dim")(lambda n, x, /, dim, keepdim=False: _picked(n, x, dim, keepdim, lambda y: y.argmin(dim)))


@rule("kthvalue")
def kth_value(n: Call, x: Value, k: Size, /, dim: int = -1, keepdim: bool = False) -> list[Value]:
    return _picked(n, x, dim, keepdim, lambda y: n.b.index(y.argsort(dim), k - 1, dim))


@rule("median")
def median(n: Call, x: Value, /, dim: int | None = None, keepdim: bool = False) -> list[Value]:
    """The lower of the two in the middle, or the first NaN."""
    x, axis = (x.reshape(-1), 0) if dim is None else (x, dim)

    def middle(y: Value) -> Value:
        lower = n.b.index(y.argsort(axis), (n.b.dims(y)[axis] - 1) // 2, axis)
        return n.b.where((y != y).any(axis), y.argmax(axis), lower)

    return _picked(n, x, axis, keepdim, middle)


@rule("sort msort")
def sort(n: Call, x: Value, /, dim: int | None = None, descending: bool = False, stable: Any = None) -> list[Value]:
    whole, axis = x if x.rank else x[None], (0 if n.node.op == "msort" else -1) if dim is None else dim
    order = whole.argsort(axis, descending)
    return _lowered(x, (indexing.take_along(n.b, whole, order, axis), order))


rule("argsort")(lambda n, x, /, dim=-1, descending=False, stable=None: sort(n, x, dim, descending)[1])


@rule("topk")
def top_k(n: Call, x: Value, k: Size, /, dim: int = -1, largest: bool = True, sorted: bool = True) -> list[Value]:
    return _lowered(x, indexing.top_k(n.b, x if x.rank else x[None], k, dim, largest))


@rule("_unique2 unique_dim")
def unique(
    n: Call, x: Value, /, dim: int | None = None, sorted: Any = 1, return_inverse: Any = 0, return_counts: Any = 0
) -> tuple[Value, ...]:
    values, _, inverse, counts = selection.unique(n.b, x, dim)
    inverse, nothing = inverse.reshape(n.b.dims(x)) if dim is None else inverse, n.b.zeros([0], I64)
    both = dim is not None
    return values, inverse if return_inverse or both else nothing, counts if return_counts or both else nothing


@rule("bincount")
def bincount(n: Call, x: Value, /, weights: Value | None = None, minlength: Size = 0) -> Value:
    return n.numpy("bincount", x, weights, minlength)


@rule("histc")
def histogram(n: Call, x: Value, /, bins: int = 100, min: float = 0, max: float = 0) -> Value:
    """Equal limits stand for the range of the elements. An element that is outside the limits, or NaN, is not counted."""
    if bins < 1 or min > max:
        raise LoadError(f"a histogram cannot have {bins} bins from {min} to {max}")
    b, x = n.b, x.reshape(-1).floating()
    low, high = b.constant(min, x.dtype), b.constant(max, x.dtype)
    if min == max:
        low, high = x.min(), x.max()
        finite = (b.dim(x, 0) == 0) | (abs(high - low) < math.inf)
        low = b.check(low, finite, "the range of the histogram is not finite")
        low, high = b.where(low == high, low - 1, low), b.where(low == high, high + 1, high)
    inside = (x >= low) & (x <= high)
    places = b.minimum(b.where(inside, (x - low) * bins / (high - low), 0).astype(I64), bins - 1)
    return b.scatter(b.zeros([bins], I64), [places], inside.astype(I64), mode="add")
