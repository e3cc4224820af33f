"""Removes what only seems to tie the trips of a loop with a `pir.lane` together."""

from __future__ import annotations

from xdsl.ir import BlockArgument, SSAValue

from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import IfOp, WhileOp, captures, terminator, walk
from pir.dialects.maps import LaneOp
from pir.dialects.program import Module
from pir.dialects.types import TensorType, type_of
from pir.passes.analysis.independence import sources_of
from pir.passes.analysis.positions import is_outside
from pir.passes.base import ProgramPass
from pir.passes.canonicalize import CanonicalizePass
from pir.passes.dce import DCEPass
from pir.passes.rewrite import inline, replace

MOST_COPIES = 2
"""How many conditions a loop is copied for. Each doubles its code."""


class UntanglePass(ProgramPass):
    """Readies the loops that ask for threads for the proof that their trips are independent."""

    name = "pir-untangle"

    def run(self, module: Module) -> None:
        has_changed = False
        for loop in _marked(module):
            has_changed |= _forget_earlier_trips(loop)
        for _ in range(MOST_COPIES):
            for loop in reversed(_marked(module)):
                has_changed |= _copy_for_a_choice(Builder(module), loop)
        if has_changed:
            CanonicalizePass().run(module)
            DCEPass().run(module)


def _marked(module: Module) -> list[WhileOp]:
    """The outermost ones."""
    counters = [op.x for op in walk(module.body) if isinstance(op, LaneOp) and op.kind == "prange"]
    owners = dict.fromkeys(x.block.parent_op() for x in counters if isinstance(x, BlockArgument))
    loops = [op for op in owners if isinstance(op, WhileOp)]
    return [loop for loop in loops if not any(other is not loop and other.is_ancestor(loop) for other in loops)]


def _forget_earlier_trips(loop: WhileOp) -> bool:
    """An inner loop's variable, such as its counter, has an earlier trip's value only if that loop does not run.

    If it runs on all trips or on none, that is the value from before them all.
    """
    has_changed = False
    for inner in walk(loop.body):
        if not (isinstance(inner, WhileOp) and is_outside(inner.condition, loop)):
            continue
        for argument, result in zip(inner.body.args, inner.results, strict=True):
            sources = set() if argument.uses else _choices(inner.operands[1 + argument.index], loop, result) - {result}
            carried = sources.pop() if len(sources) == 1 else None
            if isinstance(carried, BlockArgument) and carried.block is loop.body:
                if _choices(terminator(loop.body).operands[1 + carried.index], loop, result) <= {carried, result}:
                    inner.operands[1 + argument.index], has_changed = loop.operands[1 + carried.index], True
    return has_changed


def _choices(value: SSAValue, loop: WhileOp, opaque: SSAValue) -> set[SSAValue]:
    """What it may be, through the branches and the loops inside `loop`, but for the one that gives `opaque`."""
    found, seen, pending = set(), set(), [value]
    while pending:
        if (value := pending.pop()) not in seen:
            seen.add(value)
            is_final = value is opaque or value.owner is loop.body or is_outside(value, loop)
            if not is_final and (sources := sources_of(value)):
                pending += sources
            else:
                found.add(value)
    return found


def _copy_for_a_choice(b: Builder, loop: WhileOp) -> bool:
    """After `a, b = b, a`, a condition may say which array a trip reads and which it writes. Each case gets a loop."""
    choices = [op for op in walk(loop.body) if isinstance(op, IfOp) and not loop.is_ancestor(op.condition.owner)]
    chosen = next((op.condition for op in choices if _chooses_an_array(op, loop)), None)
    if chosen is None:
        return False
    equal = _equals_of(chosen)

    def copy(side: int) -> list[Value]:
        results = b.insert(twin := loop.clone())
        for op in walk(twin.body):
            if isinstance(op, IfOp) and op.condition in equal:
                inline(op, op.blocks[side])
        return results

    with b.ahead_of(loop):
        results = b.branch(b.wrap([chosen])[0], lambda: copy(0), lambda: copy(1))
    replace(loop, [x.ssa for x in results])
    return True


def _chooses_an_array(op: IfOp, loop: WhileOp) -> bool:
    """Whether its branches use different ones of the arrays that loops carry, or write different ones."""

    def is_carried(x: SSAValue) -> bool:
        is_array = isinstance(type_ := type_of(x), TensorType) and type_.size != 1
        return is_array and isinstance(x, BlockArgument) and loop.is_ancestor(x.block)

    first, second = ({*filter(is_carried, captures(block))} for block in op.blocks)
    return bool(first and second and first != second)


def _equals_of(value: SSAValue) -> set[SSAValue]:
    """The values of its loop that start as it does, and stay equal to it on every trip."""
    if not (isinstance(value, BlockArgument) and isinstance(loop := value.block.parent_op(), WhileOp)):
        return {value}
    arguments, yielded = loop.body.args, terminator(loop.body).operands[1:]
    kinds: dict[SSAValue, object] = dict(zip(arguments, loop.operands[1:], strict=True))
    for _ in arguments:  # each round tells some apart, or changes nothing
        numbers: dict[object, int] = {}
        pairs = [(kinds[x], kinds.get(following, following)) for x, following in zip(arguments, yielded, strict=True)]
        kinds = {x: numbers.setdefault(pair, len(numbers)) for x, pair in zip(arguments, pairs, strict=True)}
    return {x for x in arguments if kinds[x] == kinds[value]}
