"""Which ops have a native form."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from pir.dialects import array, conv
from pir.dialects.base import Op, ViewOp
from pir.dialects.control import IfOp, TerminatorOp, WhileOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.index import GatherOp, ScatterOp
from pir.dialects.internal import FusedOp, UnpinOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.pool import PoolOp
from pir.dialects.reduce import ArgExtremeOp, CumSumOp, ReduceOp
from pir.dialects.shape import DimOp, IotaOp
from pir.dialects.slicing import ConcatOp, PadOp, SetSliceOp
from pir.dialects.types import F16, F32, F64, ArrayType, tensor_type, type_of
from pir.executor.compile.cpu.gemm import MOST_AXES
from pir.executor.runtime.cpu.host import host

MOST_PHASES = 64
"""A transposed convolution is one product for each combination of positions within its strides."""

_ALWAYS = (
    *(IfOp, WhileOp, TerminatorOp, FusedOp, ElementwiseOp, ReduceOp, ViewOp, UnpinOp, DimOp, IotaOp, PoolOp),
    *(ConcatOp, PadOp, SetSliceOp, GatherOp, ScatterOp, ArgExtremeOp, CumSumOp),
    *(array.ArrayCreateOp, array.ArrayLengthOp, array.ArrayReadOp, array.ArrayAppendOp, array.ArrayWriteOp),
    array.ArrayJoinOp,
)
PRODUCTS = (MatMulOp, conv.ConvOp, conv.ConvTransposeOp, conv.ConvFiltersOp)


def can_hold(value: SSAValue) -> bool:
    type_ = type_of(value)
    ranked = type_.empty or type_.element.ranked if isinstance(type_, ArrayType) else type_.ranked
    return ranked and (type_.dtype != F16 or host().converts_float16)


def has_native_form(op: Op) -> bool:
    """For an If or a While, this says nothing of the ops inside."""
    if not all(map(can_hold, (*op.operands, *op.results))):
        return False
    if isinstance(op, PRODUCTS):
        result = tensor_type(op.result)
        phases = math.prod(op.strides) if isinstance(op, conv.ConvTransposeOp) else 1
        return result.dtype in (F32, F64) and len(result.shape) <= MOST_AXES and phases <= MOST_PHASES
    return isinstance(op, _ALWAYS) or (isinstance(op, array.ArrayPopOp) and len(op.operands) == 1)
