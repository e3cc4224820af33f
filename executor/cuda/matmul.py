"""Matrix products: cuBLAS, or a generated kernel for integers and for products too thin to pay for a call of it.

A narrow factor stays as it is stored. A generated kernel widens it in registers; for cuBLAS, one piece at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pir.base.dtypes import kind_of
from pir.dialects.types import F32, F64, I32, I64, DType
from pir.executor.cuda.calls import CallList, Gemm
from pir.executor.cuda.layout import Layout, merged_loops
from pir.executor.cuda.moves import copy
from pir.executor.cuda.scalars import Term
from pir.executor.cuda.source import Code

SMALL_PRODUCT = 1 << 20
"""Up to this many multiplications, a generated kernel takes about as long as its launch."""
FEW_ROWS = 4
"""Up to this many rows, reading a narrow weight for each moves fewer bytes than decoding it for cuBLAS."""
MOST_DECODED, LEAST_COLUMNS = 8 << 20, 64
"""The scratch for a piece of a narrow weight, in bytes, unless so few columns need more."""


class Epilogue(NamedTuple):
    """What becomes of each element of a product. `operands` have the product's shape, and start with the outputs."""

    write: Callable[[Code, Term], None]
    operands: Sequence[Layout]
    outputs: int = 1

    @staticmethod
    def storing(out: Layout) -> Epilogue:
        return Epilogue(_store, [out])

    def each(self, change: Callable[[Layout], Layout]) -> Epilogue:
        return Epilogue(self.write, [change(x) for x in self.operands], self.outputs)

    def finish(self, calls: CallList, product: Layout) -> None:
        """Applies it to a product that is in memory."""
        if self.write is not _store or product != self.operands[0]:
            calls.launch(_write_finish, (self.write,), [*self.operands, product], product.shape)


def _store(code: Code, product: Term) -> None:
    code.store(0, product)


def _write_finish(code: Code, epilogue: Callable[[Code, Term], None]) -> None:
    epilogue(code, code.load(len(code.signature.operands) - 1))


def sums_of(a: DType, b: DType) -> DType:
    """The dtype of a product. Factors of two dtypes are bytes of each sign, or float32 and something narrower."""
    return a if a == b else F32 if F32 in (a, b) else I32


def is_direct(out: Layout, depth: int, few: int) -> bool:
    """Whether a generated kernel does the whole product: it is small, has `few` rows or columns, or is past cuBLAS."""
    least = min(out.shape[-2:])
    return least <= few or out.size * depth <= SMALL_PRODUCT or max(out.size // least, depth) >= 1 << 31


def write_sum_of_products(code: Code, epilogue: Callable[[Code, Term], None], coordinates: int) -> None:
    """The operands are the epilogue's, the two factors, and coordinates that must be in range for a term to count."""
    first = len(code.signature.operands) - coordinates - 2
    dtype = sums_of(code.dtype(first), code.dtype(first + 1))
    total, value = code.running("add", 0, dtype)
    with code.sweep([total], unroll=4), code.block(f"if ({code.inside(first + 2, coordinates)})"):
        a, b = (code.cast(code.load(operand), dtype) for operand in (first, first + 1))
        if kind_of(dtype) == "f":
            code.line(f"{total.name} = {'fma' if dtype == F64 else 'fmaf'}({a.text}, {b.text}, {total.name});")
        else:
            code.accumulate(total, code.op("mul", a, b).text)
    with code.once():
        epilogue(code, code.cast(value, dtype))


def matmul(calls: CallList, epilogue: Epilogue, a: Layout, b: Layout) -> None:
    out = epilogue.operands[0]
    *batch, rows, columns = out.shape
    depth, top = a.shape[-1], calls.top
    narrow = a.dtype != b.dtype
    if is_direct(out, depth, FEW_ROWS if narrow else 1) or not (narrow or kind_of(a.dtype) == "f"):
        left, right = a.broadcast((*batch, rows, depth)).strides, b.broadcast((*batch, depth, columns)).strides
        factors = a.stepping((*left[:-1], 0, left[-1])), b.stepping((*right[:-2], 0, right[-1], right[-2]))
        calls.launch(write_sum_of_products, (epilogue.write, 0), [*epilogue.operands, *factors], out.shape, (depth,))
        return
    if narrow:
        return _widened(calls, epilogue, a, b)
    overwrites = any(x.base == out.base and x.offset == out.offset for x in epilogue.operands[epilogue.outputs :])
    product = out if out.dtype == a.dtype and out.is_dense and not overwrites else calls.scratch(out.shape, a.dtype)
    _gemm(calls, product, a, b)
    epilogue.finish(calls, product)
    calls.top = top


def in_pieces(
    calls: CallList, epilogue: Epilogue, a: Layout, column_bytes: int, decode: Callable[[int, int], Layout]
) -> None:
    """The product with a narrow factor, of which `decode(first, count)` puts some columns into scratch."""
    columns, step, top = epilogue.operands[0].shape[-1], max(MOST_DECODED // column_bytes, LEAST_COLUMNS), calls.top
    for first in range(0, columns, step):
        count = min(step, columns - first)
        parts = [x.part(len(x.shape) - 1, first, count) for x in epilogue.operands]
        matmul(calls, epilogue._replace(operands=parts), a, decode(first, count))
        calls.top = top


def _widened(calls: CallList, epilogue: Epilogue, a: Layout, b: Layout) -> None:
    """Integers are multiplied as floats that hold all their sums exactly."""
    whole, top = sums_of(a.dtype, b.dtype) == I32, calls.top
    dtype = F64 if whole and a.shape[-1] * 255 * 128 > 1 << 24 else F32

    def converted(x: Layout) -> Layout:
        if x.dtype == dtype:
            return x
        Epilogue.storing(wide := calls.scratch(x.shape, dtype)).finish(calls, x)
        return wide

    epilogue = Epilogue(_OfWholeSums(epilogue.write), epilogue.operands, epilogue.outputs) if whole else epilogue
    column_bytes = b.size // b.shape[-1] * dtype.itemsize
    in_pieces(calls, epilogue, converted(a), column_bytes, lambda *span: converted(b.part(len(b.shape) - 1, *span)))
    calls.top = top


@dataclass(frozen=True)
class _OfWholeSums:
    """An epilogue of int32 sums that are held as floats. Equal ones share a kernel."""

    write: Callable[[Code, Term], None]

    def __call__(self, code: Code, product: Term) -> None:
        self.write(code, code.cast(code.cast(product, I64), I32))


def _gemm(calls: CallList, out: Layout, a: Layout, b: Layout) -> None:
    """`out` is dense. cuBLAS goes by columns, so it is asked for the transpose: b' a'."""
    *batch, rows, columns = out.shape
    depth, count = a.shape[-1], out.size // (rows * columns)
    (a, a_step), (b, b_step) = _batched(calls, a, batch), _batched(calls, b, batch)
    if not b_step and a_step == rows * a.strides[0] and a.strides[1] == a.dtype.itemsize:
        rows, count = rows * count, 1  # one taller product
    (a_flipped, a_leading), (b_flipped, b_leading), itemsize = _storage(a), _storage(b), a.dtype.itemsize
    calls.made.append(
        Gemm(
            [(x.base, x.offset) for x in (b, a, out)],
            a.dtype,
            (b_flipped, a_flipped),
            (columns, rows, depth),
            (b_leading, a_leading, columns),
            (b_step // itemsize, a_step // itemsize, rows * columns),
            count,
        )
    )


def _batched(calls: CallList, x: Layout, batch: Sequence[int]) -> tuple[Layout, int]:
    """The first matrix, and the bytes from each to the next: of a copy, if cuBLAS cannot take `x` as it lies."""
    shape = (*batch, *x.shape[-2:])
    strides = x.broadcast(shape).strides
    loops = merged_loops(batch, [(stride,) for stride in strides[:-2]])
    first, step = x.seen_as(x.shape[-2:], x.strides[-2:]), loops[0][1][0] if loops else 0
    if len(loops) <= 1 and step >= 0 and _storage(first)[1]:
        return first, step
    dense = calls.scratch(shape if any(strides[:-2]) else x.shape[-2:], x.dtype)
    copy(calls, dense, x if any(strides[:-2]) else first)
    return _batched(calls, dense, batch)


def _storage(x: Layout) -> tuple[bool, int]:
    """Whether a matrix lies by columns, and its leading dimension, which is 0 if it lies neither way."""
    itemsize = x.dtype.itemsize
    for flipped in (False, True):
        (count, length), (down, across) = (x.shape[::-1], x.strides[::-1]) if flipped else (x.shape, x.strides)
        leading = length if count == 1 else down // itemsize
        if (across == itemsize or length == 1) and length <= leading < 1 << 31:
            return flipped, leading
    return False, 0
