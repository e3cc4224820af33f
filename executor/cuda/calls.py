"""Records the calls that ops make to the GPU, for given shapes and strides, but for any addresses."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

from pir.dialects.base import Ints
from pir.dialects.types import I64, DType
from pir.errors import RunError
from pir.executor.cuda.layout import ARENA, ZERO, Layout, Loop, merged_loops
from pir.executor.cuda.prelude import PARTIAL_BYTES, PRELUDE, THREADS
from pir.executor.cuda.source import Code, Signature
from pir.executor.runtime.memory import check_size

Words = Sequence[tuple[int, int]]
"""Addresses, each as a base and an offset."""

BUSY_THREADS = 1 << 17
"""About as many threads as a large GPU needs to hide the latency of its memory."""
MOST_BLOCKS = 1 << 13
ALIGNMENT = 256
_TOO_FAR = "a stride, a dilation or a padding is too large"


class Launch(NamedTuple):
    """A kernel's argument is `words`, followed by `rest`."""

    words: Words
    function: Any
    grid: tuple[int, int]
    rest: bytes
    work: int = 0
    """About how many elements it visits."""


class Gemm(NamedTuple):
    """`c = a @ b`, `batch` times, for the three `words`. The rest is as cuBLAS takes it, with matrices by columns."""

    words: Words
    dtype: DType
    transposed: tuple[bool, bool]
    sizes: Ints
    """m, n and k."""
    leading: Ints
    strides: Ints
    batch: int

    @property
    def work(self) -> int:
        """A multiplication takes far less time than a visit to an element in memory."""
        return self.batch * math.prod(self.sizes) // 32


Call = Launch | Gemm


class Routine(NamedTuple):
    function: Any
    sweeps: int
    totals: int
    phases: int
    """The number of launches where blocks share rows."""
    shares_rows: bool


class Routines(dict[Hashable, Routine]):
    """Kernels, by the function that writes them, its arguments and their signature."""

    def __init__(self, load: Callable[[str], Any]) -> None:
        self._load = load

    def __missing__(self, key: Any) -> Routine:
        write, settings, signature = key
        write(code := Code(signature), *settings)
        phases = code.sweeps + (not code.ends_in_sweep)
        routine = self[key] = Routine(
            self._load(PRELUDE + code.text()), code.sweeps, code.totals, phases, code.shares_rows
        )
        return routine


class CallList:
    def __init__(self, routines: Routines) -> None:
        self.routines = routines
        self.made: list[Call] = []
        self.arena = 0
        """The bytes that the base `ARENA` must have."""
        self.top = 0
        """The end of what is in use there. Calls run in order, so scratch is free again once its calls are recorded."""
        self.site = 0
        """The number under which the op being recorded reports an index out of range."""

    def scratch(self, shape: Sequence[int], dtype: DType) -> Layout:
        check_size(shape, dtype.itemsize)
        alignment = ALIGNMENT if math.prod(shape) * dtype.itemsize > ALIGNMENT else PARTIAL_BYTES
        layout = Layout.dense(ARENA, shape, dtype, -(-self.top // alignment) * alignment)
        self.top = layout.offset + layout.size * dtype.itemsize
        self.arena = max(self.arena, self.top, 1)
        return layout

    def launch(
        self,
        write: Callable[..., None],
        settings: tuple[Hashable, ...],
        operands: Sequence[Layout],
        outer: Sequence[int],
        inner: Sequence[int] = (),
        numbers: Sequence[int] = (),
    ) -> None:
        """Runs the kernel of `write(code, *settings)`. An operand has strides for `outer`, and perhaps for `inner`."""
        rows, length = math.prod(outer), math.prod(inner)
        if not rows:
            return
        check_size([*outer, *inner], 1)
        kinds = tuple([(x.dtype, x.by_value) for x in operands])
        signature = Signature(kinds, len(numbers), -(-len(outer) // 4) * 4 or 4, -(-len(inner) // 2) * 2 or 2)
        routine = self.routines[write, settings, signature]
        outer_loops, inner_loops = loops_of(operands, outer, inner)
        lanes, step, split = (
            sharing(rows, length, outer_loops, inner_loops, BUSY_THREADS) if routine.shares_rows else (1, 1, 1)
        )

        words, top = [(x.base, x.offset) for x in operands], self.top
        if split > 1:
            partials = self.scratch((rows, routine.totals, split, PARTIAL_BYTES // 8), I64)
            words.append((ARENA, partials.offset))
        else:
            words.append((ZERO, 0))
        self.top = top
        rest = [split, lanes, step, *numbers, 0]
        rest += _space(rows, outer_loops, signature.outer, len(operands))
        rest += _space(length, inner_loops, signature.inner, len(operands))
        # A window's strides and pads may be huge where its tensors are small.
        if max(map(abs, [*numbers, *(x.offset for x in operands if not x.is_number)]), default=0) >> 62:
            raise RunError(_TOO_FAR)
        blocks = min(-(-rows * lanes // THREADS), MOST_BLOCKS)
        for phase in range(routine.phases if split > 1 else 1):
            grid = (blocks, split if phase < routine.sweeps else 1)
            packed = struct.pack(f"{1 + len(rest)}q", phase, *rest)
            self.made.append(Launch(words, routine.function, grid, packed, rows * (length or 1)))


def loops_of(operands: Sequence[Layout], outer: Sequence[int], inner: Sequence[int]) -> tuple[list[Loop], list[Loop]]:
    rank = len(outer) + len(inner)
    by_axis = list(zip(*[x.strides + (0,) * (rank - len(x.strides)) for x in operands], strict=True))
    return merged_loops(outer, by_axis[: len(outer)]), merged_loops(inner, by_axis[len(outer) :]) if all(inner) else []


def inverse(size: int) -> int:
    """The factor with which a kernel divides by `size`."""
    return -(-(1 << 64) // size)


def _space(count: int, loops: Sequence[Loop], room: int, operands: int) -> list[int]:
    """The fields of the prelude's `Space`."""
    fields = [count, len(loops)]
    for size, strides in loops:
        if size * max(map(abs, strides)) >> 62:
            raise RunError(_TOO_FAR)
        factor = inverse(size)
        fields += (size, factor - (factor >> 63 << 64), *strides)
    return fields + [0] * ((room - len(loops)) * (2 + operands))


def sharing(rows: int, length: int, outer: Sequence[Loop], inner: Sequence[Loop], busy: int) -> tuple[int, int, int]:
    """How many threads of a block share a row, how far apart they are, and how many blocks, to use `busy` threads."""
    if not inner:
        return 1, 1, 1
    lanes = min(length, busy // rows)
    if outer and _spread(outer[0]) < _spread(inner[0]):  # neighbouring threads should take neighbouring rows
        lanes = min(_power_of_two(lanes), THREADS // min(_power_of_two(rows), 8))
        step = THREADS // lanes
    else:
        lanes, step = min(_power_of_two(max(lanes, length // 16, min(length // 8, 32))), THREADS), 1
    if length <= 32 * lanes:
        return lanes, step, 1
    return lanes, step, max(1, min(2 * busy // (rows * lanes), length // (2 * lanes), 32 * lanes))


def _spread(loop: Loop) -> int:
    """The bytes that one more thread along `loop` adds to what a warp reads: at most a sector for each operand."""
    return sum([min(abs(stride), 32) for stride in loop[1]])


def _power_of_two(n: int) -> int:
    return 1 << max(n - 1, 0).bit_length()
