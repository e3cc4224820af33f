"""How many threads this process can keep busy."""

from __future__ import annotations

import ctypes
import os
import sys
from collections.abc import Callable, Iterator
from contextlib import suppress
from pathlib import Path, PurePosixPath


def usable_cores(root: Path = Path("/")) -> int:
    """The cores that the process may run on, within the CPU quota of its control group and of each above it."""
    counts = [len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1]
    if sys.platform == "darwin" and (fast := performance_cores(ctypes.CDLL(None).sysctlbyname)):
        counts.append(fast)
    with suppress(OSError, ValueError):
        for folder in _groups(root):
            for names in (["cpu.max"], ["cpu.cfs_quota_us", "cpu.cfs_period_us"]):  # cgroup v2, and v1
                with suppress(OSError, ValueError):  # "max" or -1 stands for no quota
                    quota, period = map(int, " ".join((folder / name).read_text() for name in names).split())
                    counts += [-(-quota // period)] if quota > 0 < period else []
    return min(counts)


def performance_cores(sysctlbyname: Callable[..., int]) -> int:
    """Those of a Mac, or 0 if it has one kind. A kernel that is shared with an efficiency core waits for that core."""
    count = ctypes.c_int32()
    size = ctypes.c_size_t(ctypes.sizeof(count))
    failed = sysctlbyname(b"hw.perflevel0.logicalcpu", ctypes.byref(count), ctypes.byref(size), None, ctypes.c_size_t())
    return 0 if failed else count.value


def _groups(root: Path) -> Iterator[Path]:
    """The folders of the process's groups, and of their parents as far as they are mounted."""
    mounts = {"": ("/sys/fs/cgroup", "/"), "cpu": ("/sys/fs/cgroup/cpu", "/")}
    with suppress(OSError):
        for line in (root / "proc/self/mountinfo").read_text(errors="replace").splitlines():
            own, _, system = (part.split(" ") for part in line.partition(" - "))
            if system[0] == "cgroup2" or (system[0] == "cgroup" and "cpu" in system[-1].split(",")):
                mounts["cpu" * (system[0] == "cgroup")] = own[4], own[3]
    yield from (root / point.lstrip("/") for point, _ in mounts.values())
    for line in (root / "proc/self/cgroup").read_text(errors="replace").splitlines():
        _, controllers, name = line.split(":", 2)
        for point, top in (mounts[key] for key in controllers.split(",") if key in mounts):
            if (group := PurePosixPath(name)).is_relative_to(top) and ".." not in group.parts:
                below = group.relative_to(top)
                yield from (root / point.lstrip("/") / part for part in (below, *below.parents))
