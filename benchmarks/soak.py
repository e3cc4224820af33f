"""A service in miniature: many runs of changing shapes from several threads, some of which are made to fail.

    python benchmarks/soak.py [--runs 100000] [--threads 4] [-O2] [--device cpu]

It exits with 1 unless every answer is right, every failure is the expected error, no byte is live at the end, and
the resident size stays flat once the pools are warm.
"""

from __future__ import annotations

import argparse
import ctypes
import os
import sys
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import pir
from pir.api import build
from pir.base.units import format_bytes
from pir.errors import InputError, MemoryLimitError, RunTimeoutError
from pir.executor.abi import Host
from pir.executor.options import Options
from pir.executor.runtime.cpu.native import runtime
from pir.executor.runtime.pool import Pool

WIDTH, ROUNDS, WARM_ROUNDS = 16, 10, 2
LIMIT, MOST_GROWTH = 8 << 20, 4 << 20
WEIGHT = np.random.default_rng(0).standard_normal((WIDTH, WIDTH), np.float32) / 4
TOO_LARGE = {"x": np.ones((LIMIT // (4 * WIDTH), WIDTH), np.float32), "bias": np.ones(LIMIT // (4 * WIDTH), np.float32)}
KINDS = {"good": 0.9, "allocation": 0.04, "input": 0.03, "index": 0.026, "limit": 0.002, "timeout": 0.002}
ERRORS = {
    "allocation": MemoryLimitError,
    "input": InputError,
    "index": IndexError,
    "limit": MemoryLimitError,
    "timeout": RunTimeoutError,
}


def program() -> pir.Program:
    """A loop with a branch, a carried tensor that grows, and a list."""
    b = pir.Builder()
    x, bias = b.input("x", "float32", ["n", WIDTH]), b.input("bias", "float32", ["n"])
    trips, row = b.input("trips", "int64"), b.input("row", "int64")
    weight = b.weight("weight", WEIGHT)

    def step(i: pir.Value, h: pir.Value, rows: pir.Value, sums: pir.Value) -> tuple[pir.Value, ...]:
        h = b.if_(i % 2 == 0, lambda: b.tanh(h @ weight + bias[:, None]), lambda: h * 0.5 + x)
        rows, sums = b.if_(
            i < 8, lambda: (b.concat([rows, h[row][None]]), b.append(sums, h.sum(1))), lambda: (rows, sums)
        )
        return i + 1, h, rows, sums

    start = 0, x, x[:1], b.append(b.array("float32"), bias)
    _, h, rows, sums = b.while_(lambda i, *_: i < trips, step, start)
    return b.build(h, rows, b.array_stack(sums))


def reference(x: np.ndarray, bias: np.ndarray, trips: int, row: int) -> list[np.ndarray]:
    h, rows, sums = x, [x[0]], [bias]
    for i in range(trips):
        h = np.tanh(h @ WEIGHT + bias[:, None]) if i % 2 == 0 else h * 0.5 + x
        rows.append(h[row])
        sums.append(h.sum(1))
    return [h, np.stack(rows), np.stack(sums)]


class Fuse(threading.local):
    """How many more blocks this thread may get from the system; None for any number."""

    left: int | None = None


FUSE = Fuse()


_malloc = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)(("PyMem_RawMalloc", ctypes.pythonapi))


@ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t)
def allocate(size: int) -> int | None:
    if FUSE.left is not None:
        FUSE.left -= 1
        if FUSE.left < 0:
            return None
    return _malloc(size)


class FailingPool(Pool):
    def __init__(self, limit: int | None) -> None:
        host = Host.from_buffer_copy(runtime().host)
        host.allocate = ctypes.cast(allocate, ctypes.c_void_p)
        super().__init__(limit, host)


def request(exe: pir.Executable, rng: np.random.Generator) -> str:
    """Makes one run, and says how it went."""
    kind = str(rng.choice(list(KINDS), p=list(KINDS.values())))
    n = int(2 ** rng.uniform(0, 11))
    inputs: dict[str, Any] = {
        "x": rng.random((n, WIDTH), np.float32),
        "bias": rng.random(n, np.float32),
        "trips": 2**62 if kind == "timeout" else int(rng.integers(kind != "good", 7)),
        "row": n if kind == "index" else int(rng.integers(-n, n)),
    }
    if kind == "limit":
        inputs |= TOO_LARGE
    if kind == "input":
        spoilt = [{"bias": np.ones(n + 1, np.float32)}, {"x": inputs["x"].astype(float)}, {"y": 1}, {"row": "first"}]
        inputs |= spoilt[rng.integers(len(spoilt))]
    if kind == "allocation":
        exe.try_shrink_memory()  # a warm pool would not ask the system at all
    FUSE.left = int(rng.integers(8)) if kind == "allocation" else None
    try:
        outputs = exe.run(inputs, 0.002 if kind == "timeout" else None)
    except pir.PirError as error:
        return f"refused: {kind}" if isinstance(error, ERRORS.get(kind, ())) else f"WRONG: {kind} raised {error!r}"
    if kind != "good" and not (FUSE.left is not None and FUSE.left >= 0):
        return f"WRONG: {kind} did not fail"
    for output, expected in zip(outputs, reference(**inputs), strict=True):
        found = output if isinstance(output, np.ndarray) else output.get()
        if found.shape != expected.shape or not np.allclose(found, expected, rtol=1e-3, atol=1e-4):
            return "WRONG: another answer"
    return "right"


def resident() -> int:
    return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGE_SIZE")


def main() -> int:
    parser = argparse.ArgumentParser(description="Many runs from several threads, some of which are made to fail.")
    parser.add_argument("--runs", type=int, default=100_000)
    parser.add_argument("--threads", type=int, default=4)
    parser.add_argument("-O", dest="level", type=int, choices=(0, 1, 2), default=2)
    parser.add_argument("--device", default="cpu")
    args = parser.parse_args()
    if sys.platform != "linux":
        parser.error("the resident size is read from /proc, which only Linux has")

    exe = build(program(), Options(args.device, None, args.level, LIMIT, check_leaks=True, pool=FailingPool))
    share = -(-args.runs // (ROUNDS * args.threads))

    def serve(seed: int) -> Counter[str]:
        rng = np.random.default_rng(seed)
        return Counter(request(exe, rng) for _ in range(share))

    outcomes: Counter[str] = Counter()
    sizes, live, start = [], 0, time.perf_counter()
    with ThreadPoolExecutor(args.threads) as threads:
        for turn in range(ROUNDS):
            outcomes = sum(threads.map(serve, range(turn * args.threads, (turn + 1) * args.threads)), outcomes)
            live = max(live, exe.memory_stats().live_bytes)
            exe.try_shrink_memory()  # so that each figure shows what is lost, and not what the last shapes left cached
            sizes.append(resident())
            print(f"{outcomes.total():>9,} runs: {format_bytes(sizes[-1])} resident, {live} live bytes", flush=True)

    for outcome, count in sorted(outcomes.items()):
        print(f"{count:>9,} {outcome}")
    growth, reserved = sizes[-1] - sizes[WARM_ROUNDS - 1], exe.memory_stats().reserved_bytes
    passed = growth <= MOST_GROWTH and not live and not reserved and not any("WRONG" in key for key in outcomes)
    seconds = time.perf_counter() - start
    print(f"{'passed' if passed else 'FAILED'} in {seconds:.0f} s: resident {growth / 2**20:+.1f} MiB once warm")
    return 0 if passed else 1


if __name__ == "__main__":
    sys.exit(main())
