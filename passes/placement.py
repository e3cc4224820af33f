"""Decides which values stay on the host, and puts transfers where a value changes sides.

Scalars and shape vectors stay on the host, unless they are computed from a value on the GPU. So counters and shape
arithmetic never wait for the GPU, and a condition on its data costs one transfer:

    %more = pir.lt %i, %n               host
    %norm = pir.reduce_sum %x           GPU
    %copy = pir.to_host %norm           the one wait
    %large = pir.gt %copy, %limit       host, since only the host wants the result
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

from xdsl.ir import Block, SSAValue

from pir.dialects.array import ArrayAddOp, ArrayOp
from pir.dialects.base import LiteralOp, Op, TensorOp, ViewOp, ops_of
from pir.dialects.calls import CallOp
from pir.dialects.constant import WeightOp
from pir.dialects.control import FunctionOp, IfOp, ReturnOp, TerminatorOp, WhileOp, block_of, is_control, walk
from pir.dialects.effects import AssignOp, SendOp
from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.index import GatherOp, ScatterOp
from pir.dialects.internal import FusedOp, ToDeviceOp, ToHostOp
from pir.dialects.names import set_name
from pir.dialects.program import Module
from pir.dialects.python import PythonOp
from pir.dialects.shape import MeasureOp, ReshapeToOp
from pir.dialects.slicing import SHAPE_VECTOR, ConcatOp, IndexOp, PadOp, SetSliceOp
from pir.dialects.types import ArrayType, TensorType, Type, tensor_type, type_of
from pir.passes.base import ProgramPass
from pir.passes.fuse import fuse

SMALL_ROW = 1 << 20
"""Copying a row of this many bytes takes less time than waiting to hear which row it is."""


def _suits_host(type_: Type) -> bool:
    if isinstance(type_, ArrayType):
        return type_.empty or _suits_host(type_.element)
    if type_.size is None or len(type_.shape) > 1 or type_.dtype.kind == "c":
        return False
    return type_.size == 1 or (type_.dtype.kind == "i" and type_.size <= SHAPE_VECTOR)


def _is_single(value: SSAValue) -> bool:
    return isinstance(type_ := type_of(value), TensorType) and type_.size == 1


def _passes_on(op: Op) -> bool:
    return is_control(op) or isinstance(op, TerminatorOp | CallOp)


def _receiver(op: Op, index: int) -> SSAValue | None:
    """The value that an operand of a While, a call or a Yield becomes. None for a condition."""
    if isinstance(op, CallOp):
        return op.function.body.args[index]
    parent = op.parent_op() if isinstance(op, TerminatorOp) else op
    if isinstance(parent, WhileOp):
        return parent.body.args[index - 1] if index else None
    assert isinstance(parent, IfOp | FunctionOp)
    return None if parent is op else parent.results[index]


def _host_reads(op: Op, index: int) -> bool:
    """Whether an operand is a condition, a size or a position."""
    if isinstance(op, ReturnOp):
        return False
    if _passes_on(op):
        return _receiver(op, index) is None
    if isinstance(op, ArrayOp):
        return index > isinstance(op, ArrayAddOp)
    return isinstance(op, TensorOp) and index >= (1 if isinstance(op, ReshapeToOp) else op.tensor_count)


def _takes_by_value(op: Op, index: int) -> bool:
    """Whether the op's kernel can take an operand of one element as an argument, straight from the host."""
    anywhere, after_first = ElementwiseOp | FusedOp | ConcatOp, GatherOp | ScatterOp | SetSliceOp | PadOp
    return _is_single(op.operands[index]) and (isinstance(op, anywhere) or (index > 0 and isinstance(op, after_first)))


def _flows(op: Op) -> Iterator[tuple[SSAValue, SSAValue]]:
    """Pairs whose second value is on the GPU if the first is."""
    if isinstance(op, WhileOp):
        for argument, result in zip(op.body.args, op.results, strict=True):
            yield from ((argument, result), (result, argument))
    if isinstance(op, CallOp):
        for given, result in zip(op.function.results, op.results, strict=True):
            yield from ((given, result), (result, given))
    for index, operand in enumerate(op.operands):
        if isinstance(op, ReturnOp | MeasureOp | SendOp | PythonOp) or _host_reads(op, index):
            continue
        for target in [_receiver(op, index) or operand] if _passes_on(op) else op.results:
            yield operand, target
            if isinstance(operand.type, ArrayType):  # arrays are never transferred
                yield target, operand


def on_device(module: Module) -> set[SSAValue]:
    """The values that live on the GPU."""
    ops = list(walk(module.body))
    pending: list[SSAValue] = [value for value in module.body.args if not _suits_host(type_of(value))]
    follows: defaultdict[SSAValue, list[SSAValue]] = defaultdict(list)
    for op in ops:
        for source, target in _flows(op):
            follows[source].append(target)
        large: list[SSAValue] = (
            [] if isinstance(op, MeasureOp) else [v for v in op.results if not _suits_host(type_of(v))]
        )
        if isinstance(op, FunctionOp):
            large += [v for v in op.body.args if not _suits_host(type_of(v))]
        if _passes_on(op) or isinstance(op, SendOp | PythonOp):
            pending += large
        elif large or isinstance(op, FusedOp) or (isinstance(op, WeightOp) and op.trainable):
            pending += op.results
    found: set[SSAValue] = set()
    while pending:
        if (value := pending.pop()) not in found:
            found.add(value)
            pending += follows[value]

    moved: set[Op] = set()
    for op in reversed(ops):  # with one number from the GPU going in, and the result wanted on the host, transfer first
        if isinstance(op, ElementwiseOp | ViewOp) and op.result in found and _is_single(op.result):
            sources = found.intersection(op.operands[: op.tensor_count])
            wanted = all(use.operation in moved or _host_reads(use.operation, use.index) for use in op.result.uses)
            if wanted and len(sources) == 1 and _is_single(*sources):
                moved.add(op)
    return found.difference(op.result for op in moved)


class GatherRowsPass(ProgramPass):
    """Where the GPU has computed a position, takes the row there with a gather, which needs no wait."""

    name = "pir-gather-rows"

    def run(self, module: Module) -> None:
        found = on_device(module)
        for op in walk(module.body):
            if not (isinstance(op, IndexOp) and op.operands[0] in found):
                continue
            position, nbytes = op.operands[1], tensor_type(op.result).nbytes
            while position not in found and isinstance(position.owner, ElementwiseOp | ViewOp):
                position = next((v for v in position.owner.operands if v in found), position.owner.operands[0])
            if position in found and nbytes is not None and nbytes <= SMALL_ROW:
                assert op.parent is not None
                op.parent.insert_op_before(gather := GatherOp.make(op.operands, {"axis": op.axis}, op.place), op)
                set_name(gather.result, op.result.name_hint)
                found.add(gather.result)
                op.result.replace_all_uses_with(gather.result)
                op.parent.erase_op(op)


class FuseOnDevicePass(ProgramPass):
    """Groups the ops that run on the GPU into kernels."""

    name = "pir-fuse-on-device"

    def run(self, module: Module) -> None:
        found = on_device(module)
        fuse(module, lambda op: op.result in found)


class PlacePass(ProgramPass):
    """Adds the transfers between the host and the GPU."""

    name = "pir-place"

    def run(self, module: Module) -> None:
        placer = _Placer(on_device(module))
        placer.visit(module.body)
        module.on_device = placer.found


class _Placer:
    def __init__(self, found: set[SSAValue]) -> None:
        self.found = found
        self.path: list[tuple[Op, dict[SSAValue, SSAValue]]] = []
        """The op being visited in each enclosing block, and the copies made so far in that block."""

    def visit(self, block: Block) -> None:
        copies: dict[SSAValue, SSAValue] = {}
        for op in ops_of(block):
            self.path.append((op, copies))
            for index, operand in enumerate(op.operands):
                if self.is_misplaced(op, index):
                    op.operands[index] = self.copy_of(operand)
            for inner in op.blocks if is_control(op) else ():
                self.visit(inner)
            self.path.pop()

    def is_misplaced(self, op: Op, index: int) -> bool:
        there = op.operands[index] in self.found
        if _host_reads(op, index):
            return there
        if isinstance(op, ReturnOp | MeasureOp | SendOp | AssignOp | PythonOp):
            return False
        if _passes_on(op):
            return there != (_receiver(op, index) in self.found)
        return there if op.results[0] not in self.found else not (there or _takes_by_value(op, index))

    def copy_of(self, value: SSAValue) -> SSAValue:
        for _, copies in self.path:
            if value in copies:
                return copies[value]
        home = next(depth for depth, (op, _) in enumerate(self.path) if op.parent is block_of(value))
        ahead_of_loop = (entry for entry in self.path[home:] if isinstance(entry[0], WhileOp))
        user, copies = next(ahead_of_loop, self.path[-1])
        if isinstance(value.owner, LiteralOp):
            op: Op = value.owner.clone()
        else:
            op = (ToHostOp if value in self.found else ToDeviceOp).make([value], at=self.path[-1][0].place)
        assert user.parent is not None
        user.parent.insert_op_before(op, user)
        if value not in self.found:
            self.found.add(op.result)
        copies[value] = op.result
        return op.result
