"""Training and evaluation, in a model whose layers act differently in the two.

Such a layer is written both ways, and a flag chooses. The flag is a constant that says true, so the program trains unless
`to_torch` settles it otherwise.

    %y = select %flag, (dropout of %x), %x       becomes, in evaluation,       %x
"""

from __future__ import annotations

from collections.abc import Collection
from typing import TypeGuard, cast

from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.graph import sweep
from pir.dialects.building.value import Value
from pir.dialects.constant import WeightOp
from pir.dialects.control import ProgramOp, walk
from pir.dialects.logic import SelectOp
from pir.dialects.program import Module
from pir.dialects.types import type_of

_ROLE = "training"


def new_flag(b: Builder, layer: str) -> Value:
    """Whether the layer of this dotted name trains. The two sides of a select on it must have one shape."""
    flag = b.anonymous_weight(b.as_array(True, None))
    op = cast(WeightOp, flag.op)
    op.role, op.aliases = _ROLE, (layer,)
    return flag


def is_flag(op: object) -> TypeGuard[WeightOp]:
    return isinstance(op, WeightOp) and op.anonymous and op.role == _ROLE and bool(op.aliases)


def _flags(program: ProgramOp) -> list[WeightOp]:
    return [op for op in walk(program.body) if is_flag(op)]


def layers_with_modes(program: ProgramOp) -> list[str]:
    return sorted({op.aliases[0] for op in _flags(program)})


def settle_modes(module: Module, evaluating: Collection[str] = ()) -> None:
    """Leaves one side of each choice: evaluation for the layers that are named, and training for the others."""
    flags = _flags(module.op)
    if not flags:
        return
    b = Builder(module)
    for flag in flags:
        trains = flag.aliases[0] not in evaluating
        for user in {cast(Op, use.operation) for use in flag.result.uses}:
            if isinstance(user, SelectOp) and user.condition is flag.result:
                chosen = b.wrap([user.x if trains else user.y])[0]
                with b.ahead_of(user):
                    user.result.replace_all_uses_with(b.narrowed(chosen, type_of(user.result)).ssa)
        flag.result.replace_all_uses_with(b.constant(trains).ssa)
        module.weights.pop(flag.key, None)
    sweep(module.body)
