"""One sweep in program order that narrows types, and replaces ops by simpler values. It leaves dead ops for `dce`."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from xdsl.ir import Block, Operation, SSAValue

from pir.dialects.array import ArrayCreateOp
from pir.dialects.base import LiteralOp, Op, ViewOp, ops_of
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.constant import constant_of, is_literal
from pir.dialects.control import FunctionOp, IfOp, TerminatorOp, WhileOp, terminator
from pir.dialects.program import Module
from pir.dialects.shape import ReshapeToOp
from pir.dialects.types import I64, TensorType, tensor_type, type_of
from pir.errors import VerifyError
from pir.passes.base import ProgramPass
from pir.passes.fold import Folder
from pir.passes.fold_norm import fold_norm
from pir.passes.infer import Narrower, narrow_loop
from pir.passes.measures import forward_dims
from pir.passes.rewrite import erase, forward, keep_results, move_before, replace

LOOP_ROUNDS = 3
"""How often a loop's body is swept at most. Another round follows only when a loop value has become a capture."""
NARROWING_DEPTH = 3
"""Loops nested deeper are narrowed along with the loops around them, and not again on their own."""


@dataclass(frozen=True)
class CanonicalizePass(ProgramPass):
    """Narrows types, simplifies ops, and removes control flow that is decided.

    With `fold`, the same sweep also does the work of the fold pass, so that each feeds the other.
    """

    name = "pir-canonicalize"
    fold: bool = False

    def run(self, module: Module) -> None:
        _Sweep(module, simplify=True, fold=self.fold).block(module.body)
        forward_dims(module)


class FoldPass(ProgramPass):
    """Computes what depends only on constants, and on weights that are not trainable."""

    name = "pir-fold"

    def run(self, module: Module) -> None:
        _Sweep(module, simplify=False, fold=True).block(module.body)


class FoldNormPass(ProgramPass):
    """Folds per-channel scales into the weights of a conv or a matmul, and the shifts into one bias."""

    name = "pir-fold-norm"

    def run(self, module: Module) -> None:
        fold_norm(module)


def _same(a: SSAValue, b: SSAValue) -> bool:
    if a is b:
        return True
    x, y = constant_of(a), constant_of(b)
    return x is not None and y is not None and a.type == b.type and x.tobytes() == y.tobytes()


def _can_stand_for(new: SSAValue, old: SSAValue) -> bool:
    """An array must keep its type, which says what shape joining it gives while it is empty."""
    return isinstance(type_of(old), TensorType) or new.type == old.type or isinstance(new.owner, ArrayCreateOp)


def _ops_between(first: Operation | None, last: Operation) -> list[Operation]:
    ops, op = [], last.prev_op
    while op is not first and op is not None:
        ops.append(op)
        op = op.prev_op
    return ops[::-1]


class _Sweep:
    def __init__(self, module: Module, simplify: bool, fold: bool) -> None:
        self.b = Builder(module, simplify=True)
        self.simplify, self.loop_depth = simplify, 0
        self.narrow_results = Narrower().narrow_results
        self.folder = Folder(self.b) if fold else None

    def block(self, block: Block) -> None:
        for op in ops_of(block):
            if isinstance(op, IfOp):
                self.branch(op)
            elif isinstance(op, WhileOp):
                self.loop(op)
            elif isinstance(op, FunctionOp):
                self.block(op.body)
            elif not isinstance(op, LiteralOp | TerminatorOp):
                self.plain(op)

    def plain(self, op: Op) -> None:
        try:
            self.narrow_results(op)
        except VerifyError as error:
            with self.b.ahead_of(op):
                replace(op, [self.failing(tensor_type(result), error.message).ssa for result in op.results])
            return
        operands = list(op.operands)
        literal = all(map(is_literal, operands))
        if not literal and not (self.simplify and type(op).simplify is not Op.simplify):
            return
        before = op.prev_op
        with self.b.ahead_of(op):
            values = self.folder.fold(op) if literal and self.folder else None
            if values is None and self.simplify:
                try:
                    values = self.b.simplified(op)
                except VerifyError:
                    return  # the simpler form fails for certain, so leave the op to say why if it ever runs
        if values is not None:
            added = _ops_between(before, op)
            replace(op, [x.ssa for x in values])
            if self.folder:
                self.folder.discard(operands)
                for new in added:  # such as the transpose of a weight
                    if isinstance(new, ViewOp) and all(map(is_literal, new.operands)):
                        self.plain(new)

    def failing(self, type_: TensorType, message: str) -> Value:
        """Stands for a result of an op that is now proved to fail. That is no error until a run gets there."""
        b = self.b
        element, size = (b.check(b.constant(0, dtype), False, message) for dtype in (type_.dtype, I64))
        if not type_.ranked:
            return b.emit(ReshapeToOp, element, b.arange(size))
        return b.broadcast_to(element, [size if n is None else n for n in type_.shape])

    def forward(self, op: Op, old: SSAValue, new: SSAValue) -> None:
        if not isinstance(type_of(old), TensorType) and new.type != old.type:
            with self.b.ahead_of(op):
                new = self.b.emit(ArrayCreateOp, type=old.type).ssa
        forward(old, new)

    def dissolve(self, op: Op, values: Sequence[SSAValue]) -> None:
        for old, new in zip(op.results, values, strict=True):
            self.forward(op, old, new)
        erase(op)

    def branch(self, op: IfOp) -> None:
        condition = constant_of(op.operands[0]) if self.simplify else None
        taken = None if condition is None else op.blocks[0 if condition.item() else 1]
        if taken is not None:
            self.block(taken)
            *members, end = ops_of(taken)
            if all(map(_can_stand_for, end.operands, op.results)):
                for member in members:
                    move_before(member, op)
                return self.dissolve(op, list(end.operands))
        for block in op.blocks:
            if block is not taken:
                self.block(block)
        self.narrow_results(op)
        if not self.simplify:
            return
        kept = []
        for result, a, b in zip(op.results, *(terminator(block).operands for block in op.blocks), strict=True):
            if _same(a, b) and _can_stand_for(a, result):
                self.forward(op, result, self.visible(op, a))
            else:
                kept.append(result.index)
        if len(kept) < len(op.results):
            keep_results(op, kept)

    def visible(self, op: Op, value: SSAValue) -> SSAValue:
        """`value`, or the same constant where all can see it."""
        if (array := constant_of(value)) is None:
            return value
        with self.b.located(op.place):
            return self.b.constant(array).ssa

    def loop(self, op: WhileOp) -> None:
        if self.simplify:
            condition = constant_of(op.operands[0])
            if condition is not None and not condition.item() and all(map(_can_stand_for, op.operands[1:], op.results)):
                return self.dissolve(op, op.operands[1:])
            self.capture_unchanging(op)
        for rounds_left in reversed(range(LOOP_ROUNDS)):
            if self.loop_depth < NARROWING_DEPTH:
                narrow_loop(op)
            self.loop_depth += 1
            self.block(op.body)
            self.loop_depth -= 1
            if not (self.simplify and rounds_left and self.capture_unchanging(op)):
                break
        self.narrow_results(op)

    def capture_unchanging(self, op: WhileOp) -> bool:
        """Replaces each loop value that is the same on every trip by its initial value."""
        kept = []
        rows = zip(op.results, op.body.args, op.operands[1:], terminator(op.body).operands[1:], strict=True)
        for result, argument, first, following in list(rows):
            if (following is argument or _same(following, first)) and _can_stand_for(first, result):
                self.forward(op, argument, first)
                self.forward(op, result, first)
            else:
                kept.append(result.index)
        if changed := len(kept) < len(op.results):
            keep_results(op, kept)
        return changed
