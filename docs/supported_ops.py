"""Prints supported-ops.md from the importers' own tables: python docs/supported_ops.py > docs/supported-ops.md"""

from __future__ import annotations

import itertools
import textwrap
from collections.abc import Iterable

import onnx

from pir.formats import paddle, torch
from pir.formats.onnx.rules import MICROSOFT, RULES
from pir.formats.onnx.standard import DOMAINS, schema_with_body

OPSETS = {"": 29, "ai.onnx.preview": 1}


def names(ops: Iterable[str]) -> str:
    return ", ".join(f"`{op}`" for op in sorted(ops))


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120)


def family(op: str) -> str:
    return RULES[op].convert.__module__.rpartition("ops_")[2]


def page() -> str:
    schemas = [s for s in onnx.defs.get_all_schemas() if s.domain in DOMAINS and s.name not in RULES]
    by_body = {s.name for s in schemas if schema_with_body(s.domain, s.name, OPSETS)}
    standard = [op for op in RULES if onnx.defs.has(op)]
    runtime = [op.removeprefix(f"{MICROSOFT}:") for op in RULES if op not in standard]
    rows = [f"| {key} | {names(ops)} |" for key, ops in itertools.groupby(sorted(standard, key=family), family)]
    sections = [
        "# Supported ops",
        "This page is generated: `python docs/supported_ops.py > docs/supported-ops.md`.",
        "## ONNX",
        f"[Importing](importing.md) has the limits on dtypes and shapes. These {len(standard)} ops have a rule of their own:",
        "\n".join(["| Family | Ops |", "|---|---|", *rows]),
        paragraph(
            f"These are imported through their function bodies, which need the `onnx` package: {names(by_body)}."
        ),
        paragraph(f"These standard ops are refused: {names({s.name for s in schemas} - by_body)}."),
        paragraph(f"Of ONNX Runtime's own ops (`{MICROSOFT}`), these are imported: {names(runtime)}."),
        "## PyTorch",
        paragraph(
            "[PyTorch](pytorch.md) describes the importer. A name without a dot is ATen's. It stands for the op's "
            "in-place twin too, and that of a view for its `_copy` twin."
        ),
        "\n".join(
            ["| Family | Ops |", "|---|---|", *(f"| {k} | {names(v)} |" for k, v in torch.supported_ops().items())]
        ),
        "## Paddle",
        paragraph(f"[Paddle models](paddle.md) describes the importer. It has {names(paddle.supported_ops())}."),
    ]
    return "\n\n".join(sections)


if __name__ == "__main__":
    print(page())
