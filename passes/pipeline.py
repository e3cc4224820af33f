"""The passes by name, and the list for each level of optimisation."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from pir.dialects.program import Module
from pir.dialects.verify import verify
from pir.errors import InputError, suggestion
from pir.passes import expand

Pass = Callable[[Module], None]

PASSES: dict[str, Pass] = {
    "unfuse": expand.unfuse,
    "expand": expand.expand,
    "guard": expand.guard,
}


def run_passes(module: Module, names: Sequence[str]) -> None:
    """Runs passes by name, and verifies after each."""
    for name in names:
        if name not in PASSES:
            raise InputError(f"unknown pass {name!r}{suggestion(name, PASSES)}")
    for name in names:
        PASSES[name](module)
        verify(module.op)


def optimise(module: Module, level: int, fuse: Pass | None) -> None:
    """Readies a module for lowering. `fuse` is the device's own fusion pass, and runs from level 1 up."""
    for name in ("unfuse", "expand", "guard"):
        PASSES[name](module)
    if level and fuse:
        fuse(module)
