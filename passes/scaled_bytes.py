"""Keeps a weight in bytes where the program decodes it for a product or a lookup, as weight-only int8 layers do.

    %w = pir.mul (pir.cast %codes {to = f32}), %scales
    %y = pir.matmul %x, %w
becomes
    %y = pir.mul (pir.matmul %x, (pir.cast %codes {to = f32})), %scales

and `widen` then has the product read the bytes. With zero points, or a scale for each group of terms, it becomes
`pir.block_matmul`. A lookup decodes only its own rows.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from pir.base.dtypes import is_half
from pir.dialects.base import Op, ViewOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.constant import is_literal
from pir.dialects.elementwise import CastOp, MulOp, SubOp
from pir.dialects.index import GatherOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.patterns import BuilderPattern
from pir.dialects.program import Module
from pir.dialects.quantised import I8, U8, BlockMatMulOp
from pir.dialects.shape import ReshapeOp, TransposeOp
from pir.dialects.types import F32, type_of
from pir.passes.base import ProgramPass
from pir.passes.rewrite import base_of


class ScaledBytesPass(ProgramPass):
    """Has products and lookups read bytes and their scales, and not the matrix that is decoded from them."""

    name = "pir-scaled-bytes"

    def run(self, module: Module) -> None:
        _ReadBytes(module).apply(module.op)
        _LookUpThenWiden(module).apply(module.op)


class _Decoded(NamedTuple):
    """`(codes - zeros) * scales`, where the others have the rank of the codes, and broadcast to them."""

    codes: Value
    scales: Value
    zeros: Value | None

    def varies_along(self, axis: int) -> bool:
        return any(x is not None and x.shape[axis] != 1 for x in (self.scales, self.zeros))

    def transposed(self, order: Sequence[int]) -> _Decoded:
        zeros = None if self.zeros is None else self.zeros.transpose(*order)
        return _Decoded(self.codes.transpose(*order), self.scales.transpose(*order), zeros)


class _ReadBytes(BuilderPattern):
    def matches(self, op: Op) -> bool:
        if not isinstance(op, MatMulOp | GatherOp) or type_of(op.result).dtype != F32:
            return False
        return any(isinstance(base_of(x).owner, MulOp) for x in op.operands[:2])

    def rewrite(self, b: Builder, op: Op) -> Sequence[Value] | None:
        x, y, *others = b.wrap(op.operands)
        if isinstance(op, GatherOp):
            result = None if others or op.axis else _rows(b, x, y)
        elif (result := _product(b, x, y)) is None and _is_weight(b, x):
            flipped = _product(b, y.mT, x, is_transposed=True)
            result = None if flipped is None else flipped.mT
        return None if result is None else [result]


class _LookUpThenWiden(BuilderPattern):
    def matches(self, op: Op) -> bool:
        if not (isinstance(op, GatherOp) and isinstance(cast := op.operands[0].owner, CastOp)):
            return False
        table = cast.operands[0]
        return is_literal(base_of(table)) and type_of(table).dtype.itemsize < cast.to.itemsize

    def rewrite(self, b: Builder, op: Op) -> Sequence[Value] | None:
        table, *indices = b.wrap(op.operands)
        return [b.emit(GatherOp, table.source(0), *indices, **op.settings).astype(table.dtype)]


def _is_weight(b: Builder, matrix: Value) -> bool:
    """Other bytes on the left, such as pixels, stay there, since the right factor is the one that is packed."""
    w = _decoded(b, b.wrap([base_of(matrix.ssa)])[0])
    return matrix.rank == 2 and w is not None and is_literal(base_of(w.codes.ssa))


def _narrow(b: Builder, x: Value) -> Value:
    """The same views of the bytes or 16-bit floats that `x` is cast from, if it is; else `x`."""
    cast = base_of(x.ssa).owner
    if not isinstance(cast, CastOp):
        return x
    dtype = type_of(cast.operands[0]).dtype
    if not (dtype in (I8, U8) or is_half(dtype)) or x.dtype != F32:
        return x
    if isinstance(x.op, ViewOp):
        return b.emit(type(x.op), _narrow(b, x.source(0)), *b.wrap(x.op.operands[1:]), **x.op.settings)
    return x.source(0)


def _decoded(b: Builder, x: Value) -> _Decoded | None:
    if not (isinstance(x.op, MulOp) and x.size):
        return None
    for side in (0, 1):
        codes, scales, zeros = x.source(side), x.source(1 - side), None
        if isinstance(codes.op, SubOp):
            codes, zeros = codes.source(0), _narrow(b, codes.source(1))
        codes, scales = _narrow(b, codes), _narrow(b, scales)
        if codes.dtype not in (I8, U8) or codes.shape != x.shape or scales.dtype in (I8, U8) or not scales.size:
            continue
        if zeros is not None:
            if not zeros.size:
                continue
            elements = b.known(b.wrap([base_of(zeros.ssa)])[0])
            zeros = None if elements is not None and not elements.any() else _with_rank(b, zeros, x.rank)
        return _Decoded(codes, _with_rank(b, scales, x.rank), zeros)
    return None


def _with_rank(b: Builder, x: Value, rank: int) -> Value:
    return b.unsqueeze(x, range(rank - x.rank)) if x.rank < rank else x


def _in_blocks(b: Builder, matrix: Value, is_transposed: bool) -> _Decoded | None:
    """The columns of `matrix`, or its rows if it `is_transposed`, as [column, block, term]."""
    while isinstance(matrix.op, TransposeOp) and matrix.op.perm == (1, 0):
        matrix, is_transposed = matrix.source(0), not is_transposed
    if matrix.rank != 2 or not matrix.size:
        return None
    (rows, columns), source = b.dims(matrix), matrix
    while isinstance(source.op, ReshapeOp) and source.source(0).ranked:
        source = source.source(0)
    if (w := _decoded(b, source)) is None or w.codes.rank < 2:
        return None
    *lead, down, across = b.dims(w.codes)
    if is_transposed and columns % across == 0 and not w.varies_along(-1):
        return _regrouped(b, w, [*lead, down, 1], [rows, columns // across, 1], [rows, columns // across, across])
    if not is_transposed and columns == across and not w.varies_along(-2):
        blocks = rows // down
        return _regrouped(b, w, [*lead, 1, across], [blocks, 1, across], [blocks, down, across]).transposed([2, 0, 1])
    return None


def _regrouped(b: Builder, w: _Decoded, old: list[int], new: list[int], shape: list[int]) -> _Decoded:
    """`old` and `new` are the shapes of a table with one element for each block."""

    def table(x: Value) -> Value:
        whole = x if list(x.shape) == old else b.concat([b.broadcast_to(x, old)])
        return whole.reshape(new)

    return _Decoded(w.codes.reshape(shape), table(w.scales), None if w.zeros is None else table(w.zeros))


def _product(b: Builder, x: Value, matrix: Value, is_transposed: bool = False) -> Value | None:
    if (w := _in_blocks(b, matrix, is_transposed)) is None:
        return _scaled_terms(b, x, matrix, is_transposed)
    if w.zeros is None and w.codes.shape[1] == 1:
        return (x @ w.codes[:, 0].T.astype(F32)) * w.scales[:, 0, 0].astype(F32)
    columns, blocks, terms = b.dims(w.codes)
    if x.shape[-1] not in (None, blocks * terms):
        return None
    zeros = b.constant(0, U8) if w.zeros is None else w.zeros[:, :, 0]
    x = b.refine(x, [*x.shape[:-1], blocks * terms])
    return b.emit(BlockMatMulOp, x, w.codes, w.scales[:, :, 0], zeros, bits=8)


def _scaled_terms(b: Builder, x: Value, matrix: Value, is_transposed: bool) -> Value | None:
    """A scale for each term of the sums goes to the other factor."""
    w = _in_blocks(b, matrix, not is_transposed)
    if w is None or w.zeros is not None or w.codes.shape[1] != 1 or x.shape[-1] not in (None, w.codes.shape[0]):
        return None
    x = b.refine(x, [*x.shape[:-1], w.codes.shape[0]])
    return (x * w.scales[:, 0, 0].astype(F32)) @ w.codes[:, 0].astype(F32)


def _rows(b: Builder, table: Value, ids: Value) -> Value | None:
    if (w := _in_blocks(b, table, is_transposed=True)) is None:
        return None
    rows = b.gather(w.codes.reshape(b.dims(table)), [ids]).reshape(*b.dims(ids), *b.dims(w.codes)[1:]).astype(F32)
    if w.zeros is not None:
        rows = rows - b.gather(w.zeros, [ids]).astype(F32)
    return (rows * b.gather(w.scales, [ids]).astype(F32)).reshape(*b.dims(ids), b.dims(table)[1])
