"""Strings that hold the run's values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from pir.base.templates import FUNCTIONS
from pir.capture import arrays, calls, members
from pir.capture.effects.objects import Text
from pir.capture.effects.packing import Packing
from pir.capture.objects import Either, Scalar, class_of, is_plain
from pir.capture.tracer import Tracer

CONVERSIONS = (ascii, bin, chr, format, hex, oct, repr, str)


def is_text(x: Any) -> bool:
    if isinstance(x, Either):
        return all(is_text(option) for _, option in x.options)
    return isinstance(x, Text) or type(x) is str


def applied(t: Tracer, function: str, *items: Any) -> str | Text:
    """What one of the templates' functions gives."""
    if is_plain(items):
        members.refuse_overrides(t, items, members.TEXTS)
        return str(FUNCTIONS[function](*items))
    packing = Packing(t)
    return Text(packing.applied(function, *items), packing.values)


def method(t: Tracer, text: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args = tuple(map(t.drained, args))
    if arrays.is_known(t, (text, args, tuple(kwargs.values()))):
        return calls.call(t, getattr(text, name), args, kwargs)
    packing = Packing(t)
    parts = packing.add(text), packing.add(args), packing.applied("dict", *kwargs.items())
    return Text(("apply", "method", ("constant", name), *parts), packing.values)


def operated(t: Tracer, op: Callable[..., Any], x: Any, y: Any) -> str | Text | None:
    """None unless this is an operator of strings, with something that only the run knows."""
    if not (is_text(x) or is_text(y)) or is_plain((x, y)):
        return None
    count = y if is_text(x) else x
    repeats = op is operator.mul and (
        type(count) is int or (isinstance(count, Scalar) and class_of(count) is not float)
    )
    is_known = all(
        type(option) is str for n in (x, y) for _, option in (n.options if isinstance(n, Either) else [(0, n)])
    )
    if repeats or (op is operator.mod and is_text(x)) or (op is operator.add and is_text(x) and is_text(y)):
        return None if is_known else applied(t, op.__name__, x, y)
    return None
