"""How a program is to be compiled and run."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass

from pir.executor.compile.instructions import Instruction
from pir.executor.runtime.frame import Step
from pir.executor.runtime.pool import Pool


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    threads: int | None = None
    opt_level: int = 2
    memory_limit: int | None = None
    inplace: bool = True
    check_leaks: bool = False

    # The rest serve tests and tools, and are not public.
    native_regions: bool = True
    """False keeps the passes of level 2, but interprets the instructions one by one."""
    pool: Callable[[int | None], Pool] = Pool
    """Makes a pool with a limit. `CheckedPool` also makes native code poison what it frees."""
    observer: Callable[[Instruction, Step], Step] | None = None
    """Wraps each step as it is bound."""
