"""Turns what NumPy takes for an array, or a program for an output, into lists with one dtype in each column."""

from __future__ import annotations

import functools
import itertools
import operator
from typing import TYPE_CHECKING, Any

import numpy as np

from pir.capture import columns, layouts
from pir.capture.library import rows
from pir.capture.objects import (
    Array,
    Cell,
    Container,
    Deque,
    Either,
    Elements,
    Items,
    List,
    Refusal,
    Row,
    Scalar,
    Stored,
    Walk,
    is_tuple,
    retuple,
)
from pir.dialects.building.value import Value

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer


def is_needed(t: Tracer, x: Any, in_list: bool = False) -> bool:
    """Whether `for_numpy` would change anything."""
    if isinstance(x, Walk):
        return x.cls is range
    content = t.read(x) if isinstance(x, List) else x
    if isinstance(content, Items):
        return in_list or not layouts.is_uniform(content.layout)
    if isinstance(content, tuple):
        return any(is_needed(t, item, in_list or isinstance(x, List)) for item in content)
    return isinstance(content, Row)


def for_numpy(t: Tracer, x: Any, in_list: bool = False) -> Any:
    """A list whose dtype the data decides becomes one of several."""
    if not is_needed(t, x, in_list):
        return x
    if isinstance(x, Walk):
        return Array(x.item(Scalar(t.b.arange(x.length()), True)).value)
    if is_tuple(x):
        return retuple(type(x), [for_numpy(t, item, in_list) for item in x])
    content = t.read(x)
    if isinstance(content, Elements):
        return List(Elements(for_numpy(t, item, True) for item in content))
    if in_list:
        return t.call(np.array, x)
    if isinstance(content, Row):
        return for_numpy(t, t.call(list.copy, x))
    if content.layout[0] == "mixed":
        return _in_one_dtype(t, content)
    flat, count, width = t.call(rows.flattened, x)
    whole = t.each(lambda flat: t.call(np.reshape, flat, (count, width, *t.call(np.shape, flat)[1:])), flat)
    if isinstance(whole, Either):
        return Either(tuple((flag, t.call(list, option)) for flag, option in whole.options))
    return t.call(list, whole)


def _in_one_dtype(t: Tracer, items: Items) -> Any:
    """NumPy takes the dtype that holds all the kinds that are there."""
    b, count = t.b, t.b.length(items.columns[0])
    tags = b.array_stack(items.columns[-1])
    has: dict[np.dtype[Any], Any] = dict.fromkeys(layouts.dtypes_of(items.layout), False)
    for kind in items.layout[1]:
        is_there = (tags == layouts.tag_of(kind)).any()
        if kind[0] == "constant":
            t.require(~is_there, f"a jit function cannot make an array of a list that holds {kind[2]}")
        else:
            has[np.dtype(kind[1])] |= is_there
    if not has:
        raise Refusal("a jit function cannot make an array of a list that holds no numbers")
    flags: dict[np.dtype[Any], Any] = {np.result_type(*has): count == 0}
    for size in range(1, len(has) + 1):
        for present in itertools.combinations(has, size):
            holds = functools.reduce(
                operator.and_, [flag if dtype in present else ~flag for dtype, flag in has.items()]
            )
            flags[np.result_type(*present)] = flags.get(np.result_type(*present), False) | holds

    def converted(dtype: np.dtype[Any]) -> List:
        def entry(i: Value) -> list[Value]:
            x = columns.element(items, [column[i] for column in items.columns])
            numbers = [(flag, option) for flag, option in x.options if isinstance(option, Scalar)]
            fitting = [(flag, n.value.astype(dtype)) for flag, n in numbers if np.can_cast(n.value.dtype, dtype)]
            return [columns.selected(t, fitting)]

        return List(Items(("scalar", dtype), tuple(columns.built(t, count, entry)), Cell(None)))

    options = tuple((flag, converted(dtype)) for dtype, flag in flags.items())
    return Either(options) if len(options) > 1 else options[0][1]


def for_program(t: Tracer, x: Any) -> Any:
    """The lists inside a list become records, with a column for each of their places."""
    content = t.read(x) if isinstance(x, Container) else None
    if isinstance(content, Stored):
        raise Refusal(f"a program's outputs have fixed names, so this {x.cls.__name__} cannot be one; return lists")
    if isinstance(x, Deque):
        return for_program(t, List(content))
    if isinstance(content, Row):
        return for_program(t, t.call(list.copy, x))
    if not isinstance(content, Items) or not content.pools:
        return x
    if any(t.read(pool).places is None for pool in content.pools):
        raise Refusal("a program's output cannot be a list of lists whose lengths the data decides; make each an array")
    return t.call(rows.as_records, x)
