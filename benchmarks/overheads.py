"""pir's own costs: a fused kernel against NumPy, the interpreter, the compiler, start-up, and in-place updates."""

from __future__ import annotations

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import meter
import numpy as np
from harness import Harness, least
from tables import Cell, print_table, ratio
from workloads import WORKLOADS

import pir

EXAMPLES = Path(__file__).parent.parent / "examples"


def eight_ops(xp: Any, x: Any, y: Any) -> Any:
    """For NumPy or for a builder, which spell these ops alike."""
    return xp.tanh(xp.maximum(x * y + 0.5, 0.0) * 0.25 - y) * x + 1.0


def chain(harness: Harness, scale: float) -> None:
    size = int(4_000_000 * scale)
    x, y = np.random.default_rng(0).standard_normal((2, size), np.float32)
    b = pir.Builder()
    program = b.build(eight_ops(b, b.input("x", np.float32, [size]), b.input("y", np.float32, [size])))
    theirs = meter.fastest(lambda: eight_ops(np, x, y), harness.seconds) * 1e3
    rows: list[list[Cell]] = []
    for threads in sorted({1, harness.threads}):
        executable = pir.compile(program, threads=threads)
        if not np.allclose(executable.run({"x": x, "y": y})[0], eight_ops(np, x, y), 1e-3, 1e-4):
            harness.fail("the chain's result differs from NumPy's")
        ours = meter.fastest(lambda e=executable: e.run({"x": x, "y": y}), harness.seconds) * 1e3
        rows.append([str(threads), ours, theirs, theirs / ours])
    title = f"A chain of 8 elementwise ops on {size:,} float32 values (ms)"
    print_table(title, ["threads", "pir", "NumPy", "NumPy / pir"], rows)


def instruction(harness: Harness, scale: float) -> None:
    """A row of additions at -O0, against the bare calls of the kernel that each one makes."""
    count, rows = int(2000 * scale), []
    x, out = np.ones(128, np.float32), np.empty(128, np.float32)

    def kernels() -> None:
        for _ in range(count):
            np.add(x, x, out=out)

    kernel = meter.fastest(kernels, harness.seconds) / count * 1e6
    for label, size in (("static", 128), ("dynamic", None)):
        b = pir.Builder()
        total = step = b.input("x", np.float32, [size])
        for _ in range(count):
            total = total + step
        executable = pir.compile(b.build(total), opt_level=0)
        if not (executable.run({"x": x})[0] == count + 1).all():
            harness.fail("the row of additions has a wrong sum")
        each = meter.fastest(lambda e=executable: e.run({"x": x}), harness.seconds) / count * 1e6
        rows.append([label, each, kernel, each - kernel])
    header = ["shape", "instruction", "kernel alone", "overhead"]
    print_table("An interpreted addition of 128 float32 values, at -O0 (µs)", header, rows)


def appends(harness: Harness, scale: float) -> None:
    """The first run, whose pool is empty. The elements are joined by concat, so the loop really keeps an array."""
    count, rows = int(1_000_000 * scale), []
    for label, size in (("static", 4), ("dynamic", None)):
        b = pir.Builder()
        state = 0, b.array(np.float32, [size]), b.input("x", np.float32, [size])
        items = b.while_(lambda i, *_: i < count, lambda i, items, v, b=b: (i + 1, b.append(items, v), v + 1), state)[1]
        executable, start = pir.compile(b.build(b.array_concat(items, 0))), time.perf_counter()
        (joined,) = executable.run({"x": np.zeros(4, np.float32)})
        rows.append([label, time.perf_counter() - start, executable.memory_stats().peak_bytes / count])
        if not (joined == np.arange(count).repeat(4)).all():
            harness.fail("the appended elements are wrong")
    print_table(f"{count:,} appends of 4 float32 values", ["shape", "seconds", "peak bytes for each"], rows)


def long_program(ops: int) -> pir.Program:
    """Seeded layers of 10 ops, of varied kinds and sizes, so that the compiler cannot do with one kernel for all."""
    rng, b, width = np.random.default_rng(0), pir.Builder(), 16
    x = b.input("x", np.float32, [None, width])
    activations = [b.tanh, b.sigmoid, b.relu, b.abs]
    for _ in range(ops // 10):
        weight = rng.standard_normal((width, width := 8 * int(rng.integers(2, 9))), np.float32) / 8
        first, second = (activations[i] for i in rng.integers(len(activations), size=2))
        h = first(x @ weight + rng.standard_normal(width, np.float32))
        h = second(h * float(rng.random()) - 0.5) + h
        x = h / (h.max(1, keepdims=True) + 2.0)
    return b.build(x)


def compile_seconds(ops: int) -> float:
    """With one run, in case some code is made only when it is first needed."""
    inputs = {"x": np.ones((4, 16), np.float32)}
    pir.compile(long_program(10)).run(inputs)  # the imports are no part of the figure
    program, start = long_program(ops), time.perf_counter()
    pir.compile(program).run(inputs)
    return time.perf_counter() - start


def compilation(harness: Harness, scale: float) -> None:
    sizes, times = [int(1000 * scale), int(10_000 * scale)], []
    for ops in sizes:
        cache = {"PIR_CACHE_DIR": tempfile.mkdtemp(dir=harness.root)}
        times.append(meter.fresh_process(__file__, ["--compile-ops", ops], harness.threads, environment=cache))
    rows = [[f"{ops:,}", seconds, seconds / times[0]] for ops, seconds in zip(sizes, times, strict=True)]
    print_table("Compiling with a cold cache, and one run (s)", ["ops", "time", "ratio"], rows)


def command(harness: Harness, scale: float) -> None:
    environment = os.environ | {"PIR_CACHE_DIR": tempfile.mkdtemp(dir=harness.root)}
    arguments = [Path(sys.executable).with_name("pir-run"), EXAMPLES / "collatz.pir", "--input", "n=27"]

    def run() -> None:
        subprocess.run(arguments, env=environment, check=True, stdout=subprocess.DEVNULL)

    start = time.perf_counter()
    run()
    rows = [["cold", time.perf_counter() - start], ["warm", meter.fastest(run, 3 * harness.seconds)]]
    print_table("pir-run examples/collatz.pir --input n=27 (s)", ["cache", "time"], rows)


def inplace(harness: Harness, scale: float) -> None:
    rows: list[list[Cell]] = []
    for name in filter(harness.prepare, WORKLOADS if scale == 1 else ["gru_loop"]):
        rows.append([name])
        for figure, unit, rounds in (("time", 1e3, 3 if scale == 1 else 1), ("memory", 1 / 1024, meter.can_meter())):
            taken = [[harness.take(figure, "pir", name, flag) for flag in (True, False)] for _ in range(rounds)]
            on, off = (least([row[i] for row in taken], unit) for i in range(2))
            rows[-1] += [on, off, ratio(on, off)]
    header = ["case", "ms, on", "ms, off", "on / off", "KiB, on", "KiB, off", "on / off"]
    print_table("In-place updates on and off: time, and peak memory held from malloc", header, rows)


PARTS: dict[str, Callable[[Harness, float], None]] = {
    part.__name__: part for part in (chain, instruction, appends, compilation, command, inplace)
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of: {', '.join(PARTS)} (default: all)")
    parser.add_argument("--threads", type=int, default=len(meter.cores()), help="default: all cores")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
    parser.add_argument("--compile-ops", type=int, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.parts if name not in PARTS]:
        parser.error(f"unknown part: {', '.join(unknown)}")
    if arguments.compile_ops:
        meter.report(compile_seconds(arguments.compile_ops))
        return 0
    print(meter.machine())
    with tempfile.TemporaryDirectory(prefix="pir-bench-") as root:
        os.environ["PIR_CACHE_DIR"] = str(Path(root, "cache"))
        harness = Harness(Path(root), arguments.threads, 0 if arguments.quick else 1)
        for name in arguments.parts or PARTS:
            PARTS[name](harness, 0.01 if arguments.quick else 1)
        return harness.finish()


if __name__ == "__main__":
    sys.exit(main())
