"""Weights in blocks: products with them, and decoding them. One family of kernels serves every encoding.

A kernel's loops end with the block and the position within it. A *reader* writes the code for one weight.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from pir.dialects.encoded import LEAST_TOP, DecodeOp, EncodedMatMulOp
from pir.dialects.quantised import I8, BlockMatMulOp
from pir.dialects.types import F32
from pir.executor.cuda.calls import CallList
from pir.executor.cuda.layout import Layout
from pir.executor.cuda.matmul import FEW_ROWS, Epilogue, in_pieces, is_direct
from pir.executor.cuda.scalars import Term, literal
from pir.executor.cuda.source import Code
from pir.weights.encodings import Encoding, Field, Half, Integers, bits_at


@dataclass(frozen=True)
class _Index:
    """A C++ expression of type int, with the operators that a `Plane` uses."""

    text: str

    def _with(self, operator: str, other: Any) -> _Index:
        return _Index(f"({self} {operator} {other})")

    def __str__(self) -> str:
        return self.text

    def __add__(self, other: Any) -> _Index:
        return self._with("+", other)

    def __mul__(self, other: Any) -> _Index:
        return self._with("*", other)

    def __floordiv__(self, other: Any) -> _Index:
        return self._with("/", other)

    def __mod__(self, other: Any) -> _Index:
        return self._with("%", other)

    __radd__, __rmul__ = __add__, __mul__


@dataclass(frozen=True)
class _Real:
    """A float, with the operators that an encoding's rule uses."""

    code: Code
    term: Term

    def __add__(self, other: _Real) -> _Real:
        return _Real(self.code, self.code.op("add", self.term, other.term))

    def __sub__(self, other: _Real) -> _Real:
        return _Real(self.code, self.code.op("sub", self.term, other.term))

    def __mul__(self, other: _Real) -> _Real:
        return _Real(self.code, self.code.op("mul", self.term, other.term))


class _Block:
    """Reads the fields of a block. From `first` on, the operands are the position in it, the distance of its bytes,
    and the block."""

    def __init__(self, code: Code, first: int, shift: str = "0") -> None:
        self.code, self.position = code, _Index(f"(int){code.at(first)}")
        self._step, self._start = code.at(first + 1), f"{code.at(first + 2)} + {shift}"

    def _byte(self, place: Any) -> str:
        return f"(int)*(u8*)({self._start} + {place} * {self._step})"

    def value(self, field: Field, number: _Index) -> _Real:
        if isinstance(field, Half):
            text = f"from_half((u16)({self._byte(field.offset)} | {self._byte(field.offset + 1)} << 8))"
        else:
            text = self._meaning(field, number)
        return _Real(self.code, self.code.let(Term(text, F32)))

    def _meaning(self, field: Integers, number: _Index) -> str:
        parts, low = [], 0
        for plane in field.planes:
            at = plane.at(number)
            parts.append(f"({self._byte(at // 8)} >> {at % 8} & {(1 << plane.width) - 1}) << {low}")
            low += plane.width
        stored = f"({' | '.join(parts)})"
        if field.table is not None:
            return f"{self.code.table([literal(float(x), F32) for x in field.meanings])}[{stored}]"
        sign = 1 << (field.bits - 1) if field.signed else 0
        return f"(float)(({stored} ^ {sign}) - {sign + field.zero})"


@dataclass(frozen=True)
class _ByRow:
    """The reader of an encoding. A fourth and a fifth operand give a matrix of a stack, and the distance of those."""

    row: Encoding

    def __call__(self, code: Code, first: int) -> Term:
        is_stack = len(code.signature.operands) > first + 3
        block = _Block(code, first, f"{code.load(first + 3).text} * {code.at(first + 4)}" if is_stack else "0")
        weight: _Real = self.row.rule(
            lambda field: block.value(field, block.position // (self.row.block // field.count))
        )
        return weight.term


@dataclass(frozen=True)
class _ByTables:
    """The reader of `pir.block_matmul`, whose scales and zero points are two more operands."""

    bits: int

    def __call__(self, code: Code, first: int) -> Term:
        block = _Block(code, first)
        codes = Integers(0, (bits_at(0, self.bits),), signed=code.dtype(first + 2) == I8)
        scale, zero = (_Real(code, code.cast(code.load(first + i), F32)) for i in (3, 4))
        return ((block.value(codes, block.position) - zero) * scale).term


Reader = Callable[[Code, int], Term]


class _Weight(NamedTuple):
    read: Reader
    operands: Sequence[Layout]
    """Those of the reader, with strides for the column, the block and the position within it."""
    blocks: int
    block: int


def _operands(codes: Layout, strides: Sequence[int]) -> list[Layout]:
    """The three of a `_Block`. `strides` are those of the loops outside a block."""
    still = [0] * len(strides)
    position, step = Layout.coordinate(0, [*still, 1]), Layout.coordinate(codes.strides[-1], [*still, 0])
    return [position, step, codes.stepping([*strides, 0])]


def block_matmul(
    calls: CallList, op: BlockMatMulOp, epilogue: Epilogue, x: Layout, codes: Layout, scales: Layout, zeros: Layout
) -> None:
    tables = [v.stepping([*v.broadcast(scales.shape).strides, 0]) for v in (scales, zeros)]
    operands, block = [*_operands(codes, codes.strides[:2]), *tables], op.block(codes)
    _product(
        calls, epilogue, x, _Weight(_ByTables(op.bits), operands, codes.shape[1], block), block if op.rounded else 0
    )


def encoded_matmul(
    calls: CallList, op: EncodedMatMulOp, epilogue: Epilogue, x: Layout, blocks: Layout, *matrix: Layout
) -> None:
    row = op.row
    operands = _operands(blocks, [blocks.strides[-2], blocks.strides[-1] * row.size])
    for position in matrix:
        operands += [position.stepping([0, 0, 0]), Layout.coordinate(blocks.strides[0], [0, 0, 0])]
    weight = _Weight(_ByRow(row), operands, blocks.shape[-1] // row.size, row.block)
    _product(calls, epilogue, x, weight, 0 if op.exact else op.span)


def decode(calls: CallList, op: DecodeOp, out: Layout, blocks: Layout) -> None:
    row = op.row
    out = out.reshaped((*out.shape[:-1], blocks.shape[-1] // row.size, row.block))
    operands = _operands(blocks, [*blocks.strides[:-1], blocks.strides[-1] * row.size])
    calls.launch(_write_decoded, (_ByRow(row),), [out, *operands], out.shape)


def _product(calls: CallList, epilogue: Epilogue, x: Layout, weight: _Weight, span: int) -> None:
    """`span` is how many terms of `x` are rounded together, or 0."""
    out, (read, parts, blocks, block), top = epilogue.operands[0], weight, calls.top
    *lead, depth = x.shape
    if span:
        x = _rounded(calls, x, -(-depth // span), span)

    def decoded(first: int, count: int) -> Layout:
        wide = calls.scratch((count, blocks, block), F32)
        moved = [v.stepping(v.strides, first * v.strides[0]) for v in parts]
        calls.launch(_write_decoded, (read,), [wide, *moved], wide.shape)
        return wide.reshaped((count, blocks * block)).part(1, 0, depth).transposed(1, 0)

    if is_direct(out, depth, FEW_ROWS):
        still, step = [0] * len(lead), x.strides[-1]
        rows = x.stepping([*x.strides[:-1], 0, block * step, step])
        term = Layout.coordinate(0, [*still, 0, block, 1])
        operands = [*epilogue.operands, rows, term, *(v.stepping([*still, *v.strides]) for v in parts)]
        settings = epilogue.write, len(epilogue.operands), read
        calls.launch(_write_product, settings, operands, out.shape, (blocks, block), (depth,))
    else:
        in_pieces(calls, epilogue, x, blocks * block * F32.itemsize, decoded)
    calls.top = top


def _write_decoded(code: Code, read: Reader) -> None:
    code.store(0, read(code, 1))


def _write_product(code: Code, epilogue: Callable[[Code, Term], None], first: int, read: Reader) -> None:
    """From `first` on, the operands are the rows, the number of the term, and the reader's."""
    total, value = code.running("add", 0, F32)
    with code.sweep([total], unroll=4), code.block(f"if ({code.inside(first + 1, 1)})"):
        x, weight = code.load(first), read(code, first + 2)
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
