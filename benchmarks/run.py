"""Compares pir with ONNX Runtime, JAX and PyTorch: time, peak memory, and time to the first result.

Every figure comes from a fresh process on the same cores, whose result is checked against ONNX Runtime's.
The exit status is 1 if a process fails or a result is wrong.
"""

from __future__ import annotations

import argparse
import importlib.metadata
import importlib.util
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

if any(importlib.util.find_spec(module) is None for module in ("onnx", "onnxruntime")):
    sys.exit('The cases are ONNX models, and ONNX Runtime gives their expected results: pip install ".[bench]"')

import meter
from cases import FLOOR_KIB, NAMES, TENSOR_LOOPS
from harness import Harness, least
from tables import Cell, geometric_mean, print_table, ratio
from workloads import WORKLOADS

PEERS = {"ort": ("ONNX Runtime", "onnxruntime"), "jax": ("JAX", "jax"), "torch": ("PyTorch", "torch")}
"""Each peer's name in the tables, and its package."""

Figures = dict[str, float | None]


class Comparison:
    def __init__(self, harness: Harness, names: list[str], peers: list[str], rounds: int, inplace: bool) -> None:
        self.harness, self.names, self.peers, self.rounds, self.inplace = harness, names, peers, rounds, inplace
        self.labels = [PEERS[peer][0] for peer in peers]
        self.ratio_labels = [f"{label} / pir" for label in self.labels]

    def figures(self, figure: str, name: str, rounds: int, scale: float) -> Figures:
        """The runtimes take turns, so that a busy spell of the machine hits all of them."""
        runtimes = ["pir", *(peer for peer in self.peers if peer == "ort" or name in WORKLOADS)]
        taken = [[self.harness.take(figure, each, name, self.inplace) for each in runtimes] for _ in range(rounds)]
        return {each: least([row[i] for row in taken], scale) for i, each in enumerate(runtimes)}

    def cells(self, figures: Figures) -> list[Cell]:
        theirs = [figures.get(peer) for peer in self.peers]
        return [figures["pir"], *theirs, *(ratio(figure, figures["pir"]) for figure in theirs)]

    def time(self) -> None:
        times = {name: self.figures("time", name, self.rounds, 1e3) for name in self.names}
        rows: list[list[Cell]] = [[name, *self.cells(figures)] for name, figures in times.items()]
        if self.peers and times.keys() >= set(TENSOR_LOOPS):
            ratios = [[ratio(times[name][peer], times[name]["pir"]) for name in TENSOR_LOOPS] for peer in self.peers]
            blank = [None] * (1 + len(self.peers))
            rows.append([f"geometric mean, {TENSOR_LOOPS[0]} to {TENSOR_LOOPS[-1]}", *blank])
            rows[-1] += map(geometric_mean, ratios)
        print_table("Time of a warm run (ms)", ["case", "pir", *self.labels, *self.ratio_labels], rows)

    def memory(self) -> None:
        if not meter.can_meter():
            self.harness.notes.append("memory is left out: measuring it needs glibc and a C compiler (cc)")
            return
        rows: list[list[Cell]] = []
        limits: list[list[Cell]] = []
        for name in self.names:
            figures = self.figures("memory", name, 1, 1 / 1024)
            peak, floor = figures["pir"], FLOOR_KIB.get(name)
            bound = least([self.harness.take("bound", "pir", name, self.inplace)], 1 / 1024)
            rows.append([name, *self.cells(figures)])
            limits.append([name, peak, bound, ratio(peak, bound), floor, ratio(peak, floor)])
            limits[-1].append(ratio(peak, floor and 1.25 * floor + 64))
        title = "Peak memory held from malloc in two runs, above the compiled state (KiB)"
        print_table(title, ["case", "pir", *self.labels, *self.ratio_labels], rows)
        header = ["case", "pir", "lower bound", "pir / bound", "floor", "pir / floor", "pir / (1.25 floor + 64)"]
        print_table("Peak memory against the schedule's lower bound and the workload's floor (KiB)", header, limits)

    def start(self) -> None:
        rows: list[list[Cell]] = []
        for name in self.names:
            cold = [self.harness.take("start", "pir", name, self.inplace, cold=True) for _ in range(self.rounds)]
            self.harness.take("start", "pir", name, self.inplace)  # fills the cache
            rows.append([name, least(cold), *self.cells(self.figures("start", name, self.rounds, 1))])
        header = ["case", "pir, cold cache", "pir", *self.labels, *self.ratio_labels]
        print_table("From the start of the process to the first result (s)", header, rows)


def positive(text: str) -> int:
    if int(text) < 1:
        raise ValueError(text)
    return int(text)


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"any of: {', '.join(NAMES)} (default: all)")
    parser.add_argument("--peers", nargs="*", choices=list(PEERS), default=list(PEERS), help="default: all")
    parser.add_argument("--threads", type=positive, default=len(meter.cores()), help="default: all cores")
    parser.add_argument("--no-inplace", dest="inplace", action="store_false", help="turn pir's in-place updates off")
    parser.add_argument("--only", choices=["time", "memory", "start"], help="take one kind of figure")
    parser.add_argument("--rounds", type=positive, default=3, help="processes per time; the best counts (default: 3)")
    parser.add_argument("--seconds", type=float, default=1.0, help="how long a process repeats a run (default: 1)")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.names if name not in NAMES]:
        parser.error(f"unknown case: {', '.join(unknown)}")
    return arguments


def main() -> int:
    arguments = parse_arguments()
    with tempfile.TemporaryDirectory(prefix="pir-bench-") as root:
        harness = Harness(Path(root), arguments.threads, arguments.seconds)
        versions = {}
        for peer in arguments.peers:
            label, package = PEERS[peer]
            try:
                versions[peer] = f"{label} {importlib.metadata.version(package)}"
            except importlib.metadata.PackageNotFoundError:
                harness.notes.append(f"{label} is left out: it is not installed")
        print("; ".join([meter.machine(), f"threads: {arguments.threads}", *versions.values()]))
        names = [name for name in dict.fromkeys(arguments.names or NAMES) if harness.prepare(name)]
        comparison = Comparison(harness, names, list(versions), arguments.rounds, arguments.inplace)
        tables: dict[str, Callable[[], None]] = {
            "time": comparison.time,
            "memory": comparison.memory,
            "start": comparison.start,
        }
        for kind in [arguments.only] if arguments.only else tables:
            tables[kind]()
        return harness.finish()


if __name__ == "__main__":
    sys.exit(main())
