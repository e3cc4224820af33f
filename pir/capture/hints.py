"""What a loop carried when it was last traced, so that the next tracing can begin there.

A loop's body is traced until its forms settle, which takes two rounds at least. If each round began the loops inside
anew, the innermost of d loops would be traced 2**d times. But the forms around an inner loop only widen from round to
round, so what it carried before it will carry again. Each round makes new objects, so they are matched by their paths
from the variables. A hint is only a start: the loop still goes on until its forms settle.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from pir.capture.forms import NOTHING, Describer, Form, Link, either_of, join, kind_of
from pir.capture.frames import Frame, Function
from pir.capture.instances import Record
from pir.capture.objects import PLAIN, Array, Cell, Either, Made, Mark, Scalar
from pir.dialects.building.value import Value


def _parts(x: Any) -> Iterable[tuple[Hashable, Any]]:
    if isinstance(x, Frame):
        return [*x.variables.items(), *enumerate((x.state, x.result, x.parent, x.filled))]
    if isinstance(x, dict):
        return x.items()
    if isinstance(x, tuple):
        return enumerate(x)
    if isinstance(x, Function):
        return [(None, x.parent)]
    # A list from outside has no content among these until it is read.
    return getattr(x, "__dict__", {}).items() if type(x).__module__.startswith(__package__) else ()


def _sort_of(x: Any) -> Any:
    """Tells apart the options of something that is one of several things."""
    if isinstance(x, Function):
        return x.node
    return kind_of(x) if isinstance(x, Array | Scalar | Record) or type(x) is tuple else type(x)


class Paths:
    """The objects that can be reached from `roots`, each with a path that is the same in the next round."""

    def __init__(self, roots: Iterable[Any], began: int) -> None:
        self.began = began
        """When the outermost loop did. What is older is the very same object in each round."""
        self._objects: dict[Hashable, Any] = {}
        self._paths: dict[int, Hashable] = {}
        pending: list[tuple[Hashable, Any]] = list(enumerate(roots))
        for place, x in pending:
            if isinstance(x, Either):
                pending += [(place, option) for _, option in x.options]
            elif type(x) not in (*PLAIN, Mark) and self._objects.setdefault(path := (place, _sort_of(x)), x) is x:
                if id(x) not in self._paths:
                    self._paths[id(x)] = path
                    pending += [((path, key), part) for key, part in _parts(x)]

    def has(self, x: Any) -> bool:
        return id(x) in self._paths or (isinstance(x, Made) and x.born < self.began)

    def successor(self, earlier: Paths, x: Any) -> Any:
        """What is now where `x` was, or None."""
        if isinstance(x, Made) and x.born < self.began:
            return x
        return self._objects.get(earlier._paths.get(id(x)))


@dataclass
class Hint:
    paths: Paths
    carried: dict[Cell, Form]
    links: set[Link]

    def carried_now(self, paths: Paths, describe: Describer, where: str) -> dict[Cell, Form]:
        found: dict[Cell, Form] = {}
        for old, form in self.carried.items():
            cell = paths.successor(self.paths, old)
            if cell is None:
                continue
            found[cell] = join(describe(cell.content), self._renewed(form, paths, describe, where), where)
            if form.name != "lost":  # so it is written, which loses its partners, also those that no path leads to
                for reason in self._lost_unseen(old):
                    found.update({partner: reason for partner in cell.partners if not paths.has(partner)})
                    break
        return found

    def _lost_unseen(self, cell: Cell) -> Iterator[Form]:
        for partner in cell.partners:
            if not self.paths.has(partner) and self.carried.get(partner, NOTHING).name == "lost":
                yield self.carried[partner]

    def _renewed(self, form: Form, paths: Paths, describe: Describer, where: str) -> Form:
        """`form` with this round's objects. It says nothing if one of them is not found."""
        parts = tuple(self._renewed(part, paths, describe, where) for part in form.parts)
        if form.name == "either":
            parts = tuple(part for part in parts if part is not NOTHING)
            return either_of(list(parts)) if len(parts) > 1 else parts[0] if parts else NOTHING
        at = tuple(replace(n, root=n.root and paths.successor(self.paths, n.root)) for n in form.at)
        if any(part is NOTHING for part in parts) or any(
            n.root and not m.root for n, m in zip(form.at, at, strict=True)
        ):
            return NOTHING
        form = replace(form, at=at)
        if form.same is None or not isinstance(form.item, Made | Scalar | Value | np.ndarray):
            return replace(form, parts=parts) if form.name != "dead" else NOTHING
        item = paths.successor(self.paths, form.item)
        if item is None:
            return NOTHING if form.type is None else replace(form, same=None, item=None)
        fresh = describe(item)
        if fresh.kind != form.kind:
            return fresh
        return join(fresh, replace(form, parts=parts, same=fresh.same, item=fresh.item), where)

    def links_now(self, paths: Paths, carried: dict[Cell, Form]) -> set[Link]:
        """Links count the cells in the forms, so they hold only if those are as they were."""
        if _outline(self.carried.values()) != _outline(carried.values()):
            return set()
        links: set[Link] = set()
        unseen = {i for i, other in self.links if isinstance(other, Cell) and not self.paths.has(other)}
        for i, other in self.links:
            if isinstance(other, int):
                links.add((i, other))
            elif (cell := paths.successor(self.paths, other)) is not None:
                links.add((i, cell))
                if i in unseen:
                    links.update((i, partner) for partner in cell.partners if not paths.has(partner))
        return links


def _outline(forms: Iterable[Form]) -> list[Any]:
    return [(form.kind, _outline(form.parts)) for form in forms if form.same is None and form.parts]


@dataclass
class Site:
    """A loop, as the calls and the loops around it reach it."""

    began: int
    """When the outermost loop around it did."""
    hint: Hint | None = None
    _inner: dict[Hashable, Site] = field(default_factory=dict)
    _met: Counter[Hashable] = field(default_factory=Counter)

    def begin_round(self) -> None:
        self._met.clear()

    def inner(self, trail: Hashable) -> Site:
        self._met[trail] += 1
        return self._inner.setdefault((trail, self._met[trail]), Site(self.began))
