"""The errors that pir raises on purpose, and the source places that they point at."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Self

from pir.base.ports import Port


@dataclass(frozen=True, slots=True)
class Place:
    """Where an op came from: a line and column of a file, or a named node of a model."""

    file: str = ""
    line: int = 0
    column: int = 0
    node: str = ""
    text: str = field(default="", compare=False, repr=False)
    """The source line, kept because the file may be gone, or be standard input, when an error is shown."""

    def __str__(self) -> str:
        position = [self.file] + [str(n) for n in (self.line, self.column) if n]
        parts = [":".join(position), f"node {self.node!r}" if self.node else ""]
        return ", ".join(filter(None, parts)) or "<unknown>"

    def __bool__(self) -> bool:
        return bool(self.file or self.node)

    def excerpt(self, width: int = 120) -> str:
        """The source line with a caret under the column, or "" where there is no line."""
        if not self.text.strip():
            return ""
        column = max(self.column - 1, 0)
        start = max(0, column - width // 2) if len(self.text) > width else 0
        line = "".join(c if c.isprintable() else " " for c in self.text[start : start + width])
        return f"  {line.rstrip()}\n  {' ' * sum(map(_cells, line[: column - start]))}^"


def _cells(character: str) -> int:
    """How wide a character is on a terminal."""
    return 0 if unicodedata.combining(character) else 1 + (unicodedata.east_asian_width(character) in "WF")


NOWHERE = Place()


class PirError(Exception):
    """The base of every error that pir raises on purpose."""

    def __init__(self, message: str, at: Place = NOWHERE) -> None:
        super().__init__(message)
        self.message = message
        self.place = at

    def at(self, place: Place) -> Self:
        """Gives the error a place, unless it has one."""
        self.place = self.place or place
        return self

    def __str__(self) -> str:
        if not self.place:
            return self.message
        return "\n".join(filter(None, (f"{self.place}: {self.message}", self.place.excerpt())))


class LoadError(PirError):
    """A file cannot be read as a program or as its weights."""


class UnsupportedError(LoadError):
    """A model uses ops that pir lacks. `inputs` and `outputs` have its ports, so that it can still be described."""

    def __init__(
        self, message: str, at: Place = NOWHERE, inputs: Sequence[Port] = (), outputs: Sequence[Port] = ()
    ) -> None:
        super().__init__(message, at)
        self.inputs, self.outputs = inputs, outputs


class WriteError(PirError):
    """A file cannot be written."""


class VerifyError(PirError):
    """A program breaks a rule of the IR."""


class InputError(PirError):
    """The arguments of a call do not fit the program."""


class RunError(PirError):
    """An op failed on the values of this run."""


class MemoryLimitError(RunError):
    """A run needs more memory than its limit, or than the machine has."""


class RunTimeoutError(RunError):
    """A run was stopped at its time limit."""


class BackwardError(PirError, RuntimeError):
    """The backward pass of a PyTorch module cannot be made. Autograd's own errors are `RuntimeError`s too."""


class LeakError(PirError):
    """A buffer outlived its run."""


class CompileWarning(UserWarning):
    """The program will run, but starts or runs more slowly than it could."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """Text to append to a message about a name that is not among `known`: the nearest one, if any is near."""
    import difflib

    names = list(known)[-2000:]  # difflib is slow
    letters = sorted(name.lower())  # it would miss swapped letters, and the other case
    nearest = [other for other in names if other != name and sorted(other.lower()) == letters]
    nearest = difflib.get_close_matches(name[:200], nearest or names, n=1) or nearest
    return f"; did you mean {nearest[0]!r}?" if nearest else ""


def describe(message: str, details: Iterable[object]) -> str:
    """Fills a check's message with its sizes and shapes."""

    def show(detail: object) -> str:
        if isinstance(detail, tuple | list):
            return f"[{', '.join(map(show, detail))}]"
        return str(detail) if isinstance(detail, int | str) else "?"

    return message.format(*map(show, details))
