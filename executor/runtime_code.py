"""Finds the machine code of the runtime, once for the process: in a compiled file, in the cache, or from the compiler."""

from __future__ import annotations

from pir.base import forks
from pir.executor.runtime.cpu import native
from pir.executor.runtime.cpu.host import host
from pir.executor.store import cache, frozen


def key() -> str:
    """All that the code depends on. The binding knows the size of the head of Python's objects."""
    return cache.key("runtime", frozen.build_id(), host().system, host().machine, object.__basicsize__)


def stored() -> bytes:
    return frozen.dumps(native.runtime().object_files)


def load(data: bytes | None = None) -> None:
    """`data` is what `stored` gave in a process with the same `key`."""
    with forks.GATE:
        if native.is_loaded():
            return
        if data := data or cache.read(key()):
            native.load(frozen.loads(data))
            return
        from pir.executor.compile.cpu.hosts.runtime_for_python import object_files

        native.load(object_files())
        cache.write(key(), stored())
