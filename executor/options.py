"""How a program is to be compiled and run."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from pir.executor.runtime.interpreter import Observer
from pir.executor.runtime.pool import Pool


@dataclass(frozen=True)
class Options:
    device: str = "cpu"
    threads: int | None = None
    opt_level: int = 2
    memory_limit: int | None = None
    inplace: bool = True
    check_leaks: bool = False
    written: Sequence[Sequence[str]] = ()
    """Pairs of names: an input that is written in place, and the output that is its new value."""

    # The rest serve pir.jit, tests and tools, and are not public.
    strided: Sequence[str] = ()
    """Those of the written inputs for which native code is made that takes any strides. It is slower, but copies nothing."""
    native_regions: bool = True
    """False keeps the passes of level 2, but interprets the instructions one by one."""
    pool: type[Pool] = Pool
    """It is called with the limit. `CheckedPool` also makes native code poison what it frees."""
    observer: Observer | None = None
    timed: bool = False
    """Whether native code reads the clock around each kernel, for a profile."""

    def public(self) -> dict[str, Any]:
        """What a pickle or a compiled file keeps."""
        names = "device", "threads", "opt_level", "memory_limit", "inplace", "check_leaks", "written"
        return {name: getattr(self, name) for name in names}

    @property
    def for_the_compiler(self) -> tuple[Any, ...]:
        """The others concern only the run."""
        written = sorted(map(tuple, self.written)), sorted(self.strided)
        return self.device, self.opt_level, self.memory_limit, bool(self.inplace), *written

    @property
    def is_cached(self) -> bool:
        """CUDA records its kernels as it runs, and level 0 has nothing worth keeping."""
        ordinary = self.native_regions and self.pool is Pool and self.observer is None and not self.timed
        return ordinary and self.device == "cpu" and self.opt_level > 0
