"""The rules of `pir.functions`, and of their like in `scipy.special`."""

from __future__ import annotations

from typing import Any

from pir.compose import activations, indexing
from pir.compose.attention import attention
from pir.compose.reductions import log_sum_exp
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Axes, Value
from pir.dialects.reduce import wide_dtype
from pir.numpy.operands import as_value, of_rank, promote, size_of
from pir.numpy.table import rule
from pir.numpy.ufuncs import single_or_double


@rule("top_k", home="pir.functions")
def _top_k(b: Builder, x: Value, k: Any, axis: int = -1, *, largest: bool = True) -> tuple[Value, Value]:
    return indexing.top_k(b, x, size_of(b, k), axis, bool(largest))


@rule("logsumexp", home="scipy.special")
@rule("logsumexp", home="pir.functions")
def _logsumexp(b: Builder, a: Value, axis: Axes = None, *, keepdims: bool = False) -> Value:
    return log_sum_exp(b, a, axis, keepdims)


@rule("gelu", home="pir.functions")
def _gelu(b: Builder, x: Value, *, approximate: bool = False) -> Value:
    x = x.floating()
    return activations.gelu(b, x.astype(wide_dtype(x.dtype)), approximate).astype(x.dtype)


@rule("attention", home="pir.functions")
def _attention(
    b: Builder,
    query: Value,
    key: Value,
    value: Value,
    mask: Any = None,
    *,
    causal: bool = False,
    scale: Any = None,
    window: Any = None,
    softcap: float | None = None,
) -> Value:
    if window is not None and not causal:
        raise b.error("a window needs causal=True")
    if isinstance(softcap, Value):
        raise b.error("the softcap of attention must be known before the run")
    query, key, value, _ = promote(b, query, key, value, 0.0)
    mask = None if mask is None else as_value(b, mask)
    scale = None if scale is None else of_rank(b, as_value(b, scale), 0, 0)
    offset = b.dims(of_rank(b, key, 2))[-2] - b.dims(of_rank(b, query, 2))[-2]
    before = None if window is None else size_of(b, window) - 1
    options = {"scale": scale, "causal": bool(causal), "window": (before, None), "softcap": softcap or 0.0}
    return attention(b, query, key, value, mask, offset=offset, **options)


@rule("softmax", home="scipy.special")
def _softmax(b: Builder, x: Value, axis: Axes = None) -> Value:
    return b.softmax(single_or_double(b, x), axis)


@rule("log_softmax", home="scipy.special")
def _log_softmax(b: Builder, x: Value, axis: Axes = None) -> Value:
    return b.log_softmax(single_or_double(b, x), axis)


@rule("erf", home="scipy.special")
def _erf(b: Builder, x: Value, /) -> Value:
    return b.erf(single_or_double(b, x))


@rule("expit", home="scipy.special")
def _expit(b: Builder, x: Value, /) -> Value:
    return b.sigmoid(single_or_double(b, x))
