"""Vectors of conditions: as the bits of a word, and lane by lane."""

from __future__ import annotations

from collections.abc import Callable

from pir.dialects.types import I64
from pir.executor.compile.cpu.llvm.code import Tree, Val


def true_bits(mask: Val) -> Val:
    """A word with one bit for each lane of `mask`, of which there are 64 at most."""
    f = mask.f
    bits = f.raw(f"bitcast {mask} to i{mask.lanes}")
    return Val(f, bits, I64) if mask.lanes == 64 else f.emit(f"zext i{mask.lanes} {bits} to i64", I64)


def each_true(bits: Val, body: Callable[[Val, Tree], Tree], state: Tree) -> Tree:
    """`state = body(lane, state)` for each bit that is set, from the lowest up."""

    def step(current: tuple[Val, Tree]) -> tuple[Val, Tree]:
        rest, state = current
        return rest & (rest - 1), body(bits.f.call("llvm.cttz.i64", I64, rest, True), state)

    return bits.f.repeat((bits, state), lambda current: current[0] != 0, step)[1]


def seldom(condition: Val, then: Callable[[], Val], otherwise: Val) -> Val:
    """A branch that is known to be rare, so that the usual path keeps its values in registers."""
    f, before = condition.f, condition.f.label
    with f.when(condition, rare=True):
        x, last = then(), f.label
    return f.emit(f"phi {x.type} [{x.ref}, %{last}], [{otherwise.ref}, %{before}]", x.dtype, x.lanes)
