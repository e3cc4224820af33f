"""Computes only the rows of a product that a slice or an index reads, such as the logits of the last position.

    %logits = pir.matmul (pir.mul %x, %scale), %w
    %last = pir.index %logits, %minus_one {axis = 1}
becomes
    %last = pir.index (pir.matmul (pir.mul %x[:, -1:], %scale), %w), %zero {axis = 1}

The slice moves up through every op that treats those rows apart, and whose other rows nothing reads.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

from xdsl.ir import Operation, SSAValue

from pir.dialects.base import Op, TensorOp, static_size
from pir.dialects.building.builder import Builder
from pir.dialects.building.value import Value
from pir.dialects.control import walk
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.program import Module
from pir.dialects.quantised import BLOCK_PRODUCTS, MATMULS
from pir.dialects.reduce import ReduceOp
from pir.dialects.shape import CheckOp, DimOp, RefineOp
from pir.dialects.sizes import Size, is_
from pir.dialects.slicing import END, IndexOp, SliceOp
from pir.dialects.types import TensorType, tensor_type
from pir.passes.analysis.extents import Extents
from pir.passes.analysis.symbolic import same_size
from pir.passes.base import ProgramPass
from pir.passes.dce import DCEPass, read_values
from pir.passes.rewrite import forward

PRODUCTS = (*MATMULS, *BLOCK_PRODUCTS)

Rows = dict[int, int]
"""For the operands of an op that have its rows, by their number: the axis of those, counted from the end."""


class SliceProductsPass(ProgramPass):
    """Moves a slice of a product's rows ahead of the product, and of the row-wise ops before it."""

    name = "pir-slice-products"

    def run(self, module: Module) -> None:
        waiting = set(walk(module.body))
        while waiting:  # each round uses up one part of a chain such as `x[0, -1]`
            waiting = _slice_products(module, waiting)


def _slice_products(module: Module, ops: Collection[object]) -> set[Op]:
    """Moves the parts among `ops`. Gives the ops that were built anew as one went by, which may be parts themselves."""
    parts = [op for op in walk(module.body) if isinstance(op, SliceOp | IndexOp) and op in ops]
    found = [(op, axis) for op in reversed(parts) if (axis := _axis(op)) and _has_product(_region(op, axis))]
    if not found:
        return set()
    b, extents, passed = Builder(module, simplify=True), Extents(module.op, nonempty=False), set[Operation]()
    rebuilt: set[Op] = set()
    for op, axis in found:
        region = _region(op, axis, extents)
        if op not in passed and _has_product(region):
            with b.ahead_of(op):
                (slicing := _Slicing(b, extents, op, axis)).move_ahead_of(region)
            passed.update(region)
            twins = (slicing.made[old.result, own].op for old, (own, _) in region.items() if old in parts)
            rebuilt.update(filter(None, twins))
    extents.stop_measuring(b, [op.results[0] for op in walk(module.body) if op in passed], read_values(module))
    DCEPass().run(module)
    return rebuilt


def _rank(value: SSAValue) -> int:
    return len(tensor_type(value).shape)


def _axis(op: SliceOp | IndexOp) -> int | None:
    """The innermost axis that `op` narrows, but for the last. It is counted from the end."""
    axes = [op.axis] if isinstance(op, IndexOp) else []
    if isinstance(op, SliceOp):
        for axis, part in op.slices([*map(static_size, op.bounds)]).items():
            axes += [] if is_(part.start, 0) and is_(part.stop, END) and is_(part.step, 1) else [axis]
    shape = tensor_type(op.x).shape
    return max((axis - len(shape) for axis in axes if axis < len(shape) - 1 and shape[axis] != 1), default=None)


def _rows(op: Op, axis: int) -> Rows | None:
    """None if the result's rows along `axis` do not each come from one row of the operands."""
    if not (isinstance(op, TensorOp) and all(tensor_type(value).ranked for value in op.operands)):
        return None
    rows: Rows | None = None
    if isinstance(op, ElementwiseOp):
        rows = dict.fromkeys(range(len(op.operands)), axis)
    elif isinstance(op, MATMULS) and axis < -1:
        rows = dict.fromkeys(range(1 + (axis < -2)), axis)
    elif isinstance(op, CheckOp | RefineOp) or (isinstance(op, BLOCK_PRODUCTS) and axis < -1):
        rows = {0: axis}
    elif isinstance(op, SliceOp):
        rows = None if axis + _rank(op.x) in op.axes else {0: axis}
    elif isinstance(op, ReduceOp | IndexOp):
        rank, gone = _rank(op.operands[0]), op.axes if isinstance(op, ReduceOp) else (op.axis,)
        own = [i for i in range(rank) if i not in gone or _rank(op.result) == rank][axis]
        rows = None if own in gone else {0: own - rank}
    if rows is None:
        return None
    shapes = [tensor_type(value).shape for value in op.operands]
    return {i: own for i, own in rows.items() if len(shapes[i]) >= -own and shapes[i][own] != 1}


def _region(part: SliceOp | IndexOp, axis: int, extents: Extents | None = None) -> dict[Op, tuple[int, Rows]]:
    """The ops that only the rows of `part` need, each before those that it reads, with their axis and operands."""
    region: dict[Op, tuple[int, Rows]] = {}
    wanted: dict[tuple[Operation, int], int] = {(part, 0): axis}
    pending = [part.x]
    while pending:
        value = pending.pop()
        if not isinstance(op := value.owner, Op) or op in region or op.parent is not part.parent:
            continue
        own = None
        for use in value.uses:  # the op comes up again whenever another of its users has joined
            if not isinstance(use.operation, DimOp):
                found = wanted.get((use.operation, use.index))
                if found is None or own not in (None, found):
                    break
                own = found
        else:
            rows = None if own is None or len(op.results) > 1 else _rows(op, own)
            if own and rows and (extents is None or extents.is_derived(value)):
                region[op] = own, rows
                wanted.update({(op, i): rows[i] for i in rows})
                pending += (op.operands[i] for i in rows)
    return region


def _has_product(region: dict[Op, tuple[int, Rows]]) -> bool:
    return any(isinstance(op, PRODUCTS) for op in region)


class _Slicing:
    def __init__(self, b: Builder, extents: Extents, part: SliceOp | IndexOp, axis: int) -> None:
        self.b, self.extents, self.part, self.axis = b, extents, part, axis
        self.length = extents[part.x][axis]
        self.made: dict[tuple[SSAValue, int], Value] = {}
        bounds = b.wrap(part.operands[1:])
        if isinstance(part, SliceOp):
            self.slices = part.slices(bounds)
            self.rows = self.slices.pop(axis + _rank(part.x))
        else:
            length = b.size_value(extents.build(b, self.length))
            (position,), message = bounds, "an index is out of range for its axis"
            position = b.check(position, (position >= -length) & (position < length), message)
            self.rows = slice(position, b.where(position == -1, END, position + 1))

    def move_ahead_of(self, region: dict[Op, tuple[int, Rows]]) -> None:
        b, part = self.b, self.part
        for op, (axis, rows) in reversed(region.items()):
            operands = [self.rows_of(x, rows[i]) if i in rows else x for i, x in enumerate(b.wrap(op.operands))]
            settings = op.settings
            if isinstance(op, RefineOp):
                sizes = list(op.type.shape)
                sizes[axis] = None
                settings = {"type": TensorType(op.type.dtype, sizes)}
            with b.located(op.place):
                self.made[op.result, axis] = b.emit(type(op), *operands, **settings)
        x = self.made[part.x, self.axis]
        x = b.index(x, 0, self.axis) if isinstance(part, IndexOp) else b.slice(x, self.slices)
        result = b.narrowed(x, tensor_type(part.result)).ssa
        self.extents.note(result, self.extents[part.result])
        forward(part.result, result)

    def rows_of(self, x: Value, axis: int) -> Value:
        if (x.ssa, axis) not in self.made:
            whole = x
            if not same_size(self.extents[x.ssa][axis], self.length):  # it may have one row, which broadcasts
                sizes: Sequence[Size] = self.b.dims(x)
                length = self.extents.build(self.b, self.length)
                whole = self.b.broadcast_to(x, [length if i == axis + x.rank else n for i, n in enumerate(sizes)])
            self.made[x.ssa, axis] = self.b.slice(whole, {axis: self.rows})
        return self.made[x.ssa, axis]
