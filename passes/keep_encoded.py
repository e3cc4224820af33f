"""Decodes as little of an encoded weight as its readers need, where a program has spelled the decoding out.

    %w = pir.decode %blocks                     %w = pir.decode %blocks
    %t = pir.transpose %w                       %y = pir.gather %w, %ids
    %y = pir.matmul %x, %t
becomes
    %y = pir.encoded_matmul %x, %blocks {exact = true}
                                                %y = pir.encoded_rows %blocks, %ids

It sees through the transposes and reshapes that keep the rows whole and in order, as those of `np.einsum` over heads do.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.encoded import EncodedValue
from pir.dialects.building.value import Value
from pir.dialects.encoded import DecodeOp
from pir.dialects.index import GatherOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.patterns import BuilderPattern
from pir.dialects.program import Module
from pir.dialects.shape import ReshapeOp, TransposeOp
from pir.dialects.slicing import IndexOp, SliceOp
from pir.dialects.types import tensor_type
from pir.passes.base import ProgramPass
from pir.passes.dce import DCEPass


class KeepEncodedPass(ProgramPass):
    """Lets products and lookups read an encoded weight in its blocks, and not its decoded copy."""

    name = "pir-keep-encoded"

    def run(self, module: Module) -> None:
        if ReadBlocks(module).apply(module.op):
            DCEPass()(module)


def _decoding(x: SSAValue) -> tuple[DecodeOp, int] | None:
    """The op that `x` is a view of, and the axis of `x` along which its rows lie. The rows are whole and in order."""
    op = x.owner
    if isinstance(op, DecodeOp):
        return op, len(tensor_type(x).shape) - 1
    if not isinstance(op, TransposeOp | ReshapeOp) or (found := _decoding(op.operands[0])) is None:
        return None
    decode, axis = found
    if isinstance(op, TransposeOp):
        others = [n for n in op.perm if n != axis]
        return (decode, op.perm.index(axis)) if others == sorted(others) else None
    old, new = tensor_type(op.operands[0]), tensor_type(x)
    if not (old.size and new.size and new.shape):
        return None
    if axis == len(old.shape) - 1 and new.shape[-1] == old.shape[-1]:
        return decode, len(new.shape) - 1
    return (decode, 0) if axis == 0 and new.shape[0] == old.shape[0] else None


def _encoded(x: Value) -> EncodedValue | None:
    """`x`, if its rows lie along its last axis or it is the transpose of such a matrix."""
    if (found := _decoding(x.ssa)) is None:
        return None
    op, axis = found
    if axis != x.rank - 1 and x.rank != 2:
        return None
    (blocks,) = x.builder.wrap(op.operands)
    lead = [size for n, size in enumerate(x.shape) if n != axis]
    if lead != list(blocks.shape[:-1]):
        blocks = blocks.reshape(*lead, blocks.shape[-1])
    return EncodedValue(blocks, op.row, exact=True, transposed=axis != x.rank - 1)


class ReadBlocks(BuilderPattern):
    def matches(self, op: Op) -> bool:
        if isinstance(op, MatMulOp):
            return all(tensor_type(x).ranked for x in op.operands) and any(map(_decoding, op.operands))
        return isinstance(op, GatherOp | IndexOp | SliceOp) and _decoding(op.operands[0]) is not None

    def rewrite(self, b: Builder, op: MatMulOp | GatherOp | IndexOp | SliceOp) -> Sequence[Value] | None:
        x, *rest = b.wrap(op.operands)
        left = _encoded(x)
        if isinstance(op, MatMulOp):
            right = _encoded(rest[0])
            if right is not None and right.transposed:
                return [right.after(x)]
            return [left.before(rest[0])] if left is not None and left.rank == 2 and not left.transposed else None
        axes = op.axes if isinstance(op, SliceOp) else range(op.axis, op.axis + len(rest))
        if left is None or (0 if left.transposed else x.rank - 1) in axes:
            return None
        settings = dict(op.settings)
        if left.transposed and axes:
            settings |= {"axes": (0,)} if isinstance(op, SliceOp) else {"axis": 0}
        if isinstance(op, GatherOp) and x.rank == 2:
            rows = left.rows(rest[0])
        else:
            rows = b.emit(DecodeOp, b.emit(type(op), left.blocks, *rest, **settings), encoding=left.encoding.name)
        return [rows.transpose(rows.rank - 1, *range(rows.rank - 1)) if left.transposed else rows]
