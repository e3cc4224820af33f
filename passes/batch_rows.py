"""Multiplies a loop's input rows by a fixed matrix several trips at a time.

    while (%i, ...) { %y = matmul (index %xs, %i), %w ... }

reads all of `%w` on every trip, for one row. The loop gets one more value, a small batch of products, and becomes

    while (%i, ..., %batch) { %batch = if (%i % n == 0) { matmul %xs[%i : %i + n], %w } else { %batch }
                              %y = index %batch, %i % n ... }

Hoisting the whole product out of the loop would be as fast, but its memory would grow with the trip count.
"""

from __future__ import annotations

from xdsl.ir import OpResult, SSAValue, SSAValues

from pir.dialects.base import ops_of, static_size
from pir.dialects.builder import Builder
from pir.dialects.control import WhileOp, block_of, terminator, walk
from pir.dialects.elementwise import AddOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module
from pir.dialects.shape import UnsqueezeOp
from pir.dialects.sizes import is_, known
from pir.dialects.slicing import IndexOp
from pir.dialects.types import TensorType, tensor_type
from pir.dtypes import kind_of
from pir.passes.base import ProgramPass
from pir.passes.rewrite import replace

BATCH_BYTES = 20 << 10
"""The most that the batches of one loop may hold."""
LEAST_TRIPS, MOST_TRIPS = 6, 24
LEAST_MATRIX_BYTES = 64 << 10
"""A smaller matrix stays in the fastest cache anyway."""


class BatchRowsPass(ProgramPass):
    """Multiplies a loop's input rows by a fixed matrix several trips at a time."""

    name = "pir-batch-rows"

    def run(self, module: Module) -> None:
        b = Builder(module, simplify=True)
        for loop in walk(module.body):
            if isinstance(loop, WhileOp):
                found = [
                    (op, row) for op in ops_of(loop.body) if isinstance(op, MatMulOp) and (row := _row_of(op, loop))
                ]
                per_trip = sum(tensor_type(op.result).nbytes or 0 for op, _ in found)
                if per_trip and (trips := min(MOST_TRIPS, BATCH_BYTES // per_trip)) >= LEAST_TRIPS:
                    for op, row in found:
                        _batch(b, loop, op, row, trips)


def _row_of(op: MatMulOp, loop: WhileOp) -> IndexOp | None:
    """The op that picks this trip's row, if `op` is a thin product of such a row and a large fixed matrix."""
    rows, matrix = op.operands
    result, weights = tensor_type(op.result), tensor_type(matrix)
    if result.size is None or len(result.shape) != 2 or (result.shape[0] or 0) > 2 or kind_of(result.dtype) != "f":
        return None
    if block_of(matrix) is loop.body or (weights.nbytes or 0) < LEAST_MATRIX_BYTES or op.can_fail():
        return None
    row = rows.owner.operands[0].owner if isinstance(rows.owner, UnsqueezeOp) else rows.owner
    if not isinstance(row, IndexOp) or row.axis or block_of(row.operands[0]) is loop.body:
        return None
    return row if _first_count(row.operands[1], loop) is not None else None


def _first_count(value: SSAValue, loop: WhileOp) -> int | None:
    """Where `value` starts, if it is a loop value that counts up by 1 from a constant that is not negative."""
    if value.owner is not loop.body:
        return None
    position = 1 + list[SSAValue](loop.body.args).index(value)
    first, step = static_size(loop.operands[position]), terminator(loop.body).operands[position].owner
    counts = isinstance(step, AddOp) and value in step.operands and any(is_(static_size(x), 1) for x in step.operands)
    return first if counts and known(first) and first >= 0 else None


def _batch(b: Builder, loop: WhileOp, op: MatMulOp, row: IndexOp, trips: int) -> None:
    """`row` stays, unused, so that a position out of range fails as it did."""
    product, left, end = tensor_type(op.result), tensor_type(op.operands[0]), terminator(loop.body)
    type_ = TensorType(product.dtype, [None, *product.shape])
    old, source, i, matrix = b.wrap(
        [loop.body.insert_arg(type_.attribute, len(loop.body.args)), *row.operands, op.operands[1]]
    )
    with b.ahead_of(loop):
        loop.operands = [*loop.operands, b.zeros([0, *product.shape], product.dtype).ssa]
    loop.results = SSAValues((*loop.results, OpResult(type_.attribute, loop, len(loop.results))))
    with b.ahead_of(op):
        position = (i - _first_count(i.ssa, loop)) % trips
        (batch,) = b.branch(
            position == 0, lambda: [source[i : i + trips].reshape(-1, *left.shape) @ matrix], lambda: [old]
        )
        replace(op, [batch[position].ssa])
    end.operands = [*end.operands, batch.ssa]
