"""Multiplies by matrices that a run chooses from a stack, such as experts, without copying them.

    %y = pir.matmul %x, (pir.gather %stack, %choices)

becomes a loop that multiplies the rows of each chosen matrix by a view of it. And a matrix in blocks, which its kernel
reads in panels, is found among the panels of the whole stack:

    %y = pir.block_matmul %x, %codes[%i], %scales[%i], %zeros
becomes
    %y = pir.chosen_block_matmul %x, %all_codes, %all_scales, %zeros, %first_column {columns = 64}
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pir.base.dtypes import kind_of
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.experts import routed
from pir.dialects.building.value import Value
from pir.dialects.constant import is_literal
from pir.dialects.control import walk
from pir.dialects.elementwise import CastOp
from pir.dialects.index import GatherOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module
from pir.dialects.quantised import BlockMatMulOp, ChosenBlockMatMulOp
from pir.dialects.shape import RefineOp, TransposeOp
from pir.dialects.slicing import IndexOp
from pir.passes.base import DevicePass
from pir.passes.dce import DCEPass
from pir.passes.rewrite import base_of, replace

FEWEST_ELEMENTS = 4096
"""A smaller matrix is copied in less time than a trip of the loop takes."""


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
            DCEPass().run(module)


class _Gathered(NamedTuple):
    stack: Value
    choices: Value
    steps: Sequence[Value]
    """The transposes and casts that follow the gather, in order."""


def _gathered(x: Value) -> _Gathered | None:
    steps: list[Value] = []
    while not isinstance(x.op, GatherOp):
        is_flip = isinstance(x.op, TransposeOp) and x.op.perm == (*range(x.rank - 2), x.rank - 1, x.rank - 2)
        if not (is_flip or isinstance(x.op, CastOp | RefineOp)) or not x.source(0).ranked:
            return None
        steps.insert(0, x)
        x = x.source(0)
    stack = x.source(0)
    if x.op.axis != 0 or len(x.op.operands) != 2 or stack.rank != 3 or x.rank < 3:
        return None
    if math.prod(size or 0 for size in stack.shape[1:]) < FEWEST_ELEMENTS:
        return None
    return _Gathered(stack, x.source(1), steps)


def _in_a_loop(b: Builder, left: Value, right: Value) -> Value | None:
    on_right = _gathered(right)
    found = on_right or _gathered(left)
    x, matrices = (left, right) if on_right else (right, left)
    if found is None or kind_of(x.dtype) != "f" or x.rank > matrices.rank:
        return None

    def expert(rows: Value, number: Value) -> Value:
        matrix = found.stack[number]
        for step in found.steps:
            matrix = matrix.mT if isinstance(step.op, TransposeOp) else matrix.astype(step.dtype)
        return rows @ (matrix if on_right else matrix.mT)

    x = x if on_right else x.mT
    *outer, height, depth = b.dims(x)
    sources = b.arange(math.prod(outer)).reshape(outer)
    # Each of the two broadcasts against the other, as they did in the product.
    choices = found.choices + b.zeros_like(sources).astype(found.choices.dtype)
    lead, width = b.dims(choices), b.dims(matrices)[-1 if on_right else -2]
    sources = b.broadcast_to(sources, lead).reshape(-1)
    out = routed(b, x.reshape(math.prod(outer), height, depth), choices.reshape(-1), expert, width, sources)
    out = out.reshape(*lead, height, width)
    return out if on_right else out.mT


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
