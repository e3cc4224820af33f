"""Arguments that a function needs before the run: an integer that is an axis, or the length of an array that it unpacks.

If it cannot be traced without them, it is compiled for each such integer, and for each length of such an array's short axes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any, TypeVar

from xdsl.ir import BlockArgument, OpResult, SSAValue

from pir.capture.given import Needs, short_size
from pir.capture.heap import Heap
from pir.capture.objects import Elements, List, Scalar, is_tuple
from pir.dialects.building.value import Value
from pir.dialects.shape import MeasureOp
from pir.errors import PirError

T = TypeVar("T")


def wish_for(heap: Heap, x: Any) -> None:
    """Notes the inputs that would make known the integers in `x`, which the tracer is about to refuse."""
    if isinstance(x, Scalar):
        x = x.value
    if isinstance(x, List) and isinstance(x.content, Elements):
        x = tuple(x.content)
    if isinstance(x, slice):
        x = x.start, x.stop, x.step
    if is_tuple(x):
        for item in x:
            wish_for(heap, item)
    elif isinstance(x, Value) and _is_integer(x):
        heap.wishes |= _inputs_behind(heap, x.ssa)


def _is_integer(x: Value) -> bool:
    return not x.rank and x.dtype.kind in "biu"


def _inputs_behind(heap: Heap, ssa: SSAValue) -> set[int]:
    """None of them if it also depends on the elements of an array, or on a loop's trip."""
    inputs: set[int] = set()
    pending, seen = [(ssa, False)], set()
    while pending:
        step = pending.pop()
        if step in seen:
            continue
        seen.add(step)
        ssa, is_measured = step
        if isinstance(ssa, OpResult):
            is_measured |= isinstance(ssa.op, MeasureOp)
            pending += [(operand, is_measured) for op in ssa.op.walk() for operand in op.operands]
        elif isinstance(ssa, BlockArgument) and ssa.block is heap.b.root:
            x = Value(heap.b, ssa)
            if _is_integer(x) or (is_measured and x.rank):
                inputs.add(ssa.index)
            elif not is_measured:
                return set()
        elif is_measured:  # such as the variable of a gradient, whose sizes may be those of any array
            inputs |= {argument.index for argument in heap.b.root.args if Value(heap.b, argument).rank}
        else:
            return set()
    return inputs


def granted(needs: Needs, wishes: set[int], arguments: Sequence[Any]) -> Needs:
    """`arguments` are the first inputs."""
    wanted = [(number, x) for number, x in enumerate(arguments) if number in wishes]
    sizes = {(number, axis, short_size(size)) for number, x in wanted for axis, size in enumerate(x.shape)}
    return needs._replace(sizes=needs.sizes | sizes, fixed=needs.fixed | {number for number, x in wanted if not x.ndim})


def with_fewest_sizes(trace: Callable[[Needs], T], needs: Needs, wishes: set[int], arguments: Sequence[Any]) -> T:
    """For a program, which cannot be compiled again for other sizes, and so fixes only those that it must.

    `trace` adds to `wishes`. An integer is never fixed, since the program would then ignore that input.
    """
    while True:
        try:
            traced = trace(needs)
            break
        except PirError:
            if (sizes := granted(needs, wishes, arguments).sizes) == needs.sizes:
                raise
            needs = needs._replace(sizes=sizes)
    for size in sorted(needs.sizes):
        fewer = needs._replace(sizes=needs.sizes - {size})
        with suppress(PirError):
            traced, needs = trace(fewer), fewer
    return traced
