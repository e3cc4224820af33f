"""Reads tokens and literals from text, and knows the line and column of each."""

from __future__ import annotations

import bisect
import json
import math
import re
from collections.abc import Callable
from typing import Any, TypeVar

from pir.base.ports import MAX_RANK
from pir.errors import LoadError, Place
from pir.formats.text import MAX_LISTED

T = TypeVar("T")

_BLANK = re.compile(r"(?:[\s\ufeff\u200b]+|//[^\n]*)*+")
WORD = re.compile(r"[A-Za-z_][\w.]*")
_NAME = r"(?:[\w.$]|[^\x00-\x7f\s\ufeff\u200b])++"
_VALUE = re.compile(f"%{_NAME}")
_STRING = re.compile(r'"(?:[^"\\\n]++|\\.)*+"')
_NUMBER = re.compile(
    r"(?:0x[0-9A-Fa-f]+|[-+]?(?:inf|nan|(?:\d++\.?\d*+|\.\d++)(?:[eE][-+]?\d++)?)|true|false)(?![\w.])", re.ASCII
)
_LISTS = re.compile(r"\[(?:[^:{}=%/]++|//[^\n]*)*+")
_FOUND = re.compile(r"[\w.%]{1,30}|\S")


class Bits(int):
    """A hexadecimal literal. As a float, it gives the bits, not the number."""


class Scanner:
    def __init__(self, text: str, file: str, first_line: int = 1) -> None:
        self.text, self.file, self.first_line = text, file, first_line
        self.lines = text.split("\n")
        self.starts = [0, *(match.end() for match in re.finditer("\n", text))]
        self.end = 0
        """Where the last token ended."""
        self.position = 0
        self._advance(0)

    def _advance(self, end: int) -> None:
        blank = _BLANK.match(self.text, end)
        assert blank is not None
        self.end, self.position = end, blank.end()

    def place(self, position: int | None = None) -> Place:
        position = self.position if position is None else position
        line = bisect.bisect_right(self.starts, position) - 1
        return Place(self.file, line + self.first_line, position - self.starts[line] + 1, text=self.lines[line])

    def expected(self, what: str) -> LoadError:
        if found := _FOUND.match(self.text, self.position):
            return LoadError(f"expected {what}, found {found.group()!r}", self.place())
        return LoadError(f"expected {what}, but the file ends here", self.place(self.end))

    @property
    def done(self) -> bool:
        return self.position == len(self.text)

    @property
    def on_same_line(self) -> bool:
        return "\n" not in self.text[self.end : self.position]

    def at(self, mark: str) -> bool:
        return self.text.startswith(mark, self.position)

    def accept(self, mark: str) -> bool:
        """Takes a punctuation mark or a whole word, if it comes next."""
        if not self.text.startswith(mark, self.position) or (mark[0].isalpha() and self._peek(WORD) != mark):
            return False
        self._advance(self.position + len(mark))
        return True

    def expect(self, mark: str) -> None:
        if not self.accept(mark):
            raise self.expected(repr(mark))

    def _peek(self, pattern: re.Pattern[str]) -> str | None:
        match = pattern.match(self.text, self.position)
        return match.group() if match else None

    def _take(self, pattern: re.Pattern[str], what: str) -> str:
        if (token := self._peek(pattern)) is None:
            raise self.expected(what)
        self._advance(self.position + len(token))
        return token

    def word(self, what: str) -> str:
        return self._take(WORD, what)

    def value_name(self) -> str:
        return self._take(_VALUE, "a value such as %x")[1:]

    def defines(self, name: str, position: int) -> bool:
        """Whether `%name` stands before an `=` on the line of `position`, or later."""
        pattern = re.compile(rf"%{re.escape(name)}(?:\s*,\s*%{_NAME}){{0,1000}}+\s*=")
        return pattern.search(self.text, self.text.rfind("\n", 0, position) + 1) is not None

    def string(self) -> str:
        start = self.position
        token = self._take(_STRING, "a string in double quotes")
        try:
            return str(json.loads(token, strict=False))
        except ValueError:
            raise LoadError("this string has an escape that JSON does not know", self.place(start)) from None

    @property
    def at_number(self) -> bool:
        return self._peek(_NUMBER) is not None

    def number(self) -> bool | int | float:
        start = self.position
        token = self._take(_NUMBER, "a number")
        if len(token) > 400:
            raise LoadError("this number is too long", self.place(start))
        if token in ("true", "false"):
            return token == "true"
        if token.startswith("0x"):
            return Bits(token, 16)
        if token.lstrip("+-").isdigit() and token != "-0":
            return int(token)
        if math.isinf(number := float(token)) and not token.endswith("inf"):
            raise LoadError(f"{token} is too large for any dtype; infinity is written inf", self.place(start))
        return number

    def integer(self) -> int:
        start = self.position
        if type(number := self.number()) is not int:
            raise LoadError("expected an integer", self.place(start))
        return number

    def items(self, close: str, item: Callable[[], T]) -> list[T]:
        """A list with commas, up to the mark `close`. A comma may follow the last item."""
        items = []
        while not self.accept(close):
            items.append(item())
            if not self.accept(",") and not self.at(close):
                raise self.expected(f"',' or {close!r}")
        return items

    def literal(self, depth: int = 0) -> Any:
        """A number, or nested lists of numbers."""
        if not depth and (lists := _LISTS.match(self.text, self.position)):
            if self.text.count(",", *lists.span()) > MAX_LISTED:
                problem = f"a literal may list at most {MAX_LISTED:,} numbers: make this a pir.weight, kept in a file"
                raise LoadError(problem, self.place())
        if depth > MAX_RANK:
            raise LoadError(f"lists are nested more than {MAX_RANK} deep", self.place())
        return self.items("]", lambda: self.literal(depth + 1)) if self.accept("[") else self.number()
