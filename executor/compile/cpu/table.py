"""The CPU's table of kernels: which ops have a native form, and what writes it."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from xdsl.ir import SSAValue

from pir.dialects import array, conv, factorisation, fourier, sorting
from pir.dialects.attention import AttentionOp
from pir.dialects.base import Op, ViewOp
from pir.dialects.bits import EntropyOp
from pir.dialects.control import IfOp, TerminatorOp, WhileOp
from pir.dialects.effects import SendOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.index import GatherOp, NonZeroOp, ScatterOp
from pir.dialects.internal import FusedOp, UnpinOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.pool import PoolOp
from pir.dialects.quantised import NARROW_PRODUCTS, BlockMatMulOp, WideningConvOp
from pir.dialects.reduce import ArgExtremeOp, CumSumOp, ReduceOp
from pir.dialects.shape import DimOp, IotaOp
from pir.dialects.slicing import ConcatOp, PadOp, SetSliceOp
from pir.dialects.types import F16, F32, F64, ArrayType, tensor_type, type_of
from pir.executor.compile.cpu.emit.tensor import Operand
from pir.executor.compile.cpu.kernels import windows
from pir.executor.compile.cpu.ops.attention import attention
from pir.executor.compile.cpu.ops.instructions import OpEmitter
from pir.executor.compile.cpu.products import blocks
from pir.executor.compile.cpu.products.gemm import MOST_AXES
from pir.executor.compile.cpu.target import target

MOST_PHASES = 64
"""A transposed convolution is one product for each combination of positions within its strides."""

PLAIN_PRODUCTS = (MatMulOp, conv.ConvOp, conv.ConvTransposeOp, conv.ConvFiltersOp)
PRODUCTS = (*PLAIN_PRODUCTS, *NARROW_PRODUCTS)

WITH_SCRATCH = (*PRODUCTS, AttentionOp)
"""The ops that share one block of scratch. They are compiled at -O1 too."""


class KernelRow(NamedTuple):
    write: Callable[..., Sequence[Operand]]
    accepts: Callable[[Any], bool] = lambda op: True


def _is_plain_product(op: Op) -> bool:
    result = tensor_type(op.result)
    phases = math.prod(op.strides) if isinstance(op, conv.ConvTransposeOp) else 1
    wide = result.dtype in (F32, F64) or (isinstance(op, MatMulOp) and result.dtype.itemsize >= 4)
    return wide and len(result.shape) <= MOST_AXES and phases <= MOST_PHASES


def _is_narrow_product(op: Op) -> bool:
    if isinstance(op, WideningConvOp) and windows.is_depthwise(op):  # its filters are few, and it has its own kernel
        return False
    return len(tensor_type(op.result).shape) <= MOST_AXES and (
        not isinstance(op, BlockMatMulOp) or blocks.has_kernel(op)
    )


def _is_single_or_double(op: Op) -> bool:
    return tensor_type(op.operands[0]).dtype in (F32, F64)


KERNELS: dict[type[Op], KernelRow] = {
    **dict.fromkeys((FusedOp, ElementwiseOp, ReduceOp, PoolOp), KernelRow(OpEmitter.nest)),
    **dict.fromkeys(PLAIN_PRODUCTS, KernelRow(OpEmitter.nest, _is_plain_product)),
    **dict.fromkeys(NARROW_PRODUCTS, KernelRow(OpEmitter.nest, _is_narrow_product)),
    **dict.fromkeys((ArgExtremeOp, CumSumOp), KernelRow(OpEmitter.along_axis)),
    array.ArrayOp: KernelRow(OpEmitter.tensor_array),
    AttentionOp: KernelRow(attention),
    ConcatOp: KernelRow(OpEmitter.concat),
    DimOp: KernelRow(OpEmitter.dim),
    EntropyOp: KernelRow(OpEmitter.entropy),
    GatherOp: KernelRow(OpEmitter.gather),
    IotaOp: KernelRow(OpEmitter.iota),
    NonZeroOp: KernelRow(OpEmitter.nonzero),
    PadOp: KernelRow(OpEmitter.pad),
    ScatterOp: KernelRow(OpEmitter.scatter),
    SetSliceOp: KernelRow(OpEmitter.set_slice),
    factorisation.CholeskyOp: KernelRow(OpEmitter.cholesky, _is_single_or_double),
    factorisation.SolveOp: KernelRow(OpEmitter.solve, _is_single_or_double),
    factorisation.SolveTriangularOp: KernelRow(OpEmitter.solve_triangular, _is_single_or_double),
    fourier.FourierOp: KernelRow(OpEmitter.dft),
    sorting.SortingOp: KernelRow(OpEmitter.argsort),
    sorting.SuppressOp: KernelRow(OpEmitter.suppress, _is_single_or_double),
    UnpinOp: KernelRow(OpEmitter.unpin),
    ViewOp: KernelRow(OpEmitter.view),
}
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
