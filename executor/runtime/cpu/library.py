"""A program's machine code in this process, linked to the shared routines, to Python and to the C library."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable, Sequence
from typing import Protocol

from pir.executor.artifact import MachineCode
from pir.executor.runtime.cpu.host import address_in, numpy_library, openblas
from pir.executor.runtime.cpu.team import TEAM


class Loaded(Protocol):
    def address(self, name: str) -> int: ...


Linker = Callable[[Sequence[bytes], Callable[[str], int]], Loaded]
"""Loads object files. Its second argument finds the symbols that they do not define."""

_routines: dict[tuple[bytes, ...], Loaded] = {}
"""Loaded for good, since the worker threads run them. The key is a routine and the one that it builds on."""


@functools.cache
def _external(name: str) -> int:
    if name == "pir_team":
        return TEAM.address
    return openblas()[1].get(name) or address_in(ctypes.pythonapi, name) or address_in(numpy_library(), name)


def load(code: MachineCode, link: Linker) -> Loaded:
    shared: list[Loaded] = []

    def outside(name: str) -> int:
        return next(filter(None, (image.address(name) for image in shared)), 0) or _external(name)

    for routine in code.routines:
        if (key := (code.routines[0], routine)) not in _routines:
            _routines[key] = link([routine], outside)
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(_routines[key]))  # workers still spin while Python shuts down
        shared.append(_routines[key])
    TEAM.worker = TEAM.worker or outside("pir_worker")
    return link(code.objects, outside)
