"""The forms of containers whose size only the run knows, and of the lists inside them. `forms` hands these over."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from pir.capture import forms, layouts
from pir.capture.instances import Blueprint
from pir.capture.layouts import ROWS, Kind
from pir.capture.library import primitives, tables
from pir.capture.objects import (
    DEAD,
    Cell,
    Counter,
    DefaultDict,
    Deque,
    Elements,
    Items,
    Lost,
    Pool,
    Row,
    Set,
    Stored,
)
from pir.dialects.types import I64, ArrayType, TensorType

if TYPE_CHECKING:
    from pir.capture.forms import Describer, Form, Packer, Unpacker
    from pir.capture.tracer import Tracer

STRUCTURES = (Deque, DefaultDict, Counter, Set, Pool)
CLASSES = (Items, Row, Stored, *STRUCTURES)
NAMES = ("items", "row", "stored", "structure")
"""Those of their forms."""
CONTENTS = ("elements", "items", "row", "entries", "stored")
"""The forms of what a container holds."""
_MOST_PLACES = 8


def _column(dtype: Any) -> Form:
    return forms.Form(("tensor",), type=ArrayType(TensorType(np.dtype(dtype), ())))


def _no_elements() -> Form:
    return forms.Form(("elements", 0))


def _numbers() -> Form:
    return forms.Form(("items", ("number", int)), (_column(I64),))


def describe(describer: Describer, x: Any) -> Form:
    if isinstance(x, Items):
        if isinstance(x.memory.content, Lost):
            return describer(x.memory.content)
        own = [forms.Form(("tensor",), type=column.type) for column in x.columns]
        return forms.Form(("items", x.layout), (*own, *map(describer, x.pools)))
    if isinstance(x, Row):
        return forms.Form(("row",), (describer(x.pool), describer(x.number)))
    if isinstance(x, Stored):
        return forms.Form(("stored", x.places), tuple(map(describer, x.parts)))
    form = forms.Form(("structure", type(x)), (describer(x.content), describer(x.setting)))
    if x.born < describer.since:
        return replace(form, same=id(x), item=x)
    return form.parts[1] if form.parts[1].name == "lost" else form


def inside(content: Any) -> Iterator[Any]:
    """The cells and the contents that a content is made of."""
    if isinstance(content, Items):
        yield from (content.memory, *content.pools)
    elif isinstance(content, Row):
        yield content.pool
    elif isinstance(content, Stored):
        yield from content.parts


# Joining


def join(a: Form, b: Form, where: str) -> Form:
    """For two contents of different kinds."""
    if a.name in ("elements", "items", "row"):
        return growing([a, b], where)
    tables = [_as_stored(form, where) for form in (a, b)]
    if failed := [table for table in tables if table.name == "lost"]:
        return failed[0]
    first, second = (table.kind[1] for table in tables)
    places = None
    if first is not None and second is not None and len(first) == len(second):
        places = tuple(x if x == y else None for x, y in zip(first, second, strict=True))
    x, y = (replace(table, kind=("stored", places)) for table in tables)
    return forms.join(x, y, where)


def _as_stored(content: Form, where: str) -> Form:
    """The form of the hash table that a dict with known keys becomes."""
    if content.name == "stored":
        return content
    describer = forms.Describer(cast(Any, None), -1, ())
    lists = [forms.Form(("elements",), parts) for parts in (tuple(map(describer, content.item)), content.parts)]
    keys, values = (_fresh(growing([part], where, "dict")) for part in lists)
    if failed := [part for part in (keys, values) if part.name == "lost"]:
        return failed[0]
    alive = forms.Form(("items", ("number", bool)), (_column(bool),)) if content.parts else _no_elements()
    return forms.Form(("stored", None), (_numbers(), keys, values, alive, describer(Elements(tables.FRESH))))


def growing(contents: Sequence[Form], where: str, what: str = "list") -> Form:
    """The form of a list's content whose length differs from path to path."""
    found = [items for content in contents for items in alternatives(content)]
    if failed := [items for items in found if items.name == "lost"]:
        return forms.lost(f"the size of this {what} depends on {where}, but {failed[0].item.reason}")
    if not found:
        return _numbers() if any(content.name == "row" for content in contents) else _no_elements()
    result = found[0]
    for items in found[1:]:
        if items == result:
            continue
        if (layout := layouts.merged(result.kind[1], items.kind[1])) is None:
            kinds = f"{forms.spelled(result.kind[1])} and {forms.spelled(items.kind[1])}"
            return forms.lost(f"the size of this {what} depends on {where}, so it cannot hold both {kinds}")
        result = forms.join(_widened(result, layout), _widened(items, layout), where)
    return result


def alternatives(content: Form) -> list[Form]:
    """Forms of `Items` which together hold the elements of a list."""
    if content.name in ("items", "lost"):
        return [content]
    if content.name == "elements":
        unlike = {part.kind if layouts.is_option(part.kind) else id(part): part for part in content.parts}
        return [as_items(part) for part in unlike.values()]
    stored = content.parts[0].parts[0]
    return [stored] if stored.name == "lost" else [_fresh(form) for form in alternatives(stored.parts[-1])]


def _fresh(form: Form) -> Form:
    """The form of a copy, which has pools of its own."""
    if form.name not in NAMES:
        return form
    return replace(form, parts=tuple(map(_fresh, form.parts)), same=None, item=None)


def _split(items: Form) -> tuple[tuple[Form, ...], tuple[Form, ...]]:
    """The columns, and the pools."""
    count = sum(part.name == "tensor" for part in items.parts)
    return items.parts[:count], items.parts[count:]


def _widened(items: Form, layout: Kind) -> Form:
    own, pools = _split(items)
    own = layouts.widened(own, items.kind[1], layout, lambda filler: _column(filler.dtype))
    return forms.Form(("items", layout), (*own, *pools))


def as_items(element: Form) -> Form:
    """The form of `Items` with one element."""
    if element.name == "lost":
        return element
    content = element.parts[0] if element.name in ("list", "dict", "array", "object") else element
    if content.name == "lost":
        return content
    if element.name == "array" and isinstance(content.type, TensorType):
        return forms.Form(("items", element.kind), (forms.Form(("tensor",), type=ArrayType(content.type)),))
    if element.name == "list" and (pool := _pool_for(content)) is not None:
        return pool if pool.name == "lost" else forms.Form(("items", ROWS), (_column(I64), pool))
    if content.name == "attributes" and content.parts:
        return _framed(Blueprint(element.kind[1], content.kind[1]), content.parts)
    if content.name in ("tuple", "elements", "entries") and content.parts:
        frame = content.kind[1] if content is element else content.item if element.name == "dict" else list
        return _framed(frame, content.parts)
    options = element.parts if element.name == "either" else (element,)
    if (layout := layouts.mixed(option.kind for option in options)) is not None:
        dtypes = [*layouts.dtypes_of(layout), I64] if layout[0] == "mixed" else layouts.dtypes_of(layout)
        return forms.Form(("items", layout), tuple(map(_column, dtypes)))
    if element.name == "either" and sorted(option.name for option in options) == ["constant", "tuple"]:
        return growing([forms.Form(("elements", 2), options)], "the data")
    found = " or ".join(forms.spelled(option.kind) for option in options)
    return forms.lost(
        f"it holds {found}: it takes numbers, arrays, lists, or containers of a fixed size, all of one kind"
    )


def _framed(frame: Any, parts: Sequence[Form]) -> Form:
    items = [as_items(part) for part in parts]
    if failed := [part for part in items if part.name == "lost"]:
        return failed[0]
    own, pools = (tuple(form for part in items for form in _split(part)[i]) for i in range(2))
    return forms.Form(("items", ("tuple", frame, tuple(part.kind[1] for part in items))), (*own, *pools))


def _pool_for(content: Form) -> Form | None:
    """The form of a pool with one row. None for a list of known length that is rather a record: [1, x[:3]]."""
    data = _fresh(growing([content], "the data")) if content.name != "row" or alternatives(content) else _no_elements()
    if content.name == "elements":
        if data.name == "lost" or (content.parts and not all(layouts.hold_numbers(data.kind[1]))):
            return None
    elif data.name == "lost":
        return data
    stored = forms.Form(("stored", places_of(content)), (*[_numbers()] * 4, _no_elements(), data))
    return forms.Form(("structure", Pool), (stored, forms.Describer(cast(Any, None), -1, ())(None)))


def places_of(content: Form) -> tuple[Kind | None, ...] | None:
    """See `Stored.places`."""
    if content.name == "row":
        return content.parts[0].parts[0].kind[1]
    if content.name != "elements":
        return None
    is_short = len(content.parts) <= _MOST_PLACES
    return tuple(part.kind if is_short and layouts.is_option(part.kind) else None for part in content.parts)


# Passing through an If or a While


def pack(packer: Packer, form: Form, x: Any) -> None:
    t = cast("Tracer", packer.heap)
    if form.name == "items":
        return _pack_items(packer, form, x)
    if form.name == "structure":
        packer.sources.append({x})
        parts = x.content, x.setting
    elif form.name == "row":
        parts = x.pool, x.number
    else:
        parts = (t.call(primitives.as_table, x) if isinstance(x, dict) else x).parts
    for part, item in zip(form.parts, parts, strict=True):
        packer.add(part, item)


def _pack_items(packer: Packer, form: Form, x: Any) -> None:
    t = cast("Tracer", packer.heap)
    fits = isinstance(x, Items) and x.layout == form.kind[1]
    items = x if fits else t.call(primitives.as_items, x, form.kind[1])
    if items is None:
        return packer.add(form, DEAD)
    packer.sources.append({x.pool if isinstance(x, Row) else items.memory})
    packer.values += items.columns
    for part, pool in zip(_split(form)[1], items.pools, strict=True):
        packer.add(part, pool)


def unpack(unpacker: Unpacker, form: Form) -> Any:
    if form.name == "items":
        unpacker.cells.append(memory := Cell(None))
        own, pools = (tuple(map(unpacker.take, parts)) for parts in _split(form))
        return Items(form.kind[1], own, memory, pools)
    if form.name == "structure":
        unpacker.cells.append(cell := form.kind[1](None))
        cell.content, cell.setting = map(unpacker.take, form.parts)
        return cell
    parts = tuple(map(unpacker.take, form.parts))
    return Row(*parts) if form.name == "row" else Stored(parts, form.kind[1])
