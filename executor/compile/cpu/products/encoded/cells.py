"""What the kernels know of a weight: where its codes and scales lie in a panel, and how to read them.

A *cell* is some terms of each column of a panel. Its codes are in words of four bytes, with the same word of all columns
side by side. A shift and a mask turn a vector of words into a *step*: four codes of each column, one in each byte.
A cell's terms are cut into *spans*, whose activations are rounded together, and those into *runs*, which share a scale.
"""

from __future__ import annotations

import functools
import math
from collections import defaultdict
from collections.abc import Callable
from ctypes import Structure, c_void_p
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from pir.dialects.quantised import I8, U8
from pir.dialects.types import F16, F32, I32, DType
from pir.executor.compile.cpu.kernels.decoding import half_from_bits, meaning
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Fields, Int, Val
from pir.executor.compile.cpu.products.byte_dots import as_lanes, has_pairs
from pir.executor.compile.cpu.products.gemm import panel_width
from pir.executor.compile.cpu.target import target
from pir.weights.encodings import Encoding, Field, Half, Integers, bits_at
from pir.weights.interleaved import WORD, can_interleave, planes_in_cells

MOST_TERMS = 256
"""The most terms of a cell that are written out one by one, and that are summed in floats before they are scaled."""
SPAN = 32
"""As in the definition of `pir.encoded_matmul`."""
SCALES_AHEAD = 512
"""Scales that lie apart from the codes are fetched this many bytes before they are read."""


class Part(NamedTuple):
    """Some bits of a step's codes. They are `shift` bits up in each byte of the word that is `word` bytes into a column."""

    word: int
    shift: int
    width: int


class Codes(NamedTuple):
    """The codes of a *stretch*: the part of a cell that a kernel writes out with no loop."""

    steps: tuple[tuple[Part, ...], ...]
    """The parts of each, from the low bits up."""
    terms: tuple[int, ...]
    """Which term each byte of each step is."""
    size: int
    """How many bytes each column has."""
    signed: bool
    zero: int
    table: tuple[int, ...] | None

    @property
    def bits(self) -> int:
        return sum(part.width for part in self.steps[0])

    @property
    def is_wide(self) -> bool:
        """Whether it matters if a step's bytes are read with a sign."""
        return self.bits == 8 or self.table is not None

    def zero_as(self, signed: bool) -> int:
        """The byte that means 0, in a step that was read with or without a sign."""
        return self.zero + 128 * (self.signed - signed) if self.is_wide else self.zero

    def stored(self, number: int, word_at: Callable[[int], Val]) -> Val:
        """The stored numbers of a step."""
        total, low = None, 0
        for word, shift, width in self.steps[number]:
            x = _moved(word_at(word), shift, low)
            if width < 8:
                x = x.masked(_in_each_byte(((1 << width) - 1) << low))
            total, low = x if total is None else total | x, low + width
        assert total is not None
        return total

    def step(self, number: int, word_at: Callable[[int], Val], signed: bool) -> Val:
        x = self.stored(number, word_at)
        if self.table is not None:
            return _looked_up(x, [entry if signed else entry ^ 0x80 for entry in self.table])
        if self.is_wide and signed != self.signed:
            return _flipped(x, 0x80)
        return _flipped(x, self.zero) if self.signed and not self.is_wide else x


def shifted_down(x: Val, count: int) -> Val:
    """With zeros shifted in."""
    return x.f.pure(f"lshr {x}, {x.f.constant(count, x.dtype, x.lanes).ref}", x.dtype, x.lanes) if count else x


def _moved(x: Val, old: int, new: int) -> Val:
    """With its bit `old` at `new`."""
    return shifted_down(x, old - new) if old >= new else x << new - old


def _in_each_byte(byte: int) -> int:
    return int.from_bytes(bytes([byte]) * WORD, "little", signed=True)


def _flipped(x: Val, bit: int) -> Val:
    s = Lanes(x.f, x.lanes)
    return s.op("xor", x, s.constant(_in_each_byte(bit), I32))


def _looked_up(x: Val, table: list[int]) -> Val:
    """Each byte of `x` picks one of up to 16."""
    f, index = x.f, as_lanes(x, I8)
    entries = [(entry + 128) % 256 - 128 for entry in table]
    if has_pairs() or not target().is_x86:
        names = {16: "aarch64.neon.tbl1.v16i8", 32: "x86.avx2.pshuf.b", 64: "x86.avx512.pshuf.b.512"}
        repeated = ", ".join(f"i8 {entries[i % len(entries)]}" for i in range(index.lanes))
        known = Val(f, f"<{repeated}>", I8, index.lanes)
        return as_lanes(f.call(f"llvm.{names[index.lanes]}", I8, known, index, lanes=index.lanes), I32)
    choices = [f.constant(entry, I8, index.lanes) for entry in entries]
    for bit in range(len(entries).bit_length() - 1):
        is_set = index.masked(1 << bit) != 0
        choices = [f.select(is_set, odd, even) for even, odd in zip(choices[::2], choices[1::2], strict=True)]
    return as_lanes(choices[0], I32)


def _codes_of(field: Integers, size: int) -> Codes:
    """Each plane of `field` must fill whole words, and put four codes at each shift of a word."""
    starts = [min(plane.at(i) for i in range(field.count)) // 8 for plane in field.planes]
    steps: defaultdict[tuple[Part, ...], list[int]] = defaultdict(list)
    for term in range(field.count):
        places = [(plane.at(term), plane.width, start) for plane, start in zip(field.planes, starts, strict=True)]
        parts = (Part(at // 8 - (at // 8 - start) % WORD, at % 8, width) for at, width, start in places)
        steps[tuple(parts)].append(term)
    terms = tuple(term for step in steps.values() for term in step)
    if field.table is not None:
        return Codes(tuple(steps), terms, size, True, 0, tuple(map(int, field.table)))
    bias = 1 << field.bits - 1 if field.signed and field.bits < 8 else 0
    return Codes(tuple(steps), terms, size, field.signed, field.zero + bias, None)


class Scaling(NamedTuple):
    """A run's weights are `scale * (codes - zero) - least`."""

    scale: Val
    zero: Val | None = None
    least: Val | None = None


@dataclass(frozen=True)
class Cells:
    """A cell has `repeats` stretches. If that is more than one, it is a single run."""

    name: str
    width: int
    """How many columns a panel has."""
    codes: Codes
    repeats: int
    span: int
    run: int
    has_zeros: bool
    has_leasts: bool

    @property
    def terms(self) -> int:
        return len(self.codes.terms) * self.repeats

    @property
    def nbytes(self) -> int:
        return self.codes.size * self.repeats * self.width

    @property
    def run_steps(self) -> int:
        """How many steps of one stretch a run has."""
        return self.run // self.repeats // WORD

    def word(self, cell: Val, repeat: Int, word: int, column: Int, lanes: int) -> Val:
        stretch = cell.at(repeat * self.codes.size * self.width + WORD * column, 1)
        return cell.f.load(stretch.at(word * self.width, 1), I32, lanes)

    def scaling(self, product: Fields, cell: Val, number: Int, run: int, column: Int, lanes: int) -> Scaling:
        """That of a run of the cell at the address `cell`, which is the weight's cell of that `number`."""
        raise NotImplementedError

    def fetch_scales(self, product: Fields, number: Int) -> None:
        """Prefetches those that lie apart from the codes."""


@dataclass(frozen=True)
class EncodedCells(Cells):
    """Those of the layout `Interleaved`."""

    encoding: Encoding

    def scaling(self, product: Fields | None, cell: Val, number: Int, run: int, column: Int, lanes: int) -> Scaling:
        s, encoding = Lanes(cell.f, lanes), self.encoding

        def product_of(*fields: Field | None) -> Val:
            values = [_value(x, run * self.run * x.count // self.terms, cell, column, lanes) for x in fields if x]
            return functools.reduce(functools.partial(s.op, "mul"), values)

        scale = product_of(encoding.d, encoding.scales)
        if encoding.m is None:
            return Scaling(scale)
        least = product_of(encoding.m, encoding.leasts)
        return Scaling(scale, least=s.op("neg", least) if encoding.adds else least)


def _value(field: Field, index: int, cell: Val, column: Int, lanes: int) -> Val:
    """One number of a field, in float32."""
    f, s, width = cell.f, Lanes(cell.f, lanes), panel_width(F32)
    if isinstance(field, Half):
        return _load_half(cell.at(2 * column, 1).at(field.offset * width, 1), lanes)
    pieces: list[tuple[int, int]] = []
    for plane in field.planes:  # planes that follow each other in one byte are read as one
        if pieces and sum(pieces[-1]) == plane.at(index) and plane.at(index) % 8:
            pieces[-1] = pieces[-1][0], pieces[-1][1] + plane.width
        else:
            pieces.append((plane.at(index), plane.width))
    stored, low = s.constant(0, I32), 0
    for position, bits in pieces:
        x = s.cast(f.load(cell.at(column, 1).at(position // 8 * width, 1), U8, lanes), I32)
        stored, low = stored | _moved(x, position % 8, low).masked(((1 << bits) - 1) << low), low + bits
    return meaning(field, stored)


def _load_half(pointer: Val, lanes: int) -> Val:
    f, s = pointer.f, Lanes(pointer.f, lanes)
    if target().converts_float16:
        return s.cast(f.load(pointer, F16, lanes), F32)
    return half_from_bits(s.cast(f.load(pointer, np.dtype(np.uint16), lanes), I32))


@functools.cache
def has_cells(encoding: Encoding) -> bool:
    """Whether the kernels can be derived from this row. A table of codes must have up to 16 signed bytes."""
    table, run = encoding.codes.table, math.gcd(encoding.run, SPAN)
    is_bytes = table is None or (len(table) <= 16 and all(entry in range(-128, 128) for entry in table))
    return is_bytes and encoding.block <= MOST_TERMS and run % WORD == 0 and can_interleave(encoding)


def encoded_cells(encoding: Encoding) -> EncodedCells:
    return _encoded_cells(encoding, panel_width(F32))


@functools.cache
def _encoded_cells(encoding: Encoding, width: int) -> EncodedCells:
    codes = _codes_of(replace(encoding.codes, planes=planes_in_cells(encoding)), encoding.size)
    span, run = math.gcd(encoding.block, SPAN), math.gcd(encoding.run, SPAN)
    return EncodedCells(encoding.name, width, codes, 1, span, run, False, encoding.m is not None, encoding)


class Tables(Structure):
    """`Product.of_b` for `BlockCells`."""

    _fields_ = [("scales", c_void_p), ("zeros", c_void_p)]


@dataclass(frozen=True)
class BlockCells(Cells):
    """Those of `pir.block_matmul`, whose codes, scales and zero points are three arrays in `Panels`."""

    scales: DType
    zeros: DType | None
    per_block: int
    """How many cells share a scale."""

    def _place(self, table: Val, dtype: DType, number: Int) -> Val:
        return table.at(number // self.per_block * self.width, dtype.itemsize)

    def scaling(self, product: Fields, cell: Val, number: Int, run: int, column: Int, lanes: int) -> Scaling:
        def read(table: Val, dtype: DType) -> Val:
            place = self._place(table, dtype, number).at(column, dtype.itemsize)
            return Lanes(cell.f, lanes).cast(cell.f.load(place, dtype, lanes), F32)

        tables = product.of_b.record(Tables)
        return Scaling(read(tables.scales, self.scales), None if self.zeros is None else read(tables.zeros, self.zeros))

    def fetch_scales(self, product: Fields, number: Int) -> None:
        place = self._place(product.of_b.record(Tables).scales, self.scales, number)
        place.f.prefetch(place.at(SCALES_AHEAD, 1), self.scales.itemsize * self.width)


def block_cells(bits: int, signed: bool, words: int, rounded: bool, scales: DType, zeros: DType | int) -> BlockCells:
    """A block of one column fills `words` words. `zeros` is a number where all are the same."""
    per_word = 8 * WORD // bits
    if rounded:
        in_cell, in_stretch = words, math.gcd(words, SPAN // per_word)
    else:
        in_cell, in_stretch = max(n for n in range(1, MOST_TERMS // per_word + 1) if words % n == 0), 1
    zero, table = (zeros, None) if isinstance(zeros, int) else (0, zeros)
    codes = _codes_of(Integers(in_stretch * per_word, (bits_at(0, bits),), zero, signed), in_stretch * WORD)
    name = f"blocks_{bits}_{signed}_{words}_{scales}_{zeros}".replace("-", "minus")
    terms, repeats = in_cell * per_word, in_cell // in_stretch
    common = name, panel_width(F32), codes, repeats, terms, terms, table is not None, False
    return BlockCells(*common, scales, table, words // in_cell)
