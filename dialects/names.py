"""Gives each value of a program a name of its own, for printing and for messages."""

from __future__ import annotations

import re
from collections.abc import Iterator

from xdsl.ir import Operation, SSAValue

_NOT_IN_NAMES = re.compile(r"\W", re.ASCII)


def set_name(value: SSAValue, hint: str | None) -> None:
    """Sets the hint as it is. xDSL's setter strips one suffix such as `_1`, so it is given one to strip."""
    value.name_hint = hint and f"{hint}_0"


def set_hint(value: SSAValue, name: str) -> None:
    """Names a value after `name`, as nearly as the text format allows."""
    hint = _NOT_IN_NAMES.sub("_", name[-48:]).strip("_")
    if hint and not hint.isdigit():
        set_name(value, hint if hint[0].isalpha() else f"v{hint}")


def name_for_xdsl(root: Operation) -> None:
    """Gives each named value under `root` a hint of its own. xDSL takes `%x_1` for another `%x`, so that is `%x.1`."""
    name = Names()
    for value in _named(root):
        value.name_hint = re.sub(r"_(\d+)$", r".\1", name(value)[1:])


def name_from_xdsl(root: Operation) -> None:
    for value in _named(root):
        set_hint(value, value.name_hint or "")


def _named(root: Operation) -> Iterator[SSAValue]:
    for op in root.walk():
        arguments = (value for region in op.regions for block in region.blocks for value in block.args)
        yield from (value for value in (*op.results, *arguments) if value.name_hint)


class Names:
    """Names values as they are first asked for: by their hint, or else by number."""

    def __init__(self) -> None:
        self._names: dict[SSAValue, str] = {}
        self._taken: set[str] = set()
        self._next: dict[str, int] = {}

    def __call__(self, value: SSAValue) -> str:
        if value not in self._names:
            name = hint = value.name_hint or ""
            while not name or name in self._taken:
                number = self._next[hint] = self._next.get(hint, 0 if hint else -1) + 1
                name = f"{hint}_{number}" if hint else str(number)
            self._taken.add(name)
            self._names[value] = f"%{name}"
        return self._names[value]
