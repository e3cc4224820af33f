"""Takes a mask of attention out of the branch that applies it, as in `if length > 1: scores = scores + mask`.

    %masked = pir.if %c { yield (pir.add %scores, %mask) } else { yield %scores }
becomes
    %masked = pir.add %scores, (pir.if %c { yield %mask } else { yield -0.0 })

The scores then reach their softmax in one block, where `attention.py` can fuse them. A `sub` and a `select` move likewise.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np
from xdsl.ir import Block, OpResult

from pir.base.dtypes import kind_of
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import IfOp, terminator, walk
from pir.dialects.elementwise import AddOp, SubOp
from pir.dialects.logic import SelectOp
from pir.dialects.nn import SoftmaxOp
from pir.dialects.program import Module
from pir.dialects.reduce import ReduceMaxOp
from pir.dialects.shape import BroadcastOp
from pir.dialects.types import retype, tensor_type
from pir.passes.analysis.extents import Extents
from pir.passes.analysis.symbolic import same_shape
from pir.passes.attention_chains import Chain
from pir.passes.rewrite import erase


class _Masking(NamedTuple):
    result: OpResult
    scores: Value
    op: Op
    """It is in one of the branches, and applies the mask."""
    position: int
    """Of the mask among its operands."""
    neutral: float | bool
    """The mask that leaves the scores as they are."""
    stretch: BroadcastOp | None
    """An update in place ends with a broadcast to the scores' own shape."""


def lift_optional_masks(module: Module) -> None:
    results = [x for op in walk(module.body) if isinstance(op, IfOp) for x in op.results if _starts_a_softmax(x)]
    if not results:
        return
    b, extents = Builder(module, simplify=True), Extents(module.op, nonempty=False)
    for masking in [_masking(b, extents, result, side) for result in results for side in (0, 1)]:
        if masking:
            _lift(b, masking)


def _starts_a_softmax(x: OpResult) -> bool:
    return any(isinstance(use.operation, SoftmaxOp | ReduceMaxOp) for use in x.uses)


def _masking(b: Builder, extents: Extents, result: OpResult, side: int) -> _Masking | None:
    """How the branch `side` masks the scores that the other one yields as they are."""
    assert isinstance(branch := result.op, IfOp)
    masked, scores = b.wrap([terminator(branch.blocks[i]).operands[result.index] for i in (side, 1 - side)])
    if not (masked.ranked and scores.ranked and kind_of(scores.dtype) == "f" and masked.rank == scores.rank):
        return None
    stretch = masked.op if isinstance(masked.op, BroadcastOp) else None
    if stretch:
        if not (_is_only_yielded(masked, branch.blocks[side]) and same_shape(extents[masked.ssa], extents[scores.ssa])):
            return None
        masked = masked.source(0)
    op = masked.op
    if not (isinstance(op, AddOp | SubOp | SelectOp) and _is_only_yielded(masked, branch.blocks[side])):
        return None
    places = [i for i, x in enumerate(op.operands) if x is scores.ssa]
    if len(places) != 1 or not next(Chain([scores]).masked(b, scores, 1), None):
        return None
    if isinstance(op, SelectOp):
        is_constant = b.known(masked.source(3 - places[0])) is not None and masked.source(3 - places[0]).size == 1
        return _Masking(result, scores, op, 0, places[0] == 1, stretch) if is_constant else None
    if isinstance(op, SubOp):
        return _Masking(result, scores, op, 1, 0.0, stretch) if places == [0] else None
    return _Masking(result, scores, op, 1 - places[0], -0.0, stretch)


def _is_only_yielded(x: Value, block: Block) -> bool:
    return x.op is not None and x.op.parent is block and x.ssa.has_one_use()


def _lift(b: Builder, m: _Masking) -> None:
    branch, operands = m.result.op, b.wrap(m.op.operands)
    assert isinstance(branch, IfOp) and isinstance(following := branch.next_op, Op)
    mask, uses, old_type = (
        operands[m.position],
        [(use.operation, use.index) for use in m.result.uses],
        tensor_type(m.result),
    )
    with b.ahead_of(branch):
        neutral = b.constant(np.full([1] * mask.rank, m.neutral), mask.dtype)
    for block in branch.blocks:
        terminator(block).operands[m.result.index] = mask.ssa if block is m.op.parent else neutral.ssa
    chosen = retype(m.result, branch.types()[m.result.index])
    with b.ahead_of(following), b.located(m.op.place):
        (operands[m.position],) = b.wrap([chosen])
        if isinstance(m.op, SelectOp):  # its fill may be a constant of the branch
            operands[1:] = (x if x.ssa is m.scores.ssa else b.constant(b.known(x), x.dtype) for x in operands[1:])
        masked = b.emit(type(m.op), *operands)
        if m.stretch:
            masked = b.broadcast_to(masked, b.dims(m.scores))
        masked = b.narrowed(masked, old_type)
    for user, index in uses:
        user.operands[index] = masked.ssa
    for op in filter(None, (m.stretch, m.op)):
        erase(op)
