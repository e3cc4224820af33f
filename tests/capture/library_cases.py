"""Calls of the functions that pir.jit defines in plain Python. The names are those of `numpy_cases.ARRAYS`."""

CASES = {
    "products": """
        np.kron(x, v); np.kron(k, [[1], [2]]); np.cross(x.T, y[:, 0]); np.cross(x, i, axis=0)
        np.linalg.cross(x.T, y.T); np.vecdot(x, v); np.linalg.vecdot(i, i, axis=0); np.linalg.matmul(x, v)
        np.linalg.outer(v, k); np.linalg.multi_dot([x, a, p, v]); np.linalg.multi_dot((x, a, y.T))
        np.linalg.matrix_power(a, 5); np.linalg.matrix_power(a, -2); np.linalg.matrix_power(i[:, 1:], int(n) - 3)
        np.linalg.matrix_power(p, int(n) * 2)
    """,
    "signals": """
        np.interp(x, np.sort(v), w); np.interp(s, [0, 1, 2], k[:3]); np.interp(odd, k[1:3], v[:2], -1, 9)
        np.interp(x * 9, v, w, period=3); np.interp(k, [0, 2, 2, 3], [1, inf, 2, 2]); np.interp(odd, [1], [s])
        np.convolve(v, x.ravel()); np.convolve(x.ravel(), v, "same"); np.convolve(k, k[:3], "valid")
        np.convolve(f[0], f[1, :1]); np.correlate(v, w); np.correlate(v, x.ravel(), "same"); np.correlate(v, w[:3], "full")
        np.correlate(x.ravel(), v, "same"); np.diff(x, prepend=0); np.diff(k, 2, append=k[:2]); np.ediff1d(x, 1, v)
        np.gradient(v); np.gradient(f, 0.5); np.gradient(i, s, v, edge_order=2); np.gradient(t, w, axis=-1)
        np.trapezoid(x); np.trapezoid(x, y, axis=0); np.trapezoid(f, dx=0.1); integrate.trapezoid(k, v)
        integrate.cumulative_trapezoid(x, v, initial=0); np.unwrap(x * 9); np.unwrap(f * 9, axis=0, period=2.0)
        integrate.simpson(x, np.sort(v)); integrate.simpson(x, dx=s, axis=0); interpolate.interp1d(k[:3], v[:3])(w)
        interpolate.interp1d(v, x, fill_value="extrapolate")(s); interpolate.interp1d(v, w, bounds_error=False)(x)
        np.hanning(n + 2); np.hamming(n - 2); np.blackman(n); np.bartlett(n * 2); np.kaiser(n + 4, s)
    """,
    "histograms": """
        np.histogram(x); np.histogram(f, int(n)); np.histogram(i, 7, (-50, 50), True); np.histogram(u, weights=f)
        np.histogram(odd, 4, (-2, 1)); np.histogram(x, np.sort(v)); np.histogram(k, [0, 2, 3], weights=k)
        np.histogram(e); np.histogram(k * 0, 3); np.histogram_bin_edges(f, 5, (0, 1)); np.histogram2d(v, w, 3)
        np.histogram2d(v, k, [2, np.arange(4)], density=True, weights=w); np.histogramdd(x.T, (2, 1, 2))
        np.digitize(x, np.sort(v)); np.digitize(k, [3, 2, 0], True); np.digitize(s, [0, 1])
    """,
    "grids": """
        np.mgrid[0 : len(x), 1:3]; np.mgrid[0:s:3j, :2]; np.mgrid[s:3]; np.ogrid[: len(v), -1:1:0.5]; np.mgrid[:s:5j]
        np.r_[v, 1, len(v) : 6]; np.r_[f[0], 0.5]; np.r_[0:s:3j, [1, 2]]; np.c_[v, k]; np.c_[x, x[:, 0]]
        np.indices(x.shape); np.indices(x.shape, float, True); np.fromfunction(lambda r, c: r * c * s, x.shape)
        x[np.ix_(m[:, 0], k)]; np.meshgrid(v, k[:2], sparse=True); [t[j] for j in np.ndindex(t.shape)]
        sum(r * z for (r, c), z in np.ndenumerate(x)); np.triu_indices(len(v), 1); np.tril_indices(len(v), m=2)
        np.triu_indices_from(x); np.tril_indices_from(x, -1); np.diag_indices(len(v)); np.diag_indices_from(a)
        np.ravel_multi_index((k, k), a.shape); np.ravel_multi_index((k, 7), (2, 3), "clip", "F")
        np.linspace(0, s, 5, retstep=True); np.linspace(v, w, 3, axis=1); np.logspace(0, s, n); np.geomspace(s, 9, 4)
        np.geomspace(-w, -1, 3, False); np.fromiter((z * z for z in v), float); np.fromiter(k, np.int8, 2)
    """,
    "layouts": """
        np.block([[a, x.T], [x, np.eye(3)]]); np.block([v, s, 1]); np.atleast_1d(s, v); np.atleast_2d(s, v)
        np.atleast_3d(v); np.dstack([x, f]); np.hsplit(x, 2); np.vsplit(x, [1]); np.dsplit(t, 2); np.rollaxis(t, 2)
        np.rot90(x); np.rot90(t, int(n), (2, 0)); np.rot90(x, 2); np.resize(v, (3, 3)); np.diagflat(x[:2, :2], 1)
        np.delete(x, 1, 0); np.delete(x, k, 1); np.delete(x, -int(n)); np.delete(v, v > 0); np.delete(x, slice(1, 3), 1)
        np.delete(v, []); np.insert(v, 1, s); np.insert(x, -1, 5, 1); np.insert(x, 0, v, 0); np.insert(v, k, w)
        np.insert(x, [1], y, 1); np.insert(k, 4, v); np.trim_zeros(k * (k - 2)); np.pad(x, 1, constant_values=(1, s))
        np.pad(v, (0, n), constant_values=s); np.zeros(x.shape, order="F"); np.ones(x.shape, int, "F")
        x.copy("F"); np.array(x, copy=None, ndmin=3); np.array(x, order="F")
        x.astype(float, copy=False); i.astype(float, copy=False); np.ascontiguousarray(i, dtype=float)
        np.asfortranarray(x); np.asarray_chkfinite(x); x.ravel("F"); t.flatten(order="F"); t.reshape(4, -1, order="F")
        np.reshape(x, (2, 6), "F"); np.result_type(f, 1, float(s)) == "f4"; np.iterable(v); np.iterable(float(s))
    """,
    "selection": """
        np.select([x > 1, x > 0], [f, 2], -1); np.select([m], [i]); np.piecewise(x, [x < 0, x > 1], [np.sin, 3, abs])
        np.choose(k, [v, w, 1, s]); np.choose(k, x, mode="clip"); np.compress(m[0], x, 1); x.compress([0, 1], 0)
        np.extract(m, x); np.partition(x, 1)[:, 1]; np.argpartition(v, -1)[-1]; np.lexsort((v, k)); np.lexsort(u % 2)
        np.searchsorted(v, x, sorter=v.argsort()); np.unique(u % 2, True, True, True, 1); np.unique(k, axis=0)
        np.isin(k, i, True, True); np.union1d(k, v); np.setdiff1d(k, [0]); np.setxor1d(k, k + 1)
        np.intersect1d(k, k + 1, return_indices=True)
    """,
    "mapping": """
        np.apply_along_axis(np.sum, 0, x); np.apply_along_axis(lambda r, c: np.outer(r, c), 1, t, v)
        np.apply_along_axis(np.sort, 0, v); np.vectorize(lambda p, q: p if p > q else 0)(x, v)
        np.vectorize(math.erf, [float])(i); np.vectorize(divmod)(k, 2); clipped(x, high=s); clipped(s)
    """,
    "summaries": """
        np.nanvar(gaps); np.nanstd(gaps, 0, ddof=1); np.nanstd(i, 1, keepdims=True); np.nanprod(gaps, 1)
        np.nancumsum(gaps); np.nancumprod(gaps, 0); np.nanargmax(gaps); np.nanargmin(gaps, 1); np.nanmedian(gaps, 0)
        np.nanmedian(odd); np.nanquantile(gaps, [0.1, 0.9], 1); np.nanpercentile(gaps, 30, keepdims=True)
        statistics.mean(v); statistics.mean([int(n), 5]); statistics.mean(k.tolist()); statistics.fmean(k)
        statistics.variance(v.tolist()); statistics.pvariance([int(n), 5]); statistics.stdev(v.tolist())
        statistics.pstdev([float(s), 2]); statistics.geometric_mean(w); statistics.median(v)
    """,
    "polynomials": """
        np.polyval(v, x); np.polyval([1, 0, s], 2); polynomial.polyval(x, v); np.vander(v); np.vander(k, 3, True)
        np.polyfit(v, w, 2); np.polyfit(v, x.T, 1, w=w); polynomial.polyfit(v, w, 1); np.polyder(v, 2); np.polyint(k)
        np.polyadd(v, [1, 2]); np.polysub(s, k); np.polymul(k[1:], v); np.roots(v); np.roots([0, 1, -3 * s, s, 0])
    """,
    "elements": """
        np.gcd(i, 12); np.gcd(n, 6); np.lcm(k, k - 6); np.signbit(-x); np.isposinf(odd); np.isneginf(odd); np.fix(x * 3)
        np.modf(odd * 1.3); np.ldexp(x, k); np.frexp(odd); np.frexp(x * 1e-310); np.frexp(x * 1e307)
        np.frexp(f); np.frexp(s); np.ldexp(s, -1074); np.fmax.reduce(odd); np.fmin.reduce(f * np.nan, 1); np.fmin.reduce(odd); np.spacing(x); np.logaddexp2(x, v)
        np.real_if_close(x + 0j); np.array_equal(odd, odd, True)
    """,
    "scalars": """
        math.erf(s); math.erfc(n); math.lgamma(-s); math.gamma(n + 2); math.cbrt(s); math.exp2(s); math.degrees(s)
        math.radians(s); math.fmod(-n, s); math.remainder(n, 2); math.remainder(-n, s); math.modf(-s * 3); math.frexp(s)
        math.ldexp(s, 4); math.hypot(s, 2, n); math.dist(v, w); math.isclose(s, 0.7 + 1e-12); math.fsum(x.ravel())
        math.fsum([s, 1e100, -1e100]); math.gcd(n * 4, -18, 9); math.lcm(n, 4); math.isqrt(int(n) ** 38 - 1)
        math.factorial(n * 6); math.perm(n + 3, 2); math.comb(n * 22, 33); math.comb(n, 5); special.comb(k * 9, k)
        round(float(s), 3); round(int(n) * 5, -1); round(v[0], 2); special.comb(n, 2, exact=True); special.factorial(k); special.factorial(int(n), True)
    """,
    "accumulations": """
        np.bitwise_or.reduce(i); np.gcd.reduce(k * 6); np.subtract.reduce(x, 1); np.logical_xor.reduce(k); np.hypot.reduce(e)
        np.logical_or.accumulate(m, 1); np.logaddexp.accumulate(v); np.add.reduceat(i, k, 1); np.maximum.reduceat(v, [0, 2])
        np.cumulative_sum(x, axis=1, include_initial=True); np.poly(v); np.poly(a); np.poly(v + 1j)
        np.squeeze(t[:1, :, :1]); x.squeeze(); v[:1].squeeze(); x * special.bernoulli(3)
        np.asarray(x, order="C"); np.asarray(i, copy=True)
    """,
    "distributions": """
        special.gammainc(w, abs(x) * 3); special.gammaincc(k * 90, k[:, None] * 100); special.betainc(w, 30, abs(x))
        stats.norm.pdf(x, s, w); stats.norm.logpdf(s); stats.norm.cdf(f, scale=v); stats.norm.logcdf(x * 30)
        stats.norm.sf(s, 1); stats.norm.ppf(abs(x), 1, 2); stats.poisson.pmf(k - 1, s); stats.poisson.logpmf(n, w)
        stats.binom.pmf(k, 2, s); stats.binom.logpmf(n, 9, w); stats.zscore(x); stats.entropy(w); stats.entropy(w, k, 2)
        stats.rankdata(k); stats.multivariate_normal.pdf(x, v, p); stats.multivariate_normal.logpdf(w, v, w)
        stats.multivariate_normal.logpdf(s, 1, s, True); np.size([v, w], 0)
    """,
    "distances": """
        distance.cdist(x, a); distance.cdist(x, f, "cosine"); distance.cdist(x, y, "minkowski", p=3); distance.pdist(a)
        distance.pdist(i, "cityblock"); distance.pdist(x, "correlation"); distance.pdist(m, "hamming")
        distance.squareform(distance.pdist(x, "chebyshev")); distance.squareform(p * (1 - np.eye(4))); distance.euclidean(v, w)
    """,
    "filters": """
        signal.convolve(v, k, "same"); signal.convolve(x[:2, :2], a, "valid"); signal.correlate(x, y[:2], "same")
        signal.fftconvolve(x, a); signal.fftconvolve(v, w[:2], "same"); signal.convolve2d(a, x, "same", "symm")
        signal.correlate2d(a, x[:2], "same", "wrap"); signal.convolve2d(k[None], [[1], [2]], fillvalue=3)
        signal.lfilter(w, [2, s, 0.1], x); signal.lfilter([1, 1], 1, v); ndimage.convolve(a, x[:2], mode="wrap")
        ndimage.correlate(f, x[:2, 1:]); ndimage.convolve(u % 2, np.ones((3, 3)), mode="constant")
        ndimage.convolve1d(x, v, mode="mirror"); ndimage.gaussian_filter(x, s); ndimage.uniform_filter(x, (2, 3))
        ndimage.laplace(x, mode="nearest"); ndimage.sobel(x, 0)
    """,
    "linalg": """
        np.linalg.matrix_rank(x); np.linalg.matrix_rank(t, 1.0); np.linalg.cond(a); np.linalg.cond(a, 1)
        np.linalg.matrix_norm(t, ord=2); np.linalg.eigvals(a); np.linalg.eig(a); np.linalg.eig(p); linalg.eigvals(p)
        linalg.eig(a); linalg.solve(a, v); linalg.solve(p, x.T, assume_a="pos"); linalg.solve(a, v, assume_a="sym")
        linalg.inv(a); linalg.det(a); linalg.norm(v); linalg.norm(x); linalg.norm(x, 1); linalg.cholesky(p)
        linalg.cho_solve(linalg.cho_factor(p), v); linalg.lu_factor(a); linalg.lu_solve(linalg.lu_factor(a), v)
        linalg.lu_solve(linalg.lu_factor(a), x.T, 1); linalg.lu(a); linalg.eigh(p); linalg.eigh(a, p)
        linalg.eigvalsh(p, subset_by_index=(1, 2)); linalg.svd(x, False); linalg.svdvals(x); linalg.qr(x.T)
        linalg.qr(x.T, mode="economic"); linalg.pinv(x); linalg.lstsq(x.T, v); abs(linalg.null_space(x))
        linalg.orth(x.T); linalg.expm(a); linalg.expm(t[:, :, 1:] * 6); linalg.solve_banded((1, 1), x, v)
        linalg.solve_banded((2, 1), a, x.T); linalg.block_diag(x, s, k); linalg.toeplitz(v, k[:3]); linalg.hankel(v)
        linalg.circulant(v)
    """,
}
CASES = {group: [call.strip() for call in text.strip().replace("\n", ";").split(";")] for group, text in CASES.items()}
