"""Values and two derivatives at zeros, ties and extremes, against closed forms, from NumPy, ONNX and Paddle."""

import numpy as np
import pytest
from differences import two_derivatives
from paddle_support import Export, tensor
from scipy.special import expit, softmax
from support import assert_matches, run

import pir
from pir.compose import activations, floats, linalg

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
INF = np.inf
LINE = np.array([-700, -40, -3, -1, -1e-9, -0.0, 0, 1e-9, 1, 3, 40, 700])
X, Y = (x.ravel() for x in np.meshgrid(LINE, LINE))
CLOSE = {"rtol": 1e-12, "atol": 1e-15}


def built(function, **feed):
    b = pir.Builder()
    return b.build(function(*(b.input(name, x.dtype, x.shape) for name, x in feed.items())))


def of_numpy(function, level=0, **feed):
    return two_derivatives(built(function, **feed), feed, level)


def of_paddle(folder, name, *operands, **attributes):
    e = Export()
    ids = [e.input(f"x{i}", x) for i, x in enumerate(operands)]
    e.fetch(*e.op(name, *ids, gives=[tensor([], "float64")], **attributes))
    return two_derivatives(pir.load(e.save(folder)), e.feeds)


def of_onnx(name, x, **attributes):
    pytest.importorskip("onnx")
    from onnx_support import imported, single

    proto, feed = single(name, [x], opset=17, **attributes)
    return two_derivatives(imported(proto), feed)


def test_logaddexp(level):
    curvature = expit(X - Y) * expit(Y - X)
    expected = [np.logaddexp(X, Y), expit(X - Y), expit(Y - X), curvature, -curvature]
    assert_matches(of_numpy(np.logaddexp, level, x=X, y=Y), expected, **CLOSE)


def test_logaddexp_of_infinities(level):
    x, y = np.array([[-INF, INF, -INF, 2, INF], [-INF, INF, 2, -INF, 2]])
    slope = np.array([0.5, 0.5, 0, 1, 1])
    expected = [np.logaddexp(x, y), slope, 1 - slope, 0 * slope, 0 * slope]
    assert_matches(of_numpy(np.logaddexp, level, x=x, y=y), expected, **CLOSE)


def test_angles_and_radii_on_the_axes_and_at_the_origin(level, tmp_path):
    r = np.where(np.hypot(X, Y) == 0, INF, np.hypot(X, Y))
    s, c = X / r, Y / r
    radii = [np.hypot(X, Y), s, c, c * c / r, -s * c / r]
    assert_matches(of_numpy(np.hypot, level, x=X, y=Y), radii, rtol=1e-12, atol=1e-14)
    angles = [np.arctan2(X, Y), c, -s, -2 * s * c, s * s - c * c]
    for found in of_numpy(np.arctan2, level, x=X, y=Y), of_paddle(tmp_path, "atan2", X, Y):
        scale = np.where(r == INF, 1, r)
        assert_matches([x * scale**n for x, n in zip(found, (0, 1, 1, 2, 2), strict=True)], angles, **CLOSE)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_whole_results_are_exact(dtype, level):
    n = np.arange(1, 11, dtype=dtype)
    feed = {"cubes": n**3, "twos": 2**n, "tens": (10 ** np.arange(1, 11)).astype(dtype), "n": n}

    def roots(cubes, twos, tens, n):
        return np.stack(
            [np.cbrt(cubes), -np.cbrt(-cubes), np.log2(twos), np.log10(tens), np.hypot(20 * n, 21 * n) / 29]
        )

    assert_matches(run(built(roots, **feed), feed, level), [np.tile(n, (5, 1))], rtol=0, atol=0)


ROWS = np.array([[0.0, -40, -50], [0, 0, 0], [2, 2, -1], [700, 700, -700], [-INF, 1, 1], [-800, -800, -800]])


def test_logsumexp(level, tmp_path):
    expected = np.logaddexp.reduce(ROWS, 1)
    for found in (
        of_numpy(lambda x: np.logaddexp.reduce(x, 1), level, x=ROWS),
        of_paddle(tmp_path, "logsumexp", ROWS, axis=[1]),
        of_onnx("ReduceLogSumExp", ROWS, axes=[1], keepdims=0),
    ):
        assert_matches(found[:2], [expected, softmax(ROWS, 1)], rtol=1e-14, atol=0)
    ends = np.array([[-INF, -INF], [INF, 0], [INF, INF], [np.nan, 0]])
    assert_matches(of_numpy(lambda x: np.logaddexp.reduce(x, 1), level, x=ends)[0], np.logaddexp.reduce(ends, 1))


def hessian(function, x):
    """The gradient, and the Hessian, by a shift of each element in turn."""
    shift = np.zeros(())
    rows = []
    for unit in np.eye(x.size).reshape(x.size, *x.shape):
        _, _, slope, _, row = of_numpy(lambda shift, x, unit=unit: function(x + shift * unit), shift=shift, x=x)
        rows.append(row.ravel())
    return [slope, np.array(rows)]


def test_logsumexp_is_curved_at_a_tie():
    p = softmax(ROWS[2])
    assert_matches(hessian(pir.functions.logsumexp, ROWS[2]), [p, np.diag(p) - np.outer(p, p)], **CLOSE)


def test_an_infinite_logsumexp_leaves_the_other_rows_their_slopes():
    x, p = np.array([[-INF, -INF], [1, 2]]), np.array([0, 0, *softmax([1, 2])])
    found = hessian(lambda x: pir.functions.logsumexp(pir.functions.logsumexp(x, 1)), x)
    assert_matches(found, [p.reshape(2, 2), np.diag(p) - np.outer(p, p)], **CLOSE)
    ends = np.array([[-INF, -INF], [INF, 0]])
    assert of_numpy(lambda x: np.logaddexp.reduce(x, 1), x=ends)[1].tolist() == [[0.5, 0.5], [1, 0]]


@pytest.mark.parametrize(
    ("function", "curvature"),
    [
        (lambda x: np.linalg.norm(x) ** 2, 2 * np.eye(2)),
        (lambda x: np.square(3 * np.linalg.norm(x[None], axis=1) / 2), 4.5 * np.eye(2)),
        (lambda x: 0.5 * (n := np.linalg.norm(x)) * n, np.eye(2)),
        (lambda x: np.std(x) ** 2, np.eye(2) - 0.5),
        (lambda x: (abs(x) / 2) ** 2, np.eye(2) / 2),
        (lambda x: np.hypot(x[0], 2 * x[1]) ** 2, np.diag([2.0, 8])),
    ],
)
def test_the_square_of_a_magnitude_has_no_corner(function, curvature):
    for x in np.array([[0.0, 0], [3, -4]]):
        assert_matches(hessian(function, x), [curvature @ x, curvature], **CLOSE)


@pytest.mark.parametrize("x", [[2.0, 0, 3], [0.0, 0, 3], [0.0, 0, 0]])
def test_products_with_zeros(x):
    a, b, c = x
    expected = [np.array([b * c, a * c, a * b]), np.array([[0, c, b], [c, 0, a], [b, a, 0]])]
    assert_matches(hessian(np.prod, np.array(x)), expected, **CLOSE)


@pytest.mark.parametrize("x", [[[0.0, 1], [0, 2]], [[0.0, 0], [0, 0]], [[1.0, 2], [2, 4]], [[1.0, 5], [2, 4]]])
def test_determinants_of_singular_matrices(x):
    curvature = np.fliplr(np.diag([1.0, -1, -1, 1]))
    found = hessian(lambda x: linalg.determinant(x.builder, x), np.array(x))
    assert_matches(found, [(curvature @ np.ravel(x)).reshape(2, 2), curvature], **CLOSE)


@pytest.mark.parametrize("p", [0.5, 1, 2, 3, INF])
def test_norms_have_no_slope_at_zero(p, tmp_path):
    x = np.array([[0.0, 0], [0, -2]])
    found = [
        of_numpy(lambda x: np.linalg.norm(x, p, 1), x=x),
        of_paddle(tmp_path, "p_norm", x, porder=float(p), axis=1),
    ]
    if p in (1, 2):
        found.append(of_onnx(f"ReduceL{p}", x, axes=[1], keepdims=0))
    if p in (1, 2, 3):
        found.append(of_onnx("LpPool", x[None], p=p, kernel_shape=[2]))
    for value, slope, curvature in found:
        assert_matches([value.ravel(), slope.reshape(2, 2)], [np.array([0.0, 2]), x / 2], **CLOSE)
        assert np.isfinite(curvature).all()


def test_what_divides_by_a_spread_has_a_finite_slope_without_one():
    assert not np.any(of_numpy(np.std, x=np.ones(4))[1:])
    assert not np.any(of_onnx("LpNormalization", np.zeros((1, 3))))
    assert np.isfinite(of_onnx("MeanVarianceNormalization", np.ones((2, 3)), axes=[1])).all()


BELOW = np.where(LINE > 0, 0, np.exp(LINE))
INSIDE = (abs(LINE) < 3) * 1.0
GATE = np.clip(LINE + 3, 0, 6) / 6
ACTIVATIONS = {
    ("Softplus", "softplus"): [np.logaddexp(0, LINE), expit(LINE), expit(LINE) * expit(-LINE)],
    ("Elu", "elu"): [np.where(LINE > 0, LINE, np.expm1(LINE)), BELOW + (LINE > 0), BELOW],
    ("Celu", "celu"): [np.where(LINE > 0, LINE, np.expm1(LINE)), BELOW + (LINE > 0), BELOW],
    ("HardSwish", "hardswish"): [LINE * GATE, GATE + INSIDE * LINE / 6, INSIDE / 3],
}


@pytest.mark.parametrize("names", ACTIVATIONS, ids=lambda names: names[1])
def test_activations(names, tmp_path):
    assert_matches(of_onnx(names[0], LINE), ACTIVATIONS[names], **CLOSE)
    assert_matches(of_paddle(tmp_path, names[1], LINE), ACTIVATIONS[names], **CLOSE)


def test_formulas_are_smooth_through_zero():
    x = np.array([-1e-9, 0, 1e-9])
    expected = [1 + 0 * x, -(np.pi**2) / 3 * x, 0 * x - np.pi**2 / 3]
    assert_matches(of_numpy(lambda x: floats.sinc(x.builder, x), x=x), expected, rtol=1e-14, atol=0)
    expected = [0.6 * x, 0.6 + 0.64 * x, 0.64 + 0 * x]
    assert_matches(of_numpy(lambda x: activations.mish(x.builder, x), x=x), expected, rtol=1e-8, atol=0)
    for n in range(4):
        expected = [x**n, n * x ** max(n - 1, 0), n * (n - 1) * x ** max(n - 2, 0)]
        assert_matches(of_numpy(lambda x, n=n: x ** float(n), x=x), expected, **CLOSE)


def test_an_overwritten_update_has_no_slope(level):
    def written(x, where):
        return x.builder.update(x.builder.ones([3, 2], x.dtype), where, x)

    feed = {"x": np.ones((4, 2)), "where": np.array([0, 2, -3, 1])}
    (slope,) = run(pir.grad(built(written, **feed), ["x"]), feed, level)
    assert slope.tolist() == [[0, 0], [1, 1], [1, 1], [1, 1]]
