"""Research programs, written as plain NumPy under pir.jit, beside their twins in JAX.

Each runs in a fresh process on the same cores. A time is shown only if the two results agree.
"""

from __future__ import annotations

import argparse
import sys
import time
from typing import Any

import meter
import numpy as np
from tables import Cell, print_table

TOLERANCES = {
    "ode": 1e-6,
    "ode_jacobian": 1e-6,
    "ode_weights_jacobian": 1e-6,
    "hmc": 0.05,  # the two draw other random numbers, so the samples' means and deviations are compared
    "logistic_hessian": 1e-9,
    "lbfgs": 1e-5,
    "rosenbrock_hessian": 1e-9,
    "gp": 1e-8,
    "gp_gradient": 1e-7,
    "gp_hessian": 1e-7,
    "kalman": 1e-8,
    "kalman_gradient": 1e-8,
    "kalman_hessian": 1e-8,
    "beam_top_k": 1e-4,
    "beam_argsort": 1e-4,
    "transformer": 1e-3,
    "transformer_dropout": 0.02,  # other random numbers too
}


def numbers(result: Any) -> list[float]:
    if isinstance(result, dict):
        result = [result[key] for key in sorted(result)]
    if isinstance(result, tuple | list):
        return [number for item in result for number in numbers(item)]
    return np.asarray(result, float).ravel().tolist()


def measure(side: str, name: str, threads: int, seconds: float) -> dict[str, Any]:
    functions = []
    if side == "jax":
        import research_jax

        run = research_jax.CASES[name]()
    else:
        import research_numpy

        import pir

        def compiled(function: Any) -> Any:
            functions.append(pir.jit(function, threads=threads))
            return functions[-1]

        run = research_numpy.CASES[name](compiled)
    started = time.perf_counter()
    result = run()
    figures: dict[str, Any] = {"first": time.perf_counter() - started, "time": meter.fastest(run, seconds)}
    figures["peak"] = max((exe.memory_stats().peak_bytes for f in functions for exe in f.executables), default=0)
    if name == "hmc":
        result = np.mean(result[200:], 0), np.std(result[200:], 0)
    return figures | {"result": numbers(result)}


def agree(name: str, ours: list[float], theirs: list[float]) -> bool:
    return len(ours) == len(theirs) and np.allclose(ours, theirs, TOLERANCES[name], TOLERANCES[name])


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"by default all of {', '.join(TOLERANCES)}")
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seconds", type=float, default=1.0, help="how long to repeat each program")
    parser.add_argument("--side", choices=["pir", "jax"], help=argparse.SUPPRESS)
    options = parser.parse_args()
    if unknown := [name for name in options.cases if name not in TOLERANCES]:
        parser.error(f"there is no case {unknown[0]!r}")
    if options.side:
        meter.report(measure(options.side, options.cases[0], options.threads, options.seconds))
        return 0
    rows: list[list[Cell]] = []
    failures = []
    for name in options.cases or TOLERANCES:
        arguments = [name, "--threads", options.threads, "--seconds", options.seconds, "--side"]
        try:
            ours, theirs = (
                meter.fresh_process(__file__, [*arguments, side], options.threads, environment={"PIR_CACHE_DIR": ""})
                for side in ("pir", "jax")
            )
        except meter.MeasureError as error:
            failures.append(f"{name}: {error}")
            continue
        if not agree(name, ours["result"], theirs["result"]):
            failures.append(f"{name}: the results differ")
            continue
        times = [ours["time"] * 1e3, theirs["time"] * 1e3, theirs["time"] / ours["time"]]
        rows.append([name, *times, ours["peak"] / 2**20, ours["first"], theirs["first"]])
    header = ["case", "pir (ms)", "JAX (ms)", "JAX / pir", "pir's peak (MiB)", "pir's first call (s)", "JAX's (s)"]
    print_table(f"Research programs on {options.threads} of {meter.machine()}", header, rows)
    print(*(f"- {failure}" for failure in failures), sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
