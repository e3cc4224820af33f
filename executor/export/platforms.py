"""What a library is for: the names of systems and of CPUs, as users give them. It imports no compiler."""

from __future__ import annotations

import re
from pathlib import Path
from typing import NamedTuple

from pir.errors import InputError, suggestion
from pir.executor.runtime.cpu.host import host
from pir.executor.targets import FEATURES, PLATFORMS, CpuTarget

SUFFIXES = {"linux": ".so", "macos": ".dylib", "windows": ".dll"}
TARGETS = tuple(f"{machine}-{system}" for system, machine in PLATFORMS)

_V2 = frozenset({"sse3", "ssse3", "sse4.1", "sse4.2", "popcnt"})
_V3 = _V2 | {"avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt"}
_V4 = _V3 | {"avx512f", "avx512cd", "avx512dq", "avx512vl", "avx512bw"}
LEVELS: dict[str, dict[str, frozenset[str]]] = {
    "x86_64": {"x86-64": frozenset(), "x86-64-v2": _V2, "x86-64-v3": _V3, "x86-64-v4": _V4},
    "aarch64": {"armv8-a": frozenset()},
}
_ABIS = {"linux": "gnu", "windows": "gnu", "macos": "none"}
_TARGET = re.compile(r"(?P<machine>\w+)-(?P<system>[a-z]+)(?:-(?P<abi>[a-z]+)(?:\.(?P<glibc>2\.\d+))?)?")


class Platform(NamedTuple):
    target: CpuTarget
    is_named: bool
    """Whether the user has named it, and so means the library for other machines."""
    glibc: str = ""
    """The oldest release that it is to run on, if the user has named one."""


def is_library(path: Path) -> bool:
    return path.suffix.lower() in SUFFIXES.values()


def platform_for(path: Path, target: str | None, cpu: str | None) -> Platform:
    system, machine, glibc = (host().system, host().machine, "") if target is None else _parsed(target)
    if path.suffix.lower() != SUFFIXES[system]:
        meant = next(name for name, suffix in SUFFIXES.items() if suffix == path.suffix.lower())
        others = " or ".join(name for name in TARGETS if name.endswith(meant))
        raise InputError(
            f"a library for {system} is named {path.stem}{SUFFIXES[system]}; {path.name} needs the target {others}"
        )
    if cpu is None:
        cpu = "native" if target is None else _portable_cpu(system, machine)
    if target is None and cpu == "native":
        return Platform(host(), False)
    return Platform(CpuTarget(system, machine, _features(cpu, machine)), target is not None, glibc)


def _parsed(target: str) -> tuple[str, str, str]:
    if parts := _TARGET.fullmatch(str(target)):
        system, machine, glibc = parts["system"], parts["machine"], parts["glibc"] or ""
        if (
            (system, machine) in PLATFORMS
            and parts["abi"] in (None, _ABIS[system])
            and (system == "linux" or not glibc)
        ):
            return system, machine, glibc
    raise InputError(f"unknown target {target!r}: there are {', '.join(TARGETS)}{suggestion(str(target), TARGETS)}")


def _portable_cpu(system: str, machine: str) -> str:
    if machine == "x86_64":
        return "x86-64-v3"
    return "armv8-a+dotprod" if system == "macos" else "armv8-a"


def _features(cpu: str, machine: str) -> frozenset[str]:
    """`cpu` is a level, and then any further features, each after a plus sign."""
    level, *further = str(cpu).split("+")
    levels = LEVELS[machine] | ({"native": host().features} if machine == host().machine else {})
    if level not in levels:
        raise InputError(f"unknown CPU {level!r} for {machine}: there are {', '.join(levels)}")
    known = [name for name, feature in FEATURES.items() if feature.machine == machine]
    for name in further:
        if name not in known:
            raise InputError(f"unknown feature {name!r} for {machine}: there are {', '.join(known)}")
    features = {*levels[level], *further}
    for name in reversed(known):
        if name in features:
            features.update(FEATURES[name].needs)
    return frozenset(features)
