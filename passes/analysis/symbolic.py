"""Finds which dynamic sizes are equal, by running each op's shape rule on symbols.

Two sizes are proved equal when they are the same int or the same `Symbol` object. The proof may rest on checks
that the ops make, so it holds in any run that gets past those ops.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

from xdsl.ir import Block, SSAValue

from pir.dialects.base import Op, TensorOp, ops_of, static_size
from pir.dialects.calls import calls_by_callee, functions_in
from pir.dialects.control import FunctionOp, IfOp, ProgramOp, WhileOp, is_control, terminator
from pir.dialects.conv import ConvOp
from pir.dialects.internal import FusedOp, PauseOp
from pir.dialects.pool import PoolOp
from pir.dialects.quantised import NarrowConvOp
from pir.dialects.shape import DimOp
from pir.dialects.sizes import UNKNOWN, Size, Sizes, Spec, Unknown, known
from pir.dialects.types import SIZE, TensorType, type_of
from pir.dialects.window import Window
from pir.errors import PirError
from pir.passes.analysis.inplace import versions


class Symbol(Unknown):
    """A size that is not negative: the broadcast of the sizes in `parts`. Arithmetic that changes it is `UNKNOWN`."""

    def __init__(self, parts: frozenset[Hashable]) -> None:
        self.parts = parts

    def _absorb(self, *_: Any) -> Any:
        return UNKNOWN

    def __add__(self, other: Any) -> Any:
        return self if known(other) and other == 0 else UNKNOWN

    __radd__ = __add__
    __sub__ = __rsub__ = __mul__ = __rmul__ = __neg__ = _absorb
    __floordiv__ = __rfloordiv__ = __mod__ = __rmod__ = __lt__ = __le__ = __gt__ = __ge__ = _absorb
    __hash__ = object.__hash__

    def __eq__(self, other: object) -> Any:
        return True if other is self else False if isinstance(other, int) and other < 0 else UNKNOWN


def same_size(a: Size, b: Size) -> bool:
    return a is b or (known(a) and known(b) and a == b)


def _identity(size: Size) -> Hashable:
    return size if known(size) else (id(size),)


def same_shape(a: Sequence[Size], b: Sequence[Size]) -> bool:
    return len(a) == len(b) and all(map(same_size, a, b))


class Shapes(Sizes):
    """`shapes[value]` is the shape of a ranked tensor, as ints and symbols."""

    def __init__(self, program: ProgramOp) -> None:
        super().__init__()
        self._symbols: dict[frozenset[Hashable], Symbol] = {}
        self._shapes: dict[SSAValue, tuple[Size, ...]] = {}
        self._numbers: dict[SSAValue, Size] = {}
        for value, dims in zip(program.body.args, program.dims, strict=True):
            self._define(value, [self._symbol([name]) if name else UNKNOWN for name in dims])
        self._visit(program.body)
        self._visit_functions(program.body)

    def __getitem__(self, value: SSAValue) -> tuple[Size, ...]:
        if value not in self._shapes:  # made since the analysis
            self._define(value)
        return self._shapes[value]

    def stretch(self, a: Size, b: Size) -> Size:
        return self._symbol(a.parts | b.parts) if isinstance(a, Symbol) and isinstance(b, Symbol) else UNKNOWN

    def choose(self, condition: Size, a: Size, b: Size) -> Size:
        return a if a is b else UNKNOWN

    def _symbol(self, parts: Any) -> Symbol:
        parts = frozenset(parts)
        return self._symbols.setdefault(parts, Symbol(parts))

    def _define(self, value: SSAValue, found: Sequence[Size] = ()) -> None:
        if isinstance(type_ := type_of(value), TensorType) and type_.ranked:
            shape = []
            for axis, static in enumerate(type_.shape):
                size = static if static is not None else found[axis] if found else UNKNOWN
                shape.append(size if known(size) or isinstance(size, Symbol) else self._symbol([(value, axis)]))
            self._shapes[value] = tuple(shape)

    def _visit_functions(self, root: Block) -> None:
        """Two sizes of a function's parameters are equal if they are in every call."""
        functions = functions_in(root)
        calls = calls_by_callee(root) if functions else {}
        for key, function in reversed(functions.items()):  # callers tend to stand after their callees
            for index, parameter in enumerate(function.body.args):
                given = [self._shapes.get(call.operands[index]) for call in calls[key]]
                shapes = [shape for shape in given if shape is not None]
                axes = zip(*shapes, strict=False) if len(shapes) == len(given) else ()
                self._define(parameter, [self._symbol([(function, *map(_identity, sizes))]) for sizes in axes])
            self._visit(function.body)

    def _visit(self, block: Block) -> None:
        for op in ops_of(block):
            if isinstance(op, FunctionOp):
                continue
            kept = self._kept_shapes(op) if isinstance(op, WhileOp) else []
            for inner in op.blocks if is_control(op) else ():
                for index, argument in enumerate(inner.args):
                    self._define(argument, kept[index] if kept else ())
                self._visit(inner)
            found = kept or self._infer(op)
            for index, result in enumerate(op.results):
                self._define(result, found[index] if found else ())
            self._note_number(op)

    def _kept_shapes(self, loop: WhileOp) -> list[Sequence[Size]]:
        """A loop value that is only written into has the shape that it enters with."""
        shapes: list[Sequence[Size]] = []
        for index, (first, argument) in enumerate(zip(loop.operands[1:], loop.body.args, strict=True)):
            is_open = isinstance(type_ := type_of(argument), TensorType) and type_.ranked and type_.size is None
            shapes.append(self._shapes.get(first, ()) if is_open and versions(loop, index) else ())
        return shapes

    def _note_number(self, op: Op) -> None:
        if isinstance(op, DimOp) and isinstance(size := self[op.operands[0]][op.axis], Symbol):
            self._numbers[op.result] = size

    def _infer(self, op: Op) -> list[Sequence[Size]]:
        if isinstance(op, IfOp):
            first, second = (terminator(block).operands for block in op.blocks)
            pairs = [(self._shapes.get(a, ()), self._shapes.get(b, ())) for a, b in zip(first, second, strict=True)]
            return [[m if m is n else UNKNOWN for m, n in zip(a, b, strict=False)] for a, b in pairs]
        if isinstance(op, PauseOp):
            return [(), *(self._shapes.get(value, ()) for value in op.models)]
        if not isinstance(op, TensorOp) or op.SIZED_BY_DATA or not all(v in self._shapes for v in op.operands):
            return []
        if isinstance(op, FusedOp):  # its results may share a size that only a member makes
            for argument, operand in zip(op.body.args, op.operands, strict=True):
                self._define(argument, self._shapes[operand])
            self._visit(op.body)
            return [self._shapes.get(value, ()) for value in op.outputs]
        tensors, sizes = op.operands[: op.tensor_count], op.operands[op.tensor_count :]
        operands: list[Any] = [Spec(self._shapes[v], type_of(v).dtype) for v in tensors]
        operands += [self._numbers[v] if v in self._numbers else static_size(v) for v in sizes if type_of(v) == SIZE]
        try:
            shapes: list[Sequence[Size]] = [spec.shape for spec in op.specs(self, operands)]
        except PirError:
            return []  # the op fails if it ever runs
        if isinstance(op, ConvOp | NarrowConvOp) or (isinstance(op, PoolOp) and not op.ceil):
            window = op.window(operands[0], op.kernel if isinstance(op, PoolOp) else operands[1].shape[2:])
            return [self._under(window, operands[0].shape, shapes[0])]
        return shapes

    def _under(self, window: Window, image: Sequence[Size], found: Sequence[Size]) -> list[Size]:
        """Windows that lose as much of an axis, and take the same steps along it, give the same size."""
        shape = list(found)
        for axis, (taps, stride, dilation, before, after) in enumerate(zip(*window[:5], strict=True), 2):
            if shape[axis] is UNKNOWN and isinstance(image[axis], Symbol):
                shape[axis] = self._symbol([(id(image[axis]), (taps - 1) * dilation - before - after, stride)])
        return shape
