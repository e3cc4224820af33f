"""Tells a call that is part of a program from one on plain arrays."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, cast

from pir.dialects.value import Value

if TYPE_CHECKING:
    from pir.builder import Builder

_current: ContextVar[Builder | None] = ContextVar("builder", default=None)


@contextmanager
def tracing(builder: Builder | None) -> Iterator[None]:
    """Inside, this thread's calls go into `builder` even if no argument is a value. With None they run again."""
    token = _current.set(builder)
    try:
        yield
    finally:
        _current.reset(token)


def values_in(tree: Any) -> Iterator[Value]:
    if isinstance(tree, Value):
        yield tree
    elif isinstance(tree, tuple | list | Mapping):
        for item in tree.values() if isinstance(tree, Mapping) else tree:
            yield from values_in(item)


def builder_of(*arguments: Any) -> Builder | None:
    """The builder of the first value in `arguments` or in their tuples, lists and dicts; or the one being traced."""
    return next((cast("Builder", x.builder) for x in values_in(arguments)), _current.get())
