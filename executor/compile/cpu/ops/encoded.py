"""The ops on encoded weights. Products that read the same activations round them once."""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from xdsl.ir import SSAValue

from pir.dialects.base import Op
from pir.dialects.encoded import EncodedMatMulOp, EncodedRowsOp
from pir.dialects.quantised import BlockMatMulOp, ChosenBlockMatMulOp
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.llvm.code import Int
from pir.executor.compile.cpu.ops.anchors import Anchored
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.cpu.products.encoded import blocks, rows, statements
from pir.executor.compile.cpu.products.encoded.cells import encoded_cells
from pir.executor.compile.cpu.products.encoded.tiles import Encoded
from pir.executor.compile.cpu.products.panels import Scratch
from pir.executor.compile.instructions import OpInstruction
from pir.executor.compile.nest import Nest

Product = EncodedMatMulOp | BlockMatMulOp | ChosenBlockMatMulOp


def encoded_rows(e: ValueEmitter, op: EncodedRowsOp, instruction: OpInstruction) -> Sequence[Operand]:
    out = e.output(instruction, 0, e.result_spec(op))
    rows.look_up(e, op.row, e.tensor(op.weight_blocks), e.get(op.ids), out)
    return [out]


def encoded_matmul(e: ValueEmitter, op: EncodedMatMulOp, given: Anchored) -> None:
    x, weight, factors = given.operands[0], e.tensor(given.operands[1], 1), _factors(e, op, given.operands)
    matrix = e.register(given.operands[2]) if len(given.operands) > 2 else 0
    count = weight.shape[-1] // op.row.size
    with _activations(e, x, factors, count) as a, Scratch(e) as scratch:
        cells = statements.cells_of(scratch, op, weight, matrix)
        statements.multiply(e, factors, a, cells, count, given.shape, given.epilogue)


def block_matmul(e: ValueEmitter, op: BlockMatMulOp | ChosenBlockMatMulOp, given: Anchored) -> None:
    x, kind = given.operands[0], blocks.cells_for(op, e.elements(given.operands[3]))
    codes, scales, zeros = (e.tensor(value, cell) for cell, value in enumerate(given.operands[1:4], 1))
    first = e.register(given.operands[4]) if isinstance(op, ChosenBlockMatMulOp) else 0
    factors, count = Encoded(kind, op.rounded), codes.shape[1] * kind.per_block
    with _activations(e, x, factors, count) as a, Scratch(e) as scratch:
        cells = blocks.cells_of(scratch, kind, codes, scales, zeros, first)
        statements.multiply(e, factors, a, cells, count, given.shape, given.epilogue)


def _factors(e: ValueEmitter, op: Product, operands: Sequence[SSAValue]) -> Encoded:
    if isinstance(op, EncodedMatMulOp):
        return Encoded(encoded_cells(op.row), not op.exact)
    return Encoded(blocks.cells_for(op, e.elements(operands[3])), op.rounded)


@contextmanager
def _activations(e: ValueEmitter, x: SSAValue, factors: Encoded, count: Int) -> Iterator[Tensor]:
    """`x` as the tiles read it. Once rounded, it is handed on from one product to the next that wants it so."""
    with Scratch(e) as scratch:
        if not factors.rounded:
            yield statements.in_whole_cells(scratch, factors, e.tensor(x), count)
            return
        records = e.handed_on.pop(e.op, None) or e.hold(statements.rounded(e, factors, e.tensor(x), count))
    yield records
    if reader := _next_reader(e, x, factors):
        e.handed_on[reader] = records
    else:
        e.release(records)


def _next_reader(e: ValueEmitter, x: SSAValue, factors: Encoded) -> Op | None:
    """It looks no further than the next branch, loop or pause, so the reader is sure to run."""
    for instruction in itertools.takewhile(lambda item: isinstance(item, OpInstruction), e.upcoming):
        if x in instruction.inputs and any(isinstance(op, Product) for op in instruction.op.walk()):
            nest = Nest(instruction.op)
            assert isinstance(nest.anchor, Product)
            outside = dict(zip(nest.arguments, instruction.inputs, strict=True))
            operands = [outside.get(value, value) for value in nest.anchor.operands]
            if operands[0] is x and _factors(e, nest.anchor, operands) == factors:
                return instruction.op
    return None
