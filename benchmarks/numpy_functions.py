"""Every function that docs/numpy.md lists, on whole arrays and one thread: under pir.jit, beside NumPy or SciPy."""

from __future__ import annotations

import argparse
import ast
import copy
import re
import runpy
import sys
import tempfile
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import meter
import numpy as np
from numpy_calls import HOMES, arrays, calls_of, function_named, listed
from tables import Cell, geometric_mean, print_table
from threadpoolctl import threadpool_limits

import pir

DTYPES = ("float64", "float32")
SIDE, SMALL_SIDE = 512, 12
TOLERANCES = {"float64": 1e-8, "float32": 2e-3}
"""As a share of a result's largest element."""
UP_TO_SIGNS = re.compile(r"linalg\.(eig|svd|qr|orth|null_space)")


def compiled_from(call: str, names: list[str], folder: Path) -> Callable[..., Any]:
    """pir.jit reads a function's source, so it needs a file."""
    path = folder / f"call_{len(list(folder.iterdir()))}.py"
    path.write_text(f"def call({', '.join(names)}):\n    return {call}\n")
    return runpy.run_path(str(path), HOMES)["call"]


def leaves(tree: Any) -> Iterator[Any]:
    if isinstance(tree, tuple | list):
        for item in tree:
            yield from leaves(item)
    elif tree is not None:
        yield tree


def disagreement(call: str, ours: Any, theirs: Any, dtype: str) -> str:
    """How the results differ; "" if they do not."""
    for found, expected in zip(leaves(ours), leaves(theirs), strict=True):
        if np.shape(found) != np.shape(expected):
            return f"a result has shape {np.shape(found)}, not {np.shape(expected)}"
        if call.startswith("np.empty"):
            continue
        if not np.issubdtype(np.asarray(expected).dtype, np.inexact):
            agrees = np.array_equal(found, expected)
        else:
            found, expected = (abs(x) if UP_TO_SIGNS.search(call) else x for x in (found, expected))
            largest = np.max(abs(expected), where=np.isfinite(expected), initial=1)
            agrees = np.allclose(found, expected, 0, TOLERANCES[dtype] * largest, equal_nan=True)
        if not agrees:
            return "wrong result"
    return ""


def times(call: str, given: dict[str, Any], folder: Path, seconds: float | None) -> tuple[float, float] | None:
    """Those of pir and of NumPy. Without `seconds`, it only checks the result."""
    mentioned = {node.id for node in ast.walk(ast.parse(call)) if isinstance(node, ast.Name)}
    names = [name for name in given if name in mentioned]
    plain = compiled_from(call, names, folder)
    fast = pir.jit(plain, threads=1)
    ours, theirs = (copy.deepcopy([given[name] for name in names]) for _ in range(2))
    expected = plain(*theirs)
    if problem := disagreement(call, [fast(*ours), ours], [expected, theirs], given["x"].dtype.name):
        raise ValueError(problem)
    if seconds is None:
        return None
    results = [x for x in leaves(expected) if isinstance(x, np.ndarray)]
    if any(np.may_share_memory(x, y) for x in results for y in theirs):  # pir's results are never views
        sides = lambda: fast(*ours), lambda: [x.copy() for x in leaves(plain(*theirs))]
    else:
        sides = lambda: fast(*ours), lambda: plain(*theirs)
    rounds = [[meter.fastest(side, seconds / 2) for side in sides] for _ in range(2)]
    return min(row[0] for row in rounds), min(row[1] for row in rounds)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the names, such as np.sort")
    parser.add_argument("--side", type=int, default=SIDE, help="a matrix's rows; a vector has its square")
    parser.add_argument("--seconds", type=float, default=0.1, help="how long each side repeats a call")
    parser.add_argument("--check", action="store_true", help="only check the results, on small arrays")
    options = parser.parse_args()
    names = [name for name in listed() if function_named(name) is not None]
    if missing := [name for name in names if not calls_of(name)]:
        sys.exit(f"numpy_calls.py has no call of {', '.join(missing)}")
    calls = dict.fromkeys(call for name in names if re.search(options.pattern, name) for call in calls_of(name))

    warnings.simplefilter("ignore")
    rows, notes = list[tuple[float, list[Cell]]](), []
    with tempfile.TemporaryDirectory() as folder, threadpool_limits(1):
        for dtype in DTYPES:
            given = arrays(SMALL_SIDE if options.check else options.side, dtype)
            for call in calls:
                if sys.stderr.isatty():
                    print(f"\r\033[K{dtype}: {call}", end="\r", file=sys.stderr, flush=True)
                try:
                    taken = times(call, given, Path(folder), None if options.check else options.seconds)
                except (pir.PirError, ValueError) as error:
                    notes.append(f"`{call}` failed in {dtype}: {str(error).splitlines()[0]}")
                    continue
                if taken:
                    ours, theirs = taken
                    rows.append((ours / theirs, [f"`{call}`", dtype, ours * 1e6, theirs * 1e6, ours / theirs]))
    if options.check:
        print(f"{len(calls) * len(DTYPES) - len(notes)} calls agree")
    else:
        print(meter.machine())
        rows.sort(key=lambda row: -row[0])
        mean: list[Cell] = ["geometric mean", "", None, None, geometric_mean(ratio for ratio, _ in rows)]
        header = ["call", "dtype", "pir", "NumPy", "pir / NumPy"]
        print_table(f"On {options.side**2:,} elements (µs), the worst first", header, [*(row for _, row in rows), mean])
    if notes:
        print("\n" + "\n".join(f"- {note}" for note in notes))
    return int(bool(notes))


if __name__ == "__main__":
    sys.exit(main())
