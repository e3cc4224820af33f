"""Lists that NumPy is given, with an item whose kind depends on the path, such as a sum that starts as 0.0."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, cast

import numpy as np

from pir.capture import blends, conversions
from pir.capture.flow import Flow
from pir.capture.objects import (
    Array,
    Either,
    Elements,
    List,
    Scalar,
    class_of,
    is_number,
    is_numpy,
    is_tuple,
    retuple,
)
from pir.dialects.building.value import Value

if TYPE_CHECKING:
    from pir.capture.tracer import Tracer

_FEW = 2
"""So many numbers of a list may take a branch each."""


def _eithers(flow: Flow, x: Any) -> Iterator[Either]:
    if isinstance(x, Either):
        yield x
    content = flow.read(x) if isinstance(x, List) else x
    if isinstance(content, tuple):
        for item in content:
            yield from _eithers(flow, item)


def in_lists(flow: Flow, x: Any) -> bool:
    return any(_eithers(flow, x)) or conversions.is_needed(cast("Tracer", flow), x)


def _with(flow: Flow, x: Any, chosen: dict[Either, Any]) -> Any:
    if isinstance(x, Either):
        return chosen[x]
    if not in_lists(flow, x):
        return x
    items = [_with(flow, item, chosen) for item in (flow.read(x) if isinstance(x, List) else x)]
    return retuple(type(x), items) if is_tuple(x) else List(Elements(items))


def _is_one_number(x: Any) -> bool:
    if isinstance(x, Either):
        return all(_is_one_number(option) for _, option in x.options)
    return is_number(x) or (is_numpy(x) and not isinstance(x, Array))


def _dtypes(x: Either) -> set[np.dtype[Any]]:
    return {np.dtype(class_of(option)) for _, option in x.options}


def _merged(flow: Flow, x: Either) -> Any:
    """In a list, a Python number counts as a scalar of its dtype. So options of one dtype need no branch."""
    if _is_one_number(x) and len(_dtypes(x)) == 1:
        return Scalar(blends.value_of(flow, x, *_dtypes(x)), True)
    return x


def _leaves(flow: Flow, x: Any) -> list[Any]:
    content = flow.read(x) if isinstance(x, List) else x
    return [leaf for item in content for leaf in _leaves(flow, item)] if isinstance(content, tuple) else [x]


def _tables(flow: Flow, x: Any, depth: int = 0) -> Iterator[Any]:
    """The lists and tuples in `x` that have only numbers, at any depth, and more than a few with several dtypes."""
    content = flow.read(x) if isinstance(x, List) else x
    if not isinstance(content, tuple):
        return
    # The two outer tuples may hold the arguments of a call, which NumPy converts one by one.
    whole = isinstance(x, List) or depth >= 2 or all(map(_is_one_number, content))
    if whole and all(map(_is_one_number, _leaves(flow, x))):
        if sum(len(_dtypes(either)) > 1 for either in _eithers(flow, x)) > _FEW:
            yield x
        return
    for item in content:
        yield from _tables(flow, item, depth + 1)


def _dtype_of(flow: Flow, table: Any) -> Any:
    """The dtype that NumPy finds for it, which may be one of several."""
    always = flow.value(True)
    flags: dict[np.dtype[Any], Value] = {np.dtype(bool): always}
    for item in _leaves(flow, table):
        following: dict[np.dtype[Any], Value] = {}
        for so_far, holds in flags.items():
            for flag, option in item.options if isinstance(item, Either) else [(always, item)]:
                dtype, both = np.promote_types(so_far, class_of(option)), holds & flag
                following[dtype] = following[dtype] | both if dtype in following else both
        flags = following
    return Either(tuple((flag, dtype) for dtype, flag in flags.items())).where(lambda _: True)


def _promoted(flow: Flow, x: Either, dtype: np.dtype[Any]) -> Scalar:
    """The call may ask for integers, so one that the dtype would round is an error."""
    possible = x.where(lambda option: np.promote_types(dtype, class_of(option)) == dtype)
    value = blends.value_of(flow, possible, dtype)
    for flag, option in x.options if dtype == np.float64 else ():
        if class_of(option) in (int, np.int64, np.uint64) and (isinstance(option, Scalar) or abs(option) >= 2**53):
            message = "this integer is too large to stand among floats; give all items of the list one type"
            flow.require(~flag | (abs(value) < 2.0**53), message)
    return Scalar(value, False)


def _replaced(flow: Flow, x: Any, table: Any, dtype: np.dtype[Any]) -> Any:
    if x is table:
        return _with(flow, x, {either: _promoted(flow, either, dtype) for either in _eithers(flow, x)})
    if isinstance(x, Either) or not in_lists(flow, x):
        return x
    items = [_replaced(flow, item, table, dtype) for item in (flow.read(x) if isinstance(x, List) else x)]
    return retuple(type(x), items) if is_tuple(x) else List(Elements(items))


def each(flow: Flow, run: Callable[[Any], Any], x: Any) -> Any:
    """`run(x)`, in a branch for each way in which the items of its lists may turn out.

    A list of many such numbers takes a branch for each dtype that it may have, and not for each item.
    """
    x = conversions.for_numpy(cast("Tracer", flow), x)
    table = next(_tables(flow, x), None)
    if table is not None:
        return flow.each(lambda dtype: each(flow, run, _replaced(flow, x, table, dtype)), _dtype_of(flow, table))
    merged = {either: _merged(flow, either) for either in _eithers(flow, x)}
    return flow.each(lambda *items: run(_with(flow, x, dict(zip(merged, items, strict=True)))), *merged.values())
