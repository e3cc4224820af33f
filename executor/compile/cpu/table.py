"""The CPU's table of kernels: which ops have a native form, and what writes it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar, cast

from xdsl.ir import SSAValue

from pir.dialects import array, conv, decomposition, factorisation, sorting
from pir.dialects.attention import AttentionOp
from pir.dialects.base import Op, ViewOp
from pir.dialects.bits import BitCastOp, EntropyOp
from pir.dialects.calls import CallOp
from pir.dialects.complex import FromPairsOp, ToPairsOp
from pir.dialects.control import IfOp, TerminatorOp, WhileOp
from pir.dialects.effects import SendOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.encoded import DecodeOp, EncodedMatMulOp, EncodedRowsOp
from pir.dialects.fourier import FourierSizeOp, FourierTablesOp, TransformOp
from pir.dialects.index import GatherOp, NonZeroOp, ScatterOp
from pir.dialects.internal import FusedOp, UnpinOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.maps import SpreadOp
from pir.dialects.pool import ArgMaxPoolOp, PoolOp
from pir.dialects.python import CallPythonOp, DrawOp, RaiseOp
from pir.dialects.quantised import (
    NARROW_PRODUCTS,
    BlockMatMulOp,
    ChosenBlockMatMulOp,
    NarrowConvOp,
    NarrowMatMulOp,
    WideningConvOp,
)
from pir.dialects.reduce import ArgExtremeOp, CumSumOp, ReduceOp
from pir.dialects.scan import ScanOp
from pir.dialects.searching import SearchOp
from pir.dialects.shape import DimOp, IotaOp
from pir.dialects.slicing import ConcatOp, PadOp, SetSliceOp
from pir.dialects.types import F16, F32, F64, ArrayType, tensor_type, type_of
from pir.executor.compile.cpu.emit.tensor import Operand
from pir.executor.compile.cpu.kernels import windows
from pir.executor.compile.cpu.ops import (
    anchors,
    arrays,
    calls,
    decompositions,
    direct,
    draws,
    encoded,
    fourier,
    moving,
    nests,
    pairs,
    python,
    writing,
)
from pir.executor.compile.cpu.ops.anchors import Anchor, Anchored
from pir.executor.compile.cpu.ops.attention import attention
from pir.executor.compile.cpu.ops.searching import search
from pir.executor.compile.cpu.ops.spread import spread_call
from pir.executor.compile.cpu.ops.values import ValueEmitter, Write
from pir.executor.compile.cpu.products.encoded import blocks
from pir.executor.compile.cpu.products.encoded.cells import has_cells
from pir.executor.compile.cpu.products.gemm import MOST_AXES
from pir.executor.compile.cpu.target import target
from pir.executor.compile.instructions import OpInstruction
from pir.executor.compile.nest import Nest

MOST_PHASES = 64
"""A transposed convolution is one product for each combination of positions within its strides."""

PRODUCTS = (MatMulOp, conv.ConvOp, conv.ConvTransposeOp, conv.ConvFiltersOp, *NARROW_PRODUCTS)

WITH_SCRATCH = (*PRODUCTS, AttentionOp)
"""The ops that share one block of scratch. They are compiled at -O1 too."""


Kind = TypeVar("Kind", bound=Op)
Accepts = Callable[[Op], bool]


class KernelRow(NamedTuple):
    write: Write
    accepts: Accepts
    anchor: Anchor | None = None
    """What writes the op where it starts a nest."""


def _any(op: Op) -> bool:
    return True


def _has_few_axes(op: Op) -> bool:
    return len(tensor_type(op.result).shape) <= MOST_AXES


def _is_plain_product(op: Op) -> bool:
    result = tensor_type(op.result)
    phases = math.prod(op.strides) if isinstance(op, conv.ConvTransposeOp) else 1
    wide = result.dtype in (F32, F64) or (isinstance(op, MatMulOp) and result.dtype.itemsize >= 4)
    return wide and _has_few_axes(op) and phases <= MOST_PHASES


def _is_narrow_conv(op: NarrowConvOp) -> bool:
    if isinstance(op, WideningConvOp) and windows.is_depthwise(op):  # its filters are few, and it has its own kernel
        return False
    return _has_few_axes(op)


def _is_block_matmul(op: BlockMatMulOp | ChosenBlockMatMulOp) -> bool:
    return _has_few_axes(op) and blocks.has_kernel(op)


def _is_encoded_matmul(op: EncodedMatMulOp) -> bool:
    return _has_few_axes(op) and has_cells(op.row)


def _is_single_or_double(op: Op) -> bool:
    return tensor_type(op.operands[0]).dtype in (F32, F64)


def _nest(e: ValueEmitter, op: Op, instruction: OpInstruction) -> Sequence[Operand]:
    """The op that starts a fused group has its own row."""
    nest = Nest(op)
    row = kernel_for(type(nest.anchor)) if nest.anchor else None
    return nests.write(e, nest, instruction, row.anchor if row else None)


def _row(
    kind: type[Kind],
    write: Callable[[ValueEmitter, Kind, OpInstruction], Sequence[Operand]],
    accepts: Callable[[Kind], bool] = _any,
) -> tuple[type[Op], KernelRow]:
    """The casts are safe because a row is found only by its op's class."""
    return kind, KernelRow(cast(Write, write), cast(Accepts, accepts))


def _anchor(
    kind: type[Kind], write: Callable[[ValueEmitter, Kind, Anchored], None], accepts: Callable[[Kind], bool] = _any
) -> tuple[type[Op], KernelRow]:
    return kind, KernelRow(_nest, cast(Accepts, accepts), cast(Anchor, write))


_ROWS = [
    _row(FusedOp, _nest),
    _row(ElementwiseOp, _nest),
    _row(ReduceOp, _nest),
    _anchor(PoolOp, anchors.pool),
    _anchor(MatMulOp, anchors.matmul, _is_plain_product),
    _anchor(conv.ConvOp, anchors.conv, _is_plain_product),
    _anchor(conv.ConvTransposeOp, anchors.conv_transpose, _is_plain_product),
    _anchor(conv.ConvFiltersOp, anchors.conv_filters, _is_plain_product),
    _anchor(NarrowMatMulOp, anchors.narrow_matmul, _has_few_axes),
    _anchor(NarrowConvOp, anchors.narrow_conv, _is_narrow_conv),
    _anchor(BlockMatMulOp, encoded.block_matmul, _is_block_matmul),
    _anchor(EncodedMatMulOp, encoded.encoded_matmul, _is_encoded_matmul),
    _row(EncodedRowsOp, encoded.encoded_rows, lambda op: has_cells(op.row)),
    _anchor(ChosenBlockMatMulOp, encoded.block_matmul, _is_block_matmul),
    _row(AttentionOp, attention),
    _row(array.ArrayOp, arrays.tensor_array),
    _row(ViewOp, moving.view),
    _row(ToPairsOp, pairs.to_pairs),
    _row(FromPairsOp, pairs.from_pairs),
    _row(UnpinOp, moving.unpin),
    _row(BitCastOp, moving.bitcast),
    _row(ConcatOp, moving.concat),
    _row(PadOp, moving.pad),
    _row(SetSliceOp, writing.set_slice),
    _row(GatherOp, moving.gather),
    _row(ScatterOp, writing.scatter),
    _row(ArgExtremeOp, direct.along_axis),
    _row(ArgMaxPoolOp, direct.argmax_pool),
    _row(CumSumOp, direct.along_axis),
    _row(ScanOp, direct.along_axis),
    _row(CallPythonOp, python.call_python),
    _row(RaiseOp, python.raise_error),
    _row(DrawOp, draws.draw),
    _row(DecodeOp, direct.decode),
    _row(DimOp, direct.dim),
    _row(EntropyOp, direct.entropy),
    _row(CallOp, calls.call),
    _row(SpreadOp, spread_call),
    _row(IotaOp, direct.iota),
    _row(NonZeroOp, direct.nonzero),
    _row(factorisation.CholeskyOp, direct.cholesky, _is_single_or_double),
    _row(factorisation.SolveOp, direct.solve, _is_single_or_double),
    _row(factorisation.SolveTriangularOp, direct.solve_triangular, _is_single_or_double),
    _row(decomposition.EighOp, decompositions.eigh),
    _row(decomposition.EigOp, decompositions.eig),
    _row(decomposition.LuOp, decompositions.lu),
    _row(decomposition.QrOp, decompositions.qr),
    _row(decomposition.SvdOp, decompositions.svd),
    _row(TransformOp, fourier.transform),
    _row(FourierSizeOp, fourier.size),
    _row(FourierTablesOp, fourier.tables),
    _row(SearchOp, search),
    _row(sorting.SortingOp, direct.argsort),
    _row(sorting.ValueSortingOp, direct.sort),
    _row(sorting.SuppressOp, direct.suppress, _is_single_or_double),
]
KERNELS = dict(_ROWS)
"""A row serves the subclasses too. A composite op that has one is not expanded."""


@functools.cache
def kernel_for(kind: type[Op]) -> KernelRow | None:
    return next((KERNELS[base] for base in kind.__mro__ if base in KERNELS), None)


def can_hold(value: SSAValue) -> bool:
    type_ = type_of(value)
    ranked = type_.empty or type_.element.ranked if isinstance(type_, ArrayType) else type_.ranked
    return ranked and (type_.dtype != F16 or target().converts_float16)


def has_native_form(op: Op) -> bool:
    """For an If or a While, this says nothing of the ops inside."""
    if not all(map(can_hold, (*op.operands, *op.results))):
        return False
    kernel = kernel_for(type(op))
    return kernel.accepts(op) if kernel else isinstance(op, IfOp | WhileOp | SendOp | TerminatorOp)
