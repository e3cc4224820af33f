"""Code for every platform, as far as it can be checked without running it."""

import importlib.util
import itertools
import re
import subprocess
import sys
from ctypes import sizeof
from pathlib import Path

import numpy as np
import pytest
from op_samples import SAMPLES
from system_imports import IMPORTS

import pir
from pir.executor.compile.backend import Backend
from pir.executor.compile.compiler import Lowered, finish
from pir.executor.compile.cpu.llvm import objects
from pir.executor.compile.cpu.support import posix, system, whole
from pir.executor.compile.cpu.target import compiling_for
from pir.executor.compiled import FIRST_FIT
from pir.executor.options import Options
from pir.executor.runtime.cpu import elf
from pir.executor.source import Source
from pir.executor.targets import FEATURES, PLATFORMS, CpuTarget

FAR_AWAY = 0x7000_0000_0000_0000
ZIG = importlib.util.find_spec("ziglang")
needs_zig = pytest.mark.skipif(not ZIG, reason="needs ziglang, which has each system's headers")


def with_all_features(system_name, machine):
    return CpuTarget(system_name, machine, frozenset(name for name, row in FEATURES.items() if row.machine == machine))


TARGETS = [
    *(CpuTarget(*platform) for platform in PLATFORMS if platform != ("macos", "aarch64")),
    with_all_features("macos", "aarch64"),
    with_all_features("windows", "x86_64"),
]
"""The least CPU of each platform, and the best of each architecture."""


def program_for(target):
    """Every op, in float32 on the least CPU and in float64 on the best. The ops on elements take the other dtypes too."""
    b, outputs, prefixes = pir.Builder(), [], (f"s{number}_" for number in itertools.count())
    widest = np.float64 if target.features else np.float32
    on_elements = list(SAMPLES.values())[: list(SAMPLES).index("reduce_sum")]
    for sample in SAMPLES.values():
        outputs += sample.outputs(b, dtype=widest, prefix=next(prefixes))
    for sample, dtype in itertools.product(on_elements, {np.float16, np.float32, np.float64} - {widest}):
        outputs += sample.outputs(b, dtype=dtype, prefix=next(prefixes))
    return b.build(*outputs)


@pytest.mark.parametrize("target", TARGETS, ids=lambda x: f"{x.system}-{x.machine}-{'best' if x.features else 'least'}")
def test_every_op_links_and_imports_only_what_the_system_has(target):
    source = Source.of(program_for(target))
    with compiling_for(target):
        code = finish(Lowered(source.op(), source.weights, Backend(Options()), FIRST_FIT)).artifact.code
    with compiling_for(target.baseline):
        runtime = objects.compile_all([(whole.text(target.baseline), True)])
    imported = set()
    elf.Image([*runtime, *code.routines, *code.objects], lambda name: imported.add(name) or FAR_AWAY)
    assert imported - IMPORTS[target.system] == set()
    assert {"lgamma", "lgammaf", "memset"} <= imported
    assert [name for name in imported if name.lstrip("_").startswith("Py")] == []


@needs_zig
def test_apples_library_exports_the_names():
    exports = Path(ZIG.origin).with_name("lib").joinpath("libc/darwin/libSystem.tbd").read_text()
    through_ctypes = {"mprotect", "sys_icache_invalidate", "sysctlbyname"}
    assert (IMPORTS["macos"] | through_ctypes) - set(re.findall(r"\b_(\w+)", exports)) == set()


@needs_zig
@pytest.mark.parametrize("platform", [x for x in PLATFORMS if x[0] != "windows"], ids="-".join)
def test_the_posix_port_agrees_with_the_systems_headers(platform, tmp_path):
    name, machine = platform
    facts = [
        f"sizeof(pthread_mutex_t) <= {posix._Bell.mutex.size}",
        f"sizeof(pthread_cond_t) <= {posix._Bell.condition.size}",
        f"{sizeof(posix._Bell)} <= {system.BELL_BYTES}",
        f"sizeof(sigset_t) <= {posix._SIGSET_BYTES}",
        f"sizeof(pthread_attr_t) <= {posix._ATTRIBUTES_BYTES}",
        "sizeof(pthread_t) == 8 && sizeof(clockid_t) == 4",
        "sizeof(struct timespec) == 16 && sizeof(((struct timespec *)0)->tv_nsec) == 8",
        f"SIG_SETMASK == {posix._SIG_SETMASK[name]}",
        f"{'CLOCK_UPTIME_RAW' if name == 'macos' else 'CLOCK_MONOTONIC'} == {posix._STEADY_CLOCK[name]}",
    ]
    if name == "linux":
        facts.append(f"MADV_HUGEPAGE == {posix._MADV_HUGEPAGE}")
    lines = [f"#include <{header}.h>" for header in ("pthread", "signal", "sys/mman", "time")]
    lines += [f'_Static_assert({fact}, "");' for fact in facts]
    (tmp_path / "facts.c").write_text("\n".join(lines))
    triple = f"{machine}-{'macos' if name == 'macos' else 'linux-gnu'}"
    command = [sys.executable, "-m", "ziglang", "cc", "-target", triple, "-c", "facts.c"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
