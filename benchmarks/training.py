"""A training step beside PyTorch eager: time, and peak memory from malloc with the gradients, in fresh processes."""

from __future__ import annotations

import argparse
import importlib.util
import sys
import tempfile
from pathlib import Path
from typing import Any

import meter
import numpy as np
from tables import Cell, print_table, ratio
from training_models import Model, Recurrent, ResNet, pir_step, torch_step

MIB = 2**20
TOLERANCE = 0.02
"""How far the gradients may be from the first row's, in norm. Rounding flips a few of ResNet's ReLUs."""


def model_of(arguments: argparse.Namespace, name: str) -> Model:
    if name == "resnet":
        return ResNet(2, 32, ((64, 1),)) if arguments.quick else ResNet(arguments.batch)
    return Recurrent(arguments.loop_batch, 200 if arguments.quick else arguments.steps)


def child(arguments: argparse.Namespace) -> None:
    """Memory is the peak of the first step above the loaded and compiled state; time is the fastest later step."""
    runtime, limit, path = arguments.child
    model = model_of(arguments, arguments.models[0])
    step = torch_step(model) if runtime == "torch" else pir_step(model, memory_limit=int(limit) or None)
    held = meter.Meter()
    results = step()
    figures = {"peak": held.heap_peak(), "resident": held.resident_peak()}
    np.save(path, np.concatenate([np.ravel(x) for x in results[1:]]))
    del results
    meter.report(
        figures | {"seconds": None if arguments.memory_only else meter.fastest(step, 3 * (not arguments.quick))}
    )


def compare(arguments: argparse.Namespace, name: str, folder: Path) -> bool:
    """Prints one model's table, and gives whether every row has the same gradients."""
    rows: dict[str, dict[str, Any]] = {}

    def measure(label: str, runtime: str, limit: int = 0) -> None:
        flags = [x for x in sys.argv[1:] if x not in ("resnet", "loop")]
        command = [name, *flags, "--child", runtime, limit, folder / f"{len(rows)}.npy"]
        rows[label] = meter.fresh_process(__file__, command, arguments.threads, metered=True)
        first, own = np.load(folder / "0.npy"), np.load(command[-1])
        rows[label]["error"] = float(np.linalg.norm(own - first) / np.linalg.norm(first))

    if importlib.util.find_spec("torch"):
        measure("PyTorch eager", "torch")
    measure("pir", "pir")
    first = next(iter(rows.values()))
    limit = first["peak"] // 3 if name == "resnet" else rows["pir"]["peak"] // 10
    try:
        measure(f"pir, limit {limit / MIB:.1f} MiB", "pir", limit)
    except meter.MeasureError as error:
        if "cannot be met" not in str(error):
            raise
        print(f"\nThe next table has no row with a limit: {str(error).partition(': ')[2]}")
    table: list[list[Cell]] = [
        [label, row["peak"] / MIB, row["peak"] / first["peak"], row["resident"] / MIB, row["seconds"]]
        + [
            ratio(row["seconds"], first["seconds"]),
            ratio(row["seconds"], rows["pir"]["seconds"]),
            f"{row['error']:.0e}",
        ]
        for label, row in rows.items()
    ]
    model = model_of(arguments, name)
    what = (
        "A ResNet-50 step" if isinstance(model, ResNet) else f"Backpropagation through {model.steps:,} recurrent steps"
    )
    header = ["", "peak MiB", "/ first", "resident MiB", "seconds", "/ first", "/ pir", "gradient error"]
    print_table(f"{what}, batch {model.batch}, {arguments.threads} threads", header, table)
    return all(row["error"] < TOLERANCE for row in rows.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="resnet or loop (default: both)")
    parser.add_argument("--batch", type=int, default=8, help="of ResNet-50 (default: 8)")
    parser.add_argument("--loop-batch", type=int, default=32, help="of the recurrent loop (default: 32)")
    parser.add_argument("--steps", type=int, default=10_000, help="of the recurrent loop (default: 10,000)")
    parser.add_argument("--threads", type=int, default=len(meter.cores()), help="default: all cores")
    parser.add_argument("--memory-only", action="store_true", help="one step of each, and no times")
    parser.add_argument("--quick", action="store_true", help="tiny sizes, only to see that it runs")
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - {"resnet", "loop"}:
        parser.error(f"unknown model: {', '.join(unknown)}")
    if arguments.child:
        child(arguments)
        return 0
    print(meter.machine())
    try:
        with tempfile.TemporaryDirectory(prefix="pir-bench-") as folder:
            agree = [compare(arguments, name, Path(folder)) for name in arguments.models or ("resnet", "loop")]
    except meter.MeasureError as error:
        sys.exit(f"a step failed: {error}")
    if not all(agree):
        sys.exit("the gradients differ")
    return 0


if __name__ == "__main__":
    sys.exit(main())
