"""How objects pass through an If or a While.

A `Form` says what an object is like on one path, and `join` gives the form that holds for two. What the paths agree on
stays in Python. The rest becomes the op's values: `Packer` turns an object into those, and `Unpacker` turns them back.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from types import MethodType
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.capture import blends, places, sized
from pir.capture.effects.objects import Text
from pir.capture.instances import Attributes, Blueprint, Record
from pir.capture.layouts import MOST_OPTIONS, Kind
from pir.capture.objects import (
    DEAD,
    UNBOUND,
    Array,
    Cell,
    Column,
    Container,
    Dict,
    Either,
    Elements,
    List,
    Lost,
    Made,
    Scalar,
    Stateful,
    class_of,
    identity,
    is_number,
    is_numpy,
    is_tuple,
    retuple,
)
from pir.capture.weights import Encoded, Loaded
from pir.dialects import types
from pir.dialects.building.value import Value
from pir.dialects.types import BOOL, ArrayType, TensorType, Type

if TYPE_CHECKING:
    from pir.capture.heap import Heap

FLAG = TensorType(BOOL, ())
Link = tuple[int, int | Cell]
"""A new cell, by its number, may be the same memory as another new one, or as a cell from before the region."""


@dataclass(frozen=True)
class Form:
    kind: Kind
    parts: tuple[Form, ...] = ()
    type: Type | None = None
    same: Any = None
    """The identity of `item`, if it is the object on every path, and can be seen outside the region."""
    item: Any = field(default=None, compare=False)
    absent: bool = False
    """Whether this option has values, but holds in no run."""
    at: places.Places = ()
    """Where an array may lie, in a tracing that follows views."""

    @property
    def name(self) -> str:
        return self.kind[0]


NOTHING = Form(("dead",))


def lost(reason: str) -> Form:
    return Form(("lost",), same=Lost, item=Lost(reason))


def _identity(x: Any) -> Any:
    """Two bound methods that are equal now may differ in a later call."""
    return id(x) if type(x) is MethodType else identity(x)


def kind_of(x: Any) -> Kind:
    """Objects of one kind can take each other's place in a run."""
    if is_number(x):
        return "number", class_of(x)
    if isinstance(x, Loaded) or (isinstance(x, Encoded) and x.is_constant):
        return "constant", id(x), "an encoded array" if isinstance(x, Encoded) else "a mapping of weights"
    if isinstance(x, Array):
        return "array", x.dtype, x.ndim
    if is_numpy(x):
        return "scalar", np.dtype(class_of(x))
    if is_tuple(x):
        return "tuple", type(x), len(x)
    if isinstance(x, Record):
        return "object", x.cls
    if isinstance(x, Text):
        return "string", repr(x.template)
    if isinstance(x, sized.STRUCTURES):
        return "structure", type(x)
    if type(x) in (List, Column, Dict):
        return (class_of(x).__name__,)
    return "constant", _identity(x), "no value" if x is UNBOUND else repr(x)[:40]


def spelled(kind: Kind) -> str:
    match kind:
        case ("number", cls):
            return f"a Python {cls.__name__}"
        case ("scalar", dtype):
            return f"a scalar of {dtype}"
        case ("mixed", kinds):
            return " or ".join(map(spelled, kinds))
        case ("optional", inner):
            return f"None or {spelled(inner)}"
        case ("rows",):
            return "a list"
        case ("object", cls):
            return f"a {cls.__name__}"
        case ("tuple", Blueprint(cls, names), parts):
            return f"a {cls.__name__} ({', '.join(f'{n}: {spelled(x)}' for n, x in zip(names, parts, strict=True))})"
        case ("structure", cls):
            return f"a {cls.cls.__name__}"
        case ("array", dtype, rank):
            return f"an array of {dtype} with rank {rank}"
        case ("tuple", _, int(length)):
            return f"a tuple of {length}"
        case ("tuple", frame, parts):
            name = f"dict of {frame}" if isinstance(frame, tuple) else frame.__name__
            return f"a {name} ({', '.join(map(spelled, parts))})"
        case ("constant", _, text):
            return text
    return f"a {kind[0]}"


def cells_in(heap: Heap, x: Any, around: tuple[Record, ...] = ()) -> Iterator[Cell]:
    """The cells in `x`, at any depth. An object may hold one of those `around` it."""
    if isinstance(x, Cell):
        yield x
    if isinstance(x, Record):
        for item in () if x in around else heap.read(x).entries.values():
            yield from cells_in(heap, item, (*around, x))
    content = heap.read(x) if isinstance(x, Container) else x
    for part in sized.inside(content):
        yield from cells_in(heap, part, around)
    if isinstance(content, Either):
        content = content.options
    if isinstance(content, tuple | dict):
        for item in content.values() if isinstance(content, dict) else content:
            yield from cells_in(heap, item, around)


class Describer:
    """Gives the forms of objects as they are now, for a region that began at the tick `since`."""

    def __init__(self, heap: Heap, since: int, outer: Sequence[Any]) -> None:
        self.heap, self.since, self.outer = heap, since, set(outer)
        self._open: set[Record] = set()
        """The objects that are being described."""

    def _visible(self, x: Value) -> bool:
        return (x.op.parent if x.op is not None else x.ssa.owner) in self.outer

    def __call__(self, x: Any) -> Form:
        if x is DEAD:
            return NOTHING
        if isinstance(x, Lost):
            return lost(x.reason)
        if isinstance(x, Either):
            return either_of([self(item) for _, item in x.options])
        if isinstance(x, Value | np.ndarray):
            form = Form(("tensor",), type=TensorType(x.dtype, x.shape))
            return replace(form, same=id(x), item=x) if isinstance(x, np.ndarray) or self._visible(x) else form
        if isinstance(x, Elements):
            return Form(("elements", len(x)), tuple(map(self, x)))
        if isinstance(x, sized.CLASSES):
            return sized.describe(self, x)
        if isinstance(x, Record):
            return self._record(x)
        if isinstance(x, Attributes):
            return Form(("attributes", tuple(x.entries)), tuple(map(self, x.entries.values())))
        if isinstance(x, dict):
            return Form(("entries", identity(tuple(x))), tuple(map(self, x.values())), item=tuple(x))
        if is_tuple(x):
            return Form(kind_of(x), tuple(map(self, x)))
        if is_number(x) or (is_numpy(x) and not isinstance(x, Array)):
            form = Form(kind_of(x), type=TensorType(np.dtype(class_of(x)), ()))
            return form if isinstance(x, Scalar) and not self._visible(x.value) else _kept(form, x)
        if isinstance(x, Cell) and not isinstance(x, Stateful) and kind_of(x)[0] != "constant":
            form = Form(kind_of(x), (self(self.heap.peek(x)),))
            if isinstance(x, Array) and self.heap.needs.follows_views:
                form = replace(form, at=places.places_of(self.heap, x, self.since))
            return _kept(form, x) if x.born < self.since else form
        if isinstance(x, Text):
            form = Form(kind_of(x), tuple(Form(("tensor",), type=value.type) for value in x.values), item=x)
            return _kept(form, x) if x.born < self.since else form
        inner = isinstance(x, Made) and x.born > self.since
        if inner or (isinstance(x, slice) and any(isinstance(n, Scalar | Cell) for n in (x.start, x.stop, x.step))):
            return lost("a function, an iterator or a slice cannot leave the data-dependent code that made it")
        return _kept(Form(kind_of(x)), x)

    def _record(self, x: Record) -> Form:
        content = lost("an object that holds itself cannot leave the data-dependent code that made it")
        if x not in self._open:
            self._open.add(x)
            content = self(self.heap.peek(x))
            self._open.remove(x)
        form = Form(kind_of(x), (content,))
        return _kept(form, x) if x.born < self.since else form


def _kept(form: Form, x: Any) -> Form:
    return replace(form, same=_identity(x), item=x)


def join(a: Form, b: Form, where: str) -> Form:
    if a.name == "lost" or b.name == "dead":
        return a
    if b.name == "lost" or a.name == "dead":
        return b
    if a.kind == b.kind and a.name != "either":
        parts = tuple(join(x, y, where) for x, y in zip(a.parts, b.parts, strict=True))
        type_ = a.type and b.type and types.join(a.type, b.type)
        return Form(a.kind, parts, type_, a.same if a.same == b.same else None, a.item, at=places.joined(a.at, b.at))
    if a.name == "attributes":
        names = tuple(dict.fromkeys([*a.kind[1], *b.kind[1]]))
        return join(_with_attributes(a, names), _with_attributes(b, names), where)
    if a.name in sized.CONTENTS:
        return sized.join(a, b, where)
    options: dict[Kind, Form] = {}
    for option in (*_options(a), *_options(b)):
        options[option.kind] = join(options.get(option.kind, NOTHING), option, where)
    if (
        sum(not isinstance(option.item, Encoded) or option.name != "constant" for option in options.values())
        > MOST_OPTIONS
    ):
        kinds = ", ".join(map(spelled, list(options)[:3]))
        return lost(f"this keeps changing its kind in {where}: it is {kinds}, and so on")
    failed = [option for option in options.values() if option.name == "lost"]
    return failed[0] if failed else either_of(list(options.values()))


def _with_attributes(form: Form, names: tuple[str, ...]) -> Form:
    parts, unbound = dict(zip(form.kind[1], form.parts, strict=True)), _kept(Form(kind_of(UNBOUND)), UNBOUND)
    return Form(("attributes", names), tuple(parts.get(name, unbound) for name in names))


def either_of(options: list[Form]) -> Form:
    """Its type is that of a blend's value, which the options of that type share."""
    dtype = None
    if all(option.name in ("number", "scalar") for option in options):
        scalars = [option.kind[1] for option in options if option.name == "scalar"]
        dtype = blends.common_dtype(scalars, [_number_or_class(n) for n in options if n.name == "number"])
    if dtype is None:
        return Form(("either",), tuple(options))
    shared = TensorType(dtype, ())
    return Form(("either",), tuple(Form(n.kind, type=shared) if n.type == shared else n for n in options), shared)


def _number_or_class(form: Form) -> Any:
    return form.kind[1] if form.same is None or isinstance(form.item, Scalar) else form.item


def _has_own_values(part: Form, whole: Form) -> bool:
    return whole.type is None or part.type != whole.type


def narrowed(form: Form, part: Form) -> Form:
    """`form`, for objects that are known to have the narrower form `part`."""
    if form.same is not None or part.name in ("dead", "lost"):
        return form
    if form.name == "either":
        kept = {option.kind: option for option in _options(part)}
        options = [narrowed(n, kept[n.kind]) if n.kind in kept else replace(n, absent=True) for n in form.parts]
        return replace(form, parts=tuple(options))
    if form.kind != part.kind or len(form.parts) != len(part.parts):
        return form
    return replace(form, parts=tuple(map(narrowed, form.parts, part.parts)))


def _options(form: Form) -> tuple[Form, ...]:
    return form.parts if form.name == "either" else (form,)


def types_of(form: Form) -> Iterator[Type]:
    if form.same is not None:
        return
    if places.are_references(form.at):
        yield from places.types_of(form.at)
        if places.INSIDE not in form.at:
            return
    if form.type is not None:
        yield form.type
    for part in form.parts:
        if form.name == "either":
            yield FLAG
        if _has_own_values(part, form):
            yield from types_of(part)


def _has_cell(form: Form) -> bool:
    return form.name in ("array", "list", "dict", "items", "structure", "object")


class Packer:
    """Gathers the values that objects yield on one path, and what each cell that `Unpacker` makes will stand for."""

    def __init__(self, heap: Heap) -> None:
        self.heap, self.b = heap, heap.b
        self.values: list[Value] = []
        self.sources: list[set[Cell]] = []

    def add(self, form: Form, x: Any) -> None:
        if form.same is not None:
            return
        if places.are_references(form.at):
            self._references(form, x)
        elif x is DEAD:
            self._blank(form)
        elif form.name == "either":
            options = {
                kind_of(item): (flag, item) for flag, item in (x.options if isinstance(x, Either) else [(True, x)])
            }
            if form.type is not None:
                self.values.append(blends.value_of(self.heap, x, form.type.dtype))
            for part in form.parts:
                flag, item = options.get(part.kind, (False, DEAD))
                self.values.append(self.b.value(flag))
                if _has_own_values(part, form):
                    self.add(part, item)
        elif form.type is not None:
            self.values.append(self.heap.value(x))
        elif form.name == "attributes":
            for name, part in zip(form.kind[1], form.parts, strict=True):
                self.add(part, x.entries.get(name, UNBOUND))
        elif form.name == "string":
            self.values += x.values
        elif form.name in sized.NAMES:
            sized.pack(self, form, x)
        elif _has_cell(form):
            self.sources.append({x.root})
            self.add(form.parts[0], self.heap.peek(x))
        else:
            for part, item in zip(form.parts, x.values() if isinstance(x, dict) else x, strict=True):
                self.add(part, item)

    def _references(self, form: Form, x: Any) -> None:
        values, made = places.packed(self.heap, form.at, None if x is DEAD else x)
        self.values += values
        if places.INSIDE in form.at:
            self.sources.append(set(made))
            self.add(form.parts[0], self.heap.peek(x) if made else DEAD)

    def _blank(self, form: Form) -> None:
        if _has_cell(form):
            self.sources.append(set())
        if form.type is not None:
            self.values.append(self._zero(form.type))
        for part in form.parts:
            if form.name == "either":
                self.values.append(self.b.value(False))
            if _has_own_values(part, form):
                self.add(part, DEAD)

    def _zero(self, type_: Type) -> Value:
        if isinstance(type_, ArrayType):
            return self.b.array(type_.dtype, type_.element.shape)
        return self.heap.value(np.zeros([size or 0 for size in type_.shape], type_.dtype))

    def links(self, since: int) -> set[Link]:
        found: set[Link] = set()
        for i, source in enumerate(self.sources):
            aliases = {alias for cell in source for alias in cell.aliases}
            found.update((i, alias) for alias in aliases if alias.born < since)
            found.update((i, j) for j in range(i) if not aliases.isdisjoint(self.sources[j]))
        return found


class Unpacker:
    """Makes objects of the values that a region takes or an op gives."""

    def __init__(self, values: Iterable[Value]) -> None:
        self.values = iter(values)
        self.cells: list[Cell] = []

    def take(self, form: Form) -> Any:
        if form.same is not None:
            return form.item
        if form.name == "either":
            return self._either(form)
        if places.are_references(form.at):
            values = iter([next(self.values) for _ in places.types_of(form.at)])
            inside = self.take(replace(form, at=())) if places.INSIDE in form.at else None
            return places.unpacked(form.at, values, inside)
        if form.type is not None:
            value = next(self.values)
            return value if form.name == "tensor" else Scalar(value, form.name == "number")
        if form.name in sized.NAMES:
            return sized.unpack(self, form)
        if _has_cell(form):
            cell: Cell = List(None) if form.name == "list" else Dict(None)
            if form.name == "array":
                cell = Array(None, like=np.empty((0,) * form.kind[2], form.kind[1]))
            elif form.name == "object":
                cell = Record(form.kind[1], None)
            self.cells.append(cell)
            cell.content = self.take(form.parts[0])
            return cell
        parts = [self.take(part) for part in form.parts]
        if form.name == "string":
            return Text(form.item.template, parts)
        if form.name == "attributes":
            return Attributes(dict(zip(form.kind[1], parts, strict=True)))
        if form.name == "entries":
            return dict(zip(form.item, parts, strict=True))
        return (
            DEAD
            if form.name == "dead"
            else Elements(parts)
            if form.name == "elements"
            else retuple(form.kind[1], parts)
        )

    def _either(self, form: Form) -> Any:
        shared: Any = None if form.type is None else next(self.values)
        options = []
        for part in form.parts:
            flag = next(self.values)
            item = self.take(part) if _has_own_values(part, form) else Scalar(shared, part.name == "number")
            if not part.absent:
                options.append((flag, item))
        if len(options) == 1:
            return options[0][1]
        if shared is None or any(part.absent and not _has_own_values(part, form) for part in form.parts):
            return Either(tuple(options))
        return blends.Blend(tuple(options), shared)

    def link(self, links: Iterable[Link]) -> None:
        for i, other in links:
            self.cells[i].pair([self.cells[other] if isinstance(other, int) else other])
