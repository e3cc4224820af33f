"""Walks an export's ops, and turns its changing variables into SSA values.

An If or While also carries every outer variable that its regions change.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pir.dialects.building.graph import set_hint
from pir.dialects.building.value import Value
from pir.dialects.types import ArrayType, TensorType, Type, join
from pir.errors import LoadError
from pir.formats.paddle.document import PARAMETER, YIELD, Block, Op, walk
from pir.formats.paddle.draft import Draft
from pir.formats.paddle.rules import Node, rule_for
from pir.formats.paddle.variables import changed_by

CONTROL = ("if", "while", YIELD)


def _draws(block: Block) -> bool:
    return any((rule := rule_for(op.name)) and rule.draws for op in walk(block))


class Importer:
    def __init__(self, draft: Draft) -> None:
        self.draft, self.b, self.variables, self.types = draft, draft.b, draft.variables, draft.document.types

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
        if self.variables.made_by(changed) == PARAMETER:
            raise LoadError("it changes a weight or a buffer, but pir keeps no state between runs: make that an input")
        try:
            results = rule.apply(Node(self.draft, op))
        except (ValueError, LookupError, ArithmeticError) as error:  # lists of the wrong length, a divisor of 0
            raise LoadError(f"its operands and attributes do not fit together ({error})") from None
        self.variables.bind([changed], results)
        self.variables.bind(op.results, results)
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
        return [self.variables.carried(number) for number in end.operands]

    def _condition(self, x: Value) -> Value:
        return (x if x.ranked and x.size == 1 else x.reshape(())).astype(bool)

    def _if(self, op: Op) -> None:
        if len(op.operands) != 1 or len(op.blocks) != 2:
            raise LoadError("it needs one condition and two regions")
        changed = self.variables.changed_inside(op)
        before = [self.variables.read(number) for number in changed]

        def branch(block: Block) -> list[Value]:
            self.variables.bind(changed, before)
            return [*self._region(block, len(op.results)), *map(self.variables.carried, changed)]

        condition = self._condition(self.variables.carried(op.operands[0]))
        results = self.b.branch(condition, lambda: branch(op.blocks[0]), lambda: branch(op.blocks[1]))
        self.variables.bind([*op.results, *changed], results)

    def _while(self, op: Op) -> None:
        if len(op.blocks) != 1 or not len(op.operands) - 1 == len(op.results) == len(op.blocks[0].arguments):
            raise LoadError("it needs a condition, one region, and an initial value and a result for each argument")
        block, changed = op.blocks[0], self.variables.changed_inside(op)
        condition, *initial = map(self.variables.carried, [*op.operands, *changed])
        inside = [*block.arguments, *changed]
        for i, number in enumerate(block.ops[-1].operands[1 : len(op.operands)] if block.ops else ()):
            # A counter that starts as a scalar and is yielded as [1] is of shape [1] throughout.
            if number in self.types and self.types[number].shape == (1,) and initial[i].ranked and not initial[i].rank:
                initial[i] = initial[i][None]

        types = [self._widened(x.type, number) for x, number in zip(initial, inside, strict=True)]
        counter = [self.b.constant(0)] if _draws(block) else []  # so that each trip draws its own numbers

        def body(*values: Value) -> list[Value]:
            self.variables.bind(inside, values)
            trip = values[len(inside) :]
            with self.draft.in_trip(trip):
                again, *following = self._region(block, 1 + len(op.results))
            return [self._condition(again), *following, *map(self.variables.carried, changed), *(i + 1 for i in trip)]

        results = self.b.loop(self._condition(condition), initial + counter, body, types + [i.type for i in counter])
        self.variables.bind([*op.results, *changed], results)

    def _widened(self, type_: Any, number: int) -> Type:
        """Sizes that Paddle saw change are dynamic from the start: the body may not be valid for the first ones alone."""
        declared, tensor = self.types.get(number), type_.element if isinstance(type_, ArrayType) else type_
        if declared is None or declared.is_array or not tensor.ranked or len(declared.shape) != len(tensor.shape):
            return type_
        return join(type_, TensorType(type_.dtype, declared.shape)) or type_
