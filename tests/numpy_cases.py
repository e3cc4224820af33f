"""Calls of NumPy's functions, as text that runs on arrays and on values alike."""

import numpy as np
import scipy.linalg
import scipy.special

import pir

_rng = np.random.default_rng(0)
_square = _rng.normal(size=(4, 4))

ARRAYS = {
    "x": _rng.normal(size=(3, 4)),
    "y": _rng.normal(size=(3, 4)),
    "t": _rng.normal(size=(2, 3, 4)),
    "v": _rng.normal(size=4),
    "w": _rng.uniform(0.5, 2, 4),
    "s": np.array(0.7),
    "a": _square,
    "p": _square @ _square.T + np.eye(4),
    "f": _rng.normal(size=(3, 4)).astype(np.float32),
    "h": _rng.normal(size=(3, 4)).astype(np.float16),
    "i": _rng.integers(-100, 100, (3, 4)).astype(np.int8),
    "u": _rng.integers(0, 250, (3, 4)).astype(np.uint8),
    "m": _rng.random((3, 4)) < 0.5,
    "k": np.array([2, 0, 3, 2]),
    "n": np.array(3),
    "e": np.zeros((0, 4), np.float32),
    "odd": np.array([np.nan, 1, -np.inf, 1, np.inf, np.nan, 0, -2], np.float32),
}
SMOOTH = "xytvwsap"
"""The arrays that gradients are taken of."""

SCOPE = {"np": np, "special": scipy.special, "linalg": scipy.linalg, "F": pir.functions, "inf": np.inf}

CASES = {
    "creation": """
        np.zeros(n); np.ones((n, 2), np.int8, like=x); np.empty((0, n)); np.full((2, n), s, like=x)
        np.full((n, 4), v, np.float32, like=x); np.full(n, 2, like=x); np.zeros_like(i); np.ones_like(f, bool)
        np.empty_like(e); np.full_like(i, 2.7); np.zeros_like(x, shape=(n, 1)); np.full_like(x, s)
        np.arange(n, like=x); np.arange(-n, like=x); np.arange(1, n * 4, n, like=x); np.arange(9, n, -2, like=x)
        np.arange(2, n + 4, like=x); np.arange(0.1, n, 0.4, like=x); np.arange(n, dtype=np.float32, like=x)
        np.arange(0.5, n, 0.8, dtype=int, like=x); np.arange(u[0, 0], like=x); np.arange(abs(f[0, 0]) * 9, like=x)
        np.linspace(s, 2, 5); np.linspace(0, 1, n); np.linspace(v, w, n, endpoint=False); np.linspace(f[0], 2, 1)
        np.linspace(-n, 9, 6, dtype=int); np.linspace(i[0, 0], 1, 0)
        np.eye(n, like=x); np.eye(n, 4, n - 2, bool, like=x); np.identity(n, like=x); np.tri(n, 2, -1, like=x)
        np.array([[s, 1], [n, 2.0]], like=x); np.array([f[0, 0], 1.0], like=x); np.array(v, np.int8, ndmin=3, like=x)
        np.asarray([v, w], like=x); np.asanyarray(i, float, like=x); np.ascontiguousarray(s, like=x); np.copy(x)
        np.astype(x, np.float32); np.meshgrid(v, k[:2], w[:3]); np.meshgrid(v, w[:2], indexing="ij")
    """,
    "elementwise": """
        np.where(x, f, 0); np.where(m, i, 1.5); np.where(m); np.where(x > 0, x, v); np.where(m, 1, 2); np.nonzero(i > 0)
        np.clip(x, -0.5, w); np.clip(i, -500, 5); np.clip(u, 1.5, None); np.clip(f, max=0); np.clip(i, u, 50)
        np.round(x); np.round(f, 2); np.around(i, -1); np.round(i, 1); np.nan_to_num(odd); np.nan_to_num(i)
        np.nan_to_num(odd, nan=2, posinf=3, neginf=-3); np.isclose(odd, odd); np.isclose(odd, odd, equal_nan=True)
        np.isclose(x, y, 0.5, 0.2); np.isclose(i, 3, atol=50); np.allclose(x, x + 1e-9); np.allclose(x, y)
        np.array_equal(x, x); np.array_equal(x, y); np.array_equal(x, x[:1]); np.array_equal(x, v); np.array_equal(s, s)
        np.add(x, [1, 2, 3, 4]); np.add(i, i, dtype=np.int16); np.multiply.outer(v, x); np.subtract.outer(k, k)
        np.less(u, -1); np.equal(300, u); np.less(i.astype(np.int64), u.astype(np.uint64)); np.add(f, np.float64(1))
        np.greater(u.astype(np.uint64) + 2**62, k + 2**62); np.multiply(f, 2); np.add(i, 0.5); np.add(m, 1)
        np.matmul(m, m.T); np.matmul(t, v); np.floor(np.log10(10.0 ** (k * 5))); np.ceil(np.log2(2.0 ** (k + 27)))
        np.log10(1000 * w); np.arctan2(v, 0); np.arctan2(0, w); np.logaddexp(x, x); np.hypot(v, v)
        np.float32(2) * f; np.arange(4) + f; np.ones(3) @ x; np.float32(0) < x; divmod(np.arange(4), k + 1)
    """,
    "reductions": """
        np.sum(i); np.sum(u, 0); np.sum(m, -1, keepdims=True); np.sum(t, (0, 2)); np.sum(i, dtype=np.int8); np.sum(e)
        np.sum(h); np.sum(x, out=None, where=True); np.sum(a=x, axis=()); np.prod(i, 0); np.prod(x, 1)
        np.max(x); np.amax(i, 0, keepdims=True); np.min(odd); np.amin(m, 1); np.max(e, 0, initial=2); np.max(e, 1)
        np.argmax(x, keepdims=True); np.argmin(i, 1, keepdims=True); np.argmax(m, 0); np.argmin(odd); np.ptp(x, 0)
        np.any(i, 0); np.all(x); np.all(e); np.count_nonzero(m, 1); np.cumsum(i); np.cumsum(x, 1); np.cumprod(u, 0)
        np.cumprod(x); np.cumprod(e, 0); np.diff(x); np.diff(u, 2, 0); np.diff(m)
        np.add.reduce(i); np.multiply.reduce(x, 1); np.maximum.reduce(x, None); np.minimum.reduce(t, keepdims=True)
        np.logical_or.reduce(i); np.logical_and.reduce(m); np.logaddexp.reduce(x); np.add.accumulate(i)
        np.multiply.accumulate(x, 1); np.maximum.accumulate(v); np.minimum.accumulate(i, -1)
        np.bincount(k); np.bincount(k, w, 6); np.bincount(k[:0]); np.bincount(m[0])
    """,
    "statistics": """
        np.mean(i); np.mean(h, 0); np.mean(t, (1, 2), keepdims=True); np.mean(f, dtype=float); np.mean(e, 0)
        np.var(x); np.var(i, 1, ddof=1); np.std(f, 0, keepdims=True); np.std(t, -1, ddof=1); np.var(v, ddof=9); np.std(h)
        np.average(x, 1, w); np.average(i, weights=u); np.average(f, 0); np.average(f, -1, k); np.average(i, 0, abs(f))
        np.nansum(odd[:2]); np.nansum(i, 0); np.nanmean(odd[5:]); np.nanmean(x, 1)
        np.nanmax(odd[5:]); np.nanmin(odd[:, None], 1, keepdims=True); np.nanmax(i, 0); np.nanmin(x, 0)
        np.cov(x); np.cov(v); np.cov(v, w, bias=True); np.cov(x, y, False, ddof=0); np.cov(i); np.cov(f, rowvar=False)
        np.corrcoef(x); np.corrcoef(v, w); np.corrcoef(v)
        np.median(x); np.median(i, 0); np.median(t, (0, 2), keepdims=True); np.median(odd); np.median(f, 1)
        np.quantile(x, 0.3); np.quantile(f, 0.3, 1); np.quantile(t, [0.0, 0.45, 1.0], 1, keepdims=True)
        np.quantile(x, s); np.quantile(odd, 0.5); np.percentile(u, 40); np.percentile(f, [10, 90], 0)
    """,
    "shapes": """
        np.pad(x, (5, 1), "symmetric"); np.lib.stride_tricks.sliding_window_view(x, (2, n))
        np.lib.stride_tricks.sliding_window_view(t, 2, 1)
        np.shape(x); np.ndim(t); np.size(t); np.size(t, 1); np.reshape(x, (n, -1, 2)); np.reshape(x, -1); np.ravel(t.T)
        np.transpose(t); np.transpose(t, (1, -1, 0)); np.matrix_transpose(t); np.swapaxes(t, 0, -1)
        np.moveaxis(t, 0, -1); np.moveaxis(t, (0, 1), (2, 0)); np.expand_dims(x, (0, -1)); np.squeeze(x[None, :, None])
        np.squeeze(x[:1], 0); np.atleast_1d(s); np.atleast_2d(v); np.broadcast_to(v, (n, 4))
        np.broadcast_arrays(x[:, :1], v, s); np.concatenate([x, i]); np.concatenate((x, v), axis=None)
        np.concatenate([x, y], -1); np.append(v, s); np.append(x, [v], 0); np.stack([v, w, k], 1); np.vstack([x, v])
        np.hstack([v, s]); np.hstack([x, f]); np.column_stack([v, x.T]); np.split(x, 2, 1); np.split(v, [1, n])
        np.array_split(x, 3, -1); np.tile(v, (n, 2)); np.tile(x, 2); np.repeat(x, 2); np.repeat(x, n, 0)
        np.repeat(x, k, 1); np.repeat(v, [2]); np.flip(x); np.flip(t, 1); np.roll(x, n); np.roll(x, (1, -5), (0, 1))
        np.flipud(v); np.fliplr(t)
        np.roll(e, 1, 0); np.roll(x, 1, (0, 1)); np.pad(x, 1); np.pad(i, (1, n), constant_values=7)
        np.pad(x, [(0, 1), (2, 0)], "edge"); np.pad(v, 6, "reflect"); np.pad(v, (n, 5), "wrap")
    """,
    "indexing": """
        np.take(x, k); np.take(t, [[0, -1]], 1); np.take(x, n, 1); np.take(v, i, mode="wrap"); np.take(v, i, mode="clip")
        np.take_along_axis(x, np.argsort(y), 1); np.take_along_axis(x, k[None], 1); np.take_along_axis(x, k, None)
        np.take_along_axis(x[:1], u % 4, -1); np.flatnonzero(m); np.argwhere(m); np.unravel_index(k * 3, (n, 4))
        np.diagonal(t, 1, 2, 1); np.diagonal(x, -n); np.diag(x, 1); np.diag(v); np.diag(k, -2); np.trace(i); np.trace(t)
        np.triu(t, 1); np.tril(m, n - 4); np.tril(v); np.sort(x); np.sort(t, 1); np.sort(i, None); np.sort(odd); np.sort(e)
        np.argsort(x, 0); np.argsort(odd, kind="stable"); np.argsort(m, stable=True); np.searchsorted(np.sort(v), x)
        np.searchsorted(np.sort(odd), odd); np.searchsorted(np.sort(odd), odd, "right"); np.searchsorted(v[:0], s)
        np.searchsorted([0, 2, 2, 5], n - 1, side="right"); np.isin(i % 5, k); np.isin(odd, odd[:3], invert=True)
        np.unique(odd); np.unique(u % 3, True, True, True); np.unique(x); np.unique(k, return_counts=True)
    """,
    "products": """
        np.dot(x, v); np.dot(v, w); np.dot(f, 2.0); np.dot(x, t.mT); np.dot(t, a); np.dot(v, t.mT); np.dot(i, i.T)
        np.dot(m, m.T); np.inner(x, t); np.inner(s, x); np.vdot(x, f); np.outer(x, k); np.tensordot(t, x)
        np.tensordot(v, w, 0); np.tensordot(t, x.T, ([2, 1], [0, 1])); np.tensordot(x, y, (0, 0))
        np.einsum("ij,kj->ik", x, f); np.einsum("...j,j", t, v, optimize=True); np.einsum("ii", a); np.einsum("ij->", i)
        np.einsum("ij,kj", m, m); np.einsum("bij,jk,ik->b", t, a, y); np.einsum(",i", s, v)
        np.linalg.norm(t); np.linalg.norm(i, axis=0); np.linalg.norm(v, 1); np.linalg.norm(v, inf); np.linalg.norm(v, -inf)
        np.linalg.norm(x, 3, 1, True); np.linalg.norm(k, 0); np.linalg.norm(f, "fro"); np.linalg.norm(x, 1)
        np.linalg.norm(t, inf, (2, 0)); np.linalg.norm(x, -1); np.linalg.norm(v, 2)
    """,
    "systems": """
        np.linalg.cholesky(p); np.linalg.cholesky(p, upper=True); np.linalg.cholesky(p.astype("f4") * [[[1]], [[2]]])
        np.linalg.solve(a, v); np.linalg.solve(a, t.mT); np.linalg.solve(np.stack([a, p]), v); np.linalg.inv(a)
        np.linalg.solve(f[:, 1:], f); np.linalg.inv(i[:, 1:]); np.linalg.solve(a[:0, :0], v[:0])
        np.linalg.solve(a * (1 - np.eye(4)), x.T); F.solve_triangular(p, v); F.solve_triangular(p.T, t.mT, lower=True)
        F.solve_triangular(f[:, 1:], i); linalg.solve_triangular(p + a, x.T, "T", True); linalg.solve_triangular(p + a, v)
        linalg.cho_solve((p + a, True), v); linalg.cho_solve((p + a, False), x.T)
    """,
    "decompositions": """
        np.linalg.eigh(p); np.linalg.eigvalsh(a, "U"); np.linalg.svd(t, False); np.linalg.svd(f); np.linalg.svdvals(i)
        np.linalg.svd(x, compute_uv=False); np.linalg.qr(x); np.linalg.qr(f, "r"); np.linalg.det(a); np.linalg.slogdet(a)
        np.linalg.det(i[:, 1:]); np.linalg.pinv(x); np.linalg.pinv(f, rtol=None); np.linalg.pinv(a, hermitian=True)
        np.linalg.lstsq(x.T, v); np.linalg.lstsq(x, y, 0.5); np.linalg.lstsq(f, i, -1); np.linalg.norm(x, 2)
        np.linalg.norm(t, -2, (2, 0)); np.linalg.norm(f, "nuc", keepdims=True)
    """,
    "layers": """
        F.top_k(x, 2); F.top_k(u % 3, n, 0, largest=False); F.top_k(odd, 5); F.top_k(odd, 1, largest=False); F.top_k(v, 0)
        F.logsumexp(x * 900); F.logsumexp(f, 1, keepdims=True); F.logsumexp(i); F.logsumexp(e, 0); F.logsumexp(t, (0, 1))
        F.gelu(x); F.gelu(h); F.gelu(f, approximate=True); F.attention(t, x, y); F.attention(f, f, f, scale=2)
        F.attention(x, a, p, m | (k == 0)); F.attention(t, a, p, y); F.attention(x[1:], a, p, causal=True)
        F.attention(a, x, y, causal=True); F.attention(x, a, p, k[:3, None] > 0); F.attention(t[[0, 1, 1, 0]], t, t * 2)
        special.erf(f); special.expit(x); special.softmax(x); special.log_softmax(f, 1); special.logsumexp(x, 0)
    """,
    "special": """
        special.erfc(x); special.erfcx(abs(x) * 19 - 1); special.erfinv(np.tanh(x * 2)); special.erfcinv(w / 999); special.ndtr(f)
        special.ndtri(w / 2); special.log_ndtr(x * 9); special.gamma(x); special.rgamma(k); special.gammaln(w)
        special.loggamma(w); special.digamma(x); special.beta(w, abs(x)); special.betaln(w * 9, s); special.binom(w * 9, k)
        special.i0(x); special.i0e(x * 20); special.i1(x); special.i1e(x * 20); special.logit(w / 2); special.log_expit(x)
        special.xlogy(k, w); special.xlog1py(x, w); special.entr(w); special.rel_entr(w, s); special.kl_div(w, s)
        special.boxcox(w, x); special.huber(s, x); special.cbrt(x); special.exp2(x); special.exp10(x); special.expm1(x)
        special.exprel(x); special.log1p(w); np.i0(x); np.sinc(f); np.sinc(k); np.sinc(x)
    """,
    "methods": """
        x.std(); x.var(0, ddof=1); i.cumprod(1); i.trace(); x.clip(0, 1); x.clip(max=0); x.round(1); x.dot(v); x.copy()
        t.ravel(); t.flatten(); x[None].squeeze(0); t.swapaxes(0, 1); x.take(k); v.repeat(2); x.diagonal(); m.nonzero()
        np.sort(v).searchsorted(s); i.sum(dtype=np.int16); i.sum(0, float); x.argmax(1, keepdims=True)
        i.argsort(kind="stable"); f.mean(dtype=float); x.max(initial=9); x.astype(int, copy=True)
        i.sum(); u.prod(0); i.cumsum(); x.min(1); x.argmin(); m.any(0); m.all(); x.reshape(n * 4); x.reshape(2, -1)
        x.reshape((-1, 2)); t.transpose(); t.transpose(1, 0, 2); t.transpose((1, 0, 2))
    """,
}
CASES = {group: [call.strip() for call in text.strip().replace("\n", ";").split(";")] for group, text in CASES.items()}
