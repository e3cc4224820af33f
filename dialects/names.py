"""Gives each value of a program a name of its own, for printing and for messages."""

from __future__ import annotations

from xdsl.ir import SSAValue


def set_name(value: SSAValue, hint: str | None) -> None:
    """Sets the hint as it is. xDSL's setter strips one suffix such as `_1`, so it is given one to strip."""
    value.name_hint = hint and f"{hint}_0"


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
