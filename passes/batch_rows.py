"""Multiplies a loop's input rows by a fixed matrix several trips at a time.

    while (%i, ...) { %y = matmul (index %xs, %i), %w ... }

reads all of `%w` on every trip, for one row. The loop gets one more value, a small batch of products, and becomes

    while (%i, ..., %batch) { %batch = if (%i % n == 0) { matmul %xs[%i : %i + n], %w } else { %batch }
                              %y = index %batch, %i % n ... }

Hoisting the whole product out of the loop would be as fast, but its memory would grow with the trip count. This serves
recurrent cells that are written as loops. Importers project a recurrent layer's whole input themselves.
"""

from __future__ import annotations

import math

from xdsl.ir import OpResult, SSAValue, SSAValues

from pir.base.dtypes import kind_of
from pir.dialects.base import LiteralOp, ViewOp, ops_of, static_size
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import WhileOp, block_of, terminator, walk
from pir.dialects.elementwise import AddOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module
from pir.dialects.shape import UnsqueezeOp
from pir.dialects.sizes import is_, known
from pir.dialects.slicing import IndexOp
from pir.dialects.types import TensorType, tensor_type
from pir.passes.base import ProgramPass
from pir.passes.rewrite import replace

LEAST_BYTES, MATRIX_SHARE = 20 << 10, 16
"""The batches of one loop may hold this much, or this part of the size of their matrices."""
LEAST_TRIPS, MOST_TRIPS = 4, 24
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
                matrices = sum(tensor_type(op.operands[1]).nbytes or 0 for op, _ in found)
                for op, row in found:
                    own = tensor_type(op.operands[1]).nbytes or 0
                    _batch(b, loop, op, row, max(LEAST_BYTES, matrices // MATRIX_SHARE) * own // matrices)


def _row_of(op: MatMulOp, loop: WhileOp) -> IndexOp | None:
    """The op that picks this trip's rows, if `op` is a product of such rows and a large fixed matrix."""
    rows, matrix = op.operands
    weights = tensor_type(matrix)
    if (weights.nbytes or 0) < LEAST_MATRIX_BYTES or len(weights.shape) != 2 or kind_of(weights.dtype) != "f":
        return None
    row = rows.owner.operands[0].owner if isinstance(rows.owner, UnsqueezeOp) else rows.owner
    if not isinstance(row, IndexOp) or op.can_fail() or not all(_is_fixed(x, loop) for x in (matrix, row.operands[0])):
        return None
    return row if _first_count(row.operands[1], loop) is not None else None


def _is_fixed(value: SSAValue, loop: WhileOp) -> bool:
    """Whether it is the same in every trip. A view costs nothing, so it may have stayed in the loop."""
    if block_of(value) is not loop.body:
        return True
    return isinstance(value.owner, ViewOp | LiteralOp) and all(_is_fixed(x, loop) for x in value.owner.operands)


def _first_count(value: SSAValue, loop: WhileOp) -> int | None:
    """Where `value` starts, if it is a loop value that counts up by 1 from a constant that is not negative."""
    if value.owner is not loop.body:
        return None
    position = 1 + list[SSAValue](loop.body.args).index(value)
    first, step = static_size(loop.operands[position]), terminator(loop.body).operands[position].owner
    counts = isinstance(step, AddOp) and value in step.operands and any(is_(static_size(x), 1) for x in step.operands)
    return first if counts and known(first) and first >= 0 else None


def _batch(b: Builder, loop: WhileOp, op: MatMulOp, row: IndexOp, room: int) -> None:
    """The batch may hold `room` bytes. `row` stays, unused, so that a position out of range fails as it did."""
    product, end = tensor_type(op.result), terminator(loop.body)
    least = math.prod(size or 1 for size in product.shape) * product.dtype.itemsize
    if room // least < LEAST_TRIPS:
        return
    type_ = TensorType(product.dtype, [None, *product.shape])
    old, source, i, matrix = b.wrap(
        [loop.body.insert_arg(type_.attribute, len(loop.body.args)), *row.operands, op.operands[1]]
    )
    with b.ahead_of(loop):
        empty = b.zeros([0, *(size or 0 for size in product.shape)], product.dtype)
        loop.operands = [*loop.operands, empty.ssa]
    loop.results = SSAValues((*loop.results, OpResult(type_.attribute, loop, len(loop.results))))

    def renewed() -> list[Value]:
        rows = b.slice(source, {row.axis: slice(i, i + trips)})
        rows = rows.transpose(row.axis, *(axis for axis in range(rows.rank) if axis != row.axis))
        widening = op.operands[0].owner
        return [
            (b.unsqueeze(rows, [1 + x for x in widening.axes]) if isinstance(widening, UnsqueezeOp) else rows) @ matrix
        ]

    with b.ahead_of(op):
        free = [axis for axis, size in enumerate(source.shape) if size is None and axis != row.axis]
        trips = b.clip(room // least // b.maximum(b.count(source, free), 1), 1, MOST_TRIPS)
        position = (i - _first_count(i.ssa, loop)) % trips
        (batch,) = b.branch(position == 0, renewed, lambda: [old])
        result = batch[position]
        if free:  # with many rows a batch is one trip's, and may be large, so it goes as soon as that is used
            (batch,) = b.branch(position + 1 < trips, lambda: [batch], lambda: [empty])
        replace(op, [result.ssa])
    end.operands = [*end.operands, batch.ssa]
