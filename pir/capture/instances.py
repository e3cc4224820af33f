"""What stands for an object that the traced code has made, and how the real one is made of a run's outputs."""

from __future__ import annotations

from dataclasses import dataclass
from types import MemberDescriptorType
from typing import Any

from pir.capture.objects import UNBOUND, Cell, Made


class Attributes(Made):
    """By their names. One that the object has only on some paths is UNBOUND on the others."""

    def __init__(self, entries: dict[str, Any]) -> None:
        super().__init__()
        self.entries = entries


class Record(Cell):
    """An instance of a dataclass, of another class of the user's, or of `SimpleNamespace`. It holds `Attributes`."""

    def __init__(self, cls: type, content: Any) -> None:
        super().__init__(content)
        self.cls = cls


@dataclass(frozen=True)
class Blueprint:
    cls: Any
    names: tuple[str, ...]

    def __call__(self, *items: Any) -> Any:
        """The real object. None of its class's code runs: the tracer has run that."""
        x: Any = self.cls.__new__(self.cls)
        for name, item in zip(self.names, items, strict=True):
            if item is not UNBOUND:
                set_plainly(x, name, item)
        return x


def set_plainly(x: Any, name: str, item: Any) -> None:
    """In a slot, or in the object's dict, past any descriptor of the user's."""
    members = (vars(base)[name] for base in type(x).__mro__ if name in vars(base))
    if type(next(members, None)) is MemberDescriptorType:
        object.__setattr__(x, name, item)
    else:
        object.__getattribute__(x, "__dict__")[name] = item


def without_objects(layout: tuple[Any, ...]) -> tuple[Any, ...]:
    """The layout of a list's elements, with a dict of its attributes for each object."""
    if layout[0] != "tuple":
        return layout
    frame = layout[1].names if isinstance(layout[1], Blueprint) else layout[1]
    return "tuple", frame, tuple(map(without_objects, layout[2]))
