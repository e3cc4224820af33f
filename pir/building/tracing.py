"""Tells a call that is part of a program from one on plain arrays."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from types import FrameType
from typing import TYPE_CHECKING, Any, cast

from pir.dialects.building.value import Value

if TYPE_CHECKING:
    from pir.building.builder import Builder

current_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)
_tracer: ContextVar[FrameType | None] = ContextVar("tracer", default=None)
_OWN_PACKAGES = frozenset(("pir", "numpy", "xdsl", *sys.stdlib_module_names))


@contextmanager
def tracing(builder: Builder | None, tracer: FrameType | None = None) -> Iterator[None]:
    """Inside, this thread's calls go into `builder` even if no argument is a value. With None they run again.

    `tracer` is the caller's frame, if that calls none of the user's code as a part of the program.
    """
    outer, outer_tracer = current_builder.get(), _tracer.get()
    try:
        _tracer.set(tracer)
        current_builder.set(builder)
        yield
    finally:
        current_builder.set(outer)
        _tracer.set(outer_tracer)


def _traced_builder() -> Builder | None:
    """None for the user's code that runs in the middle of a tracing: a signal handler, a finaliser or a cached property."""
    tracer = _tracer.get()
    frame = tracer and sys._getframe()
    while frame is not tracer:
        if frame is None or frame.f_globals.get("__name__", "").partition(".")[0] not in _OWN_PACKAGES:
            return None
        frame = frame.f_back
    return current_builder.get()


def values_in(tree: Any) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, tuple | list | Mapping):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from values_in(item)


def builder_of(*arguments: Any) -> Builder | None:
    """The builder of the first value in `arguments` or in their tuples, lists and dicts; or the one being traced."""
    for x in values_in(arguments):
        return cast("Builder", x.builder)
    return _traced_builder()


def mapped(function: Callable[[Any], Any], tree: Any) -> Any:
    """Tuples, lists and dicts like those of `tree`, with what `function` makes of everything else in them."""
    if isinstance(tree, Mapping):
        return {key: mapped(function, item) for key, item in tree.items()}
    if isinstance(tree, tuple | list):
        return getattr(tree, "_make", type(tree))(mapped(function, item) for item in tree)
    return function(tree)


def filled(tree: Any, values: Iterable[Any]) -> Any:
    """`tree` with `values` in the places of its own."""
    rest = iter(values)
    return mapped(lambda x: next(rest) if isinstance(x, Value) else x, tree)


def run_on_values(b: Builder, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Calls a user's function. In a jit function it is run as that is, so it may have control flow."""
    if b.interpreter is not None:
        return b.interpreter.on_values(function, args, kwargs)
    with tracing(b):
        return function(*args, **kwargs)
