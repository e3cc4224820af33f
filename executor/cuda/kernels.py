"""Which ops have generated kernels. The others run their reference kernels on CuPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pir.dialects.base import Op
from pir.dialects.bits import BitCastOp
from pir.dialects.conv import ConvFiltersOp, ConvOp, ConvTransposeOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.encoded import DecodeOp
from pir.dialects.index import GatherOp, ScatterOp
from pir.dialects.internal import FusedOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.pool import ArgMaxPoolOp, PoolOp
from pir.dialects.quantised import NARROW_PRODUCTS, ChosenBlockMatMulOp
from pir.dialects.reduce import ArgExtremeOp, CumSumOp, ReduceOp
from pir.dialects.shape import IotaOp
from pir.dialects.slicing import ConcatOp, PadOp, SetSliceOp
from pir.executor.cuda import blocks, moves, scan, windows
from pir.executor.cuda.calls import CallList
from pir.executor.cuda.layout import Layout
from pir.executor.cuda.matmul import Epilogue
from pir.executor.cuda.nests import NestKernel, record_product

Recorder = Callable[[CallList, Sequence[Layout], Sequence[Any]], None]
"""Records the calls that fill an op's results from its operands: layouts, and then sizes as ints."""


def _single(record: Callable[..., None]) -> Callable[[Op], Recorder]:
    """For a function of the call list, the op, its result and its operands."""
    return lambda op: lambda calls, outs, operands: record(calls, op, *outs, *operands)


def _product(calls: CallList, op: Op, out: Layout, *factors: Layout) -> None:
    record_product(calls, op, Epilogue.storing(out), *factors)


KERNELS: dict[type, Callable[[Op], Recorder]] = {
    **dict.fromkeys(NARROW_PRODUCTS, _single(_product)),
    ArgExtremeOp: _single(moves.arg_extreme),
    ArgMaxPoolOp: _single(windows.argmax_pool),
    BitCastOp: _single(moves.bitcast),
    ConcatOp: _single(moves.concat),
    ConvFiltersOp: _single(windows.conv_filters),
    ConvOp: _single(_product),
    ConvTransposeOp: _single(windows.conv_transpose),
    CumSumOp: _single(scan.cumsum),
    DecodeOp: _single(blocks.decode),
    ElementwiseOp: NestKernel,
    FusedOp: NestKernel,
    GatherOp: _single(moves.gather),
    IotaOp: _single(moves.iota),
    MatMulOp: _single(_product),
    PadOp: _single(moves.pad),
    PoolOp: _single(windows.pool),
    ReduceOp: NestKernel,
    ScatterOp: _single(moves.scatter),
    SetSliceOp: _single(moves.set_slice),
}
"""What makes the recorder of an op, by the op's class or the nearest of its bases."""


def has_kernel(op: Op) -> bool:
    return not isinstance(op, ChosenBlockMatMulOp) and any(kind in KERNELS for kind in type(op).__mro__)


def recorder(op: Op) -> Recorder:
    return next(KERNELS[kind] for kind in type(op).__mro__ if kind in KERNELS)(op)
