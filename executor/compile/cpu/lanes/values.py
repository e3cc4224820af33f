"""The ops of a lane, on many lanes at once. Each runs under a mask of the lanes that have come to it."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from xdsl.ir import Block, SSAValue

from pir.dialects.base import LiteralOp, Op, TensorOp, ViewOp, ops_of, static_size
from pir.dialects.bits import BitCastOp
from pir.dialects.constant import ConstantOp
from pir.dialects.control import IfOp, terminator, walk
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.index import ScatterOp
from pir.dialects.internal import FusedOp, UnpinOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.math import FloatOp
from pir.dialects.python import RaiseOp
from pir.dialects.reduce import ReduceOp
from pir.dialects.shape import CheckOp, DimOp, ReshapeOp, broadcast_strides
from pir.dialects.sizes import Sizes, Spec, dense_strides, known
from pir.dialects.slicing import ConcatOp, IndexOp, SetSliceOp, Step, viewed
from pir.dialects.types import BOOL, I64, DType, tensor_type
from pir.errors import VerifyError
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels.masks import true_bits
from pir.executor.compile.cpu.kernels.scalar import Lanes, times_plus
from pir.executor.compile.cpu.llvm.code import Function, Int, Val

WORTH_SKIPPING = 40
"""A branch of about so many cycles is skipped when no lane takes it."""


class Elements(NamedTuple):
    """A small tensor, in row-major order. An element that is the same for all lanes is no vector."""

    items: Sequence[Val]


class Window(NamedTuple):
    """A part of a tensor that all lanes share. Only where it starts differs among them."""

    data: Val
    offset: Val
    shape: Sequence[Int]
    strides: Sequence[Int]


Held = Elements | Window
Places = np.ndarray[tuple[int, ...], np.dtype[np.int64]]


def _places(shape: Sequence[int]) -> Places:
    """The number of each element among the items."""
    return np.arange(np.prod(shape, dtype=np.int64)).reshape(shape)


def _picked(items: Sequence[Val], places: Places) -> list[Val]:
    return [items[int(i)] for i in places.flat]


def _shape(value: SSAValue) -> tuple[int, ...]:
    return tuple(size or 0 for size in tensor_type(value).shape)


class Early(NamedTuple):
    """The result of an op that has been run ahead of its loop, and the lanes in which it will fail if they come to it."""

    result: Held
    failed: Val | None


class Masked(Sizes[Val]):
    """Writes one stage. `outside` gives a value that it has not made, and `failed` has the lanes whose checks have failed."""

    def __init__(self, f: Function, mask: Val, outside: Callable[[SSAValue], Held], early: Mapping[Op, Early]) -> None:
        super().__init__()
        self.early = early
        self.f, self.mask, self.width, self.outside = f, mask, mask.lanes, outside
        self.values: dict[SSAValue, Held] = {}
        self.failed: Val | None = None

    def __getitem__(self, value: SSAValue) -> Held:
        if value in self.values:
            return self.values[value]
        if isinstance(op := value.owner, ConstantOp) and op.array.size == 1 and op.array == op.array:
            return Elements([self.f.constant(op.array.item(), op.array.dtype)])
        return self.outside(value)

    # Sizes and checks

    def choose(self, condition: Val, a: Int, b: Int) -> Int:
        return self.f.select(condition, a, b)

    def defer(self, condition: Val, message: str = "", details: Sequence[object] = ()) -> None:
        """The message is left to the code for one lane at a time, which takes over after a failure."""
        broken = self.apply("and", self.mask, self.apply("not", condition))
        self.failed = broken if self.failed is None else self.apply("or", self.failed, broken)

    def apply(self, primitive: str, *operands: Val) -> Val:
        return Lanes(self.f, max(x.lanes for x in operands)).op(primitive, *operands)

    def spec(self, value: SSAValue) -> Spec:
        x = self[value]
        return Spec(tuple(x.shape) if isinstance(x, Window) else _shape(value), tensor_type(value).dtype)

    # Elements

    def one(self, value: SSAValue) -> Val:
        return self.elements(value, (1,) * len(tensor_type(value).shape))[0]

    def elements(self, value: SSAValue, shape: Sequence[int] | None = None) -> list[Val]:
        """Those of a value that is broadcast to `shape`."""
        x, shape = self[value], _shape(value) if shape is None else shape
        if isinstance(x, Elements):
            return _picked(x.items, np.broadcast_to(_places(_shape(value)), shape))
        self.fits(x.shape, shape)
        strides, dtype = broadcast_strides(self, x.shape, x.strides, shape), tensor_type(value).dtype
        offsets = (sum(i * step for i, step in zip(index, strides, strict=True)) for index in np.ndindex(*shape))
        return [self._load(x.data, self.apply("add", x.offset, self.f.value(offset)), dtype) for offset in offsets]

    def _load(self, data: Val, offset: Val, dtype: DType) -> Val:
        """Only for the lanes that have passed every check so far."""
        f = self.f
        mask = self.mask if self.failed is None else self.apply("and", self.mask, self.apply("not", self.failed))
        if offset.lanes > 1:
            return f.gather(data.at(offset, dtype.itemsize), dtype, mask)
        return f.load(f.select(true_bits(mask) != 0, data.at(offset, dtype.itemsize), f.data(bytes(8))), dtype)

    # Ops

    def run(self, op: Op) -> None:
        try:
            results = self._results(op)
        except VerifyError:  # a check that is sure to fail, but that no lane may ever reach
            self.defer(self.f.value(False))
            results = [self._nothing(value) for value in op.results]
        self.values.update(zip(op.results, results, strict=True))

    def _nothing(self, value: SSAValue) -> Held:
        rank = len(tensor_type(value).shape)
        return Window(self.f.data(bytes(8)), self.f.value(0), [n or 0 for n in tensor_type(value).shape], [0] * rank)

    def _results(self, op: Op) -> Sequence[Held]:
        if (early := self.early.get(op)) is not None:
            if early.failed is not None:
                self.defer(self.apply("not", early.failed))
            return [early.result]
        if isinstance(op, IfOp):
            return self._branch(op)
        if isinstance(op, FusedOp):
            self.values.update(zip(op.body.args, map(self.__getitem__, op.operands), strict=True))
            self._block(op.body)
            return [self[value] for value in op.outputs]
        if isinstance(op, RaiseOp):
            self.defer(self.f.value(False))
            return [Elements([self.f.value(True)])]
        if isinstance(op, CheckOp):
            self.defer(self.apply("ne", self.one(op.holds), self.f.value(0)))
        if isinstance(op, CheckOp | UnpinOp):
            return [self[op.operands[0]]]
        if isinstance(op, DimOp):
            return [Elements([self.f.value(self.spec(op.operands[0]).shape[op.axis])])]
        if isinstance(op, ViewOp):
            return [self._view(op)]
        assert isinstance(op, TensorOp)
        return [Elements(self._computed(op))]

    def _block(self, block: Block) -> None:
        for op in ops_of(block)[:-1]:
            if not isinstance(op, LiteralOp):
                self.run(op)

    def _branch(self, op: IfOp) -> list[Held]:
        outer, condition = self.mask, self.one(op.operands[0])
        sides = []
        for block, taken in zip(op.blocks, (condition, self.apply("not", condition)), strict=True):
            self.mask = self.apply("and", outer, taken)
            sides.append(self._side(block) if self._cycles(block) < WORTH_SKIPPING else self._side_if_taken(op, block))
        self.mask = outer
        return [
            Elements([x if x is y else self.apply("select", condition, x, y) for x, y in zip(*pair, strict=True)])
            for pair in zip(*sides, strict=True)
        ]

    def _cycles(self, block: Block) -> int:
        ops = [member for op in walk(block) for member in (op.members if isinstance(op, FusedOp) else [op])]
        total = 0
        for op in (op for op in ops if op not in self.early):
            each = WORTH_SKIPPING if isinstance(op, IndexOp) else 12 if isinstance(op, FloatOp) else 1
            total += each * sum(tensor_type(value).size or 1 for value in op.results)
        return total

    def _side(self, block: Block) -> Sequence[Sequence[Val]]:
        self._block(block)
        return [self.elements(value) for value in terminator(block).operands]

    def _side_if_taken(self, op: IfOp, block: Block) -> Sequence[Sequence[Val]]:
        f, none = self.f, self.f.constant(False, BOOL, self.width)
        before = none if self.failed is None else self.failed

        def taken() -> tuple[Val, Sequence[Sequence[Val]]]:
            results = [[f.splat(x, self.width) for x in items] for items in self._side(block)]
            return before if self.failed is None else self.failed, results

        def skipped() -> tuple[Val, Sequence[Sequence[Val]]]:
            types = map(tensor_type, op.results)
            return before, [[f.constant(0, type_.dtype, self.width)] * (type_.size or 0) for type_ in types]

        failed, results = f.branch(true_bits(self.mask) != 0, taken, skipped)
        self.failed = None if failed is none else failed
        return results

    def _view(self, op: ViewOp) -> Held:
        source, x = op.operands[0], self[op.operands[0]]
        if isinstance(op, ReshapeOp):
            return Elements(self.elements(source))
        if isinstance(op, IndexOp) and not known(static_size(op.position)):
            return self._at(x, source, op.axis, op.position)
        sizes, spec = [*map(static_size, op.operands[1:])], self.spec(source)
        (out,) = op.specs(self, [spec, *sizes])
        found = op.restride(self, spec, x.strides if isinstance(x, Window) else dense_strides(spec.shape), out, *sizes)
        assert found is not None
        offset, strides = found
        if isinstance(x, Window):
            return Window(x.data, self.apply("add", x.offset, self.f.value(offset)), out.shape, strides)
        return Elements([x.items[offset + np.dot(index, strides).astype(int)] for index in np.ndindex(*out.shape)])

    def _position(self, index: SSAValue, length: Int) -> Val:
        f, given, length = self.f, self.one(index), self.f.value(length)
        given = Lanes(f, given.lanes).cast(given, I64)
        position = self.apply("select", self.apply("lt", given, f.value(0)), self.apply("add", given, length), given)
        self.defer(self.apply("and", self.apply("ge", position, f.value(0)), self.apply("lt", position, length)))
        return position

    def _at(self, x: Held, source: SSAValue, axis: int, index: SSAValue) -> Held:
        if isinstance(x, Window):
            step = self.apply("mul", self._position(index, x.shape[axis]), self.f.value(x.strides[axis]))
            shape, strides = ([*numbers[:axis], *numbers[axis + 1 :]] for numbers in (x.shape, x.strides))
            return Window(x.data, self.apply("add", x.offset, step), shape, strides)
        (_, first), *others = self._choices(_shape(source), [Step(axis, [index])])
        items = _picked(x.items, first)
        for holds, places in others:
            items = [self.apply("select", holds, *pair) for pair in zip(_picked(x.items, places), items, strict=True)]
        return Elements(items)

    def _choices(
        self, shape: Sequence[int], path: Sequence[tuple[int, Sequence[SSAValue]]]
    ) -> list[tuple[Val, Places]]:
        """Each part that the path may lead to, with the lanes in which it does."""
        found = [(self.f.value(True), _places(shape))]
        for axis, values in path:
            length, position, is_index = found[0][1].shape[axis], values[0], len(values) == 1
            if is_index and not (tensor_type(position).dtype == I64 and known(static_size(position))):
                at = self._position(position, length)
                options = [(self.apply("eq", at, self.f.value(i)), [i]) for i in range(length)]
            else:
                numbers = [*map(static_size, values)]
                if is_index:
                    Sizes[int]().position(numbers[0], length, "an axis of size")
                options = [(self.f.value(True), numbers)]
            found = [
                (self.apply("and", before, holds), viewed(places, [Step(axis, numbers)]))
                for (before, places), (holds, numbers) in itertools.product(found, options)
            ]
        return found

    def _computed(self, op: TensorOp) -> Sequence[Val]:
        f, shape, dtype = self.f, _shape(op.result), tensor_type(op.result).dtype
        if isinstance(op, ElementwiseOp):
            operands = [self.elements(value, shape) for value in op.operands]
            return [self._scalar(op, row) for row in zip(*operands, strict=True)]
        items, places = self.elements(op.operands[0]), _places(_shape(op.operands[0]))
        if isinstance(op, BitCastOp):
            return [f.convert("bitcast", x, dtype) for x in items]
        if isinstance(op, ReduceOp):
            rows = np.moveaxis(places, op.axes, range(-len(op.axes), 0)).reshape(np.prod(shape, dtype=int), -1)
            start, combine = f.constant(op.identity(dtype), dtype), functools.partial(self.apply, op.COMBINE)
            return [functools.reduce(combine, (items[i] for i in row), start) for row in rows]
        if isinstance(op, ConcatOp):
            parts = [places]
            for value in op.operands[1:]:
                parts.append(_places(_shape(value)) + len(items))
                items += self.elements(value)
            return [items[i] for i in np.concatenate(parts, op.axis).flat]
        if isinstance(op, MatMulOp):
            return self._product(op, items, places)
        assert isinstance(op, SetSliceOp | ScatterOp)
        path = op.path(op.bounds) if isinstance(op, SetSliceOp) else [Step(op.axis, [index]) for index in op.indices]
        mode = op.mode if isinstance(op, ScatterOp) else "set"
        for holds, part in self._choices(shape, path):
            for i, update in zip(part.flat, self.elements(op.operands[1], part.shape), strict=True):
                new = update if mode == "set" else self.apply(mode, items[i], update)
                items[i] = self.apply("select", holds, new, items[i])
        return items

    def _scalar(self, op: ElementwiseOp, operands: Sequence[Val]) -> Val:
        lanes = max(x.lanes for x in operands)
        result: Val = op.scalar(Lanes(self.f, lanes), *operands)
        return result

    def _product(self, op: MatMulOp, items: Sequence[Val], places: Places) -> list[Val]:
        f, shape, others = self.f, _shape(op.result), self.elements(op.b)
        rows = np.broadcast_to(places[..., :, None, :], (*shape, places.shape[-1]))
        columns = np.broadcast_to(_places(_shape(op.b)).swapaxes(-1, -2)[..., None, :, :], rows.shape)
        results = []
        for index in np.ndindex(*shape):
            total = f.constant(0, items[0].dtype, self.width)
            for i, j in zip(rows[index], columns[index], strict=True):
                total = times_plus(f.splat(items[i], self.width), f.splat(others[j], self.width), total)
            results.append(total)
        return results


def held(f: Function, x: Operand) -> Held:
    """A value that all lanes share."""
    return Window(x.data, f.value(0), x.shape, x.strides) if isinstance(x, Tensor) else Elements([x])


def read_early(f: Function, ops: Sequence[Op], mask: Val, outside: Callable[[SSAValue], Held]) -> dict[Op, Early]:
    """Runs views, which are the same on each trip of a loop, ahead of it. An element is then gathered once."""
    found: dict[Op, Early] = {}
    for op in ops:
        code = Masked(f, mask, outside, found)
        for value in op.operands:
            if isinstance(value.owner, Op) and value.owner in found:
                code.run(value.owner)
        code.run(op)
        result = Elements(code.elements(op.result)) if tensor_type(op.result).size == 1 else code[op.result]
        found[op] = Early(result, code.failed)
    return found
