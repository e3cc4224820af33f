"""The rules on a block's size that every tier follows: the passes, the interpreter, native code and CUDA.

Each is written in operators alone, so that it runs on Python's integers and on the registers of generated code. Never
branch on an argument. `larger` is the `max` of whichever they are.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import cast

from pir.base.symbols import N

Larger = Callable[[int | N, int | N], int | N]
_of_integers = cast(Callable[[object, object], int], max)

ALIGNMENT = 64
MOST_BYTES = 1 << 56
"""No tensor is larger, even a view, and even with its sizes of 0 counted as 1. So sums of sizes never wrap around."""
TOO_LARGE = "out of memory: shape {} is too large"
MANY_GROWING, GROWTH_BYTES = 8, 64 << 10
"""Each move of a growing value costs an allocation. Where this many grow together, as a model's caches do, they take
larger steps while they are small."""
PIN_RATIO, PIN_FLOOR = 8, 1024
LOOSE_BYTES, BLOCK_COST = 8 << 10, 256
"""A tensor array's element of up to this size may move onto a shared page; and about what a block costs beside its size."""
SMALL_OUTPUT = 4096
"""Copying this many bytes out costs less than allocating the block again in the next run."""
MANY_OUTPUTS = 4


def in_steps(n: int | N, bits: int, least: int | N, larger: Larger[N] = _of_integers) -> int | N:
    """`n`, rounded up to a multiple of `least` that has at most `bits` significant bits."""
    step = larger(1 << larger(larger(n - 1, 0).bit_length() - bits, 0), least)
    return (n + step - 1) & -step


def size_class(nbytes: int | N, larger: Larger[N] = _of_integers) -> int | N:
    """The size of the block for `nbytes`: a multiple of 64, with 32 steps to each doubling, so at most 3% over."""
    return larger(in_steps(nbytes, 6, ALIGNMENT, larger), ALIGNMENT)


def most_reserved(highest: int | N, larger: Larger[N] = _of_integers) -> int | N:
    """What a pool may hold, with its idle blocks, if `highest` is the most that was ever live in it."""
    return highest + larger(24 << 10, highest >> 5)


def about_fills(size: int | N, nbytes: int | N) -> int | N:
    """Whether an output of `nbytes` may take its block of `size` along to the caller."""
    return size <= nbytes + nbytes // 3 + SMALL_OUTPUT


def spare_length(length: int | N, larger: Larger[N] = _of_integers, stride: int | N = 0) -> int | N:
    """The length to make room for when a value grows: 4 steps to each doubling, so at most 25% over.

    With a `stride`, it doubles instead, for as long as that adds no more than this length.
    """
    least = 1 << (larger(0 - larger(1 - length, 0 - stride), 1).bit_length() - 1)
    return in_steps(length, 3, least, larger)


def may_take_over(size: int | N, nbytes: int | N) -> int | N:
    """Whether a result of `nbytes` may be written in place into a block of `size`: it must fill about half."""
    return size // 2 <= nbytes + ALIGNMENT // 2


def may_grow_into(size: int | N, nbytes: int | N) -> int | N:
    """Whether a concat may grow to `nbytes` within its block of `size`. One that has shrunk a lot moves out."""
    return (nbytes <= size) & (size // 3 <= nbytes + ALIGNMENT)


def pins(size: int | N, nbytes: int | N) -> int | N:
    """Whether a view of `nbytes` is so small a part of its block of `size` that it should be copied out."""
    return (size >= PIN_FLOOR) & (size // PIN_RATIO >= nbytes)


def is_loose(size: int | N, holders: int | N, nbytes: int | N) -> int | N:
    """Whether an array's element of `nbytes` would cost clearly less on a shared page than its share of its block."""
    return (nbytes <= LOOSE_BYTES) & ((size + BLOCK_COST) // holders > nbytes + nbytes // 8 + 16)
