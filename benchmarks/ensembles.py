"""Ensembles under pir.vmap beside JAX's two ways to batch them, and prange loops beside Numba's parallel=True.

Each side runs in a fresh process on the same cores. A time is shown only if the results agree. The cases named
`gradients` differentiate each problem through an adaptive solver, at two numbers of lanes.
"""

from __future__ import annotations

import argparse
import sys
import time
from collections.abc import Callable
from typing import Any

import meter
import numpy as np
from ensembles_numpy import CASES, problems
from tables import Cell, print_table

import pir

LOOPS = ("mandelbrot", "potential", "smooth", "sparse_product")
TOLERANCES = {"settle": 1e-3, "layers": 1e-4, "uneven": 1e-3, "escape": 1e-2}
"""Where it is not 1e-6. JAX contracts products with sums, which can change the number of trips."""
PARTS = 64
"""Results are compared by the means of this many parts."""


def prepared(side: str, name: str, threads: int) -> tuple[Callable[[], Any], Callable[[], int]]:
    """What runs a case, and what then tells its peak in bytes."""
    function, arguments = _case(name)
    if side == "pir":
        ours = pir.jit(function, threads=threads)
        return lambda: ours(*arguments), lambda: max(exe.memory_stats().peak_bytes for exe in ours.executables)
    if side == "numba":
        import numba

        parallel = numba.njit(parallel=True)(function)
        return lambda: parallel(*arguments), lambda: 0
    import ensembles_jax

    theirs = ensembles_jax.compiled(name, side, *arguments)
    memory = theirs.memory_analysis()
    return lambda: np.asarray(theirs(*arguments)), lambda: memory.temp_size_in_bytes + memory.output_size_in_bytes


def _case(name: str) -> tuple[Callable[..., Any], tuple[np.ndarray, ...]]:
    if name in CASES:
        return pir.vmap(CASES[name][0]), (problems(name),)
    import parallel_loops

    function, make = parallel_loops.LOOPS[name]
    return function, make(np.random.default_rng(0))


def measure(side: str, name: str, threads: int, seconds: float) -> dict[str, Any]:
    started = time.perf_counter()
    run, peak = prepared(side, name, threads)
    result = abs(np.asarray(run(), float)).ravel()
    figures = {"first": time.perf_counter() - started, "time": meter.fastest(run, seconds), "peak": peak()}
    return figures | {"result": [part.mean() for part in np.array_split(result, min(PARTS, result.size))]}


def agree(name: str, ours: list[float], theirs: list[float]) -> bool:
    return len(ours) == len(theirs) and np.allclose(ours, theirs, TOLERANCES.get(name, 1e-6), 0)


def row(name: str, threads: int, seconds: float) -> list[Cell]:
    arguments = [name, "--threads", threads, "--seconds", seconds, "--side"]
    environment = {"PIR_CACHE_DIR": "", "NUMBA_NUM_THREADS": str(threads)}
    ours, *others = (
        meter.fresh_process(__file__, [*arguments, side], threads, environment=environment)
        for side in (("pir", "vmap", "map") if name in CASES else ("pir", "numba"))
    )
    if not all(agree(name, ours["result"], other["result"]) for other in others):
        raise meter.MeasureError("the results differ")
    best = min(others, key=lambda other: other["time"])
    times = [side["time"] * 1e3 for side in (ours, *others)]
    peaks = [side["peak"] / 2**20 for side in (ours, others[0])] if name in CASES else []
    return [name, *times, best["time"] / ours["time"], *peaks, ours["first"], best["first"]]


def main() -> int:
    names = [*CASES, *LOOPS]
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of {', '.join(names)}")
    parser.add_argument("--threads", type=int, nargs="+", default=[1, 2], help="default: 1 and then 2")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to repeat each case")
    parser.add_argument("--side", choices=["pir", "vmap", "map", "numba"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in names]:
        parser.error(f"there is no case {unknown[0]!r}")
    if options.side:
        meter.report(measure(options.side, options.cases[0], options.threads[0], options.seconds))
        return 0
    failures = []
    for threads in options.threads:
        rows = []
        for name in options.cases or names:
            try:
                rows.append(row(name, threads, options.seconds))
            except meter.MeasureError as error:
                failures.append(f"{name} on {threads}: {error}")
        if ensembles := [cells for cells in rows if cells[0] in CASES]:
            header = ["case", "pir (ms)", "vmap (ms)", "lax.map (ms)", "the better / pir", "pir's peak (MiB)", "vmap's"]
            title = f"Ensembles on {threads} of {meter.machine()}"
            print_table(title, [*header, "pir's first call (s)", "JAX's (s)"], ensembles)
        if loops := [cells for cells in rows if cells[0] in LOOPS]:
            header = ["case", "pir (ms)", "Numba (ms)", "Numba / pir", "pir's first call (s)", "Numba's (s)"]
            print_table(f"Parallel loops on {threads} of {meter.machine()}", header, loops)
    print(*(f"- {failure}" for failure in failures), sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
