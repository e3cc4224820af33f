"""Tells a call that is part of a program from one on plain arrays."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from pir.dialects.building.value import Value

if TYPE_CHECKING:
    from pir.building.builder import Builder

current_builder: ContextVar[Builder | None] = ContextVar("builder", default=None)


@contextmanager
def tracing(builder: Builder | None) -> Iterator[None]:
    """Inside, this thread's calls go into `builder` even if no argument is a value. With None they run again."""
    token = current_builder.set(builder)
    try:
        yield
    finally:
        current_builder.reset(token)


def values_in(tree: Any) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, tuple | list | Mapping):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from values_in(item)


def builder_of(*arguments: Any) -> Builder | None:
    """The builder of the first value in `arguments` or in their tuples, lists and dicts; or the one being traced."""
    return next((cast("Builder", x.builder) for x in values_in(arguments)), current_builder.get())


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
