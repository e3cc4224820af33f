"""The target that code is being generated for: this machine, unless a caller has named another."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from pir.executor.runtime.cpu.host import host
from pir.executor.targets import CpuTarget

_chosen: ContextVar[CpuTarget | None] = ContextVar("target", default=None)


def target() -> CpuTarget:
    return _chosen.get() or host()


@contextmanager
def compiling_for(chosen: CpuTarget) -> Iterator[None]:
    token = _chosen.set(chosen)
    try:
        yield
    finally:
        _chosen.reset(token)
