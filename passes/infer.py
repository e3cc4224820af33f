"""Narrows the types of tensors in place, to what their ops can prove.

Arrays keep their types: joining an empty array takes its shape from the type, so a narrower one would change results.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.constant import ConstantOp
from pir.dialects.control import IfOp, WhileOp, terminator
from pir.dialects.types import SIZE, TensorType, Type, accepts, join, retype, type_of
from pir.errors import VerifyError

MOST_ROUNDS = 8
"""A loop whose types are still widening after so many rounds keeps the declared ones. This keeps the work linear."""


class Narrower:
    """Remembers what it has inferred, since a model has the same op on the same types many times over."""

    def __init__(self) -> None:
        self._known: dict[Hashable, Sequence[Type]] = {}

    def narrow_results(self, op: Op) -> None:
        """Raises `VerifyError` if the operands' types now prove that the op fails."""
        if op.regions:
            types = op.inferred_types()
        else:
            key = type(op), *op.settings.values(), *map(_facts, op.operands)
            types = self._known.get(key) or self._known.setdefault(key, op.inferred_types())
        for result, type_ in zip(op.results, types, strict=True):
            if _is_open(result):
                retype(result, type_)


def _facts(value: SSAValue) -> Hashable:
    """All that a shape rule can learn of an operand: its type, and its number if it is a constant size."""
    type_, owner = type_of(value), value.owner
    return type_, owner.data if isinstance(owner, ConstantOp) and type_ == SIZE else None


def narrow_loop(op: WhileOp) -> None:
    """Gives the loop values the narrowest types that hold on every trip, and the body's ops the types that follow."""
    if any(
        _is_open(value) and value.type != first.type for value, first in zip(op.body.args, op.operands[1:], strict=True)
    ):
        _Widening().loop(op)


def _is_open(value: SSAValue) -> bool:
    return isinstance(type_ := type_of(value), TensorType) and type_.size is None


class _Widening:
    """Starts each loop value at the type of its initial value, and widens it until the body yields nothing wider.

    An inner loop keeps its types from one round of the outer loop to the next, so nesting does not multiply the rounds.
    """

    def __init__(self) -> None:
        self.declared: dict[SSAValue, Type] = {}

    def assign(self, value: SSAValue, type_: Type | None) -> None:
        """Sets a type. None, or one that the declared type does not cover, stands for the declared type."""
        if value in self.declared or _is_open(value):
            declared = self.declared.pop(value, type_of(value))
            self.declared[retype(value, type_ if type_ is not None and accepts(declared, type_) else declared)] = (
                declared
            )

    def widen(self, body: Block, sources: Sequence[SSAValue]) -> bool:
        before = body.arg_types
        for value, type_ in zip(body.args, list(map(type_of, sources)), strict=True):
            self.assign(value, join(type_of(value), type_) if value in self.declared else type_)
        return before != body.arg_types

    def loop(self, op: WhileOp) -> None:
        self.widen(op.body, op.operands[1:])
        for _ in range(MOST_ROUNDS):
            self.block(op.body)
            if not self.widen(op.body, terminator(op.body).operands[1:]):
                return
        for argument in op.body.args:
            self.assign(argument, None)
        self.block(op.body)

    def block(self, block: Block) -> None:
        for op in ops_of(block):
            if isinstance(op, WhileOp):
                self.loop(op)
            elif isinstance(op, IfOp):
                for branch in op.blocks:
                    self.block(branch)
            if any(result in self.declared or _is_open(result) for result in op.results):
                try:
                    types: Sequence[Type | None] = op.inferred_types()
                except VerifyError:
                    types = [None] * len(op.results)  # on the first trip, perhaps, and in a branch that it skips
                for result, type_ in zip(op.results, types, strict=True):
                    self.assign(result, type_)
