"""Runs a range of a map's lanes, a vector of them at a time. A lane that ends hands its seat to the next.

Each round runs every stage that has a lane at it. A loop with none inside goes on until a quarter of its lanes have left.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op
from pir.dialects.types import BOOL, I32, I64, tensor_type
from pir.executor.abi import WORD
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels.masks import each_true, true_bits
from pir.executor.compile.cpu.lanes.fitness import is_small
from pir.executor.compile.cpu.lanes.stages import Stage, Stages
from pir.executor.compile.cpu.lanes.values import Early, Elements, Held, Masked, held, read_early
from pir.executor.compile.cpu.llvm.code import Int, Val, tree_map, tree_zip
from pir.executor.compile.cpu.target import target

IDLE = -1
"""The stage of a seat that has no lane."""
SMALL_STATE = 8
"""With up to so many elements in a loop, each takes four registers and not two. They hide one another's latency."""
MOST_TRIPS = 4096
"""Of one loop in one round. A lane that has left it may be about to fail, while later lanes never leave."""


def run_lanes(
    e: Emitter, body: Block, shared: Callable[[SSAValue], Operand], outputs: Sequence[Tensor], first: Val, end: Val
) -> Val:
    """Fills `outputs[first:end]`, which are row-major. Gives false if a check has failed in some lane.

    The caller then runs those lanes one at a time, which finds the lowest that fails, and its message. `shared` gives the
    body's other arguments, and its literals.
    """
    return _Machine(e, body, shared, outputs).run(first, end)


class _Machine:
    def __init__(
        self, e: Emitter, body: Block, shared: Callable[[SSAValue], Operand], outputs: Sequence[Tensor]
    ) -> None:
        self.e, self.f, self.body, self.shared, self.outputs = e, e.f, body, shared, outputs
        self.stages = Stages(body)
        state = max(sum(_registers(value) for value, _ in stage.moves) for stage in self.stages.all)
        self.width = target().vector_bytes // WORD * (4 if state <= SMALL_STATE else 2)
        self.homes: dict[SSAValue, Held] = {}
        """For each value that lasts from stage to stage, the address of each of its numbers, as a number of its own type."""
        self.numbers = self.f.alloca(self.width * WORD)
        """The lane that each seat has."""
        self.places, self.has_failed = self.f.alloca(self.width * 4), self.f.alloca(WORD)

    def run(self, first: Val, end: Val) -> Val:
        f = self.f
        self._set_places(self._number(IDLE))
        f.store(self.numbers, f.constant(0, I64, self.width))
        self.has_failed[0] = 0

        def goes_on(following: Val) -> Int:
            return ((following < end) | (true_bits(self._place() != IDLE) != 0)) & (self.has_failed[0] == 0)

        def one_round(following: Val) -> Val:
            following = self._seat(following, end)
            for number, stage in enumerate(self.stages.all):
                mask = self._is_at(number)
                with f.when(true_bits(mask) != 0):
                    self._stage(stage, mask)
            self.e.poll(self.width * sum(len(stage.ops) for stage in self.stages.all))
            return following

        with f.on_vectors():
            f.repeat(first, goes_on, one_round)
        return f.value(self.has_failed[0] == 0)

    # Seats

    def _number(self, stage: int) -> Val:
        return self.f.constant(stage, I32, self.width)

    def _place(self) -> Val:
        return self.f.load(self.places, I32, self.width)

    def _set_places(self, places: Val) -> None:
        self.f.store(self.places, places)

    def _is_at(self, stage: int) -> Val:
        return self.f.value(self._place() == self._number(stage))

    def _seat(self, following: Val, end: Val) -> Val:
        """Gives the next lanes the idle seats, for as long as there are any."""
        f, idle = self.f, self._is_at(IDLE)

        def take(seat: Val, lane: Val) -> Val:
            self.numbers[seat] = lane
            return lane + 1

        following = each_true(true_bits(idle), take, following)
        is_taken = idle & (f.load(self.numbers, I64, self.width) < f.splat(end, self.width))
        self._set_places(f.select(is_taken, self._number(0), self._place()))
        return f.min(following, end)

    # Stages

    def _stage(self, stage: Stage, mask: Val) -> None:
        f = self.f
        if not stage.repeats:
            staying = self._once(stage, mask, {})
        else:
            count = _count(mask)
            fewest, early = count - count // 4, read_early(f, stage.unchanging_views(), mask, self._value)

            def trip(state: tuple[Int, Val, Val]) -> tuple[Int, Val, Val]:
                staying = self._once(stage, state[1], early)
                self.e.poll(self.width * len(stage.ops))
                left = state[2] - 1
                return (_count(staying) >= fewest) & (self.has_failed[0] == 0) & (left > 0), staying, left

            entering: tuple[Int, Val, Val] = True, mask, f.constant(MOST_TRIPS, I64)
            staying = f.repeat(entering, lambda state: state[0], trip)[1]
        targets = [self._number(self.stages.all.index(other)) for other in stage.following] or [self._number(IDLE)]
        self._set_places(f.select(mask, f.select(staying, targets[0], targets[-1]), self._place()))

    def _once(self, stage: Stage, mask: Val, early: Mapping[Op, Early]) -> Val:
        """Gives the lanes in which the stage's condition holds."""
        code = Masked(self.f, mask, self._value, early)
        for op in stage.ops:
            code.run(op)
        holds = mask if stage.condition is None else code.apply("and", mask, code.one(stage.condition))
        kept: dict[SSAValue, Held] = {
            value: Elements(code.elements(value)) if is_small(value) else code[value]
            for op in stage.ops
            for value in op.results
            if value in self.stages.lasting
        }
        for value, source in stage.moves:
            shape = [size or 0 for size in tensor_type(value).shape]
            kept[value] = Elements([self.f.splat(x, self.width) for x in code.elements(source, shape)])
        if not stage.following:
            self._finish(mask, [code.elements(value) for value in self.stages.results])
        for value, x in kept.items():
            self._keep(value, x, mask)
        if code.failed is not None:
            self.has_failed[0] |= true_bits(code.failed)
        return holds

    def _finish(self, mask: Val, results: Sequence[Sequence[Val]]) -> None:
        f = self.f
        spilled = [[self._spilled(f.splat(x, self.width)) for x in items] for items in results]

        def store(seat: Val, state: tuple[()]) -> tuple[()]:
            for out, cells in zip(self.outputs, spilled, strict=True):
                size, row = out.dtype.itemsize, self.numbers[seat] * len(cells)
                for i, cell in enumerate(cells):
                    f.store(out.data.at(row + i, size), f.load(cell.at(seat, size), out.dtype))
            return state

        each_true(true_bits(mask), store, ())

    def _spilled(self, x: Val) -> Val:
        self.f.store(cell := self.f.alloca(x.lanes * x.dtype.itemsize), x)
        return cell

    # Values that last

    def _keep(self, value: SSAValue, x: Held, mask: Val) -> None:
        f = self.f

        def home(number: object) -> object:
            if not isinstance(number, Val):
                return number
            return _Home(f.alloca(number.lanes * number.dtype.itemsize), number)

        def store(place: object, number: object) -> None:
            if isinstance(place, _Home):
                assert isinstance(number, Val)
                f.store(place.address, f.select(mask, number, place.load()) if number.lanes > 1 else number)

        if value not in self.homes:
            self.homes[value] = tree_map(home, x)
        tree_zip(store, self.homes[value], x)

    def _value(self, value: SSAValue) -> Held:
        value = self.stages.same.get(value, value)
        if value is self.body.args[0]:
            return Elements([self.f.load(self.numbers, I64, self.width)])
        if value in self.homes:
            return tree_map(lambda place: place.load() if isinstance(place, _Home) else place, self.homes[value])
        return held(self.f, self.shared(value))


class _Home:
    def __init__(self, address: Val, like: Val) -> None:
        self.address, self.like = address, like

    def load(self) -> Val:
        """Frozen, since a seat that has never had a lane has no value."""
        f, like = self.address.f, self.like
        return f.emit(f"freeze {f.load(self.address, like.dtype, like.lanes)}", like.dtype, like.lanes)


def _registers(value: SSAValue) -> int:
    """Conditions lie in registers of another kind."""
    type_ = tensor_type(value)
    return 0 if type_.dtype == BOOL else type_.size or 0


def _count(mask: Val) -> Val:
    return mask.f.call("llvm.ctpop.i64", I64, true_bits(mask))
