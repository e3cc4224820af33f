"""The ops that write a part of a tensor, in place where they can."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from pir.dialects.elementwise import ElementwiseOp
from pir.dialects.index import ScatterOp
from pir.dialects.internal import FusedOp
from pir.dialects.sizes import is_
from pir.dialects.slicing import ConcatOp, SetSliceOp, Step, WriteOp, located
from pir.dialects.types import I64, tensor_type
from pir.errors import VerifyError
from pir.executor.abi import Header
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.kernels import indexing, moves
from pir.executor.compile.cpu.kernels.scalar import Lanes
from pir.executor.compile.cpu.llvm.code import Function, Int
from pir.executor.compile.cpu.ops.values import ValueEmitter, in_register
from pir.executor.compile.cpu.support import run
from pir.executor.compile.instructions import Instruction, OpInstruction
from pir.executor.compile.nest import Nest
from pir.passes.analysis.inplace import before_updates


def set_slice(e: ValueEmitter, op: SetSliceOp, instruction: OpInstruction) -> Sequence[Operand]:
    out = _updated(e, op, instruction)
    part = _part(e, op, out)
    if instruction.overwrites:
        _journal(e, part)
    _fill(e, part, op.update)
    return [out]


def scatter(e: ValueEmitter, op: ScatterOp, instruction: OpInstruction) -> Sequence[Operand]:
    out, (_, updates, *indices) = _updated(e, op, instruction), op.operands
    shape = op.picked_shape(e, out.spec, [*map(e.spec, indices)])
    if instruction.overwrites:
        turned = [(*axes[op.axis :], *axes[: op.axis]) for axes in (out.shape, out.strides)]
        _journal(e, out.view(0, *turned), [e.tensor(value, cell) for cell, value in enumerate(indices)])
    if _has_path(op) and op.mode == "set":
        _fill(e, _part(e, op, out), updates)
    elif _has_path(op) and all(is_(size, 1) for size in shape) and in_register(updates):
        part = _part(e, op, out)
        e.set_element(part, Lanes(e.f).op(op.mode, e.element(part), e.register(updates)))
    else:
        indexing.gather_or_scatter(e, op, op.axis, out, e.get(updates), [*map(e.get, indices)], shape)
    return [out]


def _has_path(op: WriteOp) -> bool:
    """Whether the part is one view, and not a list of places."""
    return isinstance(op, SetSliceOp) or all(not tensor_type(index).shape for index in op.operands[2:])


def _part(e: ValueEmitter, op: WriteOp, whole: Tensor) -> Tensor:
    if isinstance(op, SetSliceOp):
        path = op.path([*map(e.size, op.bounds)])
    else:
        assert isinstance(op, ScatterOp)
        path = [Step(op.axis, [_position(e, index)]) for index in op.indices]
    return whole.view(*located(e, whole.shape, whole.strides, path))


def _position(e: ValueEmitter, index: SSAValue) -> Int:
    return e.size(index) if tensor_type(index).dtype == I64 else Lanes(e.f).cast(e.register(index), I64)


def _fill(e: ValueEmitter, part: Tensor, update: SSAValue) -> None:
    if update not in e.destinations:
        return moves.copy(e, part, e.get(update))
    with e.f.when(e.destinations.pop(update)[0] == 0):
        moves.copy(e, part, e.get(update))


def _updated(e: ValueEmitter, op: WriteOp, instruction: OpInstruction) -> Tensor:
    """The first operand, in memory that may be written."""
    x, spec = e.get(source := op.operands[0]), e.result_spec(op)
    if instruction.overwrites:
        assert isinstance(x, Tensor)
        return e.retain(x)
    if (own := e.last_of_its_block(source, instruction)) is not None and not in_register(op.result):
        return own
    order = x.dense_order() if isinstance(x, Tensor) else None
    may_have_grown = isinstance(before_updates(source).owner, ConcatOp) and source in instruction.reuses[0]
    if may_have_grown and order is None and isinstance(x, Tensor) and x.owner is not None:
        e.reference(source, instruction.releases)  # it keeps its strides, and so its room to spare
        return moves.copy_unless(e, x.owner.record(Header).count == 1, x, op.result)
    return e.output(instruction, 0, spec, order, fill=x)


def _journal(e: ValueEmitter, target: Tensor, indices: Sequence[Tensor] = ()) -> None:
    """Lets the run's journal keep `target[indices]`."""
    number = e.show([(x, x.dtype, 0) for x in (target, *indices)])
    e.fail_if(run.overwriting(e.f, e.context, number) == 0)


# Computing a value where it is to go


def aim(e: ValueEmitter, maker: OpInstruction, writer: Instruction | None) -> None:
    """Lets `maker` compute its result in the part that the next instruction would copy it to, as in `a[i] = a[i] - b`.

    The run decides, since an operand may be another part of the same tensor, which must not change under it.
    """
    if not (isinstance(writer, OpInstruction) and isinstance(op := writer.op, WriteOp) and _is_for(maker, writer)):
        return
    whole = e.values.get(op.operands[0])
    if not (isinstance(whole, Tensor) and whole.is_alone and op.operands[0] in writer.reuses[0]):
        return
    views = [value for value in e.sharers(whole) if value is not op.operands[0]]
    if not set(views) <= set(maker.releases):
        return
    e.op = op
    try:
        part = _part(e, op, whole)
    except VerifyError:
        return  # the write is sure to fail, and says why
    finally:
        e.op = maker.op
    if len(part.shape) == len(tensor_type(maker.outputs[0]).shape):
        is_free: Int = True
        for x in (e.values[value] for value in (*views, op.operands[0]) if value in maker.inputs):
            assert isinstance(x, Tensor)
            is_free = is_free & (_is_same(x, part) | _is_apart(e.f, x, part))
        e.destinations[maker.outputs[0]] = e.f.value(is_free), part


def _is_for(maker: OpInstruction, writer: OpInstruction) -> bool:
    """Whether `maker` works element by element, and only to give `writer` its update."""
    op = writer.op
    assert isinstance(op, WriteOp)
    if not _has_path(op) or (isinstance(op, ScatterOp) and op.mode != "set") or writer.overwrites:
        return False
    if list(maker.outputs) != [op.operands[1]] or op.operands[1] not in writer.releases or in_register(op.operands[1]):
        return False
    if not isinstance(maker.op, ElementwiseOp | FusedOp) or op.operands[0] is op.operands[1]:
        return False
    nest = Nest(maker.op)
    return not (nest.anchor or nest.pad or nest.pairs or nest.axes)


def _is_same(x: Tensor, part: Tensor) -> Int:
    if len(x.shape) != len(part.shape):
        return False
    holds = (x.data == part.data) & x.has_strides(part.strides)
    for a, b in zip(x.shape, part.shape, strict=True):
        holds = holds & (a == b)
    return holds


def _is_apart(f: Function, x: Tensor, y: Tensor) -> Int:
    """Whether two parts of one tensor lie one after the other, or are two of its columns."""
    gap = (f.coerced(y.data, I64) - f.coerced(x.data, I64)) >> (x.dtype.itemsize.bit_length() - 1)
    (x_low, x_high), (y_low, y_high) = _reach(f, x), _reach(f, y)
    holds: Int = (gap + y_low > x_high) | (gap + y_high < x_low)
    if len(x.shape) == len(y.shape) == 1 and not is_(y.strides[0], 1):
        holds = holds | ((x.strides[0] == y.strides[0]) & (gap != 0) & (f.max(gap, -gap) < y.strides[0]))
    return holds


def _reach(f: Function, x: Tensor) -> tuple[Int, Int]:
    """The offsets of the lowest and the highest element."""
    low: Int = 0
    high: Int = 0
    for size, stride in zip(x.shape, x.strides, strict=True):
        span = f.max(size - 1, 0) * stride
        low, high = low + f.min(span, 0), high + f.max(span, 0)
    return low, high
