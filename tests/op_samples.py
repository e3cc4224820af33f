"""Small programs that show each op, with seeded inputs and a NumPy reference.

`SAMPLES` maps a name such as "conv/grouped" to a `Sample`; the part before the slash is the op that it shows.
Every shape has a size `N` that can be scaled up, and that is dynamic in `sample.program(dynamic=True)`.
"""

import itertools
import operator
import zlib
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
import scipy.special

import pir
from pir.compose.attention import attention
from pir.dialects.base import OPS
from pir.dialects.building.mapping import map_lanes
from pir.weights.encodings import ENCODINGS

N = "n"
SMALL = 5


@dataclass(frozen=True)
class Input:
    """`draw(rng, shape, n)` gives the elements. A dtype of None stands for the float dtype under test."""

    shape: tuple
    draw: Callable
    dtype: type | None = None

    def sized(self, n):
        return tuple(n if size == N else size for size in self.shape)


def real(*shape, low=-2.0, high=2.0):
    return Input(shape, lambda rng, sizes, n: rng.uniform(low, high, sizes))


def positive(*shape):
    return real(*shape, low=0.5)


def ints(*shape, low=-9, high=10, dtype=np.int32):
    return Input(shape, lambda rng, sizes, n: rng.integers(low, high, sizes), dtype)


def divisors(*shape):
    return Input(shape, lambda rng, sizes, n: rng.choice([-4, -3, -1, 2, 5], sizes), np.int32)


def flags(*shape):
    return Input(shape, lambda rng, sizes, n: rng.random(sizes) < 0.5, bool)


def positions(*shape):
    """Positions along an axis of size `N`: some are negative, and some may come twice."""
    return Input(shape, lambda rng, sizes, n: rng.integers(-n, n, sizes), np.int64)


def permutation():
    return Input((N,), lambda rng, sizes, n: rng.permutation(n), np.int64)


def number(value):
    return Input((), lambda rng, sizes, n: value, np.int64)


def _listed(results):
    return list(results) if isinstance(results, tuple) else [results]


@dataclass(frozen=True)
class Sample:
    name: str
    inputs: tuple[Input, ...]
    build: Callable
    """From a builder and a value for each input, to a value or a tuple of values."""
    reference: Callable
    """The same on arrays, without the builder."""

    @property
    def op(self):
        return "pir." + self.name.split("/")[0]

    def outputs(self, b, dynamic=False, n=SMALL, dtype=np.float32, prefix="x"):
        """Adds the inputs and the ops to `b`, so that one program can hold many samples."""
        values = [
            b.input(f"{prefix}{i}", x.dtype or dtype, x.sized(None if dynamic else n))
            for i, x in enumerate(self.inputs)
        ]
        return _listed(self.build(b, *values))

    def program(self, dynamic=False, n=SMALL, dtype=np.float32):
        b = pir.Builder()
        return b.build(*self.outputs(b, dynamic, n, dtype))

    def data(self, n=SMALL, dtype=np.float32, prefix="x"):
        rng = np.random.default_rng(zlib.crc32(self.name.encode()))
        return {
            f"{prefix}{i}": np.asarray(x.draw(rng, x.sized(n), n)).astype(x.dtype or dtype)
            for i, x in enumerate(self.inputs)
        }

    def expected(self, data):
        return [x if isinstance(x, list) else np.asarray(x) for x in _listed(self.reference(*data.values()))]


SAMPLES: dict[str, Sample] = {}


def add(name, inputs, build, reference):
    assert name not in SAMPLES, name
    SAMPLES[name] = Sample(name, tuple(inputs), build, reference)


def op(name, **settings):
    return lambda b, *operands: b.emit(OPS[f"pir.{name}"], *operands, **settings)


def alike(name, inputs, function):
    """A sample whose code is the same for values and for arrays."""
    add(name, inputs, lambda b, *operands: function(*operands), function)


# Elementwise

for name, function in {
    "neg": np.negative,
    "abs": np.abs,
    "sign": np.sign,
    "relu": lambda x: np.maximum(x, 0),
    "sigmoid": scipy.special.expit,
    "erf": scipy.special.erf,
    "erfc": scipy.special.erfc,
    "round": np.rint,
    "atan": np.arctan,
    "asinh": np.arcsinh,
    **{name: getattr(np, name) for name in "floor ceil cbrt exp expm1 tanh sin cos sinh cosh".split()},
}.items():
    add(name, [real(N, 3)], op(name), function)
for name in ("sqrt", "log", "log2", "log10", "log1p"):
    add(name, [positive(N, 3)], op(name), getattr(np, name))
for name, function in {"tan": np.tan, "asin": np.arcsin, "acos": np.arccos, "atanh": np.arctanh}.items():
    add(name, [real(N, 3, low=-0.9, high=0.9)], op(name), function)
add("acosh", [real(N, 3, low=1.2, high=4)], op("acosh"), np.arccosh)
add("lgamma", [real(N, 3, low=-1.9, high=4)], op("lgamma"), scipy.special.gammaln)
add("tgamma", [real(N, 3, low=0.1, high=4)], op("tgamma"), scipy.special.gamma)
add("hypot", [real(N, 3), real(3)], op("hypot"), np.hypot)
add("atan2", [real(N, 3), real(3)], op("atan2"), np.arctan2)
add("abs/int", [ints(N, 3)], op("abs"), np.abs)
add("sign/int", [ints(N, 3)], op("sign"), np.sign)

for name, function in {"add": np.add, "sub": np.subtract, "mul": np.multiply, "max": np.maximum}.items():
    add(name, [real(N, 1, 3), real(4, 1)], op(name), function)
add("min", [real(N, 3), real(N, 3)], op("min"), np.minimum)
add("mul/same", [real(N, 3), real(N, 1)], op("mul"), np.multiply)
add("add/wraps", [ints(N, 3, low=60, high=127, dtype=np.int8)] * 2, op("add"), np.add)
add("max/bool", [flags(N, 3), flags(3)], op("max"), np.maximum)
for name, function in {"div": np.divide, "rem": np.fmod, "mod": np.remainder, "floor_div": np.floor_divide}.items():
    add(name, [real(N, 3), positive(3)], op(name), function)
    exact = (lambda x, y: np.trunc(x / y).astype(x.dtype)) if name == "div" else function
    add(f"{name}/int", [ints(N, 3), divisors(N, 3)], op(name), exact)
add("pow", [positive(N, 3), real(3)], op("pow"), np.power)
alike("pow/square", [real(N, 3)], lambda x: x**2)
add("pow/int", [ints(N, 3), ints(3, low=0, high=5)], op("pow"), np.power)
alike("cast", [real(N, 3)], lambda x: x.astype(np.float64) * 2)
alike("cast/int", [real(N, 3, low=-9, high=9)], lambda x: (x.astype(np.int16), x.astype(bool)))
alike("cast/from_int", [ints(N, 3), flags(N)], lambda x, y: (x.astype(np.float16), y.astype(np.uint8)))

for name in ("eq", "ne", "lt", "le", "gt", "ge"):
    add(name, [ints(N, 3, low=0, high=3), ints(3, low=0, high=3)], op(name), getattr(operator, name))
add("lt/float", [real(N, 3), real()], op("lt"), np.less)
for name, function in {"and": np.bitwise_and, "or": np.bitwise_or, "xor": np.bitwise_xor}.items():
    add(name, [flags(N, 3), flags(3)], op(name), function)
add("xor/int", [ints(N, 3), ints(3)], op("xor"), np.bitwise_xor)
alike("not", [flags(N, 3), ints(N)], lambda x, y: (~x, ~y))
add("shl", [ints(N, 3), ints(N, 3, low=0, high=40)], op("shl"), np.left_shift)
add("shr", [ints(N, 3), ints(N, 3, low=0, high=40)], op("shr"), np.right_shift)
add("select", [flags(N, 3), real(N, 3), real(3)], op("select"), np.where)

# Along axes

alike("reduce_sum", [real(N, 3, 4)], lambda x: x.sum((0, 2)))
alike("reduce_sum/rows", [real(N, 4)], lambda x: x.sum(1, keepdims=True))
alike("reduce_sum/int", [ints(N, 4, dtype=np.int64)], lambda x: x.sum())
alike("reduce_prod", [real(N, 3, 2)], lambda x: x.prod((1, 2)))
alike("reduce_max", [real(N, 3, 4)], lambda x: x.max(1))
alike("reduce_max/any", [flags(N, 2)], lambda x: x.any(1))
alike("reduce_min", [real(N, 3)], lambda x: x.min(0, keepdims=True))
alike("argmax", [ints(N, 6, low=0, high=3)], lambda x: x.argmax(1))
alike("argmin", [real(N, 6)], lambda x: x.argmin(0))
alike("cumsum", [real(N, 3)], lambda x: (x.cumsum(0), x.cumsum(1)))
add(
    "argsort",
    [ints(N, 6, low=0, high=4)],
    lambda b, x: (x.argsort(0), x.argsort(1, descending=True)),
    lambda x: (x.argsort(0, kind="stable"), (-x).argsort(1, kind="stable")),
)
add(
    "argsort_part",
    [ints(N, 6, low=0, high=4)],
    lambda b, x: (op("argsort_part", axis=0)(b, x, 1, 2), op("argsort_part", axis=1, descending=True)(b, x, 3, 3)),
    lambda x: (x.argsort(0, kind="stable")[1:3], (-x).argsort(1, kind="stable")[:, 3:]),
)
alike("sort", [real(N, 6)], lambda x: (np.sort(x, 0), np.sort(x, 1)))
add("sort_part", [real(N, 6)], lambda b, x: op("sort_part", axis=1)(b, x, 2, 3), lambda x: np.sort(x)[:, 2:5])
alike("search", [real(N), real(N, 5)], lambda table, x: np.searchsorted(np.sort(table), x.T, "right"))
alike("scan", [real(N, 3)], lambda x: (np.cumprod(x, 1), np.maximum.accumulate(x), np.minimum.accumulate(x, 1)))


def suppressed(low, high, overlap, limit):
    """For each box, whether greedy suppression keeps it."""
    kept, area = np.zeros(len(low), bool), (high - low).prod(1)
    for i in range(len(low)):
        if kept.sum() >= limit:
            break
        shared = np.maximum(np.minimum(high[kept], high[i]) - np.maximum(low[kept], low[i]), 0).prod(1)
        kept[i] = not (shared / (area[kept] + area[i] - shared) > overlap).any()
    return kept


add(
    "suppress",
    [real(N, 2, low=0, high=1), real(N, 2, low=1, high=2), real(low=0.3, high=0.4), number(4)],
    op("suppress"),
    suppressed,
)


def transformed(x, length, inverse=False):
    """The discrete Fourier transform of pairs of reals, in long doubles so that its own rounding does not count."""
    z = x.astype(np.longdouble) @ np.array([1, 1j])[: x.shape[-1]]
    z = np.fft.ifft(z, length, norm="forward") if inverse else np.fft.fft(z, length)
    return np.stack([z.real, z.imag], -1).astype(x.dtype)


def _add_dft(name, given, length, inverse):
    def widened(x):
        return x.astype(np.result_type(x.dtype, np.float32))

    build = op("dft", inverse=inverse)
    add(name, [given], lambda b, x: build(b, widened(x), length), lambda x: transformed(widened(x), length, inverse))


_add_dft("dft", real(N, 5, 1), 6, False)
_add_dft("dft/inverse", real(N, 9, 2), 7, True)


def _add_complex(name, build, reference):
    """Its inputs are the two parts of complex numbers, and its result is real."""

    def on_arrays(x, y):
        return reference((x + 1j * y).astype(np.result_type(x.dtype, np.complex64)))

    add(name, [real(N, 3), real(3)], lambda b, x, y: build(b, b.complex(x, y)), on_arrays)


def _swapped_real(b, z):
    pairs = b.emit(OPS["pir.to_pairs"], z)
    return b.emit(OPS["pir.from_pairs"], pairs[..., ::-1]).real


_add_complex("complex", lambda b, z: z.real - z.imag, lambda z: z.real - z.imag)
_add_complex("real", lambda b, z: z.real, lambda z: z.real)
_add_complex("imag", lambda b, z: z.imag, lambda z: z.imag)
_add_complex("conj", lambda b, z: z.conj().imag, lambda z: -z.imag)
_add_complex("to_pairs", op("to_pairs"), lambda z: np.stack([z.real, z.imag], -1))
_add_complex("from_pairs", _swapped_real, lambda z: z.imag)
add("softmax", [real(N, 4)], lambda b, x: b.softmax(x), lambda x: scipy.special.softmax(x, -1))
add("log_softmax", [real(2, N, 3)], lambda b, x: b.log_softmax(x, 1), lambda x: scipy.special.log_softmax(x, 1))


def _normalize(x, axes):
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


add("normalize", [real(N, 4)], lambda b, x: b.normalize(x), lambda x: _normalize(x, 1))
add("normalize/batch", [real(N, 3, 4)], lambda b, x: b.normalize(x, (0, 2)), lambda x: _normalize(x, (0, 2)))


def _attention(q, k, v, bias=0, cap=lambda scores: scores):
    k, v = (x.repeat(q.shape[1] // k.shape[1], 1) for x in (k, v))
    return scipy.special.softmax(cap(q @ k.swapaxes(2, 3) / 2) + bias, -1) @ v


add("attention", [real(2, 2, 3, 4), real(2, 2, N, 4), real(2, 2, N, 3), real(3, N)], attention, _attention)
add(
    "attention/causal",
    [real(1, 4, N, 4), real(1, 2, N, 4), real(1, 2, N, 4)],
    lambda b, q, k, v: attention(b, q, k, v, causal=True, softcap=2),
    lambda q, k, v: _attention(
        q, k, v, np.triu(np.full([q.shape[2]] * 2, -np.inf, q.dtype), 1), lambda scores: 2 * np.tanh(scores / 2)
    ),
)
add(
    "attention/fill",
    [real(1, 2, 3, 4), real(1, 2, N, 4), real(1, 2, N, 4), flags(3, N)],
    lambda b, q, k, v, seen: op("attention", fill=-1.0)(
        b, q, k, v, b.constant(0.5, np.promote_types(q.dtype, "float32")), 0, 1 << 40, seen
    ),
    lambda q, k, v, seen: _attention(q, k, v, cap=lambda scores: np.where(seen, scores, scores.dtype.type(-1))),
)

# Constants and shapes

TABLE = np.arange(6, dtype=np.float32).reshape(2, 3)
add("constant", [real(N, 2, 3)], lambda b, x: x * b.constant(TABLE), lambda x: x * TABLE)
add("weight", [real(N, 2, 3)], lambda b, x: x * b.weight("table", TABLE), lambda x: x * TABLE)
add("dim", [real(3, N)], op("dim", axis=1), lambda x: np.int64(x.shape[1]))
add("shape", [real(3, N)], op("shape"), lambda x: np.array(x.shape, np.int64))
add("iota", [real(N)], lambda b, x: b.arange(b.dim(x, 0)), lambda x: np.arange(len(x), dtype=np.int64))
alike("reshape", [real(N, 2, 3)], lambda x: x.reshape(-1, 3))
alike("reshape/copy", [real(N, 2, 3)], lambda x: x.transpose(2, 0, 1).reshape(2, -1))
add(
    "reshape_to",
    [real(N, 6), Input((3,), lambda rng, sizes, n: [2, -1, 3], np.int64)],
    op("reshape_to"),
    np.reshape,
)
add("squeeze", [real(N, 1, 3)], lambda b, x: b.squeeze(x, 1), lambda x: x[:, 0])
alike("unsqueeze", [real(N, 3)], lambda x: x[None, :, None])
alike("transpose", [real(N, 2, 3)], lambda x: x.transpose(1, 2, 0))
add(
    "broadcast",
    [real(N, 1)],
    lambda b, x: b.broadcast_to(x, [2, b.dim(x, 0), 3]),
    lambda x: np.broadcast_to(x, (2, len(x), 3)),
)
add("refine", [real(N, 4), number(3)], lambda b, x, n: b.refine(x[:, :n], [None, 3]), lambda x, n: x[:, :n])
add("bitcast", [ints(N, 3)], op("bitcast", to=np.dtype(np.uint32)), lambda x: x.view(np.uint32))
add("entropy", [ints(N)], lambda b, x: x + (op("entropy")(b) & 0), lambda x: x.astype(np.int64))
add("barrier", [real(N, 3)], op("barrier"), lambda x: x)
add("stop_gradient", [real(N, 3)], lambda b, x: x + b.floor(pir.stop_gradient(x)), lambda x: x + np.floor(x))
for name in ("incoming", "custom_gradient"):
    alike(name, [real(N, 3)], pir.custom_gradient(lambda g, y, x: g * 3 * x * x)(lambda x: x * x * x))
add("check", [real(N, 3)], lambda b, x: b.check(x, x < 9, "too large"), lambda x: x)

# Parts


def _updated(x, key, update):
    x = x.copy()
    x[key] = update
    return x


def _combined(ufunc, x, key, update):
    x = x.copy()
    ufunc.at(x, key, update)
    return x


alike("slice", [real(N, 6)], lambda x: x[1:, 4:0:-2])
alike("slice/moving", [real(N, 6), number(-4), number(2)], lambda x, start, step: x[::step, start:99])
alike("index", [real(N, 4), number(-2)], lambda x, i: (x[:, i], x[i]))
add(
    "set_slice",
    [real(N, 6), real(3)],
    lambda b, x, y: b.update(x, np.s_[1:, ::-2], y),
    lambda x, y: _updated(x, np.s_[1:, ::-2], y),
)
add(
    "set_slice/indexed",
    [real(N, 4, 6), real(3), number(-2)],
    lambda b, x, y, i: b.update(x, (slice(1, None), i, slice(None, None, -2)), y),
    lambda x, y, i: _updated(x, (slice(1, None), i, slice(None, None, -2)), y),
)
for _exact in (operator.add, operator.sub, operator.mul):
    _name = _exact.__name__
    _edges = Input(
        (40,), lambda rng, sizes, n: rng.choice([2**63 - 1, -(2**63), 2**62, 2**32, -(2**31), -1, 1], sizes), np.int64
    )
    add(
        f"overflows/{_name}",
        [_edges, _edges],
        lambda b, x, y, of=_name: b.emit(OPS["pir.overflows"], x, y, of=of),
        lambda x, y, exact=_exact: exact(x.astype(object), y.astype(object)) != exact(x, y),
    )
add(
    "concat",
    [real(N, 2), real(N, 3)],
    lambda b, x, y: b.concat([x, y, x], 1),
    lambda x, y: np.concatenate([x, y, x], 1),
)
add("concat/rows", [real(N, 3), real(2, 3)], lambda b, *parts: b.concat(parts), lambda *parts: np.concatenate(parts))
add(
    "pad",
    [real(N, 3), real()],
    lambda b, x, fill: b.pad(x, [(1, 0), (2, 1)], fill),
    lambda x, fill: np.pad(x, [(1, 0), (2, 1)], constant_values=fill),
)
alike("gather", [real(N, 3), positions(N, 2)], lambda x, i: x[i])
alike("gather/pairs", [real(2, N, 3), positions(N), ints(2, 1, low=-3, high=3)], lambda x, i, j: x[:, i, j])
add(
    "scatter",
    [real(N, 3), permutation(), real(3)],
    lambda b, x, i, y: b.scatter(x, [i[:2]], y),
    lambda x, i, y: _updated(x, i[:2], y),
)
for mode, ufunc in {"add": np.add, "mul": np.multiply, "max": np.maximum, "min": np.minimum}.items():
    add(
        f"scatter/{mode}",
        [real(2, N), positions(N), real(2, N)],
        lambda b, x, i, y, mode=mode: b.scatter(x, [i], y, 1, mode),
        lambda x, i, y, ufunc=ufunc: _combined(ufunc, x, (slice(None), i), y),
    )
add("nonzero", [flags(N, 3)], lambda b, x: tuple(b.nonzero(x)), np.nonzero)

# Products and windows

alike("matmul", [real(N, 3), real(3, 4)], operator.matmul)
alike("matmul/batched", [real(N, 1, 2, 3), real(2, 3, 4)], operator.matmul)
alike("matmul/shared", [real(N, 2, 3), real(4, 3)], lambda x, y: x @ y.T)
alike("matmul/vector", [real(N, 3), real(3)], operator.matmul)
alike("matmul/int", [ints(N, 3), ints(3, 4)], operator.matmul)


def unsigned_bytes(*shape):
    return ints(*shape, low=0, high=256, dtype=np.uint8)


def signed_bytes(*shape):
    return ints(*shape, low=-128, high=128, dtype=np.int8)


def singles(*shape):
    return Input(shape, real().draw, np.float32)


def _block_matmul(x, codes, scales, zeros):
    w = (np.stack([codes & 15, codes >> 4], -1).reshape(3, 2, 8) - zeros[..., None]) * scales[..., None]
    return x @ w.reshape(3, 16)[:, :13].T


add("integer_matmul", [unsigned_bytes(N, 7), signed_bytes(7, 4)], op("integer_matmul"), lambda x, y: x.astype("i") @ y)
add(
    "block_matmul",
    [singles(N, 13), unsigned_bytes(3, 2, 4), singles(3, 2), singles(3, 1)],
    op("block_matmul"),
    _block_matmul,
)


def _blocks(*lead):
    """Rows of two blocks of Q5_0."""

    def draw(rng, sizes, n):
        return pir.quantise(rng.uniform(-1, 1, (*sizes[:-1], 64)), "q5_0").blocks

    return Input((*lead, 44), draw, np.uint8)


def _decode(blocks):
    return ENCODINGS["q5_0"].decode(blocks)


add("decode", [_blocks(N)], op("decode", encoding="q5_0"), _decode)
add("encoded_rows", [_blocks(N), positions(2, 3)], op("encoded_rows", encoding="q5_0"), lambda w, ids: _decode(w)[ids])
add(
    "encoded_matmul",
    [singles(N, 64), _blocks(3)],
    op("encoded_matmul", encoding="q5_0", exact=True),
    lambda x, w: x @ _decode(w).T,
)
add(
    "encoded_matmul/stack",
    [singles(N, 64), _blocks(2, 3), number(1)],
    op("encoded_matmul", encoding="q5_0", exact=True),
    lambda x, w, e: x @ _decode(w)[e].T,
)


def _dominant(x):
    """Matrices that are far from singular, whatever `x` holds."""
    return np.where(abs(x) <= 2, x, 0) + np.eye(3, dtype=x.dtype) * x.dtype.type(7)


def _in_double(function):
    return lambda a, *sides: function(*(x.astype(float) for x in (_dominant(a), *sides))).astype(a.dtype)


SYSTEM = [real(N, 3, 3), real(N, 3, 2)]
add("cholesky", SYSTEM[:1], lambda b, a: op("cholesky")(b, _dominant(a)), _in_double(np.linalg.cholesky))
add("solve", SYSTEM, lambda b, a, y: op("solve")(b, _dominant(a), y), _in_double(np.linalg.solve))
add(
    "solve_triangular",
    SYSTEM,
    lambda b, a, y: op("solve_triangular", lower=True)(b, _dominant(a), y),
    _in_double(lambda a, y: np.linalg.solve(np.tril(a), y)),
)


def _add_decomposition(name, inputs, function):
    """`function` gets arrays or values, in float64."""

    def widened(*operands):
        return tuple(x.astype(operands[0].dtype) for x in function(*(x.astype(float) for x in operands)))

    add(name, inputs, lambda b, *operands: widened(*operands), widened)


def _eigenvectors(a):
    """The diagonal keeps the eigenvalues real. A small step may turn a vector round, so they are squared."""
    a = a + np.diag(np.arange(8.0) * 40)
    w, v = np.linalg.eig(a) if isinstance(a, np.ndarray) else a.builder.emit_all(OPS["pir.eig"], a)[::2]
    return w, v * v


_add_decomposition("eigh", [real(N, 8, 8)], lambda a: [x * x for x in np.linalg.eigh(a)])
_add_decomposition("eig", [real(N, 8, 8)], _eigenvectors)
_add_decomposition("svd", [real(N, 3)], lambda a: np.linalg.svd(a, full_matrices=False))
_add_decomposition("qr", [real(N, 3)], np.linalg.qr)
_add_decomposition("lu", [real(N, 8, 8)], np.linalg.slogdet)
_add_decomposition("det", [real(N, 8, 8)], lambda a: [np.linalg.det(a / 2)])
_add_decomposition("pinv", [real(N, 2)], lambda a: [np.linalg.pinv(a)])
_add_decomposition("lstsq", [real(N, 2), real(N)], lambda a, y: np.linalg.lstsq(a, y)[:1])


def _meetings(sizes, kernel, strides, pads, dilations, ceil=False):
    """The output's sizes, and each (output position, tap, input position) that meet."""
    counts = []
    for axis, size in enumerate(sizes):
        room = size + pads[axis] + pads[len(sizes) + axis] - (kernel[axis] - 1) * dilations[axis] - 1
        count = (-(-room // strides[axis]) if ceil else room // strides[axis]) + 1
        counts.append(count - (ceil and (count - 1) * strides[axis] >= size + pads[axis]))
    found = []
    for at, tap in itertools.product(np.ndindex(*counts), np.ndindex(*kernel)):
        source = tuple(np.multiply(at, strides) + np.multiply(tap, dilations) - pads[: len(sizes)])
        if all(0 <= i < size for i, size in zip(source, sizes, strict=True)):
            found.append(((..., *at), (..., *tap), (..., *source)))
    return tuple(counts), found


def _add_convolutions(label, channels, count, sizes, kernel, groups=1, **window):
    counts, meetings = _meetings(sizes, kernel, **window)
    image, features = real(N, channels, *sizes), real(N, count, *counts)
    filters = real(count, channels // groups, *kernel)

    def split(x, axis):
        return x.reshape(*x.shape[:axis], groups, -1, *x.shape[axis + 1 :])

    def conv(x, w):
        y = np.zeros((len(x), count, *counts), x.dtype)
        for at, tap, source in meetings:
            split(y, 1)[at] += np.einsum("ngc,gfc->ngf", split(x, 1)[source], split(w, 0)[tap])
        return y

    def conv_transpose(y, w):
        x = np.zeros(image.sized(len(y)), y.dtype)
        for at, tap, source in meetings:
            split(x, 1)[source] += np.einsum("ngf,gfc->ngc", split(y, 1)[at], split(w, 0)[tap])
        return x

    def conv_filters(x, y):
        w = np.zeros(filters.shape, x.dtype)
        for at, tap, source in meetings:
            split(w, 0)[tap] += np.einsum("ngc,ngf->gfc", split(x, 1)[source], split(y, 1)[at])
        return w

    settings = window | {"groups": groups}
    transposed = op("conv_transpose", **settings)
    add(f"conv{label}", [image, filters], op("conv", **settings), conv)
    in_bytes = [unsigned_bytes(*image.shape), signed_bytes(*filters.shape)]
    add(f"integer_conv{label}", in_bytes, op("integer_conv", **settings), lambda x, w: conv(x.astype("i"), w))
    add(f"conv_transpose{label}", [features, filters], lambda b, y, w: transposed(b, y, w, *sizes), conv_transpose)
    add(f"conv_filters{label}", [image, features], op("conv_filters", kernel=kernel, **settings), conv_filters)


_add_convolutions("", 2, 3, (5, 4), (3, 2), strides=(2, 1), pads=(1, 0, 1, 1), dilations=(1, 1))
_add_convolutions("/grouped", 4, 6, (8,), (2,), groups=2, strides=(2,), pads=(0, 1), dilations=(3,))
_add_convolutions("/pointwise", 3, 2, (2, 3), (1, 1), strides=(1, 1), pads=(0, 0, 0, 0), dilations=(1, 1))


def _add_pools(label, sizes, **window):
    counts, meetings = _meetings(sizes, **window)

    def pool(x, ufunc, start):
        y = np.full(x.shape[:2] + counts, start, x.dtype)
        for at, _, source in meetings:
            y[at] = ufunc(y[at], x[source])
        return y

    def argmax_pool(x):
        best, y = pool(x, np.maximum, 0), np.full(x.shape[:2] + counts, -1, np.int32)
        for at, _, source in reversed(meetings):
            y[at][x[source] == best[at]] = np.ravel_multi_index(source[1:], sizes)
        return y

    add(f"argmax_pool{label}", [ints(N, 2, *sizes, low=0, high=4)], op("argmax_pool", **window), argmax_pool)
    add(f"max_pool{label}", [real(N, 2, *sizes)], op("max_pool", **window), lambda x: pool(x, np.maximum, -np.inf))
    add(f"sum_pool{label}", [real(N, 2, *sizes)], op("sum_pool", **window), lambda x: pool(x, np.add, 0))


_add_pools("", (5, 4), kernel=(3, 2), strides=(2, 1), pads=(1, 0, 1, 1), dilations=(1, 1))
_add_pools("/ceil", (8,), kernel=(2,), strides=(2,), pads=(0, 0), dilations=(2,), ceil=True)

# Tensor arrays and control flow


def _array(b, *items):
    result = b.array(items[0].dtype)
    for item in items:
        result = b.append(result, item)
    return result


TWO = [real(N, 3), real(N, 3)]
add("array_create", [real(N)], lambda b, x: (b.array(x.dtype, [2]), -x), lambda x: ([], -x))
add("array_append", TWO, lambda b, x, y: _array(b, x, y, x), lambda x, y: [x, y, x])
add("array_length", TWO, lambda b, x, y: b.length(_array(b, x, y)), lambda x, y: np.int64(2))
add("array_read", [*TWO, number(-2)], lambda b, x, y, i: _array(b, x, y)[i], lambda x, y, i: x)
add(
    "array_write",
    [*TWO, number(1)],
    lambda b, x, y, i: b.update(b.update(_array(b, x), i, y), i - 1, x * y),
    lambda x, y, i: [x * y, y],
)
add(
    "array_insert",
    [*TWO, number(-1)],
    lambda b, x, y, i: op("array_insert")(b, _array(b, x, y), x * y, i),
    lambda x, y, i: [x, x * y, y],
)
add("array_pop", TWO, lambda b, x, y: b.pop(_array(b, x, y))[::-1], lambda x, y: (y, [x]))
add(
    "array_pop/at",
    [*TWO, number(-3)],
    lambda b, x, y, i: b.pop(_array(b, x, y, x * y), i),
    lambda x, y, i: ([y, x * y], x),
)
add("array_stack", TWO, lambda b, x, y: b.array_stack(_array(b, x, y), 1), lambda x, y: np.stack([x, y], 1))
add(
    "array_concat",
    [real(N, 3), real(2, 3)],
    lambda b, x, y: b.array_concat(_array(b, x, y, x)),
    lambda x, y: np.concatenate([x, y, x]),
)
add(
    "if",
    [*TWO, number(1)],
    lambda b, x, y, i: tuple(b.if_(flag, lambda: x * y, lambda: y[1:]) for flag in (i > 0, i < 0)),
    lambda x, y, i: (x * y, y[1:]),
)
add("lane", [number(3)], lambda b, n: b.emit(OPS["pir.lane"], n), lambda n: n)
add(
    "map",
    TWO,
    lambda b, x, y: map_lanes(b, b.dim(x, 0), lambda i: [b.sin(x[i]) * y[0]])[0],
    lambda x, y: np.sin(x) * y[0],
)
add(
    "while",
    [*TWO, number(3)],
    lambda b, x, y, n: b.while_(lambda i, h: i < n, lambda i, h: (i + 1, b.sin(h) * y), (0, x))[1],
    lambda x, y, n: np.sin(np.sin(np.sin(x) * y) * y) * y,
)
