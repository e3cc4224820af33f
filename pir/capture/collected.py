"""Deques, sets and the kinds of dicts as arguments and as results; and results whose size only the run knows."""

from __future__ import annotations

import collections
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any

from pir.capture import columns, layouts, mappings, results
from pir.capture.library import sets
from pir.capture.objects import (
    Container,
    Counter,
    DefaultDict,
    Deque,
    Dict,
    Elements,
    Items,
    List,
    Made,
    Refusal,
    Set,
    Stored,
)
from pir.dialects.building.value import Value

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer


def given(t: Tracer, cls: type, setting: Any, content: Any, what: str) -> Container:
    """What stands for one of the `COLLECTIONS` from outside. `content` is that of what stands for its list or its dict."""
    if cls is set:
        with t.b.inside(t.b.root), columns.quietly(t):  # every later region must see it
            content = t.call(sets.from_outside, List(content)).content
    x = next(own for own in (Set, Deque, DefaultDict, Counter) if own.cls is cls)(content, what)
    x.setting = setting
    return x


def applies(x: Container, content: Any) -> bool:
    return isinstance(x, Deque | DefaultDict | Counter) or not isinstance(content, Elements | dict)


def result_of(
    t: Tracer,
    x: Container,
    added: Callable[[Iterable[Value]], tuple[int, ...]],
    parts: Callable[[Iterable[Any]], tuple[results.Result, ...]],
) -> results.Result:
    """`added` makes outputs of values, and `parts` results of objects."""
    content = t.read(x)
    if isinstance(x, Deque):
        return results.Collection(collections.deque, parts([List(content), x.setting]))
    if isinstance(x, DefaultDict):
        if isinstance(x.setting, Made):
            raise Refusal("a defaultdict whose factory this function has made cannot be returned; return dict() of it")
        return results.Collection(collections.defaultdict, parts([x.setting, Dict(content)]))
    if isinstance(x, Counter):
        return results.Collection(collections.Counter, parts([Dict(content)]))
    if isinstance(x, Set):
        return results.Collection(set, parts([mappings.unordered(t, x)]))
    if isinstance(content, Stored):
        return results.Collection(_living, parts(map(List, content.parts[1:4])))
    items = content if isinstance(content, Items) else columns.copied(t, content)
    if items is None:
        return results.Parts(list, ())
    own = zip(items.columns, layouts.hold_numbers(items.layout), strict=True)
    outputs = added(t.b.array_stack(column) if is_flat else column for column, is_flat in own)
    pools = [tuple(List(t.read(pool).parts[i]) for i in (0, 1, -1)) for pool in items.pools]
    return results.Rows(items.layout, outputs, parts(pools))


def _living(keys: list[Any], values: list[Any], alive: list[bool]) -> dict[Any, Any]:
    return {key: value for key, value, is_alive in zip(keys, values, alive, strict=True) if is_alive}
