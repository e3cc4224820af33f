"""Decodes as little of an encoded weight as its readers need, where a program has spelled the decoding out.

    %w = pir.decode %blocks                     %w = pir.decode %blocks
    %t = pir.transpose %w                       %y = pir.gather %w, %ids
    %y = pir.matmul %x, %t
becomes
    %y = pir.encoded_matmul %x, %blocks {exact = true}
                                                %y = pir.encoded_rows %blocks, %ids
"""

from __future__ import annotations

from collections.abc import Sequence

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.encoded import EncodedValue
from pir.dialects.building.value import Value
from pir.dialects.encoded import DecodeOp
from pir.dialects.index import GatherOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.patterns import BuilderPattern
from pir.dialects.program import Module
from pir.dialects.shape import TransposeOp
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


def _decoding(op: object) -> DecodeOp | None:
    """`op`, or what it is the transposed matrix of."""
    if isinstance(op, TransposeOp) and op.perm == (1, 0):
        op = op.operands[0].owner
    return op if isinstance(op, DecodeOp) else None


def _encoded(x: Value) -> EncodedValue | None:
    if (op := _decoding(x.op)) is None:
        return None
    return EncodedValue(x.builder.wrap(op.operands)[0], op.row, exact=True, transposed=op is not x.op)


class ReadBlocks(BuilderPattern):
    def matches(self, op: Op) -> bool:
        if isinstance(op, MatMulOp):
            return all(tensor_type(x).ranked for x in op.operands) and any(_decoding(x.owner) for x in op.operands)
        return isinstance(op, GatherOp | IndexOp | SliceOp) and isinstance(op.operands[0].owner, DecodeOp)

    def rewrite(self, b: Builder, op: MatMulOp | GatherOp | IndexOp | SliceOp) -> Sequence[Value] | None:
        x, *rest = b.wrap(op.operands)
        left = _encoded(x)
        if isinstance(op, MatMulOp):
            right = _encoded(rest[0])
            if right is not None and right.transposed:
                return [right.after(x)]
            return [left.before(rest[0])] if left is not None and left.rank == 2 and not left.transposed else None
        assert left is not None
        if isinstance(op, SliceOp):
            last = max(op.axes, default=0)
        else:
            last = op.axis + len(rest) - 1
        if last == x.rank - 1:
            return None
        if isinstance(op, GatherOp) and x.rank == 2:
            return [left.rows(rest[0])]
        blocks = b.emit(type(op), left.blocks, *rest, **op.settings)
        return [b.emit(DecodeOp, blocks, encoding=left.encoding.name)]
