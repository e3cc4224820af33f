"""The records that Python and native code share. Each is an array of 64-bit words, and these are the positions."""

STASH_LISTS = 61
DETAIL_WORDS = 128


class Header:
    """Native code's view of a pool block."""

    COUNT, SIZE, DATA, NEXT, ORIGIN, WORDS = range(6)


class Context:
    """The state of the native calls of one pool."""

    LIVE, PEAK, THREADS, FUEL, SITE, CALLBACK, THREAD_STATE, POISON, FAULT, BORROWED = range(10)
    """`BORROWED` is a header whose count is never 1, for storage that is not the pool's."""
    STASH = BORROWED + Header.WORDS
    """Lists of free blocks, by a hash of their size."""
    DETAILS = STASH + STASH_LISTS
    """The numbers for the message of a failed check."""
    WORDS = DETAILS + DETAIL_WORDS


class ArrayData:
    """The block of a tensor array. An entry is a scalar itself; or a header, an address and the sizes of a dense tensor."""

    LENGTH, ENTRY_WORDS, ENTRIES = range(3)


def entry_words(rank: int) -> int:
    return 2 + rank if rank else 1


class NumPyArray:
    """NumPy's own array object, whose layout is part of its stable C interface."""

    DATA = object.__basicsize__ // 8
    SIZES, STRIDES = DATA + 2, DATA + 3


FULL_TANK = 40_000_000
"""About how many cycles native code runs before it lets Python look for Ctrl-C and the time limit."""
