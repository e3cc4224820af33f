"""Tuples, lists, dicts and ranges: their lengths, their items, and walks over them."""

from __future__ import annotations

import enum
import functools
from collections.abc import Sequence
from typing import Any, cast

import numpy as np

from pir.capture import arrays, forms, states, tables, users
from pir.capture.flow import Flow
from pir.capture.guards import member_of
from pir.capture.objects import (
    UNBOUND,
    Array,
    Cell,
    Container,
    Dict,
    Either,
    Elements,
    Generator,
    Items,
    List,
    Lost,
    Refusal,
    Scalar,
    Stateful,
    Walk,
    class_of,
    is_plain,
    is_tuple,
)
from pir.dialects.building.value import Value
from pir.dialects.types import I64


def number(x: int | Value) -> Any:
    return Scalar(x, True) if isinstance(x, Value) else x


def index(flow: Flow, x: Any) -> Any:
    """`operator.index(x)`: an int, or a value."""
    if isinstance(x, Either):
        x = flow.each(lambda x: number(index(flow, x)), x)
    if isinstance(x, Array) and not x.ndim:
        x = arrays.load(flow, x, ())
    if not issubclass(class_of(x), int | np.integer):
        raise TypeError(f"a {class_of(x).__name__} cannot be interpreted as an integer")
    return flow.b.signed(x.value) if isinstance(x, Scalar) else int(x)


def key_of(x: Any) -> Any:
    if not is_plain(x):
        raise Refusal("a dict's key must be a number, a string or a tuple, and must not depend on the data")
    return x


def length(flow: Flow, x: Any) -> Any:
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
    content = flow.read(x) if isinstance(x, Cell) else x
    if isinstance(content, Items):
        return flow.b.length(content.columns[0])
    if isinstance(x, Cell) or is_tuple(x) or is_plain(x):
        return len(content)
    error = TypeError if isinstance(x, Scalar | Walk) else Refusal
    raise error(f"a {class_of(x).__name__} has no length or items that a jit function can read")


def load(flow: Flow, x: Any, key: Any) -> Any:
    """`x[key]`, for a tuple, a list or a dict."""
    if isinstance(x, Container) and x.unread is not None and type(key) in (int, str):
        if (item := x.unread.item(key)) is not UNBOUND:
            return item
    content = flow.read(x) if isinstance(x, Cell) else x
    if isinstance(x, Dict):
        return content[key_of(key)]
    if isinstance(key, slice):
        if isinstance(content, Items) or not is_plain(key):
            return _sliced(flow, x, key)
        return List(Elements(content[key])) if isinstance(x, List) else content[key]
    at = index(flow, key)
    if isinstance(content, Items):
        return _element(content, [column[at] for column in content.columns])
    if not isinstance(at, Value):
        return content[at]
    at = _position(flow, at, len(content))
    if tables.is_table(content):
        return tables.picked(flow, content, at)
    if flow.could_unroll:
        raise Refusal("the position in this sequence must be known before the run")
    return _chosen(flow, at, content, 0, len(content))


def has_key(flow: Flow, x: Dict, key: Any) -> bool:
    if x.unread is not None and type(key) in (int, str):
        return x.unread.item(key) is not UNBOUND
    return key_of(key) in flow.read(x)


def _position(flow: Flow, at: Any, size: Any) -> Any:
    flow.require(not isinstance(size, int) or size > 0, "IndexError: the index is out of range")
    flow.require((at >= -size) & (at < size), "IndexError: the index is out of range")
    return flow.b.where(at < 0, at + size, at) if isinstance(at, Value) else at + size if at < 0 else at


def _chosen(flow: Flow, at: Value, items: Sequence[Any], start: int, stop: int) -> Any:
    if stop - start == 1:
        return items[start]
    half, middle = functools.partial(_chosen, flow, at, items), (start + stop) // 2
    return flow.branch(at < middle, lambda: half(start, middle), lambda: half(middle, stop))


def _sliced(flow: Flow, x: Any, key: slice) -> List:
    if not isinstance(x, List):
        raise Refusal(f"the bounds of a slice of a {class_of(x).__name__} must not depend on the data")
    positions = arrays.load(flow, Array(flow.b.arange(length(flow, x))), key)
    result, steps, done = List(Elements()), walk(flow, positions), Cell(0)

    def trip() -> Any:
        append(flow, result, load(flow, x, steps.item(done.content)))
        flow.set(done, Scalar(following := flow.value(done.content) + 1, True))
        return following < steps.length()

    flow.loop(flow.b.value(steps.length() > 0), trip)
    return result


def _element(items: Items, values: Sequence[Value]) -> Any:
    return forms.from_layout(items.layout, iter(values), items.memory.aliases)


def _items(flow: Flow, x: List, *more: Any) -> Items:
    """The elements of `x` in columns, whose layout holds `more` too."""
    content, describe = flow.read(x), forms.Describer(flow, -1, ())
    if not content:
        raise IndexError("the list is empty")
    form, packer = forms.growing([describe(content), describe(Elements(more))], "the data"), forms.Packer(flow)
    packer.add(form, content)
    if isinstance(items := forms.Unpacker(packer.values).take(form), Lost):
        raise Refusal(items.reason)
    items.memory.pair({alias for cell in packer.sources[0] for alias in cell.aliases})
    return items


def _put(flow: Flow, x: List, item: Any, edit: Any) -> None:
    items = _items(flow, x, item)
    items.memory.pair(alias for cell in forms.cells_in(flow, item) for alias in cell.aliases)
    columns = tuple(map(edit, items.columns, forms.to_layout(flow, items.layout, item)))
    flow.write(x, Items(items.layout, columns, items.memory))


def store(flow: Flow, x: List | Dict, key: Any, item: Any) -> None:
    content = flow.read(x)
    if isinstance(x, Stateful):
        return flow.each(lambda item: states.store(flow, x, key_of(key), item), item)
    if isinstance(x, Dict):
        return flow.write(x, content | {key_of(key): item})
    if isinstance(key, slice):
        return edit(flow, x, "__setitem__", key, unpacked(flow, item))
    if isinstance(content, Elements) and not isinstance(at := index(flow, key), Value):
        return edit(flow, x, "__setitem__", at, item)
    at = _position(flow, index(flow, key), length(flow, x))
    flow.each(lambda item: _put(flow, x, item, lambda column, value: flow.b.update(column, at, value)), item)


def edit(flow: Flow, x: List | Dict, method: str, *args: Any) -> Any:
    """Calls a method that changes a list of known length, or a dict. Its first argument must be known."""
    content = flow.read(x)
    if isinstance(content, Items) or not is_plain(args[:1]):
        raise Refusal("this change needs a position and a length that do not depend on the data")
    copy = dict(content) if isinstance(x, Dict) else list(content)
    result = getattr(copy, method)(*args)
    flow.write(x, copy if isinstance(x, Dict) else Elements(copy))
    return result


def append(flow: Flow, x: List, item: Any) -> None:
    if isinstance(content := flow.read(x), Elements):
        return flow.write(x, Elements((*content, item)))
    flow.each(lambda item: _put(flow, x, item, flow.b.append), item)


def pop(flow: Flow, x: List, key: Any = -1) -> Any:
    if isinstance(flow.read(x), Elements) and is_plain(key):
        return edit(flow, x, "pop", key)
    items, at = _items(flow, x), _position(flow, index(flow, key), length(flow, x))
    columns, values = zip(*(flow.b.pop(column, None if key == -1 else at) for column in items.columns), strict=True)
    flow.write(x, Items(items.layout, columns, items.memory))
    return _element(items, values)


def use_up(flow: Flow, x: Walk | Generator) -> None:
    if x.unused is not None:
        flow.read(x.unused)
        flow.write(x.unused, Lost(f"this {x.cls.__name__} has been used already; make a list of it, or a new one"))


def walk(flow: Flow, x: Any) -> Walk:
    """`iter(x)`."""
    if isinstance(x, Generator):
        raise Refusal("a generator cannot be used here in a jit function; make a list of it first")
    if isinstance(x, Walk):
        use_up(flow, x)
        return x
    if isinstance(x, Dict):
        return entries(flow, x, "keys")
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
    length(flow, x)
    if isinstance(x, Array):
        return Walk(np.ndarray, lambda: length(flow, x), lambda i: arrays.load(flow, x, i), True)
    return Walk(class_of(x), lambda: length(flow, x), lambda i: load(flow, x, i), False)


def entries(flow: Flow, x: Dict, method: str) -> Walk:
    keys = list(flow.read(x))

    def size() -> int:
        if list(flow.read(x)) != keys:
            raise Refusal("this dict's keys have changed since the iteration over it was set up")
        return len(keys)

    def item(i: Any) -> Any:
        return load(flow, tuple(getattr(flow.read(x), method)()), i)

    return Walk(type(getattr({}, method)()), size, item, False)


def span(flow: Flow, *bounds: Any) -> Walk:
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


def zipped(flow: Flow, *parts: Any, strict: bool = False) -> Walk:
    walks = [walk(flow, part) for part in parts]

    def size() -> Any:
        sizes = [part.length() for part in walks]
        for other in sizes[1:] if strict else ():
            flow.require(other == sizes[0], "ValueError: the arguments of zip differ in length")
        static = not any(isinstance(n, Value) for n in sizes)
        return min(sizes, default=0) if static else functools.reduce(flow.b.minimum, sizes)

    return Walk(zip, size, lambda i: tuple(part.item(i) for part in walks), all(part.uniform for part in walks))


def enumerated(flow: Flow, iterable: Any, start: Any = 0) -> Walk:
    steps, first = walk(flow, iterable), index(flow, start)
    return Walk(enumerate, steps.length, lambda i: (number(index(flow, i) + first), steps.item(i)), steps.uniform)


def backwards(flow: Flow, x: Any) -> Walk:
    size, steps = length(flow, x), walk(flow, x)
    return Walk(reversed, lambda: size, lambda i: steps.item(number(size - 1 - index(flow, i))), steps.uniform)


def unpacked(flow: Flow, x: Any, count: int | None = None) -> list[Any]:
    """The items of `x`. If only the run knows how many there are, it checks that there are `count`."""
    if is_tuple(x):
        return list(x)
    steps = walk(flow, x)
    if isinstance(size := steps.length(), Value):
        if count is None:
            raise Refusal(f"this needs the length of the {steps.cls.__name__}, which only the run knows")
        flow.require(size == count, f"ValueError: expected {count} values to unpack")
        size = count
    flow.spend(size)
    return [steps.item(i) for i in range(size)]
