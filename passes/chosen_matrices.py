"""Multiplies by matrices that a run chooses from a stack, such as experts, without copying them.

    %y = pir.matmul %x, (pir.gather %stack, %choices)

becomes a loop that multiplies the rows of each chosen matrix by a view of it. If the matrices are decoded, before the
gather or after it, the loop decodes only its own. And a matrix in blocks, which its kernel reads in panels,
is found among the panels of the whole stack:

    %y = pir.block_matmul %x, %codes[%i], %scales[%i], %zeros
becomes
    %y = pir.chosen_block_matmul %x, %all_codes, %all_scales, %zeros, %first_column {columns = 64}
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from pir.base.dtypes import is_half, kind_of
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.experts import routed
from pir.dialects.building.value import Value
from pir.dialects.constant import is_literal
from pir.dialects.control import walk
from pir.dialects.elementwise import CastOp, MulOp, SubOp
from pir.dialects.index import GatherOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module
from pir.dialects.quantised import BlockMatMulOp, ChosenBlockMatMulOp
from pir.dialects.shape import RefineOp, ReshapeOp, SqueezeOp, TransposeOp, UnsqueezeOp
from pir.dialects.slicing import IndexOp
from pir.passes.base import DevicePass
from pir.passes.dce import DCEPass
from pir.passes.rewrite import base_of, replace
from pir.passes.scaled_bytes import ScaledBytesPass

FEWEST_ELEMENTS = 4096
"""A smaller matrix is copied in less time than a trip of the loop takes."""
MOST_STEPS = 6
"""How many casts, subtractions and multiplications may decode a matrix."""
_DECODING = CastOp | MulOp | SubOp
_REARRANGING = RefineOp | ReshapeOp | SqueezeOp | TransposeOp | UnsqueezeOp


class ChosenMatricesPass(DevicePass):
    """Reads the matrices that a run chooses from a stack, such as experts, where they lie."""

    name = "pir-chosen-matrices"

    def run(self, module: Module) -> None:
        b, changed = Builder(module, simplify=True), False
        for op in [op for op in walk(module.body) if isinstance(op, MatMulOp | BlockMatMulOp)]:
            with b.ahead_of(op):
                if isinstance(op, MatMulOp):
                    product = _in_a_loop(b, *b.wrap(op.operands))
                else:
                    product = _in_panels(b, op, self.has_kernel or (lambda op: True))
                if product is not None:
                    replace(op, [b.narrowed(product, b.wrap(op.results)[0].type).ssa])
                    changed = True
        if changed:
            ScaledBytesPass().run(module)
            DCEPass().run(module)


class _Gathered(NamedTuple):
    """A factor whose matrices are made of chosen ones. `einsum` sets several side by side, or one above another."""

    source: Value
    """The chosen matrices, before they are rearranged."""
    choices: Value
    """Of the shape [..., down, across]: the chosen matrices that make up each matrix of the factor."""
    is_flipped: bool
    dtypes: Sequence[np.dtype[Any]]
    """What they are cast to, in order."""

    def matrix(self, b: Builder, number: Value) -> Value:
        matrix = _one_chosen(b, self.source, number)
        for dtype in self.dtypes:
            matrix = matrix.astype(dtype)
        return matrix.mT if self.is_flipped else matrix

    def transposed(self) -> _Gathered:
        return self._replace(choices=self.choices.mT, is_flipped=not self.is_flipped)


def _choices_of(b: Builder, x: Value, steps: int = MOST_STEPS) -> Value | None:
    """The indices, if `x` is gathered, or is decoded from things that are all gathered with the same ones."""
    if isinstance(x.op, GatherOp):
        return x.source(1) if x.op.axis == 0 and len(x.op.operands) == 2 and x.ranked else None
    if not (steps and x.ranked and isinstance(x.op, _DECODING | UnsqueezeOp)):
        return None
    sources = [y for y in b.wrap(x.op.operands) if y.rank]
    found = [_choices_of(b, y, steps - 1) for y in sources]
    if not found or (first := found[0]) is None or any(y is None or y.ssa is not first.ssa for y in found):
        return None
    if isinstance(x.op, UnsqueezeOp):
        return first if all(axis >= first.rank for axis in x.op.axes) else None
    return first if all(y.rank == x.rank for y in sources) else None


def _one_chosen(b: Builder, x: Value, number: Value) -> Value:
    """What `x`, which has `_choices_of`, holds for one choice."""
    if isinstance(x.op, GatherOp):
        return _one_of_stack(b, x.source(0), number)
    if isinstance(x.op, UnsqueezeOp):
        one = _one_chosen(b, x.source(0), number)
        return b.unsqueeze(one, [axis - x.source(0).rank + one.rank for axis in x.op.axes])
    assert isinstance(x.op, _DECODING)
    parts = [_one_chosen(b, y, number) if y.rank else y for y in b.wrap(x.op.operands)]
    return b.emit(type(x.op), *parts, **x.op.settings)


def _one_of_stack(b: Builder, stack: Value, number: Value, steps: int = MOST_STEPS) -> Value:
    """`stack[number]`. If the stack is decoded in the run, only that part is."""
    if not (steps and isinstance(stack.op, _DECODING)):
        return stack[number]
    sources = b.wrap(stack.op.operands)
    if stack.shape[0] == 1 or any(y.size is None for y in sources):
        return stack[number]

    def part(y: Value) -> Value:
        if y.rank < stack.rank:
            return y
        return y[0] if y.shape[0] == 1 else _one_of_stack(b, y, number, steps - 1)

    return b.emit(type(stack.op), *map(part, sources), **stack.op.settings)


def _chosen_behind(b: Builder, factor: Value) -> tuple[Value, Value, list[Value]] | None:
    """The chosen matrices, their indices, and the steps that make `factor` of them. It adds no op."""
    x, steps = factor, list[Value]()
    while isinstance(x.op, _REARRANGING | CastOp) and x.source(0).ranked:
        steps.insert(0, x)
        x = x.source(0)
    choices = _choices_of(b, x)
    if choices is None or not choices.rank or x.rank != choices.rank + 2 or factor.rank < 2:
        return None
    if math.prod(size or 0 for size in x.shape[-2:]) < FEWEST_ELEMENTS:
        return None
    return x, choices, steps


def are_chosen(b: Builder, factor: Value) -> bool:
    """Whether `factor` is made of large matrices that the run chooses from a stack."""
    return _chosen_behind(b, factor) is not None


def _gathered(b: Builder, factor: Value) -> _Gathered | None:
    if (found := _chosen_behind(b, factor)) is None:
        return None
    x, choices, steps = found
    if (groups := _groups(x.shape, steps)) is None:
        return None
    *_, down, across = groups
    matrix_axes = x.rank - 2, x.rank - 1
    if not down or not across or {down[-1], across[-1]} != set(matrix_axes):
        return None
    order = [axis for group in groups for axis in group if axis not in matrix_axes]
    choices = choices.transpose([*order, *(axis for axis in range(choices.rank) if axis not in order)])
    counts = [math.prod(x.shape[axis] or 0 for axis in group[:-1]) for group in (down, across)]
    if 0 in counts:
        return None
    dtypes = [step.dtype for step in steps if isinstance(step.op, CastOp)]
    return _Gathered(x, choices.reshape(*b.dims(factor)[:-2], *counts), down[-1] != matrix_axes[0], dtypes)


def _groups(shape: Sequence[int | None], steps: Sequence[Value]) -> list[list[int]] | None:
    """For each axis after the `steps`, the axes of `shape` that it merges, but for those of size 1.

    Where a reshape's leading axes cannot be matched up, the first of them stands for all, and they may not move afterwards.
    """
    groups, fixed = [[axis] * (size != 1 or axis >= len(shape) - 2) for axis, size in enumerate(shape)], 0
    for step in steps:
        if isinstance(step.op, TransposeOp):
            if step.op.perm[:fixed] != tuple(range(fixed)):
                return None
            groups = [groups[axis] for axis in step.op.perm]
        elif not isinstance(step.op, CastOp | RefineOp):
            left = [axis for group in groups for axis in group]
            groups, fixed = [[] for _ in step.shape], 0
            for position, wanted in reversed(list(enumerate(step.shape))):
                size = 1  # or 0, once it has a dynamic factor
                while left and wanted and 0 < size < wanted:
                    size *= shape[left[-1]] or 0
                    groups[position].insert(0, left.pop())
                if not size or size != wanted:
                    others = [axis for axis in range(position + 1) if step.shape[axis] != 1]
                    merged, groups[position] = left + groups[position], []
                    groups[others[0]], fixed = merged, position + 1 if len(others) > 1 else 0
                    break
    return groups if fixed <= len(groups) - 2 else None


def _in_a_loop(b: Builder, left: Value, right: Value) -> Value | None:
    if kind_of(left.dtype) != "f":
        return None
    if found := _gathered(b, right):
        return _product(b, left, found)
    if found := _gathered(b, left):
        product = _product(b, right.mT, found.transposed())
        return None if product is None else product.mT
    return None


def _product(b: Builder, x: Value, found: _Gathered) -> Value | None:
    down, across = b.dims(found.choices)[-2:]
    if down > 1 and is_half(x.dtype):  # each part of the sum would be rounded
        return None
    depth, width = b.dims(found.source)[-2:][:: -1 if found.is_flipped else 1]
    *outer, height, _ = b.dims(x)
    x = b.refine(x, [*x.shape[:-1], down * depth]).reshape(math.prod(outer), height, down, depth)
    x = x.transpose(0, 2, 1, 3).reshape(math.prod(outer) * down, height, depth)
    sources = b.arange(math.prod(outer) * down).reshape(*outer, down, 1)
    # Each of the two broadcasts against the other, as they did in the product.
    choices = found.choices + b.zeros_like(sources).astype(found.choices.dtype)
    lead = b.dims(choices)[:-2]
    sources = b.broadcast_to(sources, b.dims(choices)).reshape(-1)
    out = routed(b, x, choices.reshape(-1), lambda rows, number: rows @ found.matrix(b, number), width, sources)
    out = out.reshape(math.prod(lead), down, across, height, width)
    out = out.sum(1) if down > 1 else out[:, 0]
    return out.transpose(0, 2, 1, 3).reshape(*lead, height, across * width)


def _in_panels(b: Builder, op: BlockMatMulOp, has_kernel: Callable[[Op], bool]) -> Value | None:
    x, codes, scales, zeros = b.wrap(op.operands)
    tables = [codes, scales, zeros] if zeros.rank else [codes, scales]
    for table in tables:
        if not (isinstance(table.op, IndexOp) and table.op.axis == 0 and is_literal(base_of(table.source(0).ssa))):
            return None
        if table.source(1).ssa is not codes.source(1).ssa or table.source(0).size is None:
            return None
        if table.source(0).shape[:2] != codes.source(0).shape[:2] or table.rank < 2:
            return None
    (count, columns), number = b.dims(codes.source(0))[:2], codes.source(1)
    number = b.check(number, (number >= -count) & (number < count), "the index of a matrix is out of range")
    first = b.where(number < 0, number + count, number) * columns
    joined = [table.source(0).reshape(count * columns, *table.shape[1:]) for table in tables]
    operands = [x, *joined, first] if zeros.rank else [x, *joined, zeros, first]
    new = ChosenBlockMatMulOp.make([y.ssa for y in operands], op.settings | {"columns": columns}, op.place)
    (product,) = b.insert(new)
    return product if has_kernel(new) else None
