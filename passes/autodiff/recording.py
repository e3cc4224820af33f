"""How a value of each trip gets from a loop to the backward loop that undoes it."""

from __future__ import annotations

import math
from typing import cast

from xdsl.ir import Block, SSAValue

from pir.dialects.array import ArrayPopOp, ArrayReadOp
from pir.dialects.base import Op, ops_of
from pir.dialects.building.value import Value
from pir.dialects.control import WhileOp
from pir.dialects.types import TensorType, type_of
from pir.passes.autodiff import tapes
from pir.passes.autodiff.backward import Counting
from pir.passes.autodiff.flow import advance, carry


class Recorder:
    """Each method gives a value of the body of `backward`, whose first loop value counts the trips that are left.

    With `packs`, a full tape is joined into one tensor, which a loop further out can keep as it would any other.
    """

    def __init__(self, b: Counting, loop: WhileOp, backward: WhileOp, packs: bool) -> None:
        self.b, self.loop, self.backward, self.packs = b, loop, backward, packs
        self.first = ops_of(backward.body)[0]

    def _trip(self) -> Value:
        return self.b.of(self.backward.body.args[0]) - 1

    def counter(self, initial: SSAValue, step: int) -> Value:
        """A loop value to which each trip adds `step`."""
        start = self.b.of(initial)
        with self.b.ahead_of(self.first):
            return start + (self._trip() * step).astype(start.dtype) if step else start

    def taped(self, value: SSAValue) -> Value:
        type_ = type_of(value)
        is_shared = isinstance(
            value.owner, ArrayReadOp | ArrayPopOp
        )  # a tape holds it at no cost, but to pack copies it
        if self.packs and isinstance(type_, TensorType) and type_.ranked and not is_shared:
            return self._joined(value, type_) if type_.size is None else self._stacked(value)
        full = self._pushed(value)
        with self.b.ahead_of(self.first):
            rest, x = tapes.pop(self.b, carry(self.backward, full))
            advance(self.backward, rest)
        return x

    def _pushed(self, value: SSAValue) -> list[Value]:
        b = self.b
        with b.ahead_of(self.loop):
            empty = tapes.empty_tape(b, type_of(value))
        with b.ahead_of(self._after(value)):
            return advance(self.loop, tapes.push(b, carry(self.loop, empty), b.of(value)))

    def _after(self, value: SSAValue) -> Op:
        """The first op of the loop's body that can read `value`."""
        owner = value.owner
        if isinstance(owner, Block) or owner.parent is not self.loop.body:
            return cast(Op, self.loop.body.first_op)
        return cast(Op, owner.next_op)

    def _stacked(self, value: SSAValue) -> Value:
        b, (full,) = self.b, self._pushed(value)
        with b.ahead_of(cast(Op, self.loop.next_op)):
            stack = b.array_stack(full)
        with b.ahead_of(self.first):
            return stack[self._trip()]

    def _joined(self, value: SSAValue, type_: TensorType) -> Value:
        """Values of any sizes lie end to end, and their sizes have tapes of their own."""
        b, x = self.b, self.b.of(value)
        with b.ahead_of(self._after(value)):
            flat, sizes = x if x.rank == 1 else x.reshape(-1), b.dims(x)
        sizes = [self._stacked(size.ssa) if isinstance(size, Value) else size for size in sizes]
        (full,) = self._pushed(flat.ssa)
        with b.ahead_of(cast(Op, self.loop.next_op)):
            joined = b.array_concat(full)
            total = b.dim(joined, 0)
        with b.ahead_of(self.first):
            (stop,) = carry(self.backward, [total])
            start = stop - math.prod(sizes)
            advance(self.backward, [start])
            return b.narrowed(b.slice(joined, {0: slice(start, stop)}).reshape(sizes), type_)
