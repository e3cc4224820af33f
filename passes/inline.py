"""Chooses which functions stay, and readies them for native code."""

from __future__ import annotations

from pir.dialects.calls import functions_in
from pir.dialects.constant import WeightOp
from pir.dialects.control import walk
from pir.dialects.linking import pass_captures, simplify_calls
from pir.dialects.program import Module
from pir.passes.base import ProgramPass
from pir.passes.rewrite import move_before


class InlinePass(ProgramPass):
    """Replaces the calls of a function that is small, or is called once, by its ops."""

    name = "pir-inline"

    def run(self, module: Module) -> None:
        simplify_calls(module.body)
        pass_trainable_weights(module)


def pass_trainable_weights(module: Module) -> None:
    """A function's code can hold the address of a weight only if that never changes. It is given the others."""
    for function in functions_in(module.body).values():
        for op in walk(function.body):
            if _is_trainable(op):
                move_before(op, function)
    pass_captures(module.body, lambda value: _is_trainable(value.owner))


def _is_trainable(op: object) -> bool:
    return isinstance(op, WeightOp) and op.trainable
