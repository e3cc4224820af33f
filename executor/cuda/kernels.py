"""Which ops have generated kernels. The others run their reference kernels on CuPy."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pir.dialects.base import Op
from pir.dialects.bits import BitCastOp
from pir.dialects.conv import ConvFiltersOp, ConvOp, ConvTransposeOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.index import GatherOp, ScatterOp
from pir.dialects.internal import FusedOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.pool import ArgMaxPoolOp, PoolOp
from pir.dialects.reduce import ArgExtremeOp, CumSumOp, ReduceOp
from pir.dialects.shape import IotaOp
from pir.dialects.slicing import ConcatOp, PadOp, SetSliceOp
from pir.executor.cuda import moves, scan, windows
from pir.executor.cuda.layout import Layout
from pir.executor.cuda.matmul import Epilogue
from pir.executor.cuda.nests import NestKernel, record_product
from pir.executor.cuda.tape import Tape

Recorder = Callable[[Tape, Sequence[Layout], Sequence[Any]], None]
"""Records the calls that fill an op's results from its operands: layouts, and then sizes as ints."""


def _product(tape: Tape, op: Op, out: Layout, a: Layout, b: Layout) -> None:
    record_product(tape, op, Epilogue.storing(out), a, b)


_RECORDERS: dict[type, Callable[..., None]] = {
    ArgExtremeOp: moves.arg_extreme,
    ArgMaxPoolOp: windows.argmax_pool,
    BitCastOp: moves.bitcast,
    ConcatOp: moves.concat,
    ConvFiltersOp: windows.conv_filters,
    ConvOp: _product,
    ConvTransposeOp: windows.conv_transpose,
    CumSumOp: scan.cumsum,
    GatherOp: moves.gather,
    IotaOp: moves.iota,
    MatMulOp: _product,
    PadOp: moves.pad,
    PoolOp: windows.pool,
    ScatterOp: moves.scatter,
    SetSliceOp: moves.set_slice,
}


def has_kernel(op: Op) -> bool:
    return isinstance(op, (FusedOp, ElementwiseOp, ReduceOp, *_RECORDERS))


def recorder(op: Op) -> Recorder:
    record = next((record for kind, record in _RECORDERS.items() if isinstance(op, kind)), None)
    if record is None:
        return NestKernel(op)
    return lambda tape, outs, operands: record(tape, op, *outs, *operands)
