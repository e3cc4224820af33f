"""Rewrite patterns that are written with the builder."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from xdsl.ir import Operation
from xdsl.pattern_rewriter import PatternRewriter, PatternRewriteWalker, RewritePattern

from pir.dialects.base import LiteralOp, Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.constant import is_literal
from pir.dialects.control import ProgramOp, walk
from pir.dialects.internal import FusedOp
from pir.dialects.maps import maps_around
from pir.dialects.names import set_name
from pir.dialects.program import Module
from pir.dialects.types import type_of
from pir.errors import VerifyError


class _Recorder(Builder):
    """Lists the ops that it adds, so that the rewriter can be told, or they can be taken back."""

    def __init__(self, module: Module) -> None:
        super().__init__(module, simplify=True)
        self.added: list[Op] = []

    def insert(self, op: Op) -> list[Value]:
        self.added.append(op)
        return super().insert(op)

    def _hoisted(self, op: Any) -> Any:
        self.added.append(op)
        return super()._hoisted(op)


class BuilderPattern(RewritePattern):
    """Replaces an op by values that are built just before it, with its place. It leaves fused kernels as they are.

    It can read and add weights only if it is given the `module` that holds them.
    """

    def __init__(self, module: Module | None = None) -> None:
        self._builder = None if module is None else _Recorder(module)

    def matches(self, op: Op) -> bool:
        raise NotImplementedError

    def rewrite(self, b: Builder, op: Any) -> Sequence[Value] | None:
        """A value for each result of `op`, or None to leave it."""
        raise NotImplementedError

    def apply(self, program: ProgramOp) -> bool:
        """Tries the pattern once on each op, in order, and says whether anything changed."""
        matched = any(map(self.matches, walk(program.body)))  # most programs are spared the walker's bookkeeping
        return matched and PatternRewriteWalker(self, apply_recursively=False).rewrite_region(program.region)

    def match_and_rewrite(self, op: Operation, rewriter: PatternRewriter, /) -> None:
        if not isinstance(op, Op) or not self.matches(op) or isinstance(op.parent_op(), FusedOp):
            return
        if any(maps_around(op)):  # it sees none of the program's constants
            return
        if (b := self._builder or _builder_around(op)) is None:
            return
        b.added.clear()
        with b.ahead_of(op):
            if (values := self.rewrite(b, op)) is not None:
                values = [b.narrowed(x, type_of(result)) for x, result in zip(values, op.results, strict=True)]
        if values is None:
            for added in reversed(b.added):
                if added.parent is not None and added.parent.parent is not None:
                    added.parent.erase_op(added)
            return
        for added in b.added:
            if added.parent is not None:
                rewriter.handle_operation_insertion(added)
        names = [
            x.ssa.name_hint or (None if is_literal(x.ssa) else old.name_hint)
            for x, old in zip(values, op.results, strict=True)
        ]
        rewriter.replace(op, [], [x.ssa for x in values])
        for x, name in zip(values, names, strict=True):
            set_name(x.ssa, name)


def _builder_around(op: Op) -> _Recorder | None:
    outer: Operation | None = op
    while outer is not None and not isinstance(outer, ProgramOp):
        outer = outer.parent_op()
    return None if outer is None else _Recorder(Module(outer, {}))


class Simplify(BuilderPattern):
    """Folds small constants, and applies an op's `simplify`."""

    def matches(self, op: Op) -> bool:
        return bool(op.results) and not op.regions and not isinstance(op, LiteralOp)

    def rewrite(self, b: Builder, op: Op) -> Sequence[Value] | None:
        try:
            values = b.simplified(op)
        except VerifyError:
            return None  # the simpler form fails for certain, so leave the op to say why if it ever runs
        return values if values is not None and _users_accept(op, values) else None


def _users_accept(op: Op, values: Sequence[Value]) -> bool:
    """A known size can prove that its user fails. That is no error until a run gets there, so it must stay unknown."""
    for result, x in zip(op.results, values, strict=True):
        for use in list(result.uses):
            user = use.operation
            user.operands[use.index] = x.ssa
            try:
                if isinstance(user, Op):
                    user.check()
            except VerifyError:
                return False
            finally:
                user.operands[use.index] = result
    return True
