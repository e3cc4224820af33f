"""The records that generated code shares with its hosts, Python and C. docs/abi.md says how they are used.

Each is declared once, here. Python reads one as a ctypes structure, and generated code through `Val.record`.
"""

from __future__ import annotations

from ctypes import Structure, c_int64, c_void_p, sizeof
from enum import IntEnum

WORD = 8
FOREVER = 1 << 62
"""Stands for no limit, on memory or on time; and for the count of storage that is only borrowed."""
DETAIL_WORDS = 128
FREE_LISTS = 1200
"""One for each size of block, up to `LARGEST_BLOCK`."""
LARGEST_BLOCK = 1 << 46
MOST_THREADS = 256
POISON = 0xFF
"""What a checked pool fills free memory with. As a float it is NaN, and as an integer -1."""


class Outcome(IntEnum):
    """What a program's function returns."""

    FINISHED = 0
    PAUSED = 1
    """It has an item. The next call goes on from there."""
    FAILED = 2


class Fault(IntEnum):
    """Why a run has failed. The numbers for the message are in `Context.details`."""

    CHECK = 0
    """A check of the program's own, which `Context.site` names."""
    LIMIT = 1
    """The details are the bytes that were asked for, and those that were live."""
    NO_MEMORY = 2
    """The host gave no memory. The details are those of `LIMIT`."""
    TIMEOUT = 3
    CANCELLED = 4
    HOST = 5
    """A function of the host has asked to stop, and knows why."""
    STACK = 6
    """The details are the bytes that the thread's stack has, and those that it lacks."""
    RANK = 7
    """The details are the number of the port, and the rank that was given."""
    SIZE = 8
    """The details are the number of the port, the axis, the size that was given, and the size that was wanted."""
    LEAK = 9
    RELEASED_TWICE = 10


class Header(Structure):
    """The 64 bytes before each block of the pool. Storage that is not the pool's has a header apart from it."""

    _fields_ = [
        ("count", c_int64),  # the references, whoever holds them
        ("size", c_int64),
        ("data", c_void_p),
        ("origin", c_int64),  # the number of the value for which it was last taken; 0 for working memory
        ("next_free", c_void_p),
        ("after", c_void_p),  # this and `before` link all blocks of one pool
        ("before", c_void_p),
        ("allocation", c_void_p),  # what the host's `allocate` gave; null if the storage is not the pool's
    ]


HEADER_BYTES = sizeof(Header)


class Descriptor(Structure):
    """A tensor in the frame. Its sizes follow, and then its strides in bytes. A tensor array has only the header."""

    _fields_ = [("header", c_void_p), ("data", c_void_p), ("sizes", c_int64 * 0)]


def descriptor_words(rank: int | None) -> int:
    return 1 if rank is None else sizeof(Descriptor) // WORD + 2 * rank


class ThreadCount(Structure):
    """The thread count of one BLAS library, which belongs to the process. The runs that overlap share one change of it."""

    _fields_ = [
        ("get", c_void_p),  # int get(void)
        ("set", c_void_p),  # void set(int)
        ("lock", c_int64),
        ("users", c_int64),
        ("before", c_int64),
        ("current", c_int64),
    ]


BLAS_FUNCTIONS = (
    *(letter + name for name in ("gemm", "syrk", "trsm", "trsv", "potrf", "gesv") for letter in "sd"),
    *("dgetrf", "dgeqrf", "dorgqr", "dsyevd", "dsyevr", "dgesdd", "dgeev"),
)
"""They have Fortran's interface. Each integer is passed as the address of 64 bits, which serves both of its widths."""


class Host(Structure):
    """The functions that a host gives. All but the first two may be null."""

    _fields_ = [
        ("allocate", c_void_p),  # as malloc
        ("free", c_void_p),
        ("trim", c_void_p),  # as malloc_trim
        ("poll", c_void_p),  # int64 poll(Context *), about every 10 ms; 0 stops the run
        ("overwriting", c_void_p),  # int64 overwriting(Context *), before a write into a weight; 0 stops the run
        ("python", c_void_p),  # int64 python(Context *), for the site that `send` names; 0 stops the run
        ("watch", c_void_p),  # void watch(Header *), for a checked pool, as a block is taken and as it is freed
        ("blas_threads", c_void_p),  # a `ThreadCount`
        *[(name, c_void_p) for name in BLAS_FUNCTIONS],
    ]


class PortRow(Structure):
    """An input, a weight that may change, an output, or a part of an item or of a reply."""

    _fields_ = [
        ("descriptor", c_int64),  # this and the next count words from the start of the frame
        ("place", c_int64),  # the `Place` of an input that is written in place, and of its output; else 0
        ("rank", c_int64),
        ("itemsize", c_int64),
        ("origin", c_int64),
        ("sizes", c_int64),  # the words from this row to its sizes: each is fixed, or `ANY_SIZE`, or a name's word
        ("any_strides", c_int64),  # whether the program takes this input with the strides that it has
    ]


ANY_SIZE = -1
"""A size of `ANY_SIZE - 1 - k` has a name, and word `k` of `Program.names` holds its value in a run."""


class Place(Structure):
    """Where the caller's array lies, for an input that is written in place."""

    _fields_ = [("header", Header), ("given", Descriptor)]


class SendRow(Structure):
    """The ports of a reply follow those of the item."""

    _fields_ = [("first_port", c_int64), ("ports", c_int64), ("site", c_int64), ("reply_ports", c_int64)]


class Program(Structure):
    """What the runtime needs to run a program. One that is driven by the interpreter has only the first two."""

    _fields_ = [
        ("literals", c_void_p),  # the addresses of the weights and the constants that never change
        ("frame_words", c_int64),
        ("main", c_void_p),
        ("ports", c_void_p),  # `PortRow`s: the inputs, the weights that may change, the outputs, and the items' parts
        ("inputs", c_int64),  # with those weights
        ("outputs", c_int64),  # with the new values of the assigned weights
        ("sends", c_void_p),
        ("names", c_int64),  # where in the frame the named sizes are, and how many
        ("name_count", c_int64),
        ("writes_in_place", c_int64),
    ]


class Context(Structure):
    """One pool, and the run that is under way in it. One thread at a time uses it."""

    _fields_ = [
        # What every kernel and every block touches comes first.
        ("fuel", c_int64),  # the cycles until the code next looks at the clock
        ("live", c_int64),
        ("peak", c_int64),
        ("is_checked", c_int64),  # whether free memory is poisoned, and the host watches
        ("threads", c_int64),
        ("scratch", c_void_p),  # the header of the products' block, or null
        ("host", c_void_p),
        ("user", c_void_p),  # the host's own
        # The run
        ("program", c_void_p),
        ("frame", c_void_p),
        ("frame_words", c_int64),
        ("step", c_int64),  # which function of the program `main` is at
        ("pause", c_int64),  # where that function has paused, from 1; or 0
        ("send", c_int64),  # the `SendRow` of its item or of what it is about to overwrite; or the site of a call
        ("is_closing", c_int64),  # whether it is to give up what it holds, and not to go on
        ("is_answered", c_int64),  # whether the host has left a reply to the item in the frame
        ("is_cancelled", c_int64),  # any thread may set it
        ("time_left", c_int64),  # in nanoseconds, between calls
        ("deadline", c_int64),  # and during one
        ("polled_at", c_int64),
        ("stack_floor", c_void_p),  # a function whose frame reaches below it fails
        ("stack_low", c_void_p),  # the bounds of the large stack that was last asked about
        ("stack_high", c_void_p),
        ("thread", c_int64),  # the host's number for the thread of the run, or 0
        ("timers", c_void_p),  # only code that was compiled for a profile reads it
        ("fault", c_int64),
        ("site", c_int64),  # the number of the `ErrorSite`, from 1; or 0
        # The pool
        ("limit", c_int64),
        ("reserved", c_int64),
        ("highest", c_int64),  # the most that was live in earlier runs, since the last shrink
        ("blocks", c_int64),
        ("charged", c_int64),  # the part of `live` that is in no block, as a library's working memory is
        ("outside", c_int64),  # what the host has reserved on a device
        ("outside_records", c_int64),  # and the bytes that it spends to keep track of that
        ("untrimmed", c_int64),
        ("most_lost", c_int64),  # the most bytes that have left with one run's outputs
        ("last_list", c_int64),  # no list after it has a block
        ("borrowed", Header),  # stands for all storage that must not be written
        ("ring", Header),  # the start and the end of the list of all blocks
        ("details", c_int64 * DETAIL_WORDS),
        ("free_lists", c_void_p * FREE_LISTS),
    ]


class Timers(Structure):
    """What timed code writes. A `Timer` for each instruction follows it."""

    _fields_ = [("last_reading", c_int64), ("least_between_readings", c_int64)]


class Timer(Structure):
    """The totals of one instruction, and the sizes of its last call."""

    _fields_ = [
        ("nanoseconds", c_int64),
        ("readings", c_int64),
        ("calls", c_int64),
        ("operations", c_int64),
        ("nbytes", c_int64),
        ("sizes", c_int64 * 0),
    ]
