"""Turns launches into calls of device functions, for a kernel in which one thread block runs them in turn.

A function has the text of the launch's own kernel, but with constants for its sizes and strides. One whose result is
by value has a single element: every thread computes it, and keeps it in a register.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import NamedTuple

from pir.executor.cuda.calls import CallList, Routines, inverse, loops_of, sharing
from pir.executor.cuda.layout import Layout, Loop
from pir.executor.cuda.prelude import THREADS
from pir.executor.cuda.scalars import Term, convert, to_stored
from pir.executor.cuda.source import Code, Signature

MOST_ROWS, MOST_WORK = 16 * THREADS, 512 * THREADS
"""The most elements that one block may write, and visit, in the place of a launch."""


class DoesNotFit(Exception):
    """The loop cannot be one kernel for these shapes."""


class Base(NamedTuple):
    """The C++ expression of a base, and the registers that it reads."""

    text: str
    registers: tuple[str, ...] = ()


def integer(number: int) -> str:
    return str(number) if abs(number) < 1 << 31 else f"(i64){number % (1 << 64):#x}ull"


def _braced(items: Iterable[int | str]) -> str:
    return f"{{{', '.join(item if isinstance(item, str) else integer(item) for item in items)}}}"


def _space(count: int, loops: Sequence[Loop]) -> str:
    fields = [_braced([size, f"{inverse(size):#x}ull", _braced(strides)]) for size, strides in loops]
    return _braced([count, len(loops), _braced(fields)])


class _InlineCode(Code):
    UNROLL = 4  # one block has to keep many loads in flight by itself

    def store(self, operand: int, x: Term, shift: str = "0") -> None:
        dtype, by_value = self.signature.operands[operand]
        if by_value:
            self.line(f"w{operand} = to_word({to_stored(convert(x, dtype))});")
            self.assigned.add(operand)
        else:
            super().store(operand, x, shift)

    def __init__(self, signature: Signature) -> None:
        super().__init__(signature)
        self.assigned: set[int] = set()


class Inliner(CallList):
    """Adds statements to `lines`. Each that touches memory ends in a barrier, and each takes its share of `fuel`."""

    def __init__(self, routines: Routines) -> None:
        super().__init__(routines)
        self.bases = [Base("0"), Base("(i64)box"), Base("arena")]
        self.lines: list[str] = []
        self.functions: dict[str, str] = {}
        """The name of each, by its text."""
        self.exchanged: set[str] = set()
        """The types that threads exchange. Each takes some shared memory."""

    def base(self, text: str, *registers: str) -> int:
        self.bases.append(Base(text, registers))
        return len(self.bases) - 1

    def word(self, x: Layout) -> str:
        """The address of the first element; or its bits, if it is by value."""
        base = self.bases[x.base].text
        return f"({base} + {integer(x.offset)})" if x.offset else base

    def launch(
        self,
        write: Callable[..., None],
        settings: tuple[Hashable, ...],
        operands: Sequence[Layout],
        outer: Sequence[int],
        inner: Sequence[int] = (),
        numbers: Sequence[int] = (),
    ) -> None:
        rows, length = math.prod(outer), math.prod(inner)
        if not rows:
            return
        if rows > MOST_ROWS or rows * length > MOST_WORK or self.made:
            raise DoesNotFit
        outer_loops, inner_loops = loops_of(operands, outer, inner)
        kinds = tuple((x.dtype, x.by_value) for x in operands)
        code = _InlineCode(Signature(kinds, len(numbers), len(outer_loops) or 1, len(inner_loops) or 1))
        write(code, *settings)
        lanes, step, _ = sharing(rows, length, outer_loops, inner_loops, THREADS) if code.shares_rows else (1, 1, 1)
        self.exchanged |= code.total_types if lanes > 1 else set()

        words = [f"w{index}" for index in range(len(operands))]
        spaces = _space(rows, outer_loops), _space(length, inner_loops)
        fields = _braced([_braced(words), 0, 0, 1, lanes, step, _braced([*numbers, 0]), *spaces])
        text = "\n".join(
            [
                f"({', '.join(f'''i64{'&' * (i in code.assigned)} {word}''' for i, word in enumerate(words))}) {{",
                "const struct { unsigned x, y; } blockIdx = {0, 0}, gridDim = {1, 1};",
                code.parameters(),
                f"const Params p = {fields};",
                code.body("{ const i64 row = 0;" if code.assigned else None),
                "}",
            ]
        )
        name = self.functions.setdefault(text, f"step{len(self.functions)}")
        barrier = "" if all(x.by_value for x in operands) else " __syncthreads();"
        self.lines.append(
            f"{name}({', '.join(map(self.word, operands))});{barrier} fuel -= {1 + rows * (length or 1) // THREADS};"
        )
