"""`pir.to_torch` beside eager PyTorch and `torch.compile`: whole steps with AdamW, each runtime in a fresh process.

The peak is the most that two steps hold from malloc, above the parameters and the optimiser's state. It has the
gradients in it, and the optimiser's temporaries.
"""

from __future__ import annotations

import argparse
import functools
import sys
from collections.abc import Callable
from typing import Any

import meter
import numpy as np
from tables import Cell, print_table, ratio

import pir

MIB = 2**20
MINILM = "sentence-transformers/all-MiniLM-L6-v2"
STEPS = 4
"""The losses of this many steps are compared."""
TOLERANCE = 1e-3
LIMITS = {"minilm": 0.3, "dropout": 0.3, "fixed-point": 0.08}
"""The memory limit, as a share of eager PyTorch's peak. What PyTorch itself holds comes on top of it."""

Workload = tuple[Any, Callable[[], Any]]
"""The module to train, and what gives the loss of its next batch."""


def minilm(arguments: argparse.Namespace, runtime: str, **options: Any) -> Workload:
    """Pairs of sequences are drawn together, as in training an embedding. Only without dropout can the losses match."""
    import torch
    from transformers import AutoModel, BertConfig, BertModel

    dropout = 0.1 if arguments.models == ["dropout"] else 0.0
    settings = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    if arguments.quick:
        tiny = {"vocab_size": 99, "hidden_size": 24, "num_hidden_layers": 1, "intermediate_size": 48}
        model, shape = BertModel(BertConfig(**tiny, **settings)), (8, 16)
    else:
        model, shape = AutoModel.from_pretrained(MINILM, **settings), (arguments.batch, arguments.length)
    words = model.train().config.vocab_size

    def batch() -> dict[str, Any]:
        lengths = torch.randint(shape[1] // 2, shape[1] + 1, (shape[0], 1))
        return {"input_ids": torch.randint(words, shape), "attention_mask": (torch.arange(shape[1]) < lengths).long()}

    example = batch()
    if runtime == "pir":
        sizes = {name: dict.fromkeys((0, 1), torch.export.Dim.DYNAMIC) for name in example}
        exported = torch.export.export(model, (), example, dynamic_shapes=None if arguments.static else sizes)
        model = pir.to_torch(pir.from_torch(exported), **options)
    call = torch.compile(model) if runtime == "compile" else model
    torch.manual_seed(1)

    def loss() -> Any:
        mask = (inputs := batch())["attention_mask"][..., None]
        left, right = torch.nn.functional.normalize((call(**inputs)[0] * mask).sum(1)).chunk(2)
        return torch.nn.functional.cross_entropy(20 * left @ right.T, torch.arange(len(left)))

    return model, loss


def settle(x: Any, w: Any, trips: Any, xp: Any = np) -> Any:
    """Damped steps toward the z for which z = tanh(z @ w + x). With so much damping, they take all of their trips."""
    z, change, trip = xp.zeros_like(x), xp.ones_like(x).max(), 0
    while trip < trips and change > 1e-7:
        step = 0.005 * (xp.tanh(z @ w + x) - z)
        z, change, trip = z + step, abs(step).max(), trip + 1
    return z, trip


def settle_in_numpy(x: Any, w: Any, trips: Any) -> Any:
    return settle(x, w, trips)


def fixed_point(arguments: argparse.Namespace, runtime: str, **options: Any) -> Workload:
    import torch

    rows, width, trips = (8, 16, 400) if arguments.quick else (64, 256, arguments.trips)
    model = torch.nn.ModuleDict({"before": torch.nn.Linear(32, width), "after": torch.nn.Linear(width, 10)})
    model.w = torch.nn.Parameter(torch.randn(width, width) * 0.4 / width**0.5)
    if runtime == "pir":
        program = pir.jit(settle_in_numpy).program(np.zeros((rows, width), "f4"), model.w.detach().numpy(), trips)
        model["settle"] = call = pir.to_torch(program, **options)
    else:
        call = functools.partial(settle, xp=torch)

    def loss() -> Any:
        z, made = call(model["before"](torch.randn(rows, 32)), model.w, trips)
        assert made == trips
        return torch.nn.functional.cross_entropy(model["after"](z), torch.randint(10, (rows,)))

    return model, loss


WORKLOADS = {"minilm": minilm, "dropout": minilm, "fixed-point": fixed_point}


def child(arguments: argparse.Namespace) -> None:
    import torch

    torch.manual_seed(0)
    runtime, limit = arguments.child
    model, next_loss = WORKLOADS[arguments.models[0]](arguments, runtime, memory_limit=int(limit) or None)
    optimiser = torch.optim.AdamW(model.parameters(), 2e-5, fused=arguments.fused)

    def step() -> float:
        (loss := next_loss()).backward()
        optimiser.step()
        optimiser.zero_grad()
        return float(loss.detach())

    losses = [step() for _ in range(STEPS - 2)]
    for module in model.modules():
        if hasattr(module, "try_shrink_memory"):
            module.try_shrink_memory()  # what pir keeps from step to step must count
    held = meter.Meter()
    losses += [step(), step()]
    figures = {"losses": losses, "peak": held.heap_peak(), "resident": held.resident_peak()}
    meter.report(
        figures | {"seconds": None if arguments.memory_only else meter.fastest(step, 4 * (not arguments.quick))}
    )


def compare(arguments: argparse.Namespace, name: str) -> bool:
    """Prints one workload's table, and gives whether every row has eager PyTorch's losses."""
    rows: dict[str, dict[str, Any]] = {}

    def measure(label: str, runtime: str, limit: int = 0) -> None:
        command = [name, *(x for x in sys.argv[1:] if x not in WORKLOADS), "--child", runtime, limit]
        row = rows[label] = meter.fresh_process(__file__, command, arguments.threads, metered=True)
        errors = abs(np.divide(row["losses"], rows["PyTorch eager"]["losses"]) - 1)
        row["error"] = None if name == "dropout" else float(errors.max())

    measure("PyTorch eager", "eager")
    eager = rows["PyTorch eager"]
    if not arguments.no_compile and name != "fixed-point":  # it would leave a loop on a tensor to Python
        measure("torch.compile", "compile")
    measure("pir", "pir")
    limit = int(eager["peak"] * LIMITS[name])
    try:
        measure(f"pir, limit {limit / MIB:.1f} MiB", "pir", limit)
    except meter.MeasureError as error:
        if "cannot be met" not in str(error):
            raise
        print(f"\nThe next table has no row with a limit: {str(error).partition(': ')[2]}")
    table: list[list[Cell]] = [
        [label, row["peak"] / MIB, row["peak"] / eager["peak"], row["resident"] / MIB, row["seconds"]]
        + [ratio(eager["seconds"], row["seconds"]), None if row["error"] is None else f"{row['error']:.0e}"]
        for label, row in rows.items()
    ]
    what = {
        "minilm": f"MiniLM on {arguments.batch} sequences of {arguments.length} tokens",
        "dropout": f"MiniLM with its dropout, on {arguments.batch} sequences of {arguments.length} tokens",
        "fixed-point": f"A layer that iterates to a fixed point, {arguments.trips:,} trips",
    }[name]
    header = ["", "peak MiB", "/ eager", "resident MiB", "seconds", "eager / this", "loss error"]
    print_table(f"{name}, tiny" if arguments.quick else f"{what}, {arguments.threads} threads", header, table)
    return all(row["error"] is None or row["error"] < TOLERANCE for row in rows.values())


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("models", nargs="*", metavar="MODEL", help="minilm, dropout or fixed-point (default: all)")
    parser.add_argument("--batch", type=int, default=32, help="of MiniLM: an even number (default: 32)")
    parser.add_argument("--length", type=int, default=128, help="of MiniLM's sequences (default: 128)")
    parser.add_argument("--static", action="store_true", help="export MiniLM for these sizes alone")
    parser.add_argument("--trips", type=int, default=1000, help="of the fixed-point layer (default: 1,000)")
    parser.add_argument("--fused", action="store_true", help="AdamW(fused=True), in every row")
    parser.add_argument("--threads", type=int, default=len(meter.cores()), help="default: all cores")
    parser.add_argument("--no-compile", action="store_true", help="leave out torch.compile, which is slow to start")
    parser.add_argument("--memory-only", action="store_true", help="no times")
    parser.add_argument("--quick", action="store_true", help="tiny sizes and no download, only to see that it runs")
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if unknown := set(arguments.models) - WORKLOADS.keys():
        parser.error(f"unknown model: {', '.join(unknown)}")
    if arguments.child:
        child(arguments)
        return 0
    print(meter.machine())
    try:
        agree = [compare(arguments, name) for name in arguments.models or WORKLOADS]
    except meter.MeasureError as error:
        sys.exit(f"a step failed: {error}")
    if not all(agree):
        sys.exit("the losses differ")
    return 0


if __name__ == "__main__":
    sys.exit(main())
