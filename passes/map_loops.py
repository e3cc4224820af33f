"""Replaces a map by a loop whose trips are plainly independent, and which asks for threads with a `pir.lane`.

A result of which only the sum over the lanes is read is never stacked: the loop adds it up.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from xdsl.ir import Block, OpResult

from pir.dialects.base import Op, ops_of
from pir.dialects.building.builder import Builder
from pir.dialects.building.graph import sweep
from pir.dialects.building.mapping import opened
from pir.dialects.building.value import Value
from pir.dialects.calls import free_key
from pir.dialects.control import FunctionOp, terminator
from pir.dialects.maps import UNEQUAL_LANES, LaneOp, MapOp
from pir.dialects.program import Module
from pir.dialects.reduce import ReduceSumOp
from pir.dialects.types import tensor_type, type_of
from pir.passes.analysis.lane_shapes import lane_shapes
from pir.passes.rewrite import erase, forward, keep_results

Lane = Callable[[Value], Sequence[Value]]


def into_a_loop(b: Builder, module: Module, op: MapOp, reasons: Sequence[str]) -> None:
    keep_results(op, [result.index for result in op.results if result.uses])
    sweep(op.body)
    sums = [*map(_sum_of, op.results)]
    loop, block = _Loop(b, b.wrap(op.operands)[0], [x is not None for x in sums], reasons), opened(op)
    if (shapes := lane_shapes(b, block)) is None:
        values = loop.after_the_first_lane(block, free_key(module.body, "lane"))
    else:
        values = loop.of_known_shapes(block, shapes)
    for result, total, x in zip(op.results, sums, values, strict=True):
        old = result if total is None else total.result
        forward(old, b.narrowed(x, type_of(old)).ssa)
        if total is not None:
            erase(total)
    erase(op)


def _sum_of(result: OpResult) -> Op | None:
    """Numbers are stacked all the same: their sum is then more exact, and their lanes can run in SIMD."""
    user = next(iter(result.uses)).operation
    if not (result.has_one_use() and isinstance(user, ReduceSumOp) and user.axes == (0,) and not user.keepdims):
        return None
    type_ = tensor_type(result)
    return user if len(type_.shape) > 1 and type_.dtype.itemsize >= 4 else None


class _Loop:
    def __init__(self, b: Builder, count: Value, summed: Sequence[bool], reasons: Sequence[str]) -> None:
        self.b, self.count, self.summed, self.reasons = b, count, summed, tuple(reasons)

    def of_known_shapes(self, block: Block, shapes: Sequence[Sequence[Any]]) -> list[Value]:
        end = terminator(block)

        def lane(i: Value) -> list[Value]:
            block.args[0].replace_all_uses_with(i.ssa)
            for op in ops_of(block)[:-1]:
                op.detach()
                self.b.insert(op)
            return self.b.wrap(end.operands)

        results = self._from(0, self._zeros(shapes, block), lane)
        block.drop_all_references()
        return results

    def after_the_first_lane(self, block: Block, key: str) -> list[Value]:
        """That lane tells the shapes, and so runs alone."""
        b, types = self.b, [*map(tensor_type, terminator(block).operands)]
        b.insert(FunctionOp.make([], {"key": key}, b.place, [block], types))

        def some() -> list[Value]:
            first = b.call(key, [b.value(0)], types)
            shapes = [b.dims(x) for x in first]

            def lane(i: Value) -> list[Value]:
                return [*map(self._of_shape, b.call(key, [i], types), shapes)]

            return self._from(1, self._entered(self._zeros(shapes, block), b.value(0), first), lane)

        def none() -> list[Value]:
            return self._zeros([[size or 0 for size in type_.shape] for type_ in types], block)

        return b.branch(self.count > 0, some, none)

    def _of_shape(self, x: Value, shape: Sequence[Any]) -> Value:
        for size, wanted in zip(self.b.dims(x), shape, strict=True):
            if isinstance(size, Value):
                x = self.b.check(x, size == wanted, UNEQUAL_LANES)
        return x

    def _zeros(self, shapes: Sequence[Sequence[Any]], block: Block) -> list[Value]:
        dtypes = (type_of(x).dtype for x in cast(Op, block.last_op).operands)
        rows = zip(shapes, dtypes, self.summed, strict=True)
        return [self.b.zeros(shape if is_sum else [self.count, *shape], dtype) for shape, dtype, is_sum in rows]

    def _entered(self, outs: Sequence[Value], i: Value, results: Sequence[Value]) -> list[Value]:
        b, entered = self.b, []
        for out, x, is_sum in zip(outs, results, self.summed, strict=True):
            if is_sum:
                entered.append(out + x if out.size is not None else b.broadcast_to(out + x, b.dims(out)))
            else:
                entered.append(b.update(out, i, x))
        return [b.narrowed(x, out.type) for x, out in zip(entered, outs, strict=True)]

    def _from(self, first: int, starts: Sequence[Value], lane: Lane) -> list[Value]:
        def trip(counter: Value, *outs: Value) -> list[Value]:
            i, following = self.b.emit(LaneOp, counter, kind="vmap", reasons=self.reasons), counter + 1
            return [following < self.count, following, *self._entered(outs, i, lane(i))]

        return self.b.loop(self.count > first, [self.b.value(first), *starts], trip)[1:]
