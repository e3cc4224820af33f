"""Runs the lanes of a map as a batch: each op gets an axis for them, so that products with vectors become one product.

    map (%i) { %x = index %xs, %i;  yield (tanh (matmul %x, %w)) }
becomes, for each chunk of lanes,
    %x = gather %xs, %lanes;  tanh (matmul %x, %w)

`varying.py` finds the values that get the axis, `rules.py` gives it to each family of ops, and `lanes.py` to loops and
branches. `forecast.py` knows the shapes, `guards.py` foresees errors, and `costs.py` says whether it all pays.
`chunks.py` puts that together.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.array import ArrayOp
from pir.dialects.base import Op, TensorOp, ops_of
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.calls import CallOp
from pir.dialects.control import IfOp, WhileOp, walk
from pir.dialects.maps import MapOp
from pir.dialects.shape import CheckOp
from pir.dialects.sizes import known
from pir.dialects.slicing import IndexOp
from pir.dialects.types import tensor_type, type_of
from pir.errors import VerifyError
from pir.passes.batching import costs, guards
from pir.passes.batching.chunks import in_chunks, lanes_sum
from pir.passes.batching.forecast import Forecast
from pir.passes.batching.likely import LikelyShapes
from pir.passes.batching.rules import changes_shape, rule_for
from pir.passes.batching.varying import Obstacle, Variation, is_array
from pir.passes.rewrite import ancestor_in, move_before, replace

MOST_LANES = {"cpu": 128, "cuda": 1 << 16}
MOST_BYTES = {"cpu": 32 << 20, "cuda": 256 << 20}
"""What the values of one chunk of lanes may take."""
LIMIT_SHARE = 16
"""Under a memory limit, they may take only this part of it."""
LEAST_GAIN = 1.3
SMALL_LANE = 4 << 10
"""A batch that saves only the calls of kernels is for lanes of up to so many bytes."""
TOO_LITTLE = "the lanes share too little work for a batch to pay"
CACHED_BYTES = 1 << 20
"""Threads take whole chunks if no shared tensor is known to be larger. Otherwise they share each kernel."""


def in_step(b: Builder, op: MapOp, device: str, limit: int | None) -> Sequence[Value] | str:
    """The form for a map whose lanes all take one path."""
    return _attempt(b, op, device, limit, uneven=False)


def gathering(b: Builder, op: MapOp, device: str, limit: int | None) -> Sequence[Value] | str:
    """The form that gathers, for each trip and each branch, the lanes that take it."""
    return _attempt(b, op, device, limit, uneven=True)


def _attempt(b: Builder, op: MapOp, device: str, limit: int | None, uneven: bool) -> Sequence[Value] | str:
    draft, twin = Block(), op.clone()
    try:
        _take_rows_once(twin.body)
        variation = Variation(twin)
        parting = next(filter(variation.diverges, variation.walk(twin.body)), None)
        if (parting is not None) != uneven:
            raise Obstacle("all lanes take one path" if uneven else "lanes may take different paths", parting)
        with b.inside(draft):
            results = _built(b, op, variation, device, limit, uneven)
    except (Obstacle, VerifyError) as error:
        draft.drop_all_references()
        return str(error) if isinstance(error, Obstacle) else f"a batch cannot have these shapes: {error.message}"
    finally:
        twin.drop_all_references()
    for made in ops_of(draft):
        made.detach()
        b.insert(made)
    for index, total in enumerate(map(lanes_sum, op.results)):
        if total is not None:
            replace(total, [b.narrowed(results[index], type_of(total.result)).ssa])
            results[index] = b.broadcast_to(results[index], [*b.wrap([op.count]), *b.dims(results[index])])  # unused
    return results


def _take_rows_once(body: Block) -> None:
    """A lane's row of an operand is a view, but the rows of a batch are a copy. The forecast sees that they are there."""
    rows: dict[tuple[SSAValue, int], IndexOp] = {}
    for op in walk(body):
        if isinstance(op, IndexOp) and op.position is body.args[0] and op.x.owner is body:
            first = rows.setdefault((op.x, op.axis), op)
            if first is not op:
                replace(op, first.results)
            elif op.parent is not body:
                move_before(op, ancestor_in(body, op))


def _built(b: Builder, op: MapOp, variation: Variation, device: str, limit: int | None, uneven: bool) -> list[Value]:
    _check_ops(variation)
    forecast = Forecast(b, op.operands, variation)
    _check_errors(forecast)
    saves_calls = device == "cpu" and _saves_only_calls(forecast)
    memory = costs.Memory(forecast)
    if limit is not None and memory.is_guess:
        raise Obstacle("there is a memory limit, and only a lane can tell how much it takes")
    if memory.is_guess:
        with contextlib.suppress(Obstacle):
            memory = costs.Memory(LikelyShapes(b, op.operands, variation))
    room = MOST_BYTES[device] if limit is None else min(MOST_BYTES[device], limit // LIMIT_SHARE)
    if saves_calls:
        if known(memory.bytes) and memory.bytes > SMALL_LANE:
            raise Obstacle(TOO_LITTLE)
        forecast.require(memory.bytes <= SMALL_LANE, TOO_LITTLE)
    most = forecast.min(forecast.max(room // forecast.max(memory.bytes, 1), 1), MOST_LANES[device])
    if known(forecast.min(most, forecast.count)) and min(most, forecast.count) < 2:
        raise Obstacle("there is room for one lane at a time" if most < 2 else "there are not two lanes")
    if any(isinstance(inner, MapOp) for inner in variation.walk(variation.body)) and not known(most):
        forecast.require(most > 1, "the inner map needs chunks of its own")
    is_cached = all(is_array(x) or (tensor_type(x).nbytes or 0) <= CACHED_BYTES for x in op.shared)
    on_threads = device == "cpu" and limit is None and (saves_calls or (uneven and is_cached))
    return in_chunks(b, op, forecast, most, on_threads)


def _check_ops(variation: Variation) -> None:
    if calls := [op for op in variation.body.walk() if isinstance(op, CallOp)]:
        raise Obstacle("a lane calls a function that calls itself", calls[0])
    for op in variation.walk(variation.body):
        varies = [x in variation.varying for x in op.operands]
        if isinstance(op, MapOp) and varies[0]:
            raise Obstacle("the number of lanes of an inner map differs from lane to lane", op)
        if isinstance(op, TensorOp) and not isinstance(op, CheckOp) and changes_shape(op, varies):
            raise Obstacle("a shape may differ from lane to lane", op)
        if isinstance(op, ArrayOp) and variation.touches(op) and rule_for(op, varies) is None:
            raise Obstacle("each lane has a position of its own in a list", op)
        if op.regions and (variation.diverges(op) or isinstance(op, MapOp)):
            crossing = [*op.results, *(x for block in op.blocks for x in (*block.args, *variation.captured(block)))]
            if any(is_array(x) and x in variation.varying for x in crossing):
                raise Obstacle("lanes that take different paths each keep a list", op)


def _check_errors(forecast: Forecast) -> None:
    """An op that fails with no warning must be the only one that can, or a lower lane's later error might be missed."""
    variation = forecast.variation
    failing = [op for op in variation.walk(variation.body) if guards.can_fail(op, forecast)]
    for op in failing if len(failing) > 1 else ():
        alike = guards.fails_alike(op, [x in variation.varying for x in op.operands])
        if not guards.is_foreseeable(op) and not (alike and _meets_all_lanes(op, variation)):
            raise Obstacle(f"{op.name} may fail for some lanes, and so may another op", op)


def _meets_all_lanes(op: Op, variation: Variation) -> bool:
    parent = op.parent_op()
    while parent is not variation.body.parent_op():
        assert isinstance(parent, IfOp | WhileOp | MapOp)
        if variation.diverges(parent):
            return False
        parent = parent.parent_op()
    return True


def _saves_only_calls(forecast: Forecast) -> bool:
    """Raises if a batch saves nothing on a CPU."""
    if costs.fits_registers(forecast):
        raise Obstacle("a lane has only a few numbers, which do better in registers")
    found = costs.cycles(forecast, forecast.variation.body)
    if found.alone < LEAST_GAIN * found.batched:
        raise Obstacle(TOO_LITTLE)
    return found.alone - found.calls < found.batched
