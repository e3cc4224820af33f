"""The ops that Python serves. Their operands and results pass through the frame."""

from __future__ import annotations

from collections.abc import Sequence

from xdsl.ir import SSAValue

from pir.dialects.python import CallPythonOp, PythonOp, RaiseOp
from pir.dialects.sizes import dense_strides
from pir.dialects.types import I64, tensor_type
from pir.executor.abi import Descriptor, Fault, Host
from pir.executor.artifact import ErrorSite, InFrame, PythonSite, is_in_place
from pir.executor.compile.cpu.emit.shared import dtype_and_rank
from pir.executor.compile.cpu.emit.tensor import Operand, Tensor
from pir.executor.compile.cpu.ops.values import ValueEmitter, is_array
from pir.executor.compile.instructions import OpInstruction
from pir.executor.compile.slots import label


def call_python(e: ValueEmitter, op: CallPythonOp, instruction: OpInstruction) -> Sequence[Operand]:
    values = instruction.outputs[1:]
    results = tuple(e.shared.new_descriptor(*dtype_and_rank(value)) for value in values)
    _call(e, op, PythonSite(op.function, "", _shown(e, op), results, tuple(map(e.origin, values))))
    return [e.f.value(True), *(_result(e, place, value) for place, value in zip(results, values, strict=True))]


def raise_error(e: ValueEmitter, op: RaiseOp, instruction: OpInstruction) -> Sequence[Operand]:
    with e.f.when(e.state.host.record(Host).python != 0):
        _call(e, op, PythonSite("", op.error, _shown(e, op), (), ()))
    e.fail_if(True, "{}", [op.message])
    return [e.f.value(True)]


def _shown(e: ValueEmitter, op: PythonOp) -> tuple[InFrame, ...]:
    places = tuple(e.shared.new_descriptor(*dtype_and_rank(value)) for value in op.operands)
    for number, (place, value) in enumerate(zip(places, op.operands, strict=True)):
        e.describe(place, e.get(value) if is_array(value) else e.tensor(value, cell=number))
    return places


def _call(e: ValueEmitter, op: PythonOp, site: PythonSite) -> None:
    e.state.send = e.shared.site_number(ErrorSite(label(op), python=site))
    with e.f.when(e.f.call_address(e.state.host.record(Host).python, I64, e.context) == 0, rare=True):
        e.state.fault = Fault.HOST
        e.fail_if(True)


def _result(e: ValueEmitter, place: InFrame, value: SSAValue) -> Operand:
    """One that is not in place is row-major, in a block of its own."""
    start, type_ = e.frame.at(place.descriptor), tensor_type(value)
    if is_in_place(place):
        return e.f.load(start, type_.dtype)
    descriptor = start.record(Descriptor)
    shape = e.canonical(value, [descriptor.sizes[axis] for axis in range(place.rank or 0)])
    e.allocates_dynamically = True
    return Tensor(descriptor.data, shape, dense_strides(shape), type_.dtype, descriptor.header)
