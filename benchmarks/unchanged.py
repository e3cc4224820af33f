"""Functions as scientists write them, unchanged under pir.jit, beside plain Python and Numba on one thread.

A time is shown only if the result, and the arguments afterwards, are the plain function's. The two compilers take turns.
"""

from __future__ import annotations

import os

os.environ.update(OPENBLAS_NUM_THREADS="1", NUMBA_NUM_THREADS="1", PIR_CACHE_DIR="")

import argparse
import sys
import time
import types
import warnings
from collections.abc import Callable
from typing import Any

import meter
import numba
import numpy as np
import plain_functions
import plain_loops
from tables import Cell, geometric_mean, print_table

import pir

CASES = plain_functions.CASES | plain_loops.CASES
LOOPS = plain_functions.LOOPS | plain_loops.CASES.keys()
WITH_NUMBA = plain_functions.NUMBA | plain_loops.CASES.keys()


def agree(got: Any, wanted: Any) -> bool:
    if isinstance(wanted, np.random.Generator):
        return got.bit_generator.state == wanted.bit_generator.state
    if isinstance(wanted, tuple | list):
        return len(got) == len(wanted) and all(map(agree, got, wanted))
    if type(got) is not type(wanted) or np.shape(got) != np.shape(wanted):
        return False
    if wanted is None:
        return True
    got, wanted = np.asarray(got), np.asarray(wanted)
    if got.dtype != wanted.dtype:
        return False
    return np.allclose(got, wanted, 1e-6, 1e-8) if wanted.dtype.kind in "fc" else np.array_equal(got, wanted)


def timed(function: Callable[..., Any], arguments: tuple[Any, ...]) -> tuple[float, Any]:
    started = time.perf_counter()
    result = function(*arguments)
    return time.perf_counter() - started, result


def by_numba(function: Any) -> Any:
    """As if it were decorated, so that a call of itself reaches the compiled function."""
    names = dict(function.__globals__)
    names[function.__name__] = numba.njit(types.FunctionType(function.__code__, names))
    return names[function.__name__]


def measure(name: str, turns: int) -> list[Cell]:
    function, make = CASES[name]
    compiled, given, plain = pir.jit(function, threads=1), make(), make()
    (first, got), (python, wanted) = timed(compiled, given), timed(function, plain)
    if not (agree(got, wanted) and agree(given, plain)):
        raise meter.MeasureError("the results differ")
    rivals, their_first = [compiled], None
    if name in WITH_NUMBA:
        rivals.append(by_numba(function))
        their_first = timed(rivals[1], make())[0]
    times = np.min([[min(timed(rival, make())[0] for _ in range(3)) for rival in rivals] for _ in range(turns)], 0)
    python = min(python, timed(function, make())[0])
    over_numba = times[0] / times[1] if their_first else None
    return [name, times[0] * 1e3, python / times[0], over_numba, first, their_first]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help="by default all; `loops` names the loops on elements")
    parser.add_argument("--turns", type=int, default=5)
    options = parser.parse_args()
    names = [name for name in CASES if name in LOOPS] if options.cases == ["loops"] else options.cases or list(CASES)
    if unknown := [name for name in names if name not in CASES]:
        parser.error(f"there is no case {unknown[0]!r}")
    warnings.simplefilter("ignore", numba.NumbaWarning)
    for compiler in (pir.jit, numba.njit):  # so that no first call pays for starting a compiler
        compiler(plain_loops.sieve)(np.int32(9))
    rows, failures = {}, []
    for name in names:
        try:
            rows[name] = measure(name, options.turns)
        except (pir.PirError, meter.MeasureError) as error:
            failures.append(f"{name}: {str(error).splitlines()[0]}")
    header = ["case", "pir (ms)", "plain / pir", "pir / Numba", "pir's first call (s)", "Numba's (s)"]
    for title, is_loop in (("Loops on elements", True), ("Other functions", False)):
        if table := [row for name, row in rows.items() if (name in LOOPS) == is_loop]:
            both = [row for row in table if row[3]]
            means = [geometric_mean(row[column] for row in both) for column in range(2, 6)]
            print_table(
                f"{title}, on 1 of {meter.machine()}", header, [*table, ["Geometric mean, beside Numba", None, *means]]
            )
    print(*(f"- {failure}" for failure in failures), sep="\n")
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
