"""States an attention op as a `Problem`, and lets the run's sizes choose its kernel."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from pir.dialects.attention import AttentionOp
from pir.dialects.shape import DimOp, RefineOp, TransposeOp
from pir.executor.compile.cpu.emit.tensor import Operand, Order
from pir.executor.compile.cpu.kernels.attention import rows, tiles
from pir.executor.compile.cpu.kernels.attention.problem import Problem
from pir.executor.compile.cpu.kernels.loops import Stream
from pir.executor.compile.cpu.kernels.nests import stream_of
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.instructions import OpInstruction


def attention(e: ValueEmitter, op: AttentionOp, instruction: OpInstruction) -> Sequence[Operand]:
    f, out = e.f, e.output(instruction, 0, e.result_spec(op), _order(op))
    q, k, v = (e.tensor(value, cell) for cell, value in enumerate(op.operands[:3]))
    (batch, heads, queries, value_size), (_, groups, keys, size) = out.shape, k.shape
    scale = e.register(op.scale)
    if (has_work := e.product(out.shape) != 0) is False:
        return [out]
    with f.when(has_work):
        q_stream, k_stream, v_stream = (Stream(x.data, x.dtype, x.strides) for x in (q, k, v))
        result = Stream(out.data, out.dtype, (*out.strides[:3], 1))
        first, end = (stream_of(e, e.get(value), out.shape[:3]) for value in (op.first, op.end))
        mask = stream_of(e, e.tensor(op.mask, 3), (*out.shape[:3], keys)) if op.mask else None
        sizes = batch, groups, heads // f.max(groups, 1), queries, keys, size, value_size
        p = Problem(
            q_stream,
            k_stream,
            v_stream,
            result,
            first,
            end,
            mask,
            scale,
            *sizes,
            op.softcap,
            op.fill,
            op.cutoff,
            op.guard,
        )
        p = rows.queries_as_heads(p)
        f.branch(rows.suits(p), lambda: rows.launch(e, p), lambda: tiles.launch(e, p))
    return [out]


def _order(op: AttentionOp) -> Order | None:
    """The result is stored as its user transposes it, so that joining the heads copies nothing."""
    value: SSAValue = op.result
    while len(users := [use.operation for use in value.uses if not isinstance(use.operation, DimOp)]) == 1:
        if not isinstance(user := users[0], RefineOp):
            return user.perm if isinstance(user, TransposeOp) and user.perm[3] == 3 else None
        value = user.result
    return None
