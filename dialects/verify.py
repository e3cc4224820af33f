"""Checks a whole program: each op's own rules, where terminators stand, dominance, and the limits on size."""

from __future__ import annotations

import dataclasses

import numpy as np
from xdsl.dialects.builtin import ModuleOp
from xdsl.ir import Block
from xdsl.irdl import traits_def
from xdsl.utils.exceptions import VerifyException

from pir.dialects.base import Op, ops_of
from pir.dialects.bits import EntropyOp
from pir.dialects.calls import check_calls
from pir.dialects.constant import WeightOp
from pir.dialects.control import ProgramOp, RegionOp, TerminatorOp, captures, is_control
from pir.dialects.effects import AssignOp, CurrentOp
from pir.dialects.locations import place_of
from pir.dialects.maps import MapOp, maps_around
from pir.dialects.traits import undefined_use
from pir.dialects.types import type_of
from pir.errors import Place, VerifyError

MAX_DEPTH = 64
"""How deep If and While may nest. Passes recurse on regions, and this keeps them within Python's stack."""
MAX_OPS = 1_000_000


def check_depth(depth: int, at: Place) -> None:
    if depth > MAX_DEPTH:
        raise VerifyError(f"regions are nested more than {MAX_DEPTH} deep, which is the limit", at)


def check_count(count: int, at: Place) -> None:
    if count > MAX_OPS:
        raise VerifyError(f"the program has more than {MAX_OPS:,} ops, which is the limit", at)


def misplaced(op: Op, parent: type[RegionOp]) -> VerifyError:
    if isinstance(op, parent.ENDS_IN):
        return VerifyError(f"{op.name} must be the last op of its region", op.place)
    return VerifyError(f"{op.name} cannot stand in a {parent.name}, which ends in {parent.ENDS_IN.name}", op.place)


def check_state_op(op: Op, outermost: bool) -> None:
    if isinstance(op, WeightOp | EntropyOp) and any(maps_around(op)):
        raise VerifyError(f"{op.name} cannot stand in a {MapOp.name}; pass it as an operand", op.place)
    if isinstance(op, CurrentOp):
        raise VerifyError(f"{op.name} cannot stand in a program; use the value that was assigned", op.place)
    if isinstance(op, AssignOp) and not outermost:
        advice = "carry the weight's value through each If and While, and assign it after them"
        raise VerifyError(f"{op.name} cannot stand in a region; {advice}", op.place)


def verify(program: ProgramOp, fresh: bool = False) -> None:
    """For a program whose ops come from `Op.make`, which has seen to their form.

    With `fresh`, no op has changed since `make` checked its types, so only what lies between ops is checked.
    """
    if found := undefined_use(program):
        raise VerifyError(f"{found[0].name}: {found[1]}", place_of(found[0].location))
    program.inferred_types()
    _verify_block(program.body, program, 0, fresh)
    check_calls(program.body)


def _verify_block(block: Block, parent: RegionOp, depth: int, fresh: bool) -> None:
    check_depth(depth, parent.place)
    for op in ops_of(block):
        if isinstance(op, TerminatorOp) and (op is not block.last_op or not isinstance(op, parent.ENDS_IN)):
            raise misplaced(op, type(parent))
        check_state_op(op, isinstance(parent, ProgramOp))
        if isinstance(op, RegionOp):
            for inner in op.blocks:
                _verify_block(inner, op, depth + (is_control(op) or isinstance(op, MapOp)), fresh)
            if not is_control(op) and captures(op.blocks[0]):
                raise VerifyError(f"{op.name}: its region uses a value from outside", op.place)
            if isinstance(op, MapOp):
                check_calls(op.body)
        if not fresh:
            op.check()


def verify_foreign(program: ProgramOp) -> None:
    """For a program that xDSL has read or rewritten: also checks that each op is ours, and is as IRDL declares it."""
    for count, op in enumerate(program.walk(region_first=True)):
        place = place_of(op.location)
        check_count(count, place)
        if not isinstance(op, Op) or (isinstance(op, ProgramOp) and op is not program):
            raise VerifyError(f"{op.name} cannot stand in a {ProgramOp.name}", place)
        try:
            for value in (*op.results, *(value for region in op.regions for b in region.blocks for value in b.args)):
                type_of(value)
            definition = op.get_irdl_definition()
            dataclasses.replace(definition, traits=traits_def()).verify(op)  # `verify` says more of what traits check
            _ = op.settings
        except (VerifyException, VerifyError) as error:
            raise VerifyError(f"{op.name}: {' '.join(str(error).split())}", place) from None
    verify(program)


def only_program(module: ModuleOp) -> ProgramOp:
    """The program in a `builtin.module`, which must hold nothing else."""
    ops = list(module.ops)
    for index, op in enumerate(ops):
        if index or not isinstance(op, ProgramOp):
            raise VerifyError(
                f"a module must hold one {ProgramOp.name} and nothing else, but has this {op.name}",
                place_of(op.location),
            )
    if not ops or not isinstance(program := ops[0], ProgramOp):
        raise VerifyError(f"the module holds no {ProgramOp.name}", place_of(module.location))
    return program


def take_weights(program: ProgramOp) -> tuple[dict[str, np.ndarray], dict[str, WeightOp]]:
    """Takes the elements that are spelt out off their ops. Gives them, and an op for each key that has none."""
    spelt: dict[str, np.ndarray] = {}
    first: dict[str, WeightOp] = {}
    for op in program.walk():
        if isinstance(op, WeightOp):
            same = first.setdefault(op.key, op).type == op.type
            if (array := op.elements) is not None:
                same = same and spelt.setdefault(op.key, array).tobytes() == array.tobytes()
                op.elements = None
            if not same:
                raise VerifyError(f"two different weights are named {op.key!r}", op.place)
    return spelt, {key: op for key, op in first.items() if key not in spelt}
