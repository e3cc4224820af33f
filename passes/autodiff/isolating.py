"""Makes a program of a block, so that it can be differentiated by itself, and a block of it again."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import cast

import numpy as np
from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.constant import ConstantOp
from pir.dialects.control import ProgramOp, ReturnOp, YieldOp, captures, terminator
from pir.dialects.modes import is_flag
from pir.dialects.program import Module
from pir.errors import Place
from pir.passes.autodiff.flow import substitute
from pir.passes.rewrite import erase


def close(block: Block) -> list[SSAValue]:
    """Gives the values from outside `block`, which are now its last arguments. Constants are copied in."""
    twins, closed = dict[SSAValue, SSAValue](), []
    for value in captures(block):
        if isinstance(value.owner, ConstantOp) or is_flag(value.owner):  # types, or which ops run, may follow from it
            block.insert_op_before(value.owner.clone(twins), cast(Op, block.first_op))
        else:
            twins[value] = block.insert_arg(value.type, len(block.args))
            closed.append(value)
    for op in ops_of(block):
        substitute(op, twins)
    return closed


def as_module(
    block: Block, weights: Mapping[str, np.ndarray], at: Place, dims: Sequence[tuple[str, ...]] = ()
) -> Module:
    """`block` belongs to no op, and captures nothing. Its inputs are named x0, x1, ..."""
    end, count = terminator(block), len(block.args)
    erase(end)
    block.add_op(ReturnOp.make(end.operands, {"names": _numbered("out", len(end.operands))}, end.place))
    settings = {"names": _numbered("x", count), "dims": tuple(dims) or ((),) * count}
    return Module(ProgramOp.make([], settings, at, [block]), weights)


def as_block(module: Module) -> Block:
    """Undoes `as_module`."""
    end = module.op.end
    erase(end)
    module.body.add_op(YieldOp.make(end.operands, at=end.place))
    return module.op.regions[0].detach_block(module.body)


def add_inputs(module: Module, like: Sequence[SSAValue]) -> list[SSAValue]:
    """More inputs, of the types of `like`, for a program that `as_module` made."""
    body = module.body
    added: list[SSAValue] = [body.insert_arg(value.type, len(body.args)) for value in like]
    module.op.names = _numbered("x", len(body.args))
    module.op.dims = (*module.op.dims, *[()] * len(added))
    return added


def set_results(module: Module, values: Sequence[SSAValue]) -> None:
    end = module.op.end
    erase(end)
    module.body.add_op(ReturnOp.make(values, {"names": _numbered("out", len(values))}, end.place))


def _numbered(stem: str, count: int) -> tuple[str, ...]:
    return tuple(f"{stem}{i}" for i in range(count))
