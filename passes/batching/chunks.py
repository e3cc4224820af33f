"""Cuts a map's lanes into chunks, so that its memory does not grow with their number, and runs each as a batch."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import OpResult, SSAValue

from pir.dialects.base import Op, ops_of
from pir.dialects.building.builder import Builder
from pir.dialects.building.mapping import isolate, looped
from pir.dialects.building.value import Value
from pir.dialects.calls import free_key
from pir.dialects.control import FunctionOp, terminator
from pir.dialects.linking import gather_functions
from pir.dialects.maps import MapOp
from pir.dialects.reduce import ReduceSumOp
from pir.dialects.sizes import UNKNOWN, Size, known
from pir.dialects.types import SIZE, tensor_type
from pir.passes.batching import guards
from pir.passes.batching.forecast import Forecast
from pir.passes.batching.lanes import Lanes
from pir.passes.batching.terms import held
from pir.passes.batching.varying import is_array

CHUNKS = "batch: each lane of this is a chunk of a batch"
SPARE = "batch: this is the spare form, for runs whose shapes do not suit the batch"


def lanes_sum(result: OpResult) -> Op | None:
    """The sum over the lanes, if nothing else reads a result. Such tensors are added up, and never stacked."""
    user = next(iter(result.uses)).operation if result.has_one_use() else None
    if not isinstance(user, ReduceSumOp) or user.axes != (0,) or user.keepdims:
        return None
    type_ = tensor_type(result)
    return user if len(type_.shape) > 1 and type_.dtype.itemsize >= 4 else None


def in_chunks(b: Builder, op: MapOp, forecast: Forecast, most: Size, on_threads: bool) -> list[Value]:
    """The results of `op`, or the `lanes_sum` of those that have one. A run that belies the forecast takes `op` as it is.

    The chunks are of one size, so the last may repeat its last lane. Their bounds do not depend on the threads.
    """
    summed = [lanes_sum(result) is not None for result in op.results]
    chunks = (forecast.count + most - 1) // most
    size = (forecast.count + chunks - 1) // forecast.max(chunks, 1)
    count, chunks, size = held(forecast.count), held(chunks), held(size)

    def chunk(index: Value) -> list[Value]:
        results = _batch(b, op, forecast, b.minimum(index * size + b.arange(size), count - 1), size)
        return [x[: count - index * size].sum(0) if is_sum else x for x, is_sum in zip(results, summed, strict=True)]

    def batched() -> list[Value]:
        if known(chunks) and chunks == 1:
            return totals(_batch(b, op, forecast, b.arange(count), count))
        block = b.region([SIZE], chunk)
        if on_threads or any(summed):
            shared = isolate(block)
            gather_functions(block)
            stacks = b.insert(MapOp.make([b.size_value(chunks).ssa, *shared], {"settled": CHUNKS}, b.place, [block]))
        else:
            stacks = looped(b, b.size_value(chunks), block)
        pairs = zip(stacks, summed, strict=True)
        return [x.sum(0) if is_sum else x.reshape(chunks * size, *b.dims(x)[2:])[:count] for x, is_sum in pairs]

    def plain() -> list[Value]:
        twin = op.clone()
        twin.settled = SPARE
        return totals(b.insert(twin))

    def totals(stacks: Sequence[Value]) -> list[Value]:
        return [x.sum(0) if is_sum else x for x, is_sum in zip(stacks, summed, strict=True)]

    if not known(count) and any(None in tensor_type(x).shape for x in op.outputs):
        forecast.require(forecast.count > 0, "without lanes, the sizes of the results are the plain loop's")
    holds = forecast.all_hold()
    return batched() if holds is None else b.branch(holds, batched, plain)


def _batch(b: Builder, op: MapOp, forecast: Forecast, numbers: Value, size: Size) -> list[Value]:
    """The results of the lanes with these numbers, in shapes that are spelled with values from before the chunks."""
    body = forecast.variation.body
    values = dict[SSAValue, Value](zip(body.args, [numbers, *b.wrap(op.shared)], strict=True))
    key = _replaying(b, forecast, list(values.values()))
    lanes = Lanes(b, forecast, lambda: b.call(key, [], [SIZE])[0] >= 0, size, values)
    for argument in body.args[1:]:
        if argument in forecast.shapes:
            lanes.define(argument, values[argument])
    lanes.run(body)
    results = []
    for value in terminator(body).operands:
        x = lanes.spread(value)
        sizes = zip(x.shape[1:], forecast.shapes[value], b.dims(x)[1:], strict=True)
        results.append(
            x.reshape(size, *(held(told) if n is None and told is not UNKNOWN else own for n, told, own in sizes))
        )
    return results


def _replaying(b: Builder, forecast: Forecast, arguments: Sequence[Value]) -> str:
    """Defines a function that runs, lane by lane, all that may fail. It is dropped if nothing calls it.

    It gives a count that is made of what those ops give, so that no pass takes them for unneeded.
    """
    variation, (numbers, *shared) = forecast.variation, arguments

    def may_fail(op: Op) -> bool:
        inside = [inner for block in op.blocks for inner in variation.walk(block)] if variation.enters(op) else []
        return any(guards.can_fail(other, forecast) for other in (op, *inside))

    ops = ops_of(variation.body)[:-1]
    risky = [x for op in variation.ops(variation.body) if may_fail(op) for x in op.results if x in variation.needed]

    def lane(position: Value, total: Value) -> list[Value]:
        given = [x.ssa for x in (numbers[position], *shared)]
        twins = dict[SSAValue, SSAValue](zip(variation.body.args, given, strict=True))
        for op in ops if risky else ():
            if not isinstance(op, FunctionOp):
                b.insert(op.clone(twins))
        for x in b.wrap([twins[value] for value in risky]):
            total = total + (b.length(x) if is_array(x.ssa) else (x != x.dtype.type(0)).sum())
        return [position + 1 < b.dim(numbers, 0), position + 1, total]

    key = b.function_key(free_key(b.root, "one_by_one"))
    body = b.region([], lambda: b.loop(b.value(True), [b.value(0), b.value(0)], lane)[1:])
    b.insert(FunctionOp.make([], {"key": key}, b.place, [body], [SIZE]))
    return key
