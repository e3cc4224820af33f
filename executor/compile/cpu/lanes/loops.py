"""Finds the lane in the loop of a function that `pir.spread` calls: what one trip computes, apart from its writes."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import NamedTuple

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.building.graph import sweep
from pir.dialects.calls import calls_by_callee
from pir.dialects.control import FunctionOp, WhileOp, YieldOp, terminator, walk
from pir.dialects.index import ScatterOp
from pir.dialects.maps import NOWHERE, SpreadOp
from pir.dialects.slicing import SetSliceOp, WriteOp
from pir.dialects.types import SIZE, tensor_type
from pir.executor.compile.cpu.lanes import fitness


class Lane(NamedTuple):
    body: Block
    """It takes the loop's counter. It uses the values around the loop, and the loop values that never change."""
    outputs: list[int]
    """For each value that it yields, the loop value whose row that is."""
    rows: list[tuple[int | None, ...]]
    """And its shape."""


def spread_of(function: FunctionOp) -> SpreadOp | None:
    assert function.parent is not None
    return next((call for call in calls_by_callee(function.parent)[function.key] if isinstance(call, SpreadOp)), None)


def simd_obstacle(function: FunctionOp) -> str | None:
    """Why the trips do not run in the lanes of vectors, or None if they do."""
    with lane_of(function) as lane:
        return lane if isinstance(lane, str) else None


@contextmanager
def lane_of(function: FunctionOp) -> Iterator[Lane | str]:
    """Or the reason that there is none for SIMD. Its ops are copies, which last as long as the context."""
    body = Block(arg_types=[SIZE.attribute])
    try:
        yield _lane(function, body)
    finally:
        body.drop_all_references()


def _lane(function: FunctionOp, body: Block) -> Lane | str:
    call, loops = spread_of(function), [op for op in ops_of(function.body) if isinstance(op, WhileOp)]
    if call is None or len(loops) != 1 or len(loops[0].results) != 1 + len(call.axes):
        return "it is no plain loop"
    if any(axis not in (0, NOWHERE) for axis in call.axes):
        return "it has a reduction, or writes along a later axis"
    (loop,) = loops
    if not any(isinstance(op, WhileOp) for op in walk(loop.body)):
        return "a trip has no loop, so vectorising is left to LLVM"
    (counter, *carried), (_, _, *yielded) = loop.body.args, terminator(loop.body).operands
    outputs = [k for k, axis in enumerate(call.axes) if axis != NOWHERE]
    writes = [_row_write(carried[k], yielded[k], counter) for k in outputs]
    if None in writes:
        return "a trip does more with an array than fill one row of it"
    twins: dict[SSAValue, SSAValue] = {counter: body.args[0]}
    body.add_ops([op.clone(twins) for op in ops_of(loop.body)[:-1] if op not in writes])
    rows = [write.operands[1] for write in writes if write is not None]
    checks = [x for k, x in enumerate(yielded) if k not in outputs]
    body.add_op(end := YieldOp.make([twins.get(x, x) for x in (*rows, *checks)]))
    sweep(body)
    if (obstacle := fitness.obstacle(body)) is not None:
        return obstacle
    end.operands = end.operands[: len(rows)]
    return Lane(body, [1 + k for k in outputs], [tuple(tensor_type(x).shape) for x in rows])


def _row_write(before: SSAValue, after: SSAValue, counter: SSAValue) -> Op | None:
    op = after.owner
    if not (isinstance(op, WriteOp) and op.operands[0] is before and before.has_one_use() and after.has_one_use()):
        return None
    if isinstance(op, ScatterOp):
        is_row = op.axis == 0 and op.mode == "set"
    else:
        is_row = isinstance(op, SetSliceOp) and op.axes == op.indexed == (0,)
    has_its_rank = len(tensor_type(op.operands[1]).shape) == len(tensor_type(before).shape) - 1
    return op if is_row and has_its_rank and list(op.operands[2:]) == [counter] else None
