"""The IR's limits, as they apply to a model before it is converted."""

from __future__ import annotations

from pir.dialects.verify import MAX_DEPTH, MAX_OPS
from pir.errors import LoadError


def check_nesting(depth: int) -> None:
    if depth > MAX_DEPTH:
        raise LoadError(f"subgraphs and function calls are nested more than {MAX_DEPTH} deep, which is the limit")


def check_nodes(count: int) -> None:
    if count > MAX_OPS:
        raise LoadError(f"the model expands to more than {MAX_OPS:,} nodes, which is the limit")
