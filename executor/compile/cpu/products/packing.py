"""The pass that chooses the layouts in which kernels read their weights, and writes them into the IR.

    %w = pir.weight {key = "w"} : tensor<64x32xf32>
    %y = pir.matmul %x, %w
becomes
    %w = pir.weight {key = "w", layouts = ["panels(batch_rank=0, width=16, ...)"]} : tensor<64x32xf32>
    %y = pir.matmul %x, %w

A weight gets one op for each way in which it is read. Its layouts take its place in memory, unless something still reads
it plainly. So that it is not held twice, a lookup reads its rows from the layout of a product, and a float matmul does
without panels where they would be a large second copy.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar, cast

from xdsl.ir import Operation, SSAValue

from pir.dialects.base import Op
from pir.dialects.building.graph import Graph
from pir.dialects.constant import ConstantOp, WeightOp
from pir.dialects.control import walk
from pir.dialects.conv import ConvOp, ConvTransposeOp
from pir.dialects.encoded import EncodedMatMulOp, EncodedRowsOp
from pir.dialects.index import GatherOp
from pir.dialects.internal import FusedOp
from pir.dialects.linalg import MatMulOp
from pir.dialects.names import set_name
from pir.dialects.program import Module
from pir.dialects.quantised import BlockMatMulOp, ChosenBlockMatMulOp, NarrowConvOp, NarrowMatMulOp, WideningMatMulOp
from pir.executor.compile.cpu.products import choices
from pir.executor.compile.cpu.products.encoded import blocks
from pir.executor.compile.cpu.products.encoded import statements as encoded
from pir.executor.compile.cpu.products.panels import Stored
from pir.executor.compile.literals import Literals
from pir.passes.rewrite import erase
from pir.weights.layout import Excerpt, Layout

SPARE_BYTES = 4 << 20
"""How much a program may spend on second copies that it could do without."""

Kind = TypeVar("Kind", bound=Op)
Wanted = Mapping[int, Sequence[Layout]]
Chooser = Callable[[Op, Sequence[Stored | None]], Wanted]
"""Takes an op and, for each operand, a `Stored` or None. It gives the layouts that the kernel wants, by operand."""


def _row(kind: type[Kind], chooser: Callable[[Kind, Sequence[Stored | None]], Wanted]) -> tuple[type[Op], Chooser]:
    """The cast is safe because a row is found only by its op's class."""
    return kind, cast(Chooser, chooser)


CHOOSERS = dict(
    [
        _row(MatMulOp, choices.matmul),
        _row(NarrowMatMulOp, choices.matmul),
        _row(ConvOp, choices.conv),
        _row(NarrowConvOp, choices.conv),
        _row(ConvTransposeOp, choices.conv_transpose),
        _row(BlockMatMulOp, blocks.layouts),
        _row(EncodedMatMulOp, encoded.layouts),
        _row(ChosenBlockMatMulOp, blocks.layouts),
    ]
)
"""An op takes the row of its nearest class."""

CAN_READ_PLAINLY = (MatMulOp, WideningMatMulOp)
"""These are nearly as fast on a weight as it lies."""

LOOKUPS: dict[type[Op], Callable[[Op], bool]] = {
    GatherOp: lambda op: cast(GatherOp, op).axis == 0 and len(op.operands) == 2,
    EncodedRowsOp: lambda op: True,
}
"""Whether an op only looks up rows of its first operand, and can do so in a layout that `has_rows`."""


@dataclass
class _Read:
    """One op's use of one weight."""

    op: Op
    holder: Operation
    """The op itself, or the fused kernel that it is in."""
    index: int
    """The number of the weight among the operands of `holder`."""
    weight: Stored
    layouts: Sequence[Layout]
    is_lookup: bool


def pack(module: Module, literals: Literals, has_kernel: Callable[[Op], bool]) -> None:
    """Layouts that the module already has are chosen again, since they may be those of another CPU."""
    reads: defaultdict[object, list[_Read]] = defaultdict(list)
    for op in walk(module.body):
        if isinstance(op, WeightOp):
            op.layouts = ()
        for read in _reads(op, module, literals, has_kernel):
            reads[read.weight.source].append(read)
    spare = SPARE_BYTES
    for own in reads.values():
        _share_with_lookups(own)
        if extra := _second_copy_bytes(own):
            if extra <= spare:
                spare -= extra
            else:
                _do_without(own)
    _write(module, [read for own in reads.values() for read in own if read.layouts])


def _reads(holder: Op, module: Module, literals: Literals, has_kernel: Callable[[Op], bool]) -> Iterator[_Read]:
    stored = [_stored(value, literals) for value in holder.operands]
    if not any(stored):
        return
    is_native = has_kernel(holder) and module.on_device.isdisjoint(holder.results)
    readers: list[tuple[Op, Sequence[int | None]]] = [(holder, range(len(stored)))]
    if isinstance(holder, FusedOp):
        numbers: dict[SSAValue, int] = {argument: argument.index for argument in holder.body.args}
        readers = [(op, [numbers.get(value) for value in op.operands]) for op in walk(holder.body)]
    for op, places in readers:
        weights = [None if place is None else stored[place] for place in places]
        chooser = next((CHOOSERS[cls] for cls in type(op).__mro__ if cls in CHOOSERS), None)
        wanted = chooser(op, weights) if chooser and is_native and any(weights) else {}
        looks_up = is_native and op is holder and type(op) in LOOKUPS and LOOKUPS[type(op)](op)
        for number, (place, weight) in enumerate(zip(places, weights, strict=True)):
            if place is not None and weight:
                yield _Read(op, holder, place, weight, wanted.get(number, ()), looks_up and number == 0)


def _stored(value: SSAValue, literals: Literals) -> Stored | None:
    """None for what may change, and for what is held in a register."""
    op = value.owner
    if not (isinstance(op, ConstantOp) or (isinstance(op, WeightOp) and not op.trainable)) or (op.type.size or 0) < 2:
        return None
    source, excerpt = literals.of(op)
    assert isinstance(excerpt, Excerpt)
    return Stored(source, literals.whole_bytes(op), excerpt, op.type.dtype, lambda: literals.elements(op))


def _share_with_lookups(reads: Sequence[_Read]) -> None:
    """If one layout serves all the products and all the lookups, it is the only one that is held."""
    lookups, products = [x for x in reads if x.is_lookup], [x for x in reads if not x.is_lookup]
    if not lookups or not products:
        return
    for layout in products[0].layouts:
        if all(layout in x.layouts for x in products) and all(layout.has_rows(x.weight.excerpt) for x in lookups):
            for lookup in lookups:
                lookup.layouts = (layout,)
            return


def _second_copy_bytes(reads: Sequence[_Read]) -> int:
    """What the layouts that could be done without would add. It is nothing if they take the weight's place."""
    weight = reads[0].weight
    optional = {layout for x in reads if isinstance(x.op, CAN_READ_PLAINLY) for layout in x.layouts}
    every = {layout for x in reads for layout in x.layouts if not layout.is_derived}
    covered = sum(layout.excerpt.size for layout in every) * weight.dtype.itemsize
    if all(x.layouts for x in reads) and covered == weight.nbytes:
        return 0
    return sum(layout.excerpt.size for layout in optional) * weight.dtype.itemsize


def _do_without(reads: Sequence[_Read]) -> None:
    for read in reads:
        if isinstance(read.op, CAN_READ_PLAINLY) or read.is_lookup:
            read.layouts = ()


def _write(module: Module, reads: Sequence[_Read]) -> None:
    wanted: defaultdict[tuple[Operation, int], dict[str, None]] = defaultdict(dict)
    for read in reads:
        wanted[read.holder, read.index] |= dict.fromkeys(map(str, read.layouts))
    graph, twins, settings = Graph(module), dict[tuple[Op, tuple[str, ...]], WeightOp](), dict[Op, dict[str, object]]()
    for (holder, index), layouts in wanted.items():
        old = holder.operands[index].owner
        assert isinstance(old, ConstantOp | WeightOp) and old.parent
        if old not in settings:
            settings[old] = old.settings if isinstance(old, WeightOp) else graph.held_as_weight(old.array)
        if (key := (old, tuple(layouts))) not in twins:
            twins[key] = WeightOp.make([], settings[old] | {"layouts": key[1]}, old.place)
            set_name(twins[key].result, old.result.name_hint)
            old.parent.insert_op_before(twins[key], old)
        holder.operands[index] = twins[key].result
    for op in settings:
        if op.result.first_use is None:
            erase(op)
