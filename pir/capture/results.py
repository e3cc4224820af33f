"""How a result is made of a program's outputs, as plain records."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from pir.capture.forms import Kind, plain_row
from pir.capture.objects import retuple


@dataclass(frozen=True, slots=True)
class Output:
    number: int


@dataclass(frozen=True, slots=True, eq=False)
class Constant:
    item: Any


@dataclass(frozen=True, slots=True)
class Parts:
    """A list, a tuple or a named tuple."""

    cls: type
    parts: tuple[Result, ...]


@dataclass(frozen=True, slots=True)
class Entries:
    """A dict."""

    keys: tuple[Any, ...]
    parts: tuple[Result, ...]


@dataclass(frozen=True, slots=True)
class Choice:
    """The part whose flag, which is an output, holds."""

    flags: tuple[int, ...]
    parts: tuple[Result, ...]


@dataclass(frozen=True, slots=True)
class Rows:
    """A list whose length only the run knows. Each of its columns is an output that is a list."""

    layout: Kind
    columns: tuple[int, ...]


Result = Output | Constant | Parts | Entries | Choice | Rows


def built(result: Result, outputs: Sequence[Any]) -> Any:
    if type(result) is Output:
        return outputs[result.number]
    if type(result) is Parts:
        return retuple(result.cls, [built(part, outputs) for part in result.parts])
    if type(result) is Entries:
        return {key: built(part, outputs) for key, part in zip(result.keys, result.parts, strict=True)}
    if type(result) is Choice:
        taken = [bool(outputs[flag]) for flag in result.flags].index(True)
        return built(result.parts[taken], outputs)
    if type(result) is Rows:
        rows = zip(*[outputs[column] for column in result.columns], strict=True)
        return [plain_row(result.layout, iter(row)) for row in rows]
    assert type(result) is Constant
    return result.item


def constants_in(result: Result) -> Iterator[Any]:
    if isinstance(result, Constant):
        yield result.item
    for part in getattr(result, "parts", ()):
        yield from constants_in(part)


def plain(count: int) -> Result:
    """One output alone, or any other number of them as a tuple."""
    return Output(0) if count == 1 else Parts(tuple, tuple(map(Output, range(count))))
