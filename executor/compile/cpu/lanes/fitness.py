"""Which bodies of a map can run with a lane in each lane of a vector."""

from __future__ import annotations

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import is_half, kind_of
from pir.dialects.base import LiteralOp, Op, ViewOp, ops_of, static_size
from pir.dialects.bits import BitCastOp
from pir.dialects.control import IfOp, WhileOp, YieldOp, terminator, walk
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.index import ScatterOp
from pir.dialects.internal import FusedOp, UnpinOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.python import RaiseOp
from pir.dialects.reduce import ReduceOp
from pir.dialects.shape import CheckOp, DimOp, ReshapeOp
from pir.dialects.sizes import known
from pir.dialects.slicing import ConcatOp, IndexOp, SetSliceOp
from pir.dialects.types import TensorType, tensor_type, type_of

MOST_ELEMENTS = 32
"""A lane holds each element of a tensor in a register of its own, up to so many."""
MOST_STATE = 96
"""The most elements that one loop may carry."""
MOST_WORK = 6000
"""The most elements that all the ops may compute. The code grows with these."""
GATHER_COST = 3
"""Lanes that each read at a place of their own gain nothing, unless they compute so many numbers for each that they read."""


def is_small(value: SSAValue) -> bool:
    size = tensor_type(value).size
    return size is not None and 0 < size <= MOST_ELEMENTS


def obstacle(body: Block) -> str | None:
    """Why not, for a profile; or None. The body's first argument is the lane's number, and all lanes share the others."""
    work = 0
    for op in walk(body):
        for member in op.members if isinstance(op, FusedOp) else [op]:
            if problem := _problem(member):
                return f"line {member.place.line}: {problem}" if member.place.line else problem
            if not isinstance(member, ViewOp | LiteralOp | UnpinOp):
                work += sum(tensor_type(value).size or 0 for value in member.results)
    if not all(map(is_small, terminator(body).operands)):
        return f"a result has more than {MOST_ELEMENTS} elements, or a size that only the run knows"
    if any(isinstance(op, WhileOp) and _mostly_reads(op) for op in ops_of(body)):
        return "its loop does little but read from arrays, at other places in each lane"
    return "its code would be too long" if work > MOST_WORK else None


def _mostly_reads(loop: WhileOp) -> bool:
    read = computed = 0
    for op in walk(loop.body):
        for member in op.members if isinstance(op, FusedOp) else [op]:
            if isinstance(member, IndexOp):
                moves = loop.is_ancestor(member.position.owner) and not known(static_size(member.position))
                if moves and not is_small(member.x) and is_small(member.result):
                    read += tensor_type(member.result).size or 0
            elif isinstance(member, ElementwiseOp | ReduceOp | MatMulOp):
                if kind_of(tensor_type(member.result).dtype) != "b":
                    computed += max(tensor_type(x).size or 0 for x in (member.result, *member.operands))
    return computed < GATHER_COST * read


def _problem(op: Op) -> str | None:
    types = [type_of(value) for value in (*op.operands, *op.results)]
    for type_ in types:
        if not (isinstance(type_, TensorType) and type_.ranked) or is_half(type_.dtype) or kind_of(type_.dtype) == "c":
            return f"a lane has a {type_}"
    if isinstance(op, LiteralOp | YieldOp | DimOp | UnpinOp | RaiseOp | CheckOp):
        return None
    if isinstance(op, ViewOp) and not isinstance(op, ReshapeOp):
        is_fixed = isinstance(op, IndexOp) or all(known(static_size(size)) for size in op.operands[1:])
        return None if is_fixed else f"{op.name} takes a size that only the run knows"
    kinds = (
        IfOp | WhileOp | ElementwiseOp | ReduceOp | MatMulOp | ConcatOp | ReshapeOp | BitCastOp | SetSliceOp | ScatterOp
    )
    if not isinstance(op, kinds):
        return f"{op.name} has no form in lanes"
    stretched = isinstance(op, ElementwiseOp | WhileOp)  # its operands take the shape of its results
    if not all(map(is_small, op.results if stretched else (*op.operands, *op.results))):
        return f"a value has more than {MOST_ELEMENTS} elements, or a size that only the run knows"
    if isinstance(op, WhileOp) and sum(tensor_type(value).size or 0 for value in op.results) > MOST_STATE:
        return f"a loop carries more than {MOST_STATE} elements"
    if isinstance(op, SetSliceOp):
        bounds = [number for step in op.path(op.bounds) if not step.is_index for number in step.numbers]
        return None if all(known(static_size(n)) for n in bounds) else "a slice has a bound that only the run knows"
    if isinstance(op, ScatterOp) and any(tensor_type(index).shape for index in op.indices):
        return "a write has an array of indices"
    return None
