"""Gives attention each group of keys and values once, where the program repeats them for the heads that share them.

    %repeated = pir.reshape (pir.broadcast %k[:, :, None], %batch, 3, 4, %keys, 64), %batch, 12, %keys, 64
    %out = pir.attention %q, %repeated, ...
becomes
    %out = pir.attention %q, %k, ...

The repeat may be in any layout, with views and elementwise ops between it and the attention. Where attention stays
spelled out, as it does with sinks, a product takes the heads of a group as more rows of one matrix.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from pir.dialects.attention import AttentionOp
from pir.dialects.base import Op
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import walk
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.index import GatherOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.program import Module
from pir.dialects.shape import BroadcastOp, CheckOp, DimOp, RefineOp, ReshapeOp, SqueezeOp, TransposeOp, UnsqueezeOp
from pir.dialects.sizes import UNKNOWN, is_, known
from pir.dialects.slicing import SliceOp
from pir.dialects.types import TensorType, tensor_type
from pir.passes.analysis.extents import Extents
from pir.passes.analysis.symbolic import same_size
from pir.passes.chosen_matrices import are_chosen
from pir.passes.dce import DCEPass
from pir.passes.rewrite import replace

HEADS = 1
MOST_STEPS = 32
RESHAPES = (ReshapeOp, SqueezeOp, UnsqueezeOp)


class _Step(NamedTuple):
    """A value that has repeats along `axis`, and the number of the operand that it takes them from."""

    value: Value
    axis: int
    operand: int = 0


class _Repeat(NamedTuple):
    times: int | Value
    steps: list[_Step]
    """The first makes the repeats."""


def share_repeated_heads(module: Module) -> None:
    every = list(walk(module.body))
    ops = [op for op in every if isinstance(op, AttentionOp)]
    products = [op for op in every if isinstance(op, MatMulOp) and _has_heads(op)]
    if not (ops or (products and any(isinstance(op, BroadcastOp | GatherOp) for op in every))):
        return
    b = Builder(module, simplify=True)
    search = _Search(b, Extents(module.op, nonempty=True))
    found = [(op, repeats) for op in ops if (repeats := search.operands_of(op))]
    factors = [(product, repeat) for product in products if (repeat := search.factor_of(product))]
    for op, (keys, values) in found:
        search.share(op, keys, values)
    for product, repeat in factors:
        search.stack_rows(product, repeat)
    if found or factors:
        search.stop_measuring()
        DCEPass().run(module)


def _has_heads(op: MatMulOp) -> bool:
    return all((x := tensor_type(factor)).ranked and len(x.shape) >= 3 for factor in op.operands)


def has_repeats(b: Builder, extents: Extents, x: Value, axis: int) -> bool:
    return _Search(b, extents).repeat_in(x, axis) is not None


def _same_number(a: int | Value, b: int | Value, depth: int = 4) -> bool:
    """Whether they are equal ints, or are computed in the same way."""
    if isinstance(a, int) or isinstance(b, int):
        return isinstance(a, int) and isinstance(b, int) and a == b
    if a.ssa is b.ssa:
        return True
    if a.const is not None and b.const is not None:
        return a.type == b.type and np.array_equal(a.const, b.const)
    if not (depth and isinstance(a.op, DimOp | ElementwiseOp) and type(a.op) is type(b.op)):
        return False
    assert isinstance(b.op, Op)
    pairs = ((a.source(i), b.source(i)) for i in range(len(a.op.operands)))
    return a.op.settings == b.op.settings and all(_same_number(*pair, depth - 1) for pair in pairs)


class _Search:
    def __init__(self, b: Builder, extents: Extents) -> None:
        self.b, self.extents = b, extents
        self.rebuilt: list[tuple[_Step, Value, int | Value]] = []

    def operands_of(self, op: AttentionOp) -> tuple[_Repeat, _Repeat] | None:
        keys, values = (self.repeat_in(x, HEADS) for x in self.b.wrap([op.k, op.v]))
        if keys is None or values is None:
            return None
        heads, groups = self.extents[op.q][HEADS], self.extents[op.k][HEADS]
        if known(heads) and known(groups) and (groups == 0 or heads % groups):
            return None
        return (keys, values) if _same_number(keys.times, values.times) else None

    def factor_of(self, op: MatMulOp) -> _Repeat | None:
        """The repeats among the matrices of the right factor, if they are copies: a broadcast alone costs nothing."""
        left, right = self.b.wrap(op.operands)
        repeat = self.repeat_in(right, right.rank - 3)
        if repeat is None or not isinstance(repeat.times, int):
            return None
        if are_chosen(self.b, left):  # stacking experts would copy them, which costs more than the repeats
            return None
        if not any(isinstance(step.value.op, GatherOp | ReshapeOp) for step in repeat.steps):
            return None
        return repeat if same_size(self.extents[left.ssa][-3], self.extents[right.ssa][-3]) else None

    def repeat_in(self, x: Value, axis: int) -> _Repeat | None:
        steps: list[_Step] = []
        while len(steps) < MOST_STEPS and x.op is not None and x.op.operands:
            if not all(isinstance(y.type, TensorType) and y.ranked for y in self.b.wrap(x.op.operands)):
                return None
            if (count := self.repeats_made(x, axis)) is not None:
                steps.append(_Step(x, axis))
                is_whole = all(self.keeps_runs(step, count) for step in steps)
                return _Repeat(count, steps[::-1]) if is_whole else None
            if (origin := self.origin(x, axis)) is None:
                return None
            steps.append(_Step(x, axis, origin[0]))
            x, axis = x.source(origin[0]), origin[1]
        return None

    def keeps_runs(self, step: _Step, count: int | Value) -> bool:
        """Whether each run of repeats stays whole along the axis, which a reshape may split."""
        size = self.extents[step.value.ssa][step.axis]
        if isinstance(count, int):
            if known(size):
                return bool(size % count == 0)
            if size // count is not UNKNOWN:
                return True
        if not isinstance(step.value.op, RESHAPES):
            return True
        old, before = self.extents[step.value.source(0).ssa], math.prod(self.extents[step.value.ssa][: step.axis])
        own = self.innermost_part(step.value, step.axis)
        return own is not None and any(same_size(math.prod(old[:first]), before) for first in range(own + 1))

    def repeats_made(self, x: Value, axis: int) -> int | Value | None:
        """How many times the op of `x` itself repeats each element along `axis`, if it may do so."""
        if not isinstance(x.op, BroadcastOp | GatherOp):
            return None
        source, size = self.extents[x.source(0).ssa], self.extents[x.ssa][axis]
        if isinstance(x.op, BroadcastOp):
            own = axis - x.rank + len(source)
            if (own >= 0 and not is_(source[own], 1)) or (known(size) and size < 2):
                return None
            return int(size) if known(size) else x.source(1 + axis)
        if len(x.op.operands) != 2 or x.op.axis != axis or not (known(size) and known(source[axis])):
            return None
        groups, indices = source[axis], self.b.known(x.source(1))
        if indices is None or not 0 < groups < size:
            return None
        return int(size // groups) if np.array_equal(indices, np.arange(groups).repeat(size // groups)) else None

    def origin(self, x: Value, axis: int) -> tuple[int, int] | None:
        """The operand and the axis whose repeats would be those of `x` along `axis`."""
        op = x.op
        if isinstance(op, TransposeOp):
            return 0, op.perm[axis]
        if isinstance(op, CheckOp | RefineOp) or (isinstance(op, SliceOp) and axis not in op.axes):
            return 0, axis
        if isinstance(op, RESHAPES):
            own = self.innermost_part(x, axis)
            return None if own is None else (0, own)
        if isinstance(op, BroadcastOp | ElementwiseOp):
            shapes = [self.extents[operand] for operand in op.operands]
            from_end = axis - x.rank
            having = [i for i, shape in enumerate(shapes) if len(shape) >= -from_end and not is_(shape[from_end], 1)]
            if len(having) == 1:
                return having[0], from_end + len(shapes[having[0]])
        return None

    def innermost_part(self, x: Value, axis: int) -> int | None:
        """The axis of a reshape's operand that ends where `axis` of its result does."""
        new, old = self.extents[x.ssa], self.extents[x.source(0).ssa]
        for own, size in enumerate(old):
            same_before = same_size(math.prod(old[: own + 1]), math.prod(new[: axis + 1]))
            same_after = same_size(math.prod(old[own + 1 :]), math.prod(new[axis + 1 :]))
            if not is_(size, 1) and (same_before or same_after):
                return own
        return None

    def share(self, op: AttentionOp, keys: _Repeat, values: _Repeat) -> None:
        b, k, v = self.b, self.once(keys), self.once(values)
        (q,) = b.wrap([op.q])
        with b.ahead_of(op):
            # Fewer groups may fit the heads where the repeated ones did not.
            groups = b.dim(k, HEADS) * keys.times
            fits = b.dim(q, HEADS) // b.maximum(groups, 1) * groups == b.dim(q, HEADS)
            k = self.checked(k, fits)
        op.operands[1], op.operands[2] = k.ssa, v.ssa

    def stack_rows(self, op: MatMulOp, repeat: _Repeat) -> None:
        b, right = self.b, self.once(repeat)
        left, _, old = b.wrap([*op.operands, op.result])
        with b.ahead_of(op):
            *lead, heads, rows, terms = b.dims(left)
            product = left.reshape(*lead, heads // repeat.times, repeat.times * rows, terms) @ right
            *lead, _, _, columns = b.dims(product)
            replace(op, [b.narrowed(product.reshape(*lead, heads, rows, columns), old.type).ssa])

    def checked(self, x: Value, holds: Value) -> Value:
        if holds.const is not None and holds.const.all():
            return x
        return self.b.check(x, holds, "the repeated keys and values of attention do not fit the heads of the queries")

    def once(self, repeat: _Repeat) -> Value:
        """The last value of `repeat`, without the repeats."""
        b, x = self.b, repeat.steps[0].value.source(0)
        for step in repeat.steps:
            op = step.value.op
            assert isinstance(op, Op)
            with b.ahead_of(op):
                if not isinstance(op, GatherOp | RefineOp):
                    operands = b.wrap(op.operands)
                    operands[step.operand] = x
                    if isinstance(op, BroadcastOp | ReshapeOp):
                        operands[0], operands[1 + step.axis] = self.resized(x, step, repeat)
                    x = b.emit(type(op), *operands, **op.settings)
                sizes = list(step.value.shape)
                size = self.extents[step.value.ssa][step.axis]
                sizes[step.axis] = size // repeat.times if known(size) and isinstance(repeat.times, int) else None
                x = b.refine(x, sizes)
            self.rebuilt.append((step, x, repeat.times))
        return x

    def resized(self, x: Value, step: _Step, repeat: _Repeat) -> tuple[Value, Value]:
        """The operand of a broadcast or a reshape, checked as that op would have checked it, and its new size."""
        b, old, count = self.b, step.value.source(1 + step.axis), self.b.size_value(repeat.times)
        new = old // b.maximum(count, 1)
        if step is repeat.steps[0]:
            return x, new
        if isinstance(step.value.op, ReshapeOp):
            return self.checked(x, (new * count == old) | (old == -1)), new
        own = b.dim(x, step.axis - step.value.rank)
        return self.checked(x, (own * count == old) | (count == 1)), new

    def stop_measuring(self) -> None:
        """A `dim` of a repeated value would keep its copy."""
        b = self.b
        for step, new, count in self.rebuilt:
            for user in [use.operation for use in step.value.ssa.uses]:
                if isinstance(user, DimOp):
                    with b.ahead_of(user):
                        size = b.dim(new, user.axis)
                        replace(user, [(size * count if user.axis == step.axis else size).ssa])
