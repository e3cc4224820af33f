"""One native function for a list of instructions, with all the control flow in it.

It follows the same release lists as the interpreter. Single elements live in registers, statically shaped
temporaries in an arena, and Yield moves pointers.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from xdsl.ir import SSAValue

from pir.dialects.array import ArrayAddOp
from pir.dialects.base import Op, ViewOp
from pir.dialects.calls import CallOp
from pir.dialects.control import IfOp, WhileOp, terminator
from pir.dialects.internal import UnpinOp
from pir.dialects.shape import BroadcastOp, TransposeOp
from pir.dialects.sizes import dense_strides, is_
from pir.dialects.slicing import SliceOp
from pir.dialects.types import I64, tensor_type, type_of
from pir.executor.abi import Descriptor, Header, Outcome
from pir.executor.compile import arena
from pir.executor.compile.cpu.emit.emitter import ArenaTakes
from pir.executor.compile.cpu.emit.shared import Shared
from pir.executor.compile.cpu.emit.tensor import Operand, Order, Tensor
from pir.executor.compile.cpu.kernels import moves
from pir.executor.compile.cpu.llvm.code import Int, Unit, Val
from pir.executor.compile.cpu.ops.values import ValueEmitter, in_register, is_array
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
from pir.passes.analysis.inplace import before_updates

SMALL = 16 << 10
"""Temporaries up to this size always go into the arena."""
OPTIMISED_LINES = 60_000
"""A function with a loop gets LLVM's full code generator up to this size. Past it, compile time would not be linear."""


RegionWriter = Callable[[Shared, str, ArenaTakes, NativeInstruction], "Region"]
_Layout = Literal["dense", "rows", "strided"]
"""How a loop carries a tensor. With "rows", only the last stride is known to be 1."""


class _Numbers(NamedTuple):
    """What stands for a tensor where control flow joins. A loop leaves out the sizes and the strides that it knows."""

    data: Val
    owner: Val
    sizes: Sequence[Int]
    strides: Sequence[Int]


class _LoopState(NamedTuple):
    goes_on: Val
    carried: Sequence[Val | _Numbers]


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
            self._output(value)
        self._release_arena()
        f.lines.append(f"ret {f.value(Outcome.FINISHED)}")
        f.start("failed")
        f.leave(Outcome.FAILED)
        self.lines = len(f.lines)
        self.is_hot = self.loop is not None and self.lines < OPTIMISED_LINES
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
        self.state.send, self.state.pause = self.show(parts, instruction.form), len(self.pauses)
        f.lines.append(f"ret {f.value(Outcome.PAUSED)}")
        f.start(self.pauses[-1])
        with f.when(self.state.is_closing != 0, rare=True):
            self._release_all()
            f.leave(Outcome.PAUSED)

    def _references(self, instruction: Instruction) -> list[Operand]:
        """One to each input. Those that die here give up their own."""
        inputs = instruction.inputs
        return [self.reference(x, () if x in inputs[i + 1 :] else instruction.releases) for i, x in enumerate(inputs)]

    def _release_all(self) -> None:
        """For a stream that is closed: each reference is given up in the ordinary way, so the leak check still counts."""
        for value, x in self.values.items():
            if isinstance(x, Tensor) and value not in self.lent:
                self.drop(x)
            elif isinstance(x, Val) and is_array(value) and value not in self.lent:
                arrays.release(self.f, self.context, x)
        pool.scratch(self.f, self.context, 0)
        self._release_arena()

    # Control flow

    def block(self, region: InstructionList) -> list[Operand]:
        """Writes a region. Gives what it yields, each with a reference, in the form of the value that it goes to."""
        self.forget(region.on_entry)
        for instruction in region.instructions:
            self.time += 1
            self.op = instruction.op
            if isinstance(instruction, YieldInstruction):
                return self._yield(instruction)
            if isinstance(instruction, OpInstruction):
                kernel = kernel_for(type(instruction.op))
                assert kernel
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

    def _if(self, instruction: IfInstruction) -> list[Operand]:
        condition, values, holders = self.get(instruction.inputs[0]), self.values, self.holders
        yielded: list[list[Operand]] = []
        orders: list[list[Order | None]] = []
        needs: list[int] = []

        def branch(region: InstructionList) -> Sequence[Val | _Numbers]:
            self.values, self.holders, before = dict(values), holders.copy(), len(self.in_arena)
            yielded.append(results := self.block(region))
            orders.append([x.dense_order() if isinstance(x, Tensor) else None for x in results])
            needs.append(arena.most_live(list(self.in_arena)[before:]))
            return [
                x if isinstance(x, Val) else _Numbers(x.data, self.owner_of(x), x.shape, x.strides) for x in results
            ]

        assert isinstance(condition, Val)
        merged = self.f.branch(
            condition, lambda: branch(instruction.branches[0]), lambda: branch(instruction.branches[1])
        )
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
            results.append(Tensor(x.data, shape, strides, a.dtype, owner, None, a.keeps | b.keeps))
        return results

    def _while(self, instruction: WhileInstruction) -> list[Operand]:
        self.loop, carried, end = self.loop or instruction.op, instruction.carried, instruction.body.instructions[-1]
        layouts = [self._layout(value) for value in end.inputs[1:]]
        keeps: list[frozenset[arena.Lifetime]] = []

        def pack(handles: Sequence[Operand]) -> _LoopState:
            goes_on, *rest = handles
            assert isinstance(goes_on, Val)
            return _LoopState(goes_on, [self._packed(*item) for item in zip(rest, carried, layouts, strict=True)])

        def unpack(state: _LoopState) -> list[Operand]:
            return [self._unpacked(*item) for item in zip(state.carried, carried, layouts, keeps, strict=True)]

        def trip(state: _LoopState) -> _LoopState:
            before = self.unmetered
            for value, x in zip(carried, unpack(state), strict=True):
                self.define(value, x)
            state = pack(self.block(instruction.body))
            self.op = instruction.op
            self.poll(4 * len(instruction.body.instructions) + self.unmetered - before)
            return state

        initial = self._yield(instruction.enter)
        keeps += [x.keeps if isinstance(x, Tensor) else frozenset() for x in initial[1:]]
        return unpack(self.f.repeat(pack(initial), lambda state: state.goes_on, trip))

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
        if before_updates(value).owner in self.growing:
            return "rows"
        return "strided" if isinstance(op, SliceOp | TransposeOp | BroadcastOp) else "dense"

    def _packed(self, x: Operand, value: SSAValue, layout: _Layout) -> Val | _Numbers:
        """The numbers that stand for a loop value."""
        if isinstance(x, Val):
            return x
        if layout == "dense":
            x = moves.row_major(self, x, value)
        elif layout == "rows" and not is_(x.strides[-1], 1):
            x = moves.copy_unless(self, (x.strides[-1] == 1) | (x.shape[-1] <= 1), x, value)
        sizes = [size for size, static in zip(x.shape, tensor_type(value).shape, strict=True) if static is None]
        strides = {"dense": (), "rows": x.strides[:-1], "strided": x.strides}[layout]
        return _Numbers(x.data, self.owner_of(x), sizes, strides)

    def _unpacked(
        self, state: Val | _Numbers, value: SSAValue, layout: _Layout, keeps: frozenset[arena.Lifetime]
    ) -> Operand:
        if isinstance(state, Val):
            return state
        data, owner, sizes, strides = state
        dynamic, type_ = iter(sizes), tensor_type(value)
        shape = tuple(next(dynamic) if size is None else size for size in type_.shape)
        strides = {"dense": dense_strides(shape), "rows": (*strides, 1), "strided": tuple(strides)}[layout]
        return Tensor(data, shape, strides, type_.dtype, owner, None, keeps)
