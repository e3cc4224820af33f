"""How much an instruction computes and moves. Like a shape rule, this runs on numbers and on registers."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from pir.dialects.base import Op, TensorOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import FusedOp, infer_ops
from pir.dialects.pool import PoolOp
from pir.dialects.reduce import ReduceOp
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.slicing import ConcatOp, PadOp
from pir.executor.compile.instructions import OpInstruction


class Work(NamedTuple):
    operations: Size = 0
    nbytes: Size = 0
    """Of the operands and the results, each once."""
    shapes: Sequence[Sequence[Size]] = ()
    """Of a product's first two operands, or else of the first result."""


def is_product(op: Op) -> bool:
    """Whether `op` declares its operations."""
    return isinstance(op, TensorOp) and type(op).operations is not TensorOp.operations


def is_counted(instruction: OpInstruction) -> bool:
    """Whether it goes through the whole of its operands, as a gather or an update in place does not."""
    whole = isinstance(instruction.op, FusedOp | ElementwiseOp | ReduceOp | PoolOp | PadOp | ConcatOp)
    return (whole or is_product(instruction.op)) and not instruction.grows


def work(s: Sizes, op: TensorOp, operands: Sequence[Any]) -> Work:
    """`operands` are those that `infer` gets."""
    if isinstance(op, FusedOp):
        specs: dict[SSAValue, Any] = dict(zip(op.body.args, operands, strict=True))
        infer_ops(s, op.members, specs)
        results = [specs[value] for value in op.outputs]
        products = [
            (item, specs[item.result], [*map(specs.get, item.operands[:count]), *item.static_operands()[count:]])
            for item in op.members
            if isinstance(item, TensorOp) and is_product(item) and (count := item.tensor_count)
        ]
    else:
        results = op.specs(s, operands)
        products = [(op, results[0], list(operands))] * is_product(op)
    shown = products[0][2][:2] if products else results[:1]
    return Work(
        sum(item.operations(out, *arguments) for item, out, arguments in products),
        sum(math.prod(x.shape) * x.dtype.itemsize for x in (*operands, *results) if isinstance(x, Spec)),
        [x.shape for x in shown if isinstance(x, Spec)],
    )
