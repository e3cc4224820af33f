"""Estimates of what a lane costs, alone and in a batch: cycles of a CPU, and bytes."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable
from typing import NamedTuple, cast

from xdsl.ir import Block, SSAValue

from pir.base.dtypes import is_inexact
from pir.dialects.attention import AttentionOp
from pir.dialects.base import LiteralOp, Op, TensorOp, ViewOp
from pir.dialects.control import IfOp, WhileOp, reads, terminator
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.factorisation import FactoringOp
from pir.dialects.maps import MapOp
from pir.dialects.math import FloatOp
from pir.dialects.shape import BroadcastOp, CheckOp, MeasureOp
from pir.dialects.sizes import UNKNOWN, Size, Spec
from pir.dialects.slicing import IndexOp, WriteOp
from pir.dialects.types import type_of
from pir.passes.batching.forecast import Forecast
from pir.passes.batching.guards import can_fail
from pir.passes.batching.rules import rule_for
from pir.passes.batching.terms import identity
from pir.passes.batching.varying import is_array

SOME_SIZE, SOME_TRIPS, SOME_LANES = 64, 16, 32
"""What a size, a loop's trips and the lanes of a batch count as, where only a run knows them."""
LARGE_SIZE = 512
"""What a size or the length of an array counts as for memory, where not even the start of the map knows it."""
IN_REGISTERS = 32
"""A lane needs no kernel for a tensor of up to so many elements."""
CALL = 100
"""The cycles that a kernel's call and its result's memory take."""
CHEAP_BRANCHES = 4096
"""Branches that compute up to so many elements cost less than gathering the lanes that take them."""


class Cycles(NamedTuple):
    alone: float
    batched: float
    calls: float = 0
    """The part of `alone` that does not grow with the tensors."""

    def plus(self, other: Cycles, times: float = 1) -> Cycles:
        return Cycles(*(own + times * more for own, more in zip(self, other, strict=True)))


def _shape(forecast: Forecast, value: SSAValue) -> tuple[int, ...]:
    return tuple(SOME_SIZE if size is None else size for size in forecast.static_shape(value))


def elements(forecast: Forecast, value: SSAValue) -> int:
    return 1 if is_array(value) else math.prod(_shape(forecast, value))


def _is_small(forecast: Forecast, value: SSAValue) -> bool:
    return None not in forecast.static_shape(value) and elements(forecast, value) <= IN_REGISTERS


def _is_free(op: Op, forecast: Forecast) -> bool:
    """A view is, unless each lane takes it from a place of its own."""
    if isinstance(op, IndexOp) and op.position in forecast.variation.varying:
        return False
    return isinstance(op, ViewOp | LiteralOp | MeasureOp)


def fits_registers(forecast: Forecast) -> bool:
    """Whether nothing that a lane computes, or computes with, is more than a few numbers."""
    for op in forecast.variation.walk(forecast.variation.body):
        if not isinstance(op, ViewOp | LiteralOp | MeasureOp) and not op.regions and forecast.variation.touches(op):
            if not all(
                _is_small(forecast, x) and not is_array(x) for x in (*op.operands, *op.results) if x in forecast.shapes
            ):
                return False
    return True


def is_cheap(op: IfOp, forecast: Forecast) -> bool:
    """Whether both branches may as well run for all lanes, as nothing in them takes long, or fails but by a check."""
    count = 0
    for inner in (inner for block in op.blocks for inner in forecast.variation.walk(block)):
        if not isinstance(inner, ElementwiseOp | ViewOp | LiteralOp | MeasureOp | IfOp):
            return False
        if isinstance(inner, ElementwiseOp) and is_inexact(type_of(inner.result).dtype):
            return False  # the gradient would bring NaN from the lanes that do not take the branch
        if can_fail(inner, forecast) and not isinstance(inner, CheckOp):
            return False
        if isinstance(inner, IfOp) and any(map(is_array, inner.results)):
            return False
        count += elements(forecast, inner.result) if isinstance(inner, ElementwiseOp) else 0
    return count <= CHEAP_BRANCHES


def cycles(forecast: Forecast, block: Block, is_repeated: bool = False) -> Cycles:
    """Of one lane. Work that no lane's number bears on leaves a loop over lanes too, unless a region holds it."""
    variation, total = forecast.variation, Cycles(0, 0)
    for op in variation.ops(block):
        if variation.enters(op):
            times = 0.5 if isinstance(op, IfOp) else SOME_TRIPS
            is_mixed = is_repeated or variation.touches(op)
            for inner in op.blocks:
                total = total.plus(cycles(forecast, inner, is_mixed), times)
            if variation.diverges(op):
                moved = [x for inner in op.blocks for x in (*inner.args, *variation.captured(inner))]
                moved = [x for x in (*moved, *op.results) if x in variation.needed and x in variation.varying]
                moving = sum(4 + elements(forecast, x) / 8 + CALL / SOME_LANES for x in moved)
                total = total.plus(Cycles(0, moving), times)
        elif not _is_free(op, forecast) and (is_repeated or variation.touches(op)):
            total = total.plus(_op_cycles(forecast, op))
    return total


def _op_cycles(forecast: Forecast, op: Op) -> Cycles:
    varying = forecast.variation.varying
    values = [
        x
        for x in (op.operands[1:2] if isinstance(op, WriteOp) else (*op.operands, *op.results))
        if x in forecast.shapes
    ]
    if isinstance(op, IndexOp):
        return Cycles(1, 4 + elements(forecast, op.result) / 8)
    own, shared = sum(elements(forecast, x) for x in values if x in varying) / 12, 0.0
    if work := _operations(forecast, op):
        own = max(own, work / 32)
        shared = sum(elements(forecast, x) for x in op.operands if x not in varying) / 4
    if isinstance(op, FactoringOp):
        factoring = _shape(forecast, op.operands[0])[-1] * elements(forecast, op.operands[0]) / 8
        own, shared = (own + factoring, 0.0) if op.operands[0] in varying else (own, factoring)
    call: float = 1 if all(_is_small(forecast, x) for x in values) else CALL
    call /= 4 if isinstance(op, ElementwiseOp) else 1  # several share a kernel
    if not forecast.variation.touches(op):
        alone = call + own + shared + sum(elements(forecast, x) for x in values) / 12
        if isinstance(op, FloatOp):
            alone += elements(forecast, op.result)
        return Cycles(alone, alone / SOME_LANES)
    alone = call + own + shared
    if rule_for(op, [x in varying for x in op.operands]) is None:
        return Cycles(alone, alone + CALL)
    return Cycles(alone, 2 + 1.25 * own + (CALL + shared) / SOME_LANES, call)  # a batch outgrows the fastest cache


def _operations(forecast: Forecast, op: Op) -> int:
    if not isinstance(op, TensorOp) or type(op).operations is TensorOp.operations:
        return 0
    out, *specs = (Spec(_shape(forecast, x), type_of(x).dtype) for x in (op.result, *op.operands[: op.tensor_count]))
    return int(op.operations(out, *specs, *[SOME_SIZE] * (len(op.operands) - op.tensor_count)))


class Memory:
    """The most that one lane holds, as a sum over shapes: for each, the most tensors of it that live at one time."""

    def __init__(self, forecast: Forecast) -> None:
        self.forecast = forecast
        self.is_guess = False
        self._sizes: dict[Hashable, list[Size]] = {}
        body = forecast.variation.body
        most = self._most(body, [])
        self.bytes: Size = sum(count * math.prod(self._sizes[key]) for key, count in most.items())

    def _kind(self, value: SSAValue, lanes: list[Size]) -> Hashable:
        shape = [*self.forecast.shapes[value], *([UNKNOWN] if is_array(value) else [])]
        self.is_guess |= any(size is UNKNOWN for size in shape)
        sizes = [type_of(value).dtype.itemsize, *lanes, *(LARGE_SIZE if size is UNKNOWN else size for size in shape)]
        key = tuple(map(identity, sizes))
        self._sizes[key] = sizes
        return key

    def _most(self, block: Block, lanes: list[Size]) -> Counter[Hashable]:
        """Goes backward. A view keeps its operand alive, and a region may hold copies of what it reads."""
        variation = self.forecast.variation
        live, most = dict[SSAValue, Hashable](), Counter[Hashable]()

        def use(values: list[SSAValue]) -> None:
            for value in values:
                while isinstance(view := value.owner, ViewOp) and _is_free(view, self.forecast):
                    if isinstance(view, BroadcastOp):  # a write or a reshape may fill it
                        break
                    value = view.operands[0]
                if value in variation.varying and value in variation.needed:
                    live[value] = self._kind(value, lanes)

        use([*terminator(block).operands])
        most |= Counter(live.values())
        for op in reversed(variation.ops(block)):
            use(reads(op))
            now = Counter(live.values())
            if variation.enters(op):
                inner = [*lanes, self.forecast.numbers[op.operands[0]]] if isinstance(op, MapOp) else lanes
                for region in op.blocks:
                    now += self._most(region, inner)
            elif isinstance(op, AttentionOp | FactoringOp) and variation.touches(op):  # each lane may get a copy
                now.update(self._kind(x, lanes) for x in op.operands if x not in variation.varying)
            most |= now
            for result in op.results:
                live.pop(result, None)
        owner = cast(Op, block.parent_op())
        return most + most if isinstance(owner, WhileOp) and variation.diverges(owner) else most
