"""One native function for a list of instructions, with all the control flow in it.

It follows the same release lists as the interpreter. Single elements live in registers, statically shaped
temporaries in an arena, and Yield moves pointers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import nullcontext
from dataclasses import dataclass

from xdsl.ir import SSAValue

from pir.dialects.array import ArrayAddOp
from pir.dialects.base import Op, ViewOp
from pir.dialects.calls import CallOp
from pir.dialects.internal import UnpinOp
from pir.dialects.sizes import dense_strides
from pir.dialects.types import I64, tensor_type, type_of
from pir.executor.abi import Descriptor, Header, Outcome
from pir.executor.artifact import InFrame
from pir.executor.compile import arena
from pir.executor.compile.counting import is_all_on_elements
from pir.executor.compile.cpu.emit.emitter import ArenaTakes
from pir.executor.compile.cpu.emit.shared import Shared
from pir.executor.compile.cpu.emit.tensor import Operand, Order, Tensor
from pir.executor.compile.cpu.llvm.code import OPTIMISE, Int, Unit, Val
from pir.executor.compile.cpu.ops import writing
from pir.executor.compile.cpu.ops.values import ValueEmitter, in_register, is_array
from pir.executor.compile.cpu.region.choices import is_cheap_choice
from pir.executor.compile.cpu.region.loops import Loop, Numbers
from pir.executor.compile.cpu.support import arrays, pool
from pir.executor.compile.cpu.table import WITH_SCRATCH, kernel_for
from pir.executor.compile.instructions import (
    IfInstruction,
    Instruction,
    InstructionList,
    NativeInstruction,
    OpInstruction,
    SendInstruction,
    WhileInstruction,
    YieldInstruction,
)

SMALL = 16 << 10
"""Temporaries up to this size always go into the arena."""
OPTIMISED_LINES = 60_000
"""A function with a loop gets LLVM's full code generator up to this size. Past it, compile time would not be linear."""
LINES_WITH_PRODUCTS = 12_000
"""It also gets LLVM's optimiser; but only up to this size if it has products, since its time then goes into those."""
SMALL_FUNCTION = 1000
"""Up to this many instructions, the loops of a function work on short vectors inline."""
LOOKAHEAD = 64
"""How many instructions ahead an op may look for another that shares its work."""


RegionWriter = Callable[[Shared, str, ArenaTakes, NativeInstruction], "Region"]


@dataclass
class NativeCode:
    name: str
    unit: Unit
    is_hot: bool
    loop: Op | None
    """The first loop in it."""
    lines: int
    arena_bytes: int
    arena_lower_bound: int


def native_code(shared: Shared, instruction: NativeInstruction, name: str, write: RegionWriter) -> NativeCode:
    """The arena is held from entry to exit. Where that would raise the peak, only small temporaries go into it."""
    escaping = _escaping(instruction)
    sends = len(shared.sends)
    region = write(shared, name, lambda value, size: value not in escaping, instruction)
    if region.arena_wastes_memory():
        del shared.sends[sends:]
        region = write(shared, name, lambda value, size: value not in escaping and size <= SMALL, instruction)
    bound = arena.most_live(list(region.in_arena))
    return NativeCode(name, region.unit, region.is_hot, region.loop, region.lines, region.arena_bytes, bound)


def _escaping(instruction: NativeInstruction) -> set[SSAValue]:
    """The values whose storage may outlive what the text shows: it leaves the function, goes round a loop, or
    enters a call or a tensor array. They need blocks of their own, with counts."""
    escaping = set(instruction.outputs)
    for item in instruction.code.walk():
        if isinstance(item, WhileInstruction):
            escaping.update(item.inputs, item.body.instructions[-1].inputs)
        elif isinstance(item.op, ArrayAddOp | CallOp | UnpinOp):
            escaping.update(item.inputs)
    return with_sources(escaping, instruction.code)


def with_sources(values: set[SSAValue], code: InstructionList, views: bool = True) -> set[SSAValue]:
    """Adds the values whose storage those in `values` may be: through an If, an update in place, or a view."""
    for item in reversed(list(code.walk())):
        if isinstance(item, YieldInstruction):
            values.update(x for x, target in zip(item.inputs, item.outputs, strict=True) if target in values)
        elif isinstance(item.op, ViewOp) and views and item.outputs[0] in values:
            values.add(item.inputs[0])
        elif isinstance(item, OpInstruction):
            for result, sources in zip(item.outputs, item.reuses, strict=True):
                values.update(sources if result in values else ())
    return values


def _has_product(instruction: Instruction) -> bool:
    return any(isinstance(op, WITH_SCRATCH) for op in instruction.op.walk())


class Region(ValueEmitter):
    def __init__(self, shared: Shared, name: str, arena_takes: ArenaTakes, instruction: NativeInstruction) -> None:
        super().__init__(shared, name, arena_takes)
        f, self.op = self.f, instruction.op
        self.loop: Op | None = None
        self.is_small = sum(1 for _ in instruction.code.walk()) <= SMALL_FUNCTION
        self.lopsided = 0
        """The most by which one branch of an If needs more of the arena than the other."""
        self.growing = {item.op for item in instruction.code.walk() if isinstance(item, OpInstruction) and item.grows}

        dying = set(instruction.releases)
        self.lent = set(instruction.inputs) - dying
        for value in instruction.inputs:
            x = self._input(value)
            if isinstance(x, Tensor) and in_register(value) and value not in dying:
                x = f.load(x.data, x.dtype)  # its slot keeps the reference
            self.define(value, x)
        size = Val(f, "<arena>", I64)
        block = self.arena_block = f.branch(size > 0, lambda: self.take(size, None), lambda: self.borrowed)
        f.lines.append(f"{self.arena.ref} = getelementptr i8, {block.record(Header).data}, i64 0")
        self.last_product = next(filter(_has_product, reversed(instruction.code.instructions)), None)
        for value, x in zip(instruction.outputs, self.block(instruction.code), strict=False):
            self.define(value, x)  # it ends with the program's own yield
        for value in instruction.outputs:
            if isinstance(x := self.values[value], Tensor) and len(self.sharers(x)) > 1:
                self.define(value, self.reference(value, [value]))
        for value in instruction.outputs:
            self._output(value)
        self._release_arena()
        f.lines.append(f"ret {f.value(Outcome.FINISHED)}")
        f.start("failed")
        f.leave(Outcome.FAILED)
        self.lines = len(f.lines)
        self.is_hot = self.loop is not None and self.lines < OPTIMISED_LINES
        is_brief = self.lines < LINES_WITH_PRODUCTS or self.last_product is None
        if self.is_hot and is_brief:
            f.attributes += OPTIMISE
        self.finish()

    def _release_arena(self) -> None:
        with self.f.when(Val(self.f, "<arena>", I64) > 0):
            pool.release(self.f, self.context, self.arena_block)

    def arena_wastes_memory(self) -> bool:
        if all(life.size <= SMALL for life in self.in_arena):
            return False
        bound = arena.most_live([*self.in_arena, *self.in_pool])
        over = self.arena_bytes + arena.most_live(self.in_pool) - bound
        return self.allocates_dynamically or max(over, self.lopsided // 4) > SMALL + bound // 32

    # The edge of the function

    def _input(self, value: SSAValue) -> Operand:
        descriptor = self.frame.at(self.shared.in_frame(value).descriptor).record(Descriptor)
        if is_array(value):
            return descriptor.header
        type_, sizes = tensor_type(value), descriptor.sizes
        shape = self.canonical(value, [sizes[axis] if size is None else size for axis, size in enumerate(type_.shape)])
        steps: tuple[Int, ...]
        if (order := self.shared.orders.get(value)) is None:
            steps = tuple(sizes[len(shape) + axis] // type_.dtype.itemsize for axis in range(len(shape)))
        else:
            steps = dense_strides(shape, order)
        if value in self.shared.borrowed_inputs:
            self.borrowed_inputs.add(value)
        return Tensor(descriptor.data, shape, steps, type_.dtype, descriptor.header)

    def _output(self, value: SSAValue) -> None:
        x = self.values[value]
        if not is_array(value):
            x = self.boxed(x, value)
            self.let_go(x)
            self.shared.orders[value] = x.dense_order()
        self.describe(self.shared.in_frame(value), x)

    def _send(self, instruction: SendInstruction) -> None:
        """Leaves a reference to each part of the item in the frame, and returns. The next call goes on from here."""
        f, parts = self.f, []
        for value, x in zip(instruction.inputs, self._references(instruction), strict=True):
            parts.append((x if is_array(value) else self.boxed(x, value), type_of(value).dtype, self.origin(value)))
        self.pauses.append(f.fresh("pause"))
        number = self.show(parts, instruction.form, self.shared.slots.reply(instruction))
        self.state.send, self.state.pause = number, len(self.pauses)
        f.lines.append(f"ret {f.value(Outcome.PAUSED)}")
        f.start(self.pauses[-1])
        with f.when(self.state.is_closing != 0, rare=True):
            self._release_all()
            f.leave(Outcome.PAUSED)
        if instruction.outputs:
            self._receive(instruction, self.shared.sends[number].reply_parts)

    def _receive(self, instruction: SendInstruction, places: Sequence[InFrame]) -> None:
        """Takes over the blocks of the reply that the host has left in the frame. Without one, there are zeros."""
        f, (flag, *values) = self.f, instruction.outputs
        descriptors = [self.frame.at(place.descriptor).record(Descriptor) for place in places]
        is_sent = f.value(self.state.is_answered != 0)
        self.state.is_answered = 0
        with f.when(is_sent == 0):
            zeros = self.frame.at(self.shared.reserve(2))  # room for the widest element
            zeros[0] = zeros[1] = 0
            for place, descriptor in zip(places, descriptors, strict=True):
                descriptor.header, descriptor.data = self.borrowed, zeros
                for axis in range(place.rank or 0):
                    descriptor.sizes[axis] = 0
        self.define(flag, is_sent)
        for value, place, descriptor in zip(values, places, descriptors, strict=True):
            shape = self.canonical(value, [descriptor.sizes[axis] for axis in range(place.rank or 0)])
            self.allocates_dynamically |= bool(shape)
            self.define(value, Tensor(descriptor.data, shape, dense_strides(shape), place.dtype, descriptor.header))
        self.forget([value for value in instruction.releases if value in instruction.outputs])

    def _references(self, instruction: Instruction) -> list[Operand]:
        """One to each input. Those that die here give up their own."""
        inputs = instruction.inputs
        return [self.reference(x, () if x in inputs[i + 1 :] else instruction.releases) for i, x in enumerate(inputs)]

    def _release_all(self) -> None:
        """For a stream that is closed: each reference is given up in the ordinary way, so the leak check still counts."""
        for value, x in self.values.items():
            if isinstance(x, Tensor) and value not in self.lent:
                sharers = self.sharers(x)
                if sharers[:1] == [value] and self.lent.isdisjoint(sharers):
                    self.drop(x)
            elif isinstance(x, Val) and is_array(value) and value not in self.lent:
                arrays.release(self.f, self.context, x)
        pool.scratch(self.f, self.context, 0)
        self._release_arena()

    # Control flow

    def block(self, region: InstructionList) -> list[Operand]:
        """Writes a region. Gives what it yields, each with a reference, in the form of the value that it goes to."""
        self.forget(region.on_entry)
        for number, instruction in enumerate(region.instructions, 1):
            self.time += 1
            self.op, self.upcoming = instruction.op, region.instructions[number : number + LOOKAHEAD]
            if isinstance(instruction, YieldInstruction):
                return self._yield(instruction)
            if isinstance(instruction, OpInstruction):
                kernel = kernel_for(type(instruction.op))
                assert kernel
                writing.aim(self, instruction, next(iter(self.upcoming), None))
                self.emit(instruction, kernel.write)
            elif isinstance(instruction, SendInstruction):
                self._send(instruction)
            else:
                assert isinstance(instruction, IfInstruction | WhileInstruction)
                results = self._if(instruction) if isinstance(instruction, IfInstruction) else self._while(instruction)
                self.op = instruction.op
                for value, x in zip(instruction.outputs, results, strict=True):
                    self.define(value, x)
                self.forget(instruction.releases)
            if instruction is self.last_product:
                pool.scratch(self.f, self.context, 0)
        return []

    def _yield(self, instruction: YieldInstruction) -> list[Operand]:
        handles = self._references(instruction)
        return [self.conformed(x, target) for x, target in zip(handles, instruction.outputs, strict=True)]

    def _both_ways(self, instruction: IfInstruction) -> list[Operand]:
        f, condition, values, in_branch = self.f, self.register(instruction.inputs[0]), self.values, self.in_branch
        sides = []
        for region, holds in zip(instruction.branches, (condition, f.value(condition == 0)), strict=True):
            self.values, self.only_if, self.in_branch = dict(values), holds, True
            sides.append([x for x in self.block(region) if isinstance(x, Val)])
        self.only_if, self.in_branch = None, in_branch
        return [f.select(condition, a, b) for a, b in zip(*sides, strict=True)]

    def _if(self, instruction: IfInstruction) -> list[Operand]:
        if self.inlines and is_cheap_choice(instruction):
            return self._both_ways(instruction)
        condition, values, holders = self.get(instruction.inputs[0]), self.values, self.holders
        yielded: list[list[Operand]] = []
        orders: list[list[Order | None]] = []
        needs: list[int] = []
        left: list[dict[SSAValue, Operand]] = []

        def branch(region: InstructionList) -> Sequence[Val | Numbers]:
            self.values, self.holders, before = dict(values), holders.copy(), len(self.in_arena)
            yielded.append(results := self.block(region))
            left.append(self.values)
            orders.append([x.dense_order() if isinstance(x, Tensor) else None for x in results])
            needs.append(arena.most_live(list(self.in_arena)[before:]))
            return [x if isinstance(x, Val) else Numbers(x.data, self.owner_of(x), x.shape, x.strides) for x in results]

        assert isinstance(condition, Val)
        outer = self.ranges, self.in_branch
        if self.ranges and self.ranges.follows_a_counter(condition):
            self.ranges = None  # the branch may be there to keep an index in range
        self.in_branch = True
        merged = self.f.branch(
            condition, lambda: branch(instruction.branches[0]), lambda: branch(instruction.branches[1])
        )
        self.ranges, self.in_branch = outer
        for value, other in left[0].items():
            if isinstance(other, Tensor) and not other.is_alone and value in self.values:
                self.unmark(value)
        self.lopsided = max(self.lopsided, abs(needs[0] - needs[1]))
        results: list[Operand] = []
        for value, x, a, b, first, second in zip(instruction.outputs, merged, *yielded, *orders, strict=True):
            if isinstance(x, Val):
                results.append(x)
                continue
            assert isinstance(a, Tensor) and isinstance(b, Tensor)
            shape = self.canonical(value, x.sizes)
            strides = dense_strides(shape, first) if first is not None and first == second else tuple(x.strides)
            owner = None if a.owner is b.owner is None else x.owner
            is_alone = a.is_alone and b.is_alone
            results.append(Tensor(x.data, shape, strides, a.dtype, owner, None, a.keeps | b.keeps, is_alone=is_alone))
        return results

    def _while(self, instruction: WhileInstruction) -> list[Operand]:
        self.loop, outer = self.loop or instruction.op, self.inlines
        loop = Loop(self, instruction, self.block, self._yield(instruction.enter))
        self.inlines = self.is_small
        with self.with_its_own_fuel() if is_all_on_elements(instruction) else nullcontext():
            results = loop.write()
        self.inlines = outer
        return results
