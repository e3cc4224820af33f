"""How values flow through If and While, and the edits that add to that flow or take from it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from xdsl.ir import Block, BlockArgument, OpResult, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.building.value import Value
from pir.dialects.constant import WeightOp, constant_of
from pir.dialects.control import IfOp, WhileOp, add_result, has_effects, is_control, terminator, walk
from pir.dialects.elementwise import AddOp, SubOp
from pir.dialects.types import tensor_type, type_of
from pir.passes.rewrite import erase, keep_results


def values_under(block: Block) -> Iterator[SSAValue]:
    yield from block.args
    for op in walk(block):
        yield from op.results
        if isinstance(op, WhileOp):
            yield from op.body.args


def initial(loop: WhileOp, index: int) -> SSAValue:
    return loop.operands[1 + index]


def following(loop: WhileOp, index: int) -> SSAValue:
    """What a loop value is on the next trip."""
    return terminator(loop.body).operands[1 + index]


def loop_around(block: Block | None) -> WhileOp | None:
    """The innermost loop whose body is `block`, or holds it."""
    op = block.parent_op() if block else None
    while isinstance(op, IfOp):
        op = op.parent_op()
    return op if isinstance(op, WhileOp) else None


def sources(value: SSAValue) -> Sequence[SSAValue]:
    """The values that `value` is made from, the conditions of If and While included."""
    assert isinstance(value, OpResult | BlockArgument)
    op, index = value.op if isinstance(value, OpResult) else value.block.parent_op(), value.index
    if isinstance(op, WhileOp):
        state = op.body.args[index], op.results[index], initial(op, index), following(op, index)
        return [*state, op.operands[0], terminator(op.body).operands[0]]
    if isinstance(op, IfOp):
        return [op.operands[0], *(terminator(block).operands[index] for block in op.blocks)]
    return op.operands if op is not None and isinstance(value, OpResult) else ()


def reachable(start: Iterable[SSAValue], edges: Callable[[SSAValue], Iterable[SSAValue]]) -> set[SSAValue]:
    found, pending = set(), list(start)
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += edges(value)
    return found


def prune(block: Block) -> None:
    """Erases what the block's own results and its effects do not need. Named weights stay, so that they can be asked for."""
    inside = set(values_under(block))
    effects, needed = {op for op in walk(block) if has_effects(op)}, list(terminator(block).operands)
    for op in effects:
        needed += op.operands[:1] if is_control(op) else op.operands
        if isinstance(op, WhileOp):
            needed.append(terminator(op.body).operands[0])
    live = reachable(needed, lambda value: sources(value) if value in inside else ())
    pending = ops_of(block)[:-1]
    while pending:
        op = pending.pop()
        if live.isdisjoint(op.results) and op not in effects:
            if not isinstance(op, WeightOp) or op.anonymous:
                erase(op)
        elif isinstance(op, IfOp | WhileOp):
            keep_results(op, [result.index for result in op.results if result in live])
            pending += [inner for region in op.blocks for inner in ops_of(region)[:-1]]


def substitute(op: Op, new: Mapping[SSAValue, SSAValue]) -> None:
    """Replaces the values that `op` reads, in its regions too."""
    for user in op.walk() if is_control(op) else [op]:
        if not new.keys().isdisjoint(user.operands):
            user.operands = [new.get(value, value) for value in user.operands]


def carry(loop: WhileOp, starts: Sequence[Value]) -> list[Value]:
    """Gives a While more loop values, and returns them as its body sees them. `advance` must follow."""
    loop.operands = [*loop.operands, *(x.ssa for x in starts)]
    return [Value(x.builder, loop.body.insert_arg(x.ssa.type, len(loop.body.args))) for x in starts]


def advance(loop: WhileOp, values: Sequence[Value]) -> list[Value]:
    """Says what the values that `carry` added are on the next trip, and returns them as the loop's results."""
    return [Value(x.builder, add_result(loop, type_of(loop.body.args[len(loop.results)]), [x.ssa])) for x in values]


def is_zero(value: SSAValue) -> bool:
    return (number := constant_of(value)) is not None and not number.any()


def counter_step(loop: WhileOp, index: int) -> int | None:
    """The constant that each trip adds to an integer loop value, if there is one."""
    argument, op = loop.body.args[index], following(loop, index).owner
    if not isinstance(op, AddOp | SubOp) or tensor_type(argument).dtype.kind != "i" or not tensor_type(argument).size:
        return None
    x, y = op.operands
    step = constant_of(y) if x is argument else constant_of(x) if y is argument and isinstance(op, AddOp) else None
    if step is None or step.size != 1:
        return None
    return int(step.item() if isinstance(op, AddOp) else -step.item())
