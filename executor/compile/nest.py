"""A fused op, or a lone elementwise op or reduction, as a nest of loops. The LLVM and CUDA emitters both read it.

The loops run over a *domain*: the broadcast of all that the elementwise ops and reductions read. Every shape is
aligned with the domain at its last axis, but for a reduction without `keepdims`, which lacks `axes`. For each
position on the other axes, the kernel makes `passes` passes over `axes`:

- pass `p` accumulates `reductions[p]`, which may use the results of earlier passes;
- the last pass also stores the outputs that span the domain. It loads all it needs before it stores, so an output
  may be an input's own memory;
- the *row* values, which do not vary along `axes`, are computed between passes, and stored at the end.
"""

from __future__ import annotations

from collections.abc import Container, Sequence
from typing import Any, TypeVar

from xdsl.ir import SSAValue

from pir.dialects.base import Ints, Op
from pir.dialects.constant import ConstantOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.internal import FusedOp, InterleaveOp, infer_ops
from pir.dialects.kernel import Scalar
from pir.dialects.reduce import ReduceOp
from pir.dialects.sizes import Size, Sizes, Spec
from pir.dialects.slicing import PadOp
from pir.dialects.types import tensor_type

T = TypeVar("T")


class Nest:
    def __init__(self, op: Op) -> None:
        fused = isinstance(op, FusedOp)
        self.ops: list[Op] = op.members if isinstance(op, FusedOp) else [op]
        self.arguments: list[SSAValue] = list(op.body.args if isinstance(op, FusedOp) else op.operands)
        """What the ops call each operand of `op`."""
        self.outputs: list[SSAValue] = list(op.outputs if isinstance(op, FusedOp) else op.results)
        looped = [member for member in self.ops if isinstance(member, ElementwiseOp | ReduceOp)]
        rest = [member for member in self.ops if not isinstance(member, ElementwiseOp | ReduceOp | ConstantOp)]

        self.pad = next((member for member in rest if isinstance(member, PadOp)), None) if fused else None
        """The pad that ends the group. The kernel's one output is then the inside of the padded result."""
        self.pairs = next((member for member in rest if isinstance(member, InterleaveOp)), None)
        """What makes the group's last result. The kernel's last two outputs are then the halves of that."""
        self.anchor = next((member for member in rest if member not in (self.pad, self.pairs)), None)
        """The matmul or convolution that starts the group. Its result is the domain, and is not in `inputs`."""
        if self.pad:
            self.outputs = [self.pad.operands[0]]
        if self.pairs:
            self.outputs[-1:] = self.pairs.operands

        made = {member.result for member in self.ops}
        self.inputs = list(dict.fromkeys(v for member in looped for v in member.operands if v not in made))
        """The arguments that the loops read."""
        reductions = [member for member in looped if isinstance(member, ReduceOp)]
        self.axes: Ints = reductions[0].axes if reductions else ()
        self.in_order = any(member.in_order for member in reductions)
        """Whether each pass must go along `axes` one element at a time."""
        self._spanning = [m.operands[0] if isinstance(m, ReduceOp) else m.result for m in looped]
        self._spanning += [self.anchor.result] if self.anchor else []
        self.rank = max(len(tensor_type(value).shape) for value in self._spanning)

        self.level: dict[SSAValue, int] = {}
        """How many passes must have ended before a value can be computed."""
        for member in looped:
            self.level[member.result] = max(self.level.get(v, 0) for v in member.operands) + isinstance(
                member, ReduceOp
            )
        self.full_outputs = [value for value in self.outputs if not self.is_row(value)]
        self.row_outputs = [value for value in self.outputs if self.is_row(value)]
        ends = [self.level[m.result] for m in reductions] + [self.level.get(v, 0) + 1 for v in self.full_outputs]
        self.passes = max(ends)
        self.reductions = [[m for m in reductions if self.level[m.result] == p + 1] for p in range(self.passes)]

    def is_row(self, value: SSAValue) -> bool:
        """Whether the kernel has reductions, and `value` is the same all along their axes."""
        if isinstance(value.owner, ReduceOp) and value in self.level:
            return True
        shape = self.aligned(tensor_type(value).shape, 1)
        return bool(self.axes) and all(shape[axis] == 1 for axis in self.axes)

    def aligned(self, items: Sequence[T], filler: T) -> list[T]:
        """An input's sizes or strides, with one entry for each axis of the domain."""
        return [filler] * (self.rank - len(items)) + list(items)

    def aligned_output(self, value: SSAValue, items: Sequence[T], filler: T) -> list[T]:
        if isinstance(value.owner, ReduceOp) and not value.owner.keepdims:
            rest = iter(items)
            return [filler if axis in self.axes else next(rest) for axis in range(self.rank)]
        return self.aligned(items, filler)

    def specs(self, s: Sizes, operands: Sequence[Spec]) -> dict[SSAValue, Spec]:
        """The shape of every value, given those of the op's operands."""
        specs = dict(zip(self.arguments, operands, strict=True))
        infer_ops(s, self.ops, specs)
        return specs

    def domain(self, specs: dict[SSAValue, Spec]) -> tuple[Size, ...]:
        """Fusion sees to it that each value which the kernel stores or reduces has this shape, or is a row of it."""
        reduced = [member.operands[0] for members in self.reductions for member in members]
        return specs[(reduced or self.full_outputs)[0]].shape

    def needs(self, values: Sequence[SSAValue], ready: Container[SSAValue]) -> list[SSAValue]:
        """`values` and all that they are computed from, operands first, without those in `ready`."""
        order: dict[SSAValue, None] = {}
        pending = [(value, False) for value in reversed(values)]
        while pending:
            value, expanded = pending.pop()
            if value in ready or value in order:
                continue
            if expanded or value not in self.level or isinstance(value.owner, ReduceOp):
                order[value] = None
            else:
                assert isinstance(value.owner, Op)
                pending += [(value, True), *((operand, False) for operand in reversed(value.owner.operands))]
        return list(order)

    def scalar(self, s: Scalar[T], value: SSAValue, known: dict[SSAValue, T]) -> T:
        """One element of a constant or of an elementwise op's result, whose operands are in `known`."""
        op = value.owner
        if isinstance(op, ConstantOp):
            return s.constant(op.array.item(), op.type.dtype)
        assert isinstance(op, ElementwiseOp)
        return op.scalar(s, *(known[operand] for operand in op.operands))

    def signature(self) -> tuple[Any, ...]:
        """Equal for two nests that compute the same thing in the same way."""
        number = {value: index for index, value in enumerate([*self.arguments, *(op.result for op in self.ops)])}
        ops = tuple((op.name, *op.settings.values(), *(number[v] for v in op.operands)) for op in self.ops)
        rows = tuple(self.is_row(value) for value in number if len(tensor_type(value).shape) <= self.rank)
        return ops, rows, tuple(tensor_type(v).dtype for v in self.arguments), tuple(number[v] for v in self.outputs)
