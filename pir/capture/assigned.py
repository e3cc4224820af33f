"""Assignments to globals and to the attributes of objects from outside, and appends to lists from there.

While the function is traced, a cell stands for each such attribute. Its last value is among the outputs, and a call
assigns that once the run has succeeded.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import FunctionType, MemberDescriptorType
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from pir.capture import boundary, guards, members, records, results
from pir.capture.forms import cells_in
from pir.capture.given import Given
from pir.capture.guards import ABSENT, Found, Guard, member_of
from pir.capture.instances import set_plainly
from pir.capture.objects import UNBOUND, Array, Cell, Effect, Elements, List, Method, Refusal, View
from pir.dialects.building.value import Value
from pir.errors import InputError, Place

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer


class Assigned(Cell):
    """An attribute of an object from outside. It is UNBOUND while the object has none of its own.

    The owner of a global is its module's dict.
    """

    def __init__(self, owner: Any, name: str, content: Any, place: Place) -> None:
        super().__init__(content)
        self.owner, self.name, self.place = owner, name, place
        self.is_changed = Cell(False)
        self.born = self.is_changed.born = -1

    @property
    def what(self) -> str:
        if type(self.owner) is dict:
            return f"the global {self.name!r}"
        return f"the attribute {self.name!r} of a {type(self.owner).__name__} from outside"


def has(t: Tracer, x: Any, name: Any = None) -> bool:
    return isinstance(name, str) and (id(x), name) in t.assigned


def store(t: Tracer, x: Any, name: str, item: Any) -> None:
    if item is UNBOUND:
        raise Effect("a jit function cannot delete a global, or an attribute of an object from outside; assign None")
    if has(t, x, name):
        cell = t.assigned[id(x), name]
    else:
        cell = Assigned(x, name, _own(t, x, name), t.place)
    if cell.content is item and isinstance(item, Cell):
        return  # `x.a += 1` has changed the array itself
    t.assigned[id(x), name] = cell
    t.write(cell, item)
    t.set(cell.is_changed, True)


def _own(t: Tracer, x: Any, name: str) -> Any:
    if type(x) is dict:
        return t.outside.entry(x, name)
    if type(member_of(type(x), name)) is MemberDescriptorType or name in vars(x):
        return t.outside.attribute(x, name)
    t.outside.own(x, name)
    return UNBOUND


def attribute(t: Tracer, x: Any, name: str, before: Callable[[], Any]) -> Any:
    """`before` gives it for the paths on which the object has none of its own."""
    return records.if_bound(t, t.assigned[id(x), name].content, lambda own: before() if own is UNBOUND else own)


def variable(t: Tracer, function: FunctionType, name: str) -> Any:
    """One of the scopes around `function`, as it is by now."""
    if name in function.__code__.co_freevars or not has(t, function.__globals__, name):
        return t.outside.name(function, name)

    def before() -> Any:
        if (builtin := t.outside.entry(cast(Any, function).__builtins__, name)) is UNBOUND:
            raise NameError(f"name {name!r} is not defined")
        return builtin

    return attribute(t, function.__globals__, name, before)


def has_attribute(t: Tracer, x: Any, name: str) -> Any:
    if t.outside.member(type(x), name) is not ABSENT:
        return True
    if members.special(t, x, "__getattr__") is not None:
        raise Refusal(f"a jit function cannot tell whether reading {name!r} of a {type(x).__name__} fails")
    return records.if_bound(t, t.assigned[id(x), name].content, lambda own: own is not UNBOUND)


class Extended(NamedTuple):
    """What the function appends to a list from outside."""

    items: List
    place: Place


def appended(t: Tracer, method: Any) -> Method | None:
    """For `append` or `extend` of a list from outside: the method of a list that gathers the new items."""
    if not (isinstance(method, Method) and method.name in ("append", "extend") and type(method.owner) is List):
        return None
    if method.owner.unread is None or t.outside.finder(method.owner) is None:
        return None
    if method.owner not in t.extended:
        t.extended[method.owner] = Extended(List(Elements()), t.place)
        t.extended[method.owner].items.born = -1
    return Method(t.extended[method.owner].items, method.name)


def extended(t: Tracer) -> dict[Cell, Extended]:
    return {cell: x for cell, x in t.extended.items() if x.items.content != ()}


def changed(t: Tracer) -> list[Assigned]:
    return [cell for cell in t.assigned.values() if cell.is_changed.content is not False]


def refuse_unseen(t: Tracer, x: Any, name: str) -> None:
    """Before a guard has Python compute an attribute, which it does before the run."""
    for cell in changed(t):
        if cell.owner is x:
            problem = f"Python computes {name!r} before the run, so it would not see the new value of {cell.name!r}"
            raise Refusal(f"{problem}; make it a plain property")


def refuse_all(t: Tracer, what: str) -> None:
    for cell in changed(t):
        raise Effect(f"this assigns to {cell.what}, which {what} cannot do; return the new value", cell.place)
    for outer, x in extended(t).items():
        raise Effect(f"this appends to {outer.frozen}, which {what} cannot do; return the new items", x.place)


# After the run


@dataclass(frozen=True)
class Reached:
    """The things from outside that a call assigns to or hands on. A result counts them from the end of the outputs."""

    guards: Sequence[Guard] = ()
    sources: tuple[Found, ...] = ()
    apart: tuple[Any, ...] = ()
    """The objects, or the guards that find them, of the classes that are assigned to. The tracing had them distinct."""
    is_needed: bool = False
    appends: bool = False

    def refuse_overlap(self, found: Sequence[Any], containers: Sequence[Any]) -> None:
        if self.appends and any(type(x) is list and x is other for x in found for other in containers):
            raise InputError("this function appends to a list from outside that is also an argument; pass a copy")

    def fits(self, objects: Sequence[Any]) -> bool:
        if len(self.apart) < 2:
            return True
        found = guards.found_by(self.guards, objects)
        return len({id(found[x.guard] if type(x) is Found else x) for x in self.apart}) == len(self.apart)

    def fetch(self, objects: Sequence[Any]) -> list[Any]:
        found = guards.found_by(self.guards, objects) if self.sources else []
        return [found[x.guard] for x in self.sources]


def add_outputs(
    t: Tracer, result: results.Result, outputs: list[Value], arguments: int
) -> tuple[results.Result, Reached]:
    """Gives a result whose making also assigns the attributes. So many of the inputs are `arguments`."""
    sources: dict[Found, int] = {}

    def number_of(source: Found) -> int:
        return -1 - arguments - len(t.containers) - sources.setdefault(source, len(sources))

    def reached(part: results.Result) -> results.Result:
        """An object that is handed on is the one that this call has found, so that another needs no new compilation."""
        if isinstance(part, results.Constant) and records.is_plain_class(type(part.item)):
            if (found := t.outside.finder(part.item)) is not None:
                return results.Output(number_of(found))
        if hasattr(part, "parts"):
            return dataclasses.replace(cast(Any, part), parts=tuple(map(reached, part.parts)))
        return part

    cells, lists = changed(t), extended(t)
    contents = [*(cell.content for cell in cells), *(x.items for x in lists.values())]
    for part in cells_in(t, tuple(contents)):  # the caller's own stay themselves
        if part in t.containers:
            t.handed_back.setdefault(part, -1 - arguments - list(t.containers).index(part))
        elif isinstance(part, Given) and part.number is not None and part.number < arguments:
            t.handed_back.setdefault(part, -1 - part.number)
        elif part not in t.handed_back and (found := t.outside.finder(part)) is not None:
            t.handed_back[part] = number_of(found)
    _refuse_sharing(t, cells)
    values: dict[int, results.Result] = {}
    steps, parts = [], []
    for cell in cells:
        t.place = cell.place
        if id(cell.content) not in values:
            values[id(cell.content)] = boundary.add_outputs(t, cell.content, outputs)
        steps.append((cell.name, list(values).index(id(cell.content))))
        parts += [results.Constant(cell.owner), boundary.add_outputs(t, cell.is_changed.content, outputs)]
    if cells:
        result = results.Collection(_Assigning(tuple(steps)), (result, *parts, *values.values()))
    for outer, x in lists.items():
        found, t.place = t.outside.finder(outer), x.place
        assert found is not None
        if outer in t.handed_back or any(guard.owner is found for guard in t.outside.guards):
            raise Refusal(f"this appends to {outer.frozen}, which the function also reads; work on a copy", x.place)
        new = boundary.add_outputs(t, x.items, outputs)
        result = results.Collection(_extend, (result, results.Output(number_of(found)), new))
    result = reached(result)
    apart = t.outside.instances({type(cell.owner) for cell in cells} | ({list} if lists else set()))
    return result, Reached(t.outside.guards, tuple(sources), tuple(apart), bool(cells or sources), bool(lists))


def _refuse_sharing(t: Tracer, cells: list[Assigned]) -> None:
    """The attributes get arrays and containers of their own, so a later write to one would not be seen in another."""
    holders: dict[Cell, Assigned] = {}
    for cell in cells:
        names = vars(cell.owner) if type(cell.owner).__dictoffset__ else cell.owner
        if type(names) is dict and t.outside.has_read(names):
            raise Refusal(f"this assigns to {cell.what}, whose __dict__ the function reads", cell.place)
        for part in cells_in(t, cell.content):
            if part in t.handed_back or (part.frozen and not isinstance(part, Array)):
                continue
            other = holders.setdefault(part.root, cell)
            if other.content is not cell.content or (isinstance(part, View) and isinstance(part.root, Given)):
                raise Refusal(f"{cell.what} would share its memory with something else; assign a copy", cell.place)


def _extend(result: Any, items: list[Any], new: list[Any]) -> Any:
    items.extend(new)
    return result


@dataclass(frozen=True)
class _Assigning:
    steps: tuple[tuple[str, int], ...]
    """For each attribute: its name, and which of the values it gets."""

    def __call__(self, result: Any, *parts: Any) -> Any:
        """`parts` has each attribute's owner and whether the run has assigned it, and then the values."""
        values = parts[2 * len(self.steps) :]
        for i, (name, number) in enumerate(self.steps):
            owner, is_assigned = parts[2 * i : 2 * i + 2]
            if is_assigned and type(owner) is dict:
                owner[name] = values[number]
            elif is_assigned:
                set_plainly(owner, name, values[number])
        return result
