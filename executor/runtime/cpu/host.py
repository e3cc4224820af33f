"""This machine, as a target. The CPU itself is asked for its features, and that needs no LLVM."""

from __future__ import annotations

import ctypes
import functools
import os
import sys
import sysconfig

from pir.errors import LoadError
from pir.executor import targets
from pir.executor.runtime.systems import system
from pir.executor.targets import FEATURES, PLATFORMS, CpuTarget

_SYSTEMS = {"linux": "linux", "win32": "windows", "darwin": "macos"}
_MACHINES = {"x86_64": "x86_64", "win-amd64": "x86_64", "aarch64": "aarch64", "arm64": "aarch64"}
EARLY_ZEN_FAMILY = 0x17


@functools.cache
def host() -> CpuTarget:
    """`PIR_CPU_FEATURES`, such as "-avx512f" or "-avx,-f16c", turns some of the CPU's features off."""
    found = sysconfig.get_platform() if sys.platform == "win32" else os.uname().machine
    platform = _SYSTEMS.get(sys.platform, ""), _MACHINES.get(found, "")
    if platform not in PLATFORMS or sys.maxsize < 1 << 32:
        known = ", ".join(" ".join(row) for row in PLATFORMS)
        raise LoadError(f"pir does not run on {sys.platform} {found}: it needs a 64-bit Python on one of {known}")
    present = _x86_features(platform[0]) if platform[1] == "x86_64" else _arm_features(platform[0])
    off = tuple(name.strip()[1:] for name in os.environ.get("PIR_CPU_FEATURES", "").split(",") if "-" in name)
    features: set[str] = set()
    for name, feature in FEATURES.items():
        if name in present and not name.startswith(off) and features.issuperset(feature.needs):
            features.add(name)
    return CpuTarget(*platform, frozenset(features))


@functools.cache
def is_early_zen() -> bool:
    """Whether this is a Zen 1 or a Zen 2, whose cores multiply only one vector of integers in a cycle."""
    if not host().is_x86:
        return False
    signature = _Cpuid(host().system).words(1)[targets.EAX]
    return (signature >> 8 & 0xF) + (signature >> 20 & 0xFF) == EARLY_ZEN_FAMILY


class _Cpuid:
    """The instructions with which an x86 CPU describes itself."""

    def __init__(self, system_name: str) -> None:
        code = targets.cpuid_code(system_name)
        self.pages = system.Pages(len(code) + len(targets.XGETBV))
        self.xgetbv = self.pages.address + len(code)
        ctypes.memmove(self.pages.address, code + targets.XGETBV, len(code) + len(targets.XGETBV))
        self.pages.make_executable(len(code) + len(targets.XGETBV))

    def words(self, leaf: int, subleaf: int = 0) -> list[int]:
        words = (ctypes.c_uint32 * 4)(leaf, 0, subleaf)
        ctypes.CFUNCTYPE(None, ctypes.c_void_p)(self.pages.address)(words)
        return list(words)

    def has(self, leaf: int, register: int, bit: int, subleaf: int = 0) -> bool:
        last_leaf = self.words(leaf & 0x80000000)[0]
        return leaf <= last_leaf and bool(self.words(leaf, subleaf)[register] >> bit & 1)


def _x86_features(system_name: str) -> set[str]:
    cpuid, saved = _Cpuid(system_name), 0
    if cpuid.has(1, targets.ECX, targets.HAS_XGETBV):
        saved = ctypes.CFUNCTYPE(ctypes.c_uint32)(cpuid.xgetbv)()
    return {
        name
        for name, row in FEATURES.items()
        if row.machine == "x86_64"
        and cpuid.has(row.leaf, row.register, row.bit, row.subleaf)
        and not row.saved_state & ~saved
    }


def _arm_features(system_name: str) -> set[str]:
    bits = -1 if system_name == "macos" else ctypes.CDLL(None).getauxval(ctypes.c_ulong(targets.AT_HWCAP))
    return {name for name, row in FEATURES.items() if row.machine == "aarch64" and bits >> row.bit & 1}
