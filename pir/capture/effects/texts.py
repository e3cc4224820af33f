"""Strings that hold the run's values."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

from pir.base.templates import FUNCTIONS
from pir.capture import arrays, calls, members
from pir.capture.effects.objects import Text
from pir.capture.effects.packing import Packing
from pir.capture.library import strings
from pir.capture.objects import Either, Generator, Refusal, Scalar, class_of, is_plain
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
    return Text(packing.applied(function, *items), packing.values, is_new=True)


def deferred(t: Tracer, function: Callable[..., str], /, *args: Any, **kwargs: Any) -> Text:
    """What a function gives that only computes a string."""
    packing = Packing(t)
    return Text(packing.called(function, args, kwargs), packing.values, is_new=True)


def method(t: Tracer, text: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if name != "join" or len(args) != 1 or not isinstance(args[0], Generator):
        return _method(t, text, name, args, kwargs)
    place, rolled = t.place, len(t.unrolling.rolled)
    with t.tentatively() as trial:
        try:
            return _method(t, text, name, args, kwargs)
        except Refusal:
            if len(t.unrolling.rolled) > rolled:  # unrolled, the loop may give a string that is known
                raise
            trial.is_kept, t.place = False, place
    return t.call(strings.joined, text, *args)


def _method(t: Tracer, text: Any, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    args = tuple(map(t.drained, args))
    if arrays.is_known(t, (text, args, tuple(kwargs.values()))):
        return calls.call(t, getattr(text, name), args, kwargs)
    packing = Packing(t)
    parts = packing.add(text), packing.add(args), packing.applied("dict", *kwargs.items())
    return Text(("apply", "method", ("constant", name), *parts), packing.values, is_new=True)


def operated(t: Tracer, op: Callable[..., Any], x: Any, y: Any) -> Any:
    """None unless this is an operator of strings, with something that only the run knows."""
    if not (is_text(x) or is_text(y)) or is_plain((x, y)) or (_is_known(x) and _is_known(y)):
        return None
    if op is operator.add and is_text(x) and is_text(y):
        text = applied(t, "add", x, y)
        may_grow = t.regions > 0 and not (_is_new(x) and _is_new(y))
        return t.call(strings.decoded, t.call(strings.encoded, text)) if may_grow else text  # so that a loop settles
    count = y if is_text(x) else x
    repeats = op is operator.mul and class_of(count) is not float and (type(count) is int or isinstance(count, Scalar))
    return applied(t, op.__name__, x, y) if repeats or (op is operator.mod and is_text(x)) else None


def _is_new(x: Any) -> bool:
    return x.is_new if isinstance(x, Text) else _is_known(x)


def _is_known(x: Any) -> bool:
    """Whether `x` is a string that is known on each path."""
    return all(type(option) is str for _, option in x.options) if isinstance(x, Either) else type(x) is str
