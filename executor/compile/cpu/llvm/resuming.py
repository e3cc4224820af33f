"""Lets a function return in the middle, and go on from there when it is called again, on any thread.

It has no stack of its own. Whatever it still needs after such a pause lives in memory that outlasts the call:

    %x = add i64 %a, 1                      %x = add i64 %a, 1
    ret i64 1                               store i64 %x, ptr %x.kept
  pause1:                     becomes       ret i64 1
    call void @use(i64 %x)                pause1:
                                            %x.7 = load i64, ptr %x.kept
                                            call void @use(i64 %x.7)
"""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Callable, Sequence

from pir.executor.abi import WORD
from pir.executor.compile.cpu.llvm.code import Function, Val

_VALUE = re.compile(r"%(?:v\d+|arena)\b")
_INCOMING = re.compile(r"\[([^,\]]+), %(\w+)\]")
_JUMP = re.compile(r"br label %(\w+)")


class _Lines:
    """Where things are in a function's text. Its control flow is structured, so a loop is a range of lines."""

    def __init__(self, lines: Sequence[str]) -> None:
        self.labels = {line[:-1]: number for number, line in enumerate(lines) if line.endswith(":")}
        starts = [*self.labels.values(), len(lines)]
        self.terminators = {label: end - 1 for label, end in zip(self.labels, starts[1:], strict=True)}
        self.definitions: dict[str, int] = {}
        self.uses: defaultdict[str, list[int]] = defaultdict(list)
        """A phi uses its operand at the end of the block that the operand comes from."""
        self.loops: list[tuple[int, int]] = []
        for number, line in enumerate(lines):
            name, _, rest = line.partition(" = ") if line.startswith("%") else ("", "", line)
            self.definitions[name] = number
            if rest.startswith("phi "):
                for value, label in _INCOMING.findall(rest):
                    self.uses[value].append(self.terminators[label])
            else:
                for value in _VALUE.findall(rest):
                    self.uses[value].append(number)
            if (jump := _JUMP.match(line)) and self.labels.get(jump[1], number) < number:
                self.loops.append((self.labels[jump[1]], number))

    def live_across(self, pauses: Sequence[int]) -> list[str]:
        """A value is needed up to its last use, and to the end of each loop that uses it and starts after it."""

        def has_pause(start: int, end: int) -> bool:
            return bisect.bisect_left(pauses, start) < bisect.bisect_right(pauses, end)

        loops, found = [loop for loop in self.loops if has_pause(*loop)], []
        for value, uses in self.uses.items():
            if (defined := self.definitions.get(value)) is not None:
                last = max(uses)
                ends = [end for start, end in loops if defined < start <= last <= end]
                if has_pause(defined, max([last, *ends])):
                    found.append(value)
        return found


def keep_across(f: Function, body: Sequence[str], pauses: Sequence[str], keep: Callable[[int], Val]) -> list[str]:
    """Rewrites `body`, whose blocks with the labels `pauses` are also entered from the function's start.

    `keep` gives the address of so many bytes that outlast the call. It writes its code at that start.
    """
    text = _Lines(body)
    homes = {
        value: keep(_bytes(f.types[value])) for value in text.live_across(sorted(map(text.labels.__getitem__, pauses)))
    }
    for ref, nbytes in f.stack.items():  # an address on the stack may be among the values
        f.lines.append(f"{ref} = getelementptr i8, {keep(nbytes)}, i64 0")
    f.stack.clear()

    before: defaultdict[int, list[str]] = defaultdict(list)
    for value, home in homes.items():
        after = text.definitions[value] + 1
        while " = phi " in body[after]:
            after += 1
        before[after].append(f"store {f.types[value]} {value}, {home}, align 1")

    def reloaded(value: str, number: int) -> str:
        if value not in homes:
            return value
        copy = f.fresh(f"{value}.")
        before[number].append(f"{copy} = load {f.types[value]}, {homes[value]}, align 1")
        return copy

    def rewritten(number: int, line: str) -> str:
        name, equals, rest = line.partition(" = ") if line.startswith("%") else ("", "", line)
        if rest.startswith("phi "):
            rest = _INCOMING.sub(lambda x: f"[{reloaded(x[1], text.terminators[x[2]])}, %{x[2]}]", rest)
        else:
            rest = _VALUE.sub(lambda x: reloaded(x[0], number), rest)
        return name + equals + rest

    lines = [rewritten(number, line) for number, line in enumerate(body)]
    return [item for number, line in enumerate(lines) for item in (*before[number], line)]


def _bytes(type_: str) -> int:
    """Enough for a value of this type."""
    return WORD * (int(type_[1:].split()[0]) if type_.startswith("<") else 1)
