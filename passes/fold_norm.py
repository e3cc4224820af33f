"""Folds a constant scale and shift of each channel, such as batch norm at inference, into the layer before it."""

from __future__ import annotations

import numpy as np

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import walk
from pir.dialects.conv import ConvOp
from pir.dialects.elementwise import AddOp, DivOp, MulOp, SubOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module
from pir.dialects.types import F32, F64, type_of
from pir.passes.rewrite import forward

LARGEST_SHIFT, LARGEST_SCALE = 256, 1 << 16
"""Past these, the rounding or the overflow of a step could show in the result, so the step stays as it is."""
COPIED_BYTES = 4096
"""Scaled weights are a second copy. A layer with more than this keeps its own, and its kernel scales the sums."""


def fold_norm(module: Module) -> None:
    """Folds per-channel scales into the weights of a conv or a matmul, and the shifts into one bias."""
    b = Builder(module)
    with np.errstate(all="ignore"):
        for op in walk(module.body):
            if isinstance(op, ConvOp | MatMulOp):
                _fold_into(b, op)


def _fold_into(b: Builder, layer: ConvOp | MatMulOp) -> None:
    x, filters, last = b.wrap([*layer.operands, layer.result])
    weights, axis = b.known(filters), 1 if isinstance(layer, ConvOp) else last.rank - 1
    if weights is None or not filters.ssa.has_one_use() or last.dtype not in (F32, F64) or not last.shape[axis]:
        return
    scale, shift = np.ones(len(weights) if isinstance(layer, ConvOp) else weights.shape[-1]), np.zeros(1)
    while isinstance(user := last.ssa.get_user_of_unique_use(), Op) and user.parent is layer.parent:
        step = _step(b, user, last, axis)
        if step is None:
            break
        factor, total = scale * step[0], shift * step[0] + step[1]
        if not ((abs(total) <= LARGEST_SHIFT).all() and (abs(factor) <= LARGEST_SCALE).all()):
            break
        if ((factor != 0) & (abs(factor) < 1 / LARGEST_SCALE**2)).any():
            break
        scale, shift, last = factor, total, b.wrap(user.results)[0]
    if (scale == scale[0]).all():
        return  # one factor costs nothing in the fused kernel, and would cost a copy of the weights
    spread = (-1,) + (1,) * (last.rank - 1 - axis)
    if weights.nbytes > COPIED_BYTES:
        with b.ahead_of(layer):
            y = b.emit(type(layer), x, filters, **layer.settings) * scale.astype(last.dtype).reshape(spread)
            forward(last.ssa, (y + shift.astype(last.dtype).reshape(spread) if shift.any() else y).ssa)
        return
    scaled = weights * scale.astype(last.dtype).reshape((*spread, 1) if isinstance(layer, ConvOp) else spread)
    if np.isfinite(scaled).all():
        with b.ahead_of(layer):
            y = b.emit(type(layer), x, scaled, **layer.settings)
            forward(last.ssa, (y + shift.astype(last.dtype).reshape(spread) if shift.any() else y).ssa)


def _step(b: Builder, op: Op, x: Value, axis: int) -> tuple[np.ndarray | int, np.ndarray | int] | None:
    """The scale and the shift that `op` applies to each channel of `x`, or None if it does something else."""
    if not isinstance(op, AddOp | SubOp | MulOp | DivOp) or type_of(op.result) != x.type:
        return None
    first = op.operands[0] is x.ssa
    other = b.known(b.wrap(op.operands)[first])
    if other is None or other.size != (1, *other.shape)[max(0, 1 + other.ndim - x.rank + axis)]:
        return None
    numbers = other.reshape(-1).astype(F64)
    if isinstance(op, AddOp):
        return 1, numbers
    if isinstance(op, SubOp):
        return (1, -numbers) if first else (-1, numbers)
    if isinstance(op, MulOp):
        return numbers, 0
    return (1 / numbers, 0) if first else None
