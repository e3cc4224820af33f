"""Measuring from outside: a fresh process on a fixed set of cores, and the bytes that it holds from malloc.

A parent calls `fresh_process`. The script that it starts measures with `Meter` or `fastest`, and ends with `report`.
"""

from __future__ import annotations

import ctypes
import functools
import json
import os
import platform
import shutil
import subprocess
import sys
import time
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any


class MeasureError(Exception):
    """A figure could not be taken."""


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else list(range(os.cpu_count() or 1))


def machine() -> str:
    """The processor and the Python, for the head of a table."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else []
    name = next((line.split(":")[1].strip() for line in lines if line.startswith("model name")), platform.machine())
    return f"{name}, {len(cores())} cores, Python {platform.python_version()}"


def can_meter() -> bool:
    return platform.libc_ver()[0] == "glibc" and shutil.which("cc") is not None


@functools.cache
def _heap_counter() -> Any:
    """The compiled counter, in a temporary file that lasts as long as this process."""
    import tempfile

    if not can_meter():
        raise MeasureError("measuring memory needs glibc and a C compiler (cc)")
    folder = tempfile.TemporaryDirectory(prefix="pir-meter-")
    source = Path(__file__).with_name("heap_counter.c")
    subprocess.run(["cc", "-O2", "-shared", "-fPIC", source, "-o", Path(folder.name, "heap.so")], check=True)
    return folder


def fresh_process(
    script: str | Path,
    arguments: Sequence[Any],
    threads: int,
    metered: bool = False,
    environment: Mapping[str, str] | None = None,
) -> Any:
    """Runs a Python script on `threads` cores, and gives what it reported. With `metered`, it may use `Meter`."""
    variables = {f"{library}_NUM_THREADS": str(threads) for library in ("OMP", "MKL", "OPENBLAS")}
    if metered:
        variables["LD_PRELOAD"] = str(Path(_heap_counter().name, "heap.so"))
    # XLA has no setting for its threads, so every runtime is held to the same cores.
    pin = (lambda: os.sched_setaffinity(0, cores()[:threads])) if hasattr(os, "sched_setaffinity") else None
    done = subprocess.run(
        [sys.executable, str(script), *map(str, arguments)],
        env={**os.environ, **variables, **(environment or {}), "METER_STARTED": repr(time.time())},
        preexec_fn=pin,
        capture_output=True,
        text=True,
    )
    if done.returncode:
        raise MeasureError((done.stderr.strip().splitlines() or [f"exit status {done.returncode}"])[-1])
    return json.loads(done.stdout.splitlines()[-1])


def report(figures: Any) -> None:
    """Hands figures to the parent's `fresh_process`."""
    print(json.dumps(figures))


def age() -> float:
    """The seconds since `fresh_process` started this process."""
    return time.time() - float(os.environ["METER_STARTED"])


def fastest(run: Callable[[], Any], seconds: float = 1.0) -> float:
    """The time of the fastest of as many calls as fit in `seconds`, and of at least two."""
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < 2 or time.perf_counter() < end:
        start = time.perf_counter()
        run()
        times.append(time.perf_counter() - start)
    return min(times)


class Meter:
    """Peak memory, in bytes, above the state of the process when the meter was made."""

    def __init__(self) -> None:
        libc = ctypes.CDLL(None)
        self._now, self._peak = (ctypes.c_long.in_dll(libc, name) for name in ("heap_now", "heap_peak"))
        libc.malloc_trim(0)
        try:
            Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        except OSError:
            pass  # `resident_peak` then also covers what came before
        self._resident = _status("VmRSS")
        self._base = self._peak.value = self._now.value

    def heap_peak(self) -> int:
        """The most bytes held from malloc."""
        return self._peak.value - self._base

    def resident_peak(self) -> int:
        """The rise of the resident set, which also counts library code that was paged in."""
        return _status("VmHWM") - self._resident


def _status(key: str) -> int:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(key))
