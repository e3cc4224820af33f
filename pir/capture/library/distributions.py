"""The special functions that need a loop, and the commonest of `scipy.stats`."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from pir.base.dtypes import kind_of
from pir.capture.library.parts import floating
from pir.capture.library.table import build, defines
from pir.compose import special
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.numpy.operands import as_value
from pir.numpy.special import FORMULAS

SPECIAL, STATS = "scipy.special", "scipy.stats"
_MOST_TERMS = 100_000
_LOG_ROOT_TAU = math.log(math.tau) / 2
_FORMULAS = FORMULAS | {"log_poisson_weight": special.log_poisson_weight}


def _formula(b: Builder, name: str, *operands: Any) -> Value:
    return _FORMULAS[name](b, *(as_value(b, x, float) for x in operands))


def _applied(name: str, *operands: Any) -> Any:
    return build(_formula, name, *operands)


def _in_double(*operands: Any) -> Any:
    """Broadcast; and the dtype of the result."""
    dtype = np.result_type(*[x if isinstance(x, (int, float)) else floating(x) for x in operands], 1.0)
    if kind_of(dtype) != "f":
        raise TypeError("in a jit function, this takes no complex numbers")
    return np.broadcast_arrays(*[np.asarray(x, float) for x in operands]), dtype


def _fraction(first: Any, term: Any) -> Any:
    """`1 / (first + a1 / (b1 + a2 / (b2 + ...)))`, where `term(k)` gives `ak` and `bk`, by Lentz's method."""
    whole, rising, falling = first, first, 0 * first
    for k in range(1, _MOST_TERMS):
        top, bottom = term(k)
        rising, falling = bottom + top / rising, bottom + top * falling
        rising, falling = np.where(rising == 0, 1e-300, rising), 1 / np.where(falling == 0, 1e-300, falling)
        whole = whole * (rising * falling)
        if not (abs(rising * falling - 1) > 4e-16).any():
            return 1 / whole
    raise ValueError("a continued fraction did not converge")


def _gamma_shares(a: Any, x: Any) -> Any:
    """The regularised incomplete gamma functions: the lower by a series, or the upper by a continued fraction."""
    (a, x), dtype = _in_double(a, x)
    is_plain = (a > 0) & (x > 0) & np.isfinite(a + x)
    is_low = is_plain & (x < a + 1)
    is_high = is_plain & ~is_low
    s, z = np.where(is_plain, a, 1.0), np.where(is_plain, x, 1.0)
    low, high = np.where(is_low, z, 0.0), np.where(is_high, z, 1e3 * (s + 1))
    scale = np.exp(_applied("log_poisson_weight", s, z))
    total = term = 1 / s
    k = 0
    while (term > 1e-17 * total).any():
        k += 1
        term = term * low / (s + k)
        total = total + term
    upper = scale * _fraction(high + 1 - s, lambda k: (k * (s - k), high + 1 - s + 2 * k))
    edge = np.where((a >= 0) & (x >= 0) & (a != x), x > a, np.nan)
    lower = np.where(is_low, scale * total, np.where(is_high, 1 - upper, edge))
    return lower.astype(dtype)[()], np.where(is_high, upper, 1 - lower).astype(dtype)[()]


@defines("gammainc", home=SPECIAL)
def _gammainc(a: Any, x: Any, /) -> Any:
    return _gamma_shares(a, x)[0]


@defines("gammaincc", home=SPECIAL)
def _gammaincc(a: Any, x: Any, /) -> Any:
    return _gamma_shares(a, x)[1]


@defines("betainc", home=SPECIAL)
def _betainc(a: Any, b: Any, x: Any, /) -> Any:
    """The continued fraction converges below the mean, so above it the other tail is taken."""
    (a, b, x), dtype = _in_double(a, b, x)
    if ((a == 0) | (b == 0) | np.isinf(a + b)).any():
        raise ValueError("in a jit function, the shapes of betainc must not be 0 or infinite")
    is_valid = (a > 0) & (b > 0) & (x >= 0) & (x <= 1)
    a, b, x = np.where(is_valid, a, 1.0), np.where(is_valid, b, 1.0), np.where(is_valid, x, 0.5)
    is_turned = x * (a + b + 2) > a + 1
    p, q, z = np.where(is_turned, b, a), np.where(is_turned, a, b), np.where(is_turned, 1 - x, x)

    def term(k: int) -> Any:
        m = k // 2
        top = -(p + m) * (p + q + m) if k % 2 else m * (q - m)
        return top * z / ((p + k - 1) * (p + k)), 1.0

    scale = np.exp(a * np.log(x) + b * np.log1p(-x) - _applied("betaln", a, b))
    tail = scale / p * _fraction(np.ones_like(z), term)
    return np.where(is_valid, np.where(is_turned, 1 - tail, tail), np.nan).astype(dtype)[()]


def _standard(x: Any, loc: Any, scale: Any) -> Any:
    """The score, and the scale, which is NaN unless it is positive."""
    scale = np.where(np.greater(scale, 0), np.asarray(scale, float), np.nan)
    return (np.asarray(x, float) - np.asarray(loc)) / scale, scale


@defines("norm.logpdf", home=STATS)
def _normal_logpdf(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    z, scale = _standard(x, loc, scale)
    return -z * z / 2 - _LOG_ROOT_TAU - np.log(scale)


@defines("norm.pdf", home=STATS)
def _normal_pdf(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    z, scale = _standard(x, loc, scale)
    return np.exp(-z * z / 2) / math.sqrt(math.tau) / scale


@defines("norm.cdf", home=STATS)
def _normal_cdf(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return _applied("ndtr", _standard(x, loc, scale)[0])


@defines("norm.logcdf", home=STATS)
def _normal_logcdf(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return _applied("log_ndtr", _standard(x, loc, scale)[0])


@defines("norm.sf", home=STATS)
def _normal_sf(x: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return _applied("ndtr", -_standard(x, loc, scale)[0])


@defines("norm.ppf", home=STATS)
def _normal_ppf(q: Any, loc: Any = 0, scale: Any = 1) -> Any:
    return _applied("ndtri", q) * _standard(0, 0, scale)[1] + np.asarray(loc)


@defines("poisson.logpmf", home=STATS)
def _poisson_logpmf(k: Any, mu: Any) -> Any:
    (k, mu), _ = _in_double(k, mu)
    found = _applied("xlogy", k, mu) - _applied("gammaln", k + 1) - mu
    return np.where((mu >= 0) & (k == k), np.where((k >= 0) & (k == np.floor(k)), found, -np.inf), np.nan)[()]


@defines("poisson.pmf", home=STATS)
def _poisson_pmf(k: Any, mu: Any) -> Any:
    return np.exp(_poisson_logpmf(k, mu))


@defines("binom.logpmf", home=STATS)
def _binomial_logpmf(k: Any, n: Any, p: Any) -> Any:
    (k, n, p), _ = _in_double(k, n, p)
    ways = -np.log1p(n) - _applied("betaln", k + 1, n - k + 1)
    found = ways + _applied("xlogy", k, p) + _applied("xlog1py", n - k, -p)
    is_valid = (n >= 0) & (n == np.floor(n)) & (p >= 0) & (p <= 1) & (k == k)
    return np.where(is_valid, np.where((k >= 0) & (k <= n) & (k == np.floor(k)), found, -np.inf), np.nan)[()]


@defines("binom.pmf", home=STATS)
def _binomial_pmf(k: Any, n: Any, p: Any) -> Any:
    return np.exp(_binomial_logpmf(k, n, p))


@defines("zscore", home=STATS)
def _zscore(a: Any, axis: Any = 0, ddof: Any = 0) -> Any:
    a = floating(a)
    return (a - a.mean(axis, keepdims=True)) / a.std(axis, ddof=ddof, keepdims=True)


@defines("entropy", home=STATS)
def _entropy(pk: Any, qk: Any = None, base: Any = None, axis: Any = 0) -> Any:
    pk = floating(pk)
    if qk is None:
        terms = _applied("entr", pk / pk.sum(axis, keepdims=True)).astype(pk.dtype)
    else:
        pk, qk = np.broadcast_arrays(pk, floating(qk))
        shares = pk / pk.sum(axis, keepdims=True), qk / qk.sum(axis, keepdims=True)
        terms = _applied("rel_entr", *shares).astype(np.result_type(pk, qk))
    return terms.sum(axis) if base is None else terms.sum(axis) / math.log(base)


@defines("rankdata", home=STATS)
def _rankdata(a: Any) -> Any:
    a = np.ravel(a)
    ordered = np.sort(a)
    ranks = (np.searchsorted(ordered, a) + np.searchsorted(ordered, a, "right") + 1) / 2
    return np.where(np.isnan(a).any(), np.nan, ranks)


@defines("multivariate_normal.logpdf", home=STATS)
def _multivariate_logpdf(x: Any, mean: Any = None, cov: Any = 1, allow_singular: Any = False) -> Any:
    x, cov = np.atleast_1d(np.asarray(x, float)), np.asarray(cov, float)
    mean = np.zeros(len(cov) if cov.ndim else 1) if mean is None else np.atleast_1d(np.asarray(mean, float))
    cov = cov if cov.ndim > 1 else np.diag(cov * np.ones(len(mean)))
    if mean.ndim != 1 or cov.ndim != 2 or not x.shape[-1] == len(mean) == len(cov):
        raise ValueError("in a jit function, the mean is a vector, the covariance a matrix, and each point suits them")
    spreads, axes = np.linalg.eigh(cov)
    if not spreads[0] > 1e6 * np.finfo(float).eps * spreads[-1]:
        raise np.linalg.LinAlgError("in a jit function, the covariance must be positive definite")
    squares = (((x - mean) @ axes) ** 2 / spreads).sum(-1)
    return np.squeeze(-(squares + np.log(spreads).sum()) / 2 - len(mean) * _LOG_ROOT_TAU)[()]


@defines("multivariate_normal.pdf", home=STATS)
def _multivariate_pdf(x: Any, mean: Any = None, cov: Any = 1, allow_singular: Any = False) -> Any:
    return np.exp(_multivariate_logpdf(x, mean, cov, allow_singular))
