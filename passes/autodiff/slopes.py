"""Joins the paths by which a gradient goes through a formula of one variable, such as a GELU, into one slope.

    %g * %a * %b + %g * %c          becomes          %g * (%a * %b + %c)

The slope needs no gradient, so it is computed in one kernel and held as one tensor, where each factor was one.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import is_half
from pir.dialects.base import Op, ops_of
from pir.dialects.elementwise import AddOp, ElementwiseOp, MulOp
from pir.dialects.types import type_of
from pir.passes.rewrite import erase, replace


def join_slopes(block: Block, is_forward: Callable[[SSAValue], bool]) -> None:
    """`block` is a backward pass. A product of factors could overflow in a 16-bit float, so those are left alone."""
    fixed: set[SSAValue] = set()

    def is_fixed(value: SSAValue) -> bool:
        return value in fixed or is_forward(value)

    def peeled(value: SSAValue) -> tuple[SSAValue, list[Op]]:
        """A gradient, and the multiplications that make `value` of it and serve nothing else, from the last."""
        chain: list[Op] = []
        while isinstance(op := value.owner, MulOp) and op.parent is block and value.has_one_use():
            if sum(map(is_fixed, op.operands)) != 1:
                break
            chain.append(op)
            (value,) = (x for x in op.operands if not is_fixed(x))
        return value, chain

    def before(user: Op, cls: type[Op], x: SSAValue, y: SSAValue) -> SSAValue:
        block.insert_op_before(op := cls.make([x, y], at=user.place), user)
        fixed.update(op.results if is_fixed(x) and is_fixed(y) else ())
        return op.result

    for op in ops_of(block):
        if isinstance(op, ElementwiseOp) and all(map(is_fixed, op.operands)):
            fixed.add(op.result)
        elif isinstance(op, AddOp) and not is_half(type_of(op.result).dtype):
            (g, first), (other, second) = map(peeled, op.operands)
            if g is other and first and second:
                factors = (
                    [x for link in chain[::-1] for x in link.operands if is_fixed(x)] for chain in (first, second)
                )
                terms = [functools.reduce(functools.partial(before, op, MulOp), each) for each in factors]
                replace(op, [before(op, MulOp, g, before(op, AddOp, *terms))])
                for link in (*first, *second):
                    erase(link)
