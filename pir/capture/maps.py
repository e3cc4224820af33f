"""`prange`, and calls under `vmap`. Such a call is a map, or a loop if a lane changes anything outside itself."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import Any

from xdsl.ir import Block, SSAValue

from pir.building import lanes
from pir.building.tracing import filled, values_in
from pir.capture import arrays, boundary, containers
from pir.capture.given import Retrace, short_size
from pir.capture.objects import (
    Array,
    Cell,
    Dict,
    Elements,
    List,
    Scalar,
    Walk,
    class_of,
    is_number,
    is_numpy,
    is_tuple,
    retuple,
    tick,
)
from pir.capture.tracer import Tracer
from pir.dialects.base import Op
from pir.dialects.building.mapping import stacked, unfilled, with_lane
from pir.dialects.building.value import Value
from pir.dialects.control import YieldOp, captures
from pir.dialects.maps import LaneOp
from pir.dialects.types import SIZE, TensorType, type_of
from pir.errors import InputError


def call(t: Tracer, mapped: lanes.Mapped, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    b, place, opener, counts = t.b, t.place, functools.partial(_container, t), []
    along: set[tuple[Cell, int]] = set()

    def measured(x: Any, axis: int) -> Any:
        if not (is_numpy(x) or is_number(x)):
            advice = "pass an array, or share it with None in in_axes"
            raise InputError(f"vmap cannot go along a {class_of(x).__name__} here; {advice}")
        axis = lanes.checked_axis(axis, x.ndim if isinstance(x, Array) else 0, "in_axes")
        counts.append(t.sizes(t.read(x))[axis])
        along.add((x, axis))
        return x

    mapped.arguments(measured, args, kwargs, opener)
    count = b.size_value(lanes.common_count(b, counts))

    def lane(i: Value) -> Any:
        def sliced(x: Array, axis: int) -> Any:
            return arrays.load(t, x, (*[slice(None)] * (axis % x.ndim), Scalar(i, True)))

        given, named = mapped.arguments(sliced, args, kwargs, opener)
        result = t.call(t.outside.pinned(mapped.function), *given, **named)
        t.place = place
        return lanes.along_axes(
            lambda x, _: b.value(lanes.as_result(x)), boundary.to_values(t, result, keeps_objects=True), 0, "out_axes"
        )

    results = lanes.along_axes(
        functools.partial(lanes.placed, b), _stacks(t, count, lane, along), mapped.out_axes, "out_axes"
    )
    return arrays.raised(results, lambda x: Array(x) if x.rank else Scalar(x, False))


def is_prange(function: Any) -> bool:
    return function is lanes.prange or function is getattr(sys.modules.get("numba"), "prange", lanes.prange)


def parallel_span(t: Tracer, *bounds: Any) -> Walk:
    """`prange(*bounds)`."""
    plain = containers.span(t, *bounds)

    def item(position: Any) -> Any:
        if isinstance(position, Scalar):
            position = Scalar(t.b.emit(LaneOp, position.value), True)
        return plain.item(position)

    return Walk(range, plain.length, item, True)


def _container(t: Tracer, x: Any) -> tuple[Mapping[Any, Any], Callable[[list[Any]], Any]] | None:
    if is_tuple(x):
        return dict(enumerate(x)), functools.partial(retuple, type(x))
    content = t.read(x) if isinstance(x, List | Dict) else None
    if isinstance(content, Elements):
        return dict(enumerate(content)), lambda items: List(Elements(items))
    if isinstance(content, dict):
        return content, lambda items: Dict(dict(zip(content, items, strict=True)))
    return None


def _stacks(t: Tracer, count: Value, lane: Callable[[Value], Any], along: set[tuple[Cell, int]]) -> Any:
    """What `lane` gives, with each value stacked. `along` has the arrays that are mapped, with their axes."""
    b, block = t.b, Block(arg_types=[SIZE.attribute])
    outer, t.checks = t.checks, Cell(True)
    began, t.loop_began = t.loop_began, tick()
    t.regions += 1
    try:
        with b.inlining(), b.inside(block), t.undone(tick()) as written:
            result = lane(b.wrap(block.args)[0])
            has_checks = t.checks.content is not True
            values = list(values_in(result))
            b.emit_all(YieldOp, *values, *([t.value(t.checks.content)] if has_checks else []))
        written.pop(t.checks, None)
    finally:
        t.checks, t.loop_began = outer, began
        t.regions -= 1
    if written:
        block.drop_all_references()
        return _in_a_loop(t, count, lane, result)
    fix_small_sizes(t, captures(block), along)
    stacks = stacked(b, count, block)
    if has_checks:
        t.require(stacks.pop().all(), "a check has failed")
    return filled(result, stacks)


def fix_small_sizes(t: Tracer, read: Iterable[SSAValue], along: Collection[tuple[Cell, int]] = ()) -> None:
    """Has the function compiled for the short axes of the arguments that lanes read, since SIMD needs static shapes.

    The number of lanes stays open. So does the first axis of an argument that lanes only read something made from.
    """
    direct = set(read)
    sources, pending = set(direct), list(direct)
    while pending:
        value = pending.pop()
        is_open = isinstance(type_ := type_of(value), TensorType) and type_.size is None
        for source in value.owner.operands if is_open and isinstance(value.owner, Op) else ():
            if source not in sources:
                sources.add(source)
                pending.append(source)
    sizes = set(t.needs.sizes)
    for cell in t.given if t.minds_obstacles else ():  # the arrays of `program` are only examples
        if cell.route is None and cell.number is not None and cell.array is not None and cell.first.ssa in sources:
            for axis, size in enumerate(cell.array.shape):
                if (cell, axis) not in along and (axis or cell.first.ssa in direct):
                    sizes.add((cell.number, axis, short_size(size)))
    if sizes != t.needs.sizes:
        raise Retrace(t.needs._replace(sizes=frozenset(sizes)))


def _in_a_loop(t: Tracer, count: Value, lane: Callable[[Value], Any], like: Any) -> Any:
    b = t.b
    counter = Cell(0)
    outs = [Cell(Array(unfilled(b, count, TensorType(x.dtype, [None] * x.rank)))) for x in values_in(like)]

    def trip() -> Value:
        i = t.value(counter.content)
        values = list(values_in(lane(i)))
        if [(x.dtype, x.rank) for x in values] != [(x.dtype, x.rank) for x in values_in(like)]:
            raise InputError("the lanes of this map give results of different dtypes or ranks")
        for out, x in zip(outs, values, strict=True):
            t.set(out, Array(with_lane(b, t.value(out.content), i, count, x)))
        t.set(counter, Scalar(i + 1, True))
        return i + 1 < count

    t.loop(count > 0, trip, [counter])
    return filled(like, [t.value(out.content) for out in outs])
