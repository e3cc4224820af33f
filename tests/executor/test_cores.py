"""CPU quotas, on made-up trees of control groups."""

import ctypes
import os
import sys
from types import SimpleNamespace

import pytest

from pir.executor.runtime.cpu.cores import usable_cores

V2 = "30 25 0:26 / /sys/fs/cgroup rw - cgroup2 cgroup2 rw"
V1 = "31 25 0:27 {} /sys/fs/cgroup/cpu,cpuacct rw shared:9 - cgroup cgroup rw,cpu,cpuacct\n32 25 0:28 / /sys/fs/cgroup/cpuset rw - cgroup cgroup rw,cpuset"


def v1(folder, quota):
    home = f"cpu,cpuacct/{folder}"
    return {f"{home}/cpu.cfs_quota_us": str(quota), f"{home}/cpu.cfs_period_us": "100000"}


@pytest.mark.parametrize(
    ("mounts", "groups", "files", "cores"),
    [
        (V2, "0::/", {"cpu.max": "250000 100000"}, 3),
        (V2, "0::/", {"cpu.max": "max 100000"}, 64),
        (V2, "0::/pod/app", {"pod/cpu.max": "200000 100000", "pod/app/cpu.max": "max 100000"}, 2),
        (V2, "0::/pod/app", {"pod/cpu.max": "800000 100000", "pod/app/cpu.max": "50000 100000"}, 1),
        (V2, "0::/pod/app", {"other/cpu.max": "100000 100000"}, 64),
        (V1.format("/"), "3:cpuset:/x\n2:cpu,cpuacct:/job/step", v1("job", 400000) | v1("job/step", -1), 4),
        (V1.format("/docker/1f"), "2:cpu,cpuacct:/docker/1f", v1("", 150000), 2),
        (V1.format("/docker/1f"), "2:cpu,cpuacct:/docker/1f/inner", v1("", -1) | v1("inner", 500000), 5),
        ("", "nonsense", {"cpu.max": "600000 100000"}, 6),
    ],
)
@pytest.mark.skipif(sys.platform == "darwin", reason="a Mac's own cores would be the tightest limit")
def test_the_tightest_quota_above_the_process_holds(mounts, groups, files, cores, tmp_path, monkeypatch):
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: range(64), raising=False)
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/mountinfo": mounts, "proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text + "\n")
    assert usable_cores(tmp_path) == cores


@pytest.mark.parametrize(("levels", "cores"), [({b"hw.perflevel0.logicalcpu": 6}, 6), ({}, 10)])
def test_a_macs_efficiency_cores_are_left_out(levels, cores, tmp_path, monkeypatch):
    size_pointer, int_pointer = ctypes.POINTER(ctypes.c_size_t), ctypes.POINTER(ctypes.c_int32)

    @ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, int_pointer, size_pointer, ctypes.c_void_p, ctypes.c_size_t)
    def sysctlbyname(name, value, size, new, new_size):
        if name not in levels or size[0] != 4 or new or new_size:
            return -1
        value[0] = levels[name]
        return 0

    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(ctypes, "CDLL", lambda name: SimpleNamespace(sysctlbyname=sysctlbyname))
        patch.delattr(os, "sched_getaffinity", raising=False)
        patch.setattr(os, "cpu_count", lambda: 10)
        found = usable_cores(tmp_path)
    assert found == cores
