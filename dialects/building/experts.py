"""Mixtures of experts: each row goes through the one expert that it has chosen, and no other expert is read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import I64

Expert = Callable[[Value, Value], Value]
"""Takes some rows and the number of an expert, and gives a row for each."""


def in_runs(b: Builder, rows: Value, ends: Value, numbers: Value, expert: Expert, out: Value) -> Value:
    """`out`, with the results for runs of neighbouring rows. Run `i` stops at `ends[i]`, and goes to `numbers[i]`."""
    count = b.dim(ends, 0)

    def run(i: Value, start: Value, filled: Value) -> list[Value]:
        end = ends[i]
        filled = b.set_slice(filled, {0: slice(start, end)}, expert(rows[start:end], numbers[i]))
        return [i + 1 < count, i + 1, end, filled]

    return b.loop(count > 0, [b.constant(0), b.constant(0), out], run)[2]


def routed(b: Builder, rows: Value, choices: Value, expert: Expert, width: Any, sources: Value | None = None) -> Value:
    """For each of `choices`, what that expert makes of its row: `width` numbers. An expert gets all its rows at once.

    `sources` says which row each choice is for, if not the one at its own position.
    """
    order, count = choices.argsort(), b.dim(choices, 0)
    numbers, positions = b.gather(choices, [order]).astype(I64), b.arange(count)
    following = b.gather(numbers, [b.minimum(positions + 1, count - 1)])
    (lasts,) = b.nonzero((numbers != following) | (positions == count - 1))
    in_order = b.gather(rows, [order if sources is None else b.gather(sources, [order])])
    out = b.zeros([count, *b.dims(rows)[1:-1], width], rows.dtype)
    out = in_runs(b, in_order, lasts + 1, b.gather(numbers, [lasts]), expert, out)
    return b.gather(out, [b.scatter(b.zeros_like(order), [order], positions)])
