"""Products with a weight in blocks: codes of a few bits, with a scale and a zero point for each block of a column."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from pir.dialects.quantised import LEAST_TOP, BlockMatMulOp
from pir.dialects.types import F32
from pir.executor.cuda.calls import CallList
from pir.executor.cuda.layout import Layout
from pir.executor.cuda.matmul import FEW_ROWS, Epilogue, in_pieces, is_direct
from pir.executor.cuda.scalars import Term
from pir.executor.cuda.source import Code


def block_matmul(
    calls: CallList, op: BlockMatMulOp, epilogue: Epilogue, x: Layout, codes: Layout, scales: Layout, zeros: Layout
) -> None:
    out, (_, blocks, width), block, top = epilogue.operands[0], codes.shape, op.block(codes), calls.top
    (*lead, depth), each = x.shape, 8 // op.bits
    weight = [codes, *(v.stepping([*v.broadcast(scales.shape).strides, 0]) for v in (scales, zeros))]
    if op.rounded:
        x = _rounded(calls, x, blocks, block)

    def decode(first: int, count: int) -> Layout:
        wide = calls.scratch((count, blocks, width, each), F32)
        parts = [v.stepping(v.strides, first * v.strides[0]) for v in weight]
        calls.launch(_write_decoded, (op.bits,), [wide.stepping(wide.strides[:3]), *parts], wide.shape[:3])
        return wide.reshaped((count, blocks * block)).part(1, 0, depth).transposed(1, 0)

    if is_direct(out, depth, FEW_ROWS):
        still, step = [0] * len(lead), x.strides[-1]
        rows = x.stepping([*x.strides[:-1], 0, block * step, each * step])
        term = Layout.coordinate(0, [*still, 0, block, each])
        operands = [*epilogue.operands, rows, term, *(v.stepping([*still, *v.strides]) for v in weight)]
        calls.launch(_write_product, (epilogue.write, op.bits), operands, out.shape, (blocks, width), (depth, step))
    else:
        in_pieces(calls, epilogue, x, blocks * block * F32.itemsize, decode)
    calls.top = top


def _weights_in_byte(code: Code, first: int, bits: int) -> Iterator[Term]:
    """The operands from `first` on are the codes, the scales and the zero points."""
    byte = code.load(first)
    scale, zero = (code.cast(code.load(first + i), F32) for i in (1, 2))
    for shift in range(0, 8, bits):
        whole = byte if bits == 8 else Term(f"({byte.text} >> {shift} & {(1 << bits) - 1})", byte.dtype)
        yield code.op("mul", code.op("sub", code.cast(whole, F32), zero), scale)


def _write_decoded(code: Code, bits: int) -> None:
    for position, weight in enumerate(_weights_in_byte(code, 1, bits)):
        code.store(0, weight, str(position * F32.itemsize))


def _write_product(code: Code, epilogue: Callable[[Code, Term], None], bits: int) -> None:
    """The operands are the epilogue's, the rows, the number of the byte's first term, and the weight's three."""
    first = len(code.signature.operands) - 5
    total, value = code.running("add", 0, F32)
    with code.sweep([total], unroll=4):
        for position, weight in enumerate(_weights_in_byte(code, first + 2, bits)):
            with code.block(f"if ({code.at(first + 1)} + {position} < {code.number(0)})"):
                x = code.load(first, f"{position} * {code.number(1)}")
                code.line(f"{total.name} = fmaf({x.text}, {weight.text}, {total.name});")
    with code.once():
        epilogue(code, value)


def _rounded(calls: CallList, x: Layout, blocks: int, block: int) -> Layout:
    """`x` with each block rounded to whole multiples of its largest magnitude over 127."""
    out, (*lead, depth) = calls.scratch(x.shape, F32), x.shape
    operands = [v.stepping([*v.strides[:-1], block * v.strides[-1], v.strides[-1]]) for v in (out, x)]
    term = Layout.coordinate(0, [*[0] * len(lead), block, 1])
    calls.launch(_write_rounded, (), [*operands, term], (*lead, blocks), (block,), (depth,))
    return out


def _write_rounded(code: Code) -> None:
    total, top = code.running("max", 0, F32)
    with code.sweep([total]), code.block(f"if ({code.inside(2, 1)})"):
        code.accumulate(total, code.op("abs", code.load(1)).text)
    most, least, nothing = (code.constant(number, F32) for number in (127, LEAST_TOP, 0))
    factor = code.op("select", code.op("gt", top, least), code.op("div", most, top), nothing)
    step = code.op("div", top, most)
    with code.sweep([]), code.block(f"if ({code.inside(2, 1)})"):
        code.store(0, code.op("mul", code.op("round", code.op("mul", code.load(1), factor)), step))
