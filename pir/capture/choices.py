"""Lists that NumPy is given, with an item whose kind depends on the path, such as a sum that starts as 0.0."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from pir.capture.flow import Flow
from pir.capture.objects import (
    Array,
    Either,
    Elements,
    List,
    Refusal,
    Scalar,
    class_of,
    is_number,
    is_numpy,
    is_tuple,
    retuple,
)

MOST_CHOICES = 6
"""Each doubles the branches."""


def _eithers(flow: Flow, x: Any) -> Iterator[Either]:
    if isinstance(x, Either):
        yield x
    content = flow.read(x) if isinstance(x, List) else x
    if isinstance(content, tuple):
        for item in content:
            yield from _eithers(flow, item)


def in_lists(flow: Flow, x: Any) -> bool:
    return any(_eithers(flow, x))


def _with(flow: Flow, x: Any, chosen: dict[Either, Any]) -> Any:
    if isinstance(x, Either):
        return chosen[x]
    if not in_lists(flow, x):
        return x
    items = [_with(flow, item, chosen) for item in (flow.read(x) if isinstance(x, List) else x)]
    return retuple(type(x), items) if is_tuple(x) else List(Elements(items))


def _merged(flow: Flow, x: Either) -> Any:
    """In a list, a Python number counts as a scalar of its dtype. So options of one dtype need no branch."""
    options = [option for _, option in x.options]
    if not all(is_number(n) or (is_numpy(n) and not isinstance(n, Array)) for n in options):
        return x
    if len({np.dtype(class_of(n)) for n in options}) > 1:
        return x
    value = functools.reduce(
        lambda rest, pair: flow.b.where(pair[0], flow.value(pair[1]), rest), x.options[1:], flow.value(options[0])
    )
    return Scalar(value, True)


def each(flow: Flow, run: Callable[[Any], Any], x: Any) -> Any:
    """`run(x)`, in a branch for each way in which the items of its lists may turn out."""
    merged = {either: _merged(flow, either) for either in _eithers(flow, x)}
    if sum(isinstance(item, Either) for item in merged.values()) > MOST_CHOICES:
        raise Refusal(
            f"more than {MOST_CHOICES} items of this list have a dtype that depends on the data; "
            "start each with its final dtype, as in np.float32(0)"
        )
    return flow.each(lambda *items: run(_with(flow, x, dict(zip(merged, items, strict=True)))), *merged.values())
