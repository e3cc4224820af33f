"""What each id of an export stands for, at the op that is being converted.

An op whose name ends in an underscore changes an operand, and later ops read the change through the old id, even
across the border of a region. So each id stands for a variable, and the result of such an op is the same variable as
its operand.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.types import ArrayType
from pir.errors import LoadError
from pir.formats.paddle.document import PARAMETER, Document, Op, walk

Item = Any
"""A tensor of any rank, a tensor array or a vector, as it is."""

_CHANGED_OPERAND: dict[str, int | None] = {
    "assign_out_": 1,
    "array_pop": 0,
    "where_": 1,
    # These change only statistics or a dropout state, which no later op of an inference program reads.
    "batch_norm_": None,
    "sync_batch_norm_": None,
    "rnn_": None,
    # The result is a tensor of its own, on the operand's storage.
    "share_data_": None,
}


def changed_by(op: Op) -> int:
    """The id of the operand that `op` changes, or 0. Its first result is that operand's new value."""
    index = _CHANGED_OPERAND.get(op.name, 0 if op.name.endswith("_") else None)
    return op.operands[index] if index is not None and index < len(op.operands) else 0


class Variables:
    def __init__(self, b: Builder, document: Document) -> None:
        self.b, self.types = b, document.types
        self.used: set[int] = set()
        self._makers: dict[int, Op] = {}
        self._aliases: dict[int, int] = {}
        self._values: dict[int, Item] = {}
        for op in walk(document.body):
            self.used.update(filter(None, op.operands))
            self._makers.update(dict.fromkeys(filter(None, op.results), op))
            if (changed := changed_by(op)) and op.results and op.results[0]:
                self._aliases[op.results[0]] = self._variable(changed)

    def _variable(self, number: int) -> int:
        return self._aliases.get(number, number)

    def made_by(self, number: int) -> str:
        op = self._makers.get(self._variable(number))
        return op.name if op else ""

    def read(self, number: int) -> Item:
        if (value := self._values.get(self._variable(number))) is not None:
            return value
        if (op := self._makers.get(number)) is None:
            raise LoadError("an operand is missing")
        if op.name == PARAMETER:
            raise LoadError(f"it reads {op.place.node!r}, a weight that Paddle does not save")
        raise LoadError(f"it reads result {op.results.index(number)} of {op.place.node!r}, which is not supported")

    def ranked(self, number: int) -> Item:
        """A tensor whose rank depends on the path taken gets the declared one, which the run checks."""
        x, declared = self.read(number), self.types.get(number)
        if isinstance(x, list) or isinstance(x.type, ArrayType) or x.ranked or declared is None:
            return x
        if all(size == 1 for size in declared.shape):  # Paddle lets a counter be of shape [] here and [1] there
            return x.reshape(declared.shape)
        return self.b.refine(x, [None] * len(declared.shape))

    def carried(self, number: int) -> Value:
        """A value that enters or leaves a region.

        Where a variable is not yet assigned, Paddle passes a scalar `full` that is declared with the variable's
        type. It gets the declared rank here, so that the variable has one rank throughout.
        """
        x, declared = self.read(number), self.types.get(number)
        if isinstance(x, list):
            raise LoadError("a vector cannot pass through control flow")
        if declared and declared.shape and self.made_by(number) == "full" and x.ranked and not x.rank:
            return self.b.broadcast_to(x, [1 if size is None else size for size in declared.shape])
        return x

    def bind(self, numbers: Sequence[int], values: Sequence[Item]) -> None:
        self._values.update({self._variable(n): x for n, x in zip(numbers, values, strict=False) if n})

    def changed_inside(self, op: Op) -> list[int]:
        """The outer variables that the regions of `op` change."""
        ops = [op, *(inner for block in op.blocks for inner in walk(block))]
        own = {n for each in ops for n in each.results}
        own |= {n for each in ops for block in each.blocks for n in block.arguments}
        changed = dict.fromkeys(self._variable(changed_by(each)) for each in ops)
        return [number for number in changed if number and number not in own]
