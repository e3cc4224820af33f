"""The records that Python and native code share. Each is an array of 64-bit words, and these are the positions."""

import ctypes
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from pir.base.ownership import ALIGNMENT, Int

WORD = 8
SMALL_LISTS = 32
"""Each of the smallest sizes has a list of free blocks to itself. All other sizes share the rest."""
STASH_LISTS = SMALL_LISTS + 61
DETAIL_WORDS = 128


class Header:
    """Native code's view of a pool block."""

    COUNT, SIZE, DATA, NEXT, ORIGIN, WORDS = range(6)


class Context:
    """The state of the native calls of one pool."""

    LIVE, PEAK, THREADS, FUEL, SITE, CALLBACK, THREAD_STATE, POISON, FAULT, ASKED_AT, SCRATCH, FIBER, BORROWED = range(
        13
    )
    """`SCRATCH` is the products' block, or null. `BORROWED` is a header whose count is never 1, for storage that is not
    the pool's. `FIBER` is the `Request` record of a call that runs on a stack of its own, or null."""
    STASH = BORROWED + Header.WORDS
    """Lists of free blocks, by a hash of their size."""
    DETAILS = STASH + STASH_LISTS
    """The numbers for the message of a failed check."""
    TIMERS = DETAILS + DETAIL_WORDS
    """The address of a `Timers`. Only code that was compiled for a profile reads it."""
    WORDS = TIMERS + 1


class Timers:
    """What timed code writes: the clock's last reading, the least time between two, and then each `Timer`."""

    LAST, LEAST, FIRST = range(3)


class Timer:
    """The totals of one instruction. After them come the sizes of its last call."""

    NANOSECONDS, READINGS, CALLS, OPERATIONS, BYTES, SIZES = range(6)


class Request:
    """What a call on a stack of its own wants when it stops, and what it needs to switch stacks."""

    KIND, FIRST, SECOND, ANSWER, SWITCH, OWN, CALLER, WORDS = range(8)
    DONE, ASK, ITEM = range(3)
    """The kinds. `ASK` has the arguments of the stash; `ITEM` has the number of a send, and the address of its parts."""


def stash_list(size: Int, smaller: Callable[[Int, Int], Int] = min) -> Int:
    """The word of `Context` at which the free blocks of `size` are listed."""
    steps = size // ALIGNMENT
    return Context.STASH + smaller(steps, SMALL_LISTS + steps % (STASH_LISTS - SMALL_LISTS))


class NumPyArray:
    """NumPy's own array object, whose layout is part of its stable C interface."""

    DATA = object.__basicsize__ // 8
    SIZES, STRIDES = DATA + 2, DATA + 3


ALL_MEMORY: Any = (ctypes.c_char * (1 << 62)).from_address(WORD)
WORDS = memoryview(ALL_MEMORY).cast("B").cast("q")
"""The word at `address` is `WORDS[address // WORD - 1]`."""


def address_of(array: np.ndarray) -> int:
    """Several times as quick as NumPy's own ways to ask."""
    return WORDS[id(array) // WORD - 1 + NumPyArray.DATA]


def view_at(address: int, shape: Sequence[int], dtype: np.dtype[Any], strides: Sequence[int] | None = None) -> Any:
    """An array on memory that something else keeps alive. `strides` are in bytes."""
    return np.ndarray(shape, dtype, ALL_MEMORY, address - WORD, strides)
