"""What the generated code may assume about this machine."""

from __future__ import annotations

import functools
import os
from dataclasses import dataclass


@dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86_64")

    @functools.cached_property
    def vector_bytes(self) -> int:
        return 64 if self.has("avx512f") else 32 if self.has("avx") else 16

    @functools.cached_property
    def registers(self) -> int:
        """How many vector registers there are."""
        return 16 if self.is_x86 and not self.has("avx512f") else 32

    @functools.cached_property
    def converts_float16(self) -> bool:
        return self.has("f16c") or self.triple.startswith(("aarch64", "arm64"))


@functools.cache
def host() -> Host:
    """This machine. `PIR_CPU_FEATURES`, such as "-avx512f" or "-avx,-f16c", turns some of its features off."""
    import llvmlite.binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = dict(llvm.get_host_cpu_features())
    except RuntimeError:
        features = {}
    off = tuple(name[1:] for name in os.environ.get("PIR_CPU_FEATURES", "").split(",") if name.startswith("-"))
    on = sorted(name for name, present in features.items() if present and not (off and name.startswith(off)))
    # A feature turns on those that it builds on, so the ones to be off must come last.
    flags = [*(f"+{name}" for name in on), *(f"-{name}" for name in sorted(features.keys() - on))]
    return Host(llvm.get_process_triple(), llvm.get_host_cpu_name(), ",".join(flags))


def usable_cores() -> int:
    """The cores that this process may run on, within its container's CPU quota."""
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return cores
    return max(1, min(cores, -(-quota // period)))
