"""A call on whole arrays for each function that docs/numpy.md lists. Most follow from the function's family."""

from __future__ import annotations

import functools
import re
from pathlib import Path
from typing import Any

import numpy as np
import scipy

import pir

HOMES = {"np": np, "scipy": scipy, "pir": pir}


def arrays(side: int, dtype: str) -> dict[str, Any]:
    """What the calls' names stand for. A matrix has `side` rows and columns, and a vector as many elements as that."""
    rng, count = np.random.default_rng(0), side * side
    # NumPy leaves the order of ties open, and the vectors of close eigenvalues are ill-conditioned: these have neither.
    x = rng.permutation(np.linspace(0.05, 0.95, count)).reshape(side, side)
    y = rng.uniform(0.05, 0.95, (side, side))
    basis = np.linalg.qr(rng.normal(size=(side, side))).Q
    floats = {
        "x": x,
        "y": y,
        "v": x.ravel().copy(),
        "w": y.ravel().copy(),
        "above_one": 1 / y.ravel(),
        "near_one": rng.uniform(0.999, 1.001, count),
        "holes": np.where(y < 0.1, np.nan, x),
        "rising": np.linspace(0, 1, count),
        "row": np.sort(x[0]),
        "few": x[1, :8].copy(),
        "small": y[:3, :3].copy(),
        "triples": rng.normal(size=(count // 3, 3)),
        "lone": x[None],
        "cube": rng.normal(size=(4, side // 2, side // 2)),
        "definite": basis * np.linspace(0.8, 1.2, side) @ basis.T,
        "bands": rng.normal(size=(3, count)) + [[0], [9], [0]],
    }
    others = {"i": rng.integers(1, count, count), "j": rng.integers(0, 4, count), "k": rng.permutation(side)}
    others |= {"m": x.ravel() < 0.5, "z": (x + 1j * y).astype(np.result_type(dtype, 1j)), "n": count, "side": side}
    return {name: array.astype(dtype) for name, array in floats.items()} | others


ALIKE = {
    "np.*(x)": """amax amin array asanyarray asarray asarray_chkfinite asfortranarray atleast_1d atleast_2d
        atleast_3d copy corrcoef cov diag diagonal empty_like fix flip fliplr flipud gradient i0 iscomplex iscomplexobj
        isneginf isposinf isreal isrealobj iterable matrix_transpose ndim ones_like ravel result_type rot90 shape sinc
        size trace transpose tril triu zeros_like diag_indices_from tril_indices_from triu_indices_from""",
    "np.*(v); np.*(x, axis=0); np.*(x, axis=1)": """argmax argmin argsort average cumsum diff max mean median min ptp
        sort std sum trapezoid trapz unwrap var""",
    "np.*(near_one); np.*(near_one.reshape(side, -1), axis=0)": "cumprod prod nancumprod nanprod",
    "np.*(holes); np.*(holes, axis=0)": """nanargmax nanargmin nancumsum nanmax nanmean nanmedian nanmin nanstd nansum
        nanvar""",
    "np.*(v)": "cumulative_sum ediff1d histogram histogram_bin_edges polyder polyint trim_zeros",
    "np.*(m)": "all any argwhere count_nonzero flatnonzero nonzero",
    "np.*(z)": "angle imag real real_if_close",
    "np.*(x, y)": "allclose append array_equal inner isclose vdot vecdot",
    "np.*(v, w)": "histogram2d polyadd polysub",
    "np.*(i, i[::-1] // 2)": "in1d intersect1d isin setdiff1d setxor1d union1d",
    "np.*([x, y])": "block column_stack concatenate dstack hstack row_stack stack vstack",
    "np.*(x, 2)": "array_split around hsplit pad repeat roll round split tile vsplit",
    "np.*(v, few)": "convolve correlate polymul",
    "np.*(row, row)": "kron linalg.outer meshgrid outer",
    "np.*(n)": "arange bartlett blackman empty hamming hanning ones zeros",
    "np.*(side)": "diag_indices eye identity tri tril_indices triu_indices",
    "np.*(1, 2, n)": "geomspace linspace logspace",
    "np.*(v, 0.3); np.*(x, [0.25, 0.75], axis=1)": "nanpercentile nanquantile percentile quantile",
    "np.*(x, 0, 1)": "moveaxis swapaxes",
    "np.linalg.*(definite)": """cholesky cond det eig eigh eigvals eigvalsh inv matrix_norm matrix_rank norm pinv qr
        slogdet svd svdvals""",
    "np.linalg.*(definite, y)": "lstsq matmul solve vecdot",
    "scipy.linalg.*(definite)": """cho_factor cholesky det eigh eigvalsh inv lu lu_factor norm null_space orth
        pinv qr svd svdvals""",
    "scipy.linalg.*(definite, y)": "block_diag lstsq solve solve_triangular",
    "np.sort(abs(scipy.linalg.*(definite)[0]))": "eig",
    "np.sort(abs(scipy.linalg.*(definite)))": "eigvals",
    "scipy.linalg.*(row)": "circulant hankel toeplitz",
    "scipy.special.*(x, axis=1)": "log_softmax logsumexp softmax",
    "scipy.integrate.*(v)": "cumulative_trapezoid simpson trapezoid",
    "scipy.ndimage.*(x, small)": "convolve correlate",
    "scipy.ndimage.*(x, few)": "convolve1d correlate1d",
    "scipy.ndimage.*(x, 3)": "gaussian_filter gaussian_filter1d uniform_filter uniform_filter1d",
    "scipy.ndimage.*(x)": "laplace sobel",
    "scipy.signal.*(v, few)": "convolve correlate fftconvolve",
    "scipy.signal.*(x, small)": "convolve2d correlate2d",
    "scipy.stats.*(v)": "entropy rankdata zscore",
    "scipy.stats.norm.*(v)": "cdf logcdf logpdf pdf ppf sf",
    "scipy.stats.binom.*(j, 5, v)": "logpmf pmf",
    "scipy.stats.poisson.*(j, v)": "logpmf pmf",
}
"""Calls with a `*`, and the names that take its place."""

OTHERS = """
    np.matmul(x, y); np.matmul(row, x); np.matmul(x, row); np.matmul(x.T, x); np.matmul(x[:8], y); np.dot(x, y); np.dot(v, w)
    np.matvec(x, row); np.tensordot(x, y); np.einsum("ij,jk", x, y); np.einsum("ij,ij->i", x, y)
    np.cross(triples, triples[::-1]); np.linalg.cross(triples, triples[::-1]); np.linalg.multi_dot([x, y, row])
    np.linalg.matrix_power(x / side, 5); np.power(v, w); np.power(v, 2); np.arccosh(above_one); np.ldexp(v, j)
    np.left_shift(i, j); np.right_shift(i, j); np.astype(v, np.int32); np.full(n, 2.0); np.full_like(x, 2)
    np.ascontiguousarray(x.T); np.clip(v, 0.2, 0.8); np.nan_to_num(holes); np.where(m, v, w); np.bincount(i)
    np.broadcast_arrays(x, row); np.broadcast_to(row, (side, side)); np.expand_dims(x, 0); np.squeeze(lone, 0)
    np.reshape(v, (side, -1)); np.resize(row, n); np.rollaxis(cube, 2); np.dsplit(cube, 2); np.diagflat(row)
    np.searchsorted(rising, v); np.digitize(v, row); np.interp(v, row, row); np.unique(i); np.unique(v, return_inverse=True)
    np.take(v, i); np.take(x, k, 0); np.take_along_axis(v, i, 0); np.unravel_index(i, (side, side))
    np.ravel_multi_index((j, j), (4, 4)); np.indices((side, side)); np.ix_(k, k); np.delete(v, 3); np.insert(v, 3, 1)
    np.mgrid[:side, :side]; np.ogrid[:side, :side]; np.r_[v, w]; np.c_[v, w]; np.kaiser(n, 3.0); np.histogramdd(triples, (9, 9, 9))
    np.fromfunction(lambda r, c: r * c, (side, side)); np.fromiter((a * a for a in v), float); np.ndarray(n).shape
    sum(x[index] for index in np.ndindex(x.shape)); sum(r * a for (r, c), a in np.ndenumerate(x))
    np.apply_along_axis(np.sum, 1, x); np.vectorize(lambda a: a * a)(v); np.select([m, ~m], [v, w])
    np.piecewise(v, [m], [np.exp, 0]); np.choose(j, [v, w, v, w]); np.compress(m, v); np.extract(m, v)
    np.partition(v, n // 2)[n // 2]; v[np.argpartition(v, n // 2)[n // 2]]; np.lexsort((v, j))
    np.put(v, i, 1); np.putmask(v, m, 1); np.place(v, m, 1); np.put_along_axis(v, i, 1, 0); np.fill_diagonal(x, 1)
    np.copyto(v, w); np.polyval(few, v); np.polyfit(v, w, 2); np.vander(v, 4); np.sort(abs(np.roots(few)))
    np.polynomial.polynomial.polyval(v, few); np.polynomial.polynomial.polyfit(v, w, 2)
    x.flatten(); x.fill(1); x.item(0); x.tolist(); v.compress(m)
    (own := v.copy(), own.sort())[0]; (own := v.copy(), own.partition(9))[0][9]
    v[v.argpartition(9)[9]]; scipy.linalg.cho_solve((definite, True), y); scipy.linalg.expm(x / side)
    scipy.linalg.lu_solve((definite, np.arange(side, dtype=np.int32)), y); scipy.linalg.solve_banded((1, 1), bands, v)
    scipy.special.comb(j + 9, j); scipy.special.factorial(j); pir.functions.attention(x, y, y); pir.functions.gelu(v)
    pir.functions.logsumexp(x, 1); pir.functions.solve_triangular(definite, y); pir.functions.top_k(v, 40)
    np.lib.stride_tricks.sliding_window_view(v, 4); np.poly(few); x.view(); scipy.signal.lfilter(few, [1, 0.5], v)
    scipy.spatial.distance.cdist(triples[:side], triples[:side]); scipy.spatial.distance.pdist(triples[:side])
    scipy.interpolate.interp1d(rising, v)(w); scipy.stats.multivariate_normal.pdf(triples, few[:3], np.eye(3))
    scipy.stats.multivariate_normal.logpdf(triples, few[:3], np.eye(3))
    scipy.spatial.distance.euclidean(v, w); scipy.spatial.distance.squareform(v[: side * (side - 1) // 2])
"""
_UNLIKE_METHODS = ("argpartition", "partition", "sort")
"""Their calls do not follow from those of the functions."""


def listed() -> list[str]:
    """The functions of arrays that the page's tables have, as in `np.sin` and `x.sum`."""
    page = (Path(__file__).parent.parent / "docs" / "numpy.md").read_text(encoding="utf-8")
    rows = re.findall(r"(?m)^\|[^|]*\| `([\w.]*\*[\w.]*)` \|(.*)\|$", page)
    names = [form.replace("*", name) for form, cell in rows for name in re.findall(r"`([\w.]+)", cell)]
    return [name for name in dict.fromkeys(names) if name.partition(".")[0] in ("x", *HOMES)]


def function_named(name: str) -> Any:
    """None if the installed release lacks it."""
    home, *path = name.split(".")
    return functools.reduce(lambda owner, part: getattr(owner, part, None), path, HOMES.get(home, np.ndarray))


@functools.cache
def _written() -> list[str]:
    texts = [form.replace("*", name) for form, names in ALIKE.items() for name in names.split()]
    return [call.strip() for text in (*texts, OTHERS) for call in re.split(r"[;\n]", text) if call.strip()]


def _operands(ufunc: np.ufunc) -> list[str]:
    takes_floats = any(set(loop.partition("-")[0]) <= set("fd") for loop in ufunc.types)
    return ["v", "w", "near_one"][: ufunc.nin] if takes_floats else ["i", "j"][: ufunc.nin]


def calls_of(name: str) -> list[str]:
    """Empty if there is none."""
    (owner, _, last), function = name.rpartition("."), function_named(name)
    pattern = rf"(?<![\w.]){re.escape(name)}[(\[]" if owner != "x" else rf"(?<![\w.])(?!np\.)\w+(\.copy\(\))?\.{last}\("
    own = [call for call in _written() if re.match(pattern, call)]
    if own:
        return own
    if owner == "x":
        plain = calls_of("np.conjugate" if last == "conj" else f"np.{last}") if last not in _UNLIKE_METHODS else []
        if methods := [re.sub(r"np\.\w+\((\w+)(, )?", rf"\1.{last}(", call, count=1) for call in plain[:1]]:
            return methods
    elif isinstance(function, np.ufunc):
        return [f"{name}({', '.join(_operands(function))})"]
    elif isinstance(ufunc := function_named(owner), np.ufunc):
        x = "m" if "logical" in owner else "near_one" if _operands(ufunc)[0] == "v" else "j"
        arguments = {"outer": f"{x}[:side], {x}[:side]", "at": f"{x}, i, {x}[0]", "reduceat": f"{x}, np.sort(k)"}
        return [f"{name}({arguments.get(last, x)})"]
    elif owner.endswith(".fft"):
        is_complex = not re.match(r"rfft|ihfft|i?fftshift", last)
        return [f"{name}({'n' if last.endswith('freq') else 'z' if is_complex else 'x'})"]
    return [call for call in _written() if re.search(pattern, call)][:1]
