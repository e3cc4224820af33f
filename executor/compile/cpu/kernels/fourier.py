"""The fast Fourier transform, for every length.

A length with no prime factor above 5 goes through Stockham's stages, which need no reordering. Any other becomes a
convolution with a chirp, by Bluestein's identity, which two transforms of a power of two carry out.

Real and imaginary parts lie apart, so swapping the two gives the inverse transform. A group of rows is interleaved, so
that the first stages fill vectors too.
"""

from __future__ import annotations

import cmath
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.dialects.fourier import RADICES, TransformOp
from pir.dialects.types import F64, I64, DType
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.loops import Stream, span, unravel, vector_lanes
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.kernels.scratch import Call, launch_with_scratch, routine, scratch
from pir.executor.compile.cpu.llvm.code import PTR, Function, Int, Val
from pir.executor.compile.cpu.support import libc

GROUP_ELEMENTS = 1 << 14
"""A group of rows has at most this many numbers, which stay in the cache."""
FAR_APART = 16
"""Numbers of a row that are further apart than this share no cache line."""
FINE_TURNS = 32
"""Only one root of unity in this many needs a sine and a cosine of its own."""

Complex = tuple[Val, Val]


class _Planes(NamedTuple):
    """Complex numbers in memory."""

    real: Val
    imaginary: Val

    def load(self, dtype: DType, i: Int, lanes: int = 1) -> Complex:
        x, y = (plane.f.load(plane.at(i, dtype.itemsize), dtype, lanes) for plane in self)
        return x, y

    def store(self, i: Int, z: Sequence[Val]) -> None:
        for plane, part in zip(self, z, strict=True):
            plane.f.store(plane.at(i, part.dtype.itemsize), part)

    def clear(self, dtype: DType, count: Int) -> None:
        for plane in self:
            libc.memset(plane.f, plane, 0, count * dtype.itemsize)

    @property
    def swapped(self) -> _Planes:
        return _Planes(self.imaginary, self.real)


def _carved(memory: Val, dtype: DType, size: Int, count: int) -> list[_Planes]:
    return [_Planes(*(memory.at((2 * i + part) * size, dtype.itemsize) for part in range(2))) for i in range(count)]


def _times(s: Lanes, z: Complex, w: Complex) -> Complex:
    (a, b), (c, d) = z, w
    return s.op("sub", s.op("mul", a, c), s.op("mul", b, d)), s.op("add", s.op("mul", a, d), s.op("mul", b, c))


def _turned(f: Function, steps: Int, whole: Int) -> Complex:
    """exp(-2πi steps / whole), in float64."""
    s, steps = Lanes(f), f.select(2 * steps > whole, steps - whole, steps)  # a smaller angle is rounded less
    angle = s.op(
        "mul", s.op("div", s.cast(f.value(steps), F64), s.cast(f.value(whole), F64)), s.constant(-2 * math.pi, F64)
    )
    return s.op("cos", angle), s.op("sin", angle)


def _butterfly(s: Lanes, points: Sequence[Complex]) -> list[Complex]:
    """The transform of a few points, by its definition."""

    def plus(total: Val, factor: float, x: Val) -> Val:
        if math.isclose(abs(factor), 1):
            return s.op("add" if factor > 0 else "sub", total, x)
        return total if abs(factor) < 1e-9 else s.f.intrinsic("fmuladd", s.constant(factor, x.dtype), x, total)

    results = []
    for frequency in range(len(points)):
        real, imaginary = points[0]
        for k, (a, b) in enumerate(points[1:], 1):
            w = cmath.exp(-2j * math.pi * math.remainder(k * frequency, len(points)) / len(points))
            real, imaginary = plus(plus(real, w.real, a), -w.imag, b), plus(plus(imaginary, w.real, b), w.imag, a)
        results.append((real, imaginary))
    return results


def _lanes(dtype: DType) -> int:
    return vector_lanes() * 4 // dtype.itemsize


_Progress = tuple[Val, Int, _Planes, _Planes]
"""The length of the transforms that are left, their number, where their input is, and where their output goes."""


def _stages(dtype: DType, f: Function, parameters: Sequence[Val]) -> None:
    """Transforms `group` interleaved rows of `size` numbers in place. `roots` has the `size` roots of unity."""
    data, spare, roots = (_Planes(*parameters[i : i + 2]) for i in (0, 2, 4))
    size, group = parameters[6:]

    def stage(radix: int, state: _Progress) -> _Progress:
        """Splits each of `done` transforms of `length` into `radix` shorter ones."""
        length, done, source, target = state
        rest, run = length // radix, done * group

        def column(j: Val) -> None:
            twiddles = [roots.load(dtype, j * k * done) for k in range(1, radix)]

            def step(i: Int, width: int) -> None:
                s = Lanes(f, width)
                first, *others = _butterfly(
                    s, [source.load(dtype, i + run * (j + rest * k), width) for k in range(radix)]
                )
                for k, z in enumerate([first, *map(functools.partial(_times, s), others, twiddles)]):
                    target.store(i + run * (radix * j + k), z)

            span(f, 0, run, [*dict.fromkeys((_lanes(dtype), min(_lanes(dtype), 4), 1))], step)

        f.loop(0, rest, column)
        return rest, done * radix, target, source

    def stages(state: _Progress, radix: int) -> _Progress:
        return f.repeat(state, lambda state: state[0] % radix == 0, functools.partial(stage, radix))

    start: _Progress = size, 1, data, spare
    result = functools.reduce(stages, RADICES, start)[2]
    with f.when(result.real != data.real):
        for target, source in zip(data, result, strict=True):
            libc.memmove(f, target, source, size * group * dtype.itemsize)


def _scale(dtype: DType, f: Function, parameters: Sequence[Val]) -> None:
    """Multiplies the first `count` numbers of `group` interleaved rows by those of a table."""
    data, table, (count, group) = _Planes(*parameters[:2]), _Planes(*parameters[2:4]), parameters[4:]

    def step(i: Val) -> None:
        factor = table.load(dtype, i)

        def multiply(at: Int, width: int) -> None:
            data.store(at, _times(Lanes(f, width), data.load(dtype, at, width), factor))

        span(f, i * group, (i + 1) * group, [_lanes(dtype), 1], multiply)

    f.loop(0, count, step)


def _fill_roots(f: Function, dtype: DType, roots: _Planes, size: Val) -> None:
    s, (fine,) = Lanes(f), _carved(f.alloca(2 * FINE_TURNS * F64.itemsize), F64, FINE_TURNS, 1)
    f.loop(0, f.min(size, FINE_TURNS), lambda i: fine.store(i, _turned(f, i, size)))

    def block(first: Val) -> None:
        coarse = _turned(f, first, size)

        def root(i: Val) -> None:
            roots.store(first + i, [s.cast(part, dtype) for part in _times(s, coarse, fine.load(F64, i))])

        f.loop(0, f.min(size - first, FINE_TURNS), root)

    f.loop(0, size, block, step=FINE_TURNS)


def _fill_chirp(f: Function, dtype: DType, chirp: _Planes, response: _Planes, length: Val, size: Val) -> None:
    """`chirp` is exp(-πi j² / length). `response` is its conjugate on both sides of 0, over `size`."""
    s = Lanes(f)
    response.clear(dtype, size)

    def step(j: Val, square: Int) -> Int:
        real, imaginary = _turned(f, square, 2 * length)
        chirp.store(j, [s.cast(real, dtype), s.cast(imaginary, dtype)])
        conjugate = [s.cast(s.op("div", x, s.cast(size, F64)), dtype) for x in (real, s.op("neg", imaginary))]
        for at in (j, -j & (size - 1)):
            response.store(at, conjugate)
        return (square + 2 * j + 1) % (2 * length)

    f.loop(0, length, step, 0)


def inner_size(f: Function, length: Val) -> Val:
    """The length that goes through the stages."""

    def without(rest: Val, radix: int) -> Val:
        return f.repeat(rest, lambda rest: rest % radix == 0, lambda rest: rest // radix)

    is_smooth = functools.reduce(without, RADICES, length) == 1
    return f.select(is_smooth, length, f.value(1 << (2 * length - 2).bit_length()))


class _Rows(NamedTuple):
    source: Stream
    target: Stream
    outer: Sequence[Val]
    tables: Val
    given: Val
    """The numbers in a row of the source. Zeros stand for the rest."""
    parts: Val
    """1 for real numbers, and 2 for complex ones."""
    length: Val
    size: Val
    most: Val
    """The rows in a group."""


def _each_element(
    f: Function,
    x: Stream,
    outer: Sequence[Val],
    start: Val,
    group: Val,
    length: Val,
    action: Callable[[Stream, Val, Val], None],
) -> None:
    """Calls `action(line, row, i)` for a group of rows. Where those are columns in memory, it goes across them first."""
    like, starts = x.moved([0] * len(outer)), f.alloca(_lanes(x.dtype) * WORD)
    f.loop(0, group, lambda row: starts.__setitem__(row, x.moved(unravel(start + row, outer)).data))

    def along(row: Val) -> None:
        line = like._replace(data=starts.pointer(row))
        f.loop(0, length, lambda i: action(line, row, i))

    def across(i: Val) -> None:
        f.loop(0, group, lambda row: action(like._replace(data=starts.pointer(row)), row, i))

    f.branch(like.strides[0] > FAR_APART, lambda: f.loop(0, length, across), lambda: f.loop(0, group, along))


def _stages_routine(e: Emitter, dtype: DType) -> Call:
    return routine(e, ("dft stages", dtype), [PTR] * 6 + [I64] * 2, functools.partial(_stages, dtype))


def fill_tables(e: Emitter, dtype: DType, tables: Val, length: Val, size: Val) -> None:
    """As `FourierTablesOp` lays them out."""
    stages = _stages_routine(e, dtype)

    def prepare(f: Function, arguments: tuple[Val, Val, Val], first: Val, end: Val) -> None:
        tables, length, size = arguments
        roots, chirp, response, spare = _carved(tables, dtype, size, 4)
        _fill_roots(f, dtype, roots, size)
        with f.when(size != length):
            _fill_chirp(f, dtype, chirp, response, length, size)
            stages(f, *response, *spare, *roots, size, 1)

    e.launch(("dft tables", dtype), (tables, length, size), prepare, 1, 10 * size, parallel=False)


def transform(e: Emitter, op: TransformOp, x: Tensor, out: Tensor, kept: Tensor | None = None) -> None:
    """`kept` has the tables, if they are there already."""
    f, dtype = e.f, x.dtype
    stages = _stages_routine(e, dtype)
    scale = routine(e, ("dft scale", dtype), [PTR] * 4 + [I64] * 2, functools.partial(_scale, dtype))

    def kernel(f: Function, arguments: _Rows, first: Val, end: Val, memory: Val) -> None:
        source, target, outer, tables, given, parts, length, size, most = arguments
        roots, chirp, response = _carved(tables, dtype, size, 3)
        data, spare = _carved(memory, dtype, size * most, 2)
        numbers = data.swapped if op.inverse else data

        def rows(start: Val) -> None:
            group = f.value(f.min(most, end - start))

            def read(part: int) -> None:
                def element(line: Stream, row: Val, i: Val) -> None:
                    f.store(numbers[part].at(i * group + row, dtype.itemsize), line.moved([i]).load(part))

                _each_element(f, source, outer, start, group, given, element)

            def write(line: Stream, row: Val, i: Val) -> None:
                line.moved([i]).store(f.pack(numbers.load(dtype, i * group + row)))

            def convolve() -> None:
                scale(f, *data, *chirp, length, group)
                stages(f, *data, *spare, *roots, size, group)
                scale(f, *data, *response, size, group)
                stages(f, *data.swapped, *spare, *roots, size, group)
                scale(f, *data, *chirp, length, group)

            data.clear(dtype, size * group)
            read(0)
            with f.when(parts == 2):
                read(1)
            f.branch(size == length, lambda: stages(f, *data, *spare, *roots, size, group), convolve)
            _each_element(f, target, outer, start, group, length, write)

        f.loop(first, end, rows, step=most)

    rows = e.unless_empty(out.shape, e.product(outer := out.shape[:-2]))
    length = f.value(f.select(rows > 0, out.shape[-2], 1))
    size = inner_size(f, length)
    most = f.max(1, f.min(f.min(rows, _lanes(dtype)), GROUP_ELEMENTS // size))
    source, target = (Stream(t.data, dtype, t.strides).general(len(t.shape) - 1) for t in (x, out))
    numbers = [*map(f.value, (f.min(x.shape[-2], length), x.shape[-1], length, size, most))]

    def launch(tables: Val) -> None:
        arguments = _Rows(source, target, [*map(f.value, outer)], tables, *numbers)
        nbytes = 4 * size * most * dtype.itemsize
        launch_with_scratch(e, ("dft", op.inverse), arguments, kernel, rows, rows * size * size.bit_length(), nbytes)

    if kept is not None:
        fits = (kept.shape[2] == size) & (kept.shape[0] == f.select(size == length, 1, 4)) & (kept.shape[1] == 2)
        e.fail_if((rows > 0) & ((fits & kept.is_row_major()) == 0), "the tables are not those of this length")
        return launch(kept.data)
    with scratch(e, f.select(size == length, 2, 8) * size, dtype.itemsize) as tables:
        fill_tables(e, dtype, tables, length, size)
        launch(tables)
