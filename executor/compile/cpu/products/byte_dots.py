"""Exact sums of products of bytes, four to a 32-bit lane, with the best instructions that the host has."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pir.dialects.quantised import I8
from pir.dialects.types import I32, DType
from pir.executor.compile.cpu.llvm.code import Val, element_type, vector_of
from pir.executor.compile.cpu.target import target

I16 = np.dtype(np.int16)
Tile = Sequence[Sequence[Val]]
"""A vector of sums for each row and column."""


class Step(NamedTuple):
    """Four terms of a tile. The functions load them as 32-bit lanes, and are called as late as can be, to spare registers."""

    columns: Callable[[], Sequence[Val]]
    row: Callable[[int], Val]


def has_vnni() -> bool:
    """Whether one x86 instruction adds four products to each lane of a whole vector, and never saturates."""
    return ("avx512vnni" if target().vector_bytes == 64 else "avxvnni") in target().features


def has_pairs() -> bool:
    """Whether `byte_pairs` and `short_pairs` take whole vectors."""
    return ("avx512bw" if target().vector_bytes == 64 else "avx2") in target().features


def byte_pairs(unsigned: Val, signed: Val) -> Val:
    """`vpmaddubsw`: each 16-bit lane gets the sum of two products of bytes, which saturates."""
    name = "avx512.pmaddubs.w.512" if target().vector_bytes == 64 else "avx2.pmadd.ub.sw"
    return _in_x86(name, I16, as_lanes(unsigned, I8), as_lanes(signed, I8))


def short_pairs(x: Val, y: Val) -> Val:
    """`vpmaddwd`: each 32-bit lane gets the sum of two products of int16."""
    name = "avx512.pmaddw.d.512" if target().vector_bytes == 64 else "avx2.pmadd.wd"
    return _in_x86(name, I32, as_lanes(x, I16), as_lanes(y, I16))


def _in_x86(name: str, dtype: DType, *operands: Val) -> Val:
    return operands[0].f.call(f"llvm.x86.{name}", dtype, *operands, lanes=target().vector_bytes // dtype.itemsize)


def vnni_dots(total: Val, unsigned: Val, signed: Val) -> Val:
    """`vpdpbusd`. LLVM 20 wants the bytes in 32-bit lanes, and later releases take that form too."""
    return _in_x86(f"avx512.vpdpbusd.{32 * total.lanes}", I32, total, unsigned, signed)


def signed_dots(total: Val, x: Val, y: Val) -> Val:
    """Arm's `sdot`, whose operands are both signed."""
    return total.f.call("llvm.aarch64.neon.sdot.v4i32.v16i8", I32, total, as_lanes(x, I8), as_lanes(y, I8), lanes=4)


def add_dots(totals: Tile, step: Step, unsigned_columns: bool) -> Tile:
    """One side has signed bytes, and the other unsigned ones."""

    def over_tile(totals: Tile, add: Callable[[Val, Val, Val], Val], half: int | None = None) -> Tile:
        def prepared(x: Val, unsigned: bool) -> Val:
            return x if half is None else every_other_byte(x, half, unsigned)

        columns, new = [prepared(x, unsigned_columns) for x in step.columns()], []
        for index, row in enumerate(totals):
            x = prepared(step.row(index), not unsigned_columns)
            pairs = [(w, x) if unsigned_columns else (x, w) for w in columns]
            new.append([in_turn(add(total, *pair)) for total, pair in zip(row, pairs, strict=True)])
        return new

    if has_vnni():
        return over_tile(totals, vnni_dots)
    if "dotprod" in target().features:
        return over_tile(totals, _neon)
    if not has_pairs():
        return over_tile(totals, _plain)
    for half in range(2):  # the instruction on bytes would saturate
        totals = over_tile(totals, lambda t, u, s: t + short_pairs(u, s), half)
    return totals


def in_turn(x: Val) -> Val:
    """`x`, computed before what follows. LLVM would else regroup the integer sums, and run out of registers."""
    return x.f.emit(f'call {x.type} asm sideeffect "", "=v,0"({x})', x.dtype, x.lanes) if target().is_x86 else x


def as_lanes(x: Val, dtype: DType) -> Val:
    """The same bits, in lanes of `dtype`."""
    lanes = x.lanes * x.dtype.itemsize // dtype.itemsize
    return x.f.pure(f"bitcast {x} to {vector_of(element_type(dtype), lanes)}", dtype, lanes)


def _byte(x: Val, number: int, unsigned: bool) -> Val:
    """One byte of each lane, widened to the lane."""
    top = 8 * x.dtype.itemsize - 8
    return (x >> 8 * number).masked(255) if unsigned else (x << top - 8 * number) >> top


def every_other_byte(x: Val, half: int, unsigned: bool) -> Val:
    return _byte(as_lanes(x, I16), half, unsigned)


def _plain(total: Val, unsigned: Val, signed: Val) -> Val:
    for number in range(4):
        total = total + _byte(unsigned, number, True) * _byte(signed, number, False)
    return total


def _neon(total: Val, unsigned: Val, signed: Val) -> Val:
    """Its instruction takes two signed operands, so the highest bit, which it reads as -128, is summed apart."""
    x, zero = as_lanes(unsigned, I8), total.f.constant(0, I32, 4)
    return signed_dots(total, x.masked(127), signed) - signed_dots(zero, x.masked(-128), signed)
