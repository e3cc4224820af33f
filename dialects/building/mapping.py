"""Builds a `pir.map`, or the While that means the same."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.building.builder import Builder
from pir.dialects.building.graph import sweep
from pir.dialects.building.value import Value
from pir.dialects.calls import calls_under
from pir.dialects.constant import ConstantOp
from pir.dialects.control import FunctionOp, captures, terminator, walk
from pir.dialects.effects import CurrentOp
from pir.dialects.linking import gather_functions
from pir.dialects.maps import UNEQUAL_LANES, MapOp
from pir.dialects.names import set_name
from pir.dialects.shape import RefineOp
from pir.dialects.types import SIZE, TensorType, tensor_type


def map_lanes(b: Builder, count: Any, lane: Callable[[Value], Sequence[Any]]) -> list[Value]:
    """The results of `lane(i)` for each `i` below `count`, stacked. It is called once, and may use any value around."""
    with b.inlining():
        block = b.region([SIZE], lane)
    return stacked(b, b.size_value(count), block)


def stacked(b: Builder, count: Value, block: Block) -> list[Value]:
    """The same for a finished block, which takes the lane's number. One with an effect becomes a While."""
    if not stands_alone(block):
        return looped(b, count, block)
    for op in walk(block):
        if isinstance(op, CurrentOp):
            op.detach()
            b.insert(op)
    sweep(block)
    shared = isolate(block)
    gather_functions(block)
    return b.insert(MapOp.make([count.ssa, *shared], at=b.place, blocks=[block]))


def stands_alone(block: Block) -> bool:
    """Whether `block` has no effect, and calls only functions of its own."""
    own = {op.key for op in walk(block) if isinstance(op, FunctionOp)}
    return not any(op.EFFECT for op in walk(block)) and all(call.callee in own for call in calls_under(block))


def isolate(block: Block) -> list[SSAValue]:
    """Copies in the constants that `block` captures. Gives the other captures, which are now its last arguments."""
    twins, shared = dict[SSAValue, SSAValue](), []
    for value in captures(block):
        if isinstance(value.owner, ConstantOp):
            block.insert_op_before(value.owner.clone(twins), cast(Op, block.first_op))
        else:
            twins[value] = block.insert_arg(value.type, len(block.args))
            set_name(twins[value], value.name_hint)
            shared.append(value)
    for op in walk(block):
        if any(value in twins for value in op.operands):
            op.operands = [twins.get(value, value) for value in op.operands]
    return shared


def opened(op: MapOp) -> Block:
    """Takes the body out of `op`. It then captures the operands, and takes only the lane's number."""
    block = op.regions[0].detach_block(op.body)
    for argument, value in reversed(list(zip(block.args[1:], op.operands[1:], strict=True))):
        argument.replace_all_uses_with(value)
        block.erase_arg(argument)
    return block


def looped(b: Builder, count: Value, block: Block) -> list[Value]:
    """A While that takes over the ops of `block`, and fills a tensor for each value that it yields."""
    end = terminator(block)
    starts = [unfilled(b, count, tensor_type(value)) for value in end.operands]

    def trip(i: Value, *outs: Value) -> list[Value]:
        block.args[0].replace_all_uses_with(i.ssa)
        for op in ops_of(block)[:-1]:
            op.detach()
            b.insert(op)
        outs = tuple(with_lane(b, out, i, count, x) for out, x in zip(outs, b.wrap(end.operands), strict=True))
        following = i + 1
        return [following < count, following, *outs]

    results = b.loop(count > 0, [b.value(0), *starts], trip)[1:]
    block.drop_all_references()
    return results


def unfilled(b: Builder, count: Value, lane: TensorType) -> Value:
    """What is there before the first lane. A size that only a lane can tell is 0 until then."""
    zeros = b.zeros([count, *(size or 0 for size in lane.shape)], lane.dtype)
    if lane.size is not None:
        return zeros
    wide = TensorType(lane.dtype, [zeros.shape[0], *lane.shape])
    return b.insert(RefineOp.make([zeros.ssa], {"type": zeros.type}, b.place, types=[wide]))[0]


def with_lane(b: Builder, out: Value, i: Value, count: Value, x: Value) -> Value:
    """`out`, with `x` as the result of lane `i`. It keeps its type."""
    type_, before = out.type, out
    if None in out.shape[1:]:
        (out,) = b.branch(i == 0, lambda: [b.zeros([count, *b.dims(x)], x.dtype)], lambda: [before])
        for axis in range(x.rank):
            if before.shape[axis + 1] is None:
                x = b.check(x, b.dim(x, axis) == b.dim(out, axis + 1), UNEQUAL_LANES)
    return b.narrowed(b.update(out, i, x), type_)
