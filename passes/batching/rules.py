"""How each family of ops takes one more axis, for the lanes, in front of all others."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from types import UnionType
from typing import Any, NamedTuple

from pir.dialects import array
from pir.dialects.attention import AttentionOp
from pir.dialects.base import Op, TensorOp
from pir.dialects.bits import BitCastOp
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.complex import PairsOp
from pir.dialects.conv import ConvOp, ConvTransposeOp
from pir.dialects.decomposition import DecomposingOp, DeterminantOp, PseudoInverseOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.encoded import DecodeOp, EncodedMatMulOp, EncodedRowsOp
from pir.dialects.factorisation import FactoringOp
from pir.dialects.fourier import FourierOp
from pir.dialects.index import GatherOp, ScatterOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.nn import RescalingOp
from pir.dialects.overrides import StopGradientOp
from pir.dialects.pool import SlidingOp
from pir.dialects.quantised import BlockMatMulOp, NarrowConvOp, NarrowMatMulOp
from pir.dialects.reduce import AlongAxisOp, ReduceOp
from pir.dialects.searching import SearchOp
from pir.dialects.shape import (
    BarrierOp,
    BroadcastOp,
    DimOp,
    RefineOp,
    ReshapeOp,
    ShapeOp,
    SqueezeOp,
    TransposeOp,
    UnsqueezeOp,
)
from pir.dialects.slicing import ConcatOp, IndexOp, PadOp, SetSliceOp, SliceOp, Step, with_part
from pir.dialects.types import F32, F64, ArrayType, TensorType, tensor_type


class Operand(NamedTuple):
    value: Value
    varies: bool
    """Whether the value has the lanes' axis. If not, it is the same for all lanes."""

    @property
    def rank(self) -> int:
        """As one lane sees it."""
        return self.value.rank - self.varies

    @property
    def dims(self) -> list[Any]:
        return self.value.builder.dims(self.value)[self.varies :]

    def aligned(self, rank: int) -> Value:
        """The value, such that it broadcasts with the lanes of a tensor of `rank`."""
        if not self.varies or self.rank >= rank:
            return self.value
        return self.value.builder.unsqueeze(self.value, range(1, 1 + rank - self.rank))


class Batch(NamedTuple):
    """The lanes that run together."""

    b: Builder
    size: Any
    """How many they are: an int or a value."""

    def spread(self, x: Operand) -> Value:
        """The value with the lanes' axis."""
        return x.value if x.varies else self.b.broadcast_to(x.value, [self.size, *x.dims])

    def again(self, op: Op, *operands: Any, **changed: Any) -> list[Value]:
        """The same op on other operands."""
        return self.b.emit_all(type(op), *operands, **(op.settings | changed))

    def shifted(self, op: Op, *operands: Any) -> list[Value]:
        """The same, with each axis that it names one further on."""
        changed = {}
        if "axis" in op.SETTINGS:
            changed["axis"] = op.settings["axis"] + 1
        if "axes" in op.SETTINGS:
            changed["axes"] = [axis + 1 for axis in op.settings["axes"]]
        return self.again(op, *operands, **changed)


def _values(operands: Sequence[Operand]) -> list[Value]:
    return [x.value for x in operands]


def _elementwise(batch: Batch, op: Op, *operands: Operand) -> list[Value]:
    rank = max(x.rank for x in operands)
    return batch.again(op, *(x.aligned(rank) for x in operands))


def _along_axes(batch: Batch, op: Op, *operands: Operand) -> list[Value]:
    """Also for ops that name no axis, and work on the last ones."""
    return batch.shifted(op, *_values(operands))


def _shape(batch: Batch, op: Op, x: Operand) -> list[Value]:
    return [batch.b.vector(x.dims)]


def _reshape(batch: Batch, op: Op, x: Operand, *sizes: Operand) -> list[Value]:
    return batch.again(op, x.value, batch.b.size_value(batch.size), *_values(sizes))


def _broadcast(batch: Batch, op: Op, x: Operand, *sizes: Operand) -> list[Value]:
    return batch.again(op, x.aligned(len(sizes)), batch.b.size_value(batch.size), *_values(sizes))


def _transpose(batch: Batch, op: TransposeOp, x: Operand) -> list[Value]:
    return batch.again(op, x.value, perm=[0, *(axis + 1 for axis in op.perm)])


def _refine(batch: Batch, op: RefineOp, x: Operand) -> list[Value]:
    return [batch.b.refine(x.value, [None, *op.type.shape])]


def _concat(batch: Batch, op: Op, *parts: Operand) -> list[Value]:
    return batch.shifted(op, *map(batch.spread, parts))


def _pad(batch: Batch, op: Op, x: Operand, fill: Operand, *widths: Operand) -> list[Value]:
    return batch.again(op, x.value, fill.value, 0, 0, *_values(widths))


def _lane_indices(batch: Batch, x: Operand, axis: int, indices: Sequence[Operand]) -> list[Value]:
    """Indices from the lanes' axis on, which take the axes before `axis` whole."""
    b, picks = batch.b, max(index.rank for index in indices)
    rank = 1 + axis + picks
    whole = [batch.size, *x.dims[:axis]]
    leading = [b.unsqueeze(b.arange(size), range(1, rank - place)) for place, size in enumerate(whole)]
    return [*leading, *(index.aligned(rank - 1) for index in indices)]


def _gather(batch: Batch, op: GatherOp | IndexOp, x: Operand, *indices: Operand) -> list[Value]:
    b, axis = batch.b, op.axis
    if not any(index.varies for index in indices):
        return batch.shifted(op, x.value, *_values(indices))
    if x.varies:
        return [b.gather(x.value, _lane_indices(batch, x, axis, indices))]
    picks = max(index.rank for index in indices)
    found = b.gather(x.value, [index.aligned(picks) for index in indices], axis)
    return [found.transpose(axis, *range(axis), *range(axis + 1, found.rank))]


def _scatter(batch: Batch, op: ScatterOp, x: Operand, updates: Operand, *indices: Operand) -> list[Value]:
    rank = x.rank - len(indices) + max((index.rank for index in indices), default=0)
    if not any(index.varies for index in indices):
        return batch.shifted(op, batch.spread(x), updates.aligned(rank), *_values(indices))
    return batch.again(op, batch.spread(x), updates.aligned(rank), *_lane_indices(batch, x, op.axis, indices), axis=0)


def _set_slice(batch: Batch, op: SetSliceOp, x: Operand, update: Operand, *numbers: Operand) -> list[Value]:
    """With a position that varies it is a scatter, whose index for an axis is what the path leaves of 0, 1, 2, ..."""
    b, path, rank = batch.b, op.path(numbers), x.rank - len(op.indexed)
    if not any(number.varies for number in numbers):
        moved = [Step(step.axis + 1, _values(step.numbers)) for step in path]
        return [with_part(b, batch.spread(x), moved, update.aligned(rank))]
    left = list(range(x.rank))
    ranges: dict[int, Value] = {}
    positions: dict[int, Operand] = {}
    for step in path:
        axis = left[step.axis]
        if step.is_index:
            position = step.numbers[0]
            if axis in ranges:
                position = Operand(b.gather(ranges.pop(axis), [position.value]), position.varies)
            positions[left.pop(step.axis)] = position
        else:
            whole = ranges[axis] if axis in ranges else b.arange(x.dims[axis])
            ranges[axis] = b.slice(whole, {0: slice(*_values(step.numbers))})
    count = 1 + max([*ranges, *positions])
    picks = count - len(positions)
    indices = [Operand(b.arange(batch.size), True).aligned(picks)]
    for axis in range(count):
        if axis in positions:
            indices.append(positions[axis].aligned(picks))
        else:
            whole = ranges[axis] if axis in ranges else b.arange(x.dims[axis])
            indices.append(b.unsqueeze(whole, range(1, picks - left.index(axis))))
    return [b.scatter(batch.spread(x), indices, update.aligned(rank))]


def _product(batch: Batch, op: Op, x: Operand, y: Operand) -> list[Value]:
    """Where all lanes share a matrix, their rows make one tall factor. The matrix goes right, where it stays packed."""
    if not y.varies and y.rank == 2:
        return [_tall_product(batch, op, x.value, y.value)]
    if not x.varies and x.rank == 2 and (y.value.shape[-1] or 1) < FEW_COLUMNS:
        return [_tall_product(batch, op, y.value.mT, x.value.mT).mT]
    rank = max(x.rank, y.rank)
    left, right = x.aligned(rank), y.aligned(rank)
    if isinstance(op, MatMulOp) and left.shape[-2] == right.shape[-1] == 1 and left.dtype in (F32, F64):
        return [(left * right.mT).sum(-1, keepdims=True)]
    return batch.again(op, left, right)


FEW_COLUMNS = 16


def _tall_product(batch: Batch, op: Op, x: Value, matrix: Value) -> Value:
    b = batch.b
    if x.rank == 3 and x.shape[1] == 1:
        return b.unsqueeze(batch.again(op, b.squeeze(x, 1), matrix)[0], 1)
    *lead, terms = b.dims(x)
    (product,) = batch.again(op, x.reshape(b.count(x, range(x.rank - 1)), terms), matrix)
    return product.reshape(*lead, b.dims(matrix)[1])


def _folded(batch: Batch, x: Value) -> Value:
    """The lanes' axis and the next, as one."""
    lanes, first, *rest = batch.b.dims(x)
    return batch.b.squeeze(x, 1) if x.shape[1] == 1 else x.reshape(lanes * first, *rest)


def _unfolded(batch: Batch, x: Value, first: Any) -> Value:
    return x.reshape(batch.size, first, *batch.b.dims(x)[1:])


def _windows(batch: Batch, op: Op, images: Operand, *rest: Operand) -> list[Value]:
    (result,) = batch.again(op, _folded(batch, images.value), *_values(rest))
    return [_unfolded(batch, result, images.dims[0])]


def _attention(
    batch: Batch, op: Op, q: Operand, k: Operand, v: Operand, scale: Operand, *limits: Operand
) -> list[Value]:
    b, first = batch.b, q.dims[0]

    def limit(x: Operand, rank: int) -> Value:
        if not x.varies and x.rank < rank:
            return x.value
        dims = [1] * (rank - x.rank) + x.dims
        return _folded(batch, b.broadcast_to(x.aligned(rank), [batch.size, first, *dims[1:]]))

    factors = [_folded(batch, batch.spread(x)) for x in (q, k, v)]
    (result,) = batch.again(op, *factors, scale.value, *map(limit, limits, (3, 3, 4)))
    return [_unfolded(batch, result, first)]


def _system(batch: Batch, op: Op, a: Operand, *sides: Operand) -> list[Value]:
    """A matrix that all lanes share is factored once, for all their columns."""
    if a.varies or a.rank > 2:
        return batch.again(op, *map(batch.spread, (a, *sides)))
    rows, columns = sides[0].dims
    (solved,) = batch.again(op, a.value, sides[0].value.transpose(1, 0, 2).reshape(rows, batch.size * columns))
    return [solved.reshape(rows, batch.size, columns).transpose(1, 0, 2)]


def _array_create(batch: Batch, op: array.ArrayCreateOp) -> list[Value]:
    if op.type.empty:
        return batch.again(op)
    lanes = batch.size if isinstance(batch.size, int) else None
    return batch.again(op, type=ArrayType(TensorType(op.type.dtype, [lanes, *op.type.element.shape])))


def _array_add(batch: Batch, op: Op, items: Operand, item: Operand, *position: Operand) -> list[Value]:
    lanes = batch.size if isinstance(batch.size, int) else None
    added = batch.b.refine(batch.spread(item), [lanes, *item.value.shape[item.varies :]])
    return batch.again(op, items.value, added, *_values(position))


def _array_join(batch: Batch, op: Op, items: Operand) -> list[Value]:
    """An empty array does not know how many lanes there are."""
    (joined,) = batch.shifted(op, items.value)
    return [joined.reshape(batch.size, *batch.b.dims(joined)[1:])]


Rule = Callable[..., list[Value]]
ALL, FIRST = slice(None), slice(1)

RULES: list[tuple[type | UnionType, slice, Rule]] = [
    (ElementwiseOp | BitCastOp | BarrierOp | StopGradientOp, ALL, _elementwise),
    (ReduceOp | AlongAxisOp | RescalingOp, FIRST, _along_axes),
    (DimOp | SqueezeOp | UnsqueezeOp | SliceOp | PairsOp, FIRST, _along_axes),
    (DecomposingOp | DeterminantOp | PseudoInverseOp | FourierOp | DecodeOp, FIRST, _along_axes),
    (BlockMatMulOp | EncodedMatMulOp, FIRST, _along_axes),
    (EncodedRowsOp, slice(1, 2), _along_axes),
    (SearchOp, slice(1, 2), _along_axes),
    (ShapeOp, FIRST, _shape),
    (ReshapeOp, FIRST, _reshape),
    (BroadcastOp, FIRST, _broadcast),
    (TransposeOp, FIRST, _transpose),
    (RefineOp, FIRST, _refine),
    (ConcatOp, ALL, _concat),
    (PadOp, FIRST, _pad),
    (GatherOp | IndexOp, ALL, _gather),
    (ScatterOp, ALL, _scatter),
    (SetSliceOp, ALL, _set_slice),
    (MatMulOp | NarrowMatMulOp, ALL, _product),
    (ConvOp | ConvTransposeOp | NarrowConvOp | SlidingOp, FIRST, _windows),
    (AttentionOp, ALL, _attention),
    (FactoringOp, ALL, _system),
    (array.ArrayCreateOp, ALL, _array_create),
    (array.ArrayAddOp, slice(2), _array_add),
    (array.ArrayLengthOp | array.ArrayReadOp | array.ArrayPopOp, FIRST, _along_axes),
    (array.ArrayJoinOp, FIRST, _array_join),
]
"""A family, the operands that may vary, and its rule."""


def rule_for(op: Op, varies: Sequence[bool]) -> Rule | None:
    if isinstance(op, AttentionOp) and varies[3]:  # the kernel takes one scale
        return None
    for family, allowed, rule in RULES:
        if isinstance(op, family) and sum(varies[allowed]) == sum(varies):
            return rule
    return None


def changes_shape(op: TensorOp, varies: Sequence[bool]) -> bool:
    """Whether an operand that varies has a say in the shape of a result."""
    if isinstance(op, SetSliceOp):
        return any(any(step.numbers) for step in op.path(varies[2:]) if not step.is_index)
    if all(tensor_type(result).size is not None for result in op.results) or isinstance(op, IndexOp):
        return False
    return op.SIZED_BY_DATA or any(varies[op.tensor_count :])
