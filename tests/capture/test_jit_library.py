"""The functions that pir.jit defines in plain Python, against the functions themselves."""

import linecache
import math
import re
import statistics

import numpy as np
import pytest
import scipy.integrate
import scipy.interpolate
import scipy.ndimage
import scipy.signal
import scipy.spatial.distance
import scipy.special
import scipy.stats
from jit_support import agree, assert_same
from library_cases import CASES
from numpy_cases import ARRAYS, SCOPE
from support import ROOT, is_all_native

import pir
from pir.capture.library.table import DEFINITIONS
from pir.numpy.table import shown

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning", "ignore::DeprecationWarning")

GIVEN = ARRAYS | {"gaps": np.where(ARRAYS["x"] > 0.5, np.nan, ARRAYS["y"])}
NAMES = SCOPE | {name: getattr(scipy, name) for name in ("integrate", "interpolate", "ndimage", "signal", "stats")}
NAMES |= {"math": math, "statistics": statistics, "polynomial": np.polynomial.polynomial}
NAMES |= {"distance": scipy.spatial.distance, "clipped": np.vectorize(lambda x, high=1.0: min(x, high))}


def function_of(*calls):
    """A function that gives the list of these calls, each on its own line; and its arguments."""
    names = [name for name in GIVEN if re.search(rf"\b{name}\b", " ".join(calls))]
    text = f"def case({', '.join(names)}): return [\n" + "".join(f"    {call},\n" for call in calls) + "]\n"
    file, scope = f"case{hash(text)}.py", NAMES | {"__name__": "user"}
    linecache.cache[file] = len(text), None, text.splitlines(True), file
    exec(compile(text, file, "exec"), scope)
    return scope["case"], [GIVEN[name] for name in names]


@pytest.mark.parametrize("group", CASES)
def test_values_and_types(group):
    calls = CASES[group]
    function, arguments = function_of(*calls)
    for call, found, wanted in zip(
        calls, pir.jit(function, opt_level=0)(*arguments), function(*arguments), strict=True
    ):
        assert_same(found, wanted, call)


def test_in_native_code():
    function, arguments = function_of(
        "np.histogram(f, 5)",
        "np.interp(x, np.sort(v), w)",
        "np.convolve(k, k[:3])",
        "np.gradient(x, s)",
        "math.gamma(s) + math.gcd(n, 6)",
        "np.linalg.eigvals(a)",
        "linalg.eigh(p)",
        "linalg.lu_factor(np.kron(a, np.kron(p, a[:2, :2])))[1]",
        "i.T @ i",
    )
    assert is_all_native(agree(function, tuple(arguments), opt_level=2).executables[0])


@pytest.mark.parametrize(
    "call",
    [
        "np.interp(x, np.sort(v), v * v)",
        "np.convolve(v, x.ravel(), 'same') + np.correlate(x.ravel(), x.ravel())",
        "np.trapezoid(np.gradient(x, np.sort(v), axis=1, edge_order=2), v)",
        "np.histogram(y, 3, weights=x)[0] * np.cross(x[:, 0], v[:3])",
        "np.polyfit(v, x.T, 2)",
        "linalg.expm(np.outer(v, x[0])) @ np.linalg.matrix_power(x.T @ x / 9, 3)",
        "linalg.solve_banded((1, 1), x, v)",
        "special.gammainc(2.5, x * x) * math.lgamma(v[0]) * stats.norm.ppf(np.tanh(v) ** 2)",
    ],
)
def test_gradients(call):
    function, arguments = function_of(call)
    names = function.__code__.co_varnames[: len(arguments)]
    fixed = dict(zip(names, arguments, strict=True))

    def loss(x, v):
        return np.sin(function(*[x if name == "x" else v if name == "v" else fixed[name] for name in names])[0]).sum()

    x, v, rng = GIVEN["x"], GIVEN["v"], np.random.default_rng(0)
    slopes = pir.jit(lambda x, v: pir.grad(loss, ["x", "v"])(x, v), opt_level=0)(x, v)
    dx, dv = rng.normal(size=x.shape) * 1e-6, rng.normal(size=v.shape) * 1e-6
    change = (loss(x + dx, v + dv) - loss(x - dx, v - dv)) / 2
    np.testing.assert_allclose(np.vdot(slopes[0], dx) + np.vdot(slopes[1], dv), change, rtol=1e-5)


@pytest.mark.parametrize("dtype", [np.float64, np.float32, np.int16])
def test_a_histogram_puts_values_on_and_beside_its_edges_where_numpy_does(dtype):
    compiled = pir.jit(lambda x, bins: (np.histogram(x, bins), np.histogram(x, bins, (-3.3, 70.1))), threads=1)
    for bins in 1, 7, 10, 333:
        edges = np.linspace(-3.3, 70.1, bins + 1).astype(np.result_type(dtype, 1.0))
        x = np.concatenate([edges, np.nextafter(edges[1:], -9), np.nextafter(edges[:-1], 99)]).astype(dtype)
        np.testing.assert_equal(compiled(x, bins), compiled.__wrapped__(x, bins))


def test_a_search_in_tables_of_every_length():
    def search(table, x):
        return [
            np.searchsorted(table, wanted, side) for wanted in (x, x.T[::-1], x[0, 0]) for side in ("left", "right")
        ]

    rng, values = np.random.default_rng(0), [-np.inf, 0, 1, 2, np.nan]
    agree(search, *[(np.sort(rng.choice(values, n)), rng.choice(values, (3, n + 1))) for n in range(19)], opt_level=2)


def test_a_column_that_is_turned_fills_a_row():
    def fill(a, column, i):
        a[i, :] = column.T
        a[1:, 0] = column.T

    agree(fill, (np.zeros((3, 2)), np.array([[1.0], [2.0]]), 0))


def test_convolutions_of_every_pair_of_lengths():
    def both(a, v):
        return [f(a, v, mode) for f in (np.convolve, np.correlate) for mode in ("full", "same", "valid")]

    rng = np.random.default_rng(0)
    agree(both, *[(rng.normal(size=n), rng.normal(size=m)) for n in range(1, 6) for m in range(1, 6)])


def test_sums_and_roundings_are_exactly_pythons():
    def exact(x, digits):
        return math.fsum(x), [round(float(item), digits) for item in x]

    compiled, rng = pir.jit(exact, threads=1), np.random.default_rng(0)
    for digits in range(-3, 18):
        ties = (rng.integers(-999, 999, 50) + 0.5) / 10.0**digits
        for x in ties, rng.normal(size=50) * 10.0 ** rng.integers(-30, 30, 50), np.array([1e16, 1, 1e-16]):
            assert compiled(x, digits) == exact(x, digits)


POSITIVE = np.concatenate([np.geomspace(1e-300, 1e300, 301), np.linspace(0.01, 30, 700)])
SHARES = np.concatenate([np.geomspace(1e-300, 0.5, 300), np.linspace(0, 1, 401), 1 - np.geomspace(1e-16, 0.1, 99)])
EDGES = np.array([0.0, 1, -1, 2, -2, 0.5, np.inf, np.nan])


def test_special_functions_are_within_a_few_ulps_of_scipys():
    """The bound has room for SciPy's own error."""

    def found(x, p, edges):
        bounded, s = np.minimum(x, 700), scipy.special
        results = [s.digamma(x), s.gamma(x), s.erfcx(x), s.i0(bounded), s.i1(-bounded), s.i0e(x), s.i1e(x)]
        results += [s.erfinv(p), s.erfcinv(p), s.ndtri(p), s.logit(p), s.log_ndtr(-x), s.exprel(-x), s.beta(p + 1, 3)]
        of_edges = s.digamma, s.erfinv, s.erfcinv, s.ndtri, s.logit, s.entr, s.erfcx, s.log_ndtr, s.exprel, s.rgamma
        return results + [f(edges) for f in of_edges] + [f(edges, edges[:, None]) for f in (s.xlogy, s.xlog1py)]

    arguments = POSITIVE, SHARES, EDGES
    for number, pair in enumerate(zip(pir.jit(found)(*arguments), found(*arguments), strict=True)):
        np.testing.assert_allclose(*pair, rtol=16 * 2.0**-52, atol=1e-307, err_msg=f"result {number}")


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        ("np.histogram(odd)", ValueError, "must be finite"),
        ("np.histogram(x, 'auto')", TypeError, "integer or the edges"),
        ("np.cross(x[:, :2], y[:, :2])", ValueError, "3 elements"),
        ("np.interp(s, v, w[:2])", ValueError, "one length"),
        ("np.delete(v, int(n) + 1)", IndexError, "out of bounds"),
        ("np.polyfit(v, w, 1, full=True)", pir.PirError, "cannot call polyfit with these arguments"),
        ("math.lgamma(-n)", ValueError, "domain"),
        ("math.factorial(n * 7)", pir.PirError, "64 bits"),
        ("linalg.solve(a * 0, v)", np.linalg.LinAlgError, "singular"),
        ("np.linalg.eig(a + 1j)", pir.PirError, "only real matrices"),
    ],
)
def test_errors_are_at_the_users_line(call, error, message):
    function, arguments = function_of(call)
    with pytest.raises(error, match=message) as caught:
        pir.jit(function, opt_level=0)(*arguments)
    assert (caught.value.place.file, caught.value.place.line) == (function.__code__.co_filename, 2)


def test_the_page_lists_every_definition():
    page = (ROOT / "docs" / "numpy.md").read_text(encoding="utf-8")
    listed = set()
    for form, names in re.findall(r"(?m)^\|[^|]*\| `([\w.]*\*[\w.]*)` \|(.*)\|$", page):
        listed |= {form.replace("*", name) for name in re.findall(r"`([\w.]+)", names)}
    homes = [home for home in DEFINITIONS if home.startswith(("numpy", "scipy", "math", "statistics"))]
    defined = {shown(f"{home}.{name}").replace("np.ndarray.", "x.") for home in homes for name in DEFINITIONS[home]}
    assert sorted(name for name in defined - listed if not name.endswith(".at")) == []
