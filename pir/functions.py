"""Everyday functions that NumPy lacks. They work on values, and on plain arrays, as NumPy's own functions do."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numpy as np

from pir.errors import InputError, RunError

__all__ = ["attention", "gelu", "logsumexp", "solve_triangular", "top_k"]

F = TypeVar("F", bound=Callable[..., Any])


def _dispatched(on_arrays: F) -> F:
    """Hands the call to the first argument that takes NumPy's functions over, as a value does."""

    @functools.wraps(on_arrays)
    def function(*args: Any, **kwargs: Any) -> Any:
        for x in (*args, *kwargs.values()):
            if hasattr(x, "__array_function__") and not isinstance(x, np.ndarray):
                if (result := x.__array_function__(function, (type(x),), args, kwargs)) is NotImplemented:
                    raise InputError(f"{on_arrays.__name__} takes NumPy's arrays and pir's values, not {type(x)}")
                return result
        return on_arrays(*args, **kwargs)

    return cast(F, function)


def _floats(*arrays: Any) -> tuple[list[np.ndarray], np.dtype[Any]]:
    """The arrays in the dtype to compute in, and the dtype of the result."""
    dtype = np.result_type(*map(np.asarray, arrays), 0.0)
    return [np.asarray(x, np.result_type(dtype, np.float32)) for x in arrays], dtype


@_dispatched
def top_k(x: Any, k: Any, axis: int = -1, *, largest: bool = True) -> tuple[Any, Any]:
    """The `k` largest or smallest elements along `axis`, best first, and their positions.

    The earlier of equals wins, and NaN counts as the largest.
    """
    x = np.asarray(x)
    if not 0 <= k <= (size := x.shape[axis]):
        raise InputError("k is negative, or larger than the axis")
    order = np.argsort(np.flip(x, axis) if largest else x, axis, stable=True)
    order = np.take(size - 1 - np.flip(order, axis) if largest else order, np.arange(k), axis)
    return np.take_along_axis(x, order, axis), order


@_dispatched
def logsumexp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    """`log(sum(exp(a)))`, without overflow."""
    (a,), dtype = _floats(a)
    reduce: Any = np.logaddexp.reduce  # its stubs take only a literal `keepdims`
    return reduce(a, axis, np.float64, keepdims=keepdims).astype(dtype)


@_dispatched
def gelu(x: Any, *, approximate: bool = False) -> Any:
    """`x` times the normal distribution's cumulative probability at `x`, or its approximation by tanh."""
    from scipy.special import erf  # SciPy is slow to import

    (x,), dtype = _floats(x)
    odd = np.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)) if approximate else erf(x * math.sqrt(0.5))
    return (0.5 * x * (1 + odd)).astype(dtype)


@_dispatched
def attention(
    query: Any,
    key: Any,
    value: Any,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: Any = None,
    window: Any = None,
    softcap: float | None = None,
) -> Any:
    """`softmax(query @ key.mT * scale) @ value`, on [..., positions, features]. `scale` is `features ** -0.5` by default.

    A bool `mask` is true where a query may see a key, and any other is added to the scores. With `causal`, the queries
    are the last of the keys' positions, and none sees a later key. A query that sees no key gives zeros. The axis before
    the positions is the heads, of which keys and values may have fewer: neighbouring heads of the queries share them.

    With a `window`, which needs `causal`, a query sees only that many keys, its own included. A `softcap` turns each
    scaled product `s` into `softcap * tanh(s / softcap)`, before the mask.
    """
    if window is not None and not causal:
        raise InputError("a window needs causal=True")
    if softcap and not 0 < softcap < math.inf:
        raise InputError(f"the softcap must be finite and not negative, found {softcap}")
    (query, key, value), dtype = _floats(query, key, value)
    if query.ndim > 2:
        heads = query.shape[-3]
        key, value = (
            x.repeat(heads // x.shape[-3], -3) if x.ndim > 2 and 1 < x.shape[-3] < heads else x for x in (key, value)
        )
    scores = query @ key.mT * query.dtype.type(query.shape[-1] ** -0.5 if scale is None else scale)
    if softcap:
        scores = query.dtype.type(softcap) * np.tanh(scores / query.dtype.type(softcap))
    if mask is not None:
        mask = np.asarray(mask)
        scores = np.where(mask, scores, -np.inf) if mask.dtype == bool else scores + mask.astype(scores.dtype)
    if causal:
        queries, keys = query.shape[-2], key.shape[-2]
        back = np.arange(keys - queries, keys)[:, None] - np.arange(keys)
        scores = np.where((back >= 0) & (back < (keys if window is None else window)), scores, -np.inf)
    top = scores.max(-1, keepdims=True, initial=-np.inf)
    weights = np.exp(scores - np.where(top == -np.inf, 0, top))
    return (weights / np.maximum(weights.sum(-1, keepdims=True), 1) @ value).astype(dtype)


@_dispatched
def solve_triangular(a: Any, b: Any, *, lower: bool = False) -> Any:
    """`np.linalg.solve(a, b)` for the upper or the lower triangle of `a`. The rest of `a` is not read."""
    from scipy.linalg import solve_triangular

    a, b = np.asarray(a), np.asarray(b)
    dtype = np.result_type(a, b, np.float32)
    if not np.diagonal(a, 0, -2, -1).all():
        raise RunError("a matrix is singular")
    one = functools.partial(solve_triangular, lower=lower, check_finite=False)
    each = np.vectorize(one, [dtype], signature="(n,n),(n)->(n)" if b.ndim == 1 else "(n,n),(n,k)->(n,k)")
    return each(a.astype(dtype), b.astype(dtype))
