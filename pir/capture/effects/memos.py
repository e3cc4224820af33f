"""Calls of a function under `functools.lru_cache` or `functools.cache`.

Python makes them in the run, since only it has the cache. The function is traced only to learn the type of its result.
"""

from __future__ import annotations

from typing import Any

from pir.capture.effects import escape, returns
from pir.capture.flow import Unreachable
from pir.capture.forms import cells_in
from pir.capture.objects import Refusal
from pir.capture.tracer import Tracer
from pir.errors import PirError


def call(function: Any, t: Tracer, /, *args: Any, **kwargs: Any) -> Any:
    inner = t.outside.attribute(function, "__wrapped__")
    if function in t.probed:
        return t.call(inner, *args, **kwargs)
    example = _example(t, function, inner, args, kwargs)
    result = escape.called(t, function, args, kwargs, example)
    for cell in cells_in(t, result):
        cell.pair([t.frozen(f"what the cache of {function.__name__} holds")])
    return result


def _example(t: Tracer, function: Any, inner: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    place, name = t.place, function.__name__
    t.probed.append(function)
    try:
        with t.tentatively() as trial, t.sealed(f"{name}, which has a cache,"):
            trial.is_kept = False
            example = escape.example_of(t, t.call(inner, *args, **kwargs))
            returns.expected_of(example)
    except (PirError, Unreachable) as error:
        problem = f"{name} has a cache, so Python must call it, and pir cannot tell the type of its result"
        raise Refusal(f"{problem}; use pir.call_python({name}, ..., returns=...)", place) from error
    finally:
        t.probed.pop()
    t.place = place
    return example
