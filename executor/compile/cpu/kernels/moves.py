"""Ops that only move elements: copies, concat, pad and slice assignment."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence

from xdsl.ir import Block, SSAValue

from pir.base.ownership import GROWTH_BYTES, MANY_GROWING, may_grow_into, spare_length
from pir.dialects.internal import CopyOp
from pir.dialects.sizes import Spec, dense_strides, is_
from pir.dialects.types import DType, TensorType
from pir.executor.abi import Header
from pir.executor.compile.cpu.emit.emitter import Emitter
from pir.executor.compile.cpu.emit.tensor import Operand, Order, Tensor
from pir.executor.compile.cpu.kernels.nests import run_nest
from pir.executor.compile.cpu.llvm.code import Int, Val, same
from pir.executor.compile.nest import Nest


@functools.cache
def _copy_nest(dtype: DType, rank: int) -> Nest:
    return Nest(CopyOp.make(Block(arg_types=[TensorType(dtype, [None] * rank).attribute]).args))


def copy(e: Emitter, target: Tensor, source: Operand) -> None:
    """Fills `target` from `source`, which broadcasts to it."""
    if any(is_(size, 0) for size in target.shape):
        return
    if all(is_(size, 1) for size in target.shape):
        e.set_element(target, source if isinstance(source, Val) else e.element(source))
        return
    run_nest(e, _copy_nest(target.dtype, len(target.shape)), target.shape, [source], [target])


def copied(e: Emitter, x: Tensor, value: SSAValue | None, order: Order | None = None) -> Tensor:
    copy(e, target := e.allocate(x.spec, value, order), x)
    return target


def copy_unless(e: Emitter, keep: Int, x: Tensor, value: SSAValue, strides: Sequence[Int] | None = None) -> Tensor:
    """Trades a reference to `x` for one to a row-major copy in the pool, unless `keep` holds in the run.

    `strides` are those that `x` is then known to have.
    """

    def copy_it() -> tuple[Val, Val, Sequence[Int]]:
        copy(e, target := e.pooled(x.spec, value, counted=False), x)
        e.drop(x)
        return target.data, e.owner_of(target), target.strides

    dense_strides(x.shape)  # computed ahead of the branch, so that both sides can have the same registers
    data, owner, merged = e.f.branch(
        keep, lambda: (x.data, e.owner_of(x), x.strides if strides is None else strides), copy_it
    )
    return Tensor(data, x.shape, tuple(merged), x.dtype, owner, None, x.keeps)


def row_major(e: Emitter, x: Tensor, value: SSAValue) -> Tensor:
    """Trades a reference to `x` for one to the same elements in row-major order."""
    strides = dense_strides(x.shape)
    if (holds := x.has_strides(strides)) is True:
        return dataclasses.replace(x, strides=strides)
    return copy_unless(e, holds, x, value, strides)


def reshaped_if_need_be(e: Emitter, x: Tensor, shape: Sequence[Int], value: SSAValue) -> Tensor:
    """Trades a reference to `x` for one in `shape`. If that proves to be its own, it keeps its strides, as a cache must."""
    is_same: Int = True
    for old, new in zip(x.shape, shape, strict=True):
        is_same = is_same & (old == new)
    x = copy_unless(e, is_same | x.is_row_major(), x, value)
    strides = [e.f.select(is_same, *pair) for pair in zip(x.strides, dense_strides(shape), strict=True)]
    return x.view(0, shape, strides)


def join(e: Emitter, target: Tensor, parts: Sequence[Operand], axis: int, start: Int = 0) -> None:
    for part in parts:
        length = 1 if isinstance(part, Val) else part.shape[axis]
        copy(e, target.part(axis, start, length), part)
        start = start + length


def grown(e: Emitter, spec: Spec, parts: Sequence[Operand], axis: int, value: SSAValue) -> Tensor:
    """A concat that appends where its first operand's block has room: see `reference.steps.growing_step`."""
    f, first, length = e.f, parts[0], spec.shape[axis]
    assert isinstance(first, Tensor)
    row = f.max(e.product([*spec.shape[:axis], *spec.shape[axis + 1 :], spec.dtype.itemsize]), 1)

    def start_of(header: Val) -> Tensor:
        room = (*spec.shape[:axis], header.record(Header).size // row, *spec.shape[axis + 1 :])
        return Tensor(header.record(Header).data, spec.shape, dense_strides(room), spec.dtype, header)

    def move() -> Val:
        stride = GROWTH_BYTES // row if len(e.growing) >= MANY_GROWING else 0
        header = e.take(e.product([spare_length(length, f.max, stride), row]), value)
        join(e, start_of(header), [first], axis)
        return header

    old = start_of(owner := e.owner_of(first))
    needed, size = e.product([length, row]), owner.record(Header).size
    fits = (owner.record(Header).count == 1) & may_grow_into(size, needed) & (first.data == old.data)
    target = start_of(f.branch(fits & first.has_strides(old.strides), lambda: e.owner_of(e.retain(old)), move))
    e.allocates_dynamically = True
    join(e, target, parts[1:], axis, first.shape[axis])
    return target


def inside(e: Emitter, target: Tensor, shape: Sequence[Int], fill: Val, before: Sequence[Int]) -> Tensor:
    """Fills the border of a padded tensor, and gives what the border surrounds."""
    for axis in target.likely_order():
        end = before[axis] + shape[axis]
        copy(e, target.part(axis, 0, before[axis]), fill)
        if not same(end, target.shape[axis]):
            copy(e, target.part(axis, end, target.shape[axis] - end), fill)
        target = target.part(axis, before[axis], shape[axis])
    return target


def padded(e: Emitter, target: Tensor, x: Tensor, fill: Val, before: Sequence[Int]) -> None:
    copy(e, inside(e, target, x.shape, fill, before), x)
