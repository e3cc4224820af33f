"""NumPy's functions of complex values, against NumPy."""

import itertools
import pickle

import numpy as np
import pytest
import scipy.fft
import scipy.linalg
from complex_support import assert_close, normal
from cuda_support import emulated  # noqa: F401
from library_support import Caller, made
from support import checked, is_all_native, op_names, parse, run, to_host

import pir
from pir.errors import InputError, RunError, VerifyError
from pir.numpy import rule_for

UNARY = """sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh
abs sign square reciprocal conj negative rint angle""".split()
EXPRESSIONS = """
x + y; x - r; r * x; x * y; x / y; r / x; x / r; x / 3; 2j * r; r + 1j; x**y; x**2; x**-3; x**0; x**0.5; x**1.5; 2**x; x**r; x**i
x == y; x != x; x < y; x >= np.round(y); np.maximum(x, y); np.minimum(x, r); np.where(r > 0, x, r); np.isclose(x, x + 1e-9 * y)
np.isnan(x); np.isinf(x); np.isfinite(x); np.logical_and(x, r); np.round(x, 1); np.nan_to_num(x); np.isreal(x * i); np.iscomplex(r)
x.real; x.imag; r.imag; np.angle(r, deg=True); x.astype(np.complex64); x.astype(bool); r.astype(complex); x.conjugate()
x.T; x[1]; x[1, 2]; x[::-1, 1:]; x[i]; x[r > 0]; x[:, None]; x.reshape(-1); (x * y).reshape(2, -1).T; np.broadcast_to(x[0], (2, 4))
np.concatenate([x, y]); np.stack([x, r], 1); np.pad(x, 1, constant_values=2j); np.roll(x, 1); np.tile(x, 2); np.diag(x); np.triu(x)
np.repeat(x, 2, 0); np.take_along_axis(x, np.argsort(r), 1); np.diff(x); np.linspace(x[0], y[0], 3); np.full_like(x, 1 - 2j)
x.sum(); np.sum(x, 0); np.mean(x, 1); np.prod(x); np.prod(x, 0, keepdims=True); np.cumsum(x, 1); np.cumprod(x[0]); np.trace(x)
np.var(x, 0); np.std(x, ddof=1); np.cov(x); np.corrcoef(x); np.average(x, 0, y); np.nansum(x); np.median(x, 0); np.count_nonzero(x)
np.max(np.round(x), 0); np.min(x); np.argmax(np.round(x), 1); np.argmin(x); np.sort(np.round(x)); np.argsort(x, 0); np.nanmax(x)
x @ y; r @ x; x @ r; x[0] @ y; np.dot(x, y[0]); np.vdot(x, y); np.inner(x, y); np.outer(x[0], y[1]); np.einsum("ij,kj,k->i", x, y, r[0])
np.linalg.norm(x); np.linalg.norm(x, 1); np.linalg.norm(x[0], 3); np.linalg.norm(x, axis=1); np.linalg.solve(a, y)
np.linalg.solve(a, r[0]); np.linalg.inv(a); np.linalg.cholesky(a @ a.conj().T); np.linalg.cholesky(a @ a.conj().T, upper=True)
scipy.linalg.solve_triangular(a, y); scipy.linalg.solve_triangular(a, y, "C", True); scipy.linalg.cho_solve((a, True), y)
""".replace("\n", ";").split(";")[1:-1]


def data(dtype):
    x, y = normal(0, 4, 4, dtype=dtype), normal(1, 4, 4, dtype=dtype)
    return {"x": x, "y": y, "a": x + 5 * np.eye(4, dtype=dtype), "r": y.imag.T.copy(), "i": np.array([3, 0, -2, 1])}


class Routed:
    """A module of SciPy's, whose functions do not ask their arguments how to run."""

    def __init__(self, module, b):
        self.module, self.b = module, b

    def __getattr__(self, name):
        found = getattr(self.module, name)
        return (
            (lambda *args, **named: rule_for(found)(self.b, *args, **named))
            if callable(found)
            else Routed(found, self.b)
        )


def compare(texts, inputs, level, device="cpu", dynamic=True):
    b = pir.Builder()
    values = {name: b.input(name, x.dtype, [None] * x.ndim if dynamic else x.shape) for name, x in inputs.items()}
    program = b.build(*(eval(text, {"np": np, "scipy": Routed(scipy, b)}, values) for text in texts))
    for text, output in zip(texts, to_host(run(program, inputs, level, device)), strict=True):
        with np.errstate(all="ignore"):
            assert_close(output, eval(text, {"np": np, "scipy": scipy}, inputs), text)


@pytest.mark.parametrize(("dtype", "level"), [("complex128", 0), ("complex64", 0), ("complex128", 2)])
def test_functions(dtype, level):
    """The levels differ only in real ops, so a part of the functions stands for all in native code."""
    texts = [*EXPRESSIONS, *(f"np.{name}(x)" for name in UNARY)]
    compare(texts[:: 6 if level else 1], data(dtype), level, dynamic=dtype == "complex128")


@pytest.mark.parametrize("dtype", ["complex64", "complex128"])
def test_both_sides_of_each_cut_and_the_ends_of_the_range(dtype):
    info = np.finfo(dtype)
    parts = [0.0, -0.0, 0.5, -0.75, 2, -3, 1e-9, -1e-7]
    near = np.array([complex(*pair) for pair in itertools.product(parts, parts) if any(pair)], dtype)
    far = np.outer([info.max / 8, info.tiny * 64, info.max**0.5], [3 + 4j, -1 - 1j, 1e-3 + 1j]).astype(dtype).ravel()
    b = pir.Builder()
    x, y = b.input("x", dtype, [None]), b.input("y", dtype, [None])
    cases = [(getattr(np, name), x, near) for name in UNARY if name != "log1p"]
    cases += [(f, y, far) for f in (abs, np.sqrt, np.log, np.sign, lambda z: z / (z * 0.5j), np.arcsinh, np.arccos)]
    outputs = run(b.build(*(function(value) for function, value, _ in cases)), {"x": near, "y": far}, 0)
    for (function, _, array), output in zip(cases, outputs, strict=True):
        with np.errstate(all="ignore"):
            np.testing.assert_allclose(output, function(array), rtol=30 * info.eps, err_msg=str(function))


def test_the_compiled_absolute_value_neither_overflows_nor_rounds_a_whole_one():
    z = np.array([3 + 4j, 5 + 12j, 3e300 + 4e300j, 3e-300j - 4e-300, 5e-324, complex(np.inf, np.nan), np.nan])
    b = pir.Builder()
    (output,) = run(b.build(abs(b.input("z", z.dtype, [None]))), {"z": z})
    np.testing.assert_allclose(output, np.hypot(z.real, z.imag), rtol=3e-16)
    assert list(output[:2]) == [5, 13]


def test_zeros_and_whole_powers_are_exact():
    x, y = np.array([0, 0, 0, 0, 1j, 1 + 1j, 2]), np.array([0, 2, 0.5, -1, 2, 8, -2], complex)
    b = pir.Builder()
    u, v = b.input("x", x.dtype, x.shape), b.input("y", x.dtype, x.shape)
    with np.errstate(all="ignore"):
        np.testing.assert_equal(run(b.build(u**v, v / u, v / u.real), {"x": x, "y": y}, 0), [x**y, y / x, y / x.real])


def random_transform(rng):
    home = rng.choice(["np.fft", "scipy.fft"])
    name = rng.choice(["fft", "ifft", "rfft", "irfft", "hfft", "ihfft"])
    many = rng.choice(["", "2", "n"]) if home == "scipy.fft" or "h" not in name else ""
    x = rng.choice(["r", "i", "h"] if name in ("rfft", "ihfft") else ["x", "x.T", "r", "s"])
    axes = tuple(rng.permutation(3)[: {"": 1, "2": 2, "n": rng.integers(1, 4)}[many]].tolist())
    sizes = tuple(rng.integers(1, 14, len(axes)).tolist())
    given = rng.choice(["", f", None, {axes if many else axes[0]}", f", {sizes}, {axes}" if many else f", {sizes[0]}"])
    return f"{home}.{name}{many}({x}{given}, norm={[None, 'ortho', 'forward', 'backward'][rng.integers(4)]!r})"


@pytest.mark.parametrize(("level", "count"), [(0, 60), (2, 6)])
def test_random_transforms(level, count):
    rng, x = np.random.default_rng(level), normal(2, 3, 7, 6)
    inputs = {"x": x, "s": x.astype("c8"), "r": x.real.copy(), "h": x.imag.astype("f4"), "i": (3 * x.real).astype(int)}
    others = ["np.fft.fftshift(x)", "np.fft.ifftshift(r, 1)", "scipy.fft.fftfreq(np.size(x, 1), 0.1)"]
    others += ["scipy.fft.fftfreq(6)", "scipy.fft.rfftfreq(np.size(x, 1), r[0, 0, 0])", "np.fft.fft2(x, (-1, 4))"]
    compare([*(random_transform(rng) for _ in range(count)), *others], inputs, level)


def test_on_an_emulated_gpu(emulated):  # noqa: F811
    compare(["x * y / a", "x.T", "x[1, 2] + 1", "np.fft.ifft(x @ y)"], data("complex64"), 2, "cuda")


def test_a_loop_keeps_its_tables_until_the_length_changes():
    b = pir.Builder()
    x, lengths = b.input("x", "complex128", [None]), b.input("lengths", "int64", [None])

    def trip(i, z):
        return i + 1, b.if_(lengths[i] > 0, lambda: np.fft.fft(z, lengths[i], norm="ortho"), lambda: z)

    exe = checked(b.build(b.while_(lambda i, _: i < b.dim(lengths, 0), trip, (0, x))[1]))
    assert is_all_native(exe) and "pir.dft" not in op_names(exe) and "pir.dft_tables" in op_names(exe)
    expected, sizes = normal(0, 8), np.array([8, 8, 0, 8, 7, 7, 1, 12])
    (output,) = exe.run({"x": expected, "lengths": sizes})
    for size in sizes[sizes > 0]:
        expected = np.fft.fft(expected, size, norm="ortho")
    assert_close(output, expected)


def test_an_expression_is_one_kernel_and_takes_no_memory_but_its_result():
    x, b = normal(0, 100, 100), pir.Builder()
    u, v = b.input("x", x.dtype, ["m", "n"]), b.input("y", x.dtype, ["m", "n"])
    exe = pir.compile(b.build(np.exp(u * v) / (u + 2j)))
    assert_close(exe.run({"x": x, "y": x}), [np.exp(x * x) / (x + 2j)])
    assert exe.memory_stats().peak_bytes < 1.1 * x.nbytes


def stateful():
    b = pir.Builder()
    x, total = b.input("x", "complex128", [None]), b.state("total", np.zeros(2, complex))
    b.assign(total, total + x[:2] * b.weight("scale", np.complex128(1j)))
    big, small = b.weight("big", normal(1, 100)), b.weight("small", normal(2, 2, dtype="complex64"))
    return b.build(x * big[:3] + [1j, complex(-0.0, np.inf), 2], total * small, x[0])


@pytest.mark.parametrize("way", ["text", "pickle", "compiled"])
def test_what_is_stored_runs_as_before(way, tmp_path):
    program, x = stateful(), normal(3, 6)[::2]
    if way == "text":
        program.save(tmp_path / "p.pir")
        exe = checked(pir.load(tmp_path / "p.pir"), 0)
    elif way == "pickle":
        exe = checked(pickle.loads(pickle.dumps(program)), 1)
    else:
        pir.compile(program).save(tmp_path / "p.pirc")
        exe = pir.load_executable(tmp_path / "p.pirc")
    first = x * normal(1, 100)[:3] + [1j, complex(-0.0, np.inf), 2]
    for runs in range(2):
        assert_close(exe.run({"x": x}), [first, runs * 1j * x[:2] * program.weights["small"], x[0]])


def test_text_has_a_pair_for_each_number():
    text = """pir.program version 1 (%z: tensor<2xc64>) {
      %c = pir.constant [[1, 2], [0, -0.5]] : tensor<2xc64>
      %p = pir.mul %z, %c
      %s = pir.add %p, 3
      pir.return %s
    }"""
    assert_close(run(parse(text), {"z": [1j, 2]}, 0), [np.array([1 + 1j, 3 - 1j], "c8")])


@pytest.mark.parametrize("shape", [(), (2,)])
def test_lists_go_in_and_out(shape, level):
    b, given = pir.Builder(), [normal(seed, *shape) for seed in range(3)]
    items = b.input("items", "complex128", shape, is_array=True)
    rest, last = b.pop(b.append(items, items[0] * items[1]), 0)
    outputs = run(b.build(rest, last, b.array_stack(rest), items), {"items": given}, level)
    expected = [*given[1:], given[0] * given[1]]
    assert_close(outputs, [expected, given[0], np.stack(expected), given])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x // 2", "needs integer or floating-point operands, found complex128"),
        ("np.floor(x)", "np.floor"),
        ("x.astype(float)", "take its real part"),
        ("x[x]", "cannot be an index"),
        ("np.quantile(x, 0.5)", "takes real numbers"),
        ("np.fft.fft(x, 0)", "a length of 1 or more"),
        ("np.fft.fft(x, norm='both')", "norm='both'"),
    ],
)
def test_refusals(text, message):
    with pytest.raises(VerifyError, match=message):
        eval(text, {"np": np, "x": pir.Builder().input("x", "complex128", [3])})


def test_errors_in_a_run():
    b = pir.Builder()
    exe = checked(b.build(np.linalg.inv(b.input("a", "complex128", [2, 2])), b.input("r", "float64")), 0)
    with pytest.raises(RunError, match="singular"):
        exe.run({"a": np.array([[1, 1j], [1j, -1]]), "r": 0})
    with pytest.raises(InputError, match="has complex numbers"):
        exe.run({"a": np.eye(2) + 0j, "r": 1j})


def test_the_c_library_takes_and_gives_them(tmp_path):
    b, x = pir.Builder(), normal(0, 3, 2)
    z = b.input("z", "complex128", [None, None])
    _, path = made(b.build(z * b.weight("w", normal(1, 3, dtype="complex64")), z[0, 0].astype("c8")), tmp_path)
    with Caller(path) as model:
        assert_close(model.run(x.T), [x.T * normal(1, 3, dtype="complex64"), x[0, 0].astype("c8")])
