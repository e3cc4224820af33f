"""Tuples, lists, dicts and ranges: their lengths, their items, and walks over them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from pir.capture import arrays, blends, fixing, lists, mappings, tables, users
from pir.capture.guards import member_of
from pir.capture.library import dicts, sequences
from pir.capture.lists import append, number
from pir.capture.objects import (
    UNBOUND,
    Array,
    Container,
    Counter,
    DefaultDict,
    Deque,
    Dict,
    Either,
    Elements,
    Generator,
    List,
    Lost,
    Refusal,
    Row,
    Scalar,
    Set,
    Walk,
    class_of,
    is_plain,
    is_tuple,
)
from pir.dialects.building.value import Value
from pir.dialects.types import I64

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

__all__ = ["append", "number"]


def index(flow: Tracer, x: Any) -> Any:
    """`operator.index(x)`: an int, or a value."""
    if isinstance(x := blends.as_index(flow, x), Either):
        x = flow.each(lambda x: number(index(flow, x)), x)
    if isinstance(x, Array) and not x.ndim:
        x = arrays.load(flow, x, ())
    if not issubclass(class_of(x), int | np.integer):
        raise TypeError(f"a {class_of(x).__name__} cannot be interpreted as an integer")
    return flow.b.signed(x.value) if isinstance(x, Scalar) else int(x)


def length(flow: Tracer, x: Any) -> Any:
    """An int, or a value."""
    if isinstance(x, Either):
        return index(flow, flow.each(lambda x: number(length(flow, x)), x))
    if isinstance(x, Array):
        if not x.ndim:
            raise TypeError("an array of rank 0 has no length")
        size = arrays.shape_of(flow, x)[0]
        return size.value if isinstance(size, Scalar) else size
    if isinstance(x, Walk) and x.unused is None:
        return x.length()
    if isinstance(x, List):
        return lists.length(flow, flow.read(x))
    if isinstance(x, Container):
        return mappings.size(flow, x)
    if is_tuple(x) or is_plain(x):
        return len(x)
    error = TypeError if isinstance(x, Scalar | Walk) else Refusal
    raise error(f"a {class_of(x).__name__} has no length or items that a jit function can read")


def load(flow: Tracer, x: Any, key: Any) -> Any:
    """`x[key]`, for a tuple, a list or a dict."""
    if isinstance(x, Counter | DefaultDict):
        return flow.call(dicts.count_of if isinstance(x, Counter) else dicts.value_or_new, x, key)
    if isinstance(x, Dict):
        return value_for(flow, x, key)
    if isinstance(x, List) and x.unread is not None and type(key) is int:
        if (item := x.unread.item(key)) is not UNBOUND:
            return item
    content = flow.read(x) if isinstance(x, List) else x
    if isinstance(key, slice):
        if isinstance(x, List):
            return _sliced(flow, x, key)
        if not is_plain(key):
            fixing.wish_for(flow, key)
            raise Refusal(f"the bounds of a slice of a {class_of(x).__name__} must not depend on the data")
        return x[key]
    at = index(flow, key)
    if isinstance(x, List) and not isinstance(content, Elements):
        return lists.load(flow, x, at)
    if not isinstance(at, Value):
        return content[at]
    if isinstance(x, range):
        return span(flow, x.start, x.stop, x.step).item(number(lists.position(flow, at, len(x))))
    if content and tables.is_table(content):
        return tables.picked(flow, content, flow.value(lists.position(flow, at, len(content))))
    if isinstance(x, List) and lists.is_better_in_columns(flow, content):
        return lists.load(flow, x, at)
    at = flow.value(lists.position(flow, at, len(content)))
    if flow.could_unroll:
        raise Refusal("the position in this sequence must be known before the run")
    return _chosen(flow, at, content, 0, len(content))


def value_for(flow: Tracer, x: Dict, key: Any) -> Any:
    return mappings.value_for(flow, x, key, functools.partial(load, flow))


def _chosen(flow: Tracer, at: Value, items: Sequence[Any], start: int, stop: int) -> Any:
    if stop - start == 1:
        return items[start]
    half, middle = functools.partial(_chosen, flow, at, items), (start + stop) // 2
    return flow.branch(at < middle, lambda: half(start, middle), lambda: half(middle, stop))


def _bounds(flow: Tracer, x: List, key: slice) -> tuple[Any, ...]:
    """Those of the range of a slice's positions."""
    if isinstance(x, Deque):
        raise TypeError("a deque has no slices")
    bounds = [None if n is None else index(flow, n) for n in (key.start, key.stop, key.step)]
    return tuple(map(number, lists.sliced(flow, bounds, length(flow, x))))


def _sliced(flow: Tracer, x: List, key: slice) -> List:
    where = span(flow, *_bounds(flow, x, key))
    if key == slice(None):
        return lists.copy(flow, x)
    if isinstance(content := flow.read(x), Row) and not isinstance(size := where.length(), Value):
        if size <= lists.SHORT:
            return List(Elements(lists.load(flow, x, where.item(i)) for i in range(size)))
    if isinstance(content, Elements) and is_plain(key):
        return List(Elements(content[key]))
    lists.keep(flow, result := lists.copy(flow, x), *positions(flow, where))
    return result


def positions(flow: Tracer, x: Any) -> tuple[Any, Callable[[Any], Any]]:
    """How many there are in a sequence of positions, and what gives the one at a place."""
    count = length(flow, x)
    if isinstance(x, Array):
        return flow.value(count), flow.value(x).__getitem__
    if isinstance(x, Walk | range):
        steps = walk(flow, x)
        return count, lambda i: index(flow, steps.item(number(i)))
    items = List(Elements(x) if is_tuple(x) else flow.read(x))

    def source(i: Any) -> Any:
        if isinstance(content := items.content, Elements) and isinstance(i, Value):
            return flow.b.vector([index(flow, at) for at in content])[i]
        return index(flow, lists.load(flow, items, i))

    return count, source


def store(flow: Tracer, x: List | Dict, key: Any, item: Any) -> None:
    if isinstance(x, Dict):
        return mappings.store(flow, x, key, item)
    if not isinstance(key, slice):
        return lists.store(flow, x, index(flow, key), item)
    bounds, item = _bounds(flow, x, key), flow.call(list, item)
    if isinstance(flow.read(x), Elements) and is_plain(key) and isinstance(item, List):
        if isinstance(flow.read(item), Elements):
            return _edit(flow, x, "__setitem__", key, flow.read(item))
    flow.call(sequences.assign_slice, x, span(flow, *bounds), bounds[0], bounds[2], item)


def delete(flow: Tracer, x: Any, key: Any) -> None:
    """`del x[key]`."""
    if isinstance(x, Dict):
        return mappings.delete(flow, x, key)
    if not isinstance(x, List):
        raise TypeError(f"an item of a {class_of(x).__name__} cannot be deleted")
    if not isinstance(key, slice):
        return lists.pop(flow, x, index(flow, key))
    bounds = _bounds(flow, x, key)
    if isinstance(flow.read(x), Elements) and is_plain(key):
        return _edit(flow, x, "__delitem__", key)
    flow.call(sequences.delete_slice, x, span(flow, *bounds))


def _edit(flow: Tracer, x: List, method: str, *args: Any) -> None:
    """Python itself changes a list of known length."""
    elements = list(flow.read(x))
    getattr(elements, method)(*args)
    flow.write(x, Elements(elements))


def use_up(flow: Tracer, x: Walk | Generator) -> None:
    if x.unused is not None:
        flow.read(x.unused)
        flow.write(x.unused, Lost(f"this {x.cls.__name__} has been used already; make a list of it, or a new one"))


def walk(flow: Tracer, x: Any) -> Walk:
    """`iter(x)`."""
    if isinstance(x, Generator):
        raise Refusal("a generator cannot be used here in a jit function; make a list of it first")
    if isinstance(x, Walk):
        use_up(flow, x)
        return x
    if isinstance(x, Dict):
        return entries(flow, x, "keys")
    if isinstance(x, Set):
        return mappings.members(flow, x, functools.partial(load, flow))
    if isinstance(x, frozenset):
        return walk(flow, tuple(x))
    if isinstance(x, range):
        return span(flow, x.start, x.stop, x.step)
    if isinstance(x, Either):
        return Walk(list, lambda: length(flow, x), lambda i: flow.each(lambda x: walk(flow, x).item(i), x), True)
    if isinstance(x, type | enum.Enum) and not isinstance(
        x, str | tuple
    ):  # an enum's members, or the flags that are set
        if users.is_override(member_of(type(x), "__iter__")):
            raise Refusal(f"this would call {type(x).__name__}.__iter__, which a jit function cannot do")
        return walk(flow, tuple(cast(Any, x)))
    first = length(flow, x)
    if isinstance(x, Array):
        return Walk(np.ndarray, lambda: length(flow, x), lambda i: arrays.load(flow, x, i), True)

    def size() -> Any:
        if isinstance(x, Deque):
            flow.require(length(flow, x) == first, "RuntimeError: deque mutated during iteration")
        return length(flow, x)

    return Walk(class_of(x), size, lambda i: load(flow, x, i), isinstance(x, List) and isinstance(flow.read(x), Row))


def entries(flow: Tracer, x: Dict, /, method: str) -> Walk:
    return mappings.view(flow, x, method, functools.partial(load, flow))


def span(flow: Tracer, *bounds: Any) -> Walk:
    """`range(*bounds)`."""
    range(*[1] * len(bounds))  # raises Python's TypeError
    numbers = [index(flow, x) for x in bounds]
    start, stop, step = (0, *numbers, 1) if len(numbers) == 1 else (*numbers, 1)[:3]
    if not any(isinstance(n, Value) for n in numbers):
        size: Any = len(range(start, stop, step))
    elif isinstance(step, int) and step == 1 and isinstance(start, int) and start == 0:
        size = flow.b.maximum(stop, 0)
    else:
        flow.require(step != 0, "ValueError: the step of a range must not be zero")
        first, last, by = (flow.value(n).astype(I64) for n in (start, stop, step))
        flow.require(((last ^ first) & (last ^ (last - first))) >= 0, "this range is too long")
        size = flow.b.maximum(-((first - last) // by), 0)

    def item(i: Any) -> Any:
        x = i.value if isinstance(i, Scalar) else i
        x = x if isinstance(step, int) and step == 1 else x * step
        return number(x if isinstance(start, int) and start == 0 else x + start)

    return Walk(range, lambda: size, item, True)


def zipped(flow: Tracer, *parts: Any, strict: bool = False) -> Walk:
    walks = [walk(flow, part) for part in parts]

    def size() -> Any:
        sizes = [part.length() for part in walks]
        for other in sizes[1:] if strict else ():
            flow.require(other == sizes[0], "ValueError: the arguments of zip differ in length")
        static = not any(isinstance(n, Value) for n in sizes)
        return min(sizes, default=0) if static else functools.reduce(flow.b.minimum, sizes)

    return Walk(zip, size, lambda i: tuple(part.item(i) for part in walks), all(part.uniform for part in walks))


def enumerated(flow: Tracer, iterable: Any, start: Any = 0) -> Walk:
    steps, first = walk(flow, iterable), index(flow, start)
    return Walk(enumerate, steps.length, lambda i: (number(index(flow, i) + first), steps.item(i)), steps.uniform)


def backwards(flow: Tracer, x: Any) -> Walk:
    size, steps = length(flow, x), walk(flow, x)
    return Walk(reversed, lambda: size, lambda i: steps.item(number(size - 1 - index(flow, i))), steps.uniform)


def unpacked(flow: Tracer, x: Any, count: int | None = None) -> list[Any]:
    """The items of `x`. If only the run knows how many there are, it checks that there are `count`."""
    if is_tuple(x):
        return list(x)
    steps = walk(flow, x)
    if isinstance(size := steps.length(), Value):
        if count is None:
            fixing.wish_for(flow, size)
            raise Refusal(f"this needs the length of the {steps.cls.__name__}, which only the run knows")
        flow.require(size == count, f"ValueError: expected {count} values to unpack")
        size = count
    flow.spend(size)
    return [steps.item(i) for i in range(size)]
