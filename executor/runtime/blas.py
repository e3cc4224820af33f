"""The BLAS libraries in this process, and how many threads they use."""

from __future__ import annotations

import functools
import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


@functools.cache
def libraries() -> list[Any]:
    from threadpoolctl import ThreadpoolController

    return list(ThreadpoolController().select(user_api="blas").lib_controllers)


_first_counts: dict[Any, int] = {}
_limited_runs: list[None] = []


def _after_fork() -> None:
    """The runs of the parent's other threads never end in the child."""
    for library in libraries() if _limited_runs else ():
        library.set_num_threads(_first_counts[library])
    _limited_runs.clear()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


@contextmanager
def limited(threads: int) -> Iterator[None]:
    """The count holds for the whole process, so the last of the runs that overlap puts the old one back."""
    if not _limited_runs:
        _first_counts.update((library, library.get_num_threads()) for library in libraries())
    _limited_runs.append(None)
    try:
        for library in libraries():
            library.set_num_threads(min(threads, _first_counts[library]))
        yield
    finally:
        del _limited_runs[-1:]
        for library in () if _limited_runs else libraries():
            library.set_num_threads(_first_counts[library])
