"""Finds the assigned weights that a run may write where they lie, as a cache that gains a row.

    %v = set_slice %w, %row, ...;  assign %w, %v

needs no copy of `%w` if nothing reads it afterwards. The run's journal keeps the old row, in case the run fails.
"""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from pir.dialects.base import Op, TensorOp, ViewOp, ops_of
from pir.dialects.constant import WeightOp
from pir.dialects.control import ProgramOp, walk
from pir.dialects.index import ScatterOp
from pir.dialects.internal import UnpinOp
from pir.dialects.shape import CheckOp, RefineOp
from pir.dialects.slicing import SetSliceOp
from pir.executor.compile.cpu.table import has_native_form
from pir.passes.rewrite import ancestor_in

LEAST_BYTES = 128 << 10
"""Copying a smaller weight costs less than an entry in the journal."""


def take_overwrites(program: ProgramOp, assigned: Sequence[str]) -> dict[str, list[Op]]:
    """The ops that may write into each such weight. Its new value, one of the last outputs, is then no longer returned."""
    end, positions = program.end, {op: position for position, op in enumerate(ops_of(program.body))}
    weights = [op for op in walk(program.body) if isinstance(op, WeightOp) and op.trainable]
    count, found = len(end.operands) - len(assigned), {}
    for key, value in zip(assigned, end.operands[count:], strict=True):
        weight, updates = _updates(value)
        if weight is None or (weight.type.nbytes or 0) < LEAST_BYTES:
            continue
        is_own = [op for op in weights if op.key == key] == [weight]
        if is_own and updates and all(has_native_form(op) and _reads_last(op, positions) for op in updates):
            found[key] = updates
    kept = [*range(count), *(count + i for i, key in enumerate(assigned) if key not in found)]
    end.operands, end.names = [end.operands[i] for i in kept], tuple(end.names[i] for i in kept)
    return found


def _updates(value: SSAValue) -> tuple[WeightOp | None, list[Op]]:
    """The weight of which `value` is a partly changed copy, and the ops that change it."""
    updates: list[Op] = []
    while isinstance(op := value.owner, SetSliceOp | ScatterOp | CheckOp | RefineOp):
        updates += [] if isinstance(op, ViewOp) else [op]
        value = op.operands[0]
    return (op, updates) if isinstance(op, WeightOp) else (None, [])


def _reads_last(update: Op, positions: dict[Op, int]) -> bool:
    """Whether all else is done with the old elements before `update`, and has kept no view of them."""
    old = update.operands[0]
    while isinstance(old.owner, ViewOp):
        old = old.owner.operands[0]
    assert update.parent is not None
    pending = [old]
    while pending:
        for use in pending.pop().uses:
            user = use.operation
            if isinstance(user, ViewOp):
                pending.append(user.result)
            elif user is not update or use.index:
                copies = isinstance(user, TensorOp) and not isinstance(user, UnpinOp)
                if not copies or positions[ancestor_in(update.parent, user)] >= positions[update]:
                    return False
    return True
