"""Walks an export's ops, and turns its changing variables into SSA values.

An op whose name ends in an underscore changes an operand, and later ops read the change through the old id, even
across the border of a region. So each id stands for a variable, the result of such an op is the same variable as its
operand, and an If or While also carries every outer variable that its regions change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from pir.dialects.builder import Builder
from pir.dialects.graph import set_hint
from pir.dialects.types import ArrayType, TensorType, Type, join
from pir.dialects.value import Value
from pir.errors import LoadError
from pir.formats.paddle.document import PARAMETER, YIELD, Block, Document, Op, walk
from pir.formats.paddle.rules import Item, Node, rule_for

CONTROL = ("if", "while", YIELD)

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


class Importer:
    def __init__(self, document: Document, weights: dict[str, np.ndarray]) -> None:
        self.b = Builder(simplify=True)
        self.types, self.vector_lengths, self.weights = document.types, document.vector_lengths, weights
        self.outputs: list[tuple[int, str, int]] = []
        """Each output's column, name and id."""
        self.used: set[int] = set()
        self._makers: dict[int, Op] = {}
        self._aliases: dict[int, int] = {}
        self._values: dict[int, Item] = {}
        for op in walk(document.body):
            self.used.update(filter(None, op.operands))
            self._makers.update(dict.fromkeys(filter(None, op.results), op))
            if (changed := changed_by(op)) and op.results and op.results[0]:
                self._aliases[op.results[0]] = self._variable(changed)

    # Variables

    def _variable(self, number: int) -> int:
        return self._aliases.get(number, number)

    def _made_by(self, number: int) -> str:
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

    def _carried(self, number: int) -> Value:
        """A value that enters or leaves a region.

        Where a variable is not yet assigned, Paddle passes a scalar `full` that is declared with the variable's
        type. It gets the declared rank here, so that the variable has one rank throughout.
        """
        x, declared = self.read(number), self.types.get(number)
        if isinstance(x, list):
            raise LoadError("a vector cannot pass through control flow")
        if declared and declared.shape and self._made_by(number) == "full" and x.ranked and not x.rank:
            return self.b.broadcast_to(x, [1 if size is None else size for size in declared.shape])
        return x

    def _bind(self, numbers: Sequence[int], values: Sequence[Item]) -> None:
        self._values.update({self._variable(n): x for n, x in zip(numbers, values, strict=False) if n})

    def _changed_inside(self, op: Op) -> list[int]:
        """The outer variables that the regions of `op` change."""
        ops = [op, *(inner for block in op.blocks for inner in walk(block))]
        own = {n for each in ops for n in each.results}
        own |= {n for each in ops for block in each.blocks for n in block.arguments}
        changed = dict.fromkeys(self._variable(changed_by(each)) for each in ops)
        return [number for number in changed if number and number not in own]

    # Ops

    def convert(self, ops: Sequence[Op]) -> None:
        for op in ops:
            with self.b.located(op.place):
                if op.name == "if":
                    self._if(op)
                elif op.name == "while":
                    self._while(op)
                else:
                    self._plain(op)

    def _plain(self, op: Op) -> None:
        if (rule := rule_for(op.name)) is None or op.blocks:
            raise LoadError("it cannot stand here, or has regions that it does not take")
        changed = changed_by(op)
        if self._made_by(changed) == PARAMETER:
            raise LoadError("it changes a weight or a buffer, but pir keeps no state between runs: make that an input")
        try:
            results = rule.apply(Node(self, op))
        except (ValueError, LookupError, ArithmeticError) as error:  # lists of the wrong length, a divisor of 0
            raise LoadError(f"its operands and attributes do not fit together ({error})") from None
        self._bind([changed], results)
        self._bind(op.results, results)
        if results and isinstance(x := results[0], Value) and x.op and x.op.place is op.place and x.const is None:
            set_hint(x.ssa, op.place.node)

    def _region(self, block: Block, count: int) -> list[Value]:
        if not block.ops or (end := block.ops[-1]).name != YIELD:
            if count:
                raise LoadError(f"a region must end in {YIELD}")
            self.convert(block.ops)
            return []
        self.convert(block.ops[:-1])
        if len(end.operands) != count:
            raise LoadError(f"a region yields {len(end.operands)} values, but must yield {count}")
        return [self._carried(number) for number in end.operands]

    def _condition(self, x: Value) -> Value:
        return (x if x.ranked and x.size == 1 else x.reshape(())).astype(bool)

    def _if(self, op: Op) -> None:
        if len(op.operands) != 1 or len(op.blocks) != 2:
            raise LoadError("it needs one condition and two regions")
        changed = self._changed_inside(op)
        before = [self.read(number) for number in changed]

        def branch(block: Block) -> list[Value]:
            self._bind(changed, before)
            return [*self._region(block, len(op.results)), *map(self._carried, changed)]

        condition = self._condition(self._carried(op.operands[0]))
        results = self.b.branch(condition, lambda: branch(op.blocks[0]), lambda: branch(op.blocks[1]))
        self._bind([*op.results, *changed], results)

    def _while(self, op: Op) -> None:
        if len(op.blocks) != 1 or not len(op.operands) - 1 == len(op.results) == len(op.blocks[0].arguments):
            raise LoadError("it needs a condition, one region, and an initial value and a result for each argument")
        block, changed = op.blocks[0], self._changed_inside(op)
        condition, *initial = map(self._carried, [*op.operands, *changed])
        inside = [*block.arguments, *changed]
        for i, number in enumerate(block.ops[-1].operands[1 : len(op.operands)] if block.ops else ()):
            # A counter that starts as a scalar and is yielded as [1] is of shape [1] throughout.
            if number in self.types and self.types[number].shape == (1,) and initial[i].ranked and not initial[i].rank:
                initial[i] = initial[i][None]

        def body(*values: Value) -> list[Value]:
            self._bind(inside, values)
            again, *following = self._region(block, 1 + len(op.results))
            return [self._condition(again), *following, *map(self._carried, changed)]

        types = [self._widened(x.type, number) for x, number in zip(initial, inside, strict=True)]
        self._bind([*op.results, *changed], self.b.loop(self._condition(condition), initial, body, types))

    def _widened(self, type_: Any, number: int) -> Type:
        """Sizes that Paddle saw change are dynamic from the start: the body may not be valid for the first ones alone."""
        declared, tensor = self.types.get(number), type_.element if isinstance(type_, ArrayType) else type_
        if declared is None or declared.is_array or not tensor.ranked or len(declared.shape) != len(tensor.shape):
            return type_
        return join(type_, TensorType(type_.dtype, declared.shape)) or type_
