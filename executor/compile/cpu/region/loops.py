"""The native code of a While: how its values go round, and when it looks at the clock."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from xdsl.ir import SSAValue

from pir.base.ownership import may_take_over
from pir.dialects.control import IfOp, WhileOp, is_in_loop, terminator
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import FusedOp
from pir.dialects.shape import BroadcastOp, TransposeOp
from pir.dialects.sizes import dense_strides, is_
from pir.dialects.slicing import SliceOp
from pir.dialects.types import tensor_type
from pir.executor.abi import Header
from pir.executor.compile.counting import Counting, counting, cycles_on_elements
from pir.executor.compile.cpu.emit.aliasing import Scopes
from pir.executor.compile.cpu.emit.ranges import Ranges
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels import moves
from pir.executor.compile.cpu.llvm.code import Int, Val
from pir.executor.compile.cpu.ops.values import ValueEmitter
from pir.executor.compile.cpu.support.run import FULL_TANK
from pir.executor.compile.instructions import InstructionList, WhileInstruction
from pir.passes.analysis.inplace import before_updates, is_written_in_place

MOST_UNPOLLED = 1 << 29
"""An inner loop of up to so many instructions in all looks at the clock only as it ends. It is often short, and entered often."""

_Layout = Literal["dense", "rows", "strided"]
"""How a loop carries a tensor. With "rows", only the last stride is known to be 1."""


class Numbers(NamedTuple):
    """What stands for a tensor where control flow joins. A loop leaves out the sizes and the strides that it knows."""

    data: Val
    owner: Val
    sizes: Sequence[Int]
    strides: Sequence[Int]


class _Carried(NamedTuple):
    value: SSAValue
    first: Operand
    layout: _Layout
    is_alone: bool
    """Whether it keeps its shape and has its block to itself, so that a write need not look at the count."""


class _State(NamedTuple):
    goes_on: Val
    carried: Sequence[Val | Numbers]

    def number(self, index: int) -> Val:
        number = self.carried[index]
        assert isinstance(number, Val)
        return number


class Loop:
    """`block` writes a region, and gives what it yields. `first` has a reference to each operand of the loop."""

    def __init__(
        self,
        e: ValueEmitter,
        instruction: WhileInstruction,
        block: Callable[[InstructionList], list[Operand]],
        first: Sequence[Operand],
    ) -> None:
        self.e, self.instruction, self.block, self.first = e, instruction, block, first
        assert isinstance(instruction.op, WhileOp)
        self.values: list[_Carried] = []
        yielded = instruction.body.instructions[-1].inputs[1:]
        for index, (value, x, following) in enumerate(zip(instruction.carried, first[1:], yielded, strict=True)):
            is_alone = isinstance(x, Tensor) and is_written_in_place(instruction.op, index)
            layout = "strided" if following in e.shared.strided else "dense" if is_alone else self._layout(following)
            self.values.append(_Carried(value, x, layout, is_alone))
        self.cycles = 0
        """About how many a trip takes."""

    def write(self) -> list[Operand]:
        counted, first = counting(self.instruction), self._pack(self.first)
        if counted is None:
            return self._unpack(self._plain(first))
        return self._unpack(self._short(first, counted) if counted.few_trips else self._counted(first, counted))

    def _plain(self, first: _State) -> _State:
        e, cycles = self.e, cycles_on_elements(self.instruction)

        def trip(state: _State) -> _State:
            if cycles is not None:  # first, so that nothing stands between the trip's last test and the jump back
                e.op = self.instruction.op
                e.poll(cycles)
            state = self._trip(state)
            if cycles is None:
                e.poll(self.cycles)
            return state

        return e.f.repeat(first, lambda state: state.goes_on, trip)

    def _trip(self, state: _State) -> _State:
        e, body, before = self.e, self.instruction.body, self.e.unmetered
        for value, x in zip(self.instruction.carried, self._unpack(state), strict=True):
            e.define(value, x)
        state = self._pack(self.block(body))
        e.op, self.cycles = self.instruction.op, 4 * len(body.instructions) + e.unmetered - before
        return state

    # Counted loops on single elements

    def _short(self, first: _State, counted: Counting) -> _State:
        """A few trips, for LLVM to unroll. They count as a part of one trip of the loop around them."""
        e, in_branch = self.e, self.e.in_branch

        def trip(state: _State) -> _State:
            if e.ranges and counted.few_trips:
                e.ranges.count(state.number(counted.counter), 0, counted.few_trips, 1)
            return self._trip(state)

        e.in_branch = True
        last = e.f.repeat(first, lambda state: state.goes_on, trip)
        e.in_branch = in_branch
        e.unmetered += counted.few_trips * counted.instructions
        return last

    def _counted(self, first: _State, counted: Counting) -> _State:
        """A copy with no checks, which looks at the clock after many trips; and a plain one, if that may not be run."""
        e, f, limit = self.e, self.e.f, self.e.register(counted.limit)
        captured = (x for x in e.values.values() if isinstance(x, Tensor))
        scopes, most = Scopes(f, len(self._own(first)), captured), limit - first.number(counted.counter)
        is_brief = f.is_below(most, MOST_UNPOLLED // counted.instructions)
        ranges = Ranges(f)

        def trip(now: tuple[Int, _State], stop: Val) -> tuple[Int, _State]:
            state = now[1]
            for index, step in counted.steps.items():
                ranges.count(state.number(index), first.number(index), most, step)
            scopes.enter(self._own(state))
            e.ranges, e.scopes, e.in_branch = ranges, scopes, False
            state = self._trip(state)
            e.ranges = e.scopes = None
            more = state.number(counted.counter) < stop
            return more & state.goes_on if counted.may_leave_early else more, state

        def stretch(state: _State, stop: Val) -> _State:
            start = state.number(counted.counter)
            entering: tuple[Int, _State] = True, state
            state = f.repeat(entering, lambda now: now[0], lambda now: trip(now, stop))[1]
            f.unroll_only_wholly()
            e.poll((state.number(counted.counter) - start) * counted.instructions)
            return state

        def some_trips(state: _State) -> _State:
            return stretch(state, f.min(limit, state.number(counted.counter) + FULL_TANK // counted.instructions + 1))

        def unchecked() -> _State:
            if not is_in_loop(self.instruction.op.parent_op()):
                return f.repeat(first, lambda state: state.goes_on, some_trips)
            ranges.settles(is_brief)
            return stretch(first, limit)

        def checked() -> _State:
            if ranges.assumes_nothing:
                return first
            with f.as_written():
                return self._plain(first)

        last = f.branch(first.goes_on, lambda: f.branch(ranges.holds, unchecked, checked, likely=True), lambda: first)
        ranges.finish()
        return last

    def _own(self, state: _State) -> list[Tensor]:
        return [x for x in self._unpack(state) if isinstance(x, Tensor) and x.is_alone]

    # Loop values

    def _layout(self, value: SSAValue, depth: int = 0) -> _Layout:
        """How to carry what a body yields.

        A wrong guess costs a copy in the run. Most loops carry dense tensors, which have the fastest kernels.
        """
        op = value.owner
        if isinstance(op, IfOp | WhileOp) and depth < 8:
            index = op.results.index(value) + isinstance(op, WhileOp)
            inner = {self._layout(terminator(block).operands[index], depth + 1) for block in op.blocks}
            if "strided" in inner:
                return "strided"
            return "rows" if "rows" in inner else "dense"
        if isinstance(op, BroadcastOp) and _seems_whole(op):
            return "dense"
        if before_updates(value).owner in self.e.growing:
            return "rows"
        return "strided" if isinstance(op, SliceOp | TransposeOp | BroadcastOp) else "dense"

    def _pack(self, handles: Sequence[Operand]) -> _State:
        goes_on, *rest = handles
        assert isinstance(goes_on, Val)
        return _State(goes_on, [self._packed(*pair) for pair in zip(rest, self.values, strict=True)])

    def _unpack(self, state: _State) -> list[Operand]:
        return [_unpacked(*pair) for pair in zip(state.carried, self.values, strict=True)]

    def _packed(self, x: Operand, carried: _Carried) -> Val | Numbers:
        e, value, layout = self.e, carried.value, carried.layout
        if isinstance(x, Val):
            return x
        if carried.is_alone:
            x = self._alone(x, carried)
        elif layout == "dense":
            x = moves.row_major(e, x, value)
        elif layout == "rows" and not is_(x.strides[-1], 1):
            x = moves.copy_unless(e, (x.strides[-1] == 1) | (x.shape[-1] <= 1), x, value)
        sizes = [size for size, static in zip(x.shape, tensor_type(value).shape, strict=True) if static is None]
        strides = {"dense": (), "rows": x.strides[:-1], "strided": x.strides}[layout]
        return Numbers(x.data, e.owner_of(x), () if carried.is_alone else sizes, strides)

    def _alone(self, x: Tensor, carried: _Carried) -> Tensor:
        """Trades a reference to `x` for the only one to a tensor like it. The first write would make this copy anyway."""
        e, is_dense = self.e, carried.layout == "dense"
        keeps = x.is_row_major() if is_dense else x.is_alone or x.is_not_repeated()
        if x.owner is None:
            keeps = False
        elif not x.is_alone:
            header, nbytes = x.owner.record(Header), e.product([*x.shape, x.dtype.itemsize])
            keeps = keeps & (header.count == 1) & (may_take_over(header.size, nbytes) if is_dense else True)
        return moves.copy_unless(e, keeps, x, carried.value, dense_strides(x.shape) if is_dense else None)


def _seems_whole(op: BroadcastOp) -> bool:
    """Whether a broadcast is there only in case a size is 1, as that after `a += b` is."""
    before, after = tensor_type(op.x), tensor_type(op.result)
    return before.ranked and before.shape == after.shape and isinstance(op.x.owner, ElementwiseOp | FusedOp)


def _unpacked(state: Val | Numbers, carried: _Carried) -> Operand:
    if isinstance(state, Val):
        return state
    first, (data, owner, sizes, strides) = carried.first, state
    assert isinstance(first, Tensor)
    dynamic, shape = iter(sizes), first.shape
    if not carried.is_alone:
        shape = tuple(next(dynamic) if size is None else size for size in tensor_type(carried.value).shape)
    strides = {"dense": dense_strides(shape), "rows": (*strides, 1), "strided": tuple(strides)}[carried.layout]
    return Tensor(data, shape, strides, first.dtype, owner, None, first.keeps, is_alone=carried.is_alone)
