"""Estimates of memory and work, for the passes that trade one against the other."""

from __future__ import annotations

import math

from xdsl.ir import SSAValue

from pir.dialects.base import LiteralOp, Op, ViewOp
from pir.dialects.calls import CallOp
from pir.dialects.control import is_control
from pir.dialects.conv import ConvolutionOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.quantised import NARROW_PRODUCTS
from pir.dialects.sizes import known
from pir.dialects.slicing import IndexOp, SliceOp
from pir.dialects.types import TensorType, type_of

SMALL = 1024
"""A value of at most this many bytes may be kept for any length of time."""
DYNAMIC_SIZE = 1024
"""What a size counts as where only a run knows it."""


def estimated_bytes(value: SSAValue) -> int:
    """The size of a tensor. One with a dynamic shape, and a tensor array, always count as more than `SMALL`."""
    type_ = type_of(value)
    if not (isinstance(type_, TensorType) and type_.ranked):
        return DYNAMIC_SIZE**2
    if type_.size is not None:
        return type_.size * type_.dtype.itemsize
    return SMALL + math.prod(DYNAMIC_SIZE if size is None else size for size in type_.shape) * type_.dtype.itemsize


def result_bytes(op: Op) -> int:
    return sum(map(estimated_bytes, op.results))


def worth_keeping(op: Op) -> bool:
    """Whether to hold the results of `op` sooner than compute them again: they are small, or costly for their size."""
    size = result_bytes(op)
    return size <= SMALL or (
        isinstance(op, (MatMulOp, ConvolutionOp, *NARROW_PRODUCTS)) and size <= sum(map(estimated_bytes, op.operands))
    )


def allocates(op: Op) -> bool:
    """Whether `op` may take more than `SMALL` bytes. One that changes an array counts, as it may copy the array."""
    if is_control(op) or isinstance(op, CallOp):
        return True
    return not isinstance(op, ViewOp | LiteralOp) and result_bytes(op) > SMALL


def covered_share(op: ViewOp) -> float:
    """The part of its operand that a view covers; 0 where only a run can tell."""
    if not op.NARROWS:
        return 1
    spec, *bounds = op.static_operands()
    if isinstance(op, IndexOp):
        return 1 / max(spec.shape[op.axis], 1) if known(spec.shape[op.axis]) else 0
    if not isinstance(op, SliceOp) or not all(map(known, bounds)):
        return 0
    share = 1.0
    for i, axis in enumerate(op.axes):
        lengths = [max(spec.shape[axis], 1)] if known(spec.shape[axis]) else [64, 1 << 40]
        share *= min(len(range(n)[slice(*bounds[3 * i : 3 * i + 3])]) / n for n in lengths)
    return share
