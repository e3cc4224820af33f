"""Decodes blocks as a file stores them, for any encoding. Where each number lies is known as the code is written."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from pir.dialects.types import F32, I32
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Tensor
from pir.executor.compile.cpu.kernels.loops import Stream, each_index
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int, Val
from pir.weights.encodings import Encoding, Field, Half, Integers

U8 = np.dtype(np.uint8)
LANES = 16


@dataclass(frozen=True, eq=False)
class _Real:
    """Floats, with the operators that an encoding's rule uses."""

    value: Val

    def _with(self, primitive: str, other: _Real) -> _Real:
        lanes = Lanes(self.value.f, max(self.value.lanes, other.value.lanes))
        return _Real(lanes.op(primitive, self.value, other.value))

    def __add__(self, other: _Real) -> _Real:
        return self._with("add", other)

    def __sub__(self, other: _Real) -> _Real:
        return self._with("sub", other)

    def __mul__(self, other: _Real) -> _Real:
        return self._with("mul", other)


def _numbers(f: Function, numbers: Sequence[int]) -> Val:
    if len(numbers) == 1:
        return f.constant(numbers[0], I32)
    return Val(f, f"<{', '.join(f'i32 {n}' for n in numbers)}>", I32, len(numbers))


def _bytes(block: Stream, places: Sequence[int]) -> Val:
    """As int32. It reads nothing outside the block."""
    f, low = block.data.f, min(places)
    x = block.load(low, max(places) - low + 1)
    if x.lanes > 1:
        x = f.picked(x, [place - low for place in places])
    return Lanes(f, len(places)).cast(f.splat(x, len(places)), I32)


def _half(block: Stream, field: Half) -> Val:
    return half_from_bits(_bytes(block, [field.offset]) | _bytes(block, [field.offset + 1]) << 8)


def half_from_bits(bits: Val) -> Val:
    """The float16 in the low bits of each 32-bit lane, as float32. It uses integers, which every CPU has."""
    f, s = bits.f, Lanes(bits.f, bits.lanes)
    rest = bits.masked(0x7FFF)
    tiny = f.convert("bitcast", s.op("mul", s.cast(rest, F32), s.constant(2.0**-24, F32)), I32)
    usual = f.select(rest >= 0x7C00, (rest << 13) + (224 << 23), (rest << 13) + (112 << 23))
    return f.convert("bitcast", f.select(rest < 0x400, tiny, usual) | bits >> 15 << 31, F32)


def _integers(block: Stream, field: Integers, numbers: range) -> Val:
    f, low = block.data.f, 0
    s = Lanes(f, len(numbers))
    stored = s.constant(0, I32)
    for plane in field.planes:
        places, shifts = (x[numbers].tolist() for x in field.places(plane))
        stored |= (_bytes(block, places) >> _numbers(f, shifts)).masked((1 << plane.width) - 1) << low
        low += plane.width
    return meaning(field, stored)


def meaning(field: Integers, stored: Val) -> Val:
    """What stored numbers, one in each 32-bit lane, stand for."""
    f, s = stored.f, Lanes(stored.f, stored.lanes)
    if field.table is not None:
        table = f.data(field.meanings.tobytes())
        return f.pack([f.load(table.at(f.part(stored, lane, 1), 4), F32) for lane in range(s.lanes)])
    if field.signed:
        stored = stored << 32 - field.bits >> 32 - field.bits
    return s.cast(stored - field.zero, F32)


def decode(e: Emitter, row: Encoding, blocks: Tensor, out: Tensor) -> None:
    """`out` is row-major."""
    lanes = math.gcd(LANES, row.run)

    def kernel(f: Function, arguments: tuple[Stream, Val, Sequence[Val]], first: Val, end: Val) -> None:
        source, target, sizes = arguments

        def one_block(index: list[Int], flat: Int) -> None:
            block, read = source.moved(index), dict[tuple[Field, int], _Real]()
            for start in range(0, row.block, lanes):

                def value(field: Field, start: int = start) -> _Real:
                    number = start * field.count // row.block
                    if (field, number) not in read:
                        numbers = range(number, number + (lanes if field is row.codes else 1))
                        x = _half(block, field) if isinstance(field, Half) else _integers(block, field, numbers)
                        read[field, number] = _Real(x)
                    return read[field, number]

                f.store(target.at(flat * row.block + start, F32.itemsize), row.rule(value).value)

        each_index(f, first, end, sizes, one_block)

    *lead, nbytes = blocks.shape
    sizes, step = [*lead, nbytes // row.size], blocks.strides[-1]
    source = Stream(blocks.data, U8, (*blocks.strides[:-1], step * row.size, step)).general(len(sizes))
    count = e.product(sizes)
    arguments = source, out.data, [e.f.value(size) for size in sizes]
    e.launch(("decode", row), arguments, kernel, count, count * row.block)
