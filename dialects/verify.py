"""Checks a whole program: each op's own rules, where terminators stand, dominance, and the limits on size."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.control import ProgramOp, RegionOp, TerminatorOp, block_of, is_control
from pir.dialects.types import accepts, type_of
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


def verify(program: ProgramOp) -> None:
    program.inferred_types()
    _verify_block(program.body, program, set(), 0)


def _verify_block(block: Block, parent: RegionOp, visible: set[SSAValue], depth: int) -> None:
    check_depth(depth, parent.place)
    defined: list[SSAValue] = list(block.args)
    visible.update(defined)
    for op in ops_of(block):
        if isinstance(op, TerminatorOp) and (op is not block.last_op or not isinstance(op, parent.ENDS_IN)):
            raise misplaced(op, type(parent))
        for index, value in enumerate(op.operands):
            if value not in visible:
                home = block_of(value)
                early = home is not None and home.is_ancestor(op)
                problem = "before its definition" if early else "outside the region that defines it"
                raise VerifyError(f"{op.name}: operand {index} is used {problem}", op.place)
        if isinstance(op, RegionOp):
            for inner in op.blocks:
                _verify_block(inner, op, visible if is_control(op) else set(), depth + is_control(op))
        types = op.inferred_types()
        if len(types) != len(op.results) or not all(map(accepts, map(type_of, op.results), types)):
            stated, found = (", ".join(map(str, items)) for items in (op.result_types, types))
            raise VerifyError(f"{op.name}: gives ({found}), not ({stated})", op.place)
        defined += op.results
        visible.update(op.results)
    visible.difference_update(defined)
