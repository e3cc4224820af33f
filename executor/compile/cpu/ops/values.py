"""The live values of a native function: their references, and the memory for each result."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np
from xdsl.ir import SSAValue

from pir.base.ownership import may_take_over
from pir.dialects.base import Op, TensorOp, static_size
from pir.dialects.constant import ConstantOp, WeightOp, is_literal
from pir.dialects.sizes import Spec, dense_strides, known
from pir.dialects.types import ArrayType, DType, tensor_type
from pir.errors import VerifyError
from pir.executor.abi import WORD, Header
from pir.executor.compile.cpu.emit.emitter import ArenaTakes, Emitter
from pir.executor.compile.cpu.emit.shared import Shared
from pir.executor.compile.cpu.emit.tensor import Operand, Order, Tensor, row_major
from pir.executor.compile.cpu.kernels import moves
from pir.executor.compile.cpu.llvm.code import Int, Val
from pir.executor.compile.cpu.support import arrays
from pir.executor.compile.instructions import Instruction, OpInstruction
from pir.executor.runtime.array_rules import retain
from pir.weights.kinds import parse_layout
from pir.weights.layout import Excerpt

SHORT_BYTES = 512
"""In a small loop, a temporary vector whose length only the run knows has this much room in the arena."""


def is_array(value: SSAValue) -> bool:
    return isinstance(value.type, ArrayType)


def in_register(value: SSAValue) -> bool:
    return not is_array(value) and tensor_type(value).size == 1 and tensor_type(value).dtype.kind != "c"


def is_fixed(value: SSAValue) -> bool:
    """Whether a value is the same in every run, so that the code can hold it or its address."""
    return is_literal(value) and not (isinstance(value.owner, WeightOp) and value.owner.trainable)


Write = Callable[["ValueEmitter", Op, OpInstruction], Sequence[Operand]]
"""Writes the code of one instruction, and gives its results."""


class ValueEmitter(Emitter):
    """`values` has each live value: a `Tensor`, a register, or the header of a tensor array. Each holds a reference.

    A view takes none of its own: it joins the `share` of its operand, and the last of them gives the reference up.
    """

    def __init__(self, shared: Shared, name: str, arena_takes: ArenaTakes) -> None:
        super().__init__(shared, name, arena_takes)
        self.values: dict[SSAValue, Operand] = {}
        self.borrowed_inputs: set[SSAValue] = set()
        self._taken: set[SSAValue] = set()
        """The operands in the arena that results of this instruction have taken over."""
        self.destinations: dict[SSAValue, tuple[Val, Tensor]] = {}
        """For a result that is about to be written into a part of a tensor: whether it may be made there, and the part."""
        self.upcoming: Sequence[Instruction] = ()
        """The next few instructions of the list that is being written."""
        self.handed_on: dict[Op, Tensor] = {}
        """Scratch that one instruction has made for the op of a later one, which releases it."""

    def emit(self, instruction: OpInstruction, write: Write) -> None:
        self._taken.clear()
        try:
            results = write(self, instruction.op, instruction)
        except VerifyError as error:  # a check that is sure to fail, but that no run may ever reach
            is_reached = True if self.only_if is None else self.only_if
            self.fail_if(is_reached, "{}", [error.message.removeprefix(f"{self.op.name}: ")])
            results = [self._unreachable(value) for value in instruction.outputs]
        for value, x in zip(instruction.outputs, results, strict=True):
            self.define(value, x)
        self.forget(instruction.releases)
        self.poll_if_due()

    def _unreachable(self, value: SSAValue) -> Tensor:
        type_ = tensor_type(value)
        shape = self.canonical(value, [0] * len(type_.shape))
        return Tensor(self.borrowed, shape, dense_strides(shape), type_.dtype)

    def get(self, value: SSAValue) -> Operand:
        if value in self.values:
            return self.values[value]
        op = value.owner
        assert isinstance(op, ConstantOp | WeightOp)
        if in_register(value) and (number := self.shared.literals.elements(op).item()) == number:
            return self.f.constant(number, op.type.dtype)  # but a NaN's bits would not survive as text
        literal = self.shared.literals.of(op)
        excerpt = literal.layout
        assert isinstance(excerpt, Excerpt)
        layouts = tuple(map(parse_layout, op.layouts)) if isinstance(op, WeightOp) else ()
        data = self.address_of(literal)
        tensor = Tensor(data, excerpt.shape, excerpt.strides, op.type.dtype, literal=literal, layouts=layouts)
        return self.f.load(tensor.data, tensor.dtype) if in_register(value) else tensor

    def elements(self, value: SSAValue) -> np.ndarray[tuple[int, ...], DType] | None:
        """Those of a value that is the same in every run."""
        op = value.owner
        return self.shared.literals.elements(op) if isinstance(op, ConstantOp | WeightOp) and is_fixed(value) else None

    def tensor(self, value: SSAValue, cell: int = 0) -> Tensor:
        """The value in memory, for the length of this instruction."""
        return self.boxed(self.get(value), value, transient=("operand", cell))

    def size(self, value: SSAValue) -> Int:
        return static_size(value) if isinstance(value.owner, ConstantOp) else self.register(value)

    def register(self, value: SSAValue) -> Val:
        """A value of one element."""
        x = self.get(value)
        assert isinstance(x, Val)
        return x

    def spec(self, value: SSAValue) -> Spec:
        x = self.get(value)
        return x.spec if isinstance(x, Tensor) else Spec.of(tensor_type(value))

    def conformed(self, x: Operand, value: SSAValue) -> Operand:
        """Trades a reference to `x` for one in the form that the type of `value` calls for."""
        if is_array(value):
            return x
        if not in_register(value):
            return self.boxed(x, value)
        if isinstance(x, Val):
            return x
        element = self.element(x)
        if x.share is None:
            self.drop(x)
        return element

    def define(self, value: SSAValue, x: Operand) -> None:
        x = self.conformed(x, value)
        if isinstance(x, Tensor):
            shape, order = self.canonical(value, x.shape), x.dense_order()
            strides = x.strides if order is None else dense_strides(shape, order)
            x = self.hold(dataclasses.replace(x, shape=shape, strides=strides, share=x.share or object()))
        self.values[value] = x

    def forget(self, values: Sequence[SSAValue]) -> None:
        for value in values:
            x = self.values.pop(value, None)
            if isinstance(x, Tensor):
                self.release(dataclasses.replace(x, owner=None) if self.sharers(x) else x)
            elif x is not None and is_array(value):
                arrays.release(self.f, self.context, x)

    def sharers(self, x: Tensor) -> list[SSAValue]:
        """The live values that stand on the same reference as `x`."""
        if x.owner is None or x.share is None:
            return []
        return [value for value, other in self.values.items() if isinstance(other, Tensor) and other.share is x.share]

    def retain(self, tensor: Tensor) -> Tensor:
        for value in self.sharers(tensor):
            self.unmark(value)
        return super().retain(tensor)

    def unmark(self, value: SSAValue) -> None:
        """Notes that the block of a live value may now have other references."""
        x = self.values[value]
        if isinstance(x, Tensor) and x.is_alone:
            self.values[value] = dataclasses.replace(x, is_alone=False)

    def reference(self, value: SSAValue, dying: Sequence[SSAValue]) -> Operand:
        """A reference of the caller's own. A dying value gives up its own, so that the count stays as it is."""
        x = self.get(value)
        gives_up = value in dying and value in self.values
        if gives_up:
            del self.values[value]
        if not isinstance(x, Tensor):
            if is_array(value) and not gives_up:
                retain(x)
            return x
        if gives_up:
            self.let_go(x)
        return dataclasses.replace(x, share=None) if gives_up and not self.sharers(x) else self.retain(x)

    def last_of_its_block(self, value: SSAValue, instruction: OpInstruction) -> Tensor | None:
        """An operand that is known to be writable: it dies here, and nothing else has its block."""
        x = self.values.get(value)
        if isinstance(x, Tensor) and x.is_alone and value in instruction.reuses[0] and self.sharers(x) == [value]:
            return x
        return None

    # Results

    def result_spec(self, op: TensorOp) -> Spec:
        tensors, sizes = op.operands[: op.tensor_count], op.operands[op.tensor_count :]
        (spec,) = op.specs(self, [*map(self.spec, tensors), *map(self.size, sizes)])
        return Spec(self.canonical(op.result, spec.shape), spec.dtype)

    def _is_alone_in_arena(self, x: Tensor, nbytes: Int) -> bool:
        """The arena is held whole, so taking over a part of it for a size that only the run knows wastes nothing."""
        if x.home is None or self.holders[x.home] != 1:
            return False
        return not known(nbytes) or bool(may_take_over(x.home.size, nbytes))

    def output(
        self,
        instruction: OpInstruction,
        index: int,
        spec: Spec,
        order: Order | None = None,
        fill: Operand | None = None,
    ) -> Tensor:
        """Memory for a result: a dying operand's if it can be, and else new memory, which is filled from `fill`."""
        value = instruction.outputs[index]
        order = None if value in self.shared.returned else order
        strides = dense_strides(spec.shape, order)

        def fresh(tensor: Tensor) -> Tensor:
            if fill is not None:
                moves.copy(self, tensor, fill)
            return tensor

        if in_register(value):
            return fresh(Tensor(self.cell(("result", index), WORD), spec.shape, strides, spec.dtype))
        for source in instruction.reuses[index] if value in self.shared.strided else ():
            x = self.values[source]
            if source in self.shared.strided and isinstance(x, Tensor) and self.sharers(x) == [source]:
                return self._with_its_strides(x, spec, value, fresh)
        nbytes = self.product([*spec.shape, spec.dtype.itemsize])

        def of_its_own() -> Tensor:
            return self._own_memory(instruction, index, spec, order, fresh)

        def short_or_own() -> Tensor:
            is_vector = sum(not known(size) for size in spec.shape) == 1
            if not (self.inlines and is_vector and fill is None and self.arena_takes(value, SHORT_BYTES)):
                return of_its_own()
            data, life = self.arena_room(SHORT_BYTES)
            room = Tensor(data, spec.shape, strides, spec.dtype, None, None, frozenset([life]))
            return self._either(nbytes <= SHORT_BYTES, room, of_its_own)

        if value in self.destinations:
            is_free, part = self.destinations[value]
            for a, b in zip(part.shape, spec.shape, strict=True):
                is_free = is_free & (a == b)
            steps = strides if part.dense_order() == (order or row_major(spec.rank)) else part.strides
            self.destinations[value] = self.f.value(is_free), part
            return self._either(is_free, Tensor(part.data, spec.shape, steps, spec.dtype), short_or_own)
        return short_or_own()

    def _with_its_strides(self, x: Tensor, spec: Spec, value: SSAValue, fresh: Callable[[Tensor], Tensor]) -> Tensor:
        """The memory of a dying operand, if nothing else holds it and it is no broadcast."""
        owner = self.owner_of(x)
        fits = (owner.record(Header).count == 1) & x.is_not_repeated()
        for size, wanted in zip(x.shape, spec.shape, strict=True):
            fits = fits & (size == wanted)

        def take_over() -> tuple[Val, Val, tuple[Int, ...]]:
            owner.record(Header).count = 2
            return x.data, owner, x.strides

        def make() -> tuple[Val, Val, tuple[Int, ...]]:
            tensor = fresh(self.pooled(spec, value, counted=False))
            return tensor.data, self.owner_of(tensor), tensor.strides

        data, block, strides = self.f.branch(fits, take_over, make)
        self.allocates_dynamically = True
        return Tensor(data, spec.shape, tuple(strides), spec.dtype, block, None, x.keeps, is_alone=True)

    def _either(self, condition: Int, room: Tensor, otherwise: Callable[[], Tensor]) -> Tensor:
        """`room`, which is no block of its own, if the condition holds in the run."""
        keeps = set(room.keeps)

        def numbers(x: Tensor) -> tuple[Val, Val, Sequence[Int]]:
            keeps.update(x.keeps)
            return x.data, self.owner_of(x), x.strides

        data, owner, strides = self.f.branch(condition, lambda: numbers(room), lambda: numbers(otherwise()))
        return Tensor(data, room.shape, tuple(strides), room.dtype, owner, None, frozenset(keeps))

    def _own_memory(
        self, instruction: OpInstruction, index: int, spec: Spec, order: Order | None, fresh: Callable[[Tensor], Tensor]
    ) -> Tensor:
        value, strides = instruction.outputs[index], dense_strides(spec.shape, order)
        nbytes, options = self.product([*spec.shape, spec.dtype.itemsize]), []
        for source in instruction.reuses[index]:
            x = self.values.get(source)
            if not isinstance(x, Tensor) or source in self._taken or source in self.borrowed_inputs:
                continue
            if len(self.sharers(x)) > 1:
                continue
            fits = x.has_strides(strides)
            for a, b in zip(x.shape, spec.shape, strict=True):
                fits = fits & (a == b)
            if fits is True and self._is_alone_in_arena(x, nbytes):
                self._taken.add(source)
                return dataclasses.replace(x, strides=strides)
            if fits is not False and x.owner is not None:
                options.append((source, x, fits))
        if not options:
            tensor = fresh(self.allocate(spec, value, order))
            return dataclasses.replace(tensor, is_alone=tensor.owner is not None)

        def claim(options: list[tuple[SSAValue, Tensor, Int]]) -> tuple[Val, Val | None]:
            if not options:
                tensor = fresh(self.pooled(spec, value, order, counted=False))
                return tensor.data, tensor.owner
            _, x, fits = options[0]
            owner = self.owner_of(x)
            header = owner.record(Header)

            def take_over() -> tuple[Val, Val]:
                header.count, header.origin = 2, self.origin(value)
                return x.data, owner

            alone = (header.count == 1) & may_take_over(header.size, nbytes)
            return self.f.branch(fits & alone, take_over, lambda: claim(options[1:]))

        data, owner = claim(options[:3])
        self.allocates_dynamically |= not known(nbytes)
        keeps = options[index % len(options)][1].keeps
        return Tensor(data, spec.shape, strides, spec.dtype, owner, None, keeps, is_alone=True)
