"""The generated CPU kernels, against the reference kernels, at the sizes where their blocks and tails change."""

import itertools
import math
from decimal import Decimal, localcontext

import numpy as np
import pytest
from support import assert_matches, checked, needs_blas_threads, run, tolerance
from threadpoolctl import threadpool_info

import pir
from pir.dialects.conv import ConvFiltersOp, ConvTransposeOp
from pir.dialects.kernel import Kernel
from pir.executor.compile.cpu.products import large, narrow, small
from pir.executor.compile.instructions import NativeInstruction

RNG = np.random.default_rng(0)


def normal(*shape, dtype="float32"):
    return RNG.standard_normal(shape).astype(dtype)


def program(function, inputs, dynamic=False):
    b = pir.Builder()
    results = function(b, *(b.input(k, x.dtype, [None] * x.ndim if dynamic else x.shape) for k, x in inputs.items()))
    return b.build(*results)


def agrees(function, *arrays, dynamic=False, threads=3):
    inputs = {f"x{i}": x for i, x in enumerate(arrays)}
    built = program(function, inputs, dynamic)
    exe = checked(built, 2, threads=threads)
    assert any(isinstance(item, NativeInstruction) for item in exe._compiled.compilation.plan.body.instructions)
    for actual, expected in zip(exe.run(inputs), run(built, inputs, 0), strict=True):
        assert_matches(actual, expected, **tolerance(expected.dtype, 10) if expected.dtype.kind == "f" else {})


def exact_erf(x):
    """By Taylor's series. On Windows, `math.erf` is itself up to 3 ulps off."""
    with localcontext(prec=60):
        t = Decimal(max(-7, min(x, 7)))
        total, power = Decimal(0), t
        for n in range(200):
            total, power = total + power / (2 * n + 1), -power * t * t / (n + 1)
        return float(total * 2 / Decimal("3.1415926535897932384626433832795").sqrt())


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize(
    "name, exact",
    [("exp", math.exp), ("log", math.log), ("tanh", math.tanh), ("erf", exact_erf), ("sigmoid", None)],
)
def test_inline_functions_are_within_a_few_ulps(name, exact, dtype):
    info, exact = np.finfo(dtype), exact or (lambda x: 1 / (1 + math.exp(-x)))
    reach = math.log(info.max) - 1
    x = np.concatenate([np.linspace(-8, 8, 4001), np.linspace(-reach, reach, 2001), np.geomspace(1e-30, 1, 2001)])
    if name == "log":
        x = np.concatenate([np.geomspace(info.smallest_subnormal, info.max / 2, 4001), np.linspace(0.5, 2, 4001)])
    x = x.astype(dtype)
    (y,) = run(program(lambda b, v: [getattr(b, name)(v)], {"x": x}), {"x": x})
    expected = np.array([exact(v) for v in x.tolist()])
    assert (np.abs(y - expected) / np.spacing(np.abs(expected).astype(dtype))).max() <= 5


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_inline_functions_treat_special_values_as_numpy_does(dtype):
    with np.errstate(over="ignore"):
        x = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -1, 1, 1e30, -1e30, 88.8, -100, 710, -740, 1e-42] * 2, dtype)
    built = program(lambda b, v: [b.exp(v), b.log(v), b.tanh(v), b.erf(v)], {"x": x})
    for actual, expected in zip(run(built, {"x": x}), run(built, {"x": x}, 0), strict=True):
        np.testing.assert_allclose(
            actual, expected, rtol=tolerance(dtype)["rtol"] / 2, atol=np.finfo(dtype).smallest_subnormal
        )
        assert (np.signbit(actual) == np.signbit(expected))[expected == 0].all()


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_one_matmul_kernel_serves_every_shape_and_layout(dtype):
    b = pir.Builder()
    x, y, bias = b.input("x", dtype, ["m", "k"]), b.input("y", dtype, ["k", "n"]), b.input("bias", dtype, ["n"])
    xt, yt = b.input("xt", dtype, ["k", "m"]), b.input("yt", dtype, ["n", "k"])
    exe = checked(b.build(b.relu(x @ y + bias), xt.T @ yt.T), threads=3)
    for m, k, n in [
        *itertools.product([0, 1, 2, 3, 4, 5, 7, 13], [0, 1, 33], [1, 16, 77]),
        (200, 300, 150),
        (2, 600, 2100),
    ]:
        x, y, bias = normal(m, k, dtype=dtype), normal(k, n, dtype=dtype), normal(n, dtype=dtype)
        outputs = exe.run({"x": x, "y": y, "bias": bias, "xt": x.T, "yt": y.T})
        assert_matches(outputs, [np.maximum(x @ y + bias, 0), x @ y], **tolerance(dtype, 10))


@pytest.mark.parametrize("dtype", ["float32", "float64"])
@pytest.mark.parametrize("width", [2, 9, narrow.NARROW, narrow.NARROW + 1, 70])
def test_a_vector_times_a_matrix_in_a_loop_from_either_side(dtype, width):
    b = pir.Builder()
    matrix, x, bias = b.input("a", dtype, ["k", width]), b.input("x", dtype, ["k", 2]), b.input("bias", dtype, [width])

    def step(i, first, second):
        moved = x + i.astype(dtype)
        return i + 1, b.relu(matrix.T @ moved[:, 1] + bias), moved[:, 0] @ matrix

    exe = checked(b.build(*b.while_(lambda i, *_: i < 2, step, (0, bias, bias))[1:]), threads=3)
    rng = np.random.default_rng(width)
    for k in [0, 1, 9, 10, 11, 12, 201, narrow.TALL, narrow.TALL + 1]:
        a, x, bias = (rng.integers(-4, 5, shape).astype(dtype) for shape in [(k, width), (k, 2), width])
        first, second = exe.run({"a": a, "x": x, "bias": bias})
        np.testing.assert_array_equal(first, np.maximum(a.T @ (x[:, 1] + 1) + bias, 0))
        np.testing.assert_array_equal(second, (x[:, 0] + 1) @ a)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_small_products_in_a_loop(dtype):
    fixed = normal(small.SMALL, 5, dtype=dtype)

    def function(b, x, y, bias):
        def step(i, first, second):
            return i + 1, b.tanh((x + i.astype(dtype)) @ y.T + bias), (fixed + i.astype(dtype)).T @ fixed

        return b.while_(lambda i, *_: i < 2, step, (0, x, fixed))[1:]

    inputs = {name: normal(1, 1, dtype=dtype) for name in ("x", "y", "bias")}
    exe = checked(program(function, inputs, True), threads=1)
    for m, n, k in itertools.product((0, 1, 3, small.SMALL, small.SMALL + 1), repeat=3):
        x, y, bias = (normal(*shape, dtype=dtype) for shape in ((m, k), (n, k), (1, n)))
        expected = np.tanh((x + 1) @ y.T + bias), (fixed + 1).T @ fixed
        assert_matches(exe.run({"x": x, "y": y, "bias": bias}), expected)


@pytest.mark.parametrize("dynamic", [False, True])
def test_matmul_with_packed_weights_and_batches(dynamic):
    flat, batched = normal(300, 70), normal(3, 1, 300, 20)

    def function(b, x, y):
        return [
            x @ flat,
            b.tanh(x[:, :1, :1] @ flat),
            x @ batched,
            x[0] @ y,
            y.mT @ x.mT[:1],
            b.weight("t", flat).T @ y,
        ]

    agrees(function, normal(3, 2, 50, 300), normal(2, 300, 9), dynamic=dynamic)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_large_products_go_to_blas_and_leave_its_threads_as_they_were(dtype, monkeypatch):
    monkeypatch.setattr(large, "LARGE", 40)
    monkeypatch.setattr(large, "ROWS_PER_THREAD", 8)
    x, y, counts = normal(90, 70, dtype=dtype), normal(70, 90, dtype=dtype), threadpool_info()
    agrees(lambda b, x, y: [x @ y, y.T @ x.T, x[:, 5:] @ x[:50, 5:].T, x[:, ::-1] @ y, x[:9] @ y], x, y, dynamic=True)
    assert threadpool_info()[: len(counts)] == counts


@needs_blas_threads
def test_threads_limit_the_blas_of_reference_kernels(monkeypatch):
    seen, counts = [], threadpool_info()
    monkeypatch.setattr(
        Kernel, "matmul", lambda *_: seen.extend(x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas")
    )
    x = normal(4, 4)
    run(program(lambda b, x: [x @ x], {"x": x}), {"x": x}, 0, threads=1)
    assert set(seen) == {1} and threadpool_info() == counts


CONVOLUTIONS = [
    # image, filters, settings
    ((2, 3, 17, 19), (20, 3, 7, 7), {"strides": (2, 2), "pads": (3, 3, 3, 3)}),
    ((1, 40, 9, 8), (33, 40, 3, 3), {"pads": (1, 0, 2, 1), "dilations": (2, 1)}),
    ((3, 16, 7, 7), (24, 16, 1, 1), {"strides": (2, 2)}),
    ((2, 12, 30), (18, 4, 4), {"groups": 3, "strides": (3,), "dilations": (2,), "pads": (5, 1)}),
    ((2, 43, 8, 9), (43, 1, 3, 5), {"groups": 43, "strides": (1, 2), "pads": (1, 2, 1, 2)}),
    ((1, 2, 5, 6, 7), (4, 2, 2, 3, 2), {"strides": (2, 1, 4), "dilations": (1, 1, 2), "pads": (1, 1, 1, 0, 0, 3)}),
]


@pytest.mark.parametrize("constant", [False, True], ids=["variable", "packed"])
@pytest.mark.parametrize("image, filters, settings", CONVOLUTIONS)
def test_convolution_and_its_adjoints(image, filters, settings, constant):
    weights = normal(*filters)

    def function(b, x, w):
        w = b.weight("w", weights) if constant else b.refine(w, filters)
        y = b.conv(x, w, **settings)
        again = b.emit(ConvTransposeOp, y, w, *b.dims(x)[2:], **settings)
        return [b.relu(y + 1), again / 64, b.emit(ConvFiltersOp, x, y, kernel=filters[2:], **settings) / 64]

    agrees(function, normal(*image), weights, dynamic=constant)


def test_pooling_on_both_layouts():
    def function(b, x):
        last = b.conv(x, normal(37, 37, 1, 1))
        return [b.max_pool(v, 3, 2, 1, ceil=True) for v in (x, last)] + [b.sum_pool(last, (2, 3), 1, (1, 0), 2)]

    agrees(function, normal(2, 37, 20, 23))


@pytest.mark.parametrize("dynamic", [False, True])
def test_reductions_along_every_set_of_axes(dynamic):
    def function(b, x):
        subsets = [axes for count in (1, 2, 3) for axes in itertools.combinations(range(3), count)]
        return [(x * x).sum(axes) for axes in subsets] + [x.T.max((0, 2)), b.softmax(x, 1), b.normalize(x, (0, 2))]

    agrees(function, normal(37, 45, 67), dynamic=dynamic)


def test_long_sums_do_not_drift_or_depend_on_threads():
    x = np.full((1 << 20, 2), 0.1, "float32")
    built = program(lambda b, v: [v.sum(), v.sum(0)], {"x": x})
    one, many = (checked(built, threads=threads).run({"x": x}) for threads in (1, 4))
    assert_matches(one, [np.float32(0.1 * x.size), np.full(2, 0.1 * len(x), "float32")], rtol=1e-5)
    assert_matches(many, one, rtol=0, atol=0)


def test_dynamic_sizes_of_one_broadcast_in_a_fused_kernel():
    b = pir.Builder()
    x, y = b.input("x", "float32", [None, None]), b.input("y", "float32", [None, None])
    square = x * x
    exe = checked(b.build(square, (square + y).sum(1), (square * 2).sum(1) * 1.5, b.tanh(x) * y))
    for shapes in itertools.product([(5, 19), (1, 19), (5, 1), (1, 1)], repeat=2):
        x, y = (normal(*shape) for shape in shapes)
        assert_matches(exe.run({"x": x, "y": y}), [x * x, (x * x + y).sum(1), (x * x * 3).sum(1), np.tanh(x) * y])


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int32", "int64", "uint64"])
def test_integer_edge_cases(dtype):
    info = np.iinfo(dtype)
    edges = np.array([info.min, info.max, 0, 1, 2, 7, 64, *([-1, -7] if info.min else [])], dtype)
    x, y = (v.ravel() for v in np.meshgrid(edges, edges[edges != 0]))
    agrees(lambda b, x, y: [x // y, x % y, x << y, x >> y, abs(x), -x, x * y, x ** (y & 7), x.astype("float32")], x, y)


def test_an_absurd_shape_fails_its_allocation():
    b = pir.Builder()
    n = b.input("n", "int64")
    exe = checked(b.build(b.exp(b.full([n, n], 1.0) + b.input("x", "float32", [None]))))
    with pytest.raises(pir.PirError, match="out of memory"):
        exe.run({"n": 2**32, "x": [1.0]})
    assert exe.run({"n": 2, "x": [1.0]})[0].shape == (2, 2)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_products_of_transposed_operands_around_the_edges_of_their_copies(dtype):
    b = pir.Builder()
    x, y = (b.input(name, dtype, [None, None]) for name in "xy")
    exe = checked(b.build(x.T @ y.T, x[::-1, 3:].T @ y[:, ::-1].T, x.T[:, ::2] @ y.T[::2]), 2, threads=3)
    for m, k, n in [(256, 129, 32), (263, 300, 45), (401, 513, 130), (300, 15, 64), (16, 16, 33)]:
        x, y = (RNG.integers(-3, 4, shape).astype(dtype) for shape in ((k, m), (n, k)))
        assert_matches(exe.run({"x": x, "y": y}), [x.T @ y.T, x[:, 3:].T @ y.T, x.T[:, ::2] @ y.T[::2]], 0, 0)
