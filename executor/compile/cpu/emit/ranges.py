"""Takes checks out of a loop: what they need of the whole range of its counters is tested once, ahead of it.

    for j in range(n):                      if 0 <= k and k + n - 1 < len(a):
        a[k + j] = 0           becomes          the loop, with no check
                                            else:
                                                the loop as it was, which finds the error or the negative index

It works on registers, while the first copy is written. An index that is made of counters and of numbers from before
the loop, by adding, subtracting and multiplying, has a lowest and a highest value that can be computed ahead.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from pir.dialects.sizes import known
from pir.dialects.types import BOOL, I64
from pir.executor.compile.cpu.llvm.code import Function, Int, Val, same

LARGEST_TERM = 1 << 31
"""A number from before the loop must be within this, so that no arithmetic on the bounds can wrap around."""
LARGEST_RESULT = 1 << 62
DEEPEST = 64
"""How deep a fixed number is followed. An index is followed for the logarithm of this, as its terms may repeat."""

_REGISTER = re.compile(r"%v(\d+)\b")
_ARITHMETIC = re.compile(r"(add|sub|mul) i64 (\S+), (\S+)$")
_MAY_TRAP = re.compile(r"[su](div|rem) ")


class Span(NamedTuple):
    """The values that a number takes in the loop."""

    low: Int
    high: Int
    most: int
    """What the magnitude of both is known to be within."""


class Ranges:
    """Made where the test is to stand. `holds` is its outcome, and may be used at once."""

    def __init__(self, f: Function) -> None:
        self.f, self.holds = f, Val(f, f.fresh(), BOOL)
        self._last_before, self._slot = f.count, len(f.lines)
        f.lines.append("")
        self._lines: list[str] = []
        self._known = dict(f.known)
        self._conditions: dict[str, Val] = {}
        self._counters: dict[str, tuple[Int, Int, int]] = {}
        self._spans: dict[str, Span | None] = {}
        self._copies: dict[str, str | None] = {}
        """For a register of the loop, one with the same value ahead of it. Those that are made there stand for themselves."""

    @property
    def assumes_nothing(self) -> bool:
        return not self._conditions

    def finish(self) -> None:
        """Writes the test."""
        with self._ahead():
            total = functools.reduce(Val.__and__, self._conditions.values(), self.f.value(True))
        self.f.types[self.holds.ref] = self.holds.type
        self.f.lines[self._slot] = "\n".join([*self._lines, f"{self.holds.ref} = freeze {total}"])

    def count(self, counter: Val, first: Int, trips: Int, step: int) -> None:
        """Declares a counter. `trips` is the most that the loop makes, and counts only if it is at least 1."""
        self._counters[counter.ref] = first, trips, step

    # What the loop's code asks

    def settles(self, condition: Val) -> bool:
        """Whether the condition is the same on every trip. If so, the loop may take it to hold."""
        ahead = self._fixed(condition)
        if ahead is not None:
            self._assume(ahead)
        return ahead is not None

    def position(self, index: Int, length: Int) -> Int | None:
        """The index, counted from the start, if the loop may take it to be within `length`."""
        size, fixed = self._fixed(length), self._fixed(index)
        if size is None:
            return None
        if fixed is not None:
            with self._ahead():
                fixed = self.f.select(fixed < 0, fixed + size, fixed)
                self._assume(self.f.is_below(fixed, size))
            return fixed
        if (span := self._span(index)) is None:
            return None
        with self._ahead():
            self._assume(span.low >= 0)
            self._assume(span.high < size)
        return index

    def fits(self, opcode: str, a: Val, b: Val) -> bool:
        """Whether the loop may take it that this `add`, `sub` or `mul` does not wrap around."""
        x, y = self._span(a), self._span(b)
        return x is not None and y is not None and _most(opcode, x, y) <= LARGEST_RESULT

    def follows_a_counter(self, x: Val) -> bool:
        """Whether `x` is computed from a counter with no load on the way, as a test for the edge of an array is."""
        pending, seen = [x.ref], set()
        while pending:
            if (ref := pending.pop()) in self._counters:
                return True
            if ref not in seen and self._is_inside(ref):
                seen.add(ref)
                pending += (match[0] for match in _REGISTER.finditer(self.f.texts.get(ref, "")))
        return False

    # Code ahead of the loop

    @contextmanager
    def _ahead(self) -> Iterator[None]:
        f = self.f
        inside, count = (f.lines, f.known), f.count
        f.lines, f.known = self._lines, self._known
        yield
        f.lines, f.known = inside
        self._copies.update((f"%v{n}", f"%v{n}") for n in range(count + 1, f.count + 1))

    def _assume(self, condition: Int) -> None:
        if condition is not True:
            condition = self.f.value(condition)
            self._conditions[condition.ref] = condition

    def _is_inside(self, ref: str) -> bool:
        match = _REGISTER.fullmatch(ref)
        return match is not None and int(match[1]) > self._last_before and self._copies.get(ref) != ref

    def _fixed(self, x: Int) -> Int | None:
        """A number that is the same on every trip, as the code ahead of the loop has it."""
        if known(x):
            return x
        ref = self._copy(x.ref, DEEPEST)
        return None if ref is None else Val(self.f, ref, x.dtype)

    def _copy(self, ref: str, depth: int) -> str | None:
        if not self._is_inside(ref):
            return ref
        if ref not in self._copies:
            self._copies[ref] = None
            text = self.f.texts.get(ref)
            if text is None or not depth or _MAY_TRAP.match(text):
                return None
            operands = {match[0]: self._copy(match[0], depth - 1) for match in _REGISTER.finditer(text)}
            if None not in operands.values():
                self._copies[ref] = copy = self.f.fresh()
                self._copies[copy], self.f.types[copy] = copy, self.f.types[ref]
                self._lines.append(f"{copy} = {_REGISTER.sub(lambda match: str(operands[match[0]]), text)}")
        return self._copies[ref]

    def _span(self, x: Int, depth: int = DEEPEST) -> Span | None:
        if known(x):
            return Span(x, x, abs(x))
        if x.ref.lstrip("-").isdigit():
            return self._span(int(x.ref))
        if not self._has_span(x.ref, depth):
            return None
        if x.ref not in self._spans:
            self._spans[x.ref] = self._new_span(x, depth)
        return self._spans[x.ref]

    def _has_span(self, ref: str, depth: int) -> bool:
        """Asked first, so that nothing is assumed of the terms of an index that has to be checked anyway."""
        if ref in self._spans or ref in self._counters or self._copy(ref, DEEPEST) is not None:
            return True
        match = _ARITHMETIC.match(self.f.texts.get(ref, ""))
        return bool(match and depth and all(self._has_span(part, depth // 2) for part in match.groups()[1:]))

    def _new_span(self, x: Val, depth: int) -> Span | None:
        f = self.f
        if x.ref in self._counters:
            first, trips, step = self._counters[x.ref]
            with self._ahead():
                self._assume(f.is_below(trips - 1, LARGEST_TERM // abs(step)))
                last = self._term(first).low + (trips - 1) * step
            return Span(*((first, last) if step > 0 else (last, first)), 2 * LARGEST_TERM)
        if (fixed := self._fixed(x)) is not None:
            with self._ahead():
                return self._term(fixed)
        match = _ARITHMETIC.match(f.texts[x.ref])
        assert match is not None
        opcode, *operands = match.groups()
        a, b = (self._span(Val(f, ref, I64), depth // 2) for ref in operands)
        if a is None or b is None or (most := _most(opcode, a, b)) > LARGEST_RESULT:
            return None
        with self._ahead():
            return Span(*_bounds(f, opcode, a, b), most)

    def _term(self, x: Int) -> Span:
        if known(x):
            return Span(x, x, abs(x))
        self._assume(self.f.is_below(x + LARGEST_TERM // 2, LARGEST_TERM))
        return Span(x, x, LARGEST_TERM // 2)


def _most(opcode: str, a: Span, b: Span) -> int:
    return a.most * b.most if opcode == "mul" else a.most + b.most


def _bounds(f: Function, opcode: str, a: Span, b: Span) -> tuple[Int, Int]:
    if opcode == "add":
        return a.low + b.low, a.high + b.high
    if opcode == "sub":
        return a.low - b.high, a.high - b.low
    corners = [x * y for x in _ends(a) for y in _ends(b)]
    return functools.reduce(f.min, corners), functools.reduce(f.max, corners)


def _ends(span: Span) -> list[Int]:
    return [span.low] if same(span.low, span.high) else [span.low, span.high]
