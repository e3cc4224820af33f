"""What an op's `vjp` gives for each operand."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from pir.dialects.base import Op
    from pir.dialects.building.value import Value


class Tile(NamedTuple):
    """`values` at positions `start` to `stop` of `axis`."""

    axis: int
    start: int
    stop: int
    values: Value


class Part(NamedTuple):
    """A gradient that is zero outside a part of its value, and so can be added at the cost of that part."""

    add_to: Callable[[Value], Value]
    """From a whole gradient, to its sum with this one."""
    tile: Tile | None = None
    """The part, if it is a known stretch of one axis. Tiles that cover a value are joined, not added to zeros."""
    path: tuple[Op, ...] = ()
    """The ops that took the part, first to last, and in `values` its gradient. Autodiff fills these in."""
    values: Value | None = None


Gradients = Sequence["Value | Part | None"]
"""One for each operand, in order. None, or an early end, means zero."""
